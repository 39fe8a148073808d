"""`compare`: groups of runs, summarised over their seeds."""

import glob
import io
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from lerobot_rl import durable
from lerobot_rl.config.options import OBJECT, leaves
from lerobot_rl.errors import ConfigError, suggestion
from lerobot_rl.evaluation.intervals import bootstrap_interval, interquartile_mean
from lerobot_rl.evaluation.standings import Standings
from lerobot_rl.evaluation.trials import Scores
from lerobot_rl.inspection import notebook
from lerobot_rl.inspection.summary import rounded
from lerobot_rl.runs import evaluations
from lerobot_rl.runs.folder import CONFIG, read_options
from lerobot_rl.training.metrics import read_metrics
from lerobot_rl.training.validation import VALIDATION_LOSS

log = logging.getLogger(__name__)

Runs = durable.PathLike | Iterable[durable.PathLike]
Rows = list[dict[str, float]]

# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {"seed", "output_dir", "resume", "config_dir", "logger", "link", "device", "compile"}
_INCIDENTAL |= {"checkpoint_every", "log_every"}
_CURVE_POINTS = 200


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Comparison(dict[str, dict[str, Any]]):
    """For each group: its `runs`, their last `values` at their `steps`, the `iqm` of those, and its 95% `ci`.

    `print` gives a table, and Jupyter shows that with the curves. With one run there is no interval, and `ci` is None.
    """

    def __init__(self, measured: Mapping[str, Mapping[Path, Rows]], metric: str) -> None:
        self.metric = metric
        online = all(_advances(rows, "env_steps") for runs in measured.values() for rows in runs.values())
        self._along = "env_steps" if online else "step"
        self._curves = {name: _curve(list(runs.values()), self._along, metric) for name, runs in measured.items()}
        for name, runs in measured.items():
            values = [rows[-1][metric] for rows in runs.values()]
            self[name] = {
                "runs": list(map(str, runs)),
                "steps": [rows[-1]["step"] for rows in runs.values()],
                "values": values,
                "iqm": float(interquartile_mean(np.array(values))),
                "ci": list(map(float, bootstrap_interval(np.array(values)))) if len(values) > 1 else None,
            }

    def __str__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)

    def _repr_html_(self) -> str:
        return notebook.comparison_html(self._table(), self._plot())

    def _table(self) -> list[list[str]]:
        table = [["", "runs", "updates", f"{self.metric} (IQM)", "95% interval"]]
        for name, group in self.items():
            steps = " to ".join(f"{step:,}" for step in sorted({min(group["steps"]), max(group["steps"])}))
            interval = " to ".join(map(rounded, group["ci"])) if group["ci"] else "needs more runs"
            table.append([name, str(len(group["runs"])), steps, rounded(group["iqm"]), interval])
        return table

    def _plot(self) -> bytes:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="env steps" if self._along == "env_steps" else "updates")
        axes.set_ylabel(f"{self.metric}: IQM and 95% interval", parse_math=False)
        lines = []
        for number, curve in enumerate(self._curves.values()):
            lines += axes.plot(curve.x, curve.mean, "o-" if len(curve.x) < 20 else "-", color=f"C{number}")
            if len(curve.x) == 1:
                axes.vlines(curve.x, curve.low, curve.high, color=f"C{number}", alpha=0.4, linewidth=6)
            else:
                axes.fill_between(curve.x, curve.low, curve.high, color=f"C{number}", alpha=0.2, linewidth=0)
        for text in axes.legend(lines, list(self), frameon=False).get_texts():
            text.set_parse_math(False)
        axes.grid(alpha=0.3)
        figure.savefig(file := io.BytesIO(), format="png", dpi=100)
        return file.getvalue()


def compare(
    runs: Mapping[str, Runs | Scores] | Runs, *, metric: str | None = None, plot: durable.PathLike | None = None
) -> Comparison | Standings:
    """Summarise groups of runs by the interquartile mean of their last scores, with a bootstrap interval over the runs.

    `runs` gives each group's folders, globs or `Run`s by its name. Without names, runs are grouped by their options:
    those that differ only in their seed go together. `metric` is a column of `metrics.csv`; by default the success
    rate, or else the return, or else the held-out loss. A run that lacks it is left out with a warning. `plot` names
    a PNG file for the curves.

    Evaluations are compared trial by trial, as by `eval_policies`: their folders, `eval.json` files or scores, or one
    blind trial's folder. There are no curves then. In named groups of several, or beside runs, each stands for a run.
    """
    if plot is not None and Path(plot).suffix.lower() != ".png":
        raise ConfigError(f"plot names the picture to write, which must end in .png, not '{plot}'.")
    found: dict[str, list[Any]]
    if isinstance(runs, Mapping):
        found = {str(name): [each] if isinstance(each, Scores) else _find(each) for name, each in runs.items()}
    else:
        found = {str(path): [path] for path in _find(runs)}
    if not found:
        raise ConfigError("There are no runs to compare.")
    if all(len(members) == 1 and evaluations.is_evaluation(members[0]) for members in found.values()):
        if metric not in (None, "pc_success"):
            raise ConfigError("Evaluations are compared by their successes, or else their returns. Leave out metric=.")
        return evaluations.standings({name: members[0] for name, members in found.items()})
    groups = found
    if not isinstance(runs, Mapping):
        groups = {name: members for name, members in found.items() if evaluations.is_evaluation(members[0])}
        groups = _group([members[0] for name, members in found.items() if name not in groups]) | groups
    tables = {name: {run: _metrics_of(run) for run in members} for name, members in groups.items()}
    metric = metric or _default_metric([rows for runs in tables.values() for rows in runs.values()])
    comparison = Comparison(_measured(metric, tables), metric)
    if plot is not None:
        with durable.atomic_path(Path(plot).expanduser()) as draft:
            draft.write_bytes(comparison._plot())
    return comparison


