"""Which frame of a LeRobotDataset's video each of an episode's rows shows."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from lerobot_rl.data.options import Report
from lerobot_rl.data.recording import check_is_data, naming
from lerobot_rl.errors import DatasetError
from lerobot_rl.media.clips import Clip
from lerobot_rl.media.mp4 import Mp4

_BY_COUNT = "keys={'timestamp': None} spaces the steps evenly instead"


class VideoSpan(NamedTuple):
    """The seconds of a file that belong to one episode."""

    start: float
    stop: float


def open_video(path: Path) -> Mp4:
    with naming(str(path)):
        check_is_data(path)
    return Mp4(path)


def cut_episode(video: Mp4, span: VideoSpan, timestamps: np.ndarray, fps: float, report: Report) -> Clip:
    """A frame for each timestamp: the nearest within half a step, or else the one before. Nothing is decoded."""
    if not np.isfinite(timestamps).all() or (np.diff(timestamps) <= 0).any():
        raise DatasetError(f"its 'timestamp' does not rise at every step, so it cannot find frames. {_BY_COUNT}.")
    step = 1 / fps
    # Half a step early, so that rounding cannot move a frame into the neighbouring episode.
    first, stop = np.searchsorted(video.times, np.array(span) - step / 2)
    times = video.times[first:stop] - span.start
    _check_covers(video, times, timestamps, step)
    frames = _nearest(times, timestamps, step / 2)
    unmatched = np.abs(times[frames] - timestamps) > 0.501 * step
    report.count("video frames missing at their step's time, for which a neighbour stands in", unmatched.sum())
    return video.cut(first + frames)


def _check_covers(video: Mp4, times: np.ndarray, timestamps: np.ndarray, step: float) -> None:
    """One frame may be lacking at either end, as LeRobot's own files have it. A slow camera's frames last longer."""
    period = max(step, np.median(np.diff(times))) if len(times) > 1 else step
    if not len(times) or max(times[0] - timestamps[0], timestamps[-1] - times[-1]) > 1.5 * period:
        found = f"frames from {times[0]:.2f} to {times[-1]:.2f} s" if len(times) else "no frame"
        raise DatasetError(
            f"{video.path} has {found} of it, but its steps run from {timestamps[0]:.2f} to {timestamps[-1]:.2f} s. "
            f"drop= leaves the episode out; if its timestamps are wrong, {_BY_COUNT}."
        )


def _nearest(times: np.ndarray, wanted: np.ndarray, most_ahead: float) -> np.ndarray:
    """Positions in `times`. A later frame shows the future, so one is taken only if it is close."""
    before = np.maximum(np.searchsorted(times, wanted, side="right") - 1, 0)
    after = np.minimum(before + 1, len(times) - 1)
    behind, ahead = np.abs(wanted - times[before]), times[after] - wanted
    return np.where(ahead < np.minimum(behind, most_ahead), after, before)
