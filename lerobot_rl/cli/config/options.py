"""A command's options: Hydra composes the groups, and `key=value` arguments are then checked and applied."""

import contextlib
import importlib.resources
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Self

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lerobot_rl.errors import ConfigError, spelled, suggestion

CONFIGS = Path(str(importlib.resources.files("lerobot_rl.configs")))
LIKE_TRAIN = ("train", "learner", "actor", "hil")  # so that one experiment serves them all
MAPPINGS = ("keys", "crop")  # whose own keys are the user's, and may hold dots

# Taken as typed, so that a path needs no quoting for its spaces, commas or digits.
TEXT = {"path", "root", "output_dir", "config_dir", "checkpoint", "html", "id", "device", "task", "sha256"}
TEXT |= {"host", "token", "certificate", "key", "classifier", "relabel", "calibration"}
_ELSEWHERE = {"learning_rate": "lr", "gamma": "discount", "utd_ratio": "replay_ratio"}  # other tools' names for ours
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", list: "a list, as in [1, 2]"}
_OPTION = re.compile(r"\+{0,2}[A-Za-z_][\w.-]*=", re.ASCII)


class Setting(str):
    """A `key=value` argument that comes from a file. Its errors name the line, and its `${…}` are interpolations."""

    origin: str

    @classmethod
    def at(cls, origin: str, key: str, text: str) -> Self:
        setting = cls(f"{key}={text}")
        setting.origin = origin
        return setting


def refuse_dashes(arguments: Sequence[str]) -> None:
    for argument in arguments:
        if argument == "-m" or (argument.startswith("--") and argument != "--help"):
            advice = "There is no multirun; use a loop in the shell." if argument in ("-m", "--multirun") else ""
            advice = advice or "Options are written without dashes, as in seed=1 or config_dir=FOLDER."
            raise ConfigError(f"'{argument}' is not understood. {advice}")


def split_paths(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The positional paths, and the options."""
    # Unlike `Path.exists`, this does not raise at a long list.
    options = [a for a in arguments if _OPTION.match(a) and not os.path.exists(a)]  # noqa: PTH110
    return [_check_home(argument) for argument in arguments if argument not in options], options


def compose(command: str, arguments: Sequence[str], **defaults: Any) -> dict[str, Any]:
    """The resolved options. `defaults` replace whole entries of the command's file, below the arguments."""
    stray, arguments = split_paths(arguments)
    if stray:
        raise ConfigError(f"'{stray[0]}' is not an option. Options are written as name=value.")
    choosing = named_groups(command, arguments)
    groups = dict(map(choice_of, choosing))
    try:
        config = _composed(command, groups)
        plain = _composed(command, groups | {"experiment": ""}) if "experiment" in groups else config
        kinds = {key: type(value) for key, value in leaves(_plain(plain))}  # before an experiment fills in a null
        OmegaConf.set_struct(config, False)
        if "experiment" in groups_of(command):
            config.experiment = groups.get("experiment")
        for key, value in defaults.items():
            if key not in groups:
                config[key] = value
        known, assigned = dict(leaves(_plain(config))), {}
        for argument in arguments:
            if argument not in choosing:
                with _naming_origin(argument):
                    assigned[_assign(config, argument, known)] = argument
        for key in filter(known.__contains__, assigned):  # only now do interpolations have their values
            with _naming_origin(assigned[key]):
                _check_kind(config, key, assigned[key], kinds.get(key, NoneType))
        return _plain(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key}= is required.") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(str(error).partition("\n")[0]) from error


def named_groups(command: str, arguments: Sequence[str]) -> list[str]:
    """The arguments that choose within a group, such as `agent=sac`."""
    groups = groups_of(command)
    return [argument for argument in arguments if spelled(key_of(argument)) in groups]


def choice_of(argument: str) -> tuple[str, str]:
    """The group that one of `named_groups` names, and its choice."""
    key, _, text = argument.lstrip("+").partition("=")
    group, name = spelled(key), "none" if text == "null" else spelled(unquoted(text))
    if name not in choices(group):
        advice = {
            "dataset": f" For a file, write dataset.path={text}.",
            "env": f" For a Gymnasium id, write env=gym env.id={text}.",
        }
        with _naming_origin(argument):
            hint = suggestion(name, choices(group)) + advice.get(group, "")
            raise ConfigError(f"There is no {group} '{text}'. {hint}")
    return group, name


def file_of(command: str) -> str:
    return "train" if command in LIKE_TRAIN else command


def content_of(name: str) -> dict[str, Any]:
    """One of our config files. Its `defaults` list what it builds on."""
    return yaml.safe_load((CONFIGS / f"{name}.yaml").read_bytes())


def groups_of(command: str) -> dict[str, str]:
    """Each group, with its default choice."""
    entries = [entry for entry in content_of(file_of(command))["defaults"] if isinstance(entry, dict)]
    return {group: name for entry in entries for group, name in entry.items()}


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIGS / group).glob("*.yaml"))


