import gc
import shutil

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same, make_episode, stamped


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=20)
    replay.extend(make_episode(0, 4))
    return replay


def spoil(key, change):
    episode = make_episode(1, 4)
    return episode.exclude(key) if change is None else episode.set(key, change(episode.get(key, None)))


def bytes_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def poison(values):
    values[2] = torch.nan
    return values


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("action", None, "'action' is missing"),
        (("next", "reward"), None, "'next.reward' is missing"),
        (("next", "observation", "image"), None, "'next.observation.image' is missing"),
        ("timestamp", lambda _: torch.zeros(4), "'timestamp' is float32 .* missing in the buffer"),
        ("action", lambda values: values[:, :1], r"'action' is float32 \[1\]"),
        (("observation", "image"), lambda values: values / 255, "'observation.image' is float32"),
        (("observation", "state"), lambda values: values.double(), "'observation.state' is float64"),
        ("action", lambda values: values.bfloat16(), "'action' is torch.bfloat16"),
        ("action", poison, "'action' is not finite at step 2"),
        (("next", "observation", "state"), poison, "'next.observation.state' is not finite at step 2"),
        (("next", "terminated"), lambda values: ~values, "'next.done' must equal"),
        ("remark", lambda _: "lift", "'remark' is not a tensor"),
    ],
)
def test_a_refused_write_names_the_key_and_changes_nothing(replay, key, change, message):
    replay.add(make_episode(2, 2)[0])
    before = bytes_in(replay.root)
    with pytest.raises(lr.LeRobotRLError, match=message):
        replay.extend(spoil(key, change))
    assert len(replay) == 4
    assert bytes_in(replay.root) == before
    replay.add(make_episode(2, 2)[1])
    assert_same(replay.episodes()[-1], make_episode(2, 2))


def test_a_refused_first_episode_does_not_fix_the_schema(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=20)
    floats = make_episode(0, 4).apply(lambda values: values.float() if values.dtype == torch.uint8 else values)
    with pytest.raises(lr.LeRobotRLError, match=r"images must be uint8 \[3, H, W\]"):
        replay.extend(floats)
    with pytest.raises(lr.LeRobotRLError, match="21 steps exceeds the capacity of 20"):
        replay.extend(make_episode(0, 21))
    replay.extend(make_episode(0, 4, image=False))
    assert ("observation", "image") not in replay.schema


def test_one_bad_episode_refuses_the_whole_call(replay):
    with pytest.raises(lr.LeRobotRLError):
        replay.extend(torch.cat([make_episode(1, 3), make_episode(2, 21)]))
    assert replay.num_episodes == 1


def test_one_call_may_hold_more_episodes_than_fit(replay):
    episodes = [make_episode(tag, 7) for tag in range(1, 6)]
    assert replay.extend(torch.cat(episodes)).tolist() == list(range(4, 39))
    assert_same(torch.cat(list(replay.episodes())), torch.cat(episodes)[-20:])


def test_episodes_written_together_are_stored_as_if_one_by_one(tmp_path):
    together, apart = (lr.ExperienceReplay(tmp_path / name, capacity=17) for name in ("together", "apart"))
    for call, lengths in enumerate([(3, 1, 5), (2, 2), (1, 1, 1, 1, 6), (9, 8), (1, 4, 2)]):
        episodes = [make_episode(10 * call + n, length, terminal=n == 1) for n, length in enumerate(lengths)]
        together.extend(torch.cat(episodes), task=f"task {call}")
        for episode in episodes:
            apart.extend(episode, task=f"task {call}")
        assert_same(together[:], apart[:])
        assert together.verify() == []


def test_optional_keys_have_defaults_and_bookkeeping_is_not_stored(replay):
    episode = make_episode(1, 3, terminal=True)
    bare = episode.exclude("intervention", ("next", "success"), ("next", "done"), ("next", "truncated"))
    bare.update({"done": torch.zeros(3, 1), "step_count": torch.arange(3), "episode": torch.full((3,), 77)})
    replay.extend(bare)
    assert_same(replay.episodes()[1], stamped(episode, 1))
    assert "step_count" not in replay.episodes()[1]


