"""The readers, and which of them a path needs. Files are told apart by their contents, folders by what is in them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from lerobot_rl.config.registry import Registry
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers import (
    arrow,
    buffers,
    folders,
    foreign,
    hdf5,
    lerobot,
    memmap,
    pickles,
    rlds,
    ros,
    ros_files,
    table_files,
    zarr,
)
from lerobot_rl.data.readers.custom import CustomReader, Metadata
from lerobot_rl.data.readers.neighbours import with_neighbours
from lerobot_rl.data.recording import Recording, check_is_data, naming
from lerobot_rl.errors import DatasetError
from lerobot_rl.store.episode_store import EpisodeStore

Matches = Callable[[Path], bool]
Read = Callable[[Path, ImportOptions, Report], Iterable[Recording]]


@dataclasses.dataclass(frozen=True)
class Reader:
    matches: "Matches | _ByContent"
    read: Read


@dataclasses.dataclass(frozen=True)
class _ByContent:
    """A test of a file by its path and its first bytes, which `_last_match` reads once for all such tests."""

    test: Callable[[Path, bytes], bool]


def register_reader(
    name: str,
    matches: str | Matches,
    read: Callable[[Path], Iterable[Mapping[str, Any]]],
    *,
    metadata: Metadata | None = None,
) -> None:
    """Teach `load_dataset` to read a format. Your readers are tried before the built-in ones, the latest first.

    Args:
        name: Is part of the cache's key, so change it when the reader changes.
        matches: A suffix such as ".log", or a function that tests the path of a file or folder.
        read: `read(path)` yields a dict of arrays for each episode, with any keys that a pickle could have. It may be
            called more than once. In a folder, it must skip the file `lerobot_rl.labels`.
        metadata: A dict, or a function from the path to one, with any of `fps`, `robot`, `names` and `units`. The last
            two are dicts by the episodes' own keys, with an entry for each dimension; one unit may stand for all.

    Example:
        ```python
        import numpy as np

        def read_run(path):
            table = np.loadtxt(path)
            yield {"observations": table[:, :2], "actions": table[:, 2:]}

        lr.register_reader("lab run", ".labrun", read_run, metadata={"fps": 30, "units": {"actions": "degrees"}})
        np.savetxt("first.labrun", np.arange(12).reshape(4, 3))
        demos = lr.load_dataset("first.labrun")
        ```
    """
    test = _has_suffix(matches) if isinstance(matches, str) else matches
    READERS.register(name, Reader(test, CustomReader(name, read, metadata)))


def read(path: Path, options: ImportOptions, report: Report) -> Iterable[Recording]:
    """With the reader that was registered last, of those that match."""
    reader = _last_match(path, READERS)
    if options.split is not None and not rlds.is_rlds(path):
        raise DatasetError(f"{path} is not an RLDS dataset, so split= does not apply. Name the split's own files.")
    if reader is None:
        return _read_file_per_key(path, options)
    return with_neighbours(path, reader.read(path, options, report), options, report)


def is_dataset(path: Path) -> bool:
    return _last_match(path, READERS) is not None


def custom_reader(path: Path) -> CustomReader | None:
    """The user's own reader of a path, if it has one."""
    reader = _last_match(path, [name for name in READERS if name not in READERS.built_in])
    return reader.read if reader and isinstance(reader.read, CustomReader) else None


def is_buffer(path: Path) -> bool:
    return EpisodeStore(path).exists()


def is_read_as_buffer(path: Path) -> bool:
    return is_buffer(path) and not custom_reader(path)


def _last_match(path: Path, names: Iterable[str]) -> Reader | None:
    start = None
    for reader in reversed([READERS[name] for name in names]):
        if not isinstance(reader.matches, _ByContent):
            is_match = reader.matches(path)
        else:
            if start is None:
                start = _first_bytes(path) if path.is_file() else b""
            is_match = bool(start) and reader.matches.test(path, start)
        if is_match:
            return reader
    return None


def _has_suffix(suffix: str) -> Matches:
    return lambda path: path.name.lower().endswith(suffix.lower())


def _file_reader(matches: Callable[[Path, bytes], bool], read: Callable[..., Iterable[Recording]]) -> Reader:
    return Reader(_ByContent(matches), lambda path, options, report: read(path, options))


def _folder_reader(matches: Matches, read: Callable[..., Iterable[Recording]]) -> Reader:
    def read_whole_folder(path: Path, options: ImportOptions, report: Report) -> Iterable[Recording]:
        foreign.check_no_pointers(path)
        return read(path, options)

    return Reader(lambda path: path.is_dir() and matches(path), read_whole_folder)


def _first_bytes(path: Path) -> bytes:
    with naming(str(path)):
        return check_is_data(path)


def _read_file_per_key(path: Path, options: ImportOptions) -> Iterable[Recording]:
    foreign.check_no_pointers(path)
    files = folders.data_files(path)
    if not files and not table_files.text_files(path):
        raise DatasetError(
            f"{path} holds no dataset file, unlike the folders beside it. Remove it, or name them by a glob."
        )
    return table_files.read_folder(path, {file: _load(file) for file in files}, options)


def _load(path: Path) -> Any:
    start = _first_bytes(path)
    if start.startswith(arrow.MAGICS):
        with naming(str(path)):
            return arrow.columns_of(arrow.read_table(path))
    return hdf5.load(path) if start.startswith(hdf5.MAGIC) else pickles.load(path)[1]


READERS: Registry[Reader] = Registry(
    "reader",
    {
        "pickle or NumPy file": _file_reader(lambda path, start: True, pickles.read),
        "CSV or JSON file": _file_reader(table_files.holds_text, table_files.read_text),
        "zarr zip": _file_reader(lambda path, start: start.startswith(pickles.ZIP) and zarr.is_zip(path), zarr.read),
        "Arrow or Parquet file": _file_reader(
            lambda path, start: start.startswith(arrow.MAGICS), table_files.read_arrow
        ),
        "HDF5 file": _file_reader(lambda path, start: start.startswith(hdf5.MAGIC), hdf5.read),
        "ROS bag or MCAP file": _file_reader(lambda path, start: start.startswith(ros_files.MAGICS), ros.read),
        "ROS 2 bag folder": _folder_reader(ros_files.is_folder, ros.read),
        "RLDS": Reader(rlds.is_rlds, rlds.read),
        "Minari folder": _folder_reader(arrow.is_minari, arrow.read_minari),
        "zarr folder": _folder_reader(zarr.is_folder, zarr.read),
        "memmap folder": _folder_reader(memmap.is_memmap, memmap.read),
        "LeRobotDataset folder": Reader(lambda path: (path / "meta/info.json").is_file(), lerobot.read),
        "buffer folder": Reader(is_buffer, lambda path, options, report: buffers.BufferRecordings(path, options)),
    },
)
