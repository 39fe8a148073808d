"""From step numbers to a batch. Transitions, windows, offsets and n-step returns are all index arithmetic."""

from typing import NamedTuple

import numpy as np

from lerobot_rl.replay.sampling.hindsight import Goals, Relabelling
from lerobot_rl.replay.sampling.offsets import Shifted
from lerobot_rl.replay.sampling.slots import Readable, SampleBounds, Slots, by_sample
from lerobot_rl.spec.episode import DONE, EPISODE, FRAME_ID, REWARD, TERMINATED, Columns, Key
from lerobot_rl.store.column import BatchColumns, Column, EncodedColumn
from lerobot_rl.store.folder import BufferFolder, Snapshot

INDEX: Key = ("index",)
MASK: Key = ("collector", "mask")  # TorchRL's losses skip the steps where this is false
STEPS_TO_NEXT: Key = ("steps_to_next_obs",)  # TorchRL's value estimators raise gamma to this
OLDEST_READ: Key = ("_oldest_read",)  # for each sample, if it looks back; the step whose eviction makes it unsound

IS_INIT: Key = ("is_init",)
STEP_COUNT: Key = ("step_count",)
TRAJECTORY: Key = ("collector", "traj_ids")
_NEXT_IS_INIT, _NEXT_STEP_COUNT = ("next", *IS_INIT), ("next", *STEP_COUNT)
SEQUENCE_KEYS = (IS_INIT, STEP_COUNT, TRAJECTORY, _NEXT_IS_INIT, _NEXT_STEP_COUNT)


class Plan(NamedTuple):
    """What a batch holds beyond the sampled steps' own values."""

    sequence_keys: bool = False
    n_step: int = 1
    gamma: float = 1.0
    shifted: tuple[Shifted, ...] = ()
    relabelling: Relabelling | None = None


ONE_STEP = Plan()


class Pick(NamedTuple):
    """Which steps to read."""

    starts: np.ndarray  # step numbers
    length: int | None = None  # of the window from each start
    pad: bool = False
    limits: np.ndarray | None = None  # where reading must stop, if before the episode's end
    burn_in: int = 0  # steps before each window's start
    chances: np.ndarray | None = None  # a number from 0 to 1 for each sample, which chooses its hindsight goal


def gather(snapshot: Readable, source: BatchColumns, pick: Pick, plan: Plan = ONE_STEP) -> Columns:
    """Copy the picked steps out of `source`, with their step numbers under `index`.

    Overwritten steps give nonsense but no exception, so callers can check for evictions afterwards.
    On state the cost is the number of NumPy calls, so nothing is computed that this batch does not need.
    """
    if (pages := snapshot.columns[DONE].pages) is not None:  # of the rows, which are taken several times
        pages.expect_slots(pick.starts)
    return _Gathering(snapshot, pick, plan).read(source)


