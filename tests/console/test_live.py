"""The live console, through its socket."""

import io
import json
import re
import socket
import struct
import sys
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from gymnasium.spaces import Box

import lerobot_rl as lr
from lerobot_rl.console.cameras import CameraFeeds
from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.console.server import MESSAGE_BYTES, Server
from lerobot_rl.envs.teleop.devices import KeyboardTeleop
from lerobot_rl.errors import ConfigError
from lerobot_rl.media.resize import CropResize
from lerobot_rl.testing.console import Command, Socket, fetch, save_test_card
from lerobot_rl.testing.waiting import until
from tests.console.running import SIM, playing, steps_pass


def test_nothing_moves_before_start_and_a_stop_then_leaves_no_step(start, arm):
    emulator, options = arm()
    job, page = start("record", *options, "console=true", "policy=random", "output_dir=demos")
    assert len(page.wait_for()["temperatures"]) == 6
    assert not any(servo["torque"] for servo in emulator.servos.values())
    page.send(press="start")
    assert page.wait_for(phase="countdown")["countdown"] in (1, 2, 3)
    page.send(press="pause")
    page.send(press="stop")
    page.wait_for(phase="ended")
    assert "Recorded 0 episodes" in job.finish()
    assert not len(lr.ExperienceReplay("demos"))


def test_each_refusal_is_explained_and_the_recording_carries_on(start, closing, cli):
    job, page = start("record", *SIM, "policy=random", "episodes=1", "output_dir=demos")
    page.send(press="start")
    playing(page, 0)
    port, wrong = re.search(r":(\d+)/", job.address)[1], job.address[:-4] + "%C3%A9"
    assert job.address.startswith("http://127.0.0.1:")

    for address, options, reason in [
        (job.address, {"token": False}, "token is missing or wrong"),
        (wrong, {}, "token is missing or wrong"),
        (job.address, {"Host": f"other.invalid:{port}"}, "host name"),
        (job.address, {"Host": "127.0.0.1.other.invalid", "Origin": "http://127.0.0.1.other.invalid"}, "host name"),
        (job.address, {"Origin": "http://other.invalid"}, "another origin"),
        (job.address, {"Origin": "http://127.0.0.1:1"}, "another origin"),
        (job.address, {"Origin": "null"}, "another origin"),
    ]:
        status, text = fetch(address, **options)
        refused = closing(Socket(address, **options))
        assert (status, refused.status) == (403, 403)
        assert reason in text.decode() and reason in refused.refusal
    assert fetch(job.address, Host="localhost:9")[0] == 200  # as through a tunnel
    assert fetch(job.address, "/../pyproject.toml") == (404, b"There is nothing at this path.")

    (large := closing(Socket(job.address))).send_bytes(b"", claimed=MESSAGE_BYTES + 1)
    assert large.next_of(tuple) == (1009, "message too big")
    for nonsense in (
        b"{",
        b"[]",
        b"[" * 9999,
        b'{"press": "launch"}',
        b'{"move": [NaN, 0, 0]}',
        b'{"move": [9, 0, 0]}',
    ):
        (other := closing(Socket(job.address))).send_bytes(nonsense)
        assert other.next_of(tuple)[0] == 1008
    error = cli("record", *SIM, f"console_port={port}", "output_dir=second", status=1)
    assert f"127.0.0.1:{port}: the port is in use. Choose another console_port" in error

    steps_pass(page)
    page.send(press="success")
    steps = page.wait_for(phase="ended")["steps"]
    job.finish()
    (episode,) = lr.ExperienceReplay("demos").episodes()
    assert (len(episode), episode["next", "success"][-1].item()) == (steps, True)


def test_a_page_for_the_network_answers_to_addresses_but_not_to_others_names():
    server = object.__new__(Server)  # so that nothing listens beyond loopback
    names = ["localhost", "[::1]", "192.0.2.7", "other.invalid"]
    for server._host, expected in [("127.0.0.1", names[:2]), ("0.0.0.0", names[:3]), ("192.0.2.7", names[:3])]:
        assert list(filter(server.is_called, names)) == expected


