"""A buffer's sampling state, with a reference to the commit that it was taken at."""

import copy
from pathlib import Path
from typing import Any

import torch
from torchrl.data.replay_buffers import Sampler

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.replay.feed import Feed
from lerobot_rl.replay.layout import Head
from lerobot_rl.replay.store import Store
from lerobot_rl.statefile import load_state, save_state
from lerobot_rl.upstream import BufferBase

FORMAT = "lerobot_rl replay state"
VERSION = 1
_FILE = "replay.safetensors"


def capture(buffer: BufferBase, feed: Feed, generator: torch.Generator) -> dict[str, Any]:
    store: Store = buffer.storage.store
    queue = feed.state_dict()
    with store.lock:
        return {
            "format": FORMAT,
            "version": VERSION,
            "root": str(store.root),
            "id": store.id,
            "head": list(store.refresh()),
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
    store: Store = buffer.storage.store
    saved = Head(*state["head"])
    if store.id != state["id"] and store.refresh() != saved:
        source = Store(Path(state["root"]))
        if source.id != state["id"]:
            raise StorageError(f"{source.root} has been replaced by another buffer since this state was saved.")
        _check_holds(source, saved)
        buffer.writer.committer().clone(source, saved)
    _check_holds(store, saved)
    feed.load_state_dict(state["queue"])
    with store.lock:
        buffer.restore_batch_size(state["batch_size"])
        buffer.sampler.load_state_dict(state["sampler"])
        buffer.transform.load_state_dict(state["transform"])
        generator.set_state(state["generator"])


def write(folder: Path, state: dict[str, Any]) -> None:
    save_state(folder / _FILE, state)


def read(folder: Path) -> dict[str, Any]:
    return load_state(folder / _FILE)


def _check_holds(store: Store, saved: Head) -> None:
    head = store.refresh()
    if head.stop < saved.stop or head.start < saved.start:
        raise StorageError(f"{store.root} is older than this state: it ends at step {head.stop:,}, not {saved.stop:,}.")


def _kind(sampler: Sampler) -> str:
    length = getattr(sampler, "length", None)
    return type(sampler).__name__ + (f"(length={length}, pad={sampler.pad})" if length else "")
