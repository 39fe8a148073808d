"""RLDS datasets: a real one, and others whose records the `tfrecord` package wrote."""

import contextlib
import io
import json
import struct
import sys
import zlib

import numpy as np
import PIL.Image
import pytest
import tfrecord

import lerobot_rl as lr
from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.testing.rlds import features, image, tensor, write_rlds

FLAGS = dict.fromkeys(("is_first", "is_last", "is_terminal"), tensor("bool"))
OBSERVED = {"state": tensor("float32", 2)}
STEPS = {"action": tensor("float32", 2), "reward": tensor("float32"), "discount": tensor("float32"), **FLAGS}


def encoded(pixels, form):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), form)
    return file.getvalue()


def episode(number, rows=4, **more):
    """Its first action and reward are zeros, as the fillers of formats that store them late are."""
    row = np.arange(rows, dtype=float)
    steps = {"observation/state": np.c_[row * 0 + number, row], "action": np.c_[row, -row], "reward": row}
    steps |= {"discount": row * 0 + 1, "is_first": row == 0, "is_last": row == rows - 1, "is_terminal": row == rows - 1}
    return {f"steps/{key}": values for key, values in (steps | more).items()}


def write(folder, splits, observed=OBSERVED):
    return write_rlds(folder, STEPS | {"observation": features(observed)}, splits)


@pytest.fixture
def dataset(tmp_path):
    splits = {"train": [[episode(0), episode(1)], [episode(2)], [episode(3)]], "val": [[episode(9)]]}
    return write(tmp_path / "my_robot/1.0.0", splits)


def shard(folder, number):
    return folder / f"my_robot-train.tfrecord-{number:05}-of-00003"


def numbers_in(data):
    return data["observation", "state"][data["next", "done"][:, 0], 0].tolist()


def test_bridge_gives_what_the_tfrecord_package_reads(real_data):
    folder = real_data / "rlds_bridge"
    data = lr.load_dataset(folder)
    records = list(tfrecord.tfrecord_loader(str(next(folder.glob("*/*tfrecord*"))), None))
    assert (data.num_episodes, len(data)) == (25, 225)
    assert not data["next", "reward"].any() and not data["next", "terminated"].any()
    for key, theirs, rows in (
        ("action", "steps/action", slice(9)),
        (("observation", "state"), "steps/observation/state", slice(9)),
        (("next", "observation", "state"), "steps/observation/state", slice(1, 10)),
    ):
        assert np.array_equal(data[key], np.concatenate([record[theirs].reshape(10, 7)[rows] for record in records]))
    for camera in (f"image_{number}" for number in range(4)):
        frame = np.asarray(PIL.Image.open(io.BytesIO(records[1][f"steps/observation/{camera}"][2])))
        assert np.abs(data[11]["observation", camera].permute(1, 2, 0).numpy() - frame.astype(int)).mean() < 2
    assert {record["steps/language_instruction"][0].decode() for record in records} - {""} <= set(data.tasks)
    with pytest.raises(lr.LeRobotRLError, match="no TFRecord file of its split 'val'.*train"):
        lr.load_dataset(folder, split="val")


def test_a_rows_reward_follows_its_action(dataset):
    data = lr.load_dataset(dataset.parent)
    assert numbers_in(data) == [0, 1, 2, 3]
    assert data["observation", "state"][:, 1].tolist() == data["action"][:, 0].tolist() == [0, 1, 2, 3] * 4
    assert data["next", "reward"][:, 0].tolist() == [0, 1, 2, 3] * 4
    assert data["next", "terminated"].sum() == 4


def test_a_last_row_of_fillers_is_only_the_final_observation(tmp_path):
    filled = episode(0, action=np.array([[1.0, 1], [2, 2], [3, 3], [0, 0]]), reward=np.array([0.0, 0, 5, 0]))
    data = lr.load_dataset(write(tmp_path / "data", {"train": [[filled]]}))
    assert data["next", "observation", "state"][:, 1].tolist() == [1, 2, 3]
    assert data["next", "terminated"][:, 0].tolist() == [False, False, True]


def test_a_split_episodes_or_shards_can_be_chosen(dataset):
    assert numbers_in(lr.load_dataset(dataset, split="val")) == [9]
    assert numbers_in(lr.load_dataset(dataset, episodes=[1, 3])) == [1, 3]
    assert numbers_in(lr.load_dataset(dataset / "*train.tfrecord-0000[12]*")) == [2, 3]
    with pytest.raises(lr.LeRobotRLError, match="no split 'vall'.*'val'"):
        lr.load_dataset(dataset, split="vall")
    with pytest.raises(lr.LeRobotRLError, match="split= does not apply"):
        lr.load_dataset("so101_lift", split="val")


def test_missing_shards_need_partial_and_episodes_keep_their_numbers(dataset):
    shard(dataset, 1).unlink()
    with pytest.raises(lr.LeRobotRLError, match="of the 3 shards.*partial=True"):
        lr.load_dataset(dataset)
    assert numbers_in(lr.load_dataset(dataset, partial=True, drop=[0])) == [1, 3]
    assert numbers_in(lr.load_dataset(dataset, partial=True, episodes=[3])) == [3]


