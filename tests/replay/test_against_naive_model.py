"""Seeded property tests: every way to sample, beside a list of episodes."""

import functools

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import lerobot_rl as lr
from lerobot_rl.testing.episodes import IMAGE, assert_same, random_history

STATE = ("observation", "state")
KINDS = ["exact"] * 5 + ["streamed", "jpeg", "video"]  # all but the first kind go through journals

pytestmark = pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))


@pytest.fixture
def history(request, tmp_path, seed, kind):
    if kind != "exact":
        request.getfixturevalue("saving_every_step")
    clip = request.getfixturevalue("clip") if kind == "video" else None
    return functools.partial(random_history, tmp_path, seed, "jpeg" if kind == "jpeg" else None, clip)


def test_the_newest_steps_are_stored_exactly(history):
    for replay, model in history():
        expected = model.steps[model.stored.start :]
        assert len(replay) == len(expected)
        assert replay.num_episodes == len(expected["episode"].unique())
        assert_same(torch.cat(list(replay.episodes())), expected)
        everything = replay[:]
        assert_same(everything[everything["index"].argsort()], expected)
        assert replay.verify() == []


@pytest.mark.parametrize("sampler", [lr.UniformSampler, lr.PrioritizedSampler])
def test_transitions_cover_exactly_the_stored_steps(history, sampler):
    for replay, model in history(sampler=sampler()):
        batch = replay.sample(600)
        assert set(batch["index"].tolist()) == set(model.stored)
        assert_same(batch, model.steps[batch["index"]])
        assert_same(replay[batch["index"]], model.steps[batch["index"]])


def test_an_epoch_has_each_step_once(history):
    for replay, model in history(sampler=lr.EpochSampler(), batch_size=4):
        epoch = torch.cat(list(replay))
        assert sorted(epoch["index"].tolist()) == list(model.stored)
        assert_same(epoch, model.steps[epoch["index"]])


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("sampler", [lr.WindowSampler, lr.PrioritizedSampler])
def test_windows_start_wherever_they_fit_in_an_episode(history, seed, sampler, pad):
    length = seed % 4 + 1
    for replay, model in history(sampler=sampler(length=length, pad=pad)):
        windows = {step: model.rest_of_episode(step)[:length] for step in model.stored}
        windows = {step: window for step, window in windows.items() if pad or len(window) == length}
        assert replay.can_sample(1) == bool(windows)
        if not windows:
            with pytest.raises(lr.LeRobotRLError, match="pad=True"):
                replay.sample(1)
            continue
        batch = replay.sample(600)
        starts = batch["index"][:, 0].tolist()
        assert batch.shape == (600, length)
        assert set(starts) == set(windows)
        real = torch.arange(length) < torch.tensor([len(windows[start]) for start in starts])[:, None]
        assert_same(batch[real], model.steps[torch.tensor([step for start in starts for step in windows[start]])])
        if pad:
            assert torch.equal(batch["collector", "mask"], real)


@pytest.mark.parametrize("sampler", [lr.UniformSampler(), lr.WindowSampler(2, pad=True)])
@pytest.mark.parametrize("n_step", [1, 3])
def test_n_step_returns_stacks_and_chunks_stay_within_the_episode(history, sampler, n_step):
    options = {"n_step": n_step, "gamma": 0.5, "frame_stack": 3, "action_chunk": 4, "sampler": sampler}
    for replay, model in history(**options):
        batch = replay.sample(6).reshape(-1)
        for sample in batch[batch.get(("collector", "mask"), torch.ones(len(batch), dtype=torch.bool))]:
            step = int(sample["index"])
            rest = model.rest_of_episode(step)
            ahead = model.steps[rest[:n_step]]
            assert sample["next", "reward"] == sum(0.5**k * reward for k, reward in enumerate(ahead["next", "reward"]))
            assert sample.get("steps_to_next_obs", 1) == len(ahead)
            assert_same(sample["next"], ahead[-1]["next"].select("done", "terminated", "truncated", "success"))

            assert torch.equal(sample["action_chunk"], model.steps["action"][(rest + rest[-1:] * 4)[:4]])
            assert sample["action_is_pad"].tolist() == [k >= len(rest) for k in range(4)]

            first = max(step - int(sample["frame_id"]), model.stored.start)
            for key in ("state", "image"):
                seen = [*model.steps["observation", key][[first] * 3 + list(range(first, step + 1))]]
                assert torch.equal(sample["observation", key], torch.stack(seen[-3:]))
                seen += [*ahead["next", "observation", key]]
                assert torch.equal(sample["next", "observation", key], torch.stack(seen[-3:]))


def kept_steps(model, step):
    """The stored steps of the episode that holds `step`."""
    first = max(step - int(model.steps["frame_id"][step]), model.stored.start)
    return [*range(first, step), *model.rest_of_episode(step)]


def nearest(wanted, allowed):
    return [min(max(each, allowed[0]), allowed[-1]) for each in wanted]


def observed(model, key, times, episode):
    """The observation before each of these steps, where the one after the episode's last counts too."""
    final = model.steps["next", *key][episode[-1]]
    return torch.stack([model.steps[key][time] if time in episode else final for time in times])


def real_steps(batch):
    batch = batch.reshape(-1)
    return batch[batch.get(("collector", "mask"), torch.ones(len(batch), dtype=torch.bool))]


