"""One episode of an evaluation as a row, and what the rows add up to."""

import collections
import html
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase

from lerobot_rl.collect.observer import SOLVED_AT_RESET, STOPPED
from lerobot_rl.collect.rollout import late_steps
from lerobot_rl.evaluation.intervals import wilson_interval
from lerobot_rl.evaluation.protocol import LAST, EvalProtocol, normalized_score
from lerobot_rl.inspection import notebook
from lerobot_rl.spec.episode import INTERVENTION, JUDGEMENT, PER_EPISODE, REWARD, SUCCESS, TERMINATED, Outcome

Trial = dict[str, Any]

AIDED = "aided"  # an operator drove some step
MARKS = (STOPPED, AIDED, SOLVED_AT_RESET)
"""Each keeps a trial out of the success rate."""

ENDED_AT_SUCCESS = "ended_at_success"
"""Under `success_at="last"`: the env ended it at its first success, so the policy had nothing to hold."""


class Scores(dict[str, Any]):
    """A dict that Jupyter shows with its videos."""

    @property
    def has_success(self) -> bool:
        """Whether any trial counts as an unaided success or failure. If not, `pc_success` is 0 and means nothing."""
        return self["counted"] > 0

    @property
    def notes(self) -> list[str]:
        return protocol_notes(self, self["episodes"])

    def _repr_html_(self) -> str:
        notes = self.notes
        if "normalized_score" in self:
            notes.insert(0, f"The normalised score is {self['normalized_score']:.1f}.")
        return notebook.scores_html(self, self.has_success) + "".join(f"<p>{html.escape(note)}</p>" for note in notes)


def protocol_notes(protocol: Mapping[str, Any], trials: Sequence[Trial]) -> list[str]:
    """What a report must say of a protocol that is not the default."""
    notes = ["Actions were sampled."] if protocol.get("stochastic") else []
    if protocol.get("success_at") == LAST:
        notes.append("Success is that of an episode's last step.")
    if ended := sum(trial.get(ENDED_AT_SUCCESS, False) for trial in trials):
        notes.append(f"The env ended {ended} of the episodes at their first success, so those had nothing to hold.")
    return notes


def trial_of(episode: TensorDictBase, marks: set[str], success_at: str, *, env_tells_success: bool) -> Trial:
    """A person's judgement is the outcome under any `success_at`."""
    rewards = episode[REWARD].double()
    trial: Trial = {"steps": len(episode), "sum_reward": rewards.sum().item(), "max_reward": rewards.max().item()}
    trial |= {mark: mark in marks for mark in MARKS} | {AIDED: bool(episode[INTERVENTION].any())}
    judgement = episode.get_non_tensor((PER_EPISODE, JUDGEMENT), None)
    success = episode[SUCCESS].reshape(-1)
    if success_at == LAST:
        ends_at_first = success[-1] and not success[:-1].any() and episode[TERMINATED][-1].any()
        trial[ENDED_AT_SUCCESS] = judgement is None and bool(ends_at_first)
        success = success[-1:]
    if judgement is not None:
        outcome = Outcome(judgement)
    elif success.any():
        outcome = Outcome.SUCCESS
    else:
        outcome = Outcome.FAILURE if env_tells_success and STOPPED not in marks else Outcome.UNJUDGED
    if (late := late_steps(episode)) is not None:
        trial["late_steps"] = late
    return with_outcome(trial, outcome)


def with_outcome(trial: Trial, outcome: Outcome) -> Trial:
    """`success` is true only of a success that counts."""
    judged = trial | {"outcome": outcome.value}
    return judged | {"success": outcome is Outcome.SUCCESS and not reason_left_out(judged)}


def failed_unless_judged(trial: Trial) -> Trial:
    """For a simulator that has turned out to report success, so that an episode without any is a failure."""
    is_open = trial["outcome"] == Outcome.UNJUDGED and not trial[STOPPED]
    return with_outcome(trial, Outcome.FAILURE) if is_open else trial


def corrected(trial: Trial, success: bool) -> Trial:
    """As a person has judged it afterwards. Its return follows if that was only an outcome's 0 or 1."""
    if trial["sum_reward"] == trial["max_reward"] == float(trial["outcome"] == Outcome.SUCCESS):
        trial = trial | {"sum_reward": float(success), "max_reward": float(success)}
    return with_outcome(trial, Outcome.SUCCESS if success else Outcome.FAILURE)


def reason_left_out(trial: Trial) -> str | None:
    """Why a trial counts as no unaided success or failure, if it does not."""
    reasons = [mark for mark in MARKS if trial[mark]]
    if reasons:
        return reasons[0]
    return Outcome.UNJUDGED.value if trial["outcome"] == Outcome.UNJUDGED else None


def summarise(trials: list[Trial], seconds: float, protocol: EvalProtocol) -> Scores:
    """What `eval_policy` returns."""
    reasons = collections.Counter(map(reason_left_out, trials))
    counted = reasons.pop(None, 0)
    successes = sum(trial["success"] for trial in trials)
    whole = [trial for trial in trials if _has_own_return(trial, counted > 0)]
    scores = Scores(
        {
            "avg_sum_reward": statistics.fmean([trial["sum_reward"] for trial in whole] or [0]),
            "avg_max_reward": statistics.fmean([trial["max_reward"] for trial in whole] or [0]),
            "pc_success": 100 * successes / max(counted, 1),
            "pc_success_ci": wilson_interval(successes, counted) if counted else [0.0, 100.0],
            "counted": counted,
            "left_out": dict(reasons),
            "eval_s": seconds,
            "eval_ep_s": seconds / len(trials),
            **protocol.as_dict(),
        }
    )
    if protocol.success_at == LAST:
        scores[ENDED_AT_SUCCESS] = sum(trial[ENDED_AT_SUCCESS] for trial in trials)
    if protocol.reference_returns and whole:
        scores["normalized_score"] = normalized_score(scores["avg_sum_reward"], protocol.reference_returns)
    scores["episodes"] = trials
    return scores


def _has_own_return(trial: Trial, others_are_judged: bool) -> bool:
    """Where outcomes are the reward, an unjudged trial's return of 0 says nothing."""
    lacks_outcome_key = others_are_judged and trial["outcome"] == Outcome.UNJUDGED and not trial["sum_reward"]
    return not (trial[STOPPED] or trial[AIDED] or lacks_outcome_key)
