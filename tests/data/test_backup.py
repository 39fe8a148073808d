"""Buffer to buffer, `convert` changes nothing that it does not list, and never copies damage."""

import collections
import json
import os
import re
import shutil
import signal
import tracemalloc

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl import durable
from lerobot_rl.store.copying import files
from lerobot_rl.testing.episodes import IMAGE, WIDE, assert_same, make_episode
from tests.layouts import flat, save
from tests.store.damage import damage


def unusual_episode(tag, length, width=7):
    """With keys and dtypes that the import's rules would change."""
    episode, clock = make_episode(tag, length, width=width), 1.7e9 + 0.1 * torch.arange(length + 1).double()
    episode["observation", "Clock"], episode["next", "observation", "Clock"] = clock[:-1], clock[1:]
    return episode.update({"mask": torch.ones(length, 1), "action": episode["action"].to(torch.int16)})


def record(folder, tags, capacity=1000, frames=None, make=unusual_episode, **options):
    replay = lr.ExperienceReplay(folder, capacity, frames=frames, **options)
    for tag in tags:
        replay.extend(make(tag, 3 + tag % 4, width=WIDE if frames else 7), origin=("arm", tag))
    (folder / "metadata.json").write_text(json.dumps({"fps": 30, "operator": "Zoë"}))
    return replay


def tags_of(replay):
    return [int(episode["observation", "state"][0, 0]) for episode in replay.episodes()]


def unnumbered(episodes):
    return torch.cat(list(episodes)).exclude("episode", "frame_id")


def jpegs(replay, number):
    frames = replay.store.read_episode(number)[IMAGE]
    return [bytes(frames.chunks[chunk].data) for chunk in frames.numbers]


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_a_backup_is_exact_and_sampling_resumes_from_it(tmp_path, frames):
    source = record(tmp_path / "source", range(9), 20, frames, sampler=lr.PrioritizedSampler(), batch_size=8)
    source.derive("copy", lambda episode: episode["mask"], producer="a")
    source.delete_derived("copy", producer="a")
    source.update_priority(source.sample()["index"], torch.arange(1.0, 9.0))
    state = source.state_dict()
    assert lr.convert(source.root, tmp_path / "copy") == []
    steps, batch = source[:], source.sample()
    source.close()
    shutil.rmtree(source.root)
    copy = lr.ExperienceReplay((tmp_path / "copy").rename(source.root), 20, sampler=lr.PrioritizedSampler())
    assert_same(copy[:], steps)
    assert (copy.metadata, copy.frames) == ({"fps": 30, "operator": "Zoë"}, frames)
    copy.load_state_dict(state)
    assert_same(copy.sample(), batch)
    assert len(copy.extend(unusual_episode(0, 3, WIDE if frames else 7), origin=("arm", 0))) == 0


def test_what_a_backup_leaves_behind_is_listed(tmp_path):
    source = record(tmp_path / "source", range(2))
    source.view(resize=2)
    (source.root / "notes.txt").touch()
    derived, others = lr.convert(source.root, tmp_path / "copy")
    assert "derived columns" in derived and others.endswith("notes.txt")


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_a_backup_of_a_ring_that_is_being_written_is_sound(tmp_path, monkeypatch, frames):
    source, tags, copy_file = record(tmp_path / "source", range(9), 30, frames), [9, 10, 11], files._copy

    def write_meanwhile(*arguments):
        if tags:
            source.extend(unusual_episode(tags.pop(0), 4, WIDE if frames else 7))
        copy_file(*arguments)

    before = torch.cat(list(source.episodes()))
    monkeypatch.setattr(files, "_copy", write_meanwhile)
    assert lr.convert(source.root, tmp_path / "copy") == [
        "the 12 oldest steps, which the writer evicted during the copy"
    ]
    assert_same(torch.cat(list(lr.ExperienceReplay(tmp_path / "copy", 30).episodes())), before[12:])


def test_a_merge_keeps_keys_dtypes_origins_metadata_and_encoded_bytes(tmp_path):
    exact = lr.ExperienceReplay(tmp_path / "exact", 100)
    exact.extend(unusual_episode(7, 5, WIDE))
    encoded = record(tmp_path / "encoded", range(3), frames="jpeg")
    losses = lr.convert([exact.root, encoded.root, encoded.root], tmp_path / "merged", drop=[1, 4, 6])
    assert ["cannot resume" in losses[0], "origins of 1 episodes" in losses[1], len(losses)] == [True, True, 2]
    merged = lr.ExperienceReplay(tmp_path / "merged")
    assert_same(
        unnumbered(merged.episodes()), unnumbered([exact.episodes()[0], *(encoded.episodes()[n] for n in (1, 2, 1))])
    )
    assert (jpegs(merged, 2), merged.metadata) == (jpegs(encoded, 2), encoded.metadata)
    assert [len(merged.extend(unusual_episode(0, 3, WIDE), origin=("arm", tag))) for tag in range(3)] == [3, 0, 0]


def test_what_the_imports_rules_change_is_listed(tmp_path):
    source = record(tmp_path / "source", range(2))
    losses = "\n".join(lr.convert(source.root, tmp_path / "small", resize=2))
    for words in ("'observation.Clock'", "'action' as int16", "'mask'", "origins", "operator"):
        assert words in losses
    assert "image" not in losses


