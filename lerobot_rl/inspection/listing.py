"""The table of episodes and the history of edits, as the page takes them.

On the page, episodes go by their source's numbers, as in `inspect` and `edit`. A cache's differ where those have gaps.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from lerobot_rl.errors import number_ranges
from lerobot_rl.inspection.details import packed
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.quality.flags import MEASURES
from lerobot_rl.store.episode_store import HistoryEntry

_MOST_EDITS = 100  # that the history lists
_MOST_NAMED = 6  # more episodes than this are only counted


def shown_table(replay: ExperienceReplay, *, frames: bool = True) -> pd.DataFrame:
    """`replay.table` with the dropped episodes, by the source's numbers, and with each episode's flags as one text."""
    in_source = replay.store.source_numbers()
    table = replay.table(dropped=True, frames=frames)
    numbers = [in_source.get(number, number) for number in table.index.tolist()]
    flags = np.array(list(map(" ".join, table["flags"].tolist())), object)
    return table.assign(flags=flags).set_axis(pd.Index(numbers, np.int64))


def table_json(table: pd.DataFrame, known: pd.DataFrame | None = None) -> dict[str, Any]:
    """Column by column. With the table that the page has already, only the rows that differ from that."""
    rows = table if known is None else table[_differs(table, known)]
    columns: dict[str, Any] = {name: rows[name].tolist() for name in ("steps", "interventions")}
    columns |= {name: rows[name].astype(int).tolist() for name in ("dropped", "edited", "terminated")}
    columns |= {name: packed(rows[name].to_numpy()) for name in ("return", *MEASURES)}
    columns |= {name: _coded(rows[name]) for name in ("outcome", "task", "why", "flags")}
    columns["flags"]["values"] = [flags.split() for flags in columns["flags"]["values"]]
    return {
        "is_whole": known is None,
        "numbers": rows.index.tolist(),
        "gone": [] if known is None else known.index.difference(table.index).tolist(),
        "columns": columns,
        "measures": [name for name in MEASURES if table[name].notna().any()],
    }


def _differs(table: pd.DataFrame, known: pd.DataFrame) -> np.ndarray:
    places = known.index.get_indexer(table.index)
    differs = places < 0
    for name in table.columns if len(known) else ():
        now = table[name].to_numpy()
        before = known[name].to_numpy()[places]
        differs |= (now != before) & ~(pd.isna(now) & pd.isna(before))
    return differs


def _coded(column: pd.Series) -> dict[str, Any]:
    """Each text once. A task's id is sent as text, since a browser would round a large number."""
    codes, values = pd.factorize(column.to_numpy())
    return {"values": ["", *map(str, values)], "codes": (codes + 1).tolist()}  # a missing one's code is -1


def history_json(replay: ExperienceReplay) -> dict[str, Any]:
    """The latest edits, and those that Undo and Redo would act on. `stamp` changes whenever any of that does."""
    history = replay.store.history()
    in_source = replay.store.source_numbers()

    def entry(edit: HistoryEntry) -> dict[str, Any]:
        return {
            "description": f"{edit.description[:1].upper()}{edit.description[1:]:.200}",
            "episodes": episodes_in_words(edit.episodes, in_source),
            "first": in_source.get(edit.episodes[0]) if edit.episodes else None,
            "time": edit.time.timestamp() if edit.time else None,
            "in_force": edit.in_force,
        }

    in_force = [edit for edit in history if edit.in_force]
    undone = [edit for edit in history if not edit.in_force]
    listed = {
        "edits": list(map(entry, history[-_MOST_EDITS:])),
        "earlier": max(len(history) - _MOST_EDITS, 0),
        "undo": entry(in_force[-1]) if in_force else None,
        "redo": entry(undone[0]) if undone else None,
    }
    return listed | {"stamp": xxhash.xxh3_64_hexdigest(json.dumps(listed).encode())}


def episodes_in_words(numbers: Sequence[int], in_source: Mapping[int, int]) -> str:
    if len(numbers) > _MOST_NAMED:
        return f"{len(numbers):,} episodes"
    named = number_ranges(in_source.get(number, number) for number in numbers)
    return f"episode{'s' * (len(numbers) > 1)} {named}"
