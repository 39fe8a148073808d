"""`EpisodeStore`: all that the package sees of a buffer's folder, outside `replay`. `make lint` checks that."""

import functools
import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import Columns, EpisodeOrigin, Key, Schema
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store.copying import merge
from lerobot_rl.store.copying.backup import back_up
from lerobot_rl.store.copying.files import record_files
from lerobot_rl.store.copying.merge import Selection
from lerobot_rl.store.copying.repair import repair
from lerobot_rl.store.copying.target import Draft
from lerobot_rl.store.copying.verified import VerifiedEpisodes
from lerobot_rl.store.folder import MANIFEST, BufferFolder
from lerobot_rl.store.integrity import check_integrity
from lerobot_rl.store.labels import editing
from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.history import HistoryEntry
from lerobot_rl.store.labels.imports import ImportLink, SourceEdits
from lerobot_rl.store.labels.requests import Changed, Request, episode_numbers
from lerobot_rl.store.layout import UNLIMITED, sender_digest
from lerobot_rl.store.reader import read_episode
from lerobot_rl.store.table import EpisodeRow, EpisodeTable
from lerobot_rl.store.verify import damage_error, damaged_episodes

__all__ = ["UNLIMITED", "Changed", "EpisodeStore", "HistoryEntry", "Request", "SourceEdits", "damage_error", "repair"]

log = logging.getLogger(__name__)

_METADATA = "metadata.json"


