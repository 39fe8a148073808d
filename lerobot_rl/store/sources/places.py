"""Where a dataset's labels are kept: with its files or, if those are not to be written beside, in the user's folder.

A file's log is beside it. A folder or a glob has one in the folder, and a LeRobotDataset in `meta/`. Each source of a
list has its own, but more than 16 files of one folder share that folder's.

The user's folder is `~/.local/share/lerobot_rl`, or under `XDG_DATA_HOME`:

- `labels/BYTES-PATH.lerobot_rl.labels` is the log of a source that is read-only, in the Hub's cache, downloaded,
  bundled or in memory. Either hash finds it.
- `labels/buffer_ID.lerobot_rl.labels` is that of a read-only buffer. Its lines are a buffer's, with the `commit` that
  they were made at.
- `labels/seen/` has notes (version 1) of where datasets with labels were, to trace one that has lost its log.
- `edits/` has the first release's one log for all imports, which is only read, and marks of what was `migrated`.
"""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lerobot_rl import durable
from lerobot_rl.store.labels import log
from lerobot_rl.store.sources import log_file
from lerobot_rl.store.sources.link import Part
from lerobot_rl.store.sources.marks import hash_text

# The Hub's cache, and our own copies of downloads and of objects. Any of them may be deleted at any time.
_IN_A_CACHE = re.compile(r"/datasets--[^/]+/(snapshots|blobs)/|/(downloads|objects)/[0-9a-f]{32,64}/[^/]+$")
_OF_AN_OBJECT = re.compile(r"/objects/[0-9a-f]{32}/[^/]+$")
_OBJECTS = "objects"
_TICK = 10_000_000  # nanoseconds by which a file's times may lag the clock
_HUB_REVISION = re.compile(r"(?<=/)snapshots/[0-9a-f]{40}/")


def user_folder() -> Path:
    return durable.data_folder() / "labels"


def key_of(text: str) -> str:
    return f"{hash_text(text):016x}"


def names_in(folder: Path | str) -> list[str]:
    """None if it is not there."""
    with durable.disk_errors(f"list {folder}"), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(os.listdir(folder))
    return []


class Place:
    """A log's place among a dataset's files, and by their index the names that it has for the parts that it serves.

    Its counterpart in the user's folder is named by the parts' bytes and by this path. Either finds it.
    """

    def __init__(self, path: str, places: "Places") -> None:
        self.path = path
        self.names: dict[int, str] = {}
        self._places = places

    @functools.cached_property
    def is_writable(self) -> bool:
        parts = self._places.parts
        if any(parts[index].is_bundled or is_protected(parts[index].path) for index in self.names):
            return False
        return may_write(self.path)

    @functools.cached_property
    def home(self) -> str:
        """The log that edits go to."""
        return self.path if self.is_writable else str(user_folder() / f"{'-'.join(self._keys)}.{log_file.NAME}")

    @functools.cached_property
    def kept_by_content(self) -> list[str]:
        return self._places.kept.get(self._keys[0], []) if self._places.kept else []

    @functools.cached_property
    def kept_by_path(self) -> list[str]:
        return self._places.kept.get(self._keys[1], []) if self._places.kept and not self.is_of_an_object else []

    @property
    def is_of_an_object(self) -> bool:
        return bool(_OF_AN_OBJECT.search(self.path)) and "" in self.names.values()

    @property
    def kept_for_objects(self) -> list[str]:
        return self._places.kept.get(_OBJECTS, [])

    def logs(self) -> list[str]:
        """Those that count, whether or not they exist yet."""
        kept = self.kept_by_content + self.kept_by_path
        return list(dict.fromkeys([self.path, *kept])) if kept and not self.is_writable else [self.path]

    @functools.cached_property
    def _keys(self) -> tuple[str, str]:
        digests = sorted(self._places.parts[index].digest + name for index, name in self.names.items())
        if self.is_of_an_object:  # whose folder is named by a checksum of all of it
            return key_of(Path(self.path).parent.name), _OBJECTS
        return key_of(" ".join(digests)), key_of(_HUB_REVISION.sub("", self.path))


class Places:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.by_path: dict[str, Place] = {}
        for index, part in enumerate(parts):
            for path, name in part.places:
                if path not in self.by_path:
                    self.by_path[path] = Place(path, self)
                self.by_path[path].names[index] = name

    def __iter__(self) -> Iterator[Place]:
        return iter(self.by_path.values())

    def home_of(self, part: int) -> Place:
        return self.by_path[self.parts[part].places[0][0]]

    @functools.cached_property
    def kept(self) -> dict[str, list[str]]:
        """The logs in the user's folder, under each of their two keys."""
        folder = user_folder()
        logs = collections.defaultdict(list)
        for name in names_in(folder) if os.access(folder, os.F_OK) else ():
            if name.endswith(log_file.NAME):
                for key in name.partition(".")[0].split("-"):
                    logs[key].append(str(folder / name))
        return dict(logs)


@contextlib.contextmanager
def appending_to(path: str) -> Iterator[log.Appender]:
    """The lock of a place's `home`."""
    folder = user_folder()
    if Path(path).parent == folder and not folder.exists():
        with durable.disk_errors(f"create {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            for parent in folder.parents[:3]:
                durable.sync_path(parent)
    with log_file.appending(Path(path)) as appender:
        yield appender


def may_write(path: str) -> bool:
    """Whether a log can be appended to, or made. Root may write anywhere, but should not where nobody else may."""
    path = path if os.access(path, os.F_OK) else os.path.dirname(path)  # noqa: PTH120
    return os.access(path, os.W_OK) and bool(os.stat(path).st_mode & 0o222)  # noqa: PTH116


def is_protected(path: str) -> bool:
    return bool(_IN_A_CACHE.search(path))


def made_at(path: str) -> int:
    """The time at which a file got to where it is, or a later one."""
    return Path(path).stat().st_ctime_ns + _TICK
