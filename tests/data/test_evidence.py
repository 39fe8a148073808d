"""Values change only on evidence, and nothing useful is left out."""

import io
import pickle

import numpy as np
import PIL.Image
import pytest

import lerobot_rl as lr
from tests.layouts import flat, outline, report, rows, save_hdf5, unpaired

RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(0, 256, (7, 8, 8, 3))
FINE = RANDOM.random((7, 8, 8, 3), np.float32)


def seeing(name, values):
    return {"obs": {"state": np.arange(7.0), name: values}, "action": np.ones((6, 2))}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("pointmap", 0.2 + 1.4 * FINE),
        ("sensor", FINE),
        ("tactile", BYTES / 255),
        ("wrist", 3 * FINE),
        ("grid", BYTES % 3),
    ],
)
def test_numbers_in_a_pictures_shape_keep_their_values(load, name, values):
    dataset = load(seeing(name, values))
    np.testing.assert_allclose(dataset[:]["observation", name], values[:-1], rtol=1e-6)
    assert f"'obs.{name}' kept as numbers" in report(dataset)


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("sensor", BYTES / 255, {}),
        ("sensor", (BYTES / 255).astype(np.float16), {}),
        ("sensor", BYTES, {}),
        ("wrist_rgb", (BYTES + 0.25).clip(0, 255) / 255, {}),
        ("sensor", BYTES + 0.25, {"image_max": 255}),
    ],
)
def test_values_a_name_or_the_user_show_a_picture(load, name, values, options):
    assert np.array_equal(
        load(seeing(name, values), **options)[:]["observation", name], BYTES[:-1].transpose(0, 3, 1, 2)
    )


def test_what_would_be_rounded_on_a_doubt_is_refused(load):
    with pytest.raises(lr.LeRobotRLError, match="trajectory 1.*finer values in others.*image_max="):
        load([seeing("sensor", BYTES / 255), seeing("sensor", FINE)])
    with pytest.raises(lr.LeRobotRLError, match="'obs.image' runs from.*observation.points"):
        load(seeing("image", 1.6 * FINE))
    kept = load(seeing("image", 1.6 * FINE), keys={"obs.image": "observation.points"})
    assert np.array_equal(kept[0]["observation", "points"], 1.6 * FINE[0])


def test_a_point_map_stays_one_through_a_buffer_and_can_be_trained_on(tmp_path):
    lr.convert(seeing("sensor", FINE) | {"reward": np.ones(6)}, tmp_path / "buffer")
    dataset = lr.load_dataset(tmp_path / "buffer", episodes=[0])
    assert np.array_equal(dataset[:]["observation", "sensor"], FINE[:-1])
    assert lr.train("bc", None, dataset, output_dir=tmp_path / "run", offline_steps=1).agent is not None


def encoded(pixels, kind):
    stream = io.BytesIO()
    PIL.Image.fromarray(np.uint8(pixels)).save(stream, kind)
    return stream.getvalue()


def test_the_order_of_colours_is_stated_and_can_be_swapped(tmp_path):
    frame = np.frombuffer(encoded(np.full((8, 8, 3), [10, 100, 200]), "PNG"), np.uint8)
    path = save_hdf5(tmp_path / "a.hdf5", seeing("cam_high", np.tile(frame, (7, 1))))
    assert "bgr=True" in report(lr.load_dataset(path))
    for bgr, colour in ((None, [10, 100, 200]), (True, [200, 100, 10])):
        assert lr.load_dataset(path, bgr=bgr)[0]["observation", "cam_high"][:, 0, 0].tolist() == colour


def test_text_that_is_not_utf8_is_refused_only_if_it_is_used(load, tmp_path):
    odd = "возьми".encode("cp1251")
    with pytest.raises(lr.LeRobotRLError, match="'task' is not UTF-8"):
        load([flat(task=odd)])
    assert load([flat(task="возьми".encode(), note=odd)]).tasks == ["возьми"]
    for number in range(2):
        (tmp_path / f"set/episode_{number}").mkdir(parents=True)
        np.savez(tmp_path / f"set/episode_{number}/steps.npz", **flat())
        (tmp_path / f"set/episode_{number}/instruction.txt").write_bytes(odd)
    with pytest.raises(lr.LeRobotRLError, match="'instruction' is not UTF-8"):
        lr.load_dataset(tmp_path / "set")


