"""The one write path: check steps, stage them per stream, and commit each episode when it ends."""

import itertools
import logging
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from lerobot_rl.episode import DONE, TRUNCATED, Columns, Key, is_observation, rows_differ
from lerobot_rl.errors import SchemaError, StorageError
from lerobot_rl.replay.checks import BOOKKEEPING, StepCheck, complete_flags, infer_schema
from lerobot_rl.replay.disk import forks
from lerobot_rl.replay.disk.commit import Committer, Finished, Origin
from lerobot_rl.replay.disk.folder import BufferFolder
from lerobot_rl.replay.disk.layout import Head
from lerobot_rl.replay.disk.lock import after_write, undisturbed
from lerobot_rl.upstream import WriterBase, to_columns

log = logging.getLogger(__name__)

_TRAJECTORY = ("collector", "traj_ids")
_MOST_STAGED_PER_STREAM_WRITTEN = 64  # leaves room for that many asynchronous workers


class Staged(NamedTuple):
    """An unfinished episode. It is immutable, so a refused write cannot disturb it.

    Values are held as bytes, which are the cheapest copy to make and to compare; the caller may reuse its tensors.
    """

    pieces: tuple[Any, ...]  # a chain of (earlier pieces, the bytes of each stored key), ending in ()
    final: list[bytes]  # of the observation after the last step
    length: int


