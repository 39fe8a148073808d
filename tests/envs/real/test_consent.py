"""A file alone never imports or opens one of LeRobot's devices, even beside a robot that a person has named."""

import sys

import pytest

from lerobot_rl.config.options import Origin
from lerobot_rl.config.resolve import Setting, resolve
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.setups import setup_path
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.runs.setup_layer import with_setup

CAMERA, LEADER = "{top: {type: plug_in}}", "{type: plug_in, port: nowhere}"
REFUSAL = "Only a file names this device"


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """A module of that name stands in for LeRobot, and only notes that it was imported."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lerobot.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lerobot", raising=False)
    yield tmp_path / "imported"
    sys.modules.pop("lerobot", None)


def write_setup(text, port="nowhere"):
    setup_path("lab").parent.mkdir(parents=True, exist_ok=True)
    setup_path("lab").write_text(f"port: {port}\n{text}\n")


@pytest.mark.parametrize(
    ("experiment", "setup", "typed"),
    [
        (f"env: {{id: robot, cameras: {CAMERA}}}", "", "env.port=nowhere"),
        (f"env: {{id: robot, cameras: {CAMERA}}}", "", "robot=lab"),
        ("robot: lab", f"cameras: {CAMERA}", "env.port=nowhere"),
        (f"teleop: {{name: leader, lerobot: {LEADER}}}", "", "robot=lab"),
        ("robot: lab\nteleop: leader", f"leader: {{lerobot: {LEADER}}}", "env.port=nowhere"),
    ],
)
def test_an_experiment_opens_no_camera_or_leader(cli, rig, imported, experiment, setup, typed):
    _, reach = rig("so101", False)
    write_setup(f"calibration: {reach['calibration']}\n{setup}", reach["port"])
    typed = typed.replace("nowhere", reach["port"])
    imported.with_name("mine.yaml").write_text(f"{experiment}\nagent: sac\ndataset: none\nonline_steps: 5\n")
    assert REFUSAL in cli("train", "experiment=mine.yaml", typed, status=1)
    assert not imported.exists()


@pytest.mark.parametrize("typed", ["robot=lab", "env.cameras.top.type=plug_in", "env.cameras.top={type:plug_in}"])
def test_a_person_may_name_a_camera(cli, imported, typed):
    write_setup(f"cameras: {CAMERA}")
    assert "need `lerobot`" in cli("preview", typed.replace(":", ": "), status=1)
    assert imported.exists()


@pytest.mark.parametrize("saved", [{"side": {"type": "other"}}, {"top.type": "other"}])
def test_a_resumed_run_adds_no_camera_to_a_named_set_up(saved):
    def resumed_with(cameras):
        settings = with_setup(TrainOptions, [Setting("robot", "lab", Origin.USER)], {"cameras": cameras})
        return resolve(TrainOptions, settings).env

    write_setup(f"cameras: {CAMERA}")
    resumed_with({"top": None}).check_cameras_named()
    with pytest.raises(ConfigError, match=REFUSAL):
        resumed_with({"top": None} | saved).check_cameras_named()
