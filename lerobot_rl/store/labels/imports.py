"""The edits of imported datasets. A cache may be deleted at any time, so they are kept in the user's data folder.

One log holds them all. Each of its lines names the files that it was made for, and its episodes by their content. So an
edit holds under other import options, in a merge, and after episodes are added to the source or removed from it. A
cache's own labels are a mirror, which is all that its readers look at.
"""

import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.spec.episode import ACTION, DONE, Columns, Field, Key, is_observation
from lerobot_rl.spec.metadata import EpisodeMetadata, split_metadata
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.edit import UNEDITED, Edit
from lerobot_rl.store.labels.history import History, HistoryEntry, Step
from lerobot_rl.store.labels.requests import Changed, Request, recorded_outcomes, requested_edits
from lerobot_rl.store.labels.state import Ledger, edits_entry
from lerobot_rl.store.labels.writing import labelling
from lerobot_rl.store.layout import ROW_FIELD_BYTES

FORMAT = "lerobot_rl import link"
VERSION = 1
LINK, IDENTITIES = "import.link", "import.ids"


def edits_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "lerobot_rl/edits").expanduser().absolute()


def scope_of(parts: Sequence[Path]) -> list[str]:
    """How the log names these files."""
    return sorted({xxhash.xxh3_64_hexdigest(os.fsencode(part.resolve())) for part in parts})


def read_ledger(scope: Sequence[str]) -> Ledger:
    """The lines that were made for any of these files."""
    ledger, root = Ledger(edits_folder(), frozenset(scope)), edits_folder()
    if (root / log.HEAD).exists():
        try:
            ledger.read()
        except StorageError as error:
            raise StorageError(
                f"The edits of imported datasets cannot be read from {root}. Restore that folder from a backup, "
                "or move it away to go on without them."
            ) from error
    return ledger


class Identities:
    """Names episodes, in order, by their actions and small observations. Equal ones are told apart by their turn."""

    def __init__(self) -> None:
        self._seen: collections.Counter[bytes] = collections.Counter()

    @staticmethod
    def keys(fields: Mapping[Key, Field]) -> list[Key]:
        small = [key for key, field in fields.items() if not field.is_image and field.nbytes <= ROW_FIELD_BYTES]
        return sorted(filter(is_observation, small))

    def next(self, actions: np.ndarray, observations: Sequence[np.ndarray], finals: Sequence[np.ndarray]) -> int:
        """The steps after the last change in the observations do not count.

        Where a file lacks the final observation, options decide whether its last step repeats its own or is dropped.
        """
        changes = np.zeros(len(actions), bool)
        for seen, final in zip(observations, finals, strict=True):
            changes |= (seen != np.concatenate([seen[1:], final[None]])).reshape(len(seen), -1).any(axis=1)
        count = len(changes) - int(changes[::-1].argmax())  # all of them, if nothing changes
        content = xxhash.xxh3_128_digest(b"".join(column[:count].tobytes() for column in (actions, *observations)))
        self._seen[content] += 1
        return xxhash.xxh3_64_intdigest(content, self._seen[content]) >> 1


class SourceEdits:
    """Applies the edits of some files to their episodes as those are read, for whatever has no cache to mirror them."""

    UNMATCHED = "edits that match no episode: the data has changed, or was edited with other keys="

    def __init__(self, parts: Sequence[Path]) -> None:
        edits = read_ledger(scope_of(parts)).edits()
        self.by_identity, self.digest = edits.by_episode, edits.digest()
        self.unmatched = set(self.by_identity)
        self._identities = Identities()

    def __bool__(self) -> bool:
        return bool(self.by_identity)

    @property
    def has_success(self) -> bool:
        return any(edit.success for edit in self.by_identity.values())

    def apply(self, episode: Columns) -> Columns | None:
        """The next episode as it is edited, or None if it is dropped."""
        keys = Identities.keys({key: Field.of(column) for key, column in episode.items()})
        finals = [episode["next", *key][-1] for key in keys]
        identity = self._identities.next(episode[ACTION], [episode[key] for key in keys], finals)
        self.unmatched.discard(identity)
        if not (edit := self.by_identity.get(identity, UNEDITED)):
            return episode
        if edit.dropped:
            return None
        edit, length = edit.resolved(episode), len(episode[DONE])
        episode = edit.applied(episode, 0)
        episode = episode | edit.with_judgement(split_metadata(episode)[1]).columns(length)
        if edit.task is not None:
            episode = episode | EpisodeMetadata(edit.task).columns(length)
        return {key: column[edit.start : edit.stop] for key, column in episode.items()}


