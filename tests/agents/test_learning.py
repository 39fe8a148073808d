"""One table of cases for every agent that learns from rewards."""

import copy
import functools
import threading

import numpy as np
import pytest
import torch
from torchrl.envs import ExplorationType, set_exploration_type

import lerobot_rl as lr
from lerobot_rl.agents.networks.adam import Adam
from lerobot_rl.statefile import load_state, save_state
from lerobot_rl.testing.envs import Reach, countdown, random_play
from lerobot_rl.testing.episodes import make_episode
from lerobot_rl.training.batches import TrainingBatches
from tests.layouts import flat, save

SMALL = {"hidden": [32, 32], "lr": 3e-3, "discount": 0.5, "tau": 0.1}
AGENTS = {
    "sac": SMALL | {"critics": 3, "n_step": 1},
    "iql": SMALL | {"beta": 10},
    "rebrac": SMALL,
    "calql": SMALL | {"actor_lr": 3e-3, "temperature": 0.1, "min_q_weight": 0.1, "n_actions": 2},
    "fql": SMALL | {"chunk": 2, "alpha": 0.1, "flow_steps": 2},
    "tdmpc2": SMALL | {"critics": 2, "latent": 16, "horizon": 2, "samples": 32, "iterations": 2},
}
every_agent = pytest.mark.parametrize("name", AGENTS)


def train(agent, replay, updates):
    batches = agent.view(replay, batch_size=64)
    for _ in range(updates):
        metrics = agent.update(batch := batches.sample())
        batches.update_tensordict_priority(batch)
    return metrics


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    return random_play(tmp_path_factory.mktemp("play"), lr.make_env(Reach), 150)


@every_agent
def test_it_learns_a_tiny_task_from_random_play(name, play):
    env = lr.make_env(Reach)
    agent = lr.make_agent(name, env, **AGENTS[name])
    assert lr.eval_policy(env, None, 20)["avg_sum_reward"] < -1.7
    train(agent, play, 250)
    assert lr.eval_policy(env, agent.policy, 20)["avg_sum_reward"] > -0.7

    batch = agent.view(play).sample(256)
    q, value = agent.q(batch), agent.value(batch)
    assert q.shape == value.shape == batch["next", "reward"].shape
    assert torch.corrcoef(torch.stack([q.flatten().cpu(), batch["next", "reward"].flatten()]))[0, 1] > 0.8
    assert value.mean() > q.mean() + 0.1  # the policy does better than random play
    assert torch.equal(value, agent.value(batch.select("observation")))


@every_agent
def test_it_learns_from_pixels_alone(name, tmp_path):
    env = lr.make_env(Reach, camera=True)
    replay = random_play(tmp_path, env, 100)
    agent = lr.make_agent(name, env, replay, **(AGENTS[name] | {"shift": 1}))
    train(agent, replay, 650 if name == "tdmpc2" else 250)
    assert lr.eval_policy(env, agent.policy, 20)["avg_sum_reward"] > -1.2


@every_agent
def test_a_saved_agent_goes_on_exactly_as_the_original(name, play, tmp_path):
    agent, other = (lr.make_agent(name, dataset=play, **AGENTS[name]) for _ in range(2))
    train(agent, play, 3)
    save_state(tmp_path / "state", agent.state_dict())
    other.load_state_dict(load_state(tmp_path / "state"))
    batch, actions = agent.view(play).sample(16), []
    for each in (agent, other):
        torch.manual_seed(1)
        for _ in range(3):
            each.update(batch.clone())
        actions.append(each.policy(play[:5])["action"])
    assert torch.equal(*actions)


@pytest.mark.parametrize("name", ["sac", "iql", "rebrac", "calql", "fql"])
def test_it_explores_within_bounds_and_is_deterministic_when_asked(name, play):
    policy, steps = lr.make_agent(name, lr.make_env(Reach), **AGENTS[name]).policy, play[:]

    def repeats():
        first, second = (policy(steps.clone())["action"] for _ in range(2))
        assert 0 <= first.min() <= first.max() <= 4
        return torch.equal(first, second)

    assert not repeats()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert repeats()
    policy.eval()
    assert repeats()


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("name", ["sac", "iql", "rebrac", "fql"])
@pytest.mark.parametrize(("ending", "value"), [("timeouts", 2.0), ("terminals", 1.0)])
def test_values_go_on_through_a_time_limit_but_not_a_termination(name, n_step, ending, value, tmp_path):
    """A reward of 1 for ever is worth 2 at a discount of a half. Every step here is the last of its episode."""
    episode = make_episode(0, 1, image=False, terminal=ending == "terminals")
    episode["next", "observation"], episode["next", "reward"] = episode["observation"], torch.ones(1, 1)
    replay = lr.ExperienceReplay(tmp_path, capacity=9)
    replay.extend(episode)
    steps = {"chunk" if name == "fql" else "n_step": n_step}
    agent = lr.make_agent(name, dataset=replay, **(AGENTS[name] | steps | {"lr": 1e-2}))
    assert train(agent, replay, 200)["value"].item() == pytest.approx(value, abs=0.25)
    assert agent.q(agent.view(replay)[:]).item() == pytest.approx(value, abs=0.25)


