import os
import threading

import imageio.v3 as imageio
import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.evaluation.intervals import wilson_interval
from lerobot_rl.media.video import VideoWriter
from lerobot_rl.testing.envs import Blind, Countdown, countdown, scripted


def frames_of(path):
    return imageio.imread(path, plugin="pyav")


def test_scores_follow_from_the_episodes_seeds():
    result = lr.eval_policy(countdown(), scripted, 9)
    lengths = [int(Countdown().reset(seed=row["seed"])[0][0]) for row in result["episodes"]]
    assert len(set(lengths)) > 2
    assert [row["steps"] for row in result["episodes"]] == lengths
    assert result["avg_sum_reward"] == pytest.approx(np.mean([-n * (n + 1) / 2 - n * n / 8 for n in lengths]))
    assert result["avg_max_reward"] == pytest.approx(np.mean([-1 - n / 8 for n in lengths]))
    assert result["pc_success"] == pytest.approx(100 * np.mean([n % 2 == 0 for n in lengths]))
    assert result["pc_success_ci"][0] < result["pc_success"] < result["pc_success_ci"][1]
    assert result["eval_ep_s"] == pytest.approx(result["eval_s"] / 9)


@pytest.mark.parametrize(
    "batch", [{"num_envs": 1}, {"num_envs": 3}, {"num_envs": 9}, {"num_envs": 2, "parallel": True}], ids=str
)
def test_results_and_videos_do_not_depend_on_the_batch(tmp_path, batch):
    expected = lr.eval_policy(countdown(), scripted, 7, seed=4)["episodes"]
    env = countdown(**batch)
    rows = lr.eval_policy(env, scripted, 7, save_video=True, video_dir=tmp_path / "vidéos: 1", seed=4)["episodes"]
    env.close()
    assert [row | {"video": None} for row in rows] == expected
    assert sorted(os.listdir(tmp_path / "vidéos: 1")) == [f"eval_episode_{n}.mp4" for n in range(7)]
    for row in rows:
        frames = frames_of(row["video"])
        assert frames.shape[1:] == (84, 84, 3)
        assert (frames.mean((1, 2, 3)) / 40).round().tolist() == list(range(row["steps"] + 1))


def test_only_filmed_envs_are_drawn_and_a_fast_env_at_every_few_steps(tmp_path):
    drawn = []

    class Fast(Countdown):
        metadata = {"render_fps": 120}  # noqa: RUF012

        def render(self):
            drawn.append(self.time)
            return super().render()

    rows = lr.eval_policy(lr.make_env(Fast, num_envs=4), scripted, 9, None, True, tmp_path, max_videos=5)["episodes"]
    times = [[*range(0, row["steps"], 4), row["steps"]] for row in rows[:5]]
    assert [(frames_of(row["video"]).mean((1, 2, 3)) / 40).round().tolist() for row in rows[:5]] == times
    assert len(drawn) == sum(map(len, times)) and max(map(len, times)) == 3
    assert imageio.immeta(rows[0]["video"], plugin="pyav")["fps"] == 30


def test_an_episode_cut_by_max_steps_counts_whole():
    result = lr.eval_policy(countdown(num_envs=2), scripted, 5, max_steps=2)
    assert [row["steps"] for row in result["episodes"]] == [2] * 5
    assert all(row["sum_reward"] == 2 * row["max_reward"] - 1 for row in result["episodes"])


def test_the_first_video_is_returned_without_writing_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, video = lr.eval_policy(countdown(num_envs=2), None, 3, return_first_video=True)
    assert (video.dtype, video.shape[1:]) == (torch.uint8, (3, 84, 84))
    assert video[:, 0, 0, 0].tolist() == [40 * t for t in range(result["episodes"][0]["steps"] + 1)]
    assert os.listdir(tmp_path) == []


def test_evaluation_episodes_can_be_stored(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=100)
    result = lr.eval_policy(countdown(num_envs=2), scripted, 3, replay=replay)
    assert [len(episode) for episode in replay.episodes()] == [row["steps"] for row in result["episodes"]]


def test_dropout_is_off_while_a_policy_is_scored():
    class Noisy(torch.nn.Dropout):
        def forward(self, step):
            return step.set("action", super().forward(torch.ones(1)))

    policy = Noisy()
    assert lr.eval_policy(countdown(), policy, 8)["avg_max_reward"] == -2
    assert {row["max_reward"] for row in lr.eval_policy(countdown(), policy, 8)["episodes"]} == {-2}
    assert policy.training


@pytest.mark.parametrize("batch", [{}, {"num_envs": 1, "parallel": True}], ids=str)
def test_scores_survive_an_env_that_cannot_render(tmp_path, caplog, batch):
    env = lr.make_env(Blind, **batch)
    result = lr.eval_policy(env, scripted, 3, save_video=True, video_dir=tmp_path)
    assert [row["video"] for row in result["episodes"]] == [None] * 3
    assert caplog.text.count("Install a driver.") == 1
    with pytest.raises(lr.LeRobotRLError, match="Install a driver"):
        lr.eval_policy(env, scripted, 1, return_first_video=True)
    env.close()


@pytest.fixture
def use_encoder(tmp_path_factory, monkeypatch):
    def use(script):
        path = tmp_path_factory.mktemp("bin") / "ffmpeg"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(path))

    return use


@pytest.mark.parametrize("reads_first", ["", "cat >/dev/null;"])
def test_an_encoder_failure_is_reported_and_leaves_no_file(tmp_path, use_encoder, reads_first, capfd):
    use_encoder(f"{reads_first} echo 'no such codec' >&2; exit 1")
    with pytest.raises(lr.LeRobotRLError, match="eval_episode_0.mp4: ffmpeg stopped early"):
        lr.eval_policy(countdown(), scripted, 3, save_video=True, video_dir=tmp_path)
    assert os.listdir(tmp_path) == []
    assert "no such codec" in capfd.readouterr().err


def test_a_stalled_encoder_holds_up_frames_rather_than_hoarding_them(tmp_path, use_encoder):
    os.mkfifo(gate := tmp_path / "gate")
    use_encoder(f"cat '{gate}'; cat >/dev/null")
    video, written = VideoWriter(tmp_path / "video.mp4", 10), []
    writer = threading.Thread(
        target=lambda: [written.append(video.write(np.zeros((400, 400, 3), "u1"))) for _ in range(99)]
    )
    writer.start()
    writer.join(0.5)
    assert len(written) < 20
    gate.write_text("")
    writer.join()
    video.cancel()
    assert len(written) == 99


def test_the_interval_matches_published_wilson_values():
    assert wilson_interval(0, 10) == pytest.approx([0, 27.75], abs=0.01)
    assert wilson_interval(81, 263) == pytest.approx([25.53, 36.62], abs=0.01)


def test_on_so101_the_expert_succeeds_and_a_random_policy_does_not():
    env = lr.make_env("so101_lift", num_envs=2)
    assert lr.eval_policy(env, lr.make_expert(), 10)["pc_success"] == 100
    assert lr.eval_policy(env, None, 20)["pc_success"] == 0
