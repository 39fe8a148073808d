"""`lr.train`."""

import json
import threading
from pathlib import Path

import gymnasium
import pytest
import torch
import yaml
from torchrl.envs import GymEnv

import lerobot_rl as lr
from lerobot_rl.testing.envs import Countdown, Reach, random_play
from tests.runs.small_runs import SAC, SMALL, TYPED, weights

pytestmark = pytest.mark.usefixtures("cli")


def test_the_defaults_are_the_commands(cli):
    cli("train", *TYPED, "offline_steps=12", "output_dir=typed")
    run = lr.train({"hidden": [8]}, offline_steps=12, output_dir=Path("called"), **SMALL)
    assert weights(run) == weights("typed")
    typed, called = (yaml.safe_load(Path(name, "config.yaml").read_text()) for name in ("typed", "called"))
    assert called == typed | {"output_dir": "called"}


def test_names_and_ready_objects_give_the_commands_weights(cli):
    demos = random_play("demos", lr.make_env(Reach), 4)
    demos.sample(3)  # what was drawn from it before must not matter
    run = {"offline_steps": 4, "online_steps": 9, "seed": 5}
    typed = [f"{name}={value}" for name, value in run.items()]
    cli("train", "agent=sac", "env=gym", "env.id=Reach-v0", "dataset.path=demos", *typed, *TYPED, "output_dir=typed")
    for env, dataset in [("Reach-v0", "demos"), (lr.make_env("Reach-v0"), demos), (Reach, demos), (Reach(), demos)]:
        assert weights(lr.train(SAC, env, dataset, **run, **SMALL)) == weights("typed")
    assert weights(lr.train(SAC, Reach, demos, **run | {"seed": 6}, **SMALL)) != weights("typed")


def test_a_run_holds_the_trained_agent_and_shows_itself(curves):
    env = lr.make_env(Countdown)
    options = SMALL | {"eval": {"episodes": 4, "videos": 1, "every": 5}}
    run = lr.train(SAC, env, online_steps=10, output_dir="<b>", **options)
    assert (run.folder, run.metrics[-1]["step"], run.agent.state_dict()["updates"]) == (Path("<b>"), 10, 10)
    assert run.scores["avg_sum_reward"] == lr.eval_policy(env, run.agent.policy, 4)["avg_sum_reward"]
    assert run.metrics[-1]["pc_success"] == run.scores["pc_success"] and "episode_success" in run.metrics[0]
    html = run._repr_html_()
    assert "&lt;b&gt;" in html and "sac, 10 updates" in html and html.count("<img") == 2 and "<video" in html


@pytest.mark.usefixtures("on_cpu")
def test_a_callback_sees_the_metrics_and_can_end_the_run():
    seen = []

    def until_ten(metrics):
        seen.append(metrics)
        return metrics["step"] >= 10

    run = lr.train(SAC, Reach, online_steps=300, callback=until_ten, output_dir="run", **SMALL)
    assert [row["step"] for row in seen] == [5, 10, 10] and "critic_loss" in seen[0]
    assert seen[-1] == run.metrics[-1] and seen[-1]["avg_sum_reward"] == run.scores["avg_sum_reward"]
    whole = lr.train(SAC, Reach, online_steps=18, **SMALL)
    assert weights(lr.train(env=Reach, output_dir="run", resume=True, online_steps=18)) == weights(whole)


@pytest.mark.usefixtures("on_cpu")
def test_python_and_the_command_resume_each_others_runs(cli):
    lr.train(SAC, lr.make_env("Reach-v0"), online_steps=6, output_dir="run", **SMALL)
    cli("train", "output_dir=run", "resume=true", "online_steps=12")
    run = lr.train(output_dir="run", resume=True, online_steps=18, eval={"episodes": 3})
    assert weights(run) == weights(lr.train(SAC, "Reach-v0", online_steps=18, **SMALL))
    assert [row["step"] for row in run.metrics] == [5, 6, 10, 12, 15, 18]
    assert [row["steps"] for row in run.scores["episodes"]] == [3, 3, 3]
    with pytest.raises(lr.LeRobotRLError, match=r"agent.lr=0.0003, and cannot resume with agent.lr=0.1"):
        lr.train({"lr": 0.1}, output_dir="run", resume=True)


