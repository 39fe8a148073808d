"""The table of episodes that are in no buffer, and pass by once, as when `inspect` reads a file."""

import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lerobot_rl.durable import disk_errors
from lerobot_rl.replay.outcomes import unstored_outcomes
from lerobot_rl.replay.quality.dataframe import frame_of
from lerobot_rl.replay.quality.flags import NO_VERDICTS, judge
from lerobot_rl.replay.quality.frames import Footage, joined_footage
from lerobot_rl.replay.quality.measures import joined, measure
from lerobot_rl.replay.quality.scales import sampled_scales
from lerobot_rl.replay.quality.steps import Entries, Spans, blocks
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import (
    DONE,
    INTERVENTION,
    REWARD,
    SUCCESS,
    TASK,
    TERMINATED,
    Columns,
    Field,
    Key,
)
from lerobot_rl.spec.judgements import given_judgements
from lerobot_rl.spec.metadata import as_task, is_metadata

if TYPE_CHECKING:
    import pandas as pd


class PassingEpisodes:
    """No episode can be measured before all have been seen, so their actions and states wait in a temporary file."""

    def __init__(self) -> None:
        self._values = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
        self._entries = Entries({})
        self._facts: list[dict[str, np.ndarray]] = []
        self._last_steps: list[Columns] = []
        self._footage: list[Footage] = []

    def close(self) -> None:
        self._values.close()

    def add(self, numbers: np.ndarray, columns: Columns, footage: Sequence[Mapping[Key, Footage]]) -> None:
        """Whole episodes, one after another, with what each one's cameras show."""
        if not self._facts:
            self._entries = Entries({key: Field.of(c) for key, c in columns.items() if not is_metadata(key, c)})
        spans = Spans(np.diff(np.flatnonzero(columns[DONE]), prepend=-1))
        with disk_errors("write a temporary file"):
            self._values.write(self._entries.joined(columns, len(columns[DONE])).T.tobytes())
        self._footage += [joined_footage([each[key] for key in self._entries.cameras]) for each in footage]
        outcomes = [key for key in (SUCCESS, REWARD, INTERVENTION, TERMINATED) if key in columns]
        self._last_steps.append({key: columns[key][spans.ends - 1] for key in outcomes})
        rewards = columns[REWARD][:, 0] if REWARD in columns else np.full(len(columns[DONE]), np.nan)
        self._facts.append(
            {
                "numbers": numbers,
                "steps": spans.lengths,
                "return": spans.sums(rewards, np.float64),
                "succeeded": spans.highest(columns[SUCCESS][:, 0]),
                "interventions": spans.sums(columns[INTERVENTION][:, 0], np.int64),
                "task": _tasks(columns, spans),
                "judgement": given_judgements(columns, spans.firsts),
            }
        )

    def table(self, data_spec: DataSpec, outliers: Mapping[int, str]) -> "pd.DataFrame":
        """`outliers` says why some episodes, by their numbers, are such."""
        if not self._facts:
            return frame_of(np.empty(0, np.int64), {}, NO_VERDICTS)
        facts = joined(self._facts)
        last_steps = {key: np.concatenate([each[key] for each in self._last_steps]) for key in self._last_steps[0]}
        facts["terminated"] = last_steps[TERMINATED][:, 0]
        is_of_an_arm = data_spec.joint_limits is not None
        facts["outcome"] = unstored_outcomes(last_steps, facts["judgement"], facts["succeeded"], is_of_an_arm)
        facts["dropped"] = facts["edited"] = np.zeros(len(facts["steps"]), bool)
        return frame_of(facts["numbers"], facts, self._verdicts(facts, data_spec), outliers)

    def _verdicts(self, facts: dict[str, np.ndarray], data_spec: DataSpec) -> dict[str, np.ndarray]:
        entries = self._entries
        every = Spans(facts["steps"])
        self._values.flush()
        shape = every.ends[-1], entries.width
        values = np.memmap(self._values, np.float32, "r", shape=shape) if entries.width else np.empty(shape, np.float32)

        def read(steps: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(values.take(steps, 0).T)

        nothing = joined_footage([], every.ends[-1])
        marks = np.concatenate([each.marks for each in self._footage or [nothing]])
        scales = sampled_scales(entries, range(len(every.lengths)), (every.firsts, every.ends), read, data_spec)
        parts = []
        for block in blocks(every.lengths, entries.width):
            spans = Spans(every.lengths[block])
            steps = spans.steps_from(every.firsts[block])
            parts.append(measure(read(steps), marks[steps].T, spans, scales))
        measures = joined(parts)
        measures["thumbnails"] = np.reshape([each.thumbnail for each in self._footage], (len(every.lengths), -1))
        measures["is_whole"] = np.ones(len(every.lengths), bool)
        places: dict[object, int] = {}
        tasks = np.array([places.setdefault(task, len(places)) for task in facts["task"]])
        return judge(measures, tasks, entries, scales.least)


def _tasks(columns: Columns, spans: Spans) -> np.ndarray:
    """Each episode's text or id, or None."""
    tasks = np.full(len(spans.lengths), None)
    if TASK in columns and is_metadata(TASK, columns[TASK]):
        tasks[:] = list(map(as_task, columns[TASK][spans.firsts]))
    return tasks