def test_the_gripper_is_used_where_it_pays_and_its_penalty_stops_it_elsewhere(tmp_path):
    env = lr.make_env(Reach, gripper=True)
    replay = random_play(tmp_path, env, 200)
    agent = lr.make_agent("sac", env, **(SMALL | {"discount": 0.0, "discrete_gripper": True, "gripper_penalty": -0.5}))
    train(agent, replay, 300)
    steps = agent.policy.eval()(replay[:])
    place, command = steps["observation", "state"][:, 0], steps["action"][:, 1]
    assert set(command[place > 0.4].tolist()) == {4.0}
    assert set(command[place < -0.4].tolist()) == {2.0}


def test_imitation_pulls_the_actor_toward_demonstrations_only(play):
    agent, batch = lr.make_agent("sac", lr.make_env(Reach), **SMALL, imitation=100), play.sample(64)
    batch["demonstration"] = torch.arange(64) < 32
    batch["action"] = torch.where(batch["demonstration"], 3.0, 0.0)[:, None]
    for _ in range(150):
        agent.update(batch)
    # Were it to imitate every step, it would settle near 1.5.
    torch.testing.assert_close(agent.policy.eval()(batch)["action"], torch.full((64, 1), 3.0), atol=0.5, rtol=0)


def test_the_target_is_the_minimum_of_a_random_subset(play):
    agent = lr.make_agent("sac", dataset=play, hidden=[4], critics=5, discount=1.0, lr=1e-12, tau=1e-12)
    last_layer = agent._targets.network[0].members.layers[-1]
    last_layer.weight.zero_()
    last_layer.bias[:, 0, 0] = 100.0 * torch.arange(5)
    batch = play.sample(4).set("priority_weight", torch.ones(4))
    targets = [round(agent.update(batch) and batch["td_error"].mean().item() / 100) for _ in range(200)]
    np.testing.assert_allclose(np.bincount(targets, minlength=5) / 200, [0.4, 0.3, 0.2, 0.1, 0], atol=0.1)


@every_agent
def test_nothing_is_left_on_the_cpu_when_the_agent_is_elsewhere(name, tmp_path, monkeypatch):
    """The meta device stands in for a GPU: like one, it refuses to meet a CPU tensor."""
    monkeypatch.setattr(Adam, "step_directly", lambda optimiser: None)  # which has no kernel for it
    env = lr.make_env(Reach, camera=True, gripper=True)
    replay = random_play(tmp_path, env, 3)
    settings = AGENTS[name] | ({"discrete_gripper": True, "entropy_backup": True} if name == "sac" else {})
    agent = lr.make_agent(name, env, replay, device="meta", **settings)
    assert all(value.is_meta for value in agent.update(agent.view(replay).sample(4)).values())
    if name != "tdmpc2":  # its planner reads values, of which this device has none
        assert agent.policy.act(replay[:1], True).is_meta


@pytest.mark.parametrize("name", ["bc", *AGENTS])
def test_compiling_changes_no_result(name, play, monkeypatch):
    """Traced whole, as `torch.compile` needs, but without the slow code generation."""
    results, runs = [], []

    def backend(graph, examples):
        return lambda *inputs: (runs.append(graph), graph(*inputs))[1]

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    for compiled in (False, True):
        torch.manual_seed(0)
        agent = lr.make_agent(name, dataset=play, compile=compiled, **AGENTS.get(name, {}))
        results.append(agent.update(agent.view(play, seed=0).sample(8)))
        assert len(runs) == (len(agent._LOSSES) if compiled else 0)
    torch.testing.assert_close(*results)


