"""The one definition of an episode's outcome: success, failure or unjudged.

A person's word comes first, whether it was a key as the episode ended or an edit afterwards. Then the record decides.
The first of these that applies counts:

1. An edit's `success`.
2. The per-episode value `judgement`, if it is "success" or "failure" from an operator's key.
3. A success flag on a step that is kept.
4. It is unjudged if its success was trimmed off, or its `judgement` says so because the hardware could not tell.
5. An arm's recording without a `judgement` that ends unrewarded is a person's failure if it is terminated, and unjudged
   if they were driving.
6. An episode of an export or a merge keeps the outcome that it had in its source.
7. It is a failure if the data has rewards and some loaded episode was recorded as a success, and otherwise unjudged.
"""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from lerobot_rl.replay.runs import RunFilter, Runs
from lerobot_rl.spec.episode import INTERVENTION, JUDGEMENT, REWARD, SUCCESS, TERMINATED, Columns, Key, Outcome, Schema
from lerobot_rl.spec.judgements import AS_IN_SOURCE
from lerobot_rl.store.folder import BufferFolder, Snapshot

if TYPE_CHECKING:
    from lerobot_rl.replay.storage import EpisodeStorage

AS_JUDGED = "as judged"
"""Starts the producer of a derived reward that says no more of an unjudged episode than the record does."""

_POLICY_VERSION: Key = ("policy_version",)


def outcomes(folder: BufferFolder, numbers: np.ndarray, succeeded: np.ndarray) -> np.ndarray:
    """An `Outcome` for each episode, given whether any step that it keeps is flagged as a success.

    The lack of a success is a failure only where the record tells them apart: it has rewards, and some episode was
    recorded as a success. So to mark one episode never changes another's outcome.
    """
    snapshot = folder.snapshot
    if not len(numbers):
        return np.empty(0, object)
    given = _given(snapshot, numbers)
    stored = np.arange(snapshot.first_episode, snapshot.head.episodes)
    is_unmarked = snapshot.labels.edits.rules(numbers)["success"] < 0
    has_successes = _at_last_steps(snapshot, SUCCESS, stored).any() or (succeeded & is_unmarked).any()
    said = _judgements(folder, numbers, given)
    result = _decided(said, given, succeeded, tells_failures=REWARD in snapshot.columns and bool(has_successes))
    is_trimmed_off = ~succeeded & is_unmarked & _at_last_steps(snapshot, SUCCESS, numbers)
    result[is_trimmed_off] = Outcome.UNJUDGED
    return result


def unstored_outcomes(last_steps: Columns, given: np.ndarray, succeeded: np.ndarray, is_of_an_arm: bool) -> np.ndarray:
    """As `outcomes`, of a whole dataset that is in no buffer. `given` has each episode's `judgement`, or None."""
    said = recorded_judgements(last_steps, given, is_of_an_arm)
    return _decided(said, given, succeeded, tells_failures=REWARD in last_steps and bool(succeeded.any()))


def _decided(said: np.ndarray, given: np.ndarray, succeeded: np.ndarray, *, tells_failures: bool) -> np.ndarray:
    result = np.empty(len(said), object)
    result[:] = Outcome.FAILURE if tells_failures else Outcome.UNJUDGED
    for outcome, text in AS_IN_SOURCE.items():
        result[given == text] = outcome
    judged = np.flatnonzero(said.astype(bool))
    result[judged] = said[judged]
    result[succeeded & (said != Outcome.FAILURE)] = Outcome.SUCCESS
    return result


def judgements(folder: BufferFolder, numbers: np.ndarray) -> np.ndarray:
    """For each episode an `Outcome`, or None where no person had to judge, so that its rewards and flags stand."""
    return _judgements(folder, numbers, _given(folder.snapshot, numbers))


def _judgements(folder: BufferFolder, numbers: np.ndarray, given: np.ndarray) -> np.ndarray:
    snapshot = folder.snapshot
    keys = [key for key in (SUCCESS, REWARD, INTERVENTION, TERMINATED) if key in snapshot.columns]
    last_steps = {key: _at_last_steps(snapshot, key, numbers)[:, None] for key in keys}
    said = recorded_judgements(last_steps, given, _is_of_an_arm(folder))
    edited = snapshot.labels.edits.rules(numbers)["success"]
    said[edited == 1] = Outcome.SUCCESS
    said[edited == 0] = Outcome.FAILURE
    return said


def _given(snapshot: Snapshot, numbers: np.ndarray) -> np.ndarray:
    given = np.full(len(numbers), None, object)
    for place in np.flatnonzero(np.isin(numbers, list(snapshot.labels.episodes_with_values()))):
        value = snapshot.labels.metadata(int(numbers[place])).values.get(JUDGEMENT)
        if isinstance(value, str):
            given[place] = value
    return given


@dataclasses.dataclass(frozen=True)
class WithoutFailures(RunFilter):
    """Leaves out the episodes that a person judged a failure."""

    def narrow(self, folder: BufferFolder, runs: Runs) -> Runs:
        return runs.where(judgements(folder, runs.numbers) != Outcome.FAILURE)


@dataclasses.dataclass(frozen=True)
class WithoutUnjudged(RunFilter):
    """Leaves out the demonstrations that have no reward only because nobody has judged them."""

    @staticmethod
    def applies_to(storage: "EpisodeStorage") -> bool:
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


def recorded_judgements(last_steps: Columns, given: np.ndarray, is_of_an_arm: bool) -> np.ndarray:
    """As `judgements`, from each episode's last step and its `judgement`. An arm is one that we recorded ourselves."""
    succeeded = last_steps[SUCCESS][:, 0]
    said = np.full(len(succeeded), None, object)
    if REWARD not in last_steps:
        said[~succeeded] = Outcome.UNJUDGED
    elif is_of_an_arm:
        # Only the failure key terminates its episode without a reward, and only a key rewards a demonstration.
        unrewarded = ~succeeded & (last_steps[REWARD][:, 0] == 0)
        said[unrewarded & last_steps[INTERVENTION][:, 0]] = Outcome.UNJUDGED
        said[unrewarded & last_steps[TERMINATED][:, 0]] = Outcome.FAILURE
    places = np.flatnonzero(given.astype(bool))
    for outcome in Outcome:
        said[places[given[places] == outcome.value]] = outcome
    return said


def _is_of_an_arm(folder: BufferFolder) -> bool:
    """Whether it is our own recording of one."""
    return "joint_limits" in folder.metadata


def _at_last_steps(snapshot: Snapshot, key: Key, numbers: np.ndarray) -> np.ndarray:
    return snapshot.columns[key].take(snapshot.table["stop"][numbers] - 1 - snapshot.ring_wrap)[:, 0]
