"""The replay workloads, and how contenders are timed."""

import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from tensordict import TensorDict


class Workload(NamedTuple):
    steps: int
    episode_length: int
    state: int
    cameras: tuple[str, ...] = ()
    image_size: int = 0
    lean: bool = False  # with only the keys that TorchRL's losses need

    @property
    def frame_bytes(self) -> int:
        return len(self.cameras) * 3 * self.image_size**2

    def episode(self) -> TensorDict:
        length = self.episode_length
        observations = TensorDict({"state": torch.randn(length + 1, self.state)}, [length + 1])
        for camera in self.cameras:
            observations[camera] = torch.randint(256, (length + 1, 3, *[self.image_size] * 2), dtype=torch.uint8)
        never, last = torch.zeros(length, 1, dtype=torch.bool), (torch.arange(length) == length - 1)[:, None]
        outcome = {"reward": torch.rand(length, 1), "terminated": never, "truncated": last, "done": last}
        episode = TensorDict(
            {
                "observation": observations[:-1],
                "action": torch.rand(length, 4),
                "intervention": never,
                "next": {"observation": observations[1:], "success": never, **outcome},
            },
            [length],
        )
        return episode.exclude("intervention", ("next", "success"), ("next", "truncated")) if self.lean else episode

    def episodes(self) -> Iterator[TensorDict]:
        return (self.episode() for _ in range(self.steps // self.episode_length))


WORKLOADS = {
    "state": Workload(1_000_000, 200, 39),
    "lean": Workload(180_000, 200, 31, lean=True),
    "pixels": Workload(20_000, 25, 4, ("image",), 84),
    "cameras": Workload(20_000, 100, 18, ("front", "wrist"), 128),
}


def interleaved(
    contenders: dict[str, Callable[[], object]],
    rounds: int = 7,
    seconds: float = 0.15,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Milliseconds per call: the median of the rounds' means. Contenders take turns, so that noise hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            call()
            start, calls = clock(), 0
            while (elapsed := clock() - start) < seconds:
                call()
                calls += 1
            times[name].append(elapsed / calls)
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def bytes_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


class PeakMemory:
    """The most anonymous memory that this process held beyond what it had at the start, polled every 2 ms (Linux)."""

    def __enter__(self) -> "PeakMemory":
        self._start, self.megabytes, self._stopped = self._read(), 0.0, threading.Event()
        self._thread = threading.Thread(target=self._poll)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _poll(self) -> None:
        while not self._stopped.wait(0.002):
            self.megabytes = max(self.megabytes, self._read() - self._start)

    @staticmethod
    def _read() -> float:
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024 / 1e6


def machine() -> str:
    return f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}"
