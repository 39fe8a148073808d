"""Edits of imported datasets, and the command."""

import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same
from tests.paths import FIXTURES
from tests.store.naive_labels import sparse_episode

STATE = ("observation", "state")


def trajectory(tag):
    states = np.stack([np.full(7, tag), np.arange(7)], 1).astype("f4")
    return {"observations": states, "actions": np.zeros((6, 1), "f4"), "rewards": np.zeros(6, "f4")}


def save(path, tags):
    path.write_bytes(pickle.dumps(list(map(trajectory, tags))))
    return path


def summary(replay):
    """Each episode's tag, first time, length and total reward."""
    return [(*e[STATE][0].int().tolist(), len(e), int(e["next", "reward"].sum())) for e in replay.episodes()]


EDITED = [(0, 0, 6, 0), (2, 1, 4, 1), (3, 0, 6, 0)]


@pytest.fixture
def source(tmp_path):
    path = save(tmp_path / "démos 1.pkl", range(4))
    demos = lr.load_dataset(path)
    demos.edit(1, drop=True)
    demos.edit(2, keep=range(1, 5), success=True, task="lift")
    assert summary(demos) == EDITED
    return path


def test_edits_outlive_the_cache_and_can_still_be_undone(source):
    os.utime(source)
    assert summary(lr.load_dataset(source)) == EDITED
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    demos = lr.load_dataset(source)
    assert summary(demos) == EDITED and demos.tasks == ["lift"]
    assert (demos.undo(), demos.undo()) == ([2], [1])
    assert summary(lr.load_dataset(source)) == [(tag, 0, 6, 0) for tag in range(4)]
    with pytest.raises(lr.LeRobotRLError, match="no edit to undo"):
        demos.undo()


def test_edits_follow_their_episodes_and_never_pass_to_others(source, tmp_path, caplog):
    other = save(tmp_path / "other.pkl", [7, 1])
    assert summary(lr.load_dataset(source, episodes=[2, 3])) == EDITED[1:]
    assert summary(lr.load_dataset(other)) == [(7, 0, 6, 0), (1, 0, 6, 0)]
    assert summary(lr.load_dataset([save(other, [7]), source])) == [(7, 0, 6, 0), *EDITED]
    assert "match no episode" not in caplog.text
    assert summary(lr.load_dataset(save(source, [2, 8]))) == [EDITED[1], (8, 0, 6, 0)]
    assert "1 edits that match no episode" in caplog.text


def test_a_failure_stays_one_when_all_episodes_are_loaded_as_successes(tmp_path):
    """That keeps each last step, which is otherwise dropped for want of a next observation."""
    times = np.array([0, 1, 2, 3, 3, 3])  # the arm stands still at the end
    episodes = [
        {"observations": trajectory(tag)["observations"][times], "actions": np.ones((6, 1))} for tag in range(3)
    ]
    (path := tmp_path / "demos.pkl").write_bytes(pickle.dumps(episodes))
    (demos := lr.load_dataset(path)).edit(1, success=False)
    lr.convert(path, tmp_path / "buffer", success=True)
    assert len(demos) == 15
    for loaded in (lr.load_dataset(path, success=True), lr.load_dataset(tmp_path / "buffer")):
        assert summary(loaded) == [(0, 0, 6, 1), (1, 0, 6, 0), (2, 0, 6, 1)]


def test_marked_successes_give_sparse_rewards_to_a_dataset_without_any(tmp_path, caplog):
    episodes = [{key: trajectory(tag)[key] for key in ("observations", "actions")} for tag in range(4)]
    (path := tmp_path / "demos.pkl").write_bytes(pickle.dumps(episodes))
    lr.load_dataset(path).edit(1, success=False)
    unrewarded = lr.load_dataset(path)
    assert not unrewarded.has_rewards
    unrewarded.edit([0, 3], success=True)
    caplog.clear()

    def rewards(dataset):
        return [episode["next", "reward"][:, 0].tolist() for episode in dataset.episodes()]

    paid, unpaid, demos = [0, 0, 0, 0, 0, 1], [0] * 6, lr.load_dataset(path)
    assert rewards(demos) == [paid, unpaid, unpaid, paid] and "no rewards" not in caplog.text
    assert lr.make_agent("iql", dataset=demos).needs_rewards
    demos.edit(0, success=False)
    demos.edit(2, success=True, keep=range(3))
    assert rewards(demos) == rewards(lr.load_dataset(path)) == [unpaid, unpaid, [0, 0, 1], paid]
    assert rewards(pickle.loads(pickle.dumps(demos))) == rewards(demos)  # as a DataLoader's worker gets it
    demos.derive(("next", "reward"), lambda steps: steps["action"] + 2, producer="a later relabelling")
    assert rewards(demos)[1] == [2] * 6


