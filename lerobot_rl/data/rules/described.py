"""What a source says of itself, under our keys and after the import's options."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import FileColumn
from lerobot_rl.data.rules.images import crop_of
from lerobot_rl.data.rules.table import Table
from lerobot_rl.errors import DatasetError
from lerobot_rl.robots.data_spec import ACTION, STATE, joint_units
from lerobot_rl.robots.units import JointUnits
from lerobot_rl.spec import episode
from lerobot_rl.spec.data_spec import (
    DEGREES,
    DEGREES_OR_PERCENT,
    OF_RANGE,
    PERCENT,
    DataSpec,
    framed_camera,
    units_in_words,
)
from lerobot_rl.spec.episode import Columns, Field

Changes = list[tuple[str, Callable[[np.ndarray], np.ndarray]]]
"""What is done to columns, by dotted key and in order."""


def table_data_spec(table: Table, columns: Columns, fps: float | None, options: ImportOptions) -> DataSpec:
    """`columns` are some of the table's steps, as they are imported."""
    said = table.recording.data_spec or DataSpec()
    sources: dict[episode.Key, FileColumn] = {
        ("observation", name): source for name, source in table.observations.items()
    }
    sources |= {episode.ACTION: table.roles["action"], **table.extras}
    names, units, cameras, features = {}, {}, {}, {}
    for key, source in sources.items():
        ours, field = episode.key_name(key), Field.of(columns[key])
        if (spelling := said.features.get(source.name, "")) not in ("", lerobot_key(key, field)) and not options.keys:
            features[ours] = spelling
        if field.is_image and (camera := _camera(said, key[-1], source, field, options)):
            cameras[key[-1]] = camera
        if field.shape == (len(said.names.get(source.name, ())),):
            names[ours] = said.names[source.name]
        if field.shape == (len(said.units.get(source.name, ())),):
            units[ours] = said.units[source.name]
    if columns[episode.ACTION].shape[1:] == (len(table.action_names),):
        names.setdefault(ACTION, table.action_names)
    parts = table.roles["action"].name.split(" + ")
    action_is_its_own = parts in ([ACTION], ["actions"]) or (
        not options.keys and all(part.startswith("actions.") for part in parts)  # as Minari has a Dict or a Tuple
    )
    env = said.env if action_is_its_own and not table.action_is_next_state else {}
    found = {"names": names, "units": units, "cameras": cameras, "env": env, "features": features}
    return dataclasses.replace(said, fps=fps, render_fps=None, **found)  # type: ignore[arg-type]


def lerobot_key(key: episode.Key, field: Field) -> str:
    """As LeRobot usually spells one of our keys."""
    return f"observation.images.{key[-1]}" if field.is_image and episode.is_observation(key) else episode.key_name(key)


def in_units(
    data_spec: DataSpec, units: str, action_shape: tuple[int, ...], report: Report
) -> tuple[DataSpec, Changes]:
    """Joints whose unit is not known are said to be in `units`. Those of our own recordings are converted to it."""
    known = set(data_spec.units.get(ACTION, ())) | set(data_spec.units.get(STATE, ()))
    env = data_spec.env | {"units": units} if data_spec.env else {}
    if not known or known & {units, DEGREES_OR_PERCENT}:
        if len(action_shape) != 1:
            raise DatasetError("its actions are not the positions of joints, so units= does not apply.")
        unnamed = [*[""] * (action_shape[0] - 1), "gripper"]
        keys = data_spec.units or (STATE, ACTION)
        told = {key: joint_units(data_spec.names.get(key, unnamed), units) for key in keys if key in (STATE, ACTION)}
        return dataclasses.replace(data_spec, units=data_spec.units | told, env=env), []
    if not data_spec.joint_limits or data_spec.env.get("control") != "joints" or STATE not in data_spec.names:
        said = units_in_words(data_spec.units.get(ACTION) or data_spec.units[STATE])
        raise DatasetError(
            f"its units are {said}, not {units}. Only a recording of ours with control=joints has the calibration "
            "to convert them. Leave units= out."
        )

    ends = np.array(data_spec.joint_limits)
    joints = data_spec.names[ACTION]
    wanted = JointUnits(units, ends, joints)
    own = next((JointUnits(each, ends, joints) for each in (DEGREES, PERCENT) if each in known), None)

    def convert_state(values: np.ndarray) -> np.ndarray:
        return wanted.from_radians(own.to_radians(values) if own else values[..., : len(joints)]).astype(np.float32)

    def convert_action(values: np.ndarray) -> np.ndarray:
        return wanted.from_action(values.clip(-1, 1)).astype(np.float32) if OF_RANGE in known else convert_state(values)

    if "home" in env:
        env["home"] = convert_state(np.array(env["home"])).tolist()
    report.count(f"sources whose joints were converted to {units}, which leaves the end effector out of the state")
    names, told = dict.fromkeys((STATE, ACTION), joints), dict.fromkeys((STATE, ACTION), joint_units(joints, units))
    converted = dataclasses.replace(data_spec, names=data_spec.names | names, units=data_spec.units | told, env=env)
    return converted, [(STATE, convert_state), (ACTION, convert_action)]


def _camera(said: DataSpec, name: str, source: FileColumn, field: Field, options: ImportOptions) -> dict[str, Any]:
    """Empty where nothing is known of how the frames were cut."""
    own = list(source.standard_field(name).shape[1:])
    box = crop_of(options, name)
    camera = said.cameras.get(source.name.rpartition(".")[2])
    if camera is None and (box or source.name in said.features):
        camera = {"captured": own}
    return framed_camera(camera | {"size": own}, box, field.shape[1:]) if camera else {}
