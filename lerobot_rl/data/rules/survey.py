"""A dataset's episodes as rows, and what only all of them together can tell: such as why one of them ended."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import ALIGNED, Recording, Timing, naming
from lerobot_rl.data.rules.ends import continues, find_spans
from lerobot_rl.data.rules.keys import END_FLAGS
from lerobot_rl.data.rules.pictures import Pictures
from lerobot_rl.data.rules.spans import End, EpisodeBounds, Run, lengths_of, rows_between
from lerobot_rl.data.rules.table import Table, make_table
from lerobot_rl.data.rules.timing import Fillers, count_fillers, find_timing
from lerobot_rl.errors import DatasetError

Recordings = Callable[[], Iterable[Recording]]
"""Called again for what only the whole dataset can tell, such as its greatest episode length."""

_AS_FOUND = {
    End.TERMINAL: "episodes ended by a terminal, as the file says",
    End.TIME_LIMIT: "episodes ended by a time limit, as the file says",
    End.UNMARKED: "episodes with no end flag, kept as truncated",
    End.UNFINISHED: "unfinished episodes, kept as truncated",
    End.JUMP: "episodes cut, as truncated, where the observations jump",
}


class Survey:
    """Reads no frame, except to find where observations jump. Each fact about the whole takes a pass, once."""

    def __init__(self, recordings: Recordings, options: ImportOptions) -> None:
        self._recordings = recordings
        self._options = options
        self._set_anywhere: dict[Sequence[str], bool] = {}
        self._pictures = Pictures(options)
        self._fillers: dict[frozenset[str], Fillers] = {}

    def runs(self, report: Report) -> Iterator[Run]:
        """All episodes, in order."""
        unfinished: Run = []
        for table in self._tables(report):
            with naming(table.recording.source):
                spans = find_spans(table, self._ever_set, self._options, report)
                for role in sorted(table.roles.keys() & {"reward", "success"}):  # now, so that a fault gets its file
                    table.scalars(role)
            if unfinished and continues(unfinished[-1], spans):
                unfinished.append(spans[:1])
                spans = spans[1:]
                if unfinished[-1].ends[0] == End.UNFINISHED:
                    continue
            if unfinished:
                yield unfinished
                unfinished = []
            if len(spans) and spans.ends[-1] == End.UNFINISHED:
                spans, unfinished = spans[:-1], [spans[-1:]]
            if len(spans):
                yield [spans]
        if unfinished:
            yield unfinished

    def final_ends(self, spans: EpisodeBounds) -> np.ndarray:
        """Once no shard continues them. Without end flags, no episode is more unfinished than another."""
        is_open = (spans.ends == End.UNMARKED) | (spans.ends == End.UNFINISHED)
        succeeded = is_open & spans.last_values("success")
        if not (succeeded | (spans.ends == End.UNFINISHED)).any() or self._ever_set(spans.table, END_FLAGS):
            return spans.ends
        return np.where(succeeded, End.TERMINAL, np.where(is_open, End.UNMARKED, spans.ends))

    def terminals(self, run: Run, report: Report) -> np.ndarray:
        """For each episode, whether it ends in a terminal rather than being truncated."""
        spans, forced = run[-1], self._options.ends
        terminal, undecided = spans.ends == End.TERMINAL, np.ones(len(spans), bool)

        def decide(episodes: np.ndarray, is_terminal: bool, decision: str) -> None:
            episodes = episodes & undecided
            terminal[episodes], undecided[episodes] = is_terminal, False
            report.count(decision, episodes.sum())

        if self._options.success and not forced:
            decide(~spans.judged_failures(), True, "episodes taken as terminated, since they are successes")
        bare, unmarked = spans.ends == End.BARE, spans.ends == End.UNMARKED
        if forced:
            decide(bare | unmarked, forced == "terminated", f"episodes taken as {forced}, as asked")
        with naming(spans.table.recording.source):
            rewarded = (bare | unmarked) & undecided & (spans.last_values("reward") == 1)
        if rewarded.any():
            if unmarked.any() and self._is_explained(spans.table):
                rewarded &= bare
            if rewarded.any() and _is_zero_or_one(spans.table) and self._is_sparse:
                decide(rewarded, True, "rewarded ends in 0/1 data, taken as terminals (ends= overrides)")
        if (bare & undecided).any():
            if limit := self._time_limit:
                at_limit = bare & (lengths_of(run) == limit)
                decide(at_limit, False, f"ends taken as a time limit of {limit:,} steps (ends= overrides)")
            decide(bare, True, "ends taken as terminals (ends= overrides)")
        for end in np.unique(spans.ends[undecided]).tolist():
            decide(spans.ends == end, end == End.TERMINAL, _AS_FOUND[end])
        return terminal

    def _tables(self, report: Report) -> Iterator[Table]:
        for recording in self._recordings():
            report.layouts[recording.layout] = None
            for decision, times in recording.decisions.items():
                report.count(decision, times)
            with naming(recording.source):
                table = make_table(recording, self._options, report, self._pictures, self._timing)
            if table.length:
                yield table

    def _timing(self, table: Table, options: ImportOptions) -> Timing:
        return find_timing(table, options, self._fillers_like)

    def _fillers_like(self, table: Table) -> Fillers:
        """In all the recordings that have this one's keys: a merge may hold several formats."""
        keys = frozenset(table.recording.columns)
        if keys not in self._fillers:
            total = Fillers()
            for recording in self._recordings():
                if recording.columns.keys() != keys:
                    continue
                with contextlib.suppress(DatasetError):  # which is raised in its turn
                    other = make_table(recording, self._options, Report(), self._pictures, lambda *_: ALIGNED)
                    total += count_fillers(other) if other.length else Fillers()
            self._fillers[keys] = total
        return self._fillers[keys]

    def _ever_set(self, table: Table, roles: Sequence[str]) -> bool:
        def sets_any(other: Table) -> bool:
            with naming(other.recording.source):
                return any(map(other.sets, roles))

        if table.roles.keys().isdisjoint(roles):
            return False
        if roles not in self._set_anywhere:
            self._set_anywhere[roles] = sets_any(table) or any(map(sets_any, self._tables(Report())))
        return self._set_anywhere[roles]

    def _is_explained(self, table: Table) -> bool:
        """Whether the dataset marks ends or successes, so that an episode without a mark has neither."""
        return self._ever_set(table, END_FLAGS) or self._ever_set(table, ("success",))

    @functools.cached_property
    def _time_limit(self) -> int | None:
        """The greatest episode length, if several episodes share it."""
        lengths = collections.Counter(length for run in self.runs(Report()) for length in lengths_of(run).tolist())
        return max(lengths) if lengths[max(lengths)] > 1 else None

    @functools.cached_property
    def _is_sparse(self) -> bool:
        """Whether all rewards are 0 or 1, and some are 0 before an episode's end: a reward for staying alive is not."""
        early_zeros = 0
        for spans in itertools.chain.from_iterable(self.runs(Report())):
            if not _is_zero_or_one(spans.table):
                return False
            firsts = spans.starts + max(spans.table.timing.reward, 0)
            rewards = spans.table.scalars("reward")[rows_between(firsts, np.maximum(spans.stops - 1, firsts))]
            early_zeros += int(np.count_nonzero(rewards == 0))
        return early_zeros > 0


def _is_zero_or_one(table: Table) -> bool:
    with naming(table.recording.source):
        return "reward" in table.roles and table.has_binary_rewards
