"""How buffers, episodes and scores look in Jupyter. However large they are, the work and the HTML are bounded."""

import html
import math
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tensordict import TensorDict

from lerobot_rl.errors import SchemaError
from lerobot_rl.inspection import pictures, table_text
from lerobot_rl.inspection.summary import rounded
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.statistics import newest_steps
from lerobot_rl.spec.episode import (
    ACTION,
    DONE,
    EPISODE,
    FRAME_ID,
    INTERVENTION,
    REWARD,
    SUCCESS,
    TERMINATED,
    Columns,
    Field,
    Schema,
    is_next_observation,
    key_name,
)
from lerobot_rl.upstream import to_columns

if TYPE_CHECKING:
    import pandas as pd

SUMMARISED_STEPS = 100_000  # the newest of a buffer
TABULATED_STEPS = 3_000_000  # the most for which a display waits for the table
STRIP_FRAMES = 8
OUTCOMES = (EPISODE, FRAME_ID, REWARD, INTERVENTION)

_MOST_VIDEO_FRAMES, _MOST_VIDEOS, _MOST_VIDEO_BYTES, _MOST_ROWS = 600, 4, 20_000_000, 100
_MOST_TASKS = 10
_MOST_DECODED_BYTES = 1_000_000_000
_STYLE = "text-align: left; padding: 0.1em 1em 0.1em 0"


def buffer_html(replay: ExperienceReplay) -> str:
    """A summary of the newest steps, and the table of episodes."""
    title = repr(replay)
    newest = newest_steps(replay, SUMMARISED_STEPS, OUTCOMES, lambda length: pictures.spread(length, STRIP_FRAMES))
    if newest is None:
        return _heading(title)
    schema, outcomes, glimpses, in_parts = newest  # of parts of episodes, returns and successes would mislead
    scope = [("of", f"the newest {SUMMARISED_STEPS:,} steps")] if len(outcomes[EPISODE]) == SUMMARISED_STEPS else []
    if not in_parts and outcomes[FRAME_ID][0] and (later := outcomes[EPISODE] > outcomes[EPISODE][0]).any():
        outcomes = {key: column[later] for key, column in outcomes.items()}  # the first has lost its start
    numbers, starts = np.unique(outcomes[EPISODE], return_index=True)
    series = {"steps": np.diff(starts, append=len(outcomes[EPISODE]))}
    if REWARD in outcomes and not in_parts:
        series["return"] = np.add.reduceat(outcomes[REWARD][:, 0], starts, dtype=np.float64)
    rows = [
        (name, f"mean {rounded(v.mean())}, from {rounded(v.min())} to {rounded(v.max())}") for name, v in series.items()
    ]
    table, remark = (None, "") if in_parts else _table_if_quick(replay)
    if table is not None:
        rows += [("success", table_text.success_rate(table))]
    rows += [("takeovers", f"{outcomes[INTERVENTION].mean():.0%} of steps")]
    if tasks := replay.tasks:
        rows += [("tasks", "; ".join(f"{task!s:.200}" for task in tasks[:_MOST_TASKS]) + f" ({len(tasks):,} in all)")]
    if table is not None:
        rows += table_text.episodes_by_flag(table).items() or [("flags", "none")]
    parts = [_heading(title), _table(scope + rows), remark, _image(pictures.plot(series, "episode", numbers))]
    if table is not None:
        parts.append(_episodes(table))
    return "".join([*parts, *_strips(glimpses, " in the newest episode"), _keys(schema)])


def _table_if_quick(replay: ExperienceReplay) -> tuple["pd.DataFrame | None", str]:
    """With a remark on what was left for `table()` to do."""
    steps = replay.store.num_steps
    if steps > TABULATED_STEPS:
        return None, "<p>table() has the outcomes and the flags of so many steps.</p>"
    if steps * sum(field.nbytes for field in replay.store.schema.values() if field.is_image) <= _MOST_DECODED_BYTES:
        return replay.table(), ""
    return replay.table(frames=False), "<p>The flags cover the cameras once table() has been called.</p>"


def _episodes(table: "pd.DataFrame") -> str:
    """The flagged ones first."""
    shown = table.sort_values("why", key=lambda why: why == "", kind="stable")[:_MOST_ROWS]
    shown = shown.assign(flags=shown["flags"].map(", ".join)).drop(columns="dropped").reset_index()
    rows = [[rounded(cell) if isinstance(cell, float) else f"{cell!s:.500}" for cell in row] for row in shown.values]
    return _folded(
        "Episodes" if len(shown) == len(table) else f"{len(shown)} of the episodes", _table([shown.columns, *rows])
    )


