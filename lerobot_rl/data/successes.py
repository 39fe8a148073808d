"""Which of a dataset's parts were recorded with successes. Only in those is the lack of one a failure."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers import folders, registry
from lerobot_rl.data.rules.survey import Survey
from lerobot_rl.data.rules.table import Table
from lerobot_rl.errors import LeRobotRLError
from lerobot_rl.store.episode_store import EpisodeStore

_FEW_PARTS = 16


class RecordedSuccesses:
    """Of any episode that can be read, wanted or not, whatever edits say. Nothing is read until it is asked for."""

    def __init__(self, parts: Sequence[Path], options: ImportOptions) -> None:
        self._parts = parts
        self._options = dataclasses.replace(options, episodes=None, drop=None, partial=True)
        self._found: dict[Path, bool] = {}

    @functools.cached_property
    def exist(self) -> bool:
        return any(map(self._are_in, self._parts))

    def are_only_elsewhere(self, table: Table) -> bool:
        """Whether other parts' successes would make failures of this table's episodes, which its own cannot."""
        if len(self._parts) == 1:
            return False
        part = self._parts[table.recording.part]
        if registry.is_read_as_buffer(part):  # which has a column of successes even if nobody could tell
            return not self._are_in(part) and self.exist
        return "success" not in table.roles and not self._is_one_series and self.exist

    @functools.cached_property
    def _is_one_series(self) -> bool:
        """Many numbered files of one folder are one recording, so they need no second pass."""
        series = {(part.parent, folders.family_of(part)) for part in self._parts}
        return len(series) == 1 and series.pop()[1] is not None and len(self._parts) > _FEW_PARTS

    def _are_in(self, part: Path) -> bool:
        if part not in self._found:
            self._found[part] = False
            with contextlib.suppress(LeRobotRLError):  # of which the importer tells
                self._found[part] = self._search(part)
        return self._found[part]

    def _search(self, part: Path) -> bool:
        if registry.is_read_as_buffer(part):
            return EpisodeStore(part).has_recorded_success()
        survey = Survey(functools.partial(registry.read, part, self._options, Report()), self._options)
        tables = (spans.table for spans in itertools.chain.from_iterable(survey.runs(Report())))
        return any(table.sets("success") for table in itertools.takewhile(lambda each: "success" in each.roles, tables))
