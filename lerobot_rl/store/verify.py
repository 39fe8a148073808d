"""Find damaged episodes by their checksums.

Files are read with system calls, a few megabytes at a time: through a map, a cut file or a bad sector would kill the
process.
"""

import contextlib
import errno
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.episode import Columns
from lerobot_rl.store.folder import BufferFolder, Files
from lerobot_rl.store.labels.edit import UNEDITED, Edit
from lerobot_rl.store.layout import Layout, final_checksum
from lerobot_rl.store.record_file import RecordFile

_BLOCK_BYTES = 1 << 23
_RUN_BYTES = 1 << 21


class Extent(NamedTuple):
    """Where the stored steps of an episode are."""

    number: int
    start: int  # the first one's step number, which seeds its checksum
    length: int
    slot: int  # the first one's
    record: np.void | None  # from episodes.bin, unless that has lost it
    edit: Edit = UNEDITED  # to apply to what is read

    @classmethod
    def of(cls, number: int, record: np.void, oldest: int, capacity: int) -> "Extent":
        """What is left from the step `oldest` on."""
        start = max(int(record["start"]), oldest)
        return cls(number, start, max(int(record["stop"]) - start, 0), start % capacity, record)

    @classmethod
    def of_run(cls, table: np.ndarray, numbers: range, oldest: int, capacity: int) -> "Extent":
        """The steps of consecutive episodes, as if they were one that has lost its record."""
        start = max(int(table["start"][numbers[0]]), oldest)
        return cls(numbers[0], start, int(table["stop"][numbers[-1]]) - start, start % capacity, None)


def damaged_episodes(folder: BufferFolder, intact_frames: Container[int] = ()) -> list[int]:
    """Reads every stored byte, but for the encoded frames of the episodes in `intact_frames`."""
    snapshot = folder.latest()
    if not (files := snapshot.files):
        return []
    suspects: list[int] = []
    stored = range(snapshot.first_episode, snapshot.head.episodes)
    for numbers in neighbours(files.layout, snapshot.table, stored, is_alone=bool(files.layout.encoded)):
        if len(numbers) == 1 or not are_intact(files, snapshot.table, numbers, snapshot.head.start):
            suspects += numbers
    return [number for number in suspects if not _is_intact(folder, number, frames=number not in intact_frames)]


