"""The frames that a buffer stores encoded, on their way in. Each that needs it is encoded once."""

from typing import Any

import numpy as np
import xxhash

from lerobot_rl.media import jpeg
from lerobot_rl.media.encoded import Codec, EncodedFrames
from lerobot_rl.spec.episode import Columns, Key, Schema
from lerobot_rl.store.frame_files import ChunkWriter
from lerobot_rl.store.layout import Layout

Frames = dict[Key, EncodedFrames]


class Encoder:
    """For a layout, and a buffer's setting of `frames`."""

    def __init__(self, layout: Layout, frames: str | None) -> None:
        self.layout = layout
        self._codecs = {key: _codec(frames, layout.schema[key].shape) for key in layout.encoded}
        self.cameras = [key for key in layout.encoded if key in layout.observations]
        self.keys = layout.encoded + [("next", *key) for key in self.cameras]
        raw = [key for key, field in layout.schema.items() if field.is_image and key not in layout.encoded]
        self._raw = raw + [("next", *key) for key in raw if key in layout.observations]

    def decode_raw_columns(self, columns: Columns) -> None:
        """Encoded frames may be given for a column that holds pixels."""
        for key in self._raw:
            columns[key] = np.asarray(columns[key])

    def encode(self, columns: Columns, rows: slice, *, begins: bool = True) -> Frames:
        """The frames of steps in a row. Unless they begin an episode, a camera's are given under "next" only."""
        frames = {}
        for key, codec in self._codecs.items():
            if key not in self.cameras:
                frames[key] = _encoded(columns[key][rows], codec)
                continue
            later = _encoded(columns["next", *key][rows], codec)
            if begins:
                first = _encoded(columns[key][rows.start : rows.start + 1], codec)
                frames[key] = EncodedFrames.concatenate([first, later[:-1]])
            frames["next", *key] = later
        return frames

    def fingerprint(self, columns: Columns, row: int, side: Key = ()) -> list[Any]:
        """What the cameras' frames at a row are compared by, since the stored ones may have lost detail."""
        return [_identity(columns[*side, *key][row : row + 1]) for key in self.cameras]


def first_layout(schema: Schema, columns: Columns, frames: str | None) -> Layout:
    """The layout that a buffer's first steps give it. Images are encoded if they come so, or are to become JPEG."""
    images = [key for key, field in schema.items() if field.is_image]
    given_encoded = [key for key in images if isinstance(columns[key], EncodedFrames)]
    to_encode = [key for key in images if _codec(frames, schema[key].shape) == Codec.JPEG]
    return Layout(schema, {*given_encoded, *to_encode})


def with_references(frames: Frames, chunks: ChunkWriter) -> Columns:
    """Write encoded frames, and return their references."""
    return {key: chunks.write(values) for key, values in frames.items()}


def _codec(frames: str | None, shape: tuple[int, ...]) -> Codec:
    """How a buffer stores images that are given as pixels."""
    return Codec.JPEG if frames == "jpeg" and jpeg.suits(shape) else Codec.RAW


def _encoded(frames: np.ndarray | EncodedFrames, codec: Codec) -> EncodedFrames:
    return frames if isinstance(frames, EncodedFrames) else EncodedFrames.of_pixels(frames, codec)


def _identity(frame: np.ndarray | EncodedFrames) -> Any:
    if isinstance(frame, EncodedFrames):
        return frame.chunks[frame.numbers[0]], frame.positions[0]
    return xxhash.xxh3_128_digest(np.ascontiguousarray(frame).data)
