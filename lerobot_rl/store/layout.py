"""The bytes of a buffer's folder. docs/format.md describes them; a change here needs a new `VERSION`."""

import itertools
import struct
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lerobot_rl.spec.episode import (
    INDEX_COLUMNS,
    Columns,
    Field,
    Key,
    Schema,
    is_observation,
    schema_from_json,
    schema_to_json,
)

FORMAT = "lerobot_rl buffer"
VERSION = 2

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

ID_BYTES = 16
STREAMED = -1
"""The `sequence` of an episode that was committed from a journal. Its `sender` is the id that it had there."""

FRAME_REFERENCE = np.dtype(
    [
        ("offset", "<u8"),
        ("checksum", "<u8"),
        ("size", "<u4"),
        ("codec", "<u4"),
        ("episode", "<u4"),
        ("position", "<u4"),
    ]
)
"""Stands for an encoded frame: a chunk of an episode's file in `frames`, and the frame's position in that chunk."""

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
    """Which file, and where in its record, holds each field of a schema. Of an `encoded` one, it holds a reference."""

    def __init__(self, schema: Schema, encoded: Collection[Key] = ()) -> None:
        self.schema = dict(sorted(schema.items()))
        self.encoded = sorted(encoded)
        self.stored = self.schema | dict.fromkeys(self.encoded, Field((), FRAME_REFERENCE))
        self.names = {key: f"f{number}" for number, key in enumerate(self.schema)}
        self.large = [key for key, field in self.schema.items() if field.is_image or field.nbytes > ROW_FIELD_BYTES]
        self.small = [key for key in self.schema if key not in self.large]
        self.observations = [key for key in self.schema if is_observation(key)]
        self.row = self.record(self.small, ("checksum", "<u4"))
        self.final = self.record(self.observations)
        self.recorded_keys = [key for key in self.schema if key not in INDEX_COLUMNS]
        self.step_bytes = self.row.itemsize + sum(self.stored[key].nbytes for key in self.large)

    @classmethod
    def from_json(cls, entries: list[dict[str, Any]]) -> "Layout":
        return cls(schema_from_json(entries), encoded_from_json(entries))

    def to_json(self) -> list[dict[str, Any]]:
        return schema_to_json(self.schema, self.encoded)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (self.schema, self.encoded) == (other.schema, other.encoded)

    def record(self, keys: list[Key], *trailer: tuple[str, str], align: bool = True) -> np.dtype:
        # Widest items first, so that no padding is needed between fields.
        keys = sorted(keys, key=lambda key: -self.stored[key].dtype.itemsize)
        fields = [(self.names[key], self.stored[key].dtype, self.stored[key].shape) for key in keys]
        return np.dtype([*fields, *trailer], align=align)

    def pack_final(self, observation: Columns) -> np.ndarray:
        final = np.zeros(len(observation[self.observations[0]]), self.final)
        for key in self.observations:
            final[self.names[key]] = observation[key]
        return final

    def step_checksums(self, rows: np.ndarray, large: Columns, start: int) -> np.ndarray:
        """One checksum per step, so that a partly evicted episode can still be verified."""
        return self.checksums(rows, [large[key] for key in self.large], range(start, start + len(rows)))

    def checksums(self, rows: np.ndarray, more: list[np.ndarray], seeds: Iterable[int]) -> np.ndarray:
        """The low half of each row's XXH3-64 up to its checksum, chained over that row of each of `more` columns."""
        size = self.row.fields["checksum"][1]  # type: ignore[index]
        hashes = map(xxhash.xxh3_64_intdigest, _buffers(rows, size), seeds)
        for column in more:
            hashes = map(xxhash.xxh3_64_intdigest, _buffers(column), hashes)
        return np.fromiter(hashes, np.uint64, len(rows)).astype(np.uint32)


def final_checksums(finals: np.ndarray, first_episode: int) -> list[int]:
    return list(map(xxhash.xxh3_64_intdigest, _buffers(finals), itertools.count(first_episode)))


def final_checksum(final: np.ndarray, episode: int) -> int:
    return xxhash.xxh3_64_intdigest(final.view(np.uint8).data, episode)


def sender_digest(sender: str | bytes) -> bytes:
    """Bytes are a digest already, from another buffer's records."""
    return sender if isinstance(sender, bytes) else xxhash.xxh3_128_digest(sender.encode())


def encoded_from_json(entries: list[dict[str, Any]]) -> list[Key]:
    return [tuple(entry["key"]) for entry in entries if entry.get("encoded")]


def _buffers(column: np.ndarray, size: int | None = None) -> Iterable[Any]:
    """The bytes of each row, or its first `size`. A short row is copied sooner than it is viewed."""
    by_row = np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)
    width = by_row.shape[1]
    size = size or width
    if width > ROW_FIELD_BYTES:
        return by_row[:, :size]
    return itertools.chain.from_iterable(struct.iter_unpack(f"{size}s{width - size}x", by_row.data))
