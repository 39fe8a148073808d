"""What `view` is pointed at: a dataset, a run, or a folder that is about to become one."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.console.episodes import ReviewedEpisodes
from lerobot_rl.data.readers.registry import is_buffer
from lerobot_rl.errors import ConsoleError, StorageError
from lerobot_rl.inspection.page import plot_of, rounded
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.training.metrics import TABLE, read_metrics

_CONFIG, _SCORES = "config.yaml", "eval.json"
_OF_A_YOUNG_RUN = {_CONFIG, "setup.yaml", "checkpoints", "demonstrations", "replay", "spool", "videos"}
_KEPT_FILMS, _MOST_VIDEOS = 32, 60


def is_run_or_empty(path: Path) -> bool:
    if not path.is_dir() or is_buffer(path):
        return False
    with durable.disk_errors(f"read {path}"):
        names = {child.name for child in path.iterdir() if not child.name.startswith(".")}
    if names <= _OF_A_YOUNG_RUN:
        return True
    return _CONFIG in names and bool(names & {TABLE, _SCORES, "replay"})  # other tools' datasets have configs too


class ReviewTarget:
    """With a `folder`, its episodes, curves and videos are picked up as they appear. Without, it waits for `adopt`."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self._name, self._folder = name, folder
        self._episodes: ReviewedEpisodes | None = None
        self._films = tempfile.TemporaryDirectory(prefix="lerobot_rl-films-")

    def adopt(self, dataset: ExperienceReplay) -> None:
        self._episodes = ReviewedEpisodes(dataset)

    def close(self) -> None:
        self._films.cleanup()

    def episodes(self) -> ReviewedEpisodes:
        if (episodes := self._find_episodes()) is None:
            raise ConsoleError(f"{self._name} has no episodes yet.")
        return episodes

    def listing(self, known: str) -> dict[str, Any]:
        """Without the episodes if their revision is the `known` one."""
        episodes = self._find_episodes()
        revision = episodes.revision if episodes else "none"
        has_run = bool(self._folder and any((self._folder / name).exists() for name in (TABLE, _SCORES, "videos")))
        listing = {"name": self._name, "revision": revision, "has_run": has_run}
        listing["is_importing"] = not (episodes or self._folder)
        return listing if revision == known else listing | {"episodes": episodes.rows() if episodes else []}

    def film(self, number: int) -> Path:
        """Encoded when it is first asked for. Only the latest few are kept. Calls must take turns."""
        path = Path(self._films.name, f"{number}.mp4")
        if not path.exists():
            for old in sorted(path.parent.glob("*.mp4"), key=lambda each: each.stat().st_mtime)[:-_KEPT_FILMS]:
                old.unlink()
            self.episodes().film(number, path)
        return path

    def run(self) -> dict[str, Any]:
        """Its curves, its latest scores, and its evaluation videos from the newest on."""
        if not (folder := self._folder):
            raise ConsoleError(f"{self._name} is not a run.")
        rows = read_metrics(folder) if (folder / TABLE).is_file() else []
        names = dict.fromkeys(name for row in rows for name in row if name not in ("step", "seconds"))
        videos = sorted(folder.glob("videos/**/*.mp4"), key=lambda path: (len(path.parts), _newest_first(path)))
        videos = [path for path in videos if not path.name.startswith(".")][:_MOST_VIDEOS]
        return {
            "curves": [_curve(name, [row for row in rows if name in row]) for name in names],
            "scores": _scores(folder / _SCORES),
            "videos": [path.relative_to(folder).as_posix() for path in videos],
        }

    def video(self, name: str) -> Path | None:
        """One of the run's MP4 files. None if the name, or a link on its way, leads anywhere else."""
        if not self._folder or "\0" in name:
            return None
        path = (self._folder / name).resolve()
        return path if path.is_relative_to(self._folder.resolve()) and path.suffix == ".mp4" else None

    def _find_episodes(self) -> ReviewedEpisodes | None:
        places = (self._folder, self._folder / "replay") if self._folder and not self._episodes else ()
        if root := next(filter(is_buffer, places), None):
            self.adopt(ExperienceReplay(root, read_only=True))
        return self._episodes


def _newest_first(path: Path) -> tuple[list[int], int, str]:
    """The folders are named for their checkpoints, with numbers of one width."""
    return [-ord(letter) for letter in path.parent.name], len(path.name), path.name


def _curve(name: str, rows: list[dict[str, float]]) -> dict[str, Any]:
    plot = plot_of(name, np.array([row[name] for row in rows], float), DataSpec())
    return plot | {"steps": [rows[position]["step"] for position in plot["steps"]]}


def _scores(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    scores = durable.read_json(path)
    try:
        success = [scores["pc_success"], *scores["pc_success_ci"]] if scores.get("has_success", True) else []
        summary = {"episodes": len(scores["episodes"]), "return": rounded(scores["avg_sum_reward"])}
        return summary | {"success": list(map(rounded, success))}
    except (AttributeError, KeyError, TypeError) as error:
        raise StorageError(f"{path} does not hold an evaluation's scores: {error!r}.") from error
