"""Sampling and writing speed beside stock TorchRL, Stable-Baselines3, cpprb and the bare gather.

    python benchmarks/replay.py [state] [lean] [pixels] [cameras] [--chart docs/images/replay.png]

Needs the `bench` extra, and 14 GB of memory for `cameras`. Each contender has one thread, except that "ours" copies
frames on two.

Every buffer gets the same episodes, from workloads.py, and its public `sample` is timed by the clock. A figure is the
median of 15 rounds' means, so work done ahead is counted. Stock is `TensorDictReplayBuffer` on `LazyMemmapStorage`, and
its `SliceSampler` has `cache_values` on. The bare gather copies the same bytes from our files into reused arrays, which
is the limit.

On `lean`, stock holds only the keys that TorchRL's losses need, while ours serves every flag. All episodes of a
workload have one length, which spares our windows a search. Our second thread helps only on a free core: torch's own
threads spin for a while after each operation.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import cpprb
import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from torchrl.data import LazyMemmapStorage, SliceSampler, TensorDictReplayBuffer
from workloads import WORKLOADS, Workload, bytes_on_disk, interleaved, machine

import lerobot_rl as lr

BATCH = 256
WINDOW = 5
THREADS = 2
Results = dict[str, dict[str, float]]


class Peers:
    """The same episodes in every contender."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.lean = workload.lean
        self.ours = lr.ExperienceReplay(folder / "ours", capacity=workload.steps)
        storage = LazyMemmapStorage(workload.steps, scratch_dir=folder / "stock")
        self.stock = TensorDictReplayBuffer(storage=storage)
        fields = {key: value.numpy()[0] for key, value in workload.episode()["observation"].items()}
        self.sb3 = make_sb3(workload, fields)
        spec = {key: {"shape": value.shape, "dtype": value.dtype} for key, value in fields.items()}
        spec |= {"action": {"shape": 4}, "reward": {}, "done": {}}
        self.cpprb = cpprb.PrioritizedReplayBuffer(workload.steps, spec, next_of=list(fields), alpha=0.6)
        for number, episode in enumerate(workload.episodes()):
            self.ours.extend(episode)
            stamps = {"episode": torch.full(episode.shape, number), "frame_id": torch.arange(len(episode))}
            self.stock.extend(episode if self.lean else episode.copy().update(stamps))
            self._fill_numpy_peers(episode.numpy(), number * len(episode))

    def _fill_numpy_peers(self, episode: dict, start: int) -> None:
        now, later = episode["observation"], episode["next"]["observation"]
        rest = {"action": episode["action"], "reward": episode["next"]["reward"], "done": episode["next"]["done"]}
        self.cpprb.add(**now, **{f"next_{key}": value for key, value in later.items()}, **rest)
        self.cpprb.on_episode_end()
        rows = slice(start, start + len(episode["action"]))
        for store, values in ((self.sb3.observations, now), (self.sb3.next_observations, later)):
            for key, value in values.items():
                (store[key] if isinstance(store, dict) else store)[rows, 0] = value
        self.sb3.actions[rows, 0], self.sb3.rewards[rows], self.sb3.dones[rows] = rest.values()
        self.sb3.full = True


def make_sb3(workload: Workload, fields: dict[str, np.ndarray]) -> ReplayBuffer:
    spaces = {key: gymnasium.spaces.Box(0, 255, value.shape, value.dtype) for key, value in fields.items()}
    action = gymnasium.spaces.Box(-1, 1, (4,))
    if workload.cameras:
        return DictReplayBuffer(workload.steps, gymnasium.spaces.Dict(spaces), action, device="cpu")
    return ReplayBuffer(workload.steps, spaces["state"], action, device="cpu")


def bare_gather(replay: lr.ExperienceReplay):
    """The limit: copy the same bytes, steps and their successors, from the same files into reused arrays."""
    files = replay.storage.folder.files
    sources = [file.array.reshape(-1).view(np.uint8).reshape(len(file.array), -1) for file in files.all[:-2]]
    outputs = [[torch.empty(BATCH, s.shape[1], dtype=torch.uint8).numpy() for _ in range(2)] for s in sources]
    generator = np.random.default_rng(0)

    def gather() -> None:
        slots = generator.integers(replay.capacity - 1, size=BATCH)
        for source, pair in zip(sources, outputs, strict=True):
            for offset, output in enumerate(pair):
                source.take(slots + offset, axis=0, out=output, mode="clip")

    return gather


def with_threads(call):
    def on_threads() -> None:
        torch.set_num_threads(THREADS)
        call()
        torch.set_num_threads(1)

    return on_threads


