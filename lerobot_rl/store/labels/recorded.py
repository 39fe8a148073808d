"""What an edit needs to know of the record. `first_step` gives the oldest step that is stored by now."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.episode import DONE, EPISODE, REWARD, SUCCESS, Columns
from lerobot_rl.store.labels.edit import Sparse

if TYPE_CHECKING:
    from lerobot_rl.store.folder import Snapshot

_EPISODES_SEARCHED = 1000  # for what steps usually pay


def recorded_outcomes(snapshot: "Snapshot", number: int, first_step: Callable[[], int]) -> tuple[Columns, int]:
    """The rewards and flags of an episode's stored steps, and the `frame_id` of the first of those."""
    start, stop = int(snapshot.table["start"][number]), int(snapshot.table["stop"][number])
    first = max(start, snapshot.head.start)
    rows = snapshot.columns[EPISODE].records.take(np.arange(first, stop) - snapshot.ring_wrap, mode="wrap")
    oldest = max(first, first_step())  # the writer may have overwritten those before it
    if oldest >= stop:
        raise ConfigError(f"Episode {number} has just been evicted.")
    keys = [key for key in (REWARD, SUCCESS, DONE) if key in snapshot.columns]
    return {key: rows[snapshot.columns[key].name][oldest - first :] for key in keys}, oldest - start


def reward_scale(snapshot: "Snapshot", first_step: Callable[[], int]) -> Sparse:
    """What the latest episodes most often got at an ordinary first step, and at the last if they succeeded."""
    if REWARD not in snapshot.columns:
        return Sparse(0.0, None)
    records = snapshot.table[snapshot.first_episode :][-_EPISODES_SEARCHED:]

    def usual_reward(steps: np.ndarray, *, at_success: bool) -> float | None:
        rewards = snapshot.columns[REWARD].take(steps - snapshot.ring_wrap)[:, 0]
        succeeded = snapshot.columns[SUCCESS].take(steps - snapshot.ring_wrap)[:, 0]
        values, counts = np.unique(rewards[(succeeded == at_success) & (steps >= first_step())], return_counts=True)
        return float(values[counts.argmax()]) if len(values) else None

    ordinary = usual_reward(np.maximum(records["start"], snapshot.head.start), at_success=False)
    return Sparse(-1.0 if ordinary == -1 else 0.0, usual_reward(records["stop"] - 1, at_success=True))
