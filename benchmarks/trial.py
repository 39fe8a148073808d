"""How often a trial's report calls a false winner, and how many starts it needs for a true one.

python benchmarks/trial.py

Outcomes are drawn at random, and the operator looks after every start and stops at the first winner.
"""

import itertools
import math

import numpy as np

from lerobot_rl.evaluation.sequential import confidence_sequence
from lerobot_rl.evaluation.standings import RISK, Standings
from lerobot_rl.evaluation.trials import MARKS

TRIALS = 1000


def starts_to_a_call(outcomes: np.ndarray) -> float:
    """Until any policy is called better than any other, in `[policies, starts]` outcomes. The report must agree."""
    pairs = list(itertools.combinations(outcomes, 2))
    looks = np.array([confidence_sequence(first * 1.0 - second, RISK / len(pairs)) for first, second in pairs])
    called = ((looks[..., 0] >= 0) | (looks[..., 1] <= 0)).any(0)
    if not called.any():
        return math.inf
    starts = int(called.argmax())
    report = Standings({str(name): list(map(row, each[:starts])) for name, each in enumerate(outcomes)})
    assert any(pair["better"] for pair in report["differences"])
    return starts


def row(success: bool) -> dict:
    outcome = "success" if success else "failure"
    return dict.fromkeys(MARKS, False) | {"outcome": outcome, "success": bool(success), "sum_reward": float(success)}


def simulate(rates: tuple[float, ...], starts: int) -> np.ndarray:
    random = np.random.default_rng(0)
    drawn = (random.random((len(rates), starts)) < np.array(rates)[:, None] for _ in range(TRIALS))
    return np.array(list(map(starts_to_a_call, drawn)))


def main() -> None:
    for rates, starts in (((0.5, 0.5), 200), ((0.85, 0.85), 200), ((0.5, 0.5, 0.5), 50)):
        share = np.isfinite(simulate(rates, starts)).mean()
        print(f"{rates}, up to {starts} starts: a false call in {share:.1%} of {TRIALS} trials", flush=True)
    for rates, starts in (((0.85, 0.6), 250), ((0.9, 0.3), 50)):
        needed = simulate(rates, starts)
        half, most = np.quantile(needed, [0.5, 0.8], method="higher")
        print(
            f"{rates}: a winner within {half:.0f} starts in half of the trials, {most:.0f} in 80%, and "
            f"{needed.clip(max=starts).mean():.1f} on average; {np.isinf(needed).sum()} had none by {starts}",
            flush=True,
        )


if __name__ == "__main__":
    main()
