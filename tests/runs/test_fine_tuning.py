"""Trials and retraining, in whole runs."""

import json
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import lerobot_rl as lr
from lerobot_rl.agents.residual.agent import Residual
from lerobot_rl.training import fine_tuning, retraining
from lerobot_rl.training.checkpoints import Checkpoint

STATE = ("observation", "state")
QUICK = {"offline_steps": 0, "batch_size": 16, "eval": {"episodes": 20, "videos": 0}, "device": "cpu"}
ROUNDS = {"name": "residual", "actor_after": 4, "trial_episodes": 6, "retrain_after": 4, "hidden": [16]}

pytestmark = pytest.mark.usefixtures("cli")


class Aim(gymnasium.Env):
    """Two steps, the second of which must be within 0.3 of the goal. A miss knocks over a thing that is observed."""

    observation_space = gymnasium.spaces.Box(-100, 100, (2,))
    action_space = gymnasium.spaces.Box(-3, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.time = self.np_random.uniform(-1, 1), 0
        return np.float32([self.goal, self.np_random.normal(0, 1e-3)]), {"is_success": False}

    def step(self, action):
        self.time += 1
        hits = bool(abs(action[0] - self.goal) < 0.3)
        tilt = self.np_random.normal(0, 1e-3) if hits else 5.0
        success = hits and self.time == 2
        return np.float32([self.goal, tilt]), float(success), self.time == 2, False, {"is_success": success}


def aiming(offset=0.0):
    return TensorDictModule(lambda state: state[..., :1] + offset, [STATE], ["action"])


@pytest.fixture
def demos():
    replay = lr.ExperienceReplay("demos", capacity=1000)
    list(lr.rollout(lr.make_env(Aim), aiming(), 20, seed=0, replay=replay))
    return replay


def cloned(demos, updates):
    return lr.train({"name": "bc", "hidden": [16], "lr": 0.02}, None, demos, offline_steps=updates, device="cpu").agent


def base_of(agent):
    return agent.policy.base.policy.state_dict()


def test_a_policy_that_learns_the_wrong_thing_is_never_what_a_checkpoint_plays(demos, monkeypatch):
    def ruin(agent, batch, caution):
        if caution < np.inf:
            torch.nn.init.ones_(agent.policy.corrector.network[-1].bias)
        return {}

    monkeypatch.setattr(Residual, "update_with_caution", ruin)
    monkeypatch.setattr(Residual, "is_warm", True)
    agent = ROUNDS | {"bound": 2.0, "noise": 0.0}
    options = QUICK | {"eval": QUICK["eval"] | {"every": 20}}
    run = lr.train(agent, Aim, demos, init_from=aiming(), online_steps=60, **options)
    assert [row["pc_success"] for row in run.metrics if "pc_success" in row] == [100] * 3
    assert lr.eval_policy(lr.make_env(Aim), run.agent.policy, 20)["pc_success"] == 100
    assert run.plays.startswith("the base policy (6 of 6")
    assert lr.load_dataset(run.folder / "replay").view("success").num_episodes == 6  # the rest were ruined, also after
    Checkpoint.load(run).resume(run.agent)  # each evaluation
    assert run.agent.policy.corrector.network[-1].bias.all()


def test_the_pull_toward_the_base_grows_while_practice_goes_worse_than_the_base_did(demos, monkeypatch):
    cautions = []

    def ruin(agent, batch, caution):
        cautions.append(caution)
        torch.nn.init.constant_(agent.policy.corrector.network[-1].bias, float(caution < 16))
        return {}

    monkeypatch.setattr(Residual, "update_with_caution", ruin)
    monkeypatch.setattr(Residual, "is_warm", True)
    lr.train(ROUNDS | {"bound": 2.0, "noise": 0.0}, Aim, demos, init_from=aiming(), online_steps=26, **QUICK)
    assert list(dict.fromkeys(cautions)) == [np.inf, 1, 4, 16]


def test_a_poor_base_is_trained_again_and_played_once_it_has_shown_itself_better(demos, cli):
    poor = cloned(demos, 1)
    assert lr.eval_policy(lr.make_env(Aim), poor.policy, 20)["pc_success"] < 50
    agent = ROUNDS | {"retrain_steps": 150, "retrain_after": 100, "noise": 0.0, "bound": 0.1}
    run = lr.train(agent, Aim, demos, init_from=poor, online_steps=30, **QUICK)
    assert run.scores["pc_success"] >= 90 and run.plays.startswith("the retrained base of update 12 (")
    assert run.metrics[-1]["retrainings"] == 1 and run.metrics[-1]["chance_better"] >= 90
    assert json.loads((Checkpoint.find(run).path / "checkpoint.json").read_text())["plays"] == run.plays
    torch.testing.assert_close(base_of(lr.load_agent(run, device="cpu")), base_of(run.agent))


def test_a_retraining_that_does_harm_is_undone(demos, monkeypatch):
    def harm(base, *arguments):
        torch.nn.init.constant_(base.policy.module.head[-1].bias, 50)
        return True

    monkeypatch.setattr(fine_tuning, "retrain", harm)
    good = cloned(demos, 150)
    agent = ROUNDS | {"retrain_after": 100, "noise": 0.0, "bound": 0.01}
    run = lr.train(agent, Aim, demos, init_from=good, online_steps=30, **QUICK)
    outcomes = [bool(episode["next", "success"].any()) for episode in lr.load_dataset(run.folder / "replay").episodes()]
    assert outcomes == [True] * 6 + [False] * 3 + [True] * 6


@pytest.mark.parametrize("pause", [8, 14, 34])
def test_a_resume_is_exact_at_any_stage_and_leaves_no_columns_of_retrained_bases(demos, pause):
    clone = cloned(demos, 20)
    agent = ROUNDS | {"retrain_steps": 10, "bound": 0.5}
    whole = lr.train(agent, Aim, demos, init_from=clone, online_steps=70, output_dir="whole", **QUICK)
    lr.train(agent, Aim, demos, init_from=clone, online_steps=pause, output_dir="halves", **QUICK)
    halves = lr.train(env=Aim, online_steps=70, output_dir="halves", resume=True)
    assert whole.metrics[-1]["retrainings"] >= 2 and whole.plays == halves.plays
    columns = {folder.name.partition("-")[0] for folder in Path("whole/replay/derived").glob("*/")}
    assert len(columns) == 4  # the first base's two, and the last one's
    for load in (Checkpoint.restore, Checkpoint.resume):
        load(Checkpoint.load(whole), whole.agent)
        load(Checkpoint.load(halves), halves.agent)
        torch.testing.assert_close(whole.agent.policy.state_dict(), halves.agent.policy.state_dict(), atol=0, rtol=0)


def test_a_run_that_is_interrupted_in_a_retraining_resumes_exactly(demos, monkeypatch):
    clone = cloned(demos, 20)
    agent = ROUNDS | {"retrain_steps": 10, "bound": 0.5}
    whole = lr.train(agent, Aim, demos, init_from=clone, online_steps=20, **QUICK)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(clone), "update", lambda *arguments: signal.raise_signal(signal.SIGINT))
        lr.train(agent, Aim, demos, init_from=clone, online_steps=20, output_dir="halves", **QUICK)
    halves = lr.train(env=Aim, output_dir="halves", resume=True)
    for run in (whole, halves):
        Checkpoint.load(run).resume(run.agent)
    assert halves.metrics[-1]["retrainings"] == 1
    torch.testing.assert_close(whole.agent.policy.state_dict(), halves.agent.policy.state_dict(), atol=0, rtol=0)


