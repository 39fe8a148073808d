"""A leader that drives, and the pause between episodes. Both arms are emulated, and the keys are scripted."""

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.cli.main import main
from lerobot_rl.envs.teleop.person import Person
from lerobot_rl.errors import RobotError
from lerobot_rl.robots.so101 import ELBOW_UP, WORKSPACE
from lerobot_rl.testing.arm_trials import leader_lag

AWAY = 0.6, -0.5, 0.4, 1.0, -0.3, 1.2


@pytest.fixture
def pair(rig, closing, type_keys):
    """Makes a leader's emulator, a follower's, and an env in which the one drives the other."""

    def make(scene=False, drive=True, **options):
        (leader, held), (follower, reach) = rig(), rig(scene=scene)
        leader.mechanism.angles[:] = AWAY
        teleop = {"name": "leader", "drive": drive, "grace": 0, **held}
        usual = {"control": "joints", "fps": 30, "reset_speed": 3, "reset_pause": 0, "hold": True}
        return leader, follower, closing(lr.make_env("robot", **reach | usual | options, teleop=teleop))

    return make


@pytest.fixture
def in_pauses(monkeypatch):
    """Takes something to do at the start of each pause in turn."""

    def script(*deeds):
        queue, invite = iter(deeds), Person.invite
        monkeypatch.setattr(Person, "invite", lambda *given: invite(*given) or next(queue)())

    return script


def test_a_leader_at_its_usual_top_speed_is_followed_within_five_frames(pair):
    leader, _, env = pair(scene=True)
    leader.mechanism.angles[:] = 0, -0.5, 0, 0, 0, 0
    assert 3.5 < leader_lag(leader, env.gymnasium_env, speed=1.8) <= 5  # public recordings show 4 to 5
    assert env.data_spec.env["max_speed"] == 4


def test_a_max_speed_that_is_given_holds_for_a_leader_too(pair):
    leader, _, env = pair(max_speed=1)
    assert leader_lag(leader, env.gymnasium_env, speed=1.8) > 15


def test_a_policy_does_not_get_the_leaders_speed(pair):
    _, _, env = pair(drive=False, max_steps=15)
    pan = next(lr.rollout(env, lambda step: step.set("action", torch.eye(6)[0])))["observation", "state"][:, 0]
    assert 30 * pan.diff().max() == pytest.approx(1.5, abs=0.1)


@pytest.mark.parametrize("units", [None, "degrees", "percent"])
def test_the_arms_are_aligned_so_that_a_still_leader_records_no_motion(pair, units):
    _, follower, env = pair(units=units, max_steps=15)
    episode = next(lr.rollout(env))
    assert follower.mechanism.angles == pytest.approx(AWAY, abs=0.01)
    assert np.ptp(episode["observation", "state"].numpy(), axis=0).max() < (0.5 if units else 0.01)
    assert np.ptp(episode["action"].numpy(), axis=0).max() == 0
    if units:
        assert episode["action"][0] == pytest.approx(episode["observation", "state"][0], abs=0.5)


def test_a_leader_outside_the_workspace_is_waited_for(pair, monkeypatch, capsys):
    leader, follower, env = pair(workspace=WORKSPACE.tolist())
    leader.mechanism.angles[:] = 0
    run = follower.run

    def later(seconds):
        if follower.time > 1:
            leader.mechanism.angles[:5] = ELBOW_UP
        else:
            assert follower.mechanism.angles[3] == pytest.approx(0, abs=0.01)
        run(seconds)

    monkeypatch.setattr(follower, "run", later)
    assert env.reset()["observation", "state"][:5] == pytest.approx(ELBOW_UP, abs=0.02)
    assert "Move the leader into the workspace" in capsys.readouterr().err


def test_the_leader_stays_live_between_episodes_and_none_of_that_is_recorded(pair, in_pauses):
    leader, follower, env = pair(reset_pause=1, max_steps=3)
    moved = np.add(AWAY, 0.2)
    in_pauses(lambda: None, lambda: np.copyto(leader.mechanism.angles, moved), lambda: None)
    episodes = lr.rollout(env, None, 2)
    first = next(episodes)
    assert follower.mechanism.angles == pytest.approx(moved, abs=0.01)
    assert first["next", "observation", "state"][-1, :6] == pytest.approx(AWAY, abs=0.01)
    assert next(episodes)["observation", "state"][0, :6] == pytest.approx(moved, abs=0.01)


def test_the_reset_waits_for_enter_and_keys_pressed_during_it_count(pair, in_pauses, type_keys, closing, tmp_path):
    _, _, env = pair(reset_pause=None, max_steps=3)
    in_pauses(*(lambda keys=keys: type_keys(keys) for keys in ("\n", "y\n", "r\n", "yn\n", "yq")))
    replay = closing(lr.ExperienceReplay(tmp_path / "demos", 100))
    assert len(list(lr.rollout(env, None, 9, replay=replay))) == 3
    stored = [(len(episode), episode["next", "reward"].sum()) for episode in replay.episodes()]
    assert stored == [(3, 1), (3, 0), (3, 1)]


def test_re_record_and_then_stop_leaves_no_episode(pair, in_pauses, type_keys):
    _, _, env = pair(reset_pause=None, max_steps=3)
    in_pauses(lambda: type_keys("\n"), lambda: type_keys("rq"))
    assert list(lr.rollout(env, None, 9)) == []


def test_a_fault_in_the_pause_loses_neither_the_last_step_nor_its_verdict(pair, in_pauses, type_keys):
    _, follower, env = pair(reset_pause=1, max_steps=3)
    in_pauses(lambda: None, lambda: (type_keys("y"), follower.fail("overload")))
    episodes = lr.rollout(env, None, 2)
    assert next(episodes)["next", "reward"][:, 0].tolist() == [0, 0, 1]
    with pytest.raises(RobotError, match="overload"):
        next(episodes)


def test_teleoperate_follows_the_leader_and_writes_nothing(rig, type_keys, in_pauses, tmp_path, monkeypatch):
    in_pauses(lambda: type_keys("\n"))
    (leader, held), (follower, reach) = rig(), rig()
    leader.mechanism.angles[:] = AWAY
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    options = [*(f"env.{k}={v}" for k, v in reach.items()), *(f"teleop.{k}={v}" for k, v in held.items())]
    assert main(["teleoperate", *options, "env.hold=true", "env.reset_speed=3", "seconds=0.5"]) == 0
    assert follower.mechanism.angles == pytest.approx(AWAY, abs=0.01)
    assert not list(folder.iterdir())
