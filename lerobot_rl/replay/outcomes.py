"""What people have said of episodes: with a key as one ended, or with an edit afterwards."""

import dataclasses

import numpy as np

from lerobot_rl.replay.filters import RunFilter, Runs
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import INTERVENTION, JUDGEMENT, REWARD, SUCCESS, TERMINATED, Key, Outcome, Schema
from lerobot_rl.store.folder import BufferFolder, Snapshot

AS_JUDGED = "as judged"
"""Starts the producer of a derived reward that says no more of an unjudged episode than the record does."""

_POLICY_VERSION: Key = ("policy_version",)


def judgements(folder: BufferFolder, numbers: np.ndarray) -> np.ndarray:
    """For each episode an `Outcome`, or None where no person had to judge, so that its rewards and flags stand."""
    snapshot = folder.snapshot
    said = _implied_by_the_record(folder, numbers)
    labels = snapshot.labels
    for place in np.flatnonzero(np.isin(numbers, list(labels.episodes_with_values()))):
        value = labels.metadata(int(numbers[place])).values.get(JUDGEMENT)
        if isinstance(value, str) and value in tuple(Outcome):
            said[place] = Outcome(value)
    edited = labels.edits.rules(numbers)["success"]
    said[edited == 1] = Outcome.SUCCESS
    said[edited == 0] = Outcome.FAILURE
    return said


@dataclasses.dataclass(frozen=True)
class WithoutFailures(RunFilter):
    """Leaves out the episodes that a person judged a failure."""

    def narrow(self, folder: BufferFolder, runs: Runs) -> Runs:
        return runs.where(judgements(folder, runs.numbers) != Outcome.FAILURE)


@dataclasses.dataclass(frozen=True)
class WithoutUnjudged(RunFilter):
    """Leaves out the demonstrations that have no reward only because nobody has judged them."""

    @staticmethod
    def applies_to(storage: EpisodeStorage) -> bool:
        """Not where a classifier or the user's own function gives every episode its rewards."""
        derived = storage.derived.get(REWARD)
        return derived is None or derived.producer.startswith(AS_JUDGED)

    def keeps_unfinished(self, folder: BufferFolder, schema: Schema) -> bool:
        return _POLICY_VERSION in schema or (REWARD in schema and not _is_of_an_arm(folder))

    def narrow(self, folder: BufferFolder, runs: Runs) -> Runs:
        snapshot = folder.snapshot
        if _POLICY_VERSION in snapshot.columns:  # a learner's own episodes have the rewards that they got
            return runs
        kept = judgements(folder, runs.numbers) != Outcome.UNJUDGED
        for place in np.flatnonzero(~kept) if REWARD in snapshot.columns else ():
            steps = np.arange(runs.starts[place], runs.stops[place])
            kept[place] = snapshot.labelled[REWARD].take(steps - snapshot.ring_wrap).any()
        return runs.where(kept)


def _implied_by_the_record(folder: BufferFolder, numbers: np.ndarray) -> np.ndarray:
    snapshot = folder.snapshot
    said = np.full(len(numbers), None, object)
    succeeded = _at_last_steps(snapshot, SUCCESS, numbers)
    if REWARD not in snapshot.columns:
        said[~succeeded] = Outcome.UNJUDGED
    elif _is_of_an_arm(folder):
        # Only the failure key terminates its episode without a reward, and only a key rewards a demonstration.
        unrewarded = ~succeeded & (_at_last_steps(snapshot, REWARD, numbers) == 0)
        said[unrewarded & _at_last_steps(snapshot, INTERVENTION, numbers)] = Outcome.UNJUDGED
        said[unrewarded & _at_last_steps(snapshot, TERMINATED, numbers)] = Outcome.FAILURE
    return said


def _is_of_an_arm(folder: BufferFolder) -> bool:
    """Whether it is our own recording of one."""
    return "joint_limits" in folder.metadata


def _at_last_steps(snapshot: Snapshot, key: Key, numbers: np.ndarray) -> np.ndarray:
    return snapshot.columns[key].take(snapshot.table["stop"][numbers] - 1 - snapshot.ring_wrap)[:, 0]
