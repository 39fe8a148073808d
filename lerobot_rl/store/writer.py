"""The one write path: check steps, stage them per stream, and commit each episode when it ends."""

import itertools
import logging
import multiprocessing.util
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from tensordict import TensorDictBase

from lerobot_rl import durable
from lerobot_rl.errors import SchemaError, StorageError
from lerobot_rl.media import jpeg
from lerobot_rl.media.encoded import Codec, EncodedFrames
from lerobot_rl.spec.episode import BOOKKEEPING, DONE, INDEX_COLUMNS, Columns, EpisodeOrigin, Schema, is_observation
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata, is_metadata, metadata_for_each, split_metadata
from lerobot_rl.store import forks
from lerobot_rl.store.autosave import Autosave
from lerobot_rl.store.checks import StepCheck, complete_flags, infer_schema
from lerobot_rl.store.commit import Committer, Finished
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.journal import Journal
from lerobot_rl.store.layout import ID_BYTES, Head, Layout
from lerobot_rl.store.lock import after_write, in_turn, undisturbed
from lerobot_rl.store.recovery import recover
from lerobot_rl.store.staging import NOTHING_STAGED, Staged, Stager
from lerobot_rl.store.streams import TRAJECTORY, belongs_to, by_stream, is_episode, pieces, take_metadata
from lerobot_rl.upstream import WriterBase, has_entry, to_columns

log = logging.getLogger(__name__)

_MOST_STAGED_PER_STREAM_WRITTEN = 64  # leaves room for that many asynchronous workers


