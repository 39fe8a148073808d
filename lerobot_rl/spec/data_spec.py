"""What the numbers in episodes mean. Equal shapes do not make two things fit; equal data specs do.

Every part may be unknown, and what is unknown conflicts with nothing.
"""

import dataclasses
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from lerobot_rl.errors import SchemaError

DEGREES = "degrees"
PERCENT = "percent"  # from -100 to 100, over a joint's calibrated range
DEGREES_OR_PERCENT = "degrees or percent"  # LeRobot's files do not say which
PERCENT_OPEN = "percent open"  # a gripper, from 0 to 100
RADIANS, METRES = "radians", "metres"
OF_RANGE = "±1 of the range"
OF_STEP = "±1 of a step"  # a move from where the end effector is

BOUNDS = {
    DEGREES: (-180.0, 180.0),
    PERCENT: (-100.0, 100.0),
    DEGREES_OR_PERCENT: (-180.0, 180.0),
    PERCENT_OPEN: (0.0, 100.0),
    OF_RANGE: (-1.0, 1.0),
    OF_STEP: (-1.0, 1.0),
}

_FAMILIES = {"so": "so", "so100": "so", "so101": "so", "koch": "koch"}
_FAMILIES |= {f"bi_{name}": f"bi_{family}" for name, family in _FAMILIES.items()}  # pairs
_IN_A_PART = re.compile(r"(^|\.)\d+(\.|$)")
_SAME_RATE = 0.005  # so that 29.97 is 30
_SAME_LIMIT = math.radians(2)  # calibrating an arm again moves its limits by less
_SAME_ZERO = math.radians(3)  # which is about a centimetre at the gripper


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """Each attribute is plain JSON, and an entry of a buffer's metadata.

    Attributes:
        robot: As LeRobot's `robot_type`, such as "so101_follower".
        names, units: For a dotted key, such as "observation.state", an entry for each dimension.
        cameras: For each name, the `size` of its stored frames, the `captured` size, and the `crop` of that if any.
        env: The `id` and those options of `make_env` that run the robot as the data was made; and `leader`, if
            a leader arm drove it. Its entry `driver` has the limits and the home by name, in the actions' units.
        joint_limits: The ends of each joint's calibrated range in radians, which turn one unit into another.
        joint_zeros: The angle of each joint's encoder at which its calibration has zero, in radians.
        render_fps: The rate at which a Gymnasium env is shown, if that is not its own. Data may give either.
        reference_returns: A random policy's and an expert's, which a normalised score has at 0 and at 100.
        any_calibration: Whether an arm's user accepts policies and data from other calibrations. It is never stored.
        features: The keys of a LeRobotDataset, by ours, where an export would spell them otherwise.
    """

    fps: float | None = None
    robot: str | None = None
    names: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    units: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    cameras: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    env: dict[str, Any] = dataclasses.field(default_factory=dict)
    joint_limits: list[list[float]] | None = None
    features: dict[str, str] = dataclasses.field(default_factory=dict)
    joint_zeros: list[float] | None = None
    render_fps: float | None = None
    reference_returns: list[float] | None = None
    any_calibration: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def from_json(cls, record: Mapping[str, Any], source: object = "The metadata") -> Self:
        """From a mapping that may hold other entries too."""
        given = {name: record[name] for name in _FORMS if record.get(name) is not None}
        for name, value in given.items():
            if not _FORMS[name](value):
                raise SchemaError(f"{source}: '{name}' cannot be {value!r:.100}. Correct that entry, or delete it.")
        if "units" in given:
            given["units"] = {key: list(map(_unit_named, units)) for key, units in given["units"].items()}
        return cls(**given)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value and name in _FORMS}

    @property
    def family(self) -> str | None:
        """Arms of one family have the same joints and geometry. None for a robot that we do not know."""
        return _FAMILIES.get((self.robot or "").lower().removesuffix("_follower"))

    def check_fits(self, other: "DataSpec", names: tuple[str, str], advice: str) -> None:
        """For what is to run together. Data from two calibrations may be mixed, so `conflict` allows that."""
        start = f"{names[0][:1].upper()}{names[0][1:]} does not fit {names[1]}"
        if conflict := self.conflict(other, names):
            raise SchemaError(f"{start}: {conflict}. {advice}")
        if recalibration := self.recalibration(other):
            raise SchemaError(f"{start}: {recalibration}.")

    def recalibration(self, other: "DataSpec") -> str | None:
        """A sentence on the joint whose same angle is another pose, or None. A gripper is not compared."""
        if self.any_calibration or other.any_calibration:
            return None
        shifts = []
        if self.joint_zeros and other.joint_zeros and len(self.joint_zeros) == len(other.joint_zeros):
            turns = np.subtract(self.joint_zeros, other.joint_zeros)
            shifts.append(np.abs((turns + math.pi) % math.tau - math.pi))
        if self.joint_limits and other.joint_limits and len(self.joint_limits) == len(other.joint_limits):
            shifts.append(np.abs(np.subtract(self.joint_limits, other.joint_limits)).max(1))
        if not shifts:
            return None
        largest = np.max(shifts, 0)
        largest[are_grippers(self.names.get("action", []), len(largest))] = 0
        if not (largest > _SAME_ZERO).any():
            return None
        joint = int(largest.argmax())
        names = bare_names(self.names.get("observation.state", []))
        name = names[joint] if joint < len(names) else f"joint {joint + 1}"
        return (
            f"the arm is calibrated otherwise, by {math.degrees(largest[joint]):.0f}° at {name}. Put the earlier "
            "calibration back with `lerobot-rl calibrate restore=true`; or, if this is another arm whose zeros are the "
            "same poses, give the env any_calibration=true"
        )

    def radians_per_unit(self, key: str) -> np.ndarray | None:
        """For each entry of a dotted key, NaN unless it is a joint's angle. None if the units are not known.

        Where a unit is a share of a range that is not known, that is taken to be a whole turn.
        """
        if not (units := self.units.get(key)):
            return None
        spans = [abs(high - low) for low, high in self.joint_limits or ()]
        scales = []
        for joint, unit in enumerate(units):
            span = spans[joint] if joint < len(spans) else math.tau
            in_radians = {RADIANS: 1.0, DEGREES: math.radians(1), PERCENT: span / 200}
            in_radians[DEGREES_OR_PERCENT] = max(in_radians[DEGREES], in_radians[PERCENT])
            if joint < len(units) - 1:  # the last is the gripper
                in_radians[OF_RANGE] = span / 2
            scales.append(in_radians.get(unit, math.nan))
        return np.array(scales)

    def conflict(self, other: "DataSpec", names: tuple[str, str]) -> str | None:
        """A sentence on the first thing about which both say something different, or None."""
        for what, here, there in _differences(self, other):
            return f"{what} {here} in {names[0]} but {there} in {names[1]}"
        return None

    def shares_units_with(self, other: "DataSpec") -> bool:
        """Whether both know the action's units. If not, only the size of the actions can show a conflict."""
        return all("action" in each.units for each in (self, other))

    def completed_by(self, other: "DataSpec") -> "DataSpec":
        """For two descriptions of one thing: all that this says, and what only `other` knows."""
        told = {key: units for key, units in self.units.items() if DEGREES_OR_PERCENT not in units}
        known = DataSpec(**(other.to_json() | self.to_json()), any_calibration=self.any_calibration)
        units, cameras = self.units | other.units | told, other.cameras | self.cameras
        return dataclasses.replace(known, names=other.names | self.names, units=units, cameras=cameras)

    def shared_with(self, other: "DataSpec") -> "DataSpec":
        """For two sets of episodes that do not conflict: what holds for all of them."""
        units = {
            key: [a if a == b else DEGREES_OR_PERCENT for a, b in zip(ours, other.units[key], strict=True)]
            for key, ours in self.units.items()
            if len(ours) == len(other.units.get(key, ()))
        }
        return DataSpec(
            self.fps or other.fps,
            self.robot if self.robot == other.robot or (self.family and other.family) else None,
            {key: names for key, names in self.names.items() if key in other.names},
            units,
            {name: camera for name, camera in self.cameras.items() if camera == other.cameras.get(name)},
            _shared_options(self.env, other.env),
            self.joint_limits if _are_close(self.joint_limits, other.joint_limits) else None,
            {key: name for key, name in self.features.items() if name == other.features.get(key)},
            self.joint_zeros if other.joint_zeros and not self.recalibration(other) else None,
            self.render_fps or other.render_fps,
            self.reference_returns if self.reference_returns == other.reference_returns else None,
        )

    def uncalibrated(self) -> "DataSpec":
        return dataclasses.replace(self, joint_limits=None, joint_zeros=None)

    def without(self, keys: Sequence[str]) -> "DataSpec":
        """Once these dotted keys hold something else, such as a transform's output."""
        names, units = ({k: v for k, v in part.items() if k not in keys} for part in (self.names, self.units))
        cameras = {name: camera for name, camera in self.cameras.items() if f"observation.{name}" not in keys}
        env = {} if "action" in keys else self.env
        return dataclasses.replace(self, names=names, units=units, cameras=cameras, env=env)

    def framed(self, boxes: Mapping[str, Sequence[int] | None], size: Sequence[int] | None) -> "DataSpec":
        """Once each camera's frames are cut to its box, if it has one, and then resized."""
        cameras = {name: framed_camera(camera, boxes.get(name), size) for name, camera in self.cameras.items()}
        return dataclasses.replace(self, cameras=cameras)


