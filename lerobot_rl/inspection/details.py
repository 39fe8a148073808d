"""What the page shows of one episode. Its trimmed steps are shown too, so that they can come back."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.errors import ConsoleError
from lerobot_rl.inspection import pictures
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import recorded_data_spec
from lerobot_rl.spec.data_spec import DataSpec, units_in_words
from lerobot_rl.spec.episode import FRAME_ID, INTERVENTION, SUCCESS, Columns, Key, is_observation, key_name
from lerobot_rl.store.episode_store import EpisodeStore

_FRAMES_AT_ONCE = 32
_MOST_LINES = 72  # of a column
_MOST_VALUES = 1 << 20  # of a column; beyond that, only every so many steps are plotted


def details_of(replay: ExperienceReplay, number: int) -> dict[str, Any]:
    """Steps go by their `frame_id`, and `first` is that of the first one that is stored."""
    store = replay.store
    data_spec = recorded_data_spec(replay)
    record = _read(store, number, [key for key, field in store.schema.items() if len(field.shape) <= 1])
    first = int(record[FRAME_ID][0])
    length = len(record[FRAME_ID])
    kept = store.labels(number).keep or range(first + length)
    edit = store.edits.get(number)
    steps = edit.applied(record, first) if edit else record
    return {
        "fps": data_spec.fps,
        "playback_fps": data_spec.fps or pictures.DEFAULT_FPS,
        "first": first,
        "length": length,
        "keep": [max(kept.start, first), max(kept.stop, first)],
        "note": _lost_success(first + np.flatnonzero(steps[SUCCESS]), kept),
        "cameras": [key[-1] for key in _cameras(store)],
        "interventions": [[first + start, first + stop] for start, stop in pictures.stretches(steps[INTERVENTION])],
        "plots": [plot_of(key_name(key), steps[key], data_spec) for key in pictures.plottable(steps)],
    }


def plot_of(name: str, column: np.ndarray, data_spec: DataSpec) -> dict[str, Any]:
    """With the values themselves, so that the page can read off any step's."""
    values = column.reshape(len(column), -1)[:, :_MOST_LINES]
    stride = -(-values.size // _MOST_VALUES)
    return {
        "name": f"{name}, in {units_in_words(data_spec.units[name])}" if name in data_spec.units else name,
        "names": data_spec.names.get(name, []),
        "dimensions": column[0].size,
        "stride": stride,
        "lines": [packed(line) for line in values[::stride].T],
    }


def packed(values: np.ndarray) -> str:
    """As float32 in base64, which is quicker than JSON's numbers on both sides, and can hold NaN."""
    with np.errstate(over="ignore"):
        return base64.b64encode(values.astype("<f4").tobytes()).decode()


def write_film(replay: ExperienceReplay, number: int, path: Path, height: int) -> None:
    """Of all that was recorded, so that no edit outdates it."""
    if not _cameras(replay.store):
        raise ConsoleError("These episodes have no cameras.")
    fps = recorded_data_spec(replay).fps or pictures.DEFAULT_FPS
    pictures.write_film(path, _moments(replay.store, number), fps, height)


def _lost_success(successes: np.ndarray, kept: range) -> str | None:
    if not len(successes) or ((successes >= kept.start) & (successes < kept.stop)).any():
        return None
    return f"The trim cuts off this episode's success, at step {successes[0]}. Press Success to mark its new end."


def _cameras(store: EpisodeStore) -> list[Key]:
    return sorted(key for key, field in store.schema.items() if is_observation(key) and field.is_image)


def _moments(store: EpisodeStore, number: int) -> Iterator[tuple[np.ndarray, ...]]:
    cameras = _cameras(store)
    length = len(_read(store, number, [FRAME_ID])[FRAME_ID])
    for start in range(0, length, _FRAMES_AT_ONCE):
        piece = _read(store, number, cameras, slice(start, start + _FRAMES_AT_ONCE))
        yield from zip(*(piece[key] for key in cameras), strict=True)
    last = _read(store, number, cameras, slice(-1, None))
    yield from zip(*(last[("next", *key)] for key in cameras), strict=True)


def _read(store: EpisodeStore, number: int, keys: list[Key], steps: slice = slice(None)) -> Columns:
    record = store.read_episode(number, keys, steps=steps, edited=False)
    if record is None:
        raise ConsoleError(f"Episode {number} has just been evicted.")
    return record
