"""From the values of Gymnasium's observation spaces to our arrays, for many envs at once."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Categorical, TensorSpec, Unbounded

from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.episode import Columns, Field, Key, Schema
from lerobot_rl.spec.observations import (
    LEAST_SIDE,
    Named,
    are_pixels,
    least_side,
    named_as,
    observation_name,
    spell,
    standard_field,
    standardise,
)

NO_BOUND = 1e9  # some envs write the largest float in place of infinity
_LEAST_BARE_SIDE = 16  # a smaller table from 0 to 1, with no name, may well be normalised positions

_Shades = tuple[np.ndarray, np.ndarray]
"""An image's value for black, and the factor that then takes white to 255."""


class _Leaf(NamedTuple):
    name: str
    path: Key  # within the env's observation
    is_tuple: bool
    is_vector: bool
    shades: _Shades | None

    def within(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def column(self, values: Any) -> np.ndarray:
        """Always a copy, because some envs reuse their arrays."""
        if self.is_vector:  # as `standardise` would, which takes as long as a cheap env's step
            return np.array(values, np.float32, order="C").reshape(len(values), -1)
        values = np.asarray(values)
        if self.shades:
            black, factor = self.shades
            values = np.rint((values - black) * factor).clip(0, 255).astype(np.uint8)
        return np.array(standardise(self.name, values), order="C")


class Observations:
    """Names and lays out the observations of one env's `space` as a dataset's are."""

    def __init__(self, space: spaces.Space) -> None:
        self.fields: Schema = {}
        self._leaves: dict[Key, _Leaf] = {}
        for path, leaf in _leaves(space):
            source = _field_of(leaf)
            words = [part for key in path for part in spell(key)]
            is_picture = _is_picture(words, leaf, source)
            name = observation_name(words, source.shape, is_picture=is_picture)
            key = ("observation", name)
            if key in self.fields:
                raise ConfigError(f"Two of the env's observations would both be called '{name}'. Rename one.")
            self.fields[key] = standard_field(name, source, is_picture=is_picture)
            shades = _shades(name, leaf) if self.fields[key].is_image else None
            self._leaves[key] = _Leaf(
                name, path, isinstance(leaf, spaces.Tuple), len(self.fields[key].shape) == 1, shades
            )

    def of_each(self, observations: Sequence[Any]) -> Columns:
        """From an observation of each env."""
        columns = {}
        for key, leaf in self._leaves.items():
            values = list(map(leaf.within, observations)) if leaf.path else observations
            if leaf.is_tuple:
                values = [np.hstack([np.ravel(part) for part in value]) for value in values]
            columns[key] = leaf.column(values)
        return columns

    def of_batch(self, observation: Any) -> Columns:
        """From a vector env's observation, whose leaves are `[envs, ...]`."""
        columns = {}
        for key, leaf in self._leaves.items():
            values = leaf.within(observation)
            if leaf.is_tuple:
                values = np.hstack([as_array(part).reshape(len(part), -1) for part in values])
            columns[key] = leaf.column(as_array(values))
        return columns


def as_array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def spec_of_field(field: Field) -> TensorSpec:
    dtype = torch.from_numpy(np.zeros(0, field.dtype)).dtype
    return Categorical(2, field.shape, dtype=dtype) if dtype == torch.bool else Unbounded(field.shape, dtype=dtype)


def _leaves(space: spaces.Space, path: Key = ()) -> Iterator[tuple[Key, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        for name, child in space.items():
            yield from _leaves(child, (*path, name))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Tuple):
        yield path, space
    elif not path:
        raise ConfigError(f"An observation space of {space} is not supported. Wrap the env to give it arrays.")
    else:
        raise ConfigError(
            f"The env's observation '{'.'.join(map(str, path))}' is a {type(space).__name__}, of no fixed shape. "
            "Wrap the env to give it as an array, or leave it out with gymnasium's FilterObservation."
        )


def _field_of(space: spaces.Space) -> Field:
    if isinstance(space, spaces.Tuple):  # its parts are joined into one vector
        if any(part.shape is None for part in space):
            raise ConfigError(f"An observation of {space} is nested. Wrap the env in gymnasium's FlattenObservation.")
        return Field((sum(math.prod(part.shape or ()) for part in space),), np.dtype(np.float32))
    return Field(space.shape or (), np.dtype(space.dtype))


def _is_picture(words: list[str], space: spaces.Space, source: Field) -> bool:
    """By its bytes; or by its name; or by bounds of 0 to 1 or 255, unless it has the name of something else."""
    named = named_as(words)
    if source.dtype == np.uint8 or not isinstance(space, spaces.Box):
        return are_pixels(source)
    if named in (Named.PICTURE, Named.MEASUREMENT):
        return named is Named.PICTURE
    if space.low.any() or least_side(source.shape) < LEAST_SIDE:
        return False
    is_bare = observation_name(words, ()) == "state" and least_side(source.shape) >= _LEAST_BARE_SIDE
    return bool((space.high == 255).all() or ((space.high == 1).all() and (is_bare or named is Named.VIEWPOINT)))


def _shades(name: str, space: spaces.Space) -> _Shades | None:
    """How to bring an image to 0-255 from its bounds, or None to take its values as they are."""
    if not isinstance(space, spaces.Box) or space.dtype == np.uint8:
        return None
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    if max(-low.min(), high.max()) < NO_BOUND:
        return low, 255 / np.where(high > low, high - low, 1)
    if space.low.dtype.kind != "f":
        return np.zeros(()), np.ones(())
    raise ConfigError(
        f"The env's '{name}' is a float image {list(space.shape)} without bounds, so it cannot be scaled to uint8. "
        "Give its Box the values of black and white as low and high, or another name if it is not an image."
    )
