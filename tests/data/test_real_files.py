"""Files from other projects give their known answers."""

import pytest

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same


def outline(dataset):
    return [(len(episode), bool(episode["next", "terminated"][-1])) for episode in dataset.episodes()]


def returns(dataset):
    return [episode["next", "reward"].sum().item() for episode in dataset.episodes()]


def test_hopper_trajectories(real_data):
    dataset = lr.load_dataset(real_data / "hopper/expert_data_Hopper-v4.pkl")
    assert outline(dataset) == [(1000, False)] * 2
    assert returns(dataset) == pytest.approx([3717.16, 3717.87], abs=0.01)
    actions = dataset[:]["action"]
    assert (actions.min(), actions.max()) == pytest.approx((-5.1, 3.9), abs=0.05)


def test_the_xarm_episodes_are_the_same_in_both_layouts(real_data):
    pickled = lr.SimxarmExperienceReplay("xarm_lift_medium", root=real_data)
    assert outline(pickled) == [(24, False)] * 2
    assert returns(pickled) == pytest.approx([9.731, 23.740], abs=0.001)
    assert_same(lr.load_dataset(real_data / "xarm_lift_2024/data_dict.pth")[:], pickled[:])


def test_d4rl_style_hdf5(real_data):
    dataset = lr.load_dataset(real_data / "d4rl_style/dataset_expert_1000.hdf5")
    assert outline(dataset) == [(501, True), (499, False)]
    assert sum(returns(dataset)) == pytest.approx(13.322, abs=0.001)


def test_a_partial_lerobot_folder(real_data):
    folder = real_data / "lerobot_v21_partial"
    with pytest.raises(lr.LeRobotRLError, match="episodes 0–28, 31–99 are missing.*29–30 are here; partial=True"):
        lr.load_dataset(folder)
    dataset = lr.load_dataset(folder, partial=True, resize=[48, 64])
    assert outline(dataset) == [(220, False), (276, False)]  # the last of 221 and 277 frames is a final observation
    assert not dataset.has_rewards
    assert dataset.metadata["fps"] == 30
    one = lr.load_dataset(folder, episodes=[30], resize=[48, 64])
    assert_same(one.episodes()[0].exclude("episode"), dataset.episodes()[1].exclude("episode"))
    assert one[:]["observation", "cam_high"].float().std() > 20


def test_diffusion_policys_push_t(real_data):
    dataset = lr.load_dataset(real_data / "pusht", cameras=[], ends="terminated")
    assert (dataset.num_episodes, len(dataset), dataset.has_rewards) == (206, 25_650, False)
    frames = lr.load_dataset(real_data / "pusht", episodes=[0])[:]["observation", "image"]
    assert frames.shape == (160, 3, 96, 96)
    assert frames.max() == 255 > frames.float().mean() > 200


@pytest.mark.parametrize("name", ["final.npz", "final.pkl"])
def test_imitations_pendulum(real_data, name):
    dataset = lr.load_dataset(real_data / "imitation" / name)
    assert outline(dataset) == [(200, False)] * 56
    assert sum(returns(dataset)) == pytest.approx(-10_606.43, abs=0.01)


def test_lerobot_1s_xarm_push_is_the_same_with_video_and_with_images(real_data):
    video, images = (lr.load_dataset(real_data / f"xarm_push_2024/xarm_push_medium{end}") for end in ("", "_image"))
    for dataset in (video, images):
        assert outline(dataset) == [(24, False)]  # the last of 25 rows is a final observation
        last_reward = dataset.labels(0).per_episode["last_reward"].item()
        assert returns(dataset)[0] + last_reward == pytest.approx(-22.14, abs=0.005)
        assert set(dataset[0]["observation"].keys()) == {"image", "state"}
    assert (video[:]["observation", "image"].float() - images[:]["observation", "image"]).abs().mean() < 3


def test_rlkits_pen(real_data):
    dataset = lr.load_dataset(real_data / "adroit_pen/pen2_sparse.npy")
    assert outline(dataset) == [(199, False)] * 25
    assert sum(returns(dataset)) == -2527
