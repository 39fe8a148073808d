"""Every public operation, at a small size and at ten times that, beside a peer. The worst come first.

    python benchmarks/width.py [WORD …] [--steps 50000] [--list]

Words choose the operations whose names contain one. Times are CPU time on one thread: the least of a few turns, which
ours and the peer take in turn. Commands run in this process, but for the two that time the start-up.

A bare peer moves the same bytes with no checks, checksums or syncs. So a ratio shows where to look, and need not be 1.
Growth is the time at the large size over that at the small one, and should be 1 or 10, as the table says.

Left out, since they need an arm, an operator, Ray, a browser or the Hub: `RemoteSampler`, `view`, `hil`, `learner`,
`actor`, `push=true` and the arm's commands. `register_agent` and `register_env` are part of the operations that use
them. formats.py times RLDS and bags.
"""

import argparse
import contextlib
import csv
import functools
import io
import itertools
import logging
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import torch
import zarr
from commands import COMMAND, cpu_seconds
from matplotlib.figure import Figure
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import (
    LazyMemmapStorage,
    ReplayBufferEnsemble,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.envs import GymEnv
from torchrl.modules import MLP, NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from workloads import machine

import lerobot_rl as lr
from lerobot_rl.cli.main import main

LENGTH = 50  # of an episode
WIDTH = 32  # of the state
BATCH = 256
FRAME = (3, 64, 64)
HIDDEN = [64, 64]
ENV = "Pendulum-v1"
STATE = ("observation", "state")
IMAGE = ("observation", "image")
REWARD = ("next", "reward")

TURNS = 3
TURN_SECONDS = 0.03  # a quick operation is repeated for this long
ENOUGH_SECONDS = 0.6  # after which a slow one gets no further turn

Job = Callable[[], object]
Pair = tuple[Job, Job]


def make_episodes(count: int, *, camera: bool = False) -> TensorDict:
    """`[count × LENGTH]` steps. Every other episode succeeds, and is then brighter at its end."""
    seen = TensorDict({"state": torch.randn(count, LENGTH + 1, WIDTH)}, [count, LENGTH + 1])
    done = (torch.arange(LENGTH) == LENGTH - 1).expand(count, LENGTH)[..., None]
    success = done & (torch.arange(count) % 2 == 0)[:, None, None]
    if camera:
        seen["image"] = torch.randint(128, (count, LENGTH + 1, *FRAME), dtype=torch.uint8)
        seen["image"][::2, -1] += 128
    after = {"reward": success.float(), "done": done, "terminated": success, "success": success}
    steps = {
        "observation": seen[:, :-1],
        "action": torch.rand(count, LENGTH, 4) * 2 - 1,
        "next": {"observation": seen[:, 1:], **after},
    }
    return TensorDict(steps, [count, LENGTH]).reshape(-1)


class Data:
    """The same steps in each form that an operation needs. Each form is made when it is first asked for."""

    def __init__(self, steps: int, folder: Path) -> None:
        self.steps = steps
        self.episodes = steps // LENGTH
        self.few = max(steps // 2500, 2)  # episodes with a camera, buffers in a merge, and the like
        self.rounds = max(steps // 2500, 2)  # updates
        self.plays = max(steps // 50_000, 1)  # episodes in an env
        self.folder = folder
        self._names = itertools.count()

    def new_path(self, suffix: str = "") -> Path:
        """In a folder that is emptied after each operation."""
        return self.folder / "out" / f"{next(self._names)}{suffix}"

    def new_buffer(self) -> lr.ExperienceReplay:
        """A full ring that may be changed."""
        return lr.ExperienceReplay(shutil.copytree(self.replay.root, self.new_path()), self.steps)

    def new_stock(self, **options: Any) -> TensorDictReplayBuffer:
        stock = TensorDictReplayBuffer(storage=LazyMemmapStorage(self.steps, scratch_dir=self.new_path()), **options)
        stock.extend(self.tensors)
        return stock

    @functools.cached_property
    def tensors(self) -> TensorDict:
        return make_episodes(self.episodes)

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        keys = {"observations": STATE, "next_observations": ("next", *STATE), "actions": "action"}
        flags = {"rewards": REWARD, "terminals": ("next", "terminated"), "dones": ("next", "done")}
        vectors = {name: self.tensors[key].numpy() for name, key in keys.items()}
        return vectors | {name: self.tensors[key][:, 0].contiguous().numpy() for name, key in flags.items()}

    @functools.cached_property
    def replay(self) -> lr.ExperienceReplay:
        with lr.ExperienceReplay(self.folder / "state", self.steps) as replay:
            for number, part in enumerate(self.tensors.split(100 * LENGTH)):
                replay.extend(part, task=f"task {number % 5}")
        return lr.ExperienceReplay(replay.root, read_only=True)

    @functools.cached_property
    def frames(self) -> TensorDict:
        return make_episodes(self.few, camera=True)

    @functools.cached_property
    def filmed(self) -> lr.ExperienceReplay:
        with lr.ExperienceReplay(self.folder / "camera", len(self.frames)) as replay:
            replay.extend(self.frames)
        return lr.ExperienceReplay(replay.root, read_only=True)

    @functools.cached_property
    def pickled(self) -> Path:
        path = self.folder / "xarm_lift_medium/buffer.pkl"
        path.parent.mkdir()
        path.write_bytes(pickle.dumps(self.arrays))
        return path

    @functools.cached_property
    def run(self) -> Path:
        options = {"online_steps": 200, "warmup_steps": 190, "eval": {"episodes": 1, "videos": 0}}
        return lr.train({"name": "sac", "hidden": HIDDEN}, ENV, None, output_dir=self.folder / "run", **options).folder


class Operation(NamedTuple):
    name: str
    peer: str
    growth: int  # that is to be expected
    prepare: Callable[[Data], Pair]


OPERATIONS: list[Operation] = []
FLAT = 1
LINEAR = 10


def operation(name: str, peer: str, growth: int, *arguments: Any, **options: Any) -> Callable[[Callable], Callable]:
    """Registers a function that takes `Data` and these arguments, and returns our job and the peer's."""

    def register(prepare: Callable) -> Callable:
        OPERATIONS.append(Operation(name, peer, growth, lambda data: prepare(data, *arguments, **options)))
        return prepare

    return register


def command(*arguments: object) -> None:
    if main(list(map(str, arguments))):
        raise RuntimeError(f"lerobot-rl {arguments} failed.")


def in_turn(*jobs: Job) -> Job:
    return lambda: [job() for job in jobs]


# Writing


@operation("extend, an episode", "TorchRL", FLAT)
@operation("extend, through client()", "TorchRL", FLAT, client=True)
def extend(data: Data, client: bool = False) -> Pair:
    replay = data.new_buffer()
    stock = data.new_stock()
    episode = make_episodes(1)
    writer = replay.client() if client else replay
    return lambda: (replay, writer.extend(episode)), lambda: stock.extend(episode)


@operation("extend, all steps at once", "TorchRL", LINEAR)
def extend_all(data: Data) -> Pair:
    return lambda: lr.ExperienceReplay(data.new_path(), data.steps).extend(data.tensors), data.new_stock


@operation("add, an episode of 1 env", "TorchRL", FLAT, 1)
@operation("add, an episode of 64 envs", "TorchRL", FLAT, 64)
@operation("add, an episode of 1,000 envs", "TorchRL", FLAT, 1000)
def add(data: Data, envs: int) -> Pair:
    replay = data.new_buffer()
    stock = data.new_stock()
    steps = make_episodes(envs).reshape(envs, LENGTH).unbind(1)
    return lambda: list(map(replay.add, steps)), lambda: list(map(stock.extend, steps))


@operation("add, then flush or discard", "TorchRL", FLAT)
def unfinished(data: Data) -> Pair:
    replay = data.new_buffer()
    stock = data.new_stock()
    step = make_episodes(1)[0]
    ours = in_turn(lambda: replay.add(step), replay.discard, lambda: replay.add(step), replay.flush)
    return ours, lambda: (stock.add(step), stock.add(step))


# Sampling


class Recent(lr.StepSampler):
    def choose(self, count: int) -> np.ndarray:
        return self.starts.draw(self.generator.random(count) ** 0.25)


def distance(achieved: torch.Tensor, desired: torch.Tensor) -> torch.Tensor:
    return -(achieved - desired).norm(dim=-1)


@operation("sample, uniform", "TorchRL", FLAT)
@operation("sample, n_step", "TorchRL, plain", FLAT, n_step=3)
@operation("sample, offsets", "TorchRL, plain", FLAT, frame_stack=3, action_chunk=8)
@operation("sample, returns_to_go", "TorchRL, plain", FLAT, returns_to_go=True)
@operation("sample, flat", "TorchRL, plain", FLAT, flat=True)
@operation("sample, StepSampler", "TorchRL, plain", FLAT, sampler=Recent())
def sample(data: Data, **options: Any) -> Pair:
    return data.replay.view(batch_size=BATCH, **options).sample, data.new_stock(batch_size=BATCH).sample


@operation("sample, EpochSampler", "TorchRL", FLAT)
def sample_epochs(data: Data) -> Pair:
    ours = data.replay.view(batch_size=BATCH, sampler=lr.EpochSampler())
    return ours.sample, data.new_stock(batch_size=BATCH, sampler=SamplerWithoutReplacement()).sample


@operation("sample, WindowSampler", "TorchRL", FLAT)
def sample_windows(data: Data) -> Pair:
    stock = data.new_stock(batch_size=8 * BATCH, sampler=SliceSampler(slice_len=8, cache_values=True))
    return data.replay.view(batch_size=BATCH, sampler=lr.WindowSampler(8)).sample, stock.sample


@operation("sample and update, PrioritizedSampler", "TorchRL, plain", FLAT)
def sample_by_priority(data: Data) -> Pair:
    view = data.replay.view(batch_size=BATCH, sampler=lr.PrioritizedSampler())
    stock = data.new_stock(batch_size=BATCH)
    return lambda: view.update_priority(view.sample()["index"], torch.rand(BATCH)), stock.sample


@operation("sample, weights", "TorchRL, plain", FLAT)
def sample_by_weight(data: Data) -> Pair:
    view = data.replay.view(batch_size=BATCH, weights=torch.rand(data.episodes))
    return view.sample, data.new_stock(batch_size=BATCH).sample


@operation("sample, Hindsight", "TorchRL, plain", FLAT)
def sample_goals(data: Data) -> Pair:
    replay = data.new_buffer()
    for name in ("achieved_goal", "desired_goal"):
        replay.derive(("observation", name), lambda seen: seen[STATE][:, :3], producer="goal", per_step=True)
    view = replay.view(batch_size=BATCH, hindsight=lr.Hindsight(distance))
    return view.sample, data.new_stock(batch_size=BATCH).sample


@operation("sample, RandomShift", "TorchRL, plain", FLAT)
def sample_shifted(data: Data) -> Pair:
    storage = LazyMemmapStorage(len(data.frames), scratch_dir=data.new_path())
    stock = TensorDictReplayBuffer(storage=storage, batch_size=BATCH)
    stock.extend(data.frames)
    return data.filmed.view(batch_size=BATCH, transform=lr.RandomShift()).sample, stock.sample


@operation("sample, Mix", "TorchRL", FLAT)
def sample_mix(data: Data) -> Pair:
    mix = lr.Mix([data.replay.view(), data.replay.view("success")], [0.5, 0.5])
    stock = ReplayBufferEnsemble(data.new_stock(), data.new_stock(), sample_from_all=True, batch_size=BATCH)
    return lambda: mix.sample(BATCH), stock.sample


@operation("sample, as_dataset()", "TorchRL, plain", FLAT)
def sample_as_dataset(data: Data) -> Pair:
    batches = iter(data.replay.view(batch_size=BATCH).as_dataset())
    return lambda: next(batches), data.new_stock(batch_size=BATCH).sample


@operation("sample after a write, uniform", "TorchRL", FLAT)
@operation("sample after a write, success", "TorchRL, plain", FLAT, "success")
@operation("sample after a write, WindowSampler", "TorchRL, plain", FLAT, sampler=lr.WindowSampler(8))
@operation("sample after a write, EpochSampler", "TorchRL, plain", FLAT, sampler=lr.EpochSampler())
@operation("sample after a write, PrioritizedSampler", "TorchRL, plain", FLAT, sampler=lr.PrioritizedSampler())
@operation("sample after a write, returns_to_go", "TorchRL, plain", FLAT, returns_to_go=True)
def write_and_sample(data: Data, where: str | None = None, **options: Any) -> Pair:
    replay = data.new_buffer()
    view = replay.view(where, batch_size=BATCH, **options)
    episode = make_episodes(1)
    return in_turn(lambda: replay.extend(episode), view.sample), stock_write_and_sample(data)


@operation("sample after each step of 64 envs, unfinished", "TorchRL", FLAT)
def step_and_sample(data: Data) -> Pair:
    replay = data.new_buffer()
    view = replay.view(batch_size=BATCH, unfinished=True)
    stock = data.new_stock(batch_size=BATCH)
    steps = make_episodes(64).reshape(64, LENGTH).unbind(1)
    return (
        lambda: [(replay.add(step), view.sample()) for step in steps],
        lambda: [(stock.extend(step), stock.sample()) for step in steps],
    )


def stock_write_and_sample(data: Data) -> Job:
    stock = data.new_stock(batch_size=BATCH)
    episode = make_episodes(1)
    return in_turn(lambda: stock.extend(episode), stock.sample)


# Reading


@operation("open a buffer", "TensorDict.load_memmap", FLAT)
def open_buffer(data: Data) -> Pair:
    path = data.new_path()
    data.tensors.memmap(path)
    return lambda: len(lr.ExperienceReplay(data.replay.root, read_only=True)), lambda: TensorDict.load_memmap(path)


@operation("replay[:]", "TorchRL", LINEAR)
def read_all(data: Data) -> Pair:
    stock = data.new_stock()
    return lambda: data.replay[:], lambda: stock[:].clone()


@operation("replay[key]", "NumPy copy", LINEAR)
def read_key(data: Data) -> Pair:
    return lambda: data.replay[STATE], data.arrays["observations"].copy


@operation("episodes(), all", "TensorDict slices", LINEAR)
def read_episodes(data: Data) -> Pair:
    def peer() -> int:
        return sum(len(episode.clone()) for episode in data.tensors.split(LENGTH))

    return lambda: sum(map(len, data.replay.episodes())), peer


@operation("len, num_episodes, tasks, schema, labels", "TorchRL's len and a step", FLAT)
def describe(data: Data) -> Pair:
    replay = data.replay
    stock = data.new_stock()
    return (
        lambda: (len(replay), replay.num_episodes, replay.tasks, replay.schema, replay.labels(-1)),
        lambda: (len(stock), stock[0]),
    )


def moments(data: Data) -> list[Any]:
    columns = [data.arrays[name] for name in ("observations", "actions", "rewards")]
    return [(each.mean(0, np.float64), each.std(0, np.float64), each.min(0), each.max(0)) for each in columns]


@operation("statistics()", "NumPy", LINEAR)
def statistics(data: Data) -> Pair:
    return lambda: lr.ExperienceReplay(data.replay.root, read_only=True).statistics(), lambda: moments(data)


@operation("a buffer in Jupyter", "NumPy's moments", LINEAR)
def show(data: Data) -> Pair:
    return data.replay._repr_html_, lambda: moments(data)


def summarise_episodes(data: Data) -> pd.DataFrame:
    steps = pd.DataFrame(np.diff(data.arrays["actions"], axis=0, prepend=0)).assign(reward=data.arrays["rewards"])
    return steps.groupby(np.arange(data.steps) // LENGTH).agg(["sum", "std"])


@operation("table(), computed", "pandas' groupby", LINEAR)
def compute_table(data: Data) -> Pair:
    root = data.new_buffer().root

    def ours() -> None:
        shutil.rmtree(root / "derived", ignore_errors=True)
        lr.ExperienceReplay(root, read_only=True).table()

    return ours, lambda: summarise_episodes(data)


@operation("table(), kept", "pandas' read_parquet", LINEAR)
def read_table(data: Data) -> Pair:
    root = data.new_buffer().root
    path = data.new_path(".parquet")
    lr.ExperienceReplay(root, read_only=True).table().to_parquet(path)
    return lambda: lr.ExperienceReplay(root, read_only=True).table(), lambda: pd.read_parquet(path)


@operation("view, success", "NumPy mask", LINEAR, lambda replay: [replay.view("success")])
@operation("view, task", "NumPy mask", LINEAR, lambda replay: [replay.view(task="task 0")])
@operation("split", "NumPy mask", LINEAR, lambda replay: replay.split(0.2))
def select(data: Data, views: Callable) -> Pair:
    flags = data.arrays["terminals"].reshape(-1, LENGTH)
    return lambda: list(map(len, views(data.replay))), lambda: np.flatnonzero(flags.any(1).repeat(LENGTH))


@operation("view, function", "a loop over TensorDict slices", LINEAR)
def select_by_function(data: Data) -> Pair:
    def is_paid(episode: TensorDict) -> torch.Tensor:
        return episode[REWARD].sum() > 0

    return lambda: len(data.replay.view(is_paid)), lambda: list(map(is_paid, data.tensors.split(LENGTH)))


@operation("view, resize", "torch's interpolate", LINEAR)
def resize(data: Data) -> Pair:
    def ours() -> None:
        shutil.rmtree(data.filmed.root / "derived", ignore_errors=True)
        len(data.filmed.view(resize=32))

    frames = data.frames[IMAGE]
    return ours, lambda: torch.nn.functional.interpolate(frames, 32, mode="bilinear", antialias=True)


@operation("verify()", "zlib.crc32", LINEAR)
def verify(data: Data) -> Pair:
    return data.replay.verify, lambda: [zlib.crc32(path.read_bytes()) for path in data.replay.root.glob("*.bin")]


@operation("dumps and loads", "TorchRL, which copies the steps", FLAT)
def checkpoint(data: Data) -> Pair:
    def save_and_load(buffer: Any) -> None:
        path = data.new_path()
        buffer.dumps(path)
        buffer.loads(path)

    view = data.replay.view()
    stock = data.new_stock()
    return lambda: save_and_load(view), lambda: save_and_load(stock)


@operation("pickle a view", "pickle of a memmapped TensorDict", FLAT)
def send(data: Data) -> Pair:
    view = data.replay.view()
    mapped = data.tensors.memmap(data.new_path())
    return lambda: pickle.loads(pickle.dumps(view)), lambda: pickle.loads(pickle.dumps(mapped))


# Labels and derived columns


def step_cost(steps: TensorDict) -> torch.Tensor:
    return steps[REWARD] - 1


@operation("derive, by episode", "a loop over TensorDict slices, saved", LINEAR, per_step=False)
@operation("derive, per_step", "one call, saved", LINEAR, per_step=True)
def derive(data: Data, per_step: bool) -> Pair:
    replay = data.new_buffer()

    def ours() -> None:
        replay.derive("cost", step_cost, producer="cost", per_step=per_step)
        replay.delete_derived("cost", producer="cost")

    def peer() -> None:
        pieces = [data.tensors] if per_step else data.tensors.split(LENGTH)
        np.save(data.new_path(), torch.cat(list(map(step_cost, pieces))))

    return ours, peer


@operation("derived sample after a write", "TorchRL, plain", FLAT, edited=False)
@operation("derived sample after a write, all edited", "TorchRL, plain", FLAT, edited=True)
def write_and_derive(data: Data, edited: bool) -> Pair:
    replay = data.new_buffer()
    if edited:
        replay.edit(range(data.episodes), success=True)
    replay.derive("cost", step_cost, producer="cost")
    episode = make_episodes(1)
    return in_turn(lambda: replay.extend(episode), lambda: replay.sample(BATCH)), stock_write_and_sample(data)


def sqlite_edit(data: Data, episodes: int) -> Job:
    database = sqlite3.connect(data.new_path())
    database.execute("create table labels (episode integer primary key, reward)")
    rewards = itertools.count()

    def edit() -> None:
        with database:
            database.executemany("replace into labels values (?, ?)", zip(range(episodes), rewards, strict=False))

    return edit


@operation("edit, all episodes", "SQLite", LINEAR)
def edit_all(data: Data) -> Pair:
    replay = data.new_buffer()
    outcomes = itertools.cycle([True, False])
    return lambda: replay.edit(range(data.episodes), success=next(outcomes)), sqlite_edit(data, data.episodes)


@operation("edit, sample and undo", "SQLite and TorchRL", FLAT)
def edit_and_undo(data: Data) -> Pair:
    replay = data.new_buffer()
    edit = sqlite_edit(data, 1)
    ours = in_turn(lambda: replay.edit(3, drop=True), lambda: replay.sample(BATCH), replay.undo)
    return ours, in_turn(edit, data.new_stock(batch_size=BATCH).sample, edit)


@operation("edit, undo, redo and history", "SQLite", FLAT)
def redo(data: Data) -> Pair:
    replay = data.new_buffer()
    edit = sqlite_edit(data, 1)
    ours = in_turn(lambda: replay.edit(3, drop=True), replay.undo, replay.redo, replay.undo, replay.history)
    return ours, in_turn(edit, edit, edit, edit)


@operation("edit, trim_idle of all episodes", "pandas' groupby and SQLite", LINEAR)
def trim_idle(data: Data) -> Pair:
    replay = data.new_buffer()
    peer = in_turn(lambda: summarise_episodes(data), sqlite_edit(data, data.episodes))
    return lambda: replay.edit(range(data.episodes), trim_idle=True), peer


@operation("edit an import, and undo", "SQLite", FLAT)
def edit_import(data: Data) -> Pair:
    demos = lr.load_dataset(shutil.copy(data.pickled, data.new_path(".pkl")), data.new_path())
    edit = sqlite_edit(data, 1)
    return in_turn(lambda: demos.edit(3, drop=True), demos.undo), in_turn(edit, edit)


@operation("edit and sample, in a ring with many evicted edits", "SQLite and TorchRL", FLAT)
def edit_in_a_ring(data: Data) -> Pair:
    replay = lr.ExperienceReplay(data.new_path(), 100 * LENGTH)
    lap = make_episodes(100)
    for _ in range(data.episodes // 50):
        replay.extend(lap)
        replay.edit(replay.episode_numbers(), success=True)
    outcomes = itertools.cycle([False, True])
    ours = in_turn(lambda: replay.edit(-1, success=next(outcomes)), lambda: replay.sample(BATCH))
    return ours, in_turn(sqlite_edit(data, 1), data.new_stock(batch_size=BATCH).sample)


# Datasets


def save_arrays(data: Data, arrays: dict[str, Any]) -> None:
    np.savez(data.new_path(), **arrays)


def pickle_file(data: Data) -> tuple[Path, Callable]:
    return data.pickled, lambda: pickle.loads(data.pickled.read_bytes())


def pickled_episodes(data: Data) -> tuple[Path, Callable]:
    path = data.new_path(".pkl")
    starts = range(0, data.steps, LENGTH)
    path.write_bytes(pickle.dumps([{name: a[s : s + LENGTH] for name, a in data.arrays.items()} for s in starts]))

    def read() -> dict[str, np.ndarray]:
        episodes = pickle.loads(path.read_bytes())
        return {name: np.concatenate([episode[name] for episode in episodes]) for name in data.arrays}

    return path, read


def npz_file(data: Data) -> tuple[Path, Callable]:
    path = data.new_path(".npz")
    np.savez(path, **data.arrays)
    return path, lambda: dict(np.load(path))


def hdf5_file(data: Data) -> tuple[Path, Callable]:
    path = data.new_path(".hdf5")
    with h5py.File(path, "w") as file:
        file.update(data.arrays)

    def read() -> dict[str, np.ndarray]:
        with h5py.File(path) as file:
            return {name: file[name][:] for name in file}

    return path, read


def zarr_store(data: Data) -> tuple[Path, Callable]:
    path = data.new_path(".zarr")
    group = zarr.open_group(path, mode="w")
    for name, array in data.arrays.items():
        group.create_array(name, data=array, chunks=(10_000, *array.shape[1:]))
    return path, lambda: {name: array[:] for name, array in zarr.open_group(path, mode="r").arrays()}


def lerobot_folder(data: Data) -> tuple[Path, Callable]:
    path = data.new_path()
    lr.convert(data.replay.root, path, format="lerobot", fps=10)

    def read() -> dict[str, np.ndarray]:
        table = pq.read_table(path / "data")
        return {name: table[name].combine_chunks().flatten().to_numpy() for name in ("observation.state", "action")}

    return path, read


def table_of_steps(data: Data) -> pd.DataFrame:
    """A tenth of them, since text is slow to write."""
    rows = slice(data.steps // 10)
    states = pd.DataFrame(data.arrays["observations"][rows]).add_prefix("state_")
    actions = pd.DataFrame(data.arrays["actions"][rows]).add_prefix("action_")
    return states.join(actions).assign(reward=data.arrays["rewards"][rows], done=data.arrays["dones"][rows])


def columns_of(table: pa.Table) -> dict[str, np.ndarray]:
    return {name: table[name].to_numpy() for name in table.column_names}


def csv_file(data: Data) -> tuple[Path, Callable]:
    path = data.new_path(".csv")
    pyarrow.csv.write_csv(pa.Table.from_pandas(table_of_steps(data)), path)
    return path, lambda: columns_of(pyarrow.csv.read_csv(path))


def json_lines(data: Data) -> tuple[Path, Callable]:
    path = data.new_path(".jsonl")
    table_of_steps(data).to_json(path, orient="records", lines=True)
    return path, lambda: columns_of(pyarrow.json.read_json(path))


def data_frame(data: Data) -> tuple[pd.DataFrame, Callable]:
    frame = table_of_steps(data)
    return frame, lambda: {name: frame[name].to_numpy() for name in frame}


def arrays_in_memory(data: Data) -> tuple[dict[str, np.ndarray], Callable]:
    return data.arrays, lambda: data.arrays


def own_format(data: Data) -> tuple[Path, Callable]:
    def read(path: Path) -> Iterator[dict[str, np.ndarray]]:
        for table in np.fromfile(path, np.float32).reshape(-1, LENGTH, WIDTH + 4):
            yield {"observations": table[:, :WIDTH], "actions": table[:, WIDTH:]}

    path = data.new_path(".rows")
    np.hstack([data.arrays["observations"], data.arrays["actions"]]).tofile(path)
    lr.register_reader("rows", ".rows", read)
    return path, lambda: {"table": np.fromfile(path, np.float32)}


@operation("load_dataset, pickle", "pickle, then np.savez", LINEAR, pickle_file)
@operation("load_dataset, pickled episodes", "pickle, then np.savez", LINEAR, pickled_episodes)
@operation("load_dataset, npz", "np.load, then np.savez", LINEAR, npz_file)
@operation("load_dataset, HDF5", "h5py, then np.savez", LINEAR, hdf5_file)
@operation("load_dataset, zarr", "zarr, then np.savez", LINEAR, zarr_store)
@operation("load_dataset, LeRobotDataset", "pyarrow, then np.savez", LINEAR, lerobot_folder)
@operation("load_dataset, CSV", "pyarrow, then np.savez", LINEAR, csv_file)
@operation("load_dataset, JSON Lines", "pyarrow, then np.savez", LINEAR, json_lines)
@operation("load_dataset, DataFrame", "np.savez", LINEAR, data_frame)
@operation("load_dataset, arrays in memory", "np.savez", LINEAR, arrays_in_memory)
@operation("load_dataset, register_reader", "np.fromfile, then np.savez", LINEAR, own_format)
def load(data: Data, make_file: Callable) -> Pair:
    path, read = make_file(data)
    return lambda: lr.load_dataset(path, data.new_path()), lambda: save_arrays(data, read())


@operation("load_dataset, cached", "TensorDict.load_memmap", FLAT)
def load_cached(data: Data) -> Pair:
    root = data.new_path()
    lr.load_dataset(data.pickled, root)
    return lambda: lr.load_dataset(data.pickled, root), open_buffer(data)[1]


@operation("SimxarmExperienceReplay, cached", "TensorDict.load_memmap", FLAT)
def load_xarm(data: Data) -> Pair:
    ours = functools.partial(lr.SimxarmExperienceReplay, "xarm_lift_medium", BATCH, root=data.pickled.parents[1])
    ours()
    return ours, open_buffer(data)[1]


@operation("convert, backup", "shutil.copytree", LINEAR, lr.convert)
@operation("convert, drop", "shutil.copytree", LINEAR, functools.partial(lr.convert, drop=[3]))
@operation("convert, task", "shutil.copytree", LINEAR, functools.partial(lr.convert, task="Lift"))
@operation("convert, import option", "shutil.copytree", LINEAR, functools.partial(lr.convert, success=True))
@operation("repair", "shutil.copytree", LINEAR, lr.repair)
@operation("command convert", "shutil.copytree", LINEAR, lambda *paths: command("convert", *paths, "drop=[3]"))
@operation("command repair", "shutil.copytree", LINEAR, functools.partial(command, "repair"))
def copy(data: Data, ours: Callable) -> Pair:
    root = data.replay.root
    return lambda: ours(root, data.new_path()), lambda: shutil.copytree(root, data.new_path())


@operation("convert, a view", "shutil.copytree", LINEAR)
def copy_view(data: Data) -> Pair:
    view = data.replay.view("success")
    return lambda: lr.convert(view, data.new_path()), lambda: shutil.copytree(data.replay.root, data.new_path())


@operation("list_cache and prune_cache", "the files' sizes", FLAT)
def look_at_cache(data: Data) -> Pair:
    root = data.new_path()
    lr.load_dataset(data.pickled, root)
    return lambda: (lr.list_cache(root), lr.prune_cache(root)), lambda: [path.stat() for path in root.rglob("*")]


@operation("convert, drop, with a camera", "shutil.copytree", LINEAR)
def copy_frames(data: Data) -> Pair:
    root = data.filmed.root
    return lambda: lr.convert(root, data.new_path(), drop=[1]), lambda: shutil.copytree(root, data.new_path())


@operation("convert, merge of many", "shutil.copytree", LINEAR)
def merge(data: Data) -> Pair:
    folder = data.new_path()
    with lr.ExperienceReplay(data.new_path(), 10 * LENGTH) as one:
        one.extend(make_episodes(10))
    parts = [shutil.copytree(one.root, folder / str(number)) for number in range(data.few)]
    return lambda: lr.convert(parts, data.new_path()), lambda: shutil.copytree(folder, data.new_path())


@operation("convert, to xarm", "pickle", LINEAR)
def export_pickle(data: Data) -> Pair:
    return (
        lambda: lr.convert(data.replay.root, data.new_path(".pkl")),
        lambda: data.new_path().write_bytes(pickle.dumps(data.arrays)),
    )


@operation("convert, to lerobot", "pyarrow", LINEAR)
def export_lerobot(data: Data) -> Pair:
    def peer() -> None:
        vectors = {name: data.arrays[name] for name in ("observations", "actions")}
        columns = {name: pa.FixedSizeListArray.from_arrays(a.reshape(-1), a.shape[1]) for name, a in vectors.items()}
        pq.write_table(pa.table(columns | {"rewards": data.arrays["rewards"]}), data.new_path())

    return lambda: lr.convert(data.replay.root, data.new_path(), format="lerobot", fps=10), peer


@operation("convert, register_exporter", "np.savez", LINEAR)
def export_own(data: Data) -> Pair:
    lr.register_exporter("states", lambda dataset, path: np.save(path, dataset[STATE]), suffix=".npy")
    return lambda: lr.convert(data.replay.root, data.new_path(".npy")), lambda: save_arrays(data, data.arrays)


@operation("command inspect", "NumPy's moments", LINEAR)
def inspect(data: Data) -> Pair:
    return lambda: command("inspect", data.replay.root), lambda: moments(data)


@operation("command inspect, html", "NumPy's moments", LINEAR)
def inspect_page(data: Data) -> Pair:
    return lambda: command("inspect", data.replay.root, f"html={data.new_path('.html')}"), lambda: moments(data)


@operation("command edit, and undo", "SQLite", FLAT)
def edit_by_command(data: Data) -> Pair:
    root = data.new_buffer().root
    edit = sqlite_edit(data, 1)
    return lambda: (command("edit", root, "drop=[3]"), command("edit", root, "undo=true")), in_turn(edit, edit)


# Envs, agents and runs


def swing(state: np.ndarray) -> np.ndarray:
    return np.clip(state[2:], -1, 1)


def stock_rollouts(data: Data) -> Job:
    env = GymEnv(ENV)
    policy = TensorDictModule(MLP(3, 1, num_cells=HIDDEN), ["observation"], ["action"])
    return torch.no_grad()(lambda: [env.rollout(200, policy) for _ in range(data.plays)])


@operation("make_env", "TorchRL's GymEnv", FLAT)
def make_env(data: Data) -> Pair:
    return lambda: lr.make_env(ENV), lambda: GymEnv(ENV)


@operation("rollout", "TorchRL", LINEAR, lambda *arguments: list(lr.rollout(*arguments)))
@operation("eval_policy", "TorchRL", LINEAR, lr.eval_policy)
def play(data: Data, ours: Callable) -> Pair:
    env = lr.make_env(ENV)
    policy = TensorDictModule(MLP(3, 1, num_cells=HIDDEN), [STATE], ["action"])
    return lambda: ours(env, policy, data.plays), stock_rollouts(data)


@operation("eval_policies, of two", "TorchRL", LINEAR)
def trial(data: Data) -> Pair:
    env = lr.make_env(ENV)
    policies = {name: TensorDictModule(MLP(3, 1, num_cells=HIDDEN), [STATE], ["action"]) for name in "ab"}
    peer = stock_rollouts(data)
    return lambda: lr.eval_policies(env, policies, data.plays, output_dir=data.new_path()), in_turn(peer, peer)


@operation("rollout, make_expert", "TorchRL", LINEAR)
def play_expert(data: Data) -> Pair:
    lr.register_env("swing", lambda: gymnasium.make(ENV), expert=swing)
    env = lr.make_env("swing")
    return lambda: list(lr.rollout(env, lr.make_expert("swing"), data.plays)), stock_rollouts(data)


@operation("command eval", "TorchRL", LINEAR)
def evaluate(data: Data) -> Pair:
    options = [f"checkpoint={data.run}", f"eval.episodes={data.plays}", "eval.videos=0"]
    return lambda: command("eval", *options, f"output_dir={data.new_path()}"), stock_rollouts(data)


@operation("command record", "TorchRL", LINEAR)
def record(data: Data) -> Pair:
    options = [f"checkpoint={data.run}", f"episodes={data.plays}"]
    return lambda: command("record", *options, f"output_dir={data.new_path()}"), stock_rollouts(data)


class Regression(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy = TensorDictModule(MLP(WIDTH, 4, num_cells=HIDDEN), [STATE], ["action"])
        self.policy.known_tasks = []

    def forward(self, batch: TensorDict) -> TensorDict:
        error = self.policy(batch.select(STATE))["action"] - batch["action"]
        return TensorDict(loss_action=error.square().mean())


def train_named(data: Data, updates: int) -> None:
    lr.train({"name": "bc", "hidden": HIDDEN}, None, data.replay, offline_steps=updates, output_dir=data.new_path())


def train_own(data: Data, updates: int) -> None:
    loss = Regression()
    agent = lr.LossAgent(loss.policy, loss, torch.optim.Adam(loss.parameters()))
    lr.train(agent, None, data.replay, offline_steps=updates, output_dir=data.new_path())


def train_by_command(data: Data, updates: int) -> None:
    options = ["agent=bc", "agent.hidden=[64,64]", "env=none", f"dataset.path={data.replay.root}"]
    command("train", *options, f"offline_steps={updates}", f"output_dir={data.new_path()}")


@operation("train, bc", "a torch loop on TorchRL's buffer", LINEAR, train_named)
@operation("train, LossAgent", "a torch loop on TorchRL's buffer", LINEAR, train_own)
@operation("command train", "a torch loop on TorchRL's buffer", LINEAR, train_by_command)
def train_offline(data: Data, ours: Callable) -> Pair:
    stock = data.new_stock(batch_size=BATCH)

    def peer() -> None:
        loss = Regression()
        optimiser = torch.optim.Adam(loss.parameters())
        for _ in range(data.rounds):
            optimiser.zero_grad()
            loss(stock.sample())["loss_action"].backward()
            optimiser.step()

    return lambda: ours(data, data.rounds), peer


def stock_sac(data: Data) -> None:
    env = GymEnv(ENV)
    network = torch.nn.Sequential(MLP(3, 2, num_cells=HIDDEN), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(module, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal)
    loss = SACLoss(actor, ValueOperator(MLP(4, 1, num_cells=HIDDEN), ["observation", "action"]))
    updater = SoftUpdate(loss, tau=0.005)
    optimiser = torch.optim.Adam(loss.parameters())
    stock = TensorDictReplayBuffer(storage=LazyMemmapStorage(data.steps, scratch_dir=data.new_path()))
    for _ in range(data.plays):
        with torch.no_grad():
            stock.extend(env.rollout(200, actor))
        for _ in range(20):
            losses = loss(stock.sample(BATCH))
            optimiser.zero_grad()
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
            optimiser.step()
            updater.step()
    with torch.no_grad():
        env.rollout(200, actor)


@operation("train, sac online", "TorchRL's SACLoss", LINEAR)
def train_online(data: Data) -> Pair:
    agent = {"name": "sac", "hidden": HIDDEN}
    options = {"online_steps": 200 * data.plays, "warmup_steps": 0, "replay_ratio": 0.1}
    scoring = {"episodes": 1, "videos": 0}
    return lambda: lr.train(agent, ENV, None, eval=scoring, output_dir=data.new_path(), **options), lambda: stock_sac(
        data
    )


@operation("make_agent, from a dataset", "NumPy's moments and an MLP", LINEAR)
def make_agent(data: Data) -> Pair:
    def ours() -> None:
        lr.make_agent("bc", dataset=lr.ExperienceReplay(data.replay.root, read_only=True), hidden=HIDDEN)

    return ours, lambda: (moments(data), Regression())


@operation("save_agent and load_agent", "torch.save and torch.load", FLAT)
def save_agent(data: Data) -> Pair:
    agent = lr.load_agent(data.run)

    def peer() -> None:
        path = data.new_path()
        torch.save(agent.state_dict(), path)
        torch.load(path)

    return lambda: lr.load_agent(lr.save_agent(agent, data.new_path())), peer


@operation("export_policy", "torch.export of an MLP", FLAT)
def export_policy(data: Data) -> Pair:
    agent = lr.load_agent(data.run)
    network = MLP(3, 1, num_cells=HIDDEN)

    def peer() -> None:
        torch.export.save(torch.export.export(network, (torch.zeros(3),)), data.new_path(".pt2"))

    return lambda: lr.export_policy(agent, data.new_path(".pt2")), peer


@operation("agent.q and agent.value", "an MLP for each of their passes", FLAT)
def estimate(data: Data) -> Pair:
    agent = lr.load_agent(data.run)
    batch = lr.ExperienceReplay(data.run / "replay", read_only=True).sample(BATCH)
    network = MLP(3, 1, num_cells=HIDDEN)
    passes = 5  # two critics for each, and the actor
    peer = torch.no_grad()(lambda: [network(batch[STATE]) for _ in range(passes)])
    return lambda: (agent.q(batch), agent.value(batch)), peer


@operation("compare", "csv and a NumPy bootstrap", LINEAR, plot=False)
@operation("command compare, with a plot", "the same, and Matplotlib", LINEAR, plot=True)
def compare(data: Data, plot: bool) -> Pair:
    runs = [shutil.copytree(data.run, data.new_path()) for _ in range(3 * data.plays)]

    def by_command() -> None:
        command("compare", *runs, f"plot={data.new_path('.png')}")

    def peer() -> None:
        tables = [list(csv.DictReader((run / "metrics.csv").read_text().splitlines())) for run in runs]
        scores = [float(rows[-1]["avg_sum_reward"]) for rows in tables]
        means = np.random.default_rng(0).choice(scores, (2000, len(scores))).mean(1)
        interval = np.quantile(means, [0.025, 0.975])
        if plot:
            figure = Figure()
            figure.subplots().plot(interval)
            figure.savefig(data.new_path(".png"))

    return by_command if plot else lambda: lr.compare(runs), peer


def small_cnn() -> torch.nn.Module:
    layers = [torch.nn.Conv2d(inputs, 32, 3, 2) for inputs in (3, 32, 32)]
    hidden = [each for layer in layers for each in (layer, torch.nn.ReLU())]
    return torch.nn.Sequential(*hidden, torch.nn.Flatten(), torch.nn.LazyLinear(1))


def classify(data: Data, folder: Path) -> None:
    lr.train_classifier(data.filmed, folder, steps=data.plays, backbone=False)


def classify_by_command(data: Data, folder: Path) -> None:
    command("classifier", data.filmed.root, f"steps={data.plays}", "backbone=false", f"output_dir={folder}")


@operation("train_classifier and load_classifier", "a small CNN in torch", LINEAR, classify)
@operation("command classifier", "a small CNN in torch", LINEAR, classify_by_command)
def classifier(data: Data, train: Callable) -> Pair:
    def ours() -> None:
        folder = data.new_path()
        train(data, folder)
        lr.load_classifier(folder)

    def peer() -> None:
        network = small_cnn()
        frames = data.frames["next"][IMAGE]
        for rows in torch.randint(len(frames), (data.plays, BATCH)):
            logits = network(frames[rows] / 255)
            torch.nn.functional.binary_cross_entropy_with_logits(logits, data.frames[REWARD][rows]).backward()
        with torch.no_grad():
            for episode in frames[: len(frames) // 2].split(LENGTH):
                network(episode / 255)

    return ours, peer


@operation("command --help, with start-up", "python -c 'import hydra'", FLAT, ["train", "--help"], "hydra")
@operation("command doctor, with start-up", "python -c 'import torchrl'", FLAT, ["doctor"], "torchrl")
def start_up(data: Data, arguments: list[str], module: str) -> Pair:
    run = functools.partial(subprocess.run, capture_output=True, check=True)
    return lambda: run([COMMAND, *arguments]), lambda: run([sys.executable, "-c", f"import {module}"])


# Timing


class Result(NamedTuple):
    """Seconds at the small size and at the large one."""

    operation: Operation
    ours: list[float]
    peer: list[float]

    @property
    def ratio(self) -> float:
        return self.ours[1] / self.peer[1]

    @property
    def growth(self) -> float:
        return self.ours[1] / self.ours[0]

    def row(self) -> str:
        times = " | ".join(f"{1000 * seconds:,.2f}" for seconds in (*self.ours, self.peer[1]))
        growth = f"{self.growth:.1f} of {self.operation.growth}"
        return f"| {self.operation.name} | {times} | {self.ratio:.2f} | {growth} | {self.operation.peer} |"


def clock() -> float:
    return time.process_time() + cpu_seconds()


def seconds_per_call(job: Job) -> float:
    start = clock()
    calls = 0
    while clock() - start < TURN_SECONDS:
        job()
        calls += 1
    return (clock() - start) / calls


def least_seconds(jobs: Pair) -> list[float]:
    turns = []
    start = clock()
    while len(turns) < TURNS and clock() - start < ENOUGH_SECONDS:
        turns.append([seconds_per_call(job) for job in jobs])
    return np.min(turns, axis=0).tolist()


def measure(operation: Operation, sizes: list[Data]) -> Result:
    times = []
    for data in sizes:
        (data.folder / "out").mkdir(parents=True)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            jobs = operation.prepare(data)
            if data is sizes[0]:
                in_turn(*jobs)()  # imports and first uses are not timed
            times.append(least_seconds(jobs))
        del jobs
        shutil.rmtree(data.folder / "out")
    ours, peer = np.transpose(times).tolist()
    return Result(operation, ours, peer)


def print_table(title: str, results: list[Result]) -> None:
    print(f"\n| {title} | Small, ms | Large, ms | Peer, large, ms | Ratio | Growth | Peer |")
    print("|---|---|---|---|---|---|---|")
    print(*(result.row() for result in results), sep="\n")


def run(operations: list[Operation], steps: int, scratch: Path) -> None:
    os.environ.update(XDG_CACHE_HOME=str(scratch / "cache"), XDG_DATA_HOME=str(scratch / "data"), OMP_NUM_THREADS="1")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = [Data(steps, scratch / "small"), Data(10 * steps, scratch / "large")]
    print(f"{machine()}; {steps:,} and {10 * steps:,} steps, in episodes of {LENGTH}")
    results = []
    for each in operations:
        results.append(measure(each, sizes))
        print(results[-1].row(), file=sys.stderr)
    print_table("Worst ratio first", sorted(results, key=lambda result: -result.ratio))
    by_growth = sorted(results, key=lambda result: -result.growth / result.operation.growth)
    print_table("Worst growth first", by_growth[:10])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--steps", type=int, default=50_000, help="the small size")
    parser.add_argument("--list", action="store_true", help="print the operations' names")
    given = parser.parse_args()
    chosen = [each for each in OPERATIONS if not given.words or any(word in each.name for word in given.words)]
    if not chosen:
        parser.error("No operation has one of those words in its name; see --list.")
    if given.list:
        print(*(each.name for each in chosen), sep="\n")
    else:
        with tempfile.TemporaryDirectory() as folder:
            run(chosen, given.steps, Path(folder))
