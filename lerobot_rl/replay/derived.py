"""Columns computed from the recorded data and kept beside it, outside the schema and the checksums."""

import json
import shutil
import threading
import uuid
import weakref
from collections.abc import Callable, MutableMapping
from pathlib import Path

import numpy as np
import torch
import xxhash
from tensordict import TensorDict

from lerobot_rl import durable
from lerobot_rl.episode import FLAGS, STAMPS, Columns, Field, Key, first_non_finite, is_observation, is_twin, key_name
from lerobot_rl.errors import ConfigError, SchemaError, StorageError
from lerobot_rl.replay.checks import FIXED
from lerobot_rl.replay.disk.column import BatchColumns, Column
from lerobot_rl.replay.disk.folder import BufferFolder, Snapshot
from lerobot_rl.replay.disk.layout import UNLIMITED, Head, schema_from_json, schema_to_json
from lerobot_rl.replay.disk.record_file import RecordFile
from lerobot_rl.replay.sampling.gather import gather_episode
from lerobot_rl.upstream import to_tensordict

FORMAT = "lerobot_rl derived column"
VERSION = 1

Compute = Callable[[TensorDict], torch.Tensor]

_STEPS_PER_COMMIT = 10_000

_served: "weakref.WeakSet[DerivedColumn]" = weakref.WeakSet()


class _Thread(threading.local):
    computing: tuple[Path, ...] = ()  # the buffers whose compute functions are running


_thread = _Thread()


def path_of(folder: BufferFolder, key: Key, producer: str) -> Path:
    return folder.root / "derived" / xxhash.xxh3_128_hexdigest(json.dumps([key, producer]).encode())


def delete(folder: BufferFolder, key: Key, producer: str) -> None:
    _refuse_nesting(folder)
    path = path_of(folder, key, producer)
    if path.exists():
        with durable.exclusive(path.with_suffix(".lock")), durable.disk_errors(f"delete {path}"):
            (path / "column.json").unlink(missing_ok=True)  # first, so that a half-deleted column counts as absent
            shutil.rmtree(path)
    for column in list(_served):  # other processes notice the new build with their next episode
        if column.path.name == path.name:
            column.covered = 0


def _refuse_nesting(folder: BufferFolder) -> None:
    """A nested call would wait for ever for the column's lock, which this thread holds."""
    if folder.root.resolve() in _thread.computing:
        raise ConfigError(
            f"A compute function cannot derive from or read {folder.root}, whose column it is computing. "
            "Fetch what it needs, such as statistics, before calling derive."
        )


