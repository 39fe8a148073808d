"""Hindsight experience replay: samples whose goal is one that their episode went on to achieve."""

import dataclasses
import inspect
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch

from lerobot_rl.errors import ConfigError, check_known, check_number, suggestion
from lerobot_rl.replay.sampling.slots import SampleBounds, Slots
from lerobot_rl.spec.episode import (
    ACTION,
    DONE,
    REWARD,
    SUCCESS,
    TERMINATED,
    TRUNCATED,
    Columns,
    Key,
    Schema,
    as_key,
    key_name,
)
from lerobot_rl.store.column import Column, EncodedColumn
from lerobot_rl.store.folder import Snapshot

_OUTCOMES = (REWARD, SUCCESS, TERMINATED, TRUNCATED, DONE)


class Hindsight:
    """Hindsight experience replay: gives some samples a goal that their episode achieved, and that goal's reward.

    Nothing is stored. The reward is summed over `n_step` up to any new termination, and the sample is a success if it
    is as high as at the goal itself. A recorded termination stays, unless it came from reaching the old goal, when it
    becomes a truncation. A window or a stack has one goal throughout. It cannot be combined with `returns_to_go`.

    Args:
        reward: A Gymnasium goal env, wrapped or from `make_env`, whose `compute_reward` and `compute_terminated` are
            used. Or a function: of `(achieved, desired)`, which gets tensors, or of Gymnasium's `(achieved, desired,
            info)`, which gets NumPy arrays and the action in `info`. It is given whole batches, or single steps if it
            cannot answer for each step of a batch.
        share: The share of the samples that are relabelled, on average.
        strategy: Where the goal is from: this or a "future" step, the "final" one, or any of the "episode".
        terminated: A function like `reward`, for a task that ends at its goal.
        achieved: The observation that says which goal has been reached. It may be derived.
        desired: The observation that is replaced.

    Example:
        ```python
        def reward(achieved, desired):
            return -(achieved - desired).norm(dim=-1)

        goals = {"achieved_goal": [[0.0], [0.1], [0.3]], "desired_goal": [[1.0]] * 3}
        log = {"observations": goals, "actions": [[0.1], [0.2]], "rewards": [-0.9, -0.7]}
        batch = lr.load_dataset(log, hindsight=lr.Hindsight(reward, strategy="final")).sample(4)
        ```
    """

    def __init__(
        self,
        reward: Any,
        share: float = 0.8,
        *,
        strategy: str = "future",
        terminated: Callable[..., Any] | None = None,
        achieved: str | Key = ("observation", "achieved_goal"),
        desired: str | Key = ("observation", "desired_goal"),
    ) -> None:
        check_known([strategy], ("future", "final", "episode"), "Hindsight has no strategy")
        self.share, self.strategy = check_number("share", share, least=0, most=1), strategy
        self.achieved, self.desired = _observation_key(achieved), _observation_key(desired)
        if hasattr(reward, "step"):
            env, reward = reward, _method_of(reward, "compute_reward")
            if reward is None:
                raise ConfigError(
                    "This env has no compute_reward, so it is not a goal env, or it is a batch of them. "
                    "Give Hindsight one goal env, or a function of (achieved, desired)."
                )
            terminated = terminated or _method_of(env, "compute_terminated")
        self.reward = _GoalFunction("reward", reward)
        self.terminated = None if terminated is None else _GoalFunction("terminated", terminated)

    def __repr__(self) -> str:
        return f"Hindsight(share={self.share:g}, strategy={self.strategy!r})"


def check_fits(hindsight: Hindsight, observations: Schema) -> None:
    names = list(map(key_name, observations))
    for option, key in (("achieved", hindsight.achieved), ("desired", hindsight.desired)):
        if key not in observations:
            raise ConfigError(
                f"Hindsight needs the observation '{key_name(key)}'. Name yours with {option}=, or derive it. "
                f"{suggestion(key_name(key), names)}"
            )
    achieved, desired = observations[hindsight.achieved], observations[hindsight.desired]
    if achieved != desired:
        raise ConfigError(f"The achieved goal is {achieved}, but the desired one is {desired}.")


@dataclasses.dataclass(frozen=True)
class Relabelling:
    """Hindsight with the columns that it reads, which must suit it."""

    hindsight: Hindsight
    columns: dict[Key, Column]

    def __post_init__(self) -> None:
        check_fits(self.hindsight, {key: each.field for key, each in self.columns.items() if each.finals is not None})
        if isinstance(self.columns[self.hindsight.achieved], EncodedColumn):
            raise ConfigError("The achieved goal is stored encoded. Take goals from a view with resize= or crop=.")


