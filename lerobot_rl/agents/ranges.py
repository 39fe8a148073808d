"""Whether actions are of the size that an env takes. This stands in for units where those are not known."""

import numpy as np
import numpy.typing as npt

from lerobot_rl.errors import SchemaError

Bounds = tuple[list[float], list[float]]

_FAR = 3  # half-widths of the bounds. Demonstrations that merely overshoot them, as Hopper's do, are near 1.


def check_typical_action(mean: npt.ArrayLike, std: npt.ArrayLike, bounds: Bounds, whose: str) -> None:
    low, high = np.array(bounds).reshape(2, -1)
    mean, std, varies = np.ravel(mean), np.ravel(std), high > low
    if mean.shape != low.shape or not varies.any():
        return
    distance = np.hypot(mean - (low + high) / 2, std)
    if np.median(distance[varies] / (high - low)[varies] * 2) > _FAR:
        raise SchemaError(
            f"The actions of {whose} are typically {np.median(np.hypot(mean, std)):.3g} in size, far outside the env's "
            f"bounds of {low.min():.3g} to {high.max():.3g}, so they are in other units. For an arm's joints as "
            "LeRobot has them, give the env control=joints and units=degrees or units=percent."
        )
