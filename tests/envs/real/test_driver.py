"""Any robot with LeRobot's interface: its limits, its velocities, and its ways of failing."""

import shutil
import signal
import sys
import time

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl import signals
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.teleop.operator_ui import OperatorUI
from lerobot_rl.errors import ConfigError, RobotError, SchemaError
from lerobot_rl.robots.limits import is_velocity
from lerobot_rl.robots.protocol import Robot
from lerobot_rl.robots.setups import setup_path
from lerobot_rl.testing import lerobot_arm
from lerobot_rl.testing.robots import JOINTS, LIMITS, FakeLeader, FakeRobot
from lerobot_rl.testing.waiting import until
from tests.paths import FIXTURES

FPS = 500
QUICK = {"fps": FPS, "limits": LIMITS, "max_speed": 2 * FPS, "reset_pause": 0, "max_steps": 20}
LOW, HIGH = np.transpose(list(LIMITS.values()))
ONWARD = [30, 20, 50, 0.2]


@pytest.fixture
def driven(closing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(robot=None, **options):
        robot = robot or FakeRobot()
        return robot, closing(lr.make_env("robot", driver=robot, **QUICK | options))

    yield make
    signals.carry_on()


def playing(action):
    return lambda step: step.set("action", torch.tensor(action, dtype=torch.float32))


def sent(robot):
    return np.array([list(action.values()) for action in robot.sent])


def test_a_driver_is_not_even_connected_until_the_first_reset(driven):
    robot, env = driven(FakeRobot(camera=True), image_size=None)
    assert not robot.is_connected and isinstance(robot, Robot) and isinstance(env.gymnasium_env.robot, Robot)
    assert env.data_spec.names["action"] == list(LIMITS)
    assert (env.action_spec.low.tolist(), env.action_spec.high.tolist()) == (pytest.approx(LOW), pytest.approx(HIGH))
    (episode,) = lr.rollout(env, playing(ONWARD))
    last = episode["next", "observation"][-1]
    assert last["state"].tolist() == pytest.approx([robot.state[name] for name in JOINTS] + [0.2], abs=0.5)
    assert last["top"].shape == (3, 24, 32) and (last["top"] == 120).all()
    env.close()
    assert not robot.is_connected and sent(robot)[-1, :2].tolist() == [0, 0]  # where it was found


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limits": None}, "no limits for shoulder.pos, elbow.pos, gripper.pos, x.vel"),
        ({"limits": LIMITS | {"elbow.pos": None}}, "no limits for elbow.pos, so"),
        ({"max_speed": None}, "no speed limit"),
        ({"max_speed": {"shoulder.pos": 5, "gripper.pos": 5}}, "no speed limit for elbow.pos"),
        ({"max_speed": float("inf")}, "finite"),
        ({"limits": LIMITS | {"elbow.pos": (0, float("inf"))}}, "finite"),
        ({"limits": LIMITS | {"elbow.pos": (5, -5)}}, "at least 5"),
        ({"limits": LIMITS | {"elbo.pos": (0, 1)}}, "Did you mean 'elbow.pos'"),
        ({"limits": LIMITS | {"x.vel": (0.1, 0.2)}}, "must include 0"),
        ({"workspace": [[0, 0, 0], [1, 1, 1]]}, "for our own arms"),
        ({"port": "nowhere"}, "not port with driver"),
    ],
)
def test_a_robot_without_sound_limits_is_refused(driven, options, cause):
    with pytest.raises(ConfigError, match=cause):
        driven(robot := FakeRobot(), **options)
    assert not robot.is_connected and not robot.sent


