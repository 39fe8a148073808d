"""A buffer's sampling state, with a reference to the commit that it was taken at."""

import copy
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import Sampler

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.migrations.states import upgrade_sampling
from lerobot_rl.replay.sampling.pipeline import Pipeline
from lerobot_rl.replay.sampling.ranges import Bounds
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.statefile import load_state, save_state
from lerobot_rl.store.copying.backup import back_up
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.labels.in_force import NO_EDITS
from lerobot_rl.store.layout import Head
from lerobot_rl.upstream import BufferBase

log = logging.getLogger(__name__)

FORMAT = "lerobot_rl replay state"
VERSION = 1
_FILE, _STEPS = "replay.safetensors", "steps"


def capture(buffer: BufferBase, pipeline: Pipeline, generator: torch.Generator) -> dict[str, Any]:
    folder: BufferFolder = buffer.storage.folder
    queue = pipeline.state_dict()
    with folder.lock:
        pipeline.follow_priorities(buffer.sampler)
        selection = _selection(buffer.storage)
        return {
            "format": FORMAT,
            "version": VERSION,
            "root": str(folder.root),
            "id": folder.id,
            "head": list(folder.snapshot.head if selection else folder.refresh()),
            "selection": selection,
            "edits": folder.snapshot.labels.edits.digest(folder.snapshot.first_episode),
            "batch_size": buffer.batch_size,
            "sampler_kind": _kind(buffer.sampler),
            "sampler": copy.deepcopy(buffer.sampler.state_dict()),
            "generator": generator.get_state(),
            "transform": copy.deepcopy(buffer.transform.state_dict()),
            "queue": queue,
        }


def restore(buffer: BufferBase, pipeline: Pipeline, generator: torch.Generator, state: dict[str, Any]) -> None:
    durable.check_version(state, FORMAT, VERSION, "This state")
    state = upgrade_sampling(state, NO_EDITS.digest(), lambda: _selection(buffer.storage))
    if state["sampler_kind"] != _kind(buffer.sampler):
        raise ConfigError(f"This state is of a {state['sampler_kind']}, but the buffer has a {_kind(buffer.sampler)}.")
    if differing := state["transform"].keys() ^ buffer.transform.state_dict().keys():
        raise _other_transform(f"only one of them has '{min(differing)}'")
    folder: BufferFolder = buffer.storage.folder
    saved = Head(*state["head"])
    if folder.id != state["id"] and not folder.latest().continues(saved):
        if _is_repair_of(folder, state):
            log.warning("%s was repaired, so its steps have new numbers and sampling starts afresh.", folder.root)
            buffer.restore_batch_size(state["batch_size"])
            _restore_transform(buffer, pipeline, state)
            return
        source = BufferFolder(Path(state["root"]))
        if source.id != state["id"]:
            raise StorageError(f"{source.root} has been replaced by another buffer since this state was saved.")
        _check_holds(source, saved)
        buffer.writer.clone(source, saved)
    _check_holds(folder, saved)
    latest = folder.latest()
    is_edited = state["edits"] != latest.labels.edits.digest(latest.first_episode)
    if not is_edited:
        _check_selection(buffer.storage, state["selection"], saved)
    _restore_transform(buffer, pipeline, state)
    pipeline.load_state_dict([] if is_edited else state["queue"])
    with folder.lock:
        buffer.restore_batch_size(state["batch_size"])
        buffer.sampler.load_state_dict(state["sampler"])
        generator.set_state(state["generator"])


def write(path: Path, state: dict[str, Any], folder: BufferFolder) -> None:
    if not durable.needs_syncs(folder.root):  # it is temporary
        with durable.atomic_path(path / _STEPS, replace=True) as draft:
            back_up(folder, draft, "Saving the steps")
        state = state | {"root": _STEPS, "id": BufferFolder(path / _STEPS).id}
    save_state(path / _FILE, state)


def read(path: Path) -> dict[str, Any]:
    state = load_state(path / _FILE)
    return state | {"root": str(path / _STEPS)} if state.get("root") == _STEPS else state


def _selection(storage: EpisodeStorage) -> list[torch.Tensor] | None:
    """The starts and the stops of the steps that a view's filter keeps."""
    if not storage.has_own_filter:
        return None
    with storage.folder.lock:
        return [torch.tensor(edges) for edges in storage.refresh().bounds()]


def _is_repair_of(folder: BufferFolder, state: dict[str, Any]) -> bool:
    """By the damaged folder's id or, since a backup has another and a lost manifest none, by its place."""
    damaged = folder.metadata.get("repaired_from")
    return isinstance(damaged, dict) and (damaged.get("id") == state["id"] or damaged.get("root") == state["root"])


def _restore_transform(buffer: BufferBase, pipeline: Pipeline, state: dict[str, Any]) -> None:
    pipeline.wait()
    try:
        buffer.transform.load_state_dict(state["transform"])
    except RuntimeError as error:
        raise _other_transform(" ".join(str(error).split())) from error


def _check_holds(folder: BufferFolder, saved: Head) -> None:
    head = folder.head
    if head.stop < saved.stop or head.start < saved.start:
        raise StorageError(
            f"{folder.root} is older than this state: it ends at step {head.stop:,}, not {saved.stop:,}."
        )


def _check_selection(storage: EpisodeStorage, selection: list[torch.Tensor] | None, saved: Head) -> None:
    """Compare what a state and a buffer select, over the episodes that both hold whole."""
    if not (selection or storage.has_own_filter):
        return
    with storage.folder.lock:
        ours, snapshot = storage.refresh().bounds(), storage.folder.snapshot
    # A filter may judge the rest of a partly evicted episode differently.
    whole = snapshot.table["start"][snapshot.first_episode : saved.episodes]
    whole = whole[whole >= snapshot.head.start]
    if not len(whole):
        return
    theirs = (selection[0].numpy(), selection[1].numpy()) if selection else (whole, np.append(whole[1:], saved.stop))
    if not np.array_equal(_between(ours, whole[0], saved.stop), _between(theirs, whole[0], saved.stop)):
        raise ConfigError(f"This state is of another view of {storage.folder.root}. Load it into the same filter.")


def _between(bounds: Bounds, start: int, stop: int) -> np.ndarray:
    ranges = np.stack(bounds)
    return ranges[:, (ranges[0] >= start) & (ranges[0] < stop)]


def _other_transform(difference: str) -> ConfigError:
    return ConfigError(f"This state's transform is not the buffer's: {difference}. Open it with the same transform.")


def _kind(sampler: Sampler) -> str:
    length = getattr(sampler, "length", None)
    return type(sampler).__name__ + (f"(length={length}, pad={sampler.pad})" if length else "")
