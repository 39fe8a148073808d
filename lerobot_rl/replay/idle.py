"""The wait at the start of a demonstration. A policy that imitates it learns to wait for ever."""

import dataclasses
from typing import Self

import numpy as np

from lerobot_rl.episode import ACTION, Key, is_observation
from lerobot_rl.replay.disk.column import Column
from lerobot_rl.replay.disk.folder import BufferFolder
from lerobot_rl.replay.filters import RunFilter, Runs
from lerobot_rl.replay.storage import EpisodeStorage

_TOLERANCE = 0.02  # of an entry's range, within which it counts as still
_SETTLING = 12  # tolerances, which is about a quarter of the range
_CREEP = 0.1  # of the pace at which a move leaves the tolerance; anything slower before it is no part of it
_FLICKER = 0.5  # an entry is noise if it typically changes from step to step by this share of its deviation
_JITTER = 3.5  # median second differences, which for white noise is four deviations of the gap between two readings
_LEAST_STEPS, _LEAST_SECONDS = 3, 0.3  # of a wait
_EPISODES_MEASURED, _STEPS_MEASURED = 100, 5000  # and of each
_LARGEST_VECTOR = 1024


@dataclasses.dataclass(frozen=True)
class WithoutIdleStart(RunFilter):
    """Leaves out the first steps of an episode if neither the action nor the state changes in them.

    An episode in which nothing ever moves is kept whole, since it has no start to find.

    Attributes:
        tolerances: For the action and each vector that is observed, by how much each entry may stray while still.
        least: The steps that make a wait.
    """

    tolerances: dict[Key, np.ndarray]
    least: int

    @classmethod
    def of(cls, storage: EpisodeStorage) -> Self | None:
        """None unless some observed vector moves smoothly enough to tell a wait by."""
        folder = storage.folder
        with folder.lock:
            starts, stops = storage.refresh().bounds()
            chosen = slice(None, None, len(starts) // _EPISODES_MEASURED + 1)
            runs = [np.arange(*ends)[:_STEPS_MEASURED] for ends in zip(starts[chosen], stops[chosen], strict=True)]
            slots = [steps - folder.snapshot.lap for steps in runs if len(steps) > _LEAST_STEPS]
            vectors = {key: column for key, column in folder.snapshot.columns.items() if _is_vector(key, column)}
            if not slots:
                return None
            tolerances = {key: _tolerance([_rows(column, each) for each in slots]) for key, column in vectors.items()}
        if not any(np.isfinite(tolerance).any() for key, tolerance in tolerances.items() if key != ACTION):
            return None
        return cls(tolerances, max(_LEAST_STEPS, round(_LEAST_SECONDS * (folder.metadata.get("fps") or 0))))

    def narrow(self, folder: BufferFolder, runs: Runs) -> Runs:
        waits = np.zeros(len(runs.starts), np.int64)
        for settling in (0, 2 * self.least):
            long_enough = np.flatnonzero(runs.stops - runs.starts > settling + self.least)
            firsts = runs.starts[long_enough]
            is_still = self._motion(folder, firsts, firsts + settling + self.least - 1, settling) <= 1
            for place in long_enough[is_still]:
                steps = np.arange(runs.starts[place], runs.stops[place])
                wait = _onset(self._motion(folder, steps[:1], steps, settling))
                if wait >= settling + self.least:
                    waits[place] = max(waits[place], wait)
        return runs._replace(starts=runs.starts + waits)

    def _motion(self, folder: BufferFolder, firsts: np.ndarray, steps: np.ndarray, settling: int) -> np.ndarray:
        """How far each step is from its episode's first, in tolerances of the entry that has moved most.

        For `settling` steps the state may sag, and one entry, such as a gripper, may follow the first action. The state
        is then measured from there.
        """
        snapshot = folder.snapshot
        motion = np.zeros(len(steps))
        for key, tolerance in self.tolerances.items():
            lag = 0 if key == ACTION else settling
            column = snapshot.columns[key]
            moved = np.abs(_rows(column, steps - snapshot.lap) - _rows(column, firsts + lag - snapshot.lap))
            moved = np.sort(moved / tolerance, axis=1)
            but_for_one = moved[:, -2 if len(tolerance) > 2 else -1]
            is_settling = (steps < firsts + lag) & (but_for_one < _SETTLING)
            motion = np.maximum(motion, np.where(is_settling, 0, moved[:, -1]))
        return motion


def _onset(motion: np.ndarray) -> int:
    """The step at which the first real move sets out, however gently it does; or 0 if there is none."""
    step = int((motion > 1).argmax())
    rises = np.diff(motion[: step + 1], prepend=0)
    while step > 1 and rises[step - 1] > _CREEP * min(rises[-1], 1):
        step -= 1
    return step


def _tolerance(episodes: list[np.ndarray]) -> np.ndarray:
    """Infinite for an entry that never moves within an episode, or only flickers."""
    changes = np.concatenate([np.diff(rows, axis=0) for rows in episodes])
    deviations = np.concatenate([rows - rows.mean(0) for rows in episodes])
    moves = np.square(changes).mean(0) < _FLICKER**2 * np.square(deviations).mean(0)
    moves &= changes.any(0)
    bends = np.concatenate([np.diff(rows, 2, axis=0) for rows in episodes])  # of which a smooth move has little
    jitter = _JITTER * np.median(np.abs(bends), axis=0)
    return np.where(moves, np.maximum(_TOLERANCE * np.ptp(np.concatenate(episodes), axis=0), jitter), np.inf)


def _is_vector(key: Key, column: Column) -> bool:
    shape = column.field.shape
    return (key == ACTION or is_observation(key)) and len(shape) == 1 and 0 < shape[0] <= _LARGEST_VECTOR


def _rows(column: Column, slots: np.ndarray) -> np.ndarray:
    return column.take(slots).astype(np.float64)
