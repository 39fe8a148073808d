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
    JUDGEMENT,
    REWARD,
    SUCCESS,
    TRUNCATED,
    Columns,
    Key,
    Outcome,
    is_next_observation,
    is_observation,
    key_name,
)

_NAMES = {REWARD: "last_reward", SUCCESS: "last_success"}
STEP = "last_step"


def name_of(key: Key) -> str:
    """Of the per-episode value in which the import kept a column's last row."""
    return _NAMES.get(key, f"last_{key_name(key)}")


def with_last_row(episode: Columns, kept: Mapping[str, Any]) -> Columns | None:
    """The rows, without "next". None unless the import `kept` all of that row, and the episode ends there."""
    others = [key for key in episode if not (is_observation(key) or is_next_observation(key) or key in FLAGS)]
    ends_there = kept.get(STEP) == len(episode[ACTION]) and episode[TRUNCATED][-1, 0]
    if not ends_there or any(name_of(key) not in kept for key in others if key != REWARD):
        return None
    if kept.get(JUDGEMENT) == Outcome.FAILURE and np.any(kept.get(name_of(SUCCESS))):  # which a person has overruled
        kept = {**kept, name_of(SUCCESS): False, name_of(REWARD): episode.get(REWARD, [0])[-1]}
    return with_final_observation(episode, kept)


def needs_its_last_step(episode: Columns) -> bool:
    """Whether a reader, which drops a truncated episode's last row, would lose its success or all of it."""
    successes = episode[SUCCESS][-2:, 0]
    return bool(episode[TRUNCATED][-1, 0] and (len(successes) == 1 or successes[1] != successes[0]))


def with_final_observation(episode: Columns, kept: Mapping[str, Any]) -> Columns:
    """As a row of its own. Where nothing was `kept` of that row, it has no reward, and repeats the step before."""
    rows: Columns = {}
    for key, column in episode.items():
        if is_observation(key):
            rows[key] = _joined(column, episode["next", *key][-1:])
        elif key in (DONE, TRUNCATED):
            rows[key] = np.concatenate([np.zeros_like(column[:1]), column])
        elif not is_next_observation(key):
            last = np.asarray(kept.get(name_of(key), 0 if key == REWARD else column[-1]))
            rows[key] = np.concatenate([column, last.reshape(column[:1].shape).astype(column.dtype)])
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