def test_a_pause_records_nothing_and_a_discarded_take_leaves_nothing(start):
    job, page = start("record", *SIM, "policy=random", "output_dir=demos")
    page.send(press="start")
    playing(page, 0)
    page.send(press="rerecord")
    page.wait_for(lambda state: state["notice"][1] == "rerecord" and 1 < state["episode"]["steps"] < state["steps"])
    page.send(press="pause")
    page.wait_for(phase="paused")
    paused = until(lambda: (state := page.wait_for()) == page.wait_for() and state)  # half a second apart
    page.send(press="start")
    steps_pass(page)
    page.send(press="failure")
    page.send(press="pause")
    page.wait_for(phase="paused")
    page.send(press="stop")
    job.finish()
    first = lr.ExperienceReplay("demos").episodes()[0]
    assert first["next", "terminated"][-1] and not first["next", "success"].any()
    assert first["timestamp"].diff(dim=0)[paused["episode"]["steps"]] > 0.4


def test_keys_typed_in_the_terminal_during_a_pause_move_nothing_afterwards(closing, type_keys):
    console = closing(OperatorState("record", countdown=0))
    person = closing(KeyboardTeleop(drive=True))
    person.ui = console
    person.attach(SimpleNamespace(action_space=Box(-1, 1, (4,)), unwrapped=None))
    gripping = {"teleop_action": np.array([0, 0, 0, 1])}
    assert not person.is_leaving() and person.holds()
    type_keys("wo")
    assert not person.is_leaving()
    console.press(None, "start")
    assert person.act(None, gripping).tolist() == [0, 0, 0, 1]
    type_keys("wo")
    assert person.act(None, gripping) == pytest.approx([0.7, 0, 0, -1])


def test_a_silent_page_stops_the_arm_and_never_hands_it_to_the_policy(start, arm):
    emulator, options = arm()
    job, page = start("record", *options, "teleop=browser", "policy=random", "countdown=0", "output_dir=demos")
    page.send(press="start")
    playing(page, 0)

    def drive():
        page.send(move=[0, 1, 0])
        page.send(press="take")
        state = page.wait_for()
        if state["phase"] == "paused":  # this machine is busy
            page.send(press="start")
        return state["episode"]["taken_over"] > 1

    until(drive, pause=0)
    assert "went silent" in page.wait_for(phase="paused")["note"]
    goals, held = [servo["goal"] for servo in emulator.servos.values()], page.wait_for()
    assert page.wait_for()["steps"] == held["steps"]
    assert goals == [servo["goal"] for servo in emulator.servos.values()]
    page.send(press="stop")
    job.finish()
    (episode,) = lr.ExperienceReplay("demos").episodes()
    first = int(episode["intervention"].int().argmax())
    assert len(episode) == held["steps"] and episode["intervention"][first:].all()


def test_a_fault_in_a_pause_is_shown_and_loses_no_step(start, arm):
    emulator, options = arm()
    job, page = start("record", *options, "console=true", "policy=random", "countdown=0", "output_dir=demos")
    page.send(press="start")
    playing(page, 0)
    page.send(press="pause")
    page.wait_for(phase="paused")
    emulator.fail("overheat")
    state = page.wait_for(phase="fault")
    assert "elbow_flex" in state["note"] and state["temperatures"]["elbow_flex"] > state["max_temperature"]
    assert "Let it cool" in job.finish(1)
    assert len(lr.ExperienceReplay("demos")) == state["steps"]


