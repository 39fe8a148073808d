"""The console of a run that learns: `train`, and an actor beside its learner."""

import json
import re
import socket
import types

import pytest

import lerobot_rl as lr
from lerobot_rl.runs.progress import ProgressMeter
from lerobot_rl.testing.console import Command, Socket
from lerobot_rl.testing.waiting import until
from lerobot_rl.training.options import Schedule
from tests.console.running import SIM, playing
from tests.paths import ROOT

SAC = ["agent=sac", "agent.hidden=[8]", "batch_size=4", "teleop.grace=0", "eval.episodes=1", "eval.videos=0"]
RUN = [*SIM, "teleop=browser", *SAC, "eval.max_steps=3", "output_dir=run"]


def outcomes(folder):
    return list(lr.ExperienceReplay(folder, read_only=True).table()["outcome"])


def is_doing(activity):
    return lambda state: state["learner"] and state["learner"]["activity"] == activity


def test_train_waits_for_start_stores_corrections_and_resumes_at_the_stored_number(start):
    job, page = start("train", *RUN, "dataset=none", "online_steps=100000", "warmup_steps=1")
    learner = page.wait_for()["learner"]
    assert (learner["activity"], learner["env_steps"], learner["online_steps"]) == ("waiting", 0, 100_000)
    page.send(press="start")
    assert "random policy" in playing(page, 0)["note"]
    page.send(press="failure")
    state = playing(page, 1)
    assert (state["note"], state["learner"]["activity"]) == ("The policy is in control.", "waiting")
    assert state["learner"]["updates"] == state["recent"][0]["steps"] - 1
    page.send(correct=0, success=True)
    page.wait_for(last={"number": 0, "success": True})
    page.send(press="stop")
    page.wait_for(phase="ended")
    assert "resume=true" in job.finish(130)
    assert outcomes("run/replay")[0] == "success"

    job, page = start("train", "output_dir=run", "resume=true", "teleop=browser", "countdown=0")
    assert page.wait_for()["episode"]["number"] == len(outcomes("run/replay")) == 2
    page.send(press="stop")
    job.finish(130)


def test_train_shows_its_offline_updates_and_can_be_stopped_in_them(start, cli):
    cli("record", *SIM[:2], "+env.max_episode_steps=9", "policy=random", "episodes=1", "output_dir=demos")
    offline = ["dataset.path=demos", "keep_unjudged=true", "offline_steps=1000000", "online_steps=9"]
    job, page = start("train", *RUN, *offline, phase="learning")
    state = page.wait_for(lambda state: is_doing("offline")(state) and state["learner"]["updates_per_s"])
    assert re.match(r"The learner is at offline update [\d,]+ of 1,000,000", state["note"])
    page.send(press="stop")
    assert "resume=true" in job.finish(130)


@pytest.mark.slow
@pytest.mark.parametrize("operator", [["teleop=browser", "teleop.grace=0"], ["console=true"]], ids=["browser", "none"])
def test_train_scores_an_arm_on_the_page_and_counts_those_trials_apart(start, arm, tmp_path, operator):
    options = [*arm(scene=True)[1], *operator, *(each for each in SAC if "teleop" not in each), "countdown=0"]
    job, page = start("train", *options, "dataset=none", "online_steps=2", "output_dir=run")
    page.send(press="start")
    assert playing(page, 0)["may_drive"]
    page.send(press="failure")
    state = page.wait_for(lambda state: state["is_scoring"] and state["episode"]["steps"])
    assert (state["may_drive"], state["recent"], state["to_go"]) == (False, [], 1)
    page.send(press="success")
    assert "Success: 100% of 1 episodes" in job.finish()
    assert outcomes("run/replay") == ["failure"]


@pytest.mark.slow
def test_a_clone_is_scored_on_an_arm_only_after_start(start, arm, cli, tmp_path):
    emulator, options = arm()
    cli("record", *options, "env.max_steps=3", "policy=random", "episodes=1", "output_dir=demos")
    clone = ["dataset.path=demos", "offline_steps=2", "batch_size=2", "eval.episodes=1", "eval.videos=0"]
    job, page = start("train", *options, *clone, "teleop=browser", "teleop.grace=0", "countdown=0", "output_dir=run")
    assert page.wait_for()["is_scoring"] and not any(servo["torque"] for servo in emulator.servos.values())
    page.send(press="start")
    playing(page, 0)
    page.send(press="success")
    job.finish()
    assert json.loads((tmp_path / "run/eval.json").read_text())["pc_success"] == 100