@pytest.mark.parametrize("seed", range(4))
def test_no_action_however_wild_sends_a_goal_outside_the_limits(closing, seed):
    draw, robot = np.random.default_rng(seed), FakeRobot()
    steps = draw.uniform(1, 9, 3)
    env = closing(RobotEnv(driver=robot, **QUICK | {"max_speed": dict(zip(JOINTS, steps * FPS, strict=True))}))
    env.reset()
    for step in range(200):
        if step % 20 == 0:
            action = draw.standard_normal(4) * draw.choice([100, 1e4, 1e300])
        env.step(action)
    env.reset(), env.close()
    goals = sent(robot)
    assert (goals >= LOW).all() and (goals <= HIGH).all() and (np.ptp(goals, axis=0) > (HIGH - LOW) / 4).all()
    assert (np.abs(np.diff(goals[:, :3], axis=0, prepend=0)) <= steps + 1e-9).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_action_never_reaches_it_and_stops_it(driven, value):
    robot, env = driven()
    with pytest.raises(SchemaError, match="finite"):
        list(lr.rollout(env, lambda step: playing([value if step["step_count"] == 2 else 9, 0, 0, 0.2])(step)))
    assert np.isfinite(sent(robot)).all() and robot.state["x.vel"] == 0 and not robot.is_connected


def test_a_robot_that_is_found_outside_its_range_glides_into_it_before_the_episode(driven):
    robot, env = driven()
    robot.state["elbow.pos"] = -70.0
    (episode,) = lr.rollout(env, playing([0, -80, 0, 0]))
    assert (episode["action"][:, 1] == -45).all()
    assert np.diff(sent(robot)[:, 1], prepend=-70).max() <= 1 + 1e-9


def test_the_stored_action_is_the_one_that_the_driver_says_it_sent(driven):
    robot, env = driven(FakeRobot(lead=1.5))
    (episode,) = lr.rollout(env, playing([500, 0, 0, 7]))
    assert episode["action"].numpy() == pytest.approx(sent(robot)[-21:-1]) and episode["action"][0, 0] == 1.5


def test_inspect_does_not_hold_a_drivers_actions_to_one(driven, cli):
    with lr.ExperienceReplay("demos", 100) as demos:
        list(lr.rollout(driven()[1], playing(ONWARD), replay=demos))
    report = cli("inspect", "demos")
    assert "fake_robot" in report and "out of bounds" not in report


def test_a_blocked_glide_ends(driven, monkeypatch):
    for module in ("motions", "driver"):
        monkeypatch.setattr(f"lerobot_rl.robots.{module}.PATIENCE", 0.05)
    robot, env = driven(FakeRobot(lead=0), home={"elbow.pos": 50})
    with pytest.raises(RobotError, match="elbow.pos stopped short of its home pose"):
        env.reset()
    assert not robot.is_connected


@pytest.mark.parametrize("ending", ["time limit", "max_steps", "signal", "exception", "failed read"])
def test_velocities_are_zero_as_soon_as_an_episode_is_over(driven, monkeypatch, ending):
    monkeypatch.setattr("lerobot_rl.robots.driver._STALL", 60)
    robot, env = driven()

    def policy(step):
        if step["step_count"] == 3:
            assert robot.state["x.vel"] == pytest.approx(0.2)
            if ending == "signal":
                signal.raise_signal(signal.SIGINT)
            elif ending == "exception":
                raise ValueError
            elif ending == "failed read":
                robot.faults["get_observation"] = lambda: 1 / 0
        return playing(ONWARD)(step)

    with signals.StopRequest() as stop:
        episode = next(lr.rollout(env, policy, max_steps=5 if ending == "max_steps" else None, stop=stop.__bool__))
    assert len(episode) >= 3 and robot.state["x.vel"] == 0
    assert sent(robot)[-1, :3].tolist() == sent(robot)[-2, :3].tolist()


def test_velocities_go_to_zero_while_the_policy_stalls_and_come_back_after(driven):
    robot, env = driven()

    def policy(step):
        if step["step_count"] == 3:
            until(lambda: robot.state["x.vel"] == 0, seconds=10)
        return playing(ONWARD)(step)

    (episode,) = lr.rollout(env, policy)
    stall = np.flatnonzero(sent(robot)[:, 3])[2]
    assert 0.2 <= robot.sent_at[stall + 1] - robot.sent_at[stall] < 2 and (episode["action"][:, 3] == 0.2).all()


