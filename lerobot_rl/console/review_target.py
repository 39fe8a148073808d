"""What `view` is pointed at: a dataset, a run, or a folder that is about to become one."""

import math
import os
import stat
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.console.episodes import ReviewedEpisodes
from lerobot_rl.data.dataset import open_dataset
from lerobot_rl.data.readers.registry import is_buffer
from lerobot_rl.errors import ConsoleError, StorageError
from lerobot_rl.inspection.details import plot_of
from lerobot_rl.inspection.values import check_fits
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
    """A run's episodes, curves and videos are picked up as they appear. Any other dataset waits for `open`.

    Whatever later replaces it under its name is followed too. `loading` is for `open_dataset`.
    """

    def __init__(self, path: durable.PathLike, loading: Mapping[str, Any], agent: Agent | None = None) -> None:
        self._agent = agent
        self._name = os.fspath(path)
        self._loading = loading
        self._path = Path(path).expanduser()
        self._folder = self._path if is_run_or_empty(self._path) else None
        self._stamp = _stamp(self._path)
        self._is_local = self._stamp is not None
        self._is_importing = not self._folder
        self._episodes: ReviewedEpisodes | None = None
        self._following = threading.Lock()
        self._films = tempfile.TemporaryDirectory(prefix="lerobot_rl-films-")

    @property
    def is_run(self) -> bool:
        return self._folder is not None

    def open(self) -> None:
        """Import the dataset, if it needs that."""
        replay = open_dataset(self._name, **self._loading)
        if self._agent and len(replay):
            check_fits(self._agent, replay)
        self._episodes = ReviewedEpisodes(replay, self._agent)
        self._is_importing = False

    def close(self) -> None:
        self._films.cleanup()

    def episodes(self, dataset: str) -> ReviewedEpisodes:
        """`dataset` is the id of the one that the page shows."""
        episodes = self._follow()
        if not episodes:
            raise ConsoleError(f"{self._name} has no episodes now.")
        if dataset != episodes.id:
            raise ConsoleError(f"{self._name} has been replaced since the page showed that, so nothing was done.")
        return episodes

    def listing(self, known: str) -> dict[str, Any]:
        """`known` is the revision that the page has. One that has just been loaded has none."""
        is_importing = self._is_importing
        episodes = self._follow(reopen=not known)
        has_run = bool(self._folder and any((self._folder / name).exists() for name in (TABLE, _SCORES, "videos")))
        listing = {"name": self._name, "revision": "none", "has_run": has_run, "is_importing": is_importing}
        return listing | episodes.listing(known) if episodes else listing

    def film(self, dataset: str, number: int) -> Path:
        """Encoded when it is first asked for. Only the latest few are kept. Calls must take turns."""
        episodes = self.episodes(dataset)
        path = Path(self._films.name, f"{episodes.id}-{number}.mp4")
        if not path.exists():
            for old in sorted(path.parent.glob("*.mp4"), key=lambda each: each.stat().st_mtime)[:-_KEPT_FILMS]:
                old.unlink()
            episodes.film(number, path)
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

    def _follow(self, *, reopen: bool = False) -> ReviewedEpisodes | None:
        """Only with `reopen` is every file of an imported folder looked at, since there may be very many."""
        with self._following:
            if self._is_importing or not self._is_local:
                return self._episodes
            shown = self._episodes
            stamp = _stamp(self._path)
            if shown and not shown.replay.store.is_in_place():
                shown = self._episodes = None
            if shown and stamp == self._stamp and not reopen:
                return shown
            replay = self._open_again()
            self._stamp = stamp
            if replay is None:
                self._episodes = None
            elif not (shown and shown.replay.root == replay.root and shown.replay.store.is_in_place()):
                self._episodes = ReviewedEpisodes(replay, self._agent)
            return self._episodes

    def _open_again(self) -> ExperienceReplay | None:
        if self._folder:
            root = next(filter(is_buffer, (self._folder, self._folder / "replay")), None)
            return None if root is None else ExperienceReplay(root, read_only=True)
        if not self._path.exists() or is_run_or_empty(self._path):
            return None
        return open_dataset(self._name, **self._loading)


def _stamp(path: Path) -> tuple[int, int] | None:
    """Changes when a file is written or a folder is replaced. A folder's own time would change with its labels."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, 0 if stat.S_ISDIR(status.st_mode) else status.st_mtime_ns


def _newest_first(path: Path) -> tuple[list[int], int, str]:
    """The folders are named for their checkpoints, with numbers of one width."""
    return [-ord(letter) for letter in path.parent.name], len(path.name), path.name


def _curve(name: str, rows: list[dict[str, float]]) -> dict[str, Any]:
    plot = plot_of(name, np.array([row[name] for row in rows], float), DataSpec())
    return plot | {"steps": [row["step"] for row in rows[:: plot["stride"]]]}


def _scores(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    scores = durable.read_json(path)
    try:
        success = [scores["pc_success"], *scores["pc_success_ci"]] if scores.get("has_success", True) else []
        summary = {"episodes": len(scores["episodes"]), "return": _finite(scores["avg_sum_reward"])}
        return summary | {"success": list(map(_finite, success))}
    except (AttributeError, KeyError, TypeError) as error:
        raise StorageError(f"{path} does not hold an evaluation's scores: {error!r}.") from error


def _finite(value: float) -> float | None:
    """As JSON can hold it."""
    return value if math.isfinite(value) else None
