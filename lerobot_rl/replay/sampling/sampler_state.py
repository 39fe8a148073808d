"""A buffer's sampling state, with a reference to the commit that it was taken at."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import Sampler

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.replay.disk.folder import Store
from lerobot_rl.replay.disk.layout import Head
from lerobot_rl.replay.sampling.pipeline import Feed
from lerobot_rl.replay.sampling.ranges import Bounds
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.statefile import load_state, save_state
from lerobot_rl.upstream import BufferBase

FORMAT = "lerobot_rl replay state"
VERSION = 1
_FILE = "replay.safetensors"


def capture(buffer: BufferBase, feed: Feed, generator: torch.Generator) -> dict[str, Any]:
    store: Store = buffer.storage.store
    queue = feed.state_dict()
    with store.lock:
        selection = buffer.storage.refresh().bounds() if buffer.storage.filters else None
        return {
            "format": FORMAT,
            "version": VERSION,
            "root": str(store.root),
            "id": store.id,
            "head": list(store.snapshot.head if selection else store.refresh()),
            "selection": selection and [torch.tensor(edges) for edges in selection],
            "batch_size": buffer.batch_size,
            "sampler_kind": _kind(buffer.sampler),
            "sampler": copy.deepcopy(buffer.sampler.state_dict()),
            "generator": generator.get_state(),
            "transform": copy.deepcopy(buffer.transform.state_dict()),
            "queue": queue,
        }


def restore(buffer: BufferBase, feed: Feed, generator: torch.Generator, state: dict[str, Any]) -> None:
    durable.check_version(state, FORMAT, VERSION, "This state")
    if state["sampler_kind"] != _kind(buffer.sampler):
        raise ConfigError(f"This state is of a {state['sampler_kind']}, but the buffer has a {_kind(buffer.sampler)}.")
    if differing := state["transform"].keys() ^ buffer.transform.state_dict().keys():
        raise _other_transform(f"only one of them has '{min(differing)}'")
    store: Store = buffer.storage.store
    saved = Head(*state["head"])
    if store.id != state["id"] and not store.latest().continues(saved):
        source = Store(Path(state["root"]))
        if source.id != state["id"]:
            raise StorageError(f"{source.root} has been replaced by another buffer since this state was saved.")
        _check_holds(source, saved)
        buffer.writer.clone(source, saved)
    _check_holds(store, saved)
    if "selection" in state:
        _check_selection(buffer.storage, state["selection"], saved)
    feed.wait()
    try:
        buffer.transform.load_state_dict(state["transform"])
    except RuntimeError as error:
        raise _other_transform(" ".join(str(error).split())) from error
    feed.load_state_dict(state["queue"])
    with store.lock:
        buffer.restore_batch_size(state["batch_size"])
        buffer.sampler.load_state_dict(state["sampler"])
        generator.set_state(state["generator"])


def write(folder: Path, state: dict[str, Any]) -> None:
    save_state(folder / _FILE, state)


def read(folder: Path) -> dict[str, Any]:
    return load_state(folder / _FILE)


def _check_holds(store: Store, saved: Head) -> None:
    head = store.head
    if head.stop < saved.stop or head.start < saved.start:
        raise StorageError(f"{store.root} is older than this state: it ends at step {head.stop:,}, not {saved.stop:,}.")


def _check_selection(storage: EpisodeStorage, selection: list[torch.Tensor] | None, saved: Head) -> None:
    """Compare what a state and a buffer select, over the episodes that both hold whole."""
    if not (selection or storage.filters):
        return
    with storage.store.lock:
        ours, snapshot = storage.refresh().bounds(), storage.store.snapshot
    # A filter may judge the rest of a partly evicted episode differently.
    whole = snapshot.table["start"][snapshot.first_episode : saved.episodes]
    whole = whole[whole >= snapshot.head.start]
    if not len(whole):
        return
    theirs = (selection[0].numpy(), selection[1].numpy()) if selection else (whole, np.append(whole[1:], saved.stop))
    if not np.array_equal(_between(ours, whole[0], saved.stop), _between(theirs, whole[0], saved.stop)):
        raise ConfigError(f"This state is of another view of {storage.store.root}. Load it into the same filter.")


def _between(bounds: Bounds, start: int, stop: int) -> np.ndarray:
    runs = np.stack(bounds)
    return runs[:, (runs[0] >= start) & (runs[0] < stop)]


def _other_transform(difference: str) -> ConfigError:
    return ConfigError(f"This state's transform is not the buffer's: {difference}. Open it with the same transform.")


def _kind(sampler: Sampler) -> str:
    length = getattr(sampler, "length", None)
    return type(sampler).__name__ + (f"(length={length}, pad={sampler.pad})" if length else "")
