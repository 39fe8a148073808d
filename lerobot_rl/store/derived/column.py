"""One derived column: find the build that fits its inputs, and compute what that lacks."""

import contextlib
import itertools
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from tensordict import TensorDict

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, SchemaError, check_flag
from lerobot_rl.spec.episode import (
    FLAGS,
    INDEX_COLUMNS,
    Field,
    Key,
    first_non_finite,
    is_next_observation,
    key_name,
)
from lerobot_rl.store.checks import FIXED
from lerobot_rl.store.derived.build import PROGRESS, RECORDED, Build, builds_at, discard
from lerobot_rl.store.derived.inputs import EpisodeInputs, InputColumn, Sources, build_of, rows_together
from lerobot_rl.store.folder import BufferFolder, Snapshot

Compute = Callable[[TensorDict], Any]


class Derivation(NamedTuple):
    """The arguments of a `DerivedColumn`, after its folder."""

    key: Key
    producer: str
    compute: Compute | None
    per_step: bool
    function: str | None


_STEPS_PER_COMMIT = 10_000


class _Thread(threading.local):
    computing: tuple[Path, ...] = ()  # the buffers whose compute functions are running


_thread = _Thread()


def refuse_nesting(folder: BufferFolder) -> None:
    """A nested call would wait for ever for the column's lock, which this thread holds."""
    if folder.root.resolve() in _thread.computing:
        raise ConfigError(
            f"A compute function cannot derive from or read {folder.root}, whose column it is computing. "
            "Fetch what it needs, such as statistics, before calling derive."
        )


def homes_of(folder: BufferFolder, key: Key, producer: str) -> list[Path]:
    """Where a column's builds may be. New ones go to the last, which is in the user's cache for a read-only folder."""
    name = xxhash.xxh3_128_hexdigest(json.dumps([key, producer]).encode())
    beside = folder.root / "derived"
    if os.access(beside if beside.exists() else folder.root, os.W_OK):
        return [beside / name]
    identity = xxhash.xxh3_64_hexdigest(folder.id.encode())
    return [beside / name, durable.cache_folder() / "derived" / identity / name]


def delete(folder: BufferFolder, key: Key, producer: str) -> None:
    refuse_nesting(folder)
    homes = homes_of(folder, key, producer)
    for path in [path for home in reversed(homes) for path in (home, *builds_at(home)) if path.exists()]:
        with durable.exclusive(homes[-1].with_suffix(".lock")), durable.disk_errors(f"delete {path}"):
            if path.exists():  # still, after the wait
                shutil.rmtree(path)


