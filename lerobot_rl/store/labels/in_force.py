"""The edits in force: as the log's lines change them, and frozen for a snapshot, in the form that batches need."""

import functools
import json
from collections.abc import Iterable, Mapping

import numpy as np
import xxhash

from lerobot_rl.spec.episode import Key
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store.labels.edit import RULE, UNEDITED, Edit, changed_keys, cuts_any, packed_rule

NO_TASK = -1


class Edits:
    """The corrections in force, by episode. Never changed, so its identity tells whether any has been made since.

    Those of evicted episodes may be missing.
    """

    def __init__(self, by_episode: Mapping[int, Edit], rules: Iterable[bytes], index_of: Mapping[Task, int]) -> None:
        self.by_episode = by_episode
        self._rules = np.frombuffer(b"".join([packed_rule(UNEDITED), *rules]), RULE)
        self._index_of = index_of

    def __bool__(self) -> bool:
        return bool(self.by_episode)

    def __getitem__(self, number: int) -> Edit:
        return self.by_episode.get(number, UNEDITED)

    @functools.cached_property
    def cuts(self) -> bool:
        return cuts_any(self._rules)

    @functools.cached_property
    def changed_keys(self) -> list[Key]:
        return changed_keys(self._rules)

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        return np.fromiter(self.by_episode, np.int64, len(self.by_episode))

    def digest(self, first_episode: int = 0) -> str:
        """Equal for equal edits from that episode on, however they came about."""
        stored = sorted(item for item in self.by_episode.items() if item[0] >= first_episode)
        return xxhash.xxh3_64_hexdigest(json.dumps(stored).encode())

    def changed_since(self, earlier: "Edits") -> list[int]:
        """At least the episodes whose edit is another than it was."""
        if earlier is self:
            return []
        before = earlier.by_episode
        made = [number for number, edit in self.by_episode.items() if before.get(number) is not edit]
        return [*made, *(before.keys() - self.by_episode.keys())]

    def rules(self, numbers: np.ndarray) -> np.ndarray:
        """Any number is allowed, since an overwritten row may name any episode."""
        return self._rules.take(self._places_of(numbers))

    def retitled(self, numbers: np.ndarray, recorded: np.ndarray) -> np.ndarray:
        """The task indices of episodes that were written with `recorded`."""
        if self._tasks is None:
            return recorded
        tasks = self._tasks.take(self._places_of(numbers))
        return np.where(tasks < NO_TASK, recorded, tasks)

    def _places_of(self, numbers: np.ndarray) -> np.ndarray:
        first, places = self._places
        return places.take(numbers - first, mode="clip")

    @functools.cached_property
    def _places(self) -> tuple[int, np.ndarray]:
        """An episode, and from it on each one's place in `_rules`. The entries at the ends serve all beyond them."""
        if not self:
            return 0, np.zeros(1, np.intp)
        first = int(self.numbers.min()) - 1
        places = np.zeros(self.numbers.max() + 2 - first, np.intp)
        places[self.numbers - first] = np.arange(1, len(self.numbers) + 1)
        return first, places

    @functools.cached_property
    def _tasks(self) -> np.ndarray | None:
        titles = [edit.task for edit in (UNEDITED, *self.by_episode.values())]
        if titles.count(None) == len(titles):
            return None
        return np.array([NO_TASK - 1 if title is None else self._index_of.get(title, NO_TASK) for title in titles])


NO_EDITS = Edits({}, (), {})


class EditsInForce:
    """What a ledger has added up. Each edit is packed once, so that freezing them all takes only two copies."""

    def __init__(self, index_of: Mapping[Task, int]) -> None:
        self._index_of = index_of
        self._by_episode: dict[int, Edit] = {}
        self._rules: dict[int, bytes] = {}
        self._frozen: Edits | None = None

    def __getitem__(self, number: int) -> Edit:
        return self._by_episode.get(number, UNEDITED)

    def frozen(self) -> Edits:
        """The same object until an edit is made."""
        if self._frozen is None:
            rules = map(self._rules.__getitem__, self._by_episode)
            self._frozen = Edits(dict(self._by_episode), rules, self._index_of) if self._by_episode else NO_EDITS
        return self._frozen

    def update(self, changes: Mapping[int, Edit]) -> None:
        self._frozen = None
        for number, edit in changes.items():
            if edit:
                self._rules[number] = packed_rule(edit)
                self._by_episode[number] = edit
            else:
                self._by_episode.pop(number, None)
                self._rules.pop(number, None)

    def forget_from(self, first: int) -> None:
        self.update({number: UNEDITED for number in self._by_episode if number >= first})

    def forget_evicted(self, first_episode: int) -> None:
        """Only along with a new edit, since other `Edits` make every view select its steps again."""
        if self._frozen is None and first_episode:
            self.update({number: UNEDITED for number in self._by_episode if number < first_episode})
