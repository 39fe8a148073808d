"""Convert a dataset into a buffer once, and know when that buffer is still right."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.data.cache_entries import Note, lock_of, remove_orphans
from lerobot_rl.data.episodes import migrate_edits, read_episodes, read_unedited
from lerobot_rl.data.fingerprint import RULES_VERSION, digest, fingerprint
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.registry import custom_reader, is_read_as_buffer
from lerobot_rl.data.rules.contents import Contents
from lerobot_rl.data.sources import describe, link_of, recuts
from lerobot_rl.data.writes import Room, stored_bytes, with_progress, write_buffer
from lerobot_rl.errors import DatasetError, StorageError
from lerobot_rl.migrations.states import has_earlier_rules
from lerobot_rl.store.episode_store import EpisodeStore, Part, state_of_logs


def cached_buffer(
    parts: Sequence[Path], options: ImportOptions, root: Path, named: Collection[Path] | None = None
) -> Path:
    """The folder under `root` that holds these parts, converted now unless that has been done. It has their labels.

    `named` are those that the user named one by one, which by default all were.
    """
    recipe = [[str(part) for part in parts], list(map(_reader_key, parts)), dataclasses.asdict(options)]
    label = (parts[0] if len(parts) == 1 else parts[0].parent).stem[:40].lstrip(".")
    folder = root / f"{label}-{digest(recipe)[:12]}"
    stamp = fingerprint(parts, root)
    is_new = False
    if not _is_current(folder, parts, stamp):
        with durable.exclusive(lock_of(folder)):
            is_new = not _is_current(folder, parts, stamp)  # else another process converted it while this one waited
            if is_new:
                durable.remove_drafts(folder)
                remove_orphans(root, but=parts)
                opened: set[str] = set()
                with durable.atomic_path(folder, replace=True) as draft:
                    _convert(parts, describe(parts, named), options, draft, label, {"source": stamp}, opened)
                    if fingerprint(parts, root) != stamp:
                        raise DatasetError(
                            f"{parts[0]} changed while it was being read. Try again once it is complete."
                        )
                Note.of(parts, opened, root).write_beside(folder)
    EpisodeStore.without_source(folder).gather_labels(is_new=is_new)
    return folder


def _convert(
    parts: Sequence[Path],
    described: list[Part],
    options: ImportOptions,
    draft: Path,
    label: str,
    stamps: dict[str, str],
    opened: set[str],
) -> None:
    refusal = _why_not_editable(parts, options)
    migrate_edits(parts, described, options)
    if refusal:
        stamps = stamps | {"edits": _edits_stamp(described)}
        importer = read_episodes(parts, options, opened=opened)
        importer.keeps_non_finite = True
        importer.contents = Contents()
    else:
        importer = read_unedited(parts, options, opened=opened)
    groups = with_progress(importer, label, Room(draft.parent, stored_bytes), together=True)
    write_buffer(groups, importer.report, draft, stamps)
    numbers = importer.numbers
    are_usable = len(set(numbers)) == len(numbers) and numbers != list(range(len(numbers)))
    link = link_of(described, options, importer)
    dataclasses.replace(link, numbers=numbers if are_usable else None, refusal=refusal).write(draft)


def _reader_key(part: Path) -> Any:
    reader = custom_reader(part)
    return reader.cache_key(part) if reader else None


def _why_not_editable(parts: Sequence[Path], options: ImportOptions) -> str | None:
    """Such a cache has its source's edits built in, and is made again when those change."""
    for part in filter(is_read_as_buffer, parts):
        if recuts(options) or EpisodeStore(part).has_labels_elsewhere():
            return f"it is a copy of {part}. Edit that buffer, and load this again"
    if options.fps:
        return "its steps may not be its source's. Edit the dataset as it loads without fps=, and load this again"
    return None


def _edits_stamp(described: list[Part]) -> str:
    stores = [EpisodeStore(Path(part.path)) for part in described if part.is_buffer]
    return digest([state_of_logs(described), [store.revision for store in stores if store.has_labels_elsewhere()]])


def is_made_from(folder: Path, parts: Sequence[Path], cache: Path) -> bool:
    """Whether a buffer was imported from these parts as they are now, under today's rules or earlier ones."""
    stamp = EpisodeStore(folder).metadata.get("source")
    return stamp == fingerprint(parts, cache) or has_earlier_rules(
        stamp, lambda rules: fingerprint(parts, cache, rules), RULES_VERSION
    )


def _is_current(folder: Path, parts: Sequence[Path], stamp: str) -> bool:
    try:
        store = EpisodeStore.without_source(folder)
        metadata = store.metadata
    except StorageError:  # missing or damaged; either way it is made again
        return False
    link = store.link
    note = Note.beside(folder)
    if not (link and note and metadata.get("source") == stamp and note.holds(folder.parent)):
        return False
    if [part.path for part in link.parts] != [str(part.resolve()) for part in parts]:  # a link leads elsewhere now
        return False
    if link.refusal:
        store.gather_labels()
    return not link.refusal or metadata.get("edits") == _edits_stamp(link.parts)
