"""The files and folders that a path or a glob stands for, each of which one reader takes."""

import contextlib
import glob
import logging
import os
from collections.abc import Callable
from pathlib import Path

from lerobot_rl.data.limits import MAX_NESTING
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers import folders, foreign, lerobot_v1, ros_files, table_files
from lerobot_rl.data.readers.registry import custom_reader, is_dataset
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.names import natural_order
from lerobot_rl.store.episode_store import is_labels_file

log = logging.getLogger(__name__)

_MOST_PEEKS = 20

DataFiles = Callable[[Path], list[Path]]
"""Lists the files of a folder that count."""


def find_parts(source: str | os.PathLike[str]) -> list[Path]:
    """In order."""
    path = Path(source).expanduser().absolute()
    if is_labels_file(path) and path.is_file():
        raise DatasetError(f"{path} holds the labels of a dataset. Name the dataset itself.")
    if path.exists():
        return _parts_of(path)
    matches = sorted(glob.glob(os.fspath(Path(source).expanduser()), recursive=True), key=natural_order)  # noqa: PTH207
    matches = [match for match in matches if not is_labels_file(Path(match))]
    if not matches:
        raise DatasetError(f"{path} does not exist." if not glob.has_magic(str(source)) else f"Nothing matches {path}.")
    return list(dict.fromkeys(part for match in matches for part in _parts_of(Path(match).absolute())))


def _parts_of(path: Path) -> list[Path]:
    """Bags count only where there are no arrays, and text only where there is neither, since it may be their notes."""
    for data_files in (folders.data_files, _bag_files):
        try:
            parts = _expand(path, 0, data_files)
        except DatasetError:
            continue
        if parts != [path]:
            _check_no_other_steps(path, parts)
        return parts
    return _expand(path, 0, table_files.text_files)


def _check_no_other_steps(folder: Path, parts: list[Path]) -> None:
    """Tables of steps beside arrays or bags may be further episodes, copies of those, or the only data."""
    names = set(parts)
    tables = [file for file in table_files.text_files(folder) if file not in names]
    tables = [file for file in tables[:_MOST_PEEKS] if table_files.seems_to_hold_steps(file)]
    if not tables:
        return
    stems = {part.stem for part in parts}
    others = [file for file in tables if file.stem not in stems]
    pattern = folder / f"*{(others or tables)[0].suffix}"
    if others:
        raise DatasetError(
            f"{folder} holds tables of steps, such as {others[0].name}, beside {parts[0].name}. Name those that are "
            f"the data, as in '{pattern}', or give a list of both."
        )
    log.warning("%s: tables that are named as its other files are taken for copies. '%s' reads them.", folder, pattern)


def _bag_files(folder: Path) -> list[Path]:
    return [
        child for child in folders.listing(folder) if child.suffix.lower() in ros_files.SUFFIXES and child.is_file()
    ]


def _expand(path: Path, depth: int, data_files: DataFiles, *, is_episode: bool = False) -> list[Path]:
    if path.is_file() or is_dataset(path):
        return [path]
    if (path / "data_dict.pth").is_file():  # its neighbours hold statistics
        return [path / "data_dict.pth"]
    path = lerobot_v1.folder_of_tables(path) or path
    children = folders.listing(path)
    known = data_files(path)
    custom = [child for child in children if child.is_file() and custom_reader(child)]
    if known and not custom and data_files is not _bag_files and (is_episode or _is_one_recording(path, known)):
        return [path]
    if custom:
        known = [file for file in known if file.suffix.lower() in folders.SUFFIXES]
    files = sorted({*known, *custom}, key=natural_order)

    inner = [child for child in children if child.is_dir()] if depth < MAX_NESTING else []
    episodes = [folder for folder in inner if folders.is_episode_name(folder.name)]
    if parts := _of_series(episodes, depth, data_files, are_episodes=len(episodes) > 1 or bool(files)):
        return files + parts if _outweigh(parts, files) else files
    if files and data_files is table_files.text_files and not any(map(folders.family_of, files)):
        return files + _series_within(inner, depth)  # the files may be an index of those
    if files:
        return files
    if len(inner) == 1:
        return _expand(inner[0], depth + 1, data_files)
    if bags := list(filter(ros_files.is_folder, inner)):
        return bags
    stores = [folder for folder in inner if folder.suffix == ".zarr"]
    families = {folders.family_of(folder) for folder in inner}
    series = inner if len(families) == 1 and None not in families else stores if len(stores) == 1 else []
    if parts := _of_series(series, depth, data_files, are_episodes=False):
        return parts
    foreign.check_no_pointers(path)
    hint = f" Name one of its folders: {', '.join(folder.name for folder in inner[:10])}." if inner else ""
    raise DatasetError(f"{path} holds no dataset file of a known kind.{hint}")


def _is_one_recording(folder: Path, files: list[Path]) -> bool:
    """With a file for each step, or for each key. Beside observations.npy, the actions may be a table."""
    if folders.has_a_file_per_step(files):
        return True
    roles = Roles(ImportOptions())
    if any(roles.of(file.stem) in ("now", "loose now") for file in files[:_MOST_PEEKS]):
        files = list({*files, *table_files.text_files(folder)})
    return folders.has_a_file_per_key(files)


def _series_within(inner: list[Path], depth: int) -> list[Path]:
    """The numbered tables in a folder such as "episodes"."""
    named = [folder for folder in inner if folder.name.lower() in ("data", "demos", "episodes", "trajectories")]
    return [part for part in _of_series(named, depth, table_files.text_files, are_episodes=False) if part not in named]


def _of_series(series: list[Path], depth: int, data_files: DataFiles, *, are_episodes: bool) -> list[Path]:
    """The parts of numbered folders. If some have data, one that has none is a part too, and is refused when read."""
    found: dict[Path, list[Path]] = {}
    for folder in series:
        with contextlib.suppress(DatasetError):
            found[folder] = _expand(folder, depth + 1, data_files, is_episode=are_episodes)
    return [part for folder in series for part in found.get(folder, [folder])] if found else []


def _outweigh(episodes: list[Path], files: list[Path]) -> bool:
    """Beside a series of files, or beside one file alone, a single numbered folder is something else, such as a log."""
    return not files or (len(episodes) > 1 and sum(folders.family_of(file) is not None for file in files) < 2)
