"""Summarise runs over their seeds: the interquartile mean of their scores, a bootstrap interval, and their curves.

lerobot-rl compare runs/sac_* runs/iql_*
lerobot-rl compare MULTIRUN_FOLDER metric=avg_sum_reward plot=returns.png
lerobot-rl compare EVAL_FOLDER EVAL_FOLDER2
lerobot-rl compare TRIAL_FOLDER

Runs that differ only in their seed are one group. Evaluations are compared trial by trial, with an interval for each
difference.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    metric: Annotated[str | None, "a column of metrics.csv; by default the success rate, or else the return"] = None
    plot: Annotated[str | None, "where the curves go"] = "compare.png"


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = compose(Options, rest)
    if not paths:
        raise ConfigError("Name the runs: lerobot-rl compare runs/sac_* runs/iql_*")

    from lerobot_rl.runs.compare import Comparison, compare

    result = compare(paths, metric=options.metric, plot=options.plot)
    print(result)
    if options.plot and isinstance(result, Comparison):
        print(f"\nCurves: {options.plot}")
