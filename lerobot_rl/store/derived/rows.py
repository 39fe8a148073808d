"""Where the rows of some episodes are, in the record and in a derived column alike."""

from typing import NamedTuple

import numpy as np

from lerobot_rl.store.column import Column
from lerobot_rl.store.folder import Snapshot

_NOT_FINAL = -1


class Rows(NamedTuple):
    """A row is in its step's slot or, if it is a final observation, in a final slot. That one follows its last step."""

    steps: np.ndarray
    final_slots: np.ndarray

    @property
    def is_final(self) -> np.ndarray:
        return self.final_slots != _NOT_FINAL

    def part(self, chosen: slice | np.ndarray) -> "Rows":
        return Rows(self.steps[chosen], self.final_slots[chosen])

    def read(self, column: Column, ring_wrap: int) -> np.ndarray:
        values = column.take(self.steps - ring_wrap)
        is_final = self.is_final
        if is_final.any():
            assert column.finals is not None
            values[is_final] = column.finals[self.final_slots[is_final]]
        return values


class KeptSteps:
    """What edits keep of some episodes from the step `oldest` on, end to end. Those that keep nothing are left out.

    With `observations`, each episode has one more row, for the observation after its last step.
    """

    def __init__(self, snapshot: Snapshot, numbers: np.ndarray, oldest: int, *, observations: bool) -> None:
        kept = snapshot.episodes_numbered(numbers)
        starts = np.maximum(kept["start"], oldest)
        has_steps = starts < kept["stop"]
        starts = starts[has_steps]
        kept = kept[has_steps]
        self.numbers = numbers[has_steps]
        lengths = kept["stop"] - starts
        self.step_count = int(lengths.sum())
        self.stops = np.cumsum(lengths + observations)  # of each episode's rows

        ends = np.cumsum(lengths + 1) - 1
        steps = np.arange(self.step_count + len(ends)) + np.repeat(kept["stop"] - ends, lengths + 1)
        final_slots = np.full(len(steps), _NOT_FINAL)
        # The observation after a trimmed end is that of the next recorded step, and not the episode's final one.
        is_whole = kept["stop"] == snapshot.table["stop"][self.numbers]
        steps[ends[is_whole]] -= 1
        final_slots[ends[is_whole]] = kept["final_slot"][is_whole]
        self._observed = Rows(steps, final_slots)
        positions = np.arange(len(steps))
        self._positions = positions if observations else np.delete(positions, ends)

    def __len__(self) -> int:
        return len(self._positions)

    def rows(self, chosen: slice = slice(None), shift: int = 0) -> Rows:
        """With a `shift` of 1, those of the next observations."""
        return self._observed.part(self._positions[chosen] + shift)

    def locate(self, row: int) -> tuple[int, int]:
        """A row's episode, and its place in that episode's rows."""
        place = int(self.stops.searchsorted(row, "right"))
        first = int(self.stops[place - 1]) if place else 0
        return int(self.numbers[place]), row - first