class ImportLink:
    """Ties a cache to the files that it was made from. With a `refusal`, it cannot be edited, and that says why."""

    def __init__(self, folder: BufferFolder, link: dict[str, Any]) -> None:
        self._folder, self._scope, self.refusal = folder, link["files"], link["refusal"]
        self.source_numbers: list[int] | None = link["numbers"]  # by episode, unless they are the cache's own

    @staticmethod
    def write(draft: BufferFolder, parts: Sequence[Path], numbers: list[int], refusal: str | None) -> None:
        count = draft.head.episodes
        are_usable = len(set(numbers)) == len(numbers) == count and numbers != list(range(count))
        link = {"files": scope_of(parts), "numbers": numbers if are_usable else None, "refusal": refusal}
        durable.write_json(draft.root / LINK, {"format": FORMAT, "version": VERSION} | link)

    @classmethod
    def of(cls, folder: BufferFolder) -> "ImportLink | None":
        if not (path := folder.root / LINK).exists():
            return None
        durable.check_version(link := durable.read_json(path), FORMAT, VERSION, path)
        return cls(folder, link)

    def change(self, requests: Mapping[int, Request]) -> Changed:
        with self._editing() as appender:
            edits, changed = requested_edits(self._folder, requests)
            if edits:
                identities = self._identities()
                intents = {int(identities[number]): edit.intent() for number, edit in edits.items()}
                appender.append([edits_entry(intents, files=self._scope, time=History().next_id())])
        return changed

    def revisit(self, step_of: Callable[[History], Step | None], verb: str) -> list[int]:
        with self._editing() as appender:
            if not (step := step_of(read_ledger(self._scope).history)):
                raise ConfigError(f"This dataset has no edit to {verb}.")
            appender.append([edits_entry(step.edits, files=self._scope, **step.remarks())])
        return self._numbers(step.edits)

    def history(self) -> list[HistoryEntry]:
        entries = read_ledger(self._scope).history.entries()
        return [entry._replace(episodes=tuple(self._numbers(entry.episodes))) for entry in entries]

    def _numbers(self, identities: Iterable[int]) -> list[int]:
        return np.flatnonzero(np.isin(self._identities(), list(identities))).tolist()

    def catch_up(self) -> int:
        """Bring the cache's labels up to date. Returns how many edits match none of its episodes."""
        if self.refusal or not (read_ledger(self._scope).edits() or self._folder.latest().labels.edits):
            return 0
        with self._locked():
            return self._mirror()

    @contextlib.contextmanager
    def _editing(self) -> Iterator[log.Appender]:
        if self.refusal:
            raise ConfigError(f"This import cannot be edited: {self.refusal}.")
        with self._locked() as appender:
            self._mirror()
            yield appender
            self._mirror()
            self._update_neighbours()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[log.Appender]:
        with durable.disk_errors(f"create {edits_folder()}"):
            if not edits_folder().exists():
                edits_folder().mkdir(parents=True, exist_ok=True)
                for parent in edits_folder().parents[:3]:
                    durable.sync_path(parent)
        with log.appending(edits_folder()) as appender:
            appender.start()
            yield appender

    def _update_neighbours(self) -> None:
        """The same files may be cached under other options too, and a learner may be reading those."""
        for path in self._folder.root.parent.glob(f"[!.]*/{LINK}"):
            with contextlib.suppress(StorageError):  # it catches up, or is rebuilt, when it is next loaded
                durable.check_version(link := durable.read_json(path), FORMAT, VERSION, path)
                if path.parent != self._folder.root and not link["refusal"] and set(link["files"]) & set(self._scope):
                    ImportLink(BufferFolder(path.parent), link)._mirror()

    def _mirror(self) -> int:
        by_identity, snapshot = read_ledger(self._scope).edits().by_episode, self._folder.latest()
        identities = self._identities()
        numbers = np.flatnonzero(np.isin(identities, np.fromiter(by_identity, np.int64))).tolist()
        wanted = {number: by_identity[int(identities[number])] for number in numbers}
        changes: dict[int, Edit] = {}
        for number in sorted({*wanted, *snapshot.labels.edits.by_episode}):
            if (edit := wanted.get(number, UNEDITED)) != snapshot.labels.edits[number].intent():
                changes[number] = edit.resolved(*recorded_outcomes(self._folder, snapshot, number))
        if changes:
            with labelling(self._folder) as labels:
                labels.append([edits_entry(changes, copied=True)])
        return len(by_identity) - len(wanted)

    def _identities(self) -> np.ndarray:
        """By episode. They are worked out for the first edit, and kept."""
        snapshot, path = self._folder.latest(), self._folder.root / IDENTITIES
        if path.exists() and path.stat().st_size == 8 * snapshot.head.episodes:
            return np.fromfile(path, "<i8")
        columns = [snapshot.columns[key] for key in (ACTION, *Identities.keys(self._folder.schema))]
        actions, *observations = (column.records[column.name] if column.name else column.records for column in columns)
        finals = [column.finals for column in columns if column.finals is not None]
        names, identities = Identities(), np.empty(snapshot.head.episodes, "<i8")
        for number, (start, stop, slot) in enumerate(snapshot.table[["start", "stop", "final_slot"]].tolist()):
            seen = [each[start:stop] for each in observations]
            identities[number] = names.next(actions[start:stop], seen, [each[slot] for each in finals])
        with durable.atomic_path(path) as draft:
            identities.tofile(draft)
        return identities
