"""Train on so101_lift with local collection, and on a three-node Ray cluster while a worker and a node are killed.

python benchmarks/ray_faults.py [--steps 5000] [--seed 0]

The cluster is on loopback. Both kills strike a worker in mid-episode.

It counts the stored episodes that start as their seed says: a lost or repeated one would shift all the later ones.
"""

import argparse
import csv
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from commands import COMMAND
from ray.cluster_utils import Cluster

import lerobot_rl as lr
from lerobot_rl.collect.rollout import episode_seeds
from lerobot_rl.runs.sources import COLLECTION_SEEDS
from lerobot_rl.testing.ray_cluster import cluster_of, workers_of


def train(folder: Path, steps: int, seed: int, *options: str) -> subprocess.Popen:
    run = ["experiment=so101_rlpd", f"online_steps={steps}", f"seed={seed}", "eval.videos=0", f"output_dir={folder}"]
    return subprocess.Popen([COMMAND, "train", *run, *options], env=os.environ | {"OMP_NUM_THREADS": "1"})


def busy_worker(cluster: Cluster, run: subprocess.Popen, folder: Path, steps: int) -> tuple[psutil.Process, object]:
    """A worker that is playing, and its node, once the run has collected `steps`."""
    while not (folder / "metrics.csv").exists() or len(lr.ExperienceReplay(folder / "replay")) < steps:
        assert run.poll() is None, "the run has ended"
        time.sleep(0.5)
    while not (busy := [(p, node) for p, node in workers_of(cluster) if "Player.run" in "".join(p.cmdline())]):
        assert run.poll() is None, "the run has ended"
        time.sleep(0.01)
    return busy[0]


def report(name: str, folder: Path, seed: int) -> str:
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    episodes, env = lr.ExperienceReplay(folder / "replay").episodes(), lr.make_env("so101_lift")
    in_place = 0
    for episode, episode_seed in zip(episodes, episode_seeds(seed + COLLECTION_SEEDS), strict=False):
        env.set_seed(episode_seed)
        in_place += bool((env.reset()["observation"] == episode["observation"][0]).all())
    curve = ", ".join(f"{float(row['pc_success']):.0f}" for row in rows if row["pc_success"])
    lag = max(float(row.get("policy_lag") or 0) for row in rows)
    return f"| {name} | {curve} | {rows[-1].get('workers_replaced', 0)} | {lag:.0f} | {in_place} of {len(episodes)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    steps, seed = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as name, cluster_of(1, 1, 1) as cluster:
        here, there = Path(name, "local"), Path(name, "ray")
        on_ray = "source=ray", "source.workers=2", f"source.address={cluster.address}"
        with train(here, steps, seed) as local, train(there, steps, seed, *on_ray) as remote:
            busy_worker(cluster, remote, there, steps // 4)[0].kill()
            cluster.remove_node(busy_worker(cluster, remote, there, steps // 2)[1], allow_graceful=False)
        assert local.returncode == remote.returncode == 0
        print("| Collection | Success every 1,000 updates, % | Workers replaced | Largest lag | Starts as seeded |")
        print("|---|---|---|---|---|", report("Local", here, seed), report("Ray", there, seed), sep="\n")
