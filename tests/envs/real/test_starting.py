"""An arm moves when it is told to, and each of its episodes has the outcome that a person gave it."""

import json
import os
import signal
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl import signals
from lerobot_rl.agents.network_agent import NetworkAgent
from lerobot_rl.envs.real import start
from lerobot_rl.errors import ConfigError
from lerobot_rl.testing.envs import Reach

START, ASKED, GO = "then press Enter", "Was that take a success?", ": go."
QUICK = {"reset_speed": 20, "max_steps": 3, "hold": True}


def still(step):
    return step.set("action", torch.zeros(4))


def is_powered(emulator):
    return any(servo["torque"] for servo in emulator.servos.values())


@pytest.fixture
def attended(rig, closing, answers):
    def make(teleop="keyboard", **options):
        emulator, reach = rig()
        return emulator, closing(lr.make_env("robot", **reach | QUICK | options, teleop=teleop))

    yield make
    signals.carry_on()


@pytest.fixture
def desk(rig, cli, answers):
    """An emulator, and the arguments that reach it."""
    emulator, reach = rig()
    yield emulator, ["env=robot", *(f"env.{name}={value}" for name, value in (reach | QUICK).items())]
    signals.carry_on()


def later(keys, type_keys, check):
    """Types after a while in which `check` must still hold."""
    seen = []
    timer = threading.Timer(0.3, lambda: (seen.append(check()), type_keys(keys)))
    return timer.start, seen


def test_the_torque_waits_for_a_key_that_is_pressed_after_the_question(attended, answers, type_keys):
    emulator, env = attended()
    env.gymnasium_env.teleoperator.is_leaving()  # the terminal is listened to from here on
    type_keys("\n\n")
    answer, powered = later("\n", type_keys, lambda: is_powered(emulator))
    answers.on(START, answer)
    env.reset()
    assert powered == [False] and is_powered(emulator)


def test_leaving_at_the_question_moves_nothing(attended, answers):
    emulator, env = attended()
    answers.on(START, "q")
    assert list(lr.rollout(env, still, 3)) == []
    assert not is_powered(emulator) and not answers.count(GO)


def test_each_episode_waits_for_its_own_key_after_the_learning(desk, answers, monkeypatch):
    update = NetworkAgent.update
    monkeypatch.setattr(NetworkAgent, "update", lambda *given: answers.heard.append("update") or update(*given))
    answers.on(START, "\n", "\n", "\n").on(ASKED, "y\n", "n\n", "y\n")
    options = {name.removeprefix("env."): value for name, value in (each.split("=") for each in desk[1][1:4])}
    env = {"id": "robot", **options, **QUICK}
    few = {"online_steps": 6, "replay_ratio": 0.34, "batch_size": 2, "eval": {"episodes": 1, "videos": 0}}
    run = lr.train({"name": "sac", "hidden": [8]}, env, None, teleop="keyboard", output_dir="run", **few)
    events = [word for line in answers.heard for word in (START, GO, ASKED, "update") if word in line]
    assert events == [START, GO, ASKED, "update"] * 2 + [START, GO, ASKED]
    assert run.scores["pc_success"] == 100


def test_an_unattended_arm_counts_down_just_before_each_motion(rig, closing, monkeypatch, capsys):
    emulator, reach = rig()
    env = closing(lr.make_env("robot", **reach | QUICK, reset_pause=5))
    powered_at, run = [], emulator.run
    monkeypatch.setattr(emulator, "run", lambda s: (is_powered(emulator) and powered_at.append(emulator.time), run(s)))
    began = emulator.time
    next(lr.rollout(env, still))
    assert powered_at[0] - began >= 5
    monkeypatch.setattr(start, "_FRESH", 0)  # as after minutes of updates
    capsys.readouterr()
    next(lr.rollout(env, still))
    countdown, reset = "Stand clear: in 5 s the arm moves.", "Reset: the arm moves to its start."
    assert capsys.readouterr().err.splitlines() == [countdown, reset, countdown]


def test_a_timed_start_counts_down_again_if_time_has_passed_since_the_pause(attended, answers, monkeypatch):
    _, env = attended(reset_pause=1)
    monkeypatch.setattr(start, "_FRESH", 0)
    assert len(list(lr.rollout(env, still, 2))) == 2
    assert answers.count("within 1 s") == 2 and answers.count("within 2 s") == 2  # the latter are for the verdicts