class _Intake(NamedTuple):
    """What steps pass through, for one schema."""

    check: StepCheck
    stager: Stager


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
        self._staged: dict[Hashable, Staged] = {}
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
        return self._folder.head.stop + sum(staged.length for staged in list(self._staged.values()))

    def add(
        self, data: TensorDictBase, stream: Hashable = None, metadata: EpisodeMetadata = NO_METADATA
    ) -> torch.Tensor:
        """Write one step, or one step of each env in a batch."""
        if _checked(data).batch_size or has_entry(data, "collector"):
            if (stream, "env", 0) not in self._staged and is_episode(data):
                raise SchemaError(f"add takes one step, or one per env, but got {len(data)} in a row. Use extend.")
            return self.extend(data.unsqueeze(-1), stream, None, metadata)
        streams = [(stream, to_columns(data, BOOKKEEPING, add_time=True))]
        return undisturbed(self._folder, self._write, streams, None, metadata)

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
        streams = list(by_stream(data, stream))
        if data.get(TRAJECTORY, None) is not None:
            self._allow_for_collector(streams)
        return undisturbed(self._folder, self._write, streams, origin, metadata)

    def write(self, streams: Iterable[tuple[Hashable, Columns]], origin: EpisodeOrigin | None = None) -> torch.Tensor:
        """Check everything, then commit the episodes that ended and stage the rest.

        Images may be `EncodedFrames`, whose bytes an encoded column stores as they are. Index columns are made anew.
        Columns that hold a task or a per-episode value are stored once for each episode.
        """
        unindexed = ((name, _without_index_columns(columns)) for name, columns in streams)
        return undisturbed(self._folder, self._write, unindexed, origin, NO_METADATA)

    def discard(self, stream: Hashable = None) -> None:
        """Drop a stream's unfinished episode, or that of each env in it, from memory and from disk."""
        after_write(undisturbed, self._folder, self._discard, stream)

    def flush(self) -> None:
        """Commit every unfinished episode as truncated."""
        after_write(undisturbed, self._folder, self._flush)

    def cut(self, stream: Hashable) -> None:
        """Commit one stream's unfinished episode as truncated."""
        after_write(undisturbed, self._folder, self._flush, [stream])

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

    def _write(
        self, streams: Iterable[tuple[Hashable, Columns]], origin: EpisodeOrigin | None, metadata: EpisodeMetadata
    ) -> torch.Tensor:
        committer = self._committer or self._take_lock()
        if self._autosave.is_due():  # first, so that a disk error refuses these steps and they can be written again
            self._save()
        intake = self._intake if self._staged else self._stored_intake()
        changes: dict[Hashable, Staged | None] = {}
        finished: list[Finished] = []
        count = 0
        for stream, columns in streams:
            metadata_columns = take_metadata(columns)
            intake = intake or self._intake_for(_first_layout(self._folder, columns))
            intake.check(columns)
            intake.stager.decode_raw_columns(columns)
            staged = None if origin else changes.get(stream, self._staged.get(stream))
            changes[stream] = self._continue(stream, staged, columns, intake, finished, metadata_columns, metadata)
            count += len(columns[DONE])
        if origin:
            _check_origin(origin, finished, unfinished=any(changes.values()), capacity=self._folder.capacity)
            changes = {}
        self._intake = intake
        if intake and any(changes.values()):
            self._autosave.note_staged(count * intake.stager.step_bytes, self._save)
        if not finished:
            self._stage(changes)
            return _NO_STEPS
        return in_turn(committer.lock, self._commit, committer, finished, changes, origin)

    def _save(self) -> None:
        """Move every unfinished episode's latest steps from memory to its journal."""
        if self._staged:
            assert self._committer
            with durable.disk_errors(self._committer.action):
                self._committer.check_in_place()
                for stream, staged in list(self._staged.items()):
                    if staged.pieces:
                        self._save_stream(stream, staged)
        self._autosave.note_all_saved()

    def _save_stream(self, stream: Hashable, staged: Staged) -> None:
        assert self._intake and self._committer
        stager = self._intake.stager
        lock = self._committer.lock
        journal = staged.journal or Journal(self._folder.root, stager.layout, lock.new_journal_id())
        # Before it has a file, or an interrupt could leave these steps in two journals.
        lock.journals[journal.id] = journal
        staged = staged._replace(journal=journal)
        self._staged[stream] = staged
        self._staged[stream] = stager.saved(staged, journal)
        self._autosave.note_written(journal)

    def _flush(self, only: list[Hashable] | None = None) -> None:
        streams = [stream for stream in self._staged if only is None or stream in only]
        if streams and self._intake:
            finished = [self._intake.stager.finished(stream, self._staged[stream]) for stream in streams]
            committer = self._take_lock()
            in_turn(committer.lock, self._commit, committer, finished, dict.fromkeys(streams), None)
        if only is None and self._committer and self._committer.lock.turn and not self._is_client:
            in_turn(self._committer.lock, recover, self._folder, self._committer)  # what killed clients left

    def _close(self) -> None:
        self._flush()
        self._committer = None
        self.refusal = "it is closed"

    def _clear(self) -> None:
        committer = self._take_lock()
        in_turn(committer.lock, committer.evict_all)
        self._drop(list(self._staged))

    def _discard(self, stream: Hashable) -> None:
        self._drop([name for name in self._staged if belongs_to(name, stream)])

    def _drop(self, streams: list[Hashable]) -> None:
        """Forget unfinished episodes, for good."""
        journals = [self._staged[stream].journal for stream in streams]
        try:
            with durable.disk_errors(f"discard an unfinished episode of {self._folder.root}"):
                for journal in filter(None, journals):
                    journal.discard()
        finally:
            self._stage(dict.fromkeys(streams))

    def _allow_for_collector(self, streams: list[tuple[Hashable, Columns]]) -> None:
        """A stock collector has no policy outputs in its random frames, and does not say when it drops a trajectory."""
        schema = self._intake.check.schema if self._staged and self._intake else self._folder.schema
        if schema:
            for _, columns in streams:
                self._drop_late_outputs(columns, schema)
        if streams and len(self._staged) > _MOST_STAGED_PER_STREAM_WRITTEN * len(streams):
            self._warn_once(
                "Unfinished trajectories are piling up, and cannot be sampled. "
                "Give a collector that has reset_at_each_iter=True set_truncated=True as well, or call flush."
            )

    def _drop_late_outputs(self, columns: Columns, schema: Schema) -> None:
        unknown = [key for key in columns if key not in schema and key[0] != "next"]
        for key in unknown:
            if not (is_observation(key) or is_metadata(key, columns[key])):
                self._warn_once(f"The collector's '{key[0]}' is not stored, as the first steps lacked it.")
                del columns[key]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def _stored_intake(self) -> _Intake | None:
        """For the folder's schema, which is open until a step is staged or stored."""
        files = self._folder.files
        if files is None:
            return None
        if self._intake and self._intake.stager.layout is files.layout:
            return self._intake
        return self._intake_for(files.layout)

    def _intake_for(self, layout: Layout) -> _Intake:
        codecs = {key: _codec(self._folder, layout.schema[key].shape) for key in layout.encoded}
        return _Intake(StepCheck(layout.schema), Stager(layout, codecs))

    def _continue(
        self,
        stream: Hashable,
        staged: Staged | None,
        columns: Columns,
        intake: _Intake,
        finished: list[Finished],
        metadata_columns: Columns,
        metadata: EpisodeMetadata,
    ) -> Staged | None:
        """Append one stream's steps to `staged`; add what ends to `finished`, and return what does not.

        Each episode gets what `metadata_columns` hold for it, and then the `metadata` that is for all.
        """
        check, stager = intake
        if staged and not stager.leads_to(staged, columns):
            log.warning("An unfinished episode does not lead to the next step written, so it is kept as truncated.")
            finished.append(stager.finished(stream, staged))
            staged = None
        together = not staged and not stager.layout.encoded and len(columns[DONE]) <= self._folder.capacity
        for piece, ends in pieces(
            columns | metadata_columns if metadata_columns else columns, check, together=together
        ):
            if together and len(piece[DONE]) > 1 and piece[DONE][:-1].any():
                finished.append(
                    stager.several(stream, piece, metadata_for_each(metadata_columns, piece[DONE], metadata))
                )
                continue
            its_metadata = metadata
            if metadata_columns:
                _, from_columns = split_metadata({key: piece[key] for key in metadata_columns})
                its_metadata = from_columns.updated(metadata)
            length = len(piece[DONE]) + (staged.length if staged else 0)
            if length > self._folder.capacity:
                self._refuse_overlong(stream, length, is_staged=bool(staged))
            if ends and not staged:
                finished.append(stager.whole(stream, piece, its_metadata))
                continue
            staged = stager.extended(staged or NOTHING_STAGED, piece, its_metadata)
            if ends:
                finished.append(stager.finished(stream, staged))
                staged = None
        return staged

    def _refuse_overlong(self, stream: Hashable, length: int, *, is_staged: bool) -> NoReturn:
        message = f"An episode of {length:,} steps exceeds the capacity of {self._folder.capacity:,}."
        if is_staged and stream in self._staged:
            self._drop([stream])  # or the next write would commit its start in place of the whole buffer
            message += " Its staged steps are dropped."
        raise SchemaError(message)

    def _commit(
        self, committer: Committer, finished: list[Finished], changes: dict[Any, Any], origin: EpisodeOrigin | None
    ) -> torch.Tensor:
        assert self._intake
        before = self._folder.head
        try:
            committer.append(finished, self._intake.stager.layout, origin)
            self._stage(changes)
        except BaseException:
            # After a disk error or an interrupt, staged steps stay for a retry unless their commit got through.
            stops = itertools.accumulate(episode.length for episode in finished)
            committed_steps = self._folder.head.stop - before.stop
            stored = finished[: sum(stop <= committed_steps for stop in stops)]
            if len(stored) < len(finished):
                changes = {episode.stream: None for episode in stored if episode.stream in changes}
            self._stage(changes)
            raise
        return torch.arange(before.stop, self._folder.head.stop)

    def _stage(self, changes: dict[Hashable, Staged | None]) -> None:
        for stream, staged in changes.items():
            if staged:
                self._staged[stream] = staged
            else:
                self._staged.pop(stream, None)
        if not self._staged:
            self._autosave.note_all_saved()


