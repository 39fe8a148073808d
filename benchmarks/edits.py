"""What edits cost, in CPU seconds, for a buffer and for an imported file: python benchmarks/edits.py

Each figure is taken at two sizes, so that a cost which grows faster than the job shows.
"""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import lerobot_rl as lr

STEPS = 10


def seconds(job: Callable[[], object]) -> float:
    began = time.process_time()
    job()
    return time.process_time() - began


def measure(path: Path, episodes: int) -> dict[str, float]:
    dataset = lr.load_dataset(path, batch_size=256)
    figures = {"1,000 batches": seconds(lambda: [dataset.sample() for _ in range(1000)])}
    singles = range(episodes // 50)
    figures["a fiftieth dropped, one by one"] = seconds(lambda: [dataset.edit(n, drop=True) for n in singles])
    figures["all given a task"] = seconds(lambda: dataset.edit(range(episodes), task="lift"))
    figures["that undone"] = seconds(dataset.undo)
    figures["all marked as successes"] = seconds(lambda: dataset.edit(range(episodes), success=True))
    figures["one more edit"] = seconds(lambda: dataset.edit(-1, drop=True))
    figures["opened with those edits"] = seconds(lambda: len(lr.load_dataset(path)))
    return figures


def main() -> None:
    columns = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        os.environ.update(XDG_CACHE_HOME=f"{folder}/cache", XDG_DATA_HOME=f"{folder}/data")
        for episodes in (10_000, 100_000):
            states, actions = np.random.default_rng(0).random((2, episodes * STEPS, 4), "f4")
            ends = np.arange(len(states)) % STEPS == STEPS - 1
            file, buffer = Path(folder, f"{episodes}.npz"), Path(folder, f"buffer{episodes}")
            np.savez(file, observations=states, actions=actions, rewards=np.zeros(len(states), "f4"), terminals=ends)
            lr.convert(file, buffer)
            columns[f"buffer, {episodes:,}"] = measure(buffer, episodes)
            columns[f"import, {episodes:,}"] = measure(file, episodes)
    print(" " * 32, *(f"{name:>16}" for name in columns))
    for job in next(iter(columns.values())):
        print(f"{job:32}", *(f"{figures[job]:16.3f}" for figures in columns.values()))


if __name__ == "__main__":
    main()
