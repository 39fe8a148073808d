import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lerobot_rl as lr
from lerobot_rl import durable
from lerobot_rl.agents.network_agent import NetworkAgent
from lerobot_rl.cli.config import experiments
from lerobot_rl.testing.envs import Reach, random_play
from lerobot_rl.testing.episodes import assert_same
from lerobot_rl.training.checkpoints import Checkpoint
from tests.commands import compose

SMALL = ("agent.hidden=[8]", "batch_size=8", "log_every=5", "eval.episodes=1", "eval.videos=0", "eval.max_steps=2")
ONLINE = ("agent=sac", "env=gym", "env.id=Reach-v0", "online_steps=30", *SMALL)
PLANNER = ("agent.samples=16", "agent.iterations=1", "agent.critics=2")


def weights(run):
    return (Checkpoint.find(run).path / "policy.safetensors").read_bytes()


def column(run, name):
    return [row[name] for row in csv.DictReader(Path(run, "metrics.csv").read_text().splitlines())]


@pytest.fixture
def interrupted(cli, monkeypatch):
    """Trains, with a real Ctrl-C in the middle of the given update."""

    def run(at, *arguments):
        update = NetworkAgent.update

        def interrupting(agent, batch):
            if agent.state_dict()["updates"] == at - 1:
                signal.raise_signal(signal.SIGINT)
            return update(agent, batch)

        with monkeypatch.context() as patch:
            patch.setattr(NetworkAgent, "update", interrupting)
            assert "resume=true" in cli("train", *arguments, status=130)

    return run


@pytest.mark.parametrize("agent", [("agent=bc",), ("agent=sac",), ("agent=iql",), ("agent=tdmpc2", *PLANNER)])
@pytest.mark.usefixtures("on_cpu")
def test_an_offline_run_that_is_stopped_and_resumed_ends_with_the_same_weights(cli, interrupted, agent):
    random_play("frames", lr.make_env(Reach, camera=True), 9).close()  # so that random shifts have a state too
    arguments = (*agent, "dataset.path=frames", "env=none", "offline_steps=20", *SMALL)
    cli("train", *arguments, "output_dir=whole")
    interrupted(7, *arguments, "output_dir=run é")
    assert Checkpoint.find("run é").step == 7
    assert "after 7 updates" in cli("train", "output_dir=run é", "resume=true")
    assert weights("run é") == weights("whole")
    assert column("run é", "step") == ["5", "7", "10", "15", "20"]


@pytest.mark.usefixtures("on_cpu")
def test_so_does_an_online_run_however_often_it_is_evaluated(cli, interrupted):
    random_play("prior", lr.make_env(Reach), 4).close()
    arguments = (*ONLINE, "dataset.path=prior", "offline_steps=5")
    cli("train", *arguments, "output_dir=whole")
    interrupted(16, *arguments, "eval.every=10", "output_dir=run")
    Path("run").rename("moved")
    cli("train", *arguments, "output_dir=moved", "resume=true")
    assert weights("moved") == weights("whole")
    assert_same(lr.load_dataset("moved/replay")[:], lr.load_dataset("whole/replay")[:])


@pytest.mark.usefixtures("on_cpu")
def test_a_finished_run_can_be_extended_and_taken_online(cli):
    arguments = ("agent=iql", "offline_steps=10", *SMALL, "online_steps=1")
    cli("train", *arguments, "output_dir=whole")
    cli("train", *arguments, "offline_steps=4", "online_steps=0", "output_dir=run")
    cli("train", *arguments, "output_dir=run", "resume=true")
    assert weights("run") == weights("whole")


