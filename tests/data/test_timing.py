"""Actions and rewards that a format stores a row early or late."""

import numpy as np
import pytest

import lerobot_rl as lr
from tests.layouts import flat, outline, report, save_hdf5

STEPS = 6


def played(seed, *, sparse=False):
    """Each action moves the state by itself, so that a wrong pairing shows."""
    random = np.random.default_rng(seed)
    actions = random.uniform(0.5, 1, (STEPS, 2)).astype(np.float32)
    rewards = np.arange(STEPS) == STEPS - 1 if sparse else random.uniform(1, 2, STEPS)
    return np.cumsum([[seed, 0], *actions], axis=0), actions, rewards.astype(np.float32)


def first(values, filler=0.0):
    return np.concatenate([np.full_like(values[:1], filler), values])


def last(values, filler=0.0):
    return np.concatenate([values, np.full_like(values[:1], filler)])


ROW = np.arange(STEPS + 1)
RLDS_FLAGS = {"is_first": ROW == 0, "is_last": ROW == STEPS, "is_terminal": ROW == STEPS}
STEP_TYPES = np.array([0, *[1] * (STEPS - 1), 2])


def dreamer_v3(states, actions, rewards):
    return {"state": states, "action": last(actions), "reward": first(rewards), **RLDS_FLAGS}


def rlds(states, actions, rewards):
    return {
        "observation": states,
        "action": last(actions),
        "reward": last(rewards),
        "discount": 1.0 + 0 * ROW,
    } | RLDS_FLAGS


def td_mpc2_nans(states, actions, rewards):
    terminated = first((ROW[1:] == STEPS).astype(np.float32), np.nan)
    return {"obs": states, "action": first(actions, np.nan), "reward": first(rewards, np.nan), "terminated": terminated}


def v_d4rl(states, actions, rewards):
    flags = {"step_type": STEP_TYPES, "discount": (ROW < STEPS).astype(np.float32)}
    return {"observation": states, "action": first(actions), "reward": first(rewards)} | flags


def dm_env_log(states, actions, rewards):
    return v_d4rl(states, actions, rewards) | {"action": last(actions)}


def final_row_of_nans(states, actions, rewards):
    return {"obs": states, "action": last(actions, np.nan), "reward": last(rewards, np.nan), "terminated": ROW == STEPS}


def td_mpc2_zeros(states, actions, rewards):
    return {"obs": states, "action": first(actions), "reward": first(rewards)}


def assert_as_played(dataset, episodes, kept=slice(None)):
    assert dataset.num_episodes == len(episodes)
    for got, (states, actions, rewards) in zip(dataset.episodes(), episodes, strict=True):
        np.testing.assert_allclose(got["observation", "state"], states[:-1][kept], rtol=1e-6)
        np.testing.assert_allclose(got["next", "observation", "state"], states[1:][kept], rtol=1e-6)
        np.testing.assert_array_equal(got["action"], actions[kept])
        np.testing.assert_array_equal(got["next", "reward"][:, 0], rewards[kept])


