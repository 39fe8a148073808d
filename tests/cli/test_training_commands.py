import csv
import hashlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import lerobot_rl as lr
from tests.layouts import Calls, flat, save

COMMAND = Path(sys.executable).with_name("lerobot-rl")
QUICK = ("offline_steps=20", "eval.episodes=2", "eval.max_steps=3", "eval.videos=0")


def scores(folder):
    return json.loads(Path(folder, "eval.json").read_text())


@pytest.mark.slow
def test_the_main_job_learns_and_a_new_process_gets_the_same_score(cli):
    folder = Path("run 1, é ${x}")
    printed = cli("train", f"output_dir={folder}", "offline_steps=1500", "eval.episodes=10", "eval.videos=1", "seed=3")
    assert f"Videos:  {folder}/videos" in printed
    files = {"checkpoints", "config.yaml", "curves.png", "eval.json", "metrics.csv", "videos"}
    assert (set(os.listdir(folder)), os.listdir(folder / "videos")) == (files, ["eval_episode_0.mp4"])
    assert yaml.safe_load((folder / "config.yaml").read_text())["agent"]["decay_steps"] == 1500
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"]) / 10
    assert float(rows[-1]["pc_success"]) == scores(folder)["pc_success"] >= 80

    arguments = ["eval", f"checkpoint={folder}", "eval.episodes=10", "eval.videos=0", "seed=3", "output_dir=again"]
    subprocess.run([COMMAND, *arguments], check=True)
    assert scores("again")["episodes"] == [row | {"video": None} for row in scores(folder)["episodes"]]
    weights = folder / "checkpoints/step_00001500/policy.safetensors"
    assert scores("again")["checkpoint"]["sha256"] == hashlib.sha256(weights.read_bytes()).hexdigest()


def test_without_a_checkpoint_the_policy_is_random(cli):
    assert "random" in cli("eval", "env=gym", "env.id=Pendulum-v1", "+env.g=0", *QUICK[1:], "output_dir=out")
    assert (scores("out")["checkpoint"], scores("out")["env"]) == (None, {"id": "Pendulum-v1", "g": 0})


def test_a_seed_repeats_a_run(cli):
    for folder in ("a", "b"):
        cli("train", "experiment=so101_chunks", *QUICK, f"output_dir={folder}")
    assert scores("a")["checkpoint"]["sha256"] == scores("b")["checkpoint"]["sha256"]
    assert lr.load_agent("a").sampling == {"action_chunk": 4}


@pytest.mark.slow
def test_without_opengl_scores_come_with_advice(tmp_path):
    arguments = [COMMAND, "train", *QUICK, "eval.videos=1", f"output_dir={tmp_path}"]
    done = subprocess.run(
        arguments, env=os.environ | {"MUJOCO_GL": "disable"}, capture_output=True, text=True, check=True
    )
    assert "libegl1" in done.stderr
    assert "Success:" in done.stdout
    assert "Videos:" not in done.stdout


@pytest.mark.slow
def test_hopper_is_cloned_from_real_data(cli, real_data):
    data = real_data / "hopper/expert_data_Hopper-v4.pkl"
    cli(
        "train",
        f"dataset.path={data}",
        "env=gym",
        "env.id=Hopper-v4",
        "eval.episodes=2",
        "eval.videos=0",
        "output_dir=run",
    )
    assert scores("run")["avg_sum_reward"] > 0.9 * 3717


def test_real_xarm_frames_train_an_image_policy(cli, real_data):
    data = real_data / "xarm_lift_medium/buffer.pkl"
    cli("train", f"dataset.path={data}", "env=none", "offline_steps=400", "batch_size=32", "output_dir=run")
    steps, policy = lr.load_dataset(data)[:], lr.load_agent("run").policy
    error = (policy(steps.clone())["action"] - steps["action"]).square().mean()
    assert error < steps["action"].var(0).mean() / 2
    blind = steps.clone().set(("observation", "image"), torch.zeros_like(steps["observation", "image"]))
    assert (policy(blind)["action"] - steps["action"]).square().mean() > error
    assert "needs an env" in cli("eval", "checkpoint=run", status=1)


