"""The one write path: check a batch of steps, stage it, and commit together the episodes that it ends."""

import logging
import multiprocessing.util
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from lerobot_rl import durable
from lerobot_rl.errors import SchemaError, StorageError
from lerobot_rl.spec.episode import DONE, INDEX_COLUMNS, Columns, EpisodeOrigin, Schema, is_observation
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata
from lerobot_rl.store import forks, journal
from lerobot_rl.store.autosave import Autosave
from lerobot_rl.store.checks import StepCheck, complete_flags, infer_schema
from lerobot_rl.store.commit import Committer
from lerobot_rl.store.encoding import Encoder, first_layout
from lerobot_rl.store.finished import WholeEpisodes
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.journal import Journal
from lerobot_rl.store.lanes import Seat, seats_of
from lerobot_rl.store.layout import ID_BYTES, Head, Layout
from lerobot_rl.store.lock import after_write, in_turn, undisturbed
from lerobot_rl.store.recovery import recover
from lerobot_rl.store.staged_write import NO_STEPS, Batch, StagedWrite, commit_lanes, step_numbers
from lerobot_rl.store.staging import Numbering, Stage
from lerobot_rl.store.streams import Naming, Pieces, Steps, by_env, is_episode, metadata_of, split, take_metadata
from lerobot_rl.upstream import WriterBase

log = logging.getLogger(__name__)

_MOST_STAGED_PER_STREAM_WRITTEN = 64  # leaves room for that many asynchronous workers


class _Intake:
    """What steps pass through, for one layout."""

    def __init__(self, layout: Layout, frames: str | None) -> None:
        self.layout = layout
        self.check = StepCheck(layout.schema)
        self.encoder = Encoder(layout, frames)


