"""Each update that is written directly gives the losses that TorchRL's gives, on the same batch and weights."""

import copy

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule
from torch import nn
from torchrl.modules import (
    FlowMatchingPolicy,
    IndependentNormal,
    OneStepPolicy,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import CQLLoss, FQLLoss, IQLLoss, SACLoss, SoftUpdate, TD3BCLoss

import lerobot_rl as lr
from lerobot_rl.agents.networks.blocks import gaussian_of
from lerobot_rl.testing.envs import countdown, random_play

STATE = ("observation", "state")
FROZEN = {"hidden": [16], "lr": 1e-30, "discount": 0.9}  # so that each loss of an update sees the same weights

pytestmark = pytest.mark.usefixtures("on_cpu")


class Calling(nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs):
        return self.call(self.network, *inputs)


def stock_critics(agent, state=STATE):
    def call(member, state, action):
        return member(torch.cat([state, action], -1))[0]

    ensemble = agent._critics.members
    members = [copy.deepcopy(ensemble) for _ in range(ensemble.size)]
    for number, member in enumerate(members):
        member.size = 1
        for weight in member.parameters():
            weight.data = weight.data[number : number + 1]
    return [ValueOperator(Calling(member, call), in_keys=[state, "action"]) for member in members]


def stock_actor(network, call, distribution, state=STATE):
    module = TensorDictModule(Calling(network, call), [state], ["loc", "scale"])
    return ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=distribution, default_interaction_type=InteractionType.RANDOM
    )


def soft_actor(head, state):
    mean, log_std = gaussian_of(head([state]))
    return mean, log_std.exp()


def check_losses(ours, theirs, **names):
    for name, stock in names.items():
        torch.testing.assert_close(ours[name], theirs[stock], rtol=1e-4, atol=1e-5)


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

    actor = stock_actor(agent._actor.head, soft_actor, TanhNormal)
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


