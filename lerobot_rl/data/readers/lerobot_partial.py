"""Which of a LeRobotDataset's episodes are whole, after a partial download or a recording that was killed.

LeRobot v3 finishes its Parquet files only when a recording ends, and lists episodes ten at a time. The rows and the
video of every saved episode are on disk all the same, so `partial=True` finds them there.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_size, size_limit
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers.arrow import read_parquet, read_table
from lerobot_rl.data.readers.foreign import is_pointer
from lerobot_rl.data.readers.lerobot_listing import ListedEpisode, Listing, with_leeway
from lerobot_rl.data.readers.lerobot_video import VideoSpan
from lerobot_rl.data.readers.unfinished_parquet import is_unfinished, with_footer
from lerobot_rl.data.rules.keys import camera_name
from lerobot_rl.errors import DatasetError, VideoError, import_extra, number_ranges
from lerobot_rl.media.mp4 import Mp4


def whole_episodes(listing: Listing, options: ImportOptions, report: Report) -> list[ListedEpisode]:
    """The episodes that have all their files. The wanted ones must, unless `partial` is set."""
    total, root = int(listing.number("total_episodes", 0)), listing.root
    check_size("its list of episodes", total, 10**7)
    episodes = {episode.number: episode for episode in listing.episodes}
    if options.partial and listing.version.startswith("v3"):
        episodes = _with_recovered(listing, episodes, total, report)
    fault_of = functools.cache(lambda path: _fault(path, options.partial))
    faults = {
        episode.number: f"the file {path.relative_to(root)}{fault}"
        for episode in episodes.values()
        for path in episode.files
        if (fault := fault_of(path)) is not None
    }
    if len(episodes) < total:
        faults |= dict.fromkeys(set(range(total)) - episodes.keys(), "their list in meta/episodes")
    whole = [episode for number, episode in sorted(episodes.items()) if number not in faults]
    report.unread |= faults.keys()
    if missing := [number for number in faults if options.wants(number)]:
        if not options.partial or not whole:
            advice = _advice(listing, whole, [episodes.get(number) for number in missing], options.partial)
            raise DatasetError(
                f"episodes {number_ranges(missing)} are missing, beginning with {faults[min(missing)]}. {advice}"
            )
        report.count(f"missing episodes ({number_ranges(missing)})", len(missing))
    with_leeway(list(episodes.values()), listing.fps)
    return whole


def rows_in(path: Path, listing: Listing) -> Any:
    """A data file's table, though it may lack its footer."""
    if not is_unfinished(path):
        return read_table(path)
    schema, widths = _schema(listing)
    limit = size_limit(path.stat().st_size)
    return read_parquet(import_extra("pyarrow", "lerobot").BufferReader(with_footer(path, schema, widths)), limit)


def _fault(path: Path, partial: bool) -> str | None:
    """What to say after the name of a file that cannot be used."""
    if not path.exists():
        return ""
    if is_pointer(path):
        return ", which is a Git LFS pointer (run `git lfs pull`)"
    if path.suffix == ".parquet":
        return ", which was cut off or never finished" if is_unfinished(path) and not partial else None
    return ", which is cut off" if partial and not len(_frame_times(path)) else None


def _advice(listing: Listing, whole: list[ListedEpisode], missing: list[ListedEpisode | None], partial: bool) -> str:
    advice = []
    if whole:
        advice.append(
            f"Episodes {number_ranges(episode.number for episode in whole)} are here; partial=True loads those."
        )
    elif not partial and any(map(is_unfinished, filter(Path.is_file, listing.root.glob(listing.pattern("data_path"))))):
        advice.append("Its recording was interrupted; partial=True saves the episodes that are whole.")
    listed = [episode for episode in missing if episode and _fault(episode.data, partial) is None]
    if len(listed) == len(missing):
        here = [key for key in listing.cameras if all(_fault(e.videos[key][0], partial) is None for e in listed)]
        advice.append(f"Only video is missing: cameras=[{','.join(map(camera_name, here))}] loads all without it.")
    return " ".join(advice) or "No episode is whole."


