"""The meaning of a buffer's episodes, which is kept in its metadata."""

import dataclasses
import logging

from lerobot_rl import durable
from lerobot_rl.episode import Key, as_key, key_name
from lerobot_rl.meaning import Meaning
from lerobot_rl.replay.buffer import ExperienceReplay

log = logging.getLogger(__name__)

_FILE = "metadata.json"


def recorded_meaning(replay: ExperienceReplay) -> Meaning:
    """Less what the buffer's transforms change, and before a view's `crop` and `resize`."""
    meaning = Meaning.from_json(replay.metadata, replay.root / _FILE)
    return meaning.without(list(map(key_name, transformed_keys(replay))))


def sampled_meaning(replay: ExperienceReplay) -> Meaning:
    meaning = recorded_meaning(replay)
    for framing in replay.storage.derived.framings():
        boxes = framing.boxes([key for key, field in replay.schema.items() if field.is_image])
        meaning = meaning.framed({key[-1]: box for key, box in boxes.items()}, framing.resize)
    return meaning


def transformed_keys(replay: ExperienceReplay) -> set[Key]:
    """The keys that a buffer's transforms write. Statistics and features of what is stored do not apply to them."""
    return {as_key(key) for transform in replay.transform for key in transform.out_keys or ()}


def prepare_for(replay: ExperienceReplay, meaning: Meaning, source: str) -> None:
    """Before episodes with this meaning are written: a new buffer takes it on, and any other must not conflict."""
    replay.writer.committer()  # only the writer changes the folder
    metadata = replay.metadata
    stored = Meaning.from_json(metadata, replay.root / _FILE)
    if replay.episodes_written:
        advice = "Record as it was recorded, or into a new folder."
        meaning.check_fits(stored, (source, str(replay.root)), advice)
        meaning = _with_shared_limits(stored, meaning)
    if meaning != stored:
        others = {name: value for name, value in metadata.items() if name not in stored.to_json()}
        durable.write_json(replay.root / _FILE, others | meaning.to_json())


def _with_shared_limits(stored: Meaning, new: Meaning) -> Meaning:
    if not (stored.joint_limits and new.joint_limits) or stored.shared_with(new).joint_limits:
        return stored
    log.warning("The arm is calibrated otherwise than for the earlier episodes, so units= can no longer convert them.")
    return dataclasses.replace(stored, joint_limits=None)
