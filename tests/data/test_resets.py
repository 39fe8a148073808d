"""Rollouts that were joined with no end flag, and honest logs that must stay whole."""

import gymnasium
import numpy as np
import pytest

import lerobot_rl as lr
from tests.layouts import outline


def log_of(*rollouts):
    states = np.concatenate(rollouts)
    return {"observations": states, "actions": np.ones((len(states), 1))}


def lengths(dataset):
    """In rows: each episode's last is its final observation."""
    return [steps + 1 for steps, _ in outline(dataset)]


def played(name, seed, steps):
    env = gymnasium.make(name, max_episode_steps=steps)
    env.action_space.seed(seed)
    return np.array([env.reset(seed=seed)[0], *(env.step(env.action_space.sample())[0] for _ in range(steps - 1))])


def drifting(seed, steps):
    return np.cumsum(np.random.default_rng(seed).uniform(0.005, 0.015, (steps, 4)), axis=0)


def shaking(seed, steps):
    """From nearly one state, in steps that are as large as a reset."""
    return np.random.default_rng(seed).normal(size=(steps, 12)) * np.r_[0.02, np.ones(steps - 1)][:, None]


@pytest.mark.parametrize("rollout", [drifting, shaking, lambda seed, steps: played("Acrobot-v1", seed, steps)])
def test_rollouts_of_one_length_are_split(load, rollout):
    rollouts = [rollout(seed, 200) for seed in range(6)]
    assert lengths(load(log_of(*rollouts))) == [200] * 6
    assert lengths(load(log_of(*rollouts, rollout(9, 77)), "cut.pkl")) == [200] * 6 + [77]


def test_rollouts_of_several_lengths_are_split_if_each_leaps_back_to_the_start(load):
    assert lengths(load(log_of(*map(drifting, range(4), [150, 211, 98, 170])))) == [150, 211, 98, 170]


def test_two_rollouts_of_unequal_length_are_split_if_one_step_comes_home(load):
    def falling(seed, steps):
        """Ever faster, so that the reset is no great leap."""
        start = np.random.default_rng(seed).normal(0, 0.001, 8)
        return start + np.arange(1, 9) * (1.5 ** np.arange(steps) - 1)[:, None] / 1.5**steps

    assert lengths(load(log_of(falling(0, 23), falling(1, 31)))) == [23, 31]


def test_two_rollouts_from_scattered_starts_are_refused(load):
    with pytest.raises(lr.LeRobotRLError, match="into the rows 80, .*episode_length=130"):
        load(log_of(drifting(0, 80), drifting(1, 50) + np.array([3, -2, 1, -4])))


def test_time_limits_are_found_in_a_log_that_flags_only_its_terminals(load):
    rows = [50, 50, 21, 50, 50, 50, 50, 50, 30]
    log = log_of(*map(drifting, range(9), rows)) | {"terminals": np.arange(sum(rows)) == 120}
    assert outline(load(log)) == [(21, "terminated") if length == 21 else (length - 1, "truncated") for length in rows]


def test_likely_resets_are_refused_until_episode_length_says(load):
    log = log_of(*(played("Pendulum-v1", seed, 200) for seed in range(3)))
    with pytest.raises(lr.LeRobotRLError, match="3 rollouts of 200 rows.*episode_length=200.*episode_length=600"):
        load(log)
    assert lengths(load(log, episode_length=200)) == [200] * 3
    assert lengths(load(log, episode_length=600)) == [600]


def test_episode_length_counts_from_each_flagged_end_and_finds_final_observations(load):
    flagged = log_of(drifting(0, 13)) | {"terminated": np.arange(13) == 2}
    assert outline(load(flagged, episode_length=5)) == [(3, "terminated"), (4, "truncated"), (4, "truncated")]
    with_finals = {"observations": np.arange(12.0), "actions": np.ones((10, 1))}
    steps = load(with_finals, "finals.pkl", episode_length=5)[:]
    assert steps["observation", "state"][:, 0].tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]


TIME = np.arange(1200)[:, None]
NOISE = np.random.default_rng(0).normal(size=(1200, 4))
HONEST = {
    "a cycle": np.sin(2 * np.pi * TIME / 100 + np.arange(4)),
    "a fast cycle": np.sin(2 * np.pi * TIME / 10 + np.arange(4)) + 0.01 * NOISE,
    "an angle that wraps": np.hstack([TIME % 100, np.sin(2 * np.pi * TIME / 100), np.cos(2 * np.pi * TIME / 100)]),
    "reaches from home": np.sin(np.pi * (TIME % 100) / 100) * np.repeat(NOISE[:12], 100, axis=0),
    "a gap": np.delete(drifting(0, 1300), slice(517, 617), axis=0),
    "short gaps": np.delete(drifting(0, 1280), np.add.outer([200, 450, 700, 1100], range(20)).ravel(), axis=0),
    "a quaternion that changes its sign": np.hstack(
        [drifting(0, 1200)[:, :3], np.cos(TIME / 2000 + np.arange(4)) * np.where(TIME % 470 < 200, 1, -1)]
    ),
    "a glitch": drifting(0, 1200) * (TIME % 300 != 0),
    "noise": NOISE,
}


@pytest.mark.parametrize("name", HONEST)
def test_one_long_episode_stays_whole(load, name):
    assert lengths(load(log_of(HONEST[name]))) == [1200]


@pytest.mark.parametrize("name", ["Pendulum-v1", "MountainCarContinuous-v0"])
def test_a_long_rollout_of_a_real_env_stays_whole(load, name):
    assert lengths(load(log_of(played(name, 0, 2000)))) == [2000]


@pytest.mark.parametrize(
    "source", ["hopper/expert_data_Hopper-v4.pkl", "adroit_pen/pen2_sparse.npy", "imitation/final.npz"]
)
def test_real_episodes_are_found_again_once_joined_and_none_is_split(load, real_data, source):
    episodes = [episode["observation", "state"].numpy() for episode in lr.load_dataset(real_data / source).episodes()]
    assert lengths(load(log_of(*episodes))) == list(map(len, episodes))
    assert lengths(load(log_of(episodes[0]), "one.pkl")) == [len(episodes[0])]
