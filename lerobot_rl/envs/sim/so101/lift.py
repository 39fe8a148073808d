"""A simulated SO-101 arm that lifts a cube, as a plain Gymnasium env."""

from pathlib import Path
from typing import Annotated, Any

import mujoco
import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.rendering import Renderer
from lerobot_rl.envs.sim.simulator import Simulator
from lerobot_rl.envs.steps import Observation, Step
from lerobot_rl.robot.description import arm_meaning
from lerobot_rl.robot.kinematics import Kinematics
from lerobot_rl.robot.so101 import ELBOW_UP, GRIPPER_CLOSED, GRIPPER_OPEN, HAND_DOWN, STEP_SIZE, WORKSPACE

SCENE = Path(__file__).with_name("lift.xml")
FPS = 10
MAX_STEPS = 100

# In metres in the base's frame, as `WORKSPACE` is.
TOOL_START = np.array([[0.17, -0.03, 0.08], [0.23, 0.03, 0.1]])
CUBE_PATCH = np.array([[0.14, -0.06], [0.26, 0.06]])
CUBE_SIZE = 0.03
LIFT_HEIGHT = 0.05

_MAX_TURN = 0.15  # radians a step
_MAX_SLIP = 0.05  # m/s between a held cube and the hand


class SO101Lift(Simulator):
    """Pinch a 3 cm cube that lies anywhere in a 12 × 12 cm patch, and lift it by 5 cm, at 10 Hz.

    Observation, a dict:
        state: float32 `[9]`, what the real arm can sense. The joints in radians (shoulder_pan, shoulder_lift,
            elbow_flex, wrist_flex, wrist_roll, gripper), then the tool point in metres.
        environment_state: float32 `[3]`, the cube's centre. Only without cameras.
        front, wrist: uint8 `[image_size, image_size, 3]`. Only with cameras.

    Action, `[4]`, clipped to ±1: the tool point's move along x, y and z in units of `STEP_SIZE`, kept inside
    `WORKSPACE`; then where the gripper should be, from -1 (open) to 1 (closed). A move starts from the measured
    position, so there is no hidden target. The hand keeps pointing down as far as its joints allow.

    The reward is 1, and the episode terminates, once the cube is `LIFT_HEIGHT` above its resting place, touches both
    jaws and is not slipping; otherwise it is 0. An episode is truncated after `MAX_STEPS`. `info` always holds
    `success` (bool) and `cube_position` (float32 `[3]`).

    Args:
        cameras: Observe images in place of the cube's position. Without them, only `render` needs OpenGL.
        image_size: The side of those images, in pixels.
        render_mode: "rgb_array", or None for a `render` that returns None.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012 (Gymnasium's own declaration)
    meaning = arm_meaning("so101", FPS, by_tool=True, has_model=True)
    camera_names = {"front": "front", "wrist": "wrist"}  # noqa: RUF012
    video_camera = "video"
    step_limit = MAX_STEPS

    def __init__(
        self,
        *,
        cameras: Annotated[bool, "observe images in place of the cube's position"] = False,
        image_size: int = 64,
        render_mode: str | None = "rgb_array",
    ) -> None:
        super().__init__(
            state_size=9, environment_size=3, cameras=cameras, image_size=image_size, render_mode=render_mode
        )
        self.action_space = spaces.Box(-1.0, 1.0, (4,), np.float32)
        self._kinematics = Kinematics()
        self.model = mujoco.MjModel.from_xml_path(str(SCENE))
        self.data = mujoco.MjData(self.model)
        self._substeps = round(1 / (FPS * self.model.opt.timestep))
        self._joints = self.data.qpos[:6]  # these three are views, which follow the simulation
        self._tool = self.data.site("tool").xpos
        self._cube = self.data.joint("cube").qpos[:3]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. The same seed and actions give the same episode, bit for bit, whatever ran before."""
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self._cube[:2] = self.np_random.uniform(*CUBE_PATCH)
        self._joints[:5] = self._kinematics.inverse(self.np_random.uniform(*TOOL_START), ELBOW_UP, HAND_DOWN)
        self._joints[5] = self.np_random.uniform(GRIPPER_CLOSED, GRIPPER_OPEN)
        self.data.ctrl[:] = self._joints
        mujoco.mj_forward(self.model, self.data)
        self.steps = 0
        return self._observe(success=False)

    def step(self, action: np.ndarray) -> Step:
        """Run a tenth of a second. A misshapen or non-finite action raises `SchemaError` and changes nothing."""
        action, steps = self._accept(action)
        target = (self._tool + STEP_SIZE * action[:3]).clip(*WORKSPACE)
        turn = self._kinematics.inverse(target, self._joints[:5], HAND_DOWN) - self._joints[:5]
        # Near full reach a move can be more than a servo makes in time. Slowing all alike keeps its direction.
        self.data.ctrl[:5] = self._joints[:5] + turn / max(1.0, np.abs(turn).max() / _MAX_TURN)
        self.data.ctrl[5] = GRIPPER_OPEN + (GRIPPER_CLOSED - GRIPPER_OPEN) * (action[3] + 1) / 2
        mujoco.mj_step(self.model, self.data, nstep=self._substeps)
        mujoco.mj_forward(self.model, self.data)  # stepping leaves sites and contacts one substep behind the joints
        success = self._is_lifted()
        observation, info = self._observe(success=success)
        return observation, float(success), success, not success and steps >= MAX_STEPS, info

    def _open_renderer(self, *, video: bool) -> Renderer:
        """In an observation, shadows would cost more than all the rest of a step."""
        width, height = (320, 240) if video else (self._image_size, self._image_size)
        return Renderer(self.model, width=width, height=height, shadows=video)

    def _observe(self, *, success: bool) -> tuple[Observation, dict[str, Any]]:
        info = {"success": success, "cube_position": self._cube.astype(np.float32)}
        return self._observation(np.concatenate([self._joints, self._tool]), self._cube), info

    def _is_lifted(self) -> bool:
        return bool(self._cube[2] >= CUBE_SIZE / 2 + LIFT_HEIGHT) and self._is_held()

    def _is_held(self) -> bool:
        """Whether the cube is between the jaws and travels with them, which a flung or slipping one does not."""
        model, data = self.model, self.data
        cube = model.body("cube").id
        pairs = model.geom_bodyid[data.contact.geom]
        touching = set(pairs[(pairs == cube).any(axis=1)].flat)
        if not {model.body("hand").id, model.body("jaw").id} <= touching:
            return False
        hand = np.empty(6)
        mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_SITE, model.site("tool").id, hand, 0)
        return bool(np.linalg.norm(data.joint("cube").qvel[:3] - hand[3:]) < _MAX_SLIP)
