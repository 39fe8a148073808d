"""Experiment files, ours and a user's alike, as the arguments that they stand for.

Hydra composes them, by their `defaults` lists. But it reads a file only in its own spelling and in UTF-8, and names no
line in an error. So it is given each file as a config in which every value is the number of an `Argument`.
"""

import dataclasses
import importlib.resources
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import hydra
import yaml
from hydra.core.config_store import ConfigStore

from lerobot_rl.cli.config.arguments import Argument
from lerobot_rl.config.options import REQUIRED, Choice, Origin, groups_of
from lerobot_rl.config.resolve import Setting, last_of, value_of
from lerobot_rl.config.yaml_file import MAX_DEPTH, NULL, parse_mapping
from lerobot_rl.errors import ConfigError, spelled, suggestion
from lerobot_rl.migrations import runs as migrations
from lerobot_rl.runs.choices import GYM
from lerobot_rl.runs.folder import FILLED_IN, check_version

OURS = Path(str(importlib.resources.files("lerobot_rl.configs"))) / "experiment"

_SUFFIXES = (".yaml", ".yml")
_MAX_FILES = 32
_SELF = "_self_"


def ours() -> list[str]:
    return sorted(path.stem for path in OURS.glob("*.yaml"))


def expand(kind: type, arguments: Sequence[Setting]) -> list[Setting]:
    """The arguments, after those of their experiment. `experiment` is left as the one of ours that it builds on."""
    config_dir = value_of(kind, arguments, "config_dir")
    folders = [Path(config_dir).expanduser()] if config_dir else []
    if folders and not folders[0].is_dir():
        raise ConfigError(f"config_dir={folders[0]} is not a folder.")
    experiment = last_of(arguments, "experiment")
    rest = [argument for argument in arguments if argument.name != "experiment"]
    if not isinstance(experiment, Argument) or experiment.value == "null":
        return rest

    library = _Library(groups_of(kind), folders)
    name = library.add(experiment, [])
    with hydra.initialize_config_dir(str(OURS.parent), version_base=None):
        composed = hydra.compose(name)
    settings = [library.arguments[number] for number in sorted(composed.values())]
    built_on = [Setting("experiment", base, Origin.FILE) for base in library.of_ours[-1:]]
    return [*settings, *built_on, *rest]


@dataclasses.dataclass
class _Library:
    """The files of one experiment, as Hydra's configs."""

    groups: dict[str, Choice]
    folders: list[Path]
    arguments: list[Argument] = dataclasses.field(default_factory=list)
    of_ours: list[str] = dataclasses.field(default_factory=list)
    count: int = 0

    def add(self, experiment: Argument, including: list[Path]) -> str:
        """Store a file and all that it builds on. Returns the name of its config."""
        path = self._find(experiment, including)
        self.count += 1
        if self.count > _MAX_FILES:
            raise ConfigError(f"{path}: An experiment is limited to {_MAX_FILES} files.")
        name = f"experiment_{self.count}"
        is_ours = path.parent == OURS
        if not is_ours:
            self.folders.append(path.parent)
        said = list(_arguments_in(path, Origin.EXPERIMENT if is_ours else Origin.FILE, self.groups))

        bases = [each for each in said if each.key == "experiment" and each.value != "null"]
        including = [*including, path.resolve()]
        defaults = [_SELF if base.value == _SELF else self.add(base, including) for base in bases]
        config: dict[str, object] = {"defaults": defaults if _SELF in defaults else [*defaults, _SELF]}
        own = _without_stamp({each.key: each for each in said if each.key != "experiment"}, path)
        for key, argument in _with_choices(own, self.groups).items():
            config[key] = len(self.arguments)
            self.arguments.append(argument)
        ConfigStore.instance().store(name, config)
        if is_ours:
            self.of_ours.append(path.stem)
        return name

    def _find(self, experiment: Argument, including: list[Path]) -> Path:
        """The user's files are searched first. One of theirs may build on one of ours that has its name."""
        name = experiment.word
        folders = [] if experiment.origin is Origin.EXPERIMENT else reversed(self.folders)
        places = [place for folder in folders for place in (folder, folder / "experiment")]
        files = [file for place in places for file in place.glob("*") if file.suffix.lower() in _SUFFIXES]
        own = {spelled(key): file for file in files for key in (file.stem, file.name)}
        path = own.get(spelled(name), Path(name).expanduser() if name.lower().endswith(_SUFFIXES) else None)
        if path and path.resolve() not in including:
            return path
        if spelled(name) in ours():
            return OURS / f"{spelled(name)}.yaml"
        if path:
            raise ConfigError(f"{experiment.place}'{name}' has been included already.")
        hint = suggestion(name, [*ours(), *(file.stem for file in files)])
        advice = "For your own, pass config_dir=FOLDER."
        raise ConfigError(f"{experiment.place}There is no experiment '{name}'. {hint} {advice}")