def test_recording_continues_with_new_starts_and_matches_the_bundled_data(cli):
    cli("record", "episodes=2", "output_dir=demos")
    assert "1 of them successful" in cli("record", "episodes=1", "output_dir=demos")
    recorded, bundled = lr.load_dataset("demos"), lr.load_dataset("so101_lift")
    assert (recorded.num_episodes, recorded.metadata["fps"], recorded.schema) == (3, 10, bundled.schema)
    for ours, theirs in zip(recorded.episodes(), bundled.episodes(), strict=False):
        torch.testing.assert_close(ours[0]["observation"], theirs[0]["observation"])


def test_a_camera_recording_trains_and_its_checkpoint_brings_the_env(cli):
    cameras = ("env.cameras=true", "env.image_size=16")
    cli("record", "episodes=1", *cameras, "output_dir=demos")
    cli("train", "dataset.path=demos", *cameras, *QUICK, "output_dir=run")
    cli("eval", "checkpoint=run", *QUICK[1:], "output_dir=out")
    assert scores("out")["env"]["image_size"] == 16
    assert "the checkpoint does not fit" in cli("eval", "checkpoint=run", "env.image_size=32", status=1).lower()


def test_a_checkpoint_cannot_make_eval_import_a_module(cli):
    cli("train", *QUICK, "output_dir=run")
    path = Path("run/checkpoints/step_00000020/checkpoint.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"env": {"id": "this:Zen-v0"}}))
    assert "would import a module" in cli("eval", "checkpoint=run", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dataset.path=missing.pkl"], "missing.pkl does not exist"),
        (["dataset.path=cut.pkl"], "cut.pkl: the file is cut off"),
        (["dataset.path=code.pkl"], "refers to posix.mkdir"),
        (["dataset.path=other.pkl"], "The dataset does not fit the env: 'action' is float32 [2] in the dataset but"),
        (["ofline_steps=5"], "Did you mean 'offline_steps'?"),
        (["episodes=5"], "Did you mean 'eval.episodes'?"),
        (["agent.chunks=5"], "Did you mean 'agent.chunk'?"),
        (["offline_steps=many"], "offline_steps must be a whole number"),
        (["offline_steps=0"], "nothing to do"),
        (["offline_steps=-1"], "from 0 up"),
        (["online_steps=5"], "only imitates"),
        (["agent=sac", "online_steps=5", "env=none"], "needs an env"),
        (["agent=sac", "online_steps=5", "prior_share=2"], "prior_share must be"),
        (["env.cameras=true"], "dataset=scripted"),
        (["dataset=scripted", "env=gym", "env.id=Pendulum-v1"], "no scripted expert"),
        (["logger=tensorbord"], "Did you mean 'tensorboard'"),
        (["resume=true"], "output_dir=DIR"),
        (["resume=true", "output_dir=typo"], "no run to resume"),
        (["eval.episodes=0"], "eval.episodes must be"),
        (["agent.lr=-1"], "lr must be"),
        (["agent=bcc"], "Did you mean 'bc'?"),
        (["env=Hopper-v4"], "env=gym env.id=Hopper-v4"),
        (["env=gym"], "env.id= is required"),
        (["env=gym", "env.id=Hoper-v4", "dataset.path=other.pkl"], "Hopper"),
        (["device=gpu"], "device=cpu"),
        (["--seed=1"], "without dashes"),
        (["output_dir=."], "never overwrites"),
    ],
)
def test_mistakes_get_a_short_error_and_leave_nothing(cli, arguments, message):
    Path("cut.pkl").write_bytes(pickle.dumps(flat())[:-30])
    save(Path("code.pkl"), Calls(os.mkdir, "ran"))
    save(Path("other.pkl"), flat())
    error = cli("train", *arguments, status=1)
    assert message in error
    assert error.count("\n") == 1
    assert sorted(os.listdir()) == ["code.pkl", "cut.pkl", "other.pkl"]


def test_help_lists_commands_and_options(cli):
    assert "inspect" in cli("--help")
    assert "Did you mean 'train'" in cli("trian", status=1)
    assert all(
        word in cli("train", "--help")
        for word in (
            "offline_steps",
            "episodes=50",
            "agent=bc|calql|cql|flow|fql|iql|rebrac|residual|sac|td3_bc|tdmpc2",
        )
    )
    assert "final_reward" in cli("convert", "-h")
