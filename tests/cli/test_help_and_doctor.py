import importlib.metadata
import re
import subprocess
import sys

import pytest

from lerobot_rl.cli.commands import doctor
from lerobot_rl.cli.main import COMMANDS, main
from lerobot_rl.config.options import leaves
from tests.commands import compose


def test_no_help_loads_torch():
    code = "import sys, lerobot_rl.cli.main as m; [m.main([c, '--help']) for c in m.COMMANDS]; m.main(['--version'])"
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; print('torch' in sys.modules)"], text=True)
    assert printed.splitlines()[-2:] == [importlib.metadata.version("lerobot_rl"), "False"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_every_option_with_a_default_that_can_be_typed(cli, command):
    text = cli(command, "--help")
    assert f"\nlerobot-rl {command}" in text
    listed = re.findall(r"^ *([\w.]+=[^\s|]+)(?: |$)", text.partition("Options, with")[2], re.MULTILINE)
    required = [argument.replace("???", "x") for argument in listed if "???" in argument]
    defaults = compose(command, required)
    assert {argument.partition("=")[0] for argument in listed} == {
        key for key, _ in leaves(defaults) if not key.endswith(".name")
    }
    assert compose(command, [a.replace("???", "x") for a in listed if a != "experiment=null"]) == defaults


def test_help_follows_the_choice_in_a_group(cli):
    assert "agent.expectile=0.7" in cli("train", "agent=iql", "--help")
    assert all(part in cli("hil", "experiment=so101_hil", "-h") for part in ("With agent=sac", "With teleop=scripted"))


def test_dashes_get_the_spelling_that_works(cli):
    assert "config_dir=FOLDER" in cli("train", "--config-dir", "here", "experiment=mine", status=1)


def test_a_reader_that_leaves_early_gets_no_traceback():
    code = "import sys, lerobot_rl.cli.main as m; sys.stdin.read(); sys.exit(m.main(['train', '--help']))"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.close()
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_doctor_renders_and_encodes(cli, monkeypatch):
    monkeypatch.setattr(doctor, "_access", lambda path, *rest: (doctor.OK, path))  # whatever is plugged in here
    report = cli("doctor")
    assert all(line in report for line in ("ok     drew a frame", "ok     wrote an MP4", "ok     hdf5: h5py"))


def test_doctor_reports_each_fault_and_goes_on(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "/bin/false")
    monkeypatch.setattr("lerobot_rl.robots.servos.ports.usb_ports", lambda: {str(tmp_path / "ttyACM0"): "USB serial"})
    real = doctor._version
    monkeypatch.setattr(doctor, "_version", lambda name: {"h5py": None, "grpcio": "1.0"}.get(name, real(name)))
    assert main(["doctor"]) == 1
    report, error = capsys.readouterr()
    for expected in ("libegl1", "Cannot encode", "-      hdf5: needs h5py", "grpcio is 1.0, but must be >=", "dialout"):
        assert expected in report
    assert "Rendering and Video and Extras" in error


def test_doctor_checks_the_file_of_a_gamepad_that_sdl_reads(tmp_path):
    for name in ("js0/device/event9000", "mouse0/device/event9001"):
        (tmp_path / name).mkdir(parents=True)
    ((state, finding),) = doctor._gamepads(tmp_path)
    assert (state, finding.split(":")[0]) == (doctor.BROKEN, "/dev/input/event9000")
