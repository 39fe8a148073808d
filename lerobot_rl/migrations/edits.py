"""The first release kept the edits of all imported datasets in one log in the user's data folder.

Its lines name their files by a hash of the path, and their episodes by one of their content. That log is only ever
read: each dataset's edits are copied to its own when it is next imported.
"""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.spec.episode import ACTION, Columns, Field, is_observation
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.history import Step

_SMALL_BYTES = 1024


def path_hash(path: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(path))


class SharedLog:
    """What it has for some files, whose paths are resolved."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._root = durable.data_folder() / "edits"
        self._steps: list[Step] = []
        self._of_others: set[int] = set()  # episodes from edits through a merge with other files
        if not os.access(self._root / log.LOG, os.F_OK):
            return
        files = set(map(path_hash, paths))
        for line in self._lines():
            entry = line.content()
            if line.kind == "edits" and not files.isdisjoint(entry["files"]):
                edits = {int(identity): Edit.from_json(edit) for identity, edit in entry["episodes"].items()}
                self._steps.append(Step.of(entry, line.start, edits))
                if not files.issuperset(entry["files"]):
                    self._of_others.update(edits)

    def __bool__(self) -> bool:
        return bool(self._steps)

    def steps_for(self, episodes: Iterable[Columns]) -> tuple[list[Step], int]:
        """By these episodes' positions. And how many edits in force are of none of them."""
        positions = {identity: position for position, identity in enumerate(_identities(episodes))}
        steps = [
            step._replace(
                edits={positions[identity]: step.edits[identity] for identity in step.edits.keys() & positions}
            )
            for step in self._steps
        ]
        latest = {identity: edit for step in self._steps for identity, edit in step.edits.items()}
        return steps, sum(bool(latest[identity]) for identity in latest.keys() - positions.keys() - self._of_others)

    def is_done(self, job: str) -> bool:
        return self._marker(job).exists()

    def mark_done(self, job: str) -> None:
        """Without the mark, the job is done again, to no effect."""
        with contextlib.suppress(OSError):
            self._marker(job).parent.mkdir(exist_ok=True)
            self._marker(job).touch()

    def _marker(self, job: str) -> Path:
        return self._root / "migrated" / path_hash(f"{job} {self._steps[-1].id}")

    def _lines(self) -> list[log.Line]:
        """Without its head, all that pass their checksums count, and a last one that is torn does not."""
        length = log.committed_length(self._root)
        with durable.disk_errors(f"read {self._root / log.LOG}"):
            lines = list(log.read_lines(self._root, 0, length))
        if length is None and lines and not lines[-1].kind:
            lines.pop()
        if not all(line.kind for line in lines):
            raise StorageError(
                f"The edits that an earlier release kept in {self._root} are damaged. Restore that folder from a "
                "backup, or move it away to go on without those that have not been copied to their datasets."
            )
        return lines


def _identities(episodes: Iterable[Columns]) -> Iterator[int]:
    """From the actions and the small observations, until those last change. Equal episodes differ by their turn."""
    seen: collections.Counter[bytes] = collections.Counter()
    for episode in episodes:
        fields = {key: Field.of(column) for key, column in episode.items() if is_observation(key)}
        keys = sorted(key for key, field in fields.items() if not field.is_image and field.nbytes <= _SMALL_BYTES)
        length = len(episode[ACTION])
        changes = np.zeros(length, bool)
        for key in keys:
            following = np.concatenate([episode[key][1:], episode["next", *key][-1:]])
            changes |= (episode[key] != following).reshape(length, -1).any(axis=1)
        count = length - int(changes[::-1].argmax())
        content = xxhash.xxh3_128_digest(b"".join(episode[key][:count].tobytes() for key in (ACTION, *keys)))
        seen[content] += 1
        yield xxhash.xxh3_64_intdigest(content, seen[content]) >> 1
