"""What a LeRobotDataset's numbers mean, from its metadata and, where that is silent, from the numbers themselves."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.robots.data_spec import ACTION, STATE, are_joints, arm_of, joint_units
from lerobot_rl.robots.units import units_shown
from lerobot_rl.spec.data_spec import DEGREES_OR_PERCENT, PERCENT_OPEN, DataSpec

NOTES = "meta/lerobot_rl.json"
"""Where an export keeps the parts of its data spec for which LeRobot has no place."""
NOTES_FORMAT, NOTES_VERSION = "lerobot_rl meaning", 1

_FILES = 20  # that are searched for joints that move
_SLACK = 1.5  # a policy may be this much slower than the slowest demonstration


def describe(
    root: Path, info: Mapping[str, Any], lengths: Sequence[int], tables: Iterable[Mapping[str, Any]]
) -> DataSpec:
    """Under the dataset's own keys. `tables` are its files' states, and are read only for an arm."""
    features = {key: feature for key, feature in info["features"].items() if isinstance(feature, dict)}
    robot = info.get("robot_type")
    data_spec = DataSpec(
        robot=robot if isinstance(robot, str) else None,
        names={key: names for key, feature in features.items() if (names := _names_of(feature))},
        features={key: key for key in features},
    )
    if (root / NOTES).exists():
        durable.check_version(notes := durable.read_json(root / NOTES), NOTES_FORMAT, NOTES_VERSION, root / NOTES)
        noted = DataSpec.from_json(notes, root / NOTES)
        data_spec = data_spec.completed_by(noted)
        data_spec = dataclasses.replace(data_spec, robot=noted.robot or data_spec.robot)  # LeRobot's name says less
    joints = [key for key in (STATE, ACTION) if are_joints(data_spec.names.get(key, ()))]
    if data_spec.units or STATE not in joints or not lengths:
        return data_spec

    names = data_spec.names[STATE]
    states = _gather(tables, len(names))
    units = units_shown(states[:, np.array(joint_units(names, "")) != PERCENT_OPEN])
    env: dict[str, Any] = {}
    if (arm := arm_of(data_spec)) and ACTION in joints:
        env = {"id": "robot", "arm": arm, "control": "joints", "leader": True}
        env["max_steps"] = math.ceil(_SLACK * max(lengths))
        if units != DEGREES_OR_PERCENT:
            env["units"] = units
    return dataclasses.replace(
        data_spec, units={key: joint_units(data_spec.names[key], units) for key in joints}, env=env
    )


def _names_of(feature: Mapping[str, Any]) -> list[str] | None:
    """They come as a list, as a list in a list, as lists by group, or as each name's position."""
    names, shape = feature.get("names"), feature.get("shape")
    if isinstance(names, dict):
        by_position = all(isinstance(position, int) for position in names.values())
        names = sorted(names, key=names.__getitem__) if by_position else list(names.values())
    if not isinstance(names, list):
        return None
    flat = [name for group in names for name in (group if isinstance(group, list) else [group])]
    is_vector = shape in ([len(flat)], [str(len(flat))])
    return flat if is_vector and all(isinstance(name, str) for name in flat) else None


def _gather(tables: Iterable[Mapping[str, Any]], width: int) -> np.ndarray:
    """A table that is malformed is refused when it is imported."""
    states = (table.get(STATE) for table in itertools.islice(tables, _FILES))
    sound = [values for values in states if isinstance(values, np.ndarray) and values.shape[1:] == (width,)]
    return np.concatenate([np.zeros((0, width)), *sound])
