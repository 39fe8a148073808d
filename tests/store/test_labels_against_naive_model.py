"""Seeded property tests: edits, undo, views and derived columns, through wrap-arounds, reopenings and kills."""

import copy
import itertools

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import lerobot_rl as lr
from lerobot_rl.testing.crashes import kill_after, start_writer
from lerobot_rl.testing.episodes import assert_same
from tests.store.naive_labels import CAPACITY, NaiveLabels, operations

STATE = ("observation", "state")


def returns(episode):
    return episode["next", "reward"].flip(0).cumsum(0).flip(0) + episode["next", "terminated"].any()


def travelled(seen):
    return seen[STATE] - seen[STATE][0] + len(seen)


def assert_serves(replay, expected):
    assert (len(replay), replay.num_episodes) == (sum(len(episode) for episode, _ in expected), len(expected))
    for actual, (episode, task) in zip(replay.episodes(), expected, strict=True):
        assert_same(actual, episode.exclude("index"))
        assert (actual["task"] if replay.tasks else None) == task


def assert_draws(view, steps):
    """`steps` is a list of runs."""
    assert len(view) == sum(map(len, steps))
    if len(view):
        steps, batch = torch.cat(steps), view.sample(20 * CAPACITY)
        assert set(batch["index"].tolist()) == set(steps["index"].tolist())
        assert_same(batch, steps[torch.searchsorted(steps["index"], batch["index"])])


def history(folder, seed, count=30):
    """Yields a buffer that only ever reads, and the model, while others write and edit."""
    model, writer = NaiveLabels(), lr.ExperienceReplay(folder, CAPACITY)
    reader = lr.ExperienceReplay(folder, read_only=True, seed=seed)
    for number, operation in enumerate(itertools.islice(operations(seed, model), count)):
        operation(writer)
        if number % 7 == 6:
            writer.close()
            writer = lr.ExperienceReplay(folder)
        yield reader, model


@pytest.mark.parametrize("seed", range(3))
def test_episodes_batches_and_views_follow_the_edits(tmp_path, no_syncs, saving_every_step, seed):
    views = {}
    for replay, model in history(tmp_path, seed):
        views = views or {
            "success": replay.view("success", sampler=lr.PrioritizedSampler()),
            "intervention": replay.view("intervention"),
            "function": replay.view(lambda episode: episode["next", "truncated"].any()),
            "split": replay.split(0.5)[0],
        }
        served = model.served()
        episodes = [episode for episode, _ in served]
        assert replay.tasks == model.tasks
        assert_serves(replay, served)
        assert_draws(replay, episodes)
        assert_draws(views["success"], [e for e in episodes if e["next", "success"].any()])
        assert_draws(views["intervention"], [e[e["intervention"][:, 0]] for e in episodes])
        assert_draws(views["function"], [e for e in episodes if e["next", "truncated"].any()])
        held_out = {int(e["episode"][0]) for e in replay.split(0.5)[1].episodes()}
        assert_draws(views["split"], [e for e in episodes if int(e["episode"][0]) not in held_out])
        if "lift" in model.tasks:
            views["task"] = views["task"] if "task" in views else replay.view(task="lift")
            assert_draws(views["task"], [episode for episode, task in served if task == "lift"])


@pytest.mark.parametrize("seed", [3, 4])
def test_windows_returns_and_stacks_stay_within_what_is_kept(tmp_path, no_syncs, seed):
    views = []
    for replay, model in history(tmp_path, seed):
        views = views or [
            replay.view(sampler=lr.WindowSampler(3), prefetch=2, batch_size=300),
            replay.view(n_step=3, gamma=1.0, frame_stack=2, action_chunk=3, sampler=lr.EpochSampler(shuffle=False)),
        ]
        episodes = [episode for episode, _ in model.served()]
        if windows := {int(e["index"][t]): e[t : t + 3] for e in episodes for t in range(len(e) - 2)}:
            stale = [views[0].sample() for _ in range(3)]  # they may predate a write, and so hold evicted steps
            for window in [*(batch[0] for batch in stale), *views[0].sample()[:8]]:
                if int(window["index"][0]) >= model.written - CAPACITY:
                    assert_same(window, windows[int(window["index"][0])].exclude("task_index"))
        if not episodes:
            continue
        views[1].set_sampler(lr.EpochSampler(shuffle=False))
        samples = iter(views[1].sample(CAPACITY))
        for episode in episodes:
            for time, sample in zip(range(len(episode)), samples, strict=False):
                ahead = episode[time : time + 3]
                assert sample["next", "reward"] == ahead["next", "reward"].sum()
                assert sample["next", "terminated"] == ahead["next", "terminated"][-1]
                assert torch.equal(sample[STATE], episode[STATE][[max(time - 1, 0), time]])
                assert torch.equal(sample["next", *STATE][-1], ahead["next", *STATE][-1])
                assert sample["action_is_pad"].sum() == 3 - len(ahead)