def _with_recovered(
    listing: Listing, listed: dict[int, ListedEpisode], total: int, report: Report
) -> dict[int, ListedEpisode]:
    """With the episodes that only the data files show, and without those that unfinished ones lack."""
    episodes = dict(listed)
    files = sorted(path for path in listing.root.glob(listing.pattern("data_path")) if not is_pointer(path))
    known = {episode.data for episode in listed.values()}
    found: dict[int, tuple[Path, int]] = {}
    for path in files:
        if path in known and len(listed) >= total and not is_unfinished(path):
            continue
        counts: dict[int, int] = {}
        with contextlib.suppress(DatasetError, KeyError):
            numbers, lengths = np.unique(rows_in(path, listing)["episode_index"].to_numpy(), return_counts=True)
            counts = dict(zip(numbers.tolist(), lengths.tolist(), strict=True))
        episodes = {n: e for n, e in episodes.items() if e.data != path or counts.get(n) == e.length}
        found |= {number: (path, length) for number, length in counts.items() if number not in listed}
    # Episodes follow one another in the videos, so each is placed by the one before it.
    for number, (path, length) in sorted(found.items()):
        before = episodes.get(number - 1)
        if not listing.cameras or before or number == 0:
            clips = {key: _clip_after(before, key, length, listing) for key in listing.cameras}
            if all(clips.values()):
                episodes[number] = ListedEpisode(number, length, path, clips)  # type: ignore[arg-type]
    report.count("episodes recovered from an interrupted recording", len(episodes.keys() - listed.keys()))
    return episodes


def _clip_after(before: ListedEpisode | None, key: str, length: int, listing: Listing) -> tuple[Path, VideoSpan] | None:
    """In the same file if that goes on, and else at the start of the next."""
    files, step = sorted(listing.root.glob(listing.pattern("video_path", video_key=key))), 1 / listing.fps
    path, start = (before.videos[key][0], before.videos[key][1].stop) if before else (None, 0.0)
    if path is None or not (_frame_times(path) > start - step / 2).any():
        path, start = next((file for file in files if path is None or file > path), None), 0.0
    span = VideoSpan(start, start + length * step)
    return (path, span) if path and (_frame_times(path) > span.stop - 1.5 * step).any() else None


def _frame_times(path: Path) -> np.ndarray:
    return _times(path, path.stat().st_mtime_ns) if path.exists() else np.zeros(0)


@functools.lru_cache(16)
def _times(path: Path, changed: int) -> np.ndarray:
    try:
        return Mp4(path).times
    except VideoError:
        return np.zeros(0)


def _schema(listing: Listing) -> tuple[Any, list[int]]:
    """The columns that LeRobot writes for these features, and how many values each leaf has in a row."""
    arrow, fields, widths = import_extra("pyarrow", "lerobot"), [], []
    for name, kind, shape in _features(listing):
        if kind == "image":
            fields.append((name, arrow.struct([("bytes", arrow.binary()), ("path", arrow.string())])))
            widths += [1, 1]
            continue
        try:
            column = arrow.type_for_alias(kind)
        except ValueError:
            raise DatasetError(f"'{name}' has the dtype {kind:.40}, whose layout is not known.") from None
        for _ in shape if shape != [1] else ():
            column = arrow.list_(column)
        fields.append((name, column))
        widths.append(max(math.prod(shape), 1))
    if not widths:
        raise DatasetError("meta/info.json lists no features.")
    return arrow.schema(fields), widths


def _features(listing: Listing) -> Iterator[tuple[str, str, list[int]]]:
    for name, feature in listing.features.items():
        if name not in listing.videos:
            yield name, str(feature["dtype"]), list(map(int, feature["shape"]))[:8]
