"""Files that are damaged, or made to do harm."""

import collections
import contextlib
import gzip
import io
import os
import pickle
import struct
import sys
import types
import zipfile

import h5py
import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.unpickle import unpickle
from tests import layouts
from tests.layouts import Calls, flat


def load_bytes(content):
    return unpickle(io.BufferedReader(io.BytesIO(content)), 1 << 28)


def saved(save, value):
    save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "wrap",
    [
        pickle.dumps,
        lambda trap: gzip.compress(pickle.dumps(trap, 0)),
        lambda trap: pickle.dumps(np.array([trap], object)),
        lambda trap: saved(torch.save, trap),
        lambda trap: saved(lambda value, file: np.savez(file, actions=np.array([value], object)), trap),
        lambda trap: pickle.dumps(Calls(torch.storage._load_from_bytes, pickle.dumps(trap))),
    ],
    ids=["pickle", "gzip", "object array", "torch", "npz", "inside a tensor"],
)
def test_code_in_a_file_is_named_and_never_run(tmp_path, wrap):
    (tmp_path / "data.pkl").write_bytes(wrap(Calls(os.mkdir, str(tmp_path / "ran"))))
    with pytest.raises(lr.LeRobotRLError, match="data.pkl: it refers to posix.mkdir"):
        lr.load_dataset(tmp_path / "data.pkl")
    assert not (tmp_path / "ran").exists()


def test_allowed_values_come_back_equal():
    tensor = torch.arange(24.0).reshape(2, 3, 4)
    value = {
        "tensors": [tensor[1, :, ::2], tensor.mT, tensor.bfloat16(), torch.nn.Parameter(tensor)],
        "containers": [collections.OrderedDict(a=1), collections.defaultdict(list, b=[2]), collections.deque([3], 5)],
        "scalars": [np.float64(0.5), np.bool_(True), np.str_("é"), b"\xff", b""],
        "arrays": [np.zeros((0, 3)), np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2), np.array(["a", "bc"])],
    }
    for protocol in range(6):
        loaded = load_bytes(pickle.dumps(value, protocol))
        assert [t.tolist() for t in loaded["tensors"]] == [t.tolist() for t in value["tensors"]]
        assert loaded["containers"] == [{"a": 1}, {"b": [2]}, [3]]
        assert loaded["scalars"] == value["scalars"]
        assert all(map(np.array_equal, loaded["arrays"], value["arrays"]))


@pytest.mark.parametrize("protocol", [4, 5])
def test_many_small_arrays_come_back_as_the_real_unpickler_gives_them(protocol):
    random, arrays = np.random.default_rng(0), []
    for _ in range(1500):
        shape = [
            *random.choice([0, 1, 2, 3, 3, 300], size=random.integers(2)),
            *random.integers(3, size=random.integers(2)),
        ]
        array = np.asarray(random.random(shape) * 2).astype(random.choice(["f4", ">f8", "?", "u1", "U2", "O"]))
        arrays.append(arrays[random.integers(len(arrays))] if arrays and random.random() < 0.2 else array)
    arrays += [np.arange(6).reshape(2, 3).T, np.arange(24).reshape(2, 3, 4), np.ones((1, 2, 1, 2))]
    loaded = load_bytes(pickle.dumps(arrays, protocol))
    assert [(a.dtype.name, a.shape, a.tolist()) for a in loaded] == [
        (a.dtype.name, a.shape, a.tolist()) for a in arrays
    ]


def test_jax_arrays_are_read_without_jax(monkeypatch):
    def _reconstruct_array():
        pass

    _reconstruct_array.__module__, _reconstruct_array.__qualname__ = "jax._src.array", "_reconstruct_array"
    for name in ("jax", "jax._src", "jax._src.array"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(_reconstruct_array=_reconstruct_array))
    content = pickle.dumps(Calls(_reconstruct_array, *np.arange(3.0).__reduce__(), {"weak_type": False}))
    assert load_bytes(content).tolist() == [0, 1, 2]


def test_pickles_appended_to_one_file_are_all_read(tmp_path):
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(flat(3)) + pickle.dumps(flat(4)))
    assert [len(episode) for episode in lr.load_dataset(tmp_path / "data.pkl").episodes()] == [3, 4]


