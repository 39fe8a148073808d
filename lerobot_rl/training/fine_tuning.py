"""The rounds of RL fine-tuning, which the learner follows for an agent that improves a base policy.

After a trial of the base, each round has practice, a trial of its result if that is promising, and then, if there is
enough new to imitate, a retraining of the base and a trial of that.

The correction learns only in practice. In a trial it is held, so that the episodes are evidence of exactly those
weights. All episodes go to the buffer, and the critics learn from them throughout.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tqdm.auto import tqdm

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.fine_tuner import FineTuner
from lerobot_rl.collect.episodes import is_unjudged
from lerobot_rl.collect.source import POLICY_VERSION, WARM_UP, EpisodeSource
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.spec.episode import INTERVENTION, REWARD, SUCCESS
from lerobot_rl.training.evidence import Evidence
from lerobot_rl.training.retraining import retrain, to_imitate
from lerobot_rl.training.selection import BASE, Selection

_CORRECTED = "the corrected policy"
_RETRAINED = "the retrained base"
_SEEMS_WORSE = 0.15  # a chance of being better than the base
_MOST_CAUTION = 16.0
_GROWTH = 0.5  # of the episodes to imitate between retrainings, so that a long run has few of them

Rebase = Callable[[], None]
"""Gives the agent another base. Its earlier views must not be used afterwards, since they run the base."""


class _Ended(NamedTuple):
    version: int  # of the policy that began it
    success: float
    episode_return: float | None


@dataclasses.dataclass
class _Progress:
    imitable: int = 0  # episodes with a success or an intervention
    imitated: int = 0  # of those, at the last retraining
    retrainings: int = 0
    owes_retraining: bool = False
    caution: float = 1.0  # see `FineTuner.update_with_caution`
    reviewed: int = 0  # episodes of this practice, when that was last adjusted


class FineTuning:
    """Its state changes only in `add` and `advance`, and a retraining is all or nothing, so a resume is exact."""

    def __init__(
        self, agent: FineTuner, prior: Dataset | None, replay: ExperienceReplay, has_success: Callable[[], bool]
    ) -> None:
        self._agent = agent
        self._rounds = agent.rounds
        self._prior = prior
        self._replay = replay
        self.selection = Selection(agent, self._rounds.trial_episodes, has_success)
        self._practice = Evidence(0, _CORRECTED)
        self._uncorrected = Evidence(0, BASE)  # the trial of the present base
        self._progress = _Progress()
        self._waiting: list[_Ended] = []
        self._has_news = False

    @property
    def owes_retraining(self) -> bool:
        """Whether one was called off, which `advance` must make before the next update."""
        return self._progress.owes_retraining

    def update(self, batch: TensorDictBase) -> Metrics:
        caution = self._progress.caution if self.selection.on_trial is None else math.inf
        return self._agent.update_with_caution(batch, caution)

    def add(self, episode: TensorDictBase, source: EpisodeSource, step: int) -> None:
        """Count an episode that has ended, once all have that began with the same policy or an earlier one.

        Successes end sooner than failures, so in a batch of envs the first episodes to end would flatter a policy.
        """
        is_aided = bool(episode[INTERVENTION].any())
        succeeded = bool(episode[SUCCESS].any())
        self._progress.imitable += is_aided or succeeded
        version = int(episode[POLICY_VERSION].min()) if POLICY_VERSION in episode else WARM_UP
        is_of_lost_policy = version > step  # an actor's, from before a resume
        if not is_of_lost_policy and (is_aided or not is_unjudged(episode)):
            episode_return = None if is_aided else float(episode[REWARD].sum())
            self._waiting.append(_Ended(version, float(succeeded and not is_aided), episode_return))
        self._waiting = [each for each in self._waiting if not source.was_cut(each.version)]
        oldest = source.oldest_version()
        self._count_before(math.inf if oldest is None else oldest)

    def advance(self, step: int, may_go_on: Callable[[], bool]) -> Rebase | None:
        """Between updates, go on to the next stage if it is time. The caller must make any change that is returned.

        No policy has been published as version `step` yet, so from that version on episodes are the new stage's.
        """
        if not (self._has_news and self._agent.is_warm):
            return None
        self._progress.owes_retraining = False
        is_on_trial = self.selection.on_trial is not None
        rebase = self._after_trial(step, may_go_on) if is_on_trial else self._after_practice(step, may_go_on)
        self._has_news = self.owes_retraining
        return rebase

    def metrics(self) -> dict[str, float]:
        return self.selection.metrics() | {"retrainings": self._progress.retrainings}

    def state_dict(self) -> dict[str, Any]:
        return {
            "selection": self.selection.state_dict(),
            "practice": dataclasses.asdict(self._practice),
            "uncorrected": dataclasses.asdict(self._uncorrected),
            "progress": dataclasses.asdict(self._progress),
            "has_news": self._has_news,
        }

    def load_state_dict(self, state: dict[str, Any], played: dict[str, Any]) -> None:
        self.selection.load_state_dict(state["selection"], played)
        self._practice = Evidence(**state["practice"])
        self._uncorrected = Evidence(**state["uncorrected"])
        self._progress = _Progress(**state["progress"])
        self._has_news = state["has_news"]

    def _count_before(self, version: float) -> None:
        trial = self.selection.on_trial
        stage = self._practice if trial is None else trial
        for ended in (each for each in self._waiting if stage.step <= each.version < version):
            stage.add(ended.success, ended.episode_return)
            self._has_news = True
        self._waiting = [each for each in self._waiting if each.version >= version]

    def _after_practice(self, step: int, may_go_on: Callable[[], bool]) -> Rebase | None:
        self._adjust_caution()
        if len(self._practice) < self._rounds.trial_episodes:
            return None
        if self.selection.is_promising(self._practice):
            self.selection.begin_trial(step, _CORRECTED)
            return None
        return self._retrain(step, may_go_on) if self._is_retraining_due() else None

    def _adjust_caution(self) -> None:
        """Critics that mislead the actor cost episodes, and with them the successes that the base would learn from."""
        progress = self._progress
        fresh = len(self._practice) - progress.reviewed
        if fresh < self._rounds.trial_episodes / 3:
            return
        progress.reviewed = len(self._practice)
        chance = self.selection.chance_better(self._practice.latest(fresh), self._uncorrected)
        if chance < _SEEMS_WORSE:
            progress.caution = min(progress.caution * 4, _MOST_CAUTION)
        elif chance > 0.5:
            progress.caution = max(progress.caution / 2, 1.0)

    def _after_trial(self, step: int, may_go_on: Callable[[], bool]) -> Rebase | None:
        selection = self.selection
        assert selection.on_trial is not None
        if not selection.is_decided():
            return None
        was_retrained = selection.on_trial.name == _RETRAINED
        if not was_retrained and self._is_retraining_due():
            return self._retrain(step, may_go_on)
        did_harm = was_retrained and selection.has_lost_to_base()
        self._end_trial(step)
        if did_harm:
            return functools.partial(self._agent.load_state_dict, copy.deepcopy(selection.best_state() or {}))
        return None

    def _end_trial(self, step: int) -> None:
        trial = self.selection.on_trial
        self.selection.end_trial()
        if self.selection.best is trial:
            tqdm.write(f"Checkpoints play {self.selection.in_words()}.")
        if trial is not None and trial.name != _CORRECTED:
            self._uncorrected = trial
        self._practice = Evidence(step, _CORRECTED)
        self._progress.reviewed = 0

    def _is_retraining_due(self) -> bool:
        """The first needs no success, since the base also learns from its failures how far its inputs can vary."""
        progress = self._progress
        if not self._agent.can_retrain:
            return False
        if self._prior is not None and not progress.retrainings:
            return True
        return progress.imitable - progress.imitated >= max(self._rounds.retrain_after, _GROWTH * progress.imitated)

    def _retrain(self, step: int, may_go_on: Callable[[], bool]) -> Rebase | None:
        random_state = torch.get_rng_state()
        imitable = self._progress.imitable
        demonstrations = self._prior.num_episodes if self._prior is not None else 0
        # Noise on the state stands in for the variety that few demonstrations lack, and costs precision.
        base = self._agent.base_to_retrain(math.sqrt(demonstrations / max(demonstrations + imitable, 1)))
        dataset = to_imitate(base, self._prior, self._replay)
        if not len(dataset):
            return None
        tqdm.write(f"Training the base again, on {len(dataset):,} steps.")
        if not retrain(base, dataset, self._replay, self._rounds.retrain_steps, may_go_on):
            torch.set_rng_state(random_state)
            self._progress.owes_retraining = True
            return None
        self._end_trial(step)
        self._progress.imitated = imitable
        self._progress.retrainings += 1
        self.selection.begin_trial(step, _RETRAINED)
        return functools.partial(self._agent.take_base, base)