def derive(replay):
    replay.derive("returns", returns, producer="v1")
    replay.derive(("observation", "travelled"), travelled, producer="v1")
    replay.derive("both", lambda episode: episode["returns"] + episode["observation", "travelled"], producer="v1")


def assert_derived(replay, model, oldest=None):
    """An episode that has lost its start keeps what was computed before, so only whole ones are compared."""
    stored = model.stored(oldest)
    for actual, (episode, _) in zip(replay.episodes(), model.served(oldest), strict=True):
        if not stored[int(episode["episode"][0])][1]:
            seen = torch.cat([episode["observation"], episode["next", "observation"][-1:]])
            way = travelled(TensorDict({"observation": seen}, seen.shape))
            assert torch.equal(actual["returns"], returns(episode))
            assert torch.equal(actual["observation", "travelled"], way[:-1])
            assert torch.equal(actual["next", "observation", "travelled"], way[1:])
            assert torch.equal(actual["both"], returns(episode) + way[:-1])


@pytest.mark.parametrize("seed", [5, 6, 7])
def test_derived_columns_follow_the_edits(tmp_path, no_syncs, seed):
    for number, (replay, model) in enumerate(history(tmp_path, seed)):
        if number == seed - 4:
            derive(replay)
            small = replay.view(crop=[1, 1, 2, 2])
        if number >= seed - 4 and number % 5 != 4:  # so that some edits are undone before they are seen
            assert_derived(replay, model)
            for actual, (episode, _) in zip(small.episodes(), model.served(), strict=True):
                for key in (("observation", "image"), ("next", "observation", "image")):
                    assert torch.equal(actual[key], episode[key][..., 1:3, 1:3])
    builds = sorted(tmp_path.glob("derived/*/"))
    derive(reopened := lr.ExperienceReplay(tmp_path))
    assert_derived(reopened, model)
    assert sorted(tmp_path.glob("derived/*/")) == builds


@pytest.mark.parametrize("seed", [8, 9, 10])
def test_copies_have_the_labels(tmp_path, no_syncs, seed):
    *_, (replay, model) = history(tmp_path / "buffer", seed, 40)
    lr.convert(replay.root, tmp_path / "backup")
    assert_serves(lr.ExperienceReplay(tmp_path / "backup"), model.served())
    (clone := lr.ExperienceReplay(tmp_path / "clone", CAPACITY)).load_state_dict(replay.state_dict())
    assert_serves(clone, model.served())

    assert lr.repair(replay.root, tmp_path / "repaired") == []
    lr.convert([replay.root, tmp_path / "backup"], tmp_path / "merged")
    renumbered = [(e.exclude("episode", "frame_id", "task_index"), task) for e, task in model.served()]
    assert_serves(lr.ExperienceReplay(tmp_path / "repaired"), renumbered)
    assert_serves(lr.ExperienceReplay(tmp_path / "merged"), 2 * renumbered)
    imported = lr.load_dataset(replay.root, cameras=["image"])
    for actual, (episode, _) in zip(imported.episodes(), renumbered, strict=True):
        assert_same(actual, episode.exclude("index"))


def act_for_ever(folder, report, seed):
    replay = lr.ExperienceReplay(folder, CAPACITY)
    derive(replay)
    for number, operation in enumerate(operations(seed, NaiveLabels()), 1):
        operation(replay)
        report.send(number)
        replay.episodes()  # brings the derived columns up to date


def matches(replay, model, oldest):
    try:
        assert_serves(replay, model.served(oldest))
    except (AssertionError, KeyError, ValueError):
        return False
    return True


@pytest.mark.parametrize("seed", range(11, 17))
def test_a_kill_leaves_each_change_whole_or_absent(tmp_path, seed):
    seconds = np.random.default_rng(seed).uniform(0.05, 0.5)
    done = kill_after(seconds, *start_writer(tmp_path, seed, target=act_for_ever))[-1]
    replay, model, states = lr.ExperienceReplay(tmp_path, read_only=True), NaiveLabels(), []
    for number, _ in enumerate(itertools.islice(operations(seed, model), done + 1), 1):
        states += [copy.deepcopy(model)] if number >= done else []
    assert replay.tasks in [state.tasks for state in states]
    for state in states:  # a task is listed a moment before its episode is committed
        state.tasks = replay.tasks if len(state.tasks) < len(replay.tasks) else state.tasks
    oldest = replay.storage.folder.head.start
    assert oldest in [max(state.written - CAPACITY, 0) for state in states]
    fitting = [state for state in states if matches(replay, state, oldest)]
    assert fitting
    derive(replay)
    assert_derived(replay, fitting[0], oldest)
