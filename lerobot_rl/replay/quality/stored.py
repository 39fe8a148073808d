"""The measures and the flags of a buffer's episodes. Each episode is measured once, and again when it is trimmed."""

import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import xxhash
from tqdm.auto import tqdm

from lerobot_rl.replay.idle import may_be_a_move, shortest_wait
from lerobot_rl.replay.quality import kept
from lerobot_rl.replay.quality.flags import judge
from lerobot_rl.replay.quality.frames import MARK, THUMBNAIL_SIDE, UNSEEN, joined_footage, look_at
from lerobot_rl.replay.quality.kept import Arrays
from lerobot_rl.replay.quality.measures import joined, measure
from lerobot_rl.replay.quality.scales import Scales, sampled_scales
from lerobot_rl.replay.quality.steps import Entries, Spans, blocks
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import INTERVENTION, REWARD, SUCCESS, Key
from lerobot_rl.store import forks
from lerobot_rl.store.column import Column, EncodedColumn
from lerobot_rl.store.episode_store import EpisodeStore
from lerobot_rl.store.folder import BufferFolder, Snapshot
from lerobot_rl.store.reader import read_episode

TOTALS = {"return": REWARD, "successes": SUCCESS, "interventions": INTERVENTION}

_RAW_BYTES_AT_ONCE = 1 << 23


class Extents(NamedTuple):
    """Of every stored episode: the steps that it keeps or, if it is dropped, would keep. Each has at least one."""

    numbers: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    is_whole: np.ndarray  # no kept step has been evicted
    is_edited: np.ndarray
    is_dropped: np.ndarray

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        numbers = np.arange(snapshot.first_episode, snapshot.head.episodes)
        records = snapshot.table[snapshot.first_episode :]
        starts = records["start"].copy()
        stops = records["stop"].copy()
        is_edited, is_dropped = np.zeros((2, len(numbers)), bool)
        for number, edit in snapshot.labels.edits.by_episode.items():
            place = number - snapshot.first_episode
            if 0 <= place < len(numbers):
                is_edited[place] = True
                is_dropped[place] = edit.dropped
                if edit.stop is not None:
                    stops[place] = min(stops[place], starts[place] + edit.stop)
                starts[place] += edit.start
        is_whole = starts >= snapshot.head.start
        starts = np.maximum(starts, snapshot.head.start)
        return cls(numbers, starts, np.maximum(stops, starts + 1), is_whole, is_edited, is_dropped | (stops <= starts))


def read_values(snapshot: Snapshot, entries: Entries, steps: np.ndarray) -> np.ndarray:
    """`[width, T]`, as they were recorded."""
    slots = snapshot.slots(steps)
    return entries.joined({key: snapshot.columns[key].take(slots) for key in entries.places}, len(steps))


def totals_of(snapshot: Snapshot, columns: dict[Key, Column], starts: np.ndarray, stops: np.ndarray) -> Arrays:
    """Each of the `TOTALS` for these episodes, or NaN where there is no such column."""
    totals = {name: np.full(len(starts), np.nan) for name in TOTALS}
    for block in blocks(stops - starts, 1):
        spans = Spans(stops[block] - starts[block])
        slots = snapshot.slots(spans.steps_from(starts[block]))
        for name, key in TOTALS.items():
            if key in columns:
                totals[name][block] = spans.sums(columns[key].take(slots).reshape(len(slots), -1).sum(1), np.float64)
    return totals


def scales_of(folder: BufferFolder, snapshot: Snapshot) -> Scales:
    """From the record, so that no edit changes them."""
    entries = Entries(folder.schema)
    starts = np.maximum(snapshot.table["start"], snapshot.head.start)
    return sampled_scales(
        entries,
        range(snapshot.first_episode, snapshot.head.episodes),
        (starts, snapshot.table["stop"]),
        lambda steps: read_values(snapshot, entries, steps),
        _data_spec(folder),
    )


