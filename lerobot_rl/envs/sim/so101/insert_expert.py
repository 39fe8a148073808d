"""A scripted expert for the SO-101 insertion task."""

import numpy as np

from lerobot_rl.envs.sim.simulator import ramp
from lerobot_rl.robots.so101 import STEP_SIZE

_HOVER = 0.005  # metres of the peg's tip above the hole's mouth, while it is being lined up
_SPEED = 0.7  # short of the limit, which a policy that squashes its output could never quite reach
_GAIN = 0.35  # the share of the remaining distance that is added to the goal in one step; more overshoots
_PUSH = 0.35


def expert_action(state: np.ndarray, hole_position: np.ndarray, peg_position: np.ndarray) -> np.ndarray:
    """The float32 `[4]` action that leads from any state of `SO101Insert` to an inserted peg.

    It has no memory, so it can take over in the middle of an episode. It hovers until the peg is lined up and then
    pushes. If that lands on the rim, it rises again.
    """
    error = np.asarray(hole_position - peg_position, dtype=np.float64)
    aside, above = float(np.hypot(error[0], error[1])), -error[2]
    lined_up = ramp(aside, 0.003, 0.0012)
    inside = ramp(above, -0.001, -0.002) * ramp(aside, 0.008, 0.006)
    pushing = max(lined_up, inside)
    may_travel = max(ramp(above, -0.002, 0), ramp(aside, 0.008, 0.006))  # beside the block, it must rise first

    error[2] += _HOVER
    move = _GAIN * error / STEP_SIZE
    move[:2] *= may_travel / max(1.0, float(np.abs(move[:2]).max()) / _SPEED)
    move[2] = (1 - pushing) * move[2] + pushing * min(move[2], -_PUSH)
    return np.array([*move.clip(-_SPEED, _SPEED), 1], dtype=np.float32)
