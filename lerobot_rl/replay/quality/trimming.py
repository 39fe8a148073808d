"""The edits that take the idle steps off the start and the end of episodes."""

from collections.abc import Sequence

import numpy as np

from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.filters import Runs
from lerobot_rl.replay.idle import WithoutIdleStart
from lerobot_rl.replay.outcomes import judgements
from lerobot_rl.replay.quality.frames import UNSEEN
from lerobot_rl.replay.quality.measures import pauses, scaled_values
from lerobot_rl.replay.quality.steps import Spans, blocks
from lerobot_rl.replay.quality.stored import Extents, read_values, scales_of
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import REWARD, SUCCESS, TERMINATED, Outcome
from lerobot_rl.store.episode_store import Request
from lerobot_rl.store.folder import BufferFolder, Snapshot


def with_idle_trimmed(storage: EpisodeStorage, numbers: Sequence[int], request: Request) -> dict[int, Request]:
    """For these episodes, what `request` asks, if anything, and their trims."""
    if request == Request():
        return idle_trims(storage, numbers)
    request = request.checked()
    if request._replace(task=None, drop=None, success=None, reward=None) != Request():
        raise ConfigError(
            "trim_idle=True chooses the steps to keep, so it cannot go with keep=, success_at= or reset=."
        )
    asked = {name: value for name, value in request._asdict().items() if value is not None}
    if request.success is not None:
        asked["reward"] = request.reward
    trims = idle_trims(storage, numbers)
    return {number: trims.get(number, Request())._replace(**asked) for number in numbers}


def idle_trims(storage: EpisodeStorage, numbers: Sequence[int]) -> dict[int, Request]:
    """A request for each of these episodes that waits at either end. None loses its outcome, or all of its steps."""
    folder = storage.folder
    if not len(numbers):
        return {}
    with folder.lock:
        waits = WithoutIdleStart.of(EpisodeStorage(folder))
        folder.refresh()
        snapshot = folder.snapshot
        extents = Extents.of(snapshot)
        runs = Runs(*extents[:3]).where(np.isin(extents.numbers, numbers))
        starts, stops = _moving(folder, snapshot, runs)
        if waits:  # with a sensor's noise, and at the start as agents leave it out
            before_wait = runs.stops - waits.waits_at_ends(folder, runs)
            stops = np.where(before_wait > starts, np.minimum(stops, before_wait), stops)
            after_wait = waits.narrow(folder, runs).starts
            starts = np.where(after_wait < stops, np.maximum(starts, after_wait), starts)
        said = judgements(folder, runs.numbers)

    requests = {}
    for place in np.flatnonzero((starts > runs.starts) | (stops < runs.stops)).tolist():
        number = int(runs.numbers[place])
        stop, request = _end(snapshot, int(stops[place]), int(runs.stops[place]), said[place])
        first = int(snapshot.table["start"][number])
        requests[number] = request._replace(keep=range(int(starts[place]) - first, stop - first))
    return requests


def _moving(folder: BufferFolder, snapshot: Snapshot, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """Each run without the steps at its ends that are as good as constant. Where all are, it stays whole."""
    scales = scales_of(folder, snapshot)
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


def _end(snapshot: Snapshot, stop: int, old_stop: int, said: Outcome | None) -> tuple[int, Request]:
    """Where an episode that is still from `stop` on may end, and what must be said for that end to mean the same."""
    if stop == old_stop:
        return stop, Request()
    slots = snapshot.slots(np.arange(stop - 1, old_stop))
    tail = {
        key: snapshot.labelled[key].take(slots)[:, 0]
        for key in (REWARD, SUCCESS, TERMINATED)
        if key in snapshot.columns
    }
    if tail[SUCCESS].any():
        first = int(tail[SUCCESS].argmax())
        if first == len(slots) - 1:  # it was marked as it ended, so the mark moves
            return stop, Request(success=True, reward=float(tail[REWARD][-1]) if REWARD in tail else None)
        return stop + first, Request(success=True if tail[TERMINATED][-1] else None)
    if said == Outcome.FAILURE:
        return stop, Request(success=False)
    has_last_reward = REWARD in tail and tail[REWARD][-1] != tail[REWARD][-2] and np.ptp(tail[REWARD][:-1]) == 0
    return old_stop if tail[TERMINATED][-1] or has_last_reward else stop, Request()
