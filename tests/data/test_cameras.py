"""Which keys become cameras, and how options name them."""

import numpy as np
import pytest

import lerobot_rl as lr
from tests.layouts import flat, report, save, unpaired

FRAMES = np.random.default_rng(0).integers(256, size=(7, 8, 10, 3), dtype="u1")


def observed(dataset):
    return {key: list(value.shape) for key, value in dataset[0]["observation"].items()}


@pytest.mark.parametrize(
    "crop", [{"observation.images.front": [0, 0, 4, 6]}, {"Front": [0, 0, 4, 6]}, {"images": {"front": [0, 0, 4, 6]}}]
)
def test_a_crop_names_its_camera_in_any_spelling(load, crop):
    table = unpaired(observations={"images": {"front": FRAMES, "wrist": FRAMES}})
    assert observed(load(table, crop=crop)) == {"front": [3, 4, 6], "wrist": [3, 8, 10]}


def test_frames_beside_the_observation_are_cameras(load):
    beside = {"wrist_image": FRAMES[:6], "images": FRAMES[:6], "states": np.zeros((6, 9))}
    table = unpaired(**beside, keypoints=-np.ones((6, 2, 21, 3)), goal_image=FRAMES[:1])
    dataset = load(table)
    assert observed(dataset) == {"state": [2], "wrist_image": [3, 8, 10], "image": [3, 8, 10]}
    assert "keys left out: states, keypoints, goal_image" in report(dataset)
    assert observed(load(table, cameras=["wrist_image"])).keys() == {"state", "wrist_image"}


def test_where_there_are_next_observations_such_a_camera_needs_them_too(load):
    dataset = load(flat(front_image=FRAMES[:6], next_front_image=FRAMES[1:], render_image=FRAMES[:6]))
    assert np.array_equal(dataset[:]["next", "observation", "front_image"], FRAMES[1:].transpose(0, 3, 1, 2))
    assert "keys left out: render_image" in report(dataset)


def test_mapping_one_observation_keeps_the_others(load):
    table = unpaired(observations=None, state=np.zeros((6, 4)), image=FRAMES[:6], force=np.zeros((6, 3)))
    assert observed(load(table, keys={"force": "observation.force"})).keys() == {"state", "image", "force"}
    assert observed(load(table, keys={"force": "observation.state"})) == {"state": [3], "image": [3, 8, 10]}


def test_videos_that_are_not_wanted_are_listed_and_suggested(tmp_path):
    table = unpaired(observations={"front": FRAMES, "wrist": FRAMES})
    lr.convert(save(tmp_path / "data.pkl", table), hub := tmp_path / "hub", format="lerobot", fps=10)
    for options in ({"cameras": ["front"]}, {"keys": {"observation.images.wrist": None}}):
        assert "observation.images.wrist" in report(lr.load_dataset(hub, **options)).partition("keys left out")[2]
    with pytest.raises(lr.LeRobotRLError, match="no camera 'wrsit'. Did you mean 'wrist'"):
        lr.load_dataset(hub, cameras=["wrsit"])


def test_of_stacked_frames_the_newest_is_kept(load):
    def seen(time):
        return {"wrist": FRAMES[time : time + 2], "state": np.array([[time], [time + 1]])}

    dataset = load([{"obs": seen(t), "next_obs": seen(t + 1), "actions": np.zeros(4), "dones": 0} for t in range(5)])
    assert np.array_equal(dataset[:]["observation", "wrist"], FRAMES[1:6].transpose(0, 3, 1, 2))
    assert dataset[:]["next", "observation", "state"].tolist() == [[2], [3], [4], [5], [6]]
    assert "newest of 2 stacked frames: 5" in report(dataset)


@pytest.mark.parametrize("options", [{"resize": 64}, {"crop": [0, 0, 4, 4]}, {"image_max": 1}])
def test_options_for_cameras_need_a_camera(load, options):
    with pytest.raises(lr.LeRobotRLError, match=f"data.pkl: it has no camera for {next(iter(options))}="):
        load(flat(), **options)
