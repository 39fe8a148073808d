"""How a meaning reaches a buffer's metadata: from an env, or with an episode that it has played."""

import dataclasses
import weakref
from collections.abc import Hashable

import torch
from tensordict import TensorDict, TensorDictBase

from lerobot_rl import durable
from lerobot_rl.spec.data_spec import Meaning
from lerobot_rl.spec.episode import ACTION
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.writer import EpisodeWriter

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


_of_episodes: dict[Hashable, Meaning] = {}
"""By the `id` of a living episode, so that it stays a plain TensorDict, and by the memory that its slices share.

Anything else that is made from one may have other units or another rate, and has no meaning.
"""


def attach(episode: TensorDictBase, meaning: Meaning) -> None:
    """Have `extend` take this meaning with the episode, or with a slice of it."""
    if meaning != Meaning():
        for name, owner in (id(episode), episode), (_memory_of(episode), episode[ACTION].untyped_storage()):
            _of_episodes[name] = meaning
            weakref.finalize(owner, _of_episodes.pop, name, None)


def attached_to(steps: TensorDictBase) -> Meaning | None:
    if not (_of_episodes and isinstance(steps, TensorDict)):
        return None
    return _of_episodes.get(id(steps)) or _of_episodes.get(_memory_of(steps))


def _memory_of(steps: TensorDictBase) -> Hashable:
    """Where the actions and observations lie, which is the same for any run of consecutive steps."""
    return frozenset(
        (key, leaf.untyped_storage().data_ptr(), leaf.shape[1:], leaf.stride())
        for key, leaf in steps.select(ACTION, "observation", strict=False).items(True, True)
        if type(leaf) is torch.Tensor
    )


def _with_shared_limits(stored: Meaning, new: Meaning) -> Meaning:
    """Once an arm with `any_calibration` has added its episodes, no one calibration may hold for all."""
    return stored.uncalibrated() if stored.recalibration(dataclasses.replace(new, any_calibration=False)) else stored
