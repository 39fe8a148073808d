"""What an agent leaves out of its data."""

from collections.abc import Collection, Sequence

import numpy as np

from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.idle import WithoutIdleStart
from lerobot_rl.replay.outcomes import WithoutFailures, WithoutUnjudged


def leaving_out(replay: ExperienceReplay, unwanted: Collection[str]) -> ExperienceReplay:
    """Any of the "failures" that a person judged, "idle" starts, and "unjudged" demonstrations."""
    applied = set(map(type, replay.storage.filters))
    if "unjudged" in unwanted and WithoutUnjudged not in applied and WithoutUnjudged.applies_to(replay.storage):
        replay = replay.narrowed(WithoutUnjudged())
    if "failures" in unwanted and WithoutFailures not in applied:
        replay = replay.narrowed(WithoutFailures())
    if "idle" in unwanted and WithoutIdleStart not in applied:
        without_idle_start = WithoutIdleStart.of(replay.storage)
        if without_idle_start:
            replay = replay.narrowed(without_idle_start)
    return replay


def count_steps(replay: ExperienceReplay, episodes: Sequence[int]) -> int:
    """How many steps a buffer or a view has of these episodes."""
    folder = replay.storage.folder
    with folder.lock:
        starts, stops = replay.storage.refresh().bounds()
        numbers = folder.snapshot.table["stop"].searchsorted(starts, "right")
    return int((stops - starts)[np.isin(numbers, episodes)].sum())