@every_agent
def test_a_dataset_without_rewards_is_refused(name, tmp_path):
    path = save(tmp_path / "data.pkl", flat(rewards=None))
    with pytest.raises(lr.LeRobotRLError, match="final_reward"):
        lr.make_agent(name, dataset=lr.load_dataset(path))
    assert lr.make_agent(name, dataset=lr.load_dataset(path, final_reward=1)).needs_rewards


def test_frames_from_0_to_1_are_not_taken_for_bytes(tmp_path):
    env = lr.make_env(Reach, camera=True)
    batch = random_play(tmp_path, env, 1).sample(2)
    batch["observation", "image"] = batch["observation", "image"] / 255
    with pytest.raises(lr.LeRobotRLError, match="as uint8 .* but it is float32"):
        lr.make_agent("sac", env).update(batch)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cb", {}, "no agent 'cb'"),
        ("bc", {"chunks": 2}, "Did you mean 'chunk'"),
        ("bc", {"device": "gpu"}, "device=cpu"),
        ("sac", {"critics": 1}, "from only 1 critics"),
        ("sac", {"discount": 1.5}, "at least 0 and at most 1"),
        ("sac", {"layer_norm": "no"}, "true or false"),
        ("sac", {"discrete_gripper": True}, "there is no other"),
        ("iql", {"backbone": True}, "needs cameras"),
        ("td3_bc", {"actor_bc_coef": 1}, "Give only one"),
        ("calql", {"discount": 1}, "discount below 1"),
        ("cql", {"discrete_gripper": True}, "Only 'sac'"),
        ("fql", {"q_agg": "max"}, "mean or min"),
        ("tdmpc2", {"latent": 20}, "multiple of 8"),
    ],
)
def test_mistakes_are_explained(name, settings, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.make_agent(name, countdown(), **settings)


def test_a_discrete_env_and_unsuitable_batches_are_explained(play):
    with pytest.raises(lr.LeRobotRLError, match="vector of floats"):
        lr.make_agent("sac", lr.make_env("CartPole-v1"))
    with pytest.raises(lr.LeRobotRLError, match=r"windows of 3: sample from agent.view"):
        lr.make_agent("tdmpc2", dataset=play).update(play.sample(4))


@every_agent
def test_a_copy_of_a_policy_acts_as_it_does_and_shares_no_weights(name, play):
    """Ray workers are made from such a copy."""
    agent, actions = lr.make_agent(name, dataset=play, **AGENTS[name]), []
    train(agent, play, 1)
    next_key = copy.deepcopy(agent.policy)
    for policy in (agent.policy, next_key):
        torch.manual_seed(0)
        actions.append(policy(play[:2])["action"])
        train(agent, play, 1)
    assert torch.equal(*actions)


@pytest.mark.parametrize("online", [False, True])
def test_off_the_cpu_batches_are_drawn_ahead_and_arrive_whole_and_priorities_come_back(tmp_path, online):
    env = lr.make_env(Reach)
    prior, replay = (random_play(tmp_path / name, env, 3) for name in ("prior", "replay"))
    agent, threads = lr.make_agent("tdmpc2", env, device="meta", **AGENTS["tdmpc2"]), []
    agent.sampling["collate_fn"] = lambda batch: (threads.append(threading.current_thread()), batch)[1]
    batches = TrainingBatches(agent, prior, replay, 8, 0.5)
    batches.follow()
    assert all(value.is_meta for value in batches.sample(online).values(True, True))
    batches.follow()
    assert len(threads) == (4 if online else 2) and threading.main_thread() not in threads
    with pytest.raises(NotImplementedError, match="meta"):  # it is copied to the CPU, as only a real device can be
        batches.update_priorities(torch.ones(8, agent._settings.horizon, device="meta"))
    batches.update_priorities(torch.full((8, agent._settings.horizon), 99.0))
    assert batches._priors[0].sampler.state_dict()["weights"].max() > 10


@pytest.mark.parametrize("actions", [np.arange(50) % 3 - 1, np.arange(50, dtype="i1") % 2 - 2])
def test_choices_below_zero_are_refused(tmp_path, actions):
    np.savez(tmp_path / "data.npz", observations=np.zeros((50, 3)), actions=actions, terminals=np.arange(50) == 49)
    with pytest.raises(lr.LeRobotRLError, match=f"numbered from 0. Add {-actions.min()} to them"):
        lr.make_agent("bc", None, lr.load_dataset(tmp_path / "data.npz"))
