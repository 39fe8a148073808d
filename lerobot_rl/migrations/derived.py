"""A derived column of version 1, which has no checksums, becomes a build of version 2."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.spec.episode import Field, Key, is_observation, schema_from_json
from lerobot_rl.store.column import Column
from lerobot_rl.store.derived.build import PROGRESS, RECORDED, Build, builds_at, discard, read_progress
from lerobot_rl.store.derived.column import homes_of, refuse_nesting
from lerobot_rl.store.derived.inputs import rows_of
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.layout import UNLIMITED
from lerobot_rl.store.record_file import RecordFile

_COPIED_BYTES = 1 << 23


def upgrade_column(folder: BufferFolder, key: Key, producer: str) -> None:
    """Nothing can vouch for its values, so they are served only until a function is given, which computes them again.

    Files that are cut short, or ahead of the buffer, are passed over.
    """
    old, *_ = homes = homes_of(folder, key, producer)
    if not (old / PROGRESS).exists():
        return
    refuse_nesting(folder)
    with durable.exclusive(homes[-1].with_suffix(".lock")), durable.disk_errors(f"write {homes[-1]}"):
        record = read_progress(old / PROGRESS)
        has_build = any((path / PROGRESS).exists() for path in builds_at(homes[-1]))
        if record is None or has_build:
            return
        with contextlib.suppress(KeyError, TypeError, ValueError, StorageError):
            _convert(folder, key, producer, old, homes[-1], record)
            discard(old)


def _convert(folder: BufferFolder, key: Key, producer: str, old: Path, home: Path, record: dict) -> None:
    snapshot = folder.latest().unlabelled()
    field = schema_from_json(record["field"])[key]
    episodes = int(record["episodes"])
    done = snapshot.table[:episodes]
    if not 0 < episodes == len(done):
        raise StorageError(f"{old} has episodes that {folder.root} lacks.")
    dtype = np.dtype((field.dtype, field.shape))
    values = RecordFile(old / "steps.bin", dtype, folder.capacity).cover(min(int(done["stop"][-1]), folder.capacity))
    finals = None
    if is_observation(key):
        finals = RecordFile(old / "finals.bin", dtype, UNLIMITED).cover(int(done["final_slot"].max()) + 1)
    column = Column(values, None, finals)

    build = Build.create(folder, home, key, field)
    build.taken_on_trust = True
    build.inputs = {name: RECORDED for name, recorded in folder.schema.items() if recorded.is_image}
    for number in range(snapshot.first_episode, episodes):
        steps = snapshot.steps_of(number)
        final_slot = int(snapshot.table["final_slot"][number])
        build.write(snapshot, number, steps, _pieces(column, field, steps % folder.capacity, final_slot))
    build.commit(snapshot.head, episodes, producer)


def _pieces(column: Column, field: Field, slots: np.ndarray, final_slot: int) -> Iterator[np.ndarray]:
    rows = len(slots) if column.finals is None else len(slots) + 1
    length = max(_COPIED_BYTES // field.nbytes, 1)
    for start in range(0, rows, length):
        yield rows_of(column, slots, final_slot, start, min(start + length, rows))
