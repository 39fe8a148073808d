"""Episodes as a LeRobotDataset v3.0."""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from lerobot_rl.data.exporters import last_row, lerobot_video
from lerobot_rl.data.exporters.lerobot_stats import Stats, stats_by_episode
from lerobot_rl.data.exporters.lerobot_video import FILES_PER_CHUNK, VIDEO_PATH, CameraFiles, place_of
from lerobot_rl.data.readers.lerobot_spec import NOTES, NOTES_FORMAT, NOTES_VERSION
from lerobot_rl.data.rules.described import lerobot_key
from lerobot_rl.durable import write_json
from lerobot_rl.errors import ConfigError, import_extra
from lerobot_rl.spec.data_spec import DEGREES, OF_RANGE, PERCENT, DataSpec, units_in_words
from lerobot_rl.spec.episode import (
    ACTION,
    JUDGEMENT,
    SUCCESS,
    TRUNCATED,
    Columns,
    Field,
    Key,
    is_next_observation,
    key_name,
)
from lerobot_rl.spec.metadata import split_metadata
from lerobot_rl.store.episode_store import EpisodeStore

_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_BYTES_PER_FILE = 1 << 30  # before compression
_BYTES_PER_ROW_GROUP = 1 << 25  # likewise
_BYTES_TOGETHER = 1 << 20  # of short episodes, if all were as long as the longest of them
_TASK_COLUMNS = (("task_index", "int64", "int64"), ("task", "unicode", "object"))

Rows = dict[str, np.ndarray]


class _Episode(NamedTuple):
    file: int
    task: str
    rows: Rows  # under LeRobot's names

    @property
    def length(self) -> int:
        return len(self.rows["index"])


def lerobot_units(buffers: Sequence[Path]) -> str | None:
    """For our own recordings by joints, the units in which LeRobot drives that kind of arm unless told otherwise."""
    for buffer in buffers:
        data_spec = EpisodeStore(buffer).salvaged_data_spec()
        if data_spec.joint_limits and set(data_spec.units.get("action", ())) == {OF_RANGE}:
            return PERCENT if data_spec.family == "koch" else DEGREES
    return None


def write_lerobot(
    episodes: Iterable[Columns], root: Path, facts: Mapping[str, Any], *, task: str, video: bool
) -> list[str]:
    """Returns what the format cannot keep. `facts` holds the data spec of the episodes that have arrived."""
    episodes = iter(episodes)
    first = next(episodes)
    if "fps" not in facts:
        raise ConfigError("A LeRobotDataset needs a frame rate, and the source has none. Pass fps=.")
    with contextlib.ExitStack() as stack:
        export = _Export(root, DataSpec.from_json(facts), video, stack)
        named = export.named(itertools.chain([first], episodes), task)
        for number, group in itertools.groupby(named, lambda episode: episode.file):
            export.write_file(number, group)
    data_spec = DataSpec.from_json(facts)
    export.write_meta(data_spec)
    return list(export.losses(data_spec))


