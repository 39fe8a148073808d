"""Agents by name: our own, those that a user has registered, and those in a user's package."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from lerobot_rl.agents.settings import (
    CloningSettings,
    FlowSettings,
    IQLSettings,
    LeRobotSettings,
    ResidualSettings,
    SACSettings,
    Settings,
    TDMPC2Settings,
)
from lerobot_rl.errors import ConfigError, search_working_directory, suggestion

OBJECT = "<object>"
"""Stands in saved options for what was given as a Python object, and cannot be made again from them."""

BASE = "base"
"""The setting of an agent that learns on top of another, which `init_from` fills in."""

OWN_AGENTS: dict[str, tuple[str, type]] = {
    "bc": ("bc:BehaviourCloning", CloningSettings),
    "flow": ("flow.agent:Flow", FlowSettings),
    "iql": ("iql:IQL", IQLSettings),
    "residual": ("residual.agent:Residual", ResidualSettings),
    "sac": ("sac:SAC", SACSettings),
    "tdmpc2": ("tdmpc2:TDMPC2", TDMPC2Settings),
}
_IN_CHECKPOINTS = OWN_AGENTS | {
    "classifier": ("classifier:Classifier", Settings),
    "lerobot": ("lerobot.agent:LeRobotAgent", LeRobotSettings),
}

_registered: dict[str, Callable[..., Any]] = {}


def register_agent(name: str, agent: Callable[..., Any]) -> None:
    """Let `make_agent`, `train` and `load_agent` know an agent by a name. Registering a name again replaces it.

    `agent` is a subclass of `Agent`, or a function from `spaces`, `device` and settings to an agent.
    """
    if not (isinstance(name, str) and name and ":" not in name and callable(agent)):
        raise ConfigError(f"register_agent takes a name without a colon, and a class; not {name!r} and {agent!r}.")
    if name in _IN_CHECKPOINTS:
        raise ConfigError(f"'{name}' is one of our own agents. Choose another name.")
    _registered[name] = agent


def agent_names() -> list[str]:
    return [*OWN_AGENTS, *_registered]


def builder_named(name: str) -> Callable[..., Any]:
    """The class or function behind a name that the user gave. A name such as "package:Class" is imported."""
    if name in _IN_CHECKPOINTS:
        return pkgutil.resolve_name(f"lerobot_rl.agents.{_IN_CHECKPOINTS[name][0]}")
    if name in _registered:
        return _registered[name]
    if ":" not in name:
        raise ConfigError(f"There is no agent '{name}'. {suggestion(name, agent_names())} Yours is package:Class.")
    search_working_directory()
    try:
        builder = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise ConfigError(f"Cannot import the agent '{name}': {error}.") from error
    if not callable(builder):
        raise ConfigError(f"'{name}' is neither a subclass of lerobot_rl.Agent nor a function that makes one.")
    return builder


def is_at_hand(name: str) -> bool:
    """Whether a name from a file may be used: that imports nothing, and calls only what the user has made an agent."""
    if name in _IN_CHECKPOINTS or name in _registered:
        return True
    module, _, attribute = name.partition(":")
    found = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    base = sys.modules.get("lerobot_rl.agents.base")  # without which nothing can be an agent
    return bool(base and inspect.isclass(found) and issubclass(found, base.Agent))


def settings_of(agent: str | Callable[..., Any]) -> list[inspect.Parameter]:
    """The keywords that an agent takes after `spaces` and `device`."""
    if isinstance(agent, str) and agent in _IN_CHECKPOINTS:
        return list(inspect.signature(_IN_CHECKPOINTS[agent][1]).parameters.values())
    builder = builder_named(agent) if isinstance(agent, str) else agent
    parameters = list(inspect.signature(builder).parameters.values())
    positional = [each for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    if len(positional) < 2 and not any(each.kind is each.VAR_POSITIONAL for each in positional):
        raise ConfigError(f"The agent '{agent}' must take spaces and device, and then its settings.")
    settings = [each for each in parameters if each not in positional[:2] and each.kind is not each.VAR_POSITIONAL]
    if (inherited := getattr(builder, "SETTINGS", None)) and any(each.kind is each.VAR_KEYWORD for each in settings):
        settings = [each for each in settings if each.kind is not each.VAR_KEYWORD]  # a subclass of one of ours
        settings += inspect.signature(inherited).parameters.values()
    return settings


def takes_base(agent: str | Callable[..., Any]) -> bool:
    return any(each.name == BASE for each in settings_of(agent))


def with_former_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved agent's name and settings. One that was saved without `flatten` gave only RGB images a CNN."""
    if isinstance(saved.get(BASE), dict):
        saved = saved | {BASE: with_former_settings(saved[BASE])}
    has_it = saved.get("name") in OWN_AGENTS and any(each.name == "flatten" for each in settings_of(saved["name"]))
    return saved | {"flatten": saved.get("flatten", True)} if has_it else saved
