"""Several policies from matched starts, in a hidden order."""

import json
import shutil
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.evaluation.ledger import Ledger
from lerobot_rl.runs.envs import as_recorded
from lerobot_rl.runs.options import EvalOptions
from lerobot_rl.runs.shared_env import shared_env
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.training.checkpoints import Checkpoint
from tests.paths import FIXTURES

played = []


class Push(gymnasium.Env):
    """Two steps. It is a success if the last action is positive. `mishaps` are by the number of the episode."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    mishaps: ClassVar = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.time = self.np_random.random(1, np.float32), 0
        return self.start, {"success": False, "is_intervention": False}

    def step(self, action):
        self.time += 1
        ended = self.time == 2
        mishap = self.mishaps.pop(len(played), None) if ended else None
        if isinstance(mishap, BaseException):
            raise mishap
        if ended:
            played.append((float(self.start[0]), bool(action[0] > 0)))
        success = bool(ended and (action[0] > 0 or mishap == "aid"))
        return self.start, float(success), ended, False, {"success": success, "is_intervention": mishap == "aid"}


gymnasium.register("Push-v0", Push, disable_env_checker=True)


def always(value):
    return lambda step: step.set("action", torch.tensor([value]))


BOTH = {"good": always(1.0), "poor": always(-1.0)}


@pytest.fixture
def env(cli):
    env = lr.make_env("Push-v0")
    played.clear()
    Push.mishaps = {}
    return env


@pytest.fixture
def checkpoints(env):
    for name, bias in (("good", 9.0), ("poor", -9.0)):
        agent = lr.make_agent("bc", env)
        *_, last = (each for each in agent.policy.modules() if isinstance(each, torch.nn.Linear))
        torch.nn.init.constant_(last.bias, bias)
        lr.save_agent(agent, name)


def test_each_start_is_played_by_all_in_an_order_that_the_seed_does_not_give(env):
    orders = []
    for folder in ("one", "two"):
        played.clear()
        standings = lr.eval_policies(env, BOTH, 30, output_dir=folder)
        starts, pushed = (np.reshape(column, (30, 2)) for column in zip(*played, strict=True))
        assert (starts[:, 0] == starts[:, 1]).all() and len(set(starts[:, 0])) == 30
        assert (pushed.sum(1) == 1).all() and 0 < pushed[:, 0].sum() < 30
        orders.append(pushed[:, 0].tolist())
    assert orders[0] != orders[1]
    assert (standings["winner"], standings["differences"][0]["difference"]) == ("good", 100)
    episodes = lr.load_dataset("two/episodes").episodes()
    for name, sign in (("good", 1), ("poor", -1)):
        assert all(episodes[row["episode"]]["action"][0] == sign for row in standings["policies"][name]["episodes"])


def test_until_the_report_only_the_plan_has_a_name(env):
    def spy(step):
        files = [path for path in Path("trial").rglob("*") if path.is_file() and path.name != "trial.json"]
        assert not any(b"secretive" in path.read_bytes() or "secretive" in str(path) for path in files)
        return BOTH["good"](step)

    lr.eval_policies(env, {"secretive": spy, "other": spy}, 2, output_dir="trial")
    lr.eval_policies(env, {"secretive": spy, "other": spy}, 3, output_dir="trial", resume=True)
    assert len(played) == 6 and "secretive" in Path("trial/report.json").read_text()


def test_a_stopped_trial_is_played_again_and_its_start_stays_hidden(env):
    Push.mishaps = {3: KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        lr.eval_policies(env, BOTH, 4, output_dir="trial")
    assert [each["counted"] for each in lr.compare("trial")["policies"].values()] == [1, 1]
    with Path("trial/trials.jsonl").open("a") as file:
        file.write('{"turn": 3, "epis')  # as a kill may leave it
    standings = lr.eval_policies(env, BOTH, 4, output_dir="trial", resume=True)
    assert [(each["successes"], each["counted"]) for each in standings["policies"].values()] == [(4, 4), (0, 4)]
    assert [start for start, _ in played[::2]] == [start for start, _ in played[1::2]]
    assert lr.compare("trial") == standings


def test_help_and_corrections_count(env):
    Push.mishaps = {0: "aid", 1: "aid"}
    before = lr.eval_policies(env, BOTH, 3, output_dir="trial")["policies"]
    assert [(each["successes"], each["counted"], each["aided"]) for each in before.values()] == [(2, 3, 1), (0, 3, 1)]
    episodes = lr.load_dataset("trial/episodes")
    episodes.edit([row["episode"] for row in before["poor"]["episodes"]], success=True)
    assert lr.compare("trial")["policies"]["poor"]["successes"] == 2


def test_it_can_end_at_the_first_winner_of_three(env):
    standings = lr.eval_policies(env, BOTH | {"worse": always(-0.5)}, 50, until_winner=True)
    assert standings["winner"] == "good" and len(played) == 3 * standings["starts"] < 40


def test_without_outcomes_the_returns_are_compared(cli):
    standings = lr.eval_policies(
        lr.make_env("MountainCarContinuous-v0"), {"idle": always(0.1), "busy": always(1.0)}, 9, 2
    )
    assert (standings["measure"], standings["winner"]) == ("return", "idle")


def test_the_command_resumes_from_its_folder_alone_and_with_the_same_weights_only(cli, checkpoints):
    assert "No winner" in cli("eval", "checkpoint=[good, poor]", "eval.episodes=3", "seed=4", "output_dir=trial")
    assert "Winner: good" in cli("eval", "output_dir=trial", "resume=true", "eval.episodes=10")
    assert "good - poor: +100.0 points" in cli("compare", "trial")
    assert "seed=4" in cli("eval", "output_dir=trial", "resume=true", "seed=5", status=1)
    assert "weights" in cli("eval", "checkpoint=[poor,good]", "output_dir=trial", "resume=true", status=1)
    assert "resume=true" in cli("eval", "checkpoint=[good,poor]", "output_dir=trial", status=1)


def test_checkpoints_from_different_envs_are_refused(cli):
    for name, gravity in (("earth", 9.8), ("moon", 1.6)):
        lr.save_agent(lr.make_agent("bc", lr.make_env("Pendulum-v1", g=gravity)), name)
    assert "env.g is 9.8 for earth but 1.6 for moon" in cli("eval", "checkpoint=[earth,moon]", status=1)
    short = ["eval.episodes=1", "eval.max_steps=1", "eval.videos=0"]
    assert "1 matched start" in cli("eval", "checkpoint=[earth,moon]", "+env.g=5", *short)


def test_compare_pairs_separate_evaluations(cli, checkpoints, env):
    for folder, name, seed in (("a", "good", 0), ("b", "poor", 0), ("c", "poor", 1)):
        cli(
            "eval", f"checkpoint={name}", "eval.episodes=9", "eval.videos=0", f"seed={seed}", f"output_dir=all/{folder}"
        )
    assert "9 matched starts" in cli("compare", "all/a", "all/b/eval.json")
    assert "9 unmatched starts" in cli("compare", "all/a", "all/c")
    assert len(lr.compare("all")["differences"]) == 3
    assert lr.compare({"new": "all/a", "old": ["all/b", "all/c"]})["old"]["values"] == [0, 0]
    assert lr.compare({name: lr.eval_policy(env, policy, 9) for name, policy in BOTH.items()})["winner"] == "good"
    assert "Name another" in cli("compare", "all/a", status=1)
    record = json.loads(Path("all/c/eval.json").read_text())
    Path("all/c/eval.json").write_text(json.dumps(record | {"env": {"id": "Other-v0"}}))
    assert "different tasks" in cli("compare", "all/a", "all/c", status=1)


@pytest.mark.parametrize("paths", [["a", "b c"], ["runs/lr=1,seed=2", 'say "b"', "[x]"]])
def test_a_list_of_paths_is_read_as_it_is_written(paths):
    assert EvalOptions(checkpoint=EvalOptions.listing(paths)).checkpoints == paths


def test_version_1_gives_the_same_order(tmp_path):
    ledger = Ledger.open(shutil.copytree(FIXTURES / "trial_v1", tmp_path / "trial"))
    assert [each["successes"] for each in ledger.standings()["policies"].values()] == [6, 0]


@pytest.mark.parametrize("order", [1, -1])
def test_a_robot_gets_what_any_checkpoint_needs_within_what_the_user_allows(order):
    def trained(limits, speed, home, steps, fps=30):
        driver = {
            "limits": {"a.pos": limits, "b.pos": limits},
            "policy_speed": {"a.pos": speed},
            "home": {"a.pos": home},
        }
        data_spec = DataSpec(fps=fps, env={"id": "robot", "driver": driver, "max_steps": steps})
        return Checkpoint(Path(), 0, 0, {}, None, None, Spaces({}, data_spec=data_spec))

    env = compose(EvalOptions, ["env=robot", "env.lerobot.type=any", "env.limits={b.pos: [0, 1]}"]).env
    checkpoints = {"old": trained([-5, 2], 10, 0, 300), "new": trained([-1, 7], 30, 1, 200)}
    shared = shared_env(env, dict(list(checkpoints.items())[::order])).settings
    assert shared["limits"] == {"a.pos": [-5, 7], "b.pos": [0, 1]}
    assert (shared["policy_speed"], shared["home"], shared["max_steps"]) == ({"a.pos": 30}, {"a.pos": 0.5}, 300)
    with pytest.raises(lr.LeRobotRLError, match="fps is 30 for old but 10 for new"):
        shared_env(env, checkpoints | {"new": trained([-5, 2], 10, 0, 300, fps=10)})


@pytest.mark.parametrize(
    ("clone", "other", "expected"),
    [
        ({"policy_speed": 1.9}, {"max_speed": 4.0, "policy_speed": 1.9}, (4.0, 1.9)),  # as after fine-tuning
        ({"policy_speed": 1.9}, {"max_speed": 1.0}, (1.9, 1.9)),
        ({}, {"max_speed": 1.0}, (1.5, None)),
    ],
)
def test_an_arm_gets_the_speed_of_a_checkpoint_that_leaves_a_limit_to_its_default(clone, other, expected):
    def trained(speeds):
        return Checkpoint(Path(), 0, 0, {}, None, None, Spaces({}, data_spec=DataSpec(env={"id": "robot", **speeds})))

    env = compose(EvalOptions, ["env=robot", "env.port=nowhere"]).env
    checkpoints = {"clone": trained(clone), "other": trained(other)}
    shared = as_recorded(shared_env(env, checkpoints), checkpoints["clone"]).settings  # as the trial's plan does
    assert (shared["max_speed"], shared["policy_speed"]) == expected