def test_offsets_repeat_the_edges_of_the_episode(history, seed):
    sampler, n_step = [(None, 1), (lr.WindowSampler(2, pad=True, burn_in=1), 1), (None, 3)][seed % 3]
    keys = [("action",), ("return_to_go",), STATE, IMAGE, ("next", "reward") if n_step == 1 else ("frame_id",)]
    offsets = {key: np.random.default_rng([seed, n]).integers(-4, 5, size=3).tolist() for n, key in enumerate(keys)}
    for replay, model in history(offsets=offsets, returns_to_go=True, gamma=0.5, sampler=sampler, n_step=n_step):
        rewards = model.steps["next", "reward"][:, 0].tolist()
        for sample in real_steps(replay.sample(3)):
            step = int(sample["index"])
            episode = kept_steps(model, step)
            for key, shifts in offsets.items():
                wanted, mask = [step + shift for shift in shifts], (*key[:-1], f"{key[-1]}_is_pad")
                assert sample[mask].tolist() == [each not in episode for each in wanted]
                if key == ("return_to_go",):
                    rests = map(model.rest_of_episode, nearest(wanted, episode))
                    returns = [sum(0.5**k * rewards[each] for k, each in enumerate(rest)) for rest in rests]
                    assert sample[key][:, 0].tolist() == pytest.approx(returns)
                else:
                    assert torch.equal(sample[key], model.steps[key][nearest(wanted, episode)])
                if key in (STATE, IMAGE):
                    later = min(step + n_step, episode[-1] + 1)
                    wanted, times = [later + shift for shift in shifts], sorted({*episode, later})
                    assert torch.equal(sample["next", *key], observed(model, key, nearest(wanted, times), episode))
                    assert sample["next", *mask].tolist() == [each not in times for each in wanted]


def test_burn_in_precedes_each_window_and_steps_know_their_place(history, seed):
    sampler = [lr.WindowSampler, lr.PrioritizedSampler, lr.EpochSampler][seed // 3]
    burn_in, pad = seed % 3 + 1, seed % 2 == 0
    for replay, model in history(sampler=sampler(length=2, pad=pad, burn_in=burn_in)):
        for window in replay.sample(4) if replay.can_sample(1) else ():
            start = int(window["index"][burn_in])
            episode, times = kept_steps(model, start), range(start - burn_in, start + 3)
            steps = model.steps[nearest(times[:-1], episode)]
            assert window["collector", "mask"].tolist() == [False] * burn_in + [True, start + 1 in episode]
            assert pad or start + 1 in episode
            assert_same(window, steps.exclude("observation", ("next", "observation")))
            for key in (STATE, IMAGE):
                seen = observed(model, key, nearest(times, [*episode, episode[-1] + 1]), episode)
                assert torch.equal(window[key], seen[:-1]) and torch.equal(window["next", *key], seen[1:])
            count = steps["frame_id"][:, None]
            place = {"is_init": count == 0, "step_count": count, "collector": {"traj_ids": steps["episode"]}}
            assert_same(
                window, TensorDict(place | {"next": {"is_init": count < 0, "step_count": count + 1}}, len(count))
            )


def test_hindsight_goals_are_from_the_stored_steps_of_the_episode(history, seed):
    strategy, n_step = [("future", 1), ("future", 3), ("episode", 1), ("final", 2)][seed % 4]

    def reward(achieved, desired):
        return -(achieved - desired).abs().sum(-1)

    hindsight = lr.Hindsight(reward, 0.75, strategy=strategy, achieved="state", desired="goal")
    for replay, model in history(hindsight=hindsight, n_step=n_step, gamma=0.5):
        replay.derive(("observation", "goal"), lambda seen: -1 - seen[STATE], producer="never achieved")
        batch, steps = replay.sample(3000), model.steps
        drawn = torch.cat([batch["index"][:, None], batch["observation", "goal"], batch["next", "reward"]], 1)
        expected = set()
        for step in model.stored:
            rest = model.rest_of_episode(step)
            ahead, discounts = steps["next"][rest[:n_step]], 0.5 ** torch.arange(min(n_step, len(rest)))
            expected.add((step, *(-1 - steps[STATE][step]).tolist(), float(ahead["reward"][:, 0] @ discounts)))
            choices = {"future": rest, "final": rest[-1:], "episode": kept_steps(model, step)}[strategy]
            for goal in steps["next", *STATE][choices]:
                expected.add((step, *goal.tolist(), float(reward(ahead[STATE], goal) @ discounts)))
        found = set(map(tuple, drawn.tolist()))
        assert found <= expected and len(found) > 0.9 * len(expected)
        relabelled = batch[batch["observation", "goal"][:, 0] >= 0]
        assert torch.equal(relabelled["observation", "goal"], relabelled["next", "observation", "goal"])
        assert len(relabelled) / len(batch) == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("where", ["intervention", "success"])
def test_views_follow_their_buffer(history, where):
    views = {}
    for replay, model in history():
        if not views:
            views = {
                "steps": replay.view(where),
                "windows": replay.view(where, sampler=lr.PrioritizedSampler(length=2)),
            }
        chosen = model.steps["intervention"][:, 0] if where == "intervention" else None
        if chosen is None:
            chosen = torch.cat([episode["next", "success"].any().expand(len(episode)) for episode in model.episodes])
        selected = {step for step in model.stored if chosen[step]}
        assert len(views["steps"]) == len(selected)
        if selected:
            batch = views["steps"].sample(600)
            assert set(batch["index"].tolist()) == selected
            assert_same(batch, model.steps[batch["index"]])
        pairs = {step for step in selected if step + 1 in selected and len(model.rest_of_episode(step)) > 1}
        if pairs:
            assert set(views["windows"].sample(600)["index"][:, 0].tolist()) == pairs


def test_derived_columns_follow_their_buffer(history):
    for replay, _ in history():
        if len(replay) % 3:  # so that some episodes are evicted before anything is derived from them
            replay.derive(("observation", "twice"), lambda seen: 2 * seen["observation", "state"], producer="twice")
            batch = replay.sample(200)
            for side in (batch, batch["next"]):
                assert torch.equal(side["observation", "twice"], 2 * side["observation", "state"])
