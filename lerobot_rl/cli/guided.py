"""The steps of a set-up in which somebody moves the limp arm by hand. On the emulator, its scripted hand does."""

import contextlib
from pathlib import Path

import numpy as np

from lerobot_rl.envs.rendering import choose_backend
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.calibration import write_calibration
from lerobot_rl.robots.emulator_client import EmulatorClient
from lerobot_rl.robots.homing import measure, store
from lerobot_rl.robots.kinds import ArmKind, arm_kind
from lerobot_rl.robots.options import ArmOptions
from lerobot_rl.robots.prompts import until_enter
from lerobot_rl.robots.servos.bus import Bus
from lerobot_rl.robots.servos.packets import TICKS
from lerobot_rl.robots.workspace import check_workspace

_ZERO_POSE = """\
Hold the arm in an L, pointing straight ahead of its base:
  the upper arm upright, and the forearm level;
  the hand level too, in line with the forearm;
  the wrist rolled so that the moving jaw (on a leader, the trigger) is on top.
"""
_EDGES = "Move it to every edge of the space that it needs, and to where its episodes start."


def open_bus(options: ArmOptions) -> Bus:
    kind = arm_kind(options.arm)
    return Bus(options.port, kind.protocol, baud_rate=options.baud_rate, names=kind.names, timeout=options.timeout)


def calibrate(options: ArmOptions, path: Path, *, leader: bool) -> None:
    """Measure the joints' ranges, and save them in the servos and at `path`."""
    kind = arm_kind(options.arm)
    with contextlib.ExitStack() as stack:
        bus = stack.enter_context(open_bus(options))
        bus.sync_read(kind.ids, "position")  # so that one error names every missing motor
        if hand := EmulatorClient.at(options.port):
            stack.callback(hand.close)
        centring = until_enter(_ZERO_POSE, hand.guide([np.zeros(len(kind.joints))]) if hand else None)
        sweeping = until_enter(_sweep_request(kind), hand.sweep() if hand else None)
        calibration = measure(bus, kind, centring, sweeping, leader=leader)
        write_calibration(path, calibration)
        store(bus, kind, calibration)
        if hand:
            hand.lay_down()
    for name, joint in calibration.items():
        print(f"  {name:<14}{(joint.range_max - joint.range_min) * 360 / TICKS:4.0f}°")
    print(f"Saved {path}")


def record_workspace(options: ArmOptions, model: str | None, tool: str) -> np.ndarray:
    """`[2, 3]`, the corners of the box in which the end effector was moved."""
    choose_backend()

    from lerobot_rl.emulator.scene import workspace_tour
    from lerobot_rl.robots.controller import arm_kinematics

    kinematics, port = arm_kinematics(options.arm, model, tool), options.port
    if kinematics is None:
        raise ConfigError(f"We have no model of the {options.arm} arm. Set `model` to its MJCF or URDF.")
    with contextlib.ExitStack() as stack:
        arm = Arm(port, options.arm, options.calibration, baud_rate=options.baud_rate, timeout=options.timeout)
        stack.enter_context(arm).release()
        if hand := EmulatorClient.at(port):
            stack.callback(hand.close)
        tour = workspace_tour()
        # Recording starts only here, or the box would take in the pose in which the arm rests.
        for _ in until_enter("Hold the gripper where the task takes place.", hand.guide(tour[:1]) if hand else None):
            pass
        moving = until_enter(_EDGES, hand.guide(tour) if hand else None)
        points = np.array([kinematics.forward(arm.read()[: len(kinematics.joint_names)]) for _ in moving])
        if hand:
            hand.lay_down()
    box = check_workspace([points.min(axis=0), points.max(axis=0)], "The workspace").round(4)
    for axis, (low, high) in zip("xyz", box.T, strict=True):
        print(f"  {axis} from {low:.3f} to {high:.3f} m")
    return box


def _sweep_request(kind: ArmKind) -> str:
    swept = ", ".join(joint for joint in kind.joints if joint not in kind.full_turn)
    request = f"Move each of these gently from one end stop to the other: {swept}.\n"
    if "wrist_roll" in kind.joints and "wrist_roll" not in kind.full_turn:
        request += "The wrist's roll has stops too, almost a whole turn apart. Mind its cable.\n"
    return request
