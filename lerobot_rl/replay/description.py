"""The meaning of a buffer's episodes, which is kept in its metadata."""

import dataclasses
import logging

import numpy as np

from lerobot_rl import durable
from lerobot_rl.episode import ACTION, STATE, Key, as_key, key_name
from lerobot_rl.meaning import Meaning
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.sampling.gather import Pick

log = logging.getLogger(__name__)

_FILE = "metadata.json"
_STARTS = 100  # that are enough to find a typical one


def recorded_meaning(replay: ExperienceReplay) -> Meaning:
    """Less what the buffer's transforms change, and before a view's `crop` and `resize`."""
    meaning = Meaning.from_json(replay.metadata, replay.root / _FILE)
    return meaning.without(list(map(key_name, transformed_keys(replay))))


def with_home(meaning: Meaning, replay: ExperienceReplay, episode: int | None = None) -> Meaning:
    """Where a leader drove the joints, episodes began wherever it was. So `home` is the most typical of their starts.

    Given an `episode`'s position, it is that one's.
    """
    numbers = replay.storage.episode_numbers()
    if not (
        meaning.env.get("leader") and meaning.env.get("control") == "joints" and numbers and STATE in replay.schema
    ):
        return meaning
    chosen = numbers[:: max(len(numbers) // _STARTS, 1)] if episode is None else [numbers[episode]]
    with replay.storage.folder.lock:
        firsts = replay.storage.folder.snapshot.episodes_numbered(np.array(chosen))["start"]
        starts = replay.storage.read(Pick(firsts), keys=[STATE])[STATE][:, : replay.schema[ACTION].shape[0]]
    typical = np.abs(starts - np.median(starts, axis=0)).sum(axis=1).argmin()  # an average may be no pose at all
    return dataclasses.replace(meaning, env=meaning.env | {"home": starts[typical].tolist()})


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
    elif not meaning.conflict(stored, ("", "")):  # a conflict would be with a start that stored nothing
        meaning = meaning.completed_by(stored)
    if meaning != stored:
        others = {name: value for name, value in metadata.items() if name not in stored.to_json()}
        durable.write_json(replay.root / _FILE, others | meaning.to_json())


def _with_shared_limits(stored: Meaning, new: Meaning) -> Meaning:
    if not (stored.joint_limits and new.joint_limits) or stored.shared_with(new).joint_limits:
        return stored
    log.warning("The arm is calibrated otherwise than for the earlier episodes, so units= can no longer convert them.")
    return dataclasses.replace(stored, joint_limits=None)
