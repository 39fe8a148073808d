"""`train`: from names or ready objects to the typed options of a run."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any

import gymnasium
import torch
from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.make import check_agent, place_of
from lerobot_rl.agents.registry import is_at_hand
from lerobot_rl.config.plain import plain
from lerobot_rl.envs.make import make_env
from lerobot_rl.envs.traits import recipe_of
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.sampling.hindsight import Hindsight
from lerobot_rl.robots.setups import Setup
from lerobot_rl.runs import decay
from lerobot_rl.runs.choices import OBJECT, AgentChoice, DatasetChoice
from lerobot_rl.runs.envs import Envs
from lerobot_rl.runs.folder import check_imports_nothing, defaults_for_resuming, leaves
from lerobot_rl.runs.init_from import inherited
from lerobot_rl.runs.named_robot import of_setup, with_setup
from lerobot_rl.runs.options import TrainOptions, choices_in, from_dict
from lerobot_rl.runs.result import Run
from lerobot_rl.runs.training_run import Objects, run_training
from lerobot_rl.training.batches import shaping_options
from lerobot_rl.training.learner import Callback

Named = str | Mapping[str, Any]

_GIVEN_APART = (
    "agent.name",
    "env.id",
    "dataset.name",
    "hindsight.reward",
    "init_from",
    "agent.base",
)  # as `Objects`, beside the options


def train(
    agent: Named | Agent | Callable[..., Agent] | EllipsisType = ...,
    env: Named | EnvBase | gymnasium.Env | Callable[[], Any] | EllipsisType | None = ...,
    dataset: Named | os.PathLike[str] | ExperienceReplay | EllipsisType | None = ...,
    *,
    callback: Callback | None = None,
    **options: Any,
) -> Run:
    """Do what `lerobot-rl train` does: learn offline, online or both, with checkpoints, scores and videos.

    Args:
        agent: A name, such as "sac" or "package:Class"; `{"name": "sac", "lr": 1e-3}`; a class; or an agent.
        env: An id; `{"id": "so101_lift", "cameras": True}`; an env; a function that makes one; or None for no env.
        dataset: A path; "scripted"; `{"path": "demos.pkl", "resize": 64}`; a buffer or a view; or None for no data.
        callback: Is given each row of metrics, with its `step`. If it returns True, the run is saved, scored and ended.
        options: The command's, such as `output_dir`, `online_steps`, `seed`, `eval={"episodes": 20}`, `source="ray"`.
            `init_from` also takes a `Run`, an agent, or a policy module.

    What is left out has the command's default or, with `resume=True`, the value that the run in `output_dir` saved.
    An interrupt saves the run before `KeyboardInterrupt` is raised.
    """
    if options.get("experiment") or options.get("config_dir"):
        raise ConfigError("Experiment files are for the command line. Give train their options as keywords.")
    if not (callback is None or callable(callback)):
        raise ConfigError(f"callback must be a function of the metrics, not {callback!r:.200}.")
    agent, env, dataset, options = plain(agent), plain(env), plain(dataset), plain(options)
    env = make_env(env) if isinstance(env, gymnasium.Env) else env
    described = {"agent": _describe_agent(agent), "env": _describe_env(env), "dataset": _describe_dataset(dataset)}
    given = options | {name: value for name, value in described.items() if value is not ...}
    given |= {group: {"name": given[group]} for group in ("source", "teleop") if isinstance(given.get(group), str)}
    if isinstance(hindsight := given.get("hindsight"), Hindsight):
        given["hindsight"] = {"share": hindsight.share, "strategy": hindsight.strategy, "reward": OBJECT}
    if isinstance(start := given.get("init_from"), Agent | torch.nn.Module):
        given["init_from"] = OBJECT
    elif not isinstance(start, str | os.PathLike | None):
        raise ConfigError(f"init_from must be a run, a checkpoint's path, an agent or a policy; not {start!r:.200}.")
    chosen = choices_in(TrainOptions, given)
    saved: dict[str, Any] = {}
    if given.get("resume"):
        saved = defaults_for_resuming(given.get("output_dir"), chosen, names_robot="robot" in given)
    elif isinstance(start, str | os.PathLike):
        saved = inherited(start, given.keys() & {"env", "dataset"}, chosen.get("agent"))
    elif isinstance(start, Agent) and start.agent_spec and not isinstance(agent, Agent):
        settings = decay.taken_out(_describe_agent(start))
        if chosen.get("agent") in (None, settings["name"]):
            saved = {"agent": settings}
    if "id" not in given.get("env", {}):
        check_imports_nothing(saved.get("env", {}))
    if setup := Setup.load(given["robot"]) if given.get("robot") else None:
        if given.get("env", {}).get("id", "robot") != "robot":
            raise ConfigError("robot= names an arm, so it cannot go with another env.")
        saved = with_setup(saved, setup, (given.get("teleop") or {}).get("name"), resuming=bool(given.get("resume")))
    typed = _typed(_over(saved, given))
    if env is not ...:
        named = frozenset({"id", *described["env"]})
        typed = dataclasses.replace(typed, env=dataclasses.replace(typed.env, named=named, given=named))
    if setup:
        typed = dataclasses.replace(typed, env=of_setup(typed.env, setup, in_person=True))
    ready = env if isinstance(env, EnvBase) else None
    objects = Objects(
        agent if isinstance(agent, Agent) or callable(agent) else None,
        Envs(typed.env, env if callable(env) and ready is None else None, ready),
        dataset if isinstance(dataset, ExperienceReplay) else None,
        callback,
        hindsight if isinstance(hindsight, Hindsight) else None,
        start if isinstance(start, Agent | torch.nn.Module) else None,
    )
    return run_training(typed, objects)


def _typed(given: dict[str, Any]) -> TrainOptions:
    for key, value in leaves(given):
        if isinstance(value, str) and value == OBJECT and key not in _GIVEN_APART:
            raise ConfigError(f"This run's {key} is a Python object. To resume it, give that again.")
    typed = from_dict(TrainOptions, given)
    if not decay.follows_length(typed.agent.name) or decay.SETTING in given.get("agent", {}):
        return typed
    settings = {**typed.agent.settings, decay.SETTING: typed.offline_steps}
    return dataclasses.replace(typed, agent=AgentChoice(typed.agent.name, settings))


def _over(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Within a group, what is given changes the saved settings."""
    merged = saved | given
    for name, value in given.items():
        if isinstance(value, Mapping) and isinstance(before := saved.get(name), Mapping):
            merged[name] = {**before, **value}
    return merged


