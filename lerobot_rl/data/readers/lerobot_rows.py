"""An episode's rows in a LeRobotDataset. One that was written by hand may list them in the wrong file, or in none."""

import collections
import contextlib
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.data.options import Report
from lerobot_rl.data.readers.arrow import arrays_in, column_of
from lerobot_rl.data.readers.lerobot_listing import ListedEpisode, Listing
from lerobot_rl.data.readers.lerobot_partial import rows_in
from lerobot_rl.data.readers.unfinished_parquet import is_unfinished
from lerobot_rl.data.recording import flatten, naming
from lerobot_rl.errors import DatasetError, import_extra
from lerobot_rl.media.encoded import group_rows

_EPISODE = "episode_index"
_FOUND = "episodes whose rows are in another file than the metadata says"


class _DataFile(NamedTuple):
    table: Any
    arrays: dict[str, np.ndarray]
    rows: dict[int, np.ndarray]  # by episode


class EpisodeRows:
    """The file that an episode is listed in is tried first. The others are searched only if that fails."""

    def __init__(self, listing: Listing, report: Report) -> None:
        self._listing = listing
        self._report = report
        self._open = functools.lru_cache(1)(self._read)  # episodes that share a file follow one another

    def mend_listing(self) -> None:
        """List the episodes of a dataset that lists none, and give those whose file is missing the right one."""
        listing = self._listing
        if not listing.episodes and listing.needs_no_list:
            rows = [{_EPISODE: number, "length": sum(files.values())} for number, files in sorted(self._found.items())]
            listing.episodes = list(map(listing.episode, rows))
        for place, episode in enumerate(listing.episodes):
            if not episode.data.is_file() and episode.number in self._found:
                listing.episodes[place] = episode._replace(data=next(iter(self._found[episode.number])))
                self._report.count(_FOUND)

    def columns(self, episode: ListedEpisode) -> dict[str, Any]:
        """What is no plain array is converted for these rows alone, so that a fault stays in its episode."""
        file = self._open(episode.data)
        count = len(file.rows.get(episode.number, ()))
        if count != episode.length:
            file = self._elsewhere(episode, count)
        rows = file.rows.get(episode.number, np.zeros(0, np.intp))
        columns = {}
        for name in file.table.column_names:
            columns[name] = (
                file.arrays[name][rows] if name in file.arrays else column_of(name, file.table[name].take(rows))
            )
        return flatten(columns)

    def _elsewhere(self, episode: ListedEpisode, count: int) -> _DataFile:
        files = self._found.get(episode.number, {})
        if sum(files.values()) != episode.length:
            raise DatasetError(f"{episode.data.name} has {count} rows for it, but its length is {episode.length}.")
        self._report.count(_FOUND)
        if len(files) == 1:
            return self._open(*files)
        parts = [file.table.take(file.rows[episode.number]) for file in map(self._open, files)]
        return self._indexed(import_extra("pyarrow", "lerobot").concat_tables(parts, promote_options="permissive"))

    def _read(self, path: Path) -> _DataFile:
        with naming(path.name):
            return self._indexed(rows_in(path, self._listing))

    def _indexed(self, table: Any) -> _DataFile:
        arrays = arrays_in(table)
        if _EPISODE not in arrays or arrays[_EPISODE].size != len(table):
            raise DatasetError(f"it has no '{_EPISODE}'.")
        arrays = {name: _as_declared(values, self._listing.features.get(name)) for name, values in arrays.items()}
        return _DataFile(table, arrays, dict(group_rows(arrays[_EPISODE].reshape(-1))))

    @functools.cached_property
    def _found(self) -> dict[int, dict[Path, int]]:
        """For each episode, the files that have rows of it, and how many."""
        found: dict[int, dict[Path, int]] = collections.defaultdict(dict)
        for path in self._listing.data_files():
            with contextlib.suppress(DatasetError):  # which is raised if a wanted episode is listed there
                for number, rows in ({} if is_unfinished(path) else self._read(path).rows).items():
                    found[int(number)][path] = len(rows)
        return dict(found)


def _as_declared(values: np.ndarray, feature: Any) -> np.ndarray:
    """Python's lists reach Parquet as int64 whenever they hold whole numbers, be they positions or pixels."""
    declared = feature.get("dtype") if isinstance(feature, dict) else None
    if values.dtype.kind not in "iu":
        return values
    if declared in ("float32", "float64"):
        return values.astype(declared)
    fits_a_byte = declared == "uint8" and values.size and values.min() >= 0 and values.max() <= 255
    return values.astype(np.uint8) if fits_a_byte else values
