"""An unfinished episode on disk, from which it is committed by its own writer or, after a kill, by the next one.

`ID.steps` is a series of checksummed blocks: a header, and then steps, each block with the observation that follows
it. So the blocks up to any point are an episode. Encoded frames go to `ID.frames`, which a commit only has to rename.
A block of another kind, before the first steps that it is known with, holds the episode's task and such values.
"""

import contextlib
import itertools
import json
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.spec.episode import DONE, Columns, Key
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata
from lerobot_rl.store import frame_files
from lerobot_rl.store.frame_files import ChunkWriter, Place
from lerobot_rl.store.layout import ID_BYTES, Layout
from lerobot_rl.store.record_file import close_with, write_at

FORMAT = "lerobot_rl unfinished episode"
VERSION = 2
FOLDER = "unfinished"

_BLOCK_HEADER = struct.Struct("<QQ")  # the size of its content, and that content's checksum
_IS_METADATA = 1 << 63  # in the size
_READ_BYTES = 1 << 23


class Progress(NamedTuple):
    """How much of a journal counts. Whatever a failed write left beyond that is overwritten by the next."""

    step_bytes: int = 0
    frame_bytes: int = ID_BYTES
    last_chunks: frozenset[Place] = frozenset()  # the next block's first frame is among them
    metadata: EpisodeMetadata = NO_METADATA


class Journal:
    """Makes no file until its first `append`."""

    def __init__(self, root: Path, layout: Layout, identity: bytes) -> None:
        self.id = identity
        self.layout = layout
        self.steps_path, self.frames_path = paths(root, self.id)
        self._frames_descriptor: int | None = None
        self._close_frames: Callable[[], object] | None = None
        self._is_listed = False  # whether the files' names have been synced

    def append(
        self, progress: Progress, steps: Columns, final: Columns, metadata: EpisodeMetadata = NO_METADATA
    ) -> Progress:
        """Write steps and the `[1]` observation after them. They outlast a kill, and after `sync` power loss."""
        layout, offset = self.layout, progress.step_bytes
        content: list[tuple[list[bytes | memoryview], int]] = []
        if not offset:
            self.steps_path.parent.mkdir(exist_ok=True)
            header = {"format": FORMAT, "version": VERSION, "schema": layout.to_json()}
            content.append(([json.dumps(header).encode()], 0))
        if metadata is not progress.metadata:
            content.append(([json.dumps(metadata.to_json()).encode()], _IS_METADATA))
        if layout.encoded:
            chunks = ChunkWriter(self._open_frames(), progress.frame_bytes, progress.last_chunks)
            steps, final = (with_references(columns, layout, chunks) for columns in (steps, final))
            progress = progress._replace(frame_bytes=chunks.end, last_chunks=frozenset(chunks.used))
        records = np.empty(len(steps[DONE]), layout.unstamped)
        for key in layout.recorded_keys:
            records[layout.names[key]] = steps[key]
        content.append(([layout.pack_final(final).view(np.uint8).data, records.view(np.uint8).data], 0))
        descriptor = os.open(self.steps_path, os.O_WRONLY | (0 if offset else os.O_CREAT), 0o666)
        try:
            for parts, kind in content:
                offset += _write_block(descriptor, parts, offset, kind)
        finally:
            os.close(descriptor)
        return progress._replace(step_bytes=offset, metadata=metadata)

    def sync(self) -> None:
        """May run on any thread, and after the files have gone."""
        names = [] if self._is_listed else [self.steps_path.parent, self.steps_path.parent.parent]
        frames = [self.frames_path] if self.layout.encoded else []
        with contextlib.suppress(FileNotFoundError):
            for path in (*frames, self.steps_path, *names):
                durable.sync_path(path)
            self._is_listed = True

    def read(self, length: int) -> Iterator[tuple[Columns, Columns]]:
        """The first `length` steps, some megabytes at a time, each part with the observation that follows it."""
        pending: list[memoryview] = []
        size, split = 0, self.layout.final.itemsize
        for block in self._step_blocks():
            pending.append(block[split:])
            size += len(pending[-1])
            length -= len(pending[-1]) // self.layout.unstamped.itemsize
            if size >= _READ_BYTES or length <= 0:
                yield self._unpack(b"".join(pending), block[:split])
                pending, size = [], 0
            if length <= 0:
                return
        raise StorageError(f"{self.steps_path} is damaged. Call discard to give up this unfinished episode.")

    def intact_length(self) -> int:
        """How many steps from the start, with their frames, the checksums vouch for."""
        length, split = 0, self.layout.final.itemsize
        for block in self._step_blocks():
            steps, final = self._unpack(block[split:], block[:split])
            references = [columns[key] for columns in (steps, final) for key in self.layout.encoded if key in columns]
            if references and not frame_files.chunks_are_intact(self.frames_path, np.concatenate(references)):
                break
            length += len(steps[DONE])
        return length

    def metadata(self) -> EpisodeMetadata:
        """The latest that was saved."""
        found = [
            EpisodeMetadata.from_json(json.loads(bytes(block))) for block in _blocks(self.steps_path, _IS_METADATA)
        ]
        return found[-1] if found else NO_METADATA

    def move_frames(self, destination: Path) -> None:
        """Sync and rename them. The caller syncs the destination's folder."""
        if self._frames_descriptor is None:
            durable.sync_path(self.frames_path)
        elif durable.needs_syncs(self.frames_path):
            # Only a descriptor that was open at the time hears of a write that failed in the background.
            durable.sync(self._frames_descriptor)
        self.frames_path.replace(destination)

    def delete(self) -> None:
        if self._close_frames:  # first, so that the thread that frees a large file holds its last descriptor
            self._close_frames()
        self._frames_descriptor = None
        delete(self.steps_path.parent.parent, self.id)

    def discard(self) -> None:
        """Delete it so that not even power loss brings it back."""
        self.delete()
        with contextlib.suppress(FileNotFoundError):
            durable.sync_path(self.steps_path.parent)

    def _open_frames(self) -> int:
        if self._frames_descriptor is None:
            descriptor = os.open(self.frames_path, os.O_WRONLY | os.O_CREAT, 0o666)
            self._close_frames = close_with(self, descriptor)
            write_at(descriptor, self.id, 0)
            self._frames_descriptor = descriptor
        return self._frames_descriptor

    def _step_blocks(self) -> Iterator[memoryview]:
        return itertools.islice(_blocks(self.steps_path), 1, None)

    def _unpack(self, steps: bytes | memoryview, final: memoryview) -> tuple[Columns, Columns]:
        layout = self.layout
        records, last = np.frombuffer(steps, layout.unstamped), np.frombuffer(final, layout.final)
        return (
            {key: records[layout.names[key]].copy() for key in layout.recorded_keys},
            {key: last[layout.names[key]].copy() for key in layout.observations},
        )


