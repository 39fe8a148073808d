"""With n-step returns, TorchRL's losses discount the rewards and the next value alike."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import MLP, NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives.value import advantages

import lerobot_rl as lr
from lerobot_rl.errors import ConfigError
from lerobot_rl.testing.episodes import make_episode

STATE = ("observation", "state")
SPEC = Bounded(-1, 1, (2,))


def loss_and_policy(name):
    head = TensorDictModule(torch.nn.Sequential(MLP(2, 4, depth=0), NormalParamExtractor()), [STATE], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], spec=SPEC, distribution_class=TanhNormal)
    steady = TensorDictModule(MLP(2, 2, depth=0), [STATE], ["action"])
    critic, value = ValueOperator(MLP(4, 1, depth=0), [STATE, "action"]), ValueOperator(MLP(2, 1, depth=0), [STATE])
    kind = getattr(objectives, name)
    if name in ("TD3Loss", "TD3BCLoss"):
        return kind(steady, critic, action_spec=SPEC), steady
    if name == "DDPGLoss":
        return kind(steady, critic), steady
    return (kind(actor, critic, value) if name == "IQLLoss" else kind(actor, critic)), actor


def agent_of(name, estimator=None, **sampling):
    loss, policy = loss_and_policy(name)
    loss.make_value_estimator(estimator, gamma=0.5)
    return lr.LossAgent(policy, loss, torch.optim.SGD(loss.parameters(), 0), **sampling)


@pytest.fixture
def replay():
    replay = lr.ExperienceReplay(None, 100)
    episode = make_episode(0, 6, image=False)
    replay.extend(episode.update({"action": episode["action"] / 10, ("next", "reward"): torch.ones(6, 1)}))
    return replay


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("asker", ["agent", "buffer"])
@pytest.mark.parametrize("name", ["SACLoss", "IQLLoss", "TD3Loss", "TD3BCLoss", "DDPGLoss", "REDQLoss", "CrossQLoss"])
def test_each_loss_raises_its_one_discount_to_the_steps_that_were_summed(replay, monkeypatch, name, asker):
    discounts, estimate = [], advantages.td0_return_estimate
    monkeypatch.setattr(
        advantages, "td0_return_estimate", lambda **given: discounts.append(given["gamma"]) or estimate(**given)
    )
    agent = agent_of(name, n_step=3) if asker == "agent" else agent_of(name)
    batch = agent.view(replay if asker == "agent" else replay.view(n_step=3))[:]
    agent.update(batch)
    assert batch["next", "reward"][:, 0].tolist() == [1.75, 1.75, 1.75, 1.75, 1.5, 1]
    assert [each.flatten().tolist() for each in discounts] == [[0.125, 0.125, 0.125, 0.125, 0.25, 0.5]]


def test_a_second_discount_is_refused():
    with pytest.raises(ConfigError, match="gamma=0.9, but SACLoss discounts by 0.5"):
        agent_of("SACLoss", n_step=3, gamma=0.9)


def test_an_estimator_that_sums_rewards_itself_is_refused():
    with pytest.raises(ConfigError, match="TD1Estimator"):
        agent_of("SACLoss", objectives.ValueEstimators.TD1, n_step=3)
