"""Whatever an env observes reaches the policy, through the network that suits it."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import CatTensors, GymEnv, GymWrapper

import lerobot_rl as lr
from lerobot_rl.agents.networks.frame_layout import FrameLayout
from lerobot_rl.envs.traits import data_spec_of
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.spec.episode import Field
from lerobot_rl.testing.envs import random_play


class Observing(gymnasium.Env):
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, space, **attributes):
        self.observation_space = space
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), 0.0, False, self.time == 5, {}


def frames(shape, dtype=np.uint8):
    return lr.make_env(Observing(spaces.Box(0, 255, shape, dtype)))


def channels_of(agent):
    return next((part.in_channels for part in agent.policy.modules() if isinstance(part, torch.nn.Conv2d)), None)


@pytest.mark.parametrize("kind", ["sac", "flow"])
@pytest.mark.parametrize(
    ("shape", "dtype", "channels"),
    [
        ((9, 32, 40), "u1", 9),
        ((4, 32, 40, 3), "u1", 12),
        ((32, 40), "u1", 1),
        ((32, 40, 1), "u1", 1),
        ((32, 40, 4), "f4", 4),
        ((32, 40), "f4", 1),
        ((10, 7), "f4", None),
    ],
)
def test_frames_of_any_layout_get_a_cnn_and_a_table_of_states_does_not(tmp_path, kind, shape, dtype, channels):
    env = frames(shape, dtype)
    demos = random_play(tmp_path, env, 2)
    agent = lr.make_agent(kind, env, demos, hidden=[8], history=2)
    assert channels_of(agent) == channels
    assert all(value.isfinite() for value in agent.update(agent.view(demos).sample(4)).values())
    assert len(next(lr.rollout(env, agent.policy))) == 5


def test_each_frame_of_a_stack_keeps_its_pixels_in_place():
    stack = torch.rand(2, 4, 32, 40, 3)
    layout = FrameLayout.of(Field((4, 32, 40, 3), np.dtype("f4")))
    assert torch.equal(layout(stack)[1, 2 * 3 + 1], stack[1, 2, :, :, 1])


def test_an_agent_that_was_saved_with_flat_frames_still_loads(tmp_path):
    agent = lr.make_agent("sac", frames((9, 32, 32)), hidden=[8], flatten=True)
    record = json.loads((path := lr.save_agent(agent, tmp_path / "agent") / "checkpoint.json").read_text())
    del record["agent"]["flatten"]
    path.write_text(json.dumps(record))
    assert channels_of(lr.load_agent(path.parent)) is None


VECTOR = spaces.Box(-1, 1, (3,))


@pytest.mark.parametrize("space", [spaces.Text(9), spaces.Sequence(VECTOR), spaces.Graph(VECTOR, None)], ids=type)
def test_an_observation_without_a_fixed_shape_is_refused(space):
    with pytest.raises(ConfigError, match="'extra.inner' is a"):
        lr.make_env(Observing(spaces.Dict(state=VECTOR, extra=spaces.Dict(inner=space))))


def test_a_stock_envs_goal_is_not_overlooked():
    env = GymWrapper(Observing(spaces.Dict(observation=VECTOR, goal=VECTOR)))
    with pytest.raises(ConfigError, match="'goal' is outside its 'observation'"):
        lr.make_agent("sac", env)
    joined = env.append_transform(CatTensors(["observation", "goal"], "observation"))
    assert lr.make_agent("sac", joined).spaces.observations[("observation",)].shape == (6,)


@pytest.mark.parametrize("says", [{"dt": 0.1}, {"metadata": {"render_fps": 10}}])
@pytest.mark.parametrize("transform", [None, lambda batch: batch])
def test_a_gymnasium_envs_own_rate_is_kept_and_checked_under_any_transform(says, transform):
    replay = lr.ExperienceReplay(None, 100, transform=transform)
    replay.extend(next(lr.rollout(lr.make_env(Observing(VECTOR, **says)))))
    assert replay.metadata["fps"] == 10
    faster = lr.make_env(Observing(VECTOR, dt=0.02))
    for attempt in (lambda: replay.extend(next(lr.rollout(faster))), lambda: lr.make_agent("bc", faster, replay)):
        with pytest.raises(SchemaError, match="the rate is"):
            attempt()


@pytest.mark.parametrize("kind", ["bc", "flow", "residual"])
def test_a_policy_that_has_played_under_inference_mode_plays_outside_it(kind):
    env = lr.make_env(Observing(VECTOR))
    agent = lr.make_agent("flow" if kind == "flow" else "bc", env, chunk=4, hidden=[8])
    if kind == "residual":
        agent = lr.make_agent("residual", env, random_play(None, env, 2), init_from=agent)
    with torch.inference_mode():
        env.rollout(3, agent.policy)
    assert len(next(lr.rollout(env, agent.policy))) == 5


def test_the_rate_follows_what_repeats_an_action():
    class Slower(gymnasium.Wrapper):
        dt = 0.5

    skipping = lr.make_env("Pendulum-v1", wrap=lambda env: gymnasium.wrappers.MaxAndSkipObservation(env, 4))
    envs = (
        lr.make_env("Pendulum-v1"),
        skipping,
        lr.make_env("Pendulum-v1", wrap=Slower),
        GymEnv("Pendulum-v1", frame_skip=2),
    )
    assert [data_spec_of(env).fps for env in envs] == [20, 5, 2, 10]