class EpisodeWriter(WriterBase):
    """Takes the folder's write lock at its first write, and keeps it until `close`.

    `refusal` makes the writer read-only and says why. `sync=False` is for a draft folder that is synced as a whole.
    """

    def __init__(self, folder: BufferFolder, *, refusal: str | None = None, sync: bool = True) -> None:
        super().__init__()
        self._folder = folder
        self._refusal = refusal
        self._sync = sync
        self._committer: Committer | None = None
        self._check: StepCheck | None = None
        self._staged: dict[Hashable, Staged] = {}
        self._warned: set[str] = set()
        forks.watch(self)

    def after_fork(self) -> None:
        """The lock and the staged steps are the parent's."""
        self._committer, self._staged = None, {}

    def committer(self) -> Committer:
        if self._refusal:
            raise StorageError(f"Cannot write to {self._folder.root}: {self._refusal}.")
        if self._committer is None:
            self._committer = Committer(self._folder, sync=self._sync)
        return self._committer

    def steps_written(self) -> int:
        return self._folder.head.stop + sum(staged.length for staged in list(self._staged.values()))

    def add(self, data: TensorDictBase, stream: Hashable = None) -> torch.Tensor:
        """Write one step, or one step of each env in a batch."""
        if _checked(data).batch_size or "collector" in data.keys():  # noqa: SIM118 (`in data` is slower)
            if (stream, "env", 0) not in self._staged and _is_episode(data):
                raise SchemaError(f"add takes one step, or one per env, but got {len(data)} in a row. Use extend.")
            return self.extend(data.unsqueeze(-1), stream)
        return undisturbed(self._folder, self._write, [(stream, to_columns(data, BOOKKEEPING, add_time=True))], None)

    def extend(self, data: TensorDictBase, stream: Hashable = None, origin: Origin | None = None) -> torch.Tensor:
        """Write steps whose last batch dimension is time. Returns the numbers of the steps that were committed."""
        if not _checked(data).batch_size:
            raise SchemaError("extend takes steps with a batch size of [T] or [envs, T]; use add for one step.")
        streams = list(_by_stream(data, stream))
        if data.get(_TRAJECTORY, None) is not None:
            self._allow_for_collector(streams)
        return self.write(streams, origin)

    def write(self, streams: Iterable[tuple[Hashable, Columns]], origin: Origin | None = None) -> torch.Tensor:
        """Check everything, then commit the episodes that ended and stage the rest."""
        return undisturbed(self._folder, self._write, streams, origin)

    def flush(self) -> None:
        """Commit every unfinished episode as truncated."""
        after_write(undisturbed, self._folder, self._flush)

    def close(self) -> None:
        after_write(undisturbed, self._folder, self._close)

    def clear(self) -> None:
        undisturbed(self._folder, self._clear)

    def clone(self, source: BufferFolder, head: Head) -> None:
        undisturbed(self._folder, self.committer().clone, source, head)

    def _write(self, streams: Iterable[tuple[Hashable, Columns]], origin: Origin | None) -> torch.Tensor:
        committer, check = self._committer or self.committer(), self._schema_check()
        changes: dict[Hashable, Staged | None] = {}
        finished: list[Finished] = []
        for stream, columns in streams:
            complete_flags(columns, len(next(iter(columns.values()), ())))
            check = check or StepCheck(infer_schema(columns))
            check(columns)
            staged = None if origin else changes.get(stream, self._staged.get(stream))
            changes[stream] = self._continue(stream, staged, columns, check, finished)
        if origin:
            _check_origin(origin, finished, unfinished=any(changes.values()), capacity=self._folder.capacity)
            changes = {}
        self._check = check
        if not finished:
            self._stage(changes)
            return _NO_STEPS
        return self._commit(committer, finished, changes, origin)

    def _flush(self) -> None:
        if self._staged and self._check:
            finished = [_finish(stream, staged, self._check) for stream, staged in self._staged.items()]
            self._commit(self.committer(), finished, dict.fromkeys(self._staged), None)

    def _close(self) -> None:
        self._flush()
        self._committer, self._refusal = None, "it is closed"

    def _clear(self) -> None:
        self.committer().evict_all()
        self._staged.clear()

    def _allow_for_collector(self, streams: list[tuple[Hashable, Columns]]) -> None:
        """A stock collector has no policy outputs in its random frames, and does not say when it drops a trajectory."""
        if schema := self._check.schema if self._staged and self._check else self._folder.schema:
            for _, columns in streams:
                for key in [key for key in columns if key not in schema and key[0] != "next"]:
                    if not is_observation(key):
                        self._warn_once(f"The collector's '{key[0]}' is not stored, as the first steps lacked it.")
                        del columns[key]
        if streams and len(self._staged) > _MOST_STAGED_PER_STREAM_WRITTEN * len(streams):
            self._warn_once(
                "Unfinished trajectories are piling up, and cannot be sampled. "
                "Give a collector that has reset_at_each_iter=True set_truncated=True as well, or call flush."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def _schema_check(self) -> StepCheck | None:
        if not self._staged:  # until a step is staged or stored, the schema is open
            schema = self._folder.schema
            if self._check is None or self._check.schema != schema:
                self._check = StepCheck(schema) if schema else None
        return self._check

    def _continue(
        self, stream: Hashable, staged: Staged | None, columns: Columns, check: StepCheck, finished: list[Finished]
    ) -> Staged | None:
        """Append one stream's steps to `staged`; add what ends to `finished`, and return what does not."""
        if staged and staged.final != [columns[key][:1].tobytes() for key in check.observations]:
            log.warning("An unfinished episode does not lead to the next step written, so it is kept as truncated.")
            finished.append(_finish(stream, staged, check))
            staged = None
        for piece, ends in _pieces(columns, check):
            length = len(piece[DONE]) + (staged.length if staged else 0)
            if length > self._folder.capacity:
                # Its staged start must go too, or the next write would commit it in place of the whole buffer.
                dropped = " Its staged steps are dropped." if staged and self._staged.pop(stream, None) else ""
                raise SchemaError(
                    f"An episode of {length:,} steps exceeds the capacity of {self._folder.capacity:,}.{dropped}"
                )
            if ends and not staged:  # a whole episode goes to disk without a copy
                final = {key: piece[twin][-1:] for key, twin in check.observations.items()}
                finished.append(_ended(stream, {key: piece[key] for key in check.stored}, final))
                continue
            pieces = staged.pieces if staged else (), [piece[key].tobytes() for key in check.stored]
            staged = Staged(pieces, [piece[twin][-1:].tobytes() for twin in check.observations.values()], length)
            if ends:
                finished.append(_finish(stream, staged, check))
                staged = None
        return staged

    def _commit(
        self, committer: Committer, finished: list[Finished], changes: dict[Any, Any], origin: Origin | None
    ) -> torch.Tensor:
        assert self._check is not None
        with committer.lock.mutex:
            before = self._folder.head
            try:
                for group in _groups(finished, self._folder.capacity):
                    committer.append(group, self._check.schema, origin)
                self._stage(changes)
            except BaseException:
                # After a disk error or an interrupt, staged steps stay for a retry unless their commit got through.
                stored = finished[: self._folder.head.episodes - before.episodes]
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


_NO_STEPS = torch.zeros(0, dtype=torch.int64)


def _checked(data: Any) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise SchemaError(f"Steps must be a TensorDict, not a {type(data).__name__}.")
    return data


def _is_episode(data: TensorDictBase) -> bool:
    """Whether rows that should be envs are steps in a row: so named, or leading from one to the next to a `done`."""
    if data.ndim != 1 or len(data) < 2:
        return False
    if data.names == ["time"]:
        return True
    if "collector" in data.keys() or (done := data.get(DONE, None)) is None or not done[-1].all():  # noqa: SIM118
        return False
    columns = to_columns(data, BOOKKEEPING)
    sides = [(now, columns.get(("next", *key))) for key, now in columns.items() if is_observation(key)]
    chained = all(later is not None and np.array_equal(later[:-1], now[1:]) for now, later in sides)
    return chained and any((now[1:] != now[0]).any() for now, _ in sides)  # envs in lockstep may all stand still


def _by_stream(data: TensorDictBase, stream: Hashable) -> Iterator[tuple[Hashable, Columns]]:
    """Split steps by the env they came from: a collector's trajectory id if there is one, else the batch row."""
    if not data.numel() or not data.batch_size[-1]:
        return
    rows = [data] if data.ndim == 1 else data.reshape(-1, data.batch_size[-1]).unbind(0)
    for number, row in enumerate(rows):
        if (real := row.get(("collector", "mask"), None)) is not None:
            row = row[real.reshape(-1)]
        columns = to_columns(row, BOOKKEEPING)
        trajectories = row.get(_TRAJECTORY, None)
        if trajectories is None:
            if len(row):
                yield (stream if data.ndim == 1 else (stream, "env", number)), columns
            continue
        ids = trajectories.reshape(-1).cpu().numpy()
        for trajectory in dict.fromkeys(ids.tolist()):
            steps = np.flatnonzero(ids == trajectory)
            yield (stream, "trajectory", trajectory), {key: column[steps] for key, column in columns.items()}


def _pieces(columns: Columns, check: StepCheck) -> list[tuple[Columns, bool]]:
    """Split after each `done` and before each jump in the observations; and say which pieces end an episode."""
    if len(columns[DONE]) == 1:
        return [(columns, columns[DONE].item())]
    done = columns[DONE][:, 0]
    jumps = np.zeros(len(done) - 1, bool)
    for key, twin in check.observations.items():
        jumps |= rows_differ(columns[twin][:-1], columns[key][1:])
    if cuts := np.count_nonzero(jumps & ~done[:-1]):
        log.warning("%d next observations differ from the following observation; the episode is cut at each.", cuts)
    return [
        ({key: column[start:stop] for key, column in columns.items()}, stop < len(done) or done[-1])
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(jumps | done[:-1]) + 1).tolist(), len(done)])
    ]


