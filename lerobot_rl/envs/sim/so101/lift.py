"""A simulated SO-101 arm that lifts a cube, as a plain Gymnasium env."""

from pathlib import Path
from typing import Annotated, Any

import mujoco
import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.rendering import Renderer
from lerobot_rl.envs.sim.simulator import Simulator
from lerobot_rl.envs.steps import Observation, Step
from lerobot_rl.robots.data_spec import arm_data_spec
from lerobot_rl.robots.kinematics import Kinematics
from lerobot_rl.robots.so101 import ELBOW_UP, GRIPPER_CLOSED, GRIPPER_OPEN, HAND_DOWN, STEP_SIZE, WORKSPACE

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


class SimulatedSO101(Simulator):
    """What the SO-101's tasks share: the cameras, the state's layout, and what an action means."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012 (Gymnasium's own declaration)
    data_spec = arm_data_spec("so101", FPS, by_tool=True, has_model=True)
    camera_names = {"front": "front", "wrist": "wrist"}  # noqa: RUF012
    video_camera = "video"
    step_limit = MAX_STEPS

    def __init__(self, model: mujoco.MjModel, *, cameras: bool, image_size: int, render_mode: str | None) -> None:
        super().__init__(
            state_size=9, environment_size=3, cameras=cameras, image_size=image_size, render_mode=render_mode
        )
        self.action_space = spaces.Box(-1.0, 1.0, (4,), np.float32)
        self._kinematics = Kinematics()
        self.model, self.data = model, mujoco.MjData(model)
        self._substeps = round(1 / (FPS * model.opt.timestep))

    def _moved(self, joints: np.ndarray, tool: np.ndarray, action: np.ndarray) -> np.ndarray:
        """The six servos' goals, for an action that starts from five `joints` and their `tool` point."""
        target = (tool + STEP_SIZE * action[:3]).clip(*WORKSPACE)
        turn = self._kinematics.inverse(target, joints, HAND_DOWN) - joints
        # Near full reach a move can be more than a servo makes in time. Slowing all alike keeps its direction.
        arm = joints + turn / max(1.0, np.abs(turn).max() / _MAX_TURN)
        return np.append(arm, GRIPPER_OPEN + (GRIPPER_CLOSED - GRIPPER_OPEN) * (action[3] + 1) / 2)

    def _open_renderer(self, *, video: bool) -> Renderer:
        """In an observation, shadows would cost more than all the rest of a step."""
        width, height = (320, 240) if video else (self._image_size, self._image_size)
        return Renderer(self.model, width=width, height=height, shadows=video)


class SO101Lift(SimulatedSO101):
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

    def __init__(
        self,
        *,
        cameras: Annotated[bool, "observe images in place of the cube's position"] = False,
        image_size: int = 64,
        render_mode: str | None = "rgb_array",
    ) -> None:
        model = mujoco.MjModel.from_xml_path(str(SCENE))
        super().__init__(model, cameras=cameras, image_size=image_size, render_mode=render_mode)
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
        self.data.ctrl[:] = self._moved(self._joints[:5], self._tool, action)
        mujoco.mj_step(self.model, self.data, nstep=self._substeps)
        mujoco.mj_forward(self.model, self.data)  # stepping leaves sites and contacts one substep behind the joints
        success = is_lifted(self.model, self.data)
        observation, info = self._observe(success=success)
        return observation, float(success), success, not success and steps >= MAX_STEPS, info

    def _observe(self, *, success: bool) -> tuple[Observation, dict[str, Any]]:
        info = {"success": success, "cube_position": self._cube.astype(np.float32)}
        return self._observation(np.concatenate([self._joints, self._tool]), self._cube), info


def is_lifted(model: mujoco.MjModel, data: mujoco.MjData) -> bool:
    return bool(data.joint("cube").qpos[2] >= CUBE_SIZE / 2 + LIFT_HEIGHT) and _is_held(model, data)


def _is_held(model: mujoco.MjModel, data: mujoco.MjData) -> bool:
    """Whether the cube is between the jaws and travels with them, which a flung or slipping one does not."""
    cube = model.body("cube").id
    pairs = model.geom_bodyid[data.contact.geom]
    touching = set(pairs[(pairs == cube).any(axis=1)].flat)
    if not {model.body("hand").id, model.body("jaw").id} <= touching:
        return False
    hand = np.empty(6)
    mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_SITE, model.site("tool").id, hand, 0)
    return bool(np.linalg.norm(data.joint("cube").qvel[:3] - hand[3:]) < _MAX_SLIP)
