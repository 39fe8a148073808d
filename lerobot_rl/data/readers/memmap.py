"""TensorDict memmap folders: LeRobot's of early 2024, and TorchRL's `dumps`. TensorDict's own loader may unpickle."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.rings import BATCH_SIZE
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.recording import Recording, naming
from lerobot_rl.durable import read_json
from lerobot_rl.errors import DatasetError

_STORAGE = "storage_metadata.json"


def is_memmap(folder: Path) -> bool:
    has_tensors = (folder / "meta.json").is_file() and any(any(folder.glob(f"{at}*.memmap")) for at in ("", "*/"))
    return has_tensors or (folder / _STORAGE).is_file() or (folder / "storage" / _STORAGE).is_file()


def read(path: Path, options: ImportOptions) -> list[Recording]:
    folder = path / "storage" if (path / "storage" / _STORAGE).is_file() else path
    with naming(str(path)):
        try:
            tree = _storage(folder) if (folder / _STORAGE).is_file() else _visit(folder, 0)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DatasetError(f"a JSON file in it is damaged ({error!r:.80}).") from error
    container = "TorchRL dumps" if (folder / _STORAGE).is_file() else "TensorDict memmap"
    return recordings_in(tree, str(path), container, options) if tree else []


def _storage(folder: Path) -> dict[str, Any]:
    """Its tensors, with the counts that say which of their rows were written."""
    about = read_json(folder / _STORAGE)
    if not (length := int(about["len"])):
        return {}
    if about.get("is_pytree"):
        tensors = {name: _tensor(folder, name.replace(".", "/"), entry) for name, entry in about["metadata"].items()}
    else:
        tensors = _visit(folder, 0)
    if "is_full" in read_json(folder / "meta.json") if (folder / "meta.json").exists() else False:
        raise DatasetError(
            "it was saved by TorchRL's FlatStorageCheckpointer or NestedStorageCheckpointer, whose layout is not "
            "read. Load it in TorchRL, and save it again with the default checkpointer."
        )
    # The writer's folder is beside the storage's, and its file was once called `writer`.
    writer = next(filter(Path.is_file, [folder.parent / "writer/metadata.json", folder.parent / "writer"]), None)
    cursor = read_json(writer).get("cursor") if writer and folder.name == "storage" else None
    return {"storage": tensors, "len": length, "cursor": cursor}


def _visit(folder: Path, depth: int) -> Any:
    check_nesting(depth)
    about = read_json(folder / "meta.json")
    if "NonTensor" in str(about.get("_type")):
        return about.get("data")
    tree: dict[str, Any] = {BATCH_SIZE: about.get("shape")}
    for name, entry in about.items():
        if isinstance(entry, dict) and "dtype" in entry:
            tree[name] = _tensor(folder, Path(name).name, entry)
    for child in sorted(folder.glob("*/meta.json")):
        tree[child.parent.name] = _visit(child.parent, depth + 1)
    return tree


def _tensor(folder: Path, name: str, entry: dict[str, Any]) -> np.ndarray:
    file = folder / f"{name.lstrip('/')}.memmap"
    dtype, shape = np.dtype(entry["dtype"].removeprefix("torch.")), tuple(entry["shape"])
    if dtype.kind not in "biuf" or not file.exists() or file.stat().st_size < math.prod(shape) * dtype.itemsize:
        raise DatasetError(f"{file.name} is missing or cut off: it should hold {dtype} {list(shape)}.")
    return np.memmap(file, dtype, "r", shape=shape)