MARK = np.float64(0.123456789).tobytes()


def write_npz(path, table):
    with path.open("wb") as file:
        np.savez(file, **table)


def write_torch(path, table):
    import torch

    torch.save({key: torch.tensor(column) for key, column in table.items()}, path)


def write_gzip(path, table):
    import gzip

    path.write_bytes(gzip.compress(pickle.dumps(table), compresslevel=0))


def write_hdf5(path, table):
    import h5py

    with h5py.File(path, "w") as file:
        for key, column in table.items():
            file.create_dataset(key, data=column, fletcher32=True)


def write_parquet(path, table):
    import pyarrow.parquet

    columns = pyarrow.table({key: column.tolist() for key, column in table.items()})
    pyarrow.parquet.write_table(columns, path, compression=None, write_page_checksum=True, write_statistics=False)


@pytest.mark.parametrize("write", [write_npz, write_torch, write_gzip, write_hdf5, write_parquet])
def test_a_flipped_bit_fails_the_formats_checksum(tmp_path, write):
    path = tmp_path / "data"
    write(path, flat(rewards=np.full(6, 0.123456789)))
    assert len(lr.load_dataset(path)) == 6
    path.write_bytes(path.read_bytes().replace(MARK, bytes([MARK[0] ^ 1]) + MARK[1:], 1))
    with pytest.raises(lr.LeRobotRLError, match="damaged|cannot be read"):
        lr.load_dataset(path)


def test_a_png_that_fails_its_checksum_is_refused(load):
    frame = bytearray(encoded(BYTES[0], "PNG"))
    frame[frame.index(b"IEND") - 5] ^= 1
    with pytest.raises(lr.LeRobotRLError, match="'obs.front' is .* unreadable at step 0"):
        load(seeing("front", [bytes(frame)] * 7))


GOALS = RANDOM.random((7, 3), np.float32)


@pytest.mark.parametrize(
    "table",
    [
        {"obs": np.arange(7.0), "action": np.ones((7, 2)), "achieved_goal": GOALS, "desired_goal": GOALS[[0] * 7]},
        {"obs": np.arange(7.0), "action": np.ones((6, 2)), "achieved_goals": GOALS, "desired_goals": GOALS[[0] * 6]},
        [{"obs": np.arange(7.0), "action": np.ones((6, 2)), "achieved_goal": GOALS, "desired_goal": GOALS[0]}],
        flat(achieved_goal=GOALS[:-1], next_achieved_goal=GOALS[1:], desired_goal=GOALS[[0] * 6]),
    ],
)
def test_goals_beside_the_observation_are_observed(load, table):
    later = load(table)[:]["next", "observation"]
    assert np.array_equal(later["achieved_goal"], GOALS[1:])
    assert np.array_equal(later["desired_goal"], GOALS[[0] * 6])


def test_keys_can_name_a_goal(load):
    table = {"o": np.arange(7.0), "u": np.ones((6, 2)), "g": GOALS[[0] * 6], "ag": GOALS}
    step = load(table, keys={"o": "observation", "u": "action", "g": "desired_goal", "ag": "achieved_goal"})[0]
    assert set(step["observation"].keys()) == {"state", "desired_goal", "achieved_goal"}


@pytest.mark.parametrize(
    "infos",
    [
        {"infos": [{"is_success": {"task": step == 5}} for step in range(6)]},
        {"infos": {"metrics": {"success": rows(5)}}},
        {"infos": [{"episode": {"success": True}} if step == 5 else {} for step in range(6)]},
        {"infos": [[{"is_success": step == 5}] for step in range(6)]},
        {"next": {"info": {"success": rows(5)}}},
        {"env_infos": [{"goal_achieved": step == 5} for step in range(6)]},
    ],
)
def test_a_success_nested_in_infos_is_found(load, infos):
    assert load(flat(**infos))[:]["next", "success"][:, 0].tolist() == rows(5).tolist()


