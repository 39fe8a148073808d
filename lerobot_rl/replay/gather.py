"""From step numbers to a batch. Transitions, windows, n-step returns, stacks and chunks are all index arithmetic."""

import dataclasses
from typing import NamedTuple

import numpy as np

from lerobot_rl.episode import ACTION, EPISODE, REWARD, Columns, Key
from lerobot_rl.errors import ConfigError, check_count
from lerobot_rl.replay.column import Column
from lerobot_rl.replay.store import Store

MASK: Key = ("collector", "mask")  # TorchRL's losses skip the steps where this is false
ACTION_CHUNK: Key = ("action_chunk",)
ACTION_IS_PAD: Key = ("action_is_pad",)
STEPS_TO_NEXT: Key = ("steps_to_next_obs",)  # TorchRL's value estimators raise gamma to this


@dataclasses.dataclass(frozen=True)
class Reach:
    """How far around each sampled step a batch looks."""

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int | None = None
    action_chunk: int | None = None

    def __post_init__(self) -> None:
        for name in ("n_step", "frame_stack", "action_chunk"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if not 0 <= self.gamma <= 1:
            raise ConfigError(f"gamma must be between 0 and 1, not {self.gamma!r}.")


class Pick(NamedTuple):
    """Which steps to read."""

    starts: np.ndarray  # step numbers
    length: int | None = None  # of the window from each start
    pad: bool = False
    limits: np.ndarray | None = None  # where reading must stop, if before the episode's end


def gather(store: Store, source: dict[Key, Column], pick: Pick, reach: Reach) -> Columns:
    """Copy the picked steps out of `source`, with their step numbers under `index`.

    Overwritten steps give nonsense but no exception, so callers can check for evictions afterwards.
    """
    capacity, steps = store.capacity, pick.starts
    slots = steps % capacity
    # Clipped, because an overwritten row may name an episode that this process has not seen committed.
    episodes = store.table.take(store.columns[EPISODE].take(slots), mode="clip")
    limits = episodes["stop"] if pick.limits is None else np.minimum(pick.limits, episodes["stop"])
    batch: Columns = {}
    if pick.length:
        limits = limits[:, None]
        span = np.minimum(steps[:, None] + np.arange(pick.length + 1), limits)
        if pick.pad:
            batch[MASK] = span[:, :-1] < limits
        steps = span[:, 1:] - 1
        slots = steps % capacity

    # L steps in a row have L + 1 observations, so a window's are gathered once and viewed twice.
    shared = _locate(span, episodes, store, reach) if pick.length and reach.n_step == 1 else None
    if not shared:
        ahead = np.minimum(steps + reach.n_step, limits)
        now = _locate(steps, episodes, store, reach) if reach.frame_stack else _Place(slots)
        later = _locate(ahead, episodes, store, reach)
    outcome_slots = slots if reach.n_step == 1 else (ahead - 1) % capacity
    for key, column in source.items():
        if not column.is_observation:
            batch[key] = column.take(outcome_slots if key[0] == "next" else slots)
        elif not shared:
            batch[key], batch[("next", *key)] = now.read(column), later.read(column)
        else:
            observations = shared.read(column)
            sides = observations[:, :-1], observations[:, 1:]
            # Anything but frames is small, and often edited in place.
            batch[key], batch[("next", *key)] = sides if column.field.is_image else map(np.copy, sides)

    if reach.n_step > 1:
        batch[STEPS_TO_NEXT] = (ahead - steps)[..., None]
        if REWARD in source:
            rewards, past_end = _following(source[REWARD], steps, limits, reach.n_step, capacity)
            discounts = np.where(past_end, 0.0, reach.gamma ** np.arange(reach.n_step))
            batch[REWARD] = (rewards[..., 0] * discounts).sum(-1, keepdims=True).astype(rewards.dtype)
    if reach.action_chunk:
        batch[ACTION_CHUNK], batch[ACTION_IS_PAD] = _following(
            source[ACTION], steps, limits, reach.action_chunk, capacity
        )
    batch[("index",)] = steps
    return batch


class _Place(NamedTuple):
    """Where observations are: in the ring, except for those that follow an episode's last step."""

    slots: np.ndarray
    finals: np.ndarray | None = None  # flat positions among `slots`
    final_slots: np.ndarray | None = None

    def read(self, column: Column) -> np.ndarray:
        values = column.take(self.slots)
        if self.final_slots is not None:
            values.reshape(-1, *column.field.shape)[self.finals] = column.take_finals(self.final_slots)
        return values


def _locate(positions: np.ndarray, episodes: np.ndarray, store: Store, reach: Reach) -> _Place:
    """Find the observations before the steps at `positions`, whose first dimension matches `episodes`."""
    if reach.frame_stack:
        positions = positions[..., None] + np.arange(1 - reach.frame_stack, 1)
    per_sample = (-1,) + (1,) * (positions.ndim - 1)
    stops = episodes["stop"].reshape(per_sample)
    if reach.frame_stack:
        oldest = np.maximum(episodes["start"], store.head.start).reshape(per_sample)
        positions = np.minimum(np.maximum(positions, oldest), stops)
    is_final = positions == stops
    finals = is_final.reshape(-1).nonzero()[0]
    if not len(finals):
        return _Place(positions % store.capacity)
    owners = finals // (positions.size // len(episodes))
    return _Place((positions - is_final) % store.capacity, finals, episodes["final_slot"][owners])


def _following(
    column: Column, steps: np.ndarray, limits: np.ndarray, count: int, capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    """`count` values from each step on, repeating the last before the limit; and which of them are repeats."""
    positions = steps[..., None] + np.arange(count)
    last = limits[..., None] - 1
    return column.take(np.minimum(positions, last) % capacity), positions > last
