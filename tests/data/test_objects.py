"""Pickled instances, tuples, and replay buffers that are partly written, wrapped, or of several envs."""

import collections
import concurrent.futures
import datetime
import functools
import io
import pathlib
import pickle
import subprocess
import types

import h5py
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import lerobot_rl as lr
from lerobot_rl.data.readers.unpickle import unpickle
from lerobot_rl.testing.crashes import processes
from tests import pickle_fuzz
from tests.layouts import Calls, flat, outline, report, rows, save_hdf5
from tests.pickle_fuzz import Mode, Slotted, Transition, Tripwire

KEYS = ("observations", "actions", "rewards", "next_observations", "dones")


class Memory(collections.deque):
    pass


def buffer(**fields):
    instance = Tripwire()
    vars(instance).update(fields)
    return instance


def log(count, env=0):
    """Steps in episodes of 2, 3, 4, 2, … that tell their env and time; each episode's observations are its own."""
    episode = np.repeat(np.arange(count), np.resize([2, 3, 4], count))[: count + 1]
    time = np.arange(count)
    seen = np.stack([time + 1, episode[:-1], np.full(count, env)], 1).astype("f4")
    table = {"observations": seen, "actions": np.stack([time + 1, -time], 1) / 4, "rewards": time + 0.5}
    return table | {"next_observations": seen + np.float32([1, 0, 0]), "dones": np.diff(episode) > 0}


def assert_holds(dataset, *logs):
    steps = dataset[:]
    found = [steps["observation", "state"], steps["action"], steps["next", "reward"][:, 0]]
    for key, column in zip(KEYS, [*found, steps["next", "observation", "state"]], strict=False):
        assert np.array_equal(column, np.concatenate([table[key] for table in logs])), key
    ends = np.concatenate([[*table["dones"][:-1], True] for table in logs])
    assert np.array_equal(steps["next", "done"][:, 0], ends)


def as_tuples(table, keys=KEYS):
    return list(zip(*(table[key] for key in keys), strict=True))


@pytest.mark.parametrize("protocol", range(6))
def test_an_instance_is_read_by_its_fields_and_none_of_its_code_is_run(tmp_path, protocol):
    oddities = [Mode.FAST, torch.device("cpu"), np.random.default_rng(0), datetime.date(2024, 1, 1), {Mode.FAST: 1}]
    oddities += [pathlib.PurePosixPath("a"), functools.partial(pickle_fuzz.tripwire, 1), types.SimpleNamespace(a=1)]
    saved = buffer(**log(9), oddities=oddities, helper=buffer())
    saved.helper.owner, saved.callback = saved, saved.__setstate__
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(saved, protocol))
    pickle_fuzz.calls.clear()
    dataset = lr.load_dataset(tmp_path / "data.pkl")
    assert not pickle_fuzz.calls
    assert_holds(dataset, log(9))
    assert "pickle of tests.pickle_fuzz.Tripwire" in report(dataset)
    assert "helper.owner" in report(dataset)


def test_instances_with_slots_are_read(load):
    assert len(load([Slotted(np.arange(8.0).reshape(4, 2), np.ones((3, 1)))] * 2)) == 6


@pytest.mark.parametrize("call", [Calls(subprocess.Popen, ["true"]), Calls(pickle_fuzz.tripwire), Calls(eval, "1")])
def test_a_call_for_its_effect_is_refused_even_beside_good_data(load, call):
    with pytest.raises(lr.LeRobotRLError, match=f"refers to .*{call.recipe[0].__name__}, and loading that could run"):
        load(flat(extra=call))


@pytest.mark.slow
def test_a_fuzz_of_pickled_classes_imports_nothing_calls_nothing_and_stays_small():
    with concurrent.futures.ProcessPoolExecutor(1, processes) as process:
        seen = process.submit(pickle_fuzz.fuzz, 600).result()
    assert seen["calls"] == seen["events"] == seen["crashes"] == []
    assert seen["peak"] < 8 * pickle_fuzz.LIMIT
    assert 30 < seen["loaded"] < 570


@pytest.mark.parametrize(
    "use",
    [b"cbuiltins\nlist\nh\x00\x85R", b"cmine\nBuffer\nh\x00\x81", b"cmine\nBuffer\n)\x81h\x01b", b"}h\x00Ns"],
    ids=["copied", "arguments", "state", "key"],
)
def test_a_large_value_that_is_used_again_and_again_is_charged_each_time(use):
    large = b"\x80\x02(" + b"N" * 2000 + b"tq\x00}q\x01(" + b"".join(b"M%c%cN" % divmod(n, 256) for n in range(2000))
    with pytest.raises(lr.LeRobotRLError, match="over the limit"):
        unpickle(io.BytesIO(large + b"u" + use * 100 + b"."), 1 << 20)


# How some well-known buffers name their columns, and what they keep of a count of steps and a capacity.
FILLS = {
    "Spinning Up": (
        "obs_buf act_buf rew_buf obs2_buf done_buf",
        lambda n, most: {"ptr": n % most, "size": min(n, most), "max_size": most},
    ),
    "rlkit": (
        "_observations _actions _rewards _next_obs _terminals",
        lambda n, most: {"_top": n % most, "_size": min(n, most)},
    ),
    "CURL": ("obses actions rewards next_obses dones", lambda n, most: {"idx": n % most, "full": n >= most}),
    "a total": (
        "state_memory action_memory reward_memory new_state_memory terminal_memory",
        lambda n, most: {"mem_cntr": n, "mem_size": most},
    ),
    "size is the capacity": (" ".join(KEYS), lambda n, most: {"pointer": n % most, "size": most}),
}


