"""What an arm's states and actions mean. The real arm and its simulator share this, so that a policy fits both."""

from collections.abc import Mapping, Sequence
from typing import Any

from lerobot_rl.robots.checked_driver import name_of
from lerobot_rl.robots.kinds import ARMS, arm_kind
from lerobot_rl.spec.data_spec import (
    DEGREES,
    METRES,
    OF_RANGE,
    OF_STEP,
    PERCENT,
    PERCENT_OPEN,
    RADIANS,
    DataSpec,
    bare_names,
)

STATE, ACTION = "observation.state", "action"
SIDES = ("left", "right")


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


def driver_data_spec(
    driver: Any, fps: float, state: list[str], actions: list[str], options: Mapping[str, Any]
) -> DataSpec:
    """`options` are its limits and its home. Only a driver of an SO or Koch arm says in which units it counts."""
    names = {STATE: state, ACTION: actions} if state else {ACTION: actions}
    units = units_of(driver)
    measures = {key: joint_units(each, units) for key, each in names.items() if units and are_joints(each)}
    env = {"control": "velocities" if options["velocities"] else "joints", "driver": dict(options)}
    return DataSpec(fps, name_of(driver), names, measures, env=env)


def units_of(device: Any) -> str | None:
    """Of one of LeRobot's robots or teleoperators, if its config says."""
    config = getattr(device, "config", None)
    parts = [config, *(getattr(config, f"{side}_arm_config", None) for side in SIDES)]
    said = {part.use_degrees for part in parts if hasattr(part, "use_degrees")}  # type: ignore[union-attr]
    return (DEGREES if said.pop() else PERCENT) if len(said) == 1 else None


def are_joints(names: Sequence[str]) -> bool:
    """Whether they are those of one of our arms, or of a pair of them."""
    joints = ARMS["so101"].joints
    of_pair = [f"{side}_{joint}" for side in SIDES for joint in joints]
    return sorted(bare_names(names)) in (sorted(joints), sorted(of_pair))


def usual_units(arm: str) -> str:
    """Those in which LeRobot drives that kind of arm unless told otherwise."""
    return PERCENT if arm == "koch" else DEGREES


def pair_name(arm: str) -> str:
    return "bi_koch_follower" if arm == "koch" else "bi_so_follower"


def is_of_pair(data_spec: DataSpec) -> bool:
    return bool(arm_of(data_spec)) and str(data_spec.robot).lower().startswith("bi_")


def arm_of(data_spec: DataSpec) -> str | None:
    """The kind of arm that a robot is, or has two of, if it is ours. LeRobot has one name for both SO arms."""
    name = (data_spec.robot or "").lower().removesuffix("_follower").removeprefix("bi_")
    return "so101" if name == "so" else name if name in ARMS else None


def joint_units(names: Sequence[str], units: str) -> list[str]:
    """The unit of each joint under LeRobot's `units`."""
    return [PERCENT_OPEN if "gripper" in name.lower() else units for name in names]