def test_successes_of_subtasks_and_rates_are_not_the_episodes(load):
    for infos in (
        {"grasp": {"success": rows(2)}, "lift": {"success": rows(5)}},
        {"mean": {"success": np.full(6, 0.5)}},
    ):
        assert not load(flat(infos=infos))[:]["next", "success"].any()


def test_success_leaves_a_judged_failure_as_it_is(load):
    episodes = [flat(rewards=None, per_episode={"judgement": word}) for word in ("failure", "unjudged")]
    dataset = load(episodes, success=True)
    assert [episode["next", "reward"].sum() for episode in dataset.episodes()] == [0, 1]
    assert [dataset.labels(number).per_episode["judgement"] for number in range(2)] == ["failure", "success"]


CHUNKS = RANDOM.random((6, 8, 2), np.float32)


@pytest.mark.parametrize(
    "table",
    [
        flat(actions=CHUNKS),
        flat(actions=list(CHUNKS)),
        [flat(actions=CHUNKS)],
        [{key: column[step] for key, column in flat(actions=CHUNKS).items()} for step in range(6)],
    ],
)
def test_chunks_of_actions_load_by_their_first(load, table):
    assert np.array_equal(load(table)[:]["action"], CHUNKS[:, 0])


def test_two_vectors_at_a_step_may_be_two_arms(load):
    with pytest.raises(lr.LeRobotRLError, match="chunks=True.*chunks=False"):
        load(flat(actions=CHUNKS[:, :2], observations=np.ones((6, 5)), next_observations=np.ones((6, 5))))
    assert load(flat(actions=CHUNKS[:, :2]), chunks=False)[0]["action"].tolist() == CHUNKS[0, :2].ravel().tolist()
    overlapping = np.stack([GOALS[:-1], GOALS[1:]], axis=1)
    assert np.array_equal(load(flat(actions=overlapping))[:]["action"], GOALS[:-1])


@pytest.mark.parametrize(
    "table",
    [
        {"state": GOALS},
        [{"observations": GOALS}],
        [{"observations": GOALS, "rewards": np.ones(6)}],
        [{"obs": {"state": pose}} for pose in GOALS],
        {"demo_0": {"obs": {"agent_pos": GOALS}}},
        {"obs": GOALS[:-1], "next_obs": GOALS[1:]},
    ],
)
def test_the_next_state_stands_in_for_a_missing_action(load, table):
    with pytest.raises(lr.LeRobotRLError, match="action_from=state"):
        load(table)
    steps = load(table, action_from="state")[:]
    assert np.array_equal(steps["observation", "state"], GOALS[:-1])
    assert np.array_equal(steps["action"], GOALS[1:])


def test_umis_action_is_its_grippers_next_pose(load):
    poses = {"robot0_gripper_width": GOALS[:, :1], "robot0_eef_rot_axis_angle": 2 * GOALS, "robot0_eef_pos": GOALS}
    data = poses | {"camera0_rgb": np.uint8(BYTES), "robot0_demo_end_pose": np.ones((7, 6))}
    dataset = load({"data": data, "meta": {"episode_ends": np.array([3, 7])}})
    assert outline(dataset) == [(2, "truncated"), (3, "truncated")]
    assert set(dataset[0]["observation"].keys()) == {*poses, "camera0_rgb"}
    assert np.array_equal(dataset[:]["action"], np.hstack([GOALS, 2 * GOALS, GOALS[:, :1]])[[1, 2, 4, 5, 6]])
    with pytest.raises(lr.LeRobotRLError, match="no state 'stat'"):
        load(unpaired(), "other.pkl", action_from="stat")


def test_episodes_of_one_step_as_tuples_say_what_is_needed(load):
    with pytest.raises(lr.LeRobotRLError, match="episodes of one step each.*Save each as a dict"):
        load([([np.ones(8)], [np.ones(3)])] * 10)
