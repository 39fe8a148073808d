"""A command's options: Hydra composes the groups, and `key=value` arguments are then checked and applied."""

import importlib.resources
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lerobot_rl.errors import ConfigError, suggestion

# These two folders are siblings both in a checkout and in an installed wheel.
CONFIGS = Path(str(importlib.resources.files("lerobot_rl.configs")))
BUNDLED_DATASET = CONFIGS.parent / "datasets" / "so101_lift.pkl"

# Taken as typed, so that a path needs no quoting for its spaces, commas or digits.
_TEXT = {"path", "root", "output_dir", "checkpoint", "html", "id", "device", "task", "sha256"}
_TEXT |= {"host", "token", "certificate", "key", "classifier", "relabel"}
_LIKE_TRAIN = ("learner", "actor", "hil")  # so that one experiment serves them all
_OPTION = re.compile(r"\+{0,2}[A-Za-z_][\w.-]*=", re.ASCII)


def split_paths(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The positional paths, and the options."""
    for argument in arguments:
        if argument.startswith("--"):
            raise ConfigError(f"Options are written as name=value, without dashes: '{argument}'.")
    options = [argument for argument in arguments if _OPTION.match(argument) and not Path(argument).exists()]
    return [argument for argument in arguments if argument not in options], options


def compose(command: str, arguments: Sequence[str], **defaults: Any) -> dict[str, Any]:
    """The resolved options. `defaults` replace whole entries of the command's file, below the arguments."""
    stray, arguments = split_paths(arguments)
    if stray:
        raise ConfigError(f"'{stray[0]}' is not an option. Options are written as name=value.")
    pairs = [tuple(argument.split("=", 1)) for argument in arguments]
    groups = {key.lstrip("+"): value for key, value in pairs if key.lstrip("+") in _groups(command)}
    for group, name in groups.items():
        if name not in (known := [path.stem for path in (CONFIGS / group).glob("*.yaml")]):
            advice = f" For a file, write dataset.path={name}." if group == "dataset" else ""
            advice = f" For a Gymnasium id, write env=gym env.id={name}." if group == "env" else advice
            raise ConfigError(f"There is no {group} '{name}'. {suggestion(name, known)}{advice}")
    try:
        with hydra.initialize_config_dir(str(CONFIGS), version_base=None):
            config = hydra.compose(_file(command), [f"{group}={name}" for group, name in groups.items()])
        OmegaConf.set_struct(config, False)
        if "experiment" in _groups(command):
            config.experiment = groups.get("experiment")
        for key, value in defaults.items():
            if key not in groups:
                config[key] = value
        for key, text in pairs:
            if key.lstrip("+") not in groups:
                _assign(config, key, text)
        return _plain(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key}= is required.") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(str(error).partition("\n")[0]) from error


def named_groups(command: str, arguments: Sequence[str]) -> list[str]:
    """The arguments that choose within a group, such as `agent=sac`."""
    return [argument for argument in arguments if argument.lstrip("+").partition("=")[0] in _groups(command)]


def describe(command: str) -> str:
    """The command's config files, whose comments are the reference, and the choices in each of its groups."""
    shared = ("import", "scoring", "link") if command in _LIKE_TRAIN else ("import", "scoring")
    files = [_file(command), *(name for name in _defaults(command) if name in shared)]
    lines = [line for name in files for line in (CONFIGS / f"{name}.yaml").read_text().splitlines()]
    options = [line for line in lines if line and not line.startswith(("defaults:", "  - ", "# @package"))]
    choices = [f"{g}={'|'.join(sorted(p.stem for p in (CONFIGS / g).glob('*.yaml')))}" for g in _groups(command)]
    return "\n".join(["Options, with their defaults:", "", *options, "", *choices]).strip()


def _file(command: str) -> str:
    return "train" if command in _LIKE_TRAIN else command


def _defaults(command: str) -> list[Any]:
    return yaml.safe_load((CONFIGS / f"{_file(command)}.yaml").read_text())["defaults"]


def _groups(command: str) -> list[str]:
    return [name for entry in _defaults(command) if isinstance(entry, dict) for name in entry]


def _assign(config: DictConfig, key: str, text: str) -> None:
    adding, key = key.startswith("+"), key.lstrip("+")
    known = dict(leaves(_plain(config)))
    within_a_mapping = key.rpartition(".")[2] not in ("keys", "crop") and {"keys", "crop"} & set(key.split("."))
    if key not in known and not within_a_mapping and not (adding and key.startswith("env.")):
        extra = f" To pass it to the env anyway, write +{key}=…" if key.startswith("env.") else ""
        near = sorted((name for name in known if name.endswith(f".{key}")), key=len)
        raise ConfigError(f"There is no option '{key}'. {suggestion(near[0] if near else key, known)}{extra}")
    if key.rpartition(".")[2] in _TEXT and text != "null":
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""  # as Hydra's own grammar wants it
        value: Any = literal(text[1:-1] if quoted else text)
    else:
        value = _parse(key, text, known.get(key))
    if within_a_mapping:  # a file's key may hold dots, which are not further levels
        owner, name = re.split(r"(?:(?<=keys)|(?<=crop))\.", key, maxsplit=1)
        key, value = owner, dict(OmegaConf.select(config, owner) or {}) | {name: value}
    OmegaConf.update(config, key, value, merge=False)


def literal(text: str) -> str:
    """Text in which OmegaConf will not look for interpolations."""
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", text)


def as_literals(value: Any) -> Any:
    """Saved options, to be used as they are."""
    if isinstance(value, dict):
        return {key: as_literals(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_literals, value))
    return literal(value) if isinstance(value, str) else value


def _parse(key: str, text: str, default: Any) -> Any:
    spaced = re.sub(r":(?! )", ": ", text) if text.startswith("{") else text  # Hydra's users write {a:b}
    try:
        value = _plain(OmegaConf.from_dotlist([f"value={spaced}"]))["value"]
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"Cannot read the value of {key}: '{text}'.") from error
    if type(default) is int and isinstance(value, float) and value.is_integer():
        return int(value)
    kinds = {bool: (bool,), int: (int,), float: (int, float), list: (list,)}.get(type(default))
    if kinds and type(value) not in kinds and not key.endswith("backbone"):  # which is true, a name or null
        wanted = {bool: "true or false", int: "a whole number", float: "a number", list: "a list, as in [1, 2]"}
        raise ConfigError(f"{key} must be {wanted[type(default)]}, not '{text}'.")
    return value


def _plain(config: DictConfig, **how: bool) -> Any:
    return OmegaConf.to_container(config, **how)  # type: ignore[arg-type]


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and name not in ("keys", "crop"):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
