"""Files and folders that appear whole or not at all, even across a power loss."""

import contextlib
import errno
import fcntl
import glob
import json
import os
import shlex
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lerobot_rl.errors import ConfigError, StorageError

PathLike = str | os.PathLike[str]

_LARGE_JOB_BYTES = 100_000_000

unsynced: set[Path] = set()
"""Temporary folders, in which nothing has to outlast a power loss."""


@contextlib.contextmanager
def disk_errors(action: str) -> Iterator[None]:
    """Report a full disk, a missing permission and the like as "Cannot <action>: <cause>"."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot {action}: {error.strerror or error}.") from error


def repair_advice(root: Path) -> str:
    """The sentence that ends each error about a damaged buffer."""
    return f"`lerobot-rl repair {shlex.quote(str(root))} DESTINATION` copies its sound episodes to a new folder."


def check_room(place: Path, needed: int, job: str, advice: str = "Free some space.") -> None:
    """Refuse a job whose `needed` bytes do not fit at `place`, which need not exist yet. Announce a large one."""
    existing = next(path for path in (place, *place.parents) if path.exists())
    with disk_errors(f"measure the free space at {existing}"):
        free = shutil.disk_usage(existing).free
    need = f"{job} needs about {in_words(needed)} of disk, and {existing} has {in_words(free)} free."
    if needed > free:
        raise StorageError(f"{need} {advice}")
    if needed >= _LARGE_JOB_BYTES:
        print(need, file=sys.stderr)


def in_words(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 995e6 else f"{size / 1e6:.3g} MB"


def cache_folder() -> Path:
    """The user's cache, of which anything may be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lerobot_rl").expanduser().absolute()


def data_folder() -> Path:
    """The user's own, for what must last and has no other place."""
    home = os.path.expanduser(os.environ.get("XDG_DATA_HOME") or "~/.local/share")  # noqa: PTH111 (there may be no home)
    return Path(home, "lerobot_rl").absolute()


def file_state(path: Path) -> list[int]:
    """Differs once a file is written to or replaced. No program can set the change time, which comes last, back."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def sync(descriptor: int) -> None:
    """Return once the file's contents are on the medium."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # there, fsync stops at the drive's cache
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
            os.fsync(descriptor)  # the most that a file system such as SMB or exFAT offers
    else:
        os.fdatasync(descriptor)


def needs_syncs(path: Path) -> bool:
    return not unsynced or unsynced.isdisjoint((path, *path.parents))


def sync_path(path: Path) -> None:
    """Sync a file, or a folder's list of names."""
    if not needs_syncs(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_path(destination: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a hidden path at which to build a file or folder, then sync it and rename it to `destination`.

    A file is replaced; a folder that holds anything only with `replace`. After an error nothing is left behind.
    """
    draft, old = draft_of(destination), draft_of(destination)
    try:
        with disk_errors(f"write {destination}"):
            destination.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            for path in [*draft.rglob("*"), draft]:
                sync_path(path)
            if replace and destination.exists():
                destination.rename(old)
            draft.replace(destination)
            sync_path(destination.parent)
    finally:
        _remove(draft)
        _remove(old)


@contextlib.contextmanager
def new_path(destination: Path) -> Iterator[Path]:
    """Like `atomic_path`, for a long job: a second one is refused, and what a killed one left is removed first."""
    marker = destination.with_name(f".{destination.name}.lock")
    with disk_errors(f"write {destination}"):
        marker.parent.mkdir(parents=True, exist_ok=True)
        file = marker.open("a")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A job that ended a moment ago has unlinked the file that was opened.
            held = os.path.samestat(os.fstat(file.fileno()), marker.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        if not held:
            raise StorageError(f"Another job is writing {destination}. Wait for it, or choose a new path.")
        try:
            remove_drafts(destination)
            check_new(destination)
            with atomic_path(destination) as draft:
                yield draft
        finally:
            marker.unlink(missing_ok=True)


def check_new(destination: Path) -> None:
    if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
        raise ConfigError(f"{destination} already exists, and nothing is ever overwritten. Choose a new path.")


def remove_drafts(destination: Path) -> None:
    """Remove what killed attempts at `destination` left. The caller must know that no attempt is running."""
    for draft in drafts_of(destination):
        _remove(draft)


def drafts_of(destination: Path) -> list[Path]:
    return sorted(destination.parent.glob(f".{glob.escape(destination.name)}.????????.draft"))


@contextlib.contextmanager
def scratch_for(destination: Path) -> Iterator[Path]:
    """An empty folder beside it, within its `new_path`. What a kill leaves of that goes as a draft does."""
    folder = draft_of(destination)
    try:
        folder.mkdir()
        yield folder
    finally:
        _remove(folder)


def draft_of(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:8]}.draft")


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Wait for, and hold, a lock file that other processes respect. A killed holder releases it."""
    with disk_errors(f"lock {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def occupy(folder: Path) -> Iterator[None]:
    """Hold a folder, or refuse at once if another process does. A killed holder releases it."""
    with disk_errors(f"open {folder}"):
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise StorageError(f"Another run is using {folder}.") from error
        yield
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    with atomic_path(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    with disk_errors(f"read {path}"):
        content = path.read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{path} is damaged, or is not JSON: {error}.") from error


def check_version(stamp: Any, kind: str, supported: int, path: PathLike) -> None:
    """Refuse a document that is not stamped as `kind`, or whose format is newer than `supported`."""
    if not isinstance(stamp, dict) or stamp.get("format") != kind or not isinstance(stamp.get("version"), int):
        raise StorageError(f"{path} is damaged, or is not a {kind}.")
    if stamp["version"] > supported:
        raise StorageError(
            f"{path} has format version {stamp['version']}, but this lerobot_rl reads up to {supported}. Upgrade it."
        )
