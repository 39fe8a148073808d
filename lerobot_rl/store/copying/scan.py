"""Find a buffer's episodes from its rows alone, for when the head no longer vouches for episodes.bin.

A row names its episode and its place in it. Its checksum is seeded with its step number, which is its slot plus some
laps of the ring; so the checksum tells which lap is right.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lerobot_rl.spec.episode import DONE, EPISODE, FRAME_ID
from lerobot_rl.store.copying.source import SourceFolder
from lerobot_rl.store.folder import Files
from lerobot_rl.store.layout import Layout
from lerobot_rl.store.verify import Extent, read_records, stretches

_BLOCK_BYTES = 1 << 23
_SEARCHED_RUNS = 16
_MOST_RING_WRAPS = 1_000_000


class _Run(NamedTuple):
    """Rows that count up through one episode to its end."""

    number: int
    slot: int
    length: int
    frame_id: int  # of the first row


class Scan(NamedTuple):
    files: Files  # in which the extents lie
    extents: list[Extent]  # oldest first; each one's last row is sound, and the rest is still to be verified
    oldest: int  # the first episode that is known to have been stored
    has_come_round: bool


def scan(source: SourceFolder, layout: Layout) -> Scan:
    files = source.files_for(layout, max(source.slots(layout), 1))
    runs = _runs(files, source.slots(layout))
    capacities = {files.rows.limit, *([source.manifest["capacity"]] if source.manifest else [])}
    ring_wraps = _ring_wraps(source, files, runs, capacities)
    offsets = {ring_wrap * capacity for ring_wrap in ring_wraps for capacity in capacities}
    extents = []
    for run in runs:
        if (start := _start_among(files, run, (run.slot + offset for offset in offsets))) is not None:
            extents.append((run, start))
    extents.sort(key=lambda found: found[1])
    has_come_round = any(start + run.length > files.rows.limit for run, start in extents)
    stops = {*source.table["stop"].tolist(), *(start + run.length for run, start in extents)}
    seams = {stop - capacity for stop in stops for capacity in capacities}  # where the ring may have been cut off
    kept = [_extent(source, files, run, start, at_seam=start in seams) for run, start in extents]
    stored = [run.number for run, start in extents if not source.head or start + run.length > source.head.start]
    oldest = min(stored, default=0) if has_come_round or (source.head and source.head.start) else 0
    return Scan(files, [extent for extent in kept if extent], oldest, has_come_round)


def _runs(files: Files, slots: int) -> list[_Run]:
    if not slots:
        return []
    names = [files.layout.names[key] for key in (EPISODE, FRAME_ID, DONE)]
    columns: list[list[np.ndarray]] = [[], [], []]
    for offset, count in stretches(slots, files.rows.dtype.itemsize, _BLOCK_BYTES):
        rows = read_records(files.rows, offset, count)
        for column, name in zip(columns, names, strict=True):
            column.append(rows[name].reshape(-1).copy())
    episode, frame_id, done = map(np.concatenate, columns)
    follows = (episode == np.roll(episode, 1)) & (frame_id == np.roll(frame_id, 1) + 1)
    firsts = np.flatnonzero(~follows)
    lengths = np.diff(firsts, append=firsts[0] + slots)
    lasts = (firsts + lengths - 1) % slots
    plausible = (done[lasts].view(np.uint8) == 1) & (episode[firsts] >= 0) & (frame_id[firsts] >= 0)
    table = np.stack([episode[firsts], firsts, lengths, frame_id[firsts]], axis=1)
    return [_Run(*run) for run in table[plausible].tolist()]


def _ring_wraps(source: SourceFolder, files: Files, runs: list[_Run], capacities: set[int]) -> range:
    """The laps that stored steps may be in. If what is left of the head and the list is no help, all are tried."""
    spread = runs[:: max(len(runs) // _SEARCHED_RUNS, 1)]
    longest_first = sorted(spread, key=lambda run: -run.length)  # damage makes short ones
    for search, searched in ((_hinted_ring_wraps, runs), (_possible_ring_wraps, longest_first)):
        for run, capacity in itertools.product(searched, sorted(capacities)):
            starts = (run.slot + ring_wrap * capacity for ring_wrap in search(source, run, capacity))
            if (start := _start_among(files, run, starts)) is not None:
                return range(max(start // capacity - 1, 0), start // capacity + 2)
    return range(1)


def _hinted_ring_wraps(source: SourceFolder, run: _Run, capacity: int) -> Iterable[int]:
    steps = [0, *([source.head.start, source.head.stop] if source.head else [])]
    if run.number < len(source.table):
        steps.append(int(source.table["stop"][run.number]) - run.length)
    return {step // capacity for step in steps if step >= 0}


def _possible_ring_wraps(source: SourceFolder, run: _Run, capacity: int) -> Iterable[int]:
    """No episode is longer than a lap."""
    return range(min(run.number + 2, _MOST_RING_WRAPS))


def _start_among(files: Files, run: _Run, starts: Iterable[int]) -> int | None:
    """The step number for the run's first row under which its last row's checksum is right."""
    last = run.length - 1
    row = read_records(files.rows, run.slot + last, 1)
    large = {key: read_records(file, run.slot + last, 1) for key, file in files.large.items()}
    for start in starts:
        if start < 2**63 and files.layout.step_checksums(row, large, start + last)[0] == row["checksum"][0]:
            return start
    return None


def _extent(source: SourceFolder, files: Files, run: _Run, start: int, *, at_seam: bool) -> Extent | None:
    """The run's committed steps, unless it lacks a beginning that was not evicted."""
    head, stop = source.head, start + run.length
    if head and (stop > head.stop or stop <= head.start):
        return None
    evicted_before = start <= head.start if head else at_seam
    if run.frame_id and not evicted_before:
        return None
    skipped = max(head.start - start, 0) if head else 0
    record = source.table[run.number] if run.number < len(source.table) else None
    return Extent(run.number, start + skipped, run.length - skipped, (run.slot + skipped) % files.rows.limit, record)
