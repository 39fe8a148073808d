"""How a meaning reaches a buffer's metadata: from an env, or with an episode that it has played."""

import dataclasses
import weakref
from collections.abc import Hashable

import torch
from tensordict import TensorDict, TensorDictBase

from lerobot_rl import durable
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import ACTION
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.writer import EpisodeWriter

_FILE = "metadata.json"


def stored_in(folder: BufferFolder) -> DataSpec:
    return DataSpec.from_json(folder.metadata, folder.root / _FILE)


def admit(folder: BufferFolder, writer: EpisodeWriter, data_spec: DataSpec, source: str) -> None:
    """Refuse a meaning that conflicts with the episodes so far. Before the first, it becomes the folder's."""
    writer.committer()  # only a writer changes the folder
    stored = stored_in(folder)
    if folder.head.episodes:
        data_spec.check_fits(stored, (source, str(folder.root)), "Record as it was recorded, or into a new folder.")
        data_spec = _with_shared_limits(stored, data_spec)
    elif not data_spec.conflict(stored, ("", "")):  # a conflict would be with a start that stored nothing
        data_spec = data_spec.completed_by(stored)
    if data_spec != stored:
        others = {name: value for name, value in folder.metadata.items() if name not in stored.to_json()}
        durable.write_json(folder.root / _FILE, others | data_spec.to_json())


_of_episodes: dict[Hashable, DataSpec] = {}
"""By the `id` of a living episode, so that it stays a plain TensorDict, and by the memory that its slices share.

Anything else that is made from one may have other units or another rate, and has no meaning.
"""


def attach(episode: TensorDictBase, data_spec: DataSpec) -> None:
    """Have `extend` take this meaning with the episode, or with a slice of it."""
    if data_spec != DataSpec():
        for name, owner in (id(episode), episode), (_memory_of(episode), episode[ACTION].untyped_storage()):
            _of_episodes[name] = data_spec
            weakref.finalize(owner, _of_episodes.pop, name, None)


def attached_to(steps: TensorDictBase) -> DataSpec | None:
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


def _with_shared_limits(stored: DataSpec, new: DataSpec) -> DataSpec:
    """Once an arm with `any_calibration` has added its episodes, no one calibration may hold for all."""
    return stored.uncalibrated() if stored.recalibration(dataclasses.replace(new, any_calibration=False)) else stored
