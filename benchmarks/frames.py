"""Full-size video beside LeRobot's own loader: the import, the small copy, and random samples.

python benchmarks/frames.py FOOTAGE PYTHON [--episodes 50] [--seconds 30]

FOOTAGE is a folder with 30 fps videos as LeRobot encodes them, and PYTHON an interpreter that has lerobot[dataset].

The videos' packets are repeated into a LeRobotDataset of two 640×480 AV1 cameras, with a key frame every 2. A second
dataset has the same footage encoded at 96 px with LeRobot's defaults. The run needs about 5 GB of temporary space.

LeRobot gets its fastest setting for each dataset: a warm `DataLoader` that returns uint8, the better of torchcodec and
PyAV, and the better of no workers and one for each core. Our sample is a transition, with the frames before and after
the step. LeRobot is timed for that, and for its usual row, which has half the frames; the manual's ratios are against
rows. Contenders take three turns on a warm page cache, and may use every core. LeRobot's epoch is at full size, and is
extrapolated from a sample whose size is printed.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import footage
from workloads import PeakMemory, bytes_on_disk, machine

import lerobot_rl as lr
from lerobot_rl.media import clips

SIDE = 96
BATCH = 256
ROUNDS = 3
CORES = len(os.sched_getaffinity(0))


class Timing(NamedTuple):
    count: int
    wall: float
    cpu: float

    @property
    def rate(self) -> float:
        return self.count / self.wall

    @property
    def cores(self) -> float:
        return self.cpu / self.wall


def timed(work: Callable[[], int]) -> Timing:
    """`work` returns how many things it did. The CPU time is that of all threads and child processes."""
    start, cpu_before = time.perf_counter(), sum(os.times()[:4])
    count = work()
    return Timing(count, time.perf_counter() - start, sum(os.times()[:4]) - cpu_before)


def total(timings: list[Timing]) -> Timing:
    return Timing(*map(sum, zip(*timings, strict=True)))


def sampling(replay: lr.ExperienceReplay, batch: int, seconds: float) -> Timing:
    def work() -> int:
        samples, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            samples += len(replay.sample(batch))
        return samples

    replay.sample(batch)
    return timed(work)


@contextlib.contextmanager
def lerobot_loader(python: str) -> Iterator[Callable[..., Timing]]:
    command = [python, str(Path(__file__).with_name("frames_peer.py"))]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=offline) as peer:

        def ask(**trial: Any) -> Timing:
            print(json.dumps({"resize": 0, "pairs": []} | trial), file=peer.stdin, flush=True)
            return Timing(**json.loads(peer.stdout.readline()))

        print(f"LeRobot {json.loads(peer.stdout.readline())}, on the same {CORES} cores")
        yield ask


def fastest(peer: Callable[..., Timing], root: Path, batch: int, seconds: float) -> dict[str, Any]:
    """The decoder and number of workers with which LeRobot reads this dataset fastest."""
    settings = [
        {"root": str(root), "batch": batch, "backend": backend, "workers": workers}
        for backend, workers in itertools.product(("torchcodec", "pyav"), (0, CORES))
    ]
    rates = [peer(**setting, seconds=seconds).rate for setting in settings]
    tried = (f"{s['backend']} with {s['workers']} workers {rate:,.0f}" for s, rate in zip(settings, rates, strict=True))
    print(f"LeRobot's rows a second from the {root.name} data: {', '.join(tried)}")
    return settings[rates.index(max(rates))]


def megabytes(folder: Path) -> float:
    return bytes_on_disk(folder) / 1e6


def importing(source: Path, cache: Path, frames: int) -> lr.ExperienceReplay:
    with mock.patch.object(clips, "_open_decoder", wraps=clips._open_decoder) as decoders:
        with PeakMemory() as memory:
            timing = timed(lambda: len(lr.load_dataset(source, cache)))
        during_import, dataset = decoders.call_count, lr.load_dataset(source, cache)
        dataset.sample(1)
    print(
        f"Import: {megabytes(cache):,.1f} MB from {megabytes(source):,.1f} MB, "
        f"{megabytes(cache) / megabytes(source):.3f}×, in {timing.wall:.1f} s and {memory.megabytes:.0f} MB of memory\n"
        f"  {1000 * timing.cpu / frames:.3f} ms of CPU a frame; {during_import} decoders opened, "
        f"and {decoders.call_count - during_import} by one sample afterwards"
    )
    return dataset


def compare(arguments: argparse.Namespace, folder: Path, peer: Callable[..., Timing]) -> None:
    videos, length = sorted(arguments.footage.rglob("*.mp4")), footage.FPS * arguments.seconds
    rows, seconds = arguments.episodes * length, arguments.trial_seconds
    full = footage.write_dataset(folder / "full-size", videos, arguments.episodes, length)
    shrunk = [footage.shrink(video, folder / f"{number}.mp4", SIDE) for number, video in enumerate(videos)]
    small = footage.write_dataset(folder / "small", shrunk, arguments.episodes, length)
    os.sync()
    print(f"{arguments.episodes} episodes of {arguments.seconds} s from {len(footage.CAMERAS)} cameras, {rows:,} rows")

    dataset = importing(full, folder / "cache", rows * len(footage.CAMERAS))
    with PeakMemory() as memory:
        build = timed(lambda: len(dataset.view(resize=[SIDE, SIDE]).sample(1)))
    view = dataset.view(resize=[SIDE, SIDE])

    on_full, on_small = fastest(peer, full, 32, seconds / 2), fastest(peer, small, BATCH, seconds / 2)
    pairs = [*footage.CAMERAS, "observation.state"]
    ours, epoch = "ours, transitions from the small copy", "LeRobot, rows at full size"
    contenders = {
        ours: lambda: sampling(view, BATCH, seconds),
        "LeRobot, transitions resized": lambda: peer(**on_full, seconds=seconds, resize=SIDE, pairs=pairs),
        "LeRobot, rows resized": lambda: peer(**on_full, seconds=seconds, resize=SIDE),
        "LeRobot, transitions saved small": lambda: peer(**on_small, seconds=seconds, pairs=pairs),
        "LeRobot, rows saved small": lambda: peer(**on_small, seconds=seconds),
        "ours, transitions at full size": lambda: sampling(dataset, 32, seconds),
        epoch: lambda: peer(**on_full, seconds=seconds),
    }
    rounds = [{name: contender() for name, contender in contenders.items()} for _ in range(ROUNDS)]
    results = {name: total([timings[name] for timings in rounds]) for name in contenders}

    sample = results[epoch]
    epoch_wall, epoch_cpu = (spent * rows / sample.count for spent in (sample.wall, sample.cpu))
    print(f"Small copy: {build.wall:.0f} s on {build.cores:.1f} cores, in {memory.megabytes:.0f} MB of memory")
    print(f"LeRobot's epoch: {epoch_wall:.0f} s on {sample.cores:.1f} cores, extrapolated from {sample.count:,} rows")
    print(f"The copy takes {build.wall / epoch_wall:.2f}× its time, and {build.cpu / epoch_cpu:.2f}× its CPU time")
    print(
        "\n| | Samples a second | Cores used | The small copy is faster by | and for each core |\n|---|---|---|---|---|"
    )
    for name, timing in results.items():
        lead = results[ours].rate / timing.rate
        lead_per_core = lead * timing.cores / results[ours].cores
        print(f"| {name} | {timing.rate:,.0f} | {timing.cores:.1f} | {lead:,.1f}× | {lead_per_core:,.1f}× |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("footage", type=Path)
    parser.add_argument("python")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--seconds", type=int, default=30, help="of each episode")
    parser.add_argument("--trial-seconds", type=float, default=4, help="of each contender's turn")
    options = parser.parse_args()
    print(machine())
    os.environ["SVT_LOG"] = "1"  # errors only
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_HOME"] = scratch
        with lerobot_loader(options.python) as loader:
            compare(options, Path(scratch), loader)