def test_a_page_gets_whole_frames_with_the_crop_and_only_as_it_asks(start, arm, tmp_path, closing):
    camera = f"env.cameras.front={save_test_card(tmp_path / 'card.mp4', 1)}", "env.crop.front=[48,160,240,320]"
    job, page = start("teleoperate", *arm()[1], *camera, "teleop=browser")
    (slow := closing(Socket(job.address))).send(pictures=True)
    slow.next_of(bytes)
    for _ in range(3):
        page.send(pictures=True)
        message = page.next_of(bytes)
    end = 4 + struct.unpack_from("<I", message)[0]
    assert json.loads(message[4:end]) == [{"name": "front", "crop": [0.25, 0.1, 0.5, 0.5], "bytes": len(message) - end}]
    assert PIL.Image.open(io.BytesIO(message[end:])).size == (640, 480)
    page.send(press="stop")
    while (message := slow.receive())["phase"] != "ended":  # and no second picture
        pass
    job.finish()


def test_an_agents_own_crop_is_outlined():
    cameras = CameraFeeds()
    cameras.shown = dict.fromkeys(("front", "wrist"), np.zeros((40, 80, 3), np.uint8))
    cameras.crop_resize = CropResize.of(8, {"wrist": [10, 40, 20, 20]})
    assert [picture.crop for picture in cameras.pictures()] == [None, [0.5, 0.25, 0.25, 0.5]]


def test_a_corrected_verdict_is_the_one_that_is_scored(start, tmp_path):
    job, page = start("eval", *SIM, "eval.episodes=2", "eval.videos=0", "output_dir=scores")
    page.send(press="start")
    playing(page, 0)
    page.send(press="failure")
    assert playing(page, 1)["last"] == {"number": 0, "success": False}
    page.send(correct=0, success=True)
    page.wait_for(last={"number": 0, "success": True})
    page.send(press="failure")
    assert "Success: 50% of 2 episodes" in job.finish()
    rows = json.loads((tmp_path / "scores/eval.json").read_text())["episodes"]
    assert [(row["success"], row["sum_reward"]) for row in rows] == [(True, 1), (False, 0)]


def test_an_actor_that_has_no_learner_yet_is_connecting_and_can_be_stopped(start, closing):
    unheard = closing(socket.socket())
    unheard.bind(("127.0.0.1", 0))
    link = f"link.port={unheard.getsockname()[1]}"
    job, page = start("actor", *SIM, "agent=sac", link, "output_dir=actor", phase="connecting")
    assert page.wait_for(lambda state: state["link"])["link"]["state"] == "connecting"
    page.send(press="stop")
    assert "NO LINK" not in job.finish(130)


def test_what_cannot_have_a_console_says_so(cli, monkeypatch):
    batch = ["agent=sac", "dataset=none", "online_steps=9", "+env.num_envs=2"]
    assert "one env" in cli("train", *SIM, *batch, status=1)
    assert "not Ray's" in cli("record", "console=true", "source=ray", status=1)
    assert "one env" in cli("eval", "console=true", "eval.num_envs=2", status=1)
    assert "from 0 to 65535" in cli("record", "console=true", "console_port=70000", status=1)
    with pytest.raises(ConfigError, match="needs the page"):
        lr.make_env("so101_lift", cameras=False, teleop="browser")
    monkeypatch.setitem(sys.modules, "tornado", None)
    assert "lerobot_rl[console]" in cli("record", "teleop=browser", status=1)


