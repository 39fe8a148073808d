"""How fast steps of many envs are written, beside stock TorchRL's `LazyMemmapStorage`, and the memory that it takes.

    python benchmarks/adding.py [state] [staggered] [frames] [memory]

Episodes have 50 steps. They end in lockstep, or with `staggered` a fiftieth of the envs end at each step. Contenders
take turns, and are timed once their rings are full. A figure is the median of the turns.

A step has 48 floats of state and 12 of action, and with `frames` a 64 px image. Times are CPU time on one thread. Stock
never syncs; a durable buffer of ours does at each commit, so its wall time is given too.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
from workloads import machine

import lerobot_rl as lr

LENGTH = 50
TURNS = 9
TURN_STEPS = 32_000  # or ten episodes of each env if that is less, and at least one
ENVS = {"state": (1, 4, 16, 64, 256, 1024, 4096), "staggered": (16, 64, 256, 1024, 4096), "frames": (1, 16, 64, 256)}


def cycle_of_steps(envs: int, kind: str) -> list[TensorDict]:
    """`LENGTH` steps of a batch, after which each env is where it began. One env's steps have no batch dimension."""
    seen = TensorDict({"state": torch.randn(LENGTH, envs, 48)}, [LENGTH, envs])
    if kind == "frames":
        seen["image"] = torch.randint(256, (LENGTH, envs, 3, 64, 64), dtype=torch.uint8)
    phases = torch.arange(envs) * (kind == "staggered")
    steps = []
    for now in range(LENGTH):
        done = ((now + 1 + phases) % LENGTH == 0)[:, None]
        outcome = {"reward": torch.randn(envs, 1), "done": done, "truncated": done.clone(), "terminated": done & False}
        outcome["observation"] = seen[(now + 1) % LENGTH]
        step = TensorDict({"observation": seen[now], "action": torch.randn(envs, 12), "next": outcome}, [envs])
        steps.append(step[0] if envs == 1 else step)
    return steps


def seconds_a_call(writers: dict[str, Callable], steps: list[TensorDict], laps: int) -> dict[str, tuple[float, float]]:
    """CPU and wall time."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in writers}
    for turn in range(laps + TURNS):
        for name, write in writers.items():
            cpu = time.process_time()
            wall = time.perf_counter()
            for step in steps:
                write(step)
            if turn >= laps:
                times[name].append((time.process_time() - cpu, time.perf_counter() - wall))
    medians = {name: [statistics.median(clock) for clock in zip(*turns, strict=True)] for name, turns in times.items()}
    return {name: (cpu / len(steps), wall / len(steps)) for name, (cpu, wall) in medians.items()}


def compare(kind: str, envs: int) -> str:
    laps = 2 if kind == "frames" else 4
    capacity = laps * LENGTH * envs
    turn = cycle_of_steps(envs, kind) * min(max(TURN_STEPS // (LENGTH * envs), 1), 10)
    with tempfile.TemporaryDirectory() as folder:
        stock = TensorDictReplayBuffer(storage=LazyMemmapStorage(capacity, scratch_dir=Path(folder, "stock")))
        with (
            lr.ExperienceReplay(None, capacity) as temporary,
            lr.ExperienceReplay(f"{folder}/ours", capacity) as durable,
        ):
            writers = {"stock": stock.add if envs == 1 else stock.extend, "temporary": temporary.add}
            times = seconds_a_call(writers | {"durable": durable.add}, turn, laps + 1)
    stock_cpu, stock_wall = times["stock"]
    cells = [f"{1e6 * times[name][0]:,.0f} ({stock_cpu / times[name][0]:.2f}×)" for name in ("temporary", "durable")]
    wall = times["durable"][1]
    cells.append(f"{1e6 * wall:,.0f} ({stock_wall / wall:.2f}×)")
    return f"| {kind} | {envs:,} | {1e6 * stock_cpu:,.0f} | {' | '.join(cells)} |"


def own_megabytes() -> float:
    """Of this process, without the files' pages, which the system can take back. Linux only."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) / 1e3


def print_memory(envs: int = 1024) -> None:
    steps = cycle_of_steps(envs, "state")
    with lr.ExperienceReplay(None, 10**7) as replay:
        for lap in range(1, 81):
            for step in steps:
                replay.add(step)
            if lap in (2, 20, 80):
                print(f"{own_megabytes():,.0f} MB of memory with {len(replay):,} steps of {envs:,} envs stored")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*ENVS, "memory"])
    parser.add_argument("--envs", type=int, nargs="+")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    print("| µs a call (times stock's speed) | Envs | Stock | Temporary | Durable | Durable, wall time |")
    print("|---|---|---|---|---|---|")
    for part in arguments.parts:
        if part == "memory":
            print_memory()
            continue
        for count in arguments.envs or ENVS[part]:
            print(compare(part, count), flush=True)
