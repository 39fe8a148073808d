"""One writer's unfinished episodes on disk, from which it commits them or, after a kill, the next writer does.

Steps are written straight into mapped files that are laid out as a buffer's are, so any number of streams share a few
descriptors. Each slot says which episode and time it holds, and the slot for the following time has the next
observation. A step is sealed with a checksum once it has been staged for a while; only then does it outlast its writer.

The format (version 3). A writer has one journal in `unfinished/`, which it deletes at `flush` or `close`. Its `ID` is
16 bytes: the time in nanoseconds, big-endian, and then a name. Its episodes are numbered from 2**31.

- `ID.steps` holds blocks, each a 64-bit size, an XXH3-64 seeded with the block's offset, and JSON. The first has
  `format`, `version` and `schema`. Later ones have the top bit of their size and seed set, and give episodes' `task`
  and `values` by number.
- `ID.rows` and `ID.fN` hold slots, as `rows.bin` and `fN.bin` do, but in any order. The slot after an episode's latest
  step has only its `episode`, its `frame_id` and the observation.
- `ID.E.frames` holds the encoded frames of episode number E. Its commit links the file into `frames/`, or copies it on
  a file system without links.

New steps are sealed every half second, and another thread syncs the files. The seal is the row's checksum: XXH3-64,
seeded with 0 and chained over the row, its large fields and each field of the next observation. Slots are filled with
zeros before use, so a full disk is an error. On a copy-on-write file system it can still end the process.

The next writer commits each episode from its step 0, as far as seals and chunks match. The episode's record has -1 as
its sequence number, and as its sender the `ID` with the episode's number added to the time, so it is never stored
twice. A discard zeroes the `episode` of step 0, and syncs that. A journal that cannot be committed, as on a full disk,
stays for a later writer.
"""

import itertools
import json
import operator
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import xxhash

from lerobot_rl import durable
from lerobot_rl.spec.episode import EPISODE, Columns, Field, Key
from lerobot_rl.spec.metadata import EpisodeMetadata
from lerobot_rl.store import frame_files
from lerobot_rl.store.finished import Finished
from lerobot_rl.store.layout import ID_BYTES, Layout
from lerobot_rl.store.record_file import ScratchFile, write_at

FORMAT = "lerobot_rl unfinished episode"
VERSION = 3
FOLDER = "unfinished"

IS_METADATA = 1 << 63  # in a block's size
_BLOCK_HEADER = struct.Struct("<QQ")  # the size of its content, and that content's checksum
_READ_BYTES = 1 << 20  # so that what is gathered is still in the processor's cache when it is hashed and written

