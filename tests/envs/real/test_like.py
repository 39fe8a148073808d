"""An arm runs as its data was made, or does not move at all."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.collect.grpc.protocol import describe, first_disagreement
from lerobot_rl.runs.folder import read_options
from lerobot_rl.testing import lerobot_arm as arm
from lerobot_rl.testing import videos

STATE = ("observation", "state")
QUICK = {"reset_speed": 20, "reset_pause": 0, "max_frame_age": 60}


def ranges_of(reach):
    joints = json.loads(Path(reach["calibration"]).read_text()).values()
    return np.array([(joint["range_min"], joint["range_max"]) for joint in joints])


def ticks(emulator, register="position"):
    return np.array([servo[register] for servo in emulator.servos.values()])


def words(reach, **more):
    return [f"env.{name}={value}" for name, value in (reach | QUICK | more).items() if name != "arm"]


@pytest.fixture
def still(monkeypatch):
    """From when it is called, no arm may be powered."""
    return lambda: monkeypatch.setattr(
        "lerobot_rl.robots.arm.Arm.power_on", lambda *_: pytest.fail("The arm was powered.")
    )


@pytest.mark.slow
@pytest.mark.parametrize("units", ["degrees", "percent"])
@pytest.mark.parametrize("kind", ["so101", "koch"])
def test_a_clone_of_lerobot_data_drives_the_arm_to_the_demonstrated_pose(rig, closing, tmp_path, kind, units):
    emulator, reach = rig(kind)
    target = (ranges := ranges_of(reach)).mean(1) + np.array([500, -400, 450, 350, -600, 300])
    episodes = arm.demonstrations(units, 8, 40, ranges, target)
    data = arm.write(tmp_path / "data", episodes, robot=f"{kind}_follower", camera="observation.images.front")
    lr.train("bc", None, data, output_dir=tmp_path / "run", offline_steps=150, batch_size=32)

    agent, cameras = lr.load_agent(tmp_path / "run"), {"front": str(next(data.rglob("*.mp4")))}
    env = closing(
        lr.make_env("robot", like=agent, port=reach["port"], calibration=reach["calibration"], cameras=cameras)
    )
    (episode,) = lr.rollout(env, agent.policy.eval(), task=arm.TASKS[0])
    assert (len(episode), env.metadata["render_fps"]) == (60, 30)
    assert np.abs(ticks(emulator) - target).max() < 60
    assert (episode[STATE][0] - torch.tensor(env.data_spec.env["home"])).abs().max() < 6


@pytest.mark.parametrize("units", ["degrees", "percent"])
@pytest.mark.parametrize("kind", ["so101", "koch"])
def test_states_and_goals_are_lerobots_to_the_tick_and_are_stored_as_clipped(rig, closing, kind, units):
    emulator, reach = rig(kind)
    env = closing(
        lr.make_env("robot", **reach | QUICK, control="joints", units=units, fps=50, max_speed=20, max_steps=25)
    )
    goal = np.rint((ranges := ranges_of(reach)).mean(1) + np.array([200, -150, 100, 90, -120, 0]))
    action = torch.from_numpy(arm.in_units(goal, units, ranges))
    action[-1], goal[-1] = -35, ranges[-1, 0]
    (episode,) = lr.rollout(env, lambda step: step.set("action", action))
    assert ticks(emulator, "goal").tolist() == goal.tolist()
    assert episode["action"][-1].tolist() == [*action[:-1].tolist(), 0]
    measured = arm.in_units(ticks(emulator), units, ranges)
    assert episode[("next", *STATE)][-1].tolist() == pytest.approx(measured.tolist(), abs=0.3)


def test_units_that_the_data_does_not_show_are_asked_for(rig, closing, tmp_path, still):
    _, reach = rig("koch")
    still()
    smoothed = [(0.9 * states + 0.01, actions) for states, actions in arm.demonstrations("degrees")]
    demos = lr.load_dataset(arm.write(tmp_path / "data", smoothed, robot="koch_follower"))
    for source in (demos, agent := lr.make_agent("bc", None, demos)):
        with pytest.raises(lr.LeRobotRLError, match="Say units=degrees or units=percent"):
            lr.make_env("robot", **reach, like=source)
    own_units = closing(lr.make_env("robot", **reach, control="joints", fps=30))
    for refused in (lambda: lr.make_agent("bc", own_units, demos), lambda: lr.rollout(own_units, agent.policy)):
        with pytest.raises(lr.LeRobotRLError, match="'action' are degrees or percent.* but ±1 of the range in the env"):
            refused()
    told = closing(lr.make_env("robot", **reach, like=demos, units="percent"))
    assert lr.make_agent("bc", told, demos).spaces.data_spec.units["action"][0] == "percent"


def test_an_arms_data_meets_a_simulator_only_if_one_is_named(rig, cli, tmp_path):
    _, reach = rig()
    cli("record", "env=robot", *words(reach, max_steps=3), "policy=random", "episodes=1", "output_dir=demos")
    assert lr.load_dataset("demos").metadata["env"]["control"] != "joints"
    training = "train", "dataset.path=demos", "offline_steps=1", "batch_size=2"
    assert "nothing is scored here" in cli(*training, "output_dir=run")
    assert not (tmp_path / "run/eval.json").exists()
    assert "does not fit the env" in cli(*training, "env=so101_lift", "output_dir=scored", status=1)


def test_commands_take_the_arms_options_from_the_data_and_refuse_others(rig, cli, tmp_path, still):
    _, reach = rig()
    video = videos.encode(tmp_path / "camera.mp4", videos.moving(10))
    bare = words(reach, **{"cameras.front": video})
    made = ["env.fps=40", "env.control=joints", "env.units=percent", "env.max_steps=3", "env.image_size=16"]
    record = ["record", "env=robot", *bare, "policy=random", "episodes=1"]
    cli(*record, *made, "env.crop.front=[0,8,32,32]", f"task='{arm.TASKS[1]}'", "output_dir=demos")
    cli(*record, "output_dir=demos")
    cli(*record, "like=demos", "output_dir=more")
    cli("train", "dataset.path=demos", "env=none", "offline_steps=1", "batch_size=2", "output_dir=run")
    cli("eval", "checkpoint=run", *bare, "eval.episodes=1", "eval.videos=0", "scene=off", "output_dir=scores")
    assert "Played 3 of 3" in cli("replay", "demos", *words(reach))
    demos, more = (lr.ExperienceReplay(tmp_path / name) for name in ("demos", "more"))
    assert (len(demos), demos.tasks, more.metadata) == (6, [arm.TASKS[1]], demos.metadata)
    expected = {"fps": 40, "units": "percent", "crop": {"front": [0, 8, 32, 32]}, "image_size": [16, 16]}
    assert json.loads((tmp_path / "scores/eval.json").read_text())["env"].items() >= expected.items()

    still()
    commands = [
        [*record, "output_dir=demos"],
        ["eval", "checkpoint=run", *bare, "output_dir=refused"],
        ["train", "env=robot", "dataset.path=demos", *bare, "output_dir=refused"],
        ["replay", "demos", *bare],
    ]
    conflicts = {
        "env.fps=10": "10 fps",
        "env.units=degrees": "degrees",
        "env.crop.front=[0,0,32,32]": "crop of 'front'",
    }
    for command in commands:
        for option, message in conflicts.items():
            assert message in cli(*command, option, status=1)
    assert len(demos) == 6 and not (tmp_path / "refused").exists()


def test_an_actor_is_refused_for_a_conflict_and_not_for_what_only_it_knows(rig, closing, tmp_path):
    _, reach = rig()
    demos = lr.load_dataset(arm.write(tmp_path / "data", arm.demonstrations("degrees")))
    learner = describe(lr.make_agent("bc", None, demos, tasks=False))

    def actor(**options):
        env = closing(lr.make_env("robot", **reach, control="joints", **options))
        return describe(lr.make_agent("bc", Spaces.of_env(env)))

    assert first_disagreement(learner, actor(units="degrees", fps=30)) is None
    assert (
        first_disagreement(learner, actor(units="degrees"))
        == "the rate is 10 fps in the actor but 30 fps in the learner"
    )
    assert "are percent" in first_disagreement(learner, actor(units="percent", fps=30))
    assert "cannot be read" in first_disagreement(learner, learner | {"meaning": "[1]"})


def test_data_cannot_name_a_device_or_a_file(rig, closing, tmp_path):
    _, reach = rig()
    lr.convert(arm.write(tmp_path / "data", arm.demonstrations("degrees")), tmp_path / "copy")
    metadata = json.loads((path := tmp_path / "copy/metadata.json").read_text())
    metadata["env"] |= {
        "port": "gone",
        "model": "gone.xml",
        "workspace": "gone.json",
        "teleop": "keyboard",
        "hold": True,
    }
    path.write_text(json.dumps(metadata))
    env = closing(lr.make_env("robot", **reach, like=lr.load_dataset(path.parent)))
    assert env.recipe["port"] == reach["port"]
    assert not env.recipe.keys() & {"model", "workspace", "teleop", "hold"}


@pytest.mark.parametrize(("kind", "units"), [("so101", "degrees"), ("koch", "percent")])
def test_a_recording_by_joints_is_exported_in_lerobots_units(rig, closing, tmp_path, kind, units):
    emulator, reach = rig(kind)
    env = closing(lr.make_env("robot", **reach | QUICK, control="joints", fps=50, max_speed=20, max_steps=25))
    action = torch.tensor([0.1, -0.2, 0.15, 0.05, -0.1, -0.5])
    with lr.ExperienceReplay(tmp_path / "demos", 100) as replay:
        list(lr.rollout(env, lambda step: step.set("action", action), replay=replay))
    lr.convert(replay.root, tmp_path / "export", format="lerobot")
    info, rows, _ = arm.read(tmp_path / "export")
    robot_type = "koch_follower" if kind == "koch" else "so_follower"
    assert (info["robot_type"], info["features"]["observation.state"]["names"]) == (robot_type, arm.JOINTS)
    for name, register, tolerance in (("action", "goal", 0.06), ("observation.state", "position", 0.5)):
        assert rows[name][-1] == pytest.approx(
            arm.in_units(ticks(emulator, register), units, ranges_of(reach)), abs=tolerance
        )
    again = closing(lr.make_env("robot", **reach, like=lr.load_dataset(tmp_path / "export")))
    assert (again.recipe["units"], again.recipe["fps"]) == (units, 50)


@pytest.mark.parametrize(
    ("camera", "given", "chosen"),
    [
        ("observation.images.front", [], (32, 4, True)),
        (None, [], (256, 1, True)),
        ("observation.images.front", ["batch_size=8", "agent.draws=1", "agent.relative=false"], (8, 1, False)),
    ],
)
def test_an_arms_data_is_cloned_with_no_env_and_with_settings_that_suit_it(cli, tmp_path, camera, given, chosen):
    arm.write(tmp_path / "data", arm.demonstrations("degrees"), camera=camera)
    cli("train", "agent=flow", "dataset.path=data", "offline_steps=1", *given, "output_dir=run")
    saved, settings = read_options(tmp_path / "run"), lr.load_agent(tmp_path / "run").agent_spec.settings
    assert saved["env"]["id"] is None
    assert (saved["batch_size"], settings["draws"], settings["relative"]) == chosen
    assert "does not fit" in cli("train", "dataset.path=data", "env=so101_lift", status=1)
