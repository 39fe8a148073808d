"""From step numbers to a batch. Transitions, windows, n-step returns, stacks and chunks are all index arithmetic."""

import dataclasses
import functools
import numbers
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from lerobot_rl.episode import ACTION, DONE, EPISODE, REWARD, Columns, Key
from lerobot_rl.errors import ConfigError, StorageError, check_count
from lerobot_rl.replay.disk.column import BatchColumns, Column, EncodedColumn
from lerobot_rl.replay.disk.folder import BufferFolder, Snapshot
from lerobot_rl.replay.sampling.slots import Slots

MASK: Key = ("collector", "mask")  # TorchRL's losses skip the steps where this is false
ACTION_CHUNK: Key = ("action_chunk",)
ACTION_IS_PAD: Key = ("action_is_pad",)
STEPS_TO_NEXT: Key = ("steps_to_next_obs",)  # TorchRL's value estimators raise gamma to this


@dataclasses.dataclass(frozen=True)
class GatherOptions:
    """How far around each sampled step a batch looks."""

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int | None = None
    action_chunk: int | None = None

    def __post_init__(self) -> None:
        check_count("n_step", self.n_step)
        for name in ("frame_stack", "action_chunk"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if not (isinstance(self.gamma, numbers.Real) and 0 <= self.gamma <= 1):
            raise ConfigError(f"gamma must be between 0 and 1, not {self.gamma!r}.")

    @functools.cached_property
    def leaves_the_step(self) -> bool:
        return bool(self.n_step > 1 or self.frame_stack or self.action_chunk)


ONE_STEP = GatherOptions()


class Pick(NamedTuple):
    """Which steps to read."""

    starts: np.ndarray  # step numbers
    length: int | None = None  # of the window from each start
    pad: bool = False
    limits: np.ndarray | None = None  # where reading must stop, if before the episode's end


def gather(snapshot: Snapshot, source: BatchColumns, pick: Pick, gathering: GatherOptions) -> Columns:
    """Copy the picked steps out of `source`, with their step numbers under `index`.

    Overwritten steps give nonsense but no exception, so callers can check for evictions afterwards.
    On state the cost is the number of NumPy calls, so nothing is computed that this batch does not need.
    """
    batch: Columns = {}
    if (pages := snapshot.columns[DONE].pages) is not None:  # of the rows, which are taken several times
        pages.expect_slots(pick.starts)
    steps = pick.starts[:, None] + np.arange(pick.length) if pick.length else pick.starts
    if pick.pad or gathering.leaves_the_step:
        oldest, limits = _bounds(snapshot, pick)
    if pick.pad:
        batch[MASK], steps = steps < limits, np.minimum(steps, limits - 1)
    here = outcome = Slots(snapshot, steps - snapshot.lap)
    if gathering.n_step > 1:
        last = np.minimum(steps + (gathering.n_step - 1), limits - 1)
        outcome = Slots(snapshot, last - snapshot.lap)
    here.read_into(batch, source.inputs)
    outcome.read_into(batch, source.outcomes)

    now, later = here, outcome.successors()
    if gathering.frame_stack:
        now, later = (slots.stacked(gathering.frame_stack, oldest - snapshot.lap) for slots in (now, later))
    now.read_into(batch, source.vectors)
    later.read_into(batch, source.next_vectors)
    frames_overlap = pick.length and gathering.n_step == 1
    if source.frames and frames_overlap:
        # L steps in a row have L + 1 frames, so a window's are gathered once and viewed twice.
        later.after_first_of(now).read_into(batch, source.frames)
    elif source.frames:
        now.read_into(batch, source.frames)
        later.read_into(batch, source.next_frames)
    if source.encoded:
        _decode(batch, source.encoded, _oldest_needed(snapshot, pick, gathering))
    if frames_overlap:
        for key, _ in source.frames:
            batch[key], batch[("next", *key)] = batch[key][:, :-1], batch[key][:, 1:]
    if pick.pad and frames_overlap:
        # Overlapping frames pad with what followed the last real step, so the other observations must too.
        for key, _ in source.vectors:
            batch[key][:, 1:] = batch[("next", *key)][:, :-1]

    if gathering.n_step > 1:
        batch[STEPS_TO_NEXT] = (last - steps + 1)[..., None]
        if REWARD in source.columns:
            rewards, past_end = _following(snapshot, source.columns[REWARD], steps, limits, gathering.n_step)
            discounts = np.where(past_end, 0.0, gathering.gamma ** np.arange(gathering.n_step))
            batch[REWARD] = (rewards[..., 0] * discounts).sum(-1, keepdims=True).astype(rewards.dtype)
    if gathering.action_chunk:
        chunks = _following(snapshot, source.columns[ACTION], steps, limits, gathering.action_chunk)
        batch[ACTION_CHUNK], batch[ACTION_IS_PAD] = chunks
    batch[("index",)] = steps
    return batch


def gather_episode(folder: BufferFolder, snapshot: Snapshot, source: BatchColumns, number: int) -> Columns | None:
    """Copy the steps of an episode that the writer has not evicted, if there are any."""
    steps = snapshot.steps_of(number)
    if not len(steps):
        return None
    columns = gather(snapshot, source, Pick(steps), ONE_STEP)
    lost = max(folder.head.start - int(steps[0]), 0)
    return {key: column[lost:] for key, column in columns.items()} if lost < len(steps) else None


def read_episode(
    folder: BufferFolder, number: int, keys: Collection[Key] | None = None, *, steps: slice = slice(None)
) -> Columns | None:
    """What is stored of an episode as it was recorded, if anything is. Encoded frames stay encoded, and unread.

    `keys` chooses among the schema's, and `steps` among the episode's stored steps. `EpisodeWriter.write` takes the
    result as it is.
    """
    while len(chosen := (snapshot := folder.latest()).steps_of(number)[steps]):
        columns = snapshot.columns if keys is None else {key: snapshot.columns[key] for key in keys}
        encoded = {key: column for key, column in columns.items() if isinstance(column, EncodedColumn)}
        source = BatchColumns(columns | {key: column.references for key, column in encoded.items()})
        episode = gather(snapshot, source, Pick(chosen), ONE_STEP)
        del episode[("index",)]
        try:
            for key, column in encoded.items():
                _load(episode, key, column)
        except StorageError:
            if folder.head.start <= chosen[0]:
                raise
        if folder.head.start <= chosen[0]:  # else the writer was overwriting them
            return episode
    return None


def _load(episode: Columns, key: Key, column: EncodedColumn) -> None:
    """Replace a key's references, and its twin's, with views of one run of encoded frames."""
    if column.finals is None:
        episode[key] = column.files.load(episode[key], column.field)
        return
    twin = ("next", *key)
    frames = column.files.load(np.concatenate([episode[key], episode[twin][-1:]]), column.field)
    episode[key], episode[twin] = frames[:-1], frames[1:]


def _decode(batch: Columns, encoded: dict[Key, EncodedColumn], needs: np.ndarray) -> None:
    """Replace references with pixels. An observation is decoded with its twin, as they share frames and key frames."""
    for key, column in encoded.items():
        sides = [key, ("next", *key)] if column.finals is not None and ("next", *key) in batch else [key]
        by_sample = needs.reshape(-1, *[1] * (batch[key].ndim - 1))
        pixels = column.decode(np.stack([batch[side] for side in sides]), by_sample)
        batch.update(zip(sides, pixels, strict=True))


def _oldest_needed(snapshot: Snapshot, pick: Pick, gathering: GatherOptions) -> np.ndarray:
    """For each sample, the step whose eviction makes it unsound."""
    stack_start = np.maximum(pick.starts - ((gathering.frame_stack or 1) - 1), snapshot.head.start)
    return np.minimum(pick.starts, stack_start)


def _bounds(snapshot: Snapshot, pick: Pick) -> tuple[np.ndarray, np.ndarray]:
    """For each sample, the first step that it may look back to, and the step that it must stop before."""
    episodes = snapshot.episodes_numbered(snapshot.columns[EPISODE].take(pick.starts - snapshot.lap))
    oldest = np.maximum(episodes["start"], snapshot.head.start)
    limits = episodes["stop"] if pick.limits is None else np.minimum(pick.limits, episodes["stop"])
    return (oldest[:, None], limits[:, None]) if pick.length else (oldest, limits)


def _following(
    snapshot: Snapshot, column: Column, steps: np.ndarray, limits: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """`count` values from each step on, repeating the last before the limit; and which of them are repeats."""
    positions = steps[..., None] + np.arange(count)
    last = limits[..., None] - 1
    return column.take(np.minimum(positions, last) - snapshot.lap), positions > last
