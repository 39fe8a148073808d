"""Learning with a scripted operator, as a learner and an actor in two processes, beside the same without takeovers.

    python benchmarks/hil.py [so101_hil] [panda_hil] [--folder runs/benchmarks] [--chart docs/images/hil.png]

Runs that the folder already holds are only reported.

Scores are unaided, over 50 unseen starts. The two processes keep no fixed order, so a rerun differs.
"""

import argparse
from pathlib import Path

import numpy as np
from learning import run_once
from matplotlib.figure import Figure

import lerobot_rl as lr

EXPERIMENTS = ("so101_hil", "panda_hil")
OPERATORS = {"with takeovers": "scripted", "without": "none"}
STRETCH = 500  # env steps


def takeover_rates(folder):
    flags = lr.load_dataset(folder / "replay")[:]["intervention"].float().numpy()
    return 100 * flags[: len(flags) // STRETCH * STRETCH].reshape(-1, STRETCH).mean(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=EXPERIMENTS)
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    figure, lines = Figure(figsize=(5 * len(arguments.names), 3), layout="constrained"), []
    for number, name in enumerate(arguments.names, 1):
        axes = figure.add_subplot(1, len(arguments.names), number, title=name, ylabel="%", ylim=(-3, 103))
        for label, teleop in OPERATORS.items():
            folder = arguments.folder / f"{name}_{teleop}"
            rows, minutes = run_once(folder, "hil", f"experiment={name}", f"teleop={teleop}")
            axes.plot(
                [row["step"] for row in rows], [row["pc_success"] for row in rows], ".-", label=f"success, {label}"
            )
            rates, curve = takeover_rates(folder), ", ".join(f"{row['pc_success']:.0f}" for row in rows)
            lines.append(f"| `{name}` | {label} | {curve} | {rates[0]:.0f} → {rates[-1]:.0f} | {minutes:.1f} |")
            if rates.any():
                axes.plot(STRETCH * (np.arange(len(rates)) + 0.5), rates, "C3--", label="steps taken over")
        axes.set(xlabel="updates for success, env steps for takeovers", xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(handles=axes.lines, loc="outside upper center", ncols=3, frameon=False)
    print(
        "| Experiment | | Unaided success at each evaluation | Steps taken over, % | CPU minutes |\n" + "|---" * 5 + "|"
    )
    print("\n".join(lines))
    if arguments.chart:
        figure.savefig(arguments.chart, dpi=80)
