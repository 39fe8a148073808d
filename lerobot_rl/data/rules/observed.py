"""Which of a recording's columns make up the observation, and what they are called."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import Array, FileColumn, Recording, is_text, shape_of
from lerobot_rl.data.rules.keys import camera_name, clash, is_dropped_by_name, is_info, role_of, wants_camera
from lerobot_rl.errors import DatasetError, suggestion
from lerobot_rl.spec.observations import is_rgb, observation_name

Names = dict[tuple[str, ...], str]
"""The file's keys that have one role, by their path."""

_NO_OPTIONS = ImportOptions()


class Observed(NamedTuple):
    now: dict[str, FileColumn]
    later: dict[str, FileColumn]
    stacked: int  # how many frames each step held, of which only the newest is kept


def find_observations(recording: Recording, found: dict[str, Names], options: ImportOptions) -> Observed:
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
        (more, depth), (next_keys, _) = (_sources(recording, side) for side in sides)
        stacked = max(stacked, depth)
        if not now:
            now, later = more, next_keys
            continue
        rows = next(iter(now.values())).values.shape[0]
        for key, source in more.items():
            if key not in now and source.values.shape[0] == rows and (key in next_keys or not later):
                now[key] = source
                later |= {key: next_keys[key]} if later else {}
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
            yield observation_name(path, shape_of(column)[1:])


def _is_footage(path: tuple[str, ...], column: Any) -> bool:
    """Whether a key outside the observation holds a camera's frames, rather than, say, 3D keypoints."""
    if not is_rgb(shape_of(column)[1:]) or is_info(path):
        return False
    steps = column if isinstance(column, list) else [column]
    named = re.search("image|img|pixel|rgb|cam", "_".join(path))
    return all(step is not None for step in steps) and bool(named or getattr(steps[0], "dtype", None) == np.uint8)


def _sources(recording: Recording, names: Names) -> tuple[dict[str, FileColumn], int]:
    """The columns under our names, and the depth of the frame stacks that were among them."""
    columns = {path: (name, recording.columns[name]) for path, name in names.items()}
    # Text, such as a language instruction, is left out.
    found = {
        path: FileColumn.of(name, column) for path, (name, column) in columns.items() if not (path and is_text(column))
    }
    depth = max((source.values.shape[1] for source in found.values() if _is_stack(source, recording)), default=1)
    sources: dict[str, FileColumn] = {}
    for path, source in found.items():
        step = source.values.shape[1:]
        if depth > 1 and len(step) > 1 and step[0] == depth and not is_rgb(step):  # SERL stacks the state too
            source.values = _Newest(source.values)
        key = observation_name(path, source.values.shape[1:])
        if sources.setdefault(key, source) is not source:
            raise clash(sources[key].name, source.name)
    return sources, depth


def _is_stack(source: FileColumn, recording: Recording) -> bool:
    pixels = source.values.dtype == np.uint8 or recording.per_step
    return pixels and not recording.keep_all and is_rgb(source.values.shape[2:])


class _Newest:
    """The last of each step's stacked values."""

    def __init__(self, stacks: Array) -> None:
        self._stacks = stacks
        self.shape: tuple[int, ...] = (stacks.shape[0], *stacks.shape[2:])
        self.dtype = stacks.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._stacks[rows][:, -1]


def _unwanted_cameras(sources: dict[str, FileColumn], recording: Recording, options: ImportOptions) -> set[str]:
    """Also refuses options that would do nothing."""
    cameras = {key for key, source in sources.items() if is_rgb(source.values.shape[1:])}
    known = {key for key, source in sources.items() if len(source.values.shape) > 2}  # depth too
    known |= set(map(camera_name, recording.unread))
    for camera in (*(options.cameras or ()), *(options.crop if isinstance(options.crop, dict) else ())):
        if camera_name(camera) not in known:
            hint = suggestion(camera_name(camera), known) if known else "It has none."
            raise DatasetError(f"it has no camera '{camera}'. {hint}")
    unwanted = {key for key in cameras if not wants_camera(key, options)}
    has_depth = any(getattr(source.values, "is_reframed", False) for source in sources.values())
    for option in ("crop", "resize", "image_max"):
        if getattr(options, option) and sources and cameras == unwanted and not has_depth:
            raise DatasetError(f"it has no camera for {option}= to apply to. Leave that option out.")
    return unwanted
