"""Choosing among a file's columns by their role, and among a column's rows without reading it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import is_mapping, plain, shape_of
from lerobot_rl.data.rules.keys import UMI_POSE, role_of
from lerobot_rl.spec.observations import spell


class Roles:
    """What keys mean under an import's options, as far as a reader needs to know to find the steps."""

    def __init__(self, options: ImportOptions) -> None:
        self.options = options
        self._role = functools.cache(lambda name: role_of(name, options))

    def of(self, name: str) -> str:
        """An outcome has the same role at the root and under TorchRL's `next`."""
        return self._role(name)[0].removeprefix("next ")

    def find(self, columns: Mapping[str, Any], *roles: str) -> Any:
        """A column with the first of these roles that there is."""
        found = next((column for role in roles for name, column in columns.items() if self.of(name) == role), None)
        if found is None and roles == ("action",):
            return next((column for name, column in columns.items() if self.stands_for_action(name)), None)
        return found

    def stands_for_action(self, name: str) -> bool:
        """Whether a key shows where the steps are in a file that has no action."""
        if not self.options.action_from:
            return bool(UMI_POSE.fullmatch(name))
        return self.of(name) in ("now", "loose now") or spell(name) in map(spell, self.options.action_from)

    def observation_pair(self, columns: Mapping[str, Any]) -> tuple[Any, Any] | None:
        """A part of the observation, and the same of the next observation."""
        by_role = {self._role(name): column for name, column in columns.items()}
        for (role, path), column in by_role.items():
            if role in ("now", "loose now") and (later := by_role.get((role.replace("now", "next"), path))) is not None:
                return column, later
        return None


def select(column: Any, rows: np.ndarray, env: int | None) -> Any:
    """These rows of a column and, if its second axis has envs, of one env."""
    if not isinstance(column, list):
        if isinstance(column, np.ndarray) and env is None and len(rows) and (np.diff(rows) == 1).all():
            return column[rows[0] : rows[-1] + 1]
        return _Selected(column, rows, env)
    steps = [column[row] for row in rows.tolist()]
    return steps if env is None else [_of_env(plain(step), env) for step in steps]


def _of_env(step: Any, env: int) -> Any:
    return step[env] if not is_mapping(step) and shape_of(step)[:1] > (env,) else None


class _Selected:
    def __init__(self, values: Any, rows: np.ndarray, env: int | None) -> None:
        self._values, self._rows = values, rows
        self._env = () if env is None else (env,)
        self.shape: tuple[int, ...] = (len(rows), *values.shape[1 + len(self._env) :])
        self.dtype: np.dtype = values.dtype

    def __getitem__(self, chosen: Any) -> np.ndarray:
        if isinstance(chosen, tuple):  # an episode's steps
            return self[chosen[0] : chosen[0] + 1][0][chosen[1]]
        rows = self._rows[chosen]
        if isinstance(self._values, np.ndarray):
            return self._values[rows, *self._env]
        if not len(rows):
            return np.empty((0, *self.shape[1:]), self.dtype)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return np.concatenate([self._values[int(run[0]) : int(run[-1]) + 1][:, *self._env] for run in runs])
