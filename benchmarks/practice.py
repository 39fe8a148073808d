"""Clone a few demonstrations, fine-tune the clone by RL, and print every seed's curve with its wall and CPU time.

    python benchmarks/practice.py [NAME …] [--seeds 0 1 2] [--folder runs/practice]

Each score is over 50 starts that no demonstration or training episode had, and the last is that of the last
checkpoint. Each run has one thread. Runs that the folder holds are only reported, and those that a run starts from are
made first.
"""

import argparse
import csv
from pathlib import Path

from commands import command_once, minutes_of

TUNED_ON = ("assembly", "box-close", "coffee-push")
HELD_OUT = ("hammer", "peg-insert-side", "stick-pull")  # named before any run of them; never tune on these
METAWORLD = TUNED_ON + HELD_OUT
INSERT = "train experiment=so101_insert_improve init_from={insert_clone}"

# In the arguments, {name} stands for the folder of that run with the same seed.
RUNS = {
    "clone": "train experiment=so101_clone",
    "improve": "train experiment=so101_improve init_from={clone}",
    "insert_clone": "train experiment=so101_insert_clone",
    "insert_operator": f"{INSERT} teleop=scripted online_steps=6000",
    "insert_alone": INSERT,
}
for task in METAWORLD:
    RUNS[f"{task}_clone"] = f"train experiment=metaworld_clone env.name={task}-v3"
    RUNS[task] = f"train experiment=metaworld_improve init_from={{{task}_clone}}"


class Runs(dict):
    """The folders of one seed's runs. Asking for one makes it, unless it is there."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.seed = folder, seed

    def __missing__(self, name: str) -> Path:
        output = self.folder / f"{name}_{self.seed}"
        arguments = [argument.format_map(self) for argument in RUNS[name].split()]
        command_once(output, *arguments, "eval.videos=0", f"seed={self.seed}")
        return output


def row_of(output: Path) -> str:
    scored = [row for row in csv.DictReader((output / "metrics.csv").read_text().splitlines()) if row["pc_success"]]
    curve = ", ".join(f"{float(row['pc_success']):.0f} ({float(row.get('env_steps') or 0):,.0f})" for row in scored)
    minutes = minutes_of(output)
    return f"{curve} | {minutes['wall']:.1f} | {minutes['cpu']:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, default=Path("runs/practice"))
    given = parser.parse_args()
    outputs = {(name, seed): Runs(given.folder, seed)[name] for seed in given.seeds for name in given.names}
    print("| Run | Seed | Success, % (env steps) | Minutes | CPU minutes |\n|---|---|---|---|---|")
    for (name, seed), output in outputs.items():
        print(f"| {name} | {seed} | {row_of(output)} |")
