"""A run that the first release made, whose config.yaml has no version; and one whose config.yaml is of version 2."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import lerobot_rl as lr
from lerobot_rl.runs.folder import read_options
from tests.commands import compose
from tests.paths import FIXTURES

RELEASE = FIXTURES / "release_1"

pytestmark = pytest.mark.usefixtures("cli")


def test_its_run_is_scored_resumed_and_used_as_an_experiment(cli):
    shutil.copytree(RELEASE / "run", "run")
    before = json.loads(Path("run/eval.json").read_text())
    cli("eval", "checkpoint=run", "eval.episodes=2", "eval.videos=0", "output_dir=scores")
    assert json.loads(Path("scores/eval.json").read_text())["avg_sum_reward"] == pytest.approx(before["avg_sum_reward"])
    assert "after 10 updates and 10 online steps" in cli("train", "output_dir=run", "resume=true", "online_steps=15")
    run = lr.train(output_dir="run", resume=True, online_steps=20)
    assert [row["step"] for row in run.metrics] == [5, 10, 15, 20] and len(lr.load_dataset("run/replay")) == 20
    assert "step_00000010" in cli("train", f"experiment={RELEASE / 'run/config.yaml'}", "output_dir=again")


def unstamped(**changes):
    saved = yaml.safe_load((RELEASE / "run/config.yaml").read_text()) | changes
    Path("run").mkdir()
    Path("run/config.yaml").write_text(yaml.safe_dump(saved))


def test_it_resumes_with_the_defaults_that_it_had():
    unstamped()
    options = compose("train", ["output_dir=run", "resume=true"])
    assert options["keep_idle"] and options["keep_failures"] and options["agent"]["flatten"]


def test_it_resumes_with_its_experiments_settings_for_another_dataset():
    unstamped(dataset={"name": "none", "path": None, "count": 20})
    assert compose("train", ["output_dir=run", "resume=true"])["dataset"] == {"name": "none", "path": None}


@pytest.mark.parametrize(("decay_steps", "kept"), [(5000, False), (70, True)])
def test_a_decay_as_long_as_the_run_followed_its_length(decay_steps, kept):
    unstamped(agent={"name": "bc", "decay_steps": decay_steps})
    assert ("decay_steps" in read_options(Path("run"), filled_in=False)["agent"]) == kept
    assert (compose("train", ["experiment=run/config.yaml"])["agent"]["decay_steps"] is not None) == kept


def test_version_2_opens():
    options = read_options(FIXTURES / "config_v2")
    assert (options["agent"]["decay_steps"], options["keep_idle"], options["agent"]["flatten"]) == (3, False, False)
    assert "decay_steps" not in read_options(FIXTURES / "config_v2", filled_in=False)["agent"]
