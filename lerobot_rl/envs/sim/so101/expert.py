"""A scripted expert for the SO-101 lift task."""

import numpy as np

from lerobot_rl.envs.sim.simulator import ramp
from lerobot_rl.envs.sim.so101.lift import CUBE_SIZE
from lerobot_rl.robots.so101 import GRIPPER_OPEN, STEP_SIZE

# The hand's shape, from so101.xml.
_FIXED_FINGER = 0.02  # metres from the tool point along +y to that finger's face
_JAW_LENGTH = 0.078
_PINCH = 0.21  # the gripper's angle when it holds the cube

_GRASP_DEPTH = 0.008  # of the tool point below the cube's centre
_HOVER = 0.04  # above the grasp, which clears the cube's top
_SPEED = 0.7  # short of the limit, which a policy that squashes its output could never quite reach
_GAIN = 0.5  # the share of the remaining distance to cover in one step


def expert_action(state: np.ndarray, cube_position: np.ndarray) -> np.ndarray:
    """The float32 `[4]` action that leads from any state of `SO101Lift` to a lifted cube.

    It has no memory and no phases, so it can take over in the middle of an episode and tries again after a missed
    grasp. It is continuous in its inputs, so a small network can clone it. A cube that was pushed out of the
    workspace is beyond it.

    Args:
        state: `[9]`, the observation's `state`.
        cube_position: `[3]`, from `info`.
    """
    gripper, tool = float(state[5]), np.asarray(state[6:9], dtype=np.float64)

    # Aiming the middle of the opening at the cube leaves equal room on both sides, and closes in as the jaw does.
    opening = CUBE_SIZE + _JAW_LENGTH * np.sin(np.clip(gripper, _PINCH, GRIPPER_OPEN) - _PINCH)
    error = cube_position - tool - (0.0, _FIXED_FINGER - opening / 2, _GRASP_DEPTH)
    aside, above = float(np.hypot(error[0], error[1])), -error[2]

    # Each condition is a degree from 0 to 1. Low down and beside the cube, the hand rises before it travels, or it
    # would sweep the cube away.
    empty = ramp(gripper, _PINCH - 0.06, _PINCH - 0.12)
    around = ramp(aside, 0.018, 0.012) * ramp(above, 0.018, 0.008) * (1 - empty)
    holding = around * ramp(gripper, _PINCH + 0.3, _PINCH + 0.2)  # wide enough for a cube caught by its corners
    fits = max(around, ramp(gripper, 0.35, 0.55))
    may_descend = ramp(aside, 0.03, 0.006) * fits
    may_travel = max(ramp(above, 0.015, 0.029), ramp(aside, 0.02, 0.012), ramp(aside, 0.06, 0.08))

    # Until the jaw is seen to have stopped on the cube, or the cube to have come along, the lift is only a try.
    sure = max(ramp(gripper, _PINCH + 0.15, _PINCH + 0.03), ramp(cube_position[2] - CUBE_SIZE / 2, 0.002, 0.01))
    lift = _SPEED * (0.3 + 0.7 * sure)

    error[2] += _HOVER * (1 - may_descend)
    move = _GAIN * error / STEP_SIZE
    move[:2] *= may_travel / max(1.0, float(np.abs(move[:2]).max()) / _SPEED)
    move[2] = (1 - holding) * np.clip(move[2], -_SPEED, _SPEED) + holding * lift
    return np.array([*move, 2 * around - 1], dtype=np.float32)
