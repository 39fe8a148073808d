"""LeRobotDataset v2.x (a file per episode) and v3.0 (many episodes per file), without the `lerobot` package."""

import contextlib
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.data.limits import check_size, size_limit
from lerobot_rl.data.options import ImportOptions, Report, number_ranges
from lerobot_rl.data.readers.lerobot_meaning import STATE, describe
from lerobot_rl.data.readers.lerobot_video import VideoSpan, cut_episode
from lerobot_rl.data.recording import DeferredFrames, Recording, StepList, check_is_data, naming
from lerobot_rl.data.rules.keys import role_of, wants_camera
from lerobot_rl.data.rules.markers import numbers
from lerobot_rl.durable import read_json
from lerobot_rl.errors import DatasetError, import_extra
from lerobot_rl.frames.mp4 import Mp4

_WHOLE_FILE = VideoSpan(0, math.inf)


class _Episode(NamedTuple):
    number: int
    length: int
    data: Path
    videos: dict[str, tuple[Path, VideoSpan]]


def read(root: Path, options: ImportOptions, report: Report) -> Iterator[Recording]:
    with naming(str(root)):
        try:
            info = read_json(root / "meta/info.json")
            version, fps = str(info["codebase_version"]), _number(info, "fps")
            if not re.fullmatch(r"v[23]\.\d+", version) or not fps > 0:
                raise DatasetError(f"it is a LeRobotDataset {version} at {fps:g} fps; v2.x and v3.x are read.")
            videos = [key for key, feature in info["features"].items() if feature.get("dtype") == "video"]
            wanted = [key for key in videos if _is_wanted(key, options)]
            depth = _depth_videos({key: info["features"][key] for key in wanted}, options, report)
            cameras = [key for key in wanted if key not in depth]
            episodes = _present(root, info, _with_leeway(_list_episodes(root, info, cameras), fps), options, report)
        except KeyError as error:
            raise DatasetError(f"its meta folder is damaged: {error!s:.80} is missing.") from error
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise DatasetError(f"its meta folder is damaged ({error!r:.80}).") from error
    steps = sum(episode.length for episode in episodes if options.wants(episode.number))
    report.expected_steps = (report.expected_steps or 0) + steps
    with naming(str(root)):
        meaning = describe(root, info, [episode.length for episode in episodes], _joint_tables(episodes))
    open_video = functools.lru_cache(len(cameras))(_open_video)  # episodes that share a file follow one another
    for path, group in itertools.groupby(episodes, lambda episode: episode.data):
        with naming(str(path)):
            table = _read_parquet(path)
            if "episode_index" not in table.column_names:
                raise DatasetError("it has no 'episode_index'.")
            episode_of_row = table["episode_index"].to_numpy()
            unread = (*depth, *_unread(info["features"], {*table.column_names, *wanted}, options))
        for episode in group:
            source = f"{root}, episode {episode.number}"
            with naming(source):
                rows = table.take(np.flatnonzero(episode_of_row == episode.number))
                if len(rows) != episode.length:
                    raise DatasetError(f"{path.name} has {len(rows)} rows for it, but its length is {episode.length}.")
                columns = {name: _column(name, rows[name]) for name in rows.column_names}
                for key, (file, span) in episode.videos.items():
                    video, timestamps = open_video(file), _timestamps(columns, episode.length, fps, options)
                    cut = functools.partial(cut_episode, video, span, timestamps, fps, report)
                    columns[key] = DeferredFrames(episode.length, video.size, cut)
            layout = f"LeRobotDataset {version}"
            yield Recording(
                source, layout, columns, True, episode.number, fps, numbered=True, unread=unread, meaning=meaning
            )


def _joint_tables(episodes: list[_Episode]) -> Iterator[dict[str, Any]]:
    """The states in each data file, with their episodes' numbers."""
    for path in dict.fromkeys(episode.data for episode in episodes):
        with naming(path.name):
            table = _read_parquet(path)
        yield {name: _column(name, table[name]) for name in (STATE, "episode_index") if name in table.column_names}


def _is_wanted(key: str, options: ImportOptions) -> bool:
    role, path = role_of(key, options)
    return role != "dropped" and wants_camera(".".join(path), options)


def _depth_videos(features: dict[str, Any], options: ImportOptions, report: Report) -> list[str]:
    """These hold 12-bit codes of distance, which decoding as colour would ruin. They are left out."""
    depth = []
    for key, feature in features.items():
        about = feature.get("info") or feature.get("video_info") or {}
        if about.get("is_depth_map") or about.get("video.is_depth_map"):
            if options.cameras is not None:
                raise DatasetError(f"'{key}' is depth video, which is not read. Leave it out of cameras=.")
            depth.append(key)
    report.count("depth videos left out, since only colour video is read", len(depth))
    return depth


def _timestamps(columns: dict[str, Any], length: int, fps: float, options: ImportOptions) -> np.ndarray:
    if "timestamp" not in columns or role_of("timestamp", options)[0] == "dropped":
        return np.arange(length) / fps
    timestamps = numbers(columns["timestamp"], length)
    return np.full(length, np.nan) if timestamps is None else timestamps  # refused if the episode is wanted


def _unread(features: dict[str, Any], read: set[str], options: ImportOptions) -> tuple[str, ...]:
    """The listed features that are not read, none of which may be a wanted observation."""
    unread = tuple(key for key in features if key not in read)
    for key in unread:
        if role_of(key, options)[0] in ("now", "loose now") and _is_wanted(key, options):
            raise DatasetError(
                f"it has no '{key}', whose dtype in meta/info.json is {features[key].get('dtype')!r:.40} "
                f"rather than 'video'. Correct that, or pass keys={{'{key}': None}}."
            )
    return unread


