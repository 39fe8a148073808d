"""Episodes are found however they are nested, or the error says how to save them."""

import numpy as np
import pytest

import lerobot_rl as lr
from tests.layouts import flat, outline, report, rows, save, save_hdf5, unpaired


def by_key(episodes, gather=list):
    return {key: gather([episode[key] for episode in episodes]) for key in episodes[0]}


@pytest.mark.parametrize("lengths", [(4, 4), (4, 3), (1, 3)])
@pytest.mark.parametrize("without", [{}, {"rewards": None, "dones": None}])
def test_a_list_of_discrete_actions_for_each_episode_is_split(load, lengths, without):
    dataset = load(by_key([flat(length, actions=np.arange(length), **without) for length in lengths]))
    assert [episode["action"].tolist() for episode in dataset.episodes()] == [list(range(n)) for n in lengths]


@pytest.mark.parametrize("actions", [np.ones((6, 2)), np.ones((6, 1)), np.ones(6), np.arange(6)])
@pytest.mark.parametrize("write", [save, save_hdf5])
def test_arrays_of_episodes_by_steps_are_split(tmp_path, actions, write):
    episodes = [flat(actions=actions, rewards=np.full(6, number), success=number == 1) for number in range(3)]
    dataset = lr.load_dataset(write(tmp_path / "data", by_key(episodes, np.array) | {"seeds": np.arange(9)}))
    assert outline(dataset) == [(6, "truncated"), (6, "terminated"), (6, "truncated")]
    assert dataset[:]["next", "reward"][:, 0].tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert "keys left out: seeds" in report(dataset)


def test_steps_whose_sizes_happen_to_match_are_not_split(load):
    assert outline(load(unpaired(observations=np.zeros((7, 2, 5))))) == [(6, "terminated")]
    table = unpaired(observations=np.zeros((6, 3, 8, 8), "u1"), actions=np.ones((6, 3)), rewards=None, dones=None)
    assert outline(load(table)) == [(5, "truncated")]


@pytest.mark.parametrize("actions", [np.ones((6, 2)), np.arange(6)])
def test_a_trajectory_may_have_one_flag_and_one_id_for_all_its_steps(load, actions):
    def episode(**scalars):
        return scalars | flat(actions=actions, dones=None)

    episodes = [episode(done=True, terminated=n == 0, episode_id=n, intervention=n == 1) for n in range(2)]
    dataset = load(episodes)
    assert outline(dataset) == [(6, "terminated"), (6, "truncated")]
    assert dataset[:]["intervention"][:, 0].tolist() == [False] * 6 + [True] * 6
    assert outline(load(episode(episode_id="a3f", success=np.array(True)))) == [(6, "terminated")]


STEP = np.zeros(2), np.zeros(2), 0.0, np.zeros(2), False


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([STEP] * 3, "tuples or lists of unnamed values.*keys={0: "),
        ([[({"state": np.zeros(2)}, *STEP[1:])] * 3], "tuples or lists of unnamed values"),
        (by_key([flat(dones=rows(3))] * 2, np.array), "'dones' ends an episode at step 3 of row 0.*padded"),
        ({"obs": np.zeros((4, 6, 2)), "actions": np.zeros((4, 6))}, "4 episodes of 6 steps, or 4 steps"),
        ([flat(rewards=3.5)], "'rewards' is not an array .*keys={'rewards': None}"),
    ],
)
def test_structures_that_cannot_be_read_say_what_to_do(load, value, message):
    with pytest.raises(lr.LeRobotRLError, match=f"data.pkl.*{message}"):
        load(value)


def test_a_list_of_paths_is_merged_and_anything_else_is_refused(tmp_path):
    paths = [save(tmp_path / "b.pkl", flat(3)), str(save(tmp_path / "a.pkl", flat(2)))]
    assert [len(episode) for episode in lr.load_dataset(paths).episodes()] == [3, 2]
    for source in ([], None, 3):
        with pytest.raises(lr.LeRobotRLError, match="a path, a list of paths, or data"):
            lr.load_dataset(source)


def test_a_key_mapping_must_match_a_key_of_some_episode(load):
    with pytest.raises(lr.LeRobotRLError, match="data.pkl.*no key 'rewrds'.*Did you mean 'rewards'"):
        load(flat(), keys={"rewrds": None})
    assert len(load([flat(), flat(notes=np.zeros(6))], keys={"notes": None})) == 12
