"""CSV, TSV, JSON, JSON Lines and DataFrames, as loggers, pandas and spreadsheets write them."""

import contextlib
import gzip
import json
import sys

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.options import ImportOptions

RANDOM = np.random.default_rng(0)
STATES = RANDOM.uniform(-9, 9, (12, 11)).round(4)
ACTIONS = RANDOM.uniform(-1, 1, (12, 2)).round(4)
REWARDS = RANDOM.uniform(1, 2, 12).round(4)
DONE = np.isin(np.arange(12), (4, 11))
STATE_NAMES = [f"state_{number}" for number in range(1, 12)]
OUTCOMES = {"reward": REWARDS, "terminated": DONE}
WIDE = pd.DataFrame(
    {**dict(zip(STATE_NAMES, STATES.T, strict=True)), "action_1": ACTIONS[:, 0], "action_2": ACTIONS[:, 1], **OUTCOMES}
)
LISTS = pd.DataFrame({"obs": STATES.tolist(), "action": ACTIONS.tolist(), **OUTCOMES})
CLEAN = WIDE.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines(keepends=True)
STEPS = LISTS.to_dict("records")
EPISODES = [LISTS[:5], LISTS[5:]]
CLOCK = {"episode": [0] * 5 + [1] * 7, "step": [*range(5), *range(7)]}