def episode_html(steps: TensorDict) -> str | None:
    """The page of one whole episode. Any other TensorDict gives None, and is shown as it always is."""
    if not (episode := _as_episode(steps)):
        return None
    length, facts = len(steps), [f"{len(steps):,} steps"]
    if REWARD in episode:
        facts.append(f"return {rounded(episode[REWARD].sum())}")
    facts.append("terminated" if episode[TERMINATED][-1] else "truncated")
    if episode[SUCCESS].any():
        facts.append("success")
    if taken := int(episode[INTERVENTION].sum()):
        facts.append(f"{taken:,} steps taken over (shaded)")
    parts = [_heading(f"Episode{f' {episode[EPISODE][0]}' if EPISODE in episode else ''}: {', '.join(facts)}")]
    if cameras := pictures.cameras_of(episode):
        parts.append(_video(pictures.film(episode, pictures.DEFAULT_FPS, math.ceil(length / _MOST_VIDEO_FRAMES))))
        parts += _strips({key: episode[key][pictures.spread(length, STRIP_FRAMES)] for key in cameras})
    lines = {key_name(key): episode[key] for key in pictures.plottable(episode)}
    if lines:
        parts.append(_image(pictures.plot(lines, "step", np.arange(length), pictures.stretches(episode[INTERVENTION]))))
    return "".join(
        [*parts, _keys({key: Field.of(column) for key, column in episode.items() if not is_next_observation(key)})]
    )


def scores_html(scores: Mapping[str, Any], has_success: bool) -> str:
    episodes, (low, high) = scores["episodes"], scores["pc_success_ci"]
    outcome = f"mean return of {rounded(scores['avg_sum_reward'])} in {len(episodes):,} episodes"
    if has_success:
        counted = f" in the {scores['counted']:,} that count" if scores["left_out"] else ""
        rate = f"{scores['pc_success']:.0f}% success{counted} (95% interval {low:.0f}–{high:.0f}%)"
        parts = [_heading(f"{rate} and a {outcome}")]
    else:
        parts = [_heading(f"A {outcome}")]
        episodes = [{name: value for name, value in row.items() if name != "success"} for row in episodes]
    room = _MOST_VIDEO_BYTES
    for path in [Path(row["video"]) for row in episodes if row["video"]][:_MOST_VIDEOS]:
        if path.is_file() and (room := room - path.stat().st_size) >= 0:
            parts.append(_video(pictures.data_uri("video/mp4", path.read_bytes())))
    series = {"steps": "steps", "return": "sum_reward"}
    lines = {title: np.array([row[name] for row in episodes]) for title, name in series.items()}
    rows = [episodes[0].keys(), *(row.values() for row in episodes[:_MOST_ROWS])]
    plot = _image(pictures.plot(lines, "episode", np.arange(len(episodes))))
    return "".join([*parts, plot, _folded("Episodes", _table(rows))])


def figure_html(title: str, path: Path) -> str:
    """A heading, and a PNG file if that is there."""
    return _heading(title) + (_image(pictures.data_uri("image/png", path.read_bytes())) if path.is_file() else "")


def comparison_html(table: list[list[str]], png: bytes) -> str:
    return _table(table) + _image(pictures.data_uri("image/png", png))


def show_episodes() -> None:
    """An episode is a plain TensorDict, so IPython has to be told how to show one. A user's own way stays."""
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        shell.display_formatter.formatters["text/html"].type_printers.setdefault(TensorDict, episode_html)


def _as_episode(steps: TensorDict) -> Columns | None:
    done = steps.get(DONE, None) if steps.ndim == 1 and len(steps) else None
    if done is None or done.shape != (len(steps), 1) or done[:-1].any() or not done[-1] or "index" in steps:
        return None
    try:
        episode = to_columns(steps)
    except SchemaError:
        return None
    return episode if {ACTION, TERMINATED, SUCCESS, INTERVENTION} <= episode.keys() else None


def _strips(steps: Columns, where: str = "") -> list[str]:
    strips = {key[-1]: pictures.strip(steps[key]) for key in pictures.cameras_of(steps)}
    return [f"<div>{html.escape(camera)}{where}</div>{_image(uri)}" for camera, uri in strips.items()]


def _keys(schema: Schema) -> str:
    return _folded("Keys", _table((key_name(key), field) for key, field in sorted(schema.items())))


def _heading(text: str) -> str:
    return f"<p><b>{html.escape(text)}</b></p>"


def _table(rows: Iterable[Iterable[object]]) -> str:
    lines = ("".join(f'<td style="{_STYLE}">{html.escape(str(cell))}</td>' for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>{content}</details>"


def _image(uri: str) -> str:
    return f'<div><img src="{uri}" style="max-width: 100%"></div>'


def _video(uri: str) -> str:
    return f'<video src="{uri}" controls loop muted style="max-width: 100%; margin-right: 0.3em"></video>'