def _without_stamp(said: dict[str, Argument], path: Path) -> dict[str, Argument]:
    """A run's config.yaml is an experiment too. What followed that run's length follows the new run's."""
    texts = {key: each.value for key, each in said.items()}
    if "version" in said:
        check_version(said["version"].as_yaml(), path)
        following = {key.partition(".")[2]: text for key, text in texts.items() if key.startswith(f"{FILLED_IN}.")}
    else:
        following = migrations.filled_in(texts.get("agent.decay_steps"), texts.get("offline_steps"))
    unwanted = {f"agent.{name}" for name, text in following.items() if texts.get(f"agent.{name}") == text}
    unwanted |= {key for key in said if key.partition(".")[0] in ("version", FILLED_IN)}
    return {key: each for key, each in said.items() if key not in unwanted}


def _with_choices(said: dict[str, Argument], groups: dict[str, Choice]) -> dict[str, Argument]:
    """`agent: sac` and `agent.name: sac` say the same, so a later file's one must replace an earlier file's other."""
    said = dict(said)
    for group, default in groups.items():
        named = said.pop(f"{group}.{default.KEY}", None)
        if named and (group not in said or spelled(said[group].value) == GYM):
            said[group] = named
    return said


def _arguments_in(path: Path, origin: Origin, groups: dict[str, Choice]) -> Iterator[Argument]:
    lines: dict[str, int] = {}
    for key, node in _leaves(parse_mapping(path, "batch_size: 128"), path):
        line = node.start_mark.line + 1
        place = f"{path}, line {line}: "
        if node.value == "" and key in (*groups, "experiment", "eval", "link"):  # an empty heading
            continue
        if key in lines and key != "experiment":
            raise ConfigError(f"{place}{key} was already set in line {lines[key]}.")
        lines[key] = line
        is_nested = not isinstance(node, yaml.ScalarNode)
        text = yaml.serialize(node) if is_nested else node.value.strip()
        if node.tag == NULL:
            text = "null"
        if key == "resume" and text.lower() != "false":
            raise ConfigError(f"{place}resume belongs on the command line.")
        if text != REQUIRED:  # which the command line must give
            is_quoted = isinstance(node, yaml.ScalarNode) and bool(node.style)
            yield Argument(key, text, origin, place, key.startswith("env."), is_quoted, is_nested)


def _leaves(mapping: yaml.MappingNode, path: Path, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    if prefix.count(".") > MAX_DEPTH:
        raise ConfigError(f"{path}: '{prefix.partition('.')[0]}' contains itself.")
    for name_node, node in mapping.value:
        name = str(name_node.value).strip()
        key = prefix + (name if prefix.startswith("env.") else spelled(name))  # an env's own options keep their case
        has_users_keys = spelled(name) in ("keys", "crop")
        if key == "defaults":
            yield from _defaults(node)
        elif isinstance(node, yaml.MappingNode) and not has_users_keys and (node.value or not prefix):
            yield from _leaves(node, path, f"{key}.")
        else:
            yield key, node


def _defaults(listing: yaml.Node) -> Iterator[tuple[str, yaml.Node]]:
    """`- override /agent: sac` says what `agent: sac` does, and `- name` what `experiment: name` does."""
    for entry in listing.value if isinstance(listing, yaml.SequenceNode) else [listing]:
        if not isinstance(entry, yaml.MappingNode):
            yield "experiment", entry
            continue
        for group, choice in entry.value:
            yield spelled(re.split("[ /]", str(group.value).strip())[-1]), choice
