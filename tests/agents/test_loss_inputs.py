"""A `LossAgent` whose modules read a bare "observation", and the reading of its critics."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import CQLLoss, SACLoss, SoftUpdate

import lerobot_rl as lr
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.testing.backbones import save_resnet
from lerobot_rl.testing.envs import Reach, random_play
from tests.own_agents import STATE, dqn, td3

SHORT = {"batch_size": 32, "eval": {"episodes": 20, "videos": 0}}


def soft(kind, size, encoder=None, **options):
    network = torch.nn.Sequential(MLP(size, 2, num_cells=[32]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": 0.0, "high": 4.0},
    )
    critic = ValueOperator(MLP(size + 1, 1, num_cells=[32, 32]), in_keys=["observation", "action"])
    loss = kind(actor, critic, target_entropy=-1, alpha_init=0.02)
    loss.make_value_estimator(gamma=0.5)
    optimiser = torch.optim.Adam([*loss.parameters(), *(encoder.parameters() if encoder else ())], 3e-3)
    return lr.LossAgent(actor, loss, optimiser, SoftUpdate(loss, tau=0.1), encoder=encoder, **options)


def with_encoder(spaces, device, shift=1):
    encoder = lr.make_encoder(spaces, device=device, shift=shift)
    return soft(SACLoss, encoder.size, encoder)


def test_cql_trains_and_acts_on_flat_observations(tmp_path):
    env = lr.make_env(Reach)
    data = random_play(tmp_path / "data", env, 10)
    options = SHORT | {"offline_steps": 3, "online_steps": 5}
    run = lr.train(soft(CQLLoss, 1, flat=True), env, data.view(flat=True), output_dir=tmp_path / "run", **options)
    loaded = lr.load_agent(run.folder, agent=soft(CQLLoss, 1, flat=True))
    assert torch.equal(loaded.value(data[:]), run.agent.value(data.view(flat=True)[:]))
    with pytest.raises(lr.LeRobotRLError, match="flat=True to LossAgent"):
        lr.train(soft(CQLLoss, 1), env, data.view(flat=True), output_dir=tmp_path / "other", **options)


@pytest.mark.slow
def test_a_stock_loss_learns_from_pixels_through_our_encoder(tmp_path):
    env = lr.make_env(Reach, camera=True)
    data = random_play(tmp_path / "data", env, 100)
    run = lr.train(with_encoder, env, data, offline_steps=500, output_dir=tmp_path / "run", **SHORT)
    assert run.scores["avg_sum_reward"] > -1.2  # random play earns about -2


@pytest.mark.parametrize("frozen", [False, True])
def test_the_encoder_has_its_settings_and_is_saved_with_the_policy(tmp_path, frozen):
    env = lr.make_env(Reach, camera=True)
    data = lr.ExperienceReplay(tmp_path / "data", 100)
    for task in ("lift", "push"):
        list(lr.rollout(env, None, 2, seed=0, replay=data, task=task))
    backbone = str(save_resnet(tmp_path / "resnet", seed=0)) if frozen else None

    def make(dataset):
        encoder = lr.make_encoder(env, dataset, history=2, resize=12, backbone=backbone, tasks=["lift", "push"])
        return soft(CQLLoss, encoder.size, encoder, sampler=lr.PrioritizedSampler(), n_step=2)

    agent = make(data)
    before = [weight.clone() for weight in agent.policy.encoder.parameters()]
    batch = agent.view(data).sample(8)
    agent.update(batch)
    assert batch["td_error"].std() > 0
    assert not any(map(torch.equal, before, agent.policy.encoder.parameters()))
    assert (("observation", "image") in batch.keys(True)) != frozen

    loaded = lr.load_agent(lr.save_agent(agent, tmp_path / "saved"), agent=make(None))
    assert torch.equal(loaded.q(batch), agent.q(batch))
    episode = next(lr.rollout(env, loaded.policy, task="push"))
    assert episode["observation", "image"].shape[1:] == data.schema["observation", "image"].shape


def test_an_encoder_that_no_optimiser_has_is_refused():
    plain = td3()
    with pytest.raises(lr.LeRobotRLError, match=r"encoder.parameters\(\)"):
        lr.LossAgent(
            plain.policy, plain.loss, plain.optimisers, encoder=lr.make_encoder(lr.make_env(Reach, camera=True))
        )


def test_the_values_of_stock_losses_are_their_own_predictions(tmp_path):
    batch = random_play(tmp_path / "reach", lr.make_env(Reach), 3)[:]
    agent = td3()
    torch.testing.assert_close(agent.q(batch)[:, 0], agent.loss.value_loss(batch)[1]["pred_value"].mean(0))

    env = lr.make_env("CartPole-v1")
    batch = random_play(tmp_path / "pole", env, 1)[:]
    agent = dqn(Spaces.of_env(env), "cpu")
    values = agent.policy[0](batch.select(STATE))["action_value"]
    torch.testing.assert_close(agent.value(batch)[:, 0], values.amax(1))
    torch.testing.assert_close(agent.q(batch)[:, 0], values[range(len(batch)), batch["action"]])
    with pytest.raises(lr.LeRobotRLError, match="no critics"):
        lr.make_agent("bc", env).value(batch)
