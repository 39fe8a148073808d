"""LeRobot's own loader, timed for frames.py. Runs in LeRobot's Python, and answers each line of JSON with one."""

import concurrent.futures
import json
import multiprocessing
import os
import sys
import time

import lerobot
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader, RandomSampler, default_collate
from torchvision.transforms import v2


def stamped(rows: list[dict]) -> tuple[dict, int, float]:
    return default_collate(rows), os.getpid(), time.process_time()


def trial(root: str, backend: str, workers: int, batch: int, seconds: float, resize: int, pairs: list[str]) -> dict:
    """Shuffled samples from a warm loader. The keys in `pairs` come with their next value, as in a transition."""
    dataset = LeRobotDataset(
        "local/footage",
        root,
        image_transforms=v2.Resize((resize, resize)) if resize else None,
        delta_timestamps={key: [0, 1 / 30] for key in pairs} or None,
        video_backend=backend,
        return_uint8=True,  # its fastest, and what we return
    )
    sampler = RandomSampler(dataset, num_samples=10**9)
    batches = iter(DataLoader(dataset, batch, sampler=sampler, num_workers=workers, collate_fn=stamped))
    used: dict[int, float] = {}

    def take_one_from_each_worker() -> int:
        for _ in range(max(workers, 1)):
            _, process, used[process] = next(batches)
        used[os.getpid()] = time.process_time()
        return batch * max(workers, 1)

    take_one_from_each_worker()
    samples, start, cpu_before = 0, time.perf_counter(), sum(used.values())
    while time.perf_counter() - start < seconds:
        samples += take_one_from_each_worker()
    return {"count": samples, "wall": time.perf_counter() - start, "cpu": sum(used.values()) - cpu_before}


if __name__ == "__main__":
    print(json.dumps(lerobot.__version__), flush=True)
    for line in sys.stdin:
        # A process of its own for each, since workers must not be forked from one that has opened a decoder.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            print(json.dumps(process.submit(trial, **json.loads(line)).result()), flush=True)
