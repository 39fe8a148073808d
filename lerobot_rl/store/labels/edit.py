"""One episode's corrections, and what they make of its rewards and flags."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.spec.episode import DONE, JUDGEMENT, REWARD, SUCCESS, TERMINATED, TRUNCATED, Columns, Key, Outcome
from lerobot_rl.spec.metadata import EpisodeMetadata, Task

OUTCOMES = (REWARD, SUCCESS, TERMINATED, TRUNCATED, DONE)
"""The keys that an edit can change."""

_NO_STOP = 2**62


class Edit(NamedTuple):
    """All that differs from the record. Steps are named by their recorded `frame_id`, and None means as recorded."""

    task: Task | None = None  # an empty one takes the recorded task away
    success: bool | None = None
    reward: float | None = None  # of the last step that is kept
    dropped: bool = False
    start: int = 0
    stop: int | None = None
    # What follows from those and the record. It is worked out once, as eviction may take the evidence.
    last: int | None = None  # the last step that is kept
    terminal: bool | None = None  # whether that step is terminated, or else truncated
    ceiling: float | None = None  # on a failure's sparse rewards

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Edit":
        return cls(**record)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    def __bool__(self) -> bool:
        return self != UNEDITED

    def intent(self) -> "Edit":
        """Without what follows from one buffer's record."""
        return self._replace(last=None, terminal=None, ceiling=None)

    def resolved(self, recorded: Columns, first: int = 0, usual_reward: Callable[[], float] = float) -> "Edit":
        """For an episode whose `OUTCOMES` are these, from the step `first` to its recorded end.

        `usual_reward` is as for `sparse_rewards`.
        """
        length = first + len(recorded[DONE])
        stop = length if self.stop is None else min(self.stop, length)
        edit = self.intent()._replace(stop=stop if stop < length else None)
        is_cut = stop < length
        if edit.success is False:
            is_cut |= bool(recorded[SUCCESS][-1, 0])  # an end that a false success brought about
            if sparse := sparse_rewards(recorded, usual_reward):
                is_cut |= bool(recorded[REWARD][-1, 0] > sparse.ordinary)
                edit = edit._replace(ceiling=sparse.ordinary)
        if edit.success or is_cut:
            edit = edit._replace(terminal=bool(edit.success))
        has_new_end = edit.terminal is not None or edit.reward is not None
        return edit._replace(last=stop - 1) if has_new_end else edit

    def shifted(self, lost: int, length: int) -> "Edit":
        """For a copy that has `length` of the episode's steps after the first `lost`, and numbers them from 0."""
        if (self.stop is not None and self.stop <= lost) or self.start >= lost + length:
            return Edit(task=self.task, dropped=True)
        stop, last = (
            None if step is None else min(step - lost, most)
            for step, most in ((self.stop, length), (self.last, length - 1))
        )
        return self._replace(start=max(self.start - lost, 0), stop=stop, last=last)

    def with_judgement(self, metadata: EpisodeMetadata, cuts_success: bool) -> EpisodeMetadata:
        """For a copy that has this edit built in. Its flags alone would not show that a person judged it.

        `cuts_success` says that the record ends in a success, and the steps that are kept do not.
        """
        if self.success is None and cuts_success and str(metadata.values.get(JUDGEMENT)) != Outcome.FAILURE:
            return metadata.updated(EpisodeMetadata(values={JUDGEMENT: Outcome.UNJUDGED.value}))
        if self.success is None or (self.success and JUDGEMENT not in metadata.values):
            return metadata
        outcome = Outcome.SUCCESS if self.success else Outcome.FAILURE
        return metadata.updated(EpisodeMetadata(values={JUDGEMENT: outcome.value}))

    def applied(self, columns: Columns, first: int) -> Columns:
        """Consecutive steps from `first` on, with the rewards and flags that they have now."""
        rule = np.frombuffer(packed_rule(self), RULE)[0]
        keys = [key for key in OUTCOMES if key in columns]
        return columns | {key: corrected(key, columns[key], rule, first + np.arange(len(columns[key]))) for key in keys}


