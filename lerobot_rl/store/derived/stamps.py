"""Under which edit each episode of a derived column was computed, at a cost that follows what has changed."""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import xxhash

from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.in_force import Edits

UNFINISHED = "unfinished"

_OPENING = '"edits": {'
_CLOSING = "}"


class _Comparison(NamedTuple):
    edits: Edits
    episodes: int  # that were done
    sees_outcomes: bool
    outdated: list[int]


class Stamps:
    """By episode, the `stamp_of` its edit, if that is not None.

    They are most of a build's record, which is read and written for each new episode. So their JSON is kept as text,
    and put into the record, or recognised in it, as a whole.
    """

    def __init__(self, stored: Mapping[str, str]) -> None:
        self._by_episode = {int(number): stamp for number, stamp in stored.items()}
        self._text: str | None = None
        self._compared: _Comparison | None = None

    def __bool__(self) -> bool:
        return bool(self._by_episode)

    def get(self, number: int) -> str | None:
        return self._by_episode.get(number)

    def set(self, number: int, stamp: str | None) -> None:
        """For a new episode, or one that `outdated` has named."""
        if stamp == self.get(number):
            return
        self._text = None
        if stamp is None:
            del self._by_episode[number]
        else:
            self._by_episode[number] = stamp

    def forget_evicted(self, first_episode: int) -> None:
        """Only if the text must be made anew anyway."""
        if self._text is None and first_episode:
            self._by_episode = {number: stamp for number, stamp in self._by_episode.items() if number >= first_episode}

    def outdated(self, edits: Edits, done: range, sees_outcomes: bool) -> list[int]:
        """Those of the episodes that are `done` whose stamp is not that of their edit."""
        last = self._compared
        suspects: Iterable[int]
        if last and last.sees_outcomes == sees_outcomes:
            new = range(max(last.episodes, done.start), done.stop)
            suspects = {*last.outdated, *new, *edits.changed_since(last.edits)}
        else:
            suspects = {*self._by_episode, *edits.by_episode}
        stored = sorted(number for number in suspects if number in done)
        outdated = [number for number in stored if self.get(number) != stamp_of(edits[number], sees_outcomes)]
        self._compared = _Comparison(edits, done.stop, sees_outcomes, outdated)
        return outdated

    def put_into(self, record: dict[str, Any]) -> str:
        """As `json.dumps` with sorted keys would give the record, if its empty "edits" held these."""
        return json.dumps(record, sort_keys=True).replace(_OPENING, _OPENING + self._as_text(), 1)

    def taken_out_of(self, content: str) -> str | None:
        """A record's text with its "edits" emptied, or None if those are not these."""
        before, opening, rest = content.partition(_OPENING)
        stamps, closing, after = rest.partition(_CLOSING)
        return before + opening + closing + after if stamps == self._as_text() else None

    def _as_text(self) -> str:
        if self._text is None:
            named = {str(number): stamp for number, stamp in self._by_episode.items()}
            self._text = json.dumps(named, sort_keys=True)[1:-1]
        return self._text


@functools.lru_cache(maxsize=1024)
def stamp_of(edit: Edit, sees_outcomes: bool) -> str | None:
    """As much of an edit as a function could have noticed. One that reads no reward, flag or task notices only cuts."""
    if edit.dropped:
        return "dropped"
    if not sees_outcomes:
        edit = Edit(start=edit.start, stop=edit.stop)
    return checksum_of(json.dumps(edit.to_json(), sort_keys=True)) if edit else None


def checksum_of(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