class Drift(gymnasium.Env):
    """Three actions within ±1, so that a sum over them differs from a mean. Some episodes terminate."""

    observation_space = gymnasium.spaces.Box(-9, 9, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.uniform(-1, 1, 3).astype("f4"), 0
        return self.place, {}

    def step(self, action):
        self.place, self.time = self.place + action, self.time + 1
        return self.place, float(self.place.sum()), bool(self.place[0] > 1.5), self.time == 6, {}


@pytest.fixture(scope="module")
def drift(tmp_path_factory):
    replay = random_play(tmp_path_factory.mktemp("drift"), lr.make_env(Drift), 20)
    assert replay[:]["next", "terminated"].any() and replay[:]["next", "truncated"].any()
    return replay


def fix_noise(monkeypatch, noise):
    """Each of a state's several draws is the same, however a loss lays them out."""

    def draw(shape, **options):
        return noise.repeat_interleave(shape[0] // len(noise), 0) if len(shape) == 2 else noise.expand(shape)

    monkeypatch.setattr(torch, "randn_like", lambda like: draw(like.shape))
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", draw)
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda like, *bounds: draw(like.shape).sin())
    monkeypatch.setattr(torch.Tensor, "normal_", lambda like: draw(like.shape))
    monkeypatch.setattr(torch, "rand_like", lambda like: noise[:, :1].cos().abs())


@pytest.mark.parametrize("n_step", [1, 3])
def test_td3_bc(drift, monkeypatch, n_step):
    agent = lr.make_agent("td3_bc", lr.make_env(Drift), **FROZEN, n_step=n_step, policy_noise=0.4)
    actor = TensorDictModule(Calling(agent._actor.head, lambda head, state: head([state])), [STATE], ["action"])
    loss = TD3BCLoss(actor, stock_critics(agent), bounds=(-1, 1), policy_noise=0.4, loss_function="l2")
    batch = agent.view(drift).sample(64)
    fix_noise(monkeypatch, torch.randn(64, 3))
    theirs = stock_losses(loss, batch)
    check_losses(agent.update(batch), theirs, critic_loss="loss_qvalue", actor_loss="loss_actor")


@pytest.mark.parametrize("n_step", [1, 2])
def test_rebrac_against_its_equations_step_by_step(drift, n_step):
    """TorchRL has no ReBRAC."""
    settings = {"n_step": n_step, "policy_noise": 0, "actor_bc_coef": 0.3, "critic_bc_coef": 0.7}
    agent = lr.make_agent("rebrac", lr.make_env(Drift), **FROZEN, **settings)
    errors, values, distances = [], [], []
    for episode in drift.episodes():
        for t in range(len(episode)):
            ahead = episode[t : t + n_step]
            state, next_state = episode[STATE][t][None], ahead["next", *STATE][-1:]
            next_action = agent._actor.head([next_state])
            next_q = agent._critics([next_state], next_action).min()
            if t + n_step < len(episode):
                next_q = next_q - 0.7 * (next_action - episode["action"][t + n_step]).square().sum()
            target = sum(0.9**k * reward for k, reward in enumerate(ahead["next", "reward"]))
            target = target + 0.9 ** len(ahead) * next_q * ~ahead["next", "terminated"][-1]
            errors.append((agent._critics([state], episode["action"][t][None]) - target).square().sum())
            action = agent._actor.head([state])
            values.append(agent._critics([state], action).min())
            distances.append((action - episode["action"][t]).square().sum())
    errors, values, distances = map(torch.stack, (errors, values, distances))
    expected = {"critic": errors.mean(), "actor": 0.3 * distances.mean() - values.mean() / values.abs().mean()}
    check_losses(agent.update(agent.view(drift)[:]), expected, critic_loss="critic", actor_loss="actor")


@pytest.mark.parametrize("max_target_backup", [False, True])
def test_cql(drift, monkeypatch, max_target_backup):
    settings = {"actor_lr": 1e-30, "temperature": 0.3, "n_actions": 4, "max_target_backup": max_target_backup}
    agent = lr.make_agent("cql", lr.make_env(Drift), **FROZEN, **settings)
    actor = stock_actor(agent._actor.head, soft_actor, TanhNormal, "observation")
    options = {"min_q_weight": 5, "num_random": 4, "max_q_backup": max_target_backup, "loss_function": "l2"}
    loss = CQLLoss(actor, stock_critics(agent, "observation"), alpha_init=0.3, target_entropy=-3, **options)
    batch = agent.view(drift)[:64]
    fix_noise(monkeypatch, torch.randn(64, 3))
    theirs = stock_losses(loss, drift.view(flat=True)[:64])
    check_losses(agent.update(batch), theirs, critic_loss="loss_qvalue", actor_loss="loss_actor", cql_loss="loss_cql")
    theirs["loss_alpha"].backward()
    torch.testing.assert_close(agent._log_alpha[0].grad, loss.log_alpha.grad, rtol=1e-4, atol=1e-5)


def test_calql_is_cql_above_the_recorded_return_and_pushes_nothing_down_below_it(drift):
    def update(name, mc_return):
        torch.manual_seed(0)
        agent = lr.make_agent(name, lr.make_env(Drift), **FROZEN, max_target_backup=False, min_q_weight=1)
        batch = agent.view(drift)[:64].set("return_to_go", torch.full((64, 1), mc_return))
        return agent.update(batch), agent._critics.members.layers[-1].bias.grad[0]

    cql, cql_slope = update("cql", 0.0)
    torch.testing.assert_close(update("calql", -100.0), (cql, cql_slope))
    bounded, slope = update("calql", 100.0)
    assert bounded["cql_loss"] > 2 * 100
    torch.testing.assert_close(slope, cql_slope - 1)  # the soft maximum's slope of 1 is gone


def test_the_best_next_action_is_backed_up_by_its_lowest_critic(drift):
    agent = lr.make_agent("calql", lr.make_env(Drift), **FROZEN, actor_lr=1e-30, n_actions=5)
    batch = agent.view(drift)[:16].set("priority_weight", torch.ones(16))
    torch.manual_seed(0)
    candidates, _ = agent._proposals([batch["next", *STATE]])
    next_q = torch.stack([agent._critics([batch["next", *STATE]], each).amin(0) for each in candidates]).amax(0)
    target = batch["next", "reward"] + 0.9 * next_q * ~batch["next", "terminated"]
    expected = (agent._critics([batch[STATE]], batch["action"]) - target).square().mean(1).sum()
    torch.manual_seed(0)
    torch.testing.assert_close(agent.update(batch)["critic_loss"], expected)


@pytest.mark.parametrize(("chunk", "q_agg", "normalize"), [(1, "mean", False), (3, "min", True)])
def test_fql(drift, monkeypatch, chunk, q_agg, normalize):
    """To TorchRL's loss, a whole chunk is one action."""
    agent = lr.make_agent("fql", lr.make_env(Drift), **FROZEN, chunk=chunk, q_agg=q_agg, normalize_q_loss=normalize)
    flow = FlowMatchingPolicy(agent._flow.velocity_network, 3 * chunk, in_keys=[STATE])
    actor = OneStepPolicy(agent._actor.network, 3 * chunk, in_keys=[STATE])
    loss = FQLLoss(flow, actor, stock_critics(agent), q_aggregation=q_agg, normalize_q_loss=normalize)
    batch = agent.view(drift, action_chunk=chunk)[:]
    batch = batch[~batch["action_is_pad"].any(1)]
    fix_noise(monkeypatch, torch.randn(len(batch), 3 * chunk))
    theirs = stock_losses(loss, batch.clone().set("action", batch["action_chunk"].flatten(1)))
    ours = agent.update(batch)
    check_losses(ours, theirs, critic_loss="loss_qvalue", actor_loss="loss_actor", bc_flow_loss="loss_flow")


def test_fql_reads_nothing_from_the_padding_of_a_chunk(drift):
    agent, results = lr.make_agent("fql", lr.make_env(Drift), **FROZEN, chunk=3), []
    batch = agent.view(drift)[:]
    for padding in (-1.0, 1.0):
        batch["action_chunk"][batch["action_is_pad"]] = padding
        torch.manual_seed(0)
        results.append((agent.update(batch), agent.q(batch)))
    assert batch["action_is_pad"].any()
    torch.testing.assert_close(*results)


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


@pytest.mark.parametrize("name", ["sac", "iql", "rebrac", "calql", "fql", "tdmpc2"])
def test_importance_weights_scale_the_loss_and_errors_come_back(replay, name):
    loss = "reward_loss" if name == "tdmpc2" else "critic_loss"
    agent = lr.make_agent(name, countdown(), **FROZEN)
    batch, losses = agent.view(replay).sample(8), []
    for weight in (1.0, 0.25):
        torch.manual_seed(1)
        losses.append(agent.update(batch.set("priority_weight", torch.full(batch.shape, weight)))[loss])
    torch.testing.assert_close(losses[0] / 4, losses[1])
    assert batch["td_error"].shape == batch.shape
    assert batch["td_error"].std() > 0
