"""Spaces, `info` entries and failures that other people's Gymnasium envs bring."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from torchrl.envs import check_env_specs

import lerobot_rl as lr
from lerobot_rl.errors import ConfigError

VECTOR = spaces.Box(-1, 1, (1,))


class Fixed(gymnasium.Env):
    """Always sees the same, reports `report(step)`, and keeps its last action."""

    def __init__(self, space=VECTOR, seen=0, action_space=VECTOR, report=lambda step: {}):
        self.observation_space, self.action_space = space, action_space
        self.seen, self.report = np.full(space.shape, seen, space.dtype), report

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.seen, self.report(0)

    def step(self, action):
        assert self.action_space.contains(action)
        self.time, self.action = self.time + 1, action
        return self.seen, 0.0, self.time == 3, False, self.report(self.time)


def seeing(name, space, seen=0):
    """An env whose observation has this one entry."""
    env = Fixed(space, seen)
    env.observation_space, env.seen = spaces.Dict({name: space}), {name: env.seen}
    return env


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-1, 1, "f4"), (0, 1, "f4"), (0, 255, "f8"), (-0.5, 0.5, "f2"), (2, 12, "f4"), (0, 65535, "u2")],
)
def test_images_are_scaled_from_their_bounds(low, high, dtype):
    shades = [low, low + (high - low) / 5, high]
    env = lr.make_env(seeing("pixels", spaces.Box(low, high, (4, 5, 3), np.dtype(dtype)), shades))
    assert env.reset()["observation", "image"][:, 0, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("high", [np.inf, np.finfo("f4").max])
def test_a_float_image_without_bounds_is_refused(high):
    with pytest.raises(ConfigError, match="'image' is a float image .* without bounds.* low and high"):
        lr.make_env(seeing("image", spaces.Box(0, high, (4, 5, 3))))


@pytest.mark.parametrize(
    ("name", "space", "ours", "shape"),
    [
        ("pointmap", spaces.Box(0, 2, (16, 16, 3)), "pointmap", (16, 16, 3)),
        ("tactile", spaces.Box(0, 1, (16, 16, 3)), "tactile", (16, 16, 3)),
        ("wrist", spaces.Box(-np.inf, np.inf, (16, 16, 3)), "wrist", (16, 16, 3)),
        (None, spaces.Box(0, 1, (2, 21, 3)), "state", (126,)),
        (None, spaces.Box(-1, 1, (5, 5)), "state", (25,)),
        (None, spaces.Box(-1, 1, (16, 16, 3)), "map", (16, 16, 3)),
    ],
)
def test_numbers_in_a_pictures_shape_are_kept_and_named_as_a_file_of_them_is(name, space, ours, shape):
    seen = np.random.default_rng(0).random(space.shape, np.float32)
    observation = lr.make_env(seeing(name, space, seen) if name else Fixed(space, seen)).reset()["observation"]
    assert np.array_equal(observation[ours], seen.reshape(shape))
    values = np.stack([seen - (name == "wrist")] * 3)
    stored = lr.load_dataset({"obs": {name: values} if name else values, "action": np.ones((2, 1))})[0]["observation"]
    assert np.array_equal(stored[ours], values[0].reshape(shape))


@pytest.mark.parametrize(("name", "high", "ours"), [(None, 1, "image"), (None, 255, "image"), ("front", 1, "front")])
def test_bounds_of_a_pictures_scale_make_a_picture(name, high, ours):
    space = spaces.Box(0, high, (16, 16, 3))
    env = lr.make_env(seeing(name, space, high / 5) if name else Fixed(space, high / 5))
    assert env.reset()["observation", ours].unique().tolist() == [51]


@pytest.mark.parametrize("num_envs", [None, 2])
def test_nested_and_listed_info_is_carried(num_envs):
    def report(step):
        arm = {"force": [step / 2 or 0, 1], "hand": {7: step, "name": "left"}}
        return {"arm": arm, "ragged": [[1], [1, 2]], "none": [], "contacts": [1] * (step or 1), "flags": (True, False)}

    env = lr.make_env(Fixed, report=report, num_envs=num_envs)
    check_env_specs(env)
    info = next(lr.rollout(env))["next", "info"]
    assert set(info.keys(True, True)) == {("arm", "force"), ("arm", "hand", "7"), "contacts", "flags"}
    assert info["arm", "force"].tolist() == [[0.5, 1], [1, 1], [1.5, 1]]
    assert info["arm", "hand", "7"].tolist() == [1, 2, 3]
    assert info["contacts"].tolist() == [[1], [0], [0]]


def test_an_info_entry_that_becomes_a_dict_is_carried_as_one():
    env = lr.make_env(Fixed(report=lambda step: {"cost": {"force": step} if step else 0}))
    assert next(lr.rollout(env))["next", "info", "cost", "force"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("kind", [np.array, list])
def test_an_array_of_successes_counts_when_all_are_true(kind):
    env = lr.make_env(Fixed(report=lambda step: {"success": kind([step > 1, step > 2])}))
    assert next(lr.rollout(env))["next", "success"][:, 0].tolist() == [False, False, True]


@pytest.mark.parametrize(("low", "dtype", "taken"), [(-3, "i8", [1, -2, 2, 3]), (0, "u1", [1, 0, 2, 3])])
def test_integer_actions_are_rounded_and_kept_in_bounds(low, dtype, taken):
    task = Fixed(action_space=spaces.Box(low, 3, (2, 2), np.dtype(dtype)))
    env = lr.make_env(task)
    check_env_specs(env)
    env.step(env.reset().set("action", torch.tensor([0.9, -1.6, 2.4, 300])))
    assert task.action.ravel().tolist() == taken


@pytest.mark.parametrize("error", [KeyError("7x7"), ValueError("7x7"), AssertionError("7x7")], ids=repr)
@pytest.mark.parametrize("registered", [False, True])
def test_a_constructors_refusal_is_a_config_error(monkeypatch, error, registered):
    def picky(**options):
        raise error

    monkeypatch.setitem(gymnasium.registry, "Picky-v0", EnvSpec("Picky-v0", picky))
    with pytest.raises(ConfigError, match=f"(?i)picky.*{type(error).__name__}.*'size': '7x7'"):
        lr.make_env("Picky-v0" if registered else picky, size="7x7")


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: lambda: env], ids=["itself", "from a function"])
def test_a_vector_env_is_a_batch_and_takes_nothing_that_is_for_single_envs(wrap):
    vector = gymnasium.make_vec("CartPole-v1", 3)
    assert lr.make_env(wrap(vector)).batch_size == (3,)
    for options in ({"num_envs": 2}, {"fps": 10}, {"teleop": "scripted"}):
        with pytest.raises(ConfigError, match="batch|single envs"):
            lr.make_env(wrap(vector), **options)


def test_what_is_not_an_env_is_refused():
    with pytest.raises(ConfigError, match="Expected a Gymnasium env.* not NoneType"):
        lr.make_env(lambda: None)


def test_the_largest_float_is_no_bound_and_a_lone_bound_is_kept():
    huge = np.finfo("f4").max
    env = lr.make_env(Fixed(action_space=spaces.Box(-huge, huge, (2,))))
    assert next(lr.rollout(env, seed=0))["action"].abs().max() < 10
    env = lr.make_env(Fixed(action_space=spaces.Box(0, np.inf, (1,))))
    next(lr.rollout(env, lambda step: step.set("action", -torch.ones(1))))
    assert env.gymnasium_env.action == 0


def test_an_env_that_asserts_its_render_modes_is_made_without_one(monkeypatch):
    def make(render_mode=None):
        assert render_mode is None
        return Fixed()

    monkeypatch.setitem(gymnasium.registry, "Strict-v0", EnvSpec("Strict-v0", make, disable_env_checker=True))
    assert len(next(lr.rollout(lr.make_env("Strict-v0")))) == 3


def test_a_termination_at_the_time_limit_stays_one_when_takeovers_are_reported():
    env = gymnasium.wrappers.TimeLimit(Fixed(report=lambda step: {"is_intervention": False}), 3)
    assert next(lr.rollout(lr.make_env(env)))["next", "terminated"][-1]


def test_nested_tuples_are_refused_with_the_way_out():
    env = Fixed()
    env.observation_space = spaces.Tuple([spaces.Tuple([VECTOR, VECTOR]), VECTOR])
    with pytest.raises(ConfigError, match="FlattenObservation"):
        lr.make_env(env)
