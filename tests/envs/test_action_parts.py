"""Dict and Tuple actions are one vector, the same in an env and in its datasets."""

import functools
import json
import pickle

import gymnasium
import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from torchrl.envs import GymWrapper

import lerobot_rl as lr
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError, DatasetError, SchemaError
from lerobot_rl.spec.data_spec import DataSpec

STEPS = 6
ARM = spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict(
    [
        ("mode", spaces.Discrete(3, start=-1)),
        ("Joint10", spaces.Box(0, 0.1, (), np.float64)),
        ("joint2", spaces.Tuple([spaces.MultiBinary(2), spaces.Dict(z=ARM, a=spaces.MultiDiscrete([2, 5]))])),
        ("grid", spaces.Box(0, 9, (4, 2), np.uint8)),
    ]
)
pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")  # a vector env gives a 0-d Box as a scalar
SPACES = {
    "mixed": MIXED,
    "scalars": spaces.Dict([("y", spaces.Box(-1, 1, ())), ("x", spaces.Discrete(4))]),
    "tuple": spaces.Tuple([ARM, spaces.Discrete(3)]),
    "equal tuple": spaces.Tuple([ARM, ARM]),
    "long tuple": spaces.Tuple([ARM] * 11),
    "dict in a tuple": spaces.Tuple([spaces.Dict(b=ARM, a=spaces.Discrete(2)), ARM]),
}


class Echo(gymnasium.Env):
    """It checks each action, and shows it in the next observation."""

    def __init__(self, space):
        self.action_space = space
        self.observation_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(space) + 1,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        self.last = action
        seen = np.append(spaces.flatten(self.action_space, action), self.steps).astype(np.float32)
        return seen, 0.5, self.steps == STEPS, False, {}


def play(space):
    env = Echo(space)
    space.seed(0)
    actions = [space.sample() for _ in range(STEPS)]
    observations = np.array([env.reset()[0], *(env.step(action)[0] for action in actions)])
    ends = np.arange(STEPS) == STEPS - 1
    return {"observations": observations, "actions": actions, "rewards": np.full(STEPS, 0.5), "terminations": ends}


def by_part(episode, space):
    return episode | {"actions": concatenate(space, episode["actions"], create_empty_array(space, STEPS))}


def as_steps(episode):
    names = ("observations", "actions", "rewards", "terminations")
    steps = [{name: episode[name][step] for name in names} for step in range(STEPS)]
    return [step | {"next_observations": seen} for step, seen in zip(steps, episode["observations"][1:], strict=True)]


def as_dicts(value, position):
    if isinstance(value, tuple):
        value = {position.format(place): part for place, part in enumerate(value)}
    return {key: as_dicts(value[key], position) for key in reversed(value)} if isinstance(value, dict) else value


def write_group(group, entries):
    for name, value in entries.items():
        if isinstance(value, dict):
            write_group(group.create_group(name, track_order=True), value)
        else:
            group[name] = value


def minari_hdf5(episode, space, folder):
    with h5py.File(folder / "main_data.hdf5", "w") as file:
        write_group(file, {"episode_0": as_dicts(by_part(episode, space), "_index_{}")})
    return folder / "main_data.hdf5"


def as_arrow(value):
    if isinstance(value, dict):
        return pyarrow.StructArray.from_arrays(list(map(as_arrow, value.values())), list(value))
    padded = np.resize(value, (STEPS + 1, *value.shape[1:]))
    return pyarrow.array(padded if padded.ndim == 1 else padded.reshape(STEPS + 1, -1).tolist())


def minari_arrow(episode, space, folder):
    (folder / "data/0").mkdir(parents=True)
    (folder / "data/metadata.json").write_text("{}")
    columns = {name: as_arrow(value) for name, value in as_dicts(by_part(episode, space), "{}").items()}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "data/0/part-0.parquet")
    return folder / "data"


def pickled(value, folder):
    (folder / "data.pkl").write_bytes(pickle.dumps(value))
    return folder / "data.pkl"


def as_json(episode, space, folder):
    (folder / "data.json").write_text(json.dumps(as_steps(episode), default=lambda value: value.tolist()))
    return folder / "data.json"


LAYOUTS = {
    "a list of actions": lambda episode, space, folder: episode,
    "a column for each part": lambda episode, space, folder: by_part(episode, space),
    "steps": lambda episode, space, folder: pickled(as_steps(episode), folder),
    "episodes": lambda episode, space, folder: pickled([episode] * 33, folder),
    "episodes by part": lambda episode, space, folder: pickled([by_part(episode, space)] * 33, folder),
    "episodes by key": lambda episode, space, folder: {name: [value] * 3 for name, value in episode.items()},
    "no rewards": lambda episode, space, folder: {name: episode[name] for name in ("observations", "actions")},
    "Minari's HDF5": minari_hdf5,
    "Minari's Arrow": minari_arrow,
    "JSON": as_json,
}


