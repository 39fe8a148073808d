"""One self-contained HTML page: the episode list, videos and plots."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.durable import atomic_path
from lerobot_rl.episode import INTERVENTION, Columns, key_name
from lerobot_rl.errors import VideoError
from lerobot_rl.inspection import pictures
from lerobot_rl.inspection.summary import Summary
from lerobot_rl.meaning import Meaning, units_in_words

log = logging.getLogger(__name__)


class Page:
    """Keeps the video and plots of the first `limit` episodes that it is shown. The list has all of them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._details: dict[int, dict[str, Any]] = {}

    def __call__(self, number: int, episode: Columns, meaning: Meaning) -> None:
        if len(self._details) == self._limit:
            return
        fps, cameras = meaning.fps or pictures.DEFAULT_FPS, pictures.cameras_of(episode)
        self._details[number] = {
            "fps": fps,
            "cameras": [key[-1] for key in cameras],
            "video": _film(episode, fps) if cameras else None,
            "takeovers": pictures.stretches(episode[INTERVENTION]),
            "plots": [_plot(key_name(key), episode[key], meaning) for key in pictures.plottable(episode)],
        }

    def write(self, path: Path, summary: Summary) -> None:
        episodes = [
            outcome._asdict()
            | {"total_reward": _number(outcome.total_reward), "details": self._details.get(outcome.number)}
            for outcome in summary.episodes
        ]
        data = json.dumps({"name": summary.name, "sections": summary.sections, "episodes": episodes}, allow_nan=False)
        template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        with atomic_path(path) as draft:
            # With no "<" in it, the data cannot end its script element; the page shows it only as text.
            draft.write_text(template.replace("__DATA__", data.replace("<", "\\u003c")), encoding="utf-8")


def _film(episode: Columns, fps: float) -> str | None:
    try:
        return pictures.film(episode, fps)
    except VideoError as error:
        log.warning("An episode is shown without its video. %s", error)
        return None


def _plot(name: str, column: np.ndarray, meaning: Meaning) -> dict[str, Any]:
    steps, values = pictures.thinned(column)
    lines = [list(map(_number, line)) for line in values.T.tolist()]
    title = f"{name}, in {units_in_words(meaning.units[name])}" if name in meaning.units else name
    plot = {"name": title, "dimensions": column[0].size, "steps": steps.tolist(), "lines": lines}
    return plot | {"names": meaning.names.get(name, [])}


def _number(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None
