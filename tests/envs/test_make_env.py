import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import EnvBase, ObservationNorm, check_env_specs

import lerobot_rl as lr
from lerobot_rl.testing.envs import Countdown, countdown, scripted

STATE = ("observation", "state")


@pytest.mark.parametrize(
    "name", ["so101_lift", "Pendulum-v1", "CartPole-v1", "Hopper-v4", "FrozenLake-v1", "Blackjack-v1"]
)
def test_any_id_gives_an_env_whose_episodes_can_be_stored(tmp_path, name):
    env = lr.make_env(name)
    assert isinstance(env, EnvBase)
    check_env_specs(env)
    replay = lr.ExperienceReplay(tmp_path, capacity=100)
    replay.extend(next(lr.rollout(env, max_steps=5)))
    assert replay.schema[STATE].dtype == np.float32
    assert replay.num_episodes == 1


def test_it_steps_exactly_as_gymnasium_does():
    episode = next(lr.rollout(lr.make_env("Pendulum-v1"), seed=5))
    reference = gymnasium.make("Pendulum-v1")
    assert np.array_equal(reference.reset(seed=5)[0], episode[STATE][0])
    for step in episode:
        observation, reward, *_ = reference.step(step["action"].numpy())
        assert np.array_equal(observation, step["next"][STATE])
        assert step["next", "reward"] == np.float32(reward)
    assert (len(episode), episode["next", "truncated"][-1], episode["next", "terminated"].any()) == (200, True, False)


def test_dict_observations_get_the_names_and_layout_of_datasets():
    class Nested(Countdown):
        observation_space = spaces.Dict(
            agent_pos=Countdown.observation_space,
            pixels=spaces.Dict(top=spaces.Box(0, 255, (4, 6, 3), np.uint8), side=spaces.Box(0, 1, (3, 4, 6))),
        )

        def reset(self, **options):
            pixels = {"top": np.arange(72, dtype="u1").reshape(4, 6, 3), "side": np.full((3, 4, 6), 0.2, "f4")}
            return {"agent_pos": super().reset(**options)[0], "pixels": pixels}, {}

    seen = lr.make_env(Nested, info=False).reset()["observation"]
    assert set(seen.keys()) == {"state", "top", "side"}
    assert torch.equal(seen["top"], torch.arange(72, dtype=torch.uint8).reshape(4, 6, 3).permute(2, 0, 1))
    assert torch.equal(seen["side"], torch.full((3, 4, 6), 51, dtype=torch.uint8))


@pytest.mark.parametrize("num_envs", [None, 2])
def test_info_and_step_count_are_carried_through(num_envs):
    episode = next(lr.rollout(countdown(num_envs=num_envs), scripted, seed=0))
    assert torch.equal(episode["next", "info", "effort"], episode["action"][:, 0])
    assert episode["step_count"][:, 0].tolist() == list(range(len(episode)))


def test_without_info_nothing_moves_until_asked():
    assert countdown(info=False).gymnasium_env.resets == 0


@pytest.mark.parametrize("keys", [[STATE], [STATE, ("next", *STATE)]])
def test_one_transform_serves_a_dataset_and_an_env(tmp_path, keys):
    replay = lr.ExperienceReplay(tmp_path, capacity=100)
    replay.extend(next(lr.rollout(countdown(), scripted, seed=3)))
    statistics = replay.statistics()[STATE]
    transform = ObservationNorm(statistics["mean"], statistics["std"] + 1, in_keys=keys, standard_normal=True)
    dataset, env = lr.load_dataset(tmp_path, transform=transform), countdown(transform=transform)
    live = next(lr.rollout(env, seed=3))
    assert live[STATE].mean(0).abs().max() < 1e-6
    for key in (STATE, ("next", *STATE)):
        torch.testing.assert_close(dataset[:][key], live[key])


@pytest.mark.parametrize(("options", "size"), [({}, 256), ({"width": 480, "height": 480}, 480)])
def test_a_mujoco_video_is_small_unless_its_size_is_given(options, size):
    env = lr.make_env("Hopper-v4", **options)
    env.reset()
    assert env.render().shape == (size, size, 3)


def test_closing_one_mujoco_env_does_not_blank_another():
    first, second = lr.make_env("Hopper-v4", width=32, height=32), lr.make_env("Hopper-v4", width=32, height=32)
    first.reset(), second.reset()
    second.render()
    before = first.render()
    second.close()
    assert before.std() > 5
    assert np.array_equal(first.render(), before)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Hoper-v4", {}, "Did you mean: `Hopper`"),
        ("so101_lift", {"camera": True}, "Did you mean 'cameras'"),
        ("Pendulum-v1", {"gravity": 1}, "unexpected keyword argument 'gravity'"),
    ],
)
def test_mistakes_are_explained(name, options, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.make_env(name, **options)


def test_options_for_an_env_that_is_made_already_are_refused():
    with pytest.raises(lr.LeRobotRLError, match="cannot be given max_episode_steps, num_env"):
        lr.make_env(gymnasium.make("Pendulum-v1"), max_episode_steps=5, num_env=4)


@pytest.mark.parametrize("name", ["PushT-v0", "gym_pusht/PushT-v0"])
def test_an_unknown_id_says_how_to_name_its_package(name):
    with pytest.raises(lr.LeRobotRLError, match=f"package:{name}"):
        lr.make_env(name)
