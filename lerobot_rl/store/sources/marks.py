"""How a log names an imported episode, so that it is found again after its file or the import has changed.

An episode has several marks, from the strictest to the loosest. Each is 0 where it could be mistaken for another
episode's. They are stored, so no hash here may change without a new version of the log.

So an edit stays with its episode when others are added, removed or reordered, and two equal episodes are told apart by
their order. It no longer applies once the episode's values change. If the file has changed and is also loaded with
other `keys=`, an episode is known by its actions and task alone.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from lerobot_rl.store.sources.link import Link

MARKS = np.dtype(
    [
        (name, "<u8")
        for name in (
            "name",  # of its part, within the log's folder
            "file",  # that name, the part's bytes, and how it was cut into episodes
            "layout",  # which columns were hashed
            "place",  # its file and its rows in that
            "exact",  # its place, and its states and actions
            "whole",  # all that it holds, how many episodes hold the same, and its turn among those
            "in_file",  # all that it holds, its name, and its turn among equal episodes of that name
            "at_number",  # all that it holds, its name and its number
            "with_task",  # its states, actions and task
            "retitled",  # its states and actions, its name and its number
            "actions",  # and its task
        )
    ]
)

UNMATCHED = -1


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


class Matcher:
    """For the episodes of the parts that one log serves, each of which it knows by a name."""

    def __init__(self, link: Link, names: Mapping[int, str], episodes: np.ndarray) -> None:
        self._link = link
        self._names = names
        self._episodes = episodes  # ascending
        self._sorted: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def marks_of(self, episodes: Any) -> np.ndarray:
        return self._marks[self._episodes.searchsorted(episodes)]

    def match(self, wanted: np.ndarray) -> np.ndarray:
        """The episode that each of these marks stands for, or `UNMATCHED`."""
        found = np.full(len(wanted), UNMATCHED)
        if not len(self._episodes):
            return found
        is_partial = self._link.is_partial
        has_other_keys = wanted["layout"] != np.uint64(hash_text(self._link.layout))

        def look(mark: str, where: Any = True) -> None:
            rows = np.flatnonzero((found == UNMATCHED) & (wanted[mark] != 0) & where)
            if len(rows):
                found[rows] = self._find(mark, wanted[mark][rows])

        if not is_partial:  # first, since equal files that were renumbered each take another's place
            look("whole", wanted["in_file"] != 0)
        look("exact")
        look("place", has_other_keys)
        if (found != UNMATCHED).all():
            return found
        # An episode of an unchanged file that is not in its place was left out. It must not pass for an equal one.
        is_same_file = np.isin(wanted["file"], self._files(sorted(self._names)))
        may_have_moved = ~(is_partial & is_same_file & (self._find("place", wanted["place"]) == UNMATCHED))
        for mark in ("in_file", "at_number", "whole", "with_task", "retitled"):
            look(mark, may_have_moved)
        look("actions", may_have_moved & has_other_keys)
        return found

    def _find(self, mark: str, values: np.ndarray) -> np.ndarray:
        if mark not in self._sorted:
            order = self._marks[mark].argsort(kind="stable")
            self._sorted[mark] = self._marks[mark][order], self._episodes[order]
        known, episodes = self._sorted[mark]
        places = known.searchsorted(values).clip(max=len(known) - 1)
        return np.where(known[places] == values, episodes[places], UNMATCHED)

    def _files(self, parts: list[int]) -> np.ndarray:
        texts = [f"{self._names[part]}/{self._link.parts[part].digest}/{self._link.cutting}" for part in parts]
        return np.array(list(map(hash_text, texts)), np.uint64)

    @functools.cached_property
    def _marks(self) -> np.ndarray:
        link = self._link
        contents = link.contents[self._episodes]
        parts, of_part = np.unique(contents["part"], return_inverse=True)
        names = [self._names[part] for part in parts.tolist()]
        name = np.array(list(map(hash_text, names)), np.uint64)[of_part]
        steps = _mix(contents["actions"], contents["states"])
        with_task = _mix(steps, contents["task"])
        whole = _mix(with_task, contents["rest"])
        # Turns go by name and number, so that the order in which the parts were given does not matter.
        by_name = np.array([(len(each), each) for each in names], "i8, O").argsort().argsort()
        order = np.lexsort([contents["number"], by_name[of_part]])

        marks = np.zeros(len(contents), MARKS)
        marks["name"] = name
        marks["file"] = self._files(parts.tolist())[of_part]
        marks["layout"] = hash_text(link.layout)
        marks["place"] = _mix(marks["file"], contents["number"], contents["first"], contents["rows"])
        marks["exact"] = _mix(marks["place"], steps)
        marks["whole"] = _mix(whole, *_turns(whole, order))
        marks["at_number"] = _mix(whole, name, contents["number"])
        is_telling = (contents["states"] != 0) | (contents["acts"] != 0)
        marks["with_task"] = with_task * (is_telling & _is_unique(with_task))
        if not link.is_partial:  # or else nothing is known of the episodes that were left out
            named = _mix(whole, name)
            marks["in_file"] = _mix(named, _turns(named, order)[0])
            marks["retitled"] = _mix(steps, name, contents["number"]) * (is_telling & _is_unique(steps))
        actions = _mix(contents["actions"], contents["task"])
        marks["actions"] = actions * ((contents["acts"] != 0) & _is_unique(actions))
        return marks


def _mix(first: np.ndarray, *others: Any) -> np.ndarray:
    """A hash of each row of these 64-bit columns, by SplitMix64's finaliser."""
    state = np.zeros(len(first), np.uint64)
    for column in (first, *others):
        state = state + np.asarray(column).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def _turns(values: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value, how many equal ones come before it in this order, and how many there are in all."""
    order = order[values[order].argsort(kind="stable")]
    ascending = values[order]
    firsts = ascending.searchsorted(ascending)
    turns = np.empty(len(values), np.int64)
    counts = np.empty(len(values), np.int64)
    turns[order] = np.arange(len(values)) - firsts
    counts[order] = ascending.searchsorted(ascending, "right") - firsts
    return turns, counts


def _is_unique(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse] == 1
