"""The features of the LeRobotDataset that episodes came from. LeRobot merges only datasets whose features are equal."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.data.locate import locate
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers import lerobot
from lerobot_rl.data.readers.arrow import column_of
from lerobot_rl.data.readers.lerobot_listing import Listing
from lerobot_rl.data.readers.lerobot_partial import rows_in
from lerobot_rl.data.rules.keys import role_of
from lerobot_rl.durable import PathLike, read_json
from lerobot_rl.errors import ConfigError, LeRobotRLError
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.store.episode_store import EpisodeStore

LAYOUT = "lerobot_layout"
"""The entry of a buffer's metadata that has it."""

COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
NUMBERS = {"bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}

_ENCODER_SETTINGS = {f"video.{name}" for name in "g crf preset fast_decode extra_options video_backend".split()}  # noqa: SIM905


class Layout(NamedTuple):
    """As meta/info.json has them. One that the user asked for has its dataset's `data_spec`, and is binding."""

    fps: Any
    robot_type: str | None
    features: dict[str, dict[str, Any]]
    data_spec: DataSpec | None = None

    @property
    def is_binding(self) -> bool:
        """Whether an export must have it, and so gets no further column."""
        return self.data_spec is not None

    def to_json(self) -> dict[str, Any]:
        return {"fps": self.fps, "robot_type": self.robot_type, "features": self.features}


def layout_of(parts: Sequence[Path]) -> Layout | None:
    """The one that all these parts have, whether they are LeRobotDatasets or buffers that were made of such."""
    layouts: list[Layout] = []
    for part in parts:
        layout = _own_layout(part)
        if layout is None or (layouts and _compared(layout) != _compared(layouts[0])):
            return None
        layouts.append(layout)
    return layouts[0] if layouts else None


def layout_like(dataset: PathLike) -> Layout:
    """That of a LeRobotDataset which the user names. None of its video is read, or downloaded."""
    options = ImportOptions.of(cameras=[], partial=True)
    parts = locate(dataset, options=options)
    layout = layout_of(parts) if all(map(_is_lerobot, parts)) else None
    if layout is None:
        raise ConfigError(f"like= takes a LeRobotDataset, and {dataset} is none.")
    data_specs = (recording.data_spec for recording in lerobot.read(parts[0], options, Report()))
    return layout._replace(data_spec=next(data_specs, None) or DataSpec())


def further_columns(parts: Sequence[Path], layout: Layout, options: ImportOptions) -> list[str]:
    """The features that have no role, and that an import would keep if `keys=` named them."""
    names = [
        name
        for name, feature in layout.features.items()
        if name not in COUNTERS and feature.get("dtype") in NUMBERS and role_of(name, options)[0].startswith("other")
    ]
    if not all(map(_is_lerobot, parts)):
        return []
    for part in parts if names else ():
        listing = Listing(part, options)
        for path in {episode.data for episode in listing.episodes if episode.data.is_file()}:
            table = rows_in(path, listing)
            names = [name for name in names if name in table.column_names and _is_finite(column_of(name, table[name]))]
    return names


def _is_finite(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and bool(np.isfinite(column).all())


def _is_lerobot(part: Path) -> bool:
    return (part / "meta/info.json").is_file()


def _own_layout(part: Path) -> Layout | None:
    """None too for what is damaged, of which its reader tells."""
    try:
        info = read_json(part / "meta/info.json") if _is_lerobot(part) else _stored_layout(part)
    except LeRobotRLError:
        return None
    features = info.get("features") if isinstance(info, Mapping) else None
    if not (isinstance(features, dict) and all(isinstance(feature, dict) for feature in features.values())):
        return None
    features = copy.deepcopy(features)
    if str(info.get("codebase_version")).startswith("v2"):  # as LeRobot's own conversion to v3.0 leaves them
        for feature in features.values():
            if feature.get("dtype") != "video":
                feature["fps"] = info.get("fps")
    return Layout(info.get("fps"), info.get("robot_type"), features)


def _stored_layout(part: Path) -> Any:
    store = EpisodeStore(part)
    return store.metadata.get(LAYOUT) if store.exists() else None


def _compared(layout: Layout) -> Any:
    features = copy.deepcopy(layout.features)
    for feature in features.values():
        if isinstance(feature.get("info"), dict):
            feature["info"] = {name: value for name, value in feature["info"].items() if name not in _ENCODER_SETTINGS}
    return layout._replace(features=features)
