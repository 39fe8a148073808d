"""What our own envs, real and simulated, take and return."""

from typing import Any

import numpy as np
from gymnasium import spaces

from lerobot_rl.errors import SchemaError

Observation = dict[str, np.ndarray]
Step = tuple[Observation, float, bool, bool, dict[str, Any]]


def checked_action(action: np.ndarray, space: spaces.Box) -> np.ndarray:
    """As float64, within the bounds."""
    action = np.asarray(action, dtype=np.float64)
    if action.shape != space.shape or not np.isfinite(action).all():
        raise SchemaError(f"An action must be {space.shape[0]} finite numbers, not {action.tolist()}.")
    return action.clip(space.low, space.high)