class Assessor:
    """One for each open folder, which its views share. It holds the folder only during a call."""

    def __init__(self) -> None:
        self._held: dict[str, Arrays] = {}
        self.after_fork()
        forks.watch(self)

    @classmethod
    def of(cls, folder: BufferFolder) -> "Assessor":
        return _assessors.get(folder) or _assessors.setdefault(folder, cls())

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._decoding = threading.RLock()  # apart, so that a call that decodes nothing waits for no video

    def verdicts(self, folder: BufferFolder, snapshot: Snapshot, extents: Extents, *, frames: bool) -> Arrays:
        """What `judge` gives, and the recorded `TOTALS`. It decodes only with `frames`."""
        entries = Entries(folder.schema)
        if frames and entries.cameras:
            with self._decoding:
                self._look_at_frames(folder, snapshot, entries)
        with self._lock:
            footage = self._footage(folder, snapshot, entries)
            data_spec = _data_spec(folder)
            tasks = snapshot.labels.task_indices(extents.numbers)
            facts = [snapshot.head, int(footage["stop"]), shortest_wait(data_spec), may_be_a_move(data_spec)]
            digest = xxhash.xxh3_64(repr(facts).encode())
            for array in extents.starts, extents.stops, tasks:
                digest.update(array.tobytes())
            verdicts = self._recall(folder, snapshot, "flags")
            if verdicts.get("of") != digest.hexdigest():
                measures = self._measures(folder, snapshot, extents, footage)
                thumbnails = _rows_from(footage["thumbnails"], extents.numbers - footage["first"], 0)
                given = {"thumbnails": thumbnails, "is_whole": extents.is_whole}
                verdicts = judge(measures | given, tasks, entries, shortest_wait(data_spec))
                verdicts |= {name: measures[name] for name in TOTALS} | {"of": np.array(digest.hexdigest())}
                self._hold(folder, snapshot, "flags", verdicts)
            return verdicts

    def _measures(self, folder: BufferFolder, snapshot: Snapshot, extents: Extents, footage: Arrays) -> Arrays:
        scales = scales_of(folder, snapshot)
        stamps = np.stack([extents.starts, extents.stops, extents.numbers < footage["stop"]], 1)
        known = dict(self._recall(folder, snapshot, "measures"))
        is_known = np.zeros(len(stamps), bool)
        if known.pop("scales", None) == scales.digest():
            places = extents.numbers - known.pop("first")
            is_known = (_rows_from(known.pop("stamps"), places, -1) == stamps).all(1)
        parts = [{name: rows[places[is_known]] for name, rows in known.items()}] if is_known.any() else []
        if is_known.all():
            return parts[0]

        starts = extents.starts[~is_known]
        stops = extents.stops[~is_known]
        for block in blocks(stops - starts, scales.entries.width):
            spans = Spans(stops[block] - starts[block])
            steps = spans.steps_from(starts[block])
            marks = _rows_from(footage["marks"], steps - footage["first_step"], UNSEEN).T
            parts.append(measure(read_values(snapshot, scales.entries, steps), marks, spans, scales))
            parts[-1] |= totals_of(snapshot, snapshot.columns, starts[block], stops[block])
        order = np.argsort(np.argsort(~is_known, kind="stable"))
        measures = {name: rows[order] for name, rows in joined(parts).items()}
        notes = {"scales": np.array(scales.digest()), "first": extents.numbers[0], "stamps": stamps}
        self._hold(folder, snapshot, "measures", measures | notes)
        return measures

    def _footage(self, folder: BufferFolder, snapshot: Snapshot, entries: Entries) -> Arrays:
        """Of the episodes from `first` up to `stop`, as recorded. The marks are `[steps, cameras]`."""
        cameras = len(entries.cameras)
        known = self._recall(folder, snapshot, "frames") if cameras else {}
        if known and known["stop"] > snapshot.first_episode:
            return known
        return {
            "first": np.array(snapshot.first_episode),
            "stop": np.array(snapshot.first_episode),
            "first_step": np.array(snapshot.head.start),
            "marks": np.empty((0, cameras), MARK),
            "thumbnails": np.empty((0, cameras * THUMBNAIL_SIDE**2), np.float32),
        }

    def _look_at_frames(self, folder: BufferFolder, snapshot: Snapshot, entries: Entries) -> None:
        """What has been seen is kept even after Ctrl-C."""
        with self._lock:
            known = self._footage(folder, snapshot, entries)
        unseen = range(int(known["stop"]), snapshot.head.episodes)
        seen = []
        try:
            for number in tqdm(unseen, "Checking the cameras", unit=" episodes", leave=False, disable=None, delay=1):
                record = snapshot.table[number]
                count = int(record["stop"] - max(record["start"], snapshot.head.start))
                each = [look_at(_frames(folder, snapshot, number, key, count), count) for key in entries.cameras]
                seen.append(joined_footage(each))
        finally:
            if seen:
                marks, thumbnails = zip(*seen, strict=True)
                gone = max(snapshot.first_episode - known["first"], 0)
                gone_steps = max(snapshot.head.start - known["first_step"], 0)
                footage = {
                    "first": known["first"] + gone,
                    "stop": known["stop"] + len(seen),
                    "first_step": known["first_step"] + gone_steps,
                    "marks": np.concatenate([known["marks"][gone_steps:], *marks]),
                    "thumbnails": np.concatenate([known["thumbnails"][gone:], thumbnails]),
                }
                with self._lock:
                    self._hold(folder, snapshot, "frames", footage)

    def _recall(self, folder: BufferFolder, snapshot: Snapshot, name: str) -> Arrays:
        if not self._held.get(name):
            self._held[name] = kept.load(folder, snapshot, name)
        return self._held[name]

    def _hold(self, folder: BufferFolder, snapshot: Snapshot, name: str, arrays: Arrays) -> None:
        self._held[name] = arrays
        kept.save(folder, snapshot, name, arrays)


_assessors: weakref.WeakKeyDictionary[BufferFolder, Assessor] = weakref.WeakKeyDictionary()


def _frames(folder: BufferFolder, snapshot: Snapshot, number: int, key: Key, count: int) -> Iterator[np.ndarray]:
    """An episode's last `count` frames, or fewer if they are evicted meanwhile."""
    column = snapshot.columns[key]
    at_once = count if isinstance(column, EncodedColumn) else max(_RAW_BYTES_AT_ONCE // column.field.nbytes, 1)
    for start in range(-count, 0, at_once):
        piece = read_episode(folder, number, [key], slice(start, min(start + at_once, 0) or None), edited=False)
        if piece:
            yield from piece[key]


def _rows_from(rows: np.ndarray, places: np.ndarray, otherwise: object) -> np.ndarray:
    found = np.full((len(places), *rows.shape[1:]), otherwise, rows.dtype)
    is_there = (places >= 0) & (places < len(rows))
    found[is_there] = rows[places[is_there]]
    return found


def _data_spec(folder: BufferFolder) -> DataSpec:
    return EpisodeStore(folder.root, folder).data_spec
