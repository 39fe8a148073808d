"""Sweeps, and comparing their runs."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import yaml

import lerobot_rl as lr
from lerobot_rl.evaluation.intervals import across_tasks, bootstrap_interval, interquartile_mean, stratified_interval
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


def naive_iqm(values):
    cut = len(values) // 4
    return np.mean(sorted(values)[cut : len(values) - cut])


def on(env):
    return "env=gym", f"env.id={env}"


def fake_table(scores, *options):
    for (agent, env), values in scores.items():
        for seed, value in enumerate(values):
            fake_run(f"runs/{agent}_{env}_{seed}", [0, value], f"agent={agent}", *on(env), f"seed={seed}", *options)


def test_the_aggregate_is_that_of_all_scores_with_each_task_weighing_the_same():
    random = np.random.default_rng(0)
    even = list(random.normal(size=(5, 3)))
    assert across_tasks(even, trimmed=True) == pytest.approx(naive_iqm(np.concatenate(even)))
    few, many = random.normal(size=2), random.normal(size=6)
    assert across_tasks([few, many], trimmed=True) == pytest.approx(naive_iqm([*few, *few, *few, *many]))
    assert across_tasks([few, many], trimmed=False) == pytest.approx((few.mean() + many.mean()) / 2)


def test_runs_are_resampled_only_within_their_task():
    random = np.random.default_rng(1)
    tasks = [centre + random.normal(size=5) for centre in (0, 30, 60, 90)]
    resampled = [naive_iqm([value for task in tasks for value in random.choice(task, 5)]) for _ in range(3000)]
    low, high = stratified_interval(tasks, trimmed=True)
    assert [low, high] == pytest.approx(np.percentile(resampled, [2.5, 97.5]), abs=0.08)
    assert high - low < 2


def test_runs_in_several_envs_make_a_table_of_tasks_by_methods(cli):
    scores = {("iql", "A-v0"): [10, 20, 60], ("iql", "B-v0"): [70, 80, 100], ("iql", "C-v0"): [0, 0]}
    fake_table(scores | {("bc", "A-v0"): [0, 10, 20], ("bc", "B-v0"): [50]})
    found = lr.compare("runs")
    iql = found["agent=iql"]
    assert (found.tasks, found.aggregated) == (["A-v0", "B-v0", "C-v0"], ["A-v0", "B-v0"])
    assert (iql["iqm"], iql["mean"]) == pytest.approx((57.5, 340 / 6))
    assert iql["ci"][0] < iql["iqm"] < iql["ci"][1] and found["agent=bc"]["ci"] is None
    assert (iql["tasks"]["A-v0"]["values"], iql["tasks"]["A-v0"]["std"]) == ([10, 20, 60], pytest.approx(700**0.5))
    printed = cli("compare", "runs")
    assert "30 ± 26.46 (3)" in printed and "no run of: C-v0" in printed
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")
    named = lr.compare({"mine": {"first": "runs/iql_A*", "second": "runs/iql_B*"}})
    assert (named["mine"]["iqm"], named.tasks) == (iql["iqm"], ["first", "second"])
    assert lr.compare({"mine": "runs/iql_[AB]*"})["mine"]["ci"] == iql["ci"]
    assert len(lr.compare("runs", tasks=[])) == 5
    with pytest.raises(lr.LeRobotRLError, match="not scored alike: env.id is"):
        lr.compare({"mine": "runs/iql_*"}, tasks=[])


def test_returns_are_aggregated_only_once_they_are_normalised(cli):
    fake_table({("iql", "A-v0"): [10, 30]}, "eval.reference_returns=[-40,0]")
    fake_table({("iql", "B-v0"): [100, 300]})
    raw = lr.compare("runs", metric="avg_sum_reward")
    assert raw["iql"]["iqm"] is None and "reference_returns" in str(raw)
    found = lr.compare("runs", reference_returns={"B-v0": [-400, -200]})
    assert [task["values"] for task in found["iql"]["tasks"].values()] == [[75, 25], [150, 50]]
    assert (found.metric, found["iql"]["iqm"]) == ("normalized_score", 62.5)
    assert str(found) in cli("compare", "runs", "reference_returns.B-v0=[-400,-200]", "plot=null")
    assert "its own reference_returns" in cli("compare", "runs", "reference_returns=[0,1]", status=1)
    assert "Did you mean 'B-v0'" in cli("compare", "runs", "reference_returns.B-v1=[0,1]", status=1)
    fake_table({("bc", "A-v0"): [10]}, "eval.reference_returns=[-80,0]")
    assert "different scales" in cli("compare", "runs/*A-v0*", status=1)


def test_a_dataset_names_a_task_only_among_several_envs_or_if_asked():
    for agent, env, data in itertools.product(["bc", "iql"], ["A-v0", "B-v0"], ["medium", "expert"]):
        tuned = f"batch_size={8 if env == 'A-v0' else 16}"
        fake_run(f"runs/{env}_{agent}_{data}", [50], f"agent={agent}", *on(env), f"dataset.path=/d/{env}/{data}", tuned)
    found = lr.compare("runs")
    assert list(found) == ["agent=bc", "agent=iql"]
    assert found.tasks == ["A-v0 A-v0/expert", "A-v0 A-v0/medium", "B-v0 B-v0/expert", "B-v0 B-v0/medium"]
    assert "The runs of agent=bc differ in batch_size." in found.notes
    assert len(lr.compare("runs/A*")) == 4
    assert lr.compare("runs/A*", tasks="dataset").tasks == ["expert", "medium"]


@pytest.mark.parametrize("option", ["eval.stochastic=true", "eval.success_at=last", "eval.max_steps=5"])
def test_runs_that_were_scored_differently_are_never_mixed_in_silence(option):
    key = option.partition("=")[0]
    fake_run("runs/iql_0", [10], "agent=iql")
    fake_run("runs/sac_0", [20], "agent=sac", option)
    assert f"not scored alike: {key} is" in str(lr.compare("runs"))
    fake_run("runs/sac_1", [30], "agent=sac", "seed=1")
    assert len(lr.compare("runs")) == 3
    with pytest.raises(lr.LeRobotRLError, match=f"not scored alike: {key} is"):
        lr.compare({"sac": "runs/sac_*"})
    fake_run("runs/elsewhere", [30], "agent=iql", *on("A-v0"), option)
    assert f"differ in {key}" in str(lr.compare(["runs/iql_0", "runs/elsewhere"]))


def test_evaluations_of_runs_on_several_tasks_are_grouped_as_their_runs(cli):
    for env in ("Pendulum-v1", "MountainCarContinuous-v0"):
        cli("train", *TINY, f"env.id={env}", f"output_dir=runs/{env}")
        cli("eval", f"checkpoint=runs/{env}", "eval.episodes=2", "eval.videos=0", f"output_dir=evals/{env}")
    assert lr.compare("evals").tasks == ["MountainCarContinuous-v0", "Pendulum-v1"]
    cli("eval", "checkpoint=runs/Pendulum-v1", "eval.episodes=2", "eval.videos=0", "seed=1", "output_dir=evals/again")
    assert "the same run" in cli("compare", "evals", status=1)
