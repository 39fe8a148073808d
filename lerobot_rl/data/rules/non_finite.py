"""Episodes with a NaN or an infinity. A buffer cannot hold those, so a cache has zeros there, and lists the episodes.

That lets a person look at such a dataset and drop them. Until they have, nothing loads or exports it.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lerobot_rl.data.rules.ends import chunks
from lerobot_rl.data.rules.spans import EpisodeBounds
from lerobot_rl.data.rules.table import Table
from lerobot_rl.errors import DatasetError, number_ranges
from lerobot_rl.spec.episode import (
    ACTION,
    REWARD,
    Columns,
    Key,
    first_non_finite,
    is_next_observation,
    is_observation,
)
from lerobot_rl.store.episode_store import EpisodeStore

NON_FINITE = "non_finite"
"""In a cache's metadata: by the source's number, each such episode's `stored_as`, `step`, `why` and `source`."""


class Fault(NamedTuple):
    step: int
    name: str  # the file's own
    is_cell: bool = False  # of a table, where an empty one is read as NaN

    def describe(self) -> str:
        return f"'{self.name}' is {'empty or ' * self.is_cell}not finite at step {self.step}"


def zero_non_finite(spans: EpisodeBounds, columns: Columns, counts: np.ndarray, cameras: set[str]) -> dict[int, Fault]:
    """Replaces the columns that have any. Returns each episode's first fault, by its place among the `counts`."""
    table = spans.table
    starts = np.cumsum(counts) - counts
    faults = dict(_faults_in_frames(spans, counts, cameras))
    for key, column in columns.items():
        is_shared = is_next_observation(key) and not table.next_observations and len(spans) == 1 and not faults
        if first_non_finite(column[-1:] if is_shared else column) is None:  # its other rows were tested as observations
            continue
        is_finite = np.isfinite(column)
        columns[key] = np.where(is_finite, column, column.dtype.type(0))
        rows = np.flatnonzero(~is_finite.reshape(len(column), -1).all(axis=1))
        places, firsts = np.unique(starts.searchsorted(rows, "right") - 1, return_index=True)
        steps = rows[firsts] - starts[places]
        if is_next_observation(key) and not table.next_observations:
            steps += 1
        for place, step, row in zip(places.tolist(), steps.tolist(), rows[firsts].tolist(), strict=True):
            if place not in faults or step < faults[place].step:
                faults[place] = Fault(
                    step,
                    _dimension_name(table, _name_in_file(table, key), is_finite[row]),
                    table.recording.keys is not None,
                )
    return faults


def _faults_in_frames(spans: EpisodeBounds, counts: np.ndarray, cameras: set[str]) -> Iterator[tuple[int, Fault]]:
    """Frames become bytes as they are read, which may be much later, so these cameras are searched in the file."""
    table = spans.table
    for source in (*table.observations.values(), *table.next_observations.values()):
        if source.name not in cameras:
            continue
        starts = spans.starts
        stops = starts + counts
        if not table.next_observations:
            starts = table.observation_rows(spans.starts)
            stops = starts + counts + (spans.has_final | (counts < spans.stops - spans.starts))
        for place, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            for first, end in chunks(source, start, stop):
                row = first_non_finite(np.asarray(source.values[first:end]))
                if row is not None:
                    yield place, Fault(first + row - start, source.name)
                    break


def _dimension_name(table: Table, name: str, is_finite: np.ndarray) -> str:
    """In a vector that was joined from a table's columns, the first column at fault."""
    data_spec = table.recording.data_spec
    labels = data_spec.names.get(name, ()) if data_spec and table.recording.keys is not None else ()
    return labels[int(is_finite.argmin())] if len(labels) == is_finite.size else name


def _name_in_file(table: Table, key: Key) -> str:
    if is_next_observation(key):
        return (table.next_observations or table.observations)[key[-1]].name
    if is_observation(key):
        return table.observations[key[-1]].name
    roles = {ACTION: "action", REWARD: "reward"}
    return table.roles[roles[key]].name if key in roles else table.extras[key].name


def refusal(episodes: Mapping[int, Mapping]) -> DatasetError:
    """For entries of `NON_FINITE`."""
    number = min(episodes)
    first = episodes[number]
    others = f" Episodes {number_ranges(episodes)} all have such values." if len(episodes) > 1 else ""
    return DatasetError(
        f"{first['source']}: {first['why']} of episode {number}.{others} Leave such episodes out with drop=, or drop "
        "them for good with `lerobot-rl view` or `lerobot-rl edit`."
    )


def zeroed_episodes(store: EpisodeStore) -> tuple[int, ...]:
    """By their stored numbers."""
    return tuple(entry["stored_as"] for entry in store.metadata.get(NON_FINITE, {}).values())


def refuse_non_finite(store: EpisodeStore) -> None:
    """Unless all such episodes are dropped."""
    listed = store.metadata.get(NON_FINITE, {})
    dropped = {number for number, edit in store.edits.items() if edit.dropped} if listed else set()
    kept = {int(number): entry for number, entry in listed.items() if entry["stored_as"] not in dropped}
    if kept:
        raise refusal(kept)
