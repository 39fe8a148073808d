"""An env whose episodes only an operator ends."""

import gymnasium
import numpy as np

ARGUMENTS = ["env=gym", "env.id=tests.console.endless:Endless-v0"]


class Endless(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (3,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return action, 0.0, False, False, {}


gymnasium.register("Endless-v0", Endless)
