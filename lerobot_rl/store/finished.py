"""Episodes that are ready to be committed, wherever their steps are."""

import abc
from pathlib import Path

import numpy as np

from lerobot_rl import durable
from lerobot_rl.spec.episode import Columns
from lerobot_rl.spec.metadata import EpisodeMetadata
from lerobot_rl.store.encoding import Encoder, with_references
from lerobot_rl.store.frame_files import ChunkWriter
from lerobot_rl.store.layout import FRAME_REFERENCE, Layout
from lerobot_rl.store.streams import Pieces


class Finished(abc.ABC):
    """Any number of episodes, each known by its place among them. One whose last step is not `done` is truncated."""

    layout: Layout
    lengths: np.ndarray
    metadata: list[EpisodeMetadata]
    ids: np.ndarray | None = None  # if they are in a journal too, by which each is stored only once

    @abc.abstractmethod
    def steps(self, places: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, Columns]:
        """The packed rows and the large fields of steps in order. The caller may change the rows and any references."""

    @abc.abstractmethod
    def finals(self, places: np.ndarray) -> Columns:
        """The observation after the last step of each."""

    @abc.abstractmethod
    def place_frames(self, place: int, path: Path, *, sync: bool) -> None:
        """Make the file of an episode's encoded frames. This comes before its steps are asked for."""


class WholeEpisodes(Finished):
    """Those that came in one piece, and go from the caller's arrays to the buffer without being staged."""

    def __init__(self, encoder: Encoder, columns: Columns, pieces: Pieces, metadata: list[EpisodeMetadata]) -> None:
        self.layout = layout = encoder.layout
        self.lengths = pieces.lengths
        self.metadata = metadata
        self._starts = pieces.starts
        self._columns = dict(columns)
        self._frames = []
        if layout.encoded:
            bounds = zip(pieces.starts.tolist(), pieces.lengths.tolist(), strict=True)
            self._frames = [encoder.encode(columns, slice(start, start + length)) for start, length in bounds]
            self._columns |= {key: np.zeros(len(columns[key]), FRAME_REFERENCE) for key in encoder.keys}

    def steps(self, places: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, Columns]:
        layout = self.layout
        chosen = self._starts[places] + times
        if chosen.item(-1) - chosen.item(0) == len(chosen) - 1:
            chosen = slice(chosen.item(0), chosen.item(-1) + 1)
        rows = np.zeros(len(times), layout.row)
        for key in layout.recorded_keys:
            if key not in layout.large:
                rows[layout.names[key]] = self._columns[key][chosen]
        return rows, {key: self._columns[key][chosen] for key in layout.large}

    def finals(self, places: np.ndarray) -> Columns:
        lasts = self._starts[places] + self.lengths[places] - 1
        return {key: self._columns["next", *key][lasts] for key in self.layout.observations}

    def place_frames(self, place: int, path: Path, *, sync: bool) -> None:
        with path.open("xb", buffering=0) as file:
            references = with_references(self._frames[place], ChunkWriter(file.fileno()))
            if sync:
                durable.sync(file.fileno())
        for key, values in references.items():
            self._columns[key][self._starts[place] :][: len(values)] = values
