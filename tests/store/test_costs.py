"""Copies, derived columns and edits take many episodes at once, and look only at what has changed."""

import contextlib
import json
import os
import resource
import shutil
import threading

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.store import record_file
from lerobot_rl.store.derived import inputs, stamps
from lerobot_rl.store.labels import editing, in_force, requests
from lerobot_rl.store.writer import EpisodeWriter
from lerobot_rl.testing.episodes import WIDE, assert_same, make_episode

pytestmark = pytest.mark.usefixtures("no_syncs")

STATE = ("observation", "state")
DOUBLE = ("observation", "double")


def episodes(count, length=3):
    return torch.cat([make_episode(0, length, image=False)] * count)


def edited_ring(folder, seed):
    """It has come round, and has tasks, values, origins and edits on some of its episodes."""
    random = np.random.default_rng(seed)
    replay = lr.ExperienceReplay(folder, 100)
    for tag in range(45):
        extras = {
            "task": random.choice([None, "lift", 7]),
            "per_episode": {"seed": tag} if random.random() < 0.1 else None,
            "origin": ("arm", tag) if random.random() < 0.1 else None,
        }
        replay.extend(make_episode(tag, int(random.integers(3, 6)), image=False), **extras)
        edits = [{"drop": True}, {"keep": slice(1, None)}, {"keep": slice(-1)}, {"reward": 9}, {"task": "push"}]
        if random.random() < 0.4:
            replay.edit(-1, **random.choice(edits))
    return replay


def without_numbers(episode):
    return episode.exclude("episode", "frame_id", "task_index", "task", "per_episode")


COPIES = {"drop": lambda source, copy: lr.convert(source, copy, drop=[30]), "repair": lr.repair}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_stores_short_episodes_in_a_few_writes_even_if_all_are_edited(tmp_path, count_calls, how):
    source = lr.ExperienceReplay(tmp_path / "source", 1000)
    source.extend(episodes(300), task="lift")
    source.edit(range(300), reward=2)
    writes = count_calls(EpisodeWriter, "write")
    COPIES[how](source.root, tmp_path / "copy")
    assert 1 <= len(writes) <= 2
    assert lr.ExperienceReplay(tmp_path / "copy").num_episodes == 300 - (how == "drop")


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("seed", range(3))
def test_episodes_that_are_copied_together_keep_their_own_labels(tmp_path, seed, how):
    source = edited_ring(tmp_path / "source", seed)
    COPIES[how](source.root, tmp_path / "copy")
    copy = lr.ExperienceReplay(tmp_path / "copy")
    for _ in ("as edited", "as recorded"):
        expected = [episode for episode in source.episodes() if how == "repair" or episode["episode"][0] != 30]
        for copied, original in zip(copy.episodes(), expected, strict=True):
            assert_same(copied, without_numbers(original))
            labels = [each.labels(int(e["episode"][0])) for each, e in ((copy, copied), (source, original))]
            assert (labels[0].task, labels[0].per_episode) == (labels[1].task, labels[1].per_episode)
        for each in (source, copy):
            each.edit(each.store.numbers, reset=True)


