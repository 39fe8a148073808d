import functools
import os

import pytest
import torch
from torchrl.envs import GymEnv, SerialEnv

import lerobot_rl as lr
from lerobot_rl.collect.demonstrations import record
from lerobot_rl.collect.episodes import EpisodeBuilder
from lerobot_rl.signals import StopRequest
from lerobot_rl.testing.envs import Countdown, Reach, countdown, scripted
from lerobot_rl.testing.episodes import assert_same


def test_an_episode_ends_with_its_true_last_observation():
    for episode in lr.rollout(countdown(), scripted, 5, seed=0):
        length = len(episode)
        assert episode["next", "observation", "state"].tolist() == [[length, t + 1] for t in range(length)]
        assert episode["next", "terminated"][:, 0].tolist() == [False] * (length - 1) + [True]
        assert episode["next", "success"].any() == (length % 2 == 0)
        assert not episode["next", "truncated"].any()


def test_a_cut_is_truncated_and_never_terminated():
    episode = next(lr.rollout(countdown(), scripted, max_steps=1))
    assert [episode["next", flag].item() for flag in ("done", "truncated", "terminated")] == [True, True, False]


@pytest.mark.parametrize(
    ("hardware", "cores", "expected"), [(True, 4, 3), (True, 2, 1), (True, 1, 1), (True, 8, 4), (False, 4, 4)]
)
def test_torch_spares_a_core_only_while_hardware_plays(monkeypatch, request, hardware, cores, expected):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    env, threads = lr.make_env(type("Arm", (Reach,), {"is_hardware": hardware})), []

    def policy(step):
        threads.append(torch.get_num_threads())
        if len(threads) == 4:
            raise RuntimeError("in the second episode")
        return step.set("action", env.action_spec.zero())

    episodes = lr.rollout(env, policy, 2)
    next(episodes)
    assert torch.get_num_threads() == 4  # a learner updates between episodes
    with pytest.raises(RuntimeError, match="second episode"):
        next(episodes)
    assert (threads, torch.get_num_threads()) == ([expected] * 4, 4)


def test_the_env_does_not_run_ahead():
    env = countdown(info=False)
    episodes = lr.rollout(env, num_episodes=None)
    assert env.gymnasium_env.resets == 0
    next(episodes), next(episodes)
    assert env.gymnasium_env.resets == 2


def test_a_seed_repeats_random_actions_and_leaves_the_global_state_alone():
    env, before = countdown(), torch.get_rng_state()
    first, second = (torch.cat(list(lr.rollout(env, None, 3, seed=1))) for _ in range(2))
    assert_same(first, second)
    assert len(first["action"].unique()) == len(first)
    assert torch.equal(torch.get_rng_state(), before)


def test_stock_envs_start_the_same_at_any_batch_size(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=1000)
    envs = GymEnv("CartPole-v1"), SerialEnv(2, lambda: GymEnv("CartPole-v1"))
    single, batched = (list(lr.rollout(env, None, 5, seed=2)) for env in envs)
    for one, other in zip(single, batched, strict=True):
        assert torch.equal(one["observation"][0], other["observation"][0])
        replay.extend(other)
    assert replay.num_episodes == 5


def test_impossible_counts_are_refused_at_once():
    with pytest.raises(lr.LeRobotRLError, match="max_steps"):
        lr.rollout(countdown(), max_steps=0)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_the_steps_so_far_arrive_as_truncated_before_an_error(error, num_envs):
    class Failing(Countdown):
        def step(self, action):
            if self.time == 1:
                raise error
            return super().step(action)

    episodes = lr.rollout(lr.make_env(Failing, num_envs=num_envs), scripted, 5)
    for _ in range(num_envs or 1):
        episode = next(episodes)
        assert [episode["next", flag].item() for flag in ("done", "truncated", "terminated")] == [True, True, False]
    with pytest.raises(error):
        next(episodes)


def test_an_error_that_nobody_comes_back_for_is_logged(caplog):
    episodes = lr.rollout(countdown(), lambda step: 1 / 0 if step["step_count"] else scripted(step))
    assert len(next(episodes)) == 1
    episodes.close()
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("moment", ["stacking", "before the write", "after the write"])
def test_a_second_signal_just_after_an_episode_neither_loses_nor_repeats_it(tmp_path, monkeypatch, moment):
    replay = lr.ExperienceReplay(tmp_path, capacity=100)
    owner, name = (EpisodeBuilder, "take") if moment == "stacking" else (replay, "add")
    original = getattr(owner, name)

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        if moment == "after the write":
            original(*arguments, **options)
        raise KeyboardInterrupt

    env = countdown()
    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        record(env, scripted, replay, 3, 0, StopRequest())
    assert replay.num_episodes == 1 and (moment == "stacking" or len(replay) == 1)
