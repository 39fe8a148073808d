"""What is settled before Ray is started. None of it may start Ray."""

import json
import pickle
import socket
import sys
import threading
from pathlib import Path

import pytest
import ray

import lerobot_rl as lr
from lerobot_rl.collect.ray.options import WorkerOptions
from lerobot_rl.testing.envs import countdown
from tests.paths import FIXTURES

STATE = json.loads((FIXTURES / "remote_sampler_v1/state.json").read_text())


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: pytest.fail("Ray was started"))


@pytest.fixture
def replay(tmp_path):
    return lr.ExperienceReplay(tmp_path / "replay", 100)


def test_a_saved_state_is_restored(replay):
    with lr.RemoteSampler("so101_lift", None, replay) as sampler:
        sampler.load_state_dict(STATE)
        assert sampler.state_dict() == STATE
        expected = {"best_return": -3.5, "last_return": -10.25, "episodes": 12, "total_steps": 47, "buffer_size": 0}
        assert sampler.get_diagnostics() == expected
        with pytest.raises(lr.LeRobotRLError, match="Upgrade"):
            sampler.load_state_dict(STATE | {"version": 2})
        with pytest.raises(lr.LeRobotRLError, match="no seed"):
            sampler.load_state_dict({name: value for name, value in STATE.items() if name != "seed"})
        with pytest.raises(lr.LeRobotRLError, match="state_dict"):
            pickle.dumps(sampler)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "robot"}, "not the arm"),
        ({"env": {"id": "so101_lift", "teleop": "keyboard"}}, "not the teleoperator 'keyboard'"),
        ({"env": countdown()}, "makes its own env"),
        ({"policy": "agent"}, "must be callable"),
        ({"policy": threading.Lock().acquire}, "cannot be sent to a worker"),
        ({"workers": 0}, "workers must be"),
        ({"workers": 4, "ahead": 3}, "ahead must be a whole number from 4"),
        ({"gpus": 1.5}, "part of one GPU"),
        ({"min_steps": 101}, "at most 100"),
        ({"address": "head"}, "neither HOST:PORT nor auto"),
    ],
)
def test_impossible_samplers_are_refused(replay, arguments, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.RemoteSampler(**{"env": "so101_lift", "policy": None, "replay": replay} | arguments).sample()


def test_a_missing_extra_is_named(replay, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.cloudpickle", None)
    with pytest.raises(lr.LeRobotRLError, match=r"lerobot_rl\[ray\]"):
        lr.RemoteSampler("so101_lift", None, replay).sample()


def test_a_worker_cannot_straddle_nodes():
    nodes = [{"CPU": 3.0, "GPU": 1.0}, {"CPU": 3.0}]
    WorkerOptions(workers=60, cpus=0.1).check_fit(nodes)
    with pytest.raises(lr.LeRobotRLError, match="6 CPU on 2 nodes, which is room for 2"):
        WorkerOptions(workers=3, cpus=2).check_fit(nodes)
    with pytest.raises(lr.LeRobotRLError, match="room for 3"):
        WorkerOptions(workers=4, gpus=0.25).check_fit(nodes)


@pytest.mark.parametrize(
    "command",
    [
        "train experiment=so101_rlpd teleop=keyboard",
        "record teleop=gamepad",
        "record env=robot env.port=nowhere",
        "eval env=robot env.port=nowhere",
    ],
)
def test_commands_refuse_an_arm_or_a_person(cli, command):
    assert "simulators only" in cli(*command.split(), "source=ray", "output_dir=run", status=1)
    assert not Path("run").exists()


def test_an_address_that_nothing_listens_on_is_reported(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        error = cli("eval", "source=ray", f"source.address={address}", status=1)
    assert f"Cannot reach a Ray cluster at {address}" in error
