"""Meta-World's tasks from state, with a sparse reward and a new start for each seed."""

import importlib.util
import warnings
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.steps import Observation, Step, checked_action
from lerobot_rl.errors import ConfigError, suggestion

MAX_STEPS = 200

_STATE_SIZE = 39


class MetaWorld(gymnasium.Env):
    """One of Meta-World's 50 tasks for a Sawyer arm. The physics, the starts and the test of success are Meta-World's.

    Observation, a dict:
        state: float32 `[39]`. The hand, the gripper's opening and two objects' poses; the same a step ago; the goal.

    Action, `[4]` within ±1: the hand's move along x, y and z, in centimetres; then the gripper's effort.

    The reward is 1, and the episode terminates, at the first success; otherwise it is 0. An episode is truncated after
    `MAX_STEPS`. `info` always holds `success`, and `scripted_action`, which is what Meta-World's own script would do.

    It runs at 80 Hz. Each start is drawn anew from the seed, and not from Meta-World's list of 50. Meta-World itself
    allows 500 steps.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 80}  # noqa: RUF012 (Gymnasium's own declaration)
    step_limit = MAX_STEPS

    def __init__(
        self,
        *,
        name: Annotated[str, "Meta-World's name for the task"] = "assembly-v3",
        render_mode: str | None = "rgb_array",
    ) -> None:
        if importlib.util.find_spec("metaworld") is None:  # it is no extra, since it asks for an old MuJoCo
            raise ConfigError("This needs Meta-World: pip install scipy, and pip install --no-deps metaworld==3.1.2")
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS
        from metaworld.policies import ENV_POLICY_MAP

        if name not in ALL_V3_ENVIRONMENTS:
            raise ConfigError(f"Meta-World has no task '{name}'. {suggestion(str(name), ALL_V3_ENVIRONMENTS)}")
        self.render_mode = render_mode
        self._script = ENV_POLICY_MAP[name]()
        self._task = task = ALL_V3_ENVIRONMENTS[name](render_mode=render_mode, camera_name="corner3")
        # Its public interface only replays 50 pickled starts. This draws each anew, and shows the goal.
        task._set_task_called, task._freeze_rand_vec, task._partially_observable = True, False, False
        task.seeded_rand_vec = True
        del task.sawyer_observation_space  # which was cached without the goal, and clips each observation
        self._steps = 0
        self.observation_space = spaces.Dict({"state": spaces.Box(-np.inf, np.inf, (_STATE_SIZE,), np.float32)})
        self.action_space: spaces.Box = spaces.Box(-1, 1, (4,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._task.np_random = self.np_random
        self._steps = 0
        return self._observe(self._task.reset()[0], success=False)

    def step(self, action: np.ndarray) -> Step:
        """A misshapen or non-finite action raises `SchemaError` and changes nothing."""
        state, *_, outcome = self._task.step(checked_action(action, self.action_space))
        self._steps += 1
        success = bool(outcome["success"])
        observation, info = self._observe(state, success=success)
        return observation, float(success), success, not success and self._steps >= MAX_STEPS, info

    def render(self) -> np.ndarray | None:
        return None if self.render_mode is None else self._task.render()[::-1, ::-1].copy()  # it hangs upside down

    def close(self) -> None:
        self._task.close()

    def _observe(self, state: np.ndarray, *, success: bool) -> tuple[Observation, dict[str, Any]]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Constant\(s\) may be too high")  # its scripts rely on being clipped
            scripted = self._script.get_action(state.copy()).clip(-1, 1).astype(np.float32)
        return {"state": state.astype(np.float32)}, {"success": success, "scripted_action": scripted}


def expert_action(state: np.ndarray, scripted_action: np.ndarray) -> np.ndarray:
    return scripted_action
