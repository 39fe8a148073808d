"""A folder whose files together make one recording: a file for each key, or for each step, with frames beside them."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers import arrow
from lerobot_rl.data.readers.numbered import EPISODE_WORDS
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.recording import (
    Recording,
    StepList,
    flatten,
    is_mapping,
    naming,
    plain,
    text_or_bytes,
)
from lerobot_rl.durable import read_json
from lerobot_rl.errors import LeRobotRLError
from lerobot_rl.spec.names import natural_order
from lerobot_rl.store.episode_store import is_labels_file

_EPISODE = re.compile(rf"(.*[\s_-])?{EPISODE_WORDS}[\s_-]?\d.*|[\d\s_:.T-]+", re.IGNORECASE)
_STEP = re.compile(r"(?:step|timestep|frame)[_-]?(\d{1,9})\.(?:pkl|pickle|npz|npy|pt|json)", re.IGNORECASE)
_FEWEST_STEPS = 5
_IMAGES = {".jpg", ".jpeg", ".png"}
_LONGEST_NOTE = 1 << 20
SUFFIXES = {".pkl", ".pickle", ".p", ".gz", ".pt", ".pth", ".npz", ".npy", ".h5", ".hdf5", ".hdf"}
_RARER_SUFFIXES = arrow.SUFFIXES | {".bz2", ".xz", ".joblib", ".zip"}  # which count in a folder that has no others


def data_files(folder: Path) -> list[Path]:
    files = [child for child in listing(folder) if child.is_file() and child.name != "stats.pth"]
    usual = [file for file in files if file.suffix.lower() in SUFFIXES]
    return usual or [file for file in files if file.suffix.lower() in _RARER_SUFFIXES]


def is_episode_name(name: str) -> bool:
    """As "episode_3", "traj12", "007" and "2024-05-01_12-00-00" are."""
    return bool(_EPISODE.fullmatch(name))


def listing(folder: Path) -> list[Path]:
    with naming(str(folder)):
        children = [child for child in folder.iterdir() if not (child.name.startswith(".") or is_labels_file(child))]
    return sorted(children, key=natural_order)


def family_of(path: Path) -> str | None:
    """What a numbered name has in common with the others of its series."""
    return re.sub(r"\d.*", "", path.stem).lower() + path.suffix.lower() if re.search(r"\d", path.stem) else None


def has_a_file_per_key(files: Collection[Path]) -> bool:
    roles = Roles(ImportOptions())
    return len(files) > 1 and any(roles.of(file.stem) == "action" for file in files)


def has_a_file_per_step(files: Collection[Path]) -> bool:
    """As step_0.pkl, step_1.pkl and so on. Snapshots of a buffer are named so too, but skip numbers."""
    matches = [_STEP.fullmatch(file.name) for file in files]
    numbers = {int(match[1]) for match in matches if match}
    return len(numbers) >= _FEWEST_STEPS and max(numbers) - min(numbers) < len(numbers)


def read(
    folder: Path, contents: dict[Path, Any], options: ImportOptions, used: Collection[Path] = ()
) -> list[Recording]:
    """From the `contents` of its data files. Those name the pictures in the inner folders that are `used`."""
    roles = Roles(options)
    files = list(contents)
    values = {file: plain(content) for file, content in contents.items()}
    families = [family_of(file) for file in files]
    series = max(filter(None, families), key=families.count, default=None)
    if families.count(series) > 1 and series and not has_a_file_per_key(files):  # a file for each step
        steps = [values.pop(file) for file, family in zip(files, families, strict=True) if family == series]
        values[folder / "steps"] = steps

    beside = _other_entries(folder, [*files, *used])
    has_frames = any(isinstance(entry, StepList) for entry in beside.values())
    tree: dict[str, Any] = {}
    for file, value in values.items():
        with naming(str(file)):
            is_named = not roles.of(file.stem).startswith("other")
            holds_keys = is_mapping(value) or (isinstance(value, list) and any(map(is_mapping, value[:1])))
            if is_named or not holds_keys or (len(values) == 1 and not has_frames):
                tree[file.stem] = value
            else:
                entries = flatten(value)
                tree |= {f"{file.stem}.{key}" if key in tree else key: entry for key, entry in entries.items()}
    return recordings_in(beside | tree, str(folder), "folder", options, whole=is_episode_name(folder.name))


def _other_entries(folder: Path, files: list[Path]) -> dict[str, Any]:
    """Folders of frames, and notes on the episode. Whatever else is there is None, so that it is listed as left out."""
    entries: dict[str, Any] = {}
    for child in sorted(set(listing(folder)) - set(files), key=natural_order):
        suffix, is_note = child.suffix.lower(), child.is_file() and child.stat().st_size < _LONGEST_NOTE
        if child.is_dir() and (frames := [file for file in listing(child) if file.suffix.lower() in _IMAGES]):
            with naming(str(child)):
                entries[child.name] = StepList(child.name, _Files(frames))
        elif is_note and suffix == ".txt":
            lines = text_or_bytes(child.read_bytes()).strip().splitlines()
            entries[child.stem] = lines[0].strip() if lines else ""
        elif is_note and suffix == ".json" and is_mapping(note := _json_in(child)):
            entries["metadata"] = entries.get("metadata", {}) | note
        else:
            entries[f"file {child.name}"] = None
    return entries


def _json_in(path: Path) -> Any:
    with contextlib.suppress(LeRobotRLError):
        return read_json(path)
    return None


class _Files:
    """The bytes of each, read when they are asked for."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, number: int) -> bytes:
        return self._paths[number].read_bytes()
