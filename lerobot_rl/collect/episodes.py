"""From the steps that a batch of envs takes to episodes as they are stored."""

from collections.abc import Callable, Sequence

import numpy as np
from tensordict import NonTensorData, TensorDictBase
from torchrl.envs import EnvBase

from lerobot_rl.collect.policies import set_tasks
from lerobot_rl.collect.stored_steps import StepRecorder, judgement_of, raised, with_ends
from lerobot_rl.envs.adapter import as_step
from lerobot_rl.envs.batch import Members, mask_of, never
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.episode import DONE, JUDGEMENT, PER_EPISODE, TASK, Columns, Key, Outcome, as_key, is_observation
from lerobot_rl.spec.metadata import Task
from lerobot_rl.upstream import to_tensordict

_MASK: Key = ("collector", "mask")
_SHORTEST_TAPE = 32  # steps


class EpisodeBuilder:
    """Gathers the episode under way in each env of a batch, and writes each step to `stream_to` as it happens.

    Only the keys that `holds` are kept in memory, for `take`.

    Attributes:
        tasks: Of each env's latest episode.
        discarded: The envs whose operator wants that episode dropped.
    """

    def __init__(self, env: EnvBase, holds: Callable[[Key], bool], stream_to: ExperienceReplay | None) -> None:
        size = env.batch_size.numel()
        self._size = size
        self.tasks: list[Task | None] = [None] * size
        self.discarded: set[int] = set()
        self._shape = tuple(env.batch_size)
        self._recorder = StepRecorder(env, lambda key: stream_to is not None or holds(key))
        self._replay = stream_to
        self._judgement: dict[str, str] | None = None  # the per-episode value, as of the last step
        self._cameras = [key for key in cameras_of(env) if holds(key)]
        self._tape = _Tape(lambda key: holds(key) and key not in self._cameras, size)
        self._starts: dict[int, int] = {}  # the time on the tape at which each episode under way began, oldest first
        self._left_out: set[int] = set()  # the envs that sat out the last step, after which their episodes must end
        self._first_frames: dict[int, Columns] = {}

    def length(self, member: int) -> int:
        """The steps so far of an env's episode."""
        return self._tape.time - self._starts[member] - (member in self._left_out)

    def lengths(self) -> np.ndarray:
        """Of each env's episode, or 0 if it has none."""
        lengths = np.zeros(self._size, np.int64)
        lengths[list(self._starts)] = self._tape.time - np.array(list(self._starts.values()))
        return lengths

    def longest(self) -> int:
        return self._tape.time - next(iter(self._starts.values()))

    def begin(self, members: Members, now: Columns, tasks: Sequence[Task | None]) -> None:
        self._left_out.clear()
        self.discarded.difference_update(members)
        self._judgement = None
        if not self._starts:  # a policy is given the idle envs too, and would refuse them without a task
            self.tasks = [tasks[members[0]]] * len(self.tasks)
        for member in members:
            self.tasks[member] = tasks[member]
            self._starts[member] = self._tape.time
            self._first_frames[member] = {key: now[key][member, None].copy() for key in self._cameras}

    def add(
        self, now: Columns, outputs: Columns, later: Columns, members: Members, cut: np.ndarray | None
    ) -> np.ndarray:
        """A step that `members` took, which is the last of those in the mask `cut`. Returns the mask of all ends."""
        step = self._recorder.as_stored(now, outputs, later)
        if cut is not None:
            step = with_ends(step, cut)
        done = step[DONE].reshape(-1)
        if not self._shape and done[0]:  # nobody judges a batch
            self._judgement = judgement_of(step, later)
        discards = raised(later, "rerecord_episode")
        if discards is not None:
            self.discarded.update(member for member in members if discards[member])
        if self._tape.is_full:
            self._tape.make_room(self._tape.time - self.longest())
        self._tape.append(step)
        if len(members) < len(self._starts):
            self._left_out = self._starts.keys() - members
        if self._replay is not None:
            try:
                self._stream(self._replay, step, members)
            except Exception:
                self._left_out.clear()
                self._tape.time -= 1  # so that the episode that is yielded is the one that is stored
                raise
        return done

    def cut_stream(self) -> None:
        """End in the buffer the episodes whose last step did not say that it was the last."""
        if self._replay is not None and self.discarded:
            self._replay.discard(self)
        elif self._replay is not None:
            self._replay.cut(self)

    def take(self, member: int) -> TensorDictBase:
        """An env's episode. Its frames and those under "next" are two views of the same T + 1."""
        length = self.length(member)
        columns = self._tape.read(member, self._starts[member], length)
        for key, first in self._first_frames[member].items():
            frames = np.concatenate([first, columns.pop(("next", *key))])
            columns[key] = frames[:-1]
            columns["next", *key] = frames[1:]
        shared = {*self._cameras, *(("next", *key) for key in self._cameras)}
        columns = {key: column if key in shared else column.copy() for key, column in columns.items()}
        episode = to_tensordict(with_ends(columns, np.arange(length) == length - 1), (length,))
        for name, value in (self._judgement or {}).items():
            episode.set((PER_EPISODE, name), NonTensorData(value, batch_size=episode.shape))
        if self.tasks[member] is not None:
            episode.set_non_tensor(TASK, self.tasks[member])
        return episode

    def forget(self, member: int) -> None:
        self._starts.pop(member, None)
        self._first_frames.pop(member, None)
        if not self._starts:
            self._tape.clear()

    def _stream(self, replay: ExperienceReplay, columns: Columns, members: Members) -> None:
        if not self.discarded:
            self._write(replay, columns, members)
            return
        if self._shape:
            # A buffer discards a whole stream, so the other envs' episodes are ended first.
            others = [member for member in members if member not in self.discarded]
            self._write(replay, with_ends(columns, np.ones(self._shape, bool)), others)
            raise ConfigError("An operator discarded an episode of a batch that is being learned from. Use one env.")
        replay.discard(self)

    def _write(self, replay: ExperienceReplay, columns: Columns, members: Members) -> None:
        """Exactly once, even if a second signal comes in the middle."""
        if len(members) < self._size:
            columns = columns | {_MASK: mask_of(members, self._size)}
        step = as_step(columns, self._shape)
        task = self.tasks[0]
        if self.tasks.count(task) < len(self.tasks):
            set_tasks(step, self.tasks)
            task = None
        before = replay.write_count
        try:
            replay.add(step, stream=self, task=task, per_episode=self._judgement)
        except KeyboardInterrupt:
            if replay.write_count == before:
                replay.add(step, stream=self, task=task, per_episode=self._judgement)
            raise


