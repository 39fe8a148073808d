"""From the weights that a user gives a view, for each step or for each episode, to those of the stored steps."""

from typing import Any

import numpy as np

from lerobot_rl.errors import ConfigError, number_ranges
from lerobot_rl.replay.quality.selection import is_pandas
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.replay.sampling.weighted import StepWeights, as_weights
from lerobot_rl.replay.storage import EpisodeStorage


def with_step_weights(options: SampleOptions, parent: EpisodeStorage, view: EpisodeStorage) -> SampleOptions:
    """Once weights are tied to step numbers, any further view or copy can inherit them."""
    given = options.get("weights")
    if isinstance(given, StepWeights | None):
        return options
    return options | {"weights": _step_weights(given, parent, view)}


def _step_weights(given: Any, parent: EpisodeStorage, view: EpisodeStorage) -> StepWeights:
    """A Series goes by its episode numbers. An array is for the steps or the episodes of the parent, or of the view."""
    weights = as_weights(given)
    with parent.folder.lock:
        if is_pandas(given, "Series") and (given.index.name == "episode" or len(given) not in (len(parent), len(view))):
            return _by_number(given.index.to_numpy(), weights, view)
        for storage in parent, view:
            numbers = storage.episode_numbers()
            if len(weights) == len(numbers):
                return _by_number(np.asarray(numbers), weights, view)
            if len(weights) == len(storage):
                steps = storage.steps_at(slice(None))  # in the order of `replay[:]`
                order = np.argsort(steps)
                return StepWeights.of(steps[order], steps[order] + 1, weights[order])
        raise ConfigError(
            f"There are {len(weights):,} weights, for {len(view.episode_numbers()):,} episodes of {len(view):,} steps. "
            "Give one for each episode, or one for each step."
        )


def _by_number(numbers: np.ndarray, weights: np.ndarray, view: EpisodeStorage) -> StepWeights:
    wanted = np.asarray(view.episode_numbers(), np.int64)
    if numbers.dtype.kind not in "iu" or len(np.unique(numbers)) < len(numbers):
        raise ConfigError("A Series of weights must be indexed by episode number, as table() is, with each once.")
    missing = np.setdiff1d(wanted, numbers)
    if len(missing):
        raise ConfigError(f"Episodes {number_ranges(missing.tolist()):.200} have no weight. Zero leaves one out.")
    order = np.argsort(numbers)
    records = view.folder.snapshot.table[wanted]
    return StepWeights.of(records["start"], records["stop"], weights[order[numbers[order].searchsorted(wanted)]])
