"""A user's own experiment file. It is read as the arguments that it stands for, so it gets every check that they do."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from lerobot_rl import durable
from lerobot_rl.cli.config.options import (
    MAPPINGS,
    TEXT,
    Setting,
    choice_of,
    choices,
    content_of,
    groups_of,
    key_of,
    named_groups,
    unquoted,
)
from lerobot_rl.errors import ConfigError, spelled, suggestion

_SUFFIXES = (".yaml", ".yml")
_MAX_BYTES, _MAX_DEPTH, _MAX_ALIASES, _MAX_FILES = 100_000, 16, 16, 32
_IDENTITIES = {"env.id": "env"} | {f"{group}.name": group for group in ("agent", "dataset", "source", "teleop")}
_NULL = "tag:yaml.org,2002:null"


def expand(arguments: Sequence[str]) -> list[str]:
    """The arguments, with what an experiment of the user's says put before the rest, which thus override it."""
    given = {spelled(key.lstrip("+")): unquoted(text) for key, _, text in (a.partition("=") for a in arguments)}
    folder = None if given.get("config_dir", "null") == "null" else Path(given["config_dir"]).expanduser()
    if folder and not folder.is_dir():
        raise ConfigError(f"config_dir={folder} is not a folder.")
    if "experiment" not in given:
        return list(arguments)
    rest = [argument for argument in arguments if spelled(key_of(argument)) != "experiment"]
    expanded = [*_Library([folder] if folder else []).arguments_of(given["experiment"]), *rest]
    return [argument for place, argument in enumerate(expanded, 1) if not _is_overruled(argument, expanded[place:])]


def _is_overruled(argument: str, later: list[str]) -> bool:
    """Whether it is a file's `name` or `id` in a group in which something else is chosen afterwards."""
    group = _IDENTITIES.get(key_of(argument)) if isinstance(argument, Setting) else None
    chosen = dict(map(choice_of, named_groups("train", later))) if group else {}
    return group in chosen and chosen[group] != "gym"


