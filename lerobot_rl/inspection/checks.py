"""Faults in recorded data that ruin training without raising an error."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lerobot_rl.errors import number_ranges
from lerobot_rl.replay.quality.frames import BLACK, Footage
from lerobot_rl.spec.data_spec import BOUNDS, DataSpec, units_in_words
from lerobot_rl.spec.episode import ACTION, Columns, Field, Key, is_next_observation, key_name

_FROZEN_STEPS = 10  # a real sensor's noise changes some pixel in every frame
_FOLDED_ROWS = 64


class Checks:
    """Keeps only ranges and episode numbers. Unlike a flag, a warning holds even if every episode has the fault."""

    def __init__(self, action_bound: float | None) -> None:
        self._bound = action_bound
        self.ranges: dict[Key, tuple[np.ndarray, np.ndarray]] = {}
        self._cameras: dict[tuple[Key, str], list[int]] = collections.defaultdict(list)
        self._out_of_bounds = self._steps = 0

    def add_steps(self, steps: Columns, facts: Mapping[str, Any]) -> None:
        """`facts` are the data spec, as far as it has been read."""
        units = facts.get("units", {}).get("action", ())
        if self._bound is None:  # a robot's or a LeRobotDataset's actions have units, even where we do not know them
            self._bound = np.inf if facts.get("robot") or "action" in facts.get("names", {}) else 1.0
        self._steps += len(steps[ACTION])
        if steps[ACTION].dtype.kind == "f":
            bounds = [BOUNDS.get(unit, (-np.inf, np.inf)) for unit in units] or [(-self._bound, self._bound)]
            low, high = np.transpose(bounds)
            slack = 0.0005 * (high - low)
            outside = (steps[ACTION] < low - slack) | (steps[ACTION] > high + slack)
            self._out_of_bounds += int(outside.any(axis=1).sum())
        for key, column in steps.items():
            if not (is_next_observation(key) or Field.of(column).is_image or column.dtype.kind == "b"):
                least, most = _extremes(np.reshape(column, (len(column), -1)))
                low, high = self.ranges.get(key, (np.nan, np.nan))
                self.ranges[key] = np.fmin(low, least), np.fmax(high, most)

    def add_footage(self, number: int, cameras: Mapping[Key, Footage]) -> None:
        for key, (marks, _) in cameras.items():
            if marks["is_damaged"].any():
                self._cameras[key, "damaged, and cannot be decoded,"].append(number)
                continue
            is_black = marks["brightest"] < BLACK
            if is_black.any():
                self._cameras[key, "black" if is_black.all() else "black at times"].append(number)
            changes = np.flatnonzero(np.append(~marks["is_repeat"] | is_black, True))
            if np.diff(changes).max() >= min(_FROZEN_STEPS, max(len(marks), 3)):
                self._cameras[key, "frozen" if len(changes) == 2 else "frozen at times"].append(number)

    def warnings(self, data_spec: DataSpec) -> Iterator[str]:
        if self._out_of_bounds:
            low, high = self.ranges[ACTION]
            units = data_spec.units.get("action")
            bounds = f"for {units_in_words(units)}" if units else f"±{self._bound:g}, see action_bound="
            yield (
                f"actions are out of bounds ({bounds}) at "
                f"{self._out_of_bounds / self._steps:.1%} of steps: they run from {low.min():.3g} to {high.max():.3g}"
            )
        for (key, fault), episodes in self._cameras.items():
            yield f"camera '{key[-1]}' is {fault} in episodes {number_ranges(episodes)}"
        for key, (low, high) in self.ranges.items():
            if self._steps > 1 and (constant := np.flatnonzero(low == high).tolist()):
                where = f" in dimensions {number_ranges(constant)}" if len(low) > 1 else ""
                if names := data_spec.names.get(key_name(key)):
                    where += f" ({', '.join(names[dimension] for dimension in constant):.200})"
                yield f"'{key_name(key)}' is constant{where}"


def _extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column of `[T, D]`. NumPy is far quicker over long rows, so several are first laid side by side."""
    count = len(values) // _FOLDED_ROWS * _FOLDED_ROWS
    if count and values.size:
        folded = values[:count].reshape(count // _FOLDED_ROWS, _FOLDED_ROWS, -1)
        values = np.concatenate([folded.min(0), folded.max(0), values[count:]])
    return values.min(0), values.max(0)
