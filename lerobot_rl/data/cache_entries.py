"""What the cache of imports holds, and the removal of what is no longer needed.

Only what we made is ever removed. An import is known by its name and by the lock file beside it, and is passed over
while any process has it open. Labels are kept with their datasets, and never here.
"""

import contextlib
import dataclasses
import gc
import re
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lerobot_rl import durable
from lerobot_rl.data import objects
from lerobot_rl.data.fingerprint import fingerprint, state_of, targets
from lerobot_rl.data.locate import cache_root
from lerobot_rl.errors import LeRobotRLError, StorageError, check_flag
from lerobot_rl.store.episode_store import EpisodeStore, is_labels_file

FORMAT = "lerobot_rl cache entry"
VERSION = 1
UPLOADS = "uploads"

CURRENT, OUTDATED, GONE, LEFT_OVER = "current", "outdated", "source gone", "left over"

_LOCK = re.compile(r"\.(.*-[0-9a-f]{12})\.lock", re.DOTALL)
_CHECKSUM = re.compile("[0-9a-f]{32,64}")
_OBJECT_SECONDS = 600  # for which the copy of an object may be waiting for its import


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    """An "import", a "download", the copy of an "object", or what a killed job left.

    `state` is "current", "outdated", "source gone" or "left over". An import of an earlier release has no `sources`.
    """

    path: Path
    kind: str
    state: str
    nbytes: int
    sources: tuple[Path, ...] = ()
    in_use: bool = False


class Note(NamedTuple):
    """Beside an import: the parts that it was made of, and the state of whatever else it depends on."""

    parts: list[str]
    opened: list[str]  # by a user's own reader
    state: list[str]

    @classmethod
    def of(cls, parts: Sequence[Path], opened: Collection[str], cache: Path) -> "Note":
        return cls(list(map(str, parts)), sorted(opened), [targets(parts, cache), state_of(opened)])

    @classmethod
    def beside(cls, folder: Path) -> "Note | None":
        """None if it is missing or damaged."""
        with contextlib.suppress(StorageError, KeyError):
            record = durable.read_json(_note_of(folder))
            durable.check_version(record, FORMAT, VERSION, folder)
            return cls(*(record[name] for name in cls._fields))
        return None

    def write_beside(self, folder: Path) -> None:
        durable.write_json(_note_of(folder), {"format": FORMAT, "version": VERSION} | self._asdict())

    @property
    def sources(self) -> tuple[Path, ...]:
        return tuple(map(Path, self.parts))

    def holds(self, cache: Path) -> bool:
        return self == Note.of(self.sources, self.opened, cache)


def lock_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")


def is_of_an_object(folder: Path) -> bool:
    """Whether this is the import of data that was in memory, which goes once nothing has it open."""
    note = Note.beside(folder)
    return bool(note and any(source.is_relative_to(folder.with_name(objects.FOLDER)) for source in note.sources))


def list_cache(root: durable.PathLike | None = None) -> list[CacheEntry]:
    """List what `load_dataset` keeps in its cache, apart from downloads from the Hub and derived columns.

    Each entry has its `path`, `kind`, `state`, `nbytes`, `sources` and `in_use`. The state is one of these:

    - "current": it would be used again.
    - "outdated": its source or the import's rules have changed.
    - "source gone": its source was moved, deleted or unmounted, or was data in memory. The next import may remove it.
    - "left over": a job was killed.

    Args:
        root: The folder of the cache, by default `~/.cache/lerobot_rl`.

    Example:
        ```python
        demos = lr.load_dataset({"observations": [[0.0], [0.1]], "actions": [[0.1]]}, root="cache")
        for entry in lr.list_cache("cache"):
            print(entry.kind, entry.state, entry.nbytes)
        ```
    """
    cache = cache_root(root)
    entries = _entries_in(cache)
    if not any(entry.in_use for entry in entries):
        return entries
    gc.collect()  # slow, but a buffer that is no longer referred to may still hold its folder
    return _entries_in(cache)


def _entries_in(cache: Path) -> list[CacheEntry]:
    with durable.disk_errors(f"list {cache}"):
        entries = [entry for folder in _imports(cache) for entry in _entries_of(folder)]
        used = {source.parent for entry in entries if entry.in_use for source in entry.sources}
        for folder in _by_checksum(cache / "downloads"):
            entries.append(CacheEntry(folder, "download", CURRENT, _size(folder), in_use=folder in used))
        for folder in _by_checksum(cache / objects.FOLDER):
            entries.append(CacheEntry(folder, "object", GONE, _size(folder), in_use=folder in used))
        for folder in sorted(cache.glob(f"{UPLOADS}/*--*/")):
            entries.append(CacheEntry(folder, "upload", LEFT_OVER, _size(folder), in_use=_is_held(folder)))
    return entries


