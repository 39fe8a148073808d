"""`load_dataset` takes whatever a file could hold."""

import collections
import dataclasses
import threading

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same
from tests.layouts import flat, save, save_hdf5

Step = collections.namedtuple("Step", "reward action next_observation observation done")


def steps_of(table):
    return [{key: column[row] for key, column in table.items()} for row in range(len(table["actions"]))]


def named_tuples(table):
    order = ("rewards", "actions", "next_observations", "observations", "dones")
    return collections.deque(Step(*(step[key] for key in order)) for step in steps_of(table))


def local_class(table):
    @dataclasses.dataclass
    class Log:
        steps: dict
        schedule: object

    return Log(table, lambda: 1)


def tensors(table):
    return {key: torch.tensor(column, requires_grad=column.dtype.kind == "f") for key, column in table.items()}


def tensordict(table):
    return TensorDict(tensors(table), [len(table["actions"])])


@pytest.mark.parametrize(
    "form", [dict, lambda t: [t], steps_of, lambda t: iter(steps_of(t)), named_tuples, local_class, tensors, tensordict]
)
def test_an_object_gives_the_steps_that_its_file_gives(load, form):
    assert_same(lr.load_dataset(form(flat()))[:], load(flat())[:])


def test_open_npz_and_hdf5_files_are_objects(tmp_path, load):
    import h5py

    np.savez(tmp_path / "data.npz", **flat())
    save_hdf5(tmp_path / "data.hdf5", flat())
    for opened in (np.load(tmp_path / "data.npz"), h5py.File(tmp_path / "data.hdf5")):
        with opened:
            assert_same(lr.load_dataset(opened)[:], load(flat())[:])


def test_a_data_frame_is_a_table_and_several_are_merged(load):
    import pandas

    frame = pandas.DataFrame({key: list(column) for key, column in flat().items()})
    assert_same(lr.load_dataset(frame)[:], load(flat())[:])
    assert lr.load_dataset([frame, frame]).num_episodes == 2


def test_an_object_is_converted_once_and_again_when_it_changes(tmp_path, capsys):
    table = flat()
    before = lr.load_dataset(table, tmp_path)
    capsys.readouterr()
    lr.load_dataset(table, tmp_path)
    assert not capsys.readouterr().err
    table["rewards"] = table["rewards"] + 1
    assert torch.equal(lr.load_dataset(table, tmp_path)[:]["next", "reward"], before[:]["next", "reward"] + 1)


def test_objects_merge_with_files_take_options_and_convert(tmp_path):
    assert len(lr.load_dataset([save(tmp_path / "a.pkl", flat(2)), flat(3)])) == 5
    assert len(lr.load_dataset([flat(2), flat(3)], episodes=[1])) == 3
    lr.convert(flat(4), tmp_path / "buffer")
    assert len(lr.load_dataset(tmp_path / "buffer")) == 4


def test_what_is_not_data_is_refused():
    with pytest.raises(lr.LeRobotRLError, match="holds something that is not data.*lock"):
        lr.load_dataset(flat() | {"guard": threading.Lock()})
    with pytest.raises(lr.LeRobotRLError, match="ExperienceReplay is a dataset already"):
        lr.load_dataset(lr.load_dataset(flat()))


def test_a_datasets_own_steps_load_again():
    states = np.arange(12.0).reshape(2, 6, 1)
    data = lr.load_dataset([{"observations": each, "actions": each[1:], "rewards": each[1:, 0]} for each in states])
    again = lr.load_dataset(data[:])
    assert again.num_episodes == 2
    assert again["next", "observation", "state"].equal(data["next", "observation", "state"])
    with pytest.raises(lr.LeRobotRLError, match="mean the same"):
        lr.load_dataset({"obs": states[0], "action": states[0], "episode": [0] * 6, "traj_id": [0, 0, 0, 1, 1, 1]})
