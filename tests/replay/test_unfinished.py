"""`unfinished=True`, beside a naive model: the number of steps that each episode has had so far."""

import collections
import itertools
import threading

import numpy as np
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, RandomSampler, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

import lerobot_rl as lr
from lerobot_rl.replay.leaving_out import leaving_out
from lerobot_rl.replay.sampling.batch_reader import BatchReader
from lerobot_rl.replay.sampling.under_way import UnderWayDraws
from lerobot_rl.store.journal import Journal
from lerobot_rl.testing.episodes import (
    IMAGE,
    WIDE,
    FakeEnvs,
    assert_same,
    assert_untorn,
    is_taken_over,
    make_episode,
    steps_in,
)
from tests.store.interrupts import interrupted

STATE = ("observation", "state")


def length_of(tag):
    return [3, 20, 1, 7, 35][tag % 5]


def history(seed, frames=None, calls=30, **options):
    """Yields a buffer after each of some batched writes, discards and flushes, and each episode's length by its tag."""
    random = np.random.default_rng(seed)
    replay = lr.ExperienceReplay(None, 1000, frames=frames, unfinished=True, seed=seed, **options)
    streams = {name: FakeEnvs(count, length_of, 100 * name, WIDE if frames else 7) for name, count in enumerate([3, 1])}
    lengths = collections.Counter()
    for call in range(calls):
        for name, envs in streams.items():
            active = random.random(len(envs.times)) < 0.85
            lengths.update(itertools.compress(envs.tags, active))
            replay.add(envs.step(active), stream=name)
        if call % 11 == 5:
            replay.discard(1)
            del lengths[streams[1].tags[0]]
            streams[1].reset(0)
        if call == 24:
            replay.flush()
            for envs in streams.values():
                for env in range(len(envs.times)):
                    envs.reset(env)
        yield replay, lengths


def all_steps(lengths):
    return {(tag, time) for tag, length in lengths.items() for time in range(length)}


@pytest.mark.parametrize("sampler", [None, lr.PrioritizedSampler(), RandomSampler()])
def test_every_step_so_far_is_drawn_exactly_and_no_discarded_one(sampler):
    for replay, lengths in history(0, sampler=sampler):
        batch = replay.sample(2000)
        assert set(steps_in(batch)) == all_steps(lengths)
        assert len(replay) == lengths.total()
        assert_untorn(batch)
        assert batch["next", "done"][:, 0].tolist() == [
            index < 1000 and time + 1 == lengths[tag]
            for index, (tag, time) in zip(batch["index"].tolist(), steps_in(batch), strict=True)
        ]


def test_steps_are_equally_likely_at_every_place_in_a_batch():
    *_, (replay, lengths) = history(1, calls=20)
    batch = replay.sample(100_000)
    for part in (batch[:50_000], batch[50_000:]):
        counts = np.array(list(collections.Counter(steps_in(part)).values()))
        assert len(counts) == lengths.total()
        assert ((counts - counts.mean()) ** 2 / counts.mean()).mean() < 1.6


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_n_step_returns_stacks_and_offsets_stop_at_the_latest_step(frames):
    options = {"n_step": 3, "gamma": 0.5, "frame_stack": 2, "offsets": {"action": [0, -2, 4]}}
    for replay, lengths in history(2, frames, **options):
        batch = replay.sample(20)
        for sample, (tag, time) in zip(batch, batch[STATE][:, 1].long().tolist(), strict=True):
            ahead = min(3, lengths[tag] - time)
            assert sample["steps_to_next_obs"] == ahead
            assert sample["next", "reward"] == sum(0.5**k * (tag + (time + k) / 8) for k in range(ahead))
            assert sample["next", "terminated"] == (tag % 2 == 0 and time + ahead == length_of(tag))
            assert sample[STATE].tolist() == [[tag, max(time - 1, 0)], [tag, time]]
            assert sample["next", *STATE].tolist() == [[tag, time + ahead - 1], [tag, time + ahead]]
            assert (-sample["action"][:, 1]).tolist() == [time, max(time - 2, 0), min(time + 4, lengths[tag] - 1)]
            assert sample["action_is_pad"].tolist() == [False, time < 2, time + 4 >= lengths[tag]]
        assert_untorn(replay.view(n_step=1, frame_stack=None, offsets=None).sample(10))


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("where", [None, "intervention"])
@pytest.mark.parametrize("sampler", [lr.WindowSampler, lr.PrioritizedSampler])
def test_windows_start_wherever_they_fit_so_far(sampler, where, pad):
    view = None
    for replay, lengths in history(3):
        view = replay.view(where, sampler=sampler(length=3, pad=pad)) if view is None else view
        selected = {step for step in all_steps(lengths) if not where or is_taken_over(*step)}
        real = {
            (tag, time): list(itertools.accumulate([(tag, time + k) in selected for k in range(3)], min))
            for tag, time in selected
        }
        starts = {step for step in selected if pad or all(real[step])}
        assert (len(view), view.can_sample(1)) == (len(selected), bool(starts))
        if starts:
            batch = view.sample(1500)
            assert set(steps_in(batch[:, 0])) == starts
            mask = torch.tensor([real[step] for step in steps_in(batch[:, 0])])
            assert torch.equal(batch.get(("collector", "mask"), mask | True), mask)
            assert_untorn(batch[mask])


