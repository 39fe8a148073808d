"""Where a learner's new episodes come from."""

import itertools
from collections.abc import Iterator
from typing import Protocol

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.envs import EnvBase

from lerobot_rl.collect.rollout import episode_seeds, rollout
from lerobot_rl.signals import StopRequest


class Source(Protocol):
    """It acts at random until it is first given a policy."""

    def publish(self, policy: TensorDictModule, version: int) -> None:
        """Offer the policy as it is after `version` updates."""

    def poll(self, wait: bool) -> Iterator[TensorDictBase]:
        """The episodes that have ended. With `wait`, the learner has nothing else to do."""

    def close(self) -> None: ...


class LocalSource:
    """Takes turns with the learner, an episode at a time. Episode i has the i-th seed that follows from `seed`."""

    def __init__(self, env: EnvBase, seed: int, episodes_so_far: int, stop: StopRequest) -> None:
        self._env = env
        self._seeds = itertools.islice(episode_seeds(seed), episodes_so_far, None)
        self._stop = stop
        self._policy: TensorDictModule | None = None

    def publish(self, policy: TensorDictModule, version: int) -> None:
        self._policy = policy  # no copy is needed, since no update runs during an episode

    def poll(self, wait: bool) -> Iterator[TensorDictBase]:
        if wait:
            yield from rollout(self._env, self._policy, seed=next(self._seeds), stop=lambda: bool(self._stop))

    def close(self) -> None:
        self._env.close()
