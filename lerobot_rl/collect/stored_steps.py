"""One step of a batch of envs in the stored layout. No array is changed in place, since others may share it."""

from collections.abc import Callable

import numpy as np
import torch
from torchrl.envs import EnvBase

from lerobot_rl.envs.batch import never
from lerobot_rl.envs.operator_reports import REPORT, TELLS_SUCCESS
from lerobot_rl.envs.traits import clips_actions, reports_sent_action
from lerobot_rl.spec.episode import (
    ACTION,
    DONE,
    FLAGS,
    INTERVENTION,
    JUDGEMENT,
    SUCCESS,
    TERMINATED,
    TRUNCATED,
    Columns,
    Key,
    Outcome,
    as_key,
)

_TIMESTAMP: Key = ("info", "pace", "timestamp")
_JUDGED: Key = ("info", "judged")


class StepRecorder:
    """Of what an env shows, it passes on the keys that are `wanted`, and its flags."""

    def __init__(self, env: EnvBase, wanted: Callable[[Key], bool]) -> None:
        keys = map(as_key, env.observation_keys)
        self._observed = [key for key in keys if key[0] not in ("success", REPORT) and wanted(key)]
        self._wanted = wanted
        self._under_next: list[tuple[Key, Key]] = []  # each key that is passed on, and its stored name
        self._known: set[Key] = set()
        self._bounds = env.action_spec if clips_actions(env) else None
        self._stores_sent_action = reports_sent_action(env)
        self._never = never(env.batch_size.numel(), 1)

    def as_stored(self, now: Columns, outputs: Columns, later: Columns) -> Columns:
        """From what the envs showed before and after the policy's `outputs`. Its action is the executed one."""
        flag_shape = self._never.shape
        if not self._known.issuperset(later):
            self._known.update(later)
            names = [(key, ("next", *key)) for key in sorted(self._known) if key[0] != REPORT]
            self._under_next = [(key, name) for key, name in names if self._wanted(name) or name in FLAGS]
        step = dict(outputs)
        for key in self._observed:
            if key in now:
                step.setdefault(key, now[key])
        for key, name in self._under_next:
            if key in later:
                step[name] = later[key]
        step.setdefault(TRUNCATED, self._never)
        step.setdefault(INTERVENTION, self._never)
        success = later.get(("success",), later.get(("is_success",), self._never))
        step[SUCCESS] = success if success is self._never else success.reshape(flag_shape).astype(bool)
        if _TIMESTAMP in step:
            step["timestamp",] = step[_TIMESTAMP].reshape(flag_shape)

        intervened = raised(later, "is_intervention")
        if intervened is not None:
            step[INTERVENTION] = step[INTERVENTION] | intervened.reshape(flag_shape)
        if self._stores_sent_action:
            intervened = ~self._never[:, 0]
        executed = None if intervened is None else _report_of(later, "teleop_action")
        if executed is not None:
            step[ACTION] = step[ACTION].copy()
            step[ACTION][intervened] = executed.reshape(step[ACTION].shape)[intervened]
        if self._bounds is not None and not self._stores_sent_action:
            step[ACTION] = self._bounds.project(torch.tensor(step[ACTION])).numpy()
        return step


def with_ends(step: Columns, rows: np.ndarray) -> Columns:
    """Each row in this mask becomes the last of its episode, which is then truncated unless it terminated."""
    ends = rows.reshape(step[DONE].shape)
    return step | {DONE: step[DONE] | ends, TRUNCATED: step[TRUNCATED] | (ends & ~step[TERMINATED])}


def judgement_of(step: Columns, later: Columns) -> dict[str, str] | None:
    """A person's outcome; or, on hardware that cannot tell a success, that there is none yet. Else the flags stand."""
    if is_set(later, _JUDGED):
        outcome = Outcome.SUCCESS if is_set(step, SUCCESS) else Outcome.FAILURE
        return {JUDGEMENT: outcome.value}
    told = later.get((REPORT, TELLS_SUCCESS))
    return None if told is None or told.any() else {JUDGEMENT: Outcome.UNJUDGED.value}


def raised(later: Columns, name: str) -> np.ndarray | None:
    """A flag of the operator's report as a mask, unless it is false for every env."""
    flags = _report_of(later, name)
    if flags is None or flags is never(len(flags)) or not flags.any():
        return None
    return flags.reshape(-1).astype(bool)


def is_set(columns: Columns, key: Key) -> bool:
    """In any env."""
    return key in columns and bool(np.count_nonzero(columns[key]))


def _report_of(later: Columns, name: str) -> np.ndarray | None:
    """An entry of the operator's report, which a stock env can have under `info`."""
    return later[REPORT, name] if (REPORT, name) in later else later.get(("info", name))
