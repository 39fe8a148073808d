"""The command and `lr.train` resolve the same options, and each value knows where it came from."""

import shutil
from pathlib import Path

import pytest

import lerobot_rl as lr
from lerobot_rl.agents.bc import BehaviourCloning
from lerobot_rl.agents.flow.agent import Flow
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.config.options import Origin
from lerobot_rl.robots.setups import Setup, setup_path
from lerobot_rl.runs.folder import read_options
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.testing.envs import Reach, random_play
from tests.runs.small_runs import weights

BRIEF = {"eval": {"episodes": 1, "videos": 0}}
TYPED = ("eval.episodes=1", "eval.videos=0")


@pytest.fixture(autouse=True)
def demos(cli):
    random_play("demos", lr.make_env(Reach, camera=True), 12).close()


def first_run(folder, agent="flow", env=None, **settings):
    env = env or {"id": "Reach-v0", "camera": True}
    agent = {"name": agent, "hidden": [8], **settings}
    return lr.train(agent, env, "demos", offline_steps=3, output_dir=folder, **BRIEF)


def assert_alike(one, other):
    saved = [read_options(Path(run)) | {"output_dir": None} for run in (one, other)]
    assert saved[0] == saved[1]
    assert weights(one) == weights(other)
    return saved[0]


def test_a_new_run(cli):
    first_run("called")
    env = "env=gym", "env.id=Reach-v0", "+env.camera=true"
    agent = "agent=flow", "agent.hidden=[8]"
    cli("train", *agent, *env, "dataset.path=demos", "offline_steps=3", *TYPED, "output_dir=typed")
    options = assert_alike("called", "typed")
    assert (options["batch_size"], options["agent"]["draws"], options["agent"]["decay_steps"]) == (32, 4, 3)


@pytest.mark.parametrize(
    ("decay", "resumed"), [({}, 6), ({"decay_steps": 3}, 3), ({"decay_steps": 9}, 9), ({"decay_steps": None}, None)]
)
def test_a_resumed_run(cli, decay, resumed):
    first_run("called", "bc", **decay)
    shutil.copytree("called", "typed", symlinks=True)
    lr.train("bc", output_dir="called", resume=True, offline_steps=6, eval={"episodes": 2})
    cli("train", "agent=bc", "output_dir=typed", "resume=true", "offline_steps=6", "eval.episodes=2")
    options = assert_alike("called", "typed")
    assert (options["agent"]["hidden"], options["agent"]["decay_steps"]) == ([8], resumed)
    assert (options["eval"]["episodes"], options["eval"]["videos"]) == (2, 0)


def test_an_inherited_run(cli):
    first_run("first", draws=2, decay_steps=50)
    changes = {"agent": {"lr": 1e-4}, "env": {"gripper": False}, "dataset": {"episodes": [0, 1]}}
    lr.train(**changes, init_from="first", offline_steps=2, output_dir="called", **BRIEF)
    typed = "agent.lr=1e-4", "+env.gripper=false", "dataset.episodes=[0,1]"
    cli("train", *typed, "init_from=first", "offline_steps=2", *TYPED, "output_dir=typed")
    options = assert_alike("called", "typed")
    assert options["env"] == {"id": "Reach-v0", "camera": True, "gripper": False}
    assert options["dataset"]["path"] == str(Path("demos").absolute())
    assert (options["agent"]["draws"], options["agent"]["decay_steps"]) == (2, 2)


@pytest.mark.parametrize(("name", "kind"), [("flow", Flow), ("bc", BehaviourCloning)])
def test_an_agent_trains_alike_under_any_name(name, kind):
    lr.register_agent("mine", kind)
    names = [name, "mine", f"{kind.__module__}:{kind.__name__}", kind, type("Subclass", (kind,), {})]
    runs = [lr.train(each, None, "demos", offline_steps=3) for each in names]
    assert len({weights(run) for run in runs}) == 1
    assert {"validation_loss" in run.metrics[-1] for run in runs} == {name == "flow"}


def test_each_value_knows_its_origin():
    Setup(setup_path("desk"), {"port": "a", "max_speed": 1.0, "cameras": {"front": "b", "wrist": "c"}}).save()
    Path("mine.yaml").write_text("defaults: [robot_hil]\nenv: {fps: 20, max_speed: 3}\n")
    options = compose(TrainOptions, ["experiment=mine.yaml", "robot=desk", "env.cameras.wrist=d"])
    env = options.env
    assert (env.settings["max_speed"], env.settings["cameras"]) == (1.0, {"front": "b", "wrist": "d"})
    origins = {name: env.origin_of(name) for name in ("arm", "max_speed", "fps", "cameras.front", "cameras.wrist")}
    assert list(origins.values()) == [Origin.DEFAULT, Origin.SETUP, Origin.FILE, Origin.SETUP, Origin.USER]
    assert options.agent.origin_of("n_step") is Origin.EXPERIMENT


def test_an_experiments_settings_carry_over_to_another_kind_that_has_them():
    agent = compose(TrainOptions, ["experiment=robot_hil", "agent=iql"]).agent
    assert agent.settings["n_step"] == 3
    assert "imitation" not in agent.settings
