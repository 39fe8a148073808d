"""Logs that have come apart from their dataset. Their edits are copied to where the dataset is now.

A copy has the edits that were made before it was, and none that the original gets later.
"""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lerobot_rl.errors import StorageError
from lerobot_rl.store.sources import labels, log_file, notes
from lerobot_rl.store.sources.labels import SourceLabels
from lerobot_rl.store.sources.link import Part
from lerobot_rl.store.sources.marks import UNMATCHED, hash_text
from lerobot_rl.store.sources.places import Place, Places, appending_to, made_at, names_in

log = logging.getLogger(__name__)

_ANY = 1e-9


class Stray(NamedTuple):
    path: str
    place: Place  # that it belongs to
    before: float = math.inf  # only edits from before this time count
    name: str = ""  # of the part whose edits count, if it is a folder's log
    least_found: float = 0  # if it may be another dataset's, the share of its episodes that must be found here
    is_left_behind: bool = False  # it has no other owner, so it goes once it is copied


def find_strays(places: Places, *, is_new: bool, announce: bool = False) -> list[Stray]:
    """`is_new` if the parts have just been read. With `announce`, it warns of labels that seem to be lost."""
    strays = [stray for place in places for stray in _kept_for(place, places.parts)]
    strays += [stray for place in places for stray in _kept_for_objects(place)] if is_new else []
    noted = notes.Notes()
    orphans_in = functools.cache(_orphans_in)
    doubts = []
    for index, part in enumerate(places.parts):
        own = next((places.by_path[path] for path, name in part.places if not name), None)
        if own is None or part.is_buffer:
            continue
        has_log = any(os.access(path, os.F_OK) for path, _ in part.places)
        own_notes = noted.on(part)
        traced = [stray for note in own_notes for stray in _traced(note, part, own, places.home_of(index), has_log)]
        strays += [stray for stray in traced if stray.before == math.inf] or traced
        if has_log or traced:
            continue
        if not own.path.startswith(part.path + os.sep):
            paths = [part.path, *(note.path for note in own_notes if note.inode == Path(part.path).stat().st_ino)]
            orphans = [orphan for folder in set(map(os.path.dirname, paths)) for orphan in orphans_in(folder)]
            strays += [Stray(orphan, own, made_at(part.path), least_found=0.5) for orphan in sorted(orphans)]
        if announce and not own.kept_by_content:
            doubts += [_doubt(note, part) for note in own_notes if note.is_alike]
    if not strays and (doubt := next(filter(None, doubts), None)):
        log.warning("%s", doubt)
    return strays


def adopt(source: SourceLabels, strays: Sequence[Stray]) -> None:
    read = functools.cache(lambda path: log_file.read_edits(Path(path)))
    groups: dict[tuple[Place, str], list[Stray]] = {}
    for stray in strays:
        groups.setdefault((stray.place, stray.path), []).append(stray)
    for (place, path), group in groups.items():
        least_found = min(stray.least_found for stray in group)
        try:
            lines = _lines_for(group, read(path))
        except StorageError as error:
            if not least_found:
                raise
            log.warning("%s They may be another dataset's, so this one loads without them.", error)
            continue
        if lines and least_found:
            found = source.matcher(place).match(np.concatenate(list(map(log_file.marks_in, lines))))
            lines = lines if np.mean(found != UNMATCHED) >= least_found else []
        try:
            _copy(lines, place.home)
        except StorageError:
            if path not in place.logs():  # or else it counts where it is
                raise
        if any(stray.is_left_behind for stray in group):
            with contextlib.suppress(OSError):
                Path(path).unlink()


def _kept_for(place: Place, parts: Sequence[Part]) -> Iterator[Stray]:
    """From the user's folder: for when this path could not be written, or for the same bytes at another."""
    for path in dict.fromkeys(place.kept_by_path + place.kept_by_content):
        if path == place.home or parts[min(place.names)].is_buffer:
            continue
        is_a_copy = place.is_writable and path not in place.kept_by_path
        yield Stray(path, place, max(made_at(parts[index].path) for index in place.names) if is_a_copy else math.inf)


