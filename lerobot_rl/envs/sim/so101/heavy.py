"""The SO-101 with its weight, and with the friction and the play of its servos' gears."""

import mujoco
import numpy as np

from lerobot_rl.robots.servos import motor

GEARS, PLAY = slice(0, 12, 2), slice(1, 12, 2)  # in the state, where each of the six joints is followed by its play

_ROLL_STOPS = np.radians([-169, 169])  # as in public recordings
_HARD = {"solref": (0.01, 1), "solimp": (0.999, 0.9999, 0.001, 0.5, 2)}  # MuJoCo's soft defaults would creep


def heavy_model(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """Each link hangs from its servo's gears by a second hinge, which turns freely within the backlash."""
    spec.joint("wrist_roll").range = _ROLL_STOPS
    for actuator in spec.actuators:
        gears = spec.joint(actuator.name)
        gears.parent.gravcomp = 0
        gears.armature, gears.frictionloss = motor.STS3215_INERTIA, motor.STS3215_FRICTION
        gears.solref_friction, gears.solimp_friction = _HARD["solref"], _HARD["solimp"]
        play = gears.parent.add_joint(name=f"{actuator.name}_play", axis=gears.axis, armature=1e-3, damping=0.05)
        play.range = -motor.STS3215_BACKLASH / 2, motor.STS3215_BACKLASH / 2
        play.solref_limit, play.solimp_limit = _HARD["solref"], _HARD["solimp"]
        actuator.biasprm[2] = actuator.inheritrange = 0  # its damping is the motor's, and it may aim beyond a stop
    return spec.compile()


def set_drives(model: mujoco.MjModel, drives: list[motor.Drive]) -> None:
    """Give each servo of a heavy model its stiffness, its torque and its damping."""
    stiffness, most, damping = np.array(drives).T
    model.actuator_gainprm[:, 0], model.actuator_biasprm[:, 1] = stiffness, -stiffness
    model.actuator_forcerange[:] = np.column_stack([-most, most])
    model.dof_damping[GEARS] = motor.STS3215_VISCOSITY + damping
