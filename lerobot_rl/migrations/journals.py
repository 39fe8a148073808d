"""Journals of versions 1 and 2, which hold one episode each as a series of blocks. The next writer commits them.

The episode's sender is the journal's `ID`. Its steps are blocks of `ID.steps` without the top bit: the observation that
follows them, as in `finals.bin`, and then each step's fields but the index columns, in the rows' order without padding.
A block with the top bit, which version 1 lacks, is its `task` and `values`. Its frames are in `ID.frames`, unless a
commit that was cut short had renamed that file into `frames/`.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lerobot_rl.spec.episode import Columns
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata
from lerobot_rl.store import frame_files, journal
from lerobot_rl.store.finished import Finished
from lerobot_rl.store.frame_files import FrameFiles
from lerobot_rl.store.layout import ID_BYTES, Layout


class OldJournal(Finished):
    """As far as the checksums vouch for it. Its steps can be read once, in order."""

    def __init__(self, root: Path, identity: bytes, layout: Layout, *, may_link: bool) -> None:
        self.layout = layout
        self.ids = np.frombuffer(identity, f"V{ID_BYTES}")
        self._may_link = may_link
        self._path = journal.path_of(root, identity, "steps")
        self._frames = journal.path_of(root, identity, "frames")
        if layout.encoded and not self._frames.exists():
            self._frames = _moved_frames(root, 0).get(identity, self._frames)
        self._step = layout.record(layout.recorded_keys, align=False)

        length = 0
        for steps, final in self._blocks():
            if not self._has_frames_of(steps, final):
                break
            length += len(steps)
            self._final = final
        self.lengths = np.array([length])
        notes = [json.loads(bytes(block)) for block in journal.blocks_of(self._path, journal.IS_METADATA)]
        self.metadata = [EpisodeMetadata.from_json(notes[-1]) if notes else NO_METADATA]
        self._unread = self._blocks()
        self._pending = np.empty(0, self._step)

    def steps(self, places: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, Columns]:
        layout = self.layout
        while len(self._pending) < len(times):
            self._pending = np.concatenate([self._pending, next(self._unread)[0]])
        steps, self._pending = np.split(self._pending, [len(times)])
        rows = np.zeros(len(steps), layout.row)
        for key in layout.recorded_keys:
            if key not in layout.large:
                rows[layout.names[key]] = steps[layout.names[key]]
        return rows, {key: steps[layout.names[key]].copy() for key in layout.large}

    def finals(self, places: np.ndarray) -> Columns:
        return {key: self._final[self.layout.names[key]].copy() for key in self.layout.observations}

    def place_frames(self, place: int, path: Path, *, sync: bool) -> None:
        frame_files.duplicate(self._frames, path, may_link=self._may_link, sync=sync)

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The steps of each, and the observation after them."""
        split = self.layout.final.itemsize
        for block in itertools.islice(journal.blocks_of(self._path), 1, None):
            yield np.frombuffer(block[split:], self._step), np.frombuffer(block[:split], self.layout.final)

    def _has_frames_of(self, steps: np.ndarray, final: np.ndarray) -> bool:
        layout = self.layout
        references = [steps[layout.names[key]] for key in layout.encoded]
        references += [final[layout.names[key]] for key in layout.encoded if key in layout.observations]
        return not references or frame_files.chunks_are_intact(self._frames, np.concatenate(references))


def take_back_frames(root: Path, identities: list[bytes], first_uncommitted: int) -> None:
    """A commit renamed such a journal's frames, and may then have been cut short."""
    for identity, path in _moved_frames(root, first_uncommitted).items() if identities else ():
        own = journal.path_of(root, identity, "frames")
        if identity in identities and not own.exists():
            path.replace(own)


def _moved_frames(root: Path, first: int) -> dict[bytes, Path]:
    """The files of episodes from `first` on, by the journal's id that each begins with."""
    frames = FrameFiles(root)
    found = {}
    for number in frames.episodes():
        if number >= first:
            with frames.path(number).open("rb") as file:
                found[file.read(ID_BYTES)] = frames.path(number)
    return found
