"""The measures of each episode, for many episodes in one pass. Given the `Scales`, none depends on another episode."""

import functools

import numpy as np

from lerobot_rl.replay import idle
from lerobot_rl.replay.quality.frames import BLACK
from lerobot_rl.replay.quality.scales import Scales, constants, inputs, is_modelled
from lerobot_rl.replay.quality.steps import Spans

Measures = dict[str, np.ndarray]
"""Arrays with a row for each episode."""

_WILDEST = 1e6  # ranges; further values are clipped, so that no sum overflows
_BURST_STEPS = 10
_SKETCH_MOMENTS, _SKETCH_SIZE = 16, 32


def measure(values: np.ndarray, marks: np.ndarray, spans: Spans, scales: Scales) -> Measures:
    """From `[width, T]` values, and the `[cameras, T]` marks of the frames."""
    is_finite = np.isfinite(values).all(0)
    scaled = scaled_values(values, scales)
    changes = spans.differences(scaled)
    is_quiet, is_still = pauses(scaled, changes, marks, spans, scales)
    moves = ~(is_quiet | is_still) & (spans.remaining > 0)
    return {
        "steps": spans.lengths,
        "non_finite": spans.sums(~is_finite, np.int32),
        "idle": np.stack([spans.sums(each, np.int32) for each in (is_quiet, is_still)], 1),
        "pause": np.stack([spans.longest(each, each) for each in (is_quiet, is_still)], 1),
        **_jerk(changes, ~is_quiet, spans, scales),
        **_stuck(changes, spans, scales),
        **_cameras(marks, moves, spans),
        **_reach(scaled, spans, scales),
        **_mismatch(scaled, changes, spans, scales),
        "sketch": _sketch(scaled, spans),
    }


def joined(parts: list[Measures]) -> Measures:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def scaled_values(values: np.ndarray, scales: Scales) -> np.ndarray:
    """In ranges from the centre, which also stands in for a NaN or an infinity."""
    with np.errstate(over="ignore"):
        scaled = ((values - scales.centre) / scales.span).clip(-_WILDEST, _WILDEST)
    scaled[~np.isfinite(values)] = 0
    return scaled


def pauses(
    scaled: np.ndarray, changes: np.ndarray, marks: np.ndarray, spans: Spans, scales: Scales
) -> tuple[np.ndarray, np.ndarray]:
    """For each step, whether it is in a pause in which all is as good as constant, and in one with a sensor's noise."""
    sizes = np.abs(changes)
    rests = spans.remaining > 0
    if not scales.entries.width:
        rests &= len(marks) > 0 and marks["is_alike"].all(0)
    elif scales.needs_zero:
        actions = scaled + scales.centre / scales.span
        is_unchanged = len(marks) > 0 and np.roll(marks["is_alike"].all(0), -1)
        rests &= idle.is_zero(actions.T, scales.still[:, 0]) | is_unchanged  # type: ignore[index]
    is_quiet = _in_pause(rests & (sizes <= scales.quiet).all(0), scaled, 2 * scales.quiet, spans, scales.least)
    if scales.still is None:
        return is_quiet, is_quiet
    is_still = _in_pause(rests & (sizes <= scales.still).all(0), scaled, scales.still, spans, scales.least)
    return is_quiet, is_quiet | is_still


def _in_pause(rests: np.ndarray, scaled: np.ndarray, tolerance: np.ndarray, spans: Spans, least: int) -> np.ndarray:
    """The steps within `least` in a row that each rest, and that together do not creep beyond the tolerance."""
    counted = np.append(0, np.cumsum(rests))
    starts = np.flatnonzero(counted[least:] - counted[:-least] == least)
    starts = starts[(np.abs(scaled[:, starts + least] - scaled[:, starts]) <= tolerance).all(0)]
    edges = np.zeros(len(rests) + 1, np.int32)
    edges[starts] += 1
    edges[starts + least] -= 1
    return np.cumsum(edges[:-1]) > 0


