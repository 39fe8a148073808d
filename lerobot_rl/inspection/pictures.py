"""Steps as videos, strips of frames and plots, each a `data:` URI that a page can hold."""

import base64
import io
import itertools
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import PIL.Image

from lerobot_rl.media.resize import resize_frames
from lerobot_rl.media.video import VideoWriter
from lerobot_rl.spec.episode import ACTION, REWARD, Columns, Field, Key, is_observation

DEFAULT_FPS = 10

_MOST_POINTS, _MOST_LINES = 1000, 32  # in a plot
_VIDEO_HEIGHT, _STRIP_HEIGHT = 240, 96


def cameras_of(steps: Columns) -> list[Key]:
    return [key for key in sorted(steps) if is_observation(key) and Field.of(steps[key]).is_image]


def plottable(steps: Columns) -> list[Key]:
    keys = [*filter(is_observation, sorted(steps)), ACTION, REWARD]
    return [key for key in keys if key in steps and steps[key].ndim <= 2]


def spread(length: int, most: int) -> np.ndarray:
    """Up to `most` evenly spaced positions, from the first to the last."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


def thinned(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions, and `[N, D]` values to plot there. Each stretch keeps its extremes, so no sparse reward vanishes."""
    values = column.reshape(len(column), -1)[:, :_MOST_LINES]
    if len(values) <= _MOST_POINTS:
        return np.arange(len(values)), values
    edges = spread(len(values) + 1, _MOST_POINTS // 2 + 1)
    extremes = np.stack([extreme.reduceat(values, edges[:-1]) for extreme in (np.fmin, np.fmax)], 1)
    return np.stack([edges[:-1], edges[1:] - 1], 1).reshape(-1), extremes.reshape(-1, values.shape[1])


def stretches(flags: np.ndarray) -> list[list[int]]:
    """The start and stop of each run of true values."""
    return np.flatnonzero(np.diff(flags.reshape(-1), prepend=False, append=False)).reshape(-1, 2).tolist()


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def film(episode: Columns, fps: float, every: int = 1) -> str:
    """The cameras side by side, from the first observation to the final one. Frames are read one at a time."""
    cameras = [
        itertools.chain(episode[key][::every], episode.get(("next", *key), episode[key])[-1:])
        for key in cameras_of(episode)
    ]
    with tempfile.TemporaryDirectory() as folder:
        write_film(path := Path(folder, "episode.mp4"), zip(*cameras, strict=True), fps, _VIDEO_HEIGHT)
        return data_uri("video/mp4", path.read_bytes())


def write_film(path: Path, moments: Iterable[Sequence[np.ndarray]], fps: float, height: int) -> None:
    """Each moment has a `[3, H, W]` frame of each camera."""
    with VideoWriter(path, fps, crf=26, keyframes=30) as video:
        for frames in moments:
            video.write(_side_by_side(frames, height))


def strip(frames: np.ndarray) -> str:
    PIL.Image.fromarray(_side_by_side(frames, _STRIP_HEIGHT)).save(file := io.BytesIO(), "JPEG", quality=90)
    return data_uri("image/jpeg", file.getvalue())


def plot(lines: Mapping[str, np.ndarray], along: str, x: np.ndarray, shaded: Sequence[Sequence[int]] = ()) -> str:
    """A panel for each `[N]` or `[N, D]` array, against `x`."""
    from matplotlib.figure import Figure  # it takes longer to import than a buffer takes to open

    rows, columns = -(-len(lines) // 4), min(len(lines), 4)
    figure = Figure(figsize=(2.9 * columns, 2.1 * rows), layout="constrained")
    for number, (title, values) in enumerate(lines.items(), 1):
        axes = figure.add_subplot(rows, columns, number, xlabel=along)
        axes.set_title(title, fontsize=10, parse_math=False)
        positions, points = thinned(values)
        axes.plot(x[positions], points, ".-" if len(x) < 15 else "-", linewidth=1)
        axes.locator_params(axis="x", integer=True, nbins=5)
        for start, stop in shaded[:_MOST_POINTS]:
            axes.axvspan(start, stop, color="orange", alpha=0.25, linewidth=0)
    figure.savefig(file := io.BytesIO(), format="png", dpi=80)
    return data_uri("image/png", file.getvalue())


def _side_by_side(frames: Iterable[np.ndarray], height: int) -> np.ndarray:
    """From `[3, H, W]` frames to one `[height, W, 3]`. Widths are even, as H.264 in a browser needs."""
    tiles = []
    for frame in frames:
        half_width = round(height * frame.shape[2] / frame.shape[1] / 2)
        width = 2 * min(max(half_width, 1), 2 * height)
        tiles.append(resize_frames(frame, (height, width)).transpose(1, 2, 0))
    return np.hstack(tiles)
