"""The scene of `so101_lift` behind an emulator's servos, with an arm that has weight, friction and play."""

import itertools
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from lerobot_rl.emulator import motor
from lerobot_rl.emulator.servo import VirtualServo
from lerobot_rl.envs.sim.so101.lift import CUBE_PATCH, CUBE_SIZE, SCENE, SO101Lift
from lerobot_rl.robot.kinematics import Kinematics
from lerobot_rl.robot.so101 import ELBOW_UP, HAND_DOWN, WORKSPACE

_ROLL_STOPS = np.radians([-169, 169])  # as in public recordings
_HARD = {"solref": (0.01, 1), "solimp": (0.999, 0.9999, 0.001, 0.5, 2)}  # MuJoCo's soft defaults would creep


class LiveScene(SO101Lift):
    """A `Mechanism`. If `ideal`, the arm is the simulator's: weightless, stiff, and still when it is limp.

    Attributes:
        limits: `[6, 2]`, the end stops.
        held: Whether a hand holds the arm where it is, for as long as it is limp.
    """

    def __init__(self, servos: Sequence[VirtualServo], ideal: bool) -> None:
        super().__init__()
        self._servos, self._ideal = servos, ideal
        self.held = False
        self._behind = 0.0  # seconds not yet simulated
        names = [self.model.actuator(number).name for number in range(self.model.nu)]
        if not ideal:
            self.model = _heavy_model(names)
            self.data = mujoco.MjData(self.model)
            self._cube = self.data.joint("cube").qpos[:3]
        # The arm's joints come first in the state, each followed by its play if it has any.
        stride = 1 if ideal else 2
        self._gears = slice(0, stride * len(names), stride)
        self._arm = slice(0, stride * len(names))
        self._play = np.zeros(len(names)) if ideal else self.data.qpos[self._arm][1::2]
        self.limits = self.model.jnt_range[self._gears]
        self.place_cube()

    @property
    def angles(self) -> np.ndarray:
        """Of the links, which is what the encoders measure."""
        return self.data.qpos[self._gears] + self._play

    def pose(self, angles: np.ndarray) -> None:
        self.data.qpos[self._arm] = self.data.qvel[self._arm] = 0
        self.data.qpos[self._gears] = angles

    def advance(self, targets: Sequence[float | None], seconds: float) -> None:
        substeps, self._behind = divmod(self._behind + seconds + 1e-9, self.model.opt.timestep)
        if all(target is None for target in targets) and (self._ideal or self.held):
            self.data.qvel[self._arm] = 0
        elif substeps:
            goals = [now if to is None else to for now, to in zip(self.angles, targets, strict=True)]
            self.data.ctrl[:] = goals - self._play
            if not self._ideal:
                self._follow_registers()
            mujoco.mj_step(self.model, self.data, nstep=int(substeps))

    def place_cube(self, seed: int = 0) -> None:
        cube = self.data.joint("cube")
        cube.qpos[:] = *np.random.default_rng(seed).uniform(*CUBE_PATCH), CUBE_SIZE / 2, 1, 0, 0, 0
        cube.qvel[:] = 0

    def report(self) -> dict[str, Any]:
        """Where the cube is, and whether `so101_lift` would call that a success."""
        mujoco.mj_forward(self.model, self.data)
        return {"cube_position": self._cube.tolist(), "lifted": self._is_lifted()}

    def _follow_registers(self) -> None:
        stiffness, most, damping = np.array([servo.drive() for servo in self._servos]).T
        self.model.actuator_gainprm[:, 0], self.model.actuator_biasprm[:, 1] = stiffness, -stiffness
        self.model.actuator_forcerange[:] = np.column_stack([-most, most])
        self.model.dof_damping[self._gears] = motor.STS3215_VISCOSITY + damping


def _heavy_model(names: Sequence[str]) -> mujoco.MjModel:
    """Each link hangs from its servo's gears by a second hinge, which turns freely within the backlash."""
    spec = mujoco.MjSpec.from_file(str(SCENE))
    spec.joint("wrist_roll").range = _ROLL_STOPS
    for name in names:
        gears, actuator = spec.joint(name), spec.actuator(name)
        gears.parent.gravcomp = 0
        gears.armature, gears.frictionloss = motor.STS3215_INERTIA, motor.STS3215_FRICTION
        gears.solref_friction, gears.solimp_friction = _HARD["solref"], _HARD["solimp"]
        play = gears.parent.add_joint(name=f"{name}_play", axis=gears.axis, armature=1e-3, damping=0.05)
        play.range = -motor.STS3215_BACKLASH / 2, motor.STS3215_BACKLASH / 2
        play.solref_limit, play.solimp_limit = _HARD["solref"], _HARD["solimp"]
        actuator.biasprm[2] = actuator.inheritrange = 0  # its damping is the motor's, and it may aim beyond a stop
    return spec.compile()


def workspace_tour() -> list[np.ndarray]:
    """Poses, `[6]` each, that put the tool in the corners of the task's workspace."""
    corners, kinematics = itertools.product(*WORKSPACE.T), Kinematics()
    return [np.append(kinematics.inverse(corner, ELBOW_UP, HAND_DOWN), 0) for corner in corners]
