"""Summarise runs over their seeds: the interquartile mean of their scores, a bootstrap interval, and their curves.

lerobot-rl compare runs/sac_* runs/iql_*
lerobot-rl compare MULTIRUN_FOLDER metric=avg_sum_reward plot=returns.png
lerobot-rl compare runs/* tasks=[env,dataset] reference_returns.Pendulum-v1=[-1200,-150]
lerobot-rl compare EVAL_FOLDER EVAL_FOLDER2
lerobot-rl compare TRIAL_FOLDER

Runs that differ only in their seed are one group. Runs in several envs give a table of tasks by methods, with
aggregates over the tasks. Evaluations of one task are compared trial by trial, with an interval for each difference.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    metric: Annotated[str | None, "a column of metrics.csv; by default the normalised score, success or return"] = None
    plot: Annotated[str | None, "where the curves go"] = "compare.png"
    tasks: Annotated[Any, "the options that tell tasks apart, as in [env,dataset]; by default the env"] = None
    reference_returns: Annotated[Any, "[random,expert], or for each task: reference_returns.TASK=[...]"] = None


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = compose(Options, rest)
    if not paths:
        raise ConfigError("Name the runs: lerobot-rl compare runs/sac_* runs/iql_*")

    from lerobot_rl.evaluation.comparison import Report
    from lerobot_rl.runs.compare import compare

    result = compare(paths, **vars(options))
    print(result)
    if options.plot and isinstance(result, Report):
        print(f"\nCurves: {options.plot}")