def paths(root: Path, identity: bytes) -> tuple[Path, Path]:
    """Of a journal's steps and of its frames."""
    return root / FOLDER / f"{identity.hex()}.steps", root / FOLDER / f"{identity.hex()}.frames"


def identities(root: Path) -> list[bytes]:
    """Of the journals that have a file in a buffer's folder, oldest first."""
    files = (root / FOLDER).glob("[0-9a-f]" * 2 * ID_BYTES + ".*")
    return sorted({bytes.fromhex(path.name[: 2 * ID_BYTES]) for path in files})


def reopen(root: Path, identity: bytes) -> Journal | None:
    """A journal that another writer left, or None if not even its header was written."""
    path = paths(root, identity)[0]
    if not path.exists() or (block := next(_blocks(path), None)) is None:
        return None
    header = json.loads(bytes(block))
    durable.check_version(header, FORMAT, VERSION, path)
    return Journal(root, Layout.from_json(header["schema"]), identity)


def delete(root: Path, identity: bytes) -> None:
    """The steps go first, since frames alone are no episode."""
    for path in paths(root, identity):
        frame_files.delete(path)


def with_references(columns: dict[Key, Any], layout: Layout, chunks: ChunkWriter) -> Columns:
    """Write the encoded frames among `columns`, and put their references in their place."""
    return columns | {key: chunks.write(columns[key]) for key in layout.encoded if key in columns}


def _write_block(descriptor: int, parts: list[bytes | memoryview], offset: int, kind: int) -> int:
    checksum = xxhash.xxh3_64(seed=offset | kind)
    for part in parts:
        checksum.update(part)
    block = b"".join([_BLOCK_HEADER.pack(sum(map(len, parts)) | kind, checksum.intdigest()), *parts])
    write_at(descriptor, block, offset)
    return len(block)


def _blocks(path: Path, wanted: int = 0) -> Iterator[memoryview]:
    """The content of each block of the `wanted` kind, up to one that is cut off or fails its checksum."""
    with path.open("rb") as file:
        offset, end = 0, os.fstat(file.fileno()).st_size
        while offset + _BLOCK_HEADER.size <= end:
            size, checksum = _BLOCK_HEADER.unpack(file.read(_BLOCK_HEADER.size))
            kind, size = size & _IS_METADATA, size & ~_IS_METADATA
            if not 0 < size <= end - offset:
                return
            if xxhash.xxh3_64_intdigest(content := file.read(size), offset | kind) != checksum:
                return
            if kind == wanted:
                yield memoryview(content)
            offset += _BLOCK_HEADER.size + size