def test_further_tensors_are_stored(tmp_path):
    episode = make_episode(0, 3).update({"timestamp": torch.rand(3, dtype=torch.float64), "wide": torch.rand(3, 999)})
    episode["next", "penalty"] = torch.arange(3, dtype=torch.int16)
    lr.ExperienceReplay(tmp_path, capacity=5).extend(episode)
    assert_same(lr.ExperienceReplay(tmp_path).episodes()[0], episode)


def test_writing_does_not_change_the_callers_episode(replay):
    episode = make_episode(1, 3)[:2]
    replay.extend(episode)
    replay.flush()
    assert_same(make_episode(1, 3)[:2], episode)


def test_steps_are_invisible_until_their_episode_ends(replay):
    episode = make_episode(1, 3)
    for step in episode.clone()[:2]:
        assert len(replay.add(step)) == 0
        step.zero_()  # callers reuse their tensors
    assert len(replay) == len(lr.ExperienceReplay(replay.root)) == 4
    assert replay.add(episode[2]).tolist() == [4, 5, 6]
    assert_same(replay.episodes()[1], episode)


def test_streams_are_staged_apart(replay):
    left, right = make_episode(1, 4), make_episode(2, 4)
    for first, second in zip(left, right, strict=True):
        replay.add(first, stream="left")
        replay.add(second, stream="right")
    both = torch.stack([left, right])
    replay.extend(both[:, :3])
    replay.add(both[:, 3])
    assert_same(torch.cat(list(replay.episodes()[1:])), torch.cat([left, right, left, right]))


@pytest.mark.parametrize("how", ["close", "flush", "drop"])
def test_an_unfinished_episode_is_kept_as_truncated(tmp_path, how):
    replay = lr.ExperienceReplay(tmp_path, capacity=20)
    replay.extend(make_episode(1, 5, terminal=True)[:3])
    if how == "drop":
        del replay
        gc.collect()
    else:
        getattr(replay, how)()
    assert_same(lr.ExperienceReplay(tmp_path).episodes()[0], make_episode(1, 3))


@pytest.mark.parametrize("in_one_call", [True, False])
def test_a_gap_between_takeover_bursts_cuts_the_episode(replay, in_one_call, caplog):
    steps = make_episode(1, 9)[[0, 1, 5, 6, 7, 8]]
    for part in [steps] if in_one_call else [steps[:2], steps[2:]]:
        replay.extend(part)
    first, second = replay.episodes()[1:]
    assert_same(first, make_episode(1, 2))
    assert_same(second, steps[2:])
    assert caplog.records


def test_an_origin_is_stored_once_even_after_eviction_and_reopening(replay):
    assert len(replay.extend(make_episode(1, 5), origin=("arm é", 7))) == 5
    assert len(replay.extend(make_episode(1, 5), origin=("arm é", 7))) == 0
    replay.extend(make_episode(2, 20))
    replay.close()
    reopened = lr.ExperienceReplay(replay.root)
    assert len(reopened.extend(make_episode(1, 5), origin=("arm é", 7))) == 0
    assert len(reopened.extend(make_episode(1, 5), origin=("arm é", 6))) == 5
    assert len(reopened.extend(make_episode(1, 5), origin=("other", 7))) == 5
    with pytest.raises(lr.LeRobotRLError, match="must end with"):
        reopened.extend(make_episode(1, 5)[:2], origin=("other", 8))


def test_final_observations_reuse_their_slots(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=12)
    sizes = set()
    for tag in range(30):
        replay.extend(make_episode(tag, 4))
        sizes.add((tmp_path / "finals.bin").stat().st_size)
    assert len(sizes) == 3


