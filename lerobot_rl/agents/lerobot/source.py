"""Where a LeRobot policy is: in a checkpoint's folder, or where a policy file in YAML says."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import yaml

from lerobot_rl.agents.lerobot import files
from lerobot_rl.config.yaml_file import NULL, parse_mapping
from lerobot_rl.errors import ConfigError, check_known, check_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicySource:
    """The entries of a policy file. It is read afresh at each start, so that a policy or its server may move.

    Attributes:
        cameras: For each of the env's that the policy knows by another name, that name.
        semantics: If given, the server must declare the same.
        timeout: The seconds without a chunk after which the server is lost.
    """

    path: Path | None = None
    cameras: dict[str, str] = dataclasses.field(default_factory=dict)
    endpoint: str | None = None
    deployment: str | None = None
    semantics: str | None = None
    timeout: float = 5.0
    encoding: str = "raw"
    zenoh_config: str | None = None
    zenoh_mode: str = "peer"

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.endpoint):
            raise ConfigError("A LeRobot policy has either a path, or the endpoint and the deployment of a server.")
        if self.endpoint and not re.fullmatch(r"[a-z-]+/\S+", self.endpoint):
            raise ConfigError(f"endpoint is written as tcp/HOST:PORT or tls/HOST:PORT, not {self.endpoint!r}.")
        if self.endpoint and not self.deployment:
            raise ConfigError("With an endpoint, name the deployment too, as the server's config does.")
        check_number("timeout", self.timeout, above=0)
        check_known([self.encoding], ("raw", "jpeg"), "There is no encoding")
        check_known([self.zenoh_mode], ("peer", "client"), "There is no zenoh_mode")


def is_policy_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


def source_at(path: Path) -> PolicySource:
    return _read_policy_file(path) if is_policy_file(path) else PolicySource(path=path)


def _read_policy_file(path: Path) -> PolicySource:
    """The paths in it count from its own folder."""
    root = parse_mapping(path, "endpoint: tcp/127.0.0.1:7447")
    try:
        nodes = _entries_of(root)
        check_known(nodes, [field.name for field in dataclasses.fields(PolicySource)], "A policy file has no entry")
        cameras = nodes.pop("cameras", None)
        given: dict[str, Any] = {name: _text_of(node, name) for name, node in nodes.items()}
        if cameras is not None:
            given["cameras"] = {name: _text_of(node, name) for name, node in _entries_of(cameras).items()}
        if "timeout" in given:
            given["timeout"] = _seconds(given["timeout"])
        if "zenoh_config" in given:
            given["zenoh_config"] = str(path.parent / Path(given["zenoh_config"]).expanduser())
        if "path" in given:
            given["path"] = _folder_at(path.parent / Path(given["path"]).expanduser())
        return PolicySource(**given)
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
