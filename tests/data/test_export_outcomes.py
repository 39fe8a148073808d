"""Exports of buffers, views and mixes; and outcomes, which read back as the source has them in every format."""

import pickle

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.replay.leaving_out import leaving_out
from lerobot_rl.testing import lerobot_arm as arm
from lerobot_rl.testing import videos
from lerobot_rl.testing.episodes import assert_same, make_episode

FORMATS = ["buffer", "xarm", "lerobot"]
REWARD = ("next", "reward")


def exported(source, folder, format, **options):
    if format == "lerobot":
        options = {"fps": 30, "video": False} | options
    lr.convert(source, folder / "export", format=format, **options)
    return lr.load_dataset(folder / "export")


def outcomes(dataset):
    return dataset.table()["outcome"].tolist()


def returns(dataset):
    return dataset.table()["return"].tolist()


def pickled(folder, count=5, **more):
    random = np.random.default_rng(0)
    episodes = [
        {"observations": random.random((7, 2), "f4"), "actions": random.random((6, 1), "f4")}
        | {key: values[number] for key, values in more.items()}
        for number in range(count)
    ]
    (folder / "demos.pkl").write_bytes(pickle.dumps(episodes))
    return folder / "demos.pkl"


def unrewarded(kind, folder):
    if kind == "lerobot":
        return arm.write(folder / "source", arm.demonstrations("degrees", 5))
    if kind == "buffer":
        lr.convert(pickled(folder), folder / "source")
        return folder / "source"
    return pickled(folder)


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "replay", 100)
    for tag, length in enumerate([4, 1, 6, 6]):
        episode = make_episode(tag, length, terminal=tag != 2, success=tag in (0, 3), takeover=[2, 3])
        replay.extend(episode, task=f"task {tag % 2}", per_episode={"seed": tag} if tag == 3 else None)
    return replay


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("kind", "as_object"), [("pickle", False), ("lerobot", False), ("buffer", False), ("pickle", True)]
)
def test_labels_become_outcomes_and_rewards_and_the_rest_stay_unjudged(tmp_path, kind, as_object, format):
    source = unrewarded(kind, tmp_path)
    dataset = lr.load_dataset(source)
    dataset.edit(0, success=True), dataset.edit(2, success=False), dataset.edit(3, drop=True)
    export = exported(dataset if as_object else source, tmp_path, format)
    assert outcomes(export) == ["success", "unjudged", "failure", "unjudged"]
    assert returns(export) == [1, 0, 0, 0]


