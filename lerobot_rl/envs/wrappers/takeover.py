"""Letting an operator take over from a policy, and judge episodes, in any Gymnasium env."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from lerobot_rl.envs.info import SUCCESS_NAMES, with_plain_keys
from lerobot_rl.envs.operator_reports import operator_report
from lerobot_rl.envs.traits import is_hardware
from lerobot_rl.robot.inputs import Verdict


class Teleoperator(Protocol):
    def attach(self, env: gymnasium.Env) -> None:
        """Learn what actions the env takes, or raise `ConfigError`. Called once, before the rest."""

    def begin(self) -> None:
        """An episode has just been reset."""

    def act(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        """The action to take in place of the policy's, if any. It must not wait.

        After an episode's first step, `info["teleop_action"]` is the action that was executed last, by anyone.
        """

    def verdict(self, ended: bool) -> Verdict | None:
        """Asked after every step. It may wait if the env has `ended` the episode by itself, or if there is a verdict.

        To stop the run after a verdict, set an attribute `stopping` beside returning that. If that is true after
        `begin`, the episode takes no step.
        """

    def close(self) -> None: ...


class Takeover(gymnasium.Wrapper):
    """Reports as gym-hil does: `is_intervention`, `teleop_action` (the one executed) and `rerecord_episode`.

    Success and failure terminate the episode, and replace the reward (by 1 or 0) and the success that the env inside
    reported, so a learned reward belongs inside. Re-record and `stop_requested` truncate it.
    What the env inside reports of an operator of its own is passed on.
    """

    def __init__(self, env: gymnasium.Env, teleoperator: Teleoperator) -> None:
        super().__init__(env)
        self.teleoperator = teleoperator
        self.drives = self.judges = True  # what the teleoperator is asked
        self.example_info = _report({}, False, np.zeros(env.action_space.shape or (), np.float32), None)
        self._seen: tuple[Any, dict[str, Any]] = None, {}
        teleoperator.attach(env)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._seen = observation, info = self.env.reset(**kwargs)
        if self.judges:
            self.teleoperator.begin()
        stopping = self.judges and getattr(self.teleoperator, "stopping", False)
        return observation, info | self.example_info | {"stop_requested": stopping}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if not self.judges:
            return self.env.step(action)
        theirs, space = self.teleoperator.act(*self._seen) if self.drives else None, self.action_space
        if theirs is not None:
            action = np.clip(theirs, space.low, space.high).astype(space.dtype) if isinstance(space, Box) else theirs
        observation, reward, terminated, truncated, info = self.env.step(action)
        verdict = self.teleoperator.verdict(bool(terminated or truncated))
        info = with_plain_keys(info)
        info |= _report(info, theirs is not None, action, verdict)
        info["stop_requested"] |= getattr(self.teleoperator, "stopping", False)
        self._seen = observation, info
        if verdict in (Verdict.SUCCESS, Verdict.FAILURE):
            success = verdict == Verdict.SUCCESS
            info |= {name: success for name in SUCCESS_NAMES if name in info or name == "success"}
            return observation, float(success), True, False, info
        return observation, reward, terminated, truncated or (verdict is not None and not terminated), info

    def close(self) -> None:
        try:
            self.env.close()
        finally:
            self.teleoperator.close()


@contextlib.contextmanager
def unaided(env: Any) -> Iterator[None]:
    """Within this, the teleoperator that `make_env` gave an env does not drive. It still stops and judges hardware."""
    outermost = None if env.ndim else getattr(env, "gymnasium_env", None)
    if not isinstance(outermost, Takeover):
        yield
        return
    outermost.drives, outermost.judges = False, is_hardware(env)
    try:
        yield
    finally:
        outermost.drives = outermost.judges = True


def _report(info: dict[str, Any], intervened: bool, action: Any, verdict: Verdict | None) -> dict[str, Any]:
    inner = operator_report(info, action)
    return {
        "is_intervention": intervened or inner["is_intervention"],
        "teleop_action": inner["teleop_action"] if inner["is_intervention"] else action,
        "rerecord_episode": verdict == Verdict.RERECORD or inner["rerecord_episode"],
        "stop_requested": verdict == Verdict.STOP,
    }
