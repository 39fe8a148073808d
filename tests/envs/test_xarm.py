import importlib.util
import sys

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.envs.rendering import Renderer
from lerobot_rl.envs.sim.xarm.expert import lift_action
from lerobot_rl.envs.sim.xarm.model import WORKSPACE
from lerobot_rl.envs.sim.xarm.tasks import XArmLift, XArmPush
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.testing.xarm import IMAGE, RECORDED_CUBES, STATE, replay

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gym_xarm"), reason="gym-xarm is not installed")


@pytest.fixture(scope="module")
def blind():
    return XArmLift(cameras=False)


@pytest.fixture(scope="module")
def seeing():
    with XArmLift() as env:
        yield env


@pytest.fixture
def recorded(real_data, tmp_path):
    return lr.load_dataset(real_data / "xarm_lift_medium/buffer.pkl", root=tmp_path)


def test_it_has_the_observations_and_action_of_the_real_dataset(opengl, recorded):
    assert Spaces.of_env(lr.make_env("xarm_lift", info=False)).schema == Spaces.of_dataset(recorded).schema


def test_the_real_actions_give_the_real_motion_and_rewards(blind, recorded):
    for episode, cube in zip(recorded.episodes(), RECORDED_CUBES, strict=True):
        # A collision makes much of a millimetre, so one replay alone could be lucky or unlucky.
        runs = [replay(blind, episode, np.add(cube, (x, y, 0))) for x in (-0.001, 0.001) for y in (-0.001, 0.001)]
        states, rewards = map(np.array, zip(*runs, strict=True))
        real_states, real_rewards = episode["next"][STATE].numpy(), episode["next", "reward"][:, 0].numpy()
        assert np.linalg.norm(states[..., :3] - real_states[:, :3], axis=-1).mean() < 0.03
        assert np.abs(states[..., 3] - real_states[:, 3]).mean() < 0.1
        assert np.median(np.abs(rewards - real_rewards)[:, :6]) < 0.01
        assert rewards[rewards > 1].mean() == pytest.approx(real_rewards[real_rewards > 1].mean(), abs=0.03)


def test_its_first_frames_look_like_the_real_ones(opengl, seeing, recorded):
    for episode, cube in zip(recorded.episodes(), RECORDED_CUBES, strict=True):
        image = seeing.reset(options={"hand": episode[STATE][0, :3].numpy(), "cube": cube})[0]["image"]
        assert np.abs(image - episode[IMAGE][0].permute(1, 2, 0).numpy().astype(int)).mean() < 1.5


def test_push_gives_the_real_episodes_frame_motion_and_rewards(opengl, real_data):
    recorded = lr.load_dataset(real_data / "xarm_push_2024/xarm_push_medium_image")
    lr.make_agent("bc", lr.make_env("xarm_push"), recorded)  # which checks the spaces and the rate
    episode = recorded.episodes()[0]
    # The data holds neither position. These put the cube and the disc where the first frame shows them.
    start = {"hand": episode[STATE][0, :3].numpy(), "cube": (1.434, 0.368, 0.56625), "goal": (1.607, 0.142, 0.545)}
    with XArmPush() as env:
        image = env.reset(options=start)[0]["image"]
        steps = [env.step(action) for action in episode["action"].numpy()]
    assert np.abs(image - episode[IMAGE][0].permute(1, 2, 0).numpy().astype(int)).mean() < 1
    errors = np.array([step[0]["state"] for step in steps]) - episode["next"][STATE].numpy()
    assert np.linalg.norm(errors[:, :3], axis=1).max() < 0.025
    assert np.abs(errors[:, 3]).max() < 0.05
    assert [step[1] for step in steps] == pytest.approx(episode["next", "reward"][:, 0].tolist(), abs=0.02)


def test_coarse_meshes_look_like_the_whole_ones_and_videos_are_larger(opengl, seeing):
    image = seeing.reset(seed=0)[0]["image"]
    whole = Renderer(seeing.model, width=84, height=84, shadows=False).render(seeing.data, "camera0")
    assert np.abs(image.astype(int) - whole).mean() < 0.7
    frame = seeing.render()
    assert frame.shape == (320, 320, 3)
    assert frame.mean() == pytest.approx(image.mean(), abs=3)


def test_a_seed_gives_the_same_episode_whatever_ran_before(opengl, seeing, blind):
    def play(env, seed):
        env.reset(seed=seed)
        return [env.step(action) for action in np.random.default_rng(0).uniform(-1, 1, (4, 4))][-1]

    first, other, again = play(seeing, 1), play(seeing, 2), play(seeing, 1)
    np.testing.assert_equal(first, again)
    np.testing.assert_equal(first[0]["state"], play(blind, 1)[0]["state"])
    assert not np.array_equal(first[4]["cube_position"], other[4]["cube_position"])


@pytest.mark.parametrize(("name", "positions", "action"), [("xarm_lift", 3, 4), ("xarm_push", 6, 3)])
def test_the_expert_succeeds_and_the_episode_goes_on_to_its_limit(name, positions, action):
    for episode in lr.rollout(lr.make_env(name, cameras=False), lr.make_expert(name), 4, seed=0):
        assert episode["observation", "environment_state"].shape == (25, positions)
        assert episode["action"].shape == (25, action)
        assert episode["next", "success"][[0, -1], 0].tolist() == [False, True]
        assert not episode["next", "terminated"].any()
        assert episode["next", "reward"][-1] > episode["next", "reward"][0]


def test_the_lift_expert_is_continuous():
    generator = np.random.default_rng(0)
    cube = np.array([1.5, 0.2, 0.578])
    for state in generator.uniform([1.44, 0.14, 0.56, 0], [1.56, 0.26, 0.68, 0.85], (500, 4)):
        nudged = state + generator.uniform(-1e-4, 1e-4, 4)
        assert np.abs(lift_action(state, cube) - lift_action(nudged, cube)).max() < 0.05


def test_the_push_goal_is_seen_where_it_is(opengl):
    env = lr.make_env("xarm_push", info=False)
    columns = []
    for x in (1.5, 1.7):
        image = env.reset(options={"goal": (x, 0.3, 0.545)})[IMAGE].int()
        columns.append(torch.nonzero(image[0] - image[1] > 100)[:, 1].float().mean())
    assert columns[0] > columns[1] + 5


def test_the_hand_stops_at_the_edge_of_the_workspace(blind):
    blind.reset(options={"hand": (1.4, 0.3, 0.7)})
    state = [blind.step([0, -1, 0, 0]) for _ in range(10)][-1][0]["state"]
    assert state[1] == pytest.approx(WORKSPACE[0, 1], abs=0.06)


def test_mistakes_are_explained(blind):
    with pytest.raises(ConfigError, match="Did you mean 'hand'"):
        blind.reset(options={"hands": (1, 1, 1)})
    with pytest.raises(ConfigError, match="3 finite numbers"):
        blind.reset(options={"cube": (1, 1)})
    blind.reset()
    with pytest.raises(SchemaError, match="4 finite numbers"):
        blind.step([0, 0, np.nan, 0])
    with pytest.raises(ConfigError, match="image_size"):
        lr.make_env("xarm_lift", image_size=0)


def test_without_the_model_files_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym_xarm", None)
    with pytest.raises(ConfigError, match="pip install --no-deps gym-xarm==0.1.1"):
        lr.make_env("xarm_lift")