_NO_STEPS = torch.zeros(0, dtype=torch.int64)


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


def _without_index_columns(columns: Columns) -> Columns:
    return {key: column for key, column in columns.items() if key not in INDEX_COLUMNS}


def _checked(data: Any) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise SchemaError(f"Steps must be a TensorDict, not a {type(data).__name__}.")
    return data


def _codec(folder: BufferFolder, shape: tuple[int, ...]) -> Codec:
    """How this buffer stores images that are given as pixels."""
    return Codec.JPEG if folder.frames == "jpeg" and jpeg.suits(shape) else Codec.RAW


def _first_layout(folder: BufferFolder, columns: Columns) -> Layout:
    """The layout that a buffer's first steps give it. Images are encoded if they come so, or are to become JPEG."""
    complete_flags(columns)
    schema = infer_schema(columns)
    images = [key for key, field in schema.items() if field.is_image]
    given_encoded = [key for key in images if isinstance(columns[key], EncodedFrames)]
    to_encode = [key for key in images if _codec(folder, schema[key].shape) == Codec.JPEG]
    return Layout(schema, {*given_encoded, *to_encode})


def _check_origin(origin: EpisodeOrigin, finished: list[Finished], *, unfinished: bool, capacity: int) -> None:
    match origin:
        case (str() | bytes() as sender, int() as sequence) if 0 <= sequence < 2**63 and _names_sender(sender):
            if unfinished or sum(episode.length for episode in finished) > capacity:
                raise SchemaError("Steps with an origin must end with 'next.done' and fit in the capacity.")
        case _:
            raise SchemaError(f"An origin is a sender's name and a sequence number from 0 up, not {origin!r}.")


def _names_sender(sender: str | bytes) -> bool:
    return isinstance(sender, str) or len(sender) == ID_BYTES
