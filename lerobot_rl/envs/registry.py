"""Our own envs and teleoperators, by name."""

import pkgutil
from typing import Any, NamedTuple

from lerobot_rl.envs.rendering import choose_backend


class EnvSpec(NamedTuple):
    """Where an env and its expert are. They are imported late, because MuJoCo fixes its rendering backend on import."""

    env: str
    expert: str
    privileged: tuple[str, ...] = ("cube_position",)  # what the expert reads from `info`
    paces_itself: bool = False  # because it must wait between acting and sensing


OWN_ENVS = {
    "so101_lift": EnvSpec("sim.so101.lift:SO101Lift", "sim.so101.expert:expert_action"),
    "so101_insert": EnvSpec(
        "sim.so101.insert:SO101Insert", "sim.so101.insert_expert:expert_action", ("hole_position", "peg_position")
    ),
    "xarm_lift": EnvSpec("sim.xarm.tasks:XArmLift", "sim.xarm.expert:lift_action"),
    "xarm_push": EnvSpec("sim.xarm.tasks:XArmPush", "sim.xarm.expert:push_action", ("cube_position", "goal_position")),
    "panda_pick": EnvSpec("sim.panda.pick:PandaPick", "sim.panda.expert:expert_action"),
    "metaworld": EnvSpec("sim.metaworld:MetaWorld", "sim.metaworld:expert_action", ("scripted_action",)),
    "robot": EnvSpec("real.env:RobotEnv", "sim.so101.expert:expert_action", paces_itself=True),
}
TELEOPERATORS = {
    "keyboard": "teleop.devices:KeyboardTeleop",
    "gamepad": "teleop.devices:GamepadTeleop",
    "browser": "teleop.devices:BrowserTeleop",
    "leader": "teleop.leader:LeaderTeleop",
    "scripted": "teleop.scripted:ScriptedTeleop",
}


def load(place: str) -> Any:
    choose_backend()
    return pkgutil.resolve_name(f"lerobot_rl.envs.{place}")
