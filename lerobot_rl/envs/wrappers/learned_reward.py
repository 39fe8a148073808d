"""A reward that comes from looking at the cameras."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from lerobot_rl.envs.info import SUCCESS_NAMES, with_plain_keys
from lerobot_rl.spec.observations import as_bytes, is_rgb, observation_name, spell, standardise

Judge = Callable[[dict[str, np.ndarray]], bool]
"""Whether uint8 `[1, 3, H, W]` frames, by camera, look like success."""


class LearnedReward(gymnasium.Wrapper):
    """Ends an episode, with success and a reward of 1, once `frames` frames in a row look like success.

    The env's own reward and success are dropped. Where it terminates no more frames come, so the last decides.
    """

    def __init__(self, env: gymnasium.Env, judge: Judge, frames: int) -> None:
        super().__init__(env)
        self.example_info = {"success": False}
        self._judge, self._frames, self._streak = judge, frames, 0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        self._streak = 0
        return observation, info | {"success": self._judge(dict(cameras_in(observation)))}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        self._streak = self._streak + 1 if self._judge(dict(cameras_in(observation))) else 0
        success = self._streak >= (1 if terminated else self._frames)
        info = with_plain_keys(info)
        info |= {name: success for name in SUCCESS_NAMES if name in info or name == "success"}
        return observation, float(success), terminated or success, truncated and not success, info


def cameras_in(observation: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(observation, Mapping):
        for name, value in observation.items():
            yield from cameras_in(value, path + spell(name))
    elif isinstance(observation, np.ndarray) and is_rgb(observation.shape):
        name = observation_name(path, observation.shape)
        yield name, np.ascontiguousarray(standardise(name, as_bytes(observation[None], 255)))
