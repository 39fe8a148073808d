"""Hydra's structured configs, made from the signatures that hold the options' types, defaults and descriptions."""

import dataclasses
import inspect
import typing
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict

from lerobot_rl.runs import decay
from lerobot_rl.runs.choices import PLAIN, Choice, EnvChoice
from lerobot_rl.runs.options import groups_of

_SCALARS = [*(plain := (bool, int, float, str)), *(kind | None for kind in plain)]


def register(options: type, own_agent: str | None) -> str:
    """Give Hydra a command's options and its groups, with a user's agent as "own". Returns the config's name."""
    store, groups = ConfigStore.instance(), groups_of(options)
    for group, default in groups.items():
        for name in default.names():
            store.store(name, _choice(default, name), group)
    if own_agent:
        store.store("own", _choice(groups["agent"], own_agent), "agent")
    defaults = [*({group: default.name} for group, default in groups.items()), "_self_"]
    if hasattr(options, "experiment"):
        defaults.append({"experiment": None})
    listing = "defaults", list[Any], dataclasses.field(default_factory=lambda: defaults)
    store.store("options", _structured(inspect.signature(options).parameters.values(), listing))
    return "options"


def drop_unused(choice: DictConfig) -> None:
    """What an experiment said for its own choice is left out, and cannot be typed."""
    with open_dict(choice):
        for field in dataclasses.fields(OmegaConf.get_type(choice)):  # type: ignore[arg-type]
            if field.metadata.get("unused"):
                del choice[field.name]


def _choice(group: Choice, name: str) -> type:
    label = {"gym": MISSING, "none": None}.get(name, name) if isinstance(group, EnvChoice) else name
    following = {decay.SETTING: "${" + decay.LENGTH + "}"} if decay.follows_length(name) else {}
    parameters = [each.replace(default=following.get(each.name, each.default)) for each in group.parameters(name)]
    unused = [(key, Any, dataclasses.field(default=None, metadata={"unused": True})) for key in group.unused(name)]
    return _structured(parameters, (group.KEY, str | None, dataclasses.field(default=label)), *unused)


def _structured(parameters: Iterable[inspect.Parameter], *first: Any) -> type:
    fields = list(first)
    for parameter in parameters:
        kind, default, description = parameter.annotation, parameter.default, ""
        if typing.get_origin(kind) is Annotated:
            kind, description, *_ = typing.get_args(kind)
        kind = kind if kind in _SCALARS else list[int] if kind == Sequence[int] else Any  # others are checked when used
        if isinstance(default, Choice) or (default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD):
            default = MISSING
        elif dataclasses.is_dataclass(default):
            kind = _structured(inspect.signature(type(default)).parameters.values())
            default = kind()
        elif isinstance(default, PLAIN):
            kind = kind | None if default is None and kind is not Any else kind
            default = list(default) if isinstance(default, tuple) else default
        else:  # an object, which a command line cannot give
            continue
        field = dataclasses.field(default_factory=lambda value=default: value, metadata={"help": description})  # type: ignore[misc]
        fields.append((parameter.name, kind, field))
    return dataclasses.make_dataclass("Options", fields)