def test_priorities_hold_while_an_episode_is_under_way_and_after_it_ends():
    random = np.random.default_rng(0)
    priorities = {}
    late = None
    for replay, lengths in history(4, sampler=lr.PrioritizedSampler(alpha=1, beta=1)):
        if late is not None:  # of a batch from before the last write, which may have ended its episodes
            replay.update_priority(*late)
        batch = replay.sample(3000)
        late = None
        known = [step in priorities for step in steps_in(batch)]
        if any(known):
            set_to = torch.tensor([priorities[step] for step in itertools.compress(steps_in(batch), known)])
            scaled = batch["priority_weight"][known] * set_to
            torch.testing.assert_close(scaled, scaled[:1].expand_as(scaled))
        assert batch["priority_weight"].max() <= 1
        priorities |= {step: float(random.choice([1, 2, 4])) for step in all_steps(lengths)}
        assert set(steps_in(batch)) == all_steps(lengths)
        late = batch["index"], [priorities[step] for step in steps_in(batch)]
    replay.update_priority(*late)
    counts = collections.Counter(steps_in(replay.sample(100_000)))
    expected = 100_000 * np.array([priorities[step] for step in counts]) / sum(priorities[step] for step in counts)
    assert ((np.array(list(counts.values())) - expected) ** 2 / expected).mean() < 1.6


def test_a_priority_that_was_set_under_way_goes_into_the_buffer():
    replay = lr.ExperienceReplay(None, 100, unfinished=True, sampler=lr.PrioritizedSampler(alpha=1), seed=0)
    episode = make_episode(1, 5)
    replay.extend(episode[:4])
    batch = replay.sample(100)
    replay.update_priority(batch["index"], (batch["frame_id"] == 2).float())
    replay.add(episode[4])
    assert set(steps_in(replay.sample(100))) == {(1, 2), (1, 4)}


def test_views_and_checkpoints_have_the_priorities_that_were_set_under_way():
    options = {"unfinished": True, "sampler": lr.PrioritizedSampler(alpha=1), "seed": 0}
    replay = lr.ExperienceReplay(None, 100, **options)
    for tag in (1, 2):
        replay.extend(make_episode(tag, 9)[:4], stream=tag)
    batch = replay.sample(100)
    replay.update_priority(batch["index"], (batch["frame_id"] == 2).float())
    replay.cut(1)
    assert set(steps_in(replay.view().sample(100))) == {(1, 2), (2, 2)}
    replay.cut(2)
    restored = lr.ExperienceReplay(replay.root, **options)
    restored.load_state_dict(replay.state_dict())
    assert set(steps_in(restored.sample(100))) == {(1, 2), (2, 2)}