def test_each_kind_of_feature_is_decoded_and_jpeg_keeps_its_bytes(tmp_path):
    random = np.random.default_rng(0)
    colour = random.integers(256, size=(4, 8, 10, 3), dtype=np.uint8)
    depth = random.random((4, 8, 10, 1), np.float32)
    levels = random.integers(1 << 16, size=(4, 8, 10), dtype=np.uint16)
    jpegs = [encoded(frame, "JPEG") for frame in colour]
    stored = {
        "front": (image("uint8", -1, -1, 3), jpegs),
        "wrist": (image("uint8", 8, 10, 3), [encoded(frame, "PNG") for frame in colour]),
        "depth": (image("float32", 8, 10, 1), [encoded(frame.view(np.uint8), "PNG") for frame in depth]),
        "far": (image("uint16", 8, 10, 1), [encoded(frame, "PNG") for frame in levels]),
        "force": (tensor("float64", 2, encoding="zlib"), [zlib.compress(row.tobytes()) for row in np.eye(4)[:, :2]]),
        "natural_language_instruction": ({"text": {}}, ["öffne".encode()] * 4),
    }
    steps = episode(0, **{f"observation/{key}": values for key, (_, values) in stored.items()})
    folder = write(tmp_path / "data", {"train": [[steps]]}, OBSERVED | {key: kind for key, (kind, _) in stored.items()})
    data = lr.load_dataset(folder, root=tmp_path / "cache")
    assert np.array_equal(data["observation", "wrist"], colour.transpose(0, 3, 1, 2))
    assert np.array_equal(data["observation", "depth"], depth[..., 0])
    assert np.array_equal(data["observation", "far"], levels)
    assert np.array_equal(data["observation", "force"], np.eye(4)[:, :2])
    assert data.tasks == ["öffne"]
    cached = b"".join(file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file())
    assert all(jpeg in cached for jpeg in jpegs)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-30] + b"?" + content[-29:], "record 1 fails its checksum"),
        (lambda content: b"\xff" + content[1:], "length of record 0 fails its checksum"),
        (lambda content: content[:-1], "cut off in record 1"),
        (lambda content: content[: len(content) // 2], "has 1 episodes, but dataset_info.json lists 2"),
        (lambda content: (size := struct.pack("<Q", 1 << 60)) + tfrecord.TFRecordWriter.masked_crc(size), "cut off"),
    ],
)
def test_damage_is_refused(dataset, spoil, message):
    shard(dataset, 0).write_bytes(spoil(shard(dataset, 0).read_bytes()))
    with pytest.raises(lr.LeRobotRLError, match=f"00000-of-00003: .*{message}"):
        lr.load_dataset(dataset)


def test_a_tensor_past_the_limit_is_refused_unread(tmp_path):
    steps = episode(0, **{"observation/grid": [zlib.compress(b"\0")] * 4})
    observed = OBSERVED | {"grid": tensor("uint8", 1 << 20, 1 << 20, encoding="zlib")}
    with pytest.raises(lr.LeRobotRLError, match="'observation.grid' would take .* over the limit"):
        lr.load_dataset(write(tmp_path / "data", {"train": [[steps]]}, observed))


def test_the_cache_of_one_shard_notices_its_features(dataset):
    assert lr.load_dataset(shard(dataset, 1))["observation", "state"].shape == (4, 2)
    declared = dataset / "features.json"
    declared.write_text(declared.read_text().replace('"state"', '"pose"'))
    with pytest.raises(lr.LeRobotRLError, match="lacks 'observation.pose'"):
        lr.load_dataset(shard(dataset, 1))


def test_the_missing_extra_is_named(dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "crc32c", None)
    with pytest.raises(lr.LeRobotRLError, match=r"lerobot_rl\[rlds\]"):
        lr.load_dataset(dataset)


def test_mutated_records_and_features_load_or_give_a_clean_error(tmp_path, rounds=200):
    """Each record gets a true checksum, so that the damage reaches the parser."""
    random = np.random.default_rng(0)
    frames = {form: [encoded(np.zeros((4, 4, 3), np.uint8), form)] * 4 for form in ("JPEG", "PNG")}
    steps = episode(0, **{f"observation/{form}": files for form, files in frames.items()})
    folder = write(tmp_path / "data", {"train": [[steps]]}, OBSERVED | dict.fromkeys(frames, image("uint8", 4, 4, 3)))
    path = next(folder.glob("*tfrecord*"))
    original, declared = path.read_bytes()[12:-4], (folder / "features.json").read_text()
    checksum, loaded = tfrecord.TFRecordWriter.masked_crc, 0
    for _ in range(rounds):
        record, words = bytearray(original), declared.split('"')
        if random.random() < 0.5:
            record[random.integers(len(record))] = random.integers(256)
        else:
            others = [*words[1::2], "0", "-1", "-7", "9" * 30, "zlib", "bytes", "text", "uint16"]
            words[2 * random.integers(len(words) // 2) + 1] = random.choice(others)
        size = struct.pack("<Q", len(record))
        path.write_bytes(size + checksum(size) + record + checksum(bytes(record)))
        (folder / "features.json").write_text(json.dumps(json.loads('"'.join(words))))
        with contextlib.suppress(lr.LeRobotRLError):
            loaded += bool(list(read_episodes([folder], ImportOptions())))
    assert 0 < loaded < rounds
