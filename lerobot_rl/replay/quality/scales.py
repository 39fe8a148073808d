"""What is usual for each entry of a dataset's actions and states, from a sample of it. This stands in for units."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np
import xxhash

from lerobot_rl.replay import idle
from lerobot_rl.replay.quality.steps import Entries, Spans
from lerobot_rl.spec.data_spec import DataSpec

_SAMPLED_EPISODES, _SAMPLED_STEPS = 256, 2000  # and of each
_SAMPLED_VALUES = 1 << 22
_QUIET = 0.15  # of an entry's usual change in a step
_LIVE_KEY, _LIVE_ENTRY = 0.8, 0.88  # of the moving steps of most episodes, at which it changes
_LARGEST = 1e18  # whose square float32 still holds
_MODELLED_ENTRIES = 64
_EXPLAINED = 0.5  # the most of an entry's changes that the model may leave unexplained
_LEAST_SPREAD, _AT_LIMIT = 0.05, 1e-3  # of an entry's span
_LEAST_USUAL = 0.1  # of its whole range, that most episodes must use for their range to be its span


@dataclasses.dataclass(frozen=True)
class Scales:
    """Arrays are `[width, 1]`. Steps are measured as `(value - centre) / span`, and the others are in those terms.

    Attributes:
        least: The steps that make a pause.
        needs_zero: Whether there is no state, and a steady action may be a steady move.
        quiet: By how much an entry may change in a step, and be all but constant.
        still: By how much it may stray in a pause, with a sensor's noise. None if no state can tell.
        low, high: What most episodes stay within, or infinity for an entry that few of them move.
        spread: By how much the episodes' means differ.
        end, end_spread: Where episodes usually end, and by how much they differ in that.
        limits: `[2, width]`, just within the least and the greatest value of all.
        is_switch: Whether an entry is held for most of the time, as a gripper's is.
        live: The entries and the keys, by their places in `Entries.names`, that change whenever anything does.
        model: From `inputs` to the changes of the `modelled` entries, each over its usual change.
    """

    entries: Entries
    least: int
    needs_zero: bool
    centre: np.ndarray
    span: np.ndarray
    quiet: np.ndarray
    still: np.ndarray | None
    low: np.ndarray
    high: np.ndarray
    spread: np.ndarray
    end: np.ndarray
    end_spread: np.ndarray
    limits: np.ndarray
    is_switch: np.ndarray
    live: list[int]
    modelled: np.ndarray
    usual_changes: np.ndarray
    model: np.ndarray

    @classmethod
    def of(cls, entries: Entries, values: np.ndarray, spans: Spans, data_spec: DataSpec) -> Self:
        episodes = _ordinary(np.split(values.T, spans.ends[:-1]))
        centre = np.median([rows.mean(0) for rows in episodes], axis=0)
        whole = idle.range_of(episodes)
        low, high = idle.usual_bounds(episodes)
        is_bounded = high - low > _LEAST_USUAL * whole
        span = np.where(is_bounded, high - low, whole)
        span[span == 0] = 1
        episodes = [(rows - centre) / span for rows in episodes]
        spans = Spans(np.array([len(rows) for rows in episodes]))
        values = np.ascontiguousarray(np.concatenate(episodes).T)
        changes = spans.differences(values)

        paces = spans.sums(np.abs(changes)) / (spans.lengths - 1)
        pace = np.where(np.median(paces, axis=1) > 0, np.median(paces, axis=1), paces.mean(1))
        is_clock = idle.is_clock(changes.T[spans.remaining > 0]) & (pace > 0)
        quiet = np.where(is_clock, np.inf, _QUIET * pace)[:, None].astype(np.float32)
        has_state = entries.width > entries.action.stop
        still = idle.tolerance_of(episodes) if has_state else idle.lone_action_tolerance(episodes)
        can_tell = not has_state or np.isfinite(still[entries.state]).any()

        is_bounded &= ~is_clock
        spread = _deviation(spans.sums(values) / spans.lengths)
        lasts = values[:, spans.ends - 1]
        end = np.median(lasts, axis=1, keepdims=True)
        end_spread = _deviation(lasts - end)
        modelled, model = _fit(entries, values, changes, spans, np.where(is_clock, 0, pace))
        return cls(
            entries=entries,
            least=idle.shortest_wait(data_spec),
            needs_zero=not has_state and idle.may_be_a_move(data_spec),
            centre=centre[:, None],
            span=span[:, None],
            quiet=quiet,
            still=still[:, None].astype(np.float32) if can_tell else None,
            low=np.where(is_bounded, (low - centre) / span, -np.inf)[:, None],
            high=np.where(is_bounded, (high - centre) / span, np.inf)[:, None],
            spread=np.where(is_bounded, np.maximum(spread, _LEAST_SPREAD), np.inf)[:, None],
            end=end,
            end_spread=np.where(is_bounded, np.maximum(end_spread, _LEAST_SPREAD), np.inf)[:, None],
            limits=np.stack([values.min(1) + _AT_LIMIT, values.max(1) - _AT_LIMIT]),
            is_switch=np.median(spans.sums(changes != 0, np.int64) / spans.lengths, axis=1, keepdims=True) < 0.5,
            live=_live(entries, changes, spans, quiet),
            modelled=modelled,
            usual_changes=pace[modelled, None].astype(np.float32),
            model=model,
        )

    def digest(self) -> str:
        """Differs if any measure would."""
        arrays = [
            np.asarray(value).tobytes() for name, value in vars(self).items() if name != "entries" and value is not None
        ]
        return xxhash.xxh3_64_hexdigest(b"".join(arrays))


def sampled_scales(
    entries: Entries,
    numbers: range,
    bounds: tuple[np.ndarray, np.ndarray],
    read: Callable[[np.ndarray], np.ndarray],
    data_spec: DataSpec,
) -> Scales:
    """From some of the episodes with these `numbers`, which change only with each sixteenth that a buffer grows by.

    `bounds` has each episode's first step and its stop, by number. `read` gives the `[width, T]` values of steps.
    """
    granule = 1 << max((len(numbers) // 16).bit_length() - 1, 0)
    first = (numbers.start // granule + 1) * granule if numbers.start and granule > 1 else numbers.start
    starts, stops = (edges[first : numbers.stop // granule * granule] for edges in bounds)
    lengths = np.minimum(stops - starts, _SAMPLED_STEPS)
    count = int(np.clip(_SAMPLED_VALUES // (lengths.mean() * max(entries.width, 1)), 16, _SAMPLED_EPISODES))
    chosen = np.sort(
        np.random.default_rng(0).permutation(len(lengths))[:count]
    )  # at even spaces, tasks could be missed
    spans = Spans(lengths[chosen])
    return Scales.of(entries, read(spans.steps_from(starts[chosen])), spans, data_spec)


def inputs(entries: Entries, values: np.ndarray) -> np.ndarray:
    """What a state's change follows from, be the action a position or a velocity: the step, and the action before."""
    earlier = np.roll(values[entries.action][:_MODELLED_ENTRIES], 1, axis=1)
    return np.concatenate([values[: 2 * _MODELLED_ENTRIES], earlier, np.ones((1, values.shape[1]), np.float32)])


