"""Which steps a view keeps. Our own filters judge many episodes in one pass; a user's function sees them one by one."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

from lerobot_rl.errors import ConfigError, suggestion
from lerobot_rl.replay.runs import RunFilter, Runs
from lerobot_rl.replay.sampling.gather import gather_episode
from lerobot_rl.spec.episode import INTERVENTION, SUCCESS, Key
from lerobot_rl.spec.metadata import Task, as_task
from lerobot_rl.store.column import BatchColumns, Column
from lerobot_rl.store.folder import BufferFolder, Snapshot
from lerobot_rl.upstream import to_tensordict

log = logging.getLogger(__name__)

Filter = Callable[[TensorDict], Any]
"""From an episode without its frames to one bool for all of it, or one for each step."""

_TASKS_SUGGESTED = 1000
_STEPS_PER_PASS = 1 << 14  # so that their rows stay in the processor's cache


@dataclasses.dataclass(frozen=True)
class ByTask:
    tasks: tuple[Task, ...]

    @classmethod
    def of(cls, task: Task | Sequence[Task], folder: BufferFolder, *, may_come: bool) -> "ByTask":
        """A task that no episode has is a mistake, unless it `may_come` with an episode that is yet to be written."""
        named = [as_task(each) for each in (task if isinstance(task, list | tuple | set) else [task])]
        snapshot = folder.latest()
        for each in named:
            if snapshot.head.episodes and (each is None or snapshot.labels.index_of(each) is None):
                known = map(str, snapshot.labels.tasks[:_TASKS_SUGGESTED])
                hint = suggestion(str(each), known) if snapshot.labels.task_count else "None has a task."
                if not may_come:
                    raise ConfigError(f"No episode of {folder.root} has the task {each!r}. {hint:.500}")
                log.warning("No episode of %s has the task %r yet. %.500s", folder.root, each, hint)
        return cls(tuple(each for each in named if each is not None))

    def episodes(self, snapshot: Snapshot, numbers: np.ndarray) -> np.ndarray:
        indices = [index for task in self.tasks if (index := snapshot.labels.index_of(task)) is not None]
        return np.isin(snapshot.labels.task_indices(numbers), indices)


@dataclasses.dataclass(frozen=True)
class BySplit:
    """Holds out evenly spaced episodes, so that the share holds to within one episode at every size."""

    share: float
    phase: float
    held_out: bool

    def episodes(self, snapshot: Snapshot, numbers: np.ndarray) -> np.ndarray:
        is_held_out = (numbers * self.share + self.phase) % 1 + self.share >= 1
        return is_held_out == self.held_out


@dataclasses.dataclass(frozen=True, eq=False)
class ByNumber:
    """Episodes that were chosen once, which no later one joins."""

    numbers: np.ndarray

    def episodes(self, snapshot: Snapshot, numbers: np.ndarray) -> np.ndarray:
        return np.isin(numbers, self.numbers)


@dataclasses.dataclass(frozen=True)
class ByFlag:
    """The steps at which a flag is set or, with `whole`, the episodes in which it ever is."""

    key: Key
    whole: bool


AnyFilter = ByTask | BySplit | ByNumber | ByFlag | RunFilter | Filter

NAMED_FILTERS = {"intervention": ByFlag(INTERVENTION, whole=False), "success": ByFlag(SUCCESS, whole=True)}


class Selection(NamedTuple):
    """Runs of consecutive steps, each within one episode."""

    starts: np.ndarray
    stops: np.ndarray
    splits_episodes: bool


def select(folder: BufferFolder, columns: dict[Key, Column], filters: Sequence[AnyFilter], step: int) -> Selection:
    """What all the filters keep of the folder's snapshot, from `step` on. The caller holds the folder's lock."""
    runs = Runs(*folder.snapshot.kept_from(step))
    of_steps = []
    for each in filters:
        if isinstance(each, ByTask | BySplit | ByNumber):
            runs = runs.where(each.episodes(folder.snapshot, runs.numbers))
        elif isinstance(each, RunFilter):
            runs = each.narrow(folder, runs) if len(runs.numbers) else runs
        else:
            of_steps.append(each)
    numbers, starts, stops = runs
    if not (of_steps and len(numbers)):
        return Selection(starts, stops, False)
    passes = (_Pass(folder, columns, numbers[part], starts[part], stops[part]) for part in _parts(stops - starts))
    run_starts, run_stops, splits = zip(*(each.select(of_steps) for each in passes), strict=True)
    return Selection(np.concatenate(run_starts), np.concatenate(run_stops), any(splits))


def _parts(lengths: np.ndarray) -> Iterator[slice]:
    pass_numbers = np.cumsum(lengths) // _STEPS_PER_PASS
    edges = [0, *(np.flatnonzero(np.diff(pass_numbers)) + 1).tolist(), len(lengths)]
    return itertools.starmap(slice, itertools.pairwise(edges))


class _Pass:
    """The steps of some episodes, end to end."""

    def __init__(
        self,
        folder: BufferFolder,
        columns: dict[Key, Column],
        numbers: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
    ) -> None:
        self._folder, self._columns, self._numbers = folder, columns, numbers
        self._lengths = stops - starts
        self._ends = np.cumsum(self._lengths)  # positions in `_steps`
        self._beginnings = self._ends - self._lengths
        self._steps = np.arange(self._ends[-1]) + np.repeat(starts - self._beginnings, self._lengths)

    def select(self, filters: Sequence[ByFlag | Filter]) -> Selection:
        selected = np.ones(len(self._steps), bool)
        for each in filters:
            if isinstance(each, ByFlag):
                selected &= self._flagged(each)
        if functions := [each for each in filters if not isinstance(each, ByFlag)]:
            self._judge(functions, selected)
        follows, is_followed = np.roll(selected, 1), np.roll(selected, -1)
        follows[self._beginnings] = is_followed[self._ends - 1] = False
        starts, stops = self._steps[selected & ~follows], self._steps[selected & ~is_followed] + 1
        counts = np.add.reduceat(selected, self._beginnings, dtype=np.int64)
        stored = np.add.reduceat(self._is_stored(), self._beginnings, dtype=np.int64)
        return Selection(starts, stops, bool(((counts > 0) & (counts < stored)).any()))

    def _is_stored(self) -> np.ndarray:
        """Ask after reading: what the writer has evicted by now may have been overwritten."""
        return self._steps >= self._folder.head.start

    def _flagged(self, flag: ByFlag) -> np.ndarray:
        is_set = self._columns[flag.key].take(self._steps - self._folder.snapshot.ring_wrap)[:, 0] & self._is_stored()
        return np.repeat(np.logical_or.reduceat(is_set, self._beginnings), self._lengths) if flag.whole else is_set

    def _judge(self, functions: Sequence[Filter], selected: np.ndarray) -> None:
        """Narrow `selected` by what the functions say of each episode that still has a step in it."""
        snapshot = self._folder.snapshot
        large = snapshot.files.large if snapshot.files else {}
        source = BatchColumns({key: column for key, column in self._columns.items() if key not in large})
        for place in np.flatnonzero(np.logical_or.reduceat(selected, self._beginnings)).tolist():
            columns = gather_episode(self._folder, snapshot, source, int(self._numbers[place])) or {}
            end, length = self._ends[place], len(columns.get(("index",), ()))
            selected[self._beginnings[place] : max(end - length, 0)] = False  # evicted meanwhile
            if length:
                episode = to_tensordict(columns, (length,))
                own = min(length, self._lengths[place])  # a function sees the start that another filter left out
                for where in functions:
                    selected[end - own : end] &= _outcome_key(where, episode)[-own:]


def _outcome_key(where: Filter, episode: TensorDict) -> np.ndarray:
    try:
        outcome_key = np.asarray(where(episode)).reshape(-1)
    except KeyError as error:
        raise ConfigError(
            "A filter asked for a key that it is not given. It sees no images or other large fields: "
            f"derive a column from them, and filter on that. For a task, use view(task=). The error was: {error}"
        ) from error
    if outcome_key.dtype != bool or len(outcome_key) not in (1, len(episode)):
        raise ConfigError(
            f"A filter must return one bool, or one for each of the episode's {len(episode)} steps; "
            f"this one returned {len(outcome_key)} of {outcome_key.dtype}."
        )
    return outcome_key