UNEDITED = Edit()


class Sparse(NamedTuple):
    ordinary: float
    success: float | None  # if the episode shows it


def sparse_rewards(recorded: Columns, usual_reward: Callable[[], float]) -> Sparse | None:
    """An episode's rewards if they are sparse: 0 or -1 on ordinary steps, and with at most one other value.

    An episode may have no ordinary step, as one of a single step does. `usual_reward` gives that of the others.
    """
    if REWARD not in recorded:
        return None
    rewards, ordinary = recorded[REWARD][:, 0], ~recorded[SUCCESS][:, 0]
    ordinary[-1] = False
    if ordinary.any():
        base = float(rewards[ordinary][0])
    elif rewards[-1] == -1:
        base = -1.0
    else:
        base = usual_reward()
    others = rewards[rewards != base]
    if base not in (0, -1) or np.count_nonzero(others != others[:1]):
        return None
    return Sparse(base, float(others[0]) if len(others) and others[0] > base else None)


_AS_RECORDED = -1

RULE = np.dtype(
    [
        ("start", np.int64),
        ("stop", np.int64),
        ("last", np.int64),
        ("reward", np.float32),
        ("ceiling", np.float32),
        ("success", np.int8),
        ("terminal", np.int8),
    ],
    align=True,
)
"""An edit as numbers, so that a batch's can be applied at once."""


@functools.lru_cache(maxsize=1024)
def packed_rule(edit: Edit) -> bytes:
    """The bytes of its `RULE`. Joining those is far quicker than making many rules anew."""

    def or_else(value: Any, otherwise: float) -> Any:
        return otherwise if value is None else value

    rule = np.zeros(1, RULE)
    rule[0] = (
        edit.start,
        0 if edit.dropped else or_else(edit.stop, _NO_STOP),
        or_else(edit.last, _AS_RECORDED),
        or_else(edit.reward, np.nan),
        or_else(edit.ceiling, np.inf),
        or_else(edit.success, _AS_RECORDED),
        or_else(edit.terminal, _AS_RECORDED),
    )
    return rule.tobytes()


def cuts_any(rules: np.ndarray) -> bool:
    """Whether any step is left out."""
    return bool(rules["start"].any() or (rules["stop"] != _NO_STOP).any())


def changed_keys(rules: np.ndarray) -> list[Key]:
    """Those of the `OUTCOMES` that these rules may change."""
    keys = []
    has_new_end = rules["terminal"] != _AS_RECORDED
    if has_new_end.any():
        keys += [TERMINATED, TRUNCATED]
    if (has_new_end & (rules["stop"] == rules["last"] + 1)).any():
        keys.append(DONE)
    if (rules["success"] != _AS_RECORDED).any():
        keys.append(SUCCESS)
    if np.isfinite(rules["reward"]).any() or np.isfinite(rules["ceiling"]).any():
        keys.append(REWARD)
    return keys


def corrected(key: Key, recorded: np.ndarray, rules: Any, frame_ids: np.ndarray) -> np.ndarray:
    """The values `[..., 1]` of one of the `OUTCOMES`, given each step's rule and `frame_id`."""
    values, is_last = recorded[..., 0], frame_ids == rules["last"]
    if key == DONE:
        values = values | is_last
    elif key == SUCCESS:
        values = (values & (rules["success"] != 0)) | (is_last & (rules["success"] == 1))
    elif key == REWARD:
        is_set = is_last & ~np.isnan(rules["reward"])
        values = np.where(is_set, rules["reward"], np.minimum(values, rules["ceiling"]))
    else:
        is_set = is_last & (rules["terminal"] != _AS_RECORDED)
        values = np.where(is_set, rules["terminal"] == int(key == TERMINATED), values)
    return values[..., None]
