"""An actor: the rollout loop, between a learner's weights and an upload queue."""

import contextlib
import dataclasses
import logging
import secrets
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase
from tqdm.auto import tqdm

from lerobot_rl.agents.policy import add_features
from lerobot_rl.agents.spaces import FEATURES
from lerobot_rl.collect.episodes import is_unjudged
from lerobot_rl.collect.grpc import link_pb2 as messages
from lerobot_rl.collect.grpc.client import LearnerClient, Weights
from lerobot_rl.collect.grpc.options import LinkOptions
from lerobot_rl.collect.grpc.staging import EpisodeStaging
from lerobot_rl.collect.grpc.upload_queue import UploadQueue
from lerobot_rl.collect.progress import Progress
from lerobot_rl.collect.rollout import late_steps, rollout
from lerobot_rl.collect.source import POLICY_VERSION, WARM_UP, Exploring
from lerobot_rl.collect.wire import load_weights
from lerobot_rl.envs.traits import reports_success
from lerobot_rl.envs.wrappers.intervention import operator_has_left
from lerobot_rl.errors import LinkError
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.episode import INTERVENTION, REWARD, SUCCESS, EpisodeOrigin
from lerobot_rl.spec.metadata import Task
from lerobot_rl.upstream import to_columns

log = logging.getLogger(__name__)

_RECENT_EPISODES = 20
_PATIENCE_IF_STOPPED, _PATIENCE_IF_FINISHED = 2.0, 300.0  # seconds in which to send what is left


@dataclasses.dataclass
class _Played:
    origin: EpisodeOrigin  # by which the learner knows it
    reward: float
    success: bool | None  # None if it is unjudged
    intervention: float  # the share of its steps


