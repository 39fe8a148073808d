"""What a LeRobotDataset's meta folder lists: its episodes, the files that each needs, and its tasks."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.arrow import read_table
from lerobot_rl.data.readers.foreign import check_no_pointers
from lerobot_rl.data.readers.lerobot_video import VideoSpan
from lerobot_rl.data.readers.unfinished_parquet import is_unfinished
from lerobot_rl.data.recording import naming
from lerobot_rl.data.rules.keys import role_of, wants_camera
from lerobot_rl.durable import read_json
from lerobot_rl.errors import DatasetError, LeRobotRLError
from lerobot_rl.spec.names import natural_order

_WHOLE_FILE = VideoSpan(0, math.inf)
_EPISODE_FIELDS = ("episode_index", "episode_id", "episode_idx", "episode", "ep_idx")
_CHUNK_FIELDS = ("episode_chunk", "chunk_index", "chunk_id", "chunk_idx", "chunk")
_CAMERA_FIELDS = ("video_key", "camera_key", "camera", "key")


class ListedEpisode(NamedTuple):
    number: int
    length: int
    data: Path
    videos: dict[str, tuple[Path, VideoSpan]]
    task: str | None = None

    @property
    def files(self) -> list[Path]:
        return [*(path for path, _ in self.videos.values()), self.data]


class Listing:
    """`cameras` are the video features that the options want, and an episode has the files of only those."""

    def __init__(self, root: Path, options: ImportOptions) -> None:
        self.root = root
        with self.reading():
            self.info = read_json(root / "meta/info.json")
            self.version, self.fps = str(self.info["codebase_version"]), self.number("fps")
            if not re.fullmatch(r"v[23]\.\d+", self.version) or not self.fps > 0:
                raise DatasetError(
                    f"it is a LeRobotDataset {self.version} at {self.fps:g} fps; v2.x and v3.x are read."
                )
            self.features: dict[str, Any] = self.info["features"]
            self.videos = [key for key, feature in self.features.items() if feature.get("dtype") == "video"]
            self.cameras = [key for key in self.videos if is_wanted(key, options)]
            self.tasks = self._tasks()
            self.episodes = sorted(map(self.episode, self._rows()), key=lambda episode: episode.number)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Words whatever goes wrong with the metadata."""
        try:
            with naming(str(self.root)):
                try:
                    yield
                except KeyError as error:
                    raise DatasetError(f"its meta folder is damaged: {error!s:.80} is missing.") from error
                except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
                    raise DatasetError(f"its meta folder is damaged ({error!r:.80}).") from error
        except LeRobotRLError:
            check_no_pointers(self.root / "meta")
            raise

    def number(self, key: str, default: float = math.nan) -> float:
        with contextlib.suppress(TypeError, ValueError):
            if math.isfinite(number := float(self.info.get(key, default))):
                return number
        raise DatasetError(f"'{key}' in meta/info.json is {self.info.get(key, 'missing')!s:.40}, but must be a number.")

    def file(self, template: str, **fields: Any) -> Path:
        if re.search(r"\{[^}]*(\d{3}|[.\[])", self.info[template]):
            raise DatasetError(f"'{template}' in info.json is not a plain pattern.")
        relative = Path(self.info[template].format(**fields))
        if relative.is_absolute() or ".." in relative.parts:
            raise DatasetError(f"'{template}' in info.json points outside the dataset.")
        return self.root / relative

    def pattern(self, template: str, **fields: str) -> str:
        """A glob for a template's files, below the root. Fields that are not given may be anything."""
        return re.sub(r"\{(\w*)[^}]*\}", lambda field: fields.get(field[1], "*"), self.info[template])

    def episode(self, row: dict[str, Any]) -> ListedEpisode:
        number, task = int(row["episode_index"]), (row.get("tasks") or [None])[0]
        try:
            data = self.file("data_path", **self._fields(row, "data"))
        except KeyError:  # its rows are searched for
            data = self.root / "data" / f"episode_{number}.parquet"
        clips = {}
        for key in self.cameras:
            path = self.file("video_path", **self._fields(row, f"videos/{key}"), **dict.fromkeys(_CAMERA_FIELDS, key))
            if self._has_a_video_per_episode and f"videos/{key}/from_timestamp" not in row:
                clips[key] = path, _WHOLE_FILE
                continue
            start, stop = row[f"videos/{key}/from_timestamp"], row.get(f"videos/{key}/to_timestamp", math.inf)
            clips[key] = path, VideoSpan(float(start), float(stop))
        return ListedEpisode(number, int(row["length"]), data, clips, task if isinstance(task, str) else None)

    @property
    def needs_no_list(self) -> bool:
        """Whether its rows alone say all about its episodes."""
        return not self.cameras or self._has_a_video_per_episode

    def data_files(self) -> list[Path]:
        """All that may hold steps, whatever the metadata says."""
        files = (path for path in self.root.rglob("*.parquet") if path.relative_to(self.root).parts[0] != "meta")
        return sorted((path for path in files if path.is_file()), key=natural_order)

    @functools.cached_property
    def _has_a_video_per_episode(self) -> bool:
        return not set(re.findall(r"\{(\w+)", self.info["video_path"])).isdisjoint(_EPISODE_FIELDS)

    def _fields(self, row: dict[str, Any], prefix: str) -> dict[str, int]:
        """For a path's placeholders, under LeRobot's names of any version and those that people write by hand."""
        number = int(row["episode_index"])
        chunk = row.get(f"{prefix}/chunk_index", number // int(self.number("chunks_size", 1000)))
        fields = dict.fromkeys(_EPISODE_FIELDS, number) | dict.fromkeys(_CHUNK_FIELDS, chunk)
        return fields | ({"file_index": row[f"{prefix}/file_index"]} if f"{prefix}/file_index" in row else {})

    def _rows(self) -> Iterator[dict[str, Any]]:
        lines = self.root / "meta/episodes.jsonl"
        tables = sorted([*self.root.glob("meta/episodes/**/*.parquet"), *self.root.glob("meta/episodes.parquet")])
        if lines.exists() and (self.version.startswith("v2") or not tables):
            yield from _json_lines(lines)
            return
        for path in tables:
            if not is_unfinished(path):  # whose episodes then count as missing
                with naming(path.name):
                    table = read_table(path)
                yield from table.select(
                    [name for name in table.column_names if not name.startswith("stats/")]
                ).to_pylist()

    def _tasks(self) -> dict[int, str]:
        """Each sentence, by its `task_index`."""
        rows: Any = []
        if (path := self.root / "meta/tasks.parquet").exists() and not is_unfinished(path):
            with naming(path.name):
                rows = read_table(path).to_pylist()
        elif (path := self.root / "meta/tasks.jsonl").exists():
            rows = _json_lines(path)
        # pandas names the column of sentences after its index, which may have no name.
        return {int(row["task_index"]): text for row in rows for text in row.values() if isinstance(text, str)}


def is_wanted(key: str, options: ImportOptions) -> bool:
    role, path = role_of(key, options)
    return role != "dropped" and wants_camera(".".join(path), options)


def with_leeway(episodes: list[ListedEpisode], fps: float) -> list[ListedEpisode]:
    """A listed span may be one frame short. It gets the frame after it, unless another episode begins there."""
    starts = {(file, np.rint(span.start * fps)) for episode in episodes for file, span in episode.videos.values()}
    for episode in episodes:
        for key, (file, span) in episode.videos.items():
            if (file, np.rint(span.stop * fps)) not in starts:
                episode.videos[key] = file, span._replace(stop=span.stop + 1 / fps)
    return episodes


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Without a last line that an interrupted recording left half written."""
    *lines, last = path.read_bytes().split(b"\n")
    yield from (json.loads(line) for line in lines if line.strip())
    if last.rstrip().endswith(b"}"):
        yield json.loads(last)
