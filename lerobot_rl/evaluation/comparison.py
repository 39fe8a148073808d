"""Methods side by side over their seeds, on one task or on several: as a dict, a table and a picture."""

import html
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lerobot_rl.evaluation.intervals import across_tasks, bootstrap_interval, interquartile_mean, stratified_interval
from lerobot_rl.inspection import notebook
from lerobot_rl.inspection.summary import rounded

Rows = list[dict[str, float]]
Seeds = Mapping[Path, Rows]
"""The metrics of one method's runs on one task."""

_ON_ONE_SCALE = ("normalized_score", "pc_success")  # in every task
_CURVE_POINTS = 200
_PANELS_A_ROW = 3


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Report(dict[str, dict[str, Any]]):
    """By method. `print` gives a table, and Jupyter shows that with the curves.

    Attributes:
        metric: What is compared.
        notes: What a reader must know beside the table, such as how the methods' evaluations differed.
    """

    def __init__(self, metric: str, notes: Sequence[str]) -> None:
        self.metric = metric
        self.notes = list(notes)

    def __str__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, "", *self.notes] if self.notes else lines)

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return notebook.comparison_html(self._table(), self.png()) + notes

    def png(self) -> bytes:
        file = io.BytesIO()
        self._figure().savefig(file, format="png", dpi=100)
        return file.getvalue()

    def _table(self) -> list[list[str]]:
        raise NotImplementedError

    def _figure(self) -> Figure:
        raise NotImplementedError

    def _draw_curves(self, axes: Axes, methods: Mapping[str, Seeds]) -> None:
        online = all(_advances(rows, "env_steps") for runs in methods.values() for rows in runs.values())
        axes.set_xlabel("env steps" if online else "updates")
        axes.set_ylabel(f"{self.metric}: IQM and 95% interval", parse_math=False)
        for name, runs in methods.items():
            curve = _curve(list(runs.values()), "env_steps" if online else "step", self.metric)
            color = self._color(name)
            axes.plot(curve.x, curve.mean, "o-" if len(curve.x) < 20 else "-", color=color)
            if len(curve.x) == 1:
                axes.vlines(curve.x, curve.low, curve.high, color=color, alpha=0.4, linewidth=6)
            else:
                axes.fill_between(curve.x, curve.low, curve.high, color=color, alpha=0.2, linewidth=0)
        axes.grid(alpha=0.3)

    def _draw_legend(self, axes: Axes) -> None:
        lines = [Line2D([], [], color=self._color(name)) for name in self]
        for text in axes.legend(lines, list(self), frameon=False).get_texts():
            text.set_parse_math(False)

    def _color(self, method: str) -> str:
        return f"C{list(self).index(method)}"


class Comparison(Report):
    """For each method: its `runs`, their last `values` at their `steps`, and the `mean`, `std` and `iqm` of those.

    `ci` is the 95% interval of the `iqm`. With one run, it and `std` are None.
    """

    def __init__(self, methods: Mapping[str, Seeds], metric: str, notes: Sequence[str] = ()) -> None:
        super().__init__(metric, notes)
        self._methods = methods
        self.update({name: _over_seeds(runs, metric) for name, runs in methods.items()})

    def _table(self) -> list[list[str]]:
        table = [["", "runs", "updates", f"{self.metric} (IQM)", "95% interval"]]
        for name, group in self.items():
            interval = _span(group["ci"])
            table.append([name, str(len(group["runs"])), _updates(group["steps"]), rounded(group["iqm"]), interval])
        return table

    def _figure(self) -> Figure:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot()
        self._draw_curves(axes, self._methods)
        self._draw_legend(axes)
        return figure