def test_without_an_operator_enter_can_start_it_too(arm_env, type_keys, monkeypatch):
    emulator, env = arm_env(reset_pause=None, reset_speed=4)
    type_keys("\n")
    answer, powered = later("\n", type_keys, lambda: is_powered(emulator))
    monkeypatch.setattr("builtins.print", lambda *words, **options: answer())
    env.reset()
    assert powered == [False]


def test_hardware_of_ones_own_waits_for_the_key_before_each_reset(answers, closing):
    class Arm(Reach):
        is_hardware = True

        def reset(self, **options):
            answers.heard.append("reset")
            return super().reset(**options)

    answers.on(START, "\n", "\n", "q").on(ASKED, "y\n", "\n")
    env = closing(lr.make_env(lambda: Arm(gripper=True), teleop="keyboard"))
    scores = lr.eval_policy(env, env.rand_action, 9)
    events = [word for line in answers.heard for word in (START, "reset") if word in line]
    assert events == [START, "reset", START, "reset", START]
    assert [trial["outcome"] for trial in scores["episodes"]] == ["success", "unjudged"]


def test_a_persons_judgement_is_stored_and_a_failure_at_the_time_limit_stays_truncated(attended, answers, tmp_path):
    _, env = attended()
    answers.on(START, *["\n"] * 3).on(ASKED, "y\n", "n\n", "\n")
    with lr.ExperienceReplay(tmp_path / "trials", 100) as replay:
        list(lr.rollout(env, still, 3, replay=replay))
    assert [replay.labels(n).per_episode["judgement"] for n in range(3)] == ["success", "failure", "unjudged"]
    assert [bool(episode["next", "truncated"][-1]) for episode in replay.episodes()] == [False, True, True]
    assert lr.make_agent("bc", None, replay).steps_to_learn(replay)["episode"].unique().tolist() == [0, 2]
    assert lr.make_agent("iql", None, replay).steps_to_learn(replay)["episode"].unique().tolist() == [0, 1]


def test_a_trial_that_the_evaluation_cuts_short_is_put_to_the_person(attended, answers):
    _, env = attended(max_steps=50)
    answers.on(START, "\n", "\n").on(ASKED, "y\n", "\n")
    scores = lr.eval_policy(env, still, 2, max_steps=2)
    assert (scores["pc_success"], scores["counted"], scores["left_out"]) == (100, 1, {"unjudged": 1})


def test_an_arm_that_nobody_judges_has_no_success_rate(rig, closing):
    env = closing(lr.make_env("robot", **rig()[1] | QUICK))
    scores = lr.eval_policy(env, still, 1)
    assert not scores.has_success and scores["episodes"][0]["outcome"] == "unjudged"


@pytest.mark.parametrize("ending", ["signal", "fault"])
def test_judged_trials_are_saved_at_once_and_outlast_the_evaluation(desk, answers, cli, ending):
    emulator, arm = desk
    saved = []

    def end():
        saved.append(json.loads(Path("scores/eval.json").read_text()))
        if ending == "fault":
            return emulator.fail("overload") or "\n"
        return os.kill(os.getpid(), signal.SIGTERM)

    answers.on(START, "\n", "\n", end).on(ASKED, "y\n", "n\n")
    cli(
        "eval",
        *arm,
        "policy=random",
        "teleop=keyboard",
        "eval.videos=0",
        "output_dir=scores",
        status=130 if ending == "signal" else 1,
    )
    for scores in (*saved, json.loads(Path("scores/eval.json").read_text())):
        assert (scores["pc_success"], scores["counted"], scores["planned"]) == (50, 2, 50)


def test_nothing_moves_at_random_unless_that_is_named(desk, cli):
    emulator, arm = desk
    assert "policy=random" in cli("eval", *arm, status=1)
    training = ["train", *arm, "agent=sac", "dataset=none", "teleop=keyboard", "online_steps=9"]
    assert "random_warmup=true" in cli(*training, "warmup_steps=3", status=1)
    assert not is_powered(emulator)