class Goals:
    """The new goals of one batch. All the steps of a window share one, which follows the `newest` of them."""

    def __init__(
        self, snapshot: Snapshot, relabelling: Relabelling, spans: SampleBounds, newest: np.ndarray, chances: np.ndarray
    ) -> None:
        self._snapshot = snapshot
        self._hindsight = hindsight = relabelling.hindsight
        self._columns = relabelling.columns
        self._rows = rows = np.flatnonzero(chances < hindsight.share)
        earliest = {"future": newest, "final": spans.stops - 1, "episode": spans.firsts}[hindsight.strategy][rows]
        # A chance that is below the share is, as a fraction of the share, uniform again.
        reached_by = earliest + (chances[rows] / hindsight.share * (spans.stops[rows] - earliest)).astype(np.int64)
        self._goals = self._read(Slots(snapshot, reached_by).successors(), hindsight.achieved)
        self.oldest_read = newest.copy()
        self.oldest_read[rows] = reached_by

    def replace_goals(self, batch: Columns) -> None:
        for key in (self._hindsight.desired, ("next", *self._hindsight.desired)):
            if key in batch:
                batch[key][self._rows] = self._goals_like(batch[key])

    def replace_outcomes(self, batch: Columns, keys: Container[Key], steps: np.ndarray) -> None:
        """Those of `keys` that depend on the goal, and were read at `steps`."""
        if len(self._rows) and (changing := [key for key in _OUTCOMES if key in keys]):
            outcomes = self._outcomes(steps[self._rows])
            for key in changing:
                batch[key][self._rows] = outcomes[key].reshape(len(self._rows), *batch[key].shape[1:])

    def _outcomes(self, steps: np.ndarray) -> Columns:
        hindsight, here = self._hindsight, Slots(self._snapshot, steps.reshape(-1))
        achieved, action = self._read(here.successors(), hindsight.achieved), self._read(here, ACTION)
        goals = self._goals.repeat(steps.size // len(steps), 0)
        reward = hindsight.reward(achieved, goals, action)
        success = reward >= hindsight.reward(goals, goals, action)
        was_done, was_truncated, was_terminal, was_success = (
            self._read(here, key)[:, 0] for key in (DONE, TRUNCATED, TERMINATED, SUCCESS)
        )
        # An end at the old goal stands only if that is the new goal too. Any other end, such as a fall, stays.
        terminal = was_terminal & (success | ~was_success)
        if hindsight.terminated:
            ends = np.flatnonzero(terminal)
            old_goals = self._read(here, hindsight.desired)[ends]
            terminal[ends] = hindsight.terminated(achieved[ends], old_goals, action[ends]) == 0
            terminal |= hindsight.terminated(achieved, goals, action) != 0
        truncated = was_truncated | (was_done & ~terminal)
        return {REWARD: reward, SUCCESS: success, TERMINATED: terminal, TRUNCATED: truncated, DONE: terminal | was_done}

    def _goals_like(self, desired: np.ndarray) -> np.ndarray:
        """With a dimension of 1 for each of a window and of offsets."""
        between = [1] * (desired.ndim - self._goals.ndim)
        return self._goals.reshape(len(self._goals), *between, *self._goals.shape[1:])

    def _read(self, slots: Slots, key: Key) -> np.ndarray:
        values: Columns = {}
        slots.read_into(values, [(key, self._columns[key])])
        return values[key]


@dataclasses.dataclass
class _GoalFunction:
    """A user's function of goals, as one from `[N, ...]` arrays to float `[N]`."""

    name: str
    function: Callable[..., Any]
    takes_batches: bool | None = None  # known once it has been tried on one

    def __post_init__(self) -> None:
        self._takes_info = not _accepts(self.function, 2) or _names_info(self.function)
        if not _accepts(self.function, 3 if self._takes_info else 2):
            raise ConfigError(
                f"Hindsight's {self.name} must be a function of (achieved, desired) or of (achieved, desired, info), "
                f"not {self.function!r:.80}."
            )

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, action: np.ndarray) -> np.ndarray:
        if not len(action):
            return np.empty(0)
        if self.takes_batches:
            return self._call(achieved, desired, action).reshape(len(action))
        if self.takes_batches is False:
            return self._singly(achieved, desired, action)
        # One step more than a goal has numbers, so that an answer for each of those is not taken for one a step.
        trial = np.arange(max(len(action), *achieved.shape[1:]) + 1) % len(action)
        self.takes_batches = self._answers_for_each(achieved[trial], desired[trial], action[trial])
        return self(achieved, desired, action)

    def _answers_for_each(self, achieved: np.ndarray, desired: np.ndarray, action: np.ndarray) -> bool:
        try:
            return self._call(achieved, desired, action).size == len(action)
        except Exception:  # each function for single steps fails on a batch in its own way, and is then called singly
            return False

    def _singly(self, achieved: np.ndarray, desired: np.ndarray, action: np.ndarray) -> np.ndarray:
        answers = [self._call(*step) for step in zip(achieved, desired, action, strict=True)]
        if answers[0].size != 1:
            raise ConfigError(f"Hindsight's {self.name} must give one number a step, not {list(answers[0].shape)}.")
        return np.array([answer.item() for answer in answers])

    def _call(self, achieved: np.ndarray, desired: np.ndarray, action: np.ndarray) -> np.ndarray:
        if self._takes_info:
            answer = self.function(achieved.copy(), desired.copy(), {"action": action})
        else:
            answer = self.function(torch.tensor(achieved), torch.tensor(desired))
        return np.asarray(answer.numpy(force=True) if isinstance(answer, torch.Tensor) else answer, np.float64)


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _names_info(function: Callable[..., Any]) -> bool:
    return list(inspect.signature(function).parameters)[2:3] in (["info"], ["_info"])


def _method_of(env: Any, name: str) -> Callable[..., Any] | None:
    """Of the outermost wrapper that has it."""
    env = getattr(env, "gymnasium_env", env)
    try:
        return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
    except AttributeError:
        return None


def _observation_key(key: str | Key) -> Key:
    parts = as_key(tuple(key.split(".")) if isinstance(key, str) else key)
    return parts if parts[0] == "observation" else ("observation", *parts)
