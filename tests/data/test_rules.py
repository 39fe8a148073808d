import numpy as np
import pytest
import torch

import lerobot_rl as lr
from tests.layouts import flat, outline, rows, save_hdf5

TERMINAL, LIMIT = (3, "terminated"), (3, "truncated")


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"dones": rows(2, 5)}, {}, [LIMIT, LIMIT]),
        ({"dones": rows(2, 5)}, {"ends": "terminated"}, [TERMINAL, TERMINAL]),
        ({"dones": rows(1, 5)}, {}, [(2, "terminated"), (4, "terminated")]),
        ({"dones": rows(1, 5)}, {"ends": "truncated"}, [(2, "truncated"), (4, "truncated")]),
        ({"dones": rows(1)}, {}, [(2, "terminated"), (4, "truncated")]),
        ({"dones": rows(2, 5), "masks": ~rows(2, 5)}, {}, [TERMINAL, TERMINAL]),
        ({"dones": rows(2, 5), "mask": ~rows(2)}, {"ends": "terminated"}, [TERMINAL, LIMIT]),
        ({"dones": rows(2, 5), "timeouts": rows(2)}, {}, [LIMIT, TERMINAL]),
        ({"dones": rows(2, 5), "success": rows(2)}, {}, [TERMINAL, LIMIT]),
        (
            {"dones": rows(2, 5), "infos": [{"TimeLimit.truncated": True} if t == 5 else {} for t in range(6)]},
            {},
            [TERMINAL, LIMIT],
        ),
        ({"dones": None, "terminated": rows(2, 5)}, {}, [TERMINAL, TERMINAL]),
        ({"dones": None, "episode_index": np.arange(6) // 3}, {}, [LIMIT, (3, "truncated")]),
    ],
)
def test_evidence_then_lengths_decide_how_episodes_end(load, changes, options, expected):
    assert outline(load(flat(**changes), **options)) == expected


def serl_step(time, **more):
    step = {"observations": {"state": [[time]]}, "next_observations": {"state": [[time + 1]]}}
    return step | {"actions": np.zeros(2), "rewards": 0, "dones": 0, "masks": 1.0} | more


def test_without_infos_a_sparse_serl_reward_tells_a_time_limit(load):
    end = {"dones": 1, "masks": 0.0}
    assert outline(load([serl_step(0), serl_step(1, **end), serl_step(7), serl_step(8, rewards=1, **end)])) == [
        (2, "truncated"),
        (2, "terminated"),
    ]


def test_serl_takeovers_store_the_humans_action(load):
    steps = load([serl_step(0, infos={}), serl_step(1, infos={"intervene_action": np.array([0.5, -1])}), serl_step(2)])[
        :
    ]
    assert steps["intervention"][:, 0].tolist() == [False, True, False]
    assert steps["action"].tolist() == [[0, 0], [0.5, -1], [0, 0]]


def test_takeover_bursts_are_cut_at_their_gaps(load):
    dataset = load([serl_step(time) for time in (3, 4, 9, 10, 11)], "demo_buffer/transitions_1000.pkl")
    assert outline(dataset) == [(2, "truncated"), (3, "truncated")]
    assert dataset[:]["intervention"].all()
    assert dataset[:]["next", "observation", "state"][:, 0].tolist() == [4, 5, 10, 11, 12]
    assert "episodes cut, as truncated, where the observations jump: 1" in dataset.metadata["import"]


def test_robomimics_trailing_done_flags_are_one_end(tmp_path):
    path = save_hdf5(tmp_path / "demo.hdf5", {"data": {"demo_0": flat(dones=rows(3, 4, 5))}})
    assert outline(lr.load_dataset(path)) == [(6, "terminated")]


def test_each_decision_is_reported_with_its_count(load, capsys):
    load(flat(next_observations=None, dones=rows(0, 2), notes=np.zeros(3)))
    report = capsys.readouterr().err
    assert "layout: flat arrays (pickle)" in report
    assert "terminal steps that repeat their own observation, since the next observation was not saved: 2" in report
    assert "last steps dropped, since the next observation was not saved: 1" in report
    assert "keys left out: notes" in report


def test_keys_can_be_mapped_kept_and_dropped(load):
    table = flat(actions=None, ctrl={"u": np.ones((6, 2))}, stamp=np.arange(6.0))
    with pytest.raises(lr.LeRobotRLError, match="none of its keys .*ctrl.u.* is the action.*keys="):
        load(table)
    steps = load(table, keys={"ctrl.u": "action", "stamp": "timestamp", "rewards": None})[:]
    assert steps["action"].all()
    assert steps["timestamp"].tolist() == list(range(6))
    assert ("next", "reward") not in steps.keys(True)


def cameras():
    frames = np.random.default_rng(0).integers(256, size=(2, 7, 8, 10, 3), dtype="u1")
    return frames, flat(observations={"images": {"Front": frames[0], "wrist": frames[1]}}, next_observations=None)


def test_cameras_can_be_chosen_cropped_and_resized(load):
    frames, table = cameras()
    cropped = load(table, cameras=["front"], crop=[2, 4, 4, 6])[:]["observation"]
    assert list(cropped.keys()) == ["front"]
    assert np.array_equal(cropped["front"], frames[0, :6, 2:6, 4:10].transpose(0, 3, 1, 2))
    shrunk = load(table, crop={"wrist": [0, 0, 1, 1]}, resize=[2, 2])[:]["observation"]
    assert np.array_equal(shrunk["wrist"][:, :, 1, 1], frames[1, :6, 0, 0])
    assert (shrunk["front"].float() - 127.5).abs().mean() < 25  # noise averages out


