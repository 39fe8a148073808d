"""Filters, splits, edits, the table and `inspect` on 100,000 short episodes, beside a full read of its state.

python benchmarks/many_episodes.py

An episode has 20 steps with 31 floats of state, and one of 50 tasks. A figure is the least CPU time of five interleaved
runs, but `table()` is timed once in each condition.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict
from workloads import machine

import lerobot_rl as lr
from lerobot_rl.cli.main import main

EPISODES, LENGTH, WIDTH, TASKS = 100_000, 20, 31, 50
BLOCK = 2_000  # episodes in one write
REPEATS = 5  # the fastest counts, since the large reads vary tenfold from run to run
AGAIN = """import sys, time, pandas, lerobot_rl
replay = lerobot_rl.ExperienceReplay(sys.argv[1], read_only=True)
start = time.process_time()
replay.table()
print(time.process_time() - start)"""


def block(random: np.random.Generator) -> TensorDict:
    states = torch.from_numpy(random.standard_normal((BLOCK, LENGTH + 1, WIDTH), np.float32))
    done = (torch.arange(LENGTH) == LENGTH - 1).expand(BLOCK, LENGTH)[..., None]
    success = done & torch.from_numpy(random.random((BLOCK, 1, 1)) < 0.5)
    after = {"observation": {"state": states[:, 1:]}, "reward": success.float(), "done": done, "success": success}
    steps = {
        "observation": {"state": states[:, :-1]},
        "action": torch.from_numpy(random.uniform(-1, 1, (BLOCK, LENGTH, 4)).astype(np.float32)),
        "intervention": torch.from_numpy(random.random((BLOCK, LENGTH, 1)) < 0.1),
        "next": after,
    }
    tasks = NonTensorStack(*(f"task {task}" for task in random.integers(TASKS, size=BLOCK).repeat(LENGTH)))
    return TensorDict(steps, [BLOCK, LENGTH]).reshape(-1).set("task", tasks)


def cpu_seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def time_the_table(replay: lr.ExperienceReplay) -> None:
    print(f"| `table()` of {EPISODES:,} episodes | CPU s |")
    print(f"| importing pandas | {cpu_seconds(lambda: __import__('pandas')):.3f} |")
    print(f"| the first | {cpu_seconds(replay.table):.3f} |")
    print(f"| the second | {cpu_seconds(replay.table):.3f} |")
    print(f"| in a new process | {float(subprocess.check_output([sys.executable, '-c', AGAIN, replay.root])):.3f} |")
    for name, change in {"a drop": {"drop": True}, "a trim": {"keep": range(2, 15)}}.items():
        replay.edit(7, **change)
        print(f"| after {name} | {cpu_seconds(replay.table):.3f} |")
        replay.undo()


def measure(folder: Path) -> None:
    random = np.random.default_rng(0)
    with lr.ExperienceReplay(folder, EPISODES * LENGTH) as writer:
        for _ in range(EPISODES // BLOCK):
            writer.extend(block(random))
    replay = lr.ExperienceReplay(folder, read_only=True)

    def inspect() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["inspect", str(folder)]) == 0

    def edit() -> None:
        replay.edit(int(random.integers(EPISODES)), drop=True)
        replay.sample(256)
        replay.undo()

    time_the_table(replay)
    rows = replay.storage.folder.latest().columns["observation", "state"]
    jobs = {
        "a full read of the state, as a bare NumPy copy": lambda: rows.records[rows.name].copy(),
        '`replay["observation", "state"]`': lambda: replay["observation", "state"],
        '`view("success")`': lambda: len(replay.view("success")),
        '`view("intervention")`': lambda: len(replay.view("intervention")),
        "`view(task=…)`": lambda: len(replay.view(task="task 7")),
        "`split(0.2)`": lambda: list(map(len, replay.split(0.2))),
        "opening": lambda: lr.ExperienceReplay(folder, read_only=True),
        "an edit, the next batch and an undo": edit,
        "`verify()`": replay.verify,
        "`lerobot-rl inspect`": inspect,
    }
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(REPEATS):
        for name, job in jobs.items():
            times[name].append(cpu_seconds(job))
    fastest = {name: min(each) for name, each in times.items()}
    full_read = next(iter(fastest.values()))
    print(f"| {EPISODES:,} episodes of {LENGTH} steps | CPU ms | Full reads |")
    for name, seconds in fastest.items():
        print(f"| {name} | {1000 * seconds:,.0f} | {seconds / full_read:.1f} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
