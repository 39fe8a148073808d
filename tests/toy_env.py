"""A tiny Gymnasium env whose every value can be predicted from its seed."""

import gymnasium
import numpy as np
from gymnasium import spaces

import lerobot_rl as lr
from lerobot_rl.errors import RenderingError


class Countdown(gymnasium.Env):
    """Terminates after 2 to 6 steps, in success if that number is even. Every reward is negative."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode="rgb_array"):
        self.render_mode = render_mode
        self.resets = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.length, self.time = int(self.np_random.integers(2, 7)), 0
        return np.array([self.length, 0.0]), {}

    def step(self, action):
        assert self.time < self.length, "stepped after the end"
        self.time += 1
        end = self.time == self.length
        info = {"is_success": end and self.length % 2 == 0, "effort": float(action[0]), "note": "text"}
        return np.array([self.length, self.time], float), -self.time - abs(float(action[0])), end, False, info

    def render(self):
        return np.full((84, 84, 3), 40 * self.time, np.uint8)


class Blind(Countdown):
    def render(self):
        raise RenderingError("Install a driver.")


def countdown(**options):
    return lr.make_env(Countdown, **options)


def scripted(step):
    return step.set("action", step["observation", "state"][..., :1] / 8)
