"""The episodes that a writer has under way, as a reader in its process sees them.

Such a step has no number in the buffer yet. It gets a provisional one, far above any stored step's: its episode's
number in the journal, and then its time. So steps in a row have numbers in a row, as a batch's arithmetic needs.
"""

from pathlib import Path

import numpy as np

from lerobot_rl.spec.episode import Key
from lerobot_rl.spec.metadata import NO_METADATA, Task
from lerobot_rl.store.column import Column, EncodedColumn
from lerobot_rl.store.frame_files import FrameFiles
from lerobot_rl.store.journal import Journal
from lerobot_rl.store.labels.state import NO_LABELS
from lerobot_rl.store.lanes import slots_in
from lerobot_rl.store.layout import EMPTY_HEAD, EPISODE_RECORD
from lerobot_rl.store.staging import FIRST_EPISODE, Stage
from lerobot_rl.store.streams import spread

_TIME_BITS = 31
_TIME_MASK = (1 << _TIME_BITS) - 1
FIRST_STEP = FIRST_EPISODE << _TIME_BITS


class StageSnapshot:
    """One moment of a stage, with what a batch needs of a `Snapshot`. Make it under the folder's `writing`.

    Reading takes no lock. What was copied is sound if its episodes are still under way afterwards.
    """

    head = EMPTY_HEAD
    labels = NO_LABELS

    def __init__(self, stage: Stage, earlier: "StageSnapshot | None") -> None:
        self.stage = stage
        self.revision = stage.revision
        lanes = np.flatnonzero(stage.lanes.lengths)
        self._lanes = lanes[stage.lanes.episodes[lanes].argsort()]
        self._pages = stage.lanes.pages
        self._metadata = stage.metadata.copy()
        self.episodes = stage.lanes.episodes[self._lanes]  # oldest first
        self.lengths = stage.lanes.lengths[self._lanes]
        self.starts = self.episodes << _TIME_BITS
        self.stops = self.starts + self.lengths
        self._maps: object = stage.journal.maps
        self.columns: dict[Key, Column] = (
            earlier.columns if earlier and earlier._maps is self._maps else _columns(stage.journal)
        )

    def slots(self, steps: np.ndarray) -> np.ndarray:
        """An episode's stop counts too, since its slot has the last observation."""
        return slots_in(self._pages, self._lanes[self._places(steps >> _TIME_BITS)], steps & _TIME_MASK)

    def episodes_numbered(self, numbers: np.ndarray) -> np.ndarray:
        places = self._places(numbers)
        records = np.zeros(places.shape, EPISODE_RECORD)
        records["start"] = self.starts[places]
        records["stop"] = self.stops[places]
        return records

    def tasks(self, numbers: np.ndarray) -> list[Task | None]:
        lanes = self._lanes[self._places(numbers)]
        return [self._metadata.get(lane, NO_METADATA).task for lane in lanes.tolist()]

    def distinct_tasks(self) -> list[Task]:
        tasks = dict.fromkeys(self.tasks(self.episodes)) if self._metadata else ()
        return [task for task in tasks if task is not None]

    def holds(self, steps: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(steps, "right") > self.stops.searchsorted(steps, "right")

    def steps_since(self, earlier: "StageSnapshot | None", overlap: int = 0) -> np.ndarray:
        """Those that `earlier` lacks, and the last `overlap` that it has of each episode."""
        firsts = self.starts
        if earlier is not None and len(earlier.episodes):
            places = earlier._places(self.episodes)
            is_known = earlier.episodes[places] == self.episodes
            firsts = np.maximum(np.where(is_known, earlier.stops[places] - overlap, 0), firsts)
        return spread(firsts, self.stops - firsts)

    def is_under_way(self, steps: np.ndarray) -> bool:
        """Whether none of these steps' episodes has been stored or discarded by now."""
        numbers = steps >> _TIME_BITS
        return np.array_equal(self.stage.lanes.episodes[self._lanes[self._places(numbers)]], numbers)

    def _places(self, numbers: np.ndarray) -> np.ndarray:
        """Any number is allowed, since an overwritten slot may name any episode."""
        return self.episodes[:-1].searchsorted(numbers)


def as_committed(commits: list[tuple[np.ndarray, np.ndarray]], steps: np.ndarray) -> np.ndarray:
    """The numbers that provisional ones have become in these `Numbering.commits`, or else -1."""
    episodes, starts = (np.concatenate(parts) for parts in zip(([-1], [-1]), *commits, strict=True))
    order = episodes.argsort()
    places = order[episodes[order[:-1]].searchsorted(steps >> _TIME_BITS)]
    return np.where(episodes[places] == steps >> _TIME_BITS, starts[places] + (steps & _TIME_MASK), -1)


class _StagedFrames(FrameFiles):
    def __init__(self, journal: Journal) -> None:
        super().__init__(journal.root)
        self._journal = journal

    def path(self, episode: int) -> Path:
        return self._journal.frames_path(episode)


def _columns(journal: Journal) -> dict[Key, Column]:
    layout = journal.layout
    columns = {}
    for key, name in layout.names.items():
        finals = journal.fields[key] if key in layout.observations else None  # only marks it, as no step is `done`
        if key in layout.large:
            columns[key] = Column(journal.large[key], None, finals)
        else:
            columns[key] = Column(journal.rows, name, finals)
    for key in layout.encoded:
        columns[key] = EncodedColumn(columns[key], layout.schema[key], _StagedFrames(journal), lambda: 0)
    return columns
