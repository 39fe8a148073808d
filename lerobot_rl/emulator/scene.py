"""The scenes of the SO-101's tasks behind an emulator's servos, with an arm that has weight, friction and play."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from lerobot_rl.emulator.servo import VirtualServo
from lerobot_rl.envs.sim.so101.heavy import heavy_model, set_drives
from lerobot_rl.envs.sim.so101.lift import CUBE_PATCH, CUBE_SIZE, SCENE, SimulatedSO101, is_lifted
from lerobot_rl.envs.sim.so101.peg import PegAndHole, peg_scene
from lerobot_rl.robots.kinematics import Kinematics
from lerobot_rl.robots.so101 import ELBOW_UP, HAND_DOWN, WORKSPACE


class LiveScene(abc.ABC):
    """A `Mechanism`. If `ideal`, the arm is the simulator's: weightless, stiff, and still when it is limp.

    Attributes:
        limits: `[6, 2]`, the end stops.
        held: Whether a hand holds the arm where it is, for as long as it is limp.
    """

    camera_names = SimulatedSO101.camera_names

    def __init__(self, spec: mujoco.MjSpec, servos: Sequence[VirtualServo], ideal: bool) -> None:
        self._servos, self._ideal = servos, ideal
        self.held = False
        self._behind = 0.0  # seconds not yet simulated
        self.model = spec.compile() if ideal else heavy_model(spec)
        self.data = mujoco.MjData(self.model)
        # The arm's joints come first in the state, each followed by its play if it has any.
        stride = 1 if ideal else 2
        self._gears = slice(0, stride * self.model.nu, stride)
        self._arm = slice(0, stride * self.model.nu)
        self._play = np.zeros(self.model.nu) if ideal else self.data.qpos[self._arm][1::2]
        self.limits = self.model.jnt_range[self._gears]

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
                set_drives(self.model, [servo.drive() for servo in self._servos])
            mujoco.mj_step(self.model, self.data, nstep=int(substeps))

    @abc.abstractmethod
    def arrange(self, seed: int = 0) -> None:
        """Put the things on the table as they are at the start of an episode."""

    @abc.abstractmethod
    def report(self) -> dict[str, Any]:
        """What the task's simulator has in its `info`: positions, and a flag for what it would call a success."""


class LiftScene(LiveScene):
    def __init__(self, servos: Sequence[VirtualServo], ideal: bool) -> None:
        super().__init__(mujoco.MjSpec.from_file(str(SCENE)), servos, ideal)
        self.arrange()

    def arrange(self, seed: int = 0) -> None:
        cube = self.data.joint("cube")
        cube.qpos[:] = *np.random.default_rng(seed).uniform(*CUBE_PATCH), CUBE_SIZE / 2, 1, 0, 0, 0
        cube.qvel[:] = 0

    def report(self) -> dict[str, Any]:
        mujoco.mj_forward(self.model, self.data)
        return {"cube_position": self.data.joint("cube").qpos[:3].tolist(), "lifted": is_lifted(self.model, self.data)}


class InsertScene(LiveScene):
    def __init__(self, servos: Sequence[VirtualServo], ideal: bool) -> None:
        super().__init__(peg_scene(), servos, ideal)
        self._props = PegAndHole(self.model, self.data)
        self.arrange()

    def arrange(self, seed: int = 0) -> None:
        self._props.arrange(np.random.default_rng(seed))

    def report(self) -> dict[str, Any]:
        mujoco.mj_forward(self.model, self.data)
        positions = {name: position.tolist() for name, position in self._props.positions().items()}
        return positions | {"inserted": self._props.is_inserted()}


def workspace_tour() -> list[np.ndarray]:
    """Poses, `[6]` each, that put the tool in the corners of the task's workspace."""
    corners, kinematics = itertools.product(*WORKSPACE.T), Kinematics()
    return [np.append(kinematics.inverse(corner, ELBOW_UP, HAND_DOWN), 0) for corner in corners]
