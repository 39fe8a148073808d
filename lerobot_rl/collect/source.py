"""Where a learner's new episodes come from."""

import abc
from collections.abc import Callable

import torch
from tensordict import TensorDictBase

from lerobot_rl.replay.disk.commit import Origin

POLICY_VERSION = "policy_version"  # the number of updates behind the weights that a step was taken with
WARM_UP = -1  # the version of steps that no trained policy took

Write = Callable[[TensorDictBase, Origin | None], None]
"""Returns once the episode is durable. It raises `SchemaError`, and stores nothing, if the episode is unfit."""


class Source(abc.ABC):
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

    def finish(self) -> bool:
        """Begin no more episodes. Returns whether all that were begun have been written; until then it is polled."""
        return True

    def metrics(self) -> dict[str, float]:
        """For the run's metrics."""
        return {}

    @abc.abstractmethod
    def close(self) -> None: ...


def stamp(episode: TensorDictBase, version: int) -> TensorDictBase:
    return episode.set(POLICY_VERSION, torch.full((len(episode), 1), version))