def test_the_base_learns_the_demonstrations_its_successes_and_interventions_but_no_failure(demos):
    played = lr.ExperienceReplay("played", capacity=100)
    for offset, is_aided in ((0.125, False), (1.0, False), (2.0, True)):
        (episode,) = lr.rollout(lr.make_env(Aim), aiming(offset), 1, seed=1)
        episode["intervention"] = torch.tensor([[is_aided], [False]])
        played.extend(episode)
    batch = retraining.to_imitate(cloned(demos, 1), demos, played).sample(4000)
    offsets = (batch["action"][:, 0] - batch[STATE][:, 0]).round(decimals=3)
    values, counts = offsets.unique(return_counts=True)
    assert values.tolist() == [0, 0.125, 2]
    assert (counts / 4000).tolist() == pytest.approx([40 / 43, 2 / 43, 1 / 43], abs=0.01)


def test_episodes_that_a_person_failed_still_teach_their_interventions_and_their_inputs(demos):
    played = lr.ExperienceReplay("played", capacity=100)
    (episode,) = lr.rollout(lr.make_env(Aim), aiming(1.0), 1, seed=1)
    played.extend(episode.set("intervention", torch.tensor([[True], [False]])))
    played.edit(0, success=False)
    demos.edit(0, success=False)
    base = cloned(demos, 1)
    dataset = retraining.to_imitate(base, demos, played)
    assert len(dataset) == 38 + 1
    assert retraining.retrain(base, dataset, played, 1, lambda: True)
    assert base.policy.module.perception.normalisers[0].std[1] > 1


