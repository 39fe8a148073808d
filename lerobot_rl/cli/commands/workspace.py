"""Record the box in which the gripper may move, by moving it there by hand. Torque stays off.

lerobot-rl workspace port=/dev/ttyACM0 path=workspace.json
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.envs.rendering import choose_backend
from lerobot_rl.errors import ConfigError
from lerobot_rl.robot.arm import Arm
from lerobot_rl.robot.emulator_client import EmulatorClient
from lerobot_rl.robot.options import ArmOptions, Model, Tool
from lerobot_rl.robot.prompts import until_enter
from lerobot_rl.robot.workspace import write_workspace


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(ArmOptions):
    path: str = "workspace.json"
    overwrite: bool = False
    model: Model = None
    tool: Tool = "tool"


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    port, path = options.port, Path(options.path).expanduser()
    if path.exists() and not options.overwrite:
        raise ConfigError(f"{path} exists. Pass another path, or overwrite=true.")
    choose_backend()

    from lerobot_rl.emulator.scene import workspace_tour
    from lerobot_rl.envs.real.controller import arm_kinematics

    kinematics = arm_kinematics(options.arm, options.model, options.tool)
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
        moving = until_enter("Move it to every edge of the space that it needs.", hand.guide(tour) if hand else None)
        points = np.array([kinematics.forward(arm.read()[: len(kinematics.joint_names)]) for _ in moving])
        if hand:
            hand.lay_down()
    box = np.array([points.min(axis=0), points.max(axis=0)])
    write_workspace(path, box)
    for axis, (low, high) in zip("xyz", box.T, strict=True):
        print(f"  {axis} from {low:.3f} to {high:.3f} m")
    print(f"Saved. Use it with env.workspace={path}")
