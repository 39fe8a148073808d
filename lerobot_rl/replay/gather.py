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
    lap, steps = store.lap, pick.starts
    here = _Place(steps - lap)
    # Clipped, because an overwritten row may name an episode that this process has not seen committed.
    episodes = store.table.take(here.read(store.columns[EPISODE]), mode="clip")
    limits = episodes["stop"] if pick.limits is None else np.minimum(pick.limits, episodes["stop"])
    batch: Columns = {}
    if pick.length:
        limits = limits[:, None]
        steps = steps[:, None] + np.arange(pick.length)
        if pick.pad:
            batch[MASK], steps = steps < limits, np.minimum(steps, limits - 1)
        here = _Place(steps - lap)

    ahead = steps + 1 if reach.n_step == 1 else np.minimum(steps + reach.n_step, limits)
    outcome = here if reach.n_step == 1 else _Place(ahead - (lap + 1))
    now = _locate(steps, episodes, store, reach) if reach.frame_stack else here
    later, both = _locate(ahead, episodes, store, reach), None
    for key, column in source.items():
        if column.finals is None:
            batch[key] = (outcome if key[0] == "next" else here).read(column)
        elif pick.length and reach.n_step == 1 and column.is_image:
            # L steps in a row have L + 1 frames, so a window's are gathered once and viewed twice.
            both = both or _locate(np.concatenate([steps[:, :1], ahead], axis=1), episodes, store, reach)
            frames = both.read(column)
            batch[key], batch[("next", *key)] = frames[:, :-1], frames[:, 1:]
        else:
            batch[key], batch[("next", *key)] = now.read(column), later.read(column)

    if reach.n_step > 1:
        batch[STEPS_TO_NEXT] = (ahead - steps)[..., None]
        if REWARD in source:
            rewards, past_end = _following(source[REWARD], steps, limits, reach.n_step, lap)
            discounts = np.where(past_end, 0.0, reach.gamma ** np.arange(reach.n_step))
            batch[REWARD] = (rewards[..., 0] * discounts).sum(-1, keepdims=True).astype(rewards.dtype)
    if reach.action_chunk:
        batch[ACTION_CHUNK], batch[ACTION_IS_PAD] = _following(
            source[ACTION], steps, limits, reach.action_chunk, lap
        )
    batch[("index",)] = steps
    return batch


class _Place:
    """Where values are: in the ring's `slots`, except for the observations that follow an episode's last step."""

    def __init__(self, slots: np.ndarray, finals: tuple[np.ndarray, np.ndarray] | None = None) -> None:
        self._slots = slots
        self._finals = finals  # flat positions among the slots, and the final slots to read instead
        self._rows: np.ndarray | None = None

    def read(self, column: Column) -> np.ndarray:
        if not column.name:
            values = column.take(self._slots)
        else:
            if self._rows is None:  # taken once for all small fields: cache misses are most of their cost
                self._rows = column.records.take(self._slots, mode="wrap")
            values = column.unpack(self._rows)
        if self._finals and column.finals is not None:
            values.reshape(-1, *column.field.shape)[self._finals[0]] = column.finals[self._finals[1]]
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
    slots = positions - store.lap
    finals = (positions == stops).ravel().nonzero()[0]
    if not len(finals):
        return _Place(slots)
    slots.ravel()[finals] -= 1  # the slot after an episode may lie past the end of the files
    return _Place(slots, (finals, episodes["final_slot"][finals // (slots.size // len(episodes))]))


def _following(
    column: Column, steps: np.ndarray, limits: np.ndarray, count: int, lap: int
) -> tuple[np.ndarray, np.ndarray]:
    """`count` values from each step on, repeating the last before the limit; and which of them are repeats."""
    positions = steps[..., None] + np.arange(count)
    last = limits[..., None] - 1
    return column.take(np.minimum(positions, last) - lap), positions > last
