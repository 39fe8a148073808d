"""What counts as still, and the wait at the start of a demonstration, which a policy learns to make for ever."""

import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np

from lerobot_rl.replay.runs import RunFilter, Runs
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import ACTION, Field, Key, is_observation
from lerobot_rl.store.column import Column
from lerobot_rl.store.episode_store import EpisodeStore
from lerobot_rl.store.folder import BufferFolder

if TYPE_CHECKING:
    from lerobot_rl.replay.storage import EpisodeStorage

_TOLERANCE = 0.02  # of an entry's range, within which it counts as still
_SETTLING = 12  # tolerances, which is about a quarter of the range
_CREEP = 0.1  # of the pace at which a move leaves the tolerance; anything slower before it is no part of it
_FLICKER = 0.5  # an entry is noise if it typically changes from step to step by this share of its deviation
_JITTER = 3.5  # median second differences, which for white noise is four deviations of the gap between two readings
_LEAST_STEPS, _LEAST_SECONDS = 3, 0.3  # of a wait
_WIDEST = 3  # usual ranges; what lies beyond that is a stray episode's
_EPISODES_MEASURED, _STEPS_MEASURED = 100, 5000  # and of each
_LARGEST_VECTOR = 1024
_STEPS_AT_ONCE = 1 << 13  # so that their rows stay in the processor's cache
_STILL_WAITING = -1


