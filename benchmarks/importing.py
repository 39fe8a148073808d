"""The time and memory of importing datasets. Each measurement runs in a fresh process, after its imports.

python benchmarks/importing.py
python benchmarks/importing.py short    # many short episodes against a few long ones

The data is generated, at the size of xarm_lift_medium. Memory is the peak of anonymous memory. The peer copies each
episode into a stock memmap TensorDict, with no checks or syncs.
"""

import concurrent.futures
import multiprocessing
import os
import pickle
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import torch
from tensordict import TensorDict
from workloads import PeakMemory, machine, seconds

from lerobot_rl import convert, load_dataset
from lerobot_rl.data.limits import size_limit
from lerobot_rl.data.readers.unpickle import unpickle

EPISODE = 25


def xarm_table(steps: int) -> dict:
    random, episodes = np.random.default_rng(0), steps // EPISODE
    seen = {
        "rgb": random.integers(256, size=(episodes, EPISODE + 1, 3, 84, 84), dtype=np.uint8),
        "state": random.random((episodes, EPISODE + 1, 4), np.float32),
    }
    return {
        "observations": {key: np.concatenate(value[:, :-1]) for key, value in seen.items()},
        "next_observations": {key: np.concatenate(value[:, 1:]) for key, value in seen.items()},
        "actions": random.random((steps, 4), np.float32),
        "rewards": random.random(steps, np.float32),
        "dones": np.arange(steps) % EPISODE == EPISODE - 1,
        "masks": np.ones(steps, np.float32),
    }


def write_sources(folder: Path, steps: int) -> dict[str, Path]:
    table, paths = xarm_table(steps), {kind: folder / f"{steps}.{kind}" for kind in ("pickle", "hdf5", "video")}
    with paths["pickle"].open("wb") as file:
        pickle.dump(table, file, protocol=4)
    with h5py.File(paths["hdf5"], "w") as file:
        for key, value in TensorDict(table).flatten_keys("/").items():
            file[key] = value.numpy()
    convert(paths["hdf5"], paths["video"], format="lerobot", fps=15)
    return paths


def unchecked_copy(path: Path, folder: Path) -> None:
    """The baseline: each episode assigned into a stock memmap TensorDict, with no check and no sync."""
    with path.open("rb") as file:
        table = unpickle(file, size_limit(path.stat().st_size))
    data = TensorDict(table, [len(table["actions"])])
    stored = data[0].expand(len(data)).memmap_like(folder)
    for start in range(0, len(data), EPISODE):
        stored[start : start + EPISODE] = data[start : start + EPISODE]


def _measure(action: Callable[[Path, Path], object], path: Path, folder: Path) -> tuple[float, float]:
    torch.set_num_threads(1)
    with PeakMemory() as memory:
        elapsed = seconds(action, path, folder)
    return elapsed, memory.megabytes


def measure(
    action: Callable[[Path, Path], object], path: Path, folder: Path, *, fresh: bool = True
) -> tuple[float, float]:
    """Seconds, and peak anonymous megabytes."""
    if fresh:
        shutil.rmtree(folder, ignore_errors=True)
    os.sync()  # so that nobody pays for another's writes
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, action, path, folder).result()


def episode_layouts(episodes: int, length: int) -> dict[str, object]:
    random = np.random.default_rng(0)
    seen = random.random((episodes, length + 1, 8), np.float32)
    table = {"observations": seen[:, :-1], "next_observations": seen[:, 1:]}
    table |= {"actions": random.random((episodes, length, 2), np.float32), "rewards": seen[:, 1:, 0]}
    table["terminals"] = np.tile(np.arange(length) == length - 1, (episodes, 1))
    return {
        "flat arrays": {key: np.concatenate(column) for key, column in table.items()},
        "`[episode, step]` arrays": {key: column.copy() for key, column in table.items()},
        "a list of dicts": [
            {key: column[number].copy() for key, column in table.items()} for number in range(episodes)
        ],
    }


def compare_short_with_long(folder: Path) -> None:
    """In CPU time, as the least of three rounds in which the two take turns."""
    paths: dict[str, list[Path]] = {}
    for episodes in (1_000, 100_000):
        for number, (layout, value) in enumerate(episode_layouts(episodes, 1_000_000 // episodes).items()):
            paths.setdefault(layout, []).append(path := folder / f"{number}_{episodes}.pkl")
            path.write_bytes(pickle.dumps(value))
    del value

    def cpu_seconds(path: Path) -> float:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        start = time.process_time()
        load_dataset(path, folder / "cache")
        return time.process_time() - start

    for layout, pair in paths.items():
        long, short = np.min([list(map(cpu_seconds, pair)) for _ in range(3)], axis=0)
        print(f"| {layout} | {long:.2f} s | {short:.2f} s | {short / long:.1f}× |")


if __name__ == "__main__" and sys.argv[1:] == ["short"]:
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        compare_short_with_long(Path(scratch))
elif __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = Path(scratch), Path(scratch, "cache")
        small, large = write_sources(folder, 2_000), write_sources(folder, 20_000)
        rounds = [
            [measure(action, large["pickle"], cache) for action in (unchecked_copy, load_dataset)] for _ in range(5)
        ]
        baseline, ours = (statistics.median(run[0] for run in runs) for runs in zip(*rounds, strict=True))
        size, peak = large["pickle"].stat().st_size / 1e6, max(pair[1][1] for pair in rounds)
        print(f"{size:.0f} MB pickle: {ours:.2f} s, {ours / baseline:.2f}× the unchecked copy's {baseline:.2f} s")
        print(f"peak anonymous memory {peak:.0f} MB, {peak / size:.2f}× the file")
        print(f"reopening takes {1000 * measure(load_dataset, large['pickle'], cache, fresh=False)[0]:.0f} ms")
        for kind in small:
            (few, little), (many, much) = (measure(load_dataset, paths[kind], cache) for paths in (small, large))
            print(f"| {kind} | {few:.2f} s, {little:.0f} MB | {many:.2f} s, {much:.0f} MB | {many / few:.1f}× |")
