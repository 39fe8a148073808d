"""A scripted expert for the Panda's pick task."""

import numpy as np

from lerobot_rl.envs.sim.panda.pick import CLOSE, OPEN, STAY, STEP_SIZE
from lerobot_rl.envs.sim.simulator import ramp

_SHUT = 255  # the gripper's command when closed
_HOVER = 0.05  # above the cube's centre, which clears its top
_SPEED = 0.8  # short of the limit, which a policy that squashes its output could never quite reach
_GAIN = 0.3  # the share of the remaining distance to cover in one step; low, because the hand trails its target


def expert_action(state: np.ndarray, cube_position: np.ndarray) -> np.ndarray:
    """The float32 `[4]` action that leads from any state of `PandaPick` to a lifted cube.

    It has no memory, so it can take over in the middle of an episode and tries again after a missed grasp. Its gripper
    value is `STAY` unless the gripper has to change.

    Args:
        state: `[18]`, the observation's `state`.
        cube_position: `[3]`, from `info`.
    """
    closed = float(state[14]) / _SHUT
    error = cube_position - np.asarray(state[15:18], dtype=np.float64)
    aside, above = float(np.hypot(error[0], error[1])), -error[2]

    # A closed gripper is given more room, so that it does not let go of a cube that shifts in its grasp.
    around = (aside < 0.03 and above < 0.022) if closed > 0.5 else (aside < 0.012 and above < 0.01)
    gripper = (CLOSE if closed < 0.99 else STAY) if around else (OPEN if closed > 0.01 else STAY)
    if around and closed > 0.5:
        # The state does not say when the fingers have arrived, so the lift is slow until the cube comes along.
        return np.array([0, 0, _SPEED * (0.3 + 0.7 * ramp(cube_position[2], 0.021, 0.03)), gripper], dtype=np.float32)

    # Low down and beside the cube, the hand rises before it travels, or it would sweep the cube away.
    may_descend = ramp(aside, 0.04, 0.01) * (1 - closed)
    may_travel = max(ramp(above, 0.025, 0.04), ramp(aside, 0.025, 0.015), ramp(aside, 0.1, 0.13))
    error[2] += _HOVER * (1 - may_descend)
    move = _GAIN * error / STEP_SIZE
    move[:2] *= may_travel / max(1.0, float(np.abs(move[:2]).max()) / _SPEED)
    return np.array([*move.clip(-_SPEED, _SPEED), gripper], dtype=np.float32)
