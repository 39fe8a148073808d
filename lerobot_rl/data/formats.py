"""Which reader a path needs. Files are told apart by their contents, and folders by what is in them."""

import dataclasses
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lerobot_rl.data.limits import MAX_NESTING
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers import buffers, hdf5, lerobot, memmap, pickles
from lerobot_rl.data.recording import Recording, check_is_data, flatten, natural_order
from lerobot_rl.data.rules.importer import Importer, naming
from lerobot_rl.errors import DatasetError
from lerobot_rl.replay.disk.folder import MANIFEST
from lerobot_rl.replay.labels.imports import SourceEdits

SUFFIXES = {".pkl", ".pickle", ".p", ".gz", ".pt", ".pth", ".npz", ".npy", ".h5", ".hdf5", ".hdf"}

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
    path = Path(source).expanduser().absolute()
    if path.exists():
        return _expand(path, 0)
    matches = sorted(glob.glob(os.fspath(Path(source).expanduser()), recursive=True), key=natural_order)  # noqa: PTH207
    if not matches:
        raise DatasetError(f"{path} does not exist." if not glob.has_magic(str(source)) else f"Nothing matches {path}.")
    return list(dict.fromkeys(part for match in matches for part in _expand(Path(match).absolute(), 0)))


def _expand(path: Path, depth: int) -> list[Path]:
    markers = (MANIFEST, "meta/info.json")
    if (
        path.is_file()
        or registered_reader(path)
        or any((path / name).is_file() for name in markers)
        or _is_memmap(path)
    ):
        return [path]
    if (path / "data_dict.pth").is_file():  # its neighbours hold statistics
        return [path / "data_dict.pth"]
    if (path / "metadata.json").is_file() and (any(path.glob("*/*.arrow")) or any(path.glob("*/*.parquet"))):
        raise DatasetError(
            f"{path} is a Minari dataset in the arrow or parquet format, which is not read. "
            "Save it again from minari with data_format='hdf5'."
        )
    with naming(str(path)):
        children = sorted((child for child in path.iterdir() if not child.name.startswith(".")), key=natural_order)
    files = [c for c in children if c.is_file() and (c.suffix.lower() in SUFFIXES or registered_reader(c))]
    if files := [file for file in files if file.name != "stats.pth"]:
        return files
    folders = [child for child in children if child.is_dir()]
    if len(folders) == 1 and depth < MAX_NESTING:
        return _expand(folders[0], depth + 1)
    hint = f" Name one of its folders: {', '.join(folder.name for folder in folders[:10])}." if folders else ""
    raise DatasetError(f"{path} holds no dataset file of a known kind.{hint}")


def _is_memmap(path: Path) -> bool:
    return (path / "meta.json").is_file() and any(path.glob("*.memmap"))


def read_episodes(parts: Sequence[Path], options: ImportOptions, *, lenient: bool = False) -> Importer:
    """The episodes of all parts, one after another, as they have been edited."""
    report, passes = Report(), 0
    loaded: dict[Path, Iterable[Recording]] = {}

    def recordings() -> Iterator[Recording]:
        nonlocal passes
        passes += 1
        notes = report if passes == 1 else Report()
        # Episodes keep their own numbers unless several parts are merged, where those would clash.
        own_options = options if len(parts) == 1 else dataclasses.replace(options, episodes=None, drop=None)
        for part in parts:
            found = loaded.get(part) or _read(part, own_options, notes)
            if isinstance(found, buffers.BufferRecordings) or (isinstance(found, list) and len(parts) == 1):
                loaded[part] = found  # so that a second pass does not verify or unpickle it again
            notes.count("files with no steps", found == [])
            for recording in found:
                if len(parts) > 1:
                    notes.expected_steps = None  # a reader knows only its own
                yield recording if len(parts) == 1 else dataclasses.replace(recording, number=None)

    importer = Importer(recordings, options, report, lenient=lenient)
    importer.edits = SourceEdits(parts)
    return importer


def _read(path: Path, options: ImportOptions, report: Report) -> Iterable[Recording]:
    if name := registered_reader(path):
        episodes = enumerate(_registered[name][1](path))
        return (Recording(f"{path}, episode {number}", name, flatten(data), whole=True) for number, data in episodes)
    if is_buffer(path):
        return buffers.BufferRecordings(path, options)
    if path.is_dir():
        return memmap.read(path, options) if _is_memmap(path) else lerobot.read(path, options, report)
    with naming(str(path)):
        start = check_is_data(path)
    return hdf5.read(path, options) if start.startswith(hdf5.MAGIC) else pickles.read(path, options)
