"""The table of episodes, as a DataFrame. `inspect`, the review page and Jupyter all show this one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lerobot_rl.replay.outcomes import outcomes
from lerobot_rl.replay.quality.dataframe import frame_of
from lerobot_rl.replay.quality.flags import NO_VERDICTS
from lerobot_rl.replay.quality.stored import TOTALS, Assessor, Extents, totals_of
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import REWARD, TERMINATED
from lerobot_rl.store.episode_store import EpisodeStore

if TYPE_CHECKING:
    import pandas as pd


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
