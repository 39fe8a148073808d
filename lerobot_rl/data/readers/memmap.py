"""TensorDict memmap folders, as LeRobot wrote them in early 2024. TensorDict's own loader may unpickle."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.recording import Recording, naming
from lerobot_rl.durable import read_json
from lerobot_rl.errors import DatasetError


def read(path: Path, options: ImportOptions) -> list[Recording]:
    with naming(str(path)):
        try:
            tree = _visit(path, 0)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DatasetError(f"a meta.json in it is damaged ({error!r:.80}).") from error
    return recordings_in(tree, str(path), "TensorDict memmap", options)


def _visit(folder: Path, depth: int) -> dict[str, Any]:
    check_nesting(depth)
    tree: dict[str, Any] = {}
    for name, entry in read_json(folder / "meta.json").items():
        if isinstance(entry, dict) and "dtype" in entry:
            file = folder / f"{Path(name).name}.memmap"
            dtype, shape = np.dtype(entry["dtype"].removeprefix("torch.")), tuple(entry["shape"])
            if dtype.kind not in "biuf" or not file.exists() or file.stat().st_size < math.prod(shape) * dtype.itemsize:
                raise DatasetError(f"{file.name} is missing or cut off: it should hold {dtype} {list(shape)}.")
            tree[name] = np.memmap(file, dtype, "r", shape=shape)
    for child in sorted(folder.glob("*/meta.json")):
        tree[child.parent.name] = _visit(child.parent, depth + 1)
    return tree
