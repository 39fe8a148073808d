"""The state of every file that an import reads, which tells when its cache is out of date."""

import contextlib
import contextvars
import functools
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from lerobot_rl.data.readers import rlds
from lerobot_rl.data.readers.neighbours import neighbours_of
from lerobot_rl.data.readers.registry import is_read_as_buffer
from lerobot_rl.store.episode_store import EpisodeStore, is_labels_file

RULES_VERSION = 8
"""Raise this when a change to the import's rules would give other episodes, so that caches are rebuilt."""

Item = TypeVar("Item")

_LISTINGS = ("os.listdir", "os.scandir")
_opened: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("opened", default=None)


def fingerprint(parts: Sequence[Path], cache: Path, rules: int | None = None) -> str:
    """The change time is included because no program can set it back, as `cp -p` does the modification time."""
    states = [_state(file) for part in parts for file in _files_of(part, cache) if file.is_file()]
    return digest([rules or RULES_VERSION, states])


def targets(parts: Sequence[Path], cache: Path) -> str:
    """Of where the links among those files lead. Two files that were made together may have one size and time."""
    links = [path for part in parts for path in _files_of(part, cache) if path.is_symlink()]
    return digest([os.path.realpath(link) for link in links])


def state_of(paths: Collection[str]) -> str:
    """Of files, which may be missing, and of the names in folders."""
    states: list[Any] = []
    for path in map(Path, sorted(paths)):
        if path.is_dir():
            states.append(sorted(child.name for child in path.iterdir() if not is_labels_file(child)))
        else:
            states.append(_state(path) if path.is_file() else None)
    return digest(states)


def noting_opened(items: Iterable[Item], opened: set[str]) -> Iterator[Item]:
    """Adds to `opened` the data files that Python reads, and the folders that it lists, to produce each item."""
    _install_audit_hook()
    remaining = iter(items)
    while True:
        token = _opened.set(opened)
        try:
            item = next(remaining)
        except StopIteration:
            return
        finally:
            _opened.reset(token)
        yield item


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _state(file: Path) -> tuple[str, int, int, int]:
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _files_of(part: Path, cache: Path) -> list[Path]:
    if is_read_as_buffer(part):  # its lock and derived columns change, but not its steps
        return EpisodeStore(part).record_files()
    places = [part, *rlds.files_read(part)]
    if part.is_file():
        places += neighbours_of(part)
    elif part.name == "storage":  # of one of TorchRL's dumps, whose writer says where the ring begins
        places.append(part.with_name("writer"))
    return [path for place in places for path in _walk(place, cache, frozenset())]


def _walk(path: Path, cache: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Through links too, but for those that lead back up. No reader looks into a hidden folder."""
    yield path
    if not path.is_dir():
        return
    real = path.resolve()
    if any(folder.is_relative_to(real) for folder in above):
        return
    children = []
    with contextlib.suppress(OSError):  # of which its reader tells, if it matters
        children = sorted(path.iterdir())
    for child in children:
        is_hidden = child.name.startswith(".") and child.is_dir()
        is_cached = path == cache and re.search(r"-[0-9a-f]{12}\b", child.name)
        if not (is_hidden or is_cached or is_labels_file(child)):
            yield from _walk(child, cache, above | {real})


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" and event not in _LISTINGS:
        return
    opened = _opened.get()
    if opened is None or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    is_for_an_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
    path = str(Path(os.fsdecode(arguments[0])).absolute())
    if not (is_written or is_for_an_import or path.startswith(("/dev/", "/proc/", "/sys/"))):
        opened.add(path)