def test_velocities_are_zero_throughout_a_pause(driven, type_keys, monkeypatch):
    monkeypatch.setattr("lerobot_rl.robots.driver._STALL", 60)
    robot, env = driven(teleop={"name": "keyboard", "grace": 0})
    seen, ends = [], [0.0]
    monkeypatch.setattr(OperatorUI, "holds", lambda ui: time.monotonic() < ends[0] and not seen.append(robot.sent[-1]))

    def policy(step):
        if step["step_count"] == 3:
            ends[0] = time.monotonic() + 0.5
        return playing(ONWARD)(step)

    next(lr.rollout(env, policy))
    assert len(seen) > 2 and not any(action["x.vel"] for action in seen[1:])


def test_two_envs_take_turns_at_one_driver_without_dropping_it(driven):
    robot, first = driven()
    _, second = driven(robot)
    first.reset()
    robot.faults["disconnect"] = lambda: pytest.fail("It was dropped.")
    next(lr.rollout(second, playing(ONWARD))), next(lr.rollout(first, playing(ONWARD)))
    robot.faults.clear()
    first.close()
    assert not robot.is_connected


def test_a_driver_that_cannot_be_stopped_says_so(driven):
    robot, env = driven()
    with pytest.raises(RobotError, match=r"fake_robot.send_action\(\) failed: ZeroDivisionError") as raised:
        list(lr.rollout(env, lambda step: robot.faults.update(send_action=lambda: 1 / 0) or playing(ONWARD)(step)))
    assert "Switch its power off" in raised.value.__notes__[0] and not robot.is_connected


def test_an_uncalibrated_driver_or_one_that_reads_nonsense_is_not_moved(driven):
    robot, env = driven()
    robot.is_calibrated = False
    with pytest.raises(RobotError, match="lerobot-calibrate"):
        env.reset()
    robot.is_calibrated, robot.state["shoulder.pos"] = True, np.nan
    with pytest.raises(RobotError, match="nan for shoulder.pos"):
        env.reset()
    assert not robot.sent and not robot.is_connected


def test_an_action_whose_name_says_nothing_must_be_declared(driven):
    moving = ["x.vel", "theta.vel", "linear_velocity", "joint_1.torque", "delta_x", "ee.vx", "gripper_speed"]
    assert all(map(is_velocity, moving))
    assert {is_velocity(name) for name in ["speed_lever.pos", "kLeftHip.q", "joint3", "ee.wx", "gripper"]} == {False}
    robot = FakeRobot(wheel=False)
    robot.action_features = robot.action_features | {"forward": float}
    limits = {name: LIMITS[name] for name in JOINTS} | {"forward": (-1, 1)}
    with pytest.raises(ConfigError, match="forward do not say"):
        driven(robot, limits=limits)
    next(lr.rollout(driven(robot, limits=limits, velocities=["forward"])[1], playing(ONWARD)))
    assert sent(robot)[-2:, 3].tolist() == pytest.approx([0.2, 0])


def test_limits_speed_and_home_come_from_a_lerobot_dataset_and_the_users_win(closing, tmp_path):
    ramp = np.linspace([10, 5, 40, 0.1], [29, 5, 2, 0.2], 20, dtype=np.float32)
    data = lerobot_arm.write(tmp_path / "data", [(ramp, ramp)] * 2, robot="lekiwi_client", names=list(LIMITS), fps=FPS)
    demos = lr.load_dataset(data)
    for source in (demos, lr.make_agent("bc", None, demos)):
        robot = FakeRobot(camera=True)
        env = closing(lr.make_env("robot", driver=robot, like=source, reset_pause=0, limits={"elbow.pos": (0, 6)}))
        (episode,) = lr.rollout(env, playing([999, 999, -999, -9]), max_steps=30)
        assert episode["action"][0].tolist() == pytest.approx([11.25, 6, 37.5, 0])
        assert episode["action"][-1].tolist() == [28, 6, 4, 0]  # the last row is only a final observation
        assert "top" not in episode["observation"].keys()  # noqa: SIM118


