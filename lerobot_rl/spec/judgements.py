"""Outcomes that a merge or a selection would change, since they depend on whether the dataset has any success."""

from collections.abc import Mapping

import numpy as np

from lerobot_rl.spec.episode import DONE, JUDGEMENT, PER_EPISODE, Columns, Outcome
from lerobot_rl.spec.metadata import Value

AS_IN_SOURCE = {Outcome.FAILURE: "failure in its source", Outcome.UNJUDGED: "unjudged in its source"}
"""As a `judgement`, each keeps an episode's outcome. No person said so, and so training leaves nothing out for it."""


def own_values(values: Mapping[str, Value]) -> dict[str, Value]:
    """An episode's, as its source has them."""
    is_added = isinstance(values.get(JUDGEMENT), str) and values[JUDGEMENT] in AS_IN_SOURCE.values()
    return {name: value for name, value in values.items() if not (is_added and name == JUDGEMENT)}


def given_judgements(steps: Columns, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """The text of the per-episode value `judgement` at these rows, or None."""
    column = steps.get((PER_EPISODE, JUDGEMENT))
    if column is None or column.dtype.kind not in "OU" or column.ndim > 1:
        return np.full(len(steps[DONE][rows]), None, object)
    return column[rows].astype(object)


def as_in_source(steps: Columns, outcome: Outcome) -> Columns:
    """Those of the episodes that have no judgement get one that keeps this outcome."""
    if (PER_EPISODE, JUDGEMENT) in steps and steps[PER_EPISODE, JUDGEMENT].dtype.kind not in "OU":
        return steps  # a value of the user's own has that name
    given = given_judgements(steps)
    given[~given.astype(bool)] = AS_IN_SOURCE[outcome]
    return steps | {(PER_EPISODE, JUDGEMENT): given}
