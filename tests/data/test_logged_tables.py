"""Tables in the habits of real loggers: several robots in turns, paths to pictures, short names and mixed folders."""

import ast
import json
import re

import numpy as np
import pandas as pd
import PIL.Image
import pytest

import lerobot_rl as lr

ROWS = np.arange(24)
VALUES = np.random.default_rng(0).uniform(-1, 1, (25, 14)).round(3)


@pytest.fixture
def read(tmp_path):
    def load(columns, **options):
        pd.DataFrame(columns).to_csv(tmp_path / "log.csv", index=False)
        return lr.load_dataset(tmp_path / "log.csv", **options)

    return load


def save_picture(path, shade):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(np.full((8, 12, 3), shade, np.uint8)).save(path)


def shades(frames):
    return (frames[:, 0, 0, 0] / 10).round().int().tolist()


def test_a_range_of_positions_takes_every_column_in_it(tmp_path):
    np.savetxt(tmp_path / "log.txt", VALUES)
    data = lr.load_dataset(tmp_path / "log.txt", keys={"[1-4]": "state", "[8-12]": "action"})
    assert np.allclose(data["observation", "state"], VALUES[:-1, 1:5])
    assert np.allclose(data["action"], VALUES[:-1, 8:13])


@pytest.mark.parametrize(("column", "ids"), [("arena_id", [7, 3]), ("agent", ["left", "right"])])
def test_robots_that_were_logged_in_turns_are_kept_apart(read, column, ids):
    data = read({column: ids * 12, "step": ROWS // 2, "state": ROWS, "action": VALUES[:24, 0]})
    assert data.num_episodes == 2
    assert (data["next", "observation", "state"] - data["observation", "state"] == 2).all()


def test_rows_that_share_their_steps_are_refused_until_a_column_tells_them_apart(read):
    columns = {"who": ["a", "b"] * 12, "step": ROWS // 2, "state": ROWS, "action": VALUES[:24, 0]}
    with pytest.raises(lr.LeRobotRLError, match="same 'step'.*env_id"):
        read(columns)
    assert read(columns, keys={"who": "env_id"}).num_episodes == 2
    assert read(columns, keys={"step": None}).num_episodes == 1


def test_an_id_that_one_robot_chooses_at_each_step_sorts_nothing(read):
    data = read({"vehicle_id": ROWS % 3, "step": ROWS, "state": ROWS, "action": VALUES[:24, 0]})
    assert data["observation", "state"][:, 0].tolist() == list(range(23))


@pytest.mark.parametrize("form", ["next_{}", "{}_next", "{}'"])
def test_the_next_observation_follows_what_keys_made_the_observation(read, form):
    later = {form.format("y"): VALUES[:24, 3], form.format("x"): VALUES[:24, 2]}
    columns = {"x": VALUES[:24, 0], "y": VALUES[:24, 1], "action": ROWS % 2, **later}
    data = read(columns, keys={"x": "state", "y": "state"})
    assert np.allclose(data["next", "observation", "state"], VALUES[:24, 2:4])


def test_short_names_are_refused_with_keys_that_load_them_all(read):
    columns = {"s0": VALUES[:24, 0], "s1": VALUES[:24, 1], "a": ROWS % 2, "r": ROWS / 2, "d": ROWS % 12 == 11}
    columns |= {"ns0": VALUES[1:, 0], "ns1": VALUES[1:, 1]}
    with pytest.raises(lr.LeRobotRLError) as refusal:
        read(columns)
    data = read(columns, keys=ast.literal_eval(re.search(r"may need keys=(\{.*\})", str(refusal.value))[1]))
    assert np.allclose(data["next", "observation", "state"], VALUES[1:, :2])
    assert (data.num_episodes, data["next", "reward"].sum()) == (2, ROWS.sum() / 2)


def test_rarer_spellings_count_unless_the_usual_one_is_there(read):
    columns = {"current_state": ROWS, "chosen_action": ROWS % 2, "step_reward": ROWS, "is_terminated": ROWS == 23}
    assert read(columns)["next", "reward"][:, 0].tolist() == ROWS.tolist()
    assert read(columns | {"reward": -ROWS})["next", "reward"][:, 0].tolist() == (-ROWS).tolist()


def test_actions_that_are_words_are_refused_as_such(read):
    with pytest.raises(lr.LeRobotRLError, match=r"'action' holds words \(left, up\)"):
        read({"state": ROWS, "action": ["up", "left"] * 12})


@pytest.mark.parametrize("cell", ["frames/{}.jpg", " ./frames/{}.png", "C:\\Users\\me\\frames\\{}.jpg", "{}.jpg"])
def test_paths_to_pictures_become_a_camera_in_the_order_of_the_steps(read, tmp_path, cell):
    for row in range(5):
        save_picture(tmp_path / "frames" / f"{row}{cell[-4:]}", 10 * row)
    steps = [4, 3, 2, 1, 0]
    data = read({"step": steps, "front": list(map(cell.format, steps)), "action": np.array(steps) / 2})
    assert shades(data["observation", "front"]) == [0, 1, 2, 3]
    assert data["action"][:, 0].tolist() == [0, 0.5, 1, 1.5]


def test_a_picture_that_changes_is_read_again_and_one_that_is_missing_is_refused(read, tmp_path):
    for row in range(3):
        save_picture(tmp_path / f"{row}.jpg", 0)
    read({"image": ["0.jpg", "1.jpg", "2.jpg"], "action": [0.5] * 3})
    save_picture(tmp_path / "1.jpg", 90)
    assert shades(lr.load_dataset(tmp_path / "log.csv")["observation", "image"]) == [0, 9]
    (tmp_path / "1.jpg").unlink()
    with pytest.raises(lr.LeRobotRLError, match="'1.jpg' in row 2"):
        lr.load_dataset(tmp_path / "log.csv")


@pytest.mark.parametrize("cell", ["../outside.jpg", "{}/outside.jpg"])
def test_a_path_that_leaves_the_folder_is_not_followed(tmp_path, cell):
    save_picture(tmp_path / "outside.jpg", 0)
    (tmp_path / "data").mkdir()
    pd.DataFrame({"state": ROWS, "front": cell.format(tmp_path), "action": 0.5}).to_csv(tmp_path / "data/log.csv")
    assert list(lr.load_dataset(tmp_path / "data/log.csv")[:]["observation"].keys()) == ["state"]


def test_envs_in_turns_and_many_short_episodes_keep_their_pictures(read, tmp_path):
    for row in ROWS:
        save_picture(tmp_path / f"{row}.jpg", 10 * row)
    paths = [f"{row}.jpg" for row in ROWS]
    data = read({"env_id": ROWS % 2, "image": paths, "action": ROWS / 2})
    assert shades(data["observation", "image"]) == [*range(0, 22, 2), *range(1, 23, 2)]
    episodes = [{"image": paths[n % 20 :][:3], "action": [[0.5, 1]] * 3, "reward": [0, 0, 0]} for n in range(80)]
    (tmp_path / "log.json").write_text(json.dumps(episodes))
    data = lr.load_dataset(tmp_path / "log.json")
    assert shades(data["observation", "image"]) == [n % 20 + step for n in range(80) for step in (0, 1)]


def test_nested_steps_load_without_the_fields_that_are_always_empty(tmp_path):
    def joints(value):
        return {"arm": {"qpos": [value, value], "qvel": []}, "body": None}

    for episode in ("episode_0", "episode_1"):
        steps = []
        for row in range(4):
            pictures = {camera: f"colors/{row}_{camera}.jpg" for camera in ("head", "wrist")}
            save_picture(tmp_path / "task" / episode / pictures["head"], 10 * row)
            save_picture(tmp_path / "task" / episode / pictures["wrist"], 100 + 10 * row)
            steps.append({"images": pictures, "states": joints(row / 2), "actions": joints(-row / 2)})
        (tmp_path / "task" / episode / "data.json").write_text(json.dumps({"info": {"version": "1"}, "data": steps}))
    data = lr.load_dataset(tmp_path / "task")
    assert data["action"][:, 0].tolist() == [0, -0.5, -1] * 2
    assert shades(data["observation", "wrist"]) == [10, 11, 12] * 2


@pytest.mark.parametrize("as_tables", [["rewards"], ["actions", "rewards"]])
def test_a_file_for_each_key_may_be_an_array_or_a_table(tmp_path, as_tables):
    (tmp_path / "run").mkdir()
    for key, values in {"observations": VALUES[:, :3], "actions": VALUES[:, 3:5], "rewards": VALUES[:, 5]}.items():
        if key in as_tables:
            np.savetxt(tmp_path / f"run/{key}.csv", values, delimiter=",")
        else:
            np.save(tmp_path / f"run/{key}.npy", values)
    data = lr.load_dataset(tmp_path / "run")
    assert np.allclose(data["action"], VALUES[:-1, 3:5])
    assert np.allclose(data["next", "reward"][:, 0], VALUES[:-1, 5])


def test_tables_of_steps_beside_arrays_are_never_passed_over_in_silence(tmp_path, caplog):
    folder = tmp_path / "run"
    folder.mkdir()
    np.savez(folder / "monday.npz", observations=VALUES[:, :2], actions=VALUES[:, 2:4])
    (folder / "progress.csv").write_text("epoch,action_loss,obs_mean\n1,0.5,0.1\n")
    assert len(lr.load_dataset(folder)) == 24
    table = pd.DataFrame(VALUES[:, :4], columns=["obs_0", "obs_1", "action_0", "action_1"])
    table.to_csv(folder / "monday.csv")
    assert len(lr.load_dataset(folder)) == 24
    assert "taken for copies" in caplog.text
    table.to_csv(folder / "tuesday.csv")
    with pytest.raises(lr.LeRobotRLError, match=r"tuesday.csv, beside monday.npz.*run/\*.csv"):
        lr.load_dataset(folder)
    assert len(lr.load_dataset([folder / "monday.npz", folder / "tuesday.csv"])) == 48


@pytest.mark.parametrize(
    ("now", "later"),
    [("state", "state_prime"), ("obs_before", "obs_after"), ("state_t", "state_t+1"), ("state", "nextstate")],
)
@pytest.mark.parametrize("dimensions", [["_0", "_1"], [""]])
def test_the_next_state_never_joins_the_state(read, now, later, dimensions):
    columns = {"action": ROWS % 2}
    for place, dimension in enumerate(dimensions):
        columns |= {now + dimension: VALUES[:24, place], later + dimension: VALUES[1:, place]}
    data = read(columns)
    assert np.allclose(data["observation", "state"], VALUES[:24, : len(dimensions)])
    assert np.allclose(data["next", "observation", "state"], VALUES[1:, : len(dimensions)])


def test_an_action_between_two_states_is_refused_until_keys_says_which_it_follows(read):
    columns = {"prev_state_0": ROWS, "prev_state_1": ROWS, "action": 0.5, "state_0": ROWS + 1, "state_1": ROWS + 1}
    with pytest.raises(lr.LeRobotRLError, match="between 'prev_state' and 'state'"):
        read(columns)
    assert read(columns, keys={"prev_state": "state", "state": "next_state"})["observation", "state"][0, 0] == 0
    assert read(columns, keys={"prev_state": None})["observation", "state"][0, 0] == 1


def test_a_policys_statistics_are_no_dimensions_of_its_action(read):
    data = read({"state": ROWS, "action_0": 0.5, "action_mu_0": 0.4, "action_sigma_0": 0.1, "action_gripper": 1.0})
    assert data["action"][0].tolist() == [0.5, 1]


def test_end_flags_split_a_run_of_many_episodes(read):
    data = read({"run_id": ROWS // 12, "state": ROWS, "action": 0.5, "terminated": ROWS % 4 == 3})
    assert list(map(len, data.episodes())) == [4] * 6


def test_a_folder_with_a_file_for_each_step_is_one_episode(tmp_path):
    for name, step in (("steps", 1), ("snapshots", 1000)):
        (tmp_path / name).mkdir()
        for row in range(6):
            values = {"state": VALUES[row, :7].tolist(), "action": VALUES[row, 7:].tolist()}
            (tmp_path / name / f"step_{row * step}.json").write_text(json.dumps(values))
    assert np.allclose(lr.load_dataset(tmp_path / "steps")["action"], VALUES[:5, 7:])
    assert lr.load_dataset(tmp_path / "snapshots").num_episodes == 6
