"""What recurrent policies need of a batch, checked with TorchRL's own trackers and modules."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import SliceSampler
from torchrl.data.replay_buffers import Sequence, SubgoalTriplet, Transition
from torchrl.envs import (
    Compose,
    ExplorationType,
    GymEnv,
    GymWrapper,
    InitTracker,
    StepCounter,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import EGreedyModule, LSTMModule, QValueModule, set_recurrent_mode
from torchrl.objectives import DQNLoss, SoftUpdate

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same, make_episode

PLACE = "is_init", "step_count", ("next", "is_init"), ("next", "step_count"), ("collector", "traj_ids")


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """A recurrent policy, the steps that a stock collector made with it, and a buffer of those."""
    torch.manual_seed(0)
    env = TransformedEnv(GymEnv("CartPole-v1"), Compose(StepCounter(9), InitTracker()))
    lstm = LSTMModule(input_size=4, hidden_size=8, in_key="observation", out_key="memory")
    env.append_transform(lstm.make_tensordict_primer())
    env.set_seed(0)
    head = TensorDictModule(torch.nn.Linear(8, 2), ["memory"], ["action_value"])
    policy = TensorDictSequential(lstm, head, QValueModule(spec=env.action_spec))
    (steps,) = Collector(env, policy, frames_per_batch=60, total_frames=60)
    replay = lr.ExperienceReplay(tmp_path_factory.mktemp("played"), capacity=60, seed=0)
    replay.extend(steps)
    return policy, steps, replay


@pytest.mark.parametrize("sampler", [None, lr.WindowSampler(3)])
def test_batches_have_what_the_trackers_and_the_collector_gave(played, sampler):
    _, steps, replay = played
    batch = replay.view(sampler=sampler).sample(100)
    assert_same(batch, steps.select(*PLACE)[batch["index"]])
    assert torch.equal(replay["step_count"], steps["step_count"][: len(replay)])


def test_the_step_count_under_next_is_n_steps_on(played):
    batch = played[2].view(n_step=4).sample(50)
    assert torch.equal(batch["next", "step_count"], batch["step_count"] + batch["steps_to_next_obs"])


@pytest.mark.parametrize("key", [{}, {"traj_key": ("collector", "traj_ids")}])
def test_an_lstm_takes_flat_slices_apart(played, key):
    policy, steps, replay = played
    batch = replay.view(sampler=SliceSampler(slice_len=4, **key)).sample(40)
    assert batch["is_init"][:, 0].tolist() == [True, False, False, False] * 10
    with set_recurrent_mode(True):
        torch.testing.assert_close(policy(batch.exclude("memory"))["memory"], steps["memory"][batch["index"]])


def test_a_burn_in_rebuilds_the_state_that_the_policy_had(played):
    policy, steps, replay = played
    batch = replay.view(sampler=lr.WindowSampler(2, burn_in=8)).sample(30)
    with set_recurrent_mode(True):
        memory = policy(batch.select("observation", "is_init"))["memory"]
    torch.testing.assert_close(memory[:, 8:], steps["memory"][batch["index"][:, 8:]])


def test_recurrent_dqn_learns_from_windows_but_not_from_their_burn_in(played):
    policy, _, replay = played
    loss = DQNLoss(policy, action_space="one_hot")
    SoftUpdate(loss, tau=0.1)
    batch = replay.view(sampler=lr.WindowSampler(4, pad=True, burn_in=2)).sample(16)
    with set_recurrent_mode(True):
        value = loss(batch.clone())["loss"]
        batch["next", "reward"][~batch["collector", "mask"]] = 1e6
        assert loss(batch)["loss"] == value
    assert all(gradient.any() for gradient in torch.autograd.grad(value, list(policy[0].parameters())))


class Corridor(gymnasium.Env):
    """The first of four observations says which action the last step rewards."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.side - 1, 0]), {}

    def step(self, action):
        self.time += 1
        ends = self.time == 4
        return np.float32([0, self.time / 4]), float(ends and action == self.side), ends, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "size"),
    [(SliceSampler(slice_len=4), 128), (lr.WindowSampler(3, pad=True, burn_in=3), 32)],
    ids=["stock slices", "windows with a burn-in"],
)
def test_stock_recurrent_dqn_learns_to_remember(tmp_path, sampler, size):
    torch.manual_seed(0)
    env = TransformedEnv(GymWrapper(Corridor()), Compose(StepCounter(), InitTracker()))
    lstm = LSTMModule(input_size=2, hidden_size=16, in_key="observation", out_key="memory")
    env.append_transform(lstm.make_tensordict_primer())
    env.set_seed(0)
    head = TensorDictModule(torch.nn.Linear(16, 2), ["memory"], ["action_value"])
    policy = TensorDictSequential(lstm, head, QValueModule(spec=env.action_spec))
    loss = DQNLoss(policy, action_space="one_hot")
    updater, optimiser = SoftUpdate(loss, tau=0.1), torch.optim.Adam(policy.parameters(), 0.02)
    exploring = TensorDictSequential(policy, EGreedyModule(env.action_spec, eps_init=0.5))
    replay = lr.ExperienceReplay(tmp_path, capacity=200, sampler=sampler, batch_size=size)
    for steps in Collector(env, exploring, frames_per_batch=50, total_frames=300):
        replay.extend(steps)
        for _ in range(25):
            optimiser.zero_grad()
            with set_recurrent_mode(True):
                loss(replay.sample())["loss"].backward()
            optimiser.step()
            updater.step()
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        assert [float(env.rollout(4, policy)["next", "reward"].sum()) for _ in range(12)] == [1] * 12


def test_a_window_with_a_burn_in_has_its_priority_at_its_start(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 20, seed=0, sampler=lr.PrioritizedSampler(1, length=2, burn_in=3))
    replay.extend(make_episode(0, 10))
    batch = replay.sample(300)
    batch["td_error"] = torch.where(batch["collector", "mask"], batch["index"][:, 3:4] == 5, 9).float()
    replay.update_tensordict_priority(batch)
    assert set(replay.sample(50)["index"][:, 3].tolist()) == {5}


@pytest.mark.parametrize(
    ("unit", "equivalent"),
    [
        (Sequence(5, burn_in=2, bootstrap=1), "WindowSampler(6, pad=True, burn_in=2)"),
        (Sequence(5, "stop"), "WindowSampler(5)"),
        (Sequence(3, burn_in=1, dilation=2), "offsets={key: range(-2, 6, 2)}"),
        (SubgoalTriplet(), "Hindsight"),
    ],
    ids=["burn-in", "stop", "dilation", "goals"],
)
def test_a_stock_sample_unit_is_refused_with_its_equivalent(played, unit, equivalent):
    assert len(played[2].view(sample_unit=Transition()).sample(3)) == 3
    with pytest.raises(lr.LeRobotRLError) as refusal:
        played[2].view(sample_unit=unit)
    assert equivalent in str(refusal.value)
