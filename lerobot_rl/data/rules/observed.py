"""Which of a recording's columns make up the observation, and what they are called."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import (
    Array,
    FileColumn,
    OneOfEach,
    Recording,
    SideBySide,
    is_text,
    shape_of,
)
from lerobot_rl.data.rules.keys import camera_name, clash, is_dropped_by_name, is_info, role_of, wants_camera
from lerobot_rl.data.rules.pictures import Pictures
from lerobot_rl.errors import DatasetError, suggestion
from lerobot_rl.spec.names import natural_order
from lerobot_rl.spec.observations import Named, is_rgb, named_as, observation_name

Names = dict[tuple[str, ...], str]
"""The file's keys that have one role, by their path."""

_NO_OPTIONS = ImportOptions()
_TUPLE_PART = re.compile(r"_index_\d+")  # Minari's, in HDF5


class Observed(NamedTuple):
    now: dict[str, FileColumn]
    later: dict[str, FileColumn]
    stacked: int  # how many frames each step held, of which only the newest is kept


def find_observations(
    recording: Recording, found: dict[str, Names], options: ImportOptions, pictures: Pictures
) -> Observed:
    """The keys that most plainly name an observation, and any beside them that fit. Empty if there are none."""
    # Beside the file's own `obs`, only frames are taken: robomimic's `states` is the simulator's.
    has_own = any(role_of(name, _NO_OPTIONS)[0] == "now" for name in found.get("now", {}).values())
    now: dict[str, FileColumn] = {}
    later: dict[str, FileColumn] = {}
    stacked = 1
    for kind in (kind for kind in ("", "loose ", "last ", "other ") if f"{kind}now" in found):
        if kind == "last " and now:
            continue
        sides = [found.get(kind + side, {}) for side in ("now", "next")]
        if kind == "other " or (kind and has_own):
            sides = [{p: n for p, n in side.items() if _is_footage(p, recording.columns[n])} for side in sides]
        (more, depth), (next_keys, _) = (_sources(recording, side, pictures) for side in sides)
        stacked = max(stacked, depth)
        if not now:
            now, later = more, next_keys
            continue
        rows = next(iter(now.values())).values.shape[0]
        for key, source in more.items():
            if key not in now and source.values.shape[0] == rows and (key in next_keys or not later):
                now[key] = source
                later |= {key: next_keys[key]} if later else {}
    if now and "goal now" in found:
        _add_goals(now, later, recording, found, pictures)
    unwanted = _unwanted_cameras(now, recording, options) | {key for key in now if is_dropped_by_name(key, options)}
    if (now or recording.unread) and not now.keys() - unwanted:
        raise DatasetError("nothing is left of its observation.")
    now, later = ({key: source for key, source in side.items() if key not in unwanted} for side in (now, later))
    return Observed(now, later, stacked)


def observation_names(recording: Recording) -> Iterator[str]:
    """What each column that may be an observation would be called."""
    for name, column in recording.columns.items():
        role, path = role_of(name, _NO_OPTIONS)
        if role.endswith("now") and column is not None:
            yield observation_name(path, shape_of(column)[1:], is_picture=True)
            yield observation_name(path, shape_of(column)[1:], is_picture=False)


def _add_goals(
    now: dict[str, FileColumn],
    later: dict[str, FileColumn],
    recording: Recording,
    found: dict[str, Names],
    pictures: Pictures,
) -> None:
    """A goal env's steps, saved flat. A desired goal holds through a step, so it needs no next value of its own."""
    rows = next(iter(now.values())).values.shape[0]
    for path, name in found["goal now"].items():
        column, is_desired = recording.columns[name], path[0] != "achieved_goal"
        try:
            source = FileColumn.of(name, column)
        except DatasetError:  # a sentence or a setting, which is listed as left out
            continue
        if source.values.shape[0] != rows:
            if not (is_desired and (spread := _for_each_row(source.values, rows, recording)) is not None):
                continue
            source.values = spread
        key = observation_name(path, source.values.shape[1:], is_picture=pictures.mark(source, path, recording))
        next_name = found.get("goal next", {}).get(path)
        if key in now or (later and not (next_name or is_desired)):
            continue
        now[key] = source
        if later:
            later[key] = _sources(recording, {path: next_name}, pictures)[0][key] if next_name else source


