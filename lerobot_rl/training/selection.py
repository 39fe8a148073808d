"""Which of a fine-tuning run's policies its checkpoints play.

A policy is judged only by episodes that it played while its weights were held still: a *trial*. The first trial is the
base's. A later policy becomes the best if it is likely to beat the best so far, and very likely to beat the base.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from lerobot_rl.agents.base import Agent
from lerobot_rl.training.evidence import Evidence, chance_better

BASE = "the base policy"

_BEATS_BASE = 0.9  # the chance of that, without which the base stays
_BEATS_BEST = 0.48  # a tie goes to the later policy, which has learned from more
_PROMISING = 0.8
_CLEAR_WIN = 0.95
_CLEAR_LOSS = 0.05


class Selection:
    """The base's trial has at least `episodes`. Another's has up to twice that, and ends sooner if its result is clear.

    Attributes:
        on_trial: The evidence so far for the agent's present policy, while that is being held.
    """

    def __init__(self, agent: Agent, episodes: int, has_success: Callable[[], bool]) -> None:
        self._agent = agent
        self._episodes = episodes
        self._has_success = has_success
        self._base = Evidence(0, BASE)
        self._best = self._base
        self._best_state: dict[str, Any] | None = None  # of the agent, once it has moved on from that policy
        self.on_trial: Evidence | None = self._base

    def begin_trial(self, step: int, name: str) -> None:
        self.on_trial = Evidence(step, name)

    def is_decided(self) -> bool:
        trial = self.on_trial
        assert trial is not None
        if trial is self._base:
            return len(trial) >= self._episodes
        if len(trial) < self._episodes / 2:
            return False
        chance = self.chance_better(trial, self._best)
        progress = len(trial) / (2 * self._episodes)
        if progress >= 1 or chance >= _CLEAR_WIN:
            return True
        # Trials hold up learning, so one goes on only while it looks ever better, or has had no failure.
        return chance < progress * _BEATS_BASE and not all(trial.successes)

    def has_lost_to_base(self) -> bool:
        assert self.on_trial is not None
        return self.chance_better(self.on_trial, self._base) <= _CLEAR_LOSS

    def end_trial(self) -> None:
        if self.best is self.on_trial:
            self._best = self.best
            self._best_state = copy.deepcopy(self._agent.state_dict())
        self.on_trial = None

    def is_promising(self, practice: Evidence) -> bool:
        """Whether the latest episodes of a policy that was learning make it worth a trial."""
        latest = practice.latest(self._episodes)
        return (
            self.chance_better(latest, self._best) >= _BEATS_BEST
            and self.chance_better(latest, self._base) >= _PROMISING
        )

    @property
    def best(self) -> Evidence:
        """A policy that is still on trial counts, as far as its episodes go."""
        trial = self.on_trial
        if trial is None or trial is self._base or len(trial) < self._episodes / 2:
            return self._best
        wins = (
            self.chance_better(trial, self._base) >= _BEATS_BASE
            and self.chance_better(trial, self._best) >= _BEATS_BEST
        )
        return trial if wins else self._best

    def best_state(self) -> dict[str, Any] | None:
        """The agent's `state_dict` with the best policy. None if that is the one which it has now."""
        return None if self.best is self.on_trial else self._best_state

    def metrics(self) -> dict[str, float]:
        best = self.best
        if best is self._base:
            return {"best_step": 0}
        return {"best_step": best.step, "chance_better": 100 * self.chance_better(best, self._base)}

    def in_words(self) -> str:
        best = self.best
        by_success = self._has_success()
        unit = "training episodes succeeded unaided" if by_success else "training episodes"
        base = self._base.in_words(by_success)
        if best is self._base:
            return f"{BASE} ({base} {unit}), since no later one has shown itself better yet"
        chance = min(self.chance_better(best, self._base), 0.99)
        return (
            f"{best.name} of update {best.step:,} ({best.in_words(by_success)} {unit}; the base had {base}), "
            f"which is better with a probability of {chance:.0%}"
        )

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint has the best state as its agent, so it is needed here only while a trial leads."""
        policies = {"base": self._base, "best": self._best, "on_trial": self.on_trial}
        state: dict[str, Any] = {role: dataclasses.asdict(each) for role, each in policies.items() if each is not None}
        return state | {"best_state": self._best_state if self.best is self.on_trial else None}

    def load_state_dict(self, state: dict[str, Any], played: dict[str, Any]) -> None:
        """`played` is the state of the checkpoint's agent."""
        self._base = Evidence(**state["base"])

        def evidence(role: str) -> Evidence:
            return self._base if state[role]["name"] == BASE else Evidence(**state[role])

        self._best = evidence("best")
        self.on_trial = evidence("on_trial") if "on_trial" in state else None
        self._best_state = state["best_state"] or played

    def chance_better(self, one: Evidence, other: Evidence) -> float:
        return chance_better(one, other, self._has_success())