def test_a_driver_is_refused_the_actions_of_our_own_arm(robot):
    demos = lr.ExperienceReplay(None, 10)
    list(lr.rollout(robot(control="joints", max_steps=2)[1], playing([0] * 6), replay=demos))
    with pytest.raises(ConfigError, match="±1"):
        lr.make_env("robot", driver=FakeRobot(), like=demos, **QUICK)


def test_a_leader_takes_over_without_a_jump_and_its_buttons_count(driven, type_keys):
    leader = FakeLeader({"shoulder.pos": -60, "elbow.pos": 0, "gripper.pos": 90})
    _, env = driven(teleop={"name": "leader", "driver": leader, "grace": 0})

    def policy(step):
        count = step["step_count"].item()
        leader.events = {"is_intervention": count >= 5, "success": count == 9, "terminate_episode": count == 9}
        leader.action["shoulder.pos"] += count > 5
        return playing([4, 0, 4, 0.2])(step)

    (episode,) = lr.rollout(env, policy)
    assert episode["action"][5:].tolist() == [[4 + moved, 0, 4, 0] for moved in range(5)]
    assert episode["intervention"].sum() == 5 and episode["next", "reward"][-1] == 1
    env.close()
    assert not leader.is_connected


def test_a_leader_that_lacks_a_joint_is_refused(driven, type_keys):
    with pytest.raises(ConfigError, match="the robot needs elbow.pos, gripper.pos"):
        driven(teleop={"name": "leader", "driver": (leader := FakeLeader({"shoulder.pos": 0}))})
    assert not leader.is_connected


@pytest.mark.slow
def test_a_fake_robot_goes_from_recording_to_a_policy_that_reaches_the_demonstrated_pose(driven, closing, type_keys):
    leader, target, draw = FakeLeader(dict.fromkeys(LIMITS, 0.0)), np.array([50, -30, 70]), np.random.default_rng(0)
    teleop = {"name": "leader", "driver": leader, "drive": True, "grace": 0}
    _, env = driven(FakeRobot(camera=True), fps=100, max_speed=2000, max_steps=30, image_size=16, teleop=teleop)

    def hand(step):
        way = target - [leader.action[name] for name in JOINTS]
        leader.action = {name: leader.action[name] + 0.2 * more for name, more in zip(JOINTS, way, strict=True)}
        leader.action["x.vel"] = way[0] / 400
        return playing([0] * 4)(step)

    demos = lr.ExperienceReplay(None, 1000)
    for _ in range(8):
        leader.action = dict(zip(LIMITS, [*draw.uniform(0, 15, 3), 0], strict=True))
        list(lr.rollout(env, hand, replay=demos))
    env.close()
    demos.edit(list(range(8)), success=True)
    lr.train("bc", None, demos, offline_steps=300, batch_size=32, output_dir="run")

    agent, fresh = lr.load_agent("run"), FakeRobot(camera=True)
    (episode,) = lr.rollout(closing(lr.make_env("robot", driver=fresh, like=agent, reset_pause=0)), agent.policy.eval())
    assert episode["observation", "state"][0, :3].max() < 30
    assert [fresh.state[name] for name in JOINTS] == pytest.approx(target, abs=4)


def test_a_file_alone_neither_imports_nor_moves_one_of_lerobots(cli, tmp_path, monkeypatch):
    """A package of that name stands in for LeRobot, and only notes that it was imported."""
    (tmp_path / "lerobot.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lerobot", raising=False)
    shutil.copytree(FIXTURES / "robot_v2", setup_path("lab").parent)
    for text in ("robot: lab", "env: {id: robot, lerobot: {type: so101_follower, port: nowhere}}"):
        (tmp_path / "mine.yaml").write_text(f"{text}\nagent: sac\ndataset: none\nonline_steps: 5\n")
        assert "This would move" in cli("train", "experiment=mine.yaml", status=1)
    assert "its lerobot.port" in cli("train", "experiment=mine.yaml", "env.lerobot.type=so101_follower", status=1)
    assert not (tmp_path / "imported").exists()
    assert "need `lerobot`" in cli("record", "robot=lab", "policy=random", status=1)
    assert (tmp_path / "imported").exists()
    del sys.modules["lerobot"]
