"""Between our actions and the values of Gymnasium's action spaces, for many envs at once."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec, Unbounded

from lerobot_rl.envs.conversion import NO_BOUND
from lerobot_rl.envs.info import numbers_in
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.spec.actions import dimension_names, part_order, part_path

_MOST_CHOICES = 1 << 24  # up to which float32 has every whole number

_Keys = tuple[Any, ...]
"""The keys and positions that lead to a part, as the env spells them."""


class Actions:
    """Our actions, as envs with a `space` of one array or one choice take them.

    Attributes:
        names: Of the dimensions, if the space has parts.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.spec = _action_spec(space)
        self.shape = space.shape or ()
        self.names: list[str] = []
        self.first_choice = getattr(space, "start", 0)  # ours are numbered from 0
        self.starts_elsewhere = bool(np.any(self.first_choice))
        self.neutral = np.zeros(self.shape)
        if isinstance(space, spaces.Box):
            self.neutral = self.neutral.clip(space.low, space.high)
        self._is_choice = isinstance(space, spaces.Discrete)
        self._dtype = np.dtype(space.dtype)
        self._bounds = None
        # The spec of a Box that is open on one side lacks even the bounds that it has.
        if isinstance(space, spaces.Box) and not (self._dtype.kind == "f" and space.is_bounded()):
            self._bounds = (space.low, space.high)

    def for_envs(self, actions: np.ndarray) -> np.ndarray:
        """A copy of `[envs, ...]` actions. Where envs take whole numbers, the nearest allowed ones."""
        actions = actions.reshape(len(actions), *self.shape)
        if self._dtype.kind != "f":
            actions = np.rint(actions.astype(np.float64)) + self.first_choice
        if self._bounds:
            actions = actions.clip(*self._bounds)
        return actions.astype(self._dtype)

    def for_each(self, actions: np.ndarray) -> Sequence[Any]:
        """The result of `for_envs`, by env."""
        if self._is_choice:
            return actions.tolist()
        return [actions[row, ...] for row in range(len(actions))]

    def for_batch(self, actions: np.ndarray) -> Any:
        """The result of `for_envs`, as a vector env takes it."""
        return actions

    def as_reported(self, action: Any) -> Any:
        """An action that one env says it executed, as a row of `for_envs`."""
        return action


class _Part(NamedTuple):
    space: Any
    place: slice  # in the vector

    def of_batch(self, vectors: np.ndarray) -> np.ndarray:
        return vectors[:, self.place].astype(self.space.dtype).reshape(len(vectors), *self.space.shape)


class JoinedActions(Actions):
    """A Dict's or a Tuple's parts as one vector, which is laid out as `spec.actions` says.

    A Discrete that is the only part stays a choice, as a dataset's one whole number is.

    This is not the layout of `gymnasium.spaces.flatten`, which makes a choice one-hot. Agents treat a choice among
    other parts as an amount, which suits ordered ones such as open, stay and close.
    """

    def __init__(self, space: spaces.Dict | spaces.Tuple) -> None:
        self._space = space
        self._parts: dict[_Keys, _Part] = {}
        leaves = _ordered_leaves(space)
        size = 0
        for keys, leaf in leaves:
            self._parts[keys] = _Part(leaf, slice(size, size + math.prod(leaf.shape)))
            size += math.prod(leaf.shape)
        self._low, self._high = np.hstack([_bounds(keys, leaf) for keys, leaf in leaves])
        self._is_whole = np.hstack([np.full(math.prod(leaf.shape), leaf.dtype.kind != "f") for _, leaf in leaves])
        if len(leaves) == 1 and isinstance(leaves[0][1], spaces.Discrete):
            super().__init__(leaves[0][1])
        else:
            super().__init__(spaces.Box(self._low, self._high, dtype=np.float64))
            self.names = dimension_names([(part_path(keys), math.prod(leaf.shape)) for keys, leaf in leaves])

    def for_envs(self, actions: np.ndarray) -> np.ndarray:
        """Each part is within its space. float64 holds the bounds and values of all their dtypes."""
        vectors = actions.reshape(len(actions), len(self._low)).astype(np.float64) + self.first_choice
        np.rint(vectors, out=vectors, where=self._is_whole)
        return vectors.clip(self._low, self._high).reshape(len(actions), *self.shape)

    def for_each(self, actions: np.ndarray) -> Sequence[Any]:
        vectors = actions.reshape(len(actions), -1)
        rows: dict[_Keys, Sequence[Any]] = {}
        for keys, part in self._parts.items():
            values = part.of_batch(vectors)
            if isinstance(part.space, spaces.Discrete):
                rows[keys] = values.tolist()
            else:
                rows[keys] = [values[row, ...] for row in range(len(values))]
        return [_nested(self._space, {keys: rows[keys][row] for keys in rows}) for row in range(len(actions))]

    def for_batch(self, actions: np.ndarray) -> Any:
        vectors = actions.reshape(len(actions), -1)
        return _nested(self._space, {keys: part.of_batch(vectors) for keys, part in self._parts.items()})

    def as_reported(self, action: Any) -> np.ndarray:
        vector = np.zeros(len(self._low))
        for keys, part in self._parts.items():
            values = numbers_in(_entry(action, keys))
            if values is None or values.size != vector[part.place].size:
                raise SchemaError(
                    f"The env reports an intervention with the action {action!r:.200}, which lacks '{_name(keys)}' of "
                    f"shape {list(part.space.shape)}. Report the action as the env's outermost wrapper takes it."
                )
            vector[part.place] = values.ravel()
        return vector.reshape(self.shape)