def key_of(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]


def unquoted(text: str) -> str:
    """Without the quotes that Hydra's own grammar wants around a path."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _composed(command: str, groups: dict[str, str]) -> DictConfig:
    with hydra.initialize_config_dir(str(CONFIGS), version_base=None):
        return hydra.compose(file_of(command), [f"{group}={name}" for group, name in groups.items() if name])


@contextlib.contextmanager
def _naming_origin(argument: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, OmegaConfBaseException) as error:
        raise ConfigError(getattr(argument, "origin", "") + str(error).partition("\n")[0]) from error


def _assign(config: DictConfig, argument: str, known: dict[str, Any]) -> str:
    """Returns the key, as we spell it."""
    key, _, text = argument.lstrip("+").partition("=")
    key = spelled(key) if spelled(key) in known else key
    within = re.fullmatch(rf"((?:.*?\.)?(?:{'|'.join(MAPPINGS)}))\.(.+)", key)
    if (within[1] if within else key) not in known and not argument.startswith(("+env.", "++env.")):
        extra = f" To pass it to the env anyway, write +{key}=…" if key.startswith("env.") else ""
        raise ConfigError(f"There is no option '{key}'. {_hint(key, known)}{extra}")
    if text == "None" and key in known:
        raise ConfigError(f"For no value, write {key}=null, not None.")
    if key.rpartition(".")[2] in TEXT and text != "null":
        if key.rpartition(".")[2] not in ("token", "task"):
            _check_home(text)
        value: Any = text if isinstance(argument, Setting) else literal(unquoted(text))
    else:
        typed_mapping = text.startswith("{") and not isinstance(argument, Setting)
        value = _parse(key, re.sub(r":(?! )", ": ", text) if typed_mapping else text)  # Hydra's users write {a:b}
    if within:
        key, value = within[1], dict(OmegaConf.select(config, within[1]) or {}) | {within[2]: value}
    OmegaConf.update(config, key, value, merge=False)
    return key


def _hint(key: str, known: dict[str, Any]) -> str:
    meant = "output_dir" if key.startswith("hydra.") else _ELSEWHERE.get(key.rpartition(".")[2], key)
    near = sorted((name for name in known if name.endswith(f".{meant}") or name.startswith(f"{meant}.")), key=len)
    hint = suggestion(near[0] if near and meant not in known else meant, known)
    return hint if len(hint) < 200 else "--help lists them."


def _check_home(text: str) -> str:
    try:
        Path(text).expanduser()
    except RuntimeError as error:
        raise ConfigError(f"'{text}' starts with no user's home folder. Write ~/{text[1:]} or ./{text}.") from error
    return text


def _parse(key: str, text: str) -> Any:
    if re.fullmatch(r"[+-]?\d{1,99}", text):  # YAML takes 010 for 8,
        return int(text)
    if re.fullmatch(r"[\d.]+(:[\d.]+)+", text):  # and 1:30 for 90
        return text
    try:
        return _plain(OmegaConf.from_dotlist([f"value={text}"]))["value"]
    except Exception as error:  # YAML's constructors raise whatever their conversions do
        raise ConfigError(f"Cannot read the value of {key}: '{text:.200}'.") from error


def _check_kind(config: DictConfig, key: str, argument: str, kind: type) -> None:
    """An option has the type of its default. Where that is null, whatever takes the option checks it."""
    value = OmegaConf.select(config, key, throw_on_missing=True)
    text = argument.partition("=")[2]
    if kind in (int, NoneType) and re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise ConfigError(f"{key}={text} could mean {text[:-4]} or {text[:-4]}000. Write it without the point.")
    if kind in (int, NoneType) and isinstance(value, float) and value.is_integer():
        OmegaConf.update(config, key, int(value))
    elif kind in _KINDS:
        found = list if OmegaConf.is_list(value) else type(value)
        if found is not kind and (kind, found) != (float, int):
            raise ConfigError(f"{key} must be {_KINDS[kind]}, not '{text:.200}'.")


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


def _plain(config: DictConfig, **how: bool) -> Any:
    return OmegaConf.to_container(config, **how)  # type: ignore[arg-type]


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and name not in MAPPINGS:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
