"""A run's metrics, as a table and as curves."""

import csv
from pathlib import Path

from matplotlib.figure import Figure

from lerobot_rl.durable import atomic_path


class Metrics:
    """`metrics.csv` has a row for each logged step and a column for each metric, empty where it was not measured."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows: dict[int, dict[str, float]] = {}

    def log(self, step: int, values: dict[str, float]) -> None:
        self._rows.setdefault(step, {}).update(values)

    def write_table(self) -> None:
        """Written whole, because a metric that first appears late needs a new column."""
        with atomic_path(self._folder / "metrics.csv") as draft, draft.open("w", newline="") as file:
            table = csv.DictWriter(file, ["step", *self._names()])
            table.writeheader()
            table.writerows({"step": step} | values for step, values in self._rows.items())

    def draw_curves(self) -> None:
        names = self._names()
        figure = Figure(figsize=(4 * min(len(names), 3), 2.8 * -(-len(names) // 3)), layout="constrained")
        for number, name in enumerate(names, 1):
            points = {step: values[name] for step, values in self._rows.items() if name in values}
            axes = figure.add_subplot(-(-len(names) // 3), min(len(names), 3), number, title=name, xlabel="updates")
            axes.plot(list(points), list(points.values()), marker="o" if len(points) < 20 else None)
            axes.set_yscale("log" if "loss" in name and min(points.values()) > 0 else "linear")
            axes.grid(alpha=0.3)
        with atomic_path(self._folder / "curves.png") as draft:
            figure.savefig(draft, format="png", dpi=100)

    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for values in self._rows.values() for name in values))
