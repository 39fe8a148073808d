"""An arm's set-up, saved under a name: its port, calibration, cameras, workspace and leader."""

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
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.workspace import check_workspace

PER_CAMERA = ("cameras", "capture", "crop")

_FORMAT, _VERSION = "lerobot_rl.robot", 1
_SUFFIXES = (".yaml", ".yml")
_HEADING = "# An arm's set-up, which may be edited. `lerobot-rl record env=robot --help` explains the options.\n"
_ANY_NAME = "*"
# What each key holds. A list stands for any number of its one item, and `float` takes whole numbers too.
_LEADER = {"port": str, "arm": str, "calibration": str, "timeout": float}
_LAYOUT = {
    "format": str,
    "version": int,
    **_LEADER,
    "cameras": {_ANY_NAME: str},
    "capture": {_ANY_NAME: {"size": [int], "fps": float, "format": str}},
    "crop": {_ANY_NAME: [int]},
    "workspace": {"low": [float], "high": [float]},
    "leader": _LEADER,
    **dict.fromkeys(("model", "tool"), str),
    **dict.fromkeys(("baud_rate", "p_gain"), int),
    **dict.fromkeys(("max_speed", "reset_speed", "reset_pause", "max_temperature", "max_frame_age"), float),
}
SETUP_OPTIONS = _LAYOUT.keys() - {"format", "version", "leader", "arm"}
"""The robot env's options that say how an arm stands today, and not what it is."""
_WANTED = {str: "text", int: "a whole number", float: "a number, with a point for decimals"}


@dataclasses.dataclass(frozen=True)
class Setup:
    """What is true of an arm whatever it is used for. Its rate, units and control come from the data.

    Attributes:
        env: Options of the robot env.
        leader: Options of `teleop=leader`; empty if the arm has none.
    """

    path: Path
    env: dict[str, Any] = dataclasses.field(default_factory=dict)
    leader: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, name: durable.PathLike) -> Self:
        """By its name, or from a .yaml file. The model and calibrations that it names may lie beside that."""
        if not (path := setup_path(name)).is_file():
            hint = f"{suggestion(str(name), known)} " if (known := saved_setups()) else ""
            raise ConfigError(f"There is no robot '{name}'. {hint}`lerobot-rl setup {name} port=PORT` would make it.")
        env = _value(parse_mapping(path, "port: /dev/ttyACM0"), _LAYOUT, path, "")
        stamp = {"format": env.pop("format", _FORMAT).lower(), "version": env.pop("version", _VERSION)}
        durable.check_version(stamp, _FORMAT, _VERSION, path)
        leader = env.pop("leader", {})
        if "port" not in env or (leader and "port" not in leader):
            raise ConfigError(f"{path} needs a line such as 'port: /dev/ttyACM0', for the arm and for any leader.")
        if corners := env.get("workspace"):
            box = check_workspace([corners.get("low"), corners.get("high")], f"{path}: The workspace")
            env["workspace"] = box.tolist()
        for options in (env, leader):
            _check_arm(options, path)
        return cls(path, env, leader)

    def save(self) -> None:
        entries = {"format": _FORMAT, "version": _VERSION, **self.env, "leader": self.leader}
        if box := entries.get("workspace"):
            entries["workspace"] = {"low": list(box[0]), "high": list(box[1])}
        entries = {key: entries[key] for key in _LAYOUT if entries.get(key, {}) != {}}
        text = yaml.safe_dump(entries, sort_keys=False, allow_unicode=True, default_flow_style=None)
        with durable.atomic_path(self.path) as draft:
            draft.write_text(_HEADING + text, encoding="utf-8")

    def env_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` wins, camera by camera. A camera that it sets to None goes, with its capture and its crop."""
        options = self.env | dict(given)
        for key in PER_CAMERA:
            if isinstance(given.get(key), Mapping):
                options[key] = self.env.get(key, {}) | dict(given[key])
        if not isinstance(cameras := options.get("cameras") or {}, Mapping):  # which the env refuses
            return options
        return without_cameras(options, [name for name in self.env.get("cameras", {}) if cameras.get(name) is None])

    def leader_options(self) -> dict[str, Any]:
        return {"arm": self.env["arm"]} | self.leader if "arm" in self.env else dict(self.leader)


def without_cameras(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The robot env's options, less all that they say of these cameras."""
    kept = dict(options)
    for key in PER_CAMERA:
        if isinstance(options.get(key), Mapping):
            kept[key] = {name: value for name, value in options[key].items() if name not in names}
    return kept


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


def _check_arm(options: dict[str, Any], path: Path) -> None:
    """Also makes the names of its files absolute."""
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
