"""From any reader's recordings to episodes. The import's rules are applied here, whatever the reader."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import ALIGNED, Recording, naming
from lerobot_rl.data.rules.conform import Conformer
from lerobot_rl.data.rules.contents import Contents
from lerobot_rl.data.rules.keys import is_dropped_by_name
from lerobot_rl.data.rules.non_finite import NON_FINITE, Fault, refusal, zero_non_finite
from lerobot_rl.data.rules.observed import observation_names
from lerobot_rl.data.rules.spans import EpisodeBounds, Run, lengths_of, rows_between
from lerobot_rl.data.rules.steps import StepReader
from lerobot_rl.data.rules.survey import Recordings, Survey
from lerobot_rl.data.rules.table import Table
from lerobot_rl.errors import DatasetError, number_ranges, suggestion
from lerobot_rl.spec.episode import (
    ACTION,
    DONE,
    INTERVENTION,
    JUDGEMENT,
    PER_EPISODE,
    REWARD,
    SUCCESS,
    TERMINATED,
    TRUNCATED,
    Columns,
    Field,
    Outcome,
    Schema,
    first_difference,
    key_name,
)
from lerobot_rl.spec.judgements import as_in_source
from lerobot_rl.spec.metadata import EpisodeMetadata
from lerobot_rl.spec.observations import spell
from lerobot_rl.store.episode_store import SourceEdits, damage_error

NO_REWARDS = "episodes without rewards, for imitation only (mark successes with `edit`, or set final_reward=1)"
DAMAGED = "damaged episodes left out"

GROUP_BYTES = 1 << 22
"""Short episodes are read together, up to about this size."""


class Imported(NamedTuple):
    number: int  # the source's own, or else the position in it
    columns: Columns  # in the episode layout; frames may be `EncodedFrames` or `LazyFrames`


class Group(NamedTuple):
    """Whole episodes, one after another. If there are several, all their columns are arrays."""

    numbers: np.ndarray
    columns: Columns

    def episodes(self) -> Iterator[Imported]:
        if len(self.numbers) == 1:
            yield Imported(int(self.numbers[0]), self.columns)
            return
        bounds = itertools.pairwise([0, *(np.flatnonzero(self.columns[DONE]) + 1).tolist()])
        for number, (start, stop) in zip(self.numbers.tolist(), bounds, strict=True):
            yield Imported(number, {key: column[start:stop] for key, column in self.columns.items()})


class Importer:
    """Iterates over episodes, holding one long one or a few megabytes of short ones. `report` is complete afterwards.

    With `lenient`, NaNs and infinities are zeroed and listed, so that they can be reported, and damage is skipped.
    Otherwise they are refused unless an edit drops their episode or, with `keeps_non_finite`, zeroed and listed.
    """

    def __init__(
        self, recordings: Recordings, options: ImportOptions, report: Report, *, lenient: bool = False
    ) -> None:
        self._recordings = recordings
        self._options = options
        self._lenient = lenient
        self._survey = Survey(recordings, options)
        self._reader = StepReader(options, report)
        self._conformer = Conformer(options, report, lenient=lenient)
        self._schema: Schema = {}
        self.report = report
        self.keeps_non_finite = False
        self.stays_unjudged: Callable[[Table], bool] = lambda table: False  # beside other parts' successes
        self.edits: SourceEdits | None = None
        self.contents: Contents | None = None  # to be filled, for finding the episodes' labels
        self.numbers: list[int] = []  # of the episodes that were yielded

    def __iter__(self) -> Iterator[Imported]:
        return itertools.chain.from_iterable(map(Group.episodes, self.groups()))

    def groups(self) -> Iterator[Group]:
        """The same episodes, with short ones together, which is far quicker where there are many."""
        seen: set[int] = set()
        damaged = {}
        for numbers, run in self._numbered_runs(self.report):
            recording = run[0].table.recording
            if not seen:
                self._check_mapped_keys(recording)
            seen.update(numbers.tolist())
            if self.contents:
                self.contents.see(numbers, run[0])
            if recording.is_dropped:
                self.report.count("episodes dropped by edits")
                continue
            wanted = np.flatnonzero(self._wanted(numbers))
            self.report.count("episodes left out as asked", len(numbers) - len(wanted))
            if len(wanted) and recording.damaged_in:
                damaged[int(numbers[0])] = recording.damaged_in
                self.report.count(DAMAGED)
            if recording.damaged_in or (damaged and not self._lenient):  # the rest is only searched for more damage
                continue
            for chosen in self._batches(run, wanted):
                yield from self._load(numbers[chosen], [spans[chosen] for spans in run])
        if damaged and not self._lenient:
            raise damage_error(damaged, self._options.drop)
        if self.edits and self._options.episodes is None and not self._options.drop:
            self.report.count(SourceEdits.UNMATCHED, self.edits.unmatched)
        absent = {*(self._options.episodes or ()), *(self._options.drop or ())} - seen - self.report.unread
        if absent and (listed := seen | self.report.unread):
            raise DatasetError(f"There is no episode {number_ranges(absent)}; the source has {number_ranges(listed)}.")

    def count_steps(self) -> int:
        """About as many as there will be. Unless a reader has said, this takes a pass, in which no frame is read."""
        if self.report.expected_steps is not None:
            return self.report.expected_steps
        return sum(int(lengths_of(run)[self._wanted(numbers)].sum()) for numbers, run in self._numbered_runs(Report()))

    def _numbered_runs(self, report: Report) -> Iterator[tuple[np.ndarray, Run]]:
        position = 0
        for run in self._survey.runs(report):
            count, table = len(run[0]), run[0].table
            if (own := table.recording.number) is None:
                yield np.arange(position, position + count), run
            elif table.recording.stops is None:
                yield np.full(count, own), run
            else:
                yield own + table.stops.searchsorted(run[0].starts, "right"), run
            position += count

    def _wanted(self, numbers: np.ndarray) -> np.ndarray:
        if self._options.episodes is None and not self._options.drop:
            return np.ones(len(numbers), bool)
        return np.array(list(map(self._options.wants, numbers.tolist())))

    def _batches(self, run: Run, wanted: np.ndarray) -> list[np.ndarray]:
        """The wanted episodes' places in a run, split into neighbours that are small enough to be read together."""
        if len(wanted) < 2:
            return [wanted] if len(wanted) else []
        table = run[0].table
        sizes = lengths_of(run)[wanted] * table.row_bytes
        alone = sizes > GROUP_BYTES // 16
        is_encoded = any(source.is_encoded for source in table.observations.values())
        if is_encoded or self.edits or self._options.resize or self._resamples(table):
            alone[:] = True
        fills_group = np.diff(np.cumsum(sizes) // GROUP_BYTES) > 0
        breaks = fills_group | (np.diff(wanted) > 1) | alone[:-1] | alone[1:]
        return np.split(wanted, np.flatnonzero(breaks) + 1)

    def _resamples(self, table: Table) -> bool:
        with naming(table.recording.source):
            return self._conformer.resamples(table)

    def _check_mapped_keys(self, first: Recording) -> None:
        """Each must be in some recording. The others are read for this only if the first lacks one."""
        keys = self._options.keys if first.keys is None else first.keys
        ours = {name for name in observation_names(first) if is_dropped_by_name(name, self._options)}
        named = [key for key in keys or () if spell(key) not in {("observation", name) for name in ours}]
        if not (unmatched := _unmatched(named, first)):
            return
        for recording in self._recordings():
            if not (unmatched := _unmatched(unmatched, recording)):
                return
        hint = suggestion(unmatched[0], first.names())
        raise DatasetError(f"{first.source}: it has no key '{unmatched[0]}', which keys= names. {hint}")

    def _load(self, numbers: np.ndarray, run: Run) -> Iterator[Group]:
        """One group, unless no step is left of these episodes."""
        run[-1] = dataclasses.replace(run[-1], ends=self._survey.final_ends(run[-1]))
        terminal = self._survey.terminals(run, self.report)
        counts = [self._reader.step_counts(spans, terminal) for spans in run]
        if not (kept := counts[-1] > 0).any():
            return
        run, counts = [spans[kept] for spans in run], [count[kept] for count in counts]
        lengths = np.sum(counts, axis=0)
        with naming(run[-1].table.recording.source):
            self._conformer.check_rates(run[0], numbers[kept])
            parts, faults = self._read_run(numbers[kept], run, counts)
            columns = parts[0] if len(run) == 1 else {key: np.concatenate([p[key] for p in parts]) for key in parts[0]}
            columns |= self._given(run[0], counts[0], lengths)
            self._end(columns, lengths, terminal[kept], run[0].judged_failures())
            if REWARD in columns and not self._options.success and self.stays_unjudged(run[0].table):
                columns = as_in_source(columns, Outcome.UNJUDGED)
            if (edited := self._edited(columns)) is None:
                return
            columns = self._conformer.resample(edited)
        self._note_non_finite(faults, numbers[kept], run[-1].table.recording.source)
        self.report.count("steps marked as takeovers", columns[INTERVENTION].sum())
        self.numbers += numbers[kept].tolist()
        yield Group(numbers[kept], columns)

    def _edited(self, episode: Columns) -> Columns | None:
        if (edited := self.edits.apply(episode) if self.edits else episode) is not episode:
            self.report.count("episodes changed by edits" if edited else "episodes dropped by edits")
        return edited

    def _read_run(
        self, numbers: np.ndarray, run: Run, counts: list[np.ndarray]
    ) -> tuple[list[Columns], dict[int, Fault]]:
        """The columns of each piece, and the first value that is not finite in each episode, by its place."""
        parts: list[Columns] = []
        faults: dict[int, Fault] = {}
        earlier_steps = np.zeros_like(counts[0])
        for spans, count in zip(run, counts, strict=True):
            columns = self._reader.read(spans, count)
            if self.contents and not parts:
                self.contents.add(numbers, spans, count, columns)
            for place, fault in zero_non_finite(spans, columns, count, self._reader.suspect_cameras).items():
                faults.setdefault(place, fault._replace(step=fault.step + int(earlier_steps[place])))
            earlier_steps += count
            parts.append(self._conformed(spans, columns))
        return parts, faults

    def _note_non_finite(self, faults: dict[int, Fault], numbers: np.ndarray, source: str) -> None:
        if not faults:
            return
        entries = {}
        for place, fault in faults.items():
            entry = {"stored_as": len(self.numbers) + place, "step": fault.step, "why": fault.describe()}
            entries[int(numbers[place])] = entry | {"source": source}
        if not (self.keeps_non_finite or self._lenient):
            raise refusal(entries)
        self.report.facts.setdefault(NON_FINITE, {}).update({str(number): entry for number, entry in entries.items()})
        self.report.count("episodes with a NaN or an infinity, which must be dropped", len(entries))

    def _conformed(self, spans: EpisodeBounds, columns: Columns) -> Columns:
        columns = self._conformer.rearrange(spans.table, columns)
        schema = {key: Field.of(column) for key, column in columns.items()}
        if schema != (self._schema or schema):
            raise DatasetError(f"{first_difference(schema, self._schema, ('it', 'the episodes before'))}.")
        self._schema = schema
        return columns

    def _end(self, columns: Columns, lengths: np.ndarray, terminal: np.ndarray, failed: np.ndarray) -> None:
        """Add the flags, and the reward and success that the options give to each last step."""
        lasts = np.cumsum(lengths) - 1
        done, terminated = np.zeros((2, lengths.sum(), 1), bool)
        done[lasts], terminated[lasts, 0] = True, terminal
        columns |= {DONE: done, TERMINATED: terminated, TRUNCATED: done & ~terminated}
        reward = self._options.final_reward
        if reward is not None and REWARD in columns:
            raise DatasetError("it has rewards, so final_reward does not apply. Drop them with keys= if need be.")
        rewarded = done.copy()
        if self._options.success:
            rewarded[lasts[failed]] = False
            columns[SUCCESS] = columns[SUCCESS] | rewarded
            self.report.count("episodes marked as successes, as asked", rewarded.sum())
            self.report.count("episodes that stay failures, as they were judged", failed.sum())
            if (judgement := (PER_EPISODE, JUDGEMENT)) in columns:
                outcomes = np.where(failed, Outcome.FAILURE.value, Outcome.SUCCESS.value).astype(object)
                columns[judgement] = np.repeat(outcomes, lengths)
            if REWARD in columns:
                rewarded[lasts] &= ~np.logical_or.reduceat(columns[REWARD] != 0, lasts + 1 - lengths)
                columns[REWARD] = columns[REWARD] + rewarded
                self.report.count("last steps given a reward of 1", rewarded.sum())
            elif reward is None:
                reward = 1
        if reward is not None:
            columns[REWARD] = rewarded * np.float32(reward)
            self.report.count(f"last steps given a reward of {reward:g}", rewarded.sum())
        elif REWARD not in columns:
            self.report.count(NO_REWARDS, len(lengths))

    def _given(self, spans: EpisodeBounds, counts: np.ndarray, lengths: np.ndarray) -> Columns:
        """Tasks and other values of whole episodes, as columns."""
        table, columns = spans.table, {}
        for key, constant in table.constants.items():
            constant.count_changes(rows_between(spans.starts, spans.starts + counts), counts, self.report)
            values = constant.at(spans.starts)
            shape = (lengths[0], *values.shape[1:])
            columns[key] = np.broadcast_to(values, shape) if len(spans) == 1 else np.repeat(values, lengths, axis=0)
        has_last_row = table.recording.keeps_last_row and table.timing == ALIGNED and len(spans) == 1
        if has_last_row and spans.starts[0] + counts[0] < spans.stops[0]:
            columns |= EpisodeMetadata(values=self._last_row(spans)).columns(lengths[0])
        return columns

    def _last_row(self, spans: EpisodeBounds) -> dict[str, np.ndarray]:
        """What is in a row that did not become a step, so that an export can write it back."""
        table = spans.table
        row = self._conformer.rearrange(table, self._reader.outcomes(table, spans.stops - 1))
        keys = {"action": ACTION, "reward": REWARD, "success": SUCCESS}
        values = {f"last_{role}": np.asarray(row[key][0]) for role, key in keys.items() if role in table.roles}
        last_row = slice(spans.stops[0] - 1, spans.stops[0])
        values |= {
            f"last_{key_name(key)}": np.asarray(extra.values[last_row])[0] for key, extra in table.extras.items()
        }
        return values | {"last_step": np.asarray(spans.stops[0] - spans.starts[0] - 1)}


def _unmatched(keys: Iterable[str], recording: Recording) -> list[str]:
    paths = [spell(name) for name in recording.names()]
    return [key for key in keys if all(path[: len(spell(key))] != spell(key) for path in paths)]
