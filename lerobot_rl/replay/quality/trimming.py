"""The edits that take the idle steps off the start and the end of episodes.

A pause in the middle stays, and so does an episode that never moves. A success that was marked at the last step moves
to the new end, with its reward. Only the action and the state are judged, so a wait in which just a camera sees
movement is trimmed.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.idle import WithoutIdleStart
from lerobot_rl.replay.outcomes import judgements
from lerobot_rl.replay.quality.frames import UNSEEN
from lerobot_rl.replay.quality.measures import ROUNDING, pauses, scaled_values
from lerobot_rl.replay.quality.scales import Scales
from lerobot_rl.replay.quality.steps import Spans, blocks
from lerobot_rl.replay.quality.stored import Extents, read_values, scales_of
from lerobot_rl.replay.runs import Runs
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import REWARD, SUCCESS, TERMINATED, Outcome
from lerobot_rl.store.episode_store import Request
from lerobot_rl.store.folder import BufferFolder, Snapshot

if TYPE_CHECKING:
    from lerobot_rl.replay.buffer import ExperienceReplay

_NUDGE = 0.005  # of an entry's span, beyond which a move during the last wait is part of the episode


def with_idle_trimmed(replay: "ExperienceReplay", numbers: Sequence[int], request: Request) -> dict[int, Request]:
    """For these episodes, what `request` asks, if anything, and their trims."""
    if request == Request():
        return _idle_trims(replay.storage.folder, numbers)
    request = request.checked()
    if request._replace(task=None, drop=None, success=None, reward=None) != Request():
        raise ConfigError(
            "trim_idle=True chooses the steps to keep, so it cannot go with keep=, success_at= or reset=."
        )
    asked = {name: value for name, value in request._asdict().items() if value is not None}
    if request.success is not None:
        asked["reward"] = request.reward
    trims = _idle_trims(replay.storage.folder, numbers)
    return {number: trims.get(number, Request())._replace(**asked) for number in numbers}


def _idle_trims(folder: BufferFolder, numbers: Sequence[int]) -> dict[int, Request]:
    """A request for each of these episodes that waits at either end. None loses its outcome, or all of its steps."""
    if not len(numbers):
        return {}
    with folder.lock:
        waits = WithoutIdleStart.of(EpisodeStorage(folder))
        folder.refresh()
        snapshot = folder.snapshot
        extents = Extents.of(snapshot)
        runs = Runs(*extents[:3]).where(np.isin(extents.numbers, numbers))
        scales = scales_of(folder, snapshot)
        starts, stops = _moving(snapshot, runs, scales)
        if waits:  # with a sensor's noise, and at the start as agents leave it out
            before_wait = runs.stops - waits.waits_at_ends(folder, runs)
            stops = np.where(before_wait > starts, np.minimum(stops, before_wait), stops)
            after_wait = waits.narrow(folder, runs).starts
            starts = np.where(after_wait < stops, np.maximum(starts, after_wait), starts)
        said = judgements(folder, runs.numbers)

    requests = {}
    for place in np.flatnonzero((starts > runs.starts) | (stops < runs.stops)).tolist():
        old = range(runs.starts[place], runs.stops[place])
        start = _start(snapshot, scales, range(old.start, starts[place] + 1), old)
        stop, request = _stop(snapshot, scales, range(stops[place] - 1, old.stop), said[place])
        if range(start, stop) != old:
            number = int(runs.numbers[place])
            first = int(snapshot.table["start"][number])
            requests[number] = request._replace(keep=range(start - first, stop - first))
    return requests


def _moving(snapshot: Snapshot, runs: Runs, scales: Scales) -> tuple[np.ndarray, np.ndarray]:
    """Each run without the steps at its ends that are as good as constant. Where all are, it stays whole."""
    starts = runs.starts.copy()
    stops = runs.stops.copy()
    for block in blocks(stops - starts, scales.entries.width):
        spans = Spans(stops[block] - starts[block])
        steps = spans.steps_from(starts[block])
        scaled = scaled_values(read_values(snapshot, scales.entries, steps), scales)
        is_idle = pauses(scaled, spans.differences(scaled), np.full((0, len(steps)), UNSEEN), spans, scales)[0]
        moves = ~is_idle & (spans.remaining > 0)
        has_move = spans.highest(moves)
        starts[block] = np.where(has_move, spans.lowest(np.where(moves, steps, steps.max())), starts[block])
        stops[block] = np.where(has_move, spans.highest(np.where(moves, steps, 0)) + 2, stops[block])
    return starts, stops


def _start(snapshot: Snapshot, scales: Scales, wait: range, episode: range) -> int:
    """The first step to keep of an episode that is all but still in the steps of `wait`."""
    if len(wait) <= scales.least:
        return wait.start
    distances, noise = _distances(snapshot, scales, wait)
    still = _before_the_move(distances, noise, scales.least)
    if still < scales.least:
        return wait.start
    first = min(still + 1, len(wait) - 1)
    if (distances[first] > 3 * noise + ROUNDING)[scales.entries.state].any():
        first = still  # whose action has moved the state
    succeeded = snapshot.labelled[SUCCESS].take(_slots(snapshot, episode))
    if succeeded.any() and not succeeded[first:].any():
        first = int(succeeded.argmax())
    return wait[first]


def _stop(snapshot: Snapshot, scales: Scales, wait: range, said: Outcome | None) -> tuple[int, Request]:
    """Where an episode that is all but still in `wait` may end, and what must be said for that end to mean the same."""
    if len(wait) < scales.least:
        return wait.stop, Request()
    distances, noise = _distances(snapshot, scales, wait[::-1])
    still = _before_the_move(distances, noise, scales.least)
    is_away = distances[: still + 1] > np.maximum(5 * noise, _NUDGE)
    nudges = np.flatnonzero((is_away[:-1] & is_away[1:]).any(1))
    if len(nudges):
        still = int(nudges[0]) - 1
    if still + 1 < scales.least:
        return wait.stop, Request()
    return _end(snapshot, wait[-still - 1 :], said)


def _distances(snapshot: Snapshot, scales: Scales, wait: range) -> tuple[np.ndarray, np.ndarray]:
    """`[T, entries]`, in spans, from where each rests as the wait begins; and the deviation of each one's noise."""
    scaled = scaled_values(read_values(snapshot, scales.entries, np.array(wait)), scales)
    rows = (scaled * np.isfinite(scales.quiet)).T  # a clock never rests
    changes = np.diff(rows[: max(len(rows) * 3 // 4, 3)], axis=0)  # the last of them may be the move's
    is_noisy = (changes > 0).any(0) & (changes < 0).any(0)
    noise = is_noisy * np.sqrt(np.square(np.diff(changes, axis=0)).mean(0) / 6)
    rest = np.where(is_noisy, rows[: scales.least].mean(0), rows[0])
    return np.abs(rows - rest), noise


def _before_the_move(distances: np.ndarray, noise: np.ndarray, least: int) -> int:
    """The last of a wait's steps before any entry sets out on the move that ends it, however slowly."""
    earlier = distances[np.maximum(np.arange(len(distances)) - least, 0)]
    is_leaving = (distances > 3 * noise + ROUNDING) & (distances > earlier + noise)
    has_left = np.logical_and.accumulate(is_leaving[::-1]).any(1)
    return len(distances) - 1 - int(has_left.sum())


def _end(snapshot: Snapshot, wait: range, said: Outcome | None) -> tuple[int, Request]:
    """The wait's first step is the last, unless a later one brings the success, or changes a sparse reward."""
    slots = _slots(snapshot, wait)
    keys = [key for key in (REWARD, SUCCESS, TERMINATED) if key in snapshot.columns]
    tail = {key: snapshot.labelled[key].take(slots)[:, 0] for key in keys}
    rewards = tail.get(REWARD, np.zeros(len(wait)))
    paid = np.flatnonzero(np.diff(rewards)) + 1 if len(set(rewards.tolist())) <= 2 else np.empty(0, np.int64)
    last = int(paid.max(initial=0))
    if tail[SUCCESS].any():
        first = int(tail[SUCCESS].argmax())
        if first == len(wait) - 1 and len(paid) <= 1:  # it was marked as it ended, so the mark moves
            return wait.start + 1, Request(success=True, reward=float(rewards[-1]) if REWARD in tail else None)
        last = max(first, last)
        return wait[last] + 1, Request(success=True if tail[TERMINATED][-1] and tail[SUCCESS][last] else None)
    if said == Outcome.FAILURE:
        return wait.start + 1, Request(success=False)
    return wait.stop if tail[TERMINATED][-1] else wait[last] + 1, Request()


def _slots(snapshot: Snapshot, steps: range) -> np.ndarray:
    return snapshot.slots(np.arange(steps.start, steps.stop))