def joined(tables):
    return {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("gather", [list, joined])
@pytest.mark.parametrize("layout", [dreamer_v3, rlds, td_mpc2_nans, v_d4rl, dm_env_log, final_row_of_nans])
def test_each_format_gives_the_steps_that_were_played(load, layout, gather, sparse):
    episodes = [played(seed, sparse=sparse) for seed in range(3)]
    dataset = load(gather([layout(*episode) for episode in episodes]))
    assert_as_played(dataset, episodes)
    assert outline(dataset) == [(STEPS, "terminated")] * 3


@pytest.mark.parametrize("count", [1, 3, 40])
def test_td_mpc2s_zeros_are_fillers_in_a_list_a_log_and_a_batch(load, count):
    episodes = [played(seed) for seed in range(count)]
    tables = [td_mpc2_zeros(*episode) for episode in episodes]
    assert_as_played(load(tables), episodes)
    assert_as_played(load(joined(tables), "joined.pkl"), episodes)
    assert_as_played(
        load({key: np.stack([table[key] for table in tables]) for key in tables[0]}, "batch.pkl"), episodes
    )


def test_episode_length_shows_where_the_fillers_are(load):
    episodes = [played(seed, sparse=True) for seed in range(3)]
    assert_as_played(load(joined([td_mpc2_zeros(*e) for e in episodes]), episode_length=STEPS + 1), episodes)


def nan_reward(states, actions, rewards):
    return {"states": states, "actions": last(actions, 3), "rewards": first(rewards, np.nan)}


@pytest.mark.parametrize(
    "layout",
    [
        nan_reward,
        lambda states, actions, rewards: {"states": states, "actions": first(actions), "rewards": rewards},
        lambda states, actions, rewards: {"states": states, "actions": last(actions, np.nan), "rewards": rewards},
        lambda *episode: dm_env_log(*episode) | {"step_type": ["FIRST", *["MID"] * (STEPS - 1), "LAST"]},
    ],
)
def test_one_column_alone_may_have_a_filler(load, layout):
    episodes = [played(seed) for seed in range(2)]
    assert_as_played(load([layout(*episode) for episode in episodes]), episodes)


def test_step_type_ends_episodes_of_whole_steps(load):
    table = flat(step_type=[0, 1, 2, 0, 1, 2], dones=None)
    assert [steps for steps, _ in outline(load(table))] == [3, 3]


def test_dm_envs_first_reward_of_none_is_a_filler(load):
    episode = played(0)
    table = dm_env_log(*episode)
    table["reward"], table["discount"] = [None, *table["reward"][1:]], [None, *table["discount"][1:]]
    assert_as_played(load([table]), [episode])


def test_a_demonstration_that_begins_at_rest_is_not_shifted(load):
    tables = [td_mpc2_zeros(*played(seed, sparse=True)) for seed in range(4)]
    tables[2]["action"][0] = 0.25
    assert load(tables)[0]["action"].tolist() == [0, 0]
    ramps = [{"observations": played(seed)[0], "actions": ROW[:, None] ** 2 * [1.0, seed]} for seed in range(4)]
    assert load(ramps, "ramps.pkl")[0]["action"].tolist() == [0, 0]


def test_zeros_that_may_be_fillers_are_refused_until_late_says(load):
    episodes = [played(seed, sparse=True) for seed in range(4)]
    tables = [{"states": s, "actions": first(a), "rewards": first(r)} for s, a, r in episodes]
    with pytest.raises(lr.LeRobotRLError, match=r"4 episodes begins with an action of zeros.*late=\[action,reward\]"):
        load(tables)
    assert_as_played(load(tables, late=["action", "reward"]), episodes)
    assert load(tables, late=[])[0]["action"].tolist() == [0, 0]


def test_one_nan_is_a_fault_and_not_a_filler(load):
    tables = [final_row_of_nans(*played(seed)) | {"action": np.ones((7, 2)), "reward": np.ones(7)} for seed in range(3)]
    tables[0]["action"][0] = tables[0]["reward"][0] = np.nan
    with pytest.raises(lr.LeRobotRLError, match="trajectory 0.*not finite at step 0"):
        load(tables)


def test_rows_are_moved_as_asked(load):
    states, actions, rewards = episode = played(0)
    early = {"obs": states, "action": last(actions, 9), "reward": last(last(rewards[1:], 9), 9)}
    assert_as_played(load([early], early="reward"), [episode], slice(1, None))
    with pytest.raises(lr.LeRobotRLError, match="has the next observation of every action"):
        load([{"obs": states, "action": actions, "reward": rewards}], "whole.pkl", late=["action"])
    with pytest.raises(lr.LeRobotRLError, match=r"late must be \[action\]"):
        load([early], late=["obs"])


@pytest.mark.parametrize(("filler", "options"), [(np.nan, {}), (0, {}), (5, {"late": ["reward"]})])
def test_a_spare_first_reward_is_left_out(load, filler, options):
    states, actions, rewards = episode = played(0)
    assert_as_played(load([{"obs": states, "action": actions, "reward": first(rewards, filler)}], **options), [episode])


def test_libero_has_no_filler_and_loses_its_first_action(tmp_path):
    import h5py

    episodes = [played(seed, sparse=True) for seed in range(2)]
    demos = {
        f"demo_{number}": {"obs": {"state": states[1:]}, "actions": actions, "rewards": rewards, "dones": rewards}
        for number, (states, actions, rewards) in enumerate(episodes)
    }
    save_hdf5(tmp_path / "libero.hdf5", {"data": demos})
    with h5py.File(tmp_path / "libero.hdf5", "a") as file:
        file["data"].attrs.update(bddl_file_name="drawer.bddl", macros_image_convention="opengl")
    dataset = lr.load_dataset(tmp_path / "libero.hdf5")
    assert_as_played(dataset, episodes, slice(1, None))
    assert "LIBERO" in report(dataset)


def test_ogbenchs_valids_end_episodes_and_its_terminals_are_time_limits(load):
    episodes = [played(seed) for seed in range(3)]
    flags = {"terminals": ROW >= STEPS - 1, "valids": (ROW < STEPS).astype(np.float32)}
    tables = [{"observations": s, "actions": last(a, 0.5), "rewards": last(r, 1)} | flags for s, a, r in episodes]
    for count in (1, 3):
        dataset = load(joined(tables[:count]), f"{count}.pkl")
        assert_as_played(dataset, episodes[:count])
        assert outline(dataset) == [(STEPS, "truncated")] * count


def test_a_step_type_that_is_a_phase_of_the_task_ends_nothing(load):
    states, actions, rewards = episode = played(0)
    table = {"obs": states, "action": last(actions, 1), "reward": last(rewards, 1), "step_type": [0, 0, 1, 1, 2, 2, 2]}
    assert_as_played(load(table), [episode])
