"""What an agent is, and `make_agent`."""

import inspect
from typing import Any, Protocol

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.envs import EnvBase

from lerobot_rl.agents.bc import BehaviourCloning
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.episode import as_key
from lerobot_rl.errors import ConfigError, DatasetError, suggestion
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.options import SampleOptions


class Agent(Protocol):
    """All that the learner loop knows of an algorithm."""

    spaces: Spaces
    needs_rewards: bool

    @property
    def policy(self) -> TensorDictModule:
        """Its `state_dict` is enough to act: it includes the normalisation."""

    @property
    def sampling(self) -> SampleOptions:
        """The options with which batches must be sampled."""

    def normalise_by(self, statistics: TensorDictBase) -> None: ...
    def update(self, batch: TensorDictBase) -> dict[str, torch.Tensor]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


AGENTS: dict[str, Any] = {"bc": BehaviourCloning}


def make_agent(
    name: str,
    env: EnvBase | None = None,
    dataset: ExperienceReplay | None = None,
    *,
    device: str | torch.device = "auto",
    **settings: Any,
) -> Agent:
    """An untrained agent for an env, a dataset, or both, in which case they must fit.

    The dataset's exact statistics normalise the agent's inputs and actions; the env's bounds limit its actions.
    """
    if dataset is not None and not len(dataset):
        raise DatasetError(f"{dataset.root} has no steps to learn from.")
    recorded = None if dataset is None else Spaces.of_dataset(dataset)
    spaces = recorded if env is None else Spaces.of_env(env)
    if spaces is None:
        raise ConfigError("make_agent needs an env or a dataset to take the observations and actions from.")
    if recorded:
        recorded.check_fits(spaces, ("the dataset", "the env"), "Use the env it was recorded in, or none (env=none).")
    agent = build_agent(name, spaces, device, settings)
    if dataset is not None:
        if agent.needs_rewards and not dataset.has_rewards:
            raise DatasetError(f"'{name}' learns from rewards, and the dataset has none. Load it with final_reward=1.")
        agent.normalise_by(dataset.statistics(_untransformed_keys(dataset, spaces)))
    return agent


def build_agent(name: str, spaces: Spaces, device: str | torch.device, settings: dict[str, Any]) -> Agent:
    if name not in AGENTS:
        raise ConfigError(f"There is no agent '{name}'. {suggestion(name, AGENTS)}")
    known = list(inspect.signature(AGENTS[name]).parameters)[2:]
    for setting in settings.keys() - set(known):
        raise ConfigError(f"The agent '{name}' has no setting '{setting}'. {suggestion(setting, known)}")
    return AGENTS[name](spaces, choose_device(device), **settings)


def choose_device(device: str | torch.device) -> torch.device:
    """ "auto" is CUDA where there is one. The networks are too small to gain from other accelerators."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise ConfigError(f"The device '{device}' cannot be used ({reason}). Try device=auto.") from error


def _untransformed_keys(dataset: ExperienceReplay, spaces: Spaces) -> list[Any]:
    """Statistics are of the stored values, so they do not apply to what a transform has written."""
    written = {as_key(key) for transform in dataset.transform for key in transform.out_keys or ()}
    return [key for key in spaces.schema if key in dataset.storage.columns() and key not in written]
