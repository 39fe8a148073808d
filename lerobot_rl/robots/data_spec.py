"""What an arm's states and actions mean. The real arm and its simulator share this, so that a policy fits both."""

from collections.abc import Sequence

from lerobot_rl.robots.kinds import ARMS, arm_kind
from lerobot_rl.spec.data_spec import METRES, OF_RANGE, OF_STEP, PERCENT_OPEN, RADIANS, DataSpec

STATE, ACTION = "observation.state", "action"


def arm_data_spec(arm: str, fps: float, *, by_tool: bool, has_model: bool, units: str | None = None) -> DataSpec:
    """With `units`, both are the joints as LeRobot has them. Otherwise a model adds the end effector to the state."""
    joints = [f"{joint}.pos" for joint in arm_kind(arm).joints]
    names = {STATE: joints, ACTION: joints}
    measures = {STATE: [RADIANS] * len(joints), ACTION: [OF_RANGE] * len(joints)}
    if units:
        measures = dict.fromkeys(names, joint_units(joints, units))
    elif has_model:
        names[STATE] = [*joints, "tool.x", "tool.y", "tool.z"]
        measures[STATE] += [METRES] * 3
    if by_tool:
        names[ACTION] = ["tool.delta_x", "tool.delta_y", "tool.delta_z", "grip"]
        measures[ACTION] = [OF_STEP, OF_STEP, OF_STEP, OF_RANGE]
    return DataSpec(fps, f"{arm}_follower", names, measures, env={"control": "tool" if by_tool else "joints"})


def arm_of(data_spec: DataSpec) -> str | None:
    """The kind of arm that a robot is, if it is one of ours. LeRobot also has one name for both SO arms."""
    name = (data_spec.robot or "").lower().removesuffix("_follower")
    return "so101" if name == "so" else name if name in ARMS else None


def joint_units(names: Sequence[str], units: str) -> list[str]:
    """The unit of each joint under LeRobot's `units`."""
    return [PERCENT_OPEN if "gripper" in name.lower() else units for name in names]