def ring(table, capacity, blank=0):
    """A naive model: the steps written one by one."""
    stored = {key: np.full((capacity, *column.shape[1:]), blank, column.dtype) for key, column in table.items()}
    for time in range(len(table["actions"])):
        for key, column in table.items():
            stored[key][time % capacity] = column[time]
    return stored


def newest(table, capacity):
    return {key: column[-capacity:] for key, column in table.items()}


@pytest.mark.parametrize("count", [1, 7, 10, 23])
@pytest.mark.parametrize("kind", FILLS)
def test_only_written_rows_are_steps_and_they_come_oldest_first(load, kind, count):
    names, counts = FILLS[kind]
    stored = ring(log(count), 10)
    dataset = load(
        buffer(**{name: stored[key] for name, key in zip(names.split(), KEYS, strict=True)}, **counts(count, 10))
    )
    assert_holds(dataset, newest(log(count), 10))
    assert (f"unwritten rows left out: {10 - count}" in report(dataset)) == (count < 10)


def test_counts_are_found_beside_the_columns_and_outrank_what_unwritten_rows_hold(load, tmp_path):
    assert_holds(load(buffer(dataset_dict=ring(log(7), 10, blank=1), _size=7, _insert_index=7)), log(7))
    with h5py.File(save_hdf5(tmp_path / "data.h5", ring(log(13), 10)), "a") as file:
        file.attrs.update(pos=3, full=True)
    assert_holds(lr.load_dataset(tmp_path / "data.h5"), newest(log(13), 10))


def test_blank_rows_at_the_end_are_left_out_though_no_count_is_known(load):
    assert_holds(load(ring(log(7), 10)), log(7))
    assert_holds(load(ring(log(9), 10) | {"stored_so_far": 9}), log(9))


@pytest.mark.parametrize("numbers", [{"size": 4}, {"index": 4, "length": 9}, {"count": 4}, {"idx": 4, "size": 4}])
def test_numbers_that_only_look_like_counts_lose_no_step(load, numbers):
    assert_holds(load(log(9) | numbers), log(9))


def test_a_true_step_of_zeros_is_kept(load):
    cells = {"observations": [2, 1, 0, 0], "next_observations": [1, 0, 0, 0], "actions": [1, 1, 0, 0]}
    assert len(load({key: np.array(column) for key, column in cells.items()})) == 4


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("layout", ["arrays", "steps", "tensordict", "turns"])
def test_envs_that_ran_side_by_side_are_kept_apart(load, layout, envs):
    logs = [log(8, env) for env in range(envs)]
    table = {key: np.stack([own[key] for own in logs], 1) for key in KEYS}
    if layout == "steps":
        table = [dict(zip(KEYS, step, strict=True)) for step in as_tuples(table)]
    elif layout == "tensordict":
        table = TensorDict(table, [8, envs]).permute(1, 0).contiguous()
    elif layout == "turns":
        table = {key: np.concatenate(column) for key, column in table.items()} | {
            "env_id": np.resize(range(envs), 8 * envs)
        }
    assert_holds(load(table), *logs)


@pytest.mark.parametrize("order", [KEYS, [KEYS[n] for n in (0, 1, 3, 2, 4)], [KEYS[n] for n in (4, 2, 3, 0, 1)]])
@pytest.mark.parametrize("flag", [bool, float])
def test_tuples_are_read_in_any_order_that_their_values_show(load, order, flag):
    table = log(9) | {"dones": log(9)["dones"].astype(flag)}
    dataset = load(collections.deque(as_tuples(table, order)))
    assert_holds(dataset, log(9))
    assert "rows read as (" in report(dataset)


@pytest.mark.parametrize(
    "hold",
    [
        lambda steps: Memory(Transition(*step) for step in steps),
        lambda steps: buffer(memory=[*steps[6:], *steps[:6]], position=3, capacity=9, shape=[(1, 2, 3)]),
        lambda steps: buffer(memory=collections.deque(steps), count=13, capacity=9),
        lambda steps: buffer(storage=[*steps, None, None]),
        lambda steps: [steps[:2], steps[2:5], steps[5:]],
        lambda steps: tuple(map(np.array, zip(*steps, strict=True))),
        lambda steps: np.array([[*step, {}] for step in steps], object),
    ],
    ids=["named", "ring", "queue", "padded", "episodes", "columns", "objects"],
)
def test_tuples_are_found_wherever_they_are_held(load, hold):
    assert_holds(load(hold(as_tuples(log(9)))), log(9))


def test_discrete_actions_two_flags_and_a_missing_next_state_are_understood(load):
    table = log(9) | {"actions": np.arange(9) % 2, "cut": rows(4, length=9)}
    table["dones"] &= ~table["cut"]
    dataset = load(as_tuples(table, [*KEYS, "cut"]))
    assert outline(dataset) == [(2, "terminated"), (3, "truncated"), (4, "terminated")]
    assert dataset[:]["action"].tolist() == table["actions"].tolist()
    as_tutorial = [
        (torch.tensor(seen[None]), torch.tensor([[action]]), None if done else torch.tensor(after[None]), torch.ones(1))
        for seen, action, _, after, done in as_tuples(log(9) | {"actions": table["actions"]})
    ]
    assert outline(load(as_tutorial)) == [(2, "terminated"), (3, "terminated"), (4, "terminated")]


def test_tuples_that_cannot_be_told_apart_are_named_by_position(load):
    table = log(9) | {"actions": np.arange(9.0)}
    with pytest.raises(lr.LeRobotRLError, match=r"1: float64, 2: float64.*cannot be told apart.*keys={0: "):
        load(as_tuples(table))
    assert_holds(load(as_tuples(table), keys=dict(enumerate(KEYS))), table | {"actions": np.arange(9.0)[:, None]})
