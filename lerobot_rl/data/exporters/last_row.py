"""A LeRobotDataset's last row is no step, since no observation follows it. An export puts it back."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lerobot_rl.data.rules.lazy import LazyFrames, batches
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.spec.episode import (
    ACTION,
    DONE,
    FLAGS,
    REWARD,
    SUCCESS,
    TRUNCATED,
    Columns,
    is_next_observation,
    is_observation,
)

NAMES = {ACTION: "last_action", REWARD: "last_reward", SUCCESS: "last_success"}
STEP = "last_step"


def with_last_row(episode: Columns, kept: Mapping[str, Any]) -> Columns | None:
    """The rows, without "next". None unless the import `kept` all of that row, and the episode ends there."""
    others = [key for key in episode if not (is_observation(key) or is_next_observation(key) or key in FLAGS)]
    ends_there = kept.get(STEP) == len(episode[ACTION]) and episode[TRUNCATED][-1, 0]
    if not ends_there or any(NAMES.get(key) not in kept for key in others):
        return None
    rows: Columns = {}
    for key, column in episode.items():
        if is_observation(key):
            rows[key] = _joined(column, episode["next", *key][-1:])
        elif key in (DONE, TRUNCATED):
            rows[key] = np.concatenate([np.zeros_like(column[:1]), column])
        elif not is_next_observation(key):
            last = np.reshape(kept[NAMES[key]], column[:1].shape) if NAMES.get(key) in kept else column[-1:]
            rows[key] = np.concatenate([column, last.astype(column.dtype)])
    return rows


def _joined(column: Any, final: Any) -> Any:
    if isinstance(column, EncodedFrames):
        return EncodedFrames.concatenate([column, final])
    if isinstance(column, np.ndarray):
        return np.concatenate([column, final])

    def read(rows: np.ndarray) -> Iterator[np.ndarray]:
        yield from batches(column[rows[rows < len(column)]])
        yield from (np.asarray(final) for _ in rows[rows == len(column)])

    return LazyFrames(read, np.arange(len(column) + 1), column.shape[2:])