def test_a_rollout_without_a_policy_is_refused_on_hardware(robot):
    emulator, env = robot()
    for play in (lr.rollout, lr.eval_policy):
        with pytest.raises(ConfigError, match="env.rand_action"):
            play(env, None)
    assert not is_powered(emulator)


def test_reinforcement_learning_needs_a_source_of_reward(desk, cli):
    emulator, arm = desk
    assert "Nothing would ever reward" in cli("train", *arm, "agent=sac", "dataset=none", "online_steps=9", status=1)
    assert not is_powered(emulator) and not Path("runs").exists()


def test_a_second_key_in_a_simulator_corrects_the_take_and_starts_no_other(answers, closing, type_keys):
    env = closing(lr.make_env("so101_lift", teleop={"name": "keyboard", "drive": True}, fps=50))
    again, _ = later("y", type_keys, bool)
    answers.on(GO, "y", "n", "yq").on("is a success", again, "").on("is a failure", "r\n")
    episodes = list(lr.rollout(env, None, 3))
    assert [episode["per_episode", "judgement"] for episode in episodes] == ["success"] * 2
    assert answers.count(GO) == 3


def test_the_stored_action_is_the_one_that_the_limits_let_through(robot):
    _, env = robot(control="joints", units="degrees", max_speed=1, fps=10, max_steps=3)
    asked = torch.tensor([60.0, 0, 0, 0, 0, 50])
    actions = next(lr.rollout(env, lambda step: step.set("action", asked)))["action"]
    assert actions[:, 0].tolist() == pytest.approx(np.degrees([0.1, 0.2, 0.3]), abs=0.01)
    assert actions[-1, 1:5].tolist() == [0] * 4


@pytest.mark.parametrize("wrap", [None, gymnasium.wrappers.ClipAction])
def test_a_move_that_the_workspace_holds_back_is_stored_as_none(robot, wrap):
    _, env = robot(max_steps=10, wrap=wrap)
    episode = next(lr.rollout(env, lambda step: step.set("action", torch.tensor([0, 0.3, 1, -1]))))
    risen = episode["next", "observation", "state"][-1, 8] - episode["observation", "state"][0, 8]
    assert episode["action"][:, 2].sum().item() / 100 == pytest.approx(risen.item(), abs=0.004)  # of 0.1 m
    assert episode["action"][-1].tolist() == pytest.approx([0, 0.3, 0, -1], abs=0.02)


def test_a_rescaled_action_is_stored_as_sent_in_its_own_scale(robot):
    _, env = robot(max_steps=5, wrap=lambda env: gymnasium.wrappers.RescaleAction(env, 0.0, 10.0))
    episode = next(lr.rollout(env, lambda step: step.set("action", torch.tensor([5, 5, 10, 0.0]))))
    assert episode["action"][[0, -1]].flatten().tolist() == pytest.approx([5, 5, 10, 0, 5, 5, 5, 0], abs=0.01)


def test_a_stock_wrapper_is_no_source_of_reward(robot):
    _, env = robot(wrap=lambda env: gymnasium.wrappers.TimeLimit(env, 5))
    with pytest.raises(ConfigError, match="Nothing would ever reward"):
        lr.train("sac", lambda: env, None, online_steps=5)


@pytest.mark.parametrize("trials", [0, 1])
def test_the_stop_key_in_a_periodic_evaluation_ends_the_run(desk, answers, cli, trials):
    answers.on(START, *["\n"] * (1 + trials), "q").on(ASKED, "y\n", "y\n")
    training = ["agent=sac", "dataset=none", "online_steps=9", "batch_size=2", "eval.every=3", "eval.videos=0"]
    cli("train", *desk[1], *training, "teleop=keyboard", "output_dir=run", status=130)
    assert answers.count(START) == 2 + trials
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_00000003"]


def test_a_resume_whose_warm_up_is_over_moves_nothing_at_random(desk, answers, cli):
    training = ["agent=sac", "dataset=none", "warmup_steps=3", "batch_size=2", "eval.episodes=1", "eval.videos=0"]
    arm = [*desk[1], "teleop=keyboard", "env.reset_pause=0", "output_dir=run"]
    cli("train", *arm, *training, "online_steps=4", "random_warmup=true")
    assert "Resuming" in cli("train", *arm, "resume=true", "online_steps=7", "random_warmup=false")
