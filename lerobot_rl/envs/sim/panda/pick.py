"""gym-hil's PandaPickCube, the task of LeRobot's HIL-SERL tutorial, with our seeding and rendering."""

import contextlib
import types
import warnings
from collections.abc import Iterator
from typing import Annotated, Any

import mujoco
import numpy as np

from lerobot_rl.envs.sim.simulator import Simulator
from lerobot_rl.envs.steps import Observation, Step
from lerobot_rl.errors import check_flag, import_extra

MAX_STEPS = 100
STEP_SIZE = 0.025  # metres
CUBE_PATCH = np.array([[0.3, -0.15], [0.5, 0.15]])
GRIPPER_PENALTY = -0.05
OPEN, STAY, CLOSE = 0.0, 1.0, 2.0


class PandaPick(Simulator):
    """Lift a 4 cm cube by 10 cm with a Franka Panda, at 10 Hz. The physics, controller and reward are gym-hil's.

    Observation, a dict:
        state: float32 `[18]`. Seven joint angles, their velocities, the gripper's command from 0 (open) to 255, and
            the pinch point in metres.
        environment_state: float32 `[3]`, the cube's centre. Only without cameras.
        front, wrist: uint8 `[image_size, image_size, 3]`. Only with cameras.

    Action, `[4]`, clipped to its bounds: the move of the hand's target along x, y and z, ±1 in units of `STEP_SIZE`;
    then the change of the gripper's command, from 0 (open) through 1 (stay) to 2 (close).

    The reward is 1 on success, else 0. An episode terminates on success or once the cube is 5 cm outside `CUBE_PATCH`,
    and is truncated after `MAX_STEPS`. `info` always holds `success`, `cube_position` and `discrete_penalty`, which
    is `GRIPPER_PENALTY` on a step that closes an open gripper or opens a closed one, and is not part of the reward.

    Args:
        cameras: Observe images in place of the cube's position. Without them, only `render` needs OpenGL.
        image_size: The side of those images, in pixels.
        random_cube: Start the cube anywhere in `CUBE_PATCH`, rather than always under the hand.
        shadows: Light the scene as gym-hil does, for data that was recorded there. Drawing is four times slower.
        render_mode: "rgb_array", or None for a `render` that returns None.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 (Gymnasium's own declaration)
    camera_names = {"front": "front", "wrist": "handcam_rgb"}  # noqa: RUF012
    video_camera = "front"
    step_limit = MAX_STEPS
    view_width = 1.5

    def __init__(
        self,
        *,
        cameras: Annotated[bool, "observe images in place of the cube's position"] = False,
        image_size: int = 128,
        random_cube: Annotated[bool, "false starts it under the hand every time"] = True,
        shadows: Annotated[bool, "true looks like gym-hil's own frames, and is four times slower"] = False,
        render_mode: str | None = "rgb_array",
    ) -> None:
        super().__init__(
            state_size=18, environment_size=3, cameras=cameras, image_size=image_size, render_mode=render_mode
        )
        self._random_cube = check_flag("random_cube", random_cube)
        self.shadows = check_flag("shadows", shadows)
        tasks = import_extra("gym_hil.envs", "panda")
        wrappers = import_extra("gym_hil.wrappers.hil_wrappers", "panda")
        with _without_renderers():
            self._task = tasks.PandaPickCubeGymEnv()
        penalised = wrappers.GripperPenaltyWrapper(self._task, penalty=GRIPPER_PENALTY)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            self._env = wrappers.EEActionWrapper(penalised, dict.fromkeys("xyz", STEP_SIZE), use_gripper=True)
        self.action_space = self._env.action_space
        self.model, self.data = self._task.model, self._task.data
        self.model.vis.quality.offsamples, self.model.vis.quality.shadowsize = 4, 1024

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. The same seed and actions give the same episode, bit for bit, whatever ran before."""
        super().reset(seed=seed)
        self._env.reset()
        if self._random_cube:  # gym-hil would draw it from NumPy's global generator
            self.data.joint("block").qpos[:2] = self.np_random.uniform(*CUBE_PATCH)
            mujoco.mj_forward(self.model, self.data)
        self.steps = 0
        return self._observe(success=False, penalty=0.0)

    def step(self, action: np.ndarray) -> Step:
        """Run a tenth of a second. A misshapen or non-finite action raises `SchemaError` and changes nothing."""
        action, steps = self._accept(action)
        _, reward, terminated, _, outcome = self._env.step(action)
        observation, info = self._observe(success=bool(outcome["succeed"]), penalty=outcome["discrete_penalty"])
        return observation, float(reward), terminated, not terminated and steps >= MAX_STEPS, info

    def _observe(self, *, success: bool, penalty: float) -> tuple[Observation, dict[str, Any]]:
        cube = self.data.sensor("block_pos").data.astype(np.float32)
        info = {"success": success, "cube_position": cube, "discrete_penalty": penalty}
        return self._observation(self._task.get_robot_state(), cube), info


@contextlib.contextmanager
def _without_renderers() -> Iterator[None]:
    """gym-hil's constructor opens one even for state alone, which needs OpenGL and prints a traceback at exit."""
    before = vars(mujoco).copy()
    mujoco.Renderer = lambda *_, **__: types.SimpleNamespace(render=lambda: None)
    try:
        yield
    finally:
        del mujoco.Renderer  # MuJoCo has none where it could not load OpenGL
        vars(mujoco).update(before)
