"""SAC on Fetch's sparse rewards, with hindsight goals and without, from the shipped experiments.

    python benchmarks/fetch.py fetch_reach [--seeds 3] [--folder runs/fetch] [OPTION=VALUE …]
    python benchmarks/fetch.py fetch_push --seeds 2 --actors 3

All runs go at once, each on one thread. With `--actors`, each is a learner and that many actors, over loopback.
Runs that the folder already holds are only reported. Needs the `fetch` extra.
"""

import argparse
import csv
import itertools
import os
import subprocess
import sys
from pathlib import Path

import torch

import lerobot_rl as lr

COMMAND = [sys.executable, "-c", "from lerobot_rl.cli.main import main; raise SystemExit(main())"]
FIRST_PORT = 50151
EPISODES = 100


def start(output: Path, *arguments: str) -> subprocess.Popen:
    with output.with_name(f"{output.name}.log").open("w") as log:
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen([*COMMAND, *arguments, f"output_dir={output}"], stdout=log, stderr=log, env=variables)


def start_run(output: Path, actors: int, port: int, options: list[str]) -> list[subprocess.Popen]:
    if not actors:
        return [start(output, "train", *options)]
    options = [*options, f"link.port={port}"]
    players = [start(Path(f"{output}_actor_{number}"), "actor", *options, "device=cpu") for number in range(actors)]
    return [start(output, "learner", *options), *players]


def ends_at_the_goal(run: Path) -> float:
    """Fetch's own measure, in percent. A run's success counts an episode that is at its goal on any step."""
    agent = lr.load_agent(run, device="cpu")
    episodes = lr.rollout(lr.make_env(agent.env_recipe["id"]), agent.policy.eval(), EPISODES, seed=12345)
    return 100 * sum(bool(episode["next", "success"][-1]) for episode in episodes) / EPISODES


def report(share: float, seed: int, run: Path) -> None:
    rows = [row for row in csv.DictReader((run / "metrics.csv").read_text().splitlines()) if row.get("pc_success")]
    curve = ", ".join(f"{float(row['pc_success']):.0f}" for row in rows)
    steps, minutes = float(rows[-1]["env_steps"]), float(rows[-1]["seconds"]) / 60
    print(f"| {share} | {seed} | {steps:,.0f} | {curve} | {ends_at_the_goal(run):.0f} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--actors", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("runs/fetch"))
    arguments, extra = parser.parse_known_args()
    torch.set_num_threads(1)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    variants = list(itertools.product((0.8, 0), range(arguments.seeds)))
    runs = {(share, seed): arguments.folder / f"{arguments.experiment}_{share}_{seed}" for share, seed in variants}
    processes = []
    for port, ((share, seed), run) in enumerate(runs.items(), FIRST_PORT):
        options = [f"experiment={arguments.experiment}", f"hindsight.share={share}", f"seed={seed}", "eval.videos=0"]
        if not run.exists():
            processes += start_run(run, arguments.actors, port, [*options, *extra])
    if any([process.wait() for process in processes]):  # noqa: C419 (each is waited for)
        sys.exit(f"A run failed. Its log is in {arguments.folder}.")
    print(
        "| Hindsight's share | Seed | Env steps | Success at each evaluation, % | At the goal in the end, % | Minutes |"
    )
    print("|---|---|---|---|---|---|")
    for (share, seed), run in runs.items():
        report(share, seed, run)
