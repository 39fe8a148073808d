"""Ray workers as a learner's source of episodes."""

import collections
import functools
import itertools
import uuid
from typing import Any

import torch

from lerobot_rl.collect import wire
from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.ray.player import play_several
from lerobot_rl.collect.ray.workers import MOMENT, Workers
from lerobot_rl.collect.rollout import episode_seeds
from lerobot_rl.collect.source import WARM_UP, EpisodeSource, Write, stamp
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.metadata import Task


class RaySource(EpisodeSource):
    """`LocalSource`, with the next few episodes already under way. Episode i has the i-th seed after `seed`.

    Each time that the learner runs out of updates, one more episode is asked for, with the weights of that moment, and
    the oldest is written. So collection is at most the workers' `window` ahead, and an episode's policy lags by only
    the updates that the others in the window allow. Neither bound drops an episode. And since no choice depends on
    timing, a run is the same whichever workers play it, or die in it.

    Where a worker has a batch of `num_envs`, all that holds of a job of that many episodes in place of one.
    """

    def __init__(
        self,
        workers: Workers,
        seed: int,
        episodes_so_far: int,
        stop: StopRequest,
        *,
        explore: bool = True,
        frames: str | None = None,
        task: Task | None = None,
        num_envs: int = 1,
        max_steps: int | None = None,
    ) -> None:
        """Without `explore`, whether the policy explores is left to the policy. `frames` is the buffer's setting."""
        self._workers, self._stop = workers, stop
        self._play = functools.partial(
            play_several, count=num_envs, features=True, explore=explore, frames=frames, task=task, max_steps=max_steps
        )
        self._seeds = itertools.islice(episode_seeds(seed), episodes_so_far, None, num_envs)
        self._sender = f"ray {uuid.uuid4()}"
        self.next_episode = episodes_so_far  # the number of the next one to be written
        self._versions: collections.deque[int] = collections.deque()  # of the jobs under way
        self._version, self._lag = WARM_UP, 0
        self._weights: Any = None
        self._write: Write | None = None

    def wants_policy(self, idle: bool) -> bool:
        return idle and self._workers.has_room

    def publish(self, policy: Policy | None, version: int) -> None:
        if version != self._version and isinstance(policy, torch.nn.Module):
            self._weights = self._workers.share(wire.encode_weights(policy))
        self._version = version
        while self._workers.has_room:
            job = functools.partial(self._play, seed=next(self._seeds), random=policy is None)
            self._workers.submit(job, self._weights)
            self._versions.append(version)
        self._lag = 0 if self._versions[0] == WARM_UP else version - self._versions[0]

    def poll(self, write: Write, idle: bool) -> None:
        self._write = write
        self._workers.tend(MOMENT if idle else 0)
        if idle:
            self.write_next(write)

    def write_next(self, write: Write) -> bool:
        """Write the oldest job's episodes, if it is done."""
        if not self._workers.has_result:
            return False
        episodes = self._workers.take()
        version = self._versions.popleft()
        for episode in episodes:
            number = self.next_episode
            self.next_episode += 1
            payload = wire.decode_episode(episode)
            stamp(payload.steps, version)
            write(payload, (self._sender, number))
        return True

    def finish(self) -> bool:
        return not self._workers.pending

    def metrics(self) -> dict[str, float]:
        return {"workers": self._workers.running, "workers_replaced": self._workers.replaced, "policy_lag": self._lag}

    def close(self) -> None:
        """A run that was asked to stop keeps the episodes that were waiting for their turn."""
        try:
            while self._stop and self._write and self.write_next(self._write):
                pass
        finally:
            self._workers.close()
