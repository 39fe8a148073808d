"""From a flag's name, a mask over the table or some numbers, to the episodes that are meant."""

import numbers
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lerobot_rl.errors import ConfigError, number_ranges, suggestion
from lerobot_rl.replay.filters import NAMED_FILTERS, AnyFilter, ByNumber
from lerobot_rl.replay.quality.flags import FLAGS

if TYPE_CHECKING:
    from lerobot_rl.replay.buffer import ExperienceReplay

SELECTIONS = (*FLAGS, "flagged", "unflagged")

Selection = str | Iterable[Any]


def select_episodes(replay: "ExperienceReplay", selection: Any, *, dropped: bool = False) -> list[int]:
    """The numbers of the episodes that `selection` names. A name is of the table's rows, with the `dropped` or without.

    Args:
        selection: One of `SELECTIONS`, or a list of them for any of those; a boolean Series, by its index; a boolean
            array, with an entry for each row of `table()` or of `table(dropped=True)`; some rows of the table; or one
            number or several, of which -1 is the latest.
    """
    if isinstance(selection, str):
        return _named(replay, [selection], dropped)
    if isinstance(selection, list | tuple | set) and selection and all(isinstance(each, str) for each in selection):
        return _named(replay, list(selection), dropped)
    if is_pandas(selection, "DataFrame"):
        selection = selection.index
    elif is_pandas(selection, "Series") and selection.dtype.kind in "iu":
        if selection.index.name == "episode":
            raise ConfigError(
                f"The column {selection.name!r} is no mask. Compare it with something, or give its index."
            )
    elif is_pandas(selection, "Series"):
        selection = selection.index[_mask(selection.fillna(False).tolist())]
    elif _is_mask(selection):
        mask = _mask(selection)
        selection = rows_for(replay, len(mask), "mask")[mask]
    return list(replay.store.checked_numbers(selection))


def filter_of(replay: "ExperienceReplay", where: Any) -> AnyFilter:
    """What a view is asked to keep. A selection from the table is made now, once."""
    if callable(where):
        return where
    if isinstance(where, str) and where in NAMED_FILTERS:
        return NAMED_FILTERS[where]
    if isinstance(where, str) and where not in SELECTIONS:
        hint = suggestion(where, [*NAMED_FILTERS, *SELECTIONS])
        raise ConfigError(f"There is no filter '{where}'. {hint} A task goes in task=.")
    if not isinstance(where, Iterable):
        raise ConfigError(f"A view takes a filter's name, a flag, a mask or a function of an episode, not {where!r}.")
    return ByNumber(np.array(select_episodes(replay, where), np.int64))


def is_pandas(value: object, kind: str) -> bool:
    """Whoever holds one has imported pandas, so no one else waits for that."""
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind))


def rows_for(replay: "ExperienceReplay", count: int, what: str) -> np.ndarray:
    """The episodes of the table that has `count` rows."""
    kept = np.asarray(replay.episode_numbers(), np.int64)
    if count == len(kept):
        return kept
    stored = replay.store.numbers
    dropped = [number for number, edit in replay.store.edits.items() if edit.dropped and number in stored]
    if count == len(kept) + len(dropped):
        return np.union1d(kept, dropped)
    raise ConfigError(
        f"This {what} has {count:,} entries, but the table has {len(kept):,} rows, for episodes "
        f"{number_ranges(kept.tolist()):.200}. A pandas Series goes by its index, whatever has changed since."
    )


def _named(replay: "ExperienceReplay", names: list[str], dropped: bool) -> list[int]:
    for name in names:
        if name not in SELECTIONS:
            hint = suggestion(name, SELECTIONS)
            raise ConfigError(f"Episodes are named by their numbers, a mask or a flag, not by {name!r:.80}. {hint}")
    wanted = set(FLAGS if "flagged" in names else names)
    flags = replay.table(dropped=dropped)["flags"]
    return [number for number, own in flags.items() if (not wanted.isdisjoint(own) if own else "unflagged" in names)]


def _is_mask(selection: Any) -> bool:
    if isinstance(selection, list | tuple):
        return bool(selection) and all(isinstance(each, bool | np.bool_) for each in selection)
    if isinstance(selection, numbers.Number) or not getattr(selection, "ndim", 0):
        return False
    return selection.dtype == torch.bool if isinstance(selection, torch.Tensor) else selection.dtype.kind == "b"


def _mask(values: Any) -> np.ndarray:
    mask = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if mask.ndim != 1 or (mask.dtype != bool and len(mask)):
        raise ConfigError(f"A mask has one bool for each episode, but this is {mask.dtype} {list(mask.shape)}.")
    return mask.astype(bool)
