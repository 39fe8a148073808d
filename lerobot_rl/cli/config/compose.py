"""A command's layer of options: its experiment and its arguments. The resolver does the rest."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lerobot_rl.cli.config import experiments
from lerobot_rl.cli.config.arguments import Argument, split_paths
from lerobot_rl.config.options import Choice, Origin, groups_of
from lerobot_rl.config.resolve import Options, Setting, blaming, layer, value_of
from lerobot_rl.errors import ConfigError, spelled, suggestion
from lerobot_rl.runs.layers import resolve_run, with_layers

_ADVICE = {
    "agent": " For your own, write agent=package:Class.",
    "dataset": " For a file, write dataset.path={}.",
    "env": " For a Gymnasium id, write env=gym env.id={}.",
}


def compose(kind: type[Options], typed: Sequence[str], *, may_resume: bool = True) -> Options:
    """A command's typed options."""
    return resolve_run(kind, read(kind, typed), may_resume=may_resume)


def read(kind: type, typed: Sequence[str]) -> list[Setting]:
    """The settings that a command line stands for."""
    stray, typed = split_paths(typed)
    if stray:
        raise ConfigError(f"'{stray[0]}' is not an option. Options are written as name=value.")
    arguments: list[Setting] = list(map(Argument.typed, typed))
    if hasattr(kind, "experiment"):
        arguments = experiments.expand(kind, arguments)
    settings = [_with_choice_read(kind, each) for each in arguments]
    return _interpolated(kind, settings)


def _with_choice_read(kind: type, setting: Setting) -> Setting:
    """The resolver needs each group's name before it knows any type."""
    for group, default in groups_of(kind).items():
        if isinstance(setting, Argument) and setting.name in (group, f"{group}.{default.KEY}"):
            is_id = setting.name == "env.id" and setting.value != "null"
            name = setting.word if is_id else _known_name(group, default, setting)
            is_choice = setting.name == group or setting.origin is not Origin.USER
            return Setting(group if is_choice else setting.name, name, setting.origin, setting.place)
    return setting


def _known_name(group: str, default: Choice, argument: Argument) -> str:
    word = "none" if argument.value == "null" else argument.word
    if word in default.names() or (group == "agent" and ":" in word):
        return word
    if spelled(word) not in default.names():
        hint = suggestion(spelled(word), default.names()) + _ADVICE.get(group, "").format(word)
        raise ConfigError(f"{argument.place}There is no {group} '{word}'. {hint}")
    return spelled(word)


def _interpolated(kind: type, settings: list[Setting]) -> list[Setting]:
    """With each `${key}` filled in by OmegaConf. Text that is typed on the command line stays as it is."""
    referring = [each for each in settings if isinstance(each, Argument) and "${" in each.value]
    if not referring:
        return settings
    others = [each for each in settings if each not in referring]
    if not value_of(kind, others, "resume"):  # a resumed run cannot be found before its output_dir is known
        others = with_layers(kind, others)
    layered = layer(kind, others)
    config = OmegaConf.create(flags={"allow_objects": True})
    for key, value in layered.values.items():
        OmegaConf.update(config, key, _literal(value))

    def is_text(argument: Argument) -> bool:
        return argument.name in layered.options and layered.options[argument.name].type in (str, str | None)

    def is_overruled(argument: Argument) -> bool:
        return layered.origins.get(argument.name, Origin.DEFAULT) > argument.origin

    filled_in = {}
    referring = [each for each in referring if not (each.origin is Origin.USER and is_text(each))]
    try:
        for argument in referring:
            if not is_overruled(argument):
                OmegaConf.update(config, argument.name, argument.value if is_text(argument) else argument.as_yaml())
        for argument in referring:
            value = OmegaConf.select(config, argument.name)
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            text = value if isinstance(value, str) else json.dumps(value)
            filled_in[id(argument)] = dataclasses.replace(argument, value=text)
    except OmegaConfBaseException as error:
        with blaming(argument):
            raise ConfigError(" ".join(str(error).partition("\n    full_key")[0].split())) from error
    return [filled_in.get(id(each), each) for each in settings]


def _literal(value: Any) -> Any:
    """A value in which OmegaConf will not look for interpolations."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", value) if isinstance(value, str) else value
