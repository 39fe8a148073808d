"""Facts and verdicts as a DataFrame. This imports no TorchRL, which would add two seconds to `inspect`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lerobot_rl.replay.quality.flags import BITS, FLAGS, MEASURES, reasons_in
from lerobot_rl.spec.episode import Outcome

if TYPE_CHECKING:
    import pandas as pd


class _Flags(list):
    """Rows share these: a new list for each would set off a garbage collection that takes longer than a table does."""

    def _refuse(self, *arguments: Any, **options: Any) -> Any:
        raise TypeError("Rows with the same flags share one list, so it cannot be changed. Change a list() of it.")

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _Flags, (list(self),)


_FLAGS_OF_BITS = np.fromiter((_Flags(flag for flag in FLAGS if bits & BITS[flag]) for bits in range(256)), object)


def frame_of(
    numbers: np.ndarray,
    facts: Mapping[str, np.ndarray],
    verdicts: Mapping[str, np.ndarray],
    outliers: Mapping[int, str] | None = None,
) -> "pd.DataFrame":
    """`facts` are the columns that come before the measures. `outliers` says why some more episodes are such."""
    import pandas as pd  # which takes a quarter of a second

    columns: dict[str, Any] = {name: np.asarray(facts.get(name, ()), kind) for name, kind in _FACTS.items()}
    columns["outcome"] = np.select([columns["outcome"] == each for each in Outcome], _OUTCOMES, "")
    columns |= dict(zip(MEASURES, verdicts["measures"].T.astype(np.float64), strict=True))
    if "source_episode" in facts:
        columns["source_episode"] = facts["source_episode"]
    bits = verdicts["bits"].copy()
    why = np.full(len(numbers), "", object)
    why[bits > 0] = reasons_in(verdicts)

    def add(place: int, flag: str, reason: str) -> None:
        bits[place] |= BITS[flag]
        why[place] = f"{why[place]}; {flag}: {reason}".removeprefix("; ")

    originals = _kept_originals(verdicts["originals"], columns["dropped"])
    for place in np.flatnonzero(originals < np.arange(len(numbers))).tolist():
        original = f"episode {numbers[originals[place]]}"
        if "source_episode" in facts:
            original = f"the source's episode {facts['source_episode'][originals[place]]}"
        add(place, "duplicate", f"it repeats {original}")
    for place in np.flatnonzero(np.isin(numbers, list(outliers or ()))).tolist():
        add(place, "outlier", (outliers or {})[numbers[place]])
    columns["flags"] = _FLAGS_OF_BITS[bits]
    columns["why"] = why
    index = pd.Index(numbers, name="episode")
    series = {name: pd.Series(column, index, column.dtype, copy=False) for name, column in columns.items()}
    return pd.DataFrame(series, copy=False)


_FACTS = {
    "steps": np.int64,
    "return": np.float64,
    "outcome": object,
    "terminated": bool,
    "task": object,
    "interventions": np.int64,
    "dropped": bool,
    "edited": bool,
}
_OUTCOMES = [np.array(each.value, object) for each in Outcome]


def _kept_originals(originals: np.ndarray, is_dropped: np.ndarray) -> np.ndarray:
    """Of equal episodes, the first that is not dropped is the original. So dropping the flagged ones leaves one."""
    first_kept = np.full(len(originals), len(originals))
    np.minimum.at(first_kept, originals[~is_dropped], np.flatnonzero(~is_dropped))
    return np.where(first_kept[originals] < len(originals), first_kept[originals], originals)
