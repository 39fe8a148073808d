"""What was written for the first release, or by it: its manual's programs and commands, an experiment, and a run."""

import json
import shutil
from pathlib import Path

import pytest

import lerobot_rl as lr
from lerobot_rl.runs.folder import leaves
from tests.commands import compose
from tests.layouts import flat, save
from tests.paths import FIXTURES

RELEASE = FIXTURES / "release_1"
COMMANDS = list(map(json.loads, (RELEASE / "commands.jsonl").read_text().splitlines()))

NEW_DEFAULTS = ("teleop.grace", "env.reset_pause")  # CHANGELOG.md has each

pytestmark = pytest.mark.usefixtures("cli")


@pytest.mark.parametrize("program", sorted(RELEASE.glob("programs/*.txt")), ids=lambda path: path.stem)
def test_the_manuals_programs_run(program, monkeypatch):
    monkeypatch.setattr("lerobot_rl.data.formats._registered", {})
    for name in ("buffer.pkl", "data/xarm_lift_medium/buffer.pkl"):
        save(Path(name), flat())
    names = {}
    exec(program.read_text(), names)
    assert len(names.get("replay", names.get("demos"))) > 0


def test_its_commands_and_experiments_mean_what_they_did():
    Path("recipes").mkdir()
    shutil.copy(RELEASE / "small.yaml", "recipes")
    for case in COMMANDS:
        then, now = dict(leaves(case["options"])), dict(leaves(compose(case["command"], case["arguments"])))
        if case["command"] == "classifier":  # true stands for this one
            now["backbone"] = "microsoft/resnet-18" if now["backbone"] is True else now["backbone"]
        if then.get("env.id") == "robot":  # null stands for these, at the rate that they had and without a leader
            now["env.max_steps"], now["env.max_speed"] = now["env.max_steps"] or 100, now["env.max_speed"] or 1.5
        if "batch_size" in then:  # null stands for this, with each agent that it had
            now["batch_size"] = now["batch_size"] or 256
        then = {key: value for key, value in then.items() if key not in NEW_DEFAULTS}
        assert {key: now.get(key) for key in then} == then, case["arguments"]


def test_its_run_is_scored_resumed_and_used_as_an_experiment(cli):
    shutil.copytree(RELEASE / "run", "run")
    before = json.loads(Path("run/eval.json").read_text())
    cli("eval", "checkpoint=run", "eval.episodes=2", "eval.videos=0", "output_dir=scores")
    assert json.loads(Path("scores/eval.json").read_text())["avg_sum_reward"] == pytest.approx(before["avg_sum_reward"])
    assert "after 10 updates and 10 online steps" in cli("train", "output_dir=run", "resume=true", "online_steps=15")
    run = lr.train(output_dir="run", resume=True, online_steps=20)
    assert [row["step"] for row in run.metrics] == [5, 10, 15, 20] and len(lr.load_dataset("run/replay")) == 20
    assert "step_00000010" in cli("train", f"experiment={RELEASE / 'run/config.yaml'}", "output_dir=again")