def test_a_run_of_objects_says_how_it_resumes(cli):
    lr.train(SAC, Reach, online_steps=3, output_dir="run", **SMALL)
    assert "lerobot_rl.train" in cli("train", "output_dir=run", "resume=true", status=1)
    with pytest.raises(lr.LeRobotRLError, match="env is a Python object"):
        lr.train(output_dir="run", resume=True)


def test_a_views_filter_and_a_stock_env_are_honoured():
    env = GymEnv("Pendulum-v1")
    demos = lr.ExperienceReplay("demos", 99)
    for number, episode in enumerate(lr.rollout(env, None, 2, max_steps=4, seed=0)):
        demos.extend(episode.set("action", torch.full((4, 1), number - 0.5)))
    second = demos.view(lambda episode: episode["episode"][0] == 1)
    run = lr.train({"hidden": [8]}, env, second, offline_steps=60, **SMALL)
    assert (run.agent.policy(demos[:])["action"][4:] - 0.5).abs().max() < 0.1
    assert run.agent.policy.module.actions.mean == 0.5


def test_a_ready_env_is_scored_without_its_operator():
    env = lr.make_env("so101_lift", teleop={"name": "scripted", "drive": True})
    run = lr.train(SAC, env, None, online_steps=2, batch_size=8, eval={"episodes": 1, "videos": 0})
    assert lr.load_dataset(run.folder / "replay")["next", "success"].any() and run.scores["pc_success"] == 0


def test_it_runs_on_any_thread():
    runs = []
    thread = threading.Thread(target=lambda: runs.append(lr.train(SAC, Reach, online_steps=3, **SMALL)))
    thread.start(), thread.join()
    assert runs[0].metrics[-1]["step"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"online_step": 5}, "Did you mean 'online_steps'"),
        ({"eval": {"episode": 5}}, "Did you mean 'eval.episodes'"),
        ({"eval": 5}, "eval must be a dict"),
        ({"agent": {"name": "sac", "critic": 2}}, "Did you mean 'critics'"),
        ({"agent": torch.nn.Linear(1, 1)}, "LossAgent"),
        ({"source": {"name": "ray", "worker": 1}}, "Did you mean 'source.workers'"),
        ({"seed": "1"}, "seed must be"),
        ({"experiment": "so101_rlpd"}, "command line"),
        ({"env": Reach(), "teleop": "keyboard"}, "cannot be given teleop"),
        ({"env": "Pendulum-v1", "capacity": 50}, "one episode can take 200"),
        ({"env": lambda: gymnasium.wrappers.TimeLimit(Reach(), 3), "capacity": 2}, "one episode can take 3"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(options, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.train(**{"agent": "sac", "env": Reach, "online_steps": 3, "output_dir": "run"} | options)
    assert not Path("run").exists()


def test_an_env_without_success_shows_no_rate(cli):
    printed = cli(
        "train", "agent=sac", "env=gym", "env.id=Reach-v0", "online_steps=9", "eval.every=3", *TYPED, "output_dir=run"
    )
    assert "%" not in printed and "success" not in Path("run/metrics.csv").read_text()
    saved = json.loads(Path("run/eval.json").read_text())
    assert (saved["has_success"], saved["pc_success"]) == (False, 0)
    assert "success" not in lr.eval_policy(lr.make_env(Reach), None, 1)._repr_html_()


@pytest.mark.parametrize("options", [{}, {"info": False}, {"num_envs": 2}])
def test_a_rate_of_zero_is_shown_where_the_env_knows_success(options):
    assert "0% success" in lr.eval_policy(lr.make_env(Countdown, **options), None, 2, max_steps=1)._repr_html_()


def test_a_limit_below_max_steps_or_the_demonstrations_is_told(caplog):
    demos = random_play("demos", lr.make_env("Pendulum-v1", max_episode_steps=9), 1)
    env = {"id": "Pendulum-v1", "max_episode_steps": 2}
    lr.train({"hidden": [8]}, env, demos, offline_steps=1, **SMALL)
    assert "after 2 steps, but the demonstrations take up to 9" in caplog.text
    assert "max_steps is 3, but the env itself ends its episodes after 2" in caplog.text
    caplog.clear()
    lr.train({"hidden": [8]}, env | {"max_episode_steps": 9}, demos, offline_steps=1, **SMALL)
    assert "ends its episodes" not in caplog.text
