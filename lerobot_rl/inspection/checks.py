"""Faults in recorded data that ruin training without raising an error."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from lerobot_rl.data.rules.importer import Group
from lerobot_rl.errors import VideoError, number_ranges
from lerobot_rl.spec.data_spec import BOUNDS, DataSpec, units_in_words
from lerobot_rl.spec.episode import (
    ACTION,
    Columns,
    Field,
    Key,
    first_non_finite,
    is_next_observation,
    key_name,
)

_BLACK = 8  # a frame with no brighter pixel shows nothing
_FROZEN_STEPS = 10  # a real sensor's noise changes some pixel in every frame


class Checks:
    """Looks at one episode at a time, and keeps only ranges and episode numbers."""

    def __init__(self, action_bound: float) -> None:
        self._bound = action_bound
        self.ranges: dict[Key, tuple[np.ndarray, np.ndarray]] = {}
        self._non_finite: dict[Key, dict[int, int]] = collections.defaultdict(dict)
        self._cameras: dict[tuple[Key, str], list[int]] = collections.defaultdict(list)
        self._out_of_bounds = self._steps = 0

    def add_group(self, group: Group, units: Sequence[str] = ()) -> None:
        """All at once, unless there may be something to say of a single episode."""
        columns = group.columns.values()
        if len(group.numbers) > 1 and not any(Field.of(c).is_image or first_non_finite(c) is not None for c in columns):
            group = Group(group.numbers[:1], group.columns)
        for number, episode in group.episodes():
            self.add(number, episode, units)

    def add(self, number: int, episode: Columns, units: Sequence[str] = ()) -> None:
        """`units` are those of the action's dimensions, if they are known."""
        self._steps += len(episode[ACTION])
        if episode[ACTION].dtype.kind == "f":
            bounds = [BOUNDS.get(unit, (-np.inf, np.inf)) for unit in units] or [(-self._bound, self._bound)]
            low, high = np.transpose(bounds)
            slack = 0.0005 * (high - low)
            outside = (episode[ACTION] < low - slack) | (episode[ACTION] > high + slack)
            self._out_of_bounds += int(outside.any(axis=1).sum())
        for key, column in episode.items():
            if (step := first_non_finite(column)) is not None and not (
                is_next_observation(key) and step < len(column) - 1
            ):
                self._non_finite[key][number] = step
            if is_next_observation(key):
                continue
            if Field.of(column).is_image:
                self._look_at(key, number, column)
            elif column.dtype.kind != "b":
                values = np.where(np.isfinite(column), column, np.nan).reshape(len(column), -1)
                low, high = self.ranges.get(key, (np.nan, np.nan))
                self.ranges[key] = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))

    def warnings(self, data_spec: DataSpec) -> Iterator[str]:
        for key, places in self._non_finite.items():
            number, step = next(iter(places.items()))
            yield (
                f"'{key_name(key)}' is NaN or infinite in episodes {number_ranges(places)}, first at step {step} "
                f"of episode {number}; they must be dropped (drop=) before the data can be loaded"
            )
        if self._out_of_bounds:
            low, high = self.ranges[ACTION]
            units = data_spec.units.get("action")
            bounds = f"for {units_in_words(units)}" if units else f"±{self._bound:g}, see action_bound="
            yield (
                f"actions are out of bounds ({bounds}) at "
                f"{self._out_of_bounds / self._steps:.1%} of steps: "
                f"they run from {np.nanmin(low):.3g} to {np.nanmax(high):.3g}"
            )
        for (key, fault), episodes in self._cameras.items():
            yield f"camera '{key[-1]}' is {fault} in episodes {number_ranges(episodes)}"
        for key, (low, high) in self.ranges.items():
            if self._steps > 1 and (constant := np.flatnonzero(low == high).tolist()):
                where = f" in dimensions {number_ranges(constant)}" if len(low) > 1 else ""
                if names := data_spec.names.get(key_name(key)):
                    where += f" ({', '.join(names[dimension] for dimension in constant):.200})"
                yield f"'{key_name(key)}' is constant{where}"

    def _look_at(self, key: Key, number: int, frames: np.ndarray) -> None:
        lit, changed, previous = np.zeros(len(frames), bool), np.zeros(len(frames), bool), None
        try:
            for step, frame in enumerate(frames):  # one at a time, since they may be encoded or on disk
                lit[step] = frame.max() >= _BLACK
                changed[step] = previous is None or not np.array_equal(frame, previous)
                previous = frame
        except VideoError:
            self._cameras[key, "damaged, and cannot be decoded,"].append(number)
            return
        if not lit.all():
            self._cameras[key, "black" if not lit.any() else "black at times"].append(number)
        changes = np.flatnonzero(np.append(changed | ~lit, True))
        if np.diff(changes).max() >= min(_FROZEN_STEPS, max(len(frames), 3)):
            self._cameras[key, "frozen" if len(changes) == 2 else "frozen at times"].append(number)
