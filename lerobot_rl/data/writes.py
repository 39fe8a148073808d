"""Imported episodes as the writer gets them: long ones in pieces, and short ones many to a write."""

from collections.abc import Iterable, Iterator

import numpy as np

from lerobot_rl.data.rules.importer import GROUP_BYTES
from lerobot_rl.data.rules.lazy import in_pieces
from lerobot_rl.spec.episode import Columns, Field, Schema

_SHORT_BYTES = GROUP_BYTES // 16


def as_writes(groups: Iterable[Columns]) -> Iterator[Columns]:
    """Many readers give episodes one by one, and a commit takes longer than a short episode's bytes do."""
    held: list[Columns] = []
    held_bytes = 0
    held_fields: Schema = {}
    for columns in groups:
        is_in_memory = all(isinstance(column, np.ndarray) for column in columns.values())
        size = sum(column.nbytes for column in columns.values()) if is_in_memory else GROUP_BYTES
        fields = {key: Field.of(column) for key, column in columns.items()}
        if held and (size > _SHORT_BYTES or held_bytes + size > GROUP_BYTES or fields != held_fields):
            yield _joined(held)
            held = []
            held_bytes = 0
        if size > _SHORT_BYTES:
            yield from in_pieces(columns)
        else:
            held.append({key: column.copy() for key, column in columns.items()})  # a reader may reuse its arrays
            held_bytes += size
            held_fields = fields
    if held:
        yield _joined(held)


def _joined(episodes: list[Columns]) -> Columns:
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
