"""From the path that a user names to a LeRobot policy: a checkpoint's folder, or a policy file in YAML."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lerobot_rl.agents.lerobot import files, served
from lerobot_rl.agents.settings import LeRobotSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.config.yaml_file import NULL, parse_mapping
from lerobot_rl.errors import ConfigError, check_known

_ENTRIES = (
    "path",
    "cameras",
    "endpoint",
    "deployment",
    "semantics",
    "timeout",
    "encoding",
    "zenoh_config",
    "zenoh_mode",
)


class Found(NamedTuple):
    path: Path
    settings: dict[str, Any]  # of the agent "lerobot"
    spaces: Spaces


def find_policy(path: Path) -> Found | None:
    """None if `path` is neither. A server is asked what it serves, and no more."""
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        path = path.resolve()
        settings = _read_policy_file(path)
    elif folder := files.policy_folder(path):
        path = folder
        settings = LeRobotSettings(path=str(folder))
    else:
        return None
    if settings.path:
        folder = Path(settings.path)
        files.check_only_data(folder)
        spaces = files.spaces_of(files.features_of(folder, settings.cameras))
        identity = files.weights_digest(folder)
    else:
        spaces, identity = served.describe(settings)
    settings = dataclasses.replace(settings, identity=identity, stores_proposals=True)
    return Found(path, dataclasses.asdict(settings), spaces)


def _read_policy_file(path: Path) -> LeRobotSettings:
    """The paths in it count from its own folder."""
    root = parse_mapping(path, "endpoint: tcp/127.0.0.1:7447")
    try:
        nodes = _entries_of(root)
        check_known(nodes, _ENTRIES, "A policy file has no entry")
        cameras = nodes.pop("cameras", None)
        given: dict[str, Any] = {name: _text_of(node, name) for name, node in nodes.items()}
        if cameras is not None:
            given["cameras"] = {name: _text_of(node, name) for name, node in _entries_of(cameras).items()}
        if "timeout" in given:
            given["timeout"] = _seconds(given["timeout"])
        if "zenoh_config" in given:
            given["zenoh_config"] = str(path.parent / Path(given["zenoh_config"]).expanduser())
        if "path" in given:
            given["path"] = str(_folder_at(path.parent / Path(given["path"]).expanduser()))
        return LeRobotSettings(**given)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error


def _entries_of(node: yaml.Node) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError("cameras gives each of yours the policy's name for it, as in {front: camera1}.")
    entries = {}
    for key, value in node.value:
        name = _text_of(key, "A name")
        if name in entries:
            raise ConfigError(f"'{name}' is given twice.")
        entries[name] = value
    return {name: value for name, value in entries.items() if value.tag != NULL}


def _text_of(node: yaml.Node, name: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError(f"{name} must be one value, on line {node.start_mark.line + 1}.")
    return node.value


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError as error:
        raise ConfigError(f"timeout is a number of seconds, not {text!r}.") from error


def _folder_at(path: Path) -> Path:
    folder = files.policy_folder(path)
    if folder is None:
        raise ConfigError(f"{path} is not a LeRobot policy, checkpoint or training run.")
    return folder
