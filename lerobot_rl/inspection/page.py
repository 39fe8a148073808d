"""One self-contained HTML page: the episode list, videos and plots."""

import base64
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.images import resize
from lerobot_rl.durable import atomic_path
from lerobot_rl.episode import ACTION, INTERVENTION, REWARD, Columns, Field, is_observation, key_name
from lerobot_rl.inspection.summary import Summary
from lerobot_rl.video import VideoWriter

_VIDEO_HEIGHT = 240
_POINTS = 1000
_DIMENSIONS = 32
_DEFAULT_FPS = 10


class Page:
    """Keeps the video and plots of the first `limit` episodes that it is shown. The list has all of them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._details: dict[int, dict[str, Any]] = {}

    def __call__(self, number: int, episode: Columns, fps: float | None) -> None:
        if len(self._details) == self._limit:
            return
        fps = fps or _DEFAULT_FPS
        observations = [key for key in sorted(episode) if is_observation(key)]
        cameras = [key for key in observations if Field.of(episode[key]).is_image]
        plotted = [key for key in (*observations, ACTION, REWARD) if key in episode and episode[key].ndim <= 2]
        edges = np.flatnonzero(np.diff(episode[INTERVENTION][:, 0], prepend=False, append=False))
        self._details[number] = {
            "fps": fps,
            "cameras": [key[-1] for key in cameras],
            "video": _video(episode, cameras, fps) if cameras else None,
            "takeovers": edges.reshape(-1, 2).tolist(),
            "plots": [_plot(key_name(key), episode[key]) for key in plotted],
        }

    def write(self, path: Path, summary: Summary) -> None:
        episodes = [
            figures._asdict()
            | {"total_reward": _number(figures.total_reward), "details": self._details.get(figures.number)}
            for figures in summary.episodes
        ]
        data = json.dumps({"name": summary.name, "sections": summary.sections, "episodes": episodes}, allow_nan=False)
        template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        with atomic_path(path) as draft:
            # With no "<" in it, the data cannot end its script element; the page shows it only as text.
            draft.write_text(template.replace("__DATA__", data.replace("<", "\\u003c")), encoding="utf-8")


def _plot(name: str, column: np.ndarray) -> dict[str, Any]:
    values = column.reshape(len(column), -1)
    steps = np.unique(np.linspace(0, len(values) - 1, _POINTS).round().astype(int))
    lines = [list(map(_number, line)) for line in values[steps, :_DIMENSIONS].T.tolist()]
    return {"name": name, "dimensions": values.shape[1], "steps": steps.tolist(), "lines": lines}


def _number(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None


def _video(episode: Columns, cameras: list[tuple[str, ...]], fps: float) -> str:
    """The cameras side by side, from the first observation to the final one, in base64."""
    sizes = [
        (_VIDEO_HEIGHT, 2 * min(max(round(_VIDEO_HEIGHT * episode[key].shape[3] / episode[key].shape[2] / 2), 1), 480))
        for key in cameras
    ]
    length = len(episode[ACTION])
    with tempfile.TemporaryDirectory() as folder:
        with VideoWriter(Path(folder, "episode.mp4"), fps, crf=26, keyframes=30) as video:
            for step in range(length + 1):
                frames = [episode[key][step] if step < length else episode[("next", *key)][-1] for key in cameras]
                tiles = [resize(frame[None], size)[0] for frame, size in zip(frames, sizes, strict=True)]
                video.write(np.concatenate(tiles, axis=2).transpose(1, 2, 0))
        return base64.b64encode(video.path.read_bytes()).decode()
