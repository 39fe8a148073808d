"""A derived column of version 1, which has no checksums, becomes a build of version 2.

It is a folder named by the hash of its key and producer alone, with no seals or inputs. Its values move at its first
use, if its files are long enough and it is not ahead of the buffer. They are served unchecked until a function is
given, which computes them again.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.spec.episode import Key, is_observation, schema_from_json
from lerobot_rl.store.column import Column
from lerobot_rl.store.derived.build import PROGRESS, RECORDED, Build, builds_at, discard, read_progress
from lerobot_rl.store.derived.column import homes_of, refuse_nesting
from lerobot_rl.store.derived.rows import KeptSteps, Rows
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
    numbers = np.arange(snapshot.first_episode, episodes)
    rows = KeptSteps(snapshot, numbers, snapshot.head.start, observations=is_observation(key)).rows()
    if len(numbers):
        build.write(snapshot, rows, _pieces(column, rows._replace(steps=rows.steps % folder.capacity)))
    build.commit(snapshot.head, episodes, producer)


def _pieces(column: Column, rows: Rows) -> Iterator[np.ndarray]:
    length = max(_COPIED_BYTES // column.field.nbytes, 1)
    for start in range(0, len(rows.steps), length):
        yield rows.part(slice(start, start + length)).read(column, ring_wrap=0)