def prune_cache(root: durable.PathLike | None = None, *, all: bool = False) -> list[CacheEntry]:
    """Remove the cache's entries that are not current. One that any process has open is never removed.

    Args:
        root: The folder of the cache, by default `~/.cache/lerobot_rl`.
        all: Removes the current entries too, and downloads from URLs.

    Returns:
        The removed entries, as `list_cache` describes them.

    Example:
        ```python
        lr.load_dataset({"observations": [[0.0], [0.1]], "actions": [[0.1]]}, root="cache")
        freed = sum(entry.nbytes for entry in lr.prune_cache("cache"))
        ```
    """
    check_flag("all", all)
    unwanted = [entry for entry in list_cache(root) if (all or entry.state != CURRENT) and not entry.in_use]
    return [entry for entry in unwanted if _remove(entry)]


def remove_orphans(cache: Path, but: Sequence[Path]) -> None:
    """The imports whose sources are gone, and the copies of objects `but` for these. It never fails."""
    with contextlib.suppress(OSError, LeRobotRLError):
        for folder in _imports(cache):
            note = Note.beside(folder)
            if not note:
                continue
            copies = [source for source in note.sources if source.is_relative_to(cache / objects.FOLDER)]
            is_spent = copies and time.time() - _note_of(folder).stat().st_mtime > _OBJECT_SECONDS
            if (is_spent or _is_gone(note)) and _is_untouched(folder):
                _remove_import(folder)
        needed = {source.parent for folder in _imports(cache) for source in _sources_of(folder)}
        needed |= {part.parent for part in but}
        for folder in set(_by_checksum(cache / objects.FOLDER)) - needed:
            if time.time() - folder.stat().st_mtime > _OBJECT_SECONDS:
                _remove_copy(folder)


def _imports(cache: Path) -> list[Path]:
    """Their folders, which a killed import has yet to make."""
    matches = (_LOCK.fullmatch(path.name) for path in sorted(cache.glob(".*.lock")))
    return [cache / match[1] for match in matches if match]


def _by_checksum(parent: Path) -> list[Path]:
    folders = [folder for folder in sorted(parent.glob("*/")) if _CHECKSUM.fullmatch(folder.name)]
    return [folder for folder in folders if folder.is_dir() and not folder.is_symlink()]


def _entries_of(folder: Path) -> Iterator[CacheEntry]:
    is_being_made = _is_held(lock_of(folder))
    for draft in durable.drafts_of(folder):
        yield CacheEntry(draft, "draft", LEFT_OVER, _size(draft), in_use=is_being_made)
    if _is_untouched(folder):
        in_use = is_being_made or _is_held(folder / "head")
        yield CacheEntry(folder, "import", _state(folder, in_use), _size(folder), _sources_of(folder), in_use)


def _sources_of(folder: Path) -> tuple[Path, ...]:
    note = Note.beside(folder)
    return note.sources if note else ()


def _state(folder: Path, in_use: bool) -> str:
    note = Note.beside(folder)
    if note and (_is_gone(note) or (is_of_an_object(folder) and not in_use)):
        return GONE
    with contextlib.suppress(OSError, LeRobotRLError):
        stamp = EpisodeStore.without_source(folder).metadata.get("source")
        if note and stamp == fingerprint(note.sources, folder.parent) and note.holds(folder.parent):
            return CURRENT
    return OUTDATED


def _is_gone(note: Note) -> bool:
    """One that we may not look at is not."""
    for source in note.sources:
        try:
            source.stat()
        except (FileNotFoundError, NotADirectoryError):
            return True
        except OSError:
            continue
    return False


def _is_untouched(folder: Path) -> bool:
    """Whether it is an import to which nobody has added episodes of their own."""
    if folder.is_symlink() or not folder.is_dir():
        return False
    try:
        store = EpisodeStore.without_source(folder)
        return "source" in store.metadata and (not store.link or len(store.numbers) <= len(store.link.contents))
    except StorageError:  # it is damaged
        return _note_of(folder).exists()


def _remove(entry: CacheEntry) -> bool:
    with durable.disk_errors(f"remove {entry.path}"):
        if entry.kind == "import":
            return _remove_import(entry.path)
        if entry.kind in ("download", "object"):
            _remove_copy(entry.path)
        else:
            shutil.rmtree(entry.path, ignore_errors=True)
    return True


def _remove_import(folder: Path) -> bool:
    """Unless it is open, or is being made again."""
    with _held(lock_of(folder)) as is_idle, _held(folder / "head") as is_closed:
        if not (is_idle and is_closed):
            return False
        folder.rename(durable.draft_of(folder))  # so that what a kill leaves is no buffer
        durable.remove_drafts(folder)
        _note_of(folder).unlink(missing_ok=True)
        lock_of(folder).unlink(missing_ok=True)
    return True


def _remove_copy(folder: Path) -> None:
    for file in folder.iterdir():
        if file.is_file() and not is_labels_file(file):
            file.unlink(missing_ok=True)
    lock_of(folder).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _held(path: Path) -> Iterator[bool]:
    """Yields whether its lock could be taken at once. Nobody holds one that is missing."""
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            stack.enter_context(durable.occupy(path))
        except (StorageError, OSError):
            is_free = not path.exists()
        yield is_free


def _is_held(path: Path) -> bool:
    with _held(path) as is_free:
        return not is_free


def _note_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.json")


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.lstat().st_size
    return total