class Actor:
    """`policy` is only a vessel: it is never run until the learner's weights are in it.

    `fps` is the control rate that the policy should keep up with, and `frames` is as a buffer takes it.
    With `send_features`, episodes carry those of the policy's frozen backbone.
    `warming_up` is told, before each episode, whether it belongs to the warm-up.
    """

    def __init__(
        self,
        env: EnvBase,
        policy: torch.nn.Module,
        upload_queue: UploadQueue,
        link: LinkOptions,
        *,
        fps: float | None = None,
        frames: str | None = None,
        task: Task | None = None,
        send_features: bool = False,
        warming_up: Callable[[bool], None] = lambda now: None,
    ) -> None:
        self._env, self._policy, self._upload_queue, self._link = env, policy, upload_queue, link
        self._fps, self._task, self._warming_up = fps, task, warming_up
        self._weights: Weights | None = None
        self._takes = EpisodeStaging(upload_queue, frames)
        self._sends_features = send_features
        self._timing: dict[str, float] = {}  # of the last one
        self._too_slow = False
        self._connection: LearnerClient | None = None
        self._played: list[_Played] = []

    @property
    def episodes(self) -> int:
        return len(self._played)

    # For any thread.

    def number_of(self, position: int) -> int | None:
        """The number in the learner's buffer of this actor's episode at that position, from 0, or of a coming one.

        Until the episode has arrived, it is the number that it gets unless another actor's comes first.
        """
        connection = self._connection
        if connection is None:
            return None
        if position < self.episodes and self._played[position].origin in connection.numbers:
            return connection.numbers[self._played[position].origin]
        if connection.next_number is None:
            return None
        unsent = position
        while unsent and not (unsent <= self.episodes and self._played[unsent - 1].origin in connection.numbers):
            unsent -= 1
        return connection.next_number + self._upload_queue.count_inherited() + position - unsent

    def correct(self, number: int, success: bool) -> None:
        """Change the success of one of this actor's episodes, by its number in the learner's buffer."""
        assert self._connection
        positions = reversed(range(self.episodes))
        played = next((self._played[each] for each in positions if self.number_of(each) == number), None)
        if played is None:
            raise LinkError("The learner has not corrected that episode. It has not arrived yet. Try again.")
        self._connection.correct(played.origin, success)
        if played.reward == bool(played.success):  # and so is only the outcome's
            played.reward = float(success)
        played.success = success

    def link_report(self) -> dict[str, Any]:
        """The link's `state`, and the `backlog` of episodes."""
        state = self._connection.state if self._connection else "connecting"
        return {"state": state, "backlog": len(self._upload_queue)}

    def progress(self) -> Progress | None:
        return self._connection.progress if self._connection else None

    def is_warming_up(self) -> bool:
        return self._weights is None

    def is_finished(self) -> bool:
        """Whether the learner has all the steps that it wants."""
        return bool(self._connection and self._connection.is_finished)

    # For the thread that plays.

    def follow_learner(self, is_done: Callable[[], bool]) -> None:
        """After `run`, keep `progress` up to date until `is_done()`."""
        assert self._connection
        self._connection.follow(is_done)

    def run(self, description: dict[str, str], stop: StopRequest, *, learner_is_starting: bool = False) -> None:
        """Until the learner has enough, or `stop`. However it ends, the env is closed before any wait for the link."""
        connection = LearnerClient(self._link, description, self._upload_queue, self._status, quiet=learner_is_starting)
        self._connection = connection

        def halted() -> bool:
            return bool(stop or connection.error or connection.is_finished)

        try:
            with self._showing_status(connection):
                while not halted():
                    if self._play(connection, halted) and not connection.is_finished:
                        stop.set()
        finally:
            try:
                with contextlib.closing(self._takes):
                    self._env.close()
            finally:
                finished = connection.is_finished and not stop
                with stop.at_once():
                    connection.close(_PATIENCE_IF_FINISHED if finished else _PATIENCE_IF_STOPPED)
        if connection.error:
            raise connection.error

    @contextlib.contextmanager
    def _showing_status(self, connection: LearnerClient) -> Iterator[None]:
        """From a thread, so that the line stays true while the control loop waits for its operator."""
        interval = 0.5 if sys.stderr.isatty() else 30  # seconds; in a log file, each refresh stays
        is_over = threading.Event()

        def keep_showing() -> None:
            with tqdm(desc=self._status_line(connection), bar_format="{desc}") as line:
                while not is_over.wait(interval):
                    line.set_description_str(self._status_line(connection))
                line.set_description_str(self._status_line(connection), refresh=False)

        thread = threading.Thread(target=keep_showing, name="lerobot_rl-status", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _play(self, connection: LearnerClient, halted: Callable[[], bool]) -> bool:
        """One episode, or a short wait if it is not yet time for one. Returns whether the operator asked to stop."""
        if (newest := connection.weights) is not self._weights and newest:
            load_weights(self._policy, newest.payload)
            self._weights = newest
        full = self._upload_queue.megabytes >= self._link.spool_mb
        if full and self.episodes:
            raise LinkError(
                f"{self._upload_queue.folder} holds {len(self._upload_queue):,} unsent episodes, which is its cap of "
                f"link.spool_mb={self._link.spool_mb:g}. They are safe, and are sent when this actor is started again."
            )
        if full or not (self._weights or connection.learner_status.phase == messages.LearnerStatus.WARM_UP):
            time.sleep(0.05)
            return False
        self._warming_up(self.is_warming_up())
        policy = (
            Exploring(self._policy, self._weights.version)
            if self._weights
            else Exploring(self._env.rand_action, WARM_UP)
        )
        seed = secrets.randbits(32)  # drawn afresh, so that no restart or second actor repeats a start
        options: dict[str, Any] = {
            "task": self._task,
            "stop": halted,
            "keep": [POLICY_VERSION],
            "frames": self._sends_features,
        }
        with self._takes.new() as (take, extra):
            for episode in rollout(self._env, policy, seed=seed, replay=take, **options):
                if self._sends_features:
                    features = add_features(self._policy, episode).select(FEATURES, ("next", *FEATURES))
                    extra.update(to_columns(features))
                self._review(episode, policy.seconds if self._weights else [])
        return operator_has_left(self._env)

    def _review(self, episode: TensorDictBase, seconds: list[float]) -> None:
        success = None if is_unjudged(episode) else bool(episode[SUCCESS].any())
        intervention = float(episode[INTERVENTION].float().mean())
        self._played.append(_Played(self._takes.origin, float(episode[REWARD].sum()), success, intervention))
        timing = {} if (late := late_steps(episode)) is None else {"late_rate": 100 * late / len(episode)}
        if seconds:
            slow_hz = 1 / float(np.quantile(seconds, 0.9))
            timing |= {"policy_hz": 1 / statistics.fmean(seconds), "policy_slow_hz": slow_hz}
            too_slow = bool(self._fps and slow_hz < self._fps)
            if too_slow and not self._too_slow:
                log.warning(
                    "The policy's slowest tenth of steps ran at %.1f Hz, below the control rate of %g Hz.",
                    slow_hz,
                    self._fps,
                )
            self._too_slow = too_slow
        self._timing = timing

    def _status(self) -> messages.ActorStatus:
        weights = self._weights
        age = time.monotonic() - weights.arrived_at if weights else None
        return messages.ActorStatus(backlog=len(self._upload_queue), weight_age=age, **self._timing)

    def _status_line(self, connection: LearnerClient) -> str:
        status = self._status()
        number = self.number_of(self.episodes)
        parts = [] if number is None or connection.is_finished else [f"episode {number}"]
        recent = self._played[-_RECENT_EPISODES:]
        if recent:
            parts.append(f"return {statistics.fmean(each.reward for each in recent):.2f}")
            successes = [each.success for each in recent if each.success is not None]
            if any(successes) or (successes and reports_success(self._env)):
                parts.append(f"success {statistics.fmean(successes):.0%}")
            parts.append(f"intervention {statistics.fmean(each.intervention for each in recent):.0%}")
        if status.HasField("policy_hz"):
            parts.append(f"policy {status.policy_hz:.0f} Hz (slow {status.policy_slow_hz:.0f})")
        if self._weights:
            parts.append(f"weights {status.weight_age:.0f} s old")
        else:
            parts.append(
                "warming up"
                if connection.learner_status.phase == messages.LearnerStatus.WARM_UP
                else "waiting for weights"
            )
        parts.append(f"backlog {status.backlog}")
        progress = connection.progress
        if progress:
            parts.append(f"{progress.env_steps:,} of {progress.online_steps:,} steps, learner {progress}")
        else:
            parts.append("NO LINK" if connection.state == "lost" else connection.state)
        return ", ".join(parts)