def test_a_saved_agent_keeps_the_critics_inputs_that_it_was_trained_with(demos):
    without = lr.make_agent("residual", lr.make_env(Aim), base=aiming(), bound=2.0)
    fitted = lr.make_agent("residual", lr.make_env(Aim), demos, base=aiming(), bound=2.0)
    assert fitted.is_wide.all()
    fitted.load_state_dict(without.state_dict())
    assert fitted.is_wide is None


@pytest.mark.parametrize("kind", ["bc", "flow"])
def test_an_input_that_only_failures_move_no_longer_throws_the_base_off(demos, kind):
    base = lr.make_agent(kind, None, demos, hidden=[16], device="cpu")
    failures = lr.ExperienceReplay("failures", capacity=100)
    list(lr.rollout(lr.make_env(Aim), aiming(1.0), 10, seed=1, replay=failures))
    knocked_over = TensorDict({STATE: torch.tensor([[0.0, 5.0]])}, [1])
    assert base.policy.propose(knocked_over).features.abs().max() > 1000
    retraining.retrain(base, demos, failures, 0, bool)
    assert base.policy.propose(knocked_over).features.abs().max() < 4


@pytest.mark.parametrize(("steps", "least"), [(12, 32), (8, 0)], ids=["whole", "cut by the run's end"])
def test_in_a_batch_of_envs_quick_successes_count_only_with_the_failures_that_began_with_them(demos, steps, least):
    class Hasty(Aim):
        """A success takes two steps, and a failure goes on for ten steps."""

        def step(self, action):
            self.time += 1
            success = bool(self.goal > 0.5) and self.time == 2
            return np.float32([self.goal, 0]), float(success), success, self.time == 10, {"is_success": success}

    env = gymnasium.vector.SyncVectorEnv([Hasty] * 32, autoreset_mode="SameStep")
    agent = ROUNDS | {"bound": 0.1, "trial_episodes": 8}
    run = lr.train(agent, env, demos, init_from=aiming(), online_steps=32 * steps, replay_ratio=0.1, **QUICK)
    successes, episodes = map(int, run.plays.split("(")[1].split()[0:3:2])
    assert episodes >= least and successes <= 0.45 * episodes


def test_without_trials_a_checkpoint_plays_the_latest_policy(demos):
    agent = ROUNDS | {"trial_episodes": 0, "bound": 0.1}
    run = lr.train(agent, Aim, demos, init_from=aiming(), online_steps=10, **QUICK)
    assert run.plays is None and run.agent.policy.corrector.network[-1].weight.any()
