"""Sort the steps of one call by the env that they came from, and cut them where episodes end."""

import itertools
import logging
from collections.abc import Hashable, Iterator

import numpy as np
from tensordict import TensorDictBase

from lerobot_rl.spec.episode import (
    BOOKKEEPING,
    DONE,
    PER_EPISODE,
    TASK,
    TASK_INDEX,
    Columns,
    is_observation,
    rows_differ,
)
from lerobot_rl.spec.metadata import is_metadata
from lerobot_rl.store.checks import StepCheck
from lerobot_rl.upstream import has_entry, to_columns

log = logging.getLogger(__name__)

TRAJECTORY = ("collector", "traj_ids")
_MAY_BE_METADATA = frozenset({*TASK, PER_EPISODE})


def is_episode(data: TensorDictBase) -> bool:
    """Whether rows that should be envs are steps in a row: so named, or leading from one to the next to a `done`."""
    if data.ndim != 1 or len(data) < 2:
        return False
    if data.names == ["time"]:
        return True
    if has_entry(data, "collector") or (done := data.get(DONE, None)) is None or not done[-1].all():
        return False
    columns = to_columns(data, BOOKKEEPING)
    sides = [(now, columns.get(("next", *key))) for key, now in columns.items() if is_observation(key)]
    chained = all(later is not None and np.array_equal(later[:-1], now[1:]) for now, later in sides)
    return chained and any((now[1:] != now[0]).any() for now, _ in sides)  # envs in lockstep may all stand still


def by_stream(data: TensorDictBase, stream: Hashable) -> Iterator[tuple[Hashable, Columns]]:
    """Split steps by the env they came from: a collector's trajectory id if there is one, else the batch row."""
    if not data.numel() or not data.batch_size[-1]:
        return
    if data.ndim == 2 and not has_entry(data, "collector"):
        columns = to_columns(data, BOOKKEEPING)  # once, since slicing arrays is far cheaper than unbinding
        for number in range(len(data)):
            yield (stream, "env", number), {key: column[number] for key, column in columns.items()}
        return
    rows = [data] if data.ndim == 1 else data.reshape(-1, data.batch_size[-1]).unbind(0)
    for number, row in enumerate(rows):
        if (real := row.get(("collector", "mask"), None)) is not None:
            row = row[real.reshape(-1)]
        columns = to_columns(row, BOOKKEEPING)
        trajectories = row.get(TRAJECTORY, None)
        if trajectories is None:
            if len(row):
                yield (stream if data.ndim == 1 else (stream, "env", number)), columns
            continue
        ids = trajectories.reshape(-1).cpu().numpy()
        for trajectory in dict.fromkeys(ids.tolist()):
            steps = np.flatnonzero(ids == trajectory)
            yield (stream, "trajectory", trajectory), {key: column[steps] for key, column in columns.items()}


def belongs_to(name: Hashable, stream: Hashable) -> bool:
    """Whether `by_stream` may give this name to steps that are written to `stream`."""
    return name == stream or (isinstance(name, tuple) and name[:-1] in ((stream, "env"), (stream, "trajectory")))


def take_metadata(columns: Columns) -> Columns:
    """Remove the columns that are stored once for each episode, and return them."""
    taken = {key: columns[key] for key in columns if key[0] in _MAY_BE_METADATA and is_metadata(key, columns[key])}
    for key in taken:
        del columns[key]
    if TASK in taken:
        columns.pop(TASK_INDEX, None)  # of the buffer that these steps were read from
    return taken


def pieces(columns: Columns, check: StepCheck, *, together: bool = False) -> list[tuple[Columns, bool]]:
    """Split after each `done` and before each jump in the observations; and say which pieces end an episode.

    With `together`, columns that are nothing but whole episodes stay one piece.
    """
    if len(columns[DONE]) == 1:
        return [(columns, columns[DONE].item())]
    done = columns[DONE][:, 0]
    jumps = np.zeros(len(done) - 1, bool)
    for key, next_key in check.observations.items():
        jumps |= rows_differ(columns[next_key][:-1], columns[key][1:])
    if cuts := np.count_nonzero(jumps & ~done[:-1]):
        log.warning("%d next observations differ from the following observation; the episode is cut at each.", cuts)
    elif together and done[-1]:
        return [(columns, True)]
    return [
        ({key: column[start:stop] for key, column in columns.items()}, stop < len(done) or done[-1])
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(jumps | done[:-1]) + 1).tolist(), len(done)])
    ]