class TaskComparison(Report):
    """For each method: its `tasks`, each as in a `Comparison`, and over them its `iqm` and its `mean`.

    Their 95% stratified bootstrap intervals, `ci` and `mean_ci`, are None unless every task has several runs. All four
    are None for a metric whose scale differs by task, such as the return.

    Attributes:
        tasks: All of them.
        aggregated: Those that every method has. The aggregates are of these.
    """

    def __init__(self, methods: Mapping[str, Mapping[str, Seeds]], metric: str, notes: Sequence[str] = ()) -> None:
        self._methods = methods
        self.tasks = list(dict.fromkeys(task for tasks in methods.values() for task in tasks))
        shared = [task for task in self.tasks if all(task in tasks for tasks in methods.values())]
        self.aggregated = shared if metric in _ON_ONE_SCALE else []
        super().__init__(metric, [*self._legend(metric), *notes])
        for name, tasks in methods.items():
            cells = {task: _over_seeds(runs, metric) for task, runs in tasks.items()}
            self[name] = {"tasks": cells, **_over_tasks([np.array(cells[task]["values"]) for task in self.aggregated])}

    def _legend(self, metric: str) -> list[str]:
        lines = ["Each task has the mean ± the standard deviation of its runs' last scores, and (the number of runs)."]
        left_out = [task for task in self.tasks if task not in self.aggregated]
        if metric not in _ON_ONE_SCALE:
            advice = " For normalised scores, give reference_returns." if metric == "avg_sum_reward" else ""
            lines.append(f"There is no aggregate, since {metric} has its own scale in each task.{advice}")
        elif not self.aggregated:
            lines.append("There is no aggregate, since no task has runs of every method.")
        elif left_out:
            lines.append(f"The aggregates leave out what some method has no run of: {', '.join(left_out)}.")
        return lines

    def _table(self) -> list[list[str]]:
        methods = self.values()
        table = [[self.metric, *self]]
        for task in self.tasks:
            table.append([task, *(_cell(method["tasks"].get(task)) for method in methods)])
        if self.aggregated:
            for title, value, interval in (("IQM", "iqm", "ci"), ("mean", "mean", "mean_ci")):
                table.append([f"{title} over tasks", *(rounded(method[value]) for method in methods)])
                table.append(["  95% interval", *(_span(method[interval]) for method in methods)])
        steps = [[step for cell in method["tasks"].values() for step in cell["steps"]] for method in methods]
        return [*table, ["updates", *map(_updates, steps)]]

    def _figure(self) -> Figure:
        panels = len(self.tasks) + bool(self.aggregated)
        columns = min(panels, _PANELS_A_ROW)
        rows = -(-panels // columns)
        figure = Figure(figsize=(4.5 * columns, 3.4 * rows), layout="constrained")
        for number, task in enumerate(self.tasks, 1):
            axes = figure.add_subplot(rows, columns, number)
            axes.set_title(task, parse_math=False)
            self._draw_curves(axes, {name: tasks[task] for name, tasks in self._methods.items() if task in tasks})
        self._draw_legend(figure.axes[0])
        if self.aggregated:
            self._draw_aggregates(figure.add_subplot(rows, columns, panels))
        return figure

    def _draw_aggregates(self, axes: Axes) -> None:
        axes.set(title="IQM over tasks, and 95% interval", xlabel=self.metric, ylim=(len(self) - 0.5, -0.5))
        axes.set_yticks(range(len(self)), list(self), parse_math=False)
        for position, (name, method) in enumerate(self.items()):
            axes.plot(method["iqm"], position, "o", color=self._color(name))
            if method["ci"]:
                axes.hlines(position, *method["ci"], color=self._color(name), alpha=0.4, linewidth=10)
        axes.grid(axis="x", alpha=0.3)


def _over_seeds(runs: Seeds, metric: str) -> dict[str, Any]:
    values = [rows[-1][metric] for rows in runs.values()]
    has_several = len(values) > 1
    return {
        "runs": list(map(str, runs)),
        "steps": [rows[-1]["step"] for rows in runs.values()],
        "values": values,
        "mean": float(np.mean(values)),
        "std": float(np.std(values, ddof=1)) if has_several else None,
        "iqm": float(interquartile_mean(np.array(values))),
        "ci": bootstrap_interval(np.array(values)).tolist() if has_several else None,
    }


def _over_tasks(tasks: list[np.ndarray]) -> dict[str, Any]:
    """A task with one run would add nothing to an interval, which would then be too narrow."""
    if not tasks:
        return dict.fromkeys(["iqm", "ci", "mean", "mean_ci"])
    has_several = all(len(task) > 1 for task in tasks)
    return {
        "iqm": float(across_tasks(tasks, trimmed=True)),
        "ci": stratified_interval(tasks, trimmed=True).tolist() if has_several else None,
        "mean": float(across_tasks(tasks, trimmed=False)),
        "mean_ci": stratified_interval(tasks, trimmed=False).tolist() if has_several else None,
    }


def _cell(cell: dict[str, Any] | None) -> str:
    if cell is None:
        return "no run"
    spread = "" if cell["std"] is None else f" ± {rounded(cell['std'])}"
    return f"{rounded(cell['mean'])}{spread} ({len(cell['runs'])})"


def _span(interval: list[float] | None) -> str:
    return " to ".join(map(rounded, interval)) if interval else "needs more runs"


def _updates(steps: list[int]) -> str:
    return " to ".join(f"{step:,}" for step in sorted({min(steps), max(steps)}))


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
