"""A user's experiment file, as the arguments that it stands for.

Hydra composes our own experiments. It would take a user's only in its own spelling and in UTF-8, and name no line.
"""

import importlib.resources
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from lerobot_rl.cli.config.arguments import Argument, last_of
from lerobot_rl.config.yaml_file import MAX_DEPTH, NULL, parse_mapping
from lerobot_rl.errors import ConfigError, spelled, suggestion
from lerobot_rl.runs import decay
from lerobot_rl.runs.choices import EnvChoice

CONFIGS = Path(str(importlib.resources.files("lerobot_rl.configs")))

_SUFFIXES = (".yaml", ".yml")
_MAX_FILES = 32
_IDENTITIES = {"env.id": "env"} | {f"{group}.name": group for group in ("agent", "dataset", "source", "teleop")}


def ours() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("experiment/*.yaml"))


def subjects_of(name: str) -> set[str]:
    """The options and groups of which one of our experiments says anything."""
    said = yaml.safe_load((CONFIGS / f"experiment/{name}.yaml").read_bytes())
    subjects = set(said)
    for entry in said.get("defaults", []):
        subjects |= subjects_of(entry) if isinstance(entry, str) else {key.rpartition("/")[2] for key in entry}
    return subjects


def expand(arguments: Sequence[Argument]) -> list[Argument]:
    """The arguments, after those of the experiment. Of `experiment=`, only one of ours is left."""
    config_dir, experiment = last_of(arguments, "config_dir"), last_of(arguments, "experiment")
    folders = [Path(config_dir.word).expanduser()] if config_dir and config_dir.as_text() else []
    if folders and not folders[0].is_dir():
        raise ConfigError(f"config_dir={folders[0]} is not a folder.")
    rest = [argument for argument in arguments if argument.name != "experiment"]
    expanded = [*_arguments_of(experiment, folders, []), *rest] if experiment else rest
    bases = list({each.text: each for each in expanded if each.name == "experiment"}.values())
    if len(bases) > 1:
        both = " and ".join(each.text for each in bases[:2])
        raise ConfigError(f"{bases[1].origin}Build on one of our experiments, not on both {both}.")
    return [each for place, each in enumerate(expanded, 1) if not _is_overruled(each, expanded[place:])]


def _is_overruled(argument: Argument, later: list[Argument]) -> bool:
    """Whether it is a file's `name` or `id` in a group in which something else is chosen afterwards."""
    choice = last_of(later, _IDENTITIES[argument.key]) if argument.origin and argument.key in _IDENTITIES else None
    return choice is not None and spelled(choice.word) != "gym"


def _arguments_of(experiment: Argument, folders: list[Path], read: list[Path]) -> Iterator[Argument]:
    """The user's files are searched first, and then ours. `read` gathers the files so far."""
    name, origin = experiment.word, experiment.origin
    places = [place for folder in reversed(folders) for place in (folder, folder / "experiment")]
    files = [file for place in places for file in place.glob("*") if file.suffix.lower() in _SUFFIXES]
    own = {spelled(key): file for file in files for key in (file.stem, file.name)}
    path = own.get(spelled(name), Path(name).expanduser() if name.lower().endswith(_SUFFIXES) else None)
    if path and path.resolve() not in read:
        read.append(path.resolve())
        if len(read) > _MAX_FILES:
            raise ConfigError(f"{path}: An experiment is limited to {_MAX_FILES} files.")
        folders.append(path.parent)
        settings = list(_settings(path))
        for base in (each for each in settings if each.key == "experiment" and each.text != "null"):
            yield from _arguments_of(base, folders, read)
        yield from _with_choices_first({each.key: each for each in settings if each.key != "experiment"})
    elif spelled(name) in ours():
        yield Argument("experiment", spelled(name), origin=origin)
    elif path:
        raise ConfigError(f"{origin}'{name}' has been included already.")
    else:
        hint = suggestion(name, [*ours(), *(file.stem for file in files)])
        raise ConfigError(f"{origin}There is no experiment '{name}'. {hint} For your own, pass config_dir=FOLDER.")


def _with_choices_first(said: dict[str, Argument]) -> Iterator[Argument]:
    """A run's config.yaml is an experiment too. It chooses by `name` and `id`, and has `decay_steps` as a number."""
    for key, group in _IDENTITIES.items():
        if group in said:
            yield said.pop(group)
        elif key in said:
            name = said[key].text
            gym = group == "env" and name not in ("null", *EnvChoice.names())
            yield said[key]._replace(key=group, text="gym" if gym else name)
    if decay.was_filled_in({key: each.text for key, each in said.items()}):
        del said[f"agent.{decay.SETTING}"]
    yield from said.values()


def _settings(path: Path) -> Iterator[Argument]:
    lines: dict[str, int] = {}
    for key, node in _leaves(parse_mapping(path, "batch_size: 128"), path):
        line = node.start_mark.line + 1
        origin, scalar = f"{path}, line {line}: ", isinstance(node, yaml.ScalarNode)
        if node.value == "" and key in (*_IDENTITIES.values(), "experiment", "eval", "link"):  # an empty heading
            continue
        if key in lines and key != "experiment":
            raise ConfigError(f"{origin}{key} was already set in line {lines[key]}.")
        lines[key] = line
        text = "null" if node.tag == NULL else node.value.strip() if scalar else yaml.serialize(node)
        if key == "resume" and text.lower() != "false":
            raise ConfigError(f"{origin}resume belongs on the command line.")
        if text != "???":  # Hydra's mark for what the command line must give
            quoted = isinstance(node, yaml.ScalarNode) and bool(node.style)
            yield Argument(key, text, key.startswith("env."), origin, quoted, nested=not scalar)


def _leaves(mapping: yaml.MappingNode, path: Path, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    if prefix.count(".") > MAX_DEPTH:
        raise ConfigError(f"{path}: '{prefix.partition('.')[0]}' contains itself.")
    for name_node, node in mapping.value:
        name = str(name_node.value).strip()
        key = prefix + (name if prefix.startswith("env.") else spelled(name))  # an env's own options keep their case
        if key == "defaults":
            for entry in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                if isinstance(entry, yaml.MappingNode):  # `- override /agent: sac` says what `agent: sac` does
                    yield from ((spelled(re.split("[ /]", str(k.value).strip())[-1]), v) for k, v in entry.value)
                elif entry.value != "_self_":
                    yield "experiment", entry
            _check_self_is_last(node, path)
        elif (
            isinstance(node, yaml.MappingNode) and spelled(name) not in ("keys", "crop") and (node.value or not prefix)
        ):
            yield from _leaves(node, path, f"{key}.")
        else:
            yield key, node


def _check_self_is_last(defaults: yaml.Node, path: Path) -> None:
    names = [entry.value for entry in defaults.value if isinstance(entry, yaml.ScalarNode)]
    if "_self_" in names[:-1]:
        raise ConfigError(f"{path}, line {defaults.start_mark.line + 1}: A file's own settings win; put _self_ last.")
