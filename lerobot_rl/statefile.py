"""A nested `state_dict` as one safetensors file, so that restoring it never unpickles."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash

from lerobot_rl.durable import atomic_path
from lerobot_rl.errors import StorageError


def save_state(path: Path, state: Mapping[Any, Any]) -> None:
    """Atomically write dicts, lists, tuples, tensors and JSON scalars. Tensors are named by their keys."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(value: Any, place: str = "") -> Any:
        if isinstance(value, torch.Tensor):
            name = place.lstrip(".")
            if name in tensors:  # as the items of a list are
                name += f"#{len(tensors)}"
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor": name}
        if isinstance(value, Mapping):
            return {"dict": [[encode(key), encode(item, f"{place}.{key}")] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [encode(item, place) for item in value]}
        return [encode(item, place) for item in value] if isinstance(value, list) else value

    try:
        tree = json.dumps(encode(state))
    except TypeError as error:
        raise StorageError(
            f"Cannot save {path.name}: a state may hold only tensors and plain values. {error}."
        ) from error
    with atomic_path(path) as draft:
        # One entry, because several are written in random order, and equal states should give equal files.
        draft.write_bytes(safetensors.torch.save(tensors, {"state": f"{_checksum(tree, tensors)} {tree}"}))


def load_state(path: Path) -> dict[Any, Any]:
    """Read what `save_state` wrote, onto the CPU."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
            checksum, _, tree = file.metadata()["state"].partition(" ")
    except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise StorageError(f"{path} is missing or damaged: {error}") from error
    if checksum != _checksum(tree, tensors):
        raise StorageError(f"{path} is damaged: its checksum does not match.")

    def decode(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensors[name]
            case {"dict": items}:
                return {decode(key): decode(item) for key, item in items}
            case {"tuple": items}:
                return tuple(map(decode, items))
        return list(map(decode, value)) if isinstance(value, list) else value

    return decode(json.loads(tree))


def _checksum(tree: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = xxhash.xxh3_64(tree.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
