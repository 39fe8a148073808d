"""Each update that is written directly gives the losses that TorchRL's gives, on the same batch and weights."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule
from torch import nn
from torchrl.modules import IndependentNormal, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import IQLLoss, SACLoss, SoftUpdate

import lerobot_rl as lr
from lerobot_rl.agents.networks.blocks import gaussian_of
from lerobot_rl.testing.envs import countdown, random_play

STATE = ("observation", "state")
FROZEN = {"hidden": [16], "lr": 1e-30, "discount": 0.9}  # so that each loss of an update sees the same weights


class Calling(nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs):
        return self.call(self.network, *inputs)


def stock_critics(agent):
    def call(member, state, action):
        return member(torch.cat([state, action], -1))

    return [ValueOperator(Calling(member, call), in_keys=[STATE, "action"]) for member in agent._critics.members]


def stock_actor(network, call, distribution):
    module = TensorDictModule(Calling(network, call), [STATE], ["loc", "scale"])
    return ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=distribution, default_interaction_type=InteractionType.RANDOM
    )


@pytest.fixture
def replay(tmp_path):
    replay = random_play(tmp_path, countdown(), 10)
    for episode in lr.rollout(countdown(), None, 10, seed=1, max_steps=2):
        replay.extend(episode)
    assert replay[:]["next", "terminated"].any() and replay[:]["next", "truncated"].any()
    return replay


@pytest.fixture
def same_noise(monkeypatch):
    noise = torch.randn(64, 1)
    monkeypatch.setattr(torch, "randn_like", lambda like: noise)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *arguments, **options: noise)


def stock_losses(loss, batch):
    SoftUpdate(loss, tau=0.005)
    loss.make_value_estimator(gamma=0.9)
    return loss(batch.clone())


@pytest.mark.parametrize("n_step", [1, 3])
def test_sac(replay, same_noise, n_step):
    agent = lr.make_agent("sac", countdown(), **FROZEN, n_step=n_step, temperature=0.3, entropy_backup=True)

    def call(head, state):
        mean, log_std = gaussian_of(head([state]))
        return mean, log_std.exp()

    actor = stock_actor(agent._actor.head, call, TanhNormal)
    loss = SACLoss(actor, stock_critics(agent), alpha_init=0.3, target_entropy=-0.5, loss_function="l2")
    batch = agent.view(replay).sample(64)
    theirs, ours = stock_losses(loss, batch), agent.update(batch)
    for name, stock in [("critic_loss", "loss_qvalue"), ("actor_loss", "loss_actor"), ("entropy", "entropy")]:
        torch.testing.assert_close(ours[name], theirs[stock], rtol=1e-4, atol=1e-5)
    theirs["loss_alpha"].backward()
    torch.testing.assert_close(agent._log_alpha[0].grad, loss.log_alpha.grad, rtol=1e-4, atol=1e-5)


def test_iql(replay):
    agent = lr.make_agent("iql", countdown(), **FROZEN, expectile=0.8, beta=2.0)

    def call(network, state):
        mean, log_std = network([state])
        return mean, log_std.exp().expand_as(mean)

    value = ValueOperator(Calling(agent._value, lambda head, state: head([state])), in_keys=[STATE])
    actor = stock_actor(agent._actor, call, IndependentNormal)
    loss = IQLLoss(actor, stock_critics(agent), value, temperature=2.0, expectile=0.8, loss_function="l2")
    batch = agent.view(replay).sample(64)
    theirs, ours = stock_losses(loss, batch), agent.update(batch)
    for name, stock in [("critic_loss", "loss_qvalue"), ("actor_loss", "loss_actor"), ("value_loss", "loss_value")]:
        torch.testing.assert_close(ours[name], theirs[stock], rtol=1e-4, atol=1e-5)


def test_tdmpc2_on_padded_windows(replay):
    agent = lr.make_agent("tdmpc2", countdown(), hidden=[16], lr=1e-2, discount=0.9)
    for _ in range(5):  # its values start out all alike
        agent.update(agent.view(replay).sample(64))
    batch = agent.view(replay).sample(64)
    assert not batch["collector", "mask"].all()
    flat = TensorDict(batch.select("action", "collector", ("next", "reward"), ("next", "terminated")), batch.shape)
    flat.update({"observation": batch[STATE], ("next", "observation"): batch["next", *STATE]})
    torch.manual_seed(1)
    _, theirs = agent._stock.model_loss(flat)
    torch.manual_seed(1)
    ours = agent.update(batch)
    for name in ("consistency", "reward", "value"):
        torch.testing.assert_close(ours[f"{name}_loss"], theirs[f"loss_{name}"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("name", "loss"), [("sac", "critic_loss"), ("iql", "critic_loss"), ("tdmpc2", "reward_loss")])
def test_importance_weights_scale_the_loss_and_errors_come_back(replay, name, loss):
    agent = lr.make_agent(name, countdown(), **FROZEN)
    batch, losses = agent.view(replay).sample(8), []
    for weight in (1.0, 0.25):
        torch.manual_seed(1)
        losses.append(agent.update(batch.set("priority_weight", torch.full(batch.shape, weight)))[loss])
    torch.testing.assert_close(losses[0] / 4, losses[1])
    assert batch["td_error"].shape == batch.shape
    assert batch["td_error"].std() > 0
