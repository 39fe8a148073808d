"""Data whose timestamps contradict its stated rate."""

import json

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.spec.rates import measured_rate
from tests.layouts import flat, report
from tests.lerobot_datasets import write_v3


def recording(folder, *rates):
    """A buffer that is labelled 30 fps, with an episode that ran at each of these rates."""
    episodes = [flat(12, t=np.arange(12, dtype=np.float32)[:, None] / rate) for rate in rates]
    source = lr.load_dataset(episodes, keys={"t": "timestamp"})
    with lr.ExperienceReplay(folder, capacity=100) as replay:
        replay.store.write_metadata({"fps": 30})
        for episode in source.episodes():
            replay.extend(episode)
    return folder


def test_jitter_a_pause_and_a_new_episode_leave_the_measured_rate():
    times = np.arange(100) / 30 + np.random.default_rng(0).uniform(0, 0.02, 100) + 5 * (np.arange(100) > 40)
    assert measured_rate(np.tile(times, 2)) == 30
    assert measured_rate(np.zeros(100)) is None


def test_a_slow_recording_is_exported_and_run_at_its_true_rate(tmp_path):
    folder = recording(tmp_path / "slow", 10, 10.4)
    lr.convert(folder, tmp_path / "export", format="lerobot", task="move")
    assert json.loads((tmp_path / "export/meta/info.json").read_text())["fps"] == 10
    assert Spaces.of_dataset(lr.load_dataset(folder)).data_spec.fps == 10
    with pytest.raises(lr.LeRobotRLError, match="it has 10 fps, not 30"):
        lr.convert(folder, tmp_path / "wrong", format="lerobot", task="move", fps=30)


def test_a_slow_episode_among_others_is_refused_until_it_is_dropped(tmp_path):
    folder = recording(tmp_path / "mixed", 29, 30)
    assert Spaces.of_dataset(lr.load_dataset(folder)).data_spec.fps == 30
    folder = recording(tmp_path / "one slow", 30, 10, 30)
    with pytest.raises(lr.LeRobotRLError, match="episodes 1 ran at another rate than the 30 fps.*drop="):
        lr.convert(folder, tmp_path / "export", format="lerobot", task="move")
    assert lr.load_dataset(folder, drop=[1]).metadata["fps"] == 30


def test_in_another_file_either_may_be_wrong_so_the_user_says(tmp_path):
    write_v3(tmp_path, [8, 8])
    path = tmp_path / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fps": 30}))
    with pytest.raises(lr.LeRobotRLError, match="show 10 steps a second, not the stated 30.*fps=10.*'timestamp': None"):
        lr.load_dataset(tmp_path)
    measured, stated = lr.load_dataset(tmp_path, fps=10), lr.load_dataset(tmp_path, keys={"timestamp": None})
    assert (measured.metadata["fps"], stated.metadata["fps"]) == (10, 30)
    assert len(measured) == len(stated)


def test_a_lower_fps_resamples_a_file_that_has_only_timestamps(load):
    dataset = load(flat(12, timestamp=np.arange(12) / 30), fps=10, relative=[])
    assert len(dataset) == 4
    assert "timestamps show 30 steps a second" in report(dataset)
    assert len(load(flat(12, timestamp=np.arange(12) * 33), "milliseconds.pkl", fps=30)) == 12
