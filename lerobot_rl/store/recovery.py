"""What a writer does first: keep the unfinished episodes of one that was killed."""

import contextlib
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.migrations.journals import OldJournal, take_back_frames
from lerobot_rl.spec.episode import EPISODE, FRAME_ID
from lerobot_rl.spec.metadata import NO_METADATA
from lerobot_rl.store import frame_files, journal
from lerobot_rl.store.commit import Committer
from lerobot_rl.store.finished import Finished
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.journal import Journal, JournalEpisodes
from lerobot_rl.store.layout import STREAMED

log = logging.getLogger(__name__)


class Salvage(NamedTuple):
    """Of one journal."""

    count: int  # type: ignore[assignment]  # of its episodes that are not stored yet
    sound: Finished | None  # those of them that have a step for which the checksums vouch


def recover(folder: BufferFolder, committer: Committer) -> None:
    """Commit as truncated what the checksums vouch for in each abandoned journal.

    A journal that cannot be committed now, as on a full disk, is left for the next writer.
    """
    try:
        with committer.lock.mutex, durable.disk_errors(committer.action):
            abandoned = committer.lock.abandoned(journal.identities(folder.root))
            take_back_frames(folder.root, abandoned, folder.head.episodes)
            committer.tidy()
            if abandoned:
                _keep(folder, committer, abandoned)
    except StorageError as error:
        log.warning("An earlier writer's unfinished episodes stay in %s: %s", folder.root / journal.FOLDER, error)


def copy_unfinished(root: Path, stored: Collection[bytes], draft: BufferFolder) -> tuple[int, int]:
    """Commit to a draft the episodes in another folder's journals. Returns how many there are, and how many it kept."""
    committer = Committer(draft, sync=False)
    before = draft.head.episodes
    count = 0
    for identity in journal.identities(root):
        found = _salvage(root, identity, stored.__contains__, may_link=False)
        count += found.count
        if found.sound and _fits(found.sound, draft):
            committer.append([found.sound])
    return count, draft.head.episodes - before


def count_unfinished(root: Path) -> int:
    """The episodes in a folder's journals that are not stored yet, or none if that cannot be told."""
    identities = journal.identities(root)
    with contextlib.suppress(StorageError, OSError):
        stored = _stored_ids(BufferFolder(root)) if identities else set()
        return sum(_salvage(root, identity, stored.__contains__).count for identity in identities)
    return 0


def _stored_ids(folder: BufferFolder) -> set[bytes]:
    table = folder.latest().table
    return set(table["sender"][table["sequence"] == STREAMED].tolist())


def _keep(folder: BufferFolder, committer: Committer, identities: list[bytes]) -> None:
    stored = _stored_ids(folder)
    committer.confirm()  # their writer may have died between writing the head and syncing it
    before = folder.head.stop
    all_fit = True
    for identity in identities:
        sound = _salvage(folder.root, identity, stored.__contains__).sound
        if sound and not _fits(sound, folder):
            all_fit = False
            continue
        if sound:
            committer.append([sound])
        journal.delete(folder.root, identity)
    steps = folder.head.stop - before
    if steps:
        log.warning("%s: kept %d steps that an earlier writer left unfinished, as truncated.", folder.root, steps)
    if not all_fit:
        raise StorageError("they do not fit this buffer's schema or capacity.")


def _fits(episodes: Finished, folder: BufferFolder) -> bool:
    files = folder.files
    return episodes.lengths.max() <= folder.capacity and (files is None or files.layout == episodes.layout)


def _salvage(root: Path, identity: bytes, is_stored: Callable[[bytes], bool], *, may_link: bool = True) -> Salvage:
    header = journal.read_header(root, identity)
    if header is None:
        return Salvage(0, None)
    version, layout = header
    if version < journal.VERSION:
        if is_stored(identity):
            return Salvage(0, None)
        old = OldJournal(root, identity, layout, may_link=may_link)
        return Salvage(1, old if old.lengths[0] else None)
    left = Journal(root, identity, layout)
    left.may_link = may_link
    left.open_left()
    return _salvage_slots(left, is_stored)


def _salvage_slots(left: Journal, is_stored: Callable[[bytes], bool]) -> Salvage:
    """Put the slots in order by what each says that it holds. Those of earlier episodes lie among them."""
    claimed_episodes = left.fields[EPISODE][: left.size].copy()
    claimed_times = left.fields[FRAME_ID][: left.size].copy()
    order = np.lexsort((claimed_times, claimed_episodes))
    episodes, starts, counts = np.unique(claimed_episodes[order], return_index=True, return_counts=True)
    is_new = np.array([not is_stored(each) for each in left.episode_ids(episodes).tolist()], bool)
    chosen = np.flatnonzero(is_new & (episodes > 0) & (claimed_times[order[starts]] == 0))

    lengths = np.zeros(len(episodes), np.int64)
    for place in chosen.tolist():
        slots = order[starts[place] :][: counts[place]]
        in_a_row = _count_leading(claimed_times[slots] == np.arange(len(slots)))
        lengths[place] = _intact_length(left, int(episodes[place]), slots[:in_a_row])
    sound = np.flatnonzero(lengths)
    if not len(sound):
        return Salvage(len(chosen), None)

    def slots_of(places: np.ndarray, times: np.ndarray) -> np.ndarray:
        return order[starts[sound[places]] + times]

    noted = left.noted_metadata()
    metadata = [noted.get(episode, NO_METADATA) for episode in episodes[sound].tolist()]
    return Salvage(len(chosen), JournalEpisodes(left, episodes[sound], lengths[sound], metadata, slots_of))


def _intact_length(left: Journal, episode: int, slots: np.ndarray) -> int:
    """How many steps from the start, with their frames and their next observations, the checksums vouch for."""
    length = 0
    for part in journal.stretches(len(slots) - 1, left.layout):
        is_sealed = left.checksums(slots[part], slots[1:][part]) == left.rows["checksum"][slots[part]]
        length += _count_leading(is_sealed)
        if length < part.stop:
            break
    for key in left.layout.encoded:
        extra = key in left.layout.observations  # the frame after the last step
        references = left.fields[key][slots[: length + extra]] if length else left.fields[key][:0]
        length = max(frame_files.count_intact(left.frames_path(episode), references) - extra, 0)
    return length


def _count_leading(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