def neighbours(layout: Layout, table: np.ndarray, numbers: range, is_alone: np.ndarray | bool) -> list[range]:
    """The episodes in runs that are small enough to be read at once."""
    records = table[numbers.start : numbers.stop]
    sizes = (records["stop"] - records["start"]) * step_bytes(layout) + layout.final.itemsize
    is_alone = (sizes > _RUN_BYTES) | is_alone
    breaks = (np.diff(np.cumsum(sizes) // _RUN_BYTES) > 0) | is_alone[:-1] | is_alone[1:]
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(numbers)]
    return [numbers[start:stop] for start, stop in itertools.pairwise(edges) if stop > start]


def are_intact(files: Files, table: np.ndarray, numbers: range, oldest: int) -> bool:
    """Whether checksums vouch for all of a run of `neighbours`, from the step `oldest` on."""
    return intact_finals(files, table, numbers) is not None and is_intact(
        files, Extent.of_run(table, numbers, oldest, files.rows.limit), with_final=False
    )


def intact_finals(files: Files, table: np.ndarray, numbers: range) -> np.ndarray | None:
    """The packed observations after consecutive episodes, if their records vouch for all."""
    records = table[numbers.start : numbers.stop]
    slots = records["final_slot"]
    if not ((slots >= 0) & (slots <= numbers)).all():
        return None
    runs = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
    content = np.concatenate([read_records(files.finals, int(run[0]), len(run)).view(np.uint8) for run in runs])
    checksums = list(map(final_checksum, content.reshape(len(numbers), -1), numbers))
    return content.view(files.finals.dtype) if checksums == records["final_checksum"].tolist() else None


def _is_intact(folder: BufferFolder, number: int, *, frames: bool) -> bool:
    while True:
        snapshot = folder.latest()
        extent = Extent.of(number, snapshot.table[number], snapshot.head.start, folder.capacity)
        assert snapshot.files
        if not extent.length or is_intact(snapshot.files, extent, frames=frames):
            return True
        if folder.head.start <= extent.start:  # else the writer was overwriting it
            return False


def is_intact(files: Files, extent: Extent, *, with_final: bool = True, frames: bool = True) -> bool:
    """Whether checksums vouch for the steps, for the observation after them, and for their encoded frames."""
    layout, references = files.layout, []
    if with_final:
        if (final := intact_final(files, extent)) is None:
            return False
        references += [final[key] for key in layout.encoded if key in final]
    for offset, count in stretches(extent.length, step_bytes(layout), _BLOCK_BYTES):
        rows = read_records(files.rows, extent.slot + offset, count)
        large = {key: read_records(file, extent.slot + offset, count) for key, file in files.large.items()}
        if not np.array_equal(layout.step_checksums(rows, large, extent.start + offset), rows["checksum"]):
            return False
        references += [large[key] for key in layout.encoded]
    if not (frames and references):
        return True
    with tolerating_loss(f"read {files.frames.path(extent.number)}"):
        return files.frames.are_intact(np.concatenate(references))
    return False


def intact_final(files: Files, extent: Extent) -> Columns | None:
    """The `[1]` observation after an episode, as it is stored, if the episode's record vouches for it."""
    record, layout = extent.record, files.layout
    if record is None or not 0 <= record["final_slot"] <= extent.number:
        return None
    final = read_records(files.finals, int(record["final_slot"]), 1)
    if final_checksum(final, extent.number) != record["final_checksum"]:
        return None
    return {key: final[layout.names[key]] for key in layout.observations}


def read_records(file: RecordFile, slot: int, count: int) -> np.ndarray:
    """`count` records from `slot` on, round the ring, byte for byte. What is missing or unreadable reads as zeros."""
    size, first = file.dtype.itemsize, slot % file.limit
    content = np.zeros(count * size, np.uint8)
    before_seam = min(count, file.limit - first) * size
    with tolerating_loss(f"read {file.path}"), file.path.open("rb") as source:
        for offset, part in ((first * size, content[:before_seam]), (0, content[before_seam:])):
            source.seek(offset)
            source.readinto(part.data)
    return np.frombuffer(content, file.dtype)


def step_bytes(layout: Layout) -> int:
    """What a step takes in the files of fixed-size records."""
    return layout.row.itemsize + sum(layout.stored[key].nbytes for key in layout.large)


def stretches(length: int, item_bytes: int, most_bytes: int) -> Iterator[tuple[int, int]]:
    """The offset and length of each part, if `length` items are taken `most_bytes` at a time."""
    most = max(most_bytes // item_bytes, 1)
    return ((offset, min(most, length - offset)) for offset in range(0, length, most))


@contextlib.contextmanager
def tolerating_loss(action: str) -> Iterator[None]:
    """A missing file or a bad sector is damage. Anything else, such as a missing permission, says nothing about it."""
    with durable.disk_errors(action):
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise


def damage_error(damaged: Mapping[int, Path], dropped: Sequence[int] | None) -> DatasetError:
    """For episodes, by number, and the buffers that they are in. A copy would hide the damage under fresh checksums."""
    roots = list(dict.fromkeys(damaged.values()))
    drop = ",".join(map(str, sorted({*damaged, *(dropped or ())})))  # without spaces, so that a shell takes it too
    return DatasetError(
        f"{', '.join(map(str, roots))}: episodes {list(damaged)} are damaged. Leave them out with drop=[{drop}], or: "
        + " ".join(map(durable.repair_advice, roots))
    )
