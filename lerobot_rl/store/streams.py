"""Sort the steps of one call by the env that they came from, and cut them where episodes end."""

import enum
import functools
import logging
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from tensordict import TensorDictBase

from lerobot_rl.errors import SchemaError
from lerobot_rl.spec.episode import (
    BOOKKEEPING,
    DONE,
    PER_EPISODE,
    TASK,
    TASK_INDEX,
    Columns,
    Key,
    is_observation,
    rows_differ,
)
from lerobot_rl.spec.metadata import EpisodeMetadata, is_metadata, metadata_for_each
from lerobot_rl.upstream import has_entry, to_columns

log = logging.getLogger(__name__)

TRAJECTORY = ("collector", "traj_ids")
MASK = ("collector", "mask")
_MAY_BE_METADATA = frozenset({*TASK, PER_EPISODE})


class Naming(enum.IntEnum):
    """What tells the envs of a stream apart."""

    ALONE = 0
    BY_ROW = 1
    BY_TRAJECTORY = 2


class Steps(NamedTuple):
    """The steps of one call, env after env, and each env's in the order of time."""

    columns: Columns
    stream: Hashable
    naming: Naming
    ids: np.ndarray  # of each env: its row in the batch, or its trajectory's id
    counts: np.ndarray  # of each env's steps, at least one

    @classmethod
    def of_one_env(cls, columns: Columns, stream: Hashable, count: int) -> "Steps":
        return cls(columns, stream, Naming.ALONE, *_rows_and_counts(1, count))


class Pieces(NamedTuple):
    """Runs of rows of `Steps`, each within one episode."""

    envs: np.ndarray  # places in `Steps.ids`
    starts: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray  # whether its episode ends with it
    is_first: np.ndarray  # of its env's in this call

    def where(self, chosen: np.ndarray) -> "Pieces":
        if np.count_nonzero(chosen) == len(chosen):
            return self
        return Pieces(*(part[chosen] for part in self))


def is_episode(data: TensorDictBase) -> bool:
    """Whether rows that should be envs are steps in a row: so named, or leading from one to the next to a `done`."""
    if data.ndim != 1 or len(data) < 2:
        return False
    if data.names == ["time"]:
        return True
    done = data.get(DONE, None)
    if has_entry(data, "collector") or done is None or not done[-1].all():
        return False
    columns = to_columns(data, BOOKKEEPING)
    sides = [(now, columns.get(("next", *key))) for key, now in columns.items() if is_observation(key)]
    chained = all(later is not None and np.array_equal(later[:-1], now[1:]) for now, later in sides)
    return chained and any((now[1:] != now[0]).any() for now, _ in sides)  # envs in lockstep may all stand still


def by_env(data: TensorDictBase, stream: Hashable, *, has_time: bool) -> Steps | None:
    """Envs are told apart by a collector's trajectory ids if there are any, else by their rows. None without a step."""
    shape = data.batch_size
    total = shape.numel()
    if not total:
        return None
    columns = to_columns(data, BOOKKEEPING, add_time=not shape)
    if len(shape) > 1:
        columns = {key: column.reshape(total, *column.shape[len(shape) :]) for key, column in columns.items()}

    length = shape[-1] if has_time else 1
    if len(shape) == has_time:
        steps = Steps.of_one_env(columns, stream, length)
    else:
        steps = Steps(columns, stream, Naming.BY_ROW, *_rows_and_counts(total // length, length))
    return _as_collected(steps, data, total) if has_entry(data, "collector") else steps


@functools.lru_cache(maxsize=16)
def _rows_and_counts(envs: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Shared between calls, so nobody may change them."""
    return np.arange(envs), np.full(envs, length)


def _as_collected(steps: Steps, data: TensorDictBase, total: int) -> Steps | None:
    """Without the rows that the collector's mask rules out, and by its trajectories."""
    mask = _one_for_each(data, MASK, total)
    trajectories = _one_for_each(data, TRAJECTORY, total)
    if mask is not None and mask.dtype != bool:
        raise SchemaError(f"'collector.mask' is {mask.dtype} but must be bool.")
    rows = np.arange(total) if mask is None else np.flatnonzero(mask)
    if not len(rows):
        return None

    if trajectories is None:
        counts = np.bincount(rows // steps.counts[0])
        ids = np.flatnonzero(counts)
        steps = steps._replace(ids=ids, counts=counts[ids])
    else:
        ids, firsts, places, counts = np.unique(trajectories[rows], True, True, True)
        order = np.argsort(firsts)
        rows = rows[np.argsort(firsts[places], kind="stable")]
        steps = steps._replace(naming=Naming.BY_TRAJECTORY, ids=ids[order], counts=counts[order])

    if np.array_equal(rows, np.arange(total)):
        return steps
    return steps._replace(columns={key: column[rows] for key, column in steps.columns.items()})


def _one_for_each(data: TensorDictBase, key: Key, total: int) -> np.ndarray | None:
    values = data.get(key, None)
    if values is None:
        return None
    if values.numel() != total:
        raise SchemaError(f"'{'.'.join(key)}' is {list(values.shape)} but must have one value for each step.")
    return values.numpy(force=True).reshape(-1)


def take_metadata(columns: Columns) -> Columns:
    """Remove the columns that are stored once for each episode, and return them."""
    taken = {key: columns[key] for key in columns if key[0] in _MAY_BE_METADATA and is_metadata(key, columns[key])}
    for key in taken:
        del columns[key]
    if TASK in taken:
        columns.pop(TASK_INDEX, None)  # of the buffer that these steps were read from
    return taken


def metadata_of(pieces: Pieces, once: Columns, for_all: EpisodeMetadata) -> list[EpisodeMetadata]:
    """For each piece of a call, what the columns that are given `once` hold for it, and then `for_all`."""
    if not once:
        return [for_all] * len(pieces.starts)
    is_last = np.zeros(len(next(iter(once.values()))), bool)
    is_last[pieces.starts - 1] = True
    return metadata_for_each(once, is_last, for_all)


def split(steps: Steps, observations: dict[Key, Key], unusable: np.ndarray | None) -> Pieces:
    """Split between envs, after each `done`, and before each jump in the `observations`.

    The `unusable` rows, each of which ends an episode, are left out.
    """
    columns = steps.columns
    done = columns[DONE][:, 0]
    if len(done) == len(steps.counts):
        envs, _ = _rows_and_counts(len(done), 1)
        pieces = Pieces(envs, envs, steps.counts, done, steps.counts.astype(bool))
    else:
        env_stops = steps.counts.cumsum()
        leaves_env = np.zeros(len(done), bool)
        leaves_env[env_stops - 1] = True
        is_last = done | leaves_env
        jumps = np.zeros(len(done), bool)
        for key, next_key in observations.items():
            jumps[:-1] |= rows_differ(columns[next_key][:-1], columns[key][1:])
        jumps[is_last] = False
        cuts = np.count_nonzero(jumps)
        if cuts:
            log.warning("%d next observations differ from the following observation; the episode is cut at each.", cuts)
        (lasts,) = (is_last | jumps).nonzero()
        starts = np.concatenate([[0], lasts[:-1] + 1])
        envs = env_stops.searchsorted(lasts, "right")
        pieces = Pieces(envs, starts, lasts + 1 - starts, (done | jumps)[lasts], leaves_env[starts - 1])
    if unusable is None:
        return pieces
    return pieces._replace(lengths=pieces.lengths - unusable[pieces.starts + pieces.lengths - 1])


def spread(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, end to end."""
    stops = np.cumsum(lengths)
    return np.arange(lengths.sum()) + np.repeat(starts - (stops - lengths), lengths)
