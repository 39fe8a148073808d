"""Where episodes end and why, in files whose flags do not simply say so."""

import numpy as np
import pytest

import lerobot_rl as lr
from tests.layouts import flat, outline, report, rows, save, save_hdf5, unpaired

HALVES = np.arange(6) // 3
TERMINAL, LIMIT, SHORTENED = (3, "terminated"), (3, "truncated"), (2, "truncated")
INSIDE = "end flags before an episode's last step, ignored"
CARRIED = "dropped last steps that carried a reward or success"


def jumping(*after, length=6, **changes):
    """The observations jump after these rows, as they do at a reset."""
    table = flat(length, **changes)
    table["next_observations"][list(after)] += 0.5
    return table


@pytest.mark.parametrize(
    "table",
    [
        unpaired(episode_index=HALVES),
        unpaired(frame_id=np.arange(6) % 3),
        unpaired(is_first=rows(0, 3)),
        jumping(2),
    ],
)
@pytest.mark.parametrize("flagged", [(1, 2, 4, 5), (0, 2, 3, 5)], ids=["runs", "apart"])
def test_flags_inside_definite_episodes_do_not_split_them(load, table, flagged):
    dataset = load(table | {"dones": rows(*flagged)}, ends="terminated")
    assert outline(dataset) == [TERMINAL, TERMINAL]
    assert f"{INSIDE}: 2" in report(dataset)


def test_episodes_that_the_source_numbers_stay_whole_even_when_merged(tmp_path):
    path = save_hdf5(tmp_path / "demos.hdf5", {"data": {"demo_0": unpaired(dones=rows(1, 2, 5))}})
    assert outline(lr.load_dataset(path)) == [(6, "terminated")]
    lr.convert([path, path], tmp_path / "merged", ends="terminated")
    assert outline(lr.load_dataset(tmp_path / "merged")) == [(6, "terminated")] * 2


def test_terminals_still_split_where_the_next_observation_is_the_reset(load):
    """As in D4RL's qlearning_dataset, where only the time limits show as jumps."""
    table = jumping(5, length=9, dones=None, terminals=rows(1, length=9))
    assert outline(load(table)) == [(2, "terminated"), (4, "truncated"), LIMIT]


def test_many_one_step_episodes_name_the_flag_to_drop(load):
    flags = {"terminals": rows(*range(5, 17), length=40), "timeouts": rows(19, 39, length=40)}
    table = unpaired(40, dones=None, **flags)
    assert "keys={'terminals': None}" in report(load(table))
    assert outline(load(table, keys={"terminals": None})) == [(19, "truncated")] * 2
    assert "keys=" not in report(load(unpaired(dones=rows(0, 5))))


def test_a_success_flag_that_is_never_set_leaves_the_lengths_to_decide(load):
    assert outline(load(flat(dones=rows(1, 5), success=rows()))) == [(2, "terminated"), (4, "terminated")]
    assert outline(load(flat(dones=rows(2, 5), success=rows()))) == [LIMIT, LIMIT]


def test_one_success_anywhere_makes_the_other_ends_time_limits(load):
    episodes = [flat(2, success=rows(length=2)), flat(3, success=rows(2, length=3))]
    assert outline(load(episodes)) == [(2, "truncated"), TERMINAL]


def test_end_flags_that_are_never_set_leave_success_to_decide(load):
    assert outline(load(unpaired(dones=rows(), episode=HALVES, success=rows(5)))) == [SHORTENED, TERMINAL]
    episodes = [flat(3, dones=rows(length=3), success=rows(2, length=3)), flat(3, success=rows(2, length=3))]
    assert outline(load(episodes)) == [LIMIT, TERMINAL]


def test_dropped_last_steps_that_mattered_are_reported(load):
    table = unpaired(dones=rows(2, 5), rewards=rows(2) / 2)
    assert f"{CARRIED} (ends=terminated keeps them): 1" in report(load(table))
    assert load(table, ends="terminated")[:]["next", "reward"].sum() == 0.5
    assert f"{CARRIED}: 1" in report(load(table | {"timeouts": rows(2, 5), "rewards": rows(), "success": rows(5)}))