def _finish(stream: Hashable, staged: Staged, check: StepCheck) -> Finished:
    def array(key: Key, data: bytes) -> np.ndarray:
        return np.frombuffer(data, check.schema[key].dtype).reshape(-1, *check.schema[key].shape)

    pieces, chain = [], staged.pieces
    while chain:
        chain, piece = chain
        pieces.append(piece)
    by_key = zip(check.stored, zip(*reversed(pieces), strict=True), strict=True)
    final = {key: array(key, data) for key, data in zip(check.observations, staged.final, strict=True)}
    return _ended(stream, {key: array(key, b"".join(parts)) for key, parts in by_key}, final)


def _ended(stream: Hashable, steps: Columns, final: Columns) -> Finished:
    """Mark the last step as truncated, unless it already ends the episode."""
    length = len(steps[DONE])
    if not steps[DONE][-1, 0]:
        steps[DONE] = steps[TRUNCATED] = (np.arange(length) == length - 1)[:, None]
    return Finished(steps, final, length, stream)


def _groups(episodes: list[Finished], capacity: int) -> Iterator[list[Finished]]:
    """As few commits as there can be, given that one commit must fit in the ring."""
    group: list[Finished] = []
    size = 0
    for episode in episodes:
        if size + episode.length > capacity:
            yield group
            group, size = [], 0
        group.append(episode)
        size += episode.length
    yield group


def _check_origin(origin: Origin, finished: list[Finished], *, unfinished: bool, capacity: int) -> None:
    match origin:
        case (str(), int() as sequence) if 0 <= sequence < 2**63:
            if unfinished or sum(episode.length for episode in finished) > capacity:
                raise SchemaError("Steps with an origin must end with 'next.done' and fit in the capacity.")
        case _:
            raise SchemaError(f"An origin is a sender's name and a sequence number from 0 up, not {origin!r}.")