def repeated(depth):
    value = [0.0] * 10
    for _ in range(depth):
        value = [value] * 10
    return value


def containing_itself():
    value = []
    value.append(value)
    return value


def npz_claiming(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("actions.npy", header.getvalue())
    return file.getvalue()


def hdf5_with(build):
    with h5py.File(file := io.BytesIO(), "w") as root:
        build(root)
    return file.getvalue()


RECONSTRUCT = np.zeros(1).__reduce__()[0]
REFUSED = {
    "empty": (b"", "is empty"),
    "cut off": (pickle.dumps(flat())[:-40], "cut off"),
    "cut-off gzip": (gzip.compress(pickle.dumps(flat()))[:-30], "cut off"),
    "cut-off npz": (saved(lambda value, file: np.savez(file, **value), flat())[:-99], "cut off"),
    "cut-off hdf5": (hdf5_with(lambda root: root.update(flat()))[:-99], "truncated"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    "web page": (b"<!DOCTYPE html><html>", "web page"),
    "text": (b"Not found\n", "text, but not a table"),
    "claimed bytes": (b"\x80\x05\x8e" + struct.pack("<Q", 1 << 50), "over the limit"),
    "claimed bytearray": (b"\x80\x05\x96" + struct.pack("<Q", 1 << 50), "over the limit"),
    "claimed in gzip": (gzip.compress(b"\x80\x05\x8e" + struct.pack("<Q", 1 << 34) + bytes(10**6)), "over the limit"),
    "claimed npz": (npz_claiming((10**12,)), "over the limit"),
    "claimed hdf5": (hdf5_with(lambda root: root.create_dataset("actions", (10**12, 2), "f4", chunks=(9, 2))), "limit"),
    "linked hdf5": (hdf5_with(lambda root: root.update(actions=h5py.ExternalLink("other.h5", "/a"))), "another file"),
    "looped hdf5": (hdf5_with(lambda root: root.update(again=root)), "nested more than 32"),
    "huge memo": (b"\x80\x02Nr\xff\xff\xff\x7f.", "holds a NoneType"),
    "repeated lists": (pickle.dumps({"actions": repeated(12)}), "over the limit"),
    "deep lists": (b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b".", "nested more than 32"),
    "deep key": (b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "nested more than 32"),
    "self-containing": (pickle.dumps(containing_itself()), "contain themselves"),
    "made-up pointers": (pickle.dumps(Calls(np.ndarray, (1,), "O", b"\x01" * 8)), "refers to numpy.ndarray"),
    "short object array": (
        pickle.dumps(Calls(RECONSTRUCT, np.ndarray, (0,), b"b", state=(1, (99,), np.dtype(object), False, []))),
        "damaged",
    ),
    "huge bytearray": (pickle.dumps(Calls(bytearray, 1 << 40)), "damaged"),
    "unknown class": (pickle.dumps(types.SimpleNamespace()), "types.SimpleNamespace"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_files_get_an_error_that_names_the_cause(tmp_path, content, message):
    (tmp_path / "data.pkl").write_bytes(content)
    with pytest.raises(lr.LeRobotRLError, match=f"data.pkl: .*{message}"):
        lr.load_dataset(tmp_path / "data.pkl")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "layout", [layouts.xarm, layouts.serl, layouts.trajectories, layouts.lerobot_2024_without_next, layouts.npz]
)
def test_mutated_files_load_or_give_a_clean_error(tmp_path, layout):
    random, path, loaded = np.random.default_rng(0), tmp_path / "data.pkl", 0
    for _ in range(8):
        habits = layouts.Habits(random)
        habits.open = open
        original = layout(path, layouts.random_dataset(random, size=(2, 2))[:2], habits).read_bytes()
        for _ in range(40):
            content = bytearray(original)
            for place in random.integers(len(content), size=random.integers(1, 4)):
                content[place : place + random.choice([0, 1, 1, 1, 9])] = random.bytes(random.choice([0, 1, 1, 1]))
            path.write_bytes(content)
            with contextlib.suppress(lr.LeRobotRLError):
                loaded += bool(list(read_episodes([path], ImportOptions())))
    assert 0 < loaded < 300
