"""How policies compare, start by start: each one's rate, each pair's difference with its interval, and any winner."""

import collections
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_rl.evaluation.sequential import confidence_sequence
from lerobot_rl.evaluation.trials import AIDED, Trial, reason_left_out
from lerobot_rl.inspection.summary import rounded
from lerobot_rl.spec.episode import Outcome

RISK = 0.05  # that any of a report's intervals misses its true difference, at any look

SUCCESS, RETURN = "success", "return"


class Standings(dict[str, Any]):
    """`print` gives the report.

    Keys:
        policies: By name, its `successes` of the `counted` trials, `pc_success`, how many were `aided`, why others were
            `left_out`, its `avg_sum_reward`, and a row for each of its `episodes`.
        differences: For each pair, the `first` less the `second` over the `starts` that count for both: the
            `difference` and its `interval` in percentage points, and which is `better`, or None.
        winner: The policy that is better than every other, or None.
        measure: "success"; or "return" where nothing was judged. Then a difference is the share of starts at which the
            first had the higher return, less the share at which the second had.
        starts, matched: How many each policy was played from, and whether they were the same for all.
        notes: How they were scored, where that is not the default or not the same for all.
    """

    def __init__(
        self, trials: Mapping[str, Sequence[Trial]], *, matched: bool = True, notes: Sequence[str] = ()
    ) -> None:
        """`trials` has each policy's rows, in which the same position is the same start."""
        rows = [row for each in trials.values() for row in each]
        is_judged = any(row["outcome"] != Outcome.UNJUDGED for row in rows)
        measure = RETURN if not is_judged and any(row["sum_reward"] for row in rows) else SUCCESS
        values = {name: [_value(row, measure) for row in each] for name, each in trials.items()}
        pairs = list(itertools.combinations(trials, 2))
        differences = [_difference(pair, values, RISK / len(pairs)) for pair in pairs]
        wins = collections.Counter(each["better"] for each in differences)
        super().__init__(
            winner=next((name for name in trials if wins[name] == len(trials) - 1), None),
            measure=measure,
            starts=min(map(len, trials.values())),
            matched=matched,
            notes=list(notes),
            differences=differences,
            policies={name: _tally(each, measure) for name, each in trials.items()},
        )

    def __str__(self) -> str:
        width = max(map(len, self["policies"]))
        lines = [f"{name:<{width}}  {self._score(each)}" for name, each in self["policies"].items()]
        lines += self["notes"]
        lines.append("")
        lines += map(self._gap, self["differences"])
        holds = "The interval holds" if len(self["differences"]) == 1 else "The intervals hold together"
        lines.append(f"{holds} with {1 - RISK:.0%} confidence, whenever one stops.")
        if self["winner"] is None:
            lines.append("No winner: these trials do not show that one is best, nor that they are equal.")
        else:
            lines.append(f"Winner: {self['winner']}")
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _score(self, policy: dict[str, Any]) -> str:
        if not policy["counted"]:
            parts = ["no trial counts"]
        elif self["measure"] == SUCCESS:
            parts = [f"{policy['pc_success']:.0f}% success ({policy['successes']} of {policy['counted']})"]
        else:
            parts = [f"return {rounded(policy['avg_sum_reward'])} on average, over {policy['counted']}"]
        if policy["aided"]:
            parts.append(f"{policy['aided']} aided, which count against it")
        if policy["left_out"]:
            reasons = (f"{count} {reason.replace('_', ' ')}" for reason, count in policy["left_out"].items())
            parts.append(f"not counted: {', '.join(reasons)}")
        return "; ".join(parts)

    def _gap(self, pair: dict[str, Any]) -> str:
        names = f"{pair['first']} - {pair['second']}"
        if not pair["starts"]:
            return f"{names}: no start counts for both"
        low, high = pair["interval"]
        unit = "points" if self["measure"] == SUCCESS else "points in the share of starts with the higher return"
        starts = f"{pair['starts']} {'matched' if self['matched'] else 'unmatched'} start{'s' * (pair['starts'] > 1)}"
        return f"{names}: {pair['difference']:+.1f} {unit} (from {low:+.1f} to {high:+.1f}), over {starts}"


def _value(trial: Trial, measure: str) -> float | None:
    """What is compared of a trial, or None if it does not count.

    An aided trial loses to any unaided success. To leave it out would favour the policy that is rescued most.
    """
    if trial.get("dropped"):
        return None
    if trial[AIDED]:
        return 0.0 if measure == SUCCESS else -math.inf
    reason = reason_left_out(trial)
    if measure == RETURN:
        return trial["sum_reward"] if reason == Outcome.UNJUDGED else None
    return None if reason else float(trial["success"])


def _tally(trials: Sequence[Trial], measure: str) -> dict[str, Any]:
    counted = [trial for trial in trials if _value(trial, measure) is not None]
    others = [trial for trial in trials if _value(trial, measure) is None]
    successes = sum(trial["success"] for trial in counted)
    reasons = collections.Counter("dropped" if trial.get("dropped") else reason_left_out(trial) for trial in others)
    return {
        "successes": successes,
        "counted": len(counted),
        "pc_success": 100 * successes / len(counted) if counted and measure == SUCCESS else None,
        "aided": sum(trial[AIDED] for trial in counted),
        "left_out": dict(reasons),
        "avg_sum_reward": statistics.fmean([trial["sum_reward"] for trial in counted if not trial[AIDED]] or [0]),
        "episodes": list(trials),
    }


def _difference(pair: tuple[str, str], values: Mapping[str, list[float | None]], risk: float) -> dict[str, Any]:
    first, second = pair
    both = zip(values[first], values[second], strict=False)
    signs = [(ours > theirs) - (ours < theirs) for ours, theirs in both if ours is not None and theirs is not None]
    mean = float(np.mean(signs or [0]))
    low, high = confidence_sequence(signs, risk)[-1].tolist()
    # What is ruled out stays so, even if later trials go the other way. Widening the interval to the mean is safe.
    better = None
    if low >= 0 and mean > 0:
        better = first
    elif high <= 0 and mean < 0:
        better = second
    return {
        "first": first,
        "second": second,
        "starts": len(signs),
        "difference": 100 * mean,
        "interval": [round(100 * min(low, mean), 6), round(100 * max(high, mean), 6)],
        "better": better,
    }
