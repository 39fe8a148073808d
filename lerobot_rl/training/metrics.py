"""A run's metrics: as a table, as curves, and to one of TorchRL's loggers."""

import collections
import csv
import functools
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torchrl.record.loggers import Logger

from lerobot_rl.durable import atomic_path, disk_errors
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.migrations.states import upgrade_metrics

log = logging.getLogger(__name__)

TABLE = "metrics.csv"
_TABLE_SECONDS, _CURVES_SECONDS = 5.0, 60.0


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """The rows of a run's table, each with its `step` and what was measured there."""
    path = folder / TABLE
    try:
        with disk_errors(f"read {path}"), path.open(newline="", encoding="utf-8-sig") as file:
            return [{"step": int(row.pop("step"))} | _measured(row) for row in csv.DictReader(file)]
    except (AttributeError, KeyError, TypeError, ValueError, csv.Error) as error:
        raise StorageError(f"{path} is not a table of numbers with a column 'step': {error!r}.") from error


def _write_table(folder: Path, rows: list[dict[str, float]]) -> None:
    """Written whole, because a metric that first appears late needs a new column."""
    names = dict.fromkeys(["step", *(name for row in rows for name in row)])
    with atomic_path(folder / TABLE) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(names))
        table.writeheader()
        table.writerows(rows)


def _measured(row: dict[str, str]) -> dict[str, float]:
    return {name: int(text) if text.isdigit() else float(text) for name, text in row.items() if text}


class MetricsLog:
    """`metrics.csv` has a row for each logged step and a column for each metric, empty where it was not measured."""

    def __init__(self, folder: Path, logger: Logger | None = None) -> None:
        self._folder = folder
        self._logger = logger
        self._rows: dict[int, dict[str, float]] = {}
        self._recent: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
        self._started = self._logged_at = self._written_at = self._drawn_at = time.monotonic()

    def add(self, values: Mapping[str, Any]) -> None:
        """Numbers or tensors for the next row's means. They stay on their device until then."""
        try:
            for name, value in values.items():
                self._recent[name].append(torch.as_tensor(value).detach().float().mean())
        except (AttributeError, RuntimeError, TypeError) as error:
            raise ConfigError(f"An agent's update must return a dict of numbers, not {values!r:.200}.") from error

    @property
    def rows(self) -> list[dict[str, float]]:
        return [{"step": step} | values for step, values in self._rows.items()]

    @property
    def latest(self) -> dict[str, float]:
        step = next(reversed(self._rows), 0)
        return {"step": step} | self._rows.get(step, {})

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
        """The rows are not in it, but in the table, which this brings up to date."""
        if self._rows:
            self._write_table()
        return {"last_row": max(self._rows, default=0), "seconds": time.monotonic() - self._started}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rows from after the state was saved are dropped, as their updates were."""
        self._rows = self._read_up_to(upgrade_metrics(state, functools.partial(_write_table, self._folder))["last_row"])
        self._logged_at = time.monotonic()
        self._started = self._logged_at - state["seconds"]

    def _read_up_to(self, step: int) -> dict[int, dict[str, float]]:
        try:
            rows = {int(row.pop("step")): row for row in read_metrics(self._folder)} if step else {}
        except StorageError as error:  # the history is not worth a run
            log.warning("%s The curves start anew, and what was there is kept as metrics.unreadable.csv.", error)
            if (table := self._folder / TABLE).is_file():
                table.rename(table.with_suffix(".unreadable.csv"))
            rows = {}
        return {number: row for number, row in rows.items() if number <= step}

    def _write_table(self) -> None:
        _write_table(self._folder, self.rows)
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
