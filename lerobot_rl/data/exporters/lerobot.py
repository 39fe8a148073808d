"""Episodes as a LeRobotDataset v3.0."""

import collections
import contextlib
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from lerobot_rl.data.merge import stored_meaning
from lerobot_rl.data.rules.lazy import batches
from lerobot_rl.durable import write_json
from lerobot_rl.episode import ACTION, TRUNCATED, Columns, Field, is_observation, is_twin, key_name
from lerobot_rl.errors import ConfigError, import_extra
from lerobot_rl.meaning import DEGREES, OF_RANGE, PERCENT
from lerobot_rl.replay.statistics import Moments
from lerobot_rl.video import VideoWriter

_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_PER_CHUNK = 1000
# LeRobot matches float32 timestamps to within 0.1 ms, which stops working in a file much longer than this.
_SECONDS_PER_FILE = 300
_BYTES_PER_FILE = 1 << 30  # before compression
_BYTES_PER_ROW_GROUP = 1 << 25  # likewise

Rows = dict[str, np.ndarray]


def lerobot_units(buffers: Sequence[Path]) -> str | None:
    """For our own recordings by joints, the units in which LeRobot drives that kind of arm unless told otherwise."""
    for meaning in map(stored_meaning, buffers):
        if meaning.joint_limits and set(meaning.units.get("action", ())) == {OF_RANGE}:
            return PERCENT if meaning.family == "koch" else DEGREES
    return None


def write_lerobot(
    episodes: Iterable[Columns], root: Path, facts: Mapping[str, Any], *, task: str, video: bool
) -> list[str]:
    """Returns what the format cannot keep. `facts` holds the frame rate by the time the first episode arrives."""
    episodes = iter(episodes)
    first = next(episodes)
    if "fps" not in facts:
        raise ConfigError("A LeRobotDataset needs a frame rate, and the source has none. Pass fps=.")
    export = _Export(root, facts["fps"], task, video)
    for number, group in itertools.groupby(export.rows(itertools.chain([first], episodes)), lambda item: item[0]):
        export.write_files(number, (rows for _, rows in group))
    export.write_meta()
    losses = [f"the observation after each of the {len(export.episodes):,} episodes' last steps"]
    if export.truncated:
        losses[0] += f"; reading it back drops the last step of the {export.truncated:,} truncated ones"
    if export.cameras and video:
        losses.append("exact pixel values, since video is lossy (video=False keeps them)")
    return losses


