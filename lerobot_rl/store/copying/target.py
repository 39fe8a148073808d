"""A new buffer that takes the stored episodes of others through the one writer, with encoded frames as they are."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from tqdm.auto import tqdm

from lerobot_rl.errors import StorageError
from lerobot_rl.media import jpeg
from lerobot_rl.media.encoded import Codec, EncodedFrames
from lerobot_rl.spec.episode import (
    DONE,
    FRAME_ID,
    TASK,
    TRUNCATED,
    Columns,
    EpisodeOrigin,
    Key,
    Outcome,
    is_observation,
)
from lerobot_rl.spec.judgements import as_in_source
from lerobot_rl.store import commit
from lerobot_rl.store.copying.source import SourceFolder
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.state import edits_entry
from lerobot_rl.store.labels.writing import labelling
from lerobot_rl.store.layout import UNLIMITED
from lerobot_rl.store.verify import Extent, step_bytes, stretches
from lerobot_rl.store.writer import EpisodeWriter

PIECE_BYTES = 1 << 24


def bytes_to_copy(source: SourceFolder, extents: Sequence[Extent]) -> int:
    layout = source.layout
    paths = [source.files.frames.path(extent.number) for extent in extents] if layout.encoded else []
    lengths = [extent.length for extent in extents]
    steps = sum(lengths) + max(lengths, default=0)  # a long episode passes through a journal
    records = steps * step_bytes(layout) + len(extents) * layout.final.itemsize
    return records + sum(path.stat().st_size for path in paths if path.exists())


def progress_bar(label: str, extents: Sequence[Extent]) -> tqdm:
    return tqdm(desc=label, total=sum(extent.length for extent in extents), unit=" steps", leave=False)


class Draft:
    """A new buffer that is written without syncs. The caller makes the finished folder durable."""

    def __init__(self, root: Path, capacity: int = UNLIMITED, frames: str | None = None) -> None:
        lock = commit.create(root, capacity, frames)
        self.folder = BufferFolder(root)
        self._writer = EpisodeWriter(self.folder, sync=False)
        with lock.mutex:
            self._writer.committer()

    def write(self, steps: Columns, origin: EpisodeOrigin | None = None) -> None:
        """Whole episodes, or the next part of one. What is unfinished at the end is kept as truncated."""
        self._writer.write(steps, origin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if exception[0]:
            self._writer.discard()  # or its autosave would write to a draft that is gone
        self._writer.close()


class TargetFolder(Draft):
    """The one way to copy episodes. A camera is encoded if any source's is."""

    def __init__(self, draft: Path, capacity: int, sources: Sequence[SourceFolder]) -> None:
        self._encoded = {key for source in sources for key in source.layout.encoded}
        exact = [field for key, field in sources[0].layout.schema.items() if key not in self._encoded]
        would_encode_more = any(field.is_image and jpeg.suits(field.shape) for field in exact)
        all_jpeg = all(source.manifest and source.manifest.get("frames") == "jpeg" for source in sources)
        super().__init__(draft, capacity, "jpeg" if all_jpeg and not would_encode_more else None)
        self.origins: set[EpisodeOrigin] = set()
        self.outcomes: dict[SourceFolder, Outcome] = {}  # of those without a success, if the copy would differ
        self._edits: dict[int, Edit] = {}

    def copy(self, source: SourceFolder, extent: Extent, origin: EpisodeOrigin | None) -> bool:
        """Store an episode that has been verified. False if its writer evicted it meanwhile.

        An extent that stops short of its episode's end is stored as truncated. Its edit comes along as an edit, so
        steps that are trimmed or dropped can still be brought back.
        """
        origin = None if origin in self.origins else origin  # or the writer would store nothing
        # An origin needs the episode in one piece, which is how it once came.
        parts = [(0, extent.length)] if origin else stretches(extent.length, step_bytes(source.layout), PIECE_BYTES)
        for offset, count in parts:
            try:
                piece = source.reader.read(extent, offset, count)
            except StorageError:
                if not source.has_evicted(extent):
                    raise
            if source.has_evicted(extent):
                self._writer.discard()
                return False
            if not offset:
                evicted = int(piece[FRAME_ID][0])
            if offset + count == extent.length and not piece[DONE][-1, 0]:
                piece[DONE][-1] = piece[TRUNCATED][-1] = True
            for key in self._encoded - set(source.layout.encoded):
                _wrap_exact_frames(piece, key)
            self.write(self._with_outcome(piece, source), origin)
        if origin:
            self.origins.add(origin)
        if edit := source.labels.edits[extent.number]:
            self._edits[self.folder.head.episodes - 1] = edit.shifted(evicted, extent.length)
        return True

    def copy_together(self, source: SourceFolder, group: Sequence[Extent]) -> bool:
        """Verify and store one of the source's `groups` in one pass. False if they must be taken one by one."""
        numbers = range(group[0].number, group[-1].number + 1)
        run = source.reader.read_run(numbers) if len(group) > 1 else None
        if run is None:
            return False
        steps, _ = run
        tasks = source.labels.tasks_of(numbers, edited=False)
        if any(task is not None for task in tasks):
            steps[TASK] = tasks.repeat([extent.length for extent in group])
        first = self.folder.head.episodes
        self.write(self._with_outcome(steps, source))
        for number, extent in enumerate(group, first):
            edit = source.labels.edits[extent.number]
            if edit:
                evicted = extent.start - int(source.table["start"][extent.number])
                self._edits[number] = edit.shifted(evicted, extent.length)
        return True

    def _with_outcome(self, steps: Columns, source: SourceFolder) -> Columns:
        return as_in_source(steps, self.outcomes[source]) if source in self.outcomes else steps

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if self._edits:
            with labelling(self.folder, sync=False) as labels:
                labels.append([edits_entry(self._edits, copied=True)])


def _wrap_exact_frames(piece: Columns, key: Key) -> None:
    """For an encoded column, without changing a pixel."""
    if not is_observation(key):
        piece[key] = EncodedFrames.of_pixels(piece[key], Codec.RAW)
        return
    next_key = ("next", *key)
    frames = EncodedFrames.of_pixels(np.concatenate([piece[key], piece[next_key][-1:]]), Codec.RAW)
    piece[key], piece[next_key] = frames[:-1], frames[1:]
