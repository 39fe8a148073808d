"""The recorded actions of `xarm_lift_medium`, played in our simulator of it."""

import gymnasium
import numpy as np
from tensordict import TensorDictBase

STATE = ("observation", "state")
IMAGE = ("observation", "image")
# The data does not hold the cube's position. These put it where each episode's first frame shows it.
RECORDED_CUBES = np.array([[1.474, 0.227, 0.56625], [1.524, 0.196, 0.56625]])


def replay(env: gymnasium.Env, episode: TensorDictBase, cube: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The state and the reward after each action."""
    env.reset(options={"hand": episode[STATE][0, :3].numpy(), "cube": cube})
    steps = [env.step(action) for action in episode["action"].numpy()]
    return np.array([step[0]["state"] for step in steps]), np.array([step[1] for step in steps])
