"""The episodes of all of a dataset's parts, each through its reader and then the import's rules."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lerobot_rl.data.exporters.lerobot_layout import LAYOUT, layout_of
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers import buffers, folders, registry
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import NoStepsError, Recording, shape_of
from lerobot_rl.data.rules.importer import Importer
from lerobot_rl.data.rules.table import lacks
from lerobot_rl.errors import DatasetError
from lerobot_rl.store.episode_store import SourceEdits


def read_episodes(parts: Sequence[Path], options: ImportOptions, *, lenient: bool = False) -> Importer:
    """The episodes of all parts, one after another, as they have been edited."""
    report, passes = Report(), 0
    loaded: dict[Path, Iterable[Recording]] = {}
    strays = _Strays(parts, options)

    def recordings() -> Iterator[Recording]:
        nonlocal passes
        passes += 1
        notes = report if passes == 1 else Report()
        # Episodes keep their own numbers unless several parts are merged, where those would clash.
        own_options = options if len(parts) == 1 else dataclasses.replace(options, episodes=None, drop=None)
        for part in parts:
            found = loaded.get(part) or strays.read(part, own_options, notes)
            if isinstance(found, buffers.BufferRecordings) or (isinstance(found, list) and len(parts) == 1):
                loaded[part] = found  # so that a second pass does not verify or unpickle it again
            notes.count("files with no steps", found == [] and part not in strays.found)
            for recording in found:
                if len(parts) > 1:
                    notes.expected_steps = None  # a reader knows only its own
                yield recording if len(parts) == 1 else dataclasses.replace(recording, number=None)
        if len(strays.found) == len(parts):
            raise next(iter(strays.found.values()))
        notes.other_files = [part.name for part in strays.found]

    layout = layout_of(parts)
    if layout:
        report.facts[LAYOUT] = layout.to_json()
    importer = Importer(recordings, options, report, lenient=lenient)
    importer.edits = SourceEdits(parts)
    return importer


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
