"""What the flags are worth to a policy: a third of some demonstrations are spoiled, and three sets of them cloned.

python benchmarks/curation.py [--agent bc] [--seeds 0 1 2] [--episodes 30] [--kinds jerky outlier]

The demonstrations are the bundled, scripted ones of so101_lift. Each spoiled one gets one of the faults of
benchmarks/flags.py that need no camera, drawn at random: first its kind, and then its way. The seed chooses the
episodes and their faults, and starts the training. All three clones of a seed are scored on the same unseen starts.
"""

import argparse
import tempfile
import time

import numpy as np
import torch

import lerobot_rl as lr
from lerobot_rl.testing.spoiling import FAULTS, Fault, Rows, Setting, buffer_of, rows_of, spoiled

KINDS = [flag for flag in FAULTS if flag != "black"]


def any_of(kinds: list[str]) -> Fault:
    def plant(rows: Rows, setting: Setting) -> Rows:
        ways = FAULTS[setting.random.choice(kinds)]
        return ways[setting.random.choice([way for way in ways if "camera" not in way])](rows, setting)

    return plant


def success_of(demos: lr.ExperienceReplay, seed: int, given: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        run = lr.train(given.agent, None, demos, offline_steps=given.updates, seed=seed, output_dir=f"{scratch}/run")
        return lr.eval_policy(lr.make_env("so101_lift"), run.agent.policy, given.trials, seed=10_000)["pc_success"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agent", default="bc")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--episodes", type=int, default=30)
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--trials", type=int, default=100)
    given = parser.parse_args()
    torch.set_num_threads(1)
    episodes = list(map(rows_of, lr.load_dataset("so101_lift").episodes()[: given.episodes]))
    lines = [
        "| Seed | Spoiled, flagged | Clean, flagged | All | Unflagged | Truly clean |",
        "|---|---|---|---|---|---|",
    ]
    scores = []
    for seed in given.seeds:
        chosen = 1 + np.random.default_rng(seed).choice(len(episodes) - 1, len(episodes) // 3, replace=False)
        is_clean = ~np.isin(np.arange(len(episodes)), chosen)
        with buffer_of(spoiled(episodes, chosen, any_of(given.kinds), is_velocity=True, seed=seed)) as demos:
            is_flagged = demos.table()["flags"].map(bool).to_numpy()
            scores.append(
                [success_of(each, seed, given) for each in (demos, demos.view("unflagged"), demos.view(is_clean))]
            )
        counts = [f"{is_flagged[mask].sum()} of {mask.sum()}" for mask in (~is_clean, is_clean)]
        lines.append(f"| {seed} | {' | '.join([*counts, *(f'{score:.0f}%' for score in scores[-1])])} |")
    everything, unflagged, clean = np.mean(scores, 0)
    print(*lines, f"| mean | | | {everything:.0f}% | {unflagged:.0f}% | {clean:.0f}% |", sep="\n")
    recovered = f"{(unflagged - everything) / (clean - everything):.0%}" if clean > everything else "none"
    print(
        f"Of a gap of {clean - everything:.0f} points, the flags recover {recovered}. {time.process_time():.0f} CPU s."
    )


if __name__ == "__main__":
    main()