def test_the_rate_is_that_of_the_last_seconds_and_none_while_idle(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("lerobot_rl.runs.progress.time", clock)
    learner = types.SimpleNamespace(step=0, env_steps=0)
    meter = ProgressMeter()
    readings = []
    with meter.follow(learner, Schedule(offline_steps=400, online_steps=50), None):
        for now in range(32):
            learner.step = min(30 * now, 300) + min(5 * max(now - 10, 0), 100)
            readings.append(meter.read())
    assert str(readings[10]) == "at offline update 300 of 400 (30 updates/s)"
    assert str(readings[20]) == "at offline update 350 of 400 (5 updates/s)"
    assert (str(readings[31]), readings[31].updates_per_s) == ("idle, waiting for steps", 0)


def test_an_operators_warm_up_is_refused_where_their_keys_cannot_move_the_arm(arm, cli):
    options = [*arm()[1], "env.control=joints", "agent=sac", "dataset=none", "online_steps=9", "teleop=browser"]
    assert "needs teleop=leader" in cli("actor", *options, "link.warmup=operator", status=1)


@pytest.mark.slow
def test_hil_shows_its_offline_updates_and_says_once_that_it_was_interrupted(cli, closing, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # for the env's module
    demos = tmp_path / "demos"
    cli("record", *SIM[:2], "+env.max_episode_steps=9", "policy=random", "episodes=1", f"output_dir={demos}")
    options = [f"dataset.path={demos}", "keep_unjudged=true", "offline_steps=1000000", "online_steps=9"]
    hil = closing(Command("hil", *RUN, *options, f"link.port={free_port()}", f"output_dir={tmp_path / 'run'}"))
    page = closing(Socket(hil.address))
    state = page.wait_for(lambda state: is_doing("offline")(state) and state["learner"]["updates_per_s"])
    assert state["phase"] == "learning" and "of 1,000,000" in state["note"]
    page.send(press="stop")
    assert hil.finish(130).count("Interrupted.") == 1


@pytest.mark.slow
def test_hil_has_the_stored_numbers_and_ends_by_itself_when_its_learner_has(arm, cli, closing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = arm()[1]
    cli("record", *options, "env.max_steps=9", "policy=random", "episodes=1", "output_dir=demos")
    options += ["env.reset_pause=auto", "teleop=browser", "countdown=0", "output_dir=run"]
    options += [f"link.port={free_port()}"]
    data = ["dataset.path=demos", "keep_unjudged=true", "offline_steps=0"]
    schedule = ["online_steps=40", "replay_ratio=150"]  # so that the learner outlasts its actor by several heartbeats
    hil = closing(Command("hil", *options, *SAC, *data, *schedule))
    page = closing(Socket(hil.address))
    state = page.wait_for(is_doing("waiting"), phase="ready")
    assert (state["learner"]["updates_per_s"], state["learner"]["online_steps"]) == (0, 40)
    page.send(press="start")
    playing(page, 0)
    page.send(press="failure")
    state = page.wait_for(lambda state: is_doing("waiting")(state) and state["learner"]["env_steps"])
    assert (state["learner"]["updates_per_s"], state["last"]["number"], state["episode"]["number"]) == (0, 0, 1)
    page.send(correct=0, success=True)
    page.wait_for(last={"number": 0, "success": True})
    assert outcomes("run/replay") == ["success"]
    page.send(press="stop")
    assert "success 100%" in hil.finish(130)

    hil = closing(Command("hil", *options, "resume=true"))
    page = closing(Socket(hil.address))
    page.wait_for(phase="ready")
    page.send(press="start")
    assert page.wait_for(lambda state: state["episode"]["steps"] >= 40)["episode"]["number"] == 1
    page.send(press="failure")
    seen = []
    until(lambda: seen.append(page.wait_for()) or seen[-1]["phase"] == "ended", pause=0)  # with no further key
    assert len({state["note"] for state in seen if state["phase"] == "learning"}) > 1, seen[-9:]
    assert all(state["link"]["state"] != "lost" for state in seen)
    assert "Interrupted" not in hil.finish(0)
    assert outcomes("run/replay") == ["success", "failure"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
