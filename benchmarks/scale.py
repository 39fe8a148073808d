"""How sampling, reopening and memory behave as a buffer grows.

python benchmarks/scale.py

It times the first sample of state after a write, from a full ring. Memory is anonymous memory beyond the imports. Our
restore reopens the buffer where it is, while stock `loads` copies it from another folder.
"""

import concurrent.futures
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
from workloads import WORKLOADS, PeakMemory, bytes_on_disk, machine, seconds

import lerobot_rl as lr

SIZES = (100_000, 1_000_000, 10_000_000)
SAMPLERS = {"uniform": lr.UniformSampler(), "windows": lr.WindowSampler(5), "prioritized": lr.PrioritizedSampler()}


def sampling_after_writes(folder: Path) -> None:
    """The first sample after each write into a full ring, which is when indexes must catch up."""
    workload, views, buffers = WORKLOADS["state"], {}, {}
    block = torch.cat([workload.episode() for _ in range(500)])
    for size in SIZES:
        buffers[size] = lr.ExperienceReplay(folder / str(size), capacity=size)
        for _ in range(size // len(block)):
            buffers[size].extend(block)
        buffers[size].statistics(["action"])  # touches every page, as a few seconds of training would
        views |= {(name, size): buffers[size].view(sampler=sampler) for name, sampler in SAMPLERS.items()}
    times: dict[tuple[str, int], list[float]] = {key: [] for key in views}
    for _ in range(200):
        for (name, size), view in views.items():
            buffers[size].extend(workload.episode())
            times[name, size].append(1000 * seconds(view.sample, 256))
    print("| ms, first sample after a write |", " | ".join(f"{size:,} steps" for size in SIZES), "|")
    for name in SAMPLERS:
        medians = [statistics.median(times[name, size]) for size in SIZES]
        print(f"| {name} |", " | ".join(f"{ms:.3f} ({ms / medians[0]:.2f}×)" for ms in medians), "|")


def fill_and_sample(folder: Path) -> float:
    torch.set_num_threads(1)
    buffer_class, workload = lr.ExperienceReplay, WORKLOADS["cameras"]
    with PeakMemory() as memory:
        replay = buffer_class(folder, capacity=workload.steps + 400)
        for _ in range(replay.capacity // workload.episode_length):
            replay.extend(workload.episode())
        for _ in range(200):
            batch = replay.sample(256)  # noqa: F841 (held while the next is drawn, as in a training loop)
    return memory.megabytes


def reopening(folder: Path) -> None:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        megabytes = fresh_process.submit(fill_and_sample, folder / "ours").result()
    ours = lr.ExperienceReplay(folder / "ours")
    print(f"Filling and sampling {bytes_on_disk(ours.root) / 1e9:.2f} GB took {megabytes:.0f} MB of anonymous memory.")

    def make_stock(name: str) -> TensorDictReplayBuffer:
        return TensorDictReplayBuffer(storage=LazyMemmapStorage(ours.capacity, scratch_dir=folder / name))

    stock = make_stock("stock")
    for episode in ours.episodes():
        stock.extend(episode)
    saves = seconds(ours.dumps, folder / "our checkpoint"), seconds(stock.dumps, folder / "stock checkpoint")
    print(f"dumps: ours {1000 * saves[0]:.1f} ms, stock {1000 * saves[1]:,.0f} ms")

    def restore(buffer_maker, checkpoint: str) -> float:
        start = time.perf_counter()
        replay = buffer_maker()
        replay.loads(folder / checkpoint)
        assert len(replay) == len(ours)
        return 1000 * (time.perf_counter() - start)

    def restore_stock() -> float:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            return restore(lambda: make_stock(scratch), "stock checkpoint")

    mine = statistics.median(restore(lambda: lr.ExperienceReplay(ours.root), "our checkpoint") for _ in range(3))
    theirs = statistics.median(restore_stock() for _ in range(3))
    print(f"reopen and loads: ours {mine:.1f} ms, stock {theirs:,.0f} ms ({theirs / mine:.0f}×)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine())
    for benchmark in (sampling_after_writes, reopening):
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(Path(scratch))
