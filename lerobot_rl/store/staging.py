"""An unfinished episode: its first steps in a journal, and its latest in memory."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.media.encoded import Codec, EncodedFrames
from lerobot_rl.spec.episode import DONE, Columns, Key
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata
from lerobot_rl.store.commit import Finished, Several
from lerobot_rl.store.journal import Journal, Progress
from lerobot_rl.store.layout import Layout

Frames = dict[Key, EncodedFrames]


class Staged(NamedTuple):
    """Immutable, so that a refused write cannot disturb it.

    Values are held as bytes, which are the cheapest copy to make and to compare; the caller may reuse its tensors.
    """

    pieces: tuple[Any, ...]  # the unsaved steps: a chain of (earlier pieces, bytes by key, frames), ending in ()
    final: list[Any]  # the observation after the last step, as it was given
    final_frames: Frames  # and its frames as they are stored
    length: int
    journal: Journal | None
    saved: Progress
    metadata: EpisodeMetadata


NOTHING_STAGED = Staged((), [], {}, 0, None, Progress(), NO_METADATA)


class Stager:
    """Turns checked steps into staged and finished episodes. Each frame that needs it is encoded once, by `codec`."""

    def __init__(self, layout: Layout, codecs: dict[Key, Codec]) -> None:
        self.layout = layout
        self._codecs = codecs
        self._observations = [key for key in layout.observations if key not in codecs]
        self._others = [key for key in layout.recorded_keys if key not in codecs and key not in layout.observations]
        self._plain = self._observations + self._others
        self._next_keys = {key: ("next", *key) for key in self._observations + layout.observations}  # plain ones first
        images = [key for key in self._plain if layout.schema[key].is_image]
        self._raw_images = images + [self._next_keys[key] for key in images if key in self._next_keys]
        self._keep = _identity if layout.encoded else np.ndarray.tobytes
        self.step_bytes = sum(field.nbytes for field in layout.schema.values())

    def decode_raw_columns(self, columns: Columns) -> None:
        """Encoded frames may be given for a column that holds pixels."""
        for key in self._raw_images:
            columns[key] = np.asarray(columns[key])

    def leads_to(self, staged: Staged, columns: Columns) -> bool:
        return staged.final == [self._keep(columns[key][:1]) for key in self._next_keys]

    def extended(self, staged: Staged, piece: Columns, metadata: EpisodeMetadata) -> Staged:
        """With steps that it leads to."""
        length = len(piece[DONE])
        if staged.length and length == 1:  # its observation has been copied already
            values = staged.final[: len(self._observations)] + [piece[key].tobytes() for key in self._others]
            final = [self._keep(piece[next_key]) for next_key in self._next_keys.values()]
        else:
            values = [piece[key].tobytes() for key in self._plain]
            final = [self._keep(piece[next_key][-1:]) for next_key in self._next_keys.values()]
        frames, final_frames = self._encode(piece, staged.final_frames) if self._codecs else _NO_FRAMES
        pieces = staged.pieces, values, frames
        metadata = staged.metadata if metadata is NO_METADATA else staged.metadata.updated(metadata)
        return Staged(pieces, final, final_frames, staged.length + length, staged.journal, staged.saved, metadata)

    def saved(self, staged: Staged, journal: Journal) -> Staged:
        """Move the steps that are in memory to the journal."""
        return staged._replace(pieces=(), saved=journal.append(staged.saved, *self._unsaved(staged), staged.metadata))

    def finished(self, stream: Hashable, staged: Staged) -> Finished:
        steps, final = self._unsaved(staged) if staged.pieces else ({}, {})
        return Finished(steps, final, staged.length, stream, staged.journal, staged.saved, staged.metadata)

    def whole(self, stream: Hashable, episode: Columns, metadata: EpisodeMetadata) -> Finished:
        """An episode that came in one piece goes to disk without a copy."""
        frames, final_frames = self._encode(episode, {})
        final = {key: episode[next_key][-1:] for key, next_key in self._next_keys.items()}
        steps = {key: episode[key] for key in self._plain}
        return Finished(steps | frames, final | final_frames, len(episode[DONE]), stream, metadata=metadata)

    def several(self, stream: Hashable, episodes: Columns, all_metadata: list[EpisodeMetadata]) -> Finished:
        """Whole episodes in a row, for a layout without encoded frames."""
        lasts = np.flatnonzero(episodes[DONE])
        final = {key: episodes[next_key][lasts] for key, next_key in self._next_keys.items()}
        steps, several = {key: episodes[key] for key in self._plain}, Several(np.diff(lasts, prepend=-1), all_metadata)
        return Finished(steps, final, len(episodes[DONE]), stream, several=several)

    def _encode(self, piece: Columns, first: Frames) -> tuple[Frames, Frames]:
        """A piece's frames, and those that follow it. The `first` of an observation's may be encoded already."""
        frames, final = {}, {}
        for key, codec in self._codecs.items():
            if key not in self._next_keys:
                frames[key] = _encoded(piece[key], codec)
                continue
            later = _encoded(piece[self._next_keys[key]], codec)
            start = first[key] if first else _encoded(piece[key][:1], codec)
            frames[key], final[key] = EncodedFrames.concatenate([start, later[:-1]]), later[-1:]
        return frames, final

    def _unsaved(self, staged: Staged) -> tuple[Columns, Columns]:
        """The steps that are in memory, and the observation after them."""
        values, frames, chain = [], [], staged.pieces
        while chain:
            chain, its_values, its_frames = chain
            values.append(its_values)
            frames.append(its_frames)
        by_key = zip(self._plain, zip(*reversed(values), strict=True), strict=True)
        steps: Columns = {key: self._array(key, b"".join(parts)) for key, parts in by_key}
        for key in self._codecs:
            steps[key] = EncodedFrames.concatenate([piece[key] for piece in reversed(frames)])
        final = {key: self._array(key, data) for key, data in zip(self._observations, staged.final, strict=False)}
        return steps, final | staged.final_frames

    def _array(self, key: Key, data: bytes) -> np.ndarray:
        field = self.layout.schema[key]
        return np.frombuffer(data, field.dtype).reshape(-1, *field.shape)


_NO_FRAMES: tuple[Frames, Frames] = {}, {}


def _encoded(frames: np.ndarray | EncodedFrames, codec: Codec) -> EncodedFrames:
    return frames if isinstance(frames, EncodedFrames) else EncodedFrames.of_pixels(frames, codec)


def _identity(value: Any) -> Any:
    """What one step's value is compared by, which for an encoded frame is not its pixels."""
    if isinstance(value, EncodedFrames):
        return value.chunks[value.numbers[0]], value.positions[0]
    return value.tobytes()