def _metrics_of(run: Path) -> Rows:
    return [evaluations.as_metrics(run)] if evaluations.is_evaluation(run) else read_metrics(run)


def _find(runs: Runs) -> list[Path]:
    patterns = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    found = {run.resolve(): run for pattern in patterns for run in _matching(Path(pattern).expanduser())}
    if not found:
        raise ConfigError(
            f"There is no training run or evaluation in {', '.join(map(str, patterns)) or 'an empty list'}."
        )
    return list(found.values())


def _matching(pattern: Path) -> Iterator[Path]:
    """A folder of runs, as `--multirun` makes, stands for those runs."""
    paths = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern))))  # noqa: PTH207 (it may be absolute)
    if not paths:
        raise ConfigError(f"Nothing matches {pattern}.")
    for path in paths:
        if evaluations.is_evaluation(path):
            yield path
            continue
        folders = [path] if (path / CONFIG).is_file() else sorted(config.parent for config in path.glob(f"*/{CONFIG}"))
        runs = [folder for folder in folders if (folder / "checkpoints").is_dir() or (folder / "metrics.csv").exists()]
        runs = runs or list(filter(evaluations.is_evaluation, folders))
        if not runs:
            log.warning("%s is left out, as it holds no training run or evaluation.", path)
        yield from runs


def _group(runs: list[Path]) -> dict[str, list[Path]]:
    """Each group is named by the options in which it differs from the others."""
    options = {
        run: {key: value for key, value in leaves(read_options(run)) if key.partition(".")[0] not in _INCIDENTAL}
        for run in runs
    }
    keys = dict.fromkeys(key for each in options.values() for key in each)
    telling = [key for key in keys if len({json.dumps(each.get(key)) for each in options.values()}) > 1]
    telling.sort(key=lambda key: not (key == "experiment" or key.endswith((".name", ".id"))))
    groups: dict[str, list[Path]] = {"": runs}
    for key in telling:  # only those that split a group further, so that agent=sac is not followed by all its settings
        split: dict[str, list[Path]] = {}
        for name, members in groups.items():
            values = {run: options[run].get(key) for run in members}
            differ = len(set(map(json.dumps, values.values()))) > 1
            for run, value in values.items():
                label = f"{name} {key.removesuffix('.name')}={value}".strip() if differ else name
                split.setdefault(label, []).append(run)
        groups = split
    for members in groups.values():
        if OBJECT in options[members[0]].values():
            _check_are_seeds(members)
    return {name or str(options[runs[0]]["agent.name"]): members for name, members in groups.items()}


def _check_are_seeds(runs: list[Path]) -> None:
    """Runs that look alike and share a seed must differ in a Python object, and would be averaged as one method."""
    seeds = [read_options(run).get("seed") for run in runs]
    if len(set(seeds)) < len(seeds):
        raise ConfigError(
            f"{', '.join(map(str, runs)):.300} were given Python objects, which their options do not tell apart. "
            "Name the groups in a dict: compare({'mine': [...], 'baseline': [...]})."
        )
    if len(runs) > 1:
        log.warning("Runs that were given Python objects are taken for one method's seeds. A dict names other groups.")


def _default_metric(tables: list[Rows]) -> str:
    """Where nothing ever succeeded, the return says more. Runs with no env have only a loss on held-out episodes."""
    scored = [rows for rows in tables if any("avg_sum_reward" in row for row in rows)]
    if not scored and any(VALIDATION_LOSS in row for rows in tables for row in rows):
        return VALIDATION_LOSS
    successes = [[row["pc_success"] for row in rows if "pc_success" in row] for rows in scored]
    return "pc_success" if all(successes) and any(map(any, successes)) else "avg_sum_reward"


def _measured(metric: str, groups: Mapping[str, Mapping[Path, Rows]]) -> dict[str, dict[Path, Rows]]:
    """The rows that have the metric. A run with none, such as one that is still training, is left out."""
    measured: dict[str, dict[Path, Rows]] = {}
    lacking = []
    for name, runs in groups.items():
        for run, rows in runs.items():
            if kept := [row for row in rows if metric in row]:
                measured.setdefault(name, {})[run] = kept
            else:
                lacking.append(run)
    if not measured:
        known = {name for runs in groups.values() for rows in runs.values() for row in rows for name in row} - {"step"}
        advice = f"For metric=: {suggestion(metric, known)}" if known else "Nothing has been logged yet."
        raise ConfigError(f"No run has '{metric}' in its metrics. {advice}")
    for run in lacking:
        log.warning("%s is left out, as it has no '%s' in its metrics.", run, metric)
    return measured


def _advances(rows: Rows, name: str) -> bool:
    return all(name in row for row in rows) and bool((np.diff([0, *(row[name] for row in rows)]) > 0).all())


def _curve(runs: list[Rows], along: str, metric: str) -> Curve:
    """Over the stretch that every run covers, or else at their last points."""
    xs, ys = ([np.array([row[name] for row in rows]) for rows in runs] for name in (along, metric))
    first, last = max(x[0] for x in xs), min(x[-1] for x in xs)
    if first < last:
        grid = np.linspace(first, last, min(max(map(len, xs)), _CURVE_POINTS))
        values = np.stack([np.interp(grid, x, y) for x, y in zip(xs, ys, strict=True)], 1)
    else:
        grid, values = np.array([np.mean([x[-1] for x in xs])]), np.array([[y[-1] for y in ys]])
    low, high = np.array([bootstrap_interval(point) for point in values]).T
    return Curve(grid, interquartile_mean(values), low, high)