class _Library:
    """Experiments by name: first the user's, and then ours, which Hydra composes."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders
        self._read: list[Path] = []
        self._base: str | None = None

    def arguments_of(self, name: str, origin: str = "") -> Iterator[str]:
        places = [place for folder in self._folders for place in (folder / "experiment", folder)]
        files = [file for place in reversed(places) for file in place.glob("*") if file.suffix.lower() in _SUFFIXES]
        own = {spelled(key): file for file in files for key in (file.stem, file.name)}
        path = own.get(spelled(name), Path(name).expanduser() if name.lower().endswith(_SUFFIXES) else None)
        if path and path.resolve() not in self._read:
            yield from self._file(path)
        elif spelled(name) in choices("experiment") and self._base in (None, spelled(name)):
            self._base = spelled(name)
            yield f"experiment={self._base}"
        elif path:
            raise ConfigError(f"{origin}'{name}' has been included already.")
        elif spelled(name) in choices("experiment"):
            raise ConfigError(f"{origin}Build on one of our experiments, not on both {self._base} and {name}.")
        else:
            hint = suggestion(name, [*choices("experiment"), *(file.stem for file in files)])
            raise ConfigError(f"{origin}There is no experiment '{name}'. {hint} For your own, pass config_dir=FOLDER.")

    def _file(self, path: Path) -> Iterator[str]:
        self._read.append(path.resolve())
        if len(self._read) > _MAX_FILES:
            raise ConfigError(f"{path}: An experiment is limited to {_MAX_FILES} files.")
        self._folders.append(path.parent)
        settings = list(_settings(_parse(path), path))
        said = {key_of(setting): setting for setting in settings}
        for setting in settings:
            key, _, text = setting.partition("=")
            if key == "experiment" and text != "null":
                yield from self.arguments_of(text, setting.origin)
            elif key == "resume" and text.lower() != "false":
                raise ConfigError(f"{setting.origin}resume belongs on the command line.")
        said.pop("experiment", None)
        for key, group in _IDENTITIES.items():
            if group in said or key in said:
                yield said.pop(group) if group in said else _choice(group, said[key])
        # A run's config.yaml has the number, where the default follows offline_steps.
        decay, offline = (said.get(key, "").partition("=")[2] for key in ("agent.decay_steps", "offline_steps"))
        yield from (setting for key, setting in said.items() if key != "agent.decay_steps" or decay != offline)


def _choice(group: str, named: Setting) -> Setting:
    """The group's option that a `name` or an `id` implies, as in a run's config.yaml."""
    name = named.partition("=")[2].replace("null", "none")
    return Setting.at(named.origin, group, "gym" if group == "env" and name not in choices(group) else name)


def _parse(path: Path) -> yaml.MappingNode:
    """Nodes rather than values: they keep their lines, their text as it was typed, and a key that is given twice."""
    with durable.disk_errors(f"read {path}"), path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {_MAX_BYTES:,} bytes for an experiment.")
    try:
        text = yaml.reader.Reader(content).buffer.rstrip("\0")
        # Text that is pasted from a web page may have no-break spaces in its layout.
        text = re.sub(r"^[ \xa0]+|(?<=[:-])\xa0", lambda gap: " " * len(gap[0]), text, flags=re.MULTILINE)
        depth = aliases = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > _MAX_DEPTH or aliases > _MAX_ALIASES:
                raise ConfigError(f"{path} is over the limit of {_MAX_DEPTH} levels or {_MAX_ALIASES} aliases.")
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path} is not UTF-8 text, at byte {error.position}. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = " Indent with spaces, not tabs." * ("\\t" in str(error.problem))
        raise ConfigError(f"{path}, line {line}: This is not YAML: {error.problem}.{advice}") from error
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines such as 'batch_size: 128', with a space after each colon.")
    return root


def _settings(root: yaml.MappingNode, path: Path) -> Iterator[Setting]:
    lines: dict[str, int] = {}
    for key, node in _leaves(root, path):
        line = node.start_mark.line + 1
        origin = f"{path}, line {line}: "
        if node.value == "" and key in (*groups_of("train"), "eval", "link"):  # a heading with nothing under it
            continue
        if key in lines and key != "experiment":
            raise ConfigError(f"{origin}{key} was already set in line {lines[key]}.")
        lines[key] = line
        if not re.fullmatch(r"[A-Za-z_][\w.]*", key, re.ASCII):
            raise ConfigError(f"{origin}There is no option '{key}'.")
        if isinstance(node, yaml.ScalarNode):
            text = "null" if node.tag == _NULL else node.value.strip()
            if node.style and _is_passed_on(key):  # nothing says what type it should have, so its quotes do
                text = json.dumps(node.value, ensure_ascii=False)
        elif key.rpartition(".")[2] in TEXT:
            raise ConfigError(f"{origin}{key} must be text. Put it in quotes.")
        else:
            text = yaml.serialize(node)
        if text != "???":  # Hydra's mark for what the command line must give
            yield Setting.at(origin, f"+{key}" if key.startswith("env.") else key, text)


def _is_passed_on(key: str) -> bool:
    group, _, name = key.partition(".")
    if group != "env" or name.rpartition(".")[2] in TEXT:
        return False
    return not any(name in content_of(f"env/{choice}") for choice in choices("env"))


def _leaves(mapping: yaml.MappingNode, path: Path, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    if prefix.count(".") > _MAX_DEPTH:
        raise ConfigError(f"{path}: '{prefix.partition('.')[0]}' contains itself.")
    for name_node, node in mapping.value:
        name = str(name_node.value).strip()
        key = prefix + (name if prefix.startswith("env.") else spelled(name))  # an env's own options keep their case
        if key == "defaults":
            yield from _defaults(node, path)
        elif isinstance(node, yaml.MappingNode) and spelled(name) not in MAPPINGS and (node.value or not prefix):
            yield from _leaves(node, path, f"{key}.")
        else:
            yield key, node


def _defaults(node: yaml.Node, path: Path) -> Iterator[tuple[str, yaml.Node]]:
    """Hydra's list of what to build on: `- EXPERIMENT`, `- override /GROUP: OPTION`, and last `- _self_`."""
    entries = node.value if isinstance(node, yaml.SequenceNode) else [node] * (node.tag != _NULL)
    for entry, later in itertools.zip_longest(entries, entries[1:]):
        if isinstance(entry, yaml.MappingNode):
            for name, option in entry.value:
                yield spelled(re.split("[ /]", str(name.value).strip())[-1]), option
        elif entry.value != "_self_":
            yield "experiment", entry
        elif later and not isinstance(later, yaml.MappingNode):
            raise ConfigError(f"{path}, line {entry.start_mark.line + 1}: A file's own settings win; put _self_ last.")
