"""An episode's frames from a file's columns, with as few of them read, decoded and held as can be."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import FileColumn, naming
from lerobot_rl.data.rules.ends import chunks
from lerobot_rl.data.rules.images import FrameImport
from lerobot_rl.data.rules.lazy import LazyFrames
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.spec.episode import Field, first_non_finite

EAGER_BYTES = 1 << 25
"""A camera's frames are read at once if an episode of them is no larger."""

Part = tuple[FileColumn, np.ndarray]
"""A column and rows of it."""


class CameraKeys:
    """NaNs and infinities in float images become black.

    Attributes:
        suspects: The names of the columns in which one was met, or might be once lazy frames are read.
    """

    def __init__(self, options: ImportOptions) -> None:
        self._import = FrameImport(options)
        self.suspects: set[str] = set()
        self._began_encoded: dict[str, bool] = {}

    def paired(self, camera: str, now: FileColumn, later: FileColumn, rows: range, where: str) -> tuple[Any, Any]:
        """Current and next observations, of rows with no jump between them: so `later` is needed only for the last."""
        if self._is_ready(camera, now) and self._is_ready(camera, later):
            self._began_encoded.setdefault(camera, False)
            return now.values[rows.start : rows.stop], later.values[rows.start : rows.stop]
        frames = self._frames(camera, [(now, np.array(rows)), (later, np.array(rows[-1:]))], where)
        return frames[:-1], frames[1:]

    def unpaired(self, camera: str, source: FileColumn, rows: range, final: int, where: str) -> tuple[Any, Any]:
        """Current and next observations from one column, in which the row `final` follows the last of `rows`."""
        if final == rows.stop and self._is_ready(camera, source):
            self._began_encoded.setdefault(camera, False)
            frames = source.values[rows.start : final + 1]
        else:
            frames = self._frames(camera, [(source, np.append(rows, final))], where)
        return frames[:-1], frames[1:]

    def pixels(self, camera: str, source: FileColumn, rows: np.ndarray) -> np.ndarray:
        """The frames of rows that are few, and may belong to several episodes."""
        self._began_encoded.setdefault(camera, False)
        read = functools.partial(self._read, camera, [source])
        return np.asarray(LazyFrames(read, np.c_[np.zeros_like(rows), rows], self._import.size(camera, source)))

    def _is_ready(self, camera: str, source: FileColumn) -> bool:
        """Whether its frames are already in memory as we store them, so that views of it will do."""
        values = source.values
        in_layout = isinstance(values, np.ndarray) and values.flags.c_contiguous and Field.of(values).is_image
        return in_layout and not self._import.reframes(camera)

    def _frames(self, camera: str, parts: Sequence[Part], where: str) -> Any:
        """uint8 `[N, 3, H, W]`: `EncodedFrames` if they can stay so, `LazyFrames` if they are large, else an array."""
        can_stay_encoded = all(source.is_encoded for source, _ in parts) and not self._import.reframes(camera)
        # After a raw first episode, a buffer's column is raw, and its writer would decode a whole episode at once.
        if self._began_encoded.setdefault(camera, can_stay_encoded) and can_stay_encoded:
            return EncodedFrames.concatenate([source.encoded(rows) for source, rows in parts])
        sources = [source for source, _ in parts]
        places = np.concatenate([np.c_[np.full_like(rows, number), rows] for number, (_, rows) in enumerate(parts)])
        height, width = size = self._import.size(camera, sources[0])
        read = functools.partial(self._read, camera, sources)
        if len(places) * 3 * height * width <= EAGER_BYTES:
            return np.asarray(LazyFrames(read, places, size))

        def read_later(places: np.ndarray) -> Iterator[np.ndarray]:
            with naming(where):
                yield from read(places)

        self.suspects.update(source.name for source in sources if source.values.dtype.kind == "f")
        return LazyFrames(read_later, places, size)

    def _read(self, camera: str, sources: list[FileColumn], places: np.ndarray) -> Iterator[np.ndarray]:
        """Batches of frames, from `[N, 2]` places that each hold a source's number and a row."""
        for group in _split(places, np.diff(places[:, 0]) != 0):
            source, rows = sources[group[0, 0]], group[:, 1]
            for batch in self._stored(source, rows):
                yield self._import(camera, source, batch)

    def _stored(self, source: FileColumn, rows: np.ndarray) -> Iterator[np.ndarray]:
        if source.is_encoded:
            yield from source.encoded(rows).batches()
            return
        for run in _split(rows, np.diff(rows) != 1):
            for start, stop in chunks(source, int(run[0]), int(run[-1]) + 1):
                batch = np.asarray(source.values[start:stop])
                if first_non_finite(batch) is not None:
                    self.suspects.add(source.name)
                    batch = np.nan_to_num(batch, posinf=0, neginf=0)
                yield batch


def _split(values: np.ndarray, breaks_after: np.ndarray) -> list[np.ndarray]:
    return np.split(values, np.flatnonzero(breaks_after) + 1) if len(values) else []
