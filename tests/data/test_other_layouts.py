"""The layouts of other projects, as their docs give them; and refusals that say what a file is."""

import bz2
import io
import json
import lzma
import pickle
import shutil
import zipfile
import zlib

import h5py
import imagecodecs
import numcodecs
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same
from tests.layouts import dotted, expected_steps, flat, outline, random_dataset, report, rows, save, save_hdf5, unpaired

DATA = random_dataset(np.random.default_rng(0))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def pixels(episode):
    return episode.images.transpose(0, 2, 3, 1)


def last(episode, value=True):
    return rows(len(episode.actions) - 1, length=len(episode.actions)) & value


def by_episode(episode):
    seen = {"state": episode.states, "image": pixels(episode)}
    return {"obs": seen, "actions": episode.actions, "rewards": episode.rewards, "terminated": episode.terminal}


def with_attributes(path, attributes):
    with h5py.File(path, "a") as file:
        for name, own in attributes.items():
            file[name].attrs.update(own)
    return path


def encoded(frame, kind="PNG", **options):
    PIL.Image.fromarray(frame).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def maniskill(path):
    groups = {
        f"traj_{number}": {"obs": {"state": e.states, "image": pixels(e)}, "env_states": {"actors": {"cube": e.states}}}
        | {"actions": e.actions, "rewards": e.rewards, "terminated": last(e, e.terminal)}
        | {"truncated": last(e, not e.terminal), "success": last(e, False), "fail": last(e, False)}
        for number, e in enumerate(DATA)
    }
    path.mkdir()
    (path / "trajectory.json").write_text("{}")
    save_hdf5(path / "trajectory.h5", groups)


def numbered(pattern):
    def write(path):
        tables = (dotted(by_episode(episode)) for episode in DATA)
        named = {pattern(key, 5 * n): value for n, table in enumerate(tables) for key, value in table.items()}
        save(path, named | {"version": "2.1"})

    return write


def joined_npz(path):
    table = {
        key: np.concatenate([dotted(by_episode(e))[key] for e in DATA])
        for key in ("obs.state", "obs.image", "actions", "rewards")
    }
    indices = np.cumsum([len(episode.actions) for episode in DATA])[:-1]
    with path.open("wb") as file:
        np.savez(file, **table, indices=indices, terminal=np.ones(len(DATA), bool))


def file_per_episode(path):
    for number, episode in enumerate(DATA):
        save(path / f"episode_{5 * number}.pkl", by_episode(episode))
    save(path / "dataset_stats.pkl", {"action": {"mean": np.zeros(2), "std": np.ones(2)}, "obs": {"mean": np.zeros(5)}})
    save(path / "config.pkl", {"action": "delta", "lr": 0.1})
    np.save(path / "camera_matrix.npy", np.eye(3))


def folder_per_episode(path):
    for number, episode in enumerate(DATA):
        save(path / f"traj{5 * number}/data.pkl", by_episode(episode))
    save(path / "stats.pkl", {"count": 3})


def folder_with_a_file_per_key(path):
    for number, episode in enumerate(DATA):
        (frames := path / f"2024-05-0{number}_12-00-00/images").mkdir(parents=True)
        for time, frame in enumerate(pixels(episode)):
            (frames / f"im_{time * 3}.png").write_bytes(encoded(frame))
        for name in ("states", "actions", "rewards"):
            np.save(frames.parent / name, getattr(episode, name))
        np.save(frames.parent / "terminated", episode.terminal)


def folder_with_a_file_per_step(path):
    for number, e in enumerate(DATA):
        for time, action in enumerate(e.actions):
            sides = {
                key: {"state": e.states[at], "image": e.images[at]}
                for key, at in (("obs", time), ("next_obs", time + 1))
            }
            outcome = {"reward": e.rewards[time], "terminated": last(e, e.terminal)[time]}
            save(path / f"episode_{number}/step_{time}.pkl", sides | outcome | {"action": action})


