"""Run the shipped experiments through the command line, and print each seed's scores and CPU time.

    python benchmarks/learning.py [NAME …] [--folder runs/benchmarks] [--chart docs/images/learning.png]

Each run has one thread, so two can share two cores. Runs that the folder already holds are only reported.
"""

import argparse
import csv
from pathlib import Path

from commands import command, command_once, minutes_of
from matplotlib.figure import Figure

import lerobot_rl as lr

SEEDS = {
    "so101_rlpd": (0, 1, 2),
    "so101_iql": (0, 1, 2),
    "so101_mediocre_bc": (0, 1, 2),
    "so101_cameras": (0,),
    "so101_cameras dataset.count=20 agent.imitation=0": (0,),
    "xarm_lift": (0,),
    "pendulum_tdmpc2": (0,),
}


def xarm_pickle(folder: Path) -> Path:
    """100 scripted episodes in the layout of xarm_lift_medium."""
    if not (path := folder / "xarm/buffer.pkl").exists():
        command("record", "env=xarm_lift", "episodes=100", "noise=0.1", f"output_dir={path.parent / 'recorded'}")
        command("convert", path.parent / "recorded", path)
    return path


def run_once(output: Path, *arguments: object) -> tuple[list[dict[str, float]], float]:
    """The rows of a run's evaluations, and its minutes of CPU time with them."""
    command_once(output, *arguments)
    rows = csv.DictReader((output / "metrics.csv").read_text().splitlines())
    scores = [{key: float(value) for key, value in row.items() if value} for row in rows if row["avg_sum_reward"]]
    return scores, minutes_of(output)["cpu"]


def run(name: str, seed: int, folder: Path) -> tuple[list[dict[str, float]], float]:
    data = [f"dataset.path={xarm_pickle(folder)}"] if name == "xarm_lift" else []
    return run_once(folder / f"{name}_{seed}", "train", *f"experiment={name}".split(), f"seed={seed}", *data)


def metric_of(name: str) -> str:
    return "avg_sum_reward" if name.startswith("pendulum") else "pc_success"


def draw(results: dict[str, dict[int, list[dict[str, float]]]], path: Path) -> None:
    figure = Figure(figsize=(13, 2.7 * -(-len(results) // 4)), layout="constrained")
    for number, (name, seeds) in enumerate(results.items(), 1):
        success = metric_of(name) == "pc_success"
        label = "success, %" if success else "return"
        axes = figure.add_subplot(-(-len(results) // 4), 4, number, xlabel="updates", ylabel=label)
        axes.set_title(name.replace(" ", "\n", 1), fontsize=10)
        for seed, rows in seeds.items():
            axes.plot([r["step"] for r in rows], [r[metric_of(name)] for r in rows], ".-", label=f"seed {seed}")
        axes.set(xlim=(0, None), ylim=(-3, 103) if success else None)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SEEDS))
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    runs = {name: {seed: run(name, seed, arguments.folder) for seed in SEEDS[name]} for name in arguments.names}
    print("| Experiment | Seed | Env steps | Score at each evaluation | CPU minutes |\n|---|---|---|---|---|")
    for name, seeds in runs.items():
        for seed, (rows, minutes) in seeds.items():
            curve = ", ".join(f"{row[metric_of(name)]:.0f}" for row in rows)
            print(f"| `{name}` | {seed} | {rows[-1].get('env_steps', 0):,.0f} | {curve} | {minutes:.1f} |")
    for path in map(arguments.folder.joinpath, ("so101_iql_0/demonstrations", "xarm/recorded")):
        if path.exists():
            data = lr.load_dataset(path)
            print(f"{path}: {data.view('success').num_episodes} of {data.num_episodes} episodes succeed")
    if arguments.chart:
        draw({name: {seed: rows for seed, (rows, _) in seeds.items()} for name, seeds in runs.items()}, arguments.chart)