def _kept_for_objects(place: Place) -> Iterator[Stray]:
    """An object has no path, so one that has gained or lost episodes is known only by those that it still has."""
    if place.is_of_an_object and not place.kept_by_content:
        yield from (Stray(path, place, least_found=_ANY) for path in place.kept_for_objects)


def _traced(note: notes.Note, part: Part, own: Place, home: Place, has_log: bool) -> Iterator[Stray]:
    """The logs of a file with the same bytes, if this part is that file: renamed, moved or linked."""
    status = Path(part.path).stat()
    is_as_old = note.modified in (0, status.st_mtime_ns)  # as after a move, even to another disk
    is_same = note.inode == status.st_ino and is_as_old
    is_gone = not os.path.lexists(note.path)
    if note.path == part.path and not (is_same or has_log) and Path(part.path).is_dir():
        yield from _set_aside(note, own)
    if note.path == part.path or not (is_same or (is_gone and not has_log)):
        return
    if not note.is_alike:  # it was changed and moved, or else a deleted file's inode has been used again
        if is_gone and not has_log and os.access(note.places[0][0], os.F_OK):
            yield Stray(note.places[0][0], own, least_found=_ANY)
        return
    for path, name in note.places:
        if name and not is_as_old:  # files come and go in a folder, so a gone one alone shows no move
            continue
        if all(path != ours for ours, _ in part.places) and os.access(path, os.F_OK):
            before = math.inf if is_same else made_at(part.path)
            is_left_behind = is_same and is_gone and not name and own.is_writable
            yield Stray(path, home if name else own, before, name, is_left_behind=is_left_behind)


def _set_aside(note: notes.Note, own: Place) -> Iterator[Stray]:
    """A tool that rewrites a folder, as LeRobot's does to delete episodes, may leave the old one beside it."""
    folder = Path(note.path)
    with contextlib.suppress(OSError), os.scandir(folder.parent) as entries:
        for entry in entries:
            if entry.inode() == note.inode:
                old = Path(entry.path, os.path.relpath(own.path, folder))
                yield Stray(str(old), own, made_at(note.path), least_found=_ANY)


def _doubt(note: notes.Note, part: Part) -> str | None:
    path = note.places[0][0]
    if note.path != part.path and note.written > made_at(part.path):
        return None  # it was a copy already
    if not any(os.access(each, os.F_OK) for each, _ in note.places):
        notes.forget(note)
        return f"{part.path} has no labels, though it had some in {path}. If that was moved, bring it back."
    return (
        f"{part.path} has no labels, though it is a copy of {note.path}, which has. "
        f"To have those here too, copy {path} to {part.places[0][0]}."
    )


def _orphans_in(folder: str) -> list[str]:
    """The logs of files that are no longer there."""
    try:
        names = set(names_in(folder))
    except StorageError:  # a folder may let its files be read without listing them
        return []
    suffix = f".{log_file.NAME}"
    return [str(Path(folder, name)) for name in names if name.endswith(suffix) and name[: -len(suffix)] not in names]


def _lines_for(group: Sequence[Stray], lines: list[log_file.Edits]) -> list[log_file.Edits]:
    before = max(stray.before for stray in group)
    lines = [line for line in lines if line["time"] < before]
    if not all(stray.name for stray in group):
        return lines
    names = np.array([hash_text(stray.name) for stray in group], np.uint64)
    narrowed = []
    for line in lines:
        marks = log_file.marks_in(line)
        rows = np.flatnonzero(np.isin(marks["name"], names))
        if len(rows):
            narrowed.append(log_file.edits_line(marks[rows], [line["edits"][row] for row in rows], line))
    return narrowed


def _copy(lines: list[log_file.Edits], home: str) -> None:
    """Those that are not there yet."""

    def missing() -> list[log_file.Edits]:
        known = {(line["time"], line["marks"]) for line in log_file.read_edits(Path(home))}
        return [line for line in lines if (line["time"], line["marks"]) not in known]

    if lines and missing():
        with appending_to(home) as appender:
            appender.append([("edits", line) for line in missing()])
        labels.written.append(home)
