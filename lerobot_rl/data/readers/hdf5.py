"""HDF5: D4RL's flat arrays, and Minari's and robomimic's group per episode. Rows are read as they are needed."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting, check_size, size_limit
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.recording import Recording, StepList, naming
from lerobot_rl.errors import DatasetError, import_extra

MAGIC = b"\x89HDF\r\n\x1a\n"


def read(path: Path, options: ImportOptions) -> list[Recording]:
    h5py = import_extra("h5py", "hdf5")
    limit, claimed = size_limit(path.stat().st_size), 0

    def visit(group: Any, depth: int) -> dict[str, Any]:
        nonlocal claimed
        check_nesting(depth)
        tree: dict[str, Any] = {}
        for name in group:
            if isinstance(group.get(name, getlink=True), h5py.ExternalLink):
                raise DatasetError(f"'{name}' links to another file, which is not followed.")
            item = group[name]
            claimed += 1 << 14  # so that groups which link to each other cannot multiply without end
            if isinstance(item, h5py.Group):
                tree[name] = visit(item, depth + 1)
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                if item.is_virtual or item.external:
                    raise DatasetError(f"'{name}' is stored in another file, which is not followed.")
                claimed += max(math.prod(item.shape) * item.dtype.itemsize, *item.shape, 0)
                tree[name] = _column(item, h5py)
            check_size("its contents", claimed, limit)
        return tree

    with naming(str(path)):
        try:
            tree = visit(h5py.File(path, "r", locking=False), 0)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise DatasetError(f"it is damaged ({error!s:.80}).") from error
    return recordings_in(tree, str(path), "HDF5", options)


class _Rows:
    """A dataset that is open only while it is read: thousands of open ones would each keep a chunk cache."""

    def __init__(self, dataset: Any) -> None:
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype = dataset.dtype
        self._file, self._name = dataset.file, dataset.name

    def __getitem__(self, rows: slice | tuple[int, slice]) -> np.ndarray:
        return self._file[self._name][rows]


class _Encoded:
    """Minari's JPEG frames, each read when it is asked for."""

    def __init__(self, dataset: Any) -> None:
        self._rows = _Rows(dataset)

    def __len__(self) -> int:
        return self._rows.shape[0]

    def __getitem__(self, step: int) -> bytes:
        return self._rows[step : step + 1][0].tobytes()


def _column(dataset: Any, h5py: Any) -> Any:
    if not dataset.shape:
        return dataset[()]
    encoded = h5py.check_vlen_dtype(dataset.dtype) == np.uint8 or (
        dataset.dtype == np.uint8
        and dataset.ndim == 2
        and len(dataset)
        and bytes(dataset[0, :4]) == b"\xff\xd8\xff\xe0"
    )
    return StepList(dataset.name, _Encoded(dataset)) if encoded else _Rows(dataset)
