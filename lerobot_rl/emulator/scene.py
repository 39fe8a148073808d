"""The scene of `so101_lift`, running in real time behind an emulator's servos."""

import itertools
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from lerobot_rl.envs.sim.so101.lift import CUBE_PATCH, CUBE_SIZE, SO101Lift
from lerobot_rl.errors import ConfigError, suggestion
from lerobot_rl.robot.kinematics import Kinematics
from lerobot_rl.robot.so101 import ELBOW_UP, HAND_DOWN, WORKSPACE


class LiveScene(SO101Lift):
    """A `Mechanism`. A limp arm stays where it was left, as if a hand held it; a real one would sink."""

    def __init__(self, image_size: int) -> None:
        super().__init__(image_size=image_size)
        self.angles = self._joints
        self.limits = self.model.jnt_range[:6]
        self._behind = 0.0  # seconds not yet simulated
        self._still = mujoco.MjData(self.model)  # for drawing, which the physics does not wait for
        self._frames: dict[str, tuple[bytes, np.ndarray]] = {}
        self.place_cube(0)

    def advance(self, targets: Sequence[float | None], seconds: float) -> None:
        substeps, self._behind = divmod(self._behind + seconds, self.model.opt.timestep)
        if all(target is None for target in targets):
            self.data.qvel[:6] = 0
        elif substeps:
            self.data.ctrl[:] = [now if to is None else to for now, to in zip(self.angles, targets, strict=True)]
            mujoco.mj_step(self.model, self.data, nstep=int(substeps))

    def place_cube(self, seed: int) -> None:
        cube = self.data.joint("cube")
        cube.qpos[:] = *np.random.default_rng(seed).uniform(*CUBE_PATCH), CUBE_SIZE / 2, 1, 0, 0, 0
        cube.qvel[:] = 0

    def report(self) -> dict[str, Any]:
        """Where the cube is, and whether `so101_lift` would call that a success."""
        mujoco.mj_forward(self.model, self.data)
        return {"cube_position": self._cube.tolist(), "lifted": self._is_lifted()}

    def moment(self) -> np.ndarray:
        """Rounded, so that a scene at rest is not drawn again."""
        return self.data.qpos.round(4) + 0.0

    def photograph(self, camera: str, moment: np.ndarray) -> np.ndarray:
        if camera not in self.camera_names:
            raise ConfigError(f"The emulator has no camera '{camera}'. {suggestion(camera, self.camera_names)}")
        if camera not in self._frames or self._frames[camera][0] != moment.tobytes():
            self._still.qpos[:] = moment
            mujoco.mj_fwdPosition(self.model, self._still)
            self._frames[camera] = moment.tobytes(), self._renderer(video=False).render(self._still, camera)
        return self._frames[camera][1]


def workspace_tour() -> list[np.ndarray]:
    """Poses, `[6]` each, that put the tool in the corners of the task's workspace."""
    corners, kinematics = itertools.product(*WORKSPACE.T), Kinematics()
    return [np.append(kinematics.inverse(corner, ELBOW_UP, HAND_DOWN), 0) for corner in corners]
