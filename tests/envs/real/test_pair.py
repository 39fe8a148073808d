"""Two emulated arms under one name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.errors import ConfigError, RobotError, SchemaError
from lerobot_rl.robots.setups import Setup, setup_path
from lerobot_rl.robots.so101 import WORKSPACE
from lerobot_rl.testing import lerobot_arm
from tests.paths import FIXTURES

SIDES = "left", "right"
NAMES = [f"{side}_{joint}" for side in SIDES for joint in lerobot_arm.JOINTS]
QUICK = {"reset_speed": 20, "reset_pause": 0, "max_frame_age": 60, "fps": 30}


@pytest.fixture
def arms(rig, cli):
    """Makes two emulators, each with a set-up, and then the set-up "pair"."""

    def make(left=None, right=None, scene=False, leaders=()):
        emulators = []
        for number, (name, own) in enumerate({"desk": left, "bench": right}.items()):
            emulator, reach = rig(scene=scene)
            Setup(setup_path(name), reach | (own or {}), leaders[number] if leaders else {}).save()
            emulators.append(emulator)
        cli("setup", "pair", "left=desk", "right=bench")
        return emulators

    return make


def goals(emulator):
    return np.array([servo.target() for servo in emulator.servos.values()])


def is_powered(emulator):
    return any(servo["torque"] for servo in emulator.servos.values())


def playing(action):
    return lambda step: step.set("action", torch.tensor(action, dtype=torch.float32))


def test_each_arm_obeys_its_own_names_on_one_clock_and_has_its_own_cameras(arms, closing):
    left, right = arms({"cameras": {"wrist": "emulator"}}, {"cameras": {"front": "emulator"}}, scene=True)
    env = closing(lr.make_env("robot", name="pair", **QUICK, max_steps=15, image_size=None, hold=True))
    assert (env.data_spec.robot, env.data_spec.names["action"]) == ("bi_so_follower", NAMES)
    before = left.time - right.time
    (episode,) = lr.rollout(env, playing([20, 0, 0, 0, 0, 50, -10, 0, 0, 0, 0, 20]))
    assert np.degrees([goals(left)[0], goals(right)[0]]) == pytest.approx([20, -10], abs=0.2)
    assert left.time - right.time == pytest.approx(before)
    assert set(episode["observation"].keys()) == {"state", "left_wrist", "right_front"}


def test_no_action_however_wild_sends_either_arm_a_goal_outside_its_limits(arms, closing):
    own = {"workspace": WORKSPACE.tolist(), "max_speed": 0.6}, {"limits": {"elbow_flex.pos": [10, 40]}}
    left, right = arms(*own)
    options = QUICK | {"fps": 10, "max_speed": 1.5, "limits": {"right_elbow_flex.pos": [-50, 30]}}
    task = closing(lr.make_env("robot", name="pair", **options, hold=True)).gymnasium_env
    task.reset()
    draw, path = np.random.default_rng(0), [np.append(goals(left), goals(right))]
    for step in range(200):
        if step % 20 == 0:
            action = draw.standard_normal(12) * draw.choice([100, 1e4, 1e300])
        task.step(action)
        path.append(np.append(goals(left), goals(right)))
        point = task.robot.arms[0].controller.tool(goals(left))
        assert np.abs(point - point.clip(*WORKSPACE)).max() < 0.002
        for servo in [*left.servos.values(), *right.servos.values()]:
            assert servo["min_position"] <= servo["goal"] % 4096 <= servo["max_position"]
    steps, elbow = np.abs(np.diff(path, axis=0)), np.degrees(path)[:, 8]
    assert [steps[:, :5].max(), steps[:, 6:11].max()] == pytest.approx([0.06, 0.15], abs=0.004)
    assert [elbow.min(), elbow.max()] == pytest.approx([10, 30], abs=0.2)


@pytest.mark.parametrize("failure", ["overload", "overheat", "unplug"])
@pytest.mark.parametrize("faulty", [0, 1], ids=SIDES)
def test_a_fault_in_one_stops_both_and_lets_the_sound_one_down_slowly(arms, closing, failure, faulty):
    emulators = arms(*[{"timeout": 0.02} if failure == "unplug" and faulty == side else {} for side in (0, 1)])
    env = closing(lr.make_env("robot", name="pair", **QUICK, max_speed=0.3))
    sound, run, last, fading = emulators[1 - faulty], emulators[1 - faulty].run, [], []

    def watched(seconds):
        if is_powered(sound) and sound.servos["elbow_flex"]["torque_limit"] < 1000:
            fading.append((goals(sound)[0], emulators[faulty].servos["shoulder_pan"]["torque"]))
        run(seconds)

    def policy(step):
        if step["step_count"] == 3:
            emulators[faulty].fail(failure)
        last[:] = [goals(sound)[0]]
        return playing([90, 0, 0, 0, 0, 50] * 2)(step)

    sound.run = watched
    episodes = lr.rollout(env, policy, 2)
    assert next(episodes)["next", "truncated"][-1]
    with pytest.raises(RobotError, match=f"The {SIDES[faulty]} arm: .*elbow_flex"):
        next(episodes)
    assert len(fading) > 60 and not is_powered(sound)
    assert all(goal <= last[0] + 0.012 and not torque for goal, torque in fading)


def test_a_non_finite_action_for_one_arm_moves_neither(arms, closing):
    left, right = arms()
    task = closing(lr.make_env("robot", name="pair", **QUICK)).gymnasium_env
    task.reset()
    with pytest.raises(SchemaError, match="finite"):
        task.step(np.array([90.0] * 11 + [np.nan]))
    assert abs(left.mechanism.angles[0]) < 0.005 and not is_powered(left) and not is_powered(right)


@pytest.mark.slow
def test_the_scripted_operator_lifts_a_cube_with_each_arm(arms, cli):
    arms(*[{"workspace": WORKSPACE.tolist()}] * 2, scene=True)
    output = cli("record", "robot=pair", "teleop=scripted", "env.reset_speed=3", "episodes=2", "output_dir=demos")
    assert "2 of them successful" in output and lr.load_dataset("demos").schema["action",].shape == (12,)


def test_what_is_no_pair_is_refused(arms, cli, rig):
    arms()
    assert "both on" in cli("setup", "twice", "left=desk", "right=desk", status=1)
    assert "left= and right=" in cli("setup", "half", "left=desk", status=1)
    assert "one of our arms" in cli("setup", "nested", "left=pair", "right=desk", status=1)
    assert "each arm's own set-up" in cli("setup", "pair", "workspace=true", status=1)
    assert "one of our own arms" in cli("calibrate", "robot=pair", status=1)
    with pytest.raises(ConfigError, match="one clock"):
        lr.make_env("robot", left=rig()[1], right=rig(lockstep=False)[1])


def test_a_file_alone_does_not_move_a_pair(arms, cli):
    left, _ = arms()
    cli("record", "robot=pair", "policy=random", "env.max_steps=2", "env.reset_speed=20", "episodes=1", "output_dir=a")
    training = "dataset.path=a", "offline_steps=1", "batch_size=2", "eval.episodes=1", "eval.videos=0"
    cli("train", "robot=pair", "env.reset_speed=20", *training, "output_dir=run")
    left.requests.clear()
    assert "This would move an arm" in cli("eval", "checkpoint=run", status=1)
    assert "name its left." in cli("train", "output_dir=run", "resume=true", "offline_steps=2", status=1)
    assert not left.requests
    cli("train", "output_dir=run", "resume=true", "offline_steps=2", "robot=pair")


def test_version_2_of_a_set_up_is_read_and_written():
    for version in (1, 2):
        shutil.copytree(FIXTURES / f"robot_v{version}", setup_path("pair").parent, dirs_exist_ok=True)
    pair, lab = Setup.load("pair"), Setup.load("lab")
    assert (pair.env["left"]["max_speed"], pair.env["right"]["port"]) == (0.5, "/dev/ttyACM2")
    assert list(pair.env["cameras"]) == ["right_wrist", "left_front", "left_wrist", "top"]
    assert [pair.leader[side]["port"] for side in SIDES] == ["/dev/ttyACM1", "/dev/ttyACM3"]
    assert (lab.env["lerobot"]["type"], lab.env["limits"]["x.vel"]) == ("lekiwi_client", [-0.1, 0.1])
    for name in ("pair", "lab"):
        Setup.read(name).save()
        assert setup_path(name).read_text() == (FIXTURES / f"robot_v2/{name}.yaml").read_text()


def ranges_of(name):
    joints = json.loads(Path(Setup.load(name).env["calibration"]).read_text()).values()
    return np.array([(joint["range_min"], joint["range_max"]) for joint in joints])


@pytest.mark.parametrize("units", ["degrees", "percent"])
def test_a_pairs_dataset_keeps_its_units_on_the_way_to_lerobot_and_back(arms, closing, units):
    emulators = arms()
    env = closing(lr.make_env("robot", name="pair", **QUICK, units=units, max_speed=1, max_steps=12, hold=True))
    with lr.ExperienceReplay("demos", 100) as demos:
        list(lr.rollout(env, playing([40, -31, 22, 33, -44, 90, -35, 26, -37, 28, 39, 10]), replay=demos))
    ticks = [np.array([servo["goal"] for servo in emulator.servos.values()]) for emulator in emulators]
    for wanted in ("degrees", "percent"):
        lr.convert("demos", wanted, format="lerobot", units=wanted)
        info, rows, _ = lerobot_arm.read(Path(wanted))
        halves = map(lerobot_arm.in_units, ticks, [wanted] * 2, map(ranges_of, ("desk", "bench")))
        assert rows["action"][-1] == pytest.approx(np.concatenate(list(halves)), abs=0.08)
        assert (info["robot_type"], info["features"]["action"]["names"]) == ("bi_so_follower", NAMES)

    lerobot_arm.strip(Path(units))
    theirs = lr.load_dataset(units)
    assert theirs.metadata["units"]["action"] == ([units] * 5 + ["percent open"]) * 2
    again = closing(lr.make_env("robot", name="pair", like=theirs))
    assert (again.recipe["units"], again.recipe["fps"], len(again.recipe["home"])) == (units, 30, 12)
    with pytest.raises(ConfigError, match="is of two arms"):
        lr.make_env("robot", name="desk", like=theirs)


@pytest.mark.slow
def test_two_leaders_demonstrate_and_a_policy_reaches_their_poses(arms, rig, closing, type_keys):
    leaders, held = zip(rig(), rig(), strict=True)
    followers = arms(leaders=held)
    targets = np.array([[0.6, -0.5, 0.4, 0.7, -0.3, 1.2], [-0.5, 0.4, -0.6, -0.3, 0.7, 0.6]])
    teleop, draw = {"name": "leader", "drive": True, "grace": 0}, np.random.default_rng(0)
    env = closing(lr.make_env("robot", name="pair", **QUICK, max_steps=35, teleop=teleop))

    def hands(step):
        for leader, target in zip(leaders, targets, strict=True):
            leader.mechanism.angles[:] += 0.12 * (target - leader.mechanism.angles)
        return playing([0] * 12)(step)

    with lr.ExperienceReplay("demos", 1000) as demos:
        for _ in range(6):
            for leader in leaders:
                leader.mechanism.angles[:] = draw.uniform(-0.1, 0.1, 6)
            list(lr.rollout(env, hands, replay=demos))
    env.close()
    lr.train("bc", None, "demos", offline_steps=300, batch_size=32, output_dir="run")

    agent = lr.load_agent("run")
    env = closing(lr.make_env("robot", name="pair", like=agent, reset_speed=20, reset_pause=0, hold=True))
    (episode,) = lr.rollout(env, agent.policy.eval())
    assert episode["observation", "state"][0].abs().max() < 20
    assert np.array([follower.mechanism.angles for follower in followers]) == pytest.approx(targets, abs=0.08)