@pytest.fixture
def read(tmp_path):
    def load(content, name="log.csv", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return lr.load_dataset(tmp_path / name, **options)

    return load


def assert_steps(data, rows=range(12), ends=(4, 11)):
    rows = list(rows)
    assert np.allclose(data["observation", "state"], STATES[rows], atol=1e-6)
    assert np.allclose(data["action"], ACTIONS[rows], atol=1e-6)
    assert np.allclose(data["next", "reward"][:, 0], REWARDS[rows], atol=1e-6)
    assert np.array(rows)[data["next", "done"][:, 0]].tolist() == list(ends)


def printed(how):
    return LISTS.assign(obs=list(map(how, STATES)), action=list(map(how, ACTIONS))).to_csv(index=False)


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


SAME_TABLES = {
    "an unnamed index": WIDE.to_csv(),
    "saved twice with its index": WIDE.reset_index(names="Unnamed: 0").to_csv(),
    "columns sorted as text": WIDE.sort_index(axis=1).to_csv(),
    "tabs": WIDE.to_csv(sep="\t"),
    "semicolons and decimal commas": WIDE.to_csv(sep=";", decimal=","),
    "quoted decimal commas": WIDE.to_csv(decimal=","),
    "spaces, under a comment": "# " + CLEAN.replace(",", "  "),
    "typeset minus signs": CLEAN.replace("-", "−"),
    "padding": CLEAN.replace(",", " , "),
    "a byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "capitals and units": WIDE.rename(columns=lambda name: name.title().replace("_1", " 1 (m/s)")).to_csv(),
    "brackets": WIDE.rename(columns=lambda name: name.replace("_", "[") + "]" * ("_" in name)).to_csv(),
    "a title and empty rows": f"Run 7, Tuesday{',' * 13}\n\n{HEADER}{LINES[0]}{',' * 14}\n\n{''.join(LINES[1:])}\n",
    "a row of units": HEADER + "rad," * 13 + ",\n" + "".join(LINES),
    "a comma after each row": HEADER + "".join(LINES).replace("\n", ",\n"),
    "a flag only where it is set": CLEAN.replace("False", "").replace("True", "TRUE"),
    "faults in a column that is not used": WIDE.assign(
        note=["1", "?", None] * 4, action_logp=REWARDS, greedy_action=1, action_raw_1=2
    ).to_csv(),
    "shuffled": WIDE.assign(**CLOCK).sample(frac=1, random_state=0).to_csv(),
    "lists": LISTS.to_csv(),
    "printed arrays": printed(str),
    "arrays' reprs": printed(lambda row: repr(row.astype(np.float32))),
    "lists of NumPy's scalars": printed(lambda row: str(list(row))),
    "tensors": printed(lambda row: str(torch.tensor(row))),
}
SAME_JSON = {
    "steps": json.dumps(STEPS, indent=1),
    "columns": json.dumps(LISTS.to_dict("list")),
    "episodes of steps": json.dumps({"fps": 5, "episodes": [{"steps": e.to_dict("records")} for e in EPISODES]}),
    "episodes of columns": json.dumps([WIDE[:5].to_dict("list"), WIDE[5:].to_dict("list")]),
    "a line for each step": lines_of(STEPS),
    "a line for each episode": lines_of(episode.to_dict("list") for episode in EPISODES),
    "a first line of notes": lines_of([{"robot": "arm"}, *STEPS]),
    "numbers in quotes, and 0 for false": lines_of(
        [STEPS[0] | {"reward": str(REWARDS[0]), "terminated": 0}, *STEPS[1:]]
    ),
    "lists of numbers in quotes": lines_of(step | {"obs": list(map(str, step["obs"]))} for step in STEPS),
    "numbered keys on lines": WIDE.to_json(orient="records", lines=True),
    **{f"pandas' {orient}": WIDE.to_json(orient=orient) for orient in ("columns", "index", "split", "table")},
}


@pytest.mark.parametrize("content", [*SAME_TABLES.values(), *SAME_JSON.values()], ids=[*SAME_TABLES, *SAME_JSON])
def test_every_way_of_saving_the_steps_gives_the_same(read, content):
    assert_steps(read(content, "log.txt"))


def test_gzipped_tables_and_parquet_are_joined_too(read):
    assert_steps(read(gzip.compress(CLEAN.encode()), "log.csv.gz"))
    assert_steps(read(WIDE.to_parquet(), "log.parquet"))


@pytest.mark.parametrize(
    "frame",
    [
        WIDE.assign(note=[1, "a"] * 6),
        pd.DataFrame([{key: np.array(part[key].tolist()) for key in part} for part in EPISODES]),
        WIDE.assign(**CLOCK).set_index(["episode", "step"])[::-1],
        LISTS.assign(obs=list(torch.tensor(STATES)), action=list(ACTIONS)),
        WIDE.set_axis(pd.MultiIndex.from_tuples([name.partition("_")[::2] for name in WIDE]), axis=1),
    ],
)
def test_a_dataframe_loads(frame):
    assert_steps(lr.load_dataset(frame))


def test_a_dataframe_may_have_a_frame_in_each_cell():
    frames = RANDOM.integers(256, size=(12, 8, 9, 3), dtype=np.uint8)
    data = lr.load_dataset(WIDE.assign(image=list(frames)))
    assert np.array_equal(data["observation", "image"], frames.transpose(0, 3, 1, 2))


def test_numbered_columns_keep_their_names_in_numeric_order(read):
    names = read(WIDE.sort_index(axis=1).to_csv()).metadata["names"]
    assert names == {"observation.state": STATE_NAMES, "action": ["action_1", "action_2"]}


@pytest.mark.parametrize(
    ("header", "keys", "state", "action"),
    [
        ("state_x,state_y,action_y,action_x", None, "state_x state_y", "action_y action_x"),
        ("wrist_obs,elbow_obs,wrist_action,elbow_action", None, "wrist_obs elbow_obs", "wrist_action elbow_action"),
        ("observation.state.b,observation.state.a,action.b.pos,action.a.pos", None, "b a", "b.pos a.pos"),
        ("q1,q2,u0,grip", {"q": "state", "u": "action", "grip": "action"}, "q1 q2", "u0 grip"),
        ("hip,knee,to_hip,to_knee", {"hip": "state", "knee": "state", "to_*": "action"}, "hip knee", "to_hip to_knee"),
        ("", {"[01]": "state", "2": "action", "3": "action"}, "0 1", "2 3"),
    ],
)
def test_named_columns_join_in_the_files_order_and_keep_their_names(read, header, keys, state, action):
    data = read(f"{header}\n1,2,3,4\n5,6,7,8\n9,9,9,9\n", keys=keys)
    assert data["observation", "state"].tolist() == [[1, 2], [5, 6]]
    assert data["action"].tolist() == [[3, 4], [7, 8]]
    assert data.metadata["names"] == {"observation.state": state.split(), "action": action.split()}


def test_a_list_joins_the_numbers_that_are_named_like_it(read):
    data = read("obs,action_arm,action_grip,task\n0,[1 2],3, lift\xa0it\n1,[4 5],6,lift it\n")
    assert data["action"].tolist() == [[1, 2, 3]]
    assert data.tasks == ["lift it"]


def test_a_next_state_takes_the_states_order(read):
    data = read("state_y,state_x,action,next_state_x,next_state_y\n1,2,0,4,3\n3,4,1,6,5\n")
    assert data["next", "observation", "state"].tolist() == [[3, 4], [5, 6]]
    assert data["action"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "content",
    [
        WIDE.drop(columns="terminated").assign(trial=["first"] * 5 + ["second"] * 7).to_csv(),
        WIDE.drop(columns="terminated").assign(episode=[3, *[None] * 4, 4, *[None] * 6]).to_csv(),
        WIDE.drop(columns="terminated").assign(run=1, ep=CLOCK["episode"]).to_csv(),
        WIDE.drop(columns="terminated")
        .assign(env_id=CLOCK["episode"], step=CLOCK["step"])
        .sort_values("step")
        .to_csv(),
        WIDE.drop(columns="terminated").assign(time=np.array(CLOCK["step"]) / 10).to_csv(),
        "".join(part.drop(columns="terminated").to_csv() for part in (WIDE[:5], WIDE[5:])),
    ],
)
def test_episodes_are_told_apart_without_a_flag(read, content):
    assert_steps(read(content), [0, 1, 2, 3, 5, 6, 7, 8, 9, 10], ends=(3, 10))


@pytest.mark.parametrize("rows", ["0,1,,\n0,2,1,5\n0,3,0,6\n1,7,,\n1,8,2,4", "0,1,1,5\n0,2,0,6\n0,3,,\n1,7,2,4\n1,8,,"])
def test_a_row_with_only_an_observation_is_no_step(read, rows):
    data = read(f"episode,obs,action,reward\n{rows}\n")
    assert data["observation", "state"].tolist() == [[1], [2], [7]]
    assert data["next", "observation", "state"].tolist() == [[2], [3], [8]]
    assert data["action"].tolist() == [1, 0, 2]
    assert data["next", "reward"].tolist() == [[5], [6], [4]]


def test_a_time_column_shows_the_rate_that_fps_lowers(read):
    data = read(WIDE.drop(columns="terminated").assign(time=np.arange(12) / 20).to_csv(), fps=10, relative=[])
    assert np.allclose(data["observation", "state"], STATES[:11:2])


def test_a_folder_or_a_glob_is_read_in_numeric_order_without_its_notes(read, tmp_path):
    (tmp_path / "logs/plots").mkdir(parents=True)
    for name, part in (
        ("run_10.csv", WIDE[5:]),
        ("run_9.csv", WIDE[:5]),
        ("totals.csv", WIDE[["reward", "terminated"]]),
    ):
        part.to_csv(tmp_path / "logs" / name)
    (tmp_path / "logs/run_9.json").write_text('{"operator": 3}')
    assert_steps(lr.load_dataset(tmp_path / "logs"))
    assert_steps(lr.load_dataset(tmp_path / "logs/run_*.csv"))


def test_an_episodes_folder_may_have_a_table_for_each_key_and_frames(tmp_path):
    for number, rows in enumerate((slice(5), slice(5, 12))):
        folder = tmp_path / f"demos/episode_{number}"
        (folder / "wrist_images").mkdir(parents=True)
        WIDE[STATE_NAMES][rows].assign(time=0.5).to_csv(folder / "states.csv")
        for name, values in (("actions", ACTIONS), ("rewards", REWARDS), ("terminated", DONE)):
            np.savetxt(folder / f"{name}.csv", values[rows], delimiter=",")
        for row in range(12)[rows]:
            PIL.Image.new("RGB", (8, 8), (row, 0, 0)).save(folder / f"wrist_images/{row}.png")
    data = lr.load_dataset(tmp_path / "demos")
    assert_steps(data)
    assert data["observation", "wrist_images"][:, 0, 0, 0].tolist() == list(range(12))


REFUSED = {
    "obs,action\n1,2\n2,oops\n3,1\n": "'action' is 'oops' in row 2 of the data",
    "obs_0,obs_1,action\n1,2,3\n1,2.5.1,3\n1,2,3\n": "'obs_1' is '2.5.1' in row 2",
    "obs_0,obs_1,action\n1,2,3\n1,,3\n1,2,3\n": "'obs_1' is .*not finite at step 1",
    'obs_0,obs_1,action\n1,"1,200.5",3\n1,"2,100.5",3\n': "'obs_1' is '1,200.5' in row 1",
    "obs_0,obs_1,action\n1,open,3\n1,shut,3\n": "'obs_1' is 'open' in row 1",
    "obs_x;obs_y;action\n0,5;1 200,5;3\n1;2 100,5;3\n": "'obs_y' is '1 200,5' in row 1",
    "obs,action\n1,2\n2,\n3,1\n": "'action' is empty in row 2",
    "obs;action\n0,5;1\n1.234,5;1\n": "'1.234,5' in row 2",
    'obs,action\n"1,234",1\n"2,000",1\n': "'1,234' in row 1",
    "obs,action\n1,2\n\n3,4,5\n6,7\n8,9\n": "line 4 has 3 cells, not 2",
    "obs,action\n1,2,3\n4,5,6\n": "header has 2 names, but its rows have 3 cells",
    "obs,action,action\n1,2,3\n4,5,6\n": "2 of its columns are named 'action'",
    "obs,action\n[1 2],0\n[1 2 3],1\n": "row 2 of the data, which has 3 numbers, not 2",
    "obs,action\n[1 ... 2],0\n[1 ... 3],1\n": "abridged",
    "time,obs,action\n" + "".join(f"{time},1,0\n" for time in (0, 1, 2, 3, 4, 5, 6, 5, 7)): "'time' falls from 6 to 5",
    "obs,action\n": "no rows",
    "Nothing\nhere\n": "not a table",
    "obs,action,é\n1,2,3\n".encode("cp1252"): "line 1 is not UTF-8",
    "obs,action\n1,2\n".encode("utf-16"): "not UTF-8",
    ",".join(["a"] * 20_001): "over the limit of 20,000",
    '{"obs": 1, "action": 2}\n{"obs": 1, "act': "not valid JSON at line 2",
    lines_of({"obs": 1, "action": 1, "info": {f"k{n}": 1}} for n in range(5000)): "5,000 different keys",
    lines_of({"obs": 1, "action": 1, f"k{n}": 1} for n in range(5000)): "5,002 different keys",
    '{"obs": [1, 2], "action": [1, 2], "obs": [3, 4]}': "the key 'obs' twice",
    '{"note": "]]\\"]]", "a": ' + "[" * 99_999: "nested more than 32 deep",
}


@pytest.mark.parametrize(("content", "message"), REFUSED.items(), ids=REFUSED.values())
def test_what_cannot_be_read_is_refused_with_its_place(read, content, message):
    with pytest.raises(lr.LeRobotRLError, match=f"log.csv: .*{message}"):
        read(content)


def test_the_missing_extra_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(lr.LeRobotRLError, match=r"lerobot_rl\[tables\]"):
        read(CLEAN)


def test_mutated_tables_load_or_give_a_clean_error(tmp_path, rounds=8):
    random = np.random.default_rng(0)
    path = tmp_path / "log.txt"
    loaded = 0
    for original in [*SAME_TABLES.values(), *SAME_JSON.values()] * rounds:
        content = bytearray(original.encode())
        for place in random.integers(len(content) // random.choice([1, 10]), size=random.integers(1, 4)):
            content[place : place + random.choice([0, 1, 1, 9])] = random.choice(
                [*list(' \n\t",;.-_[]{}#e19'), ""]
            ).encode()
        path.write_bytes(content)
        with contextlib.suppress(lr.LeRobotRLError):
            loaded += bool(list(read_episodes([path], ImportOptions())))
    assert 0 < loaded < 30 * rounds


def test_an_outer_loop_that_turns_within_one_episode_number_must_be_explained():
    log = WIDE.drop(columns="terminated").assign(episode=0, iteration=CLOCK["episode"])
    with pytest.raises(lr.LeRobotRLError, match="'iteration' changes in row 6"):
        lr.load_dataset(log)
    assert lr.load_dataset(log, keys={"iteration": "env_id"}).num_episodes == 2
    assert lr.load_dataset(log, keys={"iteration": None}).num_episodes == 1
    assert lr.load_dataset(log.assign(episode=CLOCK["episode"])).num_episodes == 2
    assert lr.load_dataset(log.assign(iteration=range(12))).num_episodes == 1