def _describe_agent(agent: Any) -> Any:
    if isinstance(agent, Agent):
        agent_spec = check_agent(agent).agent_spec
        return (
            {"name": agent_spec.name, **agent_spec.settings}
            if agent_spec and is_at_hand(agent_spec.name)
            else {"name": OBJECT}
        )
    if callable(agent) and not isinstance(agent, torch.nn.Module):
        return {"name": place_of(agent) if is_at_hand(place_of(agent)) else OBJECT}
    if not isinstance(agent, str | Mapping | EllipsisType):
        raise ConfigError(
            f"agent must be a name, a dict, a class or an Agent, such as a LossAgent; not {agent!r:.200}."
        )
    return {"name": agent} if isinstance(agent, str) else agent


def _describe_env(env: Any) -> Any:
    if isinstance(env, EnvBase):
        return recipe if (recipe := recipe_of(env)) and not env.exceeds_recipe else {"id": OBJECT}
    if callable(env):
        return {"id": OBJECT}
    return env if isinstance(env, Mapping | EllipsisType) else {"id": env}


def _describe_dataset(dataset: Any) -> Any:
    if isinstance(dataset, ExperienceReplay):
        is_changed = dataset.storage.filters or dataset.storage.derived or dataset.has_transforms
        as_stored = not (is_changed or shaping_options(dataset))
        return {"path": str(dataset.root)} if as_stored else {"name": OBJECT}
    if dataset is None or (isinstance(dataset, str) and dataset in DatasetChoice.names()):
        return {"name": dataset or "none"}
    return dataset if isinstance(dataset, Mapping | EllipsisType) else {"path": dataset}