class _Tape:
    """The latest steps, as a `[time, envs, ...]` array for each key that it `holds`.

    Unlike many small blocks of memory, these go back to the system when freed, and their untouched pages cost nothing.
    """

    def __init__(self, holds: Callable[[Key], bool], size: int) -> None:
        self._holds = holds
        self._never = never(size, 1)
        self.time = 0  # steps ever appended
        self.clear()

    def clear(self) -> None:
        self._arrays: Columns = {}
        self._passed: set[Key] = set()
        self._start = self.time  # of the first row
        self._rows = _SHORTEST_TAPE

    @property
    def is_full(self) -> bool:
        return self.time - self._start == self._rows

    def make_room(self, needed_from: int) -> None:
        """Drop the steps before that time, and leave as much room again as the rest take."""
        rows = max(2 * (self.time - needed_from), _SHORTEST_TAPE)
        arrays = {}
        for key, array in self._arrays.items():
            arrays[key] = np.zeros((rows, *array.shape[1:]), array.dtype)
            arrays[key][: self.time - needed_from] = array[needed_from - self._start :]
        self._arrays = arrays
        self._start = needed_from
        self._rows = rows

    def append(self, step: Columns) -> None:
        row = self.time - self._start
        for key, column in step.items():
            array = self._arrays.get(key)
            if key in self._passed or (column is self._never and array is not None):  # the arrays begin as zeros
                continue
            if array is None and not self._holds(key):
                self._passed.add(key)
                continue
            if array is None:
                array = self._arrays[key] = np.zeros((self._rows, *column.shape), column.dtype)
            elif array.dtype != column.dtype:
                array = self._arrays[key] = array.astype(np.result_type(array, column), copy=False)
            array[row] = column
        self.time += 1

    def read(self, member: int, start: int, length: int) -> Columns:
        """Views."""
        row = start - self._start
        return {key: array[row : row + length, member] for key, array in self._arrays.items()}


def cameras_of(env: EnvBase) -> list[Key]:
    specs = {as_key(key): spec for key, spec in env.observation_spec_unbatched.items(True, True)}
    return [key for key, spec in specs.items() if is_observation(key) and spec.ndim >= 2]


def is_unjudged(episode: TensorDictBase) -> bool:
    return bool(episode.get_non_tensor((PER_EPISODE, JUDGEMENT), None) == Outcome.UNJUDGED)