@pytest.mark.parametrize(
    "view_of",
    [
        lambda replay: replay.view(unfinished=False),
        lambda replay: replay.view(returns_to_go=True),
        lambda replay: replay.view(sampler=lr.EpochSampler()),
        lambda replay: replay.view("success"),
        lambda replay: replay.view(lambda episode: len(episode) > 1),
        lambda replay: replay.derive("twice", lambda episode: 2 * episode["action"], producer="v1") or replay,
    ],
)
def test_what_needs_an_end_uses_finished_episodes(view_of):
    replay = lr.ExperienceReplay(None, 100, unfinished=True)
    view = view_of(replay)
    replay.extend(make_episode(2, 9)[:5])
    assert not view.can_sample(1)
    with pytest.raises(lr.LeRobotRLError, match="5 steps are"):
        view.sample(1)
    replay.extend(make_episode(1, 3, success=True), stream="other")
    assert (len(view), set(steps_in(view.sample(200)))) == (3, {(1, 0), (1, 1), (1, 2)})


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_a_resized_view_has_the_same_pixels_before_and_after_the_end(frames):
    replay = lr.ExperienceReplay(None, 100, frames=frames)
    view = replay.view(resize=[3, 8], crop=[1, 2, 4, 100], unfinished=True, frame_stack=2)
    replay.extend(make_episode(1, 9, width=WIDE)[:5])
    batch = view.sample(30).select("observation", ("next", "observation"), "frame_id")
    replay.flush()
    assert batch[IMAGE].shape == (30, 2, 3, 3, 8)
    assert_same(view[batch["frame_id"]], batch)


def test_tasks_are_served_and_selected_and_mixed():
    replay = lr.ExperienceReplay(None, 100, unfinished=True, prefetch=2, batch_size=200)
    prior = lr.ExperienceReplay(None, 100)
    prior.extend(make_episode(0, 3), task="push")
    replay.extend(make_episode(3, 2))
    replay.extend(make_episode(1, 9)[:3], task="lift", stream=1)
    replay.extend(make_episode(2, 9)[:3], task="stack", stream=2)
    mix = lr.Mix([prior, leaving_out(replay, ["unjudged"])], batch_size=200)
    for source, tags in (
        (replay, {1, 2, 3}),
        (replay.view(task_order=["stack", "lift"]), {1, 2, 3}),
        (mix, {0, 1, 2, 3}),
    ):
        batch = source.sample()
        tasks = [[*source.tasks, None][index] for index in batch["task_index"].tolist()]
        found = {(tag, task) for (tag, _), task in zip(steps_in(batch), tasks, strict=True)}
        assert found == {(tag, ["push", "lift", "stack", None][tag]) for tag in tags}
    assert set(steps_in(replay.view(task="stack").sample())) == {(2, 0), (2, 1), (2, 2)}
    replay.discard(2)
    assert {tag for tag, _ in steps_in(replay.sample())} == {1, 3}


@pytest.mark.parametrize(
    ("frames", "sampler", "begun"), [(None, None, 3), (None, lr.PrioritizedSampler(), 0), ("jpeg", None, 3)]
)
def test_a_write_at_any_point_of_a_read_tears_nothing(frames, sampler, begun):
    """As from another thread, which ends the episode that is being read, and may put the next in its slots."""
    replay = lr.ExperienceReplay(None, 30, frames=frames, sampler=sampler, unfinished=True, seed=0)
    width = WIDE if frames else 7
    for tag in itertools.count():
        ending = make_episode(2 * tag, 5, width=width)
        replay.extend(ending[:4])
        steps = torch.cat([ending[4:], make_episode(2 * tag + 1, 9, width=width)[:begun]])
        with interrupted(tag * (7 if frames else 3), lambda: replay.extend(steps)) as calls:  # noqa: B023
            batch = replay.sample(12)
        assert_untorn(batch)
        replay.discard()
        if not calls:
            break
    assert tag > 20


