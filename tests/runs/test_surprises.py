"""What a notebook hands to `lr.train` is used as it is, or refused."""

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import RewardScaling, TransformedEnv

import lerobot_rl as lr
from lerobot_rl.cli.config.multirun import _alternatives
from lerobot_rl.envs.wrappers.intervention import unaided
from lerobot_rl.robots.inputs import OutcomeKey
from lerobot_rl.testing.envs import Reach, random_play
from lerobot_rl.training.checkpoints import Checkpoint
from tests.commands import compose
from tests.runs.small_runs import SAC, SMALL

STATE = ("observation", "state")

pytestmark = pytest.mark.usefixtures("cli")


class Operator:
    attach = begin = close = lambda *arguments: None

    def act(self, observation, info):
        return np.ones(Reach().action_space.shape, "f4")

    def outcome_key(self, ended):
        return OutcomeKey.SUCCESS


class Late(lr.Agent):
    needs_rewards = False

    def __init__(self, spaces, device, *, activation=torch.nn.ReLU):
        super().__init__(spaces, device)
        layer = torch.nn.Linear(spaces.observations[STATE].shape[0], spaces.action.shape[0])
        self.policy = TensorDictModule(torch.nn.Sequential(layer, activation()), [STATE], ["action"])
        self.mean = None

    def update(self, batch):
        self.mean = batch["action"].mean()
        return {}


@pytest.fixture
def demos():
    return random_play("demos", lr.make_env(Reach), 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lr.make_env("Reach-v0", teleop=Operator()),
        lambda: TransformedEnv(lr.make_env("Reach-v0"), RewardScaling(0, 100)),
    ],
)
def test_an_env_is_not_made_again_without_what_was_put_around_it(make):
    with pytest.raises(lr.LeRobotRLError, match="Python object, which cannot be given fps"):
        lr.train(SAC, make(), None, online_steps=5, fps=1000, **SMALL)


@pytest.mark.parametrize("hardware", [False, True])
def test_in_an_evaluation_an_operator_never_drives_but_judges_hardware(hardware):
    env = lr.make_env(type("Arm", (Reach,), {"is_hardware": hardware}), teleop=Operator())
    with unaided(env):
        (episode,) = lr.rollout(env, lambda step: step.set("action", env.action_spec.zero()), 1, max_steps=3)
    assert not episode["action"].any()
    assert len(episode) == (1 if hardware else 3)


def test_a_callbacks_mistake_loses_no_update(demos):
    with pytest.raises(KeyError, match="pc_success"):
        lr.train(SAC, None, demos, offline_steps=20, output_dir="run", callback=lambda row: row["pc_success"], **SMALL)
    assert Checkpoint.find("run").step == 5


def test_numpy_numbers_are_numbers(demos):
    run = lr.train(SAC | {"n_step": np.int64(2)}, Reach, demos, offline_steps=np.int64(2), seed=np.int64(1), **SMALL)
    assert lr.load_agent(run.folder).sampling["n_step"] == 2


def test_an_attribute_that_starts_as_none_is_restored(demos):
    agent = lr.make_agent(Late, dataset=demos, activation=torch.nn.Tanh)
    agent.update(demos.sample(4))
    lr.save_agent(agent, "saved")
    with pytest.raises(lr.LeRobotRLError, match="put together in Python"):
        lr.load_agent("saved", agent=Late)  # which would have another activation
    again = lr.load_agent("saved", agent=lr.make_agent(Late, dataset=demos, activation=torch.nn.Tanh))
    assert again.mean == agent.mean


def test_a_spent_learning_rate_is_told(demos, caplog):
    agent = lr.make_agent("bc", dataset=demos, hidden=[8], decay_steps=1)
    agent.update(demos.sample(4))
    assert "decayed" not in caplog.text
    agent.update(demos.sample(4))
    assert "decayed" in caplog.text


def test_a_policy_inside_a_sequence_is_reset():
    env, resets = lr.make_env(Reach), []
    inner = TensorDictModule(lambda state: env.action_spec.zero(), [STATE], ["action"])
    inner.reset = lambda: resets.append(1)
    list(lr.rollout(env, TensorDictSequential(inner), 2, max_steps=2))
    assert len(resets) == 2


def test_an_experiment_takes_another_dataset_or_no_env():
    assert compose("train", ["experiment=so101_rlpd", "dataset=none"])["dataset"] == {"name": "none", "path": None}
    assert "noise" not in compose("train", ["experiment=so101_iql", "dataset=so101_lift"])["dataset"]
    assert compose("train", ["experiment=so101_cameras", "env=none"])["env"] == {"id": None}
    with pytest.raises(lr.LeRobotRLError, match="no option 'dataset.noise'"):
        compose("train", ["dataset.noise=0.1"])


def test_a_sweeps_values_stay_as_they_were_typed():
    assert _alternatives("device=cuda:0,cuda:1") == ["device=cuda:0", "device=cuda:1"]
    assert _alternatives("agent.hidden=[8,8],[4]") == ["agent.hidden=[8,8]", "agent.hidden=[4]"]