@pytest.mark.parametrize("format", FORMATS)
def test_failures_alone_bring_no_rewards(tmp_path, format):
    source = unrewarded("lerobot", tmp_path)
    lr.load_dataset(source).edit(1, success=False)
    export = exported(source, tmp_path, format)
    assert outcomes(export)[:3] == ["unjudged", "failure", "unjudged"] and not export.has_rewards


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("as_object", [False, True])
def test_one_marked_success_does_not_make_failures_of_the_others(tmp_path, format, as_object):
    source = pickled(tmp_path, 3, rewards=np.random.default_rng(1).random((3, 6)))
    dataset = lr.load_dataset(source)
    dataset.edit(1, success=True)
    assert outcomes(exported(dataset if as_object else source, tmp_path, format)) == ["unjudged", "success", "unjudged"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("as_object", [False, True])
@pytest.mark.parametrize("episodes", [[0, 1, 2], [0, 2]])
def test_outcomes_at_a_time_limit_hold_with_or_without_a_success_beside_them(tmp_path, format, as_object, episodes):
    last = np.arange(6) == 5
    successes = np.outer([False, True, False], last)
    source = pickled(tmp_path, 3, rewards=successes * 1.0, success=successes, truncated=[last] * 3)
    export = exported(lr.load_dataset(source) if as_object else source, tmp_path, format, episodes=episodes)
    assert outcomes(export) == [["failure", "success", "failure"][number] for number in episodes]
    assert returns(export) == [float(number == 1) for number in episodes]
    assert not export["next", "terminated"].any()


@pytest.mark.parametrize("format", FORMATS)
def test_a_view_is_exported_as_it_is_served(replay, tmp_path, format):
    view = replay.view("success")
    view.derive(REWARD, lambda episode: episode[REWARD] * 2, producer="doubled")
    export = exported(view, tmp_path, format)
    for key in ("action", ("observation", "image"), REWARD, "intervention"):
        assert torch.equal(export[key], view[key])
    assert [path.name for path in sorted(tmp_path.iterdir())] == ["export", "replay"]


def test_a_view_keeps_its_numbers_tasks_values_and_size_of_frames(replay, tmp_path):
    export = exported(replay.view(task="task 1", resize=2), tmp_path, "buffer", episodes=[3])
    assert (export.num_episodes, export.tasks, export.labels(0).per_episode["seed"]) == (1, ["task 1"], 3)
    assert export.schema["observation", "image"].shape == (3, 2, 2)
    with pytest.raises(lr.LeRobotRLError, match="no episode 0"):
        lr.convert(replay.view(task="task 1"), tmp_path / "other", episodes=[0])


@pytest.mark.parametrize("piece_bytes", [1, 1 << 20])
def test_each_stretch_of_selected_steps_becomes_an_episode(replay, tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr("lerobot_rl.replay.stretches._PIECE_BYTES", piece_bytes)
    view = replay.view(lambda episode: ~episode["intervention"])
    export = exported(view, tmp_path, "buffer")
    assert [len(episode) for episode in export.episodes()] == [2, 1, 2, 2, 2, 2]
    assert outcomes(export) == ["unjudged", "failure", "unjudged", "failure", "unjudged", "success"]
    assert_same(
        export[:].select("observation", ("next", "observation")), view[:].select("observation", ("next", "observation"))
    )


def test_a_view_of_video_is_copied_and_not_encoded_again(tmp_path):
    episodes = arm.demonstrations("degrees", 3)
    source = arm.write(tmp_path / "source", episodes, camera="observation.images.top", codec=f"{videos.H264} -g 2")
    view = lr.load_dataset(source).view(task=arm.TASKS[0])
    assert lr.convert(view, tmp_path / "export", format="lerobot") == []
    assert torch.equal(lr.load_dataset(tmp_path / "export")["observation", "top"], view["observation", "top"])
    assert arm.read(tmp_path / "export")[0]["features"].items() >= arm.read(source)[0]["features"].items()


@pytest.mark.parametrize("format", FORMATS)
def test_a_mix_gives_each_member_once_with_its_own_outcomes(tmp_path, format):
    (tmp_path / "b").mkdir()
    labelled, plain = lr.load_dataset(pickled(tmp_path, 2)), lr.load_dataset(pickled(tmp_path / "b", 3))
    labelled.edit(1, success=True)
    mix = lr.Mix([labelled, plain, plain], [0.9, 0.1, 0])
    assert "shares" in lr.convert(mix, tmp_path / "export", format=format, fps=10)[0]
    assert outcomes(lr.load_dataset(tmp_path / "export")) == ["unjudged", "success", *["unjudged"] * 3]


def test_a_copy_of_an_import_is_not_tied_to_its_source(tmp_path):
    source = pickled(tmp_path)
    exported(lr.load_dataset(source), tmp_path, "buffer").edit(0, drop=True)
    assert lr.load_dataset(source).num_episodes == 5


def test_an_empty_view_is_refused_and_transforms_are_said_to_be_lost(replay, tmp_path):
    with pytest.raises(lr.LeRobotRLError, match="no steps to write"):
        lr.convert(replay.view(lambda episode: False), tmp_path / "export")
    assert "transforms" in lr.convert(replay.view(transform=lr.RandomShift(1)), tmp_path / "export")[0]


@pytest.mark.parametrize("format", FORMATS)
def test_a_success_that_is_trimmed_off_is_no_failure(replay, tmp_path, format):
    replay.edit(0, keep=range(3))
    assert (
        outcomes(exported(replay, tmp_path, format))
        == outcomes(replay)
        == ["unjudged", "failure", "failure", "success"]
    )


@pytest.mark.parametrize("format", FORMATS)
def test_trimmed_and_dropped_steps_are_not_counted(replay, tmp_path, capsys, format):
    replay.edit(2, keep=range(1, 4)), replay.edit(0, drop=True)
    exported(replay.root, tmp_path, format)
    assert "export: 10 steps in 3 episodes" in capsys.readouterr().err.split("not kept")[0]


def simulated(folder, kind, succeeded):
    """Three episodes that run to a time limit. With `succeeded=None` they have no flags of success."""
    folder.mkdir()
    last = np.arange(6) == 5
    flags = {} if succeeded is None else {"success": np.outer(succeeded, last)}
    path = pickled(folder, 3, rewards=np.outer(succeeded or [0] * 3, last) * 1.0, truncated=[last] * 3, **flags)
    if kind == "file":
        return path
    lr.convert(path, folder / "buffer")
    return lr.load_dataset(folder / "buffer").view([0, 1, 2]) if kind == "view" else folder / "buffer"


def trained_on(dataset):
    return leaving_out(dataset, ["failures", "unjudged"]).num_episodes


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["file", "buffer", "view"])
def test_failures_that_are_copied_without_a_success_are_still_failures_and_nobodys_word(tmp_path, kind, format):
    export = exported(simulated(tmp_path / "a", kind, [False, True, False]), tmp_path, format, drop=[1])
    assert (outcomes(export), trained_on(export)) == (["failure", "failure"], 2)


@pytest.mark.parametrize("format", [*FORMATS, None])
@pytest.mark.parametrize("kinds", [("file", "file"), ("buffer", "buffer"), ("view", "file"), ("file", "buffer")])
def test_a_merge_makes_no_failure_of_an_episode_that_nobody_judged(tmp_path, kinds, format):
    if format is None and "view" in kinds:
        kinds = "buffer", "file"
    sources = [simulated(tmp_path / "a", kinds[0], None), simulated(tmp_path / "b", kinds[1], [False, True, False])]
    merged = exported(sources, tmp_path, format) if format else lr.load_dataset(sources)
    assert outcomes(merged) == [*["unjudged"] * 3, "failure", "success", "failure"]
    assert trained_on(merged) == 6


def test_views_of_the_failures_and_of_the_successes_merge_as_they_were(replay, tmp_path):
    export = exported([replay.view([1, 2]), replay.view("success")], tmp_path, "buffer")
    assert outcomes(export) == ["failure", "failure", "success", "success"]


def test_a_buffers_episodes_are_a_dataset_but_the_buffer_is_one_already(replay):
    assert torch.equal(lr.load_dataset(replay.view([0, 2]).episodes())["action"], replay.view([0, 2])["action"])
    with pytest.raises(lr.LeRobotRLError, match=r"^This ExperienceReplay is a dataset already"):
        lr.load_dataset(replay)