def test_closed_and_read_only_buffers_and_views_refuse_writes_but_sample(replay):
    view, read_only = replay.view(), lr.ExperienceReplay(replay.root, read_only=True)
    replay.close()
    for buffer, reason in ((replay, "closed"), (read_only, "read-only"), (view, "view")):
        with pytest.raises(lr.LeRobotRLError, match=reason):
            buffer.extend(make_episode(1, 2))
        assert buffer.sample(3).shape == (3,)


def test_stored_steps_cannot_be_edited(replay):
    with pytest.raises(lr.LeRobotRLError, match="cannot be edited"):
        replay[0] = replay[1]


def test_opening_needs_an_existing_buffer_and_its_own_capacity(replay):
    with pytest.raises(lr.LeRobotRLError, match="Pass a capacity"):
        lr.ExperienceReplay(replay.root / "typo")
    with pytest.raises(lr.LeRobotRLError, match="capacity of 20, not 30"):
        lr.ExperienceReplay(replay.root, capacity=30)
    with pytest.raises(lr.LeRobotRLError, match="Did you mean 'batch_size'"):
        lr.ExperienceReplay(replay.root / "typo", capacity=3, batchsize=2)
    assert not (replay.root / "typo").exists()


def test_two_objects_in_one_process_take_turns(replay):
    again = lr.ExperienceReplay(replay.root, capacity=20)
    episodes = [make_episode(tag, 6) for tag in range(1, 7)]
    for tag, episode in enumerate(episodes):
        (replay, again)[tag % 2].extend(episode)
    assert_same(torch.cat(list(replay.episodes())), torch.cat(episodes)[-20:])


@pytest.mark.parametrize("steps", [make_episode(1, 4), make_episode(1, 4)[:3].refine_names("time")])
def test_add_refuses_an_episode(replay, steps):
    with pytest.raises(lr.LeRobotRLError, match="Use extend"):
        replay.add(steps)
    replay.flush()
    assert replay.num_episodes == 1


def test_add_takes_envs_that_end_in_lockstep(replay):
    assert len(replay.add(torch.cat([make_episode(1, 1)] * 3))) == 3


def test_an_episode_that_outgrows_the_capacity_step_by_step_is_cut_and_keeps_its_task(replay):
    episode = make_episode(1, 25, terminal=True)
    replay.add(episode[0], task="lift")
    for step in episode[1:21]:
        replay.add(step)
    assert_same(replay.episodes()[0], make_episode(1, 20))
    for step in episode[21:]:
        replay.add(step)
    assert_same(replay.episodes()[-1], episode[20:])
    assert [each["task"] for each in replay.episodes()] == ["lift", "lift"]


@pytest.mark.parametrize("fate", ["deleted", "moved", "made anew", "without its rows"])
def test_a_writer_notices_that_its_folder_is_gone(tmp_path, fate):
    replay, late = lr.ExperienceReplay(tmp_path / "buffer", capacity=20), lr.ExperienceReplay(tmp_path / "buffer")
    replay.extend(make_episode(0, 4))
    if fate == "without its rows":
        (replay.root / "rows.bin").unlink()
    else:
        shutil.rmtree(replay.root) if fate == "deleted" else replay.root.rename(tmp_path / "elsewhere")
    if fate == "made anew":
        lr.ExperienceReplay(replay.root, capacity=20).close()
    for writer in [replay] if fate == "without its rows" else [replay, late]:
        with pytest.raises(lr.LeRobotRLError, match="deleted, moved or replaced"):
            writer.extend(make_episode(1, 4))
    assert replay.root.exists() == (fate in ("made anew", "without its rows"))


def test_steps_wait_while_their_folder_is_away(tmp_path, saving_every_step):
    replay, episode = lr.ExperienceReplay(tmp_path / "buffer", capacity=20), make_episode(0, 4)
    replay.extend(episode[:2])
    replay.root.rename(tmp_path / "elsewhere")
    with pytest.raises(lr.LeRobotRLError, match="Put it back"):
        replay.add(episode[2])
    (tmp_path / "elsewhere").rename(replay.root)
    replay.extend(episode[2:])
    assert_same(replay.episodes()[0], episode)