@pytest.mark.parametrize("dones", [None, rows()])
def test_ends_settles_every_episode_of_a_dataset_without_end_flags(load, tmp_path, dones):
    assert outline(load(unpaired(dones=dones, episode=HALVES), ends="terminated")) == [TERMINAL, TERMINAL]
    for name in "ab":
        save(tmp_path / f"folder/{name}.pkl", flat(dones=dones))
    assert outline(lr.load_dataset(tmp_path / "folder", ends="terminated")) == [(6, "terminated")] * 2


def test_an_unfinished_episode_among_flagged_ones_stays_truncated(load):
    assert outline(load(flat(dones=rows(2)), ends="terminated")) == [TERMINAL, LIMIT]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"frame_id": np.arange(6) % 3}, [LIMIT, LIMIT]),
        ({"frame_index": [0, 1, 2, 0, 1, 2]}, [LIMIT, LIMIT]),
        ({"frame_id": np.arange(6), "dones": rows(2, 5)}, [LIMIT, LIMIT]),
        ({"frame_id": np.zeros(6)}, [(6, "truncated")]),
        ({"frame_id": ["base_link"] * 6}, [(6, "truncated")]),
        ({"episode_ends": np.array([3, 6])}, [LIMIT, LIMIT]),
        ({"episode_ends": rows(2, 5)}, [LIMIT, LIMIT]),
        ({"not_dones": 1.0 - rows(2)}, [TERMINAL, LIMIT]),
        ({"dones_float": 1.0 * rows(2, 5), "masks": 1.0 - rows(5)}, [LIMIT, TERMINAL]),
    ],
)
def test_other_ways_of_marking_episodes_are_understood(load, changes, expected):
    assert outline(load(flat(dones=None) | changes)) == expected


def test_diffusion_policys_episode_ends_are_found_beside_the_data(load):
    tree = {"data": unpaired(dones=None), "meta": {"episode_ends": np.array([3, 6])}}
    assert outline(load(tree)) == [SHORTENED, SHORTENED]
    with pytest.raises(lr.LeRobotRLError, match="data.pkl: 'episode_ends' should rise to the number of steps, 6"):
        load(flat(episode_ends=np.array([3, 5])))


def drq(discount, **more):
    """Action t and reward t led to observation t, so row 0 holds dummies."""
    count = np.arange(4.0)[:, None]
    return {"observation": count, "action": count * [1, 1], "reward": count, "discount": np.array(discount)} | more


def test_drq_and_dreamer_episodes_are_shifted_by_a_row(tmp_path):
    np.savez(tmp_path / "1.npz", **drq([1.0, 1, 1, 1]))
    np.savez(tmp_path / "2.npz", **drq([1.0, 1, 1, 0]))
    np.savez(tmp_path / "3.npz", **drq([1.0, 1, 1, 0], is_first=rows(0, length=4), is_terminal=rows(3, length=4)))
    dataset = lr.load_dataset(tmp_path)
    assert outline(dataset) == [LIMIT, TERMINAL, TERMINAL]
    steps = dataset[:]
    assert steps["observation", "state"][:, 0].tolist() == [0, 1, 2] * 3
    for key in ("action", ("next", "reward"), ("next", "observation", "state")):
        assert steps[key][:, 0].tolist() == [1, 2, 3] * 3
    assert "episodes shifted by a row" in report(dataset)


def test_a_discount_column_alone_shifts_nothing(load):
    for table, options in ((drq([1.0] * 4), {"keys": {"discount": None}}), (drq([1.0] * 4, action=np.arange(4)), {})):
        assert load(table, **options)[:]["action"].reshape(3, -1)[:, 0].tolist() == [0, 1, 2]
    assert load(drq([1.0] * 4, action=np.arange(1.0, 5)))[:]["action"][:, 0].tolist() == [1, 2, 3]
