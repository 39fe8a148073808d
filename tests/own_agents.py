"""Agents as a user writes them, with nothing but the public names."""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Bounded, Categorical
from torchrl.modules import MLP, AdditiveGaussianModule, EGreedyModule, QValueActor, TanhModule, ValueOperator
from torchrl.objectives import DQNLoss, HardUpdate, SoftUpdate, TD3Loss

import lerobot_rl as lr

STATE = ("observation", "state")


class Weighted(lr.Agent):
    """Reward-weighted regression, with a baseline that is a bare tensor and a counter that is a bare number."""

    def __init__(self, spaces, device, *, width: int = 8, rate=1e-2):
        super().__init__(spaces, device)
        network = MLP(spaces.observations[STATE].shape[0], spaces.action.shape[0], num_cells=[width]).to(device)
        self.policy = TensorDictModule(network, [STATE], ["action"])
        self.optimisers = [torch.optim.Adam(network.parameters(), rate)]
        self.baseline = torch.zeros((), device=device)
        self.updates = 0

    def update(self, batch):
        self.updates += 1
        self.baseline += (batch["next", "reward"].mean() - self.baseline) / self.updates
        weights = (batch["next", "reward"] - self.baseline).exp()
        loss = (weights * (self.policy.module(batch[STATE]) - batch["action"]).square()).mean()
        self.optimisers[0].zero_grad()
        loss.backward()
        self.optimisers[0].step()
        return {"loss": loss, "updates_so_far": self.updates}


def dqn(spaces, device):
    spec = Categorical(spaces.choices)
    network = MLP(spaces.observations[STATE].shape[0], spaces.choices, num_cells=[32])
    actor = QValueActor(network, in_keys=[STATE], spec=spec, action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical")
    loss.make_value_estimator(gamma=0.5)
    policy = TensorDictSequential(actor, EGreedyModule(spec, annealing_num_steps=100))
    optimiser = torch.optim.Adam(loss.parameters(), 1e-2)
    return lr.LossAgent(policy, loss, optimiser, HardUpdate(loss, value_network_update_interval=7))


def td3(device="cpu"):
    """For `Reach`."""
    spec = Bounded(0.0, 4.0, (1,), device=device)
    actor = TensorDictSequential(
        TensorDictModule(MLP(1, 1, num_cells=[32], device=device), [STATE], ["raw"]),
        TanhModule(["raw"], ["action"], spec=spec),
    )
    critic = ValueOperator(MLP(2, 1, num_cells=[32, 32], device=device), in_keys=[STATE, "action"])
    loss = TD3Loss(actor, critic, action_spec=spec)
    loss.make_value_estimator(gamma=0.5)
    noise = AdditiveGaussianModule(spec, sigma_init=1.0, annealing_num_steps=200, device=device)
    optimiser = torch.optim.Adam(loss.parameters(), 5e-3)
    return lr.LossAgent(TensorDictSequential(actor, noise), loss, optimiser, SoftUpdate(loss, tau=0.1))
