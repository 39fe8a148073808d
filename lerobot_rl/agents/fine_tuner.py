"""`FineTuner`: what the learner needs of an agent that improves a base policy, to follow `training.fine_tuning`."""

import abc
from typing import Protocol

from tensordict import TensorDictBase

from lerobot_rl.agents.base import Agent, Metrics


class Rounds(Protocol):
    @property
    def trial_episodes(self) -> int: ...

    @property
    def retrain_after(self) -> int: ...

    @property
    def retrain_steps(self) -> int: ...


class FineTuner(Agent):
    @property
    @abc.abstractmethod
    def rounds(self) -> Rounds: ...

    @property
    @abc.abstractmethod
    def is_warm(self) -> bool:
        """Whether `update` would change the policy yet."""

    @property
    @abc.abstractmethod
    def can_retrain(self) -> bool: ...

    @abc.abstractmethod
    def update_with_caution(self, batch: TensorDictBase, caution: float) -> Metrics:
        """An `update` that pulls the policy so many times as hard toward its base. At infinity it stays as it is."""

    @abc.abstractmethod
    def base_to_retrain(self, noise_scale: float) -> Agent:
        """The base's own agent with a copy of its weights, for `retrain_steps` updates, with its state noise scaled."""

    @abc.abstractmethod
    def take_base(self, retrained: Agent) -> None:
        """From now on the policy acts as that agent's does. Views that `view` made earlier are of no more use."""
