"""The one learner loop."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from tqdm.auto import tqdm

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.crop_resize import resized_view
from lerobot_rl.agents.fine_tuner import FineTuner
from lerobot_rl.agents.policy import take_features
from lerobot_rl.collect.episodes import is_unjudged
from lerobot_rl.collect.source import WARM_UP, EpisodeSource
from lerobot_rl.collect.wire import EpisodePayload
from lerobot_rl.errors import ConfigError, StorageError, TrainingError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.replay.sampling.hindsight import Hindsight
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.episode import INTERVENTION, REWARD, SUCCESS, EpisodeOrigin
from lerobot_rl.training.batches import TrainingBatches
from lerobot_rl.training.checkpoints import BEST, Checkpoint, Played
from lerobot_rl.training.fine_tuning import FineTuning
from lerobot_rl.training.metrics import MetricsLog
from lerobot_rl.training.options import Schedule
from lerobot_rl.training.reward_convention import SparseRewardCheck, with_reward
from lerobot_rl.training.validation import VALIDATION_LOSS

Evaluate = Callable[[Checkpoint, bool], dict[str, float]]
"""Scores a checkpoint, and is told whether it is the run's last. Gives any `avg_sum_reward` and `pc_success`."""

Callback = Callable[[dict[str, float]], bool | None]
"""Is given the metrics of each row and each evaluation, with their `step`, and returns True to end the run."""

_ON_THE_BAR = {"loss", "value", "env_steps", "episode_return", "episode_success", "takeover_rate", "actors", "backlog"}
_ON_THE_BAR |= {VALIDATION_LOSS}