SlotsOf = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From places among some episodes, and times, to slots."""


class Journal:
    """`rows` and `large` are maps by slot, and may reach past the last slot. `fields` views them by key.

    So does `items`, with each value as one opaque item, which NumPy scatters and gathers several times faster.
    """

    def __init__(self, root: Path, identity: bytes, layout: Layout) -> None:
        self.root = root
        self.id = identity
        self.layout = layout
        self.size = 0  # in slots
        self.may_link = True  # whether a commit may share a file of frames, or must write it anew
        self._rows_file = ScratchFile(path_of(root, identity, "rows"), layout.row)
        self._large_files = {
            key: ScratchFile(path_of(root, identity, layout.names[key]), np.dtype((field.dtype, field.shape)))
            for key, field in layout.stored.items()
            if key in layout.large
        }
        self._files = [self._rows_file, *self._large_files.values()]
        self._notes_path = path_of(root, identity, "steps")
        self._notes_size = 0
        self._has_seals = False
        self.maps: list[np.ndarray] = []  # another list whenever a file has been mapped anew
        self._view_maps()

    def grow(self, size: int) -> None:
        """Makes the files the first time."""
        if not self._notes_size:
            self._notes_path.parent.mkdir(exist_ok=True)
            self._append_note({"format": FORMAT, "version": VERSION, "schema": self.layout.to_json()}, 0)
        for file in self._files:
            file.reserve(self.size, size)
        self._view_maps()
        self.size = size

    def open_left(self) -> None:
        """Map, for reading, the slots that another writer has left in all the files."""
        self.size = min(file.length() for file in self._files)
        for file in self._files:
            file.cover(self.size)
        self._view_maps()

    def frames_path(self, episode: int) -> Path:
        return path_of(self.root, self.id, f"{episode}.frames")

    def episode_ids(self, episodes: np.ndarray) -> np.ndarray:
        """Distinct from those of any other journal's episodes."""
        ids = np.empty((len(episodes), 2), ">u8")
        ids[:] = np.frombuffer(self.id, ">u8")
        ids[:, 0] += episodes.astype(np.uint64)
        return ids.view(f"V{ID_BYTES}")[:, 0]

    def checksums(self, slots: np.ndarray, following: np.ndarray) -> np.ndarray:
        """Of the steps in these slots, each with the observation in its following slot."""
        more = [values[slots] for values in self.large.values()]
        more += [self.items[key][following] for key in self.layout.observations]
        return self.layout.checksums(self.rows.take(slots), more, itertools.repeat(0))

    def seal(self, slots: np.ndarray, following: np.ndarray) -> None:
        self._has_seals = True
        for part in stretches(len(slots), self.layout):
            self.rows["checksum"][slots[part]] = self.checksums(slots[part], following[part])

    def note_metadata(self, by_episode: Mapping[int, EpisodeMetadata]) -> None:
        self._append_note({episode: metadata.to_json() for episode, metadata in by_episode.items()}, IS_METADATA)

    def noted_metadata(self) -> dict[int, EpisodeMetadata]:
        """The latest of each episode."""
        notes = (json.loads(bytes(block)) for block in blocks_of(self._notes_path, IS_METADATA))
        return {int(episode): EpisodeMetadata.from_json(each) for note in notes for episode, each in note.items()}

    def disown(self, first_slots: np.ndarray) -> None:
        """Without its first step no episode is recovered, not even after a power loss."""
        self.fields[EPISODE][first_slots] = 0
        if self._has_seals:
            self._rows_file.sync()

    def paths_to_sync(self, episodes: list[int]) -> list[Path]:
        """For the sealed steps of these episodes to outlast a power loss."""
        frames = list(map(self.frames_path, episodes)) if self.layout.encoded else []
        return [*frames, *(file.path for file in self._files), self._notes_path, self._notes_path.parent, self.root]

    def _view_maps(self) -> None:
        maps = [file.array for file in self._files]
        if self.maps and all(map(operator.is_, maps, self.maps)):
            return
        self.rows = self._rows_file.array
        self.large = {key: file.array for key, file in self._large_files.items()}
        self.fields: dict[Key, np.ndarray] = {key: self.rows[self.layout.names[key]] for key in self.layout.small}
        self.fields |= self.large
        self.items = {key: _as_items(values) for key, values in self.fields.items()}
        self.maps = maps

    def _append_note(self, note: object, kind: int) -> None:
        content = json.dumps(note).encode()
        checksum = xxhash.xxh3_64_intdigest(content, self._notes_size | kind)
        block = _BLOCK_HEADER.pack(len(content) | kind, checksum) + content
        descriptor = os.open(self._notes_path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            write_at(descriptor, block, self._notes_size)
        finally:
            os.close(descriptor)
        self._notes_size += len(block)


class JournalEpisodes(Finished):
    """The first `lengths` steps of some of a journal's episodes."""

    def __init__(
        self,
        journal: Journal,
        episodes: np.ndarray,
        lengths: np.ndarray,
        metadata: list[EpisodeMetadata],
        slots_of: SlotsOf,
    ) -> None:
        self.layout = journal.layout
        self.lengths = lengths
        self.metadata = metadata
        self.ids = journal.episode_ids(episodes)
        self._journal = journal
        self._episodes = episodes
        self._slots_of = slots_of

    def steps(self, places: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, Columns]:
        slots = self._slots_of(places, times)
        return self._journal.rows.take(slots), {key: values[slots] for key, values in self._journal.large.items()}

    def finals(self, places: np.ndarray) -> Columns:
        slots = self._slots_of(places, self.lengths[places])
        return {key: self._journal.fields[key][slots] for key in self.layout.observations}

    def place_frames(self, place: int, path: Path, *, sync: bool) -> None:
        source = self._journal.frames_path(int(self._episodes[place]))
        frame_files.duplicate(source, path, may_link=self._journal.may_link, sync=sync)


def _as_items(values: np.ndarray) -> np.ndarray:
    size = Field.of(values).nbytes
    return values.reshape(len(values), size // values.itemsize).view(f"V{size}")[:, 0]


def stretches(count: int, layout: Layout) -> list[slice]:
    """`count` steps, about a megabyte at a time."""
    size = _READ_BYTES // layout.step_bytes or 1
    if 0 < count <= size:
        return [slice(0, count)]
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def path_of(root: Path, identity: bytes, suffix: str) -> Path:
    return root / FOLDER / f"{identity.hex()}.{suffix}"


def identities(root: Path) -> list[bytes]:
    """Of the journals that have a file in a buffer's folder, oldest first."""
    files = (root / FOLDER).glob("[0-9a-f]" * 2 * ID_BYTES + ".*")
    return sorted({bytes.fromhex(path.name[: 2 * ID_BYTES]) for path in files})


def delete(root: Path, identity: bytes) -> None:
    """The header goes first, since the other files alone are no journal."""
    frame_files.delete(path_of(root, identity, "steps"))
    for path in list((root / FOLDER).glob(f"{identity.hex()}.*")):
        frame_files.delete(path)


def read_header(root: Path, identity: bytes) -> tuple[int, Layout] | None:
    """A journal's version and layout, or None if not even those were written."""
    path = path_of(root, identity, "steps")
    block = next(blocks_of(path), None) if path.exists() else None
    if block is None:
        return None
    header = json.loads(bytes(block))
    durable.check_version(header, FORMAT, VERSION, path)
    return header["version"], Layout.from_json(header["schema"])


def blocks_of(path: Path, wanted: int = 0) -> Iterator[memoryview]:
    """The content of each block of the `wanted` kind, up to one that is cut off or fails its checksum."""
    with path.open("rb") as file:
        offset = 0
        end = os.fstat(file.fileno()).st_size
        while offset + _BLOCK_HEADER.size <= end:
            size, checksum = _BLOCK_HEADER.unpack(file.read(_BLOCK_HEADER.size))
            kind = size & IS_METADATA
            size &= ~IS_METADATA
            if not 0 < size <= end - offset:
                return
            content = file.read(size)
            if xxhash.xxh3_64_intdigest(content, offset | kind) != checksum:
                return
            if kind == wanted:
                yield memoryview(content)
            offset += _BLOCK_HEADER.size + size