def actions_of(space: spaces.Space) -> Actions:
    return JoinedActions(space) if isinstance(space, spaces.Dict | spaces.Tuple) else Actions(space)


def _ordered_leaves(space: spaces.Space) -> list[tuple[_Keys, Any]]:
    leaves = sorted(_leaves(space), key=lambda leaf: part_order(part_path(leaf[0])))
    if not any(math.prod(leaf.shape) for _, leaf in leaves):
        raise ConfigError(f"An action space of {space} holds no value.")
    seen: dict[tuple[str, ...], _Keys] = {}
    for keys, _ in leaves:
        if (other := seen.setdefault(part_path(keys), keys)) != keys:
            raise ConfigError(f"The env's actions '{_name(other)}' and '{_name(keys)}' have one name here. Rename one.")
    return leaves


def _leaves(space: spaces.Space, keys: _Keys = ()) -> Iterator[tuple[_Keys, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(child, (*keys, key))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield keys, space
    else:
        raise ConfigError(
            f"The env's action '{_name(keys)}' is a {type(space).__name__}, of no fixed shape. "
            "Wrap the env to take it as an array."
        )


def _nested(space: spaces.Space, values: Mapping[_Keys, Any], keys: _Keys = ()) -> Any:
    """The parts' values in dicts and tuples, as `space` has them."""
    if keys in values:
        return values[keys]
    children: Any = space.spaces  # type: ignore[attr-defined]
    if isinstance(children, dict):
        return {key: _nested(child, values, (*keys, key)) for key, child in children.items()}
    return tuple(_nested(child, values, (*keys, place)) for place, child in enumerate(children))


def _entry(action: Any, keys: _Keys) -> Any:
    """None if it has none."""
    for key in keys:
        in_tuple = isinstance(action, tuple | list) and key in range(len(action))
        if not (in_tuple or (isinstance(action, Mapping) and key in action)):
            return None
        action = action[key]
    return action


def _name(keys: _Keys) -> str:
    return ".".join(map(str, keys))


def _bounds(keys: _Keys, space: Any) -> np.ndarray:
    """The least and the greatest of each of a part's values, as `[2, size]`."""
    if isinstance(space, spaces.Box):
        return np.array([space.low.ravel(), space.high.ravel()], np.float64)
    if isinstance(space, spaces.MultiBinary):
        return np.repeat([[0.0], [1.0]], math.prod(space.shape), axis=1)
    low = np.ravel(space.start).astype(np.float64)
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    bounds = np.array([low, low + counts - 1])
    if np.abs(bounds).max() > _MOST_CHOICES:
        raise ConfigError(
            f"The env's action '{_name(keys)}' has choices beyond {_MOST_CHOICES:,}, which a float32 cannot tell "
            "apart. Wrap the env to split it into smaller ones."
        )
    return bounds


def _action_spec(space: spaces.Space) -> TensorSpec:
    if isinstance(space, spaces.Box):
        low, high = (torch.tensor(bound, dtype=torch.float32).reshape(-1) for bound in (space.low, space.high))
        return Bounded(low, high) if max(-low.min(), high.max()) < NO_BOUND else Unbounded(low.shape)
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space.nvec.tolist())
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=space.shape)
    raise ConfigError(f"An action space of {space} is not supported. Wrap the env to take arrays, or a Dict of them.")