def test_one_of_two_equal_episodes_is_dropped(tmp_path):
    lr.load_dataset(path := save(tmp_path / "twice.pkl", [5, 5])).edit(1, drop=True)
    os.utime(path)
    assert [int(episode["episode"][0]) for episode in lr.load_dataset(path).episodes()] == [0]


def test_a_learner_that_loaded_other_options_sees_an_edit(source, cli):
    learner = lr.load_dataset(source, drop=[0])
    cli("edit", source, "drop=[3]")
    assert summary(learner) == [EDITED[1]]


@pytest.mark.parametrize("name", ["buffer", "out.pkl"])
def test_a_conversion_has_the_edited_episodes(source, tmp_path, name):
    lr.convert(source, tmp_path / name)
    assert summary(lr.load_dataset(tmp_path / name)) == EDITED


def test_a_backup_of_a_cache_has_edits_of_its_own(source, tmp_path):
    assert lr.convert(lr.load_dataset(source).root, tmp_path / "copy") == []
    (copy := lr.load_dataset(tmp_path / "copy")).edit(0, drop=True)
    assert (summary(copy), summary(lr.load_dataset(source))) == (EDITED[1:], EDITED)


def test_a_resampled_import_is_made_again_with_its_sources_edits(source, tmp_path):
    lr.convert(source, buffer := tmp_path / "buffer", fps=30)
    for path, options in ((source, {"fps": 30}), (buffer, {"fps": 15, "relative": []})):
        demos = lr.load_dataset(path, **options)
        assert demos.num_episodes == 3
        with pytest.raises(lr.LeRobotRLError, match="cannot be edited.*load this again"):
            demos.edit(0, drop=True)
        lr.load_dataset(path).edit(0, drop=True)
        assert [tag for tag, *_ in summary(lr.load_dataset(path, **options))] == [2, 3]


@pytest.mark.parametrize("destination", ["merged", "merged.pkl"])
def test_an_episode_that_an_edit_has_dropped_keeps_its_number_in_a_merge(cli, destination):
    for name, tags in ("a", [0, 1, 2]), ("b", [3, 4, 5]):
        lr.convert(save(Path(f"{name}.pkl"), tags), name)
    cli("edit", "a", "drop=[1]")
    cli("convert", "a", "b", destination, "drop=[4]")
    assert [tag for tag, *_ in summary(lr.load_dataset(destination))] == [0, 2, 3, 5]
    assert [tag for tag, *_ in summary(lr.load_dataset("a", drop=[1, 2]))] == [0]


def test_many_short_episodes_of_a_buffer_are_read_together_as_they_are_alone(cli):
    replay = lr.ExperienceReplay("ring", 150)
    for tag in range(50):
        episode = sparse_episode(tag, 1 + tag % 7, success=tag % 3 == 0, image=False)
        replay.extend(episode, task=[None, "a", 4][tag % 3], per_episode={"seed": tag} if tag == 30 else None)
    replay.edit(20, keep=range(1, 3))
    replay.edit(25, drop=True)
    wanted = [episode for episode in replay.episodes() if episode["episode"][0] != 40]
    imported = lr.load_dataset("ring", drop=[40])
    for actual, episode in zip(imported.episodes(), wanted, strict=True):
        assert_same(actual, episode.exclude("episode", "frame_id", "task_index"))
        assert (actual["task"], "per_episode" in actual) == (episode["task"], "per_episode" in episode)
    successes = replay.view("success").num_episodes / replay.num_episodes
    report = cli("inspect", "ring")
    assert f"steps         {len(replay)}\n" in report and f"{successes:.1%} of episodes" in report
    assert f"{replay.view(task='a').num_episodes}  a\n" in report

    with (replay.root / "finals.bin").open("r+b") as file:
        file.seek(8 * int(replay.storage.folder.latest().table["final_slot"][45]))
        file.write(b"damage")
    assert replay.verify() == [45] and "episodes 45 of" in cli("inspect", "ring")


