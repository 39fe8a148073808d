"""Runs that are read while they train, damaged, or cut off."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lerobot_rl as lr
from lerobot_rl.testing.envs import Reach
from lerobot_rl.training import checkpoints
from tests.runs.small_runs import SAC, SMALL, weights

pytestmark = pytest.mark.usefixtures("cli")
QUICK = "eval.episodes=1", "eval.videos=0"


def train(steps, folder="run", **options):
    return lr.train(SAC, "Reach-v0", online_steps=steps, output_dir=folder, **SMALL | options)


def test_an_evaluation_names_the_weights_that_it_loaded_though_the_run_moves_on(cli, monkeypatch):
    loaded, reset = weights(train(3)), Reach.reset

    def moving_on(env, **options):
        if Path("scores").exists():
            shutil.rmtree("run/checkpoints/step_00000003", ignore_errors=True)
        return reset(env, **options)

    monkeypatch.setattr(Reach, "reset", moving_on)
    cli("eval", "checkpoint=run", *QUICK, "output_dir=scores")
    named = json.loads(Path("scores/eval.json").read_text())["checkpoint"]
    assert (named["step"], named["sha256"]) == (3, hashlib.sha256(loaded).hexdigest())


def test_a_checkpoint_that_is_replaced_while_it_is_read_gives_way_to_the_next(monkeypatch):
    train(3), train(6, "later")
    load_state = checkpoints.load_state

    def replacing(path):
        state = load_state(path)
        if "step_00000003" in str(path):
            shutil.move("later/checkpoints/step_00000006", "run/checkpoints")
            shutil.rmtree(path.parent)
        return state

    monkeypatch.setattr(checkpoints, "load_state", replacing)
    assert lr.load_agent("run").state_dict()["updates"] == 6


@pytest.mark.parametrize("name", ["checkpoint.json", "policy.safetensors", "training.safetensors"])
def test_the_advice_for_a_damaged_latest_checkpoint_works(cli, name):
    train(6)
    shutil.copytree("run/checkpoints/best", "sound")
    train(12, resume=True)
    shutil.rmtree("run/checkpoints/best"), shutil.move("sound", "run/checkpoints/best")
    os.truncate(f"run/checkpoints/step_00000012/{name}", 20)
    for command in (("eval", "checkpoint=run"), ("train", "output_dir=run", "resume=true")):
        assert "best, from update 6, is sound" in cli(*command, status=1)
    cli("eval", "checkpoint=run/checkpoints/best", *QUICK)
    shutil.move("run/checkpoints/step_00000012", "aside")
    assert "after 6 updates and 12 online steps" in cli("train", "output_dir=run", "resume=true")
    assert lr.load_agent("run").state_dict()["updates"] == 12


def test_a_damaged_best_checkpoint_does_not_end_the_run():
    train(3)
    Path("run/checkpoints/best/checkpoint.json").write_text("{")
    train(6, resume=True)
    assert lr.load_agent("run/checkpoints/best").state_dict()["updates"] == 6


def test_a_checkpoint_does_not_grow_with_the_history():
    runs = train(6, "short", log_every=1), train(90, "long", log_every=1)
    short, long = (sum(file.stat().st_size for file in run.folder.glob("*/step_*/*")) for run in runs)
    assert len(runs[1].metrics) == 90 and long - short < 200


def test_a_table_that_a_spreadsheet_has_spoilt_is_kept_and_costs_only_the_curves(caplog):
    table = train(6).folder / "metrics.csv"
    table.write_text(spoilt := table.read_text().replace(",", ";"))
    assert [row["step"] for row in train(12, resume=True).metrics] == [10, 12]
    assert Path("run/metrics.unreadable.csv").read_text() == spoilt and "start anew" in caplog.text


def test_a_latin_1_terminal_gets_what_it_can_show():
    command = [Path(sys.executable).with_name("lerobot-rl")]
    printed = subprocess.check_output([*command, "--help"], env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert b"COMMAND [PATH ?]" in printed