class DerivedColumn:
    """Values sit in the same slots as the steps they come from. `column.json` says how many episodes are done."""

    def __init__(self, folder: BufferFolder, key: Key, producer: str, compute: Compute | None) -> None:
        if key in FLAGS[:3] or key in STAMPS or is_twin(key):
            raise ConfigError(f"'{key_name(key)}' follows from how the episodes were stored, and cannot be derived.")
        if not (isinstance(producer, str) and (compute is None or callable(compute))):
            raise ConfigError(
                f"derive takes a function and the name of its producer, not {compute!r} and {producer!r}."
            )
        self.key = key
        self.producer = producer
        self._files: tuple[RecordFile, RecordFile] | None = None  # of the steps and of the final observations
        self.column: Column | None = None  # once there is a step to derive it from
        self._folder = folder
        self._compute = compute
        self.path = path_of(folder, key, producer)
        self._field: Field | None = None
        self._done = 0  # episodes
        self.covered = 0  # episodes in `column`
        self.build = ""  # tells these files from those of an earlier or later build in the same folder
        _served.add(self)

    def serve_in(self, columns: MutableMapping[Key, "DerivedColumn"]) -> None:
        """Catch up and join a buffer's `columns`, or leave them as they were."""
        _refuse_nesting(self._folder)
        before = dict(columns)
        columns[self.key] = self  # first, so that a compute function that reads the buffer is refused from the start
        try:
            self.catch_up()
        except BaseException:
            columns.clear()
            columns.update(before)
            raise

    def catch_up(self) -> None:
        """Compute what no process has computed yet, up to the folder's snapshot. The caller holds the folder's lock."""
        snapshot = self._folder.snapshot
        head = snapshot.head
        if self.covered == head.episodes or head.start == head.stop:
            return
        _refuse_nesting(self._folder)
        self._read_progress()
        if self._done < head.episodes:
            with durable.exclusive(self.path.with_suffix(".lock")), durable.disk_errors(f"write {self.path}"):
                self._read_progress()
                self._fill(snapshot)
        if self._files:  # else everything was evicted before its turn
            # Cut to size, because a map may reach past its file's end, and overwritten rows lead reads astray.
            steps, finals = (file.cover(size)[:size] for file, size in zip(self._files, self._sizes(head), strict=True))
            self.column = Column(steps, None, finals if is_observation(self.key) else None)
            self.covered = head.episodes

    def _sizes(self, head: Head) -> tuple[int, int]:
        """Of both files. Slots of episodes that were evicted before their turn stay unwritten."""
        return min(head.stop, self._folder.capacity), head.final_slots if is_observation(self.key) else 0

    def _fill(self, snapshot: Snapshot) -> None:
        source, uncommitted = BatchColumns(snapshot.columns), 0
        episodes = range(max(self._done, snapshot.first_episode), snapshot.head.episodes)
        for number in episodes:
            if columns := gather_episode(self._folder, snapshot, source, number):
                start, length = int(columns[("index",)][0]), len(columns[("index",)])
                values = self._values(number, columns, length)
                assert self._files
                self._files[0].write(start, values[:length])
                if is_observation(self.key):
                    self._files[1].write(int(snapshot.table["final_slot"][number]), values[-1:])
                uncommitted += length
            if self._files and (uncommitted >= _STEPS_PER_COMMIT or number == episodes[-1]):
                self._commit(number + 1, snapshot.head)
                uncommitted = 0

    def _values(self, number: int, columns: Columns, length: int) -> np.ndarray:
        name = key_name(self.key)
        if self._compute is None:
            raise ConfigError(f"'{name}' of '{self.producer}' is not stored for episode {number}; pass `compute`.")
        if is_observation(self.key):
            columns = {
                key: np.concatenate([column, columns[("next", *key)][-1:]])
                for key, column in columns.items()
                if is_observation(key)
            }
        count = length + 1 if is_observation(self.key) else length
        outer = _thread.computing
        try:
            _thread.computing = (*outer, self._folder.root.resolve())
            with torch.no_grad():
                result = self._compute(to_tensordict(columns, (count,)))
        finally:
            _thread.computing = outer
        try:
            values = torch.as_tensor(result).numpy(force=True)
        except (TypeError, ValueError, RuntimeError) as error:
            found = getattr(result, "dtype", None) or type(result).__name__
            raise SchemaError(f"'{name}' cannot be stored as {found}; return a tensor, such as of float32.") from error
        if not values.size:
            raise SchemaError(f"'{name}' has shape {list(values.shape)} in episode {number}, which holds no value.")
        if values.shape[:1] != (count,):
            raise SchemaError(f"'{name}' needs {count} rows for episode {number}, but got shape {list(values.shape)}.")
        field = self._field or self._folder.schema.get(self.key) or FIXED.get(self.key) or Field.of(values)
        if Field.of(values) != field:
            raise SchemaError(f"'{name}' is {Field.of(values)} in episode {number}, but must be {field}.")
        if (step := first_non_finite(values)) is not None:
            raise SchemaError(f"'{name}' is not finite at step {step} of episode {number}.")
        if not self._files:
            self.path.mkdir(parents=True, exist_ok=True)
            self._open(field, uuid.uuid4().hex)
        return values

    def _commit(self, done: int, head: Head) -> None:
        assert self._files and self._field
        for file, size in zip(self._files, self._sizes(head), strict=True):
            file.lengthen(size)
            file.sync()
        stamp = {"format": FORMAT, "version": VERSION, "producer": self.producer, "build": self.build}
        progress = {"field": schema_to_json({self.key: self._field}), "episodes": done}
        durable.write_json(self.path / "column.json", stamp | progress)
        self._done = done

    def _read_progress(self) -> None:
        path = self.path / "column.json"
        if not path.exists():
            self._files, self._field, self._done = None, None, 0
            return
        record = durable.read_json(path)
        durable.check_version(record, FORMAT, VERSION, path)
        try:
            self._done, field = int(record["episodes"]), schema_from_json(record["field"])[self.key]
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(f"{path} is damaged; delete its folder to have it rebuilt.") from error
        build = record.get("build", "")
        if not self._files or build != self.build:
            self._open(field, build)

    def _open(self, field: Field, build: str) -> None:
        dtype = np.dtype((field.dtype, field.shape))
        self._field, self.build = field, build
        self._files = (
            RecordFile(self.path / "steps.bin", dtype, self._folder.capacity),
            RecordFile(self.path / "finals.bin", dtype, UNLIMITED),
        )
