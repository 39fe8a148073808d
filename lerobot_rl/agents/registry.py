"""`make_agent`."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent, Blueprint
from lerobot_rl.agents.catalogue import BASE, builder_named, is_at_hand, settings_of, takes_base
from lerobot_rl.agents.contract import TRAINED_ON
from lerobot_rl.agents.framing import frame_policy, small_view
from lerobot_rl.agents.network_agent import NetworkAgent
from lerobot_rl.agents.ranges import check_typical_action
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.tasks import tell_tasks, warn_of_ignored_tasks, with_tasks_listed
from lerobot_rl.envs.traits import recipe_of
from lerobot_rl.episode import ACTION
from lerobot_rl.errors import TO_GET_REWARDS, ConfigError, DatasetError, check_keywords
from lerobot_rl.frames.resize import Framing
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.description import transformed_keys
from lerobot_rl.replay.sampling.options import check_device


def make_agent(
    name: str | Callable[..., Agent],
    env: EnvBase | Spaces | None = None,
    dataset: ExperienceReplay | None = None,
    *,
    device: str | torch.device = "auto",
    compile: bool = False,
    resize: int | Sequence[int] | None = None,
    crop: Sequence[int] | Mapping[str, Any] | None = None,
    init_from: Agent | None = None,
    **settings: Any,
) -> Agent:
    """An untrained agent for an env, a dataset, or both, in which case they must fit.

    `name` is one of ours, a registered one, "package:Class", or a subclass of `Agent` itself.
    The dataset's exact statistics normalise the agent's inputs; the env's bounds limit its actions.
    With `resize` or `crop`, or a dataset that is such a view, it learns from small frames and acts on full-size ones.
    `init_from` is a trained agent: one of the same kind, whose weights, settings and normalisation it then has, or
    the base of an agent that learns on top of one.
    """
    if not isinstance(env, EnvBase | Spaces | None) or not isinstance(dataset, ExperienceReplay | None):
        raise ConfigError("make_agent takes an env from make_env, and then a dataset from load_dataset.")
    framing, settings = Framing.of(resize, crop), dict(with_tasks_listed(settings, dataset))
    if init_from is None:
        agent = build_agent(name, spaces_for(env, dataset, framing), device, settings)
    else:
        spaces = spaces_for(env, dataset, framing or check_agent(init_from).spaces.framing)
        agent = build_from(init_from, name, spaces, device, settings)
    agent.env_recipe = recipe_of(env)
    check_rewards(agent, dataset)
    if dataset is not None:
        warn_of_ignored_tasks(agent.policy, dataset)
        normalise(agent, dataset, init_from)
    elif isinstance(agent, NetworkAgent) and agent.needs_rewards and not agent.spaces.bounds:
        raise ConfigError(f"'{name}' needs the range of the actions: give the env bounds, or pass a dataset.")
    if compile:
        agent.compile()
    return agent


def normalise(agent: Agent, dataset: ExperienceReplay, init_from: Agent | None) -> None:
    """An agent that is trained further keeps the normalisation that its weights were learned with."""
    if init_from is None or not (agent.blueprint and _is_made_by(init_from, agent.blueprint.build)):
        agent.normalise_by(small_view(agent.spaces, dataset))


def build_from(
    source: Agent,
    kind: str | Callable[..., Agent],
    spaces: Spaces,
    device: str | torch.device,
    settings: Mapping[str, Any],
) -> Agent:
    """An agent that goes on from `source`, or has it as its base."""
    if source.spaces.schema:
        source.spaces.check_fits(spaces, ("init_from", "this run"), "Use data and an env like those it was trained on.")
        spaces = dataclasses.replace(spaces, meaning=spaces.meaning.completed_by(source.spaces.meaning))
    same_kind = _is_made_by(source, kind)
    if same_kind and source.blueprint:
        settings = {**source.blueprint.settings, **settings}
        settings |= {BASE: source.blueprint.settings[BASE]} if takes_base(kind) else {}
    elif takes_base(kind):
        settings = {**settings, BASE: base_for(kind, source)}
    elif not same_kind:
        raise ConfigError(
            f"init_from holds a '{name_of(source)}' agent. Train it further as that, or improve it with agent=residual."
        )
    agent = build_agent(kind, spaces, device, settings)
    try:
        if same_kind and takes_base(kind):
            Agent.start_from(agent, source)  # its own `start_from` expects a base
        else:
            agent.start_from(source)
    except (KeyError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"The weights in init_from do not fit these settings of the agent: {reason:.300}") from error
    return agent


def base_for(kind: str | Callable[..., Agent], source: Agent) -> dict[str, Any] | Agent:
    """The setting `base` of an agent that starts from `source`: a name and settings in JSON, where those suffice."""
    if not (source.blueprint and is_at_hand(source.blueprint.name)):
        return source
    if _is_made_by(source, kind):
        return source.blueprint.settings[BASE]
    try:
        return json.loads(json.dumps({"name": source.blueprint.name, **source.blueprint.settings}))
    except (TypeError, ValueError):
        return source


def _is_made_by(agent: Agent, kind: str | Callable[..., Agent]) -> bool:
    builder = builder_named(kind) if isinstance(kind, str) else kind
    return builder is (agent.blueprint.build if agent.blueprint else type(agent))


def spaces_for(env: EnvBase | Spaces | None, dataset: ExperienceReplay | None, framing: Framing) -> Spaces:
    """The env's or else the dataset's. Given both, they must fit."""
    if dataset is not None and not len(dataset):
        raise DatasetError(f"{dataset.root} has no steps to learn from.")
    recorded = None if dataset is None else Spaces.of_dataset(dataset)
    spaces = Spaces.of_env(env) if isinstance(env, EnvBase) else env or recorded
    if spaces is None:
        raise ConfigError("An agent needs an env or a dataset to take the observations and actions from.")
    if not framing and recorded and recorded.full_size and recorded.full_size == spaces.unframed.cameras:
        framing = recorded.framing
    spaces = spaces.framed(framing) if framing else spaces
    if dataset is None or recorded is None:
        return spaces
    recorded.check_fits(spaces, ("the dataset", "the env"), "Use the env it was recorded in, or none (env=none).")
    by_size = not recorded.meaning.shares_units_with(spaces.meaning) and ACTION not in transformed_keys(dataset)
    if spaces.bounds and by_size:
        actions = dataset.statistics([ACTION])[ACTION]
        check_typical_action(actions["mean"], actions["std"], spaces.bounds, "the dataset")
    return dataclasses.replace(spaces, meaning=spaces.meaning.completed_by(recorded.meaning))


def check_rewards(agent: Agent, dataset: ExperienceReplay | None) -> None:
    if dataset is not None and agent.needs_rewards and not dataset.has_rewards:
        raise DatasetError(f"'{name_of(agent)}' learns from rewards, and the dataset has none. {TO_GET_REWARDS}")


def name_of(agent: Agent) -> str:
    return agent.blueprint.name if agent.blueprint else place_of(type(agent))


def place_of(builder: Callable[..., Any]) -> str:
    """Where a class or a function can be imported from, as "package:Class"."""
    return f"{builder.__module__}:{getattr(builder, '__qualname__', type(builder).__qualname__)}"


def build_agent(
    kind: str | Callable[..., Agent], spaces: Spaces, device: str | torch.device, settings: Mapping[str, Any]
) -> Agent:
    if not (isinstance(kind, str) or callable(kind)):
        raise ConfigError(f"An agent is made from its name or its class, not from {type(kind).__name__}.")
    name, builder = (kind, builder_named(kind)) if isinstance(kind, str) else (place_of(kind), kind)
    parameters = settings_of(kind)
    settings = {key: value.item() if isinstance(value, np.generic) else value for key, value in settings.items()}
    check_keywords(settings, parameters, f"The agent '{name}'", "setting")
    if device == "auto":  # the networks are too small to gain from other accelerators than CUDA's
        device = "cuda" if torch.cuda.is_available() else "cpu"
    agent = check_agent(builder(spaces, check_device(device), **settings))
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    plain = {key: value for key, value in defaults.items() if isinstance(value, int | float | str | tuple | None)}
    agent.blueprint = Blueprint(name, plain | dict(settings), builder)
    adopt(agent, spaces)
    return agent


def adopt(agent: Agent, spaces: Spaces) -> None:
    """Give an agent that was put together directly, as a `LossAgent` is, its spaces and their framing."""
    agent.spaces = spaces
    setattr(agent.policy, TRAINED_ON, spaces.meaning)
    frame_policy(spaces, agent.policy)
    tell_tasks(agent.policy)


def check_agent(agent: object) -> Agent:
    kind = type(agent).__name__
    if not isinstance(agent, Agent):
        raise ConfigError(f"An agent must be a lerobot_rl.Agent, unlike {kind}. LossAgent wraps a TorchRL loss.")
    if not hasattr(agent, "sampling"):
        raise ConfigError(f"{kind}.__init__ must call super().__init__(spaces, device).")
    if not isinstance(getattr(agent, "policy", None), torch.nn.Module):
        raise ConfigError(f"{kind}.__init__ must set self.policy to a torch module, such as a TensorDictModule.")
    return agent