def time_sampling(peers: Peers, clock) -> Results:
    ours, stock = peers.ours, peers.stock
    windows, prioritized = ours.view(sampler=lr.WindowSampler(WINDOW)), ours.view(sampler=lr.PrioritizedSampler())
    ends = {"end_key": ("next", "done")} if peers.lean else {"traj_key": "episode"}
    slices = SliceSampler(slice_len=WINDOW, cache_values=True, truncated_key=None, **ends)
    stock_windows = TensorDictReplayBuffer(storage=stock.storage, sampler=slices)
    marking = SliceSampler(slice_len=WINDOW, cache_values=True, **ends)
    stock_marked_windows = TensorDictReplayBuffer(storage=stock.storage, sampler=marking)
    priorities = itertools.cycle(torch.rand(64, BATCH) + 0.01)
    alternating = itertools.cycle([BATCH - 1, BATCH + 1])  # a new size drops what was read ahead, as a write does

    def threaded(sample):
        """Only frames are copied on threads, and setting their number would be much of the time for state."""
        return with_threads(sample) if ours.storage.folder.files.large else sample

    def ours_prioritized() -> None:
        prioritized.update_priority(prioritized.sample(BATCH)["index"], next(priorities))

    def cpprb_prioritized() -> None:
        peers.cpprb.update_priorities(peers.cpprb.sample(BATCH, beta=0.4)["indexes"], next(priorities).numpy())

    def stock_index_select() -> None:
        index = torch.randint(len(stock), (BATCH,))
        stock.storage[:].apply(lambda column: column.index_select(0, index), batch_size=[BATCH])

    contenders = {
        ("256 transitions", "ours"): threaded(lambda: ours.sample(BATCH)),
        ("256 transitions", "ours, one thread"): lambda: ours.sample(BATCH),
        ("256 transitions", "ours, without reading ahead"): lambda: ours.sample(next(alternating)),
        ("256 transitions", "stock"): lambda: stock.sample(BATCH),
        ("256 transitions", "stock storage, index_select"): stock_index_select,
        ("256 transitions", "Stable-Baselines3"): lambda: peers.sb3.sample(BATCH),
        ("256 transitions", "cpprb"): lambda: cpprb.ReplayBuffer.sample(peers.cpprb, BATCH),  # its uniform method
        ("256 transitions", "bare gather"): bare_gather(ours),
        ("256 windows of 5", "ours"): threaded(lambda: windows.sample(BATCH)),
        ("256 windows of 5", "ours, one thread"): lambda: windows.sample(BATCH),
        ("256 windows of 5", "stock"): lambda: stock_windows.sample(BATCH * WINDOW),
        ("256 windows of 5", "stock, default truncated_key"): lambda: stock_marked_windows.sample(BATCH * WINDOW),
        ("prioritized sample and update", "ours"): threaded(ours_prioritized),
        ("prioritized sample and update", "ours, one thread"): ours_prioritized,
        ("prioritized sample and update", "cpprb"): cpprb_prioritized,
    }
    results: Results = {}
    for (task, name), milliseconds in interleaved(contenders, rounds=15, seconds=0.06, clock=clock).items():
        results.setdefault(task, {})[name] = milliseconds
    return results


def time_adding(peers: Peers, workload: Workload, clock) -> Results:
    """Into full buffers. Ours syncs to disk on each episode's last step, which the mean includes; stock never does."""
    times: dict[str, list[float]] = {"ours": [], "stock": []}
    for _ in range(20):
        episode, stamps = workload.episode(), peers.ours.episodes()[-1].select("episode", "frame_id")
        for name, steps in (
            ("ours", episode),
            ("stock", episode if peers.lean else episode.copy().update(stamps)),
        ):
            for step in steps.unbind(0):
                start = clock()
                getattr(peers, name).add(step)
                times[name].append(1000 * (clock() - start))
    return {
        "add one step, median": {name: float(np.median(values)) for name, values in times.items()},
        "add one step, mean with syncs": {name: float(np.mean(values)) for name, values in times.items()},
    }


def run(workload: Workload, clock) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        peers = Peers(workload, Path(folder))
        results = time_sampling(peers, clock) | time_adding(peers, workload, clock)
        results["bytes per step"] = {
            name: bytes_on_disk(Path(folder, name)) / workload.steps for name in ("ours", "stock")
        }
        results["bytes per step"]["one copy of the observation"] = workload.frame_bytes + 4 * workload.state
        return results


def print_table(results: dict[str, Results]) -> None:
    print(f"| ms (times ours) | | {' | '.join(results)} |\n|---|---|{'---|' * len(results)}")
    for task, contenders in next(iter(results.values())).items():
        for name in contenders:
            cells = []
            for row in (result[task] for result in results.values()):
                figure = f"{row[name]:,.0f}" if row[name] >= 100 else f"{row[name]:.3g}"
                cells.append(figure if name == "ours" else f"{figure} ({row[name] / row['ours']:.2f}×)")
            print(f"| {task if name == 'ours' else ''} | {name} | {' | '.join(cells)} |")


def draw_chart(results: dict[str, Results], path: Path) -> None:
    figure = Figure(figsize=(3.6 * len(results) + 1.5, 2.6), layout="constrained")
    for axes, (workload, result) in zip(
        figure.subplots(1, len(results), sharey=True, squeeze=False)[0], results.items(), strict=True
    ):
        times = result["256 transitions"]
        colours = ["#1f77b4" if name == "ours" else "#b0b0b0" for name in times]
        axes.bar_label(axes.barh(list(times), list(times.values()), color=colours), fmt=" %.3g")
        axes.set(title=workload, xlabel="ms per 256 transitions", ylim=(len(times) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.18)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; it hides threads' gain, and syncs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    measured = {name: run(WORKLOADS[name], clock) for name in arguments.workloads}
    print_table(measured)
    if arguments.chart:
        draw_chart(measured, arguments.chart)