def _jerk(changes: np.ndarray, is_active: np.ndarray, spans: Spans, scales: Scales) -> Measures:
    """Third differences, of which the least of four in a row counts. So a gripper's switch or one turn is none."""
    jerks = np.abs(np.diff(changes, 2, axis=1, append=np.zeros((len(changes), 5), np.float32)))
    jerks = np.minimum(jerks[:, 1:], jerks[:, :-1])
    jerks = np.minimum(jerks[:, 2:], jerks[:, :-2])
    is_counted = spans.remaining >= 6
    entries = scales.entries
    live_state = [entry for entry in scales.live if entries.state.start <= entry < entries.width]
    shakes = np.stack([jerks[entries.action].sum(0), jerks[live_state or entries.state].sum(0)]) * is_counted
    totals = np.cumsum(shakes[0], dtype=np.float64)
    ahead = np.arange(len(totals)) + np.minimum(spans.remaining, _BURST_STEPS - 1)
    bursts = spans.highest(totals[ahead] - totals + shakes[0]) / _BURST_STEPS
    means = spans.sums(shakes) / np.maximum(spans.sums(is_active & is_counted, np.int32), scales.least)
    return {"jerk": np.stack([*means, bursts], 1).astype(np.float32)}


def _stuck(changes: np.ndarray, spans: Spans, scales: Scales) -> Measures:
    """The most steps for which a live entry, and a live key, stays exactly the same while something else moves."""
    longest = np.zeros((len(spans.lengths), 2), np.int32)
    which = np.zeros_like(longest)
    is_same = constants(scales.entries, changes)[scales.live] & (spans.remaining > 0)
    moves = (np.abs(changes) > scales.quiet).any(0)
    for row in np.flatnonzero((is_same[:, 1:] & is_same[:, :-1]).any(1)):
        steps = spans.longest(is_same[row], moves)
        kind = int(scales.live[row] >= scales.entries.width)
        which[steps > longest[:, kind], kind] = scales.live[row]
        longest[:, kind] = np.maximum(longest[:, kind], steps)
    return {"stuck": longest, "stuck_at": which}


def _cameras(marks: np.ndarray, moves: np.ndarray, spans: Spans) -> Measures:
    """Each is `[episodes, cameras]`. A picture may well stay the same while nothing moves."""
    is_black = marks["brightest"] < BLACK
    has_moved = np.roll(moves, 1)
    found = {
        "black": spans.sums(is_black, np.int32).T,
        "darkest": spans.lowest(marks["brightest"]).T,
        "brightest": spans.highest(marks["brightest"]).T,
        "damaged": spans.sums(marks["is_damaged"], np.int32).T,
    }
    for name in ("repeat", "alike"):
        found[name] = np.zeros(found["black"].shape, np.int32)
        for camera, holds in enumerate(marks[f"is_{name}"] & ~is_black):
            found[name][:, camera] = spans.longest(holds, has_moved)
    return found


def _reach(scaled: np.ndarray, spans: Spans, scales: Scales) -> Measures:
    """How far an entry goes beyond its usual bounds, over their distance; and its mean, in spreads, from the usual."""
    beyond = np.maximum(spans.highest(scaled) - scales.high, scales.low - spans.lowest(scaled)).clip(min=0)
    offsets = np.abs(spans.sums(scaled)) / spans.lengths / scales.spread
    both = np.zeros((2, max(len(scaled), 1), len(spans.lengths)), np.float32)
    both[:, : len(scaled)] = beyond / (scales.high - scales.low), offsets
    return {"reach": both.max(1).T, "reach_at": both.argmax(1).T.astype(np.int32)}


def _mismatch(scaled: np.ndarray, changes: np.ndarray, spans: Spans, scales: Scales) -> Measures:
    """By how many usual changes the state misses what the dataset's actions do to it: on average, and at worst."""
    if not len(scales.modelled):
        return {"mismatch": np.zeros((len(spans.lengths), 2), np.float32)}
    expected = scales.model @ inputs(scales.entries, scaled)
    errors = np.abs(changes[scales.modelled] / scales.usual_changes - expected).mean(0) * is_modelled(spans)
    means = spans.sums(errors) / np.maximum(spans.lengths - 2, 1)
    return {"mismatch": np.stack([means, spans.highest(errors)], 1).astype(np.float32)}


def _sketch(scaled: np.ndarray, spans: Spans) -> np.ndarray:
    """A few numbers whose distance is about that of two episodes' paths, as a share of the entries' ranges."""
    moments = spans.firsts[:, None] + (np.arange(_SKETCH_MOMENTS) * 2 + 1) * spans.lengths[:, None] // (
        2 * _SKETCH_MOMENTS
    )
    paths = scaled.T[moments].reshape(len(moments), -1)
    return paths @ _projection(paths.shape[1])


@functools.lru_cache(4)
def _projection(size: int) -> np.ndarray:
    signs = np.random.default_rng(0).standard_normal((size, _SKETCH_SIZE))
    return (signs / np.sqrt(max(size, 1) * _SKETCH_SIZE)).astype(np.float32)
