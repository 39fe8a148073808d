import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import lerobot_rl as lr
from lerobot_rl.testing.envs import countdown
from lerobot_rl.testing.episodes import make_episode
from tests.layouts import flat, save

STATE = ("observation", "state")


def train(agent, dataset, updates):
    batches = agent.view(dataset, batch_size=64)
    for _ in range(updates):
        agent.update(batches.sample())


@pytest.fixture
def ramp(tmp_path):
    """Demonstrations in which the action at step t is t / 10."""
    replay = lr.ExperienceReplay(tmp_path, capacity=1000)
    for episode in lr.rollout(countdown(), lambda step: step.set("action", step[STATE][1:] / 10), 20, seed=0):
        replay.extend(episode)
    return replay


@pytest.mark.parametrize("chunk", [1, 3])
def test_it_clones_demonstrations(ramp, chunk):
    agent = lr.make_agent("bc", countdown(), ramp, chunk=chunk, hidden=[64], lr=1e-2, decay_steps=300)
    assert isinstance(agent.policy, TensorDictModule)
    train(agent, ramp, 300)
    for episode in lr.rollout(countdown(num_envs=3), agent.policy, 9, seed=1):
        torch.testing.assert_close(episode["action"][:, 0], torch.arange(len(episode)) / 10, atol=0.03, rtol=0)


def test_each_envs_queue_is_played_in_order_and_cleared_on_its_reset():
    policy = lr.make_agent("bc", countdown(), chunk=3).policy

    def at(value, counts):
        return TensorDict({STATE: torch.full((2, 2), value), "step_count": torch.tensor(counts)[:, None]}, [2])

    plans = [policy.propose(at(float(value), [0, 0])).actions[0].detach().cpu() for value in range(4)]
    actions = [
        policy(at(float(value), counts))["action"] for value, counts in enumerate([[0, 0], [1, 0], [2, 1], [3, 2]])
    ]
    torch.testing.assert_close(torch.stack(actions)[:, 0], torch.cat([plans[0], plans[3][:1]]))
    torch.testing.assert_close(torch.stack(actions)[:, 1], torch.cat([plans[0][:1], plans[1]]))


def test_chunks_must_be_sampled(ramp):
    with pytest.raises(lr.LeRobotRLError, match="agent.view"):
        lr.make_agent("bc", dataset=ramp, chunk=2).update(ramp.sample(4))


def test_it_learns_from_pixels_alone_and_with_discrete_actions(tmp_path):
    choices = np.random.default_rng(0).integers(3, size=60)
    frames = np.zeros((61, 3, 24, 24), "u1")
    frames[np.arange(60), choices, 8:16, 8:16] = 255
    dataset = lr.load_dataset(
        save(tmp_path / "data.pkl", flat(60, observations=frames, next_observations=None, actions=choices))
    )
    agent = lr.make_agent("bc", dataset=dataset, hidden=[32])
    train(agent, dataset, 60)
    assert agent.policy(dataset[:].select("observation"))["action"].tolist() == choices.tolist()


def test_inputs_far_from_zero_are_normalised_and_actions_stay_in_bounds(tmp_path):
    noise = np.random.default_rng(0).normal(size=(201, 2))
    table = flat(200, observations=1000 + noise / 10, next_observations=None, actions=2 * noise[:-1, :1])
    dataset = lr.load_dataset(save(tmp_path / "data.pkl", table))
    agent = lr.make_agent("bc", countdown(), dataset, hidden=[64], lr=1e-2, decay_steps=600)
    train(agent, dataset, 600)
    assert (agent.policy(dataset[:])["action"] - dataset[:]["action"].clamp(-1, 1)).abs().max() < 0.1


def test_chunks_that_were_planned_for_one_sampled_batch_are_not_played_on_the_next(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=50, seed=0)
    replay.extend(make_episode(0, 40, image=False))
    policy = lr.make_agent("bc", dataset=replay, chunk=3, hidden=[8]).policy
    for batch in (replay.sample(8), replay.sample(8)):
        assert torch.equal(policy(batch.copy())["action"], policy(batch.select("observation"))["action"])
