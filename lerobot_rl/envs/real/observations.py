"""A robot's named features, as an env's observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.steps import Observation
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.cameras import CameraError
from lerobot_rl.robots.protocol import Features, in_order

_STATE = "state"


class Observations:
    """The numbers make `state`. An `[H, W, 3]` feature is a camera, and any other array, such as depth, is float32.

    Attributes:
        cameras: The shape of each.
    """

    def __init__(self, features: Features) -> None:
        self._numbers = [name for name, kind in features.items() if isinstance(kind, type)]
        shapes = {name: tuple(kind) for name, kind in features.items() if not isinstance(kind, type)}
        self.cameras = {name: shape for name, shape in shapes.items() if shape[2:] == (3,)}
        self._arrays = {name: shape for name, shape in shapes.items() if name not in self.cameras}
        if self._numbers and _STATE in shapes:
            raise ConfigError(f"The robot's numbers are observed as '{_STATE}', so its array needs another name.")

    def of(self, sensed: Mapping[str, Any], frames: Mapping[str, np.ndarray]) -> Observation:
        observation = {_STATE: in_order(sensed, self._numbers).astype(np.float32)} if self._numbers else {}
        for name, shape in self._arrays.items():
            array = np.array(sensed[name], np.float32)
            if array.squeeze().shape != tuple(side for side in shape if side != 1):
                raise CameraError(f"The robot's '{name}' is {list(array.shape)}, not the {list(shape)} declared.")
            observation[name] = array.reshape(shape)
        return observation | dict(frames)

    def space_of(self, example: Observation) -> spaces.Dict:
        return spaces.Dict([(name, _box_of(value)) for name, value in example.items()])


def _box_of(value: np.ndarray) -> spaces.Box:
    if value.dtype == np.uint8:
        return spaces.Box(0, 255, value.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, value.shape, np.float32)