def framed_camera(camera: Mapping[str, Any], box: Sequence[int] | None, size: Sequence[int] | None) -> dict[str, Any]:
    """A crop is kept in the pixels that the camera captured, however often the frames were cut and resized."""
    whole, crop = [0, 0, *camera["captured"]], _box_of(camera)
    if box:
        scale = np.divide(crop[2:], camera["size"])
        crop = np.rint([*(crop[:2] + scale * box[:2]), *(scale * box[2:])]).astype(int).tolist()
    size = size or (box[2:] if box else camera["size"])
    return {"size": list(size), "captured": camera["captured"], "crop": None if crop == whole else crop}


def is_rate(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def same_rate(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_SAME_RATE)


def bare_names(names: Sequence[str]) -> list[str]:
    """In one spelling: "Wrist_Roll.pos" is "wrist_roll"."""
    return [name.strip().lower().removesuffix(".pos") for name in names]


def are_grippers(names: Sequence[str], count: int) -> np.ndarray:
    """For each of `count` joints: those that are named so, or else the last."""
    named = np.array(["gripper" in name.lower() for name in names], bool)
    return named if len(named) == count and named.any() else np.arange(count) == count - 1


def units_in_words(units: Sequence[str]) -> str:
    return " and ".join(dict.fromkeys(units))


def _differences(ours: DataSpec, theirs: DataSpec) -> Iterator[tuple[str, str, str]]:
    if ours.family and theirs.family and ours.family != theirs.family:
        yield "the robot is", str(ours.robot), str(theirs.robot)
    rates = ([rate for rate in (each.fps, each.render_fps) if rate] for each in (ours, theirs))
    if ours.fps and theirs.fps and not any(itertools.starmap(same_rate, itertools.product(*rates))):
        yield "the rate is", f"{ours.fps:g} fps", f"{theirs.fps:g} fps"
    controls = ours.env.get("control"), theirs.env.get("control")
    if all(controls) and controls[0] != controls[1]:
        yield "the actions are for", f"control={controls[0]}", f"control={controls[1]}"
    for key in sorted(ours.names.keys() & theirs.names.keys()):
        here, there = bare_names(ours.names[key]), bare_names(theirs.names[key])
        if len(here) == len(there) and _names_differ(here, there):
            is_order = sorted(_undotted(here)) == sorted(_undotted(there))
            what = f"the order of '{key}' is" if is_order else f"the names in '{key}' are"
            yield what, f"[{', '.join(here):.200}]", f"[{', '.join(there):.200}]"
    for key in sorted(ours.units.keys() & theirs.units.keys()):
        if not all(map(_may_be_equal, ours.units[key], theirs.units[key])):
            yield f"the units of '{key}' are", units_in_words(ours.units[key]), units_in_words(theirs.units[key])
    for name in sorted(ours.cameras.keys() & theirs.cameras.keys()):
        if _crops_differ(ours.cameras[name], theirs.cameras[name]):
            yield f"the crop of '{name}' is", _crop_in_words(ours.cameras[name]), _crop_in_words(theirs.cameras[name])


def _names_differ(here: Sequence[str], there: Sequence[str]) -> bool:
    """Those of parts, such as "arm.0", say nothing against those of single joints, but for the names that both have."""
    ours, theirs = _undotted(here), _undotted(there)
    if sorted(ours) == sorted(theirs):
        return ours != theirs
    if _count_places(here) or _count_places(there):
        return False
    if any(map(_IN_A_PART.search, here)) == any(map(_IN_A_PART.search, there)):
        return True
    return any(name != other and name in theirs for name, other in zip(ours, theirs, strict=True))


def _undotted(names: Sequence[str]) -> list[str]:
    """A table's "arm_0" is an env's "arm.0"."""
    return [name.replace(".", "_") for name in names]


def _count_places(names: Sequence[str]) -> bool:
    """Whether names such as "state_1" to "state_6" only number the dimensions, and so say nothing of them."""
    numbers = [re.findall(r"\d+", name) for name in names]
    if len({re.sub(r"\d+", "", name) for name in names}) > 1 or not all(numbers):
        return False
    return all(int(first[-1]) < int(second[-1]) for first, second in itertools.pairwise(numbers))


def _may_be_equal(first: str, second: str) -> bool:
    return first == second or {first, second} in ({DEGREES_OR_PERCENT, DEGREES}, {DEGREES_OR_PERCENT, PERCENT})


def _crops_differ(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    if first["captured"] == second["captured"]:
        return _box_of(first) != _box_of(second)
    # Whole frames of another size may have been cropped before they came to us.
    return bool(first.get("crop") and second.get("crop"))


def _box_of(camera: Mapping[str, Any]) -> list[int]:
    return camera.get("crop") or [0, 0, *camera["captured"]]


def _crop_in_words(camera: Mapping[str, Any]) -> str:
    return f"{camera.get('crop') or 'all'} of {'×'.join(map(str, camera['captured']))}"


def _shared_options(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """The first's options, with room for the longer episodes."""
    if not theirs or ours.get("id") != theirs.get("id"):
        return {}
    shared = {name: value for name, value in ours.items() if name != "units" or name in theirs}
    if "max_steps" in ours and "max_steps" in theirs:
        shared["max_steps"] = max(ours["max_steps"], theirs["max_steps"])
    return shared


def _are_close(first: list[list[float]] | None, second: list[list[float]] | None) -> bool:
    if not first or not second or len(first) != len(second):
        return False
    return all(math.dist(ours, theirs) < _SAME_LIMIT for ours, theirs in zip(first, second, strict=True))


def _is_list(value: Any, kind: Any, length: int | None = None) -> bool:
    return isinstance(value, list) and length in (None, len(value)) and all(isinstance(v, kind) for v in value)


def _is_camera(value: Any) -> bool:
    if not isinstance(value, dict) or not _is_list(value.get("size"), int, 2):
        return False
    return _is_list(value.get("captured"), int, 2) and _is_list(value.get("crop") or [0] * 4, int, 4)


def _mapping_of(check: Any) -> Any:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _unit_named(text: str) -> str:
    """One of ours, however it was typed. Any other is the user's own, in which case may matter."""
    plain = unicodedata.normalize("NFKC", text).strip(" .").lower()
    return plain if plain in (*BOUNDS, RADIANS, METRES) else text


_FORMS = {
    "fps": is_rate,
    "reference_returns": lambda value: _is_list(value, int | float, 2) and value[0] < value[1],
    "render_fps": is_rate,
    "robot": lambda value: isinstance(value, str),
    "names": _mapping_of(lambda names: _is_list(names, str)),
    "units": _mapping_of(lambda units: _is_list(units, str)),
    "cameras": _mapping_of(_is_camera),
    "env": lambda value: isinstance(value, dict) and isinstance(value.get("max_steps", 0), int),
    "joint_limits": lambda value: isinstance(value, list) and all(_is_list(pair, int | float, 2) for pair in value),
    "joint_zeros": lambda value: _is_list(value, int | float),
    "features": _mapping_of(lambda name: isinstance(name, str)),
}
