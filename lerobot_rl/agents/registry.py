"""Agents by name: our own, those that a user has registered, and those in a user's package. This needs no torch."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from lerobot_rl.agents import settings as own
from lerobot_rl.agents.residual.settings import ResidualSettings
from lerobot_rl.config.registry import Lazy, Registry, load
from lerobot_rl.errors import ConfigError, search_working_directory, suggestion

BASE = "base"
"""The setting of an agent that learns on top of another, which `init_from` fills in."""


class AgentEntry(NamedTuple):
    build: Lazy
    settings: type | None = None  # a dataclass of them, so that `--help` need not import the agent
    is_trainable: bool = True  # by `train`; the others only come out of checkpoints


AGENTS = Registry(
    "agent",
    {
        "bc": AgentEntry("lerobot_rl.agents.bc:BehaviourCloning", own.CloningSettings),
        "calql": AgentEntry("lerobot_rl.agents.calql:CalQL", own.CalQLSettings),
        "cql": AgentEntry("lerobot_rl.agents.calql:CQL", own.CQLSettings),
        "flow": AgentEntry("lerobot_rl.agents.flow.agent:Flow", own.FlowSettings),
        "fql": AgentEntry("lerobot_rl.agents.fql:FQL", own.FQLSettings),
        "iql": AgentEntry("lerobot_rl.agents.iql:IQL", own.IQLSettings),
        "rebrac": AgentEntry("lerobot_rl.agents.rebrac:ReBRAC", own.ReBRACSettings),
        "residual": AgentEntry("lerobot_rl.agents.residual.agent:Residual", ResidualSettings),
        "sac": AgentEntry("lerobot_rl.agents.sac:SAC", own.SACSettings),
        "td3_bc": AgentEntry("lerobot_rl.agents.rebrac:TD3BC", own.TD3BCSettings),
        "tdmpc2": AgentEntry("lerobot_rl.agents.tdmpc2:TDMPC2", own.TDMPC2Settings),
        "classifier": AgentEntry("lerobot_rl.agents.classifier:Classifier", own.Settings, is_trainable=False),
        "lerobot": AgentEntry("lerobot_rl.agents.lerobot.agent:LeRobotAgent", own.LeRobotSettings, is_trainable=False),
    },
    importable=True,
)


def register_agent(name: str, agent: Callable[..., Any]) -> None:
    """Let `make_agent`, `train` and `load_agent` know an agent by a name.

    Args:
        name: Registering a name again replaces it.
        agent: A subclass of `Agent`, or a function from `spaces`, `device` and settings to an agent.

    Example:
        ```python
        from tensordict.nn import TensorDictModule

        class Still(lr.Agent):
            needs_rewards = False

            def __init__(self, spaces, device):
                super().__init__(spaces, device)
                self.policy = TensorDictModule(lambda state: state[..., :4] * 0, [("observation", "state")], ["action"])

            def update(self, batch):
                return {}

        lr.register_agent("still", Still)
        agent = lr.make_agent("still", dataset=lr.load_dataset("so101_lift"))
        ```
    """
    if not callable(agent):
        raise ConfigError(f"register_agent takes a name and a class, not {agent!r}.")
    AGENTS.register(name, AgentEntry(agent))


def agent_names() -> list[str]:
    return [name for name, entry in AGENTS.items() if entry.is_trainable]


def builder_of(agent: str | Callable[..., Any]) -> Callable[..., Any]:
    """The class or function behind a name that the user gave. A name such as "package:Class" is imported."""
    if not isinstance(agent, str):
        return agent
    if agent in AGENTS:
        return load(AGENTS[agent].build)
    if ":" not in agent:
        raise ConfigError(f"There is no agent '{agent}'. {suggestion(agent, agent_names())} Yours is package:Class.")
    search_working_directory()
    try:
        builder = pkgutil.resolve_name(agent)
    except (AttributeError, ImportError, ValueError) as error:
        raise ConfigError(f"Cannot import the agent '{agent}': {error}.") from error
    if not callable(builder):
        raise ConfigError(f"'{agent}' is neither a subclass of lerobot_rl.Agent nor a function that makes one.")
    return builder


def is_at_hand(name: str) -> bool:
    """Whether a name from a file may be used: that imports nothing, and calls only what the user has made an agent."""
    if name in AGENTS:
        return True
    module, _, attribute = name.partition(":")
    found = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    base = sys.modules.get("lerobot_rl.agents.base")  # without which nothing can be an agent
    return bool(base and inspect.isclass(found) and issubclass(found, base.Agent))


def settings_of(agent: str | Callable[..., Any]) -> list[inspect.Parameter]:
    """The keywords that an agent takes after `spaces` and `device`."""
    declared = AGENTS[agent].settings if isinstance(agent, str) and agent in AGENTS else None
    if declared:
        return list(inspect.signature(declared).parameters.values())
    builder = builder_of(agent)
    parameters = list(inspect.signature(builder).parameters.values())
    positional = [each for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    if len(positional) < 2 and not any(each.kind is each.VAR_POSITIONAL for each in positional):
        raise ConfigError(f"The agent '{agent}' must take spaces and device, and then its settings.")
    settings = [each for each in parameters if each not in positional[:2] and each.kind is not each.VAR_POSITIONAL]
    named = [each for each in settings if each.kind is not each.VAR_KEYWORD]
    inherited = getattr(builder, "SETTINGS", None)
    if inherited and named != settings:  # one of ours, or a subclass that passes their keywords on
        return named + list(inspect.signature(inherited).parameters.values())
    return settings


def takes_base(agent: str | Callable[..., Any]) -> bool:
    return any(each.name == BASE for each in settings_of(agent))
