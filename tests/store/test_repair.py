"""Damage any piece of a folder in any way, and compare what is saved with what was written."""

import json
import shutil

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.testing.episodes import IMAGE, WIDE, assert_same, make_episode, stored_images, with_images
from tests.paths import FIXTURES
from tests.store.damage import damage

LENGTHS = [5, 3, 1, 7, 4, 6, 2, 5, 3, 4, 6, 5]


def record(folder, capacity, frames=None):
    """Returns what is stored, by tag."""
    width = WIDE if frames else 7
    with lr.ExperienceReplay(folder, capacity, frames=frames) as replay:
        for tag, length in enumerate(LENGTHS):
            episode = make_episode(tag, length, terminal=tag % 2 == 0, success=tag % 4 == 0, width=width)
            replay.extend(episode, origin=("arm", tag))
    (folder / "metadata.json").write_text('{"fps": 30}')
    return by_tag(replay)


def by_tag(replay):
    episodes = (episode.exclude("episode", "frame_id") for episode in replay.episodes())
    return {int(episode["observation", "state"][0, 0]): episode for episode in episodes}


@pytest.fixture(scope="module", params=[(1000, None), (23, None), (16, "jpeg")], ids=str)
def original(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, record(folder, *request.param)


def repaired(folder, **options):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    losses = lr.repair(folder, destination := folder.with_name(f"{folder.name} repaired"), **options)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    replay = lr.ExperienceReplay(destination)
    assert replay.verify() == []
    return replay, "\n".join(losses)


def compare(saved, written):
    """Every saved step is one that was written. Returns the tags of the episodes that are whole."""
    assert list(saved) == sorted(saved)
    whole = set()
    for tag, episode in saved.items():
        expected = written[tag].clone()
        if len(episode) == len(expected):
            whole.add(tag)
        else:
            expected = expected[:-1]
            expected["next", "done"][-1] = expected["next", "truncated"][-1] = True
        assert_same(episode, expected)
    return whole


def named_in(losses, start):
    """The episodes in a line such as "episodes 1–3, 7, which are damaged"."""
    line = next((line for line in losses.splitlines() if line.startswith(start)), start)
    parts = [part.split("–") for part in line.removeprefix(start).split(", ") if part[:1].isdigit()]
    return {number for ends in parts for number in range(int(ends[0]), int(ends[-1]) + 1)}


@pytest.mark.parametrize("seed", range(18))
def test_damage_to_one_file_costs_only_what_it_touched(original, tmp_path, seed):
    (source, written), random = original, np.random.default_rng(seed)
    folder = shutil.copytree(source, tmp_path / "demos")
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    path = paths[seed % len(paths)]
    damage(path, random)
    # Zeros in place of what is missing make the folder open, so that its own `verify` can be the judge.
    judged = shutil.copytree(folder, tmp_path / "judged")
    expected = set(written)
    if path.suffix == ".bin" and path.name not in ("episodes.bin", "finals.bin"):
        with (judged / path.relative_to(folder)).open("ab") as file:
            file.truncate((source / path.relative_to(folder)).stat().st_size)
        expected -= set(lr.ExperienceReplay(judged).verify())
    try:
        replay, losses = repaired(folder)
    except lr.LeRobotRLError as error:
        assert ("Upgrade" in str(error) and path.name == "buffer.json") or not expected
        assert sorted(path.name for path in tmp_path.iterdir()) == ["demos", "judged"]
        return
    whole = compare(saved := by_tag(replay), written)
    if path.name in ("episodes.bin", "finals.bin"):
        assert set(saved) >= {tag for tag, episode in written.items() if len(episode) > 1}
    else:
        assert whole == expected
    assert named_in(losses, "episodes ") == set(written) - set(saved)
    assert named_in(losses, "the last step of episodes ") == set(saved) - whole


@pytest.mark.parametrize("seed", range(6))
def test_damage_to_several_files_never_gives_a_step_that_was_not_written(original, tmp_path, seed):
    (source, written), random = original, np.random.default_rng(seed)
    folder = shutil.copytree(source, tmp_path / "demos")
    damage(folder / ("head", "episodes.bin")[seed % 2], random)
    for path in random.choice(sorted([folder / "head", *folder.glob("*.bin")]), 2, replace=False):
        if path.exists():
            damage(path, random)
    try:
        replay, losses = repaired(folder)
    except lr.LeRobotRLError as error:
        assert "Nothing in" in str(error)
    else:
        assert losses
        compare(by_tag(replay), written)


def test_without_a_head_a_damaged_beginning_is_not_mistaken_for_an_evicted_one(tmp_path):
    written = record(folder := tmp_path / "demos", 23)
    row = lr.ExperienceReplay(folder).storage.folder.files.layout.row.itemsize
    (folder / "head").unlink()
    with (folder / "rows.bin").open("r+b") as file:
        file.seek(sum(LENGTHS) % 23 * row)
        file.write(bytes(row))
    replay, losses = repaired(folder)
    assert compare(by_tag(replay), written) == set(written) - {7}
    assert named_in(losses, "episodes ") == {7}


@pytest.mark.parametrize("kind", ["missing", "cut", "zeroed"])
def test_a_lost_head_costs_no_step_and_no_origin(original, tmp_path, kind):
    source, written = original
    damage(shutil.copytree(source, tmp_path / "demos") / "head", np.random.default_rng(0), kind)
    with pytest.raises(lr.LeRobotRLError, match=f"lerobot-rl repair {tmp_path}/demos DESTINATION"):
        lr.ExperienceReplay(tmp_path / "demos")
    replay, _ = repaired(tmp_path / "demos")
    assert compare(by_tag(replay), written) == set(written)
    assert (replay.capacity, replay.metadata["fps"]) == (lr.ExperienceReplay(source).capacity, 30)
    assert len(replay.extend(written[11], origin=("arm", 11))) == 0


def test_the_rows_alone_give_every_step_that_has_a_sound_successor(original, tmp_path):
    source, written = original
    folder = shutil.copytree(source, tmp_path / "demos")
    for name in ("head", "episodes.bin", "finals.bin", "buffer.json", "schema.json"):
        (folder / name).unlink()
    replay, losses = repaired(folder)
    assert compare(saved := by_tag(replay), written) == set()
    assert set(saved) == {tag for tag, episode in written.items() if len(episode) > 1}
    assert "terminal steps with a reward or success; keep_terminals=true" in losses

    shutil.rmtree(replay.root)
    replay, losses = repaired(folder, keep_terminals=True)
    terminal, expected = by_tag(replay)[10], written[10].clone()
    expected["next", "observation"][-1] = expected["observation"][-1]
    assert_same(terminal, expected)
    assert "the one before is repeated" in losses


def test_a_folder_of_version_1_is_repaired(tmp_path):
    folder = shutil.copytree(FIXTURES / "buffer_v1", tmp_path / "demos")
    written = by_tag(lr.ExperienceReplay(shutil.copytree(folder, tmp_path / "sound")))
    (folder / "head").unlink()
    with (folder / "f9.bin").open("r+b") as file:
        file.seek(5 * 3 * 5 * 7)
        file.write(bytes(20))
    replay, losses = repaired(folder)
    assert compare(by_tag(replay), written) == {0, 2}
    assert named_in(losses, "episodes ") == {1}
    (folder / "schema.json").unlink()
    with pytest.raises(lr.LeRobotRLError, match="no readable schema.json.*Copy that file"):
        lr.repair(folder, tmp_path / "other")


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_an_unfinished_episode_is_kept_as_truncated(tmp_path, saving_every_step, frames):
    written = record(tmp_path / "live", 1000, frames)
    replay, width = lr.ExperienceReplay(tmp_path / "live"), WIDE if frames else 7
    for step in make_episode(12, 9, width=width)[:4]:
        replay.add(step)
    folder = shutil.copytree(replay.root, tmp_path / "demos")
    (folder / "head").unlink()
    written[12] = with_images(make_episode(12, 3, width=width), stored_images(width))
    assert compare(by_tag(repaired(folder)[0]), written) == set(written)


def test_a_state_of_the_damaged_buffer_loads_into_the_repaired_one(tmp_path, caplog):
    record(folder := tmp_path / "demos", 1000)
    state = lr.ExperienceReplay(folder, sampler=lr.PrioritizedSampler(), batch_size=8).state_dict()
    (folder / "rows.bin").write_bytes((folder / "rows.bin").read_bytes()[:-10])
    repaired(folder)[0].close()
    shutil.rmtree(folder)
    (tmp_path / "demos repaired").rename(folder)
    replay = lr.ExperienceReplay(folder, 1000, sampler=lr.PrioritizedSampler())
    replay.load_state_dict(state)
    assert "was repaired" in caplog.text
    assert replay.sample()[IMAGE].shape == (8, 3, 5, 7)
    assert torch.equal(replay[:]["episode"].unique(), torch.arange(11))


def test_what_is_no_buffer_or_is_too_new_or_would_be_overwritten_is_refused(tmp_path):
    record(folder := tmp_path / "demos", 1000)
    with pytest.raises(lr.LeRobotRLError, match="is not a buffer"):
        lr.repair(tmp_path, tmp_path / "copy")
    with pytest.raises(lr.LeRobotRLError, match="already exists"):
        lr.repair(folder, folder)
    manifest = folder / "buffer.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(lr.LeRobotRLError, match="Upgrade"):
        lr.repair(folder, tmp_path / "copy")
