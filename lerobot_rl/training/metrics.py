"""A run's metrics: as a table, as curves, and to one of TorchRL's loggers."""

import collections
import csv
import time
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torchrl.record.loggers import Logger

from lerobot_rl.durable import atomic_path

_TABLE_SECONDS, _CURVES_SECONDS = 5.0, 60.0


class MetricsLog:
    """`metrics.csv` has a row for each logged step and a column for each metric, empty where it was not measured."""

    def __init__(self, folder: Path, logger: Logger | None = None) -> None:
        self._folder = folder
        self._logger = logger
        self._rows: dict[int, dict[str, float]] = {}
        self._recent: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
        self._started = self._logged_at = self._written_at = self._drawn_at = time.monotonic()

    def add(self, values: dict[str, torch.Tensor]) -> None:
        """Values for the next row's means. They stay on their device until then."""
        for name, value in values.items():
            self._recent[name].append(value)

    def means(self) -> dict[str, torch.Tensor]:
        return {name: torch.stack(values).mean() for name, values in self._recent.items()}

    def log(self, step: int, values: dict[str, float]) -> dict[str, float]:
        """End a row, or add `values` to it. Returns what was measured."""
        values = {name: mean.item() for name, mean in self.means().items()} | values
        now, row = time.monotonic(), values.copy()
        if step and step not in self._rows:
            updates = step - next(reversed(self._rows), 0)
            row |= {"updates_per_s": updates / (now - self._logged_at), "seconds": now - self._started}
        self._recent.clear()
        self._logged_at = now
        if step and row:
            self._rows.setdefault(step, {}).update(row)
            if self._logger:
                self._logger.log_metrics(row, step)
        if now - self._written_at > _TABLE_SECONDS:
            self._write_table()
        return values

    def write(self, last: bool = False) -> None:
        """Drawing takes a second, so unless this is the `last` time, the curves may be left a minute behind."""
        self._write_table()
        if self._rows and (last or time.monotonic() - self._drawn_at > _CURVES_SECONDS):
            self._draw_curves()
            self._drawn_at = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows, "seconds": time.monotonic() - self._started}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rows from after the state was saved are dropped, as their updates were."""
        self._rows, self._logged_at = state["rows"], time.monotonic()
        self._started = self._logged_at - state["seconds"]

    def _write_table(self) -> None:
        """Written whole, because a metric that first appears late needs a new column."""
        with atomic_path(self._folder / "metrics.csv") as draft, draft.open("w", newline="") as file:
            table = csv.DictWriter(file, ["step", *self._names()])
            table.writeheader()
            table.writerows({"step": step} | values for step, values in self._rows.items())
        self._written_at = time.monotonic()

    def _draw_curves(self) -> None:
        names = [name for name in self._names() if name != "seconds"]
        rows, columns = -(-len(names) // 3), min(len(names), 3)
        figure = Figure(figsize=(4 * columns, 2.8 * rows))
        # Fixed margins, because working them out takes longer than drawing.
        figure.subplots_adjust(0.2 / columns, 0.2 / rows, 0.98, 1 - 0.12 / rows, wspace=0.28, hspace=0.45)
        for number, name in enumerate(names, 1):
            points = {step: values[name] for step, values in self._rows.items() if name in values}
            axes = figure.add_subplot(rows, columns, number, title=name, xlabel="updates")
            axes.plot(list(points), list(points.values()), marker="o" if len(points) < 20 else None)
            axes.set_yscale("log" if "loss" in name and min(points.values()) > 0 else "linear")
            axes.locator_params(axis="x", nbins=5)
            axes.grid(alpha=0.3)
        with atomic_path(self._folder / "curves.png") as draft:
            figure.savefig(draft, format="png", dpi=100)

    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for values in self._rows.values() for name in values))
