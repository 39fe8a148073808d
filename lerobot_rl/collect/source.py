"""Where a learner's new episodes come from."""

import abc
import time
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType, set_exploration_type

from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.wire import EpisodePayload
from lerobot_rl.spec.episode import EpisodeOrigin

POLICY_VERSION = "policy_version"  # the number of updates behind the weights that a step was taken with
WARM_UP = -1  # the version of steps that no trained policy took

Write = Callable[[EpisodePayload, EpisodeOrigin | None], None]
"""Returns once the episode is durable. It raises `SchemaError`, and stores nothing, if the episode is unfit.

An episode without an origin is one that its source has written already, step by step.
"""


class EpisodeSource(abc.ABC):
    """The learner calls a source from one thread, between updates. The learner is `idle` if it has no update to make.

    A source collects nothing until something has been published to it.
    """

    @abc.abstractmethod
    def wants_policy(self, idle: bool) -> bool: ...

    @abc.abstractmethod
    def publish(self, policy: torch.nn.Module | None, version: int) -> None:
        """The policy as it is during this call, or None for the warm-up."""

    @abc.abstractmethod
    def poll(self, write: Write, idle: bool) -> None:
        """Write the episodes that have ended. It may wait a moment for one only if the learner is idle."""

    def is_mid_episode(self) -> bool:
        """Whether it has written steps of episodes that have not ended."""
        return False

    def oldest_version(self) -> int | None:
        """With which the oldest episode under way began, if others that began later may be written before it."""
        return None

    def was_cut(self, version: int) -> bool:
        """Whether episodes that began as early were stopped under way, so that only the quick ones were written."""
        return False

    def interrupt(self) -> None:  # noqa: B027 (optional)
        """Something else is about to use the env or the policy, so end any episodes that are under way in them."""

    def finish(self) -> bool:
        """Begin no more episodes. Returns whether all that were begun have been written; until then it is polled."""
        return True

    def metrics(self) -> dict[str, float]:
        """For the run's metrics."""
        return {}

    @abc.abstractmethod
    def close(self) -> None: ...


def stamp(steps: TensorDictBase, version: int) -> TensorDictBase:
    return steps.set(POLICY_VERSION, torch.full((*steps.shape, 1), version))


class Exploring:
    """A policy as it collects: it explores, stamps each step with its version, and notes how long that takes it.

    In all else it stands for the policy.
    """

    def __init__(self, policy: Policy, version: int) -> None:
        self.__wrapped__ = policy
        self.version = version
        self.seconds: list[float] = []

    def __call__(self, step: TensorDictBase) -> TensorDictBase:
        start = time.perf_counter()
        with set_exploration_type(ExplorationType.RANDOM):
            step = self.__wrapped__(step)
        self.seconds.append(time.perf_counter() - start)
        if isinstance(step, TensorDictBase):
            stamp(step, self.version)
        return step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)
