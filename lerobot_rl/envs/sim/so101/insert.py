"""The emulator's heavy SO-101 putting a peg into a hole, as a plain Gymnasium env."""

from typing import Annotated, Any

import mujoco
import numpy as np

from lerobot_rl.envs.sim.so101.heavy import GEARS, PLAY, heavy_model, set_drives
from lerobot_rl.envs.sim.so101.lift import MAX_STEPS, SimulatedSO101
from lerobot_rl.envs.sim.so101.peg import PegAndHole, peg_scene
from lerobot_rl.envs.steps import Observation, Step
from lerobot_rl.robots.servos.motor import STS3215
from lerobot_rl.robots.so101 import ELBOW_UP, GRIPPER_CLOSED, HAND_DOWN

GOAL_START = np.array([[0.17, -0.03, 0.095], [0.23, 0.03, 0.11]])  # the tool comes to rest about 2 cm lower

_DRIVE = STS3215.drive(p_gain=16, duty_limit=STS3215.full_duty, volts=5.0)  # as LeRobot sets it, on the usual supply
_SETTLING_STEPS = 5
_SERVO_SUBSTEPS = 2  # of the physics, for each reading of the encoders
_ON_THE_PEG = 0.025  # about the gripper's angle when it is closed on the peg


class SO101Insert(SimulatedSO101):
    """Put a 16 mm peg, which is fixed in the hand, 12 mm into a 20 mm hole anywhere in a 7 × 10 cm patch, at 10 Hz.

    The arm sags, lags and has play. Each episode has another light, other colours and slightly moved cameras.

    Observations and actions are those of `SO101Lift`, with the hole's mouth as the `environment_state`. As on a real
    arm, a move starts from the last goal, since from the measured position the arm would sink at every step.

    The reward is 1, and the episode terminates, once the peg is in; otherwise it is 0. An episode is truncated after
    `MAX_STEPS`. `info` always holds `success` (bool), and `hole_position` and `peg_position` (float32 `[3]`).
    """

    def __init__(
        self,
        *,
        cameras: Annotated[bool, "observe images in place of the hole's position"] = False,
        image_size: int = 64,
        render_mode: str | None = "rgb_array",
    ) -> None:
        super().__init__(heavy_model(peg_scene()), cameras=cameras, image_size=image_size, render_mode=render_mode)
        set_drives(self.model, [_DRIVE] * self.model.nu)
        self._props = PegAndHole(self.model, self.data)
        self._goal = np.zeros(6)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. The same seed and actions give the same episode, bit for bit, whatever ran before."""
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self._props.arrange(self.np_random)
        arm = self._kinematics.inverse(self.np_random.uniform(*GOAL_START), ELBOW_UP, HAND_DOWN)
        self._goal = np.append(arm, GRIPPER_CLOSED)
        self.data.qpos[GEARS] = *arm, _ON_THE_PEG
        self._run(_SETTLING_STEPS)
        self.steps = 0
        return self._observe()

    def step(self, action: np.ndarray) -> Step:
        """Run a tenth of a second. A misshapen or non-finite action raises `SchemaError` and changes nothing."""
        action, steps = self._accept(action)
        self._goal = self._moved(self._goal[:5], self._kinematics.forward(self._goal[:5]), action)
        self._run(1)
        observation, info = self._observe()
        success = info["success"]
        return observation, float(success), success, not success and steps >= MAX_STEPS, info

    def _run(self, steps: int) -> None:
        for _ in range(steps * self._substeps // _SERVO_SUBSTEPS):
            self.data.ctrl[:] = self._goal - self.data.qpos[PLAY]  # a servo measures its link, beyond the play
            mujoco.mj_step(self.model, self.data, nstep=_SERVO_SUBSTEPS)
        mujoco.mj_forward(self.model, self.data)

    def _observe(self) -> tuple[Observation, dict[str, Any]]:
        joints = self.data.qpos[GEARS] + self.data.qpos[PLAY]
        positions = self._props.positions()
        state = np.concatenate([joints, self.data.site("tool").xpos])
        return self._observation(state, positions["hole_position"]), {"success": self._props.is_inserted(), **positions}