def arrow_of_episodes(path):
    def as_lists(value):
        return (
            {key: as_lists(part) for key, part in value.items()}
            if isinstance(value, dict)
            else np.array(value).tolist()
        )

    pq.write_table(pa.Table.from_pylist([as_lists(by_episode(episode)) for episode in DATA]), path)


def compressed(compress):
    return lambda path: path.write_bytes(compress(pickle.dumps(list(map(by_episode, DATA)))))


LAYOUTS = {
    "ManiSkill": maniskill,
    "actions_3": numbered(lambda key, n: f"{key.partition('.')[0]}_{n}.{key.partition('.')[2]}".rstrip(".")),
    "episode_3_actions": numbered(lambda key, n: f"episode_{n}_{key}"),
    "imitation": joined_npz,
    "file per episode": file_per_episode,
    "folder per episode": folder_per_episode,
    "file per key": folder_with_a_file_per_key,
    "file per step": folder_with_a_file_per_step,
    "Arrow": arrow_of_episodes,
    "bzip2": compressed(bz2.compress),
    "xz": compressed(lzma.compress),
    "zlib": compressed(zlib.compress),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_steps_that_were_put_in(tmp_path, layout):
    LAYOUTS[layout](tmp_path / "données")
    assert_same(lr.load_dataset(tmp_path / "données")[:], expected_steps(DATA))


def test_files_beside_the_episodes_are_listed_but_a_faulty_episode_is_refused(tmp_path):
    file_per_episode(tmp_path / "data")
    assert "hold no steps: camera_matrix.npy, config.pkl, dataset_stats.pkl" in report(
        lr.load_dataset(tmp_path / "data")
    )
    save(tmp_path / "data/episode_1.pkl", {"notes": np.zeros(3)})
    with pytest.raises(lr.LeRobotRLError, match="episode_1.pkl: none of its keys"):
        lr.load_dataset(tmp_path / "data")
    folder_per_episode(tmp_path / "folders")
    (tmp_path / "folders/traj1").mkdir()
    with pytest.raises(lr.LeRobotRLError, match="traj1 holds no dataset file"):
        lr.load_dataset(tmp_path / "folders")
    with pytest.raises(lr.LeRobotRLError, match="b.pkl: none of its keys"):
        lr.load_dataset([save(tmp_path / "a.pkl", flat()), save(tmp_path / "b.pkl", flat(actions=None, u=np.ones(6)))])


def test_libero_gives_its_sentence_and_lists_its_attributes(tmp_path):
    demos = {
        f"demo_{number}": {"actions": e.actions, "dones": last(e).astype("u1"), "rewards": last(e).astype("u1")}
        | {"obs": {"agentview_rgb": pixels(e)[:-1], "joint_states": e.states[:-1]}, "states": e.states[:-1]}
        for number, e in enumerate(DATA)
    }
    attributes = {f"data/{name}": {"num_samples": 7, "init_state": np.full(7, n)} for n, name in enumerate(demos)}
    attributes["data"] = {
        "problem_info": json.dumps({"language_instruction": "open the drawer"}),
        "env_name": "Kitchen",
    }
    path = with_attributes(save_hdf5(tmp_path / "demo.hdf5", {"data": demos, "mask": {"train": [0]}}), attributes)
    dataset = lr.load_dataset(path)
    assert outline(dataset) == [(len(episode.actions), "terminated") for episode in DATA]
    assert np.array_equal(dataset[:]["observation", "agentview_rgb"], np.concatenate([e.images[:-1] for e in DATA]))
    assert dataset.tasks == ["open the drawer"]
    assert "left out: states, attrs.init_state, attrs.num_samples, mask.train, attrs.env_name" in report(dataset)
    kept = lr.load_dataset(path, keys={"attrs.init_state": "per_episode.init_state"})
    assert kept.labels(3).per_episode["init_state"].tolist() == [3] * 7


@pytest.mark.parametrize("compress", [False, True])
def test_aloha_gives_its_cameras_in_true_colour_and_joins_its_base_when_asked(tmp_path, compress):
    frames = np.broadcast_to(np.uint8([200, 100, 0]), (4, 16, 16, 3))
    for number in range(2):
        table = {"action": np.full((4, 3), number, "f4"), "base_action": np.full((4, 2), 7.0)}
        table["observations"] = {"qpos": np.arange(8.0).reshape(4, 2), "images": {"cam_high": frames}}
        if compress:  # as OpenCV encodes an array that it takes for BGR
            jpeg = encoded(frames[0, ..., ::-1], "JPEG", quality=95)
            table["observations"]["images"]["cam_high"] = np.tile(np.frombuffer(jpeg + bytes(9), "u1"), (4, 1))
            table["compress_len"] = np.full((1, 4), len(jpeg))
        with_attributes(
            save_hdf5(tmp_path / f"episode_{number}.hdf5", table), {"/": {"sim": False, "compress": compress}}
        )
    dataset = lr.load_dataset(tmp_path, keys={"base_action": "action", "action": "action"})
    assert dataset[:]["action"].tolist() == [[7, 7, 0, 0, 0]] * 3 + [[7, 7, 1, 1, 1]] * 3
    assert dataset[0]["observation", "cam_high"][:, 8, 8].tolist() == pytest.approx([200, 100, 0], abs=3)
    assert lr.load_dataset(tmp_path, keys={"action": "action", "base_action": "action"})[0]["action"][0] == 0


def test_an_action_in_parts_is_joined_in_the_order_of_their_names(load):
    dataset = load(flat(actions={"gripper": np.arange(6), "arm": np.full((6, 2), 0.5)}))
    assert dataset[4]["action"].tolist() == [0.5, 0.5, 4]
    assert "actions joined from actions.arm [2], actions.gripper [1]" in report(dataset)


def test_maniskill_without_observations_gives_the_envs_states(tmp_path):
    path = save_hdf5(tmp_path / "a.h5", {"traj_0": {"actions": np.ones((3, 2)), "env_states": np.eye(4)}})
    assert np.array_equal(lr.load_dataset(path)[:]["next", "observation", "env_states"], np.eye(4)[1:])


def test_numbers_that_are_dimensions_are_not_taken_for_episodes(load):
    table = {f"{name}_{n}": np.arange(5.0) for name in ("obs", "action") for n in range(2)}
    with pytest.raises(lr.LeRobotRLError, match="is the action.*joined in the order given"):
        load(table)


@pytest.mark.parametrize("place", ["attribute", "text", "metadata", "beside", "listed"])
def test_success_may_be_one_value_for_the_episode(tmp_path, load, place):
    episodes, outcome_keys = [unpaired(4, dones=None) for _ in range(3)], [True, False, True]
    pairs = list(zip(episodes, outcome_keys, strict=True))
    if place in ("attribute", "text"):
        path = save_hdf5(tmp_path / "a.h5", {f"demo_{n}": episode for n, episode in enumerate(episodes)})
        attributes = {f"demo_{n}": {"success": str(v) if place == "text" else v} for n, v in enumerate(outcome_keys)}
        dataset = lr.load_dataset(with_attributes(path, attributes | {"/": {"success": 0.67}}))
    elif place == "listed":
        dataset = load(
            {"data": unpaired(12, dones=None), "meta": {"episode_ends": [4, 8, 12], "success": outcome_keys}}
        )
    else:
        dataset = load(
            [e | {"metadata": {"success": v}} if place == "metadata" else {"steps": e, "success": v} for e, v in pairs]
        )
    assert [bool(episode["next", "success"][-1]) for episode in dataset.episodes()] == outcome_keys
    assert outline(dataset) == [(4, "terminated"), (3, "truncated"), (4, "terminated")]


def test_a_spare_last_reward_is_left_out_and_counted(load):
    dataset = load([flat(3, rewards=np.arange(4.0))] * 2)
    assert dataset[:]["next", "reward"][:, 0].tolist() == [0, 1, 2] * 2
    assert "spare last rewards, which follow no action, left out: 2" in report(dataset)


def write_zarr(root, arrays, codec="blosc", encode=lambda chunk: numcodecs.Blosc().encode(chunk)):
    for name, values in arrays.items():
        (root / name).mkdir(parents=True)
        is_image = values.ndim == 4
        chunks = [1 if is_image else 4, *values.shape[1:]]
        about = {"zarr_format": 2, "shape": values.shape, "chunks": chunks, "dtype": values.dtype.str, "order": "C"}
        (root / name / ".zarray").write_text(json.dumps(about | {"compressor": {"id": codec} if is_image else None}))
        for number, start in enumerate(range(0, len(values), chunks[0])):
            chunk = np.resize(values[start : start + chunks[0]], chunks)
            (root / name / ".".join([str(number), *"0" * (values.ndim - 1)])).write_bytes(
                encode(chunk) if is_image else chunk.tobytes()
            )
    (root / ".zgroup").write_text("{}")
    (root / ".zattrs").write_text('{"operator": "me"}')
    return root


FRAMES = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype="u1")
ZARR = {
    "data/camera0_rgb": FRAMES,
    "data/state": np.eye(6),
    "data/action": np.eye(6),
    "meta/episode_ends": np.array([2, 6]),
}


