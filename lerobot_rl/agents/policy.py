"""The policy of our own agents, and the features of its frozen backbone, which travel with its episodes."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, exploration_type

from lerobot_rl.agents.networks.backbone import FrozenBackbone


class NetworkPolicy(TensorDictModule):
    """A policy whose `state_dict` is enough to act: it includes the normalisation and the action bounds.

    It explores unless TorchRL's exploration type says otherwise or, where none is set, it is in `eval` mode.
    Subclasses define `act`. The network has a `encoder`, and `actions` that convert to and from the env's.
    """

    is_same_in_batches = True  # see `contract.is_same_in_batches`

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network, in_keys=network.perception.keys, out_keys=["action"])  # type: ignore[union-attr]
        encoder = self.module.perception
        self.observation_history = encoder.history if encoder.history > 1 else None
        self.known_tasks = encoder.tasks

    @torch.no_grad()
    def forward(self, step: TensorDictBase) -> TensorDictBase:
        # Reshaping a TensorDict takes as long as a small network, and this class's own `act` takes any batch size.
        is_ready = step.ndim == 1 or type(self).act is NetworkPolicy.act
        actions = self.act(step if is_ready else step.reshape(-1), is_exploring(self))
        return step.set("action", actions.reshape(step.shape + actions.shape[1:]).to(step[self.in_keys[0]].device))

    def act(self, steps: TensorDictBase, explore: bool) -> torch.Tensor:
        """The env's action for each of `[N]` steps."""
        return self.module.actions.inverse(self.module.act(self.module.perception(steps, acting=True), explore))

    def typical_action(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The mean and the deviation of its actions, if it knows them."""
        return self.module.actions.typical()


def is_exploring(policy: nn.Module) -> bool:
    kind = exploration_type()
    return policy.training if kind is None else kind is ExplorationType.RANDOM


def frozen_backbone(policy: object) -> FrozenBackbone | None:
    return policy.module.perception.frozen if isinstance(policy, NetworkPolicy) else None


def add_features(policy: object, episode: TensorDictBase) -> TensorDictBase:
    """An episode that a policy has just played, with its frozen backbone's features, to send to another process."""
    return policy.module.perception.add_features(episode) if isinstance(policy, NetworkPolicy) else episode


def take_features(policy: object, episode: TensorDictBase) -> TensorDictBase:
    """The episode without those features. They are remembered, so that a buffer need not compute them again."""
    return policy.module.perception.take_features(episode) if isinstance(policy, NetworkPolicy) else episode