def replaying(actions):
    def policy(step):
        return step.set("action", actions[step["step_count"].squeeze(-1).clamp(max=STEPS - 1)])

    return policy


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SPACES)
def test_a_datasets_actions_do_in_its_env_what_they_did_then(name, layout, tmp_path):
    space = SPACES[name]
    episode = play(space)
    (tmp_path / "source").mkdir()
    source = LAYOUTS[layout](episode, space, tmp_path / "source")
    if layout == "JSON" and name in ("equal tuple", "long tuple"):
        dataset = lr.load_dataset(source, tmp_path / "cache", chunks=False)  # lists of equal lists are a matrix
    else:
        dataset = lr.load_dataset(source, tmp_path / "cache")
        env_names = lr.make_env(Echo(space)).data_spec.names["action"]
        assert Spaces.of_dataset(dataset).data_spec.names["action"] == env_names
    (played,) = lr.rollout(lr.make_env(Echo(space)), replaying(dataset[:STEPS]["action"]), num_episodes=1)
    np.testing.assert_allclose(played["next", "observation", "state"], episode["observations"][1:], atol=1e-6)


def test_parts_are_in_the_order_of_their_names_and_keep_their_bounds():
    env = lr.make_env(Echo(MIXED))
    tuple_names = ["0.0", "0.1", "1.a.0", "1.a.1", "1.z.0", "1.z.1"]
    grid = [f"grid.{index}" for index in range(8)]
    assert env.data_spec.names["action"] == [*grid, *(f"joint2.{name}" for name in tuple_names), "joint10", "mode"]
    assert env.action_spec.low.tolist() == [0] * 12 + [-1, -1, 0, -1]
    assert env.action_spec.high.tolist() == pytest.approx([9] * 8 + [1, 1, 1, 4, 1, 1, 0.1, 1])


def test_whole_numbers_are_rounded_and_every_part_stays_in_its_space():
    inner = Echo(spaces.Dict(a=spaces.Discrete(3, start=4), b=spaces.Box(0, np.inf, (1,)), c=ARM))
    env = lr.make_env(inner)
    env.step(env.reset().set("action", torch.tensor([4.6, -3, 0.25, 7])))
    assert (inner.last["a"], inner.last["b"].tolist(), inner.last["c"].tolist()) == (5, [0], [0.25, 1])


BATCHES = {
    "num_envs": lambda make: lr.make_env(make, num_envs=2),
    "sync": lambda make: lr.make_env(SyncVectorEnv([make] * 2)),
    "wrapped": lambda make: lr.make_env(gymnasium.vector.VectorWrapper(SyncVectorEnv([make] * 2))),
    "async": lambda make: lr.make_env(AsyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)),
}


@pytest.mark.parametrize("batch", BATCHES)
def test_a_batch_records_vectors_that_replay_in_one_env(batch, tmp_path):
    env = BATCHES[batch](functools.partial(Echo, MIXED))
    single = lr.make_env(Echo(MIXED))
    replay = lr.ExperienceReplay(tmp_path, capacity=100)
    lr.eval_policy(env, None, num_episodes=2, replay=replay)
    env.close()
    assert Spaces.of_dataset(replay).data_spec.names == single.data_spec.names
    for recorded in (replay[:STEPS], replay[STEPS:]):
        (played,) = lr.rollout(single, replaying(recorded["action"]), num_episodes=1)
        assert torch.equal(played["next", "observation", "state"], recorded["next", "observation", "state"])


def test_a_lone_choice_stays_a_choice_as_in_its_dataset(tmp_path):
    space = spaces.Dict(move=spaces.Discrete(3))
    dataset = lr.load_dataset(play(space), tmp_path)
    env = lr.make_env(Echo(space))
    assert Spaces.of_env(env).choices == 3
    (played,) = lr.rollout(env, replaying(dataset[:]["action"]), num_episodes=1)
    assert torch.equal(played["next", "observation", "state"], dataset[:]["next", "observation", "state"])


class Corrected(Echo):
    correction = {"b": np.array([0.5, 0.25]), "a": 2}  # noqa: RUF012

    def step(self, action):
        return *super().step(action)[:4], {"intervene_action": self.correction} if self.steps == 2 else {}


