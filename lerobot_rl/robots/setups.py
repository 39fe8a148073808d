"""A robot's set-up, saved under a name: how it is reached, its limits, its cameras and its leader.

It is a YAML file in `lerobot_rl/robots` under `XDG_CONFIG_HOME`, or anywhere if it is named by its path. `_LAYOUT` has
its keys, of which it needs only `port`, or `left` and `right`, or `lerobot`. A relative path starts from its folder.
Saving it drops a person's comments. A file with a pair, `limits` or anything of LeRobot's is version 2.
"""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import yaml

from lerobot_rl import durable
from lerobot_rl.config.yaml_file import NULL, parse_mapping
from lerobot_rl.errors import ConfigError, LeRobotRLError, check_known, spelled, suggestion
from lerobot_rl.robots.data_spec import SIDES
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.workspace import check_workspace

PER_CAMERA = ("cameras", "capture", "crop")
OF_ONE_ARM = (
    *("port", "arm", "calibration", "model", "tool", "workspace", "limits"),
    *("max_speed", "reset_speed", "p_gain", "max_temperature", "baud_rate", "timeout"),
)
"""What each arm of a pair has of its own."""

_FORMAT, _VERSION = "lerobot_rl.robot", 2
_SUFFIXES = (".yaml", ".yml")
_HEADING = "# An arm's set-up, which may be edited. `lerobot-rl record env=robot --help` explains the options.\n"
_ANY_NAME = "*"
_FREE = "as YAML reads it"  # for LeRobot's own options
_BY_NAME = (*PER_CAMERA, *SIDES, "lerobot", "limits", "max_speed")
# What each key holds. A list stands for any number of its one item, and `float` takes whole numbers too. A tuple has
# the layouts of a single value and of indented lines.
_LEADER = {"port": str, "arm": str, "calibration": str, "timeout": float}
_SPEED = float, {_ANY_NAME: float}
_ARM = {
    **_LEADER,
    "cameras": {_ANY_NAME: (str, _FREE)},
    "capture": {_ANY_NAME: {"size": [int], "fps": float, "format": str}},
    "crop": {_ANY_NAME: [int]},
    "workspace": {"low": [float], "high": [float]},
    "limits": {_ANY_NAME: [float]},
    "leader": _LEADER | dict.fromkeys(SIDES, _LEADER) | {"lerobot": _FREE},
    **dict.fromkeys(("model", "tool"), str),
    **dict.fromkeys(("baud_rate", "p_gain"), int),
    **dict.fromkeys(("max_speed", "reset_speed"), _SPEED),
    **dict.fromkeys(("reset_pause", "max_temperature", "max_frame_age"), float),
}
_LAYOUT = {
    "format": str,
    "version": int,
    **dict.fromkeys(SIDES, (str, {key: _ARM[key] for key in OF_ONE_ARM})),
    "lerobot": _FREE,
    **_ARM,
    "velocities": [str],
}
SETUP_OPTIONS = _LAYOUT.keys() - {"format", "version", "leader", "arm"}
"""The robot env's options that say how a robot stands today, and not what it is."""
_WANTED = {str: "text", int: "a whole number", float: "a number, with a point for decimals"}