def _for_each_row(goals: Array, rows: int, recording: Recording) -> np.ndarray | None:
    """From one goal for a whole episode, or one for each step where the observations have a row more."""
    if len(goals.shape) > 2 or not goals.shape[0] or (recording.stops is not None and len(goals.shape) == 1):
        return None
    values = np.asarray(goals[:])
    stops = np.array([len(values)]) if recording.stops is None else recording.stops
    if values.ndim == 1:
        return np.broadcast_to(values, (rows, len(values))) if recording.whole else None
    return np.insert(values, stops, values[stops - 1], axis=0) if len(values) + len(stops) == rows else None


def _is_footage(path: tuple[str, ...], column: Any) -> bool:
    """Whether a key outside the observation holds a camera's frames, rather than, say, 3D keypoints."""
    if not is_rgb(shape_of(column)[1:]) or is_info(path):
        return False
    steps = column if isinstance(column, list) else [column]
    named = named_as(path) is Named.PICTURE or (named_as(path) is Named.VIEWPOINT and "cam" in "_".join(path))
    return all(step is not None for step in steps) and (named or getattr(steps[0], "dtype", None) == np.uint8)


def _sources(recording: Recording, names: Names, pictures: Pictures) -> tuple[dict[str, FileColumn], int]:
    """The columns under our names, and the depth of the frame stacks that were among them."""
    columns = {path: (name, recording.columns[name]) for path, name in names.items()}
    # Text, such as a language instruction, is left out.
    found = {
        path: FileColumn.of(name, column) for path, (name, column) in columns.items() if not (path and is_text(column))
    }
    found = _with_tuples_joined(found)
    depth = max((source.values.shape[1] for source in found.values() if _is_stack(source, recording)), default=1)
    sources: dict[str, FileColumn] = {}
    for path, source in found.items():
        step = source.values.shape[1:]
        if depth > 1 and len(step) > 1 and step[0] == depth and not is_rgb(step):  # SERL stacks the state too
            source.values = OneOfEach(source.values, -1)
        key = observation_name(path, source.values.shape[1:], is_picture=pictures.mark(source, path, recording))
        if sources.setdefault(key, source) is not source:
            raise clash(sources[key].name, source.name)
    return sources, depth


def _with_tuples_joined(found: dict[tuple[str, ...], FileColumn]) -> dict[tuple[str, ...], FileColumn]:
    """The numbers in a Tuple space make one vector, as they do in an env."""
    tuples: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for path in found:
        if path and _TUPLE_PART.fullmatch(path[-1]):
            tuples.setdefault(path[:-1], []).append(path)
    for parent, paths in tuples.items():
        parts = [found[path] for path in sorted(paths, key=natural_order)]
        if any(is_rgb(part.values.shape[1:]) for part in parts):
            continue
        for part in parts:
            part.check_count(parts[0].values.shape[0], parts[0])
        found = {path: source for path, source in found.items() if path not in paths}
        found[parent] = FileColumn(" + ".join(part.name for part in parts), SideBySide([p.values for p in parts]))
    return found


def _is_stack(source: FileColumn, recording: Recording) -> bool:
    pixels = source.values.dtype == np.uint8 or recording.per_step
    return pixels and not recording.keep_all and is_rgb(source.values.shape[2:])


def _unwanted_cameras(sources: dict[str, FileColumn], recording: Recording, options: ImportOptions) -> set[str]:
    """Also refuses options that would do nothing."""
    cameras = {key for key, source in sources.items() if source.is_camera}
    known = {key for key, source in sources.items() if len(source.values.shape) > 2}  # depth too
    known |= set(map(camera_name, recording.unread))
    for camera in (*(options.cameras or ()), *(options.crop if isinstance(options.crop, dict) else ())):
        if camera_name(camera) not in known:
            hint = suggestion(camera_name(camera), known) if known else "It has none."
            raise DatasetError(f"it has no camera '{camera}'. {hint}")
    unwanted = {key for key in cameras if not wants_camera(key, options)}
    has_depth = any(getattr(source.values, "is_reframed", False) for source in sources.values())
    for option in ("crop", "resize", "image_max", "bgr"):
        if getattr(options, option) and sources and cameras == unwanted and not has_depth:
            raise DatasetError(f"it has no camera for {option}= to apply to. Leave that option out.")
    return unwanted