class EpisodeWriter(WriterBase):
    """Takes the folder's write lock at its first write, and keeps it until `close`.

    `refusal` makes the writer read-only and says why. `sync=False` is for a draft folder that is synced as a whole.
    A client takes no lock, and commits in turn with the process that has it.
    """

    def __init__(
        self, folder: BufferFolder, *, refusal: str | None = None, sync: bool = True, is_client: bool = False
    ) -> None:
        super().__init__()
        self._folder = folder
        self.refusal = refusal
        self._sync = sync
        self._intake: _Intake | None = None
        self._warned: set[str] = set()
        self.is_shared = is_client  # whether its copies in other processes are clients
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        """The lock and the staged steps are the parent's."""
        self._is_client = self.is_shared
        self._committer: Committer | None = None
        self.stage: Stage | None = None  # made for the first step that has to wait; read it under `writing`
        self.numbering = Numbering()
        self._autosave = Autosave(self._folder)

    def committer(self) -> Committer:
        """Take the write lock now, and keep what an earlier writer left unfinished."""
        return undisturbed(self._folder, self._take_lock)

    def admit_clients(self) -> None:
        if not self._is_client:
            self.committer().lock.admit_clients()

    def share(self) -> None:
        self.admit_clients()
        self.is_shared = True

    def steps_written(self) -> int:
        return self._folder.head.stop + len(self.stage or ())

    def add(
        self, data: TensorDictBase, stream: Hashable = None, metadata: EpisodeMetadata = NO_METADATA
    ) -> torch.Tensor:
        """Write one step, or one step of each env in a batch."""
        if _checked(data).batch_size and not self._has_batch(stream) and is_episode(data):
            raise SchemaError(f"add takes one step, or one per env, but got {len(data)} in a row. Use extend.")
        return undisturbed(self._folder, self._write, by_env(data, stream, has_time=False), None, metadata)

    def extend(
        self,
        data: TensorDictBase,
        stream: Hashable = None,
        origin: EpisodeOrigin | None = None,
        metadata: EpisodeMetadata = NO_METADATA,
    ) -> torch.Tensor:
        """Write steps whose last batch dimension is time. Returns the numbers of the steps that were committed."""
        if not _checked(data).batch_size:
            raise SchemaError("extend takes steps with a batch size of [T] or [envs, T]; use add for one step.")
        return undisturbed(self._folder, self._write, by_env(data, stream, has_time=True), origin, metadata)

    def write(self, columns: Columns, origin: EpisodeOrigin | None = None) -> torch.Tensor:
        """As `extend`, for the arrays of one env.

        Images may be `EncodedFrames`, whose bytes an encoded column stores as they are. Index columns are made anew.
        Columns that hold a task or a per-episode value are stored once for each episode.
        """
        columns = {key: column for key, column in columns.items() if key not in INDEX_COLUMNS}
        count = len(next(iter(columns.values()), ()))
        steps = Steps.of_one_env(columns, None, count) if count else None
        return undisturbed(self._folder, self._write, steps, origin, NO_METADATA)

    def discard(self, stream: Hashable = None) -> None:
        """Drop a stream's unfinished episode, or that of each env in it, from memory and from disk."""
        after_write(undisturbed, self._folder, self._discard, stream)

    def flush(self) -> None:
        """Commit every unfinished episode as truncated."""
        after_write(undisturbed, self._folder, self._flush)

    def cut(self, stream: Hashable) -> None:
        """Commit a stream's unfinished episode, or that of each env in it, as truncated."""
        after_write(undisturbed, self._folder, self._cut, stream)

    def close(self) -> None:
        after_write(undisturbed, self._folder, self._close)

    def clear(self) -> None:
        undisturbed(self._folder, self._clear)

    def clone(self, source: BufferFolder, head: Head) -> None:
        committer = self.committer()
        undisturbed(self._folder, in_turn, committer.lock, committer.clone, source, head)

    def _take_lock(self) -> Committer:
        if self.refusal:
            raise StorageError(f"Cannot write to {self._folder.root}: {self.refusal}.")
        if self._committer is None:
            committer = Committer(self._folder, sync=self._sync, is_client=self._is_client)
            if self._is_client:
                in_turn(committer.lock, committer.check_in_place)
                # A process that `multiprocessing` started runs these as it ends, and no other exit handler.
                multiprocessing.util.Finalize(self, _close_if_alive, [weakref.ref(self)], exitpriority=0)
            else:
                in_turn(committer.lock, recover, self._folder, committer)
            self._committer = committer
        return self._committer

    def _has_batch(self, stream: Hashable) -> bool:
        stage = self.stage
        return stage is not None and (stream, Naming.BY_ROW, None) in stage.lanes.seats

    def _write(self, steps: Steps | None, origin: EpisodeOrigin | None, metadata: EpisodeMetadata) -> torch.Tensor:
        """Check everything, then commit the episodes that ended and stage the rest."""
        committer = self._committer or self._take_lock()
        if steps is None:
            return NO_STEPS
        if self._autosave.is_due():  # first, so that a disk error refuses these steps and they can be written again
            self._save()
        columns = steps.columns
        once = take_metadata(columns)
        intake = self._intake_for(steps)
        unusable = intake.check(columns)
        intake.encoder.decode_raw_columns(columns)
        if not (origin or once) and self._step_on(steps, metadata):
            return NO_STEPS

        pieces = split(steps, intake.check.observations, unusable)
        batch = Batch(steps, pieces, metadata_of(pieces, once, metadata) if once or metadata else None)
        _check_lengths(pieces, self._folder.capacity)
        if origin:
            _check_origin(origin, pieces, self._folder.capacity)
        self._intake = intake
        seats = {} if self.stage is None else self.stage.lanes.seats
        if origin or (seats.keys().isdisjoint(seats_of(steps)) and pieces.ends.all()):
            whole = batch.whole_episodes(intake.encoder, pieces.ends)
            return in_turn(committer.lock, self._commit_whole, committer, whole, origin)
        stage = self._stage_for(intake, committer)
        self._autosave.note_staged(self._save)
        return StagedWrite(stage, committer, batch).run(self._folder.capacity)

    def _step_on(self, steps: Steps, metadata: EpisodeMetadata) -> bool:
        """Stage one more step of each env, if there is nothing else to do."""
        stage = self.stage
        done = steps.columns[DONE]
        if stage is None or len(done) > len(steps.ids) or np.count_nonzero(done):
            return False
        if not 0 < len(stage) <= self._folder.capacity - len(done):
            return False
        lanes = stage.lanes.of(steps)
        if metadata is not NO_METADATA and not stage.has_metadata(lanes, metadata):
            return False
        self._autosave.note_staged(self._save)
        return stage.step_on(lanes, steps.columns)

    def _intake_for(self, steps: Steps) -> _Intake:
        intake = self._current_intake()
        if intake is None:
            complete_flags(steps.columns)
            layout = first_layout(infer_schema(steps.columns), steps.columns, self._folder.frames)
            return _Intake(layout, self._folder.frames)
        if steps.naming == Naming.BY_TRAJECTORY:
            self._allow_for_collector(steps, intake.layout.schema)
        return intake

    def _current_intake(self) -> _Intake | None:
        """For the folder's schema, which is open until a step is staged or stored."""
        if self.stage:
            return self._intake
        files = self._folder.files
        if files is None:
            return None
        if self._intake and self._intake.layout == files.layout:
            return self._intake
        return _Intake(files.layout, self._folder.frames)

    def _stage_for(self, intake: _Intake, committer: Committer) -> Stage:
        if self.stage is not None and self.stage.encoder is not intake.encoder:
            self._remove_stage()  # which is empty
        if self.stage is None:
            committer.check_in_place()
            new = Journal(self._folder.root, committer.lock.new_journal_id(), intake.layout)
            committer.lock.journals[new.id] = new
            self.stage = Stage(new, intake.encoder, self.numbering)
        if self._autosave.has_failed:
            self.stage.journal.may_link = False
        return self.stage

    def _commit_whole(
        self, committer: Committer, whole: list[WholeEpisodes], origin: EpisodeOrigin | None
    ) -> torch.Tensor:
        before = self._folder.head.stop
        if whole:
            committer.append(whole, origin)
        return step_numbers(before, self._folder.head.stop)

    def _save(self) -> None:
        """Make every staged step outlast a kill."""
        to_sync = []
        if self.stage:
            assert self._committer
            with durable.disk_errors(self._committer.action):
                self._committer.check_in_place()
                to_sync = self.stage.save()
        self._autosave.note_saved(to_sync)

    def _cut(self, stream: Hashable) -> None:
        if self.stage is not None:
            self._commit_seats(self.stage, self.stage.lanes.seats_in(stream))

    def _flush(self) -> None:
        if self.stage is not None:
            self._commit_seats(self.stage, list(self.stage.lanes.seats))
            self._remove_stage()
        if self._committer and self._committer.lock.turn and not self._is_client:
            in_turn(self._committer.lock, recover, self._folder, self._committer)  # what killed clients left

    def _commit_seats(self, stage: Stage, seats: list[Seat]) -> None:
        lanes = stage.lanes.of_seats(seats)
        if self._autosave.has_failed:
            stage.journal.may_link = False
        commit_lanes(stage, self._take_lock(), lanes)
        stage.clear(lanes)
        stage.release(seats)

    def _remove_stage(self) -> None:
        """Once it is empty."""
        assert self.stage is not None and self._committer
        if self.stage.is_in_doubt:
            in_turn(self._committer.lock, self._committer.confirm)
        with durable.disk_errors(self._committer.action):
            journal.delete(self._folder.root, self.stage.journal.id)
        self.stage = None
        self._autosave.note_saved()

    def _close(self) -> None:
        self._flush()
        self._committer = None
        self.refusal = "it is closed"

    def _clear(self) -> None:
        committer = self._take_lock()
        in_turn(committer.lock, committer.evict_all)
        if self.stage is not None:
            self._drop(self.stage, list(self.stage.lanes.seats))

    def _discard(self, stream: Hashable) -> None:
        if self.stage is not None:
            self._drop(self.stage, self.stage.lanes.seats_in(stream))

    def _drop(self, stage: Stage, seats: list[Seat]) -> None:
        """Forget unfinished episodes, for good."""
        with durable.disk_errors(f"discard an unfinished episode of {self._folder.root}"):
            stage.discard(stage.lanes.of_seats(seats))
        stage.release(seats)

    def _allow_for_collector(self, steps: Steps, schema: Schema) -> None:
        """A stock collector has no policy outputs in its random frames, and does not say when it drops a trajectory."""
        self._drop_late_outputs(steps.columns, schema)
        if self.stage is not None and len(self.stage.lanes.seats) > _MOST_STAGED_PER_STREAM_WRITTEN * len(steps.ids):
            self._warn_once(
                "Unfinished trajectories are piling up. "
                "Give a collector that has reset_at_each_iter=True set_truncated=True as well, or call flush."
            )

    def _drop_late_outputs(self, columns: Columns, schema: Schema) -> None:
        unknown = [key for key in columns if key not in schema and key[0] != "next"]
        for key in unknown:
            if not is_observation(key):
                self._warn_once(f"The collector's '{key[0]}' is not stored, as the first steps lacked it.")
                del columns[key]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


