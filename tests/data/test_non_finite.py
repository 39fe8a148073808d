"""A file with a NaN can be opened and edited, but not loaded or exported while that episode is kept."""

import pickle

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.data.dataset import open_dataset


def save(path, column, rows, value=np.nan):
    """Five episodes of six steps, in one table."""
    draw = np.random.default_rng(0)
    states = draw.normal(size=(5, 7, 3))
    data = {
        "observations": states[:, :-1].reshape(30, 3).copy(),
        "next_observations": states[:, 1:].reshape(30, 3).copy(),
        "actions": draw.uniform(-1, 1, (30, 2)),
        "rewards": draw.normal(size=30),
        "terminals": np.arange(30) % 6 == 5,
    }
    data[column][rows] = value
    path.write_bytes(pickle.dumps(data))
    return path


@pytest.mark.parametrize(("column", "value"), [("actions", np.nan), ("rewards", -np.inf), ("actions", 1e300)])
def test_it_is_refused_until_each_such_episode_is_dropped(tmp_path, column, value):
    path = save(tmp_path / "data.pkl", column, [8, 10, 18], value)
    jobs = [lambda: lr.load_dataset(path), lambda: lr.convert(path, tmp_path / "out")]
    dataset = open_dataset(path)
    for episode, step in ((1, 2), (3, 0)):
        for job in jobs:
            with pytest.raises(lr.LeRobotRLError, match=f"'{column}' is not finite.*step {step} of episode {episode}"):
                job()
        dataset.edit(episode, drop=True)
    for job in jobs:
        job()
    assert len(lr.load_dataset(path)) == len(lr.load_dataset(tmp_path / "out")) == 18
    dataset.undo()
    with pytest.raises(lr.LeRobotRLError, match="of episode 3"):
        lr.load_dataset(path)


def test_its_episode_is_found_among_those_that_are_loaded(tmp_path):
    path = save(tmp_path / "data.pkl", "actions", [20])
    assert len(lr.load_dataset(path, drop=[3])) == 24
    with pytest.raises(lr.LeRobotRLError, match="step 2 of episode 3"):
        lr.load_dataset(path, episodes=[1, 3])
    open_dataset(path).edit(3, drop=True)
    assert len(lr.load_dataset(path, episodes=[1, 3])) == 6


@pytest.mark.parametrize(("row", "episode", "step"), [(5, 0, 5), (6, 1, 0)])
def test_a_pixel_counts_too(tmp_path, row, episode, step):
    frames = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3)) / 255
    frames[row, 1, 1, 1] = np.inf
    data = {"observations": {"image": frames}, "actions": np.ones((12, 2)), "terminals": np.arange(12) % 6 == 5}
    (path := tmp_path / "data.pkl").write_bytes(pickle.dumps(data))
    with pytest.raises(lr.LeRobotRLError, match=rf"not finite at step {step} of episode {episode}\. Leave"):
        lr.load_dataset(path)
    open_dataset(path).edit(episode, drop=True)
    assert lr.load_dataset(path).num_episodes == 1


def test_a_loaded_dataset_never_serves_one_whose_drop_is_undone(tmp_path, caplog):
    path = save(tmp_path / "data.pkl", "actions", [8])
    editor = open_dataset(path)
    editor.edit(1, drop=True)
    dataset = lr.load_dataset(path, batch_size=500)
    view = dataset.view(n_step=2)
    editor.undo()
    for each in dataset, view, pickle.loads(pickle.dumps(dataset)):
        assert each.sample()["episode"].unique().tolist() == [0, 2, 3, 4]
    assert "Episodes 1 have a NaN" in caplog.text
    lr.convert(dataset, tmp_path / "out")
    assert len(lr.load_dataset(tmp_path / "out")) == 24
    assert dataset.edit("outlier", drop=True) == [1]
