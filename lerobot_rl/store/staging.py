"""A writer's episodes under way. Each operation is one pass over arrays, whatever the number of envs.

A write that fails must change nothing, so steps are staged in three moves. `prepare` does all that can fail. `put`
copies them into slots beyond the lanes' lengths, where nobody looks. `accept` moves the lengths. The last two may be
repeated after an interrupt.
"""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.spec.episode import DONE, EPISODE, FRAME_ID, Columns, rows_differ
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata
from lerobot_rl.store import frame_files
from lerobot_rl.store.encoding import Encoder, with_references
from lerobot_rl.store.frame_files import ChunkWriter, Place
from lerobot_rl.store.journal import Journal, JournalEpisodes, stretches
from lerobot_rl.store.lanes import Lanes, Seat
from lerobot_rl.store.layout import FRAME_REFERENCE, ID_BYTES
from lerobot_rl.store.streams import Pieces, spread

FIRST_EPISODE = 1 << 31
"""Episodes under way are numbered from here, far above any stored one."""

_COMMITS_REMEMBERED = 256
_MANY_BYTES = 1 << 16
_ONE = np.array(1)  # NumPy converts an int anew at each use


class Numbering:
    """What outlasts a writer's stages: the next episode's number, and where the latest episodes were committed."""

    def __init__(self) -> None:
        self._next = FIRST_EPISODE
        self.commits: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=_COMMITS_REMEMBERED)

    def take(self, count: int) -> np.ndarray:
        self._next += count
        return np.arange(self._next - count, self._next)


class _Tail(NamedTuple):
    """Of a lane with encoded frames."""

    fingerprint: list[Any]  # of the frames after its last step
    chunks: frozenset[Place]  # that its last steps used, and its next may


class Addition(NamedTuple):
    """Steps on their way into lanes, each of which gets one piece."""

    lanes: np.ndarray
    episodes: np.ndarray
    lengths: np.ndarray  # that the lanes will have
    metadata: dict[int, EpisodeMetadata]  # that they will have, by lane, if these steps came with any
    tails: dict[int, _Tail]
    columns: Columns  # with references in place of encoded frames
    step_lanes: np.ndarray
    step_episodes: np.ndarray
    times: np.ndarray

    def without(self, ended: np.ndarray) -> "Addition":
        """What is left to `accept` once the episodes of some of its pieces have been committed."""
        return self._replace(lanes=self.lanes[~ended], episodes=self.episodes[~ended], lengths=self.lengths[~ended])


