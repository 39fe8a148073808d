"""What to tell someone who names a bag without saying what its topics mean: the topics, and a command to start from."""

import contextlib
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from lerobot_rl.data.readers import ros_messages
from lerobot_rl.data.readers.ros_files import Bag, Topic
from lerobot_rl.errors import DatasetError

_COMMAND = re.compile("action|cmd|command|desired|leader|master|setpoint|target|teleop|trajectory|joy$", re.IGNORECASE)
_STATE = re.compile("state|odom|pose|obs", re.IGNORECASE)
_BOOKKEEPING = re.compile("rcl_interfaces|rosgraph_msgs|rosbag2|diagnostic|statistics|tf2?_msgs|CameraInfo|PointCloud")
_PLAIN_NAME = re.compile(r"[\w/]+", re.ASCII)
_CAMERA_WORDS = {"image", "raw", "rect", "color", "rgb", "compressed", "compresseddepth"}
_FASTEST_CLOCK = 30


class _Candidate(NamedTuple):
    topic: Topic
    kind: str  # "joints", "numbers", "camera" or "depth"


def listing(bag: Bag, path: Path) -> str:
    rows = [(t.name, t.type_name, f"{t.count:,}", f"{rate(bag, t):.3g} Hz") for t in bag.topics.values()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    text = "\n".join(
        [f"keys= must give its topics their roles, and fps= the rate of steps. In {bag.seconds:.1f} s it has:", *lines]
    )
    keys = _likely_keys(bag)
    if not keys:
        return f"{text}\nNone of them has numbers that can be read."
    fps = suggested_fps(bag, [bag.topics[name] for name in keys if not _outcome_role(bag.topics[name])])
    written = ",".join(f"{name}:{role}" for name, role in keys.items())
    words = ["lerobot-rl", "inspect", str(path), f"keys={{{written}}}", f"fps={fps}"]
    arguments = f"keys={keys}, fps={fps}"
    if "action" not in keys.values():
        words.append("action_from=state")
        arguments += ", action_from='state'"
    advice = f"These roles are a guess from the names. Check them, and run:\n  {shlex.join(words)}"
    return f"{text}\n{advice}\nIn Python, pass {arguments}."


def rate(bag: Bag, topic: Topic) -> float:
    return topic.count / bag.seconds if bag.seconds > 0 and topic.count > 1 else 0


def suggested_fps(bag: Bag, topics: list[Topic]) -> int:
    """That of the slowest stream. A topic of under one message a second is sent only when it changes."""
    rates = [rate(bag, topic) for topic in topics]
    return round(min([_FASTEST_CLOCK, *(each for each in rates if each >= 1)])) if max(rates) >= 1 else 1


def _likely_keys(bag: Bag) -> dict[str, str]:
    found = [_Candidate(topic, kind) for topic in bag.topics.values() if (kind := _kind(bag, topic))]
    vectors = [each for each in found if each.kind in ("joints", "numbers")]
    vectors.sort(key=lambda each: (each.kind != "joints", not _STATE.search(each.topic.name), -each.topic.count))
    commands = [each.topic for each in vectors if _COMMAND.search(each.topic.name.removesuffix("/state"))]
    commands.sort(key=lambda topic: (topic.name.endswith(("state", "joy")), -topic.count))
    states = [each.topic for each in vectors if each.topic not in commands and not _outcome_role(each.topic)]
    if not states:  # the frames of its transforms will do
        states = [topic for topic in bag.topics.values() if topic.type_name.endswith("TFMessage") and topic.count > 1]
    keys = {topic.name: "state" for topic in states[:1]} | {topic.name: "action" for topic in commands[:1]}
    if not keys:
        return {}
    outcomes = {_outcome_role(each.topic): each.topic.name for each in vectors}
    keys |= {name: role for role, name in outcomes.items() if role}
    cameras = [each.topic for each in found if each.kind == "camera"]
    for topic in sorted(cameras, key=lambda topic: "Compressed" not in topic.type_name):
        words = [word for word in re.split("[/_]", topic.name.lower()) if word and word not in _CAMERA_WORDS]
        role = f"observation.{'_'.join(dict.fromkeys(words)) or 'image'}"
        if role not in keys.values():  # else it is the same camera, sent both raw and compressed
            keys[topic.name] = role
    return dict.fromkeys(keys, "state") if list(keys.values()) == ["action"] else keys


def _outcome_role(topic: Topic) -> str | None:
    name = topic.name.rpartition("/")[2].lower()
    return name if name in ("reward", "done", "terminated", "truncated", "success") else None


def _kind(bag: Bag, topic: Topic) -> str | None:
    """By its first message; None if that cannot be read."""
    if topic.count < 2 or _BOOKKEEPING.search(topic.type_name) or not _PLAIN_NAME.fullmatch(topic.name):
        return None
    with contextlib.suppress(DatasetError, StopIteration):
        message = bag.deserializer(topic)(next(bag.messages([topic]))[2])
        if ros_messages.is_picture(message):
            return "camera" if ros_messages.pixels(topic.name, message).ndim == 3 else "depth"
        if ros_messages.is_partial(message):
            return "joints" if ros_messages.named_parts(message, ())[0] else None
        return "numbers" if 0 < len(ros_messages.numbers(message)) < 1000 else None
    return None
