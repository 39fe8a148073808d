"""The steps of episodes whose rows and ends are known, read from their table into the episode layout."""

import numpy as np

from lerobot_rl.data import scratch
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import FileColumn, StepList
from lerobot_rl.data.rules.cameras import CameraKeys
from lerobot_rl.data.rules.ends import chunks
from lerobot_rl.data.rules.spans import End, EpisodeBounds, rows_between
from lerobot_rl.data.rules.table import Table
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.episode import ACTION, INTERVENTION, REWARD, SUCCESS, Columns
from lerobot_rl.spec.observations import standardise


class StepReader:
    """NaNs and infinities are let through."""

    def __init__(self, options: ImportOptions, report: Report) -> None:
        self._report = report
        self._cameras = CameraKeys(options)

    @property
    def suspect_cameras(self) -> set[str]:
        """The file's names of those that may have had NaNs or infinities, which their bytes no longer show."""
        return self._cameras.suspects

    def step_counts(self, spans: EpisodeBounds, terminal: np.ndarray) -> np.ndarray:
        """How many of each episode's rows become steps: a last one needs its next observation, or to be terminal."""
        table, report = spans.table, self._report
        counts = spans.stops - spans.starts - table.timing.rows_after
        if table.timing.rows_before or table.timing.rows_after:
            report.count(_shift_in_words(table), len(spans))
        if table.next_observations:
            return counts
        dropped, why = ~spans.has_final & ~terminal, "since the next observation was not saved"
        report.count(f"terminal steps that repeat their own observation, {why}", (~spans.has_final & terminal).sum())
        report.count(f"last steps dropped, {why}", dropped.sum())
        # In a task with a sparse reward, the last step may be the only one that has any.
        mattered = dropped & ((spans.last_values("reward") != 0) | spans.last_values("success"))
        unexplained = (spans.ends == End.BARE) | (spans.ends == End.UNMARKED)
        carried = "dropped last steps that carried a reward or success"
        report.count(f"{carried} (ends=terminated keeps them)", (mattered & unexplained).sum())
        report.count(carried, (mattered & ~unexplained).sum())
        report.count("episodes with no step left", (counts == dropped).sum())
        return counts - dropped

    def read(self, spans: EpisodeBounds, counts: np.ndarray) -> Columns:
        """The first `counts` steps of each episode, none of them zero, without the flags that end it."""
        table, rows = spans.table, rows_between(spans.starts, spans.starts + counts)
        columns: Columns = {}
        for key in table.observations:
            sides = self._paired(key, spans, rows) if table.next_observations else self._unpaired(key, spans, counts)
            columns["observation", key], columns["next", "observation", key] = sides
        columns |= self.outcomes(table, rows)
        for name, extra in table.extras.items():
            values = _take(extra, rows)
            columns[name] = values.astype(values.dtype.newbyteorder("="))
        return columns

    def outcomes(self, table: Table, rows: np.ndarray) -> Columns:
        """The actions, rewards, successes and interventions of the steps that begin at these rows."""
        rows, reward_rows = rows + table.timing.action, rows + table.timing.reward
        source = table.roles["action"]
        actions = _standard_actions(source.name, _take(source, rows))
        success = _flag(table, "success", reward_rows)
        intervened = _flag(table, "intervention", rows)
        if table.human_actions:
            actions = actions.copy()
            for step, row in enumerate(rows.tolist()):
                if table.human_actions[row] is None:
                    continue
                human = StepList("intervene_action", [table.human_actions[row]])[:]
                if human.size != actions[0].size:
                    raise DatasetError(f"'intervene_action' has {human.size} values at step {row}, unlike the action.")
                actions[step], intervened[step] = human.reshape(actions.shape[1:]), True
        columns = {ACTION: actions, SUCCESS: success[:, None]}
        columns[INTERVENTION] = intervened[:, None]
        if "reward" in table.roles:
            columns[REWARD] = standardise("reward", table.scalars("reward")[reward_rows])
        return columns

    def _paired(self, key: str, spans: EpisodeBounds, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table = spans.table
        now, later = table.observations[key], table.next_observations[key]
        if len(spans) == 1 and now.is_camera:
            return self._cameras.paired(key, now, later, range(rows[0], rows[-1] + 1), table.recording.source)
        return self._values(key, now, rows), self._values(key, later, rows)

    def _unpaired(self, key: str, spans: EpisodeBounds, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row is read once, for the step that it begins and the step that it ends."""
        table, source = spans.table, spans.table.observations[key]
        starts = table.observation_rows(spans.starts)
        repeats = ~spans.has_final & (counts == spans.stops - spans.starts)
        finals = starts + counts - repeats
        if len(spans) == 1 and source.is_camera:
            rows = range(starts[0], starts[0] + counts[0])
            return self._cameras.unpaired(key, source, rows, int(finals[0]), table.recording.source)
        last_places = np.cumsum(counts + 1) - 1
        path = rows_between(starts, starts + counts + 1)
        path[last_places] = finals
        values = self._values(key, source, path)
        if len(spans) == 1:
            return values[:-1], values[1:]
        return np.delete(values, last_places, axis=0), np.delete(values, last_places - counts, axis=0)

    def _values(self, key: str, source: FileColumn, rows: np.ndarray) -> np.ndarray:
        """Read in chunks, so that a large observation, such as depth, is never all in memory at the file's dtype."""
        if source.is_camera:
            return self._cameras.pixels(key, source, rows)
        field = source.standard_field(key)
        pieces = (standardise(key, _take(source, rows[first:end])) for first, end in chunks(source, 0, len(rows)))
        return scratch.joined_rows(pieces, (len(rows), *field.shape), field.dtype)


def _shift_in_words(table: Table) -> str:
    timing = table.timing
    shifts = {"action": timing.action, "reward": timing.reward}
    moved = [
        f"{role}s a row {'late' if shift > 0 else 'early'}"
        for role, shift in shifts.items()
        if shift and role in table.roles
    ]
    if not moved:
        return "last rows that hold only the final observation"
    return f"episodes shifted by a row, with {' and '.join(moved)} ({timing.origin}; late= overrides)"


def _flag(table: Table, role: str, rows: np.ndarray) -> np.ndarray:
    return table.scalars(role)[rows] if role in table.roles else np.zeros(len(rows), bool)


def _take(source: FileColumn, rows: np.ndarray) -> np.ndarray:
    """Rows that do not fall, and lie close together."""
    values = np.asarray(source.values[int(rows[0]) : int(rows[-1]) + 1])
    return values if (np.diff(rows) == 1).all() else values[rows - rows[0]]


def _standard_actions(name: str, actions: np.ndarray) -> np.ndarray:
    """int64 `[T]` for one whole number per step, else float32 `[T, A]`."""
    if sum(side > 1 for side in actions.shape[1:]) > 1:
        raise DatasetError(f"'{name}' has shape {list(actions.shape[1:])} at each step, but an action is a vector.")
    if actions.dtype.kind in "iu" and actions[0].size == 1:
        return actions.reshape(-1).astype(np.int64)
    return standardise("state", actions)
