"""Columns computed from the recorded data and kept beside it, outside the schema and the checksums."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import xxhash
from tensordict import TensorDict

from lerobot_rl import durable
from lerobot_rl.episode import FLAGS, STAMPS, Field, Key, first_non_finite, is_observation, key_name
from lerobot_rl.errors import ConfigError, SchemaError, StorageError
from lerobot_rl.replay.column import Column, Source
from lerobot_rl.replay.gather import Pick, Reach, gather
from lerobot_rl.replay.layout import UNLIMITED, schema_from_json, schema_to_json
from lerobot_rl.replay.records import RecordFile
from lerobot_rl.replay.store import Store
from lerobot_rl.upstream import to_tensordict

FORMAT = "lerobot_rl derived column"
VERSION = 1

Compute = Callable[[TensorDict], torch.Tensor]

_STEPS_PER_COMMIT = 10_000


def folder_of(store: Store, key: Key, producer: str) -> Path:
    return store.root / "derived" / xxhash.xxh3_128_hexdigest(json.dumps([key, producer]).encode())


def delete(store: Store, key: Key, producer: str) -> None:
    folder = folder_of(store, key, producer)
    if folder.exists():
        with durable.exclusive(folder.with_suffix(".lock")), durable.disk_errors(f"delete {folder}"):
            (folder / "column.json").unlink(missing_ok=True)  # first, so that a half-deleted column counts as absent
            shutil.rmtree(folder)


class DerivedColumn:
    """Values sit in the same slots as the steps they come from. `column.json` says how many episodes are done."""

    def __init__(self, store: Store, key: Key, producer: str, compute: Compute | None) -> None:
        if key in FLAGS[:3] or key in STAMPS or (key[0] == "next" and len(key) > 1 and is_observation(key[1:])):
            raise ConfigError(f"'{key_name(key)}' follows from how the episodes were stored, and cannot be derived.")
        self.key = key
        self.producer = producer
        self._files: tuple[RecordFile, RecordFile] | None = None  # of the steps and of the final observations
        self.column: Column | None = None  # once there is a step to derive it from
        self._store = store
        self._compute = compute
        self._folder = folder_of(store, key, producer)
        self._field: Field | None = None
        self._done = 0  # episodes
        self._covered = 0

    def catch_up(self) -> None:
        """Compute what no process has computed yet, up to the head that the store last read."""
        head = self._store.head
        if self._covered == head.episodes or head.start == head.stop:
            return
        self._read_progress()
        if self._done < head.episodes:
            with durable.exclusive(self._folder.with_suffix(".lock")), durable.disk_errors(f"write {self._folder}"):
                self._read_progress()
                self._fill(range(max(self._done, self._store.first_episode), head.episodes))
        assert self._files
        # Slots of episodes that were evicted before their turn stay unwritten, and `_commit` sizes the files past them.
        self._files[0].cover(min(head.stop, self._store.capacity))
        self._files[1].cover(head.final_slots if is_observation(self.key) else 0)
        self.column = Column(self._files[0].array, None, self._files[1].array if is_observation(self.key) else None)
        self._covered = head.episodes

    def _fill(self, episodes: range) -> None:
        uncommitted = 0
        for number in episodes:
            steps = self._store.steps_of(number)
            values = self._values(number, steps)
            assert self._files
            self._files[0].write(int(steps[0]), values[: len(steps)])
            if is_observation(self.key):
                self._files[1].write(int(self._store.table["final_slot"][number]), values[-1:])
            uncommitted += len(steps)
            if uncommitted >= _STEPS_PER_COMMIT or number == episodes[-1]:
                self._commit(number + 1)
                uncommitted = 0

    def _values(self, number: int, steps: np.ndarray) -> np.ndarray:
        name = key_name(self.key)
        if self._compute is None:
            raise ConfigError(f"'{name}' of '{self.producer}' is not stored for episode {number}; pass `compute`.")
        columns = gather(self._store, Source(self._store.columns), Pick(steps), Reach())
        if is_observation(self.key):
            columns = {
                key: np.concatenate([column, columns[("next", *key)][-1:]])
                for key, column in columns.items()
                if is_observation(key)
            }
        count = len(steps) + is_observation(self.key)
        with torch.no_grad():
            values = torch.as_tensor(self._compute(to_tensordict(columns, (count,)))).numpy(force=True)
        if values.shape[:1] != (count,):
            raise SchemaError(f"'{name}' needs {count} rows for episode {number}, but got shape {list(values.shape)}.")
        field = self._field or self._store.schema.get(self.key) or Field.of(values)
        if Field.of(values) != field:
            raise SchemaError(f"'{name}' is {Field.of(values)} in episode {number}, but must be {field}.")
        if (step := first_non_finite(values)) is not None:
            raise SchemaError(f"'{name}' is not finite at step {step} of episode {number}.")
        if not self._files:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._open(field)
        return values

    def _commit(self, done: int) -> None:
        assert self._files and self._field
        head = self._store.head
        sizes = min(head.stop, self._store.capacity), head.final_slots if is_observation(self.key) else 0
        for file, size in zip(self._files, sizes, strict=True):
            file.lengthen(size)
            file.sync()
        stamp = {"format": FORMAT, "version": VERSION, "producer": self.producer}
        progress = {"field": schema_to_json({self.key: self._field}), "episodes": done}
        durable.write_json(self._folder / "column.json", stamp | progress)
        self._done = done

    def _read_progress(self) -> None:
        path = self._folder / "column.json"
        if not path.exists():
            self._files, self._done = None, 0
            return
        record = durable.read_json(path)
        durable.check_version(record, FORMAT, VERSION, path)
        try:
            self._done, field = int(record["episodes"]), schema_from_json(record["field"])[self.key]
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(f"{path} is damaged; delete its folder to have it rebuilt.") from error
        if not self._files:
            self._open(field)

    def _open(self, field: Field) -> None:
        dtype = np.dtype((field.dtype, field.shape))
        self._field = field
        self._files = (
            RecordFile(self._folder / "steps.bin", dtype, self._store.capacity),
            RecordFile(self._folder / "finals.bin", dtype, UNLIMITED),
        )
