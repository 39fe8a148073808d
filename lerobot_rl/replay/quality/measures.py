"""The measures of each episode, for many episodes in one pass. Given the `Scales`, none depends on another episode."""

import numpy as np

from lerobot_rl.replay import idle
from lerobot_rl.replay.quality.duplicates import least_hashes, sketches
from lerobot_rl.replay.quality.frames import BLACK
from lerobot_rl.replay.quality.scales import Scales, constants, inputs, is_modelled
from lerobot_rl.replay.quality.steps import Spans

Measures = dict[str, np.ndarray]
"""Arrays with a row for each episode."""

ROUNDING = 1e-5  # of an entry's span; a smaller move is none, even where there is no noise
_WILDEST = 1e6  # ranges; further values are clipped, so that no sum overflows
_BURST_STEPS = 10
_JERK_ENTRIES = 64


def measure(values: np.ndarray, marks: np.ndarray, spans: Spans, scales: Scales) -> Measures:
    """From `[width, T]` values, and the `[cameras, T]` marks of the frames."""
    scaled = scaled_values(values, scales)
    changes = spans.differences(scaled)
    is_idle = pauses(scaled, changes, marks, spans, scales)
    moves = ~is_idle[-1] & (spans.remaining > 0)
    return {
        "steps": spans.lengths,
        "idle": spans.sums(is_idle, np.int32).T,
        "pause": np.stack([spans.longest(each, each) for each in is_idle], 1),
        "pace": spans.sums(np.abs(changes).sum(0)) / spans.lengths,
        "ending": (np.abs(scaled[:, spans.ends - 1] - scales.end) / scales.end_spread).max(0, initial=0),
        **_jerk(changes, is_idle[0], spans, scales),
        **_stuck(scaled, changes, spans, scales),
        **_cameras(marks, moves, spans),
        **_reach(scaled, spans, scales),
        **_mismatch(scaled, changes, spans, scales),
        "sketch": sketches(scaled, spans),
        "hashes": least_hashes(values, spans),
    }


def joined(parts: list[Measures]) -> Measures:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def scaled_values(values: np.ndarray, scales: Scales) -> np.ndarray:
    with np.errstate(over="ignore"):
        return ((values - scales.centre) / scales.span).clip(-_WILDEST, _WILDEST)


def pauses(scaled: np.ndarray, changes: np.ndarray, marks: np.ndarray, spans: Spans, scales: Scales) -> np.ndarray:
    """`[3, T]`: whether a step is in a pause in which all is as good as constant, has a little noise, or is still."""
    sizes = np.abs(changes)
    rests = spans.remaining > 0
    is_unchanged = len(marks) > 0 and np.roll(marks["is_alike"].all(0), -1)
    if not scales.entries.width:
        rests &= is_unchanged
    elif scales.needs_zero:
        actions = scaled + scales.centre / scales.span
        rests &= idle.is_zero(actions.T, scales.still[:, 0]) | is_unchanged  # type: ignore[index]
    levels = np.zeros((3, len(rests)), bool)
    levels[0] = _in_pause(rests & (sizes <= scales.quiet).all(0), scaled, 2 * scales.quiet, scales.least)
    if scales.still is not None:
        for level, tolerance in (1, scales.still / 2.5), (2, scales.still):  # the looser, the longer it must hold
            levels[level] = _in_pause(rests & (sizes <= tolerance).all(0), scaled, tolerance, level * scales.least)
    return np.logical_or.accumulate(levels)


def _in_pause(rests: np.ndarray, scaled: np.ndarray, tolerance: np.ndarray, least: int) -> np.ndarray:
    """The steps within `least` in a row that each rest, and that together do not creep beyond the tolerance."""
    counted = np.append(0, np.cumsum(rests))
    starts = np.flatnonzero(counted[least:] - counted[:-least] == least)
    starts = starts[(np.abs(scaled[:, starts + least] - scaled[:, starts]) <= tolerance).all(0)]
    edges = np.zeros(len(rests) + 1, np.int32)
    edges[starts] += 1
    edges[starts + least] -= 1
    return np.cumsum(edges[:-1]) > 0


def _jerk(changes: np.ndarray, is_quiet: np.ndarray, spans: Spans, scales: Scales) -> Measures:
    """Third differences, away from pauses. A shake is the least of four in a row, so a switch or one turn is none."""
    entries = scales.entries
    live_state = [entry for entry in scales.live if entries.state.start <= entry < entries.width]
    watched = changes[[*range(entries.action.stop), *(live_state or range(entries.state.start, entries.width))]]
    jerks = np.abs(np.diff(watched, 2, axis=1, append=np.zeros((len(watched), 2), np.float32)))
    is_counted = _throughout(~is_quiet & (spans.remaining > 0), 3)
    jerks *= is_counted
    shakes = _throughout(jerks, 4)
    counts = np.maximum(spans.sums(is_counted, np.int32), scales.least)

    of_action = shakes[entries.action].sum(0)
    totals = np.cumsum(of_action, dtype=np.float64)
    ahead = np.arange(len(totals)) + np.minimum(spans.remaining, _BURST_STEPS - 1)
    bursts = spans.highest(totals[ahead] - totals + of_action) / _BURST_STEPS
    means = spans.sums(np.stack([of_action, shakes[entries.action.stop :].sum(0)])) / counts
    by_entry = np.where(scales.is_switch[entries.action], shakes[entries.action], jerks[entries.action])
    return {
        "jerk": (spans.sums(by_entry[:_JERK_ENTRIES]) / counts).T.astype(np.float32),
        "shake": np.stack([*means, bursts], 1).astype(np.float32),
    }


def _throughout(values: np.ndarray, count: int) -> np.ndarray:
    """At each step, the least of the `count` values from it on. Those beyond the end are zero."""
    least = values.copy()
    for lag in range(1, count):
        np.minimum(least[..., :-lag], values[..., lag:], out=least[..., :-lag])
    least[..., 1 - count :] = 0
    return least


def _stuck(scaled: np.ndarray, changes: np.ndarray, spans: Spans, scales: Scales) -> Measures:
    """The most steps for which a live entry, and a live key, stays exactly the same while something else moves."""
    longest = np.zeros((len(spans.lengths), 2), np.int32)
    which = np.zeros_like(longest)
    is_same = constants(scales.entries, changes)[scales.live] & (spans.remaining > 0)
    moves = (np.abs(changes) > scales.quiet).any(0)
    for row in np.flatnonzero((is_same[:, 1:] & is_same[:, :-1]).any(1)):
        name = scales.live[row]
        is_key = int(name >= scales.entries.width)
        if not is_key:  # a joint may well stay at its limit
            is_same[row] &= (scaled[name] > scales.limits[0, name]) & (scaled[name] < scales.limits[1, name])
            is_same[row] &= ~_has_settled(changes[name], spans)
        steps = spans.longest(is_same[row], moves)
        which[steps > longest[:, is_key], is_key] = name
        longest[:, is_key] = np.maximum(longest[:, is_key], steps)
    return {"stuck": longest, "stuck_at": which}


def _has_settled(changes: np.ndarray, spans: Spans) -> np.ndarray:
    """At each step, whether an entry's latest change was a rounding's worth: it came to rest, and did not freeze."""
    is_news = (changes != 0) | (spans.remaining == 0)
    latest = changes[np.maximum.accumulate(np.where(is_news, np.arange(len(changes)), 0))]
    return (latest != 0) & (np.abs(latest) < ROUNDING)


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
