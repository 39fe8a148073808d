"""Which env of which stream has which slots of a journal. An env has a lane, and a lane grows a page at a time."""

from collections.abc import Hashable

import numpy as np

from lerobot_rl.store.journal import Journal
from lerobot_rl.store.streams import Naming, Steps, spread

_PAGE_BITS = 4
_PAGE = 1 << _PAGE_BITS
_SHIFT = np.array(_PAGE_BITS)  # NumPy converts an int anew at each use
_IN_PAGE = np.array(_PAGE - 1)

Seat = tuple[Hashable, Naming, int | None]
"""A stream, how its envs are named, and a trajectory's id if they are named so."""


class Lanes:
    """Arrays by lane. A lane keeps its pages from one episode to the next, so a long run allocates nothing."""

    def __init__(self) -> None:
        self.seats: dict[Seat, np.ndarray] = {}  # the lanes of each, by row
        self.episodes = np.zeros(0, np.int64)  # the number in the journal of the episode that each has
        self.lengths = np.zeros(0, np.int64)  # zero if it has none
        self.sealed = np.zeros(0, np.int64)  # how many of those steps are sealed
        self.pages = np.zeros((0, 1), np.int64)  # the first slot of each
        self._rooms = np.zeros(0, np.int64)  # in slots
        self._is_taken = np.zeros(0, bool)

    def of(self, steps: Steps) -> np.ndarray:
        """The lane of each env, which is given one if it has none."""
        if steps.naming == Naming.BY_TRAJECTORY:
            return np.concatenate([self._seated(seat, 1) for seat in seats_of(steps)])
        return self._seated((steps.stream, steps.naming, None), steps.ids.item(-1) + 1)[steps.ids]

    def seats_in(self, stream: Hashable) -> list[Seat]:
        return [seat for seat in self.seats if seat[0] == stream]

    def of_seats(self, seats: list[Seat]) -> np.ndarray:
        return np.concatenate([_NONE, *(self.seats[seat] for seat in seats)])

    def release(self, seat: Seat) -> None:
        self._is_taken[self.seats.pop(seat)] = False

    def slots(self, lanes: np.ndarray, times: np.ndarray) -> np.ndarray:
        return slots_in(self.pages, lanes, times)

    def have_room(self, lanes: np.ndarray, lengths: np.ndarray) -> bool:
        """For episodes of these lengths, and the observation after each."""
        return not np.count_nonzero(lengths >= self._rooms[lanes])

    def reserve(self, journal: Journal, lanes: np.ndarray, lengths: np.ndarray) -> None:
        if self.have_room(lanes, lengths):
            return
        is_short = lengths >= self._rooms[lanes]
        lanes = lanes[is_short]
        had = self._rooms[lanes] >> _PAGE_BITS
        needed = (lengths[is_short] >> _PAGE_BITS) + 1
        if needed.max() > self.pages.shape[1]:
            self.pages = np.pad(self.pages, ((0, 0), (0, needed.max())))
        places = spread(had, needed - had)
        first = journal.size
        journal.grow(first + _PAGE * len(places))
        self.pages[np.repeat(lanes, needed - had), places] = first + _PAGE * np.arange(len(places))
        self._rooms[lanes] = needed << _PAGE_BITS

    def _seated(self, seat: Seat, count: int) -> np.ndarray:
        lanes = self.seats.get(seat, _NONE)
        if len(lanes) >= count:
            return lanes
        missing = count - len(lanes)
        if np.count_nonzero(~self._is_taken) < missing:
            self._add_lanes(max(missing, len(self._is_taken)))
        free = np.flatnonzero(~self._is_taken)[:missing]
        self._is_taken[free] = True
        self.seats[seat] = np.concatenate([lanes, free])
        return self.seats[seat]

    def _add_lanes(self, count: int) -> None:
        names = ("episodes", "lengths", "sealed", "pages", "_rooms", "_is_taken")
        arrays = {name: getattr(self, name) for name in names}
        grown = {name: np.concatenate([a, np.zeros((count, *a.shape[1:]), a.dtype)]) for name, a in arrays.items()}
        vars(self).update(grown)  # all at once, so that an interrupt cannot leave them of different lengths


_NONE = np.zeros(0, np.int64)


def slots_in(pages: np.ndarray, lanes: np.ndarray, times: np.ndarray) -> np.ndarray:
    return pages[lanes, times >> _SHIFT] + (times & _IN_PAGE)


def seats_of(steps: Steps) -> list[Seat]:
    if steps.naming == Naming.BY_TRAJECTORY:
        return [(steps.stream, steps.naming, trajectory) for trajectory in steps.ids.tolist()]
    return [(steps.stream, steps.naming, None)]
