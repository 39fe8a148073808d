"""The bytes of a buffer's folder. docs/format.md describes them; a change here needs a new `VERSION`."""

import struct
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lerobot_rl.episode import Columns, Field, Key, Schema, is_observation

FORMAT = "lerobot_rl buffer"
VERSION = 1

UNLIMITED = 2**62
"""A capacity that is never reached. Files grow with their contents, so it costs nothing."""

ROW_FIELD_BYTES = 1024
"""Fields up to this size share one row, which one cache miss fetches and one sync commits."""

EPISODE_RECORD = np.dtype(
    [
        ("start", "<i8"),
        ("stop", "<i8"),
        ("final_slot", "<i8"),
        ("final_checksum", "<u8"),
        ("sender", "V16"),
        ("sequence", "<i8"),
    ]
)

_HEAD = struct.Struct("<4qQ")


class Head(NamedTuple):
    """The commit record. Steps are numbered from 0 for ever, and those in `[start, stop)` are stored."""

    start: int
    stop: int
    episodes: int  # ever committed
    final_slots: int  # ever allocated
    digest: int  # of the capacity, the schema and every episode record

    def pack(self) -> bytes:
        body = _HEAD.pack(*self)
        return body + xxhash.xxh3_64_digest(body)

    @classmethod
    def unpack(cls, raw: bytes) -> "Head | None":
        """The head, or None if its checksum fails."""
        body = raw[: _HEAD.size]
        return cls(*_HEAD.unpack(body)) if raw[_HEAD.size :] == xxhash.xxh3_64_digest(body) else None


EMPTY_HEAD = Head(0, 0, 0, 0, 0)
HEAD_BYTES = len(EMPTY_HEAD.pack())


class Layout:
    """Which file, and where in its record, holds each field of a schema."""

    def __init__(self, schema: Schema) -> None:
        self.schema = dict(sorted(schema.items()))
        self.names = {key: f"f{number}" for number, key in enumerate(self.schema)}
        self.large = [key for key, field in self.schema.items() if field.is_image or field.nbytes > ROW_FIELD_BYTES]
        self.small = [key for key in self.schema if key not in self.large]
        self.observations = [key for key in self.schema if is_observation(key)]
        self.row = self._record(self.small, ("checksum", "<u4"))
        self.final = self._record(self.observations)

    def _record(self, keys: list[Key], *trailer: tuple[str, str]) -> np.dtype:
        # Widest items first, so that no padding is needed between fields.
        keys = sorted(keys, key=lambda key: -self.schema[key].dtype.itemsize)
        fields = [(self.names[key], self.schema[key].dtype, self.schema[key].shape) for key in keys]
        return np.dtype([*fields, *trailer], align=True)

    def pack_rows(self, columns: Columns, start: int) -> np.ndarray:
        """The rows of consecutive steps, the first of which is numbered `start`."""
        rows = np.zeros(len(columns[self.small[0]]), self.row)
        for key in self.small:
            rows[self.names[key]] = columns[key]
        rows["checksum"] = self.step_checksums(rows, columns, start)
        return rows

    def pack_final(self, observation: Columns) -> np.ndarray:
        final = np.zeros(1, self.final)
        for key in self.observations:
            final[self.names[key]] = observation[key]
        return final

    def step_checksums(self, rows: np.ndarray, large: Columns, start: int) -> np.ndarray:
        """One checksum per step, so that a partly evicted episode can still be verified."""
        hashes: Any = range(start, start + len(rows))
        row_bytes = _bytes_by_row(rows)[:, : self.row.fields["checksum"][1]]  # type: ignore[index]
        for block in (row_bytes, *(_bytes_by_row(large[key]) for key in self.large)):
            hashes = list(map(xxhash.xxh3_64_intdigest, block, hashes))
        return np.array(hashes, np.uint64).astype(np.uint32)


def final_checksum(final: np.ndarray, episode: int) -> int:
    return xxhash.xxh3_64_intdigest(final.view(np.uint8).data, episode)


def sender_digest(sender: str) -> bytes:
    return xxhash.xxh3_128_digest(sender.encode())


def schema_to_json(schema: Schema) -> list[dict[str, Any]]:
    return [{"key": list(key), "shape": list(f.shape), "dtype": f.dtype.name} for key, f in sorted(schema.items())]


def schema_from_json(entries: list[dict[str, Any]]) -> Schema:
    return {tuple(entry["key"]): Field(tuple(entry["shape"]), np.dtype(entry["dtype"])) for entry in entries}


def _bytes_by_row(column: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)
