"""Sweeps, and comparing their runs."""

import os
from pathlib import Path

import numpy as np
import pytest
import yaml

import lerobot_rl as lr
from lerobot_rl.evaluation.intervals import bootstrap_interval, interquartile_mean
from lerobot_rl.training.validation import VALIDATION_LOSS
from tests.commands import compose

pytestmark = pytest.mark.usefixtures("cli")
TINY = "env=gym", "env.id=Pendulum-v1", "+env.max_episode_steps=3", "agent=sac", "agent.hidden=[4,4]", "batch_size=4"
TINY += "online_steps=3", "eval.episodes=1", "eval.videos=0"


def fake_run(folder, scores, *options):
    Path(folder).mkdir(parents=True)
    Path(folder, "config.yaml").write_text(yaml.safe_dump(compose("train", [*options, f"output_dir={folder}"])))
    rows = [f"{100 * number},{score},{-score}\n" for number, score in enumerate(scores, 1)]
    Path(folder, "metrics.csv").write_text("step,pc_success,avg_sum_reward\n50,,\n" + "".join(rows))


def test_a_sweep_gives_each_run_a_folder_and_can_be_resumed_and_compared(cli):
    cli("train", "--multirun", *TINY, "seed=range(2)", "agent.lr=0.1,1e-3", "output_dir=é, 1")
    names = [f"seed={seed},agent.lr={rate}" for seed in (0, 1) for rate in (0.001, 0.1)]
    assert sorted(os.listdir("é, 1")) == names
    saved = yaml.safe_load(Path("é, 1", names[3], "config.yaml").read_text())
    assert (saved["seed"], saved["agent"]["lr"], saved["agent"]["hidden"]) == (1, 0.1, [4, 4])
    printed = cli("train", "-m", *TINY, "seed=1,2", "agent.lr=0.1,1e-3", "output_dir=é, 1", "resume=true")
    assert printed.count("Resuming after 3") == 2 and len(os.listdir("é, 1")) == 6
    table = cli("compare", "é, 1").splitlines()
    assert "avg_sum_reward (IQM)" in table[0]
    assert [line.split()[:3] for line in table[1:3]] == [["agent.lr=0.001", "3", "3"], ["agent.lr=0.1", "3", "3"]]
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")


def test_a_mistake_stops_a_sweep_before_it_starts_and_a_failure_costs_only_its_run(cli):
    assert "seed must be" in cli("train", "-m", *TINY, "seed=0,x", status=1)
    assert "limited to" in cli("train", "-m", "seed=range(999999999999)", status=1)
    assert not os.listdir()
    assert "1 of 2 runs failed: capacity=2" in cli("train", "-m", *TINY, "capacity=2,9", status=1)
    assert [path.parent.name for path in Path().glob("runs/*_multirun/*/eval.json")] == ["capacity=9"]


def test_groups_are_summarised_by_their_last_scores():
    for seed, score in enumerate([0, 60, 70, 80, 90, 100, 100, 100]):
        fake_run(f"runs/sac_{seed}", [10, score], "agent=sac", f"seed={seed}")
    fake_run("runs/iql_0", [20, 30, 40], "agent=iql")
    named = lr.compare({"$\\x$ <b>": "runs/sac_*", "iql": ["runs/iql_0"]}, plot="curves.png")
    sac = named["$\\x$ <b>"]
    assert (sac["iqm"], named["iql"]["iqm"], named["iql"]["ci"], named.metric) == (85, 40, None, "pc_success")
    assert 40 < sac["ci"][0] < 85 < sac["ci"][1] <= 100 and "<b>" not in named._repr_html_()
    found = lr.compare(["runs/*"], metric="avg_sum_reward")
    assert {name: group["iqm"] for name, group in found.items()} == {"agent=iql": -40, "agent=sac": -85}
    for runs, options, message in [
        ("runs/td3*", {}, "Nothing matches"),
        ("runs", {"metric": "succes"}, "'pc_success'"),
    ]:
        with pytest.raises(lr.LeRobotRLError, match=message):
            lr.compare(runs, **options)


def test_a_run_with_no_score_is_named_and_left_out(caplog):
    fake_run("runs/sac_0", [10, 60], "agent=sac")
    fake_run("runs/sac_1", [], "agent=sac", "seed=1")
    fake_run("runs/iql_0", [], "agent=iql")
    found = lr.compare("runs")
    assert found.metric == "pc_success"
    assert {name: group["values"] for name, group in found.items()} == {"agent=sac": [60]}
    assert [message.split()[0] for message in caplog.messages] == ["runs/iql_0", "runs/sac_1"]
    with pytest.raises(lr.LeRobotRLError, match="Nothing has been logged yet"):
        lr.compare("runs/iql_0")


def test_runs_with_no_env_are_compared_by_their_held_out_loss():
    fake_run("run", [], "env=none")
    Path("run/metrics.csv").write_text(f"step,loss,{VALIDATION_LOSS}\n50,3,\n100,1,2\n")
    assert lr.compare("run")["bc"]["values"] == [2]


def test_the_interval_holds_the_true_mean_about_as_often_as_it_says():
    samples = np.random.default_rng(0).normal(size=(150, 20))
    low, high = np.array(list(map(bootstrap_interval, samples))).T
    assert 0.88 < ((low < 0) & (high > 0)).mean() < 0.99
    assert (high - low).mean() == pytest.approx(2 * 1.96 * interquartile_mean(samples).std(), rel=0.2)


def test_runs_that_differ_only_in_a_python_object_are_not_taken_for_seeds():
    demos = lr.load_dataset("so101_lift", episodes=range(4))
    views = {"first": demos.view(lambda episode: episode["episode"] < 2), "all": demos.view(lambda episode: True)}
    runs = {
        name: lr.train("bc", None, view, offline_steps=1, validation=0.5, output_dir=name)
        for name, view in views.items()
    }
    with pytest.raises(lr.LeRobotRLError, match="Name the groups"):
        lr.compare(list(runs.values()))
    assert "first" in str(lr.compare(runs))