def test_umis_zip_of_jpeg_xl_frames_is_read(tmp_path):
    root = write_zarr(
        tmp_path / "umi.zarr", ZARR, "imagecodecs_jpegxl", lambda c: imagecodecs.jpegxl_encode(c[0], lossless=True)
    )
    dataset = lr.load_dataset(shutil.make_archive(root, "zip", tmp_path, root.name))
    assert np.array_equal(dataset[:]["observation", "camera0_rgb"], FRAMES[[0, 2, 3, 4]].transpose(0, 3, 1, 2))
    assert "keys left out: attrs.operator" in report(dataset)


def test_a_zarr_codec_that_unpickles_is_refused_and_lost_chunks_are_reported(tmp_path):
    with pytest.raises(lr.LeRobotRLError, match="codec 'pickle', which is not read.*keys={'camera0_rgb': None}"):
        lr.load_dataset(write_zarr(tmp_path / "a", ZARR, "pickle", pickle.dumps))
    assert len(lr.load_dataset(tmp_path / "a", keys={"camera0_rgb": None})) == 4
    chunk = write_zarr(tmp_path / "b", ZARR) / "data/camera0_rgb/3.0.0.0"
    for content, message in (
        (numcodecs.Blosc().encode(bytes(10**6)), "data.camera0_rgb. in rows . to . is cut off or damaged"),
        (chunk.read_bytes()[:-5], "is cut off or damaged"),
        (POINTER, "Git LFS"),
    ):
        chunk.write_bytes(content)
        with pytest.raises(lr.LeRobotRLError, match=message):
            lr.load_dataset(tmp_path / "b")
    chunk.unlink()
    assert "chunks of 'data.camera0_rgb' that are not there, read as its fill value: 1" in report(
        lr.load_dataset(tmp_path / "b")
    )


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return file.getvalue()


