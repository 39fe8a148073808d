"""The tasks of the simxarm datasets, as plain Gymnasium envs."""

from typing import Annotated, Any

import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.sim.simulator import Simulator
from lerobot_rl.envs.sim.xarm.model import XArm
from lerobot_rl.envs.steps import Observation, Step
from lerobot_rl.errors import ConfigError, suggestion
from lerobot_rl.spec.data_spec import DataSpec

MAX_STEPS = 25
REPEATS = 2
HAND_START = np.array([[1.23, 0.245, 0.525], [1.33, 0.345, 0.625]])
LIFT_HEIGHT = 0.15
GOAL_RADIUS = 0.05

_CUBE_START_Z = 0.56625  # heights are measured from here, though the lift task's cube comes to rest 11 mm higher


class XArmTask(Simulator):
    """25 actions, each applied twice, with the two rewards added. An episode is always truncated, never terminated.

    Observation, a dict:
        state: float32 `[4]`, the grasp point in the world's frame, in metres, then the gripper's angle.
        image: uint8 `[image_size, image_size, 3]`. Only with cameras.
        environment_state: float32, the positions that `info` holds. Only without cameras.

    Args:
        cameras: Observe an image, as the datasets do. Without it, only `render` needs OpenGL.
        image_size: The side of that image, in pixels.
        render_mode: "rgb_array", or None for a `render` that returns None.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 6.25}  # noqa: RUF012 (Gymnasium's own declaration)
    data_spec = DataSpec(6.25, render_fps=15.0)  # LeRobot's copies of the datasets label the same steps 15 fps
    camera_names = {"image": "camera0"}  # noqa: RUF012
    video_camera = "camera0"
    step_limit = MAX_STEPS
    view_width = 1.0

    scene: str
    action_size: int
    starts: dict[str, np.ndarray]
    """The `[low, high]` box from which each position is drawn. The hand's comes first."""

    def __init__(
        self,
        *,
        cameras: Annotated[bool, "observe images in place of the cube's position"] = True,
        image_size: int = 84,
        render_mode: str | None = "rgb_array",
    ) -> None:
        size = 3 * (len(self.starts) - 1)
        super().__init__(
            state_size=4, environment_size=size, cameras=cameras, image_size=image_size, render_mode=render_mode
        )
        self.action_space = spaces.Box(-1.0, 1.0, (self.action_size,), np.float32)
        self._arm = XArm(self.scene)
        self.model, self.data = self._arm.model, self._arm.data

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. The same seed and actions give the same episode, bit for bit, whatever ran before.

        `options` can fix any of the positions named in `starts`, such as `{"hand": (1.3, 0.3, 0.6)}`.
        """
        super().reset(seed=seed)
        start = {name: self.np_random.uniform(*box) for name, box in self.starts.items()}
        for name, position in (options or {}).items():
            if name not in start:
                raise ConfigError(f"reset has no option '{name}'. {suggestion(name, start)}")
            start[name] = np.asarray(position)
            if start[name].shape != (3,) or start[name].dtype.kind not in "iuf" or not np.isfinite(position).all():
                raise ConfigError(f"The start of the {name} must be 3 finite numbers (x, y, z), not {position!r}.")
        self._place(start)
        self.steps = 0
        return self._observe()

    def step(self, action: np.ndarray) -> Step:
        """Run 0.16 seconds. A misshapen or non-finite action raises `SchemaError` and changes nothing."""
        action, steps = self._accept(action)
        reward = 0.0
        for _ in range(REPEATS):
            self._arm.move(action[:3], action[3] if len(action) > 3 else 1.0)
            reward += self._reward(action)
        observation, info = self._observe()
        return observation, reward, False, steps >= MAX_STEPS, info

    def _observe(self) -> tuple[Observation, dict[str, Any]]:
        positions = {f"{name}_position": value.astype(np.float32) for name, value in self._positions().items()}
        observation = self._observation(self._arm.state(), np.concatenate(list(positions.values())))
        return observation, {"success": self._succeeds(), **positions}

    def _place(self, start: dict[str, np.ndarray]) -> None:
        self._arm.place(start["hand"], start["cube"])

    def _positions(self) -> dict[str, np.ndarray]:
        return {"cube": self._arm.cube}

    def _reward(self, action: np.ndarray) -> float:
        raise NotImplementedError

    def _succeeds(self) -> bool:
        raise NotImplementedError


class XArmLift(XArmTask):
    """Lift a 7 cm cube by `LIFT_HEIGHT`: the env in which xarm_lift_medium was recorded.

    Action, `[4]`, clipped to ±1: the hand's move along x, y and z, about 9 cm at full scale; then the gripper's
    effort, from -1 (opening) to 1 (closing). `info` holds `success` and `cube_position`.
    """

    scene = "lift"
    action_size = 4
    starts = {  # noqa: RUF012
        "hand": HAND_START,
        "cube": np.array([[1.455, 0.15, _CUBE_START_Z], [1.555, 0.25, _CUBE_START_Z]]),
    }

    def _reward(self, action: np.ndarray) -> float:
        """A small cost for distance, plus the cube's height above the floor while the hand is within 10 cm of it.

        The resting cube is already high enough to count, so most of the reward is for being near. So it is in the data.
        """
        offset, height = self._arm.cube - self._arm.hand, float(self._arm.cube[2])
        distance, goal = float(np.linalg.norm(offset)), _CUBE_START_Z + LIFT_HEIGHT
        approach = -distance
        if distance < 0.05:
            approach += max(action[3], 0) / 50
        elif np.hypot(*offset[:2]) >= 0.05:
            approach -= 2 * abs(offset[2])
        if height >= goal - 0.01:
            return float(approach / 100 + goal)
        return float(approach / 100 + (height if distance < 0.1 and height > _CUBE_START_Z + 0.005 else 0))

    def _succeeds(self) -> bool:
        return bool(self._arm.cube[2] >= _CUBE_START_Z + LIFT_HEIGHT)


class XArmPush(XArmTask):
    """Push a 4.8 cm cube to within `GOAL_RADIUS` of a red disc, with the gripper shut.

    Action, `[3]`, clipped to ±1: the hand's move along x, y and z. `info` holds `success`, `cube_position` and
    `goal_position`.

    The starts and formulas are those that gym-xarm lists. Each of a step's two rewards is minus the sum of the cube's
    distance from the goal and 0.15 × the action's squared length.
    """

    scene = "push"
    action_size = 3
    starts = {  # noqa: RUF012
        "hand": HAND_START,
        "cube": np.array([[1.325, 0.22, _CUBE_START_Z], [1.485, 0.38, _CUBE_START_Z]]),
        "goal": np.array([[1.5, 0.1, 0.545], [1.7, 0.3, 0.545]]),
    }

    def _place(self, start: dict[str, np.ndarray]) -> None:
        self.model.site("target0").pos[:] = start["goal"]
        super()._place(start)

    def _positions(self) -> dict[str, np.ndarray]:
        return {"cube": self._arm.cube, "goal": self.model.site("target0").pos}

    def _reward(self, action: np.ndarray) -> float:
        return -self._distance() - 0.15 * float(action @ action)

    def _succeeds(self) -> bool:
        return self._distance() <= GOAL_RADIUS

    def _distance(self) -> float:
        return float(np.linalg.norm(self._arm.cube - self.model.site("target0").pos))