def test_the_command_makes_one_edit_lists_and_undoes(cli):
    replay = lr.ExperienceReplay("demos", 100)
    for tag in range(5):
        replay.extend(sparse_episode(tag, 6, success=True))
    assert cli("edit", "demos") == "No episode has been edited.\n"
    assert cli("edit", "demos", "failure=[1,3]", "drop=3:") == (
        "episode 1: failure\nepisode 3: dropped, failure\nepisode 4: dropped\n"
    )
    for keep, kept in {"1:4": (1, 4), "2:": (2, 6), ":-1": (0, 5), "[3,5]": (3, 5)}.items():
        cli("edit", "demos", "episodes=0", f"keep={keep}")
        assert replay.labels(0).keep == range(*kept)
    for task in ['=1+1, "now" ${x} <b>é: [a]', "007", "true"]:
        cli("edit", "demos", "episodes=all", f"task={task}")
        assert {replay.labels(number).task for number in range(5)} == {task}
    assert "Nothing changed" in cli("edit", "demos", "failure=1")
    cli("edit", "demos", "episodes=-1", "task=")
    assert cli("edit", "demos").endswith("episode 4: dropped, no task\n")
    assert cli("edit", "demos", "reset=all").count("as recorded") == 5 and len(replay) == 30
    cli("edit", "demos", "undo=true")
    assert len(replay) == 14


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["drop=[1,9]"], "no episode 9; the dataset has 0–3"),
        (["drop=some"], "takes episodes"),
        (["success=[1]", "failure=[0:2]"], "1 cannot be both"),
        (["keep=1:3"], "Say which episodes"),
        (["episodes=[1]"], "goes with keep="),
        (["episodes=[1]", "keep=3"], "as in 30:400"),
        (["drop=[0]", "episodes=[3]", "keep=1:30"], "has the steps 0 to 5"),
        (["undo=true", "drop=[1]"], "cannot go with drop="),
    ],
)
def test_the_command_refuses_by_name(cli, source, arguments, message):
    assert message in cli("edit", source, *arguments, status=1)
    assert summary(lr.load_dataset(source)) == EDITED


def test_the_command_numbers_episodes_as_their_source_does(cli):
    with h5py.File("demos.hdf5", "w") as file:
        for tag in (2, 5, 9):
            for key, value in trajectory(tag).items():
                file[f"episode_{tag}/{key}"] = value
    by_the_import = summary(lr.load_dataset("demos.hdf5", drop=[2]))
    assert cli("edit", "demos.hdf5", "drop=[2]") == "episode 2: dropped\n"
    assert summary(lr.load_dataset("demos.hdf5")) == by_the_import


def test_the_command_places_a_success_and_walks_the_history(cli, source):
    assert cli("edit", source, "episodes=0", "success_at=2") == "episode 0: success, last reward 1, keeps steps 0:3\n"
    assert cli("edit", source, "restore=all") == "episode 1: as recorded\n"
    cli("edit", source, "undo=true")
    assert [line.partition("  ")[2] for line in cli("edit", source, "history=true").splitlines()][-2:] == [
        "episode 0: success, trimmed",
        "episode 1: restored (undone)",
    ]
    assert cli("edit", source, "redo=true") == "episode 1: as recorded\n"


def test_the_command_takes_flags_and_trims_idle_steps(cli):
    random = np.random.default_rng(0)
    episodes = []
    for number in range(20):
        times = np.arange(41) if number != 3 else np.concatenate([np.zeros(20), np.arange(21)])
        states = np.sin(times[:, None] / 9 + random.random(3)).astype("f4")
        episodes.append({"observations": states, "actions": np.diff(states, axis=0)})
    Path("demos.pkl").write_bytes(pickle.dumps([*episodes, episodes[5]]))
    assert cli("edit", "demos.pkl", "drop=duplicate") == "episode 20: dropped\n"
    assert cli("edit", "demos.pkl", "trim_idle=idle") == "episode 3: keeps steps 20:40\n"
    assert cli("edit", "demos.pkl", "reset=all").count("as recorded") == 2
    flagged = lr.load_dataset("demos.pkl").view("flagged").episode_numbers()
    assert cli("edit", "demos.pkl", "drop=flagged") == "".join(f"episode {number}: dropped\n" for number in flagged)
    assert {3, 20} <= set(flagged)


def test_the_command_takes_the_options_that_a_dataset_needs(cli):
    steps = np.arange(12, dtype="f4")[:, None]
    Path("joined.pkl").write_bytes(pickle.dumps({"observations": steps, "actions": steps}))
    cli("edit", "joined.pkl", "episode_length=4", "drop=1")
    assert list(lr.load_dataset("joined.pkl", episode_length=4).episode_numbers()) == [0, 2]
    assert lr.load_dataset("joined.pkl", episode_length=3).num_episodes == 4


def test_the_first_releases_edits_apply(tmp_path, monkeypatch):
    monkeypatch.setattr("lerobot_rl.migrations.edits.path_hash", lambda path: "fixture")
    shutil.copytree(FIXTURES / "import_edits_v1", Path(os.environ["XDG_DATA_HOME"], "lerobot_rl/edits"))
    assert summary(lr.load_dataset(save(tmp_path / "demos.pkl", range(4)))) == EDITED


def test_each_edit_adds_as_much_to_the_log_however_many_files_there_are(tmp_path, no_syncs):
    growth = []
    for count in (3, 40):
        (folder := tmp_path / f"of_{count}").mkdir()
        for tag in range(count):
            save(folder / f"episode_{tag}.pkl", [tag])
        demos = lr.load_dataset(folder)
        demos.edit(0, drop=True)
        before = (folder / "lerobot_rl.labels").stat().st_size
        demos.edit(1, drop=True)
        growth.append((folder / "lerobot_rl.labels").stat().st_size - before)
    assert growth[0] == growth[1] < 300
