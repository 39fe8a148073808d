"""The review page: an episode list, videos and plots. `inspect` writes it with its data in it, and `view` serves it."""

import base64
import hashlib
import json
import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.durable import atomic_path
from lerobot_rl.errors import VideoError
from lerobot_rl.inspection import pictures
from lerobot_rl.inspection.summary import Summary
from lerobot_rl.spec.data_spec import DataSpec, units_in_words
from lerobot_rl.spec.episode import INTERVENTION, Columns, key_name

log = logging.getLogger(__name__)

REVIEW = Path(__file__).with_name("web") / "review.html"


class Page:
    """Keeps the video and plots of the first `limit` episodes that it is shown. The list has all of them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._details: dict[int, dict[str, Any]] = {}

    def __call__(self, number: int, episode: Columns, data_spec: DataSpec) -> None:
        if len(self._details) == self._limit:
            return
        details, cameras = details_of(episode, data_spec), pictures.cameras_of(episode)
        video = _film(episode, details["fps"]) if cameras else None
        self._details[number] = details | {"cameras": [key[-1] for key in cameras], "video": video}

    def write(self, path: Path, summary: Summary) -> None:
        episodes = [
            outcome._asdict()
            | {"total_reward": rounded(outcome.total_reward), "details": self._details.get(outcome.number)}
            for outcome in summary.episodes
        ]
        data = json.dumps({"name": summary.name, "sections": summary.sections, "episodes": episodes}, allow_nan=False)
        with atomic_path(path) as draft:
            # With no "<" in it, the data cannot end its script element; the page shows it only as text.
            html = assemble(REVIEW).replace(">null</script>", ">" + data.replace("<", "\\u003c") + "</script>", 1)
            draft.write_text(html, encoding="utf-8")


def assemble(template: Path) -> str:
    """A page with the styles and scripts that it names written into it, so that it loads nothing."""

    def read(match: re.Match[str]) -> str:
        return (template.parent / match[1]).read_text(encoding="utf-8")

    html = template.read_text(encoding="utf-8")
    html = re.sub(r'<link rel="stylesheet" href="(.+?)">', lambda match: f"<style>\n{read(match)}</style>", html)
    return re.sub(r'<script src="(.+?)"></script>', lambda match: f"<script>\n{read(match)}</script>", html)


def content_policy(html: str) -> str:
    """Lets an assembled page run its own scripts only, and reach only its own server."""
    digests = (hashlib.sha256(script.encode()).digest() for script in re.findall("<script>(.*?)</script>", html, re.S))
    scripts = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {scripts}; style-src 'unsafe-inline'; img-src data:; "
        "media-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'"
    )


def details_of(episode: Columns, data_spec: DataSpec) -> dict[str, Any]:
    """What the page draws of an episode, but for its video."""
    return {
        "fps": data_spec.fps or pictures.DEFAULT_FPS,
        "length": len(episode[INTERVENTION]),
        "takeovers": pictures.stretches(episode[INTERVENTION]),
        "plots": [plot_of(key_name(key), episode[key], data_spec) for key in pictures.plottable(episode)],
    }


def plot_of(name: str, column: np.ndarray, data_spec: DataSpec) -> dict[str, Any]:
    steps, values = pictures.thinned(column)
    lines = [list(map(rounded, line)) for line in values.T.tolist()]
    title = f"{name}, in {units_in_words(data_spec.units[name])}" if name in data_spec.units else name
    plot = {"name": title, "dimensions": column[0].size, "steps": steps.tolist(), "lines": lines}
    return plot | {"names": data_spec.names.get(name, [])}


def rounded(value: float | None) -> float | None:
    """As JSON can hold it."""
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None


def _film(episode: Columns, fps: float) -> str | None:
    try:
        return pictures.film(episode, fps)
    except VideoError as error:
        log.warning("An episode is shown without its video. %s", error)
        return None