class _Gathering:
    """One batch in the making. Arrays of steps and times are `[B]` or `[B, L]`, and then the offsets, if any.

    The observation at time t is the one before step t. So an episode's times go one further than its steps.
    """

    def __init__(self, snapshot: Readable, pick: Pick, plan: Plan) -> None:
        self._snapshot, self._pick, self._plan = snapshot, pick, plan
        self._batch: Columns = {}
        self._steps = self._oldest_read = pick.starts
        self._goals: Goals | None = None
        self._known_spans: SampleBounds | None = None
        self._is_padded = pick.pad or pick.burn_in
        self._runs_on = pick.length and plan.n_step == 1  # each next observation is the following step's own
        if pick.length:
            self._steps = pick.starts[:, None] + np.arange(-pick.burn_in, pick.length)
        if self._is_padded:
            self._pad()
        self._here = Slots(snapshot, self._steps)
        self._last, self._outcome = self._steps, self._here  # the step whose outcome is under "next"

    @property
    def _spans(self) -> SampleBounds:
        if self._known_spans is None:  # `cached_property` takes a lock, which a fork could leave held
            episodes = Slots(self._snapshot, self._pick.starts).index_column(EPISODE)
            self._known_spans = SampleBounds(self._snapshot, episodes, self._pick.limits)
        return self._known_spans

    def read(self, source: BatchColumns) -> Columns:
        batch, plan = self._batch, self._plan
        if plan.relabelling:
            assert self._pick.chances is not None and isinstance(self._snapshot, Snapshot)
            newest = self._steps[:, -1] if self._pick.length else self._steps
            self._goals = Goals(self._snapshot, plan.relabelling, self._spans, newest, self._pick.chances)
            self._oldest_read = np.minimum(self._oldest_read, self._goals.oldest_read)
        if plan.n_step > 1:
            returns = self._look_ahead(source.columns.get(REWARD))
        if plan.sequence_keys:
            self._add_sequence_keys()
        self._read_in_place(source)
        for shifted in plan.shifted:
            self._read_shifted(shifted)
        if plan.n_step > 1:
            batch.update(returns)
        if self._goals:
            self._goals.replace_goals(batch)
        if self._oldest_read is not self._pick.starts:
            batch[OLDEST_READ] = self._oldest_read
        batch[INDEX] = self._steps
        return batch

    def _pad(self) -> None:
        pick, wanted = self._pick, self._steps
        self._steps = self._spans.clip(wanted)
        self._batch[MASK] = self._steps == wanted
        if pick.burn_in:
            self._batch[MASK][:, : pick.burn_in] = False
            self._oldest_read = np.minimum(self._steps[:, 0], pick.starts)

    def _window_times(self) -> np.ndarray:
        """L steps in a row have L + 1 observations. Padding repeats the first or the last of them."""
        pick, spans = self._pick, self._spans
        assert pick.length
        times = pick.starts[:, None] + np.arange(-pick.burn_in, pick.length + 1)
        return np.minimum(np.maximum(times, spans.firsts[:, None]), spans.limits[:, None])

    def _look_ahead(self, reward: Column | None) -> Columns:
        """Move the outcome up to `n_step` steps on. Returns how far that is, and the discounted reward on the way."""
        plan, steps = self._plan, self._steps
        wanted = steps[..., None] + np.arange(plan.n_step)
        ahead = self._spans.clip(wanted)
        counts = ahead == wanted
        counts[..., 0] = True  # even for a step that has been overwritten
        outcomes = {} if reward is None else {REWARD: reward.take(self._snapshot.slots(ahead))}
        if self._goals:
            outcomes[TERMINATED] = np.zeros((*ahead.shape, 1), bool)
            self._goals.replace_outcomes(outcomes, list(outcomes), ahead)
            has_ended = np.logical_or.accumulate(outcomes[TERMINATED][..., 0], -1)
            counts[..., 1:] &= ~has_ended[..., :-1]
        returns = {STEPS_TO_NEXT: counts.sum(-1, keepdims=True)}
        self._last = steps + (returns[STEPS_TO_NEXT][..., 0] - 1)
        self._outcome = Slots(self._snapshot, self._last)
        if reward is not None:
            discounts = np.where(counts, plan.gamma ** np.arange(plan.n_step), 0.0)
            returns[REWARD] = (outcomes[REWARD][..., 0] * discounts).sum(-1, keepdims=True).astype(reward.field.dtype)
        return returns

    def _add_sequence_keys(self) -> None:
        """What TorchRL's InitTracker, StepCounter and collectors would have stored."""
        batch, steps = self._batch, self._steps
        if self._snapshot.labels.edits.cuts:
            count = (steps - by_sample(self._spans.starts, steps))[..., None]
        else:
            count = self._here.index_column(FRAME_ID).copy()[..., None]
        batch[STEP_COUNT], batch[IS_INIT] = count, count == 0
        batch[_NEXT_STEP_COUNT] = count + (1 if self._last is steps else (self._last - steps + 1)[..., None])
        batch[_NEXT_IS_INIT] = np.zeros(count.shape, bool)
        batch[TRAJECTORY] = self._here.index_column(EPISODE).copy()

    def _read_in_place(self, source: BatchColumns) -> None:
        batch, now = self._batch, self._here
        now.read_into(batch, source.inputs)
        self._outcome.read_into(batch, source.outcomes)
        if self._goals:
            self._goals.replace_outcomes(batch, source.columns, self._last)
        if self._runs_on and (self._is_padded or source.frames):
            self._observe(source)
        elif self._runs_on and source.vectors:
            now.read_into(batch, source.vectors)
            now.last_of_windows().successors().read_into(batch, source.next_vectors)
            for (key, _), (next_key, _) in zip(source.vectors, source.next_vectors, strict=True):
                batch[next_key] = _one_step_on(batch[key], batch[next_key])
        elif source.vectors or source.frames:
            later = self._outcome.successors()
            now.read_into(batch, source.vectors)
            later.read_into(batch, source.next_vectors)
            if source.frames:
                now.read_into(batch, source.frames)
                later.read_into(batch, source.next_frames)
                _decode(batch, source.encoded, self._oldest_read)

    def _read_shifted(self, shifted: Shifted) -> None:
        source, batch = shifted.source, self._batch
        if shifted.offsets.min() < 0:
            earliest = self._steps[:, 0] if self._pick.length else self._steps
            self._oldest_read = np.minimum(self._oldest_read, self._spans.clip(earliest + shifted.offsets.min()))
        if plain := source.inputs + source.outcomes:
            wanted = self._steps[..., None] + shifted.offsets
            steps = self._spans.clip(wanted)
            Slots(self._snapshot, steps).read_into(batch, plain)
            if self._goals:
                self._goals.replace_outcomes(batch, source.columns, steps)
            shifted.mark_padding(batch, plain, steps != wanted)
        if source.vectors or source.frames:
            self._observe(source, shifted)

    def _observe(self, source: BatchColumns, shifted: Shifted | None = None) -> None:
        """Read current and next observations. A window's frames are gathered once, and viewed twice."""
        batch = self._batch
        if not self._runs_on:
            self._observe_at(self._steps, source.vectors + source.frames, shifted)
            self._observe_at(self._last + 1, source.next_vectors + source.next_frames, shifted)
            _decode(batch, source.encoded, self._oldest_read)
            return
        keys = self._observe_at(self._window_times(), source.vectors + source.frames, shifted)
        _decode(batch, source.encoded, self._oldest_read)
        frames = dict(source.frames)
        for key in keys:
            sides = batch[key][:, :-1], batch[key][:, 1:]
            batch[key], batch[("next", *key)] = sides if key in frames else (side.copy() for side in sides)

    def _observe_at(self, times: np.ndarray, entries: list[tuple[Key, Column]], shifted: Shifted | None) -> list[Key]:
        """Returns the keys that were set."""
        keys, spans = [key for key, _ in entries], self._spans
        if shifted:
            wanted = times[..., None] + shifted.offsets
            # The observation after the last step is served only as a next one, as LeRobot has no such frame.
            latest = np.maximum(by_sample(spans.limits, wanted) - 1, times[..., None])
            times = np.minimum(np.maximum(wanted, by_sample(spans.firsts, wanted)), latest)
            keys += shifted.mark_padding(self._batch, entries, times != wanted)
        Slots.at_times(self._snapshot, times, by_sample(spans.stops, times)).read_into(self._batch, entries)
        return keys


