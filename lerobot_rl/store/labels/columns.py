"""The columns that labels add to the record, or serve in place of its own. Nothing is stored for them."""

from collections.abc import Callable

import numpy as np

from lerobot_rl.spec.episode import EPISODE, FRAME_ID, TASK_INDEX, Field, Key
from lerobot_rl.store import paging
from lerobot_rl.store.column import Column
from lerobot_rl.store.labels.edit import corrected
from lerobot_rl.store.labels.state import LabelState


class LabelledColumn(Column):
    """Values that `of_rows` works out from the record's packed rows."""

    def __init__(self, episodes: Column, field: Field, of_rows: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(episodes.records)
        self.field = field
        self.of_rows = of_rows

    def take(self, slots: np.ndarray) -> np.ndarray:
        return self.of_rows(paging.take(self.records, self.pages, slots))


def labelled(recorded: dict[Key, Column], labels: LabelState) -> dict[Key, Column]:
    """With `task_index` if any episode has a task, and with each column that an edit changes replaced."""
    if not (recorded and (labels.task_count or labels.edits)):
        return recorded
    episodes, frame_ids, edits = recorded[EPISODE], recorded[FRAME_ID], labels.edits

    def edited(key: Key) -> Column:
        def of_rows(rows: np.ndarray) -> np.ndarray:
            return corrected(key, rows[recorded[key].name], edits.rules(rows[episodes.name]), rows[frame_ids.name])

        return LabelledColumn(episodes, recorded[key].field, of_rows)

    columns = recorded | {key: edited(key) for key in edits.changed_keys if key in recorded}
    if labels.task_count:
        columns[TASK_INDEX] = LabelledColumn(
            episodes, episodes.field, lambda rows: labels.task_indices(rows[episodes.name])
        )
    return columns
