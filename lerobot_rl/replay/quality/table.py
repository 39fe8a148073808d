"""The table of episodes, as a DataFrame. `inspect`, the review page and Jupyter all show this one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lerobot_rl.replay.outcomes import outcomes
from lerobot_rl.replay.quality.flags import BITS, FLAGS, MEASURES, NO_VERDICTS, reasons_in
from lerobot_rl.replay.quality.stored import TOTALS, Assessor, Extents, totals_of
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import REWARD, TERMINATED, Outcome
from lerobot_rl.store.episode_store import EpisodeStore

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


def table_of(storage: EpisodeStorage, *, dropped: bool = False, frames: bool = True) -> "pd.DataFrame":
    """A row for each episode that the storage selects. Flags are relative to all of the folder's, dropped or not."""
    folder = storage.folder
    with folder.lock:
        selected = storage.episode_numbers() if storage.filters else None
        folder.refresh()
        snapshot = folder.snapshot
    extents = Extents.of(snapshot)
    if not len(extents.numbers):
        return frame_of(extents.numbers, {}, NO_VERDICTS)
    verdicts = Assessor.of(folder).verdicts(folder, snapshot, extents, frames=frames)

    totals = {name: verdicts[name].copy() for name in TOTALS}
    edited = extents.is_edited
    for name, values in totals_of(snapshot, snapshot.labelled, extents.starts[edited], extents.stops[edited]).items():
        totals[name][edited] = values
    with folder.lock:
        if REWARD in storage.derived:
            totals["return"] = _derived_returns(storage, extents)
        said = outcomes(folder, extents.numbers, totals["successes"] > 0)
    facts = {
        "steps": extents.stops - extents.starts,
        "return": totals["return"],
        "outcome": said,
        "terminated": snapshot.labelled[TERMINATED].take(snapshot.slots(extents.stops - 1))[:, 0],
        "task": np.array([*snapshot.labels.tasks, None], object)[snapshot.labels.task_indices(extents.numbers)],
        "interventions": totals["interventions"],
        "dropped": extents.is_dropped,
        "edited": extents.is_edited,
    }
    in_source = EpisodeStore(folder.root, folder).source_numbers()
    if list(in_source) != list(in_source.values()):
        facts["source_episode"] = np.array([in_source[number] for number in extents.numbers.tolist()])
    non_finite = _non_finite_reasons(folder.metadata)
    table = frame_of(extents.numbers, facts, verdicts, non_finite)
    is_shown = ~extents.is_dropped if selected is None else np.isin(extents.numbers, selected)
    if not storage.has_own_filter:  # such an episode is never served, but must be seen until it is dropped
        is_shown |= np.isin(extents.numbers, list(non_finite)) & ~extents.is_dropped
    if dropped:
        is_shown |= extents.is_dropped
    return table if is_shown.all() else table[is_shown]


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


def _derived_returns(storage: EpisodeStorage, extents: Extents) -> np.ndarray:
    """NaN for a dropped episode, of which nothing is derived. The caller holds the folder's lock."""
    storage.refresh()
    snapshot, source = storage.reading
    returns = np.full(len(extents.numbers), np.nan)
    kept = ~extents.is_dropped
    rewards = {REWARD: source.columns[REWARD]}
    returns[kept] = totals_of(snapshot, rewards, extents.starts[kept], extents.stops[kept])["return"]
    return returns


def _non_finite_reasons(metadata: Mapping[str, Any]) -> dict[int, str]:
    """By stored number, for each episode in which an import replaced a NaN or an infinity."""
    return {entry["stored_as"]: entry["why"] for entry in metadata.get("non_finite", {}).values()}