@dataclasses.dataclass(frozen=True)
class WithoutIdleStart(RunFilter):
    """Leaves out the first steps of an episode if neither the action nor the state changes in them.

    An episode in which nothing ever moves is kept whole, since it has no start to find.

    Attributes:
        tolerances: For the action and each vector that is observed, by how much each entry may stray while still.
        least: The steps that make a wait.
        needs_zero: Whether a steady action may be a steady move, so that only zero is still, but for a gripper's.
    """

    tolerances: dict[Key, np.ndarray]
    least: int
    needs_zero: bool = False
    _latest: dict[bytes, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, storage: "EpisodeStorage") -> Self | None:
        """None if nothing can tell a wait. Where only cameras are observed, the action alone does."""
        folder = storage.folder
        with folder.lock:
            starts, stops = storage.refresh().bounds()
            chosen = slice(None, None, len(starts) // _EPISODES_MEASURED + 1)
            runs = [np.arange(*ends)[:_STEPS_MEASURED] for ends in zip(starts[chosen], stops[chosen], strict=True)]
            slots = [steps - folder.snapshot.ring_wrap for steps in runs if len(steps) > _LEAST_STEPS]
            vectors = {key: column for key, column in folder.snapshot.columns.items() if is_vector(key, column.field)}
            if not slots:
                return None
            episodes = {key: [_rows(column, each) for each in slots] for key, column in vectors.items()}
        data_spec = EpisodeStore(folder.root, folder).data_spec
        least = shortest_wait(data_spec)
        if episodes.keys() == {ACTION}:
            return cls({ACTION: lone_action_tolerance(episodes[ACTION])}, least, needs_zero=may_be_a_move(data_spec))
        tolerances = {key: tolerance_of(rows) for key, rows in episodes.items()}
        has_state = any(np.isfinite(tolerance).any() for key, tolerance in tolerances.items() if key != ACTION)
        return cls(tolerances, least) if has_state else None

    def narrow(self, folder: BufferFolder, runs: Runs) -> Runs:
        """The views of one view share their filters, so the latest answer is kept for the next of them."""
        asked = runs.starts.tobytes() + runs.stops.tobytes()
        if (waits := self._latest.get(asked)) is None:
            waits = np.maximum(self._waits(folder, runs, 0), self._waits(folder, runs, 2 * self.least))
            self._latest.clear()
            self._latest[asked] = waits
        return runs._replace(starts=runs.starts + waits)

    def waits_at_ends(self, folder: BufferFolder, runs: Runs) -> np.ndarray:
        """The steps at the end of each run that repeat the one before them. Time runs backwards, as negative steps."""
        waits = self._waits(folder, Runs(runs.numbers, 1 - runs.stops, 1 - runs.starts), 0)
        return np.maximum(waits - 1, 0)

    def _waits(self, folder: BufferFolder, runs: Runs, settling: int) -> np.ndarray:
        """Each pass looks twice as far into the episodes that are still waiting, so the rest are hardly read."""
        lengths = runs.stops - runs.starts
        waits = np.zeros(len(lengths), np.int64)
        shortest = settling + self.least
        waiting = np.flatnonzero(lengths > shortest)
        if self.needs_zero:
            actions = _rows(folder.snapshot.columns[ACTION], np.abs(runs.starts[waiting]) - folder.snapshot.ring_wrap)
            waiting = waiting[is_zero(actions, self.tolerances[ACTION])]
        firsts = runs.starts[waiting, None]
        waiting = waiting[self._motion(folder, firsts, firsts + shortest - 1, settling)[:, 0] <= 1]
        reach = 2 * shortest
        while len(waiting):
            for block in np.array_split(waiting, min(len(waiting) * reach // _STEPS_AT_ONCE + 1, len(waiting))):
                firsts = runs.starts[block, None]
                steps = firsts + np.minimum(np.arange(reach), lengths[block, None] - 1)
                waits[block] = _onsets(self._motion(folder, firsts, steps, settling))
            waiting = waiting[(waits[waiting] == _STILL_WAITING) & (lengths[waiting] > reach)]
            reach *= 2
        return np.where(waits >= shortest, waits, 0)

    def _motion(self, folder: BufferFolder, firsts: np.ndarray, steps: np.ndarray, settling: int) -> np.ndarray:
        """How far `[N, T]` steps are from their `[N, 1]` firsts, in tolerances of the entry that has moved most.

        For `settling` steps the state may sag, and one entry, such as a gripper, may follow the first action. The state
        is then measured from there.
        """
        snapshot = folder.snapshot
        motion = np.zeros(steps.shape, np.float32)
        for key, tolerance in self.tolerances.items():
            origins = firsts if key == ACTION else firsts + settling
            column = snapshot.columns[key]
            now, then = (_rows(column, np.abs(each) - snapshot.ring_wrap) for each in (steps, origins))
            moved = np.abs(now - then) / tolerance
            most = moved.max(-1)
            early = steps < origins
            is_settling = (moved[early] >= _SETTLING).sum(-1) <= (1 if len(tolerance) > 2 else 0)
            most[early] *= ~is_settling
            motion = np.maximum(motion, most)
        return motion


def _onsets(motion: np.ndarray) -> np.ndarray:
    """For each row, the step at which the first real move sets out, however gently it does."""
    has_moved = motion > 1
    leaving = has_moved.argmax(1)[:, None]
    rises = np.diff(motion, prepend=0)
    is_flat = rises <= _CREEP * np.take_along_axis(rises, leaving, 1).clip(max=1)
    steps = np.arange(motion.shape[1])
    last_flat = np.where(is_flat & (steps < leaving), steps, -1).max(1)
    return np.where(has_moved.any(1), last_flat + 1, _STILL_WAITING)


def shortest_wait(data_spec: DataSpec) -> int:
    """In steps."""
    return max(_LEAST_STEPS, round(_LEAST_SECONDS * (data_spec.fps or 0)))


def may_be_a_move(data_spec: DataSpec) -> bool:
    """Whether a steady action may be a velocity or a displacement, and not a position."""
    return data_spec.env.get("control") != "joints"


def is_zero(actions: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """For each of `[N, A]` actions, whether it asks for no move. The last of over two entries may be a gripper's."""
    is_small = np.abs(actions) <= tolerance
    return is_small[:, : -1 if is_small.shape[1] > 2 else None].all(1)


def usual_bounds(episodes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, the value that four episodes in five stay above, and the one that they stay below."""
    lows = np.quantile([rows.min(0) for rows in episodes], 0.2, axis=0, method="higher")
    highs = np.quantile([rows.max(0) for rows in episodes], 0.8, axis=0, method="lower")
    return lows, highs


def range_of(episodes: list[np.ndarray]) -> np.ndarray:
    """Of each entry. A few episodes with wild values do not widen it."""
    whole = np.ptp(np.concatenate(episodes), axis=0)
    lows, highs = usual_bounds(episodes)
    return np.where(highs > lows, np.minimum(whole, _WIDEST * (highs - lows)), whole)


def is_clock(changes: np.ndarray) -> np.ndarray:
    """For each entry of `[T, D]` changes from step to step, whether it is a counter or a constant."""
    return changes.std(0) <= _CREEP * np.abs(changes.mean(0))


def lone_action_tolerance(episodes: list[np.ndarray]) -> np.ndarray:
    return _TOLERANCE * range_of(episodes) + np.finfo(np.float32).tiny


def tolerance_of(episodes: list[np.ndarray]) -> np.ndarray:
    """Infinite for an entry that never moves within an episode, only flickers, or is a clock."""
    changes = np.concatenate([np.diff(rows, axis=0) for rows in episodes])
    deviations = np.concatenate([rows - rows.mean(0) for rows in episodes])
    moves = np.square(changes).mean(0) < _FLICKER**2 * np.square(deviations).mean(0)
    moves &= ~is_clock(changes)
    bends = np.concatenate([np.diff(rows, 2, axis=0) for rows in episodes])  # of which a smooth move has little
    jitter = _JITTER * np.median(np.abs(bends), axis=0)
    return np.where(moves, np.maximum(_TOLERANCE * range_of(episodes), jitter), np.inf)


def is_vector(key: Key, field: Field) -> bool:
    shape = field.shape
    return (key == ACTION or is_observation(key)) and len(shape) == 1 and 0 < shape[0] <= _LARGEST_VECTOR


def _rows(column: Column, slots: np.ndarray) -> np.ndarray:
    return column.take(slots.ravel()).reshape(*slots.shape, *column.field.shape).astype(np.float32, copy=False)