class _Export:
    def __init__(self, root: Path, fps: float, task: str, video: bool) -> None:
        self._arrow, self._parquet = import_extra("pyarrow", "lerobot"), import_extra("pyarrow.parquet", "lerobot")
        self._root, self._task, self._video = root, task, video
        self._fps = int(fps) if fps == int(fps) else fps
        self._fields: dict[str, Field] = {}
        self._moments: dict[str, Moments] = collections.defaultdict(Moments)
        self._frames = 0
        self.episodes: list[dict[str, Any]] = []
        self.truncated = 0

    @property
    def cameras(self) -> list[str]:
        return [name for name, field in self._fields.items() if field.is_image]

    def rows(self, episodes: Iterable[Columns]) -> Iterator[tuple[int, Rows]]:
        """Each episode under LeRobot's names, with the number of the file that it goes in."""
        file, seconds, size = 0, 0.0, 0
        for number, episode in enumerate(episodes):
            frames = np.arange(len(episode[ACTION]))
            rows = {_name(key, c): c for key, c in episode.items() if not is_twin(key)}
            rows["timestamp"] = (frames / self._fps).astype(np.float32)
            rows |= {"frame_index": frames, "episode_index": np.full_like(frames, number)}
            rows |= {"index": self._frames + frames, "task_index": np.zeros_like(frames)}
            rows = {name: column[:, None] if column.ndim == 1 else column for name, column in rows.items()}
            self._fields = {name: Field.of(column) for name, column in rows.items()}
            self._frames += len(frames)
            self.truncated += int(episode[TRUNCATED][-1, 0])
            yield file, rows
            seconds, size = seconds + len(frames) / self._fps, size + len(frames) * _row_bytes(rows)
            if seconds > _SECONDS_PER_FILE or size > _BYTES_PER_FILE:
                file, seconds, size = file + 1, 0, 0

    def write_files(self, number: int, episodes: Iterable[Rows]) -> None:
        place = dict(zip(("chunk_index", "file_index"), divmod(number, _FILES_PER_CHUNK), strict=True))
        with contextlib.ExitStack() as stack:
            # A keyframe every other frame, as LeRobot encodes them, keeps random access quick.
            videos = {
                camera: stack.enter_context(
                    VideoWriter(self._root / _VIDEO.format(video_key=camera, **place), self._fps, crf=18, keyframes=2)
                )
                for camera in self.cameras
                if self._video
            }
            writer, start = None, 0
            for rows in episodes:
                length, moments = len(rows["index"]), {name: Moments() for name in rows}
                for camera, encoder in videos.items():
                    _encode(rows[camera], encoder, moments[camera])
                for group in _row_groups({name: column for name, column in rows.items() if name not in videos}):
                    for name, column in group.items():
                        moments[name].add(column)
                    table = self._arrow.table({name: self._array(column) for name, column in group.items()})
                    writer = writer or stack.enter_context(self._open(_DATA.format(**place), table.schema))
                    writer.write_table(table)
                entry = self._describe(rows, moments) | {f"data/{name}": value for name, value in place.items()}
                times = {"from_timestamp": start / self._fps, "to_timestamp": (start + length) / self._fps}
                for camera in videos:
                    entry |= {f"videos/{camera}/{name}": value for name, value in (place | times).items()}
                self.episodes.append(entry)
                start += length

    def write_meta(self) -> None:
        episodes = self._arrow.Table.from_pylist(self.episodes)
        # LeRobot reads this through pandas, and expects the text as the index.
        columns = [
            {"name": n, "field_name": n, "pandas_type": t, "numpy_type": d, "metadata": None}
            for n, t, d in _TASK_COLUMNS
        ]
        pandas = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})
        tasks = self._arrow.table({"task_index": [0], "task": [self._task]}, metadata={"pandas": pandas})
        for name, table in (("meta/episodes/chunk-000/file-000.parquet", episodes), ("meta/tasks.parquet", tasks)):
            with self._open(name, table.schema) as writer:
                writer.write_table(table)
        stats = {name: self._stats(name, moments, self._frames) for name, moments in self._moments.items()}
        write_json(self._root / "meta/stats.json", stats)
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": len(self.episodes),
            "total_frames": self._frames,
            "total_tasks": 1,
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": _DATA,
            "video_path": _VIDEO if self._video and self.cameras else None,
            "features": {name: self._feature(field) for name, field in self._fields.items()},
        }
        write_json(self._root / "meta/info.json", info)

    def _describe(self, rows: Rows, by_name: dict[str, Moments]) -> dict[str, Any]:
        start, length = int(rows["index"][0, 0]), len(rows["index"])
        entry = {"episode_index": len(self.episodes), "tasks": [self._task], "length": length}
        entry |= {"dataset_from_index": start, "dataset_to_index": start + length}
        for name, moments in by_name.items():
            self._moments[name].merge(moments)
            entry |= {f"stats/{name}/{what}": value for what, value in self._stats(name, moments, length).items()}
        return entry | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}

    def _stats(self, name: str, moments: Moments, count: int) -> dict[str, Any]:
        scale = 255 if self._fields[name].is_image else 1
        return {what: (value / scale).tolist() for what, value in moments.result().items()} | {"count": [count]}

    def _feature(self, field: Field) -> dict[str, Any]:
        if not field.is_image:
            return {"dtype": field.dtype.name, "shape": list(field.shape), "names": None}
        _, height, width = field.shape
        feature = {"shape": [height, width, 3], "names": ["height", "width", "channels"]}
        about = {"height": height, "width": width, "codec": "h264", "fps": self._fps, "channels": 3}
        about |= {"pix_fmt": "yuv444p" if height % 2 or width % 2 else "yuv420p", "is_depth_map": False}
        info = {f"video.{name}": value for name, value in about.items()} | {"has_audio": False}
        return feature | ({"dtype": "video", "info": info} if self._video else {"dtype": "image"})

    def _array(self, column: np.ndarray) -> Any:
        arrow = self._arrow
        if Field.of(column).is_image:
            kind = arrow.struct([("bytes", arrow.binary()), ("path", arrow.string())])
            return arrow.array([{"bytes": _png(frame), "path": None} for frame in column], kind)
        values = arrow.array(column.reshape(-1))
        for size in reversed(column.shape[1:] if column.shape[1:] != (1,) else ()):
            values = arrow.FixedSizeListArray.from_arrays(values, size)
        return values

    def _open(self, name: str, schema: Any) -> Any:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        return self._parquet.ParquetWriter(self._root / name, schema)


_TASK_COLUMNS = (("task_index", "int64", "int64"), ("task", "unicode", "object"))


def _name(key: tuple[str, ...], column: np.ndarray) -> str:
    if key == ("timestamp",):  # LeRobot finds frames by this, so it must be the nominal time
        return "recorded_timestamp"
    return f"observation.images.{key[-1]}" if Field.of(column).is_image and is_observation(key) else key_name(key)


def _row_bytes(rows: Rows) -> int:
    return sum(Field.of(column).nbytes for column in rows.values())


def _encode(frames: np.ndarray, encoder: VideoWriter, moments: Moments) -> None:
    for batch in batches(frames):
        moments.add(batch)
        for frame in batch:
            encoder.write(frame.transpose(1, 2, 0))


def _row_groups(rows: Rows) -> Iterator[Rows]:
    """Stretches of an episode that fit in memory, with their frames read."""
    count = max(_BYTES_PER_ROW_GROUP // _row_bytes(rows), 1)
    cameras = {name: iter(column) for name, column in rows.items() if Field.of(column).is_image}
    for start in range(0, len(rows["index"]), count):
        group = {name: column[start : start + count] for name, column in rows.items()}
        yield group | {name: np.stack(list(itertools.islice(frames, count))) for name, frames in cameras.items()}


def _png(frame: np.ndarray) -> bytes:
    PIL.Image.fromarray(frame.transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()
