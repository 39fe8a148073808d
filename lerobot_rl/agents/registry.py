"""`make_agent`."""

import dataclasses
from typing import Any

import torch
from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.bc import BehaviourCloning
from lerobot_rl.agents.classifier import Classifier
from lerobot_rl.agents.iql import IQL
from lerobot_rl.agents.sac import SAC
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.tdmpc2 import TDMPC2
from lerobot_rl.errors import ConfigError, DatasetError, check_known, suggestion
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.sampling.options import check_device

AGENTS: dict[str, type[Agent]] = {"bc": BehaviourCloning, "iql": IQL, "sac": SAC, "tdmpc2": TDMPC2}
_IN_CHECKPOINTS = AGENTS | {"classifier": Classifier}


def make_agent(
    name: str,
    env: EnvBase | Spaces | None = None,
    dataset: ExperienceReplay | None = None,
    *,
    device: str | torch.device = "auto",
    compile: bool = False,
    **settings: Any,
) -> Agent:
    """An untrained agent for an env, a dataset, or both, in which case they must fit.

    The dataset's exact statistics normalise the agent's inputs; the env's bounds limit its actions.
    """
    if not isinstance(env, EnvBase | Spaces | None) or not isinstance(dataset, ExperienceReplay | None):
        raise ConfigError("make_agent takes an env from make_env, and then a dataset from load_dataset.")
    if dataset is not None and not len(dataset):
        raise DatasetError(f"{dataset.root} has no steps to learn from.")
    recorded = None if dataset is None else Spaces.of_dataset(dataset)
    spaces = Spaces.of_env(env) if isinstance(env, EnvBase) else env or recorded
    if spaces is None:
        raise ConfigError("make_agent needs an env or a dataset to take the observations and actions from.")
    if recorded:
        recorded.check_fits(spaces, ("the dataset", "the env"), "Use the env it was recorded in, or none (env=none).")
    agent = build_agent(name, spaces, device, settings)
    if dataset is not None:
        if agent.needs_rewards and not dataset.has_rewards:
            raise DatasetError(f"'{name}' learns from rewards, and the dataset has none. Load it with final_reward=1.")
        agent.normalise_by(dataset)
    elif agent.needs_rewards and not spaces.bounds:
        raise ConfigError(f"'{name}' needs the range of the actions: give the env bounds, or pass a dataset.")
    if compile:
        agent.compile()
    return agent


def build_agent(name: str, spaces: Spaces, device: str | torch.device, settings: dict[str, Any]) -> Agent:
    if name not in _IN_CHECKPOINTS:
        raise ConfigError(f"There is no agent '{name}'. {suggestion(name, AGENTS)}")
    kind = _IN_CHECKPOINTS[name]
    known = [field.name for field in dataclasses.fields(kind.SETTINGS)]
    check_known(settings, known, f"The agent '{name}' has no setting")
    if device == "auto":  # the networks are too small to gain from other accelerators than CUDA's
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return kind(spaces, check_device(device), kind.SETTINGS(**settings))
