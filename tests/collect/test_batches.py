"""Every kind of batch plays the episodes that a single env does, although its envs start again at different times."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from tensordict.nn import TensorDictModule
from torchrl.envs import Compose, SerialEnv, TransformedEnv, check_env_specs

import lerobot_rl as lr
from lerobot_rl.collect.local import LocalSource
from lerobot_rl.signals import StopRequest
from lerobot_rl.testing.envs import Countdown, NativeCountdown, countdown, scripted
from lerobot_rl.testing.episodes import assert_same
from tests.collect.helped_env import Helped, still

STATE = ("observation", "state")
NEXT_STATE = ("next", *STATE)
FORKED = functools.partial(AsyncVectorEnv, context="fork")  # a spawned worker takes seconds to import torch


def vector(mode, kind=SyncVectorEnv, wrap=VectorWrapper, make=Countdown):
    return lr.make_env(wrap(kind([make] * 3, autoreset_mode=mode)))


def bare(env):
    return env


SEEDED = {
    "list": functools.partial(countdown, num_envs=3),
    "transformed": functools.partial(countdown, num_envs=3, transform=Compose()),
    "sync": functools.partial(vector, AutoresetMode.SAME_STEP, wrap=bare),
}
for mode in AutoresetMode:
    SEEDED[f"wrapped {mode.value}"] = functools.partial(vector, mode)
    SEEDED[f"async {mode.value}"] = functools.partial(vector, mode, FORKED, bare)
BATCHES = SEEDED | {"native": NativeCountdown}


@pytest.fixture
def batch(request):
    with contextlib.closing(BATCHES[request.param]()) as env:
        yield env


def assert_counts_down(episode, *, whole=True):
    length = int(episode[STATE][0, 0])
    assert episode[STATE].tolist() == [[length, t] for t in range(len(episode))]
    assert episode[NEXT_STATE].tolist() == [[length, t + 1] for t in range(len(episode))]
    assert episode["next", "terminated"][:, 0].tolist() == [t + 1 == length for t in range(len(episode))]
    assert len(episode) == length or (not whole and episode["next", "truncated"][-1])


@pytest.mark.parametrize("batch", SEEDED, indirect=True)
def test_a_batch_plays_what_one_env_does(batch):
    for max_steps in (None, 3):
        alone, together = (lr.rollout(env, scripted, 11, seed=3, max_steps=max_steps) for env in (countdown(), batch))
        for one, other in zip(alone, together, strict=True):
            assert_same(one.exclude("info"), other.exclude("info"))


@pytest.mark.parametrize("batch", BATCHES, indirect=True)
def test_without_a_seed_each_episode_is_whole(batch):
    episodes = list(lr.rollout(batch, scripted, 20))
    assert len(episodes) == 20
    for episode in episodes:
        assert_counts_down(episode)


@pytest.mark.parametrize("batch", BATCHES, indirect=True)
def test_collection_keeps_every_env_busy_and_stores_exactly_the_steps_asked_for(batch):
    replay = lr.ExperienceReplay(None, 1000)
    source = LocalSource(batch, 0, replay, StopRequest(), step_by_step=True, until=100)
    source.publish(scripted, 7)
    told = []
    turns = 0
    while replay.write_count < 100:
        source.poll(lambda payload, origin: told.append(len(payload.steps)), True)
        turns += 1
    waits_a_step = getattr(getattr(batch, "arrays", None), "_mode", None) is AutoresetMode.NEXT_STEP
    assert turns == 34 or (waits_a_step and turns <= 34 + replay.num_episodes / 3)
    assert len(replay) == 100 and replay["policy_version"].unique().tolist() == [7]
    for episode in replay.episodes():
        assert_counts_down(episode, whole=False)
    assert sorted(told) == sorted(len(each) for each in replay.episodes() if each["next", "terminated"].any())


def test_an_env_that_ends_takes_the_next_episode_at_once():
    widths = []
    episodes = lr.rollout(countdown(num_envs=3), scripted, 12, seed=0, watch=lambda running: widths.append(running))
    lengths = [len(episode) for episode in episodes]
    free_at = [0, 0, 0]
    for length in lengths:
        free_at[np.argmin(free_at)] += length
    calls = []
    list(lr.rollout(countdown(num_envs=3), lambda step: calls.append(1) or scripted(step), 12, seed=0))
    assert len(calls) == max(free_at) < sum(max(lengths[first : first + 3]) for first in range(0, 12, 3))
    assert [sum(number in running.values() for running in widths) - 1 for number in range(12)] == lengths


def test_gymnasiums_native_vector_env_loses_no_step_and_stores_no_reset():
    env = lr.make_env(gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point"))
    model = gymnasium.make("CartPole-v1").unwrapped
    for episode in lr.rollout(env, None, 12):
        assert episode["next", "reward"].eq(1).all() and episode[STATE][0].abs().max() <= 0.05
        model.reset()
        model.state = episode[STATE][0].double().numpy()
        for step in episode:
            observation, _, terminated, *_ = model.step(int(step["action"]))
            np.testing.assert_allclose(step[NEXT_STATE], observation, atol=1e-4)
        assert terminated


def test_an_env_that_hides_its_last_observation_never_gives_the_next_start_in_its_place():
    env = NativeCountdown(autoreset=True)
    for episode in lr.rollout(env, scripted, 9):
        assert episode[STATE][:, 1].tolist() == list(range(int(episode[STATE][0, 0])))
        assert episode[NEXT_STATE].isnan().all(1).tolist() == [False] * (len(episode) - 1) + [True]


@pytest.mark.parametrize("batch", ["list", "wrapped SameStep", "async NextStep"], indirect=True)
def test_torchrls_own_loop_can_step_a_batch(batch):
    check_env_specs(batch)
    steps = batch.rollout(15, scripted, break_when_any_done=False)
    assert torch.equal(steps[NEXT_STATE][..., 1], steps[STATE][..., 1] + 1)
    assert torch.equal(steps["step_count"][..., 0].float(), steps[STATE][..., 1])


def test_an_operators_reports_come_through_a_vector_env():
    for episode in lr.rollout(vector(AutoresetMode.SAME_STEP, make=Helped), still, 7):
        assert episode["action"][:, 0].tolist() == [0, 0, 0.5, 0.5, 0, 0] and not episode["next", "reward"].any()


class Arm(Countdown):
    is_hardware = True


@pytest.mark.parametrize("kind", [SyncVectorEnv, FORKED], ids=["sync", "async"])
def test_hardware_in_a_vector_env_is_refused(kind):
    with contextlib.closing(kind([Countdown, Arm])) as env, pytest.raises(lr.LeRobotRLError, match="cannot be batched"):
        lr.make_env(env)


@pytest.mark.parametrize("wrap", [bare, TransformedEnv])
def test_hardware_in_a_torchrl_batch_is_refused(wrap):
    native = type("Arms", (NativeCountdown,), {"is_hardware": True})()
    for env in (SerialEnv(2, lambda: lr.make_env(Arm)), native):
        with pytest.raises(lr.LeRobotRLError, match="cannot be batched"):
            lr.rollout(wrap(env), scripted)


class Counting:
    """Has one memory for all its envs, as LeRobot's policies do."""

    def reset(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return step.set("action", torch.full((*step.shape, 1), (self.calls - 1) / 8))


def recurrent(step):
    count = step.get("count", torch.zeros(*step.shape, 1))
    return step.update({"action": count / 8, ("next", "count"): count + 1})


def after_its_last_action(step):
    last = step.get("action", torch.zeros(*step.shape, 1))
    return step.set("action", torch.where(step["is_init"], last, last + 1 / 8))


@pytest.mark.parametrize("policy", [Counting(), recurrent, after_its_last_action], ids=["reset", "next", "left"])
@pytest.mark.parametrize("num_envs", [None, 3])
def test_what_a_policy_remembers_ends_with_each_envs_episode(policy, num_envs):
    for episode in lr.rollout(countdown(num_envs=num_envs), policy, 10, seed=0):
        assert (8 * episode["action"][:, 0]).tolist() == list(range(len(episode)))


@pytest.mark.parametrize("settings", [{"chunk": 4}, {"history": 3}], ids=str)
def test_chunks_and_histories_are_each_envs_own(settings):
    torch.manual_seed(0)
    policy = lr.make_agent("bc", countdown(), hidden=[8], **settings).policy.eval()
    alone, together = (torch.cat(list(lr.rollout(countdown(num_envs=n), policy, 10, seed=0))) for n in (None, 3))
    assert len(alone["action"].unique()) > 8
    torch.testing.assert_close(alone["action"], together["action"])


def test_a_module_is_given_whatever_its_in_keys_name():
    keys = [("info", "effort"), "step_count", "is_init"]
    policy = TensorDictModule(lambda effort, count, first: effort[:, None] + first / 4 + count / 64, keys, ["action"])
    episode = next(lr.rollout(countdown(num_envs=2), policy, max_steps=2))
    assert episode["action"][:, 0].tolist() == [1 / 4, 1 / 4 + 1 / 64]


class Told(Countdown):
    def reset(self, **options):
        observation, _ = super().reset(**options)
        return observation, {"task": f"last {self.length} steps"}


@pytest.mark.parametrize("transform", [None, Compose()], ids=["arrays", "transformed"])
def test_an_env_that_starts_again_alone_has_its_new_task(transform):
    env = lr.make_env(Told, num_envs=3, transform=transform)
    env.set_seed(0)
    for episode in lr.rollout(env, scripted, 12):
        assert episode.get_non_tensor("task") == f"last {len(episode)} steps"


def test_a_vector_env_that_would_reset_twice_is_refused():
    env = FORKED([Countdown], shared_memory=False)
    with contextlib.closing(env), pytest.raises(lr.LeRobotRLError, match="shared_memory=True"):
        lr.make_env(env)


@pytest.mark.parametrize("batch", ["list", "transformed"], indirect=True)
def test_a_policy_that_changes_its_observation_in_place_changes_no_episode(batch):
    def centring(step):
        step[STATE] -= 3
        return scripted(step)

    for episode in lr.rollout(batch, centring, 5, seed=0):
        assert_counts_down(episode)
