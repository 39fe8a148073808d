"""The steps of some episodes, end to end, in the form that they are measured in."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from lerobot_rl.spec.episode import ACTION, Key, Schema, is_observation, key_name

_LARGEST_VECTOR = 1024
_VALUES_AT_ONCE = 1 << 18  # so that they stay in the processor's cache


class Entries:
    """Which numbers of a step are measured: the action's, and then those of each small observation.

    Attributes:
        places: Where each key's entries are among all `width` of them.
    """

    def __init__(self, schema: Schema) -> None:
        observed = sorted(key for key in schema if is_observation(key))
        self.cameras = [key for key in observed if schema[key].is_image]
        self.places: dict[Key, slice] = {}
        self.width = 0
        for key in [ACTION, *observed]:
            size = math.prod(schema[key].shape) if key in schema else 0
            if 0 < size <= _LARGEST_VECTOR and not schema[key].is_image:
                self.places[key] = slice(self.width, self.width + size)
                self.width += size
        self.action = self.places.get(ACTION, slice(0, 0))
        self.state = slice(self.action.stop, self.width)

    def joined(self, columns: Mapping[Key, np.ndarray], count: int) -> np.ndarray:
        """Float32 `[width, count]`. With time last, a sum over the entries or over an episode is one quick pass."""
        values = np.empty((self.width, count), np.float32)
        for key, place in self.places.items():
            with np.errstate(over="ignore"):  # a float64 may be beyond it, and is clipped when it is scaled
                values[place] = np.reshape(columns[key], (count, -1)).T
        return values

    @functools.cached_property
    def names(self) -> list[str]:
        """Of each entry, and then of each key as a whole."""
        sizes = {key_name(key): place.stop - place.start for key, place in self.places.items()}
        return [*(f"{name}[{entry}]" for name, size in sizes.items() for entry in range(size)), *sizes]


class Spans:
    """Where each of some episodes lies among their steps. None is empty."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.ends = np.cumsum(lengths)
        self.firsts = self.ends - lengths

    @functools.cached_property
    def remaining(self) -> np.ndarray:
        """For each step, how many more its episode has."""
        return self.spread(self.ends) - np.arange(1, self.ends[-1] + 1)

    def spread(self, of_episodes: np.ndarray) -> np.ndarray:
        return np.repeat(of_episodes, self.lengths, axis=-1)

    def steps_from(self, starts: np.ndarray) -> np.ndarray:
        """The numbers of the steps, if each episode's run on from its start."""
        return np.arange(self.ends[-1]) + self.spread(starts - self.firsts)

    def sums(self, values: np.ndarray, dtype: type | None = None) -> np.ndarray:
        return np.add.reduceat(values, self.firsts, axis=-1, dtype=dtype)

    def highest(self, values: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(values, self.firsts, axis=-1)

    def lowest(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self.firsts, axis=-1)

    def differences(self, values: np.ndarray, lag: int = 1, *, reach: int = 0) -> np.ndarray:
        """From each step to the one `lag` later. Zero where the episode has fewer than that, or `reach`, to come."""
        differences = np.zeros_like(values)
        np.subtract(values[..., lag:], values[..., :-lag], out=differences[..., :-lag])
        differences[..., np.flatnonzero(self.remaining < max(lag, reach))] = 0
        return differences

    def longest(self, holds: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """For each episode, the most steps that `counts` within one stretch in which `holds` is true throughout."""
        counted = np.cumsum(holds & counts, dtype=np.int32)
        before = np.where(holds, 0, counted)
        before[self.firsts] = counted[self.firsts] - (holds & counts)[self.firsts]
        return self.highest(counted - np.maximum.accumulate(before))


def blocks(lengths: np.ndarray, width: int) -> Iterator[slice]:
    """Neighbouring episodes that are few enough to be measured at once."""
    block_numbers = np.cumsum(lengths) * max(width, 8) // _VALUES_AT_ONCE
    edges = [0, *(np.flatnonzero(np.diff(block_numbers)) + 1).tolist(), len(lengths)]
    return itertools.starmap(slice, itertools.pairwise(edges if len(lengths) else []))
