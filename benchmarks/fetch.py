"""SAC on Fetch's sparse rewards, with hindsight goals and without, from the shipped experiments.

    python benchmarks/fetch.py fetch_reach [--seeds 3] [--folder runs/fetch] [OPTION=VALUE …]
    python benchmarks/fetch.py fetch_push --seeds 1 --actors 5 --minutes 6

All runs go at once, each on one thread. With `--actors`, each is a learner and that many actors on the CPU, over
loopback. Runs that the folder already holds are only reported. Needs the `fetch` extra.
"""

import argparse
import csv
import itertools
import math
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from commands import COMMAND

import lerobot_rl as lr

FIRST_PORT = 50151
EPISODES = 100
EPISODES_A_POINT = 500


def start(output: Path, *arguments: str, **variables: str) -> subprocess.Popen:
    with output.with_name(f"{output.name}.log").open("w") as log:
        variables = os.environ | {"OMP_NUM_THREADS": "1"} | variables
        return subprocess.Popen([COMMAND, *arguments, f"output_dir={output}"], stdout=log, stderr=log, env=variables)


def start_run(output: Path, actors: int, port: int, options: list[str]) -> list[subprocess.Popen]:
    if not actors:
        return [start(output, "train", *options)]
    options = [*options, f"link.port={port}"]
    players = [
        start(Path(f"{output}_actor_{number}"), "actor", *options, "device=cpu", CUDA_VISIBLE_DEVICES="")
        for number in range(actors)
    ]
    return [start(output, "learner", *options), *players]


def all_succeed(processes: list[subprocess.Popen], minutes: float) -> bool:
    """Those that outlast `minutes` are told to stop, at which a run saves a checkpoint."""
    deadline = time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        if any(statuses) or None not in statuses:  # an actor would wait for ever for a learner that has failed
            break
        time.sleep(0.5)
    failed = [process for process in processes if process.poll()]
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait()
    return not failed


def practice_curve(run: Path) -> list[float]:
    """The percentage of the collected episodes that end at the goal, in spite of the exploration's noise."""
    steps = lr.ExperienceReplay(run / "replay", read_only=True)[:]["next"]
    ends = steps["success"][steps["done"]].float()
    return [100 * part.mean().item() for part in ends.split(EPISODES_A_POINT) if len(part) == EPISODES_A_POINT]


def ends_at_the_goal(run: Path) -> float:
    """Fetch's own measure, in percent. A run's success counts an episode that is at its goal on any step."""
    agent = lr.load_agent(run, device="cpu")
    episodes = lr.rollout(lr.make_env(agent.env_recipe["id"]), agent.policy.eval(), EPISODES, seed=12345)
    return 100 * sum(bool(episode["next", "success"][-1]) for episode in episodes) / EPISODES


def row_of(share: float, seed: int, run: Path) -> str:
    torch.set_num_threads(1)
    rows = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    evaluations = [float(row["pc_success"]) for row in rows if row.get("pc_success")]
    curves = (", ".join(f"{value:.0f}" for value in curve) for curve in (evaluations, practice_curve(run)))
    counts = (f"{float(rows[-1][name]):,.0f}" for name in ("env_steps", "step"))
    cells = share, seed, *counts, *curves, f"{ends_at_the_goal(run):.0f}", f"{float(rows[-1]['seconds']) / 60:.1f}"
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--actors", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which the runs are stopped")
    parser.add_argument("--folder", type=Path, default=Path("runs/fetch"))
    arguments, extra = parser.parse_known_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    variants = list(itertools.product((0.8, 0), range(arguments.seeds)))
    runs = {(share, seed): arguments.folder / f"{arguments.experiment}_{share}_{seed}" for share, seed in variants}
    processes = []
    for port, ((share, seed), run) in enumerate(runs.items(), FIRST_PORT):
        options = [f"experiment={arguments.experiment}", f"hindsight.share={share}", f"seed={seed}", "eval.videos=0"]
        if not run.exists():
            processes += start_run(run, arguments.actors, port, [*options, *extra])
    if not all_succeed(processes, arguments.minutes):
        sys.exit(f"A run failed. Its log is in {arguments.folder}.")
    print(
        "| Hindsight's share | Seed | Env steps | Updates | Success at each evaluation, % "
        f"| Of each {EPISODES_A_POINT} collected episodes, at the goal in the end, % "
        f"| Of {EPISODES} from the last checkpoint, % | Minutes |"
    )
    print("|---" * 8 + "|")
    with multiprocessing.get_context("spawn").Pool(min(len(runs), os.cpu_count() or 1)) as pool:
        print(*pool.starmap(row_of, [(*variant, run) for variant, run in runs.items()]), sep="\n")