@dataclasses.dataclass(frozen=True)
class Setup:
    """What is true of a robot whatever it is used for. Its rate, units and control come from the data.

    Attributes:
        env: Options of the robot env.
        leader: Options of `teleop=leader`; empty if the robot has none.
    """

    path: Path
    env: dict[str, Any] = dataclasses.field(default_factory=dict)
    leader: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, name: durable.PathLike) -> Self:
        """By its name, or from a .yaml file."""
        return cls.read(name).with_sides()

    def with_sides(self) -> Self:
        """For a pair, with the options of its two set-ups in place of their names, and their cameras and leaders."""
        env, leader = dict(self.env), dict(self.leader)
        for side in SIDES:
            if not isinstance(env.get(side), str):
                continue
            arm = self.read(env[side])
            if "port" not in arm.env:
                raise ConfigError(f"{self.path}: '{env[side]}' must be the set-up of one of our arms, with its port.")
            env[side] = {key: value for key, value in arm.env.items() if key in OF_ONE_ARM}
            for key in arm.env.keys() & set(PER_CAMERA):
                env[key] = {f"{side}_{camera}": value for camera, value in arm.env[key].items()} | env.get(key, {})
            if "port" in arm.leader and "lerobot" not in leader:
                leader.setdefault(side, arm.leader_options())
        return dataclasses.replace(self, env=env, leader=leader)

    @classmethod
    def read(cls, name: durable.PathLike) -> Self:
        """As its file has it. The model, calibrations and set-ups that it names may lie beside that."""
        if not (path := setup_path(name)).is_file():
            hint = f"{suggestion(str(name), known)} " if (known := saved_setups()) else ""
            raise ConfigError(f"There is no robot '{name}'. {hint}`lerobot-rl setup {name} port=PORT` would make it.")
        env = _value(parse_mapping(path, "port: /dev/ttyACM0"), _LAYOUT, path, "")
        stamp = {"format": env.pop("format", _FORMAT).lower(), "version": env.pop("version", _VERSION)}
        durable.check_version(stamp, _FORMAT, _VERSION, path)
        leader = env.pop("leader", {})
        if not names_one_device(env) or (leader and not _names_leader(leader)):
            raise ConfigError(
                f"{path} needs a line such as 'port: /dev/ttyACM0', for the arm and for any leader; or in its place "
                "both left and right, or lerobot."
            )
        for options in (env, leader):
            _check_arm(options, path)
        return cls(path, env, leader)

    def save(self) -> None:
        """One of our own arms is stamped with version 1, which has all that it needs."""
        entries = _as_written(self.env) | {"leader": self.leader}
        entries = {"format": _FORMAT, "version": 1 if self._fits_version_1() else _VERSION, **entries}
        entries = {key: entries[key] for key in _LAYOUT if entries.get(key, {}) != {}}
        text = yaml.safe_dump(entries, sort_keys=False, allow_unicode=True, default_flow_style=None)
        with durable.atomic_path(self.path) as draft:
            draft.write_text(_HEADING + text, encoding="utf-8")

    def env_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` wins, entry by entry. A camera that it sets to None goes, with its capture and its crop."""
        options = self.env | dict(given)
        for key in _BY_NAME:
            if isinstance(given.get(key), Mapping) and isinstance(self.env.get(key, {}), Mapping):
                options[key] = self.env.get(key, {}) | dict(given[key])
        if not isinstance(cameras := options.get("cameras") or {}, Mapping):  # which the env refuses
            return options
        return without_cameras(options, [name for name in self.env.get("cameras", {}) if cameras.get(name) is None])

    def leader_options(self) -> dict[str, Any]:
        return {"arm": self.env["arm"]} | self.leader if "arm" in self.env else dict(self.leader)

    def _fits_version_1(self) -> bool:
        values = [*self.env.get("cameras", {}).values(), self.env.get("max_speed"), self.env.get("reset_speed")]
        is_plain = "port" in self.env and "limits" not in self.env and "lerobot" not in self.leader
        return is_plain and not any(isinstance(value, Mapping) for value in values)


def without_cameras(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The robot env's options, less all that they say of these cameras."""
    kept = dict(options)
    for key in PER_CAMERA:
        if isinstance(options.get(key), Mapping):
            kept[key] = {name: value for name, value in options[key].items() if name not in names}
    return kept


def names_one_device(options: Mapping[str, Any]) -> bool:
    return options.keys() & {"port", "lerobot", *SIDES} in ({"port"}, {"lerobot"}, set(SIDES))


def saved_setups() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_folder().glob("*")) if path.suffix.lower() in _SUFFIXES}


def setup_path(name: durable.PathLike) -> Path:
    """Where a set-up is or would be. A name is found in any letter case."""
    if (text := str(name)).lower().endswith(_SUFFIXES):
        return Path(text).expanduser().absolute()
    if not re.fullmatch(r"\w[\w .-]{0,99}", text):
        raise ConfigError(f"A robot's name is a word such as 'desk', or the path of a .yaml file; not '{text}'.")
    alike = (path for stem, path in saved_setups().items() if stem.casefold() == text.casefold())
    return next(alike, _folder() / f"{text}.yaml")


def _folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "lerobot_rl/robots").expanduser().absolute()


def _names_leader(options: Mapping[str, Any]) -> bool:
    """A pair may have one leader so far."""
    return names_one_device(options) or options.keys() <= set(SIDES)


def _as_written(options: Mapping[str, Any]) -> dict[str, Any]:
    entries = dict(options)
    if box := entries.get("workspace"):
        entries["workspace"] = {"low": list(box[0]), "high": list(box[1])}
    return entries | {side: _as_written(entries[side]) for side in SIDES if isinstance(entries.get(side), Mapping)}


def _check_arm(options: dict[str, Any], path: Path) -> None:
    """Also makes the names of its files absolute, and its workspace two corners."""
    for side in options.keys() & set(SIDES):
        if isinstance(options[side], dict):
            _check_arm(options[side], path)
        elif options[side].lower().endswith(_SUFFIXES):
            options[side] = str(path.parent / Path(options[side]).expanduser())
    if corners := options.get("workspace"):
        box = check_workspace([corners.get("low"), corners.get("high")], f"{path}: The workspace")
        options["workspace"] = box.tolist()
    if "arm" in options:
        options["arm"] = options["arm"].lower().replace("-", "")
        try:
            arm_kind(options["arm"])
        except LeRobotRLError as error:
            raise ConfigError(f"{path}: {error}") from error
    calibration = options.get("calibration", "")
    if os.sep in calibration or calibration.lower().endswith(".json"):
        options["calibration"] = str(path.parent / Path(calibration).expanduser())
    if "model" in options:
        options["model"] = str(path.parent / Path(options["model"]).expanduser())


def _value(node: yaml.Node, layout: Any, path: Path, key: str) -> Any:
    """The layout gives each type, and YAML's guess is not asked for: a calibration may be called 007, or no."""
    where = f"{path}, line {node.start_mark.line + 1}:"
    if isinstance(layout, tuple):
        layout = layout[isinstance(node, yaml.MappingNode)]
    if layout is _FREE:
        if not isinstance(node, yaml.MappingNode):
            raise ConfigError(f"{where} {key} needs indented lines below it, such as 'type: …'.")
        try:
            return yaml.SafeLoader("").construct_document(node)
        except (yaml.YAMLError, ValueError) as error:
            raise ConfigError(f"{where} {key} cannot be read: {error}") from error
    if isinstance(layout, dict):
        if not isinstance(node, yaml.MappingNode):
            raise ConfigError(f"{where} {key} needs indented lines below it, such as '{_example(layout)}: …'.")
        return _entries(node, layout, path, key)
    if isinstance(layout, list):
        if not isinstance(node, yaml.SequenceNode):
            raise ConfigError(f"{where} {key} must be a list, as in [1, 2].")
        return [_value(item, layout[0], path, key) for item in node.value]
    text = node.value.strip() if isinstance(node, yaml.ScalarNode) else None
    if text is not None and layout is str:
        return text
    if text is not None and re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", text.replace("_", "")):
        number = float(text.replace("_", ""))
        if layout is float or number.is_integer():
            return layout(number)
    raise ConfigError(f"{where} {key} must be {_WANTED[layout]}" + ("." if text is None else f", not '{text:.80}'."))


def _entries(mapping: yaml.MappingNode, layout: dict[str, Any], path: Path, key: str) -> dict[str, Any]:
    """An entry without a value is left out; only `reset_pause` has a meaning for null."""
    entries, seen = {}, set()
    for name_node, node in mapping.value:
        name, where = spelled(str(name_node.value)), f"{path}, line {name_node.start_mark.line + 1}:"
        if _ANY_NAME not in layout:
            check_known([name], layout, f"{where} {key or 'A robot'} has no option")
        if name in seen:
            raise ConfigError(f"{where} {name} is given twice.")
        seen.add(name)
        if node.tag != NULL and node.value != "":
            entries[name] = _value(node, layout.get(name, layout.get(_ANY_NAME)), path, f"{key}.{name}".lstrip("."))
        elif name == "reset_pause" and not key:
            entries[name] = None
    return entries


def _example(layout: dict[str, Any]) -> str:
    return "front" if _ANY_NAME in layout else next(iter(layout))
