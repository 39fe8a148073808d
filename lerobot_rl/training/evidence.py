"""What a policy's own episodes say about it, and how sure one can be that it beats another."""

import dataclasses
from collections.abc import Sequence

import numpy as np

_DRAWS = 4000


@dataclasses.dataclass
class Evidence:
    """The episodes that one unchanging policy played.

    Attributes:
        step: The learner's updates when that policy was made.
        name: What it is, in words.
        successes: For each episode, 1 if it succeeded with no intervention, else 0.
        returns: For each episode; None where an operator intervened.
    """

    step: int
    name: str
    successes: list[float] = dataclasses.field(default_factory=list)
    returns: list[float | None] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.successes)

    def add(self, success: float, episode_return: float | None) -> None:
        self.successes.append(success)
        self.returns.append(episode_return)

    def latest(self, count: int) -> "Evidence":
        return dataclasses.replace(self, successes=self.successes[-count:], returns=self.returns[-count:])

    def in_words(self, by_success: bool) -> str:
        if by_success:
            return f"{sum(self.successes):.0f} of {len(self)}"
        unaided = [each for each in self.returns if each is not None]
        return f"a mean return of {np.mean(unaided):.4g} in {len(unaided)}" if unaided else "no return"


def chance_better(one: Evidence, other: Evidence, by_success: bool) -> float:
    """The posterior probability that the first policy's mean score is the higher.

    It is the Bayesian bootstrap (Rubin 1981), with a lowest and a highest score added to each policy's own. For
    successes that is exactly the Beta posterior of a uniform prior. An aided episode has the lowest return.
    """
    if by_success:
        lowest, highest = 0.0, 1.0
        scores: list[Sequence[float]] = [one.successes, other.successes]
    else:
        seen = [each for each in one.returns + other.returns if each is not None] or [0.0]
        lowest, highest = min(seen), max(seen)
        scores = [[lowest if each is None else each for each in policy.returns] for policy in (one, other)]
    if lowest == highest:
        return 0.5
    random = np.random.default_rng(0)  # so that the same episodes always give the same verdict
    ours, theirs = (_posterior_means([lowest, highest, *each], random) for each in scores)
    return float(np.mean(ours > theirs))


def _posterior_means(scores: Sequence[float], random: np.random.Generator) -> np.ndarray:
    values, counts = np.unique(scores, return_counts=True)
    return random.dirichlet(counts, _DRAWS) @ values
