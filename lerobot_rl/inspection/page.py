"""The review page: an episode list, videos and plots. `inspect` writes it with its data in it, and `view` serves it."""

import base64
import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from lerobot_rl.durable import atomic_path
from lerobot_rl.errors import VideoError
from lerobot_rl.inspection import pictures
from lerobot_rl.inspection.details import details_of, write_film
from lerobot_rl.inspection.listing import history_json, shown_table, table_json
from lerobot_rl.replay.buffer import ExperienceReplay

log = logging.getLogger(__name__)

REVIEW = Path(__file__).with_name("web") / "review.html"

_VIDEO_HEIGHT = 240


def write_page(path: Path, replay: ExperienceReplay, name: str, sections: Mapping[str, list[str]], limit: int) -> None:
    """All the episodes are listed, and `limit` of them have their video and plots."""
    table = shown_table(replay)
    stored_as = {in_source: stored for stored, in_source in replay.store.source_numbers().items()}
    data = {
        "name": name,
        "sections": sections,
        "table": table_json(table),
        "history": history_json(replay),
        "details": {number: _with_video(replay, stored_as[number]) for number in _detailed(table, limit)},
    }
    text = json.dumps(data, allow_nan=False).replace("<", "\\u003c")  # so that it cannot end its script element
    with atomic_path(path) as draft:
        draft.write_text(assemble(REVIEW).replace(">null</script>", f">{text}</script>", 1), encoding="utf-8")


def _detailed(table: pd.DataFrame, limit: int) -> list[int]:
    """The first episodes, but up to half are flagged ones, since those are what a reader will want to see."""
    flagged = table.index[table["flags"] != ""][: limit // 2]
    return [*flagged.tolist(), *table.index.drop(flagged)[: limit - len(flagged)].tolist()]


def _with_video(replay: ExperienceReplay, number: int) -> dict[str, Any]:
    details = details_of(replay, number)
    if not details["cameras"]:
        return details
    with tempfile.TemporaryDirectory() as folder:
        film = Path(folder, "episode.mp4")
        try:
            write_film(replay, number, film, _VIDEO_HEIGHT)
        except VideoError as error:
            log.warning("An episode is shown without its video. %s", error)
            return details
        return details | {"video": pictures.data_uri("video/mp4", film.read_bytes())}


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
