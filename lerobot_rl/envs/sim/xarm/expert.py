"""Scripted experts for the xArm. They have no memory and are continuous in their inputs, to be easy to clone."""

import numpy as np

from lerobot_rl.envs.sim.simulator import ramp

_REACH = 0.09  # metres that a full action moves the free hand
_SPEED = 0.6  # short of the limit, which a policy that squashes its output could never quite reach
_GAIN = 0.7  # the share of the remaining distance to cover in one step

_HOVER = 0.07  # above the cube's centre, which clears its top
_CARRY_HEIGHT = 0.8

# Distances from the centre of the cube that is pushed, and the length of one push.
_PUSH_HOVER = 0.055
_STAND_OFF = 0.08
_CONTACT = 0.047
_STROKE = 0.035


def lift_action(state: np.ndarray, cube_position: np.ndarray) -> np.ndarray:
    """The float32 `[4]` action that leads `XArmLift` to a lifted cube, and tries again after a missed grasp."""
    hand, gripper = np.asarray(state[:3], dtype=np.float64), float(state[3])
    error = cube_position - hand
    aside, above = float(np.hypot(error[0], error[1])), -error[2]

    # Each condition is a degree from 0 to 1.
    empty = ramp(gripper, 0.5, 0.65)
    around = ramp(aside, 0.04, 0.025) * ramp(above, 0.035, 0.015) * (1 - empty)
    holding = around * ramp(gripper, 0.04, 0.12)
    may_descend = ramp(aside, 0.04, 0.012) * max(around, ramp(gripper, 0.15, 0.05))
    may_travel = max(ramp(above, 0.035, 0.055), ramp(aside, 0.04, 0.025), ramp(aside, 0.1, 0.14))

    error[2] += _HOVER * (1 - may_descend)
    error[2] += holding * (_CARRY_HEIGHT - hand[2] - error[2])
    move = _GAIN * error / _REACH
    move[:2] *= (1 - holding) * may_travel / max(1.0, float(np.abs(move[:2]).max()) / _SPEED)
    move[2] = np.clip(move[2], -_SPEED, _SPEED)
    return np.array([*move, 0.8 * (2 * around - 1)], dtype=np.float32)


def push_action(state: np.ndarray, cube_position: np.ndarray, goal_position: np.ndarray) -> np.ndarray:
    """The float32 `[3]` action that gets behind the cube of `XArmPush`, over it if need be, and pushes it home."""
    hand, cube = np.asarray(state[:3], dtype=np.float64), np.asarray(cube_position, dtype=np.float64)
    remaining = float(np.linalg.norm(goal_position[:2] - cube[:2]))
    heading = (goal_position[:2] - cube[:2]) / max(remaining, 1e-6)
    offset, above = hand[:2] - cube[:2], hand[2] - cube[2]
    behind = -float(offset @ heading)
    astray = float(np.linalg.norm(offset + behind * heading))

    may_descend = ramp(behind, 0.01, 0.025) * ramp(astray, 0.055, 0.035)
    may_travel = max(may_descend, ramp(above, 0.025, 0.045), ramp(behind, 0.05, 0.065))
    pushing = may_descend * ramp(astray, 0.03, 0.008) * ramp(above, 0.03, 0.015)

    target = cube[:2] + heading * (pushing * (_STAND_OFF - _CONTACT + min(remaining, _STROKE)) - _STAND_OFF)
    move = np.append(target - hand[:2], _PUSH_HOVER * (1 - may_descend) - above) / _REACH
    move[:2] *= may_travel / max(1.0, float(np.abs(move[:2]).max()) / _SPEED)
    return (move.clip(-_SPEED, _SPEED) * ramp(remaining, 0.022, 0.035)).astype(np.float32)
