"""Training on a `Mix`, and resuming a run whose data was given as an object."""

import pytest
import torch

import lerobot_rl as lr
from tests.runs.small_runs import SAC, SMALL, weights

BC = {"name": "bc", "hidden": [8]}


def constant(root, action, episodes, task=None):
    """Pendulum's steps, all with one action."""
    replay = lr.ExperienceReplay(root, 999)
    for episode in lr.rollout(lr.make_env("Pendulum-v1"), None, episodes, max_steps=5, seed=episodes):
        replay.extend(episode.set("action", torch.full((5, 1), action)), task=task)
    return replay


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return constant(tmp_path / "few", 1.0, 2), constant(tmp_path / "many", -1.0, 8)


def batches_of(agent):
    seen, update = [], agent.update
    agent.update = lambda batch: (seen.append(batch.clone()), update(batch))[1]
    return seen


def test_batches_and_normalisation_follow_the_shares_and_not_the_sizes(pair):
    mix = lr.Mix(pair, [0.75, 0.25])
    agent = lr.make_agent("bc", None, mix, hidden=[8])
    seen = batches_of(agent)
    lr.train(agent, None, mix, offline_steps=3, **SMALL)
    assert [batch["action"].mean() for batch in seen] == [0.5] * 3
    assert agent.policy.module.actions.mean == 0.5
    states = torch.cat([pair[0]["observation", "state"].repeat(12, 1), pair[1]["observation", "state"]])
    assert torch.allclose(mix.statistics()["observation", "state", "std"], states.std(0, correction=0))


def test_online_the_prior_share_is_divided_in_the_same_shares(pair):
    mix = lr.Mix(pair, [0.75, 0.25])
    agent = lr.make_agent("sac", lr.make_env("Pendulum-v1"), mix, hidden=[8])
    seen = batches_of(agent)
    lr.train(agent, "Pendulum-v1", mix, offline_steps=0, online_steps=6, unfinished=True, **SMALL)
    assert [int((seen[-1]["action"] == action).sum()) for action in (1, -1)] == [3, 1]
    assert seen[-1]["demonstration"].tolist() == [True] * 4 + [False] * 4


@pytest.mark.parametrize("name", ["flow", "iql", "tdmpc2"])
def test_other_agents_learn_from_a_mix(pair, name):
    run = lr.train({"name": name, "hidden": [8]}, None, lr.Mix(pair), offline_steps=2, **SMALL)
    assert run.metrics[-1]["step"] == 2


def test_a_task_in_each_member_makes_an_agent_with_both(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mix = lr.Mix([constant(tmp_path / "a", 1.0, 2, "up"), constant(tmp_path / "b", -1.0, 3, "down")])
    agent = lr.make_agent("bc", None, mix, hidden=[8])
    seen = batches_of(agent)
    lr.train(agent, None, mix, offline_steps=1, validation=0.4, **SMALL)
    assert list(agent.policy.known_tasks) == ["up", "down"]
    assert torch.equal(seen[0]["task_index"], (seen[0]["action"][:, 0] < 0).long())


@pytest.mark.parametrize("is_online", [False, True])
@pytest.mark.usefixtures("on_cpu")
def test_a_run_on_a_mix_resumes_exactly_and_only_with_that_mix(pair, is_online):
    def train(dataset, steps, **options):
        schedule = {"offline_steps": 3, "online_steps": steps} if is_online else {"offline_steps": steps}
        return lr.train(SAC, {"id": "Pendulum-v1", "max_episode_steps": 3}, dataset, **schedule, **SMALL, **options)

    train(lr.Mix(pair, [0.7, 0.3]), 3, output_dir="run")
    for other, message in [
        (..., "dataset is a Python object"),
        (lr.Mix(pair), r"shares \[0.7, 0.3\]"),
        (pair[0].view("success", n_step=1), None),
        (lr.Mix(pair[::-1], [0.7, 0.3]), None),
    ]:
        with pytest.raises(lr.LeRobotRLError, match=message):
            train(other, 6, output_dir="run", resume=True)
    resumed = train(lr.Mix(pair, [0.7, 0.3]), 6, output_dir="run", resume=True)
    assert weights(resumed) == weights(train(lr.Mix(pair, [0.7, 0.3]), 6))


@pytest.mark.parametrize("kind", ["temporary", "weighted"])
def test_data_that_its_folder_does_not_give_again_is_asked_for(pair, kind):
    dataset = constant(None, 1.0, 2) if kind == "temporary" else pair[0].view(weights=[1, 0])
    lr.train(BC, None, dataset, offline_steps=1, output_dir="run", **SMALL)
    with pytest.raises(lr.LeRobotRLError, match="dataset is a Python object"):
        lr.train(output_dir="run", resume=True, offline_steps=2)
    assert lr.train(dataset=dataset, output_dir="run", resume=True, offline_steps=2).metrics[-1]["step"] == 2