def _number(info: dict[str, Any], key: str, default: float = math.nan) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := float(info.get(key, default))):
            return number
    raise DatasetError(f"'{key}' in meta/info.json is {info.get(key, 'missing')!s:.40}, but must be a number.")


def _list_episodes(root: Path, info: dict[str, Any], cameras: list[str]) -> list[_Episode]:
    def file(template: str, **fields: Any) -> Path:
        if re.search(r"\{[^}]*(\d{3}|[.\[])", info[template]):
            raise DatasetError(f"'{template}' in info.json is not a plain pattern.")
        relative = Path(info[template].format(**fields))
        if relative.is_absolute() or ".." in relative.parts:
            raise DatasetError(f"'{template}' in info.json points outside the dataset.")
        return root / relative

    episodes = []
    for row in _episode_rows(root, info):
        number = int(row["episode_index"])
        if info["codebase_version"].startswith("v2"):
            fields = {"episode_index": number, "episode_chunk": number // int(_number(info, "chunks_size", 1000))}
            data = file("data_path", **fields)
            clips = {key: (file("video_path", video_key=key, **fields), _WHOLE_FILE) for key in cameras}
        else:
            data = file("data_path", **_file_fields(row, "data"))
            clips = {
                key: (
                    file("video_path", video_key=key, **_file_fields(row, f"videos/{key}")),
                    _listed_span(row, key),
                )
                for key in cameras
            }
        episodes.append(_Episode(number, int(row["length"]), data, clips))
    return sorted(episodes, key=lambda episode: episode.number)


def _listed_span(row: dict[str, Any], key: str) -> VideoSpan:
    return VideoSpan(float(row[f"videos/{key}/from_timestamp"]), float(row.get(f"videos/{key}/to_timestamp", math.inf)))


def _with_leeway(episodes: list[_Episode], fps: float) -> list[_Episode]:
    """A listed span may be one frame short. It gets the frame after it, unless another episode begins there."""
    starts = {(file, np.rint(span.start * fps)) for episode in episodes for file, span in episode.videos.values()}
    for episode in episodes:
        for key, (file, span) in episode.videos.items():
            if (file, np.rint(span.stop * fps)) not in starts:
                episode.videos[key] = file, span._replace(stop=span.stop + 1 / fps)
    return episodes


def _file_fields(row: dict[str, Any], prefix: str) -> dict[str, int]:
    return {name: row[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}


def _episode_rows(root: Path, info: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if info["codebase_version"].startswith("v2"):
        if not (listing := root / "meta/episodes.jsonl").exists():
            raise DatasetError("meta/episodes.jsonl is missing.")
        yield from (json.loads(line) for line in listing.read_bytes().splitlines() if line.strip())
    for path in sorted(root.glob("meta/episodes/*/*.parquet")):
        with naming(path.name):
            table = _read_parquet(path)
        yield from table.select([name for name in table.column_names if not name.startswith("stats/")]).to_pylist()


def _present(
    root: Path, info: dict[str, Any], episodes: list[_Episode], options: ImportOptions, report: Report
) -> list[_Episode]:
    """The wanted episodes, all of whose files must be there unless `partial` is set."""
    total = int(_number(info, "total_episodes", 0))
    check_size("its list of episodes", total, 10**7)
    absent = {
        e.number: path for e in episodes for path in (*(v for v, _ in e.videos.values()), e.data) if not path.exists()
    }
    if len(episodes) < total:
        absent |= dict.fromkeys(set(range(total)) - {e.number for e in episodes}, root / "meta/episodes")
    present = [episode for episode in episodes if episode.number not in absent]
    report.unread |= absent.keys()
    if missing := [number for number in absent if options.wants(number)]:
        if not options.partial or not present:
            here = f"Episodes {number_ranges(e.number for e in present)} are here; partial=True loads those."
            raise DatasetError(
                f"episodes {number_ranges(missing)} are missing, beginning with the file "
                f"{absent[min(missing)].relative_to(root)}. {here if present else 'No episode is whole.'}"
            )
        report.count(f"missing episodes ({number_ranges(missing)})", len(missing))
    return present


def _read_parquet(path: Path) -> Any:
    arrow, parquet = import_extra("pyarrow", "lerobot"), import_extra("pyarrow.parquet", "lerobot")
    check_is_data(path)
    try:
        with parquet.ParquetFile(path) as file:
            groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            values = sum(group.column(n).num_values for group in groups for n in range(group.num_columns))
            claimed = max(sum(group.total_byte_size for group in groups), 4 * values)
            check_size("its contents", claimed, size_limit(path.stat().st_size))
            return file.read()
    except arrow.ArrowException as error:
        raise DatasetError(f"it is cut off or damaged ({error!s:.80}).") from error


def _column(name: str, column: Any) -> Any:
    types, compute = import_extra("pyarrow.types", "lerobot"), import_extra("pyarrow.compute", "lerobot")
    values = column.combine_chunks()
    if types.is_struct(values.type) and values.type.get_field_index("bytes") >= 0:
        return StepList(name, values.field("bytes").to_pylist())
    shape = [len(values)]
    while not values.null_count and hasattr(values.type, "value_type") and not types.is_dictionary(values.type):
        if len(sizes := compute.list_value_length(values).unique()) != 1:
            break
        shape.append(sizes[0].as_py())
        values = values.flatten()
    if values.null_count or not types.is_primitive(values.type):
        return column.to_pylist()  # slow, but the rules can then name the step that is ragged or missing
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _open_video(path: Path) -> Mp4:
    with naming(str(path)):
        check_is_data(path)
    return Mp4(path)