def test_episodes_can_be_chosen_and_dropped(load):
    table = flat(dones=rows(0, 2, 5))
    assert [len(e) for e in load(table, episodes=[2, 0]).episodes()] == [1, 3]
    assert [len(e) for e in load(table, drop=[0]).episodes()] == [2, 3]


def test_a_dataset_without_rewards_says_so_and_can_be_given_one(load, caplog):
    table = flat(rewards=None, dones=rows(2, 5))
    assert not load(table).has_rewards
    assert "has no rewards" in caplog.text
    assert load(table, final_reward=2)[:]["next", "reward"][:, 0].tolist() == [0, 0, 2, 0, 0, 2]


def test_discrete_actions_stay_whole_numbers(load):
    for actions in (np.arange(6), np.arange(6, dtype="u1")[:, None], list(range(6))):
        assert torch.equal(load([flat(actions=actions)])[:]["action"], torch.arange(6))


def test_a_dark_episode_does_not_change_the_scale_of_float_images(load):
    def episode(value):
        return flat(observations={"image": np.full((7, 4, 4, 3), value, "f4")}, next_observations=None)

    assert load([episode(200), episode(1)])[:]["observation", "image"].unique().tolist() == [1, 200]
    with pytest.raises(lr.LeRobotRLError, match="image_max"):
        load([episode(1), episode(200)])
    assert load([episode(1), episode(200)], image_max=255)[:]["observation", "image"].unique().tolist() == [1, 200]


def nan_at(step, shape):
    values = np.zeros(shape)
    values[step] = np.nan
    return values


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (flat(rewards=np.ones(5)), {}, "'rewards' has 5 rows but 'actions' has 6"),
        (flat(actions=nan_at(4, (6, 2))), {}, "'actions' is not finite at step 4"),
        (flat(actions=np.full((6, 2), 1e300)), {}, "'actions' is not finite at step 0"),
        ([flat(), flat(rewards=nan_at(2, 6))], {}, "trajectory 1: 'rewards' is not finite at step 2"),
        (flat(dones=nan_at(3, 6)), {}, "'dones' is nan at step 3"),
        (flat(actions=[[0.0, 0]] * 3 + [[0.0]] * 3), {}, r"'actions' has shape \[1\] at step 3"),
        (flat(actions=[[0.0, [0]]] * 6), {}, "'actions' is ragged or unreadable at step 0"),
        (flat(rewards=["high"] * 6), {}, "'rewards' is not numeric at step 0"),
        (flat(rewards=np.ones((6, 2))), {}, "'rewards' has shape .* not one value per step"),
        ([serl_step(0), serl_step(1, actions=None), serl_step(2)], {}, "'actions' is missing at step 1"),
        ([flat(), flat(actions=np.zeros((6, 3)))], {}, r"trajectory 1: 'action' is float32 \[3\]"),
        (flat(next_observations=np.zeros((6, 3))), {}, r"'observations' is float32 \[2\] but 'next_observations'"),
        (flat(action=np.zeros((6, 2))), {}, "'actions' and 'action' mean the same.*keys="),
        (flat(observations={"rgb": np.full((6, 4, 4, 3), -1.0)}, next_observations=None), {}, "runs from -1"),
        (flat(observations=None), {}, "is the observation"),
        (cameras()[1], {"cameras": ["wrsit"]}, "Did you mean 'wrist'"),
        (cameras()[1], {"crop": [0, 0, 9, 9]}, "does not fit in .* 8×10"),
        (flat(), {"final_reward": 1}, "it has rewards"),
        (np.zeros(3), {}, "not a dict of arrays"),
    ],
)
def test_bad_data_is_named_by_file_key_and_step(load, tmp_path, value, options, message):
    with pytest.raises(lr.LeRobotRLError, match=f"data.pkl.*{message}"):
        load(value, root=tmp_path / "cache", **options)
    caches = [path for path in (tmp_path / "cache").iterdir() if path.suffix not in (".lock", ".json")]
    assert len(caches) == ("not finite" in message)  # that one is kept, so that its episode can be dropped


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": [7]}, "no episode 7; the source has 0"),
        ({"drop": [0]}, "no steps to import"),
        ({"camras": []}, "Did you mean 'cameras'"),
        ({"ends": "timeout"}, "'terminated' or 'truncated'"),
        ({"resize": [0, 4]}, r"\[height, width\]"),
    ],
)
def test_bad_options_are_explained(load, options, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        load(flat(), **options)


def test_a_registered_reader_gets_the_same_rules(tmp_path, monkeypatch):

    def read(path):
        table = np.loadtxt(path, delimiter=",")
        yield {"obs": table[:, :2], "act": table[:, 2]}

    lr.register_reader("lab log", ".csv", read)
    (tmp_path / "run 1.CSV").write_text("0,1,0.5\n2,3,0.25\n4,5,0\n")
    steps = lr.load_dataset(tmp_path)[:]
    assert steps["action"].tolist() == [[0.5], [0.25]]
    assert steps["next", "observation", "state"].tolist() == [[2, 3], [4, 5]]
