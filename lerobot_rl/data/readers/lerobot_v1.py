"""LeRobot 1.x: a table of steps in `train/` or `data/`, beside `meta_data/` and `videos/`.

A video column has a `path` and a `timestamp` in each row, and each episode has a file of its own.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers.lerobot_listing import is_wanted
from lerobot_rl.data.readers.lerobot_video import VideoSpan, cut_episode, open_video
from lerobot_rl.data.readers.selection import select
from lerobot_rl.data.recording import ALIGNED, DeferredFrames, Recording, is_text, naming, shape_of
from lerobot_rl.data.rules.keys import camera_name
from lerobot_rl.data.rules.markers import numbers
from lerobot_rl.durable import read_json
from lerobot_rl.errors import DatasetError
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.spec.data_spec import is_rate

INFO, VIDEOS = "meta_data/info.json", "videos"
_SPLITS = ("train", "data")


def root_of(table: Path) -> Path:
    """The folder of its dataset, if it has one."""
    return table.parent.parent if table.parent.name in _SPLITS else table.parent


def folder_of_tables(root: Path) -> Path | None:
    """If this is the folder of such a dataset."""
    folders = [root / name for name in _SPLITS if (root / name).is_dir()]
    return folders[0] if folders and (root / INFO).is_file() else None


def completed(table: Path, recording: Recording, options: ImportOptions, report: Report) -> Iterator[Recording]:
    """With its rate and its cameras; one for each episode if it has video. Any other recording is left as it is."""
    columns = recording.columns
    videos = [name.removesuffix(".path") for name in columns if _is_video(name, columns)]
    if "frame_index" in columns and "episode_index" in columns:
        recording = _with_info(table, recording)
    if not videos:
        yield recording
        return
    cameras = [key for key in videos if is_wanted(key, options)]
    parts = {f"{key}.{part}" for key in videos for part in ("path", "timestamp")}
    rest = {name: column for name, column in recording.columns.items() if name not in parts}
    files = columns[f"{videos[0]}.path"]
    for _, group in itertools.groupby(range(len(files)), files.__getitem__):
        rows = np.array(list(group))
        source = f"{recording.source}, rows {rows[0]} to {rows[-1]}"
        own = {name: select(c, rows, None) if shape_of(c)[:1] == (len(files),) else c for name, c in rest.items()}
        with naming(source):
            own |= {key: _frames(table, key, columns, rows, recording.fps, report) for key in cameras}
        unread = tuple(key for key in videos if key not in cameras)
        yield dataclasses.replace(recording, source=source, columns=own, whole=True, unread=unread, timing=ALIGNED)


def _is_video(name: str, columns: dict[str, Any]) -> bool:
    has_times = name.endswith(".path") and f"{name.removesuffix('.path')}.timestamp" in columns
    return has_times and bool(shape_of(columns[name])) and is_text(columns[name])


def _with_info(table: Path, recording: Recording) -> Recording:
    """`next.done` is set at the end of every episode, so it does not make that end a terminal."""
    path = root_of(table) / INFO
    if not path.is_file():
        return recording
    info = read_json(path)
    if not (isinstance(info, dict) and is_rate(info.get("fps"))):
        raise DatasetError(f"{path} has no 'fps' above 0.")
    columns = {name: column for name, column in recording.columns.items() if name != "next.done"}
    return dataclasses.replace(
        recording, layout="LeRobotDataset v1", columns=columns, fps=info["fps"], timing=ALIGNED, keeps_last_row=True
    )


def _frames(
    table: Path, key: str, columns: dict[str, Any], rows: np.ndarray, fps: float | None, report: Report
) -> DeferredFrames:
    names = {columns[f"{key}.path"][row] for row in rows.tolist()}
    times = numbers(select(columns[f"{key}.timestamp"], rows, None), len(rows))
    if len(names) > 1 or times is None:
        raise DatasetError(f"the video '{key}' must have one file for each episode, and a timestamp in each row.")
    relative = Path(str(names.pop()))
    if relative.parts[:1] != (VIDEOS,) or ".." in relative.parts:
        raise DatasetError(f"the video '{key}' is at {relative}, outside the dataset's {VIDEOS} folder.")
    path = root_of(table) / relative
    if not path.is_file():
        raise DatasetError(f"its video {relative} is missing. cameras=[] loads it without '{camera_name(key)}'.")
    video = open_video(path)
    rate = fps or 1 / max(float(np.median(np.diff(times))) if len(times) > 1 else 1, 1e-3)
    cut = functools.partial(cut_episode, video, VideoSpan(0, math.inf), times, rate, report)
    return DeferredFrames(len(rows), video.size, lambda: EncodedFrames.of_clip(cut()))
