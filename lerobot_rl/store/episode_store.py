"""`EpisodeStore`: all that the package sees of a buffer's folder, outside `replay`. `make lint` checks that."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import Columns, EpisodeOrigin, Key, Schema
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store.copying.files import record_files
from lerobot_rl.store.copying.source import SourceFolder, stored_data_spec
from lerobot_rl.store.copying.verified import VerifiedEpisodes
from lerobot_rl.store.folder import MANIFEST, BufferFolder
from lerobot_rl.store.integrity import check_integrity
from lerobot_rl.store.labels import editing
from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.history import HistoryEntry
from lerobot_rl.store.labels.log import HEAD, LOG
from lerobot_rl.store.labels.requests import Changed, Request, episode_numbers
from lerobot_rl.store.layout import UNLIMITED, sender_digest
from lerobot_rl.store.reader import read_episode
from lerobot_rl.store.sources.kept import has_kept_log, holds_own_edits
from lerobot_rl.store.sources.labels import SourceLabels
from lerobot_rl.store.sources.link import CONTENT, LINK, Link, Part
from lerobot_rl.store.sources.log_file import NAME as LABELS_NAME
from lerobot_rl.store.sources.log_file import is_labels_file
from lerobot_rl.store.sources.overlay import SourceFollower
from lerobot_rl.store.sources.source import SourceEdits, add_steps, gather, may_have_labels, state_of_logs
from lerobot_rl.store.verify import damage_error, damaged_episodes

if TYPE_CHECKING:
    from lerobot_rl.store.copying.merge import Selection
    from lerobot_rl.store.copying.target import Draft

__all__ = [
    "CONTENT",
    "LABELS_NAME",
    "UNLIMITED",
    "Changed",
    "EpisodeStore",
    "HistoryEntry",
    "Link",
    "Part",
    "Request",
    "SourceEdits",
    "add_steps",
    "damage_error",
    "is_labels_file",
    "may_have_labels",
    "state_of_logs",
]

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
    def num_steps(self) -> int:
        """With those that edits leave out."""
        head = self._folder.latest().head
        return head.stop - head.start

    @property
    def revision(self) -> str:
        """Changes whenever an episode comes, goes or is edited."""
        snapshot = self._folder.latest()
        latest_edit = self._folder.labels.ledger.history.latest_id
        return f"{snapshot.head.start}.{snapshot.head.episodes}.{snapshot.labels.position}.{latest_edit}"

    # Reading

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

    def verified_episodes(self, is_wanted: Callable[[int], bool], *, edited: bool = True) -> VerifiedEpisodes:
        return VerifiedEpisodes(self.root, is_wanted, edited=edited)

    def salvaged_data_spec(self) -> DataSpec:
        """As `data_spec`, of a folder that may be damaged."""
        return stored_data_spec(self.root)

    def has_recorded_success(self) -> bool:
        """At any stored step, whatever edits say. It may be damaged."""
        source = SourceFolder.indexed(self.root)
        return bool(source and source.has_success(source.extents()))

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

    def edit(self, requests: Mapping[int, Request], *, shown_as: Mapping[int, int] | None = None) -> Changed:
        """As one edit. Returns the episodes whose labels changed. Their `notices` are logged too."""
        changed = editing.change(self._folder, requests)
        for notice in changed.notices(shown_as):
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
        self._folder.latest()
        return self._folder.labels.history()

    @property
    def edit_refusal(self) -> str | None:
        """Why it cannot be edited, if it cannot."""
        link = self._folder.link
        return link.refusal if link else None

    def notices(self) -> list[str]:
        """In words, what is amiss with its labels: edits of its source that match none of its episodes."""
        self._folder.latest()
        follower = self._folder.labels
        unmatched = follower.source.count_unmatched() if isinstance(follower, SourceFollower) else 0
        return [f"{unmatched:,} {SourceEdits.UNMATCHED}."] if unmatched else []

    # As the cache of an imported dataset

    @classmethod
    def without_source(cls, root: Path) -> "EpisodeStore":
        """With no labels but its own, so that it opens whatever is amiss with its source's."""
        return cls(root, BufferFolder(root, follows_source=False))

    @property
    def link(self) -> Link | None:
        return self._folder.link

    def has_labels_elsewhere(self) -> bool:
        """Whether its edits are in another log than its own, or would go there. It may be damaged."""
        return (self.root / LINK).exists() or has_kept_log(self._id()) or not holds_own_edits(self.root)

    def gather_labels(self, *, is_new: bool = False) -> None:
        """Give it, or its source, any labels that have come apart from it.

        If it has just been imported, it warns of labels that cannot be given to its episodes.
        """
        if self.link is None:
            editing.take_in_kept_edits(self._folder)
            return
        source = SourceLabels(self.link)
        gather(source, is_new=is_new, announce=is_new)
        if is_new and not source.link.refusal and (unmatched := source.count_unmatched()):
            log.warning("%s: %s %s.", source.link.parts[0].path, f"{unmatched:,}", SourceEdits.UNMATCHED)

    def source_numbers(self) -> dict[int, int]:
        """By each stored episode's number, the one that its source has for it, which commands and pages show.

        They differ where the source's have gaps, or the import has left episodes out.
        """
        link = self._folder.link
        numbers = self.numbers
        return dict(zip(numbers, (link and link.numbers) or numbers, strict=True))

    def as_part(self) -> Part:
        """Of an import. It may be damaged."""
        return Part(str(self.root), self._id(), [(str(self.root / LOG), "")], is_buffer=True)

    def _id(self) -> str:
        with contextlib.suppress(StorageError, AttributeError):
            return str(durable.read_json(self.root / MANIFEST).get("id"))
        return ""

    # Making one. Each of these writes a draft, which the caller makes durable.
    # They import the writer only now, since that needs TorchRL, which takes seconds to import.

    def draft(self) -> "Draft":
        from lerobot_rl.store.copying.target import Draft

        return Draft(self.root)

    def copy_to(self, draft: Path, label: str) -> None:
        """File by file."""
        from lerobot_rl.store.copying.backup import back_up

        back_up(self._folder, draft, label)

    @staticmethod
    def can_merge(parts: Sequence[Path], fps: float | None) -> bool:
        from lerobot_rl.store.copying.merge import are_copyable

        return are_copyable(parts, fps)

    def merge(self, parts: Sequence[Path], label: str, selection: "Selection", fps: float | None) -> list[str]:
        """Make this a copy of the selected episodes of other buffers, exactly. Returns what was not kept."""
        from lerobot_rl.store.copying.merge import copy_buffers

        return copy_buffers(parts, self.root, label, selection, fps)

    def lacks_of(self, part: Path) -> list[str]:
        """In words, what this lacks of a buffer that it was imported from."""
        from lerobot_rl.store.copying.merge import changed_by_import

        return changed_by_import(part, self.root)

    def record_files(self) -> list[Path]:
        """Those that hold its commits, without any that an edit changes."""
        of_edits = (HEAD, LOG, MANIFEST, "schema_copy.json")
        return [path for path in record_files(self.root) if path.name not in of_edits]

    def delete(self) -> None:
        """What a kill leaves of it is no buffer."""
        with durable.disk_errors(f"delete {self.root}"):
            (self.root / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(self.root, ignore_errors=True)
