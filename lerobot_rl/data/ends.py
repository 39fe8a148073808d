"""Where episodes end, and whether by a true terminal or a time limit."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lerobot_rl.data.keys import Source, Table
from lerobot_rl.episode import Field, rows_differ
from lerobot_rl.errors import DatasetError
from lerobot_rl.observations import is_rgb, standard_field, standardise

CHUNK_BYTES = 1 << 24


class End(enum.Enum):
    """The value is what the import's report says of it."""

    TERMINAL = "episodes ended by a terminal, as the file says"
    TIME_LIMIT = "episodes ended by a time limit, as the file says"
    BARE = "a flag that does not say why"
    UNMARKED = "episodes with no end flag, kept as truncated"
    UNFINISHED = "unfinished episodes, kept as truncated"
    JUMP = "episodes cut, as truncated, where the observations jump"


class Span(NamedTuple):
    table: Table
    start: int
    stop: int
    end: End


def spans(table: Table) -> Iterator[Span]:
    """The table's rows, split at end flags, changes of episode and jumps in the observations."""
    flagged, terminal = _flags(table)
    boundary = np.zeros(table.length, bool)
    boundary[-1] = table.recording.whole
    if "episode" in table.roles:
        boundary[:-1] |= np.diff(table.scalars("episode")) != 0
    if (first := table.flag("first")) is not None:
        boundary[:-1] |= first[1:]
    jump = _jumps(table)
    success = table.flag("success")
    start = 0
    for row in [*np.flatnonzero((flagged | boundary | jump)[:-1]).tolist(), table.length - 1]:
        if flagged[row]:
            end = End.BARE if terminal is None else End.TERMINAL if terminal[row] else End.TIME_LIMIT
        elif boundary[row]:
            end = End.TERMINAL if _only_success(table, success, row) else End.UNMARKED
        else:
            end = End.JUMP if jump[row] else End.UNFINISHED
        yield Span(table, start, row + 1, end)
        start = row + 1


def continues(earlier: Span, later: Span) -> bool:
    """Whether a shard picks up the episode that the one before it left unfinished."""
    before, after = earlier.table.next_observations, later.table.observations
    return (
        earlier.end is End.UNFINISHED
        and not later.table.recording.whole
        and before.keys() == after.keys() == later.table.next_observations.keys()
        and all(
            np.array_equal(source.values[earlier.stop - 1 : earlier.stop], after[key].values[:1])
            for key, source in before.items()
        )
    )


def _only_success(table: Table, success: np.ndarray | None, row: int) -> bool:
    """Whether success is the file's only word on how episodes end, and this one ends in it."""
    other_words = {"done", "terminal", "terminated", "truncated", "mask"} & table.roles.keys()
    return not other_words and success is not None and bool(success[row])


def _flags(table: Table) -> tuple[np.ndarray, np.ndarray | None]:
    """Which rows are flagged as ends, and which of them are terminals if the file has evidence of that."""
    done, loose, terminated, truncated = map(table.flag, ("done", "terminal", "terminated", "truncated"))
    if (counting := table.flag("countdown")) is not None:
        done = ~counting if done is None else done | ~counting
    if terminated is None and (done is not None or truncated is not None):
        terminated = loose  # beside another end flag, `terminals` means what it says
    mask = table.flag("mask")
    flagged = np.zeros(table.length, bool)
    for flag in (done, loose, terminated, truncated):
        flagged |= False if flag is None else flag
    # SERL writes 1 - done as the mask, which says nothing.
    serl = table.recording.per_step and mask is not None and np.array_equal(mask, ~flagged)
    if mask is not None and not serl:
        flagged |= ~mask
        terminated = ~mask if terminated is None else terminated
    if table.recording.whole and flagged[-1]:  # robomimic flags every step from the task's completion on
        flagged[np.flatnonzero(np.r_[True, ~flagged])[-1] : -1] = False

    if terminated is not None:
        return flagged, terminated
    if truncated is not None:
        return flagged, ~truncated
    if (success := table.flag("success")) is not None:
        return flagged, success
    if serl and "reward" in table.roles and np.isin(rewards := table.scalars("reward"), (0, 1)).all():
        return flagged, rewards == 1
    return flagged, None


def _jumps(table: Table) -> np.ndarray:
    """The rows whose next observation is not the following row's observation."""
    jump = np.zeros(table.length, bool)
    for key, later in table.next_observations.items():
        now = table.observations[key]
        fields = [standard_field(key, Field(source.values.shape[1:], source.values.dtype)) for source in (now, later)]
        if fields[0] != fields[1]:
            raise DatasetError(f"'{now.name}' is {fields[0]} but '{later.name}' is {fields[1]}.")
        for start, stop in chunks(later, 0, table.length - 1):
            sides = np.asarray(later.values[start:stop]), np.asarray(now.values[start + 1 : stop + 1])
            if not is_rgb(sides[0].shape[1:]) or Field.of(sides[0]) != Field.of(sides[1]):
                sides = _comparable(key, sides[0]), _comparable(key, sides[1])
            jump[start:stop] |= rows_differ(*sides)
    return jump


def _comparable(key: str, values: np.ndarray) -> np.ndarray:
    return standardise(key, values, white=1 if values.dtype.kind == "f" and values.max() <= 1 else 255)


def chunks(source: Source, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Bounds of pieces that are small enough to read at once."""
    rows = max(CHUNK_BYTES // Field(source.values.shape[1:], source.values.dtype).nbytes, 1)
    return ((first, min(first + rows, stop)) for first in range(start, stop, rows))
