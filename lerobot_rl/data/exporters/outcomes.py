"""Outcomes for an export, which has edits built in and may hold only some of its source's episodes.

Whether an episode without a success is a failure depends on the rest of its dataset. So wherever the export's own
flags and rewards would say otherwise than the source does, the episode gets a `judgement`.

Where no person judged, its text is "failure in its source" or "unjudged in its source". A buffer keeps it as a
per-episode value, an xArm pickle as `["per_episode"]["judgement"]` with a text for each step, and a LeRobotDataset in
`meta/lerobot_rl_episodes.json`.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers import registry
from lerobot_rl.data.rules.importer import NO_REWARDS, Importer
from lerobot_rl.data.successes import RecordedSuccesses
from lerobot_rl.errors import LeRobotRLError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.outcomes import recorded_judgements
from lerobot_rl.replay.stretches import sparse_reward
from lerobot_rl.spec.episode import (
    DONE,
    INTERVENTION,
    JUDGEMENT,
    REWARD,
    SUCCESS,
    TERMINATED,
    Columns,
    Outcome,
)
from lerobot_rl.spec.judgements import AS_IN_SOURCE, given_judgements
from lerobot_rl.spec.metadata import EpisodeMetadata


def with_outcomes(
    groups: Iterable[Columns], importer: Importer, parts: Sequence[Path], options: ImportOptions
) -> Iterator[Columns]:
    """Groups without rewards gain them once an edit marks a success, as in `load_dataset`."""
    edits = [edit for buffer in _sound_buffers(parts) for edit in buffer.store.edits.values()]
    gains_successes = any(edit.success for edit in edits) or bool(importer.edits and importer.edits.has_success)
    is_changed = bool(edits or importer.edits or options.drop or options.episodes is not None)
    tells_apart = is_changed and RecordedSuccesses(parts, options).exist
    loses_successes = tells_apart and not _keeps_a_success(parts, options)

    for columns in groups:
        has_rewards = REWARD in columns
        otherwise: str | None = None
        if gains_successes and not has_rewards:
            otherwise = Outcome.UNJUDGED
        elif gains_successes and not tells_apart:
            otherwise = AS_IN_SOURCE[Outcome.UNJUDGED]
        elif loses_successes and has_rewards:
            otherwise = AS_IN_SOURCE[Outcome.FAILURE]
        if gains_successes and not has_rewards:
            columns = columns | {REWARD: sparse_reward(columns)}
            importer.report.counts.pop(NO_REWARDS, None)
            importer.report.count("successes given a reward of 1", int(columns[REWARD].sum()))
        is_of_an_arm = has_rewards and "joint_limits" in importer.report.facts
        if otherwise or is_of_an_arm:
            yield from _judged(columns, otherwise, is_of_an_arm)
        else:
            yield columns
        del columns  # before the next episode is read


def _judged(columns: Columns, otherwise: str | None, is_of_an_arm: bool) -> Iterator[Columns]:
    """Split where the judgement changes. `otherwise` is for those of which nothing else is known."""
    stops = np.flatnonzero(columns[DONE]) + 1
    starts = np.append(0, stops[:-1])
    last_steps = {key: columns[key][stops - 1] for key in (SUCCESS, REWARD, INTERVENTION, TERMINATED)}
    given = given_judgements(columns, starts)
    said = recorded_judgements(last_steps, given, is_of_an_arm)
    said = np.where(said.astype(bool), said, given)
    said[~said.astype(bool)] = otherwise
    said[np.logical_or.reduceat(columns[SUCCESS][:, 0], starts) & ~given.astype(bool)] = None
    edges = [0, *(np.flatnonzero(said[:-1] != said[1:]) + 1), len(said)]
    for first, end in itertools.pairwise(edges):
        steps = slice(starts[first], stops[end - 1])
        metadata = EpisodeMetadata(values={JUDGEMENT: str(said[first])} if said[first] else {})
        yield {key: column[steps] for key, column in columns.items()} | metadata.columns(steps.stop - steps.start)


def _sound_buffers(parts: Sequence[Path]) -> Iterator[ExperienceReplay]:
    """One at a time, since each holds several files open. The importer tells of any damage."""
    for part in filter(registry.is_read_as_buffer, dict.fromkeys(parts)):
        with contextlib.suppress(LeRobotRLError):
            yield ExperienceReplay(part, read_only=True)


def _keeps_a_success(parts: Sequence[Path], options: ImportOptions) -> bool:
    return any(group.columns[SUCCESS].any() for group in read_episodes(parts, options).groups())