def close_quietly(writer: EpisodeWriter) -> None:
    """At exit, or when a buffer is dropped, keep its unfinished episodes. There is nobody left to raise to."""
    try:
        writer.close()
    except StorageError as error:
        log.error("Unfinished episodes were lost: %s", error)


def _close_if_alive(reference: weakref.ref[EpisodeWriter]) -> None:
    writer = reference()
    if writer is not None:
        close_quietly(writer)


def _checked(data: Any) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise SchemaError(f"Steps must be a TensorDict, not a {type(data).__name__}.")
    return data


def _check_lengths(pieces: Pieces, capacity: int) -> None:
    longest = pieces.lengths.max()
    if longest > capacity:
        raise SchemaError(
            f"An episode of {longest:,} steps exceeds the capacity of {capacity:,}. "
            "Write it in shorter parts, or to a larger buffer."
        )


def _check_origin(origin: EpisodeOrigin, pieces: Pieces, capacity: int) -> None:
    match origin:
        case (str() | bytes() as sender, int() as sequence) if 0 <= sequence < 2**63 and _names_sender(sender):
            if not pieces.ends.all() or pieces.lengths.sum() > capacity:
                raise SchemaError("Steps with an origin must end with 'next.done' and fit in the capacity.")
        case _:
            raise SchemaError(f"An origin is a sender's name and a sequence number from 0 up, not {origin!r}.")


def _names_sender(sender: str | bytes) -> bool:
    return isinstance(sender, str) or len(sender) == ID_BYTES
