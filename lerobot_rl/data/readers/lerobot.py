"""LeRobotDataset v2.x (a file per episode) and v3.0 (many episodes per file), without the `lerobot` package."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers.arrow import column_of
from lerobot_rl.data.readers.lerobot_depth import DepthFrames, distances
from lerobot_rl.data.readers.lerobot_listing import ListedEpisode, Listing, is_wanted
from lerobot_rl.data.readers.lerobot_notes import NotedEnds
from lerobot_rl.data.readers.lerobot_partial import rows_in, whole_episodes
from lerobot_rl.data.readers.lerobot_rows import EpisodeRows
from lerobot_rl.data.readers.lerobot_spec import STATE, describe
from lerobot_rl.data.readers.lerobot_video import cut_episode, open_video
from lerobot_rl.data.recording import ALIGNED, DeferredFrames, Recording, naming
from lerobot_rl.data.rules.keys import role_of
from lerobot_rl.data.rules.markers import numbers
from lerobot_rl.errors import DatasetError
from lerobot_rl.media.clips import Clip
from lerobot_rl.media.encoded import EncodedFrames


def read(root: Path, options: ImportOptions, report: Report) -> Iterator[Recording]:
    listing = Listing(root, options)
    rows = EpisodeRows(listing, report)
    with listing.reading():
        rows.mend_listing()
        episodes, fps = whole_episodes(listing, options, report), listing.fps
        depth = {key: distances(key, listing.features[key]) for key in listing.cameras}
    steps = sum(episode.length for episode in episodes if options.wants(episode.number))
    report.expected_steps = (report.expected_steps or 0) + steps
    with naming(str(root)):
        data_spec = describe(root, listing.info, [e.length for e in episodes], _joint_tables(episodes, listing))
    video_at = functools.lru_cache(len(listing.cameras))(open_video)  # episodes that share a file follow one another
    pictures = {key for key, feature in listing.features.items() if feature.get("dtype") in ("image", "video")}
    ends = NotedEnds(root)
    for episode in episodes:
        source = f"{root}, episode {episode.number}"
        with naming(source):
            columns = rows.columns(episode)
            unread = _unread(listing.features, {*columns, *listing.cameras}, options)
            columns = _task_column(columns, episode, listing.tasks) | columns
            for key, (file, span) in episode.videos.items():
                video, timestamps = video_at(file), _timestamps(columns, episode.length, fps, options)
                cut = functools.cache(functools.partial(cut_episode, video, span, timestamps, fps, report))
                if (metres := depth[key]) is None:
                    columns[key] = DeferredFrames(episode.length, video.size, functools.partial(_frames, cut))
                else:
                    columns[key] = DepthFrames(key, video.size, episode.length, cut, metres, options, report)
        recording = Recording(source, f"LeRobotDataset {listing.version}", columns, True, episode.number, fps)
        recording.numbered = recording.keeps_last_row = True
        recording.unread, recording.data_spec = unread, data_spec
        recording.timing, recording.pictures = ALIGNED, pictures
        yield ends.added_to(recording)


def _frames(cut: Callable[[], Clip]) -> EncodedFrames:
    return EncodedFrames.of_clip(cut())


def _joint_tables(episodes: list[ListedEpisode], listing: Listing) -> Iterator[dict[str, Any]]:
    """The states in each data file."""
    for path in dict.fromkeys(episode.data for episode in episodes):
        with naming(path.name):
            table = rows_in(path, listing)
        yield {name: column_of(name, table[name]) for name in table.column_names if name == STATE}


def _task_column(columns: dict[str, Any], episode: ListedEpisode, tasks: dict[int, str]) -> dict[str, Any]:
    """Each row's sentence; or else the one that is listed for the episode."""
    indices = numbers(columns.get("task_index"), episode.length)
    if indices is not None and tasks.keys() >= set(indices.tolist()):
        return {"task": [tasks[index] for index in indices.tolist()]}
    return {} if episode.task is None else {"task": episode.task}


def _timestamps(columns: dict[str, Any], length: int, fps: float, options: ImportOptions) -> np.ndarray:
    if "timestamp" not in columns or role_of("timestamp", options)[0] == "dropped":
        return np.arange(length) / fps
    timestamps = numbers(columns["timestamp"], length)
    return np.full(length, np.nan) if timestamps is None else timestamps  # refused if the episode is wanted


def _unread(features: dict[str, Any], read: set[str], options: ImportOptions) -> tuple[str, ...]:
    """The listed features that are not read, none of which may be a wanted observation."""
    missing = (key for key in features if key not in read)
    unread = tuple(key for key in missing if not any(name.startswith(f"{key}.") for name in read))
    for key in unread:
        if role_of(key, options)[0] in ("now", "loose now") and is_wanted(key, options):
            raise DatasetError(
                f"it has no '{key}', whose dtype in meta/info.json is {features[key].get('dtype')!r:.40} "
                f"rather than 'video'. Correct that, or pass keys={{'{key}': None}}."
            )
    return unread
