"""Trials of an arm under tool control, which the benchmark runs at length. Lengths are in metres."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lerobot_rl.envs.sim.so101.expert import expert_action


def push(env: Any, move: Iterable[float], steps: int) -> list[np.ndarray]:
    """The tool point after each step."""
    return [env.step(np.array([*move, -1.0]))[0]["state"][6:] for _ in range(steps)]


def drift(env: Any, seconds: float) -> float:
    """The farthest that the tool gets from its start under zero actions."""
    start = env.reset()[0]["state"][6:]
    return np.linalg.norm(push(env, [0, 0, 0], round(seconds / env.metronome.period)) - start, axis=1).max()


def moves(env: Any, axes: Iterable[int]) -> list[float]:
    """How far the tool goes for five steps of 7 mm, back and then forth along each axis."""
    before, covered = env.reset()[0]["state"][6:], []
    for direction in (sign * np.eye(3)[axis] for axis in axes for sign in (-1, 1)):
        push(env, 0.7 * direction, 5)
        after = push(env, [0, 0, 0], round(1.3 / env.metronome.period))[-1]
        covered.append((after - before) @ direction)
        before = after
    return covered


def lifts(env: Any, episodes: int) -> int:
    lifted = 0
    for seed in range(episodes):
        (observation, info), terminated, truncated = env.reset(seed=seed), False, False
        while not (terminated or truncated):
            observation, _, terminated, truncated, info = env.step(
                expert_action(observation["state"], info["cube_position"])
            )
        lifted += terminated
    return lifted


def leader_lag(leader: Any, env: Any, speed: float, joint: int = 0, sweep: float = 1.2) -> float:
    """The most frames by which the follower trails an emulated leader that sweeps one joint at `speed`."""
    follower, step = env.unwrapped, speed * env.unwrapped.metronome.period
    leader.mechanism.angles[joint] = -sweep
    droop = env.reset()[0]["state"][joint] + sweep
    gaps = []
    for angle in np.arange(-sweep, sweep, step):
        leader.mechanism.angles[joint] = angle
        gaps.append(angle - (follower.arm.position[joint] - droop))  # as a recording pairs an action with a state
        env.step(np.zeros(6))
    return max(gaps) / step
