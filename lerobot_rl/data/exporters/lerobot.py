"""Episodes as a LeRobotDataset v3.0.

Two files of ours, both of version 1, hold what the format has no place for. LeRobot ignores them.

- `meta/lerobot_rl.json` has the data spec's `units`, `cameras`, `env`, `joint_limits` and `joint_zeros`, and `robot` if
  that is not the `robot_type`.
- `meta/lerobot_rl_episodes.json` has lists with an entry for each episode: `length`, and any of `terminated`, `success`
  and `judgement` that the columns do not show. An entry applies only to an episode of that length.

A buffer that was made from a LeRobotDataset keeps that dataset's features under `lerobot_layout` in its metadata.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.data.exporters import lerobot_video
from lerobot_rl.data.exporters.lerobot_ends import Ends
from lerobot_rl.data.exporters.lerobot_features import Features, Rows, plain_rate
from lerobot_rl.data.exporters.lerobot_layout import Layout
from lerobot_rl.data.exporters.lerobot_stats import Stats, stats_by_episode
from lerobot_rl.data.exporters.lerobot_video import FILES_PER_CHUNK, VIDEO_PATH, CameraFiles, place_of
from lerobot_rl.data.readers.lerobot_spec import NOTES, NOTES_FORMAT, NOTES_VERSION
from lerobot_rl.durable import write_json
from lerobot_rl.errors import ConfigError, DatasetError, import_extra
from lerobot_rl.spec.data_spec import DEGREES, OF_RANGE, PERCENT, DataSpec, units_in_words
from lerobot_rl.spec.episode import ACTION, Columns, Field, is_next_observation, key_name
from lerobot_rl.spec.metadata import split_metadata
from lerobot_rl.store.episode_store import EpisodeStore

FORMAT_VERSION = "v3.0"

_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_BYTES_PER_FILE = 1 << 30  # before compression
_BYTES_PER_ROW_GROUP = 1 << 25  # likewise
_BYTES_TOGETHER = 1 << 20  # of short episodes, if all were as long as the longest of them
_TASK_COLUMNS = (("task_index", "int64", "int64"), ("task", "unicode", "object"))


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
    episodes: Iterable[Columns],
    root: Path,
    facts: Mapping[str, Any],
    *,
    task: str,
    video: bool | None,
    layout: Layout | None,
) -> list[str]:
    """Returns what the format cannot keep. `facts` holds the data spec of the episodes that have arrived."""
    episodes = iter(episodes)
    first = next(episodes)
    if "fps" not in facts:
        raise ConfigError("A LeRobotDataset needs a frame rate, and the source has none. Pass fps=.")
    data_spec = DataSpec.from_json(facts)
    if layout and layout.data_spec:
        conflict = data_spec.conflict(layout.data_spec, ("the episodes", "the dataset that like= names"))
        if conflict:
            raise DatasetError(f"Cannot export: {conflict}. units=, fps= or crop= may make them agree.")
    columns = {key: column for key, column in split_metadata(first)[0].items() if not is_next_observation(key)}
    features = Features(columns, data_spec, layout, video)
    with contextlib.ExitStack() as stack:
        export = _Export(root, plain_rate(data_spec), features, stack)
        named = export.named(itertools.chain([first], episodes), task)
        for number, group in itertools.groupby(named, lambda episode: episode.file):
            export.write_file(number, group)
    data_spec = DataSpec.from_json(facts)
    info = export.write_meta(data_spec, _robot_type(data_spec, layout))
    if layout:
        _compare(info, layout)
    return list(export.losses(data_spec))


def _robot_type(data_spec: DataSpec, layout: Layout | None) -> str | None:
    """LeRobot has one name for both SO arms."""
    if layout:
        return layout.robot_type
    return "so_follower" if data_spec.family == "so" else data_spec.robot


def _compare(info: Mapping[str, Any], layout: Layout) -> None:
    """Say why LeRobot would not merge the export with the dataset that has this layout."""
    ours, theirs = info["features"], layout.features
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    differing = ", ".join(names if info["fps"] == layout.fps else ["fps"])
    if differing and layout.is_binding:
        raise DatasetError(
            f"The episodes differ from the dataset that like= names in {differing}. See keys=, resize= and fps=."
        )
    if differing:
        advice = " (like=SOURCE leaves out what that lacks)" if ours.keys() - theirs.keys() else ""
        print(f"  LeRobot will not merge this with its source: they differ in {differing}{advice}", file=sys.stderr)


class _Export:
    def __init__(self, root: Path, fps: float, features: Features, stack: contextlib.ExitStack) -> None:
        self._arrow = import_extra("pyarrow", "lerobot")
        self._parquet = import_extra("pyarrow.parquet", "lerobot")
        self._root = root
        self._fps = fps
        self._features = features
        self._ends = Ends(features.names.keys())
        self._videos = {
            name: stack.enter_context(CameraFiles(root, camera, fps))
            for name, camera in features.cameras.items()
            if camera.is_video
        }
        self._fields: dict[str, Field] = {}
        self._stats: dict[str, Stats] = {}
        self._tasks: dict[str, int] = {}
        self._episodes: list[Any] = []  # tables, each of which lists one or several
        self._frames = 0

    def named(self, episodes: Iterable[Columns], task: str) -> Iterator[_Episode]:
        file, seconds, size = 0, 0.0, 0
        for number, episode in enumerate(episodes):
            steps, metadata = split_metadata(episode)
            sentence = task or ("" if metadata.task is None else str(metadata.task))
            steps = self._ends.as_rows(steps, metadata.values)
            frames = np.arange(len(steps[ACTION]))
            counters: Rows = {
                "timestamp": (frames / self._fps).astype(np.float32),
                "frame_index": frames,
                "episode_index": np.full_like(frames, number),
                "index": self._frames + frames,
                "task_index": np.full_like(frames, self._tasks.setdefault(sentence, len(self._tasks))),
            }
            rows = self._features.rows_of(steps, counters)
            if not number:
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
                table = self._arrow.table({name: self._array(name, column) for name, column in rows.items()})
                open_writer(table.schema).write_table(table)

            for group in _short_ones_together(episodes, has_camera=bool(self._features.cameras)):
                entries = self._write_together(group, write) if group[1:] else self._write_alone(group[0], write)
                self._episodes.append(self._arrow.table(self._describe(group, place) | entries))

    def _write_alone(self, episode: _Episode, write: Callable[[Rows], None]) -> dict[str, Any]:
        """Returns its statistics, and where its videos are, as columns of the list of episodes."""
        rows = episode.rows
        stats = {name: self._new_stats(name) for name in rows}
        in_table = self._in_table(rows)
        entry: dict[str, Any] = {}
        for name, files in self._videos.items():
            entry |= files.add(rows[name], stats[name])
        for group in _row_groups(in_table, self._features.cameras):
            for name, column in group.items():
                stats[name].add(column)
            write(group)
        for name, own in stats.items():
            self._stats_of(name).merge(own)
            entry |= {f"stats/{name}/{what}": value for what, value in own.result().items()}
        return {name: [value] for name, value in entry.items()}

    def _write_together(self, episodes: list[_Episode], write: Callable[[Rows], None]) -> dict[str, Any]:
        """As one row group. Returns their statistics."""
        rows = {name: np.concatenate([episode.rows[name] for episode in episodes]) for name in episodes[0].rows}
        write(rows)
        lengths = np.array([episode.length for episode in episodes])
        stats = {}
        for name, column in rows.items():
            self._stats_of(name).add(column)
            for what, values in stats_by_episode(column, lengths).items():
                stats[f"stats/{name}/{what}"] = self._lists(values)
        return stats

    def _lists(self, column: np.ndarray) -> Any:
        """As Arrow would make of `column.tolist()`."""
        values = self._arrow.array(column.reshape(-1))
        for size in reversed(column.shape[1:]):
            values = self._arrow.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)
        return values

    def _stats_of(self, name: str) -> Stats:
        """Over all episodes."""
        if name not in self._stats:
            self._stats[name] = self._new_stats(name)
        return self._stats[name]

    def _new_stats(self, name: str) -> Stats:
        camera = self._features.cameras.get(name)
        return camera.new_stats() if camera else Stats(self._fields[name])

    def write_meta(self, data_spec: DataSpec, robot_type: str | None) -> dict[str, Any]:
        """Returns what it wrote to info.json."""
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
        codecs = {name: files.codec for name, files in self._videos.items()}
        info = {
            "codebase_version": FORMAT_VERSION,
            "robot_type": robot_type,
            "total_episodes": len(episodes),
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{len(episodes)}"},
            "data_path": _DATA,
            "video_path": VIDEO_PATH if self._videos else None,
            "features": self._features.described(self._fields, data_spec, codecs),
        }
        write_json(self._root / "meta/info.json", info)
        self._write_notes(data_spec, robot_type)
        self._ends.write(self._root)
        return info

    def _write_notes(self, data_spec: DataSpec, robot_type: str | None) -> None:
        names = {key_name(key): name for key, name in self._features.names.items()}
        notes = dataclasses.replace(
            data_spec,
            fps=None,
            robot=None if data_spec.robot == robot_type else data_spec.robot,
            names={},
            units={names[key]: value for key, value in data_spec.units.items() if key in names},
            features={},
            render_fps=None,
        )
        write_json(self._root / NOTES, {"format": NOTES_FORMAT, "version": NOTES_VERSION} | notes.to_json())

    def losses(self, data_spec: DataSpec) -> Iterator[str]:
        yield from self._ends.losses()
        if unread := self._features.unread():
            yield f"the source's {', '.join(unread)}, which the import leaves out unless keys= names it"
        if self._features.left_out:
            yield f"{', '.join(map(key_name, self._features.left_out))}, which the dataset in like= lacks"
        if any(files.encoded and self._fields[name].is_image for name, files in self._videos.items()):
            yield "exact pixel values, since video is lossy (video=False keeps them)"
        if data_spec.env.get("id") == "robot" and OF_RANGE in (units := data_spec.units.get("action", [])):
            yield (
                f"a form that LeRobot can replay: the actions stay in {units_in_words(units)}, since only a recording "
                "with control=joints and one calibration converts to its units"
            )

    def _in_table(self, rows: Rows) -> Rows:
        return {name: column for name, column in rows.items() if name not in self._videos}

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

    def _array(self, name: str, column: np.ndarray) -> Any:
        arrow = self._arrow
        camera = self._features.cameras.get(name)
        if camera:
            kind = arrow.struct([("bytes", arrow.binary()), ("path", arrow.string())])
            return arrow.array([{"bytes": camera.image_file(frame), "path": None} for frame in column], kind)
        values = arrow.array(column.reshape(-1))
        for size in reversed(column.shape[1:] if column.shape[1:] != (1,) else ()):
            values = arrow.FixedSizeListArray.from_arrays(values, size)
        return values

    def _open(self, name: str, schema: Any) -> Any:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        return self._parquet.ParquetWriter(self._root / name, schema)


def _row_bytes(rows: Rows) -> int:
    return sum(Field.of(column).nbytes for column in rows.values())


def _short_ones_together(episodes: Iterable[_Episode], *, has_camera: bool) -> Iterator[list[_Episode]]:
    """One with a camera is given alone and at once, since its frames can be read only until the next is asked for."""
    group: list[_Episode] = []
    longest = most_rows = 0
    for episode in episodes:
        if not group:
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


def _row_groups(rows: Rows, cameras: Collection[str]) -> Iterator[Rows]:
    """Stretches of an episode that fit in memory, with their frames read."""
    count = max(_BYTES_PER_ROW_GROUP // _row_bytes(rows), 1)
    streams = {name: iter(column) for name, column in rows.items() if name in cameras}
    for start in range(0, len(rows["index"]), count):
        group = {name: column[start : start + count] for name, column in rows.items()}
        yield group | {name: np.stack(list(itertools.islice(frames, count))) for name, frames in streams.items()}
