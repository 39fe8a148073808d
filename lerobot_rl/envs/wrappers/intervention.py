"""Letting an operator take over from a policy, and judge episodes, in any Gymnasium env."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from lerobot_rl.envs.info import SUCCESS_NAMES, tells_success, with_plain_keys
from lerobot_rl.envs.operator_reports import operator_report
from lerobot_rl.envs.traits import is_hardware
from lerobot_rl.robots.inputs import OutcomeKey


class Teleoperator(Protocol):
    def attach(self, env: gymnasium.Env) -> None:
        """Learn what actions the env takes, or raise `ConfigError`. Called once, before the rest."""

    def begin(self) -> None:
        """An episode has just been reset."""

    def act(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        """The action to take in place of the policy's, if any. It must not wait.

        After an episode's first step, `info["teleop_action"]` is the action that was executed last, by anyone.
        """

    def outcome_key(self, ended: bool) -> OutcomeKey | None:
        """Asked after every step. It may wait if the env has `ended` the episode by itself, or if there is an outcome.

        To stop the run after an outcome, set an attribute `stopping` beside returning that. If that is true after
        `begin`, the episode takes no step.
        """

    def close(self) -> None: ...


class OperatorLeft(KeyboardInterrupt):
    """They stopped the run in place of starting a reset, which so has no observation to return."""


class InterventionWrapper(gymnasium.Wrapper):
    """Reports as gym-hil does: `is_intervention`, `teleop_action` (the one executed) and `rerecord_episode`.

    Success and failure terminate the episode, and replace the reward (by 1 or 0) and the success that the env inside
    reported, so a learned reward belongs inside. A failure at the time limit stays truncated. Re-record and
    `stop_requested` truncate it. `judged` says that the success is the operator's word, and `cut_short` that they
    stopped an episode that had no outcome yet. What the env inside reports of an operator of its own is passed on.

    Attributes:
        max_steps: A limit of the caller's. The operator is asked for an outcome there, as at the env's own.
        has_left: Whether the operator has asked to stop, since the last reset began.
    """

    def __init__(self, env: gymnasium.Env, teleoperator: Teleoperator) -> None:
        super().__init__(env)
        self.teleoperator = teleoperator
        self.drives = self.judges = True  # what the teleoperator is asked
        self.max_steps: int | None = None
        self.has_left = False
        self._steps = 0
        self._is_hardware = is_hardware(env)
        self.example_info = _report({}, False, np.zeros(env.action_space.shape or (), np.float32), None)
        self._seen: tuple[Any, dict[str, Any]] = None, {}
        teleoperator.attach(env)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self._is_hardware and not getattr(self.teleoperator, "wait_for_start", lambda: True)():
            self.has_left = True
            raise OperatorLeft
        self._seen = observation, info = self.env.reset(**kwargs)
        self._steps = 0
        if self.judges:
            self.teleoperator.begin()
        self.has_left = self.judges and getattr(self.teleoperator, "stopping", False)
        return observation, info | self.example_info | {"stop_requested": self.has_left}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if not self.judges:
            return self.env.step(action)
        theirs, space = self.teleoperator.act(*self._seen) if self.drives else None, self.action_space
        if theirs is not None:
            action = np.clip(theirs, space.low, space.high).astype(space.dtype) if isinstance(space, Box) else theirs
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = with_plain_keys(info)
        self._steps += 1
        truncated = truncated or (self._steps == self.max_steps and not terminated)
        ended = bool(terminated or truncated)
        if ended and self._is_hardware and not tells_success(info):
            getattr(self.teleoperator, "expect_outcome_key", lambda: None)()
        outcome_key = self.teleoperator.outcome_key(ended)
        info |= _report(info, theirs is not None, action, outcome_key)
        info["stop_requested"] |= getattr(self.teleoperator, "stopping", False)
        info["cut_short"] = info["stop_requested"] and not (ended or info["judged"])
        self.has_left = info["stop_requested"]
        self._seen = observation, info
        if outcome_key in (OutcomeKey.SUCCESS, OutcomeKey.FAILURE):
            success = outcome_key == OutcomeKey.SUCCESS
            info |= {name: success for name in SUCCESS_NAMES if name in info or name == "success"}
            timed_out = bool(truncated and not terminated and not success)
            return observation, float(success), not timed_out, timed_out, info
        return observation, reward, terminated, truncated or (outcome_key is not None and not terminated), info

    def close(self) -> None:
        try:
            self.env.close()
        finally:
            self.teleoperator.close()


def intervention_wrapper_of(env: Any) -> InterventionWrapper | None:
    """The wrapper through which `make_env` gave an env its teleoperator, if it did."""
    outermost = None if env.ndim else getattr(env, "gymnasium_env", None)
    return outermost if isinstance(outermost, InterventionWrapper) else None


def operator_has_left(env: Any) -> bool:
    wrapper = intervention_wrapper_of(env)
    return wrapper is not None and wrapper.has_left


def operator_drives(env: Any) -> bool:
    """Whether the teleoperator is in control from start to end."""
    wrapper = intervention_wrapper_of(env)
    return wrapper is not None and wrapper.drives and bool(getattr(wrapper.teleoperator, "drive", False))


@contextlib.contextmanager
def unaided(env: Any) -> Iterator[None]:
    """Within this, the teleoperator that `make_env` gave an env does not drive. It still stops and judges hardware."""
    wrapper = intervention_wrapper_of(env)
    if wrapper is None:
        yield
        return
    allow_driving = getattr(wrapper.teleoperator, "allow_driving", lambda allowed: None)
    wrapper.drives, wrapper.judges = False, is_hardware(env)
    allow_driving(False)
    try:
        yield
    finally:
        wrapper.drives = wrapper.judges = True
        allow_driving(True)


def _report(info: dict[str, Any], intervened: bool, action: Any, outcome_key: OutcomeKey | None) -> dict[str, Any]:
    inner = operator_report(info, action)
    return {
        "is_intervention": intervened or inner["is_intervention"],
        "teleop_action": inner["teleop_action"] if inner["is_intervention"] else action,
        "rerecord_episode": outcome_key == OutcomeKey.RERECORD or inner["rerecord_episode"],
        "stop_requested": outcome_key == OutcomeKey.STOP,
        "judged": outcome_key in (OutcomeKey.SUCCESS, OutcomeKey.FAILURE),
        "cut_short": False,
    }