@pytest.mark.parametrize("seed", range(12))
def test_damage_is_refused_and_the_advice_leaves_out_just_that(tmp_path, seed):
    random, frames = np.random.default_rng(seed), "jpeg" if seed % 2 else None
    first, second = (record(tmp_path / name, range(8), 22, frames, make_episode) for name in ("first", "second"))
    sources, written = [second.root], list(second.episodes())
    numbers = [int(episode["episode"][0]) for episode in written]
    if seed % 3:
        sources, written = [first.root, second.root], [*first.episodes(), *written]
        numbers = list(range(len(written)))
    options = {"crop": [0, 0, 5, WIDE if frames else 7]} if seed % 4 > 1 else {}  # through the import's rules
    second.close()
    paths = [path for path in sorted(second.root.rglob("*.bin")) if path.name != "episodes.bin"]
    damage(random.choice(paths), random, random.choice(["cut", "zeroed", "noise"]))
    dropped = []
    try:
        lr.convert(sources, tmp_path / "copy", **options)  # a slot of finals.bin may be unused
    except lr.LeRobotRLError as error:
        assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]
        assert f"lerobot-rl repair {second.root} DESTINATION" in str(error)
        dropped = json.loads(re.search(r"drop=(\[[\d,]+\])", str(error))[1])
        if dropped == numbers:
            return
        lr.convert(sources, tmp_path / "copy", drop=dropped, **options)
    sound = [number for number in numbers if number not in dropped]
    lr.convert(sources, tmp_path / "chosen", episodes=sound, **options)
    expected = unnumbered(episode for number, episode in zip(numbers, written, strict=True) if number in sound)
    for name in ("copy", "chosen"):
        assert_same(unnumbered(lr.ExperienceReplay(tmp_path / name).episodes()), expected)
    for number in dropped[:1]:
        with pytest.raises(lr.LeRobotRLError, match=re.escape(f"drop={json.dumps(dropped, separators=',:')}")):
            lr.convert(sources, tmp_path / "other", drop=[other for other in dropped if other != number], **options)


def test_a_cut_file_costs_only_its_last_episode(tmp_path):
    record(tmp_path / "source", range(5), make=make_episode).close()
    rows = tmp_path / "source/rows.bin"
    rows.write_bytes(rows.read_bytes()[:-10])
    lr.convert(tmp_path / "source", tmp_path / "copy", drop=[4])
    assert tags_of(lr.ExperienceReplay(tmp_path / "copy")) == [0, 1, 2, 3]
    assert tags_of(lr.load_dataset(tmp_path / "source", drop=[4])) == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"drop": [0]}])
def test_a_copy_holds_far_less_than_an_episode(tmp_path, monkeypatch, options):
    for name in (
        "verify._BLOCK",
        "copying.files._BLOCK",
        "copying.target.PIECE",
    ):
        monkeypatch.setattr(f"lerobot_rl.store.{name}_BYTES", 100_000)
    monkeypatch.setattr("lerobot_rl.store.journal._READ_BYTES", 100_000)
    source = lr.ExperienceReplay(tmp_path / "source", 5000)
    source.extend(torch.cat([make_episode(0, 1, width=128), episode := make_episode(1, 4000, width=128)]))
    lr.convert(source.root, tmp_path / "warm", **options)
    tracemalloc.start()
    lr.convert(source.root, tmp_path / "copy", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < episode[IMAGE].numel() / 4
    assert_same(lr.ExperienceReplay(tmp_path / "copy").episodes()[-1], episode)


@pytest.mark.parametrize("options", [{}, {"drop": [0]}])
def test_a_copy_that_does_not_fit_is_refused_before_it_starts(tmp_path, monkeypatch, options):
    source = record(tmp_path / "source", range(8))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(4000))
    with pytest.raises(lr.LeRobotRLError, match="needs about 0.0.* MB of disk, and .* has 0.004 MB free"):
        lr.convert(source.root, tmp_path / "copy", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_killed_job_leaves_nothing_after_a_rerun_and_a_running_one_is_left_alone(tmp_path):
    source, destination = save(tmp_path / "data.pkl", flat()), tmp_path / "copy"
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with durable.new_path(destination) as draft:
                draft.mkdir()
                os.write(writing, b"!")
                signal.pause()
        finally:
            os._exit(1)
    try:
        os.close(writing)
        assert os.read(reading, 1)
        with pytest.raises(lr.LeRobotRLError, match="Another job is writing"):
            lr.convert(source, destination)
        assert list(tmp_path.glob(".*.draft"))
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(reading)
    lr.convert(source, destination)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "data.pkl"]


@pytest.mark.parametrize(("name", "needed"), [("copy", "0.6"), ("copy.pkl", "2.4")])
def test_an_import_or_export_that_does_not_fit_is_refused_before_it_starts(tmp_path, monkeypatch, name, needed):
    episodes = [{"pixels": np.zeros((11, 50, 100, 3), np.uint8), "actions": np.zeros((10, 1))}] * 3
    source = save(tmp_path / "data.pkl", episodes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(500_000))
    with pytest.raises(lr.LeRobotRLError, match=f"needs about {needed}.* MB of disk.* has 0.5 MB free"):
        lr.convert([source, source], tmp_path / name, drop=[0, 4])
    assert [path.name for path in tmp_path.iterdir()] == ["data.pkl"]
    lr.convert([source, source], tmp_path / name, resize=[25, 35], episodes=[4])