def is_modelled(spans: Spans) -> np.ndarray:
    """Whether a step has one before it and one after it."""
    is_inner = spans.remaining > 0
    is_inner[spans.firsts] = False
    return is_inner


def constants(entries: Entries, changes: np.ndarray) -> np.ndarray:
    """For each of `Entries.names` at each step, whether it is exactly the same at the next."""
    is_same = changes == 0
    return np.concatenate([is_same, *(is_same[place].all(0, keepdims=True) for place in entries.places.values())])


def _deviation(offsets: np.ndarray) -> np.ndarray:
    """Of each row, as of a normal distribution. The median alone would make too little of a skewed one."""
    return (np.quantile(np.abs(offsets), [0.5, 0.85], axis=1) / [[0.67], [1.44]]).max(0)


def _ordinary(episodes: list[np.ndarray]) -> list[np.ndarray]:
    """Without those that are too short to tell anything, or that go far beyond the usual bounds."""
    usable = [rows for rows in episodes if len(rows) > 2 and (np.abs(rows) < _LARGEST).all()]
    if not usable:
        return [np.zeros((3, episodes[0].shape[1]), np.float32)]
    low, high = idle.usual_bounds(usable)
    margin = np.where(
        high - low > _LEAST_USUAL * idle.range_of(usable), (high - low) * (0.7 + 10 / len(usable)), np.inf
    )
    within = [rows for rows in usable if ((rows >= low - margin) & (rows <= high + margin)).all()]
    return within if 2 * len(within) > len(usable) else usable


def _live(entries: Entries, changes: np.ndarray, spans: Spans, quiet: np.ndarray) -> list[int]:
    moves = (np.abs(changes) > quiet).any(0)
    shares = spans.sums(~constants(entries, changes) & moves, np.int64) / np.maximum(spans.sums(moves, np.int64), 1)
    least = np.repeat([_LIVE_ENTRY, _LIVE_KEY], [entries.width, len(entries.places)])
    least[entries.action] = np.inf  # one entry of an action may well be held, or be at its limit
    return np.flatnonzero(np.median(shares, axis=1) >= least).tolist()


def _fit(
    entries: Entries, values: np.ndarray, changes: np.ndarray, spans: Spans, pace: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Least squares, in which the episodes that are wild or fit badly count for ever less."""
    candidates = (entries.state.start + np.flatnonzero(pace[entries.state] > 0))[:_MODELLED_ENTRIES]
    is_inner = is_modelled(spans)
    given = inputs(entries, values).astype(np.float64)
    if not len(candidates) or is_inner.sum() < 10 * len(given):
        return candidates[:0], np.zeros((0, len(given)), np.float32)
    wanted = changes[candidates] / pace[candidates, None]
    weights = 1 / np.maximum(spans.highest(np.abs(given).max(0)) / 2, 1) ** 4
    counts = spans.lengths - 2
    for round_number in range(4):
        # At first within episodes only, or an offset that a few of them share would pull the fit their way and pass.
        centred = given if round_number else given - spans.spread(spans.sums(given * is_inner) / counts)
        weighted = centred * (spans.spread(weights) * is_inner)
        model = np.linalg.lstsq(weighted @ centred.T, weighted @ wanted.T, rcond=1e-9)[0].T
        misses = wanted - model @ given
        if not round_number:
            misses -= np.median(spans.sums(misses * is_inner) / counts, axis=1, keepdims=True)
        errors = spans.sums(np.abs(misses) * is_inner) / counts
        usual = np.median(errors, axis=1, keepdims=True) + 1e-6
        weights = 1 / np.maximum((errors / usual).max(0) / 2.5, 1) ** 6
    is_explained = usual[:, 0] < _EXPLAINED
    return candidates[is_explained], model[is_explained].astype(np.float32)
