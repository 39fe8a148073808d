"""Which reader a path needs. Files are told apart by their contents, and folders by what is in them."""

import collections
import dataclasses
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.parts import data_files, parts_of
from lerobot_rl.data.readers import arrow, buffers, folders, foreign, hdf5, lerobot, memmap, pickles, zarr
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import NoStepsError, Recording, check_is_data, flatten, naming, shape_of
from lerobot_rl.data.rules.importer import Importer
from lerobot_rl.data.rules.table import lacks
from lerobot_rl.errors import DatasetError
from lerobot_rl.store.folder import MANIFEST
from lerobot_rl.store.labels.imports import SourceEdits

Read = Callable[[Path], Iterable[Mapping[str, Any]]]

_registered: dict[str, tuple[Callable[[Path], bool], Read]] = {}


def register_reader(name: str, matches: str | Callable[[Path], bool], read: Read) -> None:
    """Teach `load_dataset` a format. `matches` is a suffix such as ".csv", or a test of a file or folder.

    `read(path)` yields one dict of arrays per episode, in any spelling that a pickle could have, and may be called
    more than once. The name is part of the cache's key: change it when the reader changes.
    """
    _registered.pop(name, None)
    test = (lambda path: path.name.lower().endswith(matches.lower())) if isinstance(matches, str) else matches
    _registered[name] = test, read


def registered_reader(path: Path) -> str | None:
    return next((name for name, (matches, _) in reversed(_registered.items()) if matches(path)), None)


def is_buffer(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def find_parts(source: str | os.PathLike[str]) -> list[Path]:
    """The files or dataset folders that a path or glob stands for, in order."""
    return parts_of(source, registered_reader)


def read_episodes(parts: Sequence[Path], options: ImportOptions, *, lenient: bool = False) -> Importer:
    """The episodes of all parts, one after another, as they have been edited."""
    report, passes = Report(), 0
    loaded: dict[Path, Iterable[Recording]] = {}
    strays = _Strays(parts, options)

    def recordings() -> Iterator[Recording]:
        nonlocal passes
        passes += 1
        notes = report if passes == 1 else Report()
        # Episodes keep their own numbers unless several parts are merged, where those would clash.
        own_options = options if len(parts) == 1 else dataclasses.replace(options, episodes=None, drop=None)
        for part in parts:
            found = loaded.get(part) or strays.read(part, own_options, notes)
            if isinstance(found, buffers.BufferRecordings) or (isinstance(found, list) and len(parts) == 1):
                loaded[part] = found  # so that a second pass does not verify or unpickle it again
            notes.count("files with no steps", found == [] and part not in strays.found)
            for recording in found:
                if len(parts) > 1:
                    notes.expected_steps = None  # a reader knows only its own
                yield recording if len(parts) == 1 else dataclasses.replace(recording, number=None)
        if len(strays.found) == len(parts):
            raise next(iter(strays.found.values()))
        notes.other_files = [part.name for part in strays.found]

    importer = Importer(recordings, options, report, lenient=lenient)
    importer.edits = SourceEdits(parts)
    return importer


class _Strays:
    """The parts that lie beside a dataset's files but hold something else, such as statistics or weights.

    One of a numbered series is never taken for such, and nor is one with observations unless there is a series.
    """

    def __init__(self, parts: Sequence[Path], options: ImportOptions) -> None:
        families = collections.Counter(map(folders.family_of, parts))
        series = {family for family, count in families.items() if family and count > 1}
        suspects = [
            part for part in parts if folders.family_of(part) not in series and not folders.is_episode_name(part.stem)
        ]
        self._suspects = set(suspects) if len(parts) > 1 else set()
        self._signs = ("action",) if len(suspects) < len(parts) else ("action", "now", "loose now")
        self._roles = Roles(options)
        self.found: dict[Path, DatasetError] = {}

    def read(self, part: Path, options: ImportOptions, report: Report) -> Iterable[Recording]:
        if part not in self._suspects:
            return _read(part, options, report)
        try:
            found = [] if part in self.found else _read(part, options, report)
        except NoStepsError as error:
            self.found[part] = error
            return []
        if isinstance(found, list) and found and not any(map(self._has_steps, found)):
            self.found[part] = DatasetError(f"{found[0].source}: {lacks('action', found[0])}")
            return []
        return found

    def _has_steps(self, recording: Recording) -> bool:
        return any(self._roles.of(name) in self._signs and shape_of(c) for name, c in recording.columns.items())


def _read(path: Path, options: ImportOptions, report: Report) -> Iterable[Recording]:
    if name := registered_reader(path):
        episodes = enumerate(_registered[name][1](path))
        return (Recording(f"{path}, episode {number}", name, flatten(data), whole=True) for number, data in episodes)
    if path.is_dir():
        return _read_folder(path, options, report)
    with naming(str(path)):
        start = check_is_data(path)
    if start.startswith(hdf5.MAGIC):
        return hdf5.read(path, options)
    if start.startswith(arrow.MAGICS):
        return arrow.read(path, options)
    return zarr.read(path, options) if _is_zipped_zarr(path, start) else pickles.read(path, options)


def _read_folder(path: Path, options: ImportOptions, report: Report) -> Iterable[Recording]:
    if is_buffer(path):
        return buffers.BufferRecordings(path, options)
    if (path / "meta/info.json").is_file():
        return lerobot.read(path, options, report)
    foreign.check_no_pointers(path)
    if memmap.is_memmap(path):
        return memmap.read(path, options)
    if any((path / name).is_file() for name in zarr.MARKERS):
        return zarr.read(path, options)
    if arrow.is_minari(path):
        return arrow.read_minari(path, options)
    if not (files := data_files(path)):
        raise DatasetError(
            f"{path} holds no dataset file, unlike the folders beside it. Remove it, or name them by a glob."
        )
    return folders.read(path, files, _load, options)


def _load(path: Path) -> Any:
    with naming(str(path)):
        start = check_is_data(path)
        if start.startswith(arrow.MAGICS):
            return arrow.columns_of(arrow.read_table(path))
    return hdf5.load(path) if start.startswith(hdf5.MAGIC) else pickles.load(path)[1]


def _is_zipped_zarr(path: Path, start: bytes) -> bool:
    if not start.startswith(pickles.ZIP):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return zarr.root_in(archive) is not None
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):  # which the reader of other zips words
        return False
