"""The episodes of all of a dataset's parts, each through its reader and then the import's rules."""

import collections
import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lerobot_rl.data.exporters.lerobot_layout import LAYOUT, layout_of
from lerobot_rl.data.fingerprint import noting_opened
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers import buffers, folders, registry
from lerobot_rl.data.readers.neighbours import neighbours_of
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import NoStepsError, Recording, shape_of
from lerobot_rl.data.rules.contents import Contents
from lerobot_rl.data.rules.importer import Importer
from lerobot_rl.data.rules.missing_keys import lacks
from lerobot_rl.data.sources import describe, link_of
from lerobot_rl.data.successes import RecordedSuccesses
from lerobot_rl.errors import DatasetError
from lerobot_rl.migrations.edits import SharedLog
from lerobot_rl.store.episode_store import Part, SourceEdits, add_steps, may_have_labels

log = logging.getLogger(__name__)

_KEPT_BYTES = float(1 << 25)  # of small files, between one pass and the next


def read_episodes(
    parts: Sequence[Path], options: ImportOptions, *, lenient: bool = False, opened: set[str] | None = None
) -> Importer:
    """The episodes of all parts, one after another, as they have been edited.

    `opened` gains the paths that a user's own reader opens, and the pictures that tables name.
    """
    importer = _importer(parts, options, opened, lenient=lenient, edited_buffers=True)
    importer.edits = SourceEdits()
    described = describe(parts)
    migrate_edits(parts, described, options)
    if may_have_labels(described):  # which episode an edit is of can be told only once all have been seen
        first_pass = read_unedited(parts, options, lenient=lenient, edited_buffers=True)
        collections.deque(first_pass.groups(), maxlen=0)
        importer.edits = SourceEdits(link_of(described, options, first_pass))
    return importer


def read_unedited(
    parts: Sequence[Path],
    options: ImportOptions,
    *,
    lenient: bool = False,
    edited_buffers: bool = False,
    opened: set[str] | None = None,
) -> Importer:
    """As they were recorded, with the `contents` by which their labels find them."""
    importer = _importer(parts, options, opened, lenient=lenient, edited_buffers=edited_buffers)
    importer.contents = Contents()
    importer.keeps_non_finite = True
    return importer


def migrate_edits(parts: Sequence[Path], described: list[Part], options: ImportOptions) -> None:
    """Copy to these parts' own logs what the first release's shared one has for them, unless that has been done."""
    shared = SharedLog([part.path for part in described if not part.is_buffer])
    job = repr([[(part.path, part.digest) for part in described], options.keys, options.units])
    if not shared or shared.is_done(job):
        return
    whole = dataclasses.replace(options, episodes=None, drop=None, fps=None)
    unmatched = None
    for attempt in (dataclasses.replace(whole, units=None), whole, dataclasses.replace(options, fps=None)):
        with contextlib.suppress(DatasetError):  # as for a partial download; the import itself reports the rest
            importer = read_unedited(parts, attempt)
            steps, missed = shared.steps_for(episode.columns for episode in importer)
            add_steps(link_of(described, attempt, importer), steps)
            unmatched = missed if unmatched is None else min(missed, unmatched)
            if not unmatched or attempt == whole:
                shared.mark_done(job)
                break
    if unmatched:
        log.warning("%s: %s %s.", parts[0], f"{unmatched:,}", SourceEdits.UNMATCHED)


def _importer(
    parts: Sequence[Path], options: ImportOptions, opened: set[str] | None, *, lenient: bool, edited_buffers: bool
) -> Importer:
    report = Report()
    passes = 0
    room = _KEPT_BYTES
    loaded: dict[Path, Iterable[Recording]] = {}
    strays = _Strays(parts, options)

    def recordings() -> Iterator[Recording]:
        nonlocal passes, room
        passes += 1
        is_first_pass = passes == 1
        notes = report if is_first_pass else Report()
        # Episodes keep their own numbers unless several parts are merged, where those would clash.
        own_options = options if len(parts) == 1 else dataclasses.replace(options, episodes=None, drop=None)
        for index, part in enumerate(parts):
            if not edited_buffers and part not in loaded and registry.is_read_as_buffer(part):
                loaded[part] = buffers.BufferRecordings(part, own_options, edited=False)
            found = loaded.get(part) or strays.read(part, own_options, notes)
            if isinstance(found, buffers.BufferRecordings) or (isinstance(found, list) and len(parts) == 1):
                loaded[part] = found  # so that a second pass does not verify or unpickle it again
            elif not is_first_pass and part not in loaded and (size := _size_in_memory(part, found)) <= room:
                loaded[part] = found  # a survey runs ahead of the first pass, which then need not read it again
                room -= size
            notes.count("files with no steps", found == [] and part not in strays.found)
            if opened is not None and registry.custom_reader(part):
                found = noting_opened(found, opened)
            for recording in found:
                if len(parts) > 1:
                    notes.expected_steps = None  # a reader knows only its own
                if opened is not None:
                    opened.update(recording.files)
                recording.own_number = recording.number
                yield recording if len(parts) == 1 else dataclasses.replace(recording, number=None, part=index)
        if len(strays.found) == len(parts):
            raise next(iter(strays.found.values()))
        notes.other_files = [part.name for part in strays.found]

    layout = layout_of(parts)
    if layout:
        report.facts[LAYOUT] = layout.to_json()
    importer = Importer(recordings, options, report, lenient=lenient)
    importer.stays_unjudged = RecordedSuccesses(parts, options).are_only_elsewhere
    return importer


def _size_in_memory(part: Path, found: Iterable[Recording]) -> float:
    """Infinite unless it is plain arrays, and its reader has nothing of its own to report."""
    if not isinstance(found, list) or not part.is_file() or neighbours_of(part):
        return math.inf
    values = [value for recording in found for value in (*recording.columns.values(), *recording.beside.values())]
    if not all(isinstance(value, np.ndarray | str | float | int | None) for value in values):
        return math.inf
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    return part.stat().st_size + sum(array.nbytes for array in arrays)  # which may be views of all the file holds


class _Strays:
    """The parts that lie beside a dataset's files but hold something else, such as statistics or weights.

    One of a numbered series is never taken for such, and nor is one with observations unless there is a series.
    """

    def __init__(self, parts: Sequence[Path], options: ImportOptions) -> None:
        families = collections.Counter(map(folders.family_of, parts))
        series = {family for family, count in families.items() if family and count > 1}
        suspects = [
            part for part in parts if folders.family_of(part) not in series and not folders.is_episode_name(part.stem)
        ]
        self._suspects = set(suspects) if len(parts) > 1 else set()
        self._signs = ("action",) if len(suspects) < len(parts) else ("action", "now", "loose now")
        self._options = options
        self.found: dict[Path, DatasetError] = {}

    def read(self, part: Path, options: ImportOptions, report: Report) -> Iterable[Recording]:
        if part not in self._suspects:
            return registry.read(part, options, report)
        try:
            found = [] if part in self.found else registry.read(part, options, report)
        except NoStepsError as error:
            self.found[part] = error
            return []
        if isinstance(found, list) and found and not any(map(self._has_steps, found)):
            self.found[part] = DatasetError(f"{found[0].source}: {lacks('action', found[0])}")
            return []
        return found

    def _has_steps(self, recording: Recording) -> bool:
        roles = Roles(self._options if recording.keys is None else ImportOptions(keys=recording.keys))
        return any(roles.of(name) in self._signs and shape_of(c) for name, c in recording.columns.items())
