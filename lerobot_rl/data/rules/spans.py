"""Episodes as stretches of a table's rows. Many are held at once, so that a short one costs little."""

import dataclasses
import enum
from typing import Any

import numpy as np

from lerobot_rl.data.rules.table import Table
from lerobot_rl.spec.episode import JUDGEMENT, PER_EPISODE, Outcome


class End(enum.IntEnum):
    TERMINAL = 0
    TIME_LIMIT = 1
    BARE = 2  # a flag that does not say why
    UNMARKED = 3
    UNFINISHED = 4
    JUMP = 5


@dataclasses.dataclass(frozen=True)
class EpisodeBounds:
    """Each array has an entry for each episode, in the order of the rows."""

    table: Table
    starts: np.ndarray
    stops: np.ndarray
    ends: np.ndarray  # of `End`
    has_final: np.ndarray  # whether the observation column has a row for what the last step led to

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: Any) -> "EpisodeBounds":
        return EpisodeBounds(
            self.table, self.starts[chosen], self.stops[chosen], self.ends[chosen], self.has_final[chosen]
        )

    def judged_failures(self) -> np.ndarray:
        """Which episodes a person has called failures."""
        judgements = self.table.constants.get((PER_EPISODE, JUDGEMENT))
        return np.zeros(len(self), bool) if judgements is None else judgements.at(self.starts) == Outcome.FAILURE

    def last_values(self, role: str) -> np.ndarray:
        """Of each episode's last row; zeros if the table lacks the column."""
        return self.table.scalars(role)[self.stops - 1] if role in self.table.roles else np.zeros(len(self), bool)


Run = list[EpisodeBounds]
"""Episodes of one table; or the parts of one episode that runs across shards."""


def lengths_of(run: Run) -> np.ndarray:
    return np.sum([spans.stops - spans.starts - spans.table.timing.rows_after for spans in run], axis=0)


def rows_between(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """All the rows of these ranges, one range after another."""
    lengths = stops - starts
    rows_before = np.cumsum(lengths) - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - rows_before, lengths)