def test_the_terminal_says_who_drives_and_confirms_each_verdict(rig, closing, type_keys, capsys):
    env = closing(lr.make_env("robot", **rig()[1], teleop="keyboard", reset_speed=20, reset_pause=1))
    keys = iter(["", "w", " ", "y"])
    list(lr.rollout(env, env.rand_action, watch=lambda running: type_keys(next(keys, ""))))
    said = [line.partition(":")[0] if "Keys" in line else line for line in capsys.readouterr().err.splitlines()]
    assert [line for line in said if not line.startswith("Put the scene back")] == [
        "Set the scene and stand clear, within 1 s (Enter goes on sooner). The arm is then powered, and moves.",
        "The torque comes on, and the arm moves.",
        "Keys",
        "Take 1: go. The policy is in control.",
        "You are in control.",
        "The policy is in control.",
        "That take is a success.",
        "Reset: the arm moves to its start.",
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ["record", "console=true", "console_host=0.0.0.0"],
        ["view", ".", "host=0.0.0.0"],
        ["learner", "experiment=so101_hil", "link.host=0.0.0.0"],
        ["actor", "experiment=so101_hil", "link.host=learner.invalid"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_no_token_crosses_a_network_in_the_clear_unasked(cli, monkeypatch, arguments):
    monkeypatch.setenv("LEROBOT_RL_TOKEN", "secret")
    for opener in ("tornado.netutil.bind_sockets", "grpc.server", "grpc.insecure_channel"):
        monkeypatch.setattr(opener, lambda *given, **options: pytest.fail("It went on to open a socket."))
    refusal = cli(*arguments, status=1)
    assert "in the clear" in refusal and "ssh -L" in refusal and "insecure=true" in refusal


def test_in_an_evaluation_the_page_only_judges_and_each_trial_waits_for_start(start, arm):
    _, options = arm()
    judging = ["teleop=browser", "policy=random", "countdown=0", "env.reset_pause=auto", "env.max_steps=3"]
    job, page = start("eval", *options, *judging, "eval.episodes=2", "eval.videos=0", "output_dir=scores")
    assert page.wait_for()["may_drive"] is False
    page.send(press="start")
    page.send(press="take")
    assert page.wait_for(lambda state: "success or a failure" in state["note"])["last"]["success"] is None
    page.send(press="success")
    page.wait_for(note="Put the scene back, then press Start.")
    page.send(press="start")
    page.wait_for(lambda state: "success or a failure" in state["note"])
    page.send(press="start")
    assert "100% of 1 episodes (95% interval 21-100%); not counted: 1 unjudged" in job.finish()


def test_the_page_says_that_an_arm_whose_port_is_lost_may_still_be_powered(start, arm):
    emulator, options = arm()
    job, page = start("record", *options, "env.timeout=0.2", "console=true", "policy=random", "countdown=0")
    page.send(press="start")
    playing(page, 0)
    emulator.close()
    assert "Switch its power off" in page.wait_for(phase="fault")["note"]
    job.finish(status=1)


def test_keys_just_after_a_simulators_episode_are_meant_for_that_episode(start):
    job, page = start("record", *SIM, "teleop=browser", "teleop.grace=60", "policy=random", "output_dir=demos")
    page.send(press="start")
    for first, second, kept in (("success", "success", 1), ("failure", "rerecord", 1)):
        page.wait_for(lambda state: state["phase"] == "policy" and state["episode"]["steps"])
        page.send(press=first)
        steps = page.wait_for(lambda state: "can still judge" in state["note"])["steps"]
        page.send(press=second)
        assert page.wait_for()["steps"] == page.wait_for()["steps"] == steps
        page.send(press="pause")
        page.wait_for(phase="paused")
        page.send(press="start")
        assert len(page.wait_for(phase="policy")["recent"]) == kept
    page.send(press="rerecord")
    page.send(press="stop")
    job.finish()
    assert list(lr.ExperienceReplay("demos").table()["outcome"]) == ["success"]


def test_the_terminals_counts_follow_a_correction_that_comes_during_the_next_episode(start):
    job, page = start("record", *SIM, "teleop=browser", "teleop.grace=0", "policy=random", "episodes=2")
    page.send(press="start")
    playing(page, 0)
    page.send(press="failure")
    playing(page, 1)
    page.send(correct=0, success=True)
    page.wait_for(last={"number": 0, "success": True})
    page.send(press="success")
    assert "Recorded 2 episodes, 2 of them successful" in job.finish()


@pytest.mark.slow
def test_a_signal_before_start_begins_no_take(closing, tmp_path):
    recording = closing(Command("record", *SIM, "teleop=browser", f"output_dir={tmp_path / 'demos'}"))
    closing(Socket(recording.address)).wait_for(phase="ready")
    recording.process.terminate()
    output = recording.finish(130)
    assert "go." not in output and "Recorded 0 episodes" in output
