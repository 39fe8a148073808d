"""Seeded property tests: every way to sample, beside a list of episodes."""

import functools

import pytest
import torch

import lerobot_rl as lr
from tests.fakes import assert_same, random_history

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
