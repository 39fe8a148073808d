"""Collecting in the learner's own process."""

from torchrl.envs import EnvBase

from lerobot_rl.collect.loop import Loop, LoopOptions
from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.rollout import episode_seeds
from lerobot_rl.collect.source import POLICY_VERSION, WARM_UP, EpisodeSource, Exploring, Write, stamp
from lerobot_rl.collect.wire import EpisodePayload
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.metadata import Task, as_task


class LocalSource(EpisodeSource):
    """Takes turns with the learner. Episode i has the i-th seed that follows from `seed`.

    A turn lasts until an episode ends or, with `step_by_step`, for one step of the env or of its batch. Episodes are
    stopped when `replay` has been given `until` steps.
    """

    def __init__(
        self,
        env: EnvBase,
        seed: int,
        replay: ExperienceReplay,
        stop: StopRequest,
        task: Task | None = None,
        *,
        step_by_step: bool = False,
        until: int | None = None,
    ) -> None:
        self._env = env
        self._stop = stop
        self._step_by_step = step_by_step
        self._published: Policy | None = None
        self._exploring = Exploring(env.rand_action, WARM_UP)
        self._began_with: dict[int, int] = {}  # the version, by episode
        self._cut = range(0)  # of versions, when episodes were last stopped
        options = LoopOptions(
            seed=next(episode_seeds(seed, first=replay.episodes_written)),
            should_stop=stop.__bool__,
            keep=[(POLICY_VERSION,)],
            replay=replay,
            task=as_task(task),
            outcomes_only=True,
            collects=True,
            total_steps=None if until is None else max(until - replay.write_count, 0),
        )
        self._loop = Loop(env, self._exploring, options)

    def wants_policy(self, idle: bool) -> bool:
        return idle

    def publish(self, policy: Policy | None, version: int) -> None:
        """No copy is needed, since no update runs during a turn."""
        if policy is not self._published:
            self._published = policy
            self._exploring = Exploring(self._env.rand_action if policy is None else policy, version)
            self._loop.change_policy(self._exploring)
        self._exploring.version = version

    def poll(self, write: Write, idle: bool) -> None:
        if not idle:
            return
        self._exploring.seconds.clear()
        begun = self._loop.episodes_begun
        ended = self._loop.play(one_step=self._step_by_step)
        self._began_with |= dict.fromkeys(range(begun, self._loop.episodes_begun), self._exploring.version)
        stopped = [self._began_with[number] for number, played in ended.items() if played.is_stopped]
        if stopped:
            self._cut = range(min(stopped), self._exploring.version + 1)
        for number, played in ended.items():
            version = self._began_with.pop(number)
            if not played.is_stopped:  # part of an episode says nothing of its return or its success
                write(EpisodePayload(stamp(played.steps, version)), None)
        if self._loop.error:
            raise self._loop.error
        if self._loop.operator_left:
            self._stop.set()

    def is_mid_episode(self) -> bool:
        return self._loop.is_mid_episode

    def oldest_version(self) -> int | None:
        oldest = self._loop.oldest_under_way
        return None if oldest is None else self._began_with[oldest]

    def was_cut(self, version: int) -> bool:
        return version in self._cut

    def interrupt(self) -> None:
        self._loop.stop_episodes()

    def close(self) -> None:
        self._env.close()
