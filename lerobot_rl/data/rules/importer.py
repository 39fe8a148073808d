"""From any reader's recordings to episodes. The import's rules are applied here, whatever the reader."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report, number_ranges
from lerobot_rl.data.recording import FileColumn, Recording, StepList, check_finite, damage_error, naming
from lerobot_rl.data.rules.cameras import Cameras
from lerobot_rl.data.rules.conform import Conformer
from lerobot_rl.data.rules.ends import End, Span, chunks, continues, final_end, spans
from lerobot_rl.data.rules.table import Table, make_table
from lerobot_rl.episode import (
    ACTION,
    DONE,
    INTERVENTION,
    REWARD,
    SUCCESS,
    TERMINATED,
    TRUNCATED,
    Columns,
    Field,
    Schema,
    first_difference,
)
from lerobot_rl.errors import DatasetError, suggestion
from lerobot_rl.observations import is_rgb, spell, standard_field, standardise
from lerobot_rl.replay.labels.imports import UNMATCHED, SourceEdits

NO_REWARDS = "episodes without rewards, usable for imitation only (final_reward=1 rewards each last step)"

Recordings = Callable[[], Iterable[Recording]]
"""Called again for what only the whole dataset can tell, such as its greatest episode length."""


class Imported(NamedTuple):
    number: int  # the source's own, or else the position in it
    columns: Columns  # in the episode layout; frames may be `EncodedFrames` or `LazyFrames`


class Importer:
    """Iterates over episodes, holding one at a time. `report` is complete afterwards.

    With `lenient`, NaNs and infinities are let through, so that they can be reported, and damage is skipped.
    """

    def __init__(
        self, recordings: Recordings, options: ImportOptions, report: Report, *, lenient: bool = False
    ) -> None:
        self._recordings = recordings
        self._options = options
        self._lenient = lenient
        self._cameras = Cameras(options, lenient=lenient)
        self._conformer = Conformer(options, report)
        self._schema: Schema = {}
        self._set_anywhere: dict[Sequence[str], bool] = {}
        self.report = report
        self.edits: SourceEdits | None = None
        self.numbers: list[int] = []  # of the episodes that were yielded

    def __iter__(self) -> Iterator[Imported]:
        seen, damaged = set(), {}
        for position, parts in enumerate(self._episodes(self.report)):
            recording = parts[0].table.recording
            if position == 0:
                self._check_mapped_keys(recording)
            number = position if recording.number is None else recording.number
            seen.add(number)
            if not self._options.wants(number):
                self.report.count("episodes left out as asked")
                continue
            if recording.damaged_in:
                damaged[number] = recording.damaged_in
                self.report.count("damaged episodes left out")
            if recording.damaged_in or (damaged and not self._lenient):  # the rest is only searched for more damage
                continue
            parts[-1] = parts[-1]._replace(end=final_end(parts[-1], self._ever_set))
            terminal = self._is_terminal(parts)
            with naming(parts[-1].table.recording.source):
                if columns := self._load(parts, terminal):
                    self.numbers.append(number)
                    yield Imported(number, columns)
        if damaged and not self._lenient:
            raise damage_error(damaged, self._options.drop)
        if self.edits and self._options.episodes is None and not self._options.drop:
            self.report.count(UNMATCHED, len(self.edits.unmatched))
        absent = {*(self._options.episodes or ()), *(self._options.drop or ())} - seen - self.report.unread
        if absent and seen:
            raise DatasetError(f"There is no episode {number_ranges(absent)}; the source has {number_ranges(seen)}.")

    def count_steps(self) -> int:
        """About as many as there will be. Unless a reader has said, this takes a pass, in which no frame is read."""
        if self.report.expected_steps is not None:
            return self.report.expected_steps
        total = 0
        for position, parts in enumerate(self._episodes(Report())):
            number = parts[0].table.recording.number
            if self._options.wants(position if number is None else number):
                total += _length(parts)
        return total

    def _episodes(self, report: Report) -> Iterator[list[Span]]:
        """Each episode's rows: one span, or several where it runs across shards."""
        parts: list[Span] = []
        for table in self._tables(report):
            with naming(table.recording.source):
                found = list(spans(table, self._ever_set, report))
            for span in found:
                if parts and not continues(parts[-1], span):
                    yield parts
                    parts = []
                parts.append(span)
                if span.end is not End.UNFINISHED:
                    yield parts
                    parts = []
        if parts:
            yield parts

    def _tables(self, report: Report) -> Iterator[Table]:
        for recording in self._recordings():
            report.layouts[recording.layout] = None
            with naming(recording.source):
                table = make_table(recording, self._options, report)
            if table.length:
                yield table

    def _check_mapped_keys(self, first: Recording) -> None:
        """Each must be in some recording. The others are read for this only if the first lacks one."""
        if not (unmatched := _unmatched(self._options.keys or (), first)):
            return
        for recording in self._recordings():
            if not (unmatched := _unmatched(unmatched, recording)):
                return
        hint = suggestion(unmatched[0], [*first.columns, *first.unread])
        raise DatasetError(f"{first.source}: it has no key '{unmatched[0]}', which keys= names. {hint}")

    def _ever_set(self, table: Table, roles: Sequence[str]) -> bool:
        def sets_any(other: Table) -> bool:
            with naming(other.recording.source):
                return any(map(other.sets, roles))

        if table.roles.keys().isdisjoint(roles):
            return False
        if roles not in self._set_anywhere:
            self._set_anywhere[roles] = sets_any(table) or any(map(sets_any, self._tables(Report())))
        return self._set_anywhere[roles]

    @functools.cached_property
    def _time_limit(self) -> int | None:
        """The greatest episode length, if several episodes share it."""
        lengths = collections.Counter(map(_length, self._episodes(Report())))
        return max(lengths) if lengths[max(lengths)] > 1 else None

    def _is_terminal(self, parts: list[Span]) -> bool:
        end, forced = parts[-1].end, self._options.ends
        if forced and end in (End.BARE, End.UNMARKED):
            terminal, decision = forced == "terminated", f"episodes taken as {forced}, as asked"
        elif end is not End.BARE:
            terminal, decision = end is End.TERMINAL, end.value
        elif _length(parts) == self._time_limit:
            terminal, decision = False, f"ends taken as a time limit of {self._time_limit:,} steps (ends= overrides)"
        else:
            terminal, decision = True, "ends taken as terminals (ends= overrides)"
        self.report.count(decision)
        return terminal

    def _load(self, parts: list[Span], terminal: bool) -> Columns | None:
        loaded = [self._load_span(span, terminal) for span in parts]
        if not loaded[-1]:
            return None
        loaded = [self._conformer.rearrange(span.table, part) for span, part in zip(parts, loaded, strict=True)]
        for part in loaded:
            schema = {key: Field.of(column) for key, column in part.items()}
            if difference := first_difference(schema, self._schema or schema, ("it", "the episodes before")):
                raise DatasetError(f"{difference}.")
            self._schema = schema
        columns = loaded[0] if len(parts) == 1 else {key: np.concatenate([p[key] for p in loaded]) for key in schema}
        last = (np.arange(len(columns[ACTION])) == len(columns[ACTION]) - 1)[:, None]
        columns |= {DONE: last, TERMINATED: last & terminal, TRUNCATED: last & (not terminal)}
        if self._options.final_reward is not None:
            if REWARD in columns:
                raise DatasetError("it has rewards, so final_reward does not apply. Drop them with keys= if need be.")
            columns[REWARD] = last * np.float32(self._options.final_reward)
            self.report.count(f"last steps given a reward of {self._options.final_reward:g}")
        elif REWARD not in columns:
            self.report.count(NO_REWARDS)
        if self.edits:
            if (edited := self.edits.apply(columns)) is not columns:
                self.report.count("episodes changed by edits" if edited else "episodes dropped by edits")
            if edited is None:
                return None
            columns = edited
        return self._conformer.resample(columns)

    def _load_span(self, span: Span, terminal: bool) -> Columns:
        table, start, stop, _ = span
        if table.lag:
            self.report.count(
                "episodes shifted by a row, since each row's action led to its observation (DrQ, Dreamer)"
            )
            stop -= 1
        columns: Columns = {}
        if table.next_observations:
            for key, source in table.observations.items():
                later = table.next_observations[key]
                if is_rgb(source.values.shape[1:]):
                    sides = self._cameras.paired(key, source, later, range(start, stop), table.recording.source)
                else:
                    sides = self._values(key, source, start, stop), self._values(key, later, start, stop)
                columns["observation", key], columns["next", "observation", key] = sides
        else:
            spare = stop == table.length and next(iter(table.observations.values())).values.shape[0] > stop
            has_final = spare or table.lag
            repeat = terminal and not has_final
            if not has_final:
                what = "terminal steps that repeat their own observation" if terminal else "last steps dropped"
                self.report.count(f"{what}, since the next observation was not saved")
                if not terminal:
                    self._note_dropped(span)
                    stop -= 1
            if stop == start:
                self.report.count("episodes with no step left")
                return {}
            final = stop - 1 if repeat else stop
            for key, source in table.observations.items():
                if is_rgb(source.values.shape[1:]):
                    sides = self._cameras.unpaired(key, source, range(start, stop), final, table.recording.source)
                else:
                    values = self._values(key, source, start, final + 1, repeat_last=repeat)
                    sides = values[:-1], values[1:]
                columns["observation", key], columns["next", "observation", key] = sides
        columns |= self._step_columns(table, start + table.lag, stop + table.lag)
        for name, extra in table.extras.items():
            values = np.asarray(extra.values[start:stop])
            columns[name] = self._check_finite(extra, values.astype(values.dtype.newbyteorder("=")), start)
        return columns

    def _note_dropped(self, span: Span) -> None:
        """In a task with a sparse reward, the last step may be the only one that has any."""
        table = span.table
        if any(table.scalars(role)[span.stop - 1] for role in ("reward", "success") if role in table.roles):
            hint = " (ends=terminated keeps them)" if span.end in (End.BARE, End.UNMARKED) else ""
            self.report.count(f"dropped last steps that carried a reward or success{hint}")

    def _values(self, key: str, source: FileColumn, start: int, stop: int, *, repeat_last: bool = False) -> np.ndarray:
        """Read in chunks, so that a large observation, such as depth, is never all in memory at the file's dtype."""
        field = standard_field(key, Field(source.values.shape[1:], source.values.dtype))
        result = np.empty((stop - start + repeat_last, *field.shape), field.dtype)
        for first, end in chunks(source, start, stop):
            values = standardise(key, np.asarray(source.values[first:end]))
            result[first - start : end - start] = self._check_finite(source, values, first)
        if repeat_last:
            result[-1] = result[-2]
        return result

    def _step_columns(self, table: Table, start: int, stop: int) -> Columns:
        source = table.roles["action"]
        actions = _standard_actions(source.name, np.asarray(source.values[start:stop]))
        flags = {role: table.flag(role) for role in ("success", "intervention")}
        success, takeover = (np.zeros(stop - start, bool) if f is None else f[start:stop] for f in flags.values())
        if table.human_actions:
            actions, takeover = actions.copy(), takeover.copy()
            steps = [step for step in range(start, stop) if table.human_actions[step] is not None]
            for step in steps:
                human = StepList("intervene_action", [table.human_actions[step]])[:]
                if human.size != actions[0].size:
                    raise DatasetError(f"'intervene_action' has {human.size} values at step {step}, unlike the action.")
                actions[step - start], takeover[step - start] = human.reshape(actions.shape[1:]), True
        self.report.count("steps marked as takeovers", int(takeover.sum()))
        columns = {ACTION: self._check_finite(source, actions, start), SUCCESS: success[:, None]}
        columns[INTERVENTION] = takeover[:, None]
        if "reward" in table.roles:
            rewards = standardise("reward", table.scalars("reward")[start:stop])
            columns[REWARD] = self._check_finite(table.roles["reward"], rewards, start)
        return columns

    def _check_finite(self, source: FileColumn, values: np.ndarray, start: int) -> np.ndarray:
        return values if self._lenient else check_finite(source, values, start)


def _length(parts: list[Span]) -> int:
    return sum(span.stop - span.start - span.table.lag for span in parts)


def _unmatched(keys: Iterable[str], recording: Recording) -> list[str]:
    paths = [spell(name) for name in (*recording.columns, *recording.unread)]
    return [key for key in keys if all(path[: len(spell(key))] != spell(key) for path in paths)]


def _standard_actions(name: str, actions: np.ndarray) -> np.ndarray:
    """int64 `[T]` for one whole number per step, else float32 `[T, A]`."""
    if sum(side > 1 for side in actions.shape[1:]) > 1:
        raise DatasetError(f"'{name}' has shape {list(actions.shape[1:])} at each step, but an action is a vector.")
    if actions.dtype.kind in "iu" and actions[0].size == 1:
        return actions.reshape(-1).astype(np.int64)
    return standardise("state", actions)