def gather_episode(folder: BufferFolder, snapshot: Snapshot, source: BatchColumns, number: int) -> Columns | None:
    """Copy the steps of an episode that the writer has not evicted, if there are any."""
    steps = snapshot.steps_of(number)
    if not len(steps):
        return None
    columns = gather(snapshot, source, Pick(steps), ONE_STEP)
    lost = max(folder.head.start - int(steps[0]), 0)
    return {key: column[lost:] for key, column in columns.items()} if lost < len(steps) else None


def _one_step_on(windows: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Each window without its first value, and with `last` after it. One long copy is quicker than one for each."""
    moved = np.empty_like(windows)
    moved.reshape(-1, *last.shape[1:])[:-1] = windows.reshape(-1, *last.shape[1:])[1:]
    moved[:, -1] = last
    return moved


def _decode(batch: Columns, encoded: dict[Key, EncodedColumn], needs: np.ndarray) -> None:
    """Replace references with pixels. Both sides of a step are decoded together, as they share key frames."""
    for key, column in encoded.items():
        sides = [key, ("next", *key)] if column.finals is not None and ("next", *key) in batch else [key]
        pixels = column.decode(np.stack([batch[side] for side in sides]), by_sample(needs, batch[key]))
        batch.update(zip(sides, pixels, strict=True))
