"""Encoded frames on disk: a file of chunks for each episode, into which its steps hold references.

A committed file never changes, and is deleted once its episode's eviction is committed. So a reader that has one open
is safe, and a reader that misses one can tell from the head whether that is damage.
"""

import contextlib
import mmap
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from lerobot_rl import durable
from lerobot_rl.errors import SchemaError, StorageError, VideoError
from lerobot_rl.media.encoded import Chunk, Codec, EncodedFrames, decode_chunk, group_rows
from lerobot_rl.spec.episode import Field
from lerobot_rl.store.layout import FRAME_REFERENCE, ID_BYTES
from lerobot_rl.store.paging import Pages
from lerobot_rl.store.record_file import write_at

_LARGE_FILE = 1 << 24
_WRITE_BYTES = 1 << 19
_LARGEST_CHUNK = 2**32 - 1


class Place(NamedTuple):
    """Where a chunk is in its episode's file."""

    offset: int
    size: int
    checksum: int
    codec: int


class FrameFiles:
    """The `frames` folder of a buffer."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / "frames"

    def path(self, episode: int) -> Path:
        return self.folder / f"{episode}.bin"

    def episodes(self) -> list[int]:
        """Those that have a file."""
        return sorted(int(path.stem) for path in self.folder.glob("*.bin") if path.stem.isdecimal())

    def decode(self, references: np.ndarray, out: np.ndarray, stored: Callable[[], np.ndarray]) -> None:
        """Fill `[N, 3, H, W]` from `[N]` references. A failure is damage only in the rows that are still `stored`."""
        for episode, rows in group_rows(references["episode"]):
            while len(rows):
                try:
                    self._decode_episode(episode, references[rows], out, rows)
                    break
                except (OSError, VideoError) as error:
                    remaining = rows[stored()[rows]]
                    if len(remaining) == len(rows):
                        raise self._unreadable(episode, error) from error
                    rows = remaining

    def load(self, references: np.ndarray, field: Field) -> EncodedFrames:
        """The frames of one episode's references, still encoded. They outlast its eviction."""
        episode = int(references["episode"][0])
        places = list(_by_place(references))
        numbers = np.empty(len(references), np.int64)
        try:
            if (references["episode"] != episode).any():
                raise VideoError("its steps name several files.")
            content = memoryview(self._map(episode))
            chunks = [Chunk(place.codec, _bytes_at(content, place)) for place, _ in places]
        except (OSError, VideoError) as error:
            raise self._unreadable(episode, error) from error
        if len(content) < _LARGE_FILE:  # a map holds a descriptor, and a caller may keep thousands of short episodes
            chunks = [Chunk(codec, bytes(data)) for codec, data in chunks]
        for number, (_, rows) in enumerate(places):
            numbers[rows] = number
        return EncodedFrames(field.shape[1:], chunks, numbers, references["position"].astype(np.int64))

    def are_intact(self, references: np.ndarray) -> bool:
        """Whether every chunk that is referred to matches its checksum."""
        by_episode = group_rows(references["episode"])
        return all(chunks_are_intact(self.path(episode), references[rows]) for episode, rows in by_episode)

    def _decode_episode(self, episode: int, references: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
        pages = self._map(episode)
        content, places = memoryview(pages), list(_by_place(references))
        pages.expect(mmap.MADV_RANDOM)
        for place, _ in places:
            if place.codec != Codec.CLIP and place.offset < len(pages):
                pages.fetch([place.offset], place.size)
        for place, chosen in places:
            data = _bytes_at(content, place)
            # Of a clip only a few packets are read, so its checksum is left to `are_intact`.
            if place.codec != Codec.CLIP and xxhash.xxh3_64_intdigest(data) != place.checksum:
                raise VideoError("a frame fails its checksum.")
            decode_chunk(Chunk(place.codec, data), references["position"][chosen], out, rows[chosen])

    def _map(self, episode: int) -> Pages:
        with self.path(episode).open("rb", buffering=0) as file:
            if not os.fstat(file.fileno()).st_size:
                raise VideoError("it is empty.")
            return Pages(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _unreadable(self, episode: int, error: Exception) -> StorageError:
        reason = f"{error.strerror}." if isinstance(error, OSError) else error
        return StorageError(f"Cannot read {self.path(episode)}: {reason} {durable.repair_advice(self.root)}")


class ChunkWriter:
    """Appends chunks to a file from the byte `end` on. A chunk that was `written` before is referred to again."""

    def __init__(self, descriptor: int, end: int = ID_BYTES, written: frozenset[Place] = frozenset()) -> None:
        self._descriptor = descriptor
        self.end = end
        self._offsets = {place[1:]: place.offset for place in written}
        self._places: dict[int, tuple[int, int, int, int]] = {}  # by a chunk's id, so that each is hashed once
        self._chunks: list[Chunk] = []  # which keeps those ids from being reused
        self._waiting: list[bytes | memoryview] = []
        self._waiting_from = end

    @property
    def used(self) -> set[Place]:
        return set(map(Place._make, self._places.values()))

    def write(self, frames: EncodedFrames) -> np.ndarray:
        """Returns their references, with the episode left at 0."""
        numbers, by_row = np.unique(frames.numbers, return_inverse=True)
        chunks = map(frames.chunks.__getitem__, numbers.tolist())
        places = [self._places.get(id(chunk)) or self._place(chunk) for chunk in chunks]
        self._flush()
        references = np.zeros(len(frames), FRAME_REFERENCE)
        references["position"] = frames.positions
        for name, values in zip(Place._fields, np.array(places, np.uint64).T, strict=True):
            references[name] = values[by_row]
        return references

    def _place(self, chunk: Chunk) -> tuple[int, int, int, int]:
        size = len(chunk.data)
        if size > _LARGEST_CHUNK:
            raise SchemaError(f"A clip of {size:,} bytes is over 4 GiB. Cut the episode into shorter ones.")
        identity = (size, xxhash.xxh3_64_intdigest(chunk.data), int(chunk.codec))
        if identity not in self._offsets:
            if self.end + size - self._waiting_from > _WRITE_BYTES:
                self._flush()
            self._waiting.append(chunk.data)
            self._offsets[identity] = self.end
            self.end += size
        self._chunks.append(chunk)
        place = self._places[id(chunk)] = (self._offsets[identity], *identity)
        return place

    def _flush(self) -> None:
        """Small chunks are written together, since the kernel takes longer over each write than a copy takes."""
        if self._waiting:
            content = b"".join(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
            write_at(self._descriptor, content, self._waiting_from)
        self._waiting = []
        self._waiting_from = self.end


def chunks_are_intact(path: Path, references: np.ndarray) -> bool:
    return count_intact(path, references) == len(references)


def count_intact(path: Path, references: np.ndarray) -> int:
    """How many references come before the first whose chunk a file lacks. Holds one chunk in memory at a time."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return 0
    count = len(references)
    with file:
        length = os.fstat(file.fileno()).st_size
        for place, rows in _by_place(references):
            if place.offset + place.size <= length:
                file.seek(place.offset)
                if xxhash.xxh3_64_intdigest(file.read(place.size)) == place.checksum:
                    continue
            count = min(count, rows[0])
    return count


def duplicate(source: Path, destination: Path, *, may_link: bool, sync: bool) -> None:
    """Give a file a second name or, where that cannot be done, a copy. The caller syncs the destination's folder."""
    if may_link:
        with contextlib.suppress(OSError):  # as on exFAT
            os.link(source, destination)
    if not destination.exists():
        shutil.copyfile(source, destination)
    if sync:
        durable.sync_path(destination)


def delete(path: Path) -> None:
    """Remove a file, if it is there. Freeing a gigabyte takes tenths of a second, so a thread waits for that."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        path.unlink()
        if os.fstat(descriptor).st_size >= _LARGE_FILE:
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
                threading.Thread(target=cleanup.pop_all().close, name="lerobot_rl-delete", daemon=True).start()


def _by_place(references: np.ndarray) -> Iterator[tuple[Place, list[int]]]:
    """Each distinct chunk, in the file's order, with the rows that refer to it."""
    rows: dict[tuple[int, ...], list[int]] = {}
    for row, place in enumerate(references[list(Place._fields)].tolist()):
        rows.setdefault(place, []).append(row)
    return ((Place(*place), rows[place]) for place in sorted(rows))


def _bytes_at(content: memoryview, place: Place) -> memoryview:
    if place.offset + place.size > len(content):
        raise VideoError(f"it is cut short: it has {len(content):,} of {place.offset + place.size:,} bytes.")
    return content[place.offset : place.offset + place.size]