def test_an_intervention_in_parts_is_stored_as_the_vector():
    inner = Corrected(spaces.Dict(b=ARM, a=spaces.Discrete(3)))
    (episode,) = lr.rollout(lr.make_env(inner), replaying(torch.zeros(STEPS, 3)), num_episodes=1)
    assert episode["action"][:3].tolist() == [[0, 0, 0], [2, 0.5, 0.25], [0, 0, 0]]
    inner.correction = {"a": 2}
    with pytest.raises(SchemaError, match="lacks 'b'"):
        list(lr.rollout(lr.make_env(inner), None, num_episodes=1))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(arm=ARM, say=spaces.Text(4)), "'say' is a Text"),
        (spaces.Dict(leftArm=ARM, left_arm=ARM), "one name"),
        (spaces.Dict(), "no value"),
        (spaces.Tuple([ARM, spaces.Discrete(1 << 30)]), "'1' has choices beyond"),
    ],
)
def test_what_is_no_vector_is_refused(space, message):
    env = Echo(ARM)
    env.action_space = space
    with pytest.raises(ConfigError, match=message):
        lr.make_env(env)


def test_a_dataset_joined_in_another_order_does_not_fit_its_env(tmp_path):
    space = spaces.Dict(arm=ARM, base=ARM)
    dataset = lr.load_dataset(play(space), tmp_path, keys={"actions.base": "action", "actions.arm": "action"})
    with pytest.raises(SchemaError, match=r"order of 'action' is \[(arm|base)\.0"):
        lr.make_agent("bc", env=lr.make_env(Echo(space)), dataset=dataset)


@pytest.mark.parametrize(
    ("theirs", "fits"),
    [
        (["x", "y", "gripper"], True),
        (["arm_0", "arm_1", "gripper"], True),
        (["gripper", "x", "y"], False),
        (["arm_1", "arm_0", "gripper"], False),
        (["base.0", "base.1", "gripper"], False),
    ],
)
def test_the_names_of_parts_conflict_only_with_what_contradicts_them(theirs, fits):
    ours = DataSpec(names={"action": ["arm.0", "arm.1", "gripper"]})
    assert (ours.conflict(DataSpec(names={"action": theirs}), ("a", "b")) is None) == fits


def test_chunks_of_parts_load_by_their_first(tmp_path):
    rows = np.arange(STEPS)[:, None] + np.arange(4.0)
    actions = {"arm": np.stack([rows, -rows], -1), "gripper": rows / 8}
    episode = {"observations": np.ones((STEPS + 1, 9)).cumsum(0), "actions": actions, "rewards": np.ones(STEPS)}
    assert lr.load_dataset(episode, tmp_path)[:]["action"].tolist() == [[t, -t, t / 8] for t in range(STEPS)]


def test_a_tuple_of_steps_is_not_an_action_in_parts(tmp_path):
    episode = play(ARM)
    dataset = lr.load_dataset(episode | {"actions": tuple(episode["actions"])}, tmp_path)
    np.testing.assert_array_equal(dataset[:]["action"], episode["actions"])


def test_a_step_that_lacks_a_part_is_refused(tmp_path):
    episode = play(SPACES["tuple"])
    episode["actions"][3] = episode["actions"][3][:1]
    with pytest.raises(DatasetError, match=r"'actions.1' is missing at step 3"):
        lr.load_dataset(episode, tmp_path)


def test_a_stock_env_with_a_dict_action_is_sent_to_make_env():
    with pytest.raises(ConfigError, match="make_env, which joins"):
        Spaces.of_env(GymWrapper(Echo(spaces.Dict(arm=ARM, base=ARM))))


def test_a_matrix_beside_a_number_is_no_episode_of_its_own(tmp_path):
    action = {"grid": np.ones((4, 2)), "mode": 2}
    steps = [{"obs": np.full(4, step), "action": action, "reward": 0.5, "done": step == 5} for step in range(STEPS)]
    assert lr.load_dataset(steps, tmp_path)[:]["action"].tolist() == [[1] * 8 + [2]] * STEPS


def test_a_matrix_that_is_the_only_part_is_not_guessed_to_be_a_chunk(tmp_path):
    episode = play(spaces.Dict(grid=spaces.Box(0, 1, (4, 2))))
    with pytest.raises(DatasetError, match="chunks=False"):
        lr.load_dataset(episode, tmp_path)


def test_a_tables_struct_is_a_dict_whatever_the_order_of_its_fields(tmp_path):
    columns = {"observation": [[0.0], [1.0]], "action": [{"y": 1.0, "x": 2}] * 2, "done": [False, True]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "data.parquet")
    assert lr.load_dataset(tmp_path / "data.parquet", tmp_path / "cache")[:]["action"].tolist() == [[2, 1]] * 2
