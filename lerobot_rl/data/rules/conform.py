"""Bringing the episodes of an import to one data spec: one rate, one unit and one order of dimensions."""

import dataclasses
import math
import weakref

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.rules.described import Changes, in_units, table_data_spec
from lerobot_rl.data.rules.rates import TrueRates
from lerobot_rl.data.rules.resample import ActionKinds, action_kinds, resample
from lerobot_rl.data.rules.spans import EpisodeBounds
from lerobot_rl.data.rules.table import Table
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.data_spec import DataSpec, bare_names, same_rate
from lerobot_rl.spec.episode import ACTION, Columns


@dataclasses.dataclass
class _Source:
    """What is done to each episode of one source."""

    given: tuple[DataSpec | None, float | None, list[str]]
    data_spec: DataSpec  # afterwards
    changes: Changes
    ratio: float  # of its rate to the import's
    kinds: ActionKinds | None = None


class Conformer:
    """Keeps in `report.facts` what holds for all the episodes so far, and refuses a source that conflicts with it."""

    def __init__(self, options: ImportOptions, report: Report, *, lenient: bool) -> None:
        self._options, self._report = options, report
        self._rates = TrueRates(options, report, lenient=lenient)
        self._rated: tuple[weakref.ref[Table], float | None] | None = None
        self._source: _Source | None = None
        self._shared: DataSpec | None = None
        self._seen: list[DataSpec] = []

    def rearrange(self, table: Table, columns: Columns) -> Columns:
        """Steps from this table, in the import's units and order."""
        given = self._given_by(table)
        if self._source is None or self._source.given != given:
            self._source = self._admit(table, columns)
        for name, change in self._source.changes:
            key = tuple(name.split("."))
            columns = columns | {side: change(columns[side]) for side in (key, ("next", *key)) if side in columns}
        return columns

    def resamples(self, table: Table) -> bool:
        """Whether `fps` is another rate than this table's, and not just a rate for data that has none."""
        own = self._rate_of(table)
        wanted = self._options.fps
        return bool(own and wanted and not same_rate(own, wanted))

    def check_rates(self, spans: EpisodeBounds, numbers: np.ndarray) -> None:
        """Refuses those of a table's episodes that did not run at its rate."""
        self._rate_of(spans.table)
        self._rates.check_episodes(spans, numbers)

    def resample(self, episode: Columns) -> Columns:
        """The episode that was rearranged last, at the import's rate."""
        if (source := self._source) is None or source.ratio == 1:
            return episode
        if source.kinds is None:
            source.kinds = action_kinds(source.data_spec, episode, self._options.relative)
        steps = " or ".join(map(str, sorted({math.floor(source.ratio), math.ceil(source.ratio)})))
        self._report.count(f"episodes resampled from {source.given[1]:g} fps, with {steps} steps made into one")
        return resample(episode, source.ratio, source.kinds)

    def _given_by(self, table: Table) -> tuple[DataSpec | None, float | None, list[str]]:
        return table.recording.data_spec, self._rate_of(table), table.action_names

    def _rate_of(self, table: Table) -> float | None:
        if self._rated is None or self._rated[0]() is not table:
            self._rated = weakref.ref(table), self._rates.of(table.recording)
        return self._rated[1]

    def _admit(self, table: Table, columns: Columns) -> _Source:
        data_spec, changes = table_data_spec(table, columns, self._rate_of(table), self._options), Changes()
        if self._options.units:
            data_spec, changes = in_units(data_spec, self._options.units, columns[ACTION].shape[1:], self._report)
        data_spec, ratio = self._at_rate(data_spec)
        for earlier in self._seen:
            data_spec, reorderings = self._in_order_of(earlier, data_spec)
            changes += reorderings
            if conflict := data_spec.conflict(earlier, ("it", "the episodes before")):
                advice = self._rates.advice or "Convert each source on its own with fps=, units= or crop=, then merge."
                raise DatasetError(f"{conflict}. {advice}")
        if data_spec not in self._seen:
            self._seen.append(data_spec)
        self._shared = data_spec if self._shared is None else self._shared.shared_with(data_spec)
        for field in dataclasses.fields(DataSpec):
            self._report.facts.pop(field.name, None)
        self._report.facts |= self._shared.to_json()
        return _Source(self._given_by(table), data_spec, changes, ratio)

    def _at_rate(self, data_spec: DataSpec) -> tuple[DataSpec, float]:
        own, wanted = data_spec.fps, self._options.fps
        if not own or not wanted or same_rate(own, wanted):
            return dataclasses.replace(data_spec, fps=wanted or own), 1
        if wanted > own:
            raise DatasetError(
                f"it has {own:g} fps, not {wanted:g}, and steps are never invented. fps= can only lower it."
            )
        ratio = round(own / wanted) if same_rate(own, wanted * round(own / wanted)) else own / wanted
        env = dict(data_spec.env)
        if "max_steps" in env:
            env["max_steps"] = math.ceil(env["max_steps"] / ratio)
        return dataclasses.replace(data_spec, fps=wanted, env=env), ratio

    def _in_order_of(self, earlier: DataSpec, data_spec: DataSpec) -> tuple[DataSpec, Changes]:
        names, units, changes = dict(data_spec.names), dict(data_spec.units), Changes()
        for key in names.keys() & earlier.names.keys():
            ours, wanted = bare_names(names[key]), bare_names(earlier.names[key])
            if ours != wanted and sorted(ours) == sorted(wanted) and len(set(ours)) == len(ours):
                order = list(map(ours.index, wanted))
                changes.append((key, lambda values, order=order: values[:, order]))  # type: ignore[misc]
                names[key] = earlier.names[key]
                if key in units:
                    units[key] = [units[key][position] for position in order]
                self._report.count(f"sources whose '{key}' was put into the first one's order, by name")
        return dataclasses.replace(data_spec, names=names, units=units), changes
