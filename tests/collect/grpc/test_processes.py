"""The commands, as separate processes."""

import contextlib
import csv
import json
import signal
import subprocess

import pytest

import lerobot_rl as lr
from lerobot_rl.testing.network_faults import COMMAND, Pair, free_port, survive
from lerobot_rl.testing.waiting import until
from lerobot_rl.training.checkpoints import Checkpoint

pytestmark = pytest.mark.slow


def test_kills_of_either_side_and_a_cut_and_slowed_link_lose_and_repeat_nothing(tmp_path):
    assert survive(tmp_path, kills=2) > 5


@pytest.mark.parametrize(("for_actor", "for_learner"), [("SIGHUP", "SIGQUIT"), ("SIGQUIT", "SIGINT")])
def test_a_signal_stops_either_side_and_keeps_the_episode_under_way(tmp_path, for_actor, for_learner):
    with contextlib.closing(Pair(tmp_path, "+env.length=100000")) as pair:
        pair.start("learner"), pair.start("actor")
        until(pair.journal.with_suffix(".moving").exists)
        for side, name in (("actor", for_actor), ("learner", for_learner)):
            pair.processes[side].send_signal(signal.Signals[name])
            assert pair.processes[side].wait(60) == 130
        (episode,) = pair.stored()
        assert (pair.check(), episode["next", "truncated"][-1].item()) == (1, True)
        assert Checkpoint.find(tmp_path / "learner").agent["name"] == "sac"


def test_one_command_runs_both_with_a_scripted_operator_who_drives_the_warm_up(tmp_path):
    options = ["warmup_steps=10", "online_steps=120", "link.warmup=operator", "link.publish_every=0.1", "fps=100"]
    options += ["agent.hidden=[8]", "batch_size=8", "log_every=10", "eval.episodes=1", "eval.videos=0"]
    options += [f"link.port={free_port()}", "link.token=sésame", f"output_dir={tmp_path}"]
    subprocess.run([COMMAND, "hil", "experiment=so101_hil", *options], check=True, timeout=300)
    first, *_, last = lr.load_dataset(tmp_path / "replay").episodes()
    assert (first["policy_version"] == -1).all() and first["intervention"].all() and first["next", "success"][-1]
    assert (last["policy_version"] >= 0).all() and not last["intervention"].all()
    assert json.loads((tmp_path / "eval.json").read_text())["checkpoint"]["step"] == 110
    names = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()).fieldnames
    assert {"episode_return", "episode_success", "takeover_rate", "backlog", "updates_per_s"} <= set(names)
    assert "sésame" not in (tmp_path / "config.yaml").read_text()
    assert not list((tmp_path / "spool").glob("*.safetensors"))
