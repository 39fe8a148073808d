"""The xArm of the simxarm datasets: gym-xarm's model files, driven as they were when the data was recorded."""

import importlib.util
from pathlib import Path

import mujoco
import numpy as np

from lerobot_rl.errors import ConfigError

# Lengths are in metres in the world's frame: x away from the arm's base, z up. Boxes are [low, high].
STEP_SIZE = 0.05
WORKSPACE = np.array([[1.25, 0.0, 0.2], [1.7, 0.6, 1.2]])
SUBSTEPS = 40  # of 2 ms

_WRIST_HEIGHT = 0.16  # of the welded body above the grasp point
_DOWN = (0.0, 1.0, 0.0, 0.0)
_SETTLING_SUBSTEPS = 200
# The weld's anchor, relative position, relative rotation and torque scale. The last is fitted: at MuJoCo's default
# of 1, the hand strays twice as far from the recorded episodes of xarm_lift_medium.
_WELD = (0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 2)


def scene_path(task: str) -> Path:
    """One of gym-xarm's scenes. The package is never imported, since its code needs an older MuJoCo than ours."""
    package = importlib.util.find_spec("gym_xarm")
    if package and package.origin and (path := Path(package.origin).parent / f"tasks/assets/{task}.xml").is_file():
        return path
    raise ConfigError(f"xarm_{task} needs gym-xarm's model files: pip install --no-deps gym-xarm==0.1.1")


class XArm:
    """An arm whose wrist is welded to a moving target, and a cube on a table.

    `hand` (the grasp point) and `cube` (its centre) are `[3]` views, which follow the simulation.
    """

    def __init__(self, task: str) -> None:
        self.model = mujoco.MjModel.from_xml_path(str(scene_path(task)))
        welds = self.model.eq_type == mujoco.mjtEq.mjEQ_WELD
        self.model.eq_data[welds] = 0  # MuJoCo 4 has one more entry, where 0 says that the pose is given
        self.model.eq_data[welds, : len(_WELD)] = _WELD
        self.data = mujoco.MjData(self.model)
        self.hand = self.data.site("grasp").xpos
        self.cube = self.data.joint("object_joint0").qpos[:3]
        self._wrist = self.data.body("link7").xpos
        self._knuckle = self.data.joint("right_outer_knuckle_joint").qpos

    def state(self) -> np.ndarray:
        """The grasp point, then the gripper's angle, from 0 (open) to 0.85 radians."""
        return np.concatenate([self.hand, self._knuckle])

    def place(self, hand: np.ndarray, cube: np.ndarray) -> None:
        """Forget everything, put the cube down, and let the open hand settle at a point."""
        mujoco.mj_resetData(self.model, self.data)
        self.cube[:] = cube
        self.data.mocap_quat[0] = _DOWN
        self._run(np.add(hand, (0, 0, _WRIST_HEIGHT)), _SETTLING_SUBSTEPS)

    def move(self, direction: np.ndarray, grip: float) -> None:
        """Pull the hand `STEP_SIZE` × `direction` from where it is, with the gripper's motors at `grip`, for 80 ms."""
        outward = np.where(direction > 0, self.hand > WORKSPACE[1], self.hand < WORKSPACE[0])
        self.data.ctrl[:] = grip
        self._run(self._wrist + STEP_SIZE * np.where(outward, 0, direction), SUBSTEPS)

    def _run(self, wrist: np.ndarray, substeps: int) -> None:
        self.data.mocap_pos[0] = wrist
        mujoco.mj_step(self.model, self.data, nstep=substeps)
        mujoco.mj_forward(self.model, self.data)  # stepping leaves bodies and sites one substep behind the joints
