"""How a meaning reaches a buffer's metadata: from an env, or with an episode that it has played."""

import dataclasses
import logging
import weakref

from tensordict import TensorDictBase

from lerobot_rl import durable
from lerobot_rl.meaning import Meaning
from lerobot_rl.replay.disk.folder import BufferFolder
from lerobot_rl.replay.writer import EpisodeWriter

log = logging.getLogger(__name__)

_FILE = "metadata.json"


def stored_in(folder: BufferFolder) -> Meaning:
    return Meaning.from_json(folder.metadata, folder.root / _FILE)


def admit(folder: BufferFolder, writer: EpisodeWriter, meaning: Meaning, source: str) -> None:
    """Refuse a meaning that conflicts with the episodes so far. Before the first, it becomes the folder's."""
    writer.committer()  # only a writer changes the folder
    stored = stored_in(folder)
    if folder.head.episodes:
        meaning.check_fits(stored, (source, str(folder.root)), "Record as it was recorded, or into a new folder.")
        meaning = _with_shared_limits(stored, meaning)
    elif not meaning.conflict(stored, ("", "")):  # a conflict would be with a start that stored nothing
        meaning = meaning.completed_by(stored)
    if meaning != stored:
        others = {name: value for name, value in folder.metadata.items() if name not in stored.to_json()}
        durable.write_json(folder.root / _FILE, others | meaning.to_json())


_of_episodes: dict[int, Meaning] = {}
"""By the `id` of a living episode, so that it stays a plain TensorDict. What is made from one has no meaning."""


def attach(episode: TensorDictBase, meaning: Meaning) -> None:
    """Have `extend` take this meaning with the episode."""
    if meaning != Meaning():
        _of_episodes[id(episode)] = meaning
        weakref.finalize(episode, _of_episodes.pop, id(episode), None)


def attached_to(steps: TensorDictBase) -> Meaning | None:
    return _of_episodes.get(id(steps))


def _with_shared_limits(stored: Meaning, new: Meaning) -> Meaning:
    if not (stored.joint_limits and new.joint_limits) or stored.shared_with(new).joint_limits:
        return stored
    log.warning("The arm is calibrated otherwise than for the earlier episodes, so units= can no longer convert them.")
    return dataclasses.replace(stored, joint_limits=None)