class Stage:
    def __init__(self, journal: Journal, encoder: Encoder, numbering: Numbering) -> None:
        self.journal = journal
        self.lanes = Lanes()
        self.numbering = numbering
        self.metadata: dict[int, EpisodeMetadata] = {}  # by lane
        self.encoder = encoder
        self.revision = 0  # counts the changes to what is under way
        self.is_in_doubt = False  # whether a commit that got through may not have been synced
        self._tails: dict[int, _Tail] = {}
        self._noted: dict[int, EpisodeMetadata] = {}  # what the journal has of `metadata`
        layout = journal.layout
        self._observations = {key: ("next", *key) for key in layout.observations}
        self._exact = [key for key in layout.observations if key not in layout.encoded]
        self._others = [key for key in layout.recorded_keys if key not in layout.observations]

    def __len__(self) -> int:
        return int(np.add.reduce(self.lanes.lengths))

    def __bool__(self) -> bool:
        return bool(np.count_nonzero(self.lanes.lengths))

    def step_on(self, lanes: np.ndarray, columns: Columns) -> bool:
        """Nearly every `add`: a step that continues each lane's episode, in room that it has, and ends none.

        The three moves are then one. False, with nothing changed, if these steps are not of that kind.
        """
        state = self.lanes
        times = state.lengths[lanes]
        later = times + _ONE
        if self.journal.layout.encoded or np.count_nonzero(times) < len(lanes) or not state.have_room(lanes, later):
            return False
        slots = state.slots(lanes, times)
        for part in stretches(len(lanes), self.journal.layout):
            for key in self._exact:
                if not _are_equal(self.journal.items[key][slots[part]], columns[key][part]):
                    return False
        self._put_steps(columns, slots, state.slots(lanes, later), state.episodes[lanes], later)
        self.revision += 1
        state.lengths[lanes] = later
        return True

    def has_metadata(self, lanes: np.ndarray, metadata: EpisodeMetadata) -> bool:
        """Whether it is only a task, which the episodes of these lanes have already."""
        known = list(map(self.metadata.get, lanes.tolist()))
        return not metadata.values and known.count(metadata) == len(known)

    def jumps(self, lanes: np.ndarray, columns: Columns, rows: np.ndarray) -> list[int]:
        """The lanes whose episodes under way do not lead to the observations in their `rows`."""
        lengths = self.lanes.lengths[lanes]
        if np.count_nonzero(lengths) < len(lanes):
            under_way = np.flatnonzero(lengths)
            rows = rows[under_way]
            lanes = lanes[under_way]
            lengths = lengths[under_way]
        slots = self.lanes.slots(lanes, lengths)
        is_everything = len(rows) == len(columns[DONE])
        jumped = set()
        for part in stretches(len(lanes), self.journal.layout):
            for key in self._exact:
                given = columns[key][part if is_everything else rows[part]]
                if not _are_equal(self.journal.items[key][slots[part]], given):
                    jumped.update(lanes[part][rows_differ(self.journal.fields[key][slots[part]], given)].tolist())
        if self.encoder.cameras:
            for lane, row in zip(lanes.tolist(), rows.tolist(), strict=True):
                if self._tails[lane].fingerprint != self.encoder.fingerprint(columns, row):
                    jumped.add(lane)
        return sorted(jumped)

    def prepare(
        self,
        lanes: np.ndarray,
        before: np.ndarray,
        columns: Columns,
        pieces: Pieces,
        metadata: dict[int, EpisodeMetadata],
    ) -> Addition:
        """For each piece, to follow the first `before` steps of its lane."""
        lengths = before + pieces.lengths
        self.lanes.reserve(self.journal, lanes, lengths)
        episodes = self.lanes.episodes[lanes]
        beginning = len(before) - int(np.count_nonzero(before))
        if beginning:
            episodes[before == 0] = self.numbering.take(beginning)

        tails: dict[int, _Tail] = {}
        if self.journal.layout.encoded:
            columns, tails = self._write_frames(lanes, episodes, before, columns, pieces)
        count = len(columns[DONE])
        if count == len(lanes) == np.count_nonzero(pieces.lengths):  # a step for each, as from `add`
            return Addition(lanes, episodes, lengths, metadata, tails, columns, lanes, episodes, before)
        if pieces.lengths.sum() < count:
            rows = spread(pieces.starts, pieces.lengths)
            columns = {key: column[rows] for key, column in columns.items()}
        by_step = np.repeat(lanes, pieces.lengths), np.repeat(episodes, pieces.lengths), spread(before, pieces.lengths)
        return Addition(lanes, episodes, lengths, metadata, tails, columns, *by_step)

    def put(self, addition: Addition) -> None:
        fields = self.journal.fields
        items = self.journal.items
        columns = addition.columns
        times = addition.times
        slots = self.lanes.slots(addition.step_lanes, times)
        if np.count_nonzero(times) < len(times):
            firsts = np.flatnonzero(times == 0)
            first_slots = slots[firsts]
            fields[EPISODE][first_slots] = addition.step_episodes[firsts]
            fields[FRAME_ID][first_slots] = 0
            for key in self._observations:
                _scatter(items[key], first_slots, columns[key][firsts])
        following = self.lanes.slots(addition.step_lanes, times + 1)
        self._put_steps(columns, slots, following, addition.step_episodes, times + 1)

    def accept(self, addition: Addition) -> None:
        self.revision += 1
        self.metadata.update(addition.metadata)
        self._tails.update(addition.tails)
        self.lanes.episodes[addition.lanes] = addition.episodes
        self.lanes.lengths[addition.lanes] = addition.lengths

    def finished(
        self, lanes: np.ndarray, episodes: np.ndarray, lengths: np.ndarray, metadata: dict[int, EpisodeMetadata]
    ) -> JournalEpisodes:
        """The episodes of these lanes, with any steps that have been `put`, and the `metadata` that came with those."""
        known = self.metadata | metadata
        all_metadata = list(map(known.get, lanes.tolist(), itertools.repeat(NO_METADATA)))

        def slots_of(places: np.ndarray, times: np.ndarray) -> np.ndarray:
            return self.lanes.slots(lanes[places], times)

        return JournalEpisodes(self.journal, episodes, lengths, all_metadata, slots_of)

    def clear(self, lanes: np.ndarray, *, keep_metadata: bool = False) -> None:
        """Free lanes whose episodes are stored or discarded."""
        self.revision += 1
        self.lanes.sealed[lanes] = 0
        self.lanes.lengths[lanes] = 0
        self.lanes.episodes[lanes] = 0
        tables: list[dict[int, Any]] = [self._noted, self._tails, {} if keep_metadata else self.metadata]
        for by_lane in tables:
            for lane in lanes.tolist() if by_lane else ():
                by_lane.pop(lane, None)

    def release(self, seats: list[Seat]) -> None:
        """Give up the lanes of those that have no episode under way, nor one that was cut and may go on."""
        for seat in seats:
            lanes = self.lanes.seats.get(seat)
            if lanes is None or np.count_nonzero(self.lanes.lengths[lanes]):
                continue
            if not self.metadata or self.metadata.keys().isdisjoint(lanes.tolist()):
                self.lanes.release(seat)

    def delete_frames(self, episodes: np.ndarray) -> None:
        """Of episodes that are durably stored or discarded."""
        if self.journal.layout.encoded:
            for episode in episodes.tolist():
                with contextlib.suppress(OSError):  # it then goes with the journal
                    frame_files.delete(self.journal.frames_path(episode))

    def discard(self, lanes: np.ndarray) -> None:
        episodes = self.lanes.episodes[lanes]
        under_way = lanes[self.lanes.lengths[lanes] > 0]
        try:
            surely(functools.partial(self.clear, lanes))  # first, or a reader would trust a disowned slot
        finally:
            if len(under_way):
                self.journal.disown(self.lanes.pages[under_way, 0])
        self.delete_frames(episodes)

    def save(self) -> list[Path]:
        """Seal the latest steps, so that they outlast a kill. Returns what to sync for them to outlast a power loss."""
        state = self.lanes
        lanes = np.flatnonzero(state.lengths > state.sealed)
        if not len(lanes):
            return []
        changed = {
            lane: metadata
            for lane, metadata in self.metadata.items()
            if state.lengths[lane] and metadata is not self._noted.get(lane, NO_METADATA)
        }
        if changed:
            self.journal.note_metadata({int(state.episodes[lane]): metadata for lane, metadata in changed.items()})
            self._noted.update(changed)

        counts = state.lengths[lanes] - state.sealed[lanes]
        times = spread(state.sealed[lanes], counts)
        step_lanes = np.repeat(lanes, counts)
        self.journal.seal(state.slots(step_lanes, times), state.slots(step_lanes, times + 1))
        state.sealed[lanes] = state.lengths[lanes]
        return self.journal.paths_to_sync(state.episodes[lanes].tolist())

    def _put_steps(
        self, columns: Columns, slots: np.ndarray, following: np.ndarray, episodes: np.ndarray, later: np.ndarray
    ) -> None:
        """Their own observations are there already. The next ones go into the `following` slots, with their stamps."""
        items = self.journal.items
        for key in self._others:
            _scatter(items[key], slots, columns[key])
        self.journal.fields[EPISODE][following] = episodes
        self.journal.fields[FRAME_ID][following] = later
        for key, next_key in self._observations.items():
            _scatter(items[key], following, columns[next_key])

    def _write_frames(
        self, lanes: np.ndarray, episodes: np.ndarray, before: np.ndarray, columns: Columns, pieces: Pieces
    ) -> tuple[Columns, dict[int, _Tail]]:
        """Append each piece's encoded frames to its episode's file, which is open only meanwhile."""
        encoder = self.encoder
        references = {key: np.zeros(len(columns[DONE]), FRAME_REFERENCE) for key in encoder.keys}
        tails = {}
        by_piece = np.stack([lanes, episodes, before, pieces.starts, pieces.lengths], axis=1)
        for lane, episode, had, start, length in by_piece.tolist():
            if not length:
                continue
            rows = slice(start, start + length)
            frames = encoder.encode(columns, rows, begins=not had)
            descriptor = os.open(self.journal.frames_path(episode), os.O_WRONLY | (0 if had else os.O_CREAT), 0o666)
            try:
                end = max(os.fstat(descriptor).st_size, ID_BYTES)
                chunks = ChunkWriter(descriptor, end, self._tails[lane].chunks if had else frozenset())
                for key, values in with_references(frames, chunks).items():
                    values["episode"] = episode
                    references[key][rows] = values
            finally:
                os.close(descriptor)
            tails[lane] = _Tail(encoder.fingerprint(columns, rows.stop - 1, ("next",)), frozenset(chunks.used))
        return columns | references, tails


def surely(change: Callable[[], None]) -> None:
    """Make a change that may be repeated, to its end even if it is interrupted."""
    try:
        change()
    except BaseException:
        change()
        raise


def _scatter(items: np.ndarray, slots: np.ndarray, column: np.ndarray) -> None:
    items[slots] = np.frombuffer(np.ascontiguousarray(column), items.dtype)


def _are_equal(items: np.ndarray, column: np.ndarray) -> bool:
    """Bit for bit. A few bytes are compared soonest as `bytes`, and many without those copies."""
    if items.nbytes < _MANY_BYTES or items.nbytes % 8:
        return items.tobytes() == column.tobytes()
    return np.array_equal(np.frombuffer(items, np.uint64), np.frombuffer(np.ascontiguousarray(column), np.uint64))
