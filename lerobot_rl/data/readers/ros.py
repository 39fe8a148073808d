"""A ROS bag as one episode: `keys=` names the topics, and each step of a clock takes their latest messages."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers import ros_files, ros_listing
from lerobot_rl.data.readers.picture_columns import DecodedRows, reframed_depth
from lerobot_rl.data.readers.ros_files import Bag, Topic
from lerobot_rl.data.readers.ros_tracks import Clock, Column, Ends, Events, Frames, Numbers, Rewards, Track, track_for
from lerobot_rl.data.readers.vectors import sources_by_target
from lerobot_rl.data.recording import ALIGNED, Recording, naming
from lerobot_rl.data.rules.keys import role_of
from lerobot_rl.errors import DatasetError, VideoError, suggestion
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.observations import spell

_EVENTS: dict[str, type[Track]] = {"reward": Rewards, "success": Events, "first": Events}
_EVENTS |= dict.fromkeys(("done", "terminal", "terminated", "truncated"), Ends)
_OPTIONAL = {"intervention", "task", *_EVENTS}  # the steps do not wait for their first message
_STEPS_PER_MESSAGE = 100
_GAP = 2.5  # times a topic's usual interval, or a step if that is longer


@dataclasses.dataclass
class _Source:
    """A topic, or a field of one, that `keys=` names."""

    key: str
    topic: Topic
    path: tuple[str, ...]
    role: str
    track: Track | None = None


def read(path: Path, options: ImportOptions) -> list[Recording]:
    with naming(str(path)), ros_files.opened(path) as bag:
        targets = sources_by_target(dict(options.keys or {}))
        if not targets:
            raise DatasetError(ros_listing.listing(bag, path))
        sources = {key: _source(key, target, bag) for target, keys in targets.items() for key in keys}
        if not options.fps:
            fps = ros_listing.suggested_fps(bag, [source.topic for source in sources.values()])
            raise DatasetError(
                f"its topics have rates of their own, so fps= must give that of the steps, as in fps={fps}."
            )
        clock = Clock(options.fps)
        steps = _follow(bag, list(sources.values()), clock)

        recording = Recording(str(path), bag.container, {}, whole=True, fps=options.fps, timing=ALIGNED)
        used = {source.topic.name for source in sources.values()}
        recording.unread = tuple(name for name in bag.topics if name not in used)
        _fill(
            recording,
            {target: [sources[key] for key in keys] for target, keys in targets.items()},
            steps,
            clock,
            options,
        )
    return [recording]


def _source(key: str, target: str, bag: Bag) -> _Source:
    """A key is a topic, with or without its leading slash, and may go on to a field: "/joint_states.velocity"."""
    path = spell(key)
    topics = [topic for topic in bag.topics.values() if path[: len(spell(topic.name))] == spell(topic.name)]
    topic = bag.topics.get(key) or max(topics, key=lambda topic: len(topic.name), default=None)
    if topic is None or (key.count("/") > topic.name.count("/") and "." not in key):
        raise DatasetError(f"it has no topic '{key}', which keys= names. {suggestion(key, bag.topics)}")
    role = "task" if target == "task" else role_of(target, ImportOptions())[0].removeprefix("next ")
    return _Source(key, topic, path[len(spell(topic.name)) :], role)


def _follow(bag: Bag, sources: list[_Source], clock: Clock) -> np.ndarray:
    """Gives each source its track, in one pass. Returns the steps from when all have a value to the last message."""
    by_connection: dict[int, list[_Source]] = {}
    for source in sources:
        for connection in source.topic.connections:
            by_connection.setdefault(connection.id, []).append(source)
    awaited = [source for source in sources if source.role not in _OPTIONAL]
    topics = list({source.topic.name: source.topic for source in sources}.values())
    count = end = 0
    for connection, time, data in bag.messages(topics):
        count += 1
        end = max(end, time)
        step = clock.step_after(end)
        try:
            for source in by_connection[connection.id]:
                if source.track is None:
                    deserialize = bag.deserializer(source.topic)
                    kind = _EVENTS.get(source.role, Numbers)
                    source.track = track_for(source.key, source.path, deserialize, data, kind)
                    if clock.start is None and all(each.track for each in awaited):
                        clock.start = end
                source.track.take(step, end, data)
        except DatasetError as error:
            raise DatasetError(f"{connection.topic}: {error}") from error
        except OverflowError as error:
            raise DatasetError(f"{connection.topic}: a message has the impossible time {time}.") from error

    first = 0
    for source in sources:
        if source.track is None:
            raise DatasetError(f"it has no message on {source.topic.name}.")
        with naming(source.topic.name):
            source.track.finish()
        if source in awaited:
            first = max(first, source.track.first_step)
    stop = clock.steps_until(end)
    if stop > _STEPS_PER_MESSAGE * count:
        raise DatasetError(
            f"at {clock.fps:g} fps its {count:,} messages would make {stop:,} steps, over the limit of "
            f"{_STEPS_PER_MESSAGE} for each. Its clock may have jumped; if not, lower fps=."
        )
    if stop <= first:
        raise DatasetError("it ends before every topic that keys= names has had a message.")
    return np.arange(first, stop)


def _fill(
    recording: Recording, targets: dict[str, list[_Source]], steps: np.ndarray, clock: Clock, options: ImportOptions
) -> None:
    """With a column for each target, and what `keys=` then means."""
    keys: dict[str, str | None] = {}
    names = {}
    decisions: dict[str, int] = {}
    for target, sources in targets.items():
        name = " + ".join(source.key for source in sources)
        columns = [_column(source, steps) for source in sources]
        for source, column in zip(sources, columns, strict=True):
            decisions |= _gaps(source, column.times, steps, clock, Path(recording.source).name)
        values, labels = _joined(sources, columns)
        is_camera = isinstance(sources[0].track, Frames)
        if sources[0].role == "loose now" or (is_camera and sources[0].role == "other now"):
            target = f"observation.{target}"
        if isinstance(values, DecodedRows) and len(values.shape) == 3:
            values = reframed_depth(values, target, options)
        recording.columns[name] = values
        keys[name] = target
        if labels:
            names[name] = labels
    recording.keys = keys
    recording.decisions = decisions
    recording.data_spec = DataSpec(names=names)


def _column(source: _Source, steps: np.ndarray) -> Column:
    assert source.track
    try:
        return source.track.column(steps)
    except VideoError as error:
        raise DatasetError(f"{source.topic.name}: {error}") from error


def _joined(sources: list[_Source], columns: list[Column]) -> tuple[Any, list[str] | None]:
    """Side by side. Names that would repeat begin with their topics."""
    if len(columns) == 1:
        return columns[0].values, columns[0].names
    labels: list[str] = []
    qualified = []
    for source, column in zip(sources, columns, strict=True):
        if column.names is None:
            raise DatasetError(f"'{source.key}' is no vector, so it needs a name of its own in keys=.")
        labels += column.names
        qualified += [f"{source.topic.name.strip('/')}.{name}" for name in column.names]
    return np.hstack([column.values for column in columns]), labels if len(set(labels)) == len(labels) else qualified


def _gaps(source: _Source, times: np.ndarray, steps: np.ndarray, clock: Clock, bag: str) -> dict[str, int]:
    """For the report: the steps that repeat a message, and those among them that fall in a gap of its topic."""
    if not len(times) or clock.start is None:
        return {}
    intervals = np.diff(times) / 1e9
    ages = steps / clock.fps - (times - clock.start) / 1e9
    usual = np.quantile(intervals[intervals > 0], 0.5, method="lower") if intervals.any() else 0
    in_gap = ages > _GAP * max(usual, 1 / clock.fps)
    repeats = int(np.count_nonzero((intervals == 0) & ~in_gap[1:]))
    found = {f"steps that repeat the last message of {source.key}, which is slower than fps=": repeats}
    if in_gap.any():
        worst = ages.argmax()
        start = max(times[worst] - clock.start, 0) / 1e9
        where = f"up to {ages[worst]:.2f} s long, from {start:.2f} s in {bag}"
        found[f"steps in gaps of {source.key} ({where}), which hold its last message"] = int(in_gap.sum())
    return found