def after_first_call(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def call(*arguments):
        monkeypatch.setattr(owner, name, original)
        result = original(*arguments)
        action()
        return result

    monkeypatch.setattr(owner, name, call)


def test_a_read_during_the_sync_of_a_discard_takes_nothing_from_another_episode(monkeypatch):
    replay = lr.ExperienceReplay(None, 100, unfinished=True, n_step=2, gamma=1, seed=0)
    for tag in (1, 2):
        replay.extend(make_episode(tag, 9)[:4], stream=tag)
    discarding = threading.Thread(target=replay.discard, args=(2,))
    is_syncing = threading.Event()
    may_end = threading.Event()
    after_first_call(monkeypatch, Journal, "disown", lambda: (is_syncing.set(), may_end.wait(30)))
    after_first_call(monkeypatch, UnderWayDraws, "choose_samples", lambda: (discarding.start(), is_syncing.wait(30)))
    after_first_call(monkeypatch, UnderWayDraws, "read", may_end.set)
    batch = replay.sample(100)
    discarding.join()
    rewards = [sum(tag + later / 8 for later in range(4)[time : time + 2]) for tag, time in steps_in(batch)]
    assert batch["next", "reward"][:, 0].tolist() == rewards


@pytest.mark.parametrize("moment", [(UnderWayDraws, "read"), (BatchReader, "read")])
def test_a_first_task_that_comes_during_a_read_is_given_for_the_whole_batch(monkeypatch, moment):
    """Its episode evicts some of the steps that were drawn."""
    replay = lr.ExperienceReplay(None, 8, unfinished=True, sampler=lr.PrioritizedSampler(), seed=0)
    replay.extend(make_episode(1, 8))
    replay.extend(make_episode(2, 9)[:4], stream="other")
    after_first_call(monkeypatch, *moment, lambda: replay.extend(make_episode(3, 4), task="lift"))
    batch = replay.sample(100)
    assert_untorn(batch)
    assert batch["task_index"].tolist() == [0 if tag == 3 else -1 for tag, _ in steps_in(batch)]
    assert len(batch) == 100


def test_len_does_not_wait_for_a_derived_column():
    replay = lr.ExperienceReplay(None, 100, unfinished=True)
    replay.extend(make_episode(1, 3))
    replay.extend(make_episode(2, 9)[:4])
    lengths = []

    def compute(episode):
        writing = threading.Thread(target=lambda: lengths.append(len(replay)))
        writing.start()
        writing.join(5)
        assert lengths
        return episode["action"]

    replay.view().derive("copy", compute, producer="v1", trust_producer=True)
    assert set(lengths) == {7}


def test_a_random_sampler_that_is_set_later_draws_episodes_under_way():
    replay = lr.ExperienceReplay(None, 100, unfinished=True, sampler=lr.EpochSampler())
    replay.extend(make_episode(1, 9)[:1])
    replay.set_sampler(RandomSampler())
    assert steps_in(replay.sample(2)) == [(1, 0), (1, 0)]


def test_envs_that_never_end_keep_their_latest_steps():
    replay = lr.ExperienceReplay(None, 40, unfinished=True, seed=0)
    envs = FakeEnvs(4, lambda _: 999)
    for _ in range(100):
        replay.add(envs.step())
    batch = replay.sample(3000)
    assert replay.write_count == 400
    assert 40 < len(replay) <= 80
    assert set(steps_in(batch)) >= {(tag, time) for tag in range(4) for time in range(90, 100)}
    assert not batch["next", "terminated"].any()
    assert_untorn(batch.set("frame_id", batch[STATE][:, 1].long()))  # a cut restarts the count


@pytest.mark.parametrize(
    "make_buffer",
    [
        lambda: TensorDictReplayBuffer(storage=LazyMemmapStorage(1000), batch_size=16),
        lambda: lr.ExperienceReplay(None, 1000, batch_size=16, unfinished=True),
    ],
    ids=["stock", "ours"],
)
def test_a_stock_script_whose_warm_up_is_shorter_than_an_episode(make_buffer):
    torch.manual_seed(0)
    env = GymEnv("Pendulum-v1")
    network = torch.nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(module, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal)
    loss = SACLoss(actor, ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"]))
    updater = SoftUpdate(loss, tau=0.01)
    optimiser = torch.optim.Adam(loss.parameters())
    buffer = make_buffer()
    collected = []
    updates = 0
    for steps in Collector(env, actor, frames_per_batch=10, total_frames=60, init_random_frames=20):
        buffer.extend(steps.reshape(-1))
        collected += steps["next", "observation"].tolist()
        if len(buffer) >= 20:
            batch = buffer.sample()
            assert all(seen in collected for seen in batch["next", "observation"].tolist())
            losses = loss(batch)
            optimiser.zero_grad()
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
            optimiser.step()
            updater.step()
            updates += 1
    assert (len(buffer), updates) == (60, 5)


def test_an_agents_views_of_episodes_under_way_can_be_mixed():
    replay = lr.ExperienceReplay(None, 100, unfinished=True)
    replay.extend(make_episode(0, 2))
    replay.extend(make_episode(1, 9, takeover=[1])[:3])
    mix = lr.Mix([replay.view("intervention"), replay.view(n_step=2)])
    batch = mix.sample(200)
    assert set(steps_in(batch[:100])) == {(1, 1)}
    assert set(steps_in(batch[100:])) == {(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)}
