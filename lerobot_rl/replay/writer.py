"""The one write path: check steps, stage them per stream, and commit each episode when it ends."""

import itertools
import logging
import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from lerobot_rl.episode import DONE, TRUNCATED, Columns, Key, rows_differ
from lerobot_rl.errors import SchemaError, StorageError
from lerobot_rl.replay.checks import BOOKKEEPING, StepCheck, complete_flags, infer_schema
from lerobot_rl.replay.commit import Committer, Finished, Origin
from lerobot_rl.replay.store import Store
from lerobot_rl.upstream import WriterBase, to_columns

log = logging.getLogger(__name__)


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

    def __init__(self, store: Store, *, refusal: str | None = None, sync: bool = True) -> None:
        super().__init__()
        self._store = store
        self._refusal = refusal
        self._sync = sync
        self._mutex = threading.RLock()
        self._committer: Committer | None = None
        self._check: StepCheck | None = None
        self._staged: dict[Hashable, Staged] = {}

    def committer(self) -> Committer:
        if self._refusal:
            raise StorageError(f"Cannot write to {self._store.root}: {self._refusal}.")
        if self._committer is None:
            self._committer = Committer(self._store, sync=self._sync)
        return self._committer

    def steps_written(self) -> int:
        return self._store.refresh().stop + sum(staged.length for staged in list(self._staged.values()))

    def add(self, data: TensorDictBase, stream: Hashable = None) -> torch.Tensor:
        """Write one step, or one step of each env in a batch."""
        if _checked(data).batch_size or "collector" in data.keys():  # noqa: SIM118 (`in data` is slower)
            return self.extend(data.unsqueeze(-1), stream)
        return self.write([(stream, to_columns(data, BOOKKEEPING, add_time=True))])

    def extend(self, data: TensorDictBase, stream: Hashable = None, origin: Origin | None = None) -> torch.Tensor:
        """Write steps whose last batch dimension is time. Returns the numbers of the steps that were committed."""
        if not _checked(data).batch_size:
            raise SchemaError("extend takes steps with a batch size of [T] or [envs, T]; use add for one step.")
        return self.write(_by_stream(data, stream), origin)

    def write(self, streams: Iterable[tuple[Hashable, Columns]], origin: Origin | None = None) -> torch.Tensor:
        """Check everything, then commit the episodes that ended and stage the rest."""
        with self._mutex:
            committer, check = self.committer(), self._schema_check()
            changes: dict[Hashable, Staged | None] = {}
            finished: list[Finished] = []
            for stream, columns in streams:
                complete_flags(columns, len(next(iter(columns.values()), ())))
                check = check or StepCheck(infer_schema(columns))
                check(columns)
                staged = None if origin else changes.get(stream, self._staged.get(stream))
                changes[stream] = self._continue(staged, columns, check, finished)
            if origin:
                _check_origin(origin, finished, unfinished=any(changes.values()), capacity=self._store.capacity)
                changes = {}
            self._check = check
            return self._commit(committer, finished, changes, origin)

    def flush(self) -> None:
        """Commit every unfinished episode as truncated."""
        with self._mutex:
            if self._staged and self._check:
                finished = [_finish(staged, self._check) for staged in self._staged.values()]
                self._commit(self.committer(), finished, dict.fromkeys(self._staged), None)

    def close(self) -> None:
        with self._mutex:
            self.flush()
            self._committer, self._refusal = None, "it is closed"

    def clear(self) -> None:
        with self._mutex:
            self.committer().evict_all()
            self._staged.clear()

    def _schema_check(self) -> StepCheck | None:
        if not self._staged:  # until a step is staged or stored, the schema is open
            self._store.refresh()
            schema = self._store.schema
            if self._check is None or self._check.schema != schema:
                self._check = StepCheck(schema) if schema else None
        return self._check

    def _continue(
        self, staged: Staged | None, columns: Columns, check: StepCheck, finished: list[Finished]
    ) -> Staged | None:
        """Append one stream's steps to `staged`; add what ends to `finished`, and return what does not."""
        if staged and staged.final != [columns[key][:1].tobytes() for key in check.observations]:
            log.warning("An unfinished episode does not lead to the next step written, so it is kept as truncated.")
            finished.append(_finish(staged, check))
            staged = None
        for piece, ends in _pieces(columns, check):
            length = len(piece[DONE]) + (staged.length if staged else 0)
            if length > self._store.capacity:
                raise SchemaError(f"An episode of {length:,} steps exceeds the capacity of {self._store.capacity:,}.")
            if ends and not staged:  # a whole episode goes to disk without a copy
                final = {key: piece[twin][-1:] for key, twin in check.observations.items()}
                finished.append(_ended({key: piece[key] for key in check.stored}, final))
                continue
            pieces = staged.pieces if staged else (), [piece[key].tobytes() for key in check.stored]
            staged = Staged(pieces, [piece[twin][-1:].tobytes() for twin in check.observations.values()], length)
            if ends:
                finished.append(_finish(staged, check))
                staged = None
        return staged

    def _commit(
        self, committer: Committer, finished: list[Finished], changes: dict[Any, Any], origin: Origin | None
    ) -> torch.Tensor:
        if not finished:
            self._stage(changes)
            return _NO_STEPS
        assert self._check is not None
        with committer.turn() as before:
            try:
                for group in _groups(finished, self._store.capacity):
                    committer.append(group, self._check.schema, origin)
            finally:
                # After a disk error the staged steps stay for a retry, unless the commit did get through.
                after = self._store.refresh()
                if after.episodes == before.episodes + len(finished):
                    self._stage(changes)
        return torch.arange(before.stop, after.stop)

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


def _by_stream(data: TensorDictBase, stream: Hashable) -> Iterator[tuple[Hashable, Columns]]:
    """Split steps by the env they came from: a collector's trajectory id if there is one, else the batch row."""
    if not data.numel() or not data.batch_size[-1]:
        return
    rows = [data] if data.ndim == 1 else data.reshape(-1, data.batch_size[-1]).unbind(0)
    for number, row in enumerate(rows):
        if (real := row.get(("collector", "mask"), None)) is not None:
            row = row[real.reshape(-1)]
        columns = to_columns(row, BOOKKEEPING)
        trajectories = row.get(("collector", "traj_ids"), None)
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


def _finish(staged: Staged, check: StepCheck) -> Finished:
    def array(key: Key, data: bytes) -> np.ndarray:
        return np.frombuffer(data, check.schema[key].dtype).reshape(-1, *check.schema[key].shape)

    pieces, chain = [], staged.pieces
    while chain:
        chain, piece = chain
        pieces.append(piece)
    by_key = zip(check.stored, zip(*reversed(pieces), strict=True), strict=True)
    final = {key: array(key, data) for key, data in zip(check.observations, staged.final, strict=True)}
    return _ended({key: array(key, b"".join(parts)) for key, parts in by_key}, final)


def _ended(steps: Columns, final: Columns) -> Finished:
    """Mark the last step as truncated, unless it already ends the episode."""
    length = len(steps[DONE])
    if not steps[DONE][-1, 0]:
        steps[DONE] = steps[TRUNCATED] = (np.arange(length) == length - 1)[:, None]
    return Finished(steps, final, length)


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