FOREIGN = {
    "TFRecord": ({"a.tfrecord.gz": b"\x10\0\0\0\0\0\0\0"}, "RLDS.*features.json"),
    "pointers": ({"a/b.bin": POINTER, "c/d.bin": POINTER}, r"\.bin: it is a Git LFS pointer"),
    "pointer as metadata": ({"meta/info.json": POINTER}, "info.json: it is a Git LFS pointer"),
    "video": ({"a.p": b"\0\0\0 ftypisom"}, "a video"),
    "model": ({"sac.zip": zipped("data", "policy.pth")}, "Stable-Baselines3 model.*save_replay_buffer"),
    "weights": ({"a.pt": pickle.dumps({"layer.weight": np.eye(2)})}, r"none of its keys \(layer.weight\)"),
}


@pytest.mark.parametrize(("files", "message"), FOREIGN.values(), ids=FOREIGN)
def test_a_sound_file_of_another_kind_is_named_and_not_called_damaged(tmp_path, files, message):
    for name, content in files.items():
        save(tmp_path / "data" / name, None).write_bytes(content)
    with pytest.raises(lr.LeRobotRLError, match=message) as refusal:
        lr.load_dataset(tmp_path / "data")
    assert "damaged" not in str(refusal.value).replace(str(tmp_path), "")
