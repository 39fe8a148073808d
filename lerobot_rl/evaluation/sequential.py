"""An interval for a mean difference that holds however often one looks at it, and whenever one stops.

It is a confidence sequence by betting (Waudby-Smith and Ramdas, arXiv 2010.09686). For each candidate value `m`, a
gambler starts with 1 and bets that the next difference exceeds `m`. If the true mean is at most `m` no such game is
favourable, so by Ville's inequality the wealth ever reaches `1 / risk` with a probability of at most `risk`. A
candidate whose gambler gets there is ruled out for good. How the stakes are chosen affects only how soon that happens.
"""

import numpy as np
import numpy.typing as npt

_CANDIDATES = np.arange(-199, 200) / 200
_STAKES = np.array([0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95])  # the share of wealth that a difference of -1 loses
_PRIOR = np.array([0.005, 0.01, 0.02, 0.06, 0.3, 0.45, 0.12, 0.035])  # most on gaps that tens of trials can show


def confidence_sequence(differences: npt.ArrayLike, risk: float = 0.05) -> np.ndarray:
    """`[n + 1, 2]`: the interval before any of `n` differences from -1 to 1, and after each.

    With a probability of `1 - risk`, all of them hold the true mean strictly inside, or at an end of -1 or 1.
    """
    differences = np.asarray(differences, float)
    return np.stack([_lower_ends(differences, risk / 2), 0.0 - _lower_ends(-differences, risk / 2)], 1)


def _lower_ends(differences: np.ndarray, risk: float) -> np.ndarray:
    """Each gambler splits the wealth among the stakes, so that it follows whichever does best."""
    wealth = np.tile(_PRIOR, (len(_CANDIDATES), 1))
    exposure = _STAKES / (1 + _CANDIDATES[:, None])
    ruled_out = 0
    ends = [-1.0]
    for difference in differences:
        wealth[ruled_out:] *= 1 + exposure[ruled_out:] * (difference - _CANDIDATES[ruled_out:, None])
        ruled_out = np.logical_and.accumulate(wealth.sum(1) >= 1 / risk).sum()
        ends.append(_CANDIDATES[ruled_out - 1] if ruled_out else -1.0)
    return np.array(ends)