@pytest.mark.slow
def test_a_killed_run_keeps_every_episode_and_never_acts_untrained(cli):
    arguments = ("agent=sac", "env=gym", "env.id=Pendulum-v1", "+env.max_episode_steps=5", *SMALL, "output_dir=run")
    command = [Path(sys.executable).with_name("lerobot-rl"), "train", *arguments, "checkpoint_every=40"]
    with subprocess.Popen([*command, "online_steps=100000"]) as process:
        try:
            while not Path("run/metrics.csv").exists() or len(lr.ExperienceReplay("run/replay")) < 55:
                assert process.poll() is None
                time.sleep(0.01)
            assert "Another run is using run" in cli("train", "output_dir=run", "resume=true", status=1)
        finally:
            process.kill()
    before, saved = lr.load_dataset("run/replay")[:], Checkpoint.find("run")
    total = len(before) + 10
    printed = cli("train", "output_dir=run", "resume=true", f"online_steps={total}")
    assert f"after {saved.step:,} updates and {len(before):,} online steps" in printed
    after = lr.load_dataset("run/replay")
    assert_same(after[: len(before)], before)
    assert len({tuple(episode[0]["observation", "state"].tolist()) for episode in after.episodes()}) == total // 5
    assert column("run", "step") == [str(step) for step in range(5, total + 1, 5)]


@pytest.mark.parametrize(
    ("harm", "arguments", "message"),
    [
        (lambda: None, ["seed=1"], "This run has seed=0, and cannot resume with seed=1"),
        (lambda: None, ["agent=iql"], "agent.name=sac"),
        (lambda: None, ["experiment=so101_rlpd"], "experiment=None"),
        (lambda: None, ["agent.hidden=[9]"], "agent.hidden=[8]"),
        (lambda: shutil.rmtree("run/replay"), [], "replay is missing"),
        (lambda: shutil.rmtree("run/checkpoints"), [], "nor a run with one"),
        (lambda: next(Path("run").glob("*/step_*/training.safetensors")).unlink(), [], "missing or damaged"),
        (lambda: Path("run/config.yaml").write_text("{"), [], "config.yaml is damaged"),
    ],
)
def test_a_partial_or_different_resume_is_refused_and_changes_nothing(cli, harm, arguments, message):
    cli("train", *ONLINE, "online_steps=3", "output_dir=run")
    harm()
    files = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.suffix != ".lock"}
    assert message in cli("train", "output_dir=run", "resume=true", "online_steps=6", *arguments, status=1)
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.suffix != ".lock"}


def test_a_run_never_overwrites_another(cli):
    cli("train", *ONLINE, "online_steps=3", "output_dir=run")
    assert "resume=true" in cli("train", *ONLINE, "output_dir=run", status=1)
    Path("empty").mkdir()
    with durable.occupy(Path("empty")):
        assert "Another run" in cli("train", *ONLINE, "output_dir=empty", status=1)


def test_scripted_demonstrations_can_be_made_poor_and_evaluations_are_filmed(cli):
    poor = ("dataset=scripted", "dataset.count=2", "dataset.misjudge=1", "offline_steps=10", "eval.every=5")
    cli("train", *poor, *SMALL, "eval.videos=1", "output_dir=run")
    assert not lr.load_dataset("run/demonstrations")[:]["next", "success"].any()
    videos = {str(path.relative_to("run/videos")) for path in Path("run").rglob("*.mp4")}
    assert videos == {"eval_episode_0.mp4", "step_00000005/eval_episode_0.mp4"}
    assert json.loads(Path("run/eval.json").read_text())["checkpoint"]["step"] == 10


def test_tensorboard_gets_the_metrics(cli):
    cli("train", *ONLINE, "logger=tensorboard", "output_dir=run")
    events = EventAccumulator("run/tensorboard").Reload()
    logged = torch.tensor([event.value for event in events.Scalars("critic_loss")])
    torch.testing.assert_close(logged, torch.tensor(list(map(float, column("run", "critic_loss")))))
    assert events.Scalars("avg_sum_reward")[-1].step == 30


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics(tmp_path):
    home = {name: str(tmp_path) for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    offline = os.environ | home | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    command = [Path(sys.executable).with_name("lerobot-rl"), "train", "env=none", "offline_steps=5", "logger=wandb"]
    subprocess.run([*command, f"output_dir={tmp_path / 'run'}"], env=offline, check=True)
    (record,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert b"updates_per_s" in record.read_bytes()


@pytest.mark.parametrize("name", experiments.ours())
def test_an_experiment_sets_only_options_that_exist(name):
    config = compose("train", [f"experiment={name}"])
    groups = [f"{group}={config[group]['name']}" for group in ("agent", "dataset")]
    plain = compose("train", groups)
    assert all(config[key].keys() == plain[key].keys() for key in ("agent", "dataset", "eval"))
    assert config.keys() == plain.keys()