class Learner:
    """Updates an agent on `prior` data, and then on that and the episodes that `source` adds to `replay`.

    The buffer is the record of what was collected. So a run that resumes from an older checkpoint loses no episode,
    and makes up the updates that the replay ratio allows for those episodes before it collects again.

    `has_success` says whether the env reports success, without which no success rate is logged. `reward` is the
    convention that `prior` has already, and that the collected episodes are served in.
    """

    def __init__(
        self,
        agent: Agent,
        schedule: Schedule,
        metrics: MetricsLog,
        folder: Path,
        *,
        prior: Dataset | None = None,
        replay: ExperienceReplay | None = None,
        source: EpisodeSource | None = None,
        evaluate: Evaluate | None = None,
        eval_every: int | None = None,
        has_success: Callable[[], bool] = bool,
        callback: Callback | None = None,
        hindsight: Hindsight | None = None,
        validate: Callable[[], dict[str, float]] = dict,
        reward: str | Mapping[str, float] | None = None,
    ) -> None:
        self._agent = agent
        self._schedule = schedule
        self._metrics = metrics
        self._folder = folder
        self._replay = replay
        self._source = source
        self._evaluate = evaluate
        self._eval_every = eval_every
        self._has_success = has_success
        self._callback = callback
        self._saw_success = False
        self._ends_early = False
        self._failure: Exception | None = None  # the callback's, or the rewards'
        self._reported: dict[str, float] = {}  # what the callback was given last
        self._validate = validate
        self._make_batches = functools.partial(
            TrainingBatches,
            agent,
            prior,
            None if replay is None else with_reward(replay, reward, "the env", has_success),
            schedule.samples_a_batch,
            schedule.prior_share,
            hindsight,
            schedule.takeover_share or 0,
        )
        self._batches = self._make_batches()
        self.fine_tuning: FineTuning | None = None
        if isinstance(agent, FineTuner) and agent.rounds.trial_episodes and replay is not None:
            self.fine_tuning = FineTuning(agent, prior, replay, self._judges_success)
        self._check_reward = None
        if prior is not None and replay is not None and not isinstance(reward, str):
            self._check_reward = SparseRewardCheck(prior, **reward or {})
        self._normalising = replay if schedule.normalise_by_warmup and prior is None else None
        self._checkpoint: Checkpoint | None = None
        self.step = 0  # updates so far

    @property
    def env_steps(self) -> int:
        return 0 if self._replay is None else self._replay.write_count

    def restore(self, checkpoint: Checkpoint) -> None:
        """Everything or nothing: whatever is missing raises, and the learner must then not be run."""
        loop = checkpoint.resume(self._agent)
        try:
            self._batches.load_state_dict(loop["batches"])
            self._metrics.load_state_dict(loop["metrics"])
            if self.fine_tuning and "fine_tuning" in loop:
                self._saw_success = loop["saw_success"]
                self.fine_tuning.load_state_dict(loop["fine_tuning"], checkpoint.agent_state)
            torch.set_rng_state(loop["random"])
            if self._agent.device.type == "cuda" and loop["cuda_random"] is not None:
                torch.cuda.set_rng_state(loop["cuda_random"], self._agent.device)
        except KeyError as error:
            raise StorageError(
                f"{checkpoint.path} cannot be resumed: {error} is missing from it or from this run."
            ) from error
        self.step = checkpoint.step
        self._checkpoint = None if checkpoint.path.name == BEST else checkpoint  # which a better one would replace

    def run(self, stop: StopRequest) -> Checkpoint:
        """Until the schedule or the callback ends the run, which is then scored, or `stop`. Returns the checkpoint."""
        schedule = self._schedule
        self._batches.follow()
        if self.fine_tuning and self.fine_tuning.owes_retraining:
            self._advance_fine_tuning(stop)
            self._checkpoint = None  # which is of the same step, but has the earlier base
        self._save_and_score(stop)  # a resumed run may have been cut off in this very evaluation
        latest: dict[str, float] = {}
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        interval = 0.5 if is_watched else 30  # seconds; in a log file, each refresh stays
        with tqdm(desc="Training", total=schedule.updates, initial=self.step, mininterval=interval) as bar:
            while not (stop or self._ends_early):
                needs_steps = self._needs_steps()
                more_may_come = self._collect(needs_steps)
                if needs_steps and not more_may_come:
                    break
                if needs_steps or self._ends_early:
                    continue
                self._update()
                self._advance_fine_tuning(stop)
                bar.update()
                if self.step % schedule.log_every == 0:
                    latest |= {name: value for name, value in self._log().items() if name in _ON_THE_BAR}
                    bar.set_postfix(latest, refresh=False)
                if self.step % schedule.checkpoint_every == 0 or self._evaluation_is_due():
                    self._save_and_score(stop)
        checkpoint = self._save_and_score(stop, last=not self._failure)
        if self.fine_tuning:
            checkpoint.restore(self._agent)
        if self._failure:
            raise self._failure
        return checkpoint

    def _needs_steps(self) -> bool:
        """Some agents can draw nothing from an episode until it ends, or is long enough. They catch up then."""
        if self.step >= self._schedule.updates_allowed(self.env_steps):
            return True
        return self._source is not None and self._source.is_mid_episode() and not self._batches.has_collected

    def _update(self) -> None:
        if not self.step and self._normalising is not None:
            if self._source:  # statistics are of episodes that have ended
                self._source.interrupt()
            self._agent.normalise_by(resized_view(self._agent.spaces, self._normalising))
        batch = self._batches.sample(online=self.step >= self._schedule.offline_steps)
        self._metrics.add((self.fine_tuning or self._agent).update(batch))
        self.step += 1
        td_error = batch.get("td_error", None)
        if td_error is not None:
            if not td_error.isfinite().all():
                raise self._diverged("td_error")
            self._batches.update_priorities(td_error)

    def _advance_fine_tuning(self, stop: StopRequest) -> None:
        def may_go_on() -> bool:
            if self._source:  # actors play on meanwhile
                self._source.poll(self._write, False)
            return not stop

        rebase = self.fine_tuning.advance(self.step, may_go_on) if self.fine_tuning else None
        if rebase:
            drawn = self._batches.state_dict()
            rebase()
            self._batches = self._make_batches()
            self._batches.load_state_dict(drawn)
            self._batches.follow()

    @contextlib.contextmanager
    def _as_saved(self, checkpoint: Checkpoint) -> Iterator[None]:
        """An agent that cannot be made again from its checkpoint is scored itself, so it must play what that plays."""
        if not self.fine_tuning or checkpoint.builder:
            yield
            return
        learning = copy.deepcopy(self._agent.state_dict())
        checkpoint.restore(self._agent)
        try:
            yield
        finally:
            self._agent.load_state_dict(learning)

    def _judges_success(self) -> bool:
        return self._saw_success or self._has_success()

    def _collect(self, needs_steps: bool) -> bool:
        """Publish the policy and write what has arrived, waiting if `needs_steps`. Returns whether more may come."""
        source = self._source
        schedule = self._schedule
        if source is None:
            return False
        if self.env_steps >= schedule.online_steps:
            if source.finish():
                source.poll(self._write, False)  # an actor may come back with more
                return False
        elif self.step >= schedule.offline_steps and source.wants_policy(needs_steps):
            if self.env_steps < schedule.warmup_steps:
                source.publish(None, WARM_UP)
            else:
                self._check_finite(self._agent.policy.state_dict())
                source.publish(self._agent.policy, self.step)
        source.poll(self._write, needs_steps)
        if needs_steps:  # a local source writes steps by itself
            self._batches.follow()
        return True

    def _write(self, payload: EpisodePayload, origin: EpisodeOrigin | None) -> None:
        """An episode with an origin comes from another process. A local one is in the buffer already."""
        assert self._replay is not None
        episode = payload.steps
        if origin:
            self._agent.spaces.check_episode(payload.columns())
            steps = take_features(self._agent.policy, episode)
            is_new = payload._replace(steps=steps).write_to(self._replay, origin)
            if not is_new:
                return
            self._batches.follow()
        self._check_rewards(episode)
        succeeded = bool(episode[SUCCESS].any())
        self._saw_success |= succeeded
        self._metrics.add({"episode_return": episode[REWARD].sum()})
        if self._judges_success() and not is_unjudged(episode):
            self._metrics.add({"episode_success": 100 if succeeded else 0})
        self._metrics.add({"takeover_rate": 100 * episode[INTERVENTION].float().mean()})
        if self.fine_tuning and self._source:
            self.fine_tuning.add(episode, self._source, self.step)

    def _check_rewards(self, episode: TensorDictBase) -> None:
        try:
            if self._check_reward:
                self._check_reward(episode)
        except ConfigError as error:
            self._fail_after_saving(error)

    def _fail_after_saving(self, error: Exception) -> None:
        self._ends_early = True
        self._failure = error

    def _log(self) -> dict[str, float]:
        self._check_finite({})
        collection = {"env_steps": self.env_steps, **self._source.metrics()} if self._source else {}
        if self.fine_tuning:
            collection |= self.fine_tuning.metrics()
        return self._report(collection | self._validate())

    def _report(self, values: dict[str, float]) -> dict[str, float]:
        measured = self._metrics.log(self.step, values)
        if self._callback and not self._failure and self.step and self._metrics.latest != self._reported:
            self._reported = self._metrics.latest
            try:
                self._ends_early |= bool(self._callback(dict(self._reported)))
            except Exception as error:
                self._fail_after_saving(error)
        return measured

    def _evaluation_is_due(self) -> bool:
        """A periodic one. The last evaluation is not periodic."""
        if self._eval_every is None or self._ends_early:
            return False
        return 0 < self.step < self._schedule.updates and self.step % self._eval_every == 0

    def _save_and_score(self, stop: StopRequest, last: bool = False) -> Checkpoint:
        if self._checkpoint is None or self._checkpoint.step != self.step:
            self._checkpoint = self._save()
        if self._evaluate and not stop and (last or self._evaluation_is_due()):
            self._metrics.write()
            # Its own random state, so that how often a run is evaluated does not change what it learns.
            with stop.at_once(), torch.random.fork_rng(), self._as_saved(self._checkpoint):
                scores = self._evaluate(self._checkpoint, last)
            if scores:
                self._checkpoint.keep_if_best([scores.get("pc_success", 0.0), scores["avg_sum_reward"]])
            self._report(scores)
        self._metrics.write(last)
        return self._checkpoint

    def _save(self) -> Checkpoint:
        self._log()
        self._check_finite(self._agent.state_dict())
        on_cuda = self._agent.device.type == "cuda"
        loop: dict[str, Any] = {
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(self._agent.device) if on_cuda else None,
            "batches": self._batches.state_dict(),
            "metrics": self._metrics.state_dict(),
        }
        played = None
        if self.fine_tuning:
            loop |= {"fine_tuning": self.fine_tuning.state_dict(), "saw_success": self._saw_success}
            selection = self.fine_tuning.selection
            played = Played(selection.in_words(), selection.best_state())
        return Checkpoint.save(self._folder, self.step, self.env_steps, self._agent, loop, played)

    def _check_finite(self, state: dict[str, Any]) -> None:
        """Of the metrics since the last row, and of `state`. Checking each update would make it wait for the device."""
        name = _first_not_finite(self._metrics.means()) or _first_not_finite(state)
        if name:
            raise self._diverged(name)

    def _diverged(self, name: str) -> TrainingError:
        kept = f"The last sound checkpoint is {self._checkpoint.path}" if self._checkpoint else "Nothing was saved"
        return TrainingError(f"'{name}' stopped being finite by update {self.step}. {kept}. Try a lower lr.")


def _first_not_finite(state: dict[Any, Any]) -> str | None:
    for key, value in state.items():
        name = _first_not_finite(value) if isinstance(value, dict) else None
        if name:
            return f"{key}.{name}"
        if isinstance(value, torch.Tensor) and not value.isfinite().all():
            return str(key)
    return None