class EpisodeStore:
    """A buffer's episodes as they were recorded, with their labels. It follows whichever process writes or edits.

    It takes no write lock, and opens the folder only when it must, so a damaged one can still be copied from.
    """

    def __init__(self, root: Path, folder: BufferFolder | None = None) -> None:
        self.root = root
        if folder:
            self._folder = folder

    @functools.cached_property
    def _folder(self) -> BufferFolder:
        return BufferFolder(self.root)

    # What it holds

    def exists(self) -> bool:
        return (self.root / MANIFEST).is_file()

    def is_in_place(self) -> bool:
        """False once the folder that was opened has been deleted, moved or replaced."""
        return self._folder.is_in_place()

    @property
    def schema(self) -> Schema:
        """As recorded. Empty until the first episode ends."""
        return self._folder.schema

    @property
    def encoded_keys(self) -> list[Key]:
        """The cameras that are stored as JPEG or video."""
        files = self._folder.files
        return list(files.layout.encoded) if files else []

    @property
    def metadata(self) -> dict[str, Any]:
        return self._folder.metadata

    def write_metadata(self, metadata: Mapping[str, Any]) -> None:
        durable.write_json(self.root / _METADATA, metadata)

    @property
    def data_spec(self) -> DataSpec:
        return DataSpec.from_json(self.metadata, self.root / _METADATA)

    @property
    def tasks(self) -> list[Task]:
        """Every task that an episode was ever given, in order of first use."""
        return self._folder.latest().labels.tasks

    @property
    def numbers(self) -> range:
        """Of the episodes that still have a step, dropped or not. Its `stop` is the next episode's."""
        snapshot = self._folder.latest()
        return range(snapshot.first_episode, snapshot.head.episodes)

    @property
    def revision(self) -> str:
        """Changes whenever an episode comes, goes or is edited."""
        snapshot = self._folder.latest()
        return f"{snapshot.head.start}.{snapshot.head.episodes}.{snapshot.labels.position}"

    # Reading

    def episode_table(self) -> list[EpisodeRow]:
        return self._table.rows()

    @functools.cached_property
    def _table(self) -> EpisodeTable:
        return EpisodeTable(self._folder)

    def read_episode(
        self, number: int, keys: Collection[Key] | None = None, *, steps: slice = slice(None), edited: bool = True
    ) -> Columns | None:
        """What is stored of an episode, with its metadata, or None if nothing is. Encoded frames stay encoded.

        `keys` chooses among the schema's, and `steps` a stretch of the episode. Unless `edited`, it is the record,
        even if the episode is trimmed or dropped.
        """
        return read_episode(self._folder, number, keys, steps, edited=edited)

    def find(self, origin: EpisodeOrigin) -> list[int]:
        """The numbers of the episodes that came with this origin."""
        sender, sequence = origin
        table = self._folder.latest().table
        is_theirs = table["sender"] == np.void(sender_digest(sender))
        return np.flatnonzero(is_theirs & (table["sequence"] == sequence)).tolist()

    def verified_episodes(self, is_wanted: Callable[[int], bool]) -> VerifiedEpisodes:
        return VerifiedEpisodes(self.root, is_wanted)

    def salvaged_data_spec(self) -> DataSpec:
        """As `data_spec`, of a folder that may be damaged."""
        return merge.stored_data_spec(self.root)

    # Integrity

    def verify(self) -> list[int]:
        """The numbers of the episodes whose bytes do not match their checksums."""
        return damaged_episodes(self._folder)

    def check_integrity(self) -> None:
        """Refuse a damaged folder. Files that have passed before are not read again."""
        check_integrity(self.root)

    # Labels

    def labels(self, episode: int) -> editing.Labels:
        return editing.labels_of(self._folder, *self.checked_numbers([episode]))

    @property
    def edits(self) -> Mapping[int, Edit]:
        """Those that are in force, by episode. Those of evicted episodes may be missing."""
        return self._folder.latest().labels.edits.by_episode

    def checked_numbers(self, episodes: int | Iterable[int]) -> Sequence[int]:
        """Of stored episodes, of which -1 is the latest."""
        return episode_numbers(episodes, self._folder)

    def edit(self, requests: Mapping[int, Request]) -> Changed:
        """As one edit. Returns the episodes whose labels changed. Their `notices` are logged too."""
        changed = editing.change(self._folder, requests)
        for notice in changed.notices():
            log.warning("%s", notice)
        return changed

    def undo(self) -> list[int]:
        """Take back the last edit of `history` that is in force. Returns its episodes."""
        return editing.undo(self._folder)

    def redo(self) -> list[int]:
        """Make again the first edit of `history` that is undone. Returns its episodes."""
        return editing.redo(self._folder)

    def history(self) -> list[HistoryEntry]:
        """Oldest first. An edit that was undone is listed until a new one is made."""
        if link := ImportLink.of(self._folder):
            return link.history()
        self._folder.latest()
        return self._folder.labels.history()

    @property
    def edit_refusal(self) -> str | None:
        """Why it cannot be edited, if it cannot."""
        link = ImportLink.of(self._folder)
        return link.refusal if link else None

    def notices(self) -> list[str]:
        """In words, what is amiss with its labels: edits of its source that match none of its episodes."""
        unmatched = self.follow_source()
        return [f"{unmatched:,} {SourceEdits.UNMATCHED}."] if unmatched else []

    # As the cache of an imported dataset

    def link_to_source(self, parts: Sequence[Path], numbers: list[int], refusal: str | None) -> None:
        """Its edits are then those of these files. With a `refusal` it cannot be edited, and that says why."""
        ImportLink.write(self._folder, parts, numbers, refusal)

    def follow_source(self) -> int:
        """Take on the edits of its source. Returns how many of them match none of its episodes."""
        link = ImportLink.of(self._folder)
        return link.catch_up() if link else 0

    def source_numbers(self) -> dict[int, int]:
        """By each stored episode's number, the one that its source has for it. They differ where those have gaps."""
        link = ImportLink.of(self._folder)
        numbers = self.numbers
        return dict(zip(numbers, (link and link.source_numbers) or numbers, strict=True))

    # Making one. Each of these writes a draft, which the caller makes durable.

    def draft(self) -> Draft:
        return Draft(self.root)

    def copy_to(self, draft: Path, label: str) -> None:
        """File by file."""
        back_up(self._folder, draft, label)

    @staticmethod
    def can_merge(parts: Sequence[Path], fps: float | None) -> bool:
        return merge.are_copyable(parts, fps)

    def merge(self, parts: Sequence[Path], label: str, selection: Selection, fps: float | None) -> list[str]:
        """Make this a copy of the selected episodes of other buffers, exactly. Returns what was not kept."""
        return merge.copy_buffers(parts, self.root, label, selection, fps)

    def lacks_of(self, part: Path) -> list[str]:
        """In words, what this lacks of a buffer that it was imported from."""
        return merge.changed_by_import(part, self.root)

    def record_files(self) -> list[Path]:
        """Those that hold its commits and its labels."""
        return record_files(self.root)

    def delete(self) -> None:
        """What a kill leaves of it is no buffer."""
        with durable.disk_errors(f"delete {self.root}"):
            (self.root / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(self.root, ignore_errors=True)
