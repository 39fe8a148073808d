"""Only what a policy did by itself, from start to end, counts as its success or failure."""

import json
from pathlib import Path

import gymnasium
import pytest

import lerobot_rl as lr
from lerobot_rl.evaluation.protocol import EvalProtocol
from lerobot_rl.runs.scorecard import Scorecard
from lerobot_rl.testing.envs import Countdown, scripted


class Eventful(gymnasium.Wrapper):
    """Episode 0 is solved at its reset, 1 is aided, 2 and 3 are the policy's own, and 4 breaks."""

    def __init__(self):
        super().__init__(Countdown())

    def reset(self, **options):
        observation, _ = self.env.reset(**options)
        self.number = self.env.resets - 1
        return observation, {"success": self.number == 0}

    def step(self, action):
        observation, _, ended, _, _ = self.env.step(action)
        if self.number == 4 and self.env.time == 2:
            raise lr.LeRobotRLError("The cable is out.")
        success = ended and self.number != 3
        return observation, float(success), ended, False, {"success": success, "is_intervention": self.number == 1}


gymnasium.register("Eventful-v0", Eventful, disable_env_checker=True)


def test_marked_trials_count_as_neither_success_nor_failure():
    scores = lr.eval_policy(lr.make_env(Eventful, info=False), scripted, 4)
    assert [trial["outcome"] for trial in scores["episodes"]] == ["success"] * 3 + ["failure"]
    assert [trial["success"] for trial in scores["episodes"]] == [False, False, True, False]
    assert (scores["pc_success"], scores["counted"]) == (50, 2)
    assert scores["left_out"] == {"solved_at_reset": 1, "aided": 1}


def test_an_error_keeps_the_trials_so_far_and_marks_the_one_that_it_stopped(cli):
    arguments = ["env=gym", "env.id=Eventful-v0", "+env.info=false", "eval.videos=0", "output_dir=scores"]
    assert "cable" in cli("eval", *arguments, status=1)
    scores = json.loads(Path("scores/eval.json").read_text())
    assert (scores["pc_success"], scores["left_out"]["stopped"]) == (50, 1)
    assert scores["episodes"][-1]["outcome"] == "unjudged"


def test_an_env_that_reports_only_its_successes_has_failures_too():
    class Terse(Countdown):
        def step(self, action):
            *step, info = super().step(action)
            return *step, {"success": True} if info["is_success"] and self.resets > 3 else {}

    scores = lr.eval_policy(lr.make_env(Terse, info=False), scripted, 12)
    assert scores["counted"] == 12 and 0 < scores["pc_success"] < 100


@pytest.mark.parametrize(("on_hardware", "files"), [(True, ["eval.1.json", "eval.json"]), (False, ["eval.json"])])
def test_an_arms_earlier_evaluation_is_never_overwritten(tmp_path, on_hardware, files):
    trials = lr.eval_policy(lr.make_env(Countdown), scripted, 2)["episodes"]
    for _ in range(2):
        card = Scorecard(tmp_path, {}, 2, EvalProtocol(), on_hardware=on_hardware)
        for trial in trials:
            card.add(trial)
    assert sorted(path.name for path in tmp_path.iterdir()) == files


def test_an_exception_carries_the_trials_so_far():
    with pytest.raises(lr.LeRobotRLError, match="aided, success, failure, stopped") as caught:
        lr.eval_policy(lr.make_env(Eventful, info=False), scripted, 9)
    assert caught.value.scores["pc_success"] == 50