@contextlib.contextmanager
def spare_descriptors(count):
    """Beyond those that other tests have left open."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("buffers", "descriptors", "name", "options"),
    [(400, 256, "merged", {}), (60, 40, "merged", {"resize": 4}), (60, 40, "merged.pkl", {})],
)
def test_a_merge_holds_no_descriptor_for_each_of_its_sources(tmp_path, buffers, descriptors, name, options):
    with lr.ExperienceReplay(tmp_path / "one", 10, frames="jpeg") as one:
        one.extend(make_episode(0, 2, width=WIDE), task="lift", per_episode={"seed": 5})
    parts = [shutil.copytree(one.root, tmp_path / f"part{number}", copy_function=os.link) for number in range(buffers)]
    with spare_descriptors(descriptors):
        lr.convert(parts, tmp_path / name, **options)
    merged = lr.load_dataset(tmp_path / name)
    assert merged.num_episodes == buffers
    assert name.endswith(".pkl") or merged.labels(-1).per_episode == {"seed": 5}


def test_an_export_of_more_buffers_than_can_be_open_at_once_has_the_last_ones_edit(tmp_path):
    rows = {"observations": np.arange(8.0).reshape(4, 2), "actions": np.ones((4, 1)), "timeouts": np.arange(4) == 3}
    lr.convert(rows, tmp_path / "one")
    parts = [shutil.copytree(tmp_path / "one", tmp_path / f"part{number}") for number in range(20)]
    lr.load_dataset(parts[-1]).edit(0, success=True)
    with spare_descriptors(40):
        lr.convert(parts, tmp_path / "merged.pkl")
    assert lr.load_dataset(tmp_path / "merged.pkl")[:]["next", "reward"].sum() == 1


def step_cost(steps):
    return steps["next", "reward"] - 1


@pytest.mark.parametrize("per_step", [False, True])
def test_short_episodes_are_read_and_derived_values_written_many_at_a_time(tmp_path, count_calls, per_step):
    replay = lr.ExperienceReplay(tmp_path, 1000)
    replay.extend(episodes(300))
    reads = count_calls(inputs.EpisodeInputs, "_read")
    writes = count_calls(record_file.RecordFile, "write")
    pieces = count_calls(inputs, "lazy_tensordict")
    replay.derive("cost", step_cost, producer="a", per_step=per_step)
    assert (len(reads), len(writes), len(pieces)) == (2, 4, 2 if per_step else 300)
    assert torch.equal(replay["cost"], step_cost(replay))


def test_a_large_result_bounds_how_many_episodes_are_derived_at_once(tmp_path, monkeypatch, count_calls):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 50_000)
    replay = lr.ExperienceReplay(tmp_path, 1000)
    replay.extend(episodes(40))
    writes = count_calls(record_file.RecordFile, "write")
    replay.derive("wide", lambda steps: torch.zeros(len(steps), 1000), producer="a", per_step=True)
    assert 20_000 < max(records.nbytes for _, _, records in writes) <= 50_000


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_episodes_that_are_derived_together_get_their_own_values(tmp_path, seed, per_step):
    reused = torch.zeros(200, 2)

    def following(steps):
        return reused[: len(steps)].copy_(steps["next"][STATE] + steps["index"][:, None] + steps["next", "reward"])

    replay = edited_ring(tmp_path, seed)
    replay.derive("following", following, producer="a", per_step=per_step, trust_producer=True)
    replay.derive(DOUBLE, lambda seen: 2 * seen[STATE], producer="a", per_step=per_step)
    for _ in ("as edited", "as recorded"):
        len(replay[:])
        # A copy's files are all read and checked, and without a function it could not be made good.
        copy = lr.ExperienceReplay(shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name} {_}")))
        copy.derive("following", producer="a")
        copy.derive(DOUBLE, producer="a")
        steps = copy[:]
        assert torch.equal(steps["following"], following(steps))
        assert torch.equal(steps[DOUBLE], 2 * steps[STATE])
        assert torch.equal(steps["next"][DOUBLE], 2 * steps["next"][STATE])
        replay.edit(replay.store.numbers, reset=True)


def test_a_value_that_is_not_finite_is_placed_among_episodes_that_came_together(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 1000)
    replay.extend(episodes(9))
    with pytest.raises(lr.LeRobotRLError, match="not finite at step 1 of episode 5"):
        replay.derive("inverse", lambda steps: 1 / (steps["index"] - 16), producer="a", per_step=True)


def test_a_derived_column_looks_only_at_the_edits_that_have_changed(tmp_path, count_calls):
    replay = lr.ExperienceReplay(tmp_path, 1000)
    replay.extend(episodes(300))
    replay.edit(range(300), reward=2)
    replay.derive("cost", step_cost, producer="a")
    follower = replay.view()
    reader = lr.ExperienceReplay(tmp_path, read_only=True)
    reader.derive("cost", producer="a")

    def write_and_sample():
        replay.extend(episodes(1))
        for each in (replay, follower, reader):
            each.sample(1)

    write_and_sample()
    compared = count_calls(stamps, "stamp_of")
    parsed = count_calls(json, "loads")
    serialised = count_calls(json, "dumps")
    write_and_sample()
    assert len(compared) < 10
    assert max(len(str(arguments[0])) for arguments in parsed + serialised) < 1500
    replay.edit(7, reward=5)
    assert replay.episodes()[7]["cost"][-1] == 4
    assert len(compared) < 20


def test_the_edits_of_evicted_episodes_are_forgotten_and_the_others_packed_once(tmp_path, count_calls):
    replay = lr.ExperienceReplay(tmp_path, 30)
    for lap in range(20):
        replay.extend(episodes(10))
        replay.edit(replay.episode_numbers(), reward=lap)
    for each in (replay, lr.ExperienceReplay(tmp_path)):
        assert sorted(each.store.edits) == list(range(190, 200))
        assert each["next", "reward"][2::3].unique().tolist() == [19]
    packed = count_calls(in_force, "packed_rule")
    replay.edit(-1, drop=True)
    assert len(replay.sample(5)) == 5
    assert len(packed) <= 2


def test_an_edit_reads_each_of_its_episodes_once(tmp_path, count_calls):
    replay = lr.ExperienceReplay(tmp_path, 30)
    replay.extend(episodes(10))
    reads = count_calls(requests, "recorded_outcomes")
    replay.edit(range(10), success=True)
    assert len(reads) == 10


def test_an_edit_that_comes_while_another_waits_for_the_log_is_kept(tmp_path, monkeypatch):
    replay = lr.ExperienceReplay(tmp_path, 30)
    replay.extend(episodes(1))
    labelling = editing.labelling

    def after_another(folder):
        monkeypatch.setattr(editing, "labelling", labelling)
        other = threading.Thread(target=lambda: lr.ExperienceReplay(tmp_path).edit(0, reward=5))
        other.start()
        other.join()
        return labelling(folder)

    monkeypatch.setattr(editing, "labelling", after_another)
    replay.edit(0, task="lift")
    assert (replay.labels(0).task, replay.labels(0).reward) == ("lift", 5)


def test_an_undo_still_takes_back_the_latest_edit_once_its_episode_is_evicted(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 9)
    replay.extend(episodes(3))
    replay.edit(2, reward=5)
    replay.edit(0, drop=True)
    replay.extend(episodes(1), task="lift")
    assert lr.ExperienceReplay(tmp_path).undo() == [0]
    assert replay.labels(2).reward == 5


def test_sampling_resumes_exactly_in_a_process_that_has_forgotten_more_edits(tmp_path):
    options = {"batch_size": 8, "prefetch": 2, "seed": 0}
    replay = lr.ExperienceReplay(tmp_path, 30, **options)
    replay.extend(episodes(10))
    replay.edit([0, 8], drop=True)
    replay.extend(episodes(4))
    replay.sample()
    state = replay.state_dict()
    resumed = lr.ExperienceReplay(tmp_path, **options)
    assert (sorted(replay.store.edits), sorted(resumed.store.edits)) == ([0, 8], [8])
    resumed.load_state_dict(state)
    for _ in range(4):
        assert_same(resumed.sample(), replay.sample())
