"""When success is judged, sampled actions and normalised scores, through Python and the command."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import ExplorationType, exploration_type

import lerobot_rl as lr
from lerobot_rl.collect.rollout import episode_seeds
from lerobot_rl.spec.data_spec import DataSpec


class Flicker(gymnasium.Env):
    """Four steps, each a success or not as its seed says. With `ends`, it terminates at its first."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def __init__(self, ends=False):
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.flags, self.time = (self.np_random.random(4) < 0.3).tolist(), 0
        return np.zeros(1, np.float32), {"success": False}

    def step(self, action):
        success = self.flags[self.time]
        self.time += 1
        return np.zeros(1, np.float32), float(action[0]), self.ends and success, self.time == 4, {"success": success}


gymnasium.register("Flicker-v0", Flicker, disable_env_checker=True)


def flags_of(count):
    env = Flicker()
    flags = []
    for _, seed in zip(range(count), episode_seeds(0), strict=False):
        env.reset(seed=seed)
        flags.append(env.flags)
    return np.array(flags)


def returns_of(scores):
    return [row["sum_reward"] for row in scores["episodes"]]


@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("max_steps", [4, 2])
def test_success_is_that_of_any_step_or_of_the_last(num_envs, max_steps):
    flags = flags_of(20)[:, :max_steps]
    assert 0 < flags[:, -1].sum() < flags.any(1).sum()
    for success_at, expected in (("any", flags.any(1)), ("last", flags[:, -1])):
        scores = lr.eval_policy(lr.make_env(Flicker, num_envs=num_envs), None, 20, max_steps, success_at=success_at)
        assert [row["success"] for row in scores["episodes"]] == expected.tolist()
        assert (scores["success_at"], scores["counted"], scores.get("ended_at_success", 0)) == (success_at, 20, 0)


def test_an_env_that_ends_at_its_first_success_is_reported(cli):
    ended = int(flags_of(9).any(1).sum())
    options = ["env=gym", "env.id=Flicker-v0", "+env.ends=true", "eval.episodes=9", "eval.videos=0"]
    printed = cli("eval", *options, "eval.success_at=last", "output_dir=last")
    assert "last step" in printed and f"ended {ended} of the episodes at their first success" in printed
    assert json.loads(Path("last/eval.json").read_text())["ended_at_success"] == ended
    assert "Note" not in cli("eval", *options, "output_dir=any")
    assert "success_at is last in last but any in any" in cli("compare", "last", "any", status=1)


def test_sampled_actions_follow_from_each_episodes_seed():
    def policy(step):
        is_sampled = exploration_type() is ExplorationType.RANDOM
        return step.set("action", torch.randn(1) if is_sampled else torch.zeros(1))

    expected = []
    for _, seed in zip(range(5), episode_seeds(3), strict=False):
        generator = torch.Generator().manual_seed(seed)
        expected.append(sum(torch.randn(1, generator=generator).item() for _ in range(4)))
    before = torch.get_rng_state()
    assert returns_of(lr.eval_policy(lr.make_env(Flicker), policy, 5, seed=3, stochastic=True)) == pytest.approx(
        expected
    )
    assert returns_of(lr.eval_policy(lr.make_env(Flicker), policy, 5, seed=3)) == [0] * 5
    assert torch.equal(before, torch.get_rng_state())


def test_a_run_the_command_and_eval_policy_score_alike(cli):
    protocol = {"stochastic": True, "success_at": "last", "reference_returns": (-10, 30)}
    scoring = {"episodes": 6, "videos": 0, "every": 2, **protocol}
    agent = {"name": "sac", "hidden": [8]}
    run = lr.train(
        agent, "Flicker-v0", None, online_steps=8, warmup_steps=4, batch_size=4, eval=scoring, output_dir="run"
    )
    direct = lr.eval_policy(lr.make_env(Flicker), run.agent.policy, 6, **protocol)
    assert run.scores["episodes"] == direct["episodes"]
    assert len(set(returns_of(direct))) == 6
    assert direct["normalized_score"] == pytest.approx(2.5 * (np.mean(returns_of(direct)) + 10))
    scored = [row for row in run.metrics if "avg_sum_reward" in row]
    assert len(scored) > 1
    assert [row["normalized_score"] for row in scored] == [
        pytest.approx(2.5 * (row["avg_sum_reward"] + 10)) for row in scored
    ]
    assert "normalised score" in run._repr_html_() and "score" in repr(run)

    common = ["checkpoint=run", "eval.episodes=6", "eval.videos=0", "eval.success_at=last"]
    printed = cli("eval", *common, "eval.stochastic=true", "eval.reference_returns=[-10,30]", "output_dir=sampled")
    assert f"Score:   {direct['normalized_score']:.1f}" in printed and "sampled." in printed
    assert json.loads(Path("sampled/eval.json").read_text())["episodes"] == direct["episodes"]
    cli("eval", *common, "output_dir=plain")
    assert "stochastic is True in sampled but False in plain" in cli("compare", "sampled", "plain")

    batch = lr.make_env(Flicker, num_envs=4)
    first, second = (lr.eval_policy(batch, run.agent.policy, 6, stochastic=True) for _ in range(2))
    assert returns_of(first) == returns_of(second) and len(set(returns_of(first))) == 6


def test_a_datasets_references_hold_only_for_whole_episodes_of_its_env():
    def policy(step):
        return step.set("action", torch.ones(1))

    policy.trained_on = DataSpec(env={"id": "Flicker-v0", "max_steps": 4}, reference_returns=[0, 8])
    env = lr.make_env("Flicker-v0")
    assert lr.eval_policy(env, policy, 1)["normalized_score"] == 50
    assert lr.eval_policy(env, policy, 1, reference_returns=np.array([0, 4]))["normalized_score"] == 100
    assert "normalized_score" not in lr.eval_policy(env, policy, 1, max_steps=3)
    assert "normalized_score" not in lr.eval_policy(lr.make_env("Pendulum-v1", max_episode_steps=4), policy, 1)


def test_a_blind_trial_keeps_its_protocol(cli):
    for name in "ab":
        lr.save_agent(lr.make_agent("sac", lr.make_env("Flicker-v0"), hidden=[8]), name)
    options = ["eval.episodes=8", "eval.videos=0", "eval.success_at=last", "eval.stochastic=true", "output_dir=trial"]
    assert "last step" in cli("eval", "checkpoint=[a,b]", *options)
    played = lr.compare("trial")["policies"]["a"]
    assert played["successes"] == flags_of(8)[:, -1].sum()
    assert len(set(returns_of(played))) == 8
    assert "success_at=last" in cli("eval", "output_dir=trial", "resume=true", "eval.success_at=any", status=1)
    again = lr.eval_policies(lr.make_env("Flicker-v0"), ["a", "b"], 8, success_at="last", stochastic=True)
    assert returns_of(again["policies"]["a"]) == returns_of(played)
    assert again["policies"]["a"]["successes"] == played["successes"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("success_at=first", "success_at cannot be"),
        ("reference_returns=3", "random policy's return and an expert's"),
        ("reference_returns=[5,5]", "the lower"),
        ("reference_returns=[0,.inf]", "finite"),
    ],
)
def test_a_bad_protocol_is_refused_before_a_run_starts(cli, option, message):
    assert message in cli("train", f"eval.{option}", "output_dir=run", status=1)
    assert not Path("run").exists()