class DerivedColumn:
    """`compute` gets each episode whole or, with `per_step`, any rows. Without one, only stored values are served.

    Given the `function`'s fingerprint, values that another function computed are replaced.
    """

    _takes_any_layout = False

    def __init__(
        self,
        folder: BufferFolder,
        key: Key,
        producer: str,
        compute: Compute | None,
        per_step: bool,
        function: str | None = None,
    ) -> None:
        if key in FLAGS[:3] or key in INDEX_COLUMNS or is_next_observation(key):
            raise ConfigError(f"'{key_name(key)}' follows from how the episodes were stored, and cannot be derived.")
        if not (isinstance(producer, str) and (compute is None or callable(compute))):
            raise ConfigError(
                f"derive takes a function and the name of its producer, not {compute!r} and {producer!r}."
            )
        self.key = key
        self.producer = producer
        self.build: Build | None = None  # once there is a step to derive it from
        self.followed: set[Key] = set()  # the derived keys that it has ever been computed from
        self._folder = folder
        self._compute = compute
        self._function = function
        self._per_step = check_flag("per_step", per_step)

    @property
    def arguments(self) -> Derivation:
        return Derivation(self.key, self.producer, self._compute, self._per_step, self._function)

    def catch_up(self, snapshot: Snapshot, sources: Sources) -> InputColumn | None:
        """Compute from `sources` what no process has computed yet. The caller holds the folder's lock."""
        with self._opened(sources) as homes:
            self._fill(homes[-1], snapshot, sources)
            if not self.build:  # everything was evicted before its turn
                return None
            self.followed |= {key for key, build in self.build.inputs.items() if build != RECORDED}
            return InputColumn(self.build.column(snapshot.head), self.build.name)

    def field_for(self, sources: Sources) -> Field | None:
        """The shape and dtype that values must have, where the key fixes them."""
        return sources[self.key].column.field if self.key in sources else FIXED.get(self.key)

    @contextlib.contextmanager
    def _opened(self, sources: Sources) -> Iterator[list[Path]]:
        """Hold the column's lock, with `build` set to a sound one that was computed from `sources`, if any is."""
        refuse_nesting(self._folder)
        homes = homes_of(self._folder, self.key, self.producer)
        with durable.exclusive(homes[-1].with_suffix(".lock")), durable.disk_errors(f"write {homes[-1]}"):
            self.build = next(self._fitting_builds(homes, sources), None)
            yield homes

    def _fitting_builds(self, homes: list[Path], sources: Sources) -> Iterator[Build]:
        """Discards on the way those that are unfinished, unsound, or computed from builds that are gone."""
        paths = [path for home in homes for path in builds_at(home)]
        paths.sort(key=lambda path: not (self.build and path == self.build.path))
        for path in paths:
            build = Build.load(self._folder, path, self.key, self.build)
            if not build or (build.taken_on_trust and self._compute) or self._function not in (None, build.function):
                discard(path)
            elif any(build_of(sources, key) != name for key, name in build.inputs.items()):
                if not all(_is_stored(name, homes) for name in build.inputs.values()):
                    discard(path)
            elif build.field != (self.field_for(sources) or build.field) or not build.is_intact(self.producer):
                discard(path)
            elif path.parent == homes[-1].parent or self._is_complete(build):  # else it cannot be written to
                yield build

    def _is_complete(self, build: Build) -> bool:
        snapshot = self._folder.latest()
        return build.episodes == snapshot.head.episodes and not build.outdated(snapshot)

    def _fill(self, home: Path, snapshot: Snapshot, sources: Sources) -> None:
        if self.build and (outdated := self.build.outdated(snapshot)):
            if self._compute is None and (kept := [number for number in outdated if len(snapshot.steps_of(number))]):
                raise self._not_stored(kept[0])
            self.build.reopen(snapshot, outdated, self.producer)
            for numbers in self._groups(snapshot, sources, np.array(outdated)):
                self._store_episodes(home, snapshot, sources, numbers)
            self.build.commit(snapshot.head, self.build.episodes, self.producer)
        first = max(self.build.episodes if self.build else 0, snapshot.first_episode)
        uncommitted = 0
        for numbers in self._groups(snapshot, sources, np.arange(first, snapshot.head.episodes)):
            uncommitted += self._store_episodes(home, snapshot, sources, numbers)
            if self.build and uncommitted >= _STEPS_PER_COMMIT:
                self.build.commit(snapshot.head, int(numbers[-1]) + 1, self.producer)
                uncommitted = 0
        if self.build and self.build.episodes < snapshot.head.episodes:
            self.build.commit(snapshot.head, snapshot.head.episodes, self.producer)

    def _groups(self, snapshot: Snapshot, sources: Sources, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Short episodes together, once the first has shown how large a result is."""
        records = snapshot.table[numbers]
        rows_before = np.append(0, np.cumsum(records["stop"] - records["start"] + 1))
        start = 0
        while start < len(numbers):
            room = rows_together(sources, self.key, self.build.field) if self.build else 0
            fitting = int(rows_before.searchsorted(rows_before[start] + room, "right")) - 1
            stop = max(fitting, start + 1)
            yield numbers[start:stop]
            start = stop

    def _store_episodes(self, home: Path, snapshot: Snapshot, sources: Sources, numbers: np.ndarray) -> int:
        """Returns the number of steps stored. Starts again on what is left if the writer evicts some meanwhile."""
        while True:
            inputs = EpisodeInputs(self._folder, snapshot, sources, numbers, self.key)
            if inputs.kept:
                with _unless_overwritten(inputs):
                    self._store(home, snapshot, sources, inputs)
            if not inputs.overwritten:
                break
        if self.build:
            self.build.note_done(snapshot, numbers.tolist())
        return inputs.kept.step_count

    def _store(self, home: Path, snapshot: Snapshot, sources: Sources, inputs: EpisodeInputs) -> None:
        pieces = self._computed(inputs, sources)
        if len(inputs.kept.numbers) > 1:
            copies = [piece.copy() for piece in pieces]  # a function may reuse its output
            pieces = iter([np.concatenate(copies)])
        first = next(pieces)
        if not self.build:
            self.build = Build.create(self._folder, home, self.key, Field.of(first))
            self.build.function = self._function
            edited = snapshot.labels.edits.numbers  # those before this one have no step to compute
            self.build.note_done(snapshot, edited[edited < inputs.kept.numbers[0]].tolist())
        self.build.write(snapshot, inputs.kept.rows(), itertools.chain([first], pieces))
        self.build.inputs |= {key: build_of(sources, key) for key in inputs.asked}

    def _computed(self, inputs: EpisodeInputs, sources: Sources) -> Iterator[np.ndarray]:
        name = key_name(self.key)
        if self._compute is None:
            raise self._not_stored(int(inputs.kept.numbers[0]))
        root = self._folder.root.resolve()
        done = 0
        for piece in inputs.pieces(per_step=self._per_step, any_layout=self._takes_any_layout):
            number, _ = inputs.kept.locate(done)
            count = len(piece)
            outer = _thread.computing
            try:
                _thread.computing = (*outer, root)
                with torch.no_grad():
                    values = _as_values(self._compute(piece), name, count, number)
            finally:
                _thread.computing = outer
            field = self.build.field if self.build else self.field_for(sources) or Field.of(values)
            if Field.of(values) != field:
                raise SchemaError(f"'{name}' is {Field.of(values)} in episode {number}, but must be {field}.")
            row = first_non_finite(values)
            if row is not None:
                number, step = inputs.kept.locate(done + row)
                raise SchemaError(f"'{name}' is not finite at step {step} of episode {number}.")
            done += count
            yield values

    def _not_stored(self, number: int) -> ConfigError:
        name = key_name(self.key)
        return ConfigError(
            f"'{name}' of '{self.producer}' is not stored for episode {number} as it is now; pass `compute`."
        )


@contextlib.contextmanager
def _unless_overwritten(episode: EpisodeInputs) -> Iterator[None]:
    """Drop whatever error a compute function made of a read that came too late."""
    try:
        yield
    except Exception:
        if not episode.overwritten:
            raise


def _is_stored(build: str, homes: list[Path]) -> bool:
    return build == RECORDED or any((home.parent / build / PROGRESS).exists() for home in homes)


def _as_values(result: Any, name: str, count: int, number: int) -> np.ndarray:
    try:
        values = torch.as_tensor(result).numpy(force=True)
    except (TypeError, ValueError, RuntimeError) as error:
        found = getattr(result, "dtype", None) or type(result).__name__
        raise SchemaError(f"'{name}' cannot be stored as {found}; return a tensor, such as of float32.") from error
    if not values.size:
        raise SchemaError(f"'{name}' has shape {list(values.shape)} in episode {number}, which holds no value.")
    if values.shape[:1] != (count,):
        raise SchemaError(f"'{name}' needs {count} rows for episode {number}, but got shape {list(values.shape)}.")
    return values