class _Export:
    def __init__(self, root: Path, data_spec: DataSpec, video: bool, stack: contextlib.ExitStack) -> None:
        assert data_spec.fps
        self._arrow, self._parquet = import_extra("pyarrow", "lerobot"), import_extra("pyarrow.parquet", "lerobot")
        self._root, self._video, self._stack = root, video, stack
        self._fps = int(data_spec.fps) if data_spec.fps == int(data_spec.fps) else data_spec.fps
        self._spellings = data_spec.features
        self._names: dict[str, str] = {}  # LeRobot's, by our dotted keys
        self._fields: dict[str, Field] = {}
        self._cameras: dict[str, CameraFiles] = {}
        self._stats: dict[str, Stats] = {}
        self._tasks: dict[str, int] = {}
        self._episodes: list[Any] = []  # tables, each of which lists one or several
        self._frames = self._unfinished = self._truncated = 0
        self._left_out: dict[str, None] = {}

    def named(self, episodes: Iterable[Columns], task: str) -> Iterator[_Episode]:
        file, seconds, size = 0, 0.0, 0
        for number, episode in enumerate(episodes):
            steps, episode_metadata = split_metadata(episode)
            sentence = task or ("" if episode_metadata.task is None else str(episode_metadata.task))
            rows = {
                self._name(key, column): column for key, column in self._rows_of(steps, episode_metadata.values).items()
            }
            frames = np.arange(len(rows[self._name(ACTION, steps[ACTION])]))
            rows["timestamp"] = (frames / self._fps).astype(np.float32)
            rows |= {
                "frame_index": frames,
                "episode_index": np.full_like(frames, number),
                "index": self._frames + frames,
            }
            rows["task_index"] = np.full_like(frames, self._tasks.setdefault(sentence, len(self._tasks)))
            rows = {name: column[:, None] if column.ndim == 1 else column for name, column in rows.items()}
            if not number:  # the importer gives every episode the same fields
                self._fields = {name: Field.of(column) for name, column in rows.items()}
                row_bytes = _row_bytes(self._in_table(rows))
            self._frames += len(frames)
            yield _Episode(file, sentence, rows)
            seconds, size = seconds + len(frames) / self._fps, size + len(frames) * row_bytes
            if seconds > lerobot_video.SECONDS_PER_FILE or size > _BYTES_PER_FILE:
                file, seconds, size = file + 1, 0, 0

    def write_file(self, number: int, episodes: Iterable[_Episode]) -> None:
        place = place_of(number)
        with contextlib.ExitStack() as stack:
            open_writer = functools.cache(lambda schema: stack.enter_context(self._open(_DATA.format(**place), schema)))

            def write(rows: Rows) -> None:
                table = self._arrow.table({name: self._array(column) for name, column in rows.items()})
                open_writer(table.schema).write_table(table)

            for group in _short_ones_together(episodes):
                entries = self._write_together(group, write) if group[1:] else self._write_alone(group[0], write)
                self._episodes.append(self._arrow.table(self._describe(group, place) | entries))

    def _write_alone(self, episode: _Episode, write: Callable[[Rows], None]) -> dict[str, Any]:
        """Returns its statistics, and where its videos are, as columns of the list of episodes."""
        rows = episode.rows
        stats = {name: Stats(Field.of(column)) for name, column in rows.items()}
        in_table = self._in_table(rows)
        entry: dict[str, Any] = {}
        for name in (name for name in rows if name not in in_table):
            entry |= self._camera(name).add(rows[name], stats[name])
        for group in _row_groups(in_table):
            for name, column in group.items():
                stats[name].add(column)
            write(group)
        for name, own in stats.items():
            self._stats_of(name, rows[name]).merge(own)
            entry |= {f"stats/{name}/{what}": value for what, value in own.result().items()}
        return {name: [value] for name, value in entry.items()}

    def _write_together(self, episodes: list[_Episode], write: Callable[[Rows], None]) -> dict[str, Any]:
        """As one row group. Returns their statistics."""
        rows = {name: np.concatenate([episode.rows[name] for episode in episodes]) for name in episodes[0].rows}
        write(rows)
        lengths = np.array([episode.length for episode in episodes])
        stats = {}
        for name, column in rows.items():
            self._stats_of(name, column).add(column)
            for what, values in stats_by_episode(column, lengths).items():
                stats[f"stats/{name}/{what}"] = self._lists(values)
        return stats

    def _lists(self, column: np.ndarray) -> Any:
        """As Arrow would make of `column.tolist()`."""
        values = self._arrow.array(column.reshape(-1))
        for size in reversed(column.shape[1:]):
            values = self._arrow.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)
        return values

    def _stats_of(self, name: str, column: np.ndarray) -> Stats:
        """Over all episodes."""
        if name not in self._stats:
            self._stats[name] = Stats(Field.of(column))
        return self._stats[name]

    def write_meta(self, data_spec: DataSpec) -> None:
        episodes = self._arrow.concat_tables(self._episodes, promote_options="permissive").combine_chunks()
        # LeRobot reads this through pandas, and expects the text as the index.
        columns = [
            {"name": n, "field_name": n, "pandas_type": t, "numpy_type": d, "metadata": None}
            for n, t, d in _TASK_COLUMNS
        ]
        pandas = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})
        listed = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        tasks = self._arrow.table(listed, metadata={"pandas": pandas})
        for name, table in (("meta/episodes/chunk-000/file-000.parquet", episodes), ("meta/tasks.parquet", tasks)):
            with self._open(name, table.schema) as writer:
                writer.write_table(table)
        write_json(self._root / "meta/stats.json", {name: stats.result() for name, stats in self._stats.items()})
        names = {self._names[key]: value for key, value in data_spec.names.items() if key in self._names}
        info = {
            "codebase_version": "v3.0",
            "robot_type": data_spec.robot,
            "total_episodes": len(episodes),
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{len(episodes)}"},
            "data_path": _DATA,
            "video_path": VIDEO_PATH if self._cameras else None,
            "features": {name: self._feature(name, names.get(name)) for name in self._fields},
        }
        write_json(self._root / "meta/info.json", info)
        units = {self._names[key]: value for key, value in data_spec.units.items() if key in self._names}
        if notes := dataclasses.replace(
            data_spec, fps=None, robot=None, names={}, units=units, features={}, render_fps=None
        ).to_json():
            write_json(self._root / NOTES, {"format": NOTES_FORMAT, "version": NOTES_VERSION} | notes)

    def losses(self, data_spec: DataSpec) -> Iterator[str]:
        if self._unfinished:
            dropped = f"; reading it back drops the last step of the {self._truncated:,} truncated ones"
            final = f"the observation after each of the {self._unfinished:,} episodes' last steps"
            yield final + dropped if self._truncated else final
        if any(camera.encoded for camera in self._cameras.values()):
            yield "exact pixel values, since video is lossy (video=False keeps them)"
        if self._left_out:
            yield f"the values that are given once per episode: {', '.join(self._left_out)}"
        if data_spec.env.get("id") == "robot" and OF_RANGE in (units := data_spec.units.get("action", [])):
            yield (
                f"a form that LeRobot can replay: the actions stay in {units_in_words(units)}, since only a recording "
                "with control=joints and one calibration converts to its units"
            )

    def _rows_of(self, steps: Columns, values: Mapping[str, Any]) -> Columns:
        own = {last_row.STEP, *last_row.NAMES.values()}
        if steps[SUCCESS].any():  # which says all that a person's judgement would
            own.add(JUDGEMENT)
        self._left_out |= dict.fromkeys(name for name in values if name not in own)
        if rows := last_row.with_last_row(steps, values):
            return rows
        self._unfinished += 1
        self._truncated += int(steps[TRUNCATED][-1, 0])
        return {key: column for key, column in steps.items() if not is_next_observation(key)}

    def _name(self, key: Key, column: np.ndarray) -> str:
        ours = key_name(key)
        if ours not in self._names:
            # LeRobot finds frames by its own `timestamp`, which must be the nominal time.
            usual = "recorded_timestamp" if key == ("timestamp",) else lerobot_key(key, Field.of(column))
            self._names[ours] = self._spellings.get(ours, usual)
        return self._names[ours]

    def _in_table(self, rows: Rows) -> Rows:
        return {name: column for name, column in rows.items() if not (self._video and Field.of(column).is_image)}

    def _camera(self, name: str) -> CameraFiles:
        if name not in self._cameras:
            self._cameras[name] = self._stack.enter_context(CameraFiles(self._root, name, self._fps))
        return self._cameras[name]

    def _describe(self, episodes: list[_Episode], place: Mapping[str, int]) -> dict[str, Any]:
        """Columns of the list of episodes."""
        starts = np.array([episode.rows["index"][0, 0] for episode in episodes])
        lengths = np.array([episode.length for episode in episodes])
        places = {f"data/{name}": value for name, value in place.items()}
        places |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        return {
            "episode_index": [int(episode.rows["episode_index"][0, 0]) for episode in episodes],
            "tasks": [[episode.task] for episode in episodes],
            "length": lengths,
            "dataset_from_index": starts,
            "dataset_to_index": starts + lengths,
            **{name: np.full_like(lengths, value) for name, value in places.items()},
        }

    def _feature(self, name: str, names: list[str] | None) -> dict[str, Any]:
        field = self._fields[name]
        if not field.is_image:
            return {"dtype": field.dtype.name, "shape": list(field.shape), "names": names}
        _, height, width = field.shape
        feature = {"shape": [height, width, 3], "names": ["height", "width", "channels"]}
        if name not in self._cameras:
            return feature | {"dtype": "image"}
        about = {"height": height, "width": width, "codec": self._cameras[name].codec, "fps": self._fps, "channels": 3}
        about |= {"pix_fmt": "yuv444p" if height % 2 or width % 2 else "yuv420p", "is_depth_map": False}
        info = {f"video.{name}": value for name, value in about.items()} | {"has_audio": False}
        return feature | {"dtype": "video", "info": info}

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


def _row_bytes(rows: Rows) -> int:
    return sum(Field.of(column).nbytes for column in rows.values())


def _short_ones_together(episodes: Iterable[_Episode]) -> Iterator[list[_Episode]]:
    """One with a camera is given alone and at once, since its frames can be read only until the next is asked for."""
    group: list[_Episode] = []
    longest = most_rows = 0
    for episode in episodes:
        if not group:
            has_camera = any(Field.of(column).is_image for column in episode.rows.values())
            most_rows = 0 if has_camera else _BYTES_TOGETHER // _row_bytes(episode.rows)
        longest = max(longest, episode.length)
        if group and (len(group) + 1) * longest > most_rows:
            yield group
            group = []
            longest = episode.length
        group.append(episode)
        if longest > most_rows:
            yield group
            group = []
            longest = 0
    if group:
        yield group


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
