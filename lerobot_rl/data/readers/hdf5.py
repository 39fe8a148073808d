"""HDF5: D4RL's flat arrays, and Minari's and robomimic's group per episode. Rows are read as they are needed."""

import contextlib
import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting, check_size, size_limit
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.readers.unpickle import unpickle
from lerobot_rl.data.recording import Recording, StepList, naming, text_or_bytes
from lerobot_rl.data.rules.keys import ATTRIBUTES
from lerobot_rl.errors import DatasetError, import_extra

MAGIC = b"\x89HDF\r\n\x1a\n"

_ENCODED = (b"\xff\xd8\xff\xe0", b"\xff\xd8\xff\xdb", b"\x89PNG")
_ALOHA_LENGTHS, _TIANSHOU_TYPE = "compress_len", "__data_type__"
_SWAPPED = "recordings whose frames had red and blue swapped back, as ALOHA's need (bgr=False leaves them)"
_AS_STORED = (
    "recordings whose encoded frames are taken to have true colours (ALOHA's relatives, such as RDT and RoboTwin, "
    "swap red and blue and do not say so: bgr=True swaps them back)"
)


def read(path: Path, options: ImportOptions) -> list[Recording]:
    tree = load(path, swaps=options.bgr is None)
    recordings = recordings_in(tree, str(path), "HDF5", options)
    for recording in recordings if options.bgr is None else ():
        kinds = set(map(type, recording.columns.values()))
        if _Swapped in kinds:
            recording.decisions = {**recording.decisions, _SWAPPED: 1}
        elif _Images in kinds:
            recording.decisions = {**recording.decisions, _AS_STORED: 1}
    return recordings


def load(path: Path, *, swaps: bool = True) -> dict[str, Any]:
    """Its groups as dicts. The attributes of a group, and of the datasets in it, are under "attrs".

    With `swaps`, the frames of a file that is plainly ALOHA's get their red and blue swapped back.
    """
    h5py = import_extra("h5py", "hdf5")
    limit, claimed = size_limit(path.stat().st_size), 0

    def visit(group: Any, depth: int, from_opencv: bool) -> dict[str, Any]:
        nonlocal claimed
        check_nesting(depth)
        tree: dict[str, Any] = {}
        attributes = _attributes(group)
        from_opencv |= swaps and _ALOHA_LENGTHS in group
        for name in group:
            if isinstance(group.get(name, getlink=True), h5py.ExternalLink):
                raise DatasetError(f"'{name}' links to another file, which is not followed.")
            item = group[name]
            claimed += 1 << 14  # so that groups which link to each other cannot multiply without end
            if isinstance(item, h5py.Group):
                tree[name] = visit(item, depth + 1, from_opencv)
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                if item.is_virtual or item.external:
                    raise DatasetError(f"'{name}' is stored in another file, which is not followed.")
                claimed += max(math.prod(item.shape) * item.dtype.itemsize, *item.shape, 0)
                check_size("its contents", claimed, limit)
                own = _attributes(item)
                tree[name] = _unpickled(item, limit) if _is_pickled(item) else _column(item, h5py, from_opencv)
                attributes |= {f"{name}.{key}": value for key, value in own.items()}
            check_size("its contents", claimed, limit)
        claimed += sum(
            len(value) if isinstance(value, str) else getattr(value, "nbytes", 0) for value in attributes.values()
        )
        return tree | {ATTRIBUTES: attributes} if attributes and ATTRIBUTES not in tree else tree

    with naming(str(path)):
        try:
            return visit(h5py.File(path, "r", locking=False), 0, False)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise DatasetError(f"it is damaged ({error!s:.80}).") from error


def _attributes(item: Any) -> dict[str, Any]:
    """None stands for one of a type that h5py does not read."""
    attributes = dict.fromkeys(name for name in item.attrs if name != _TIANSHOU_TYPE)
    for name in attributes:
        with contextlib.suppress(OSError, TypeError):
            value = item.attrs[name]
            if isinstance(value, str):  # in which h5py escapes what is not UTF-8
                value = value.encode(errors="surrogateescape")
            value = text_or_bytes(value) if isinstance(value, bytes) else value
            attributes[name] = (
                {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
            )
    return attributes


def _is_pickled(dataset: Any) -> bool:
    """Tianshou pickles a column of objects, such as dicts, into bytes."""
    return "/_meta/" in dataset.name and dataset.attrs.get(_TIANSHOU_TYPE) == "pickled_ndarray"


def _unpickled(dataset: Any, limit: int) -> Any:
    return unpickle(io.BytesIO(dataset[()].tobytes()), limit)


class _Rows:
    """A dataset that is open only while it is read: thousands of open ones would each keep a chunk cache."""

    def __init__(self, dataset: Any) -> None:
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype = dataset.dtype
        self._file, self._name = dataset.file, dataset.name

    def __getitem__(self, rows: slice | tuple[int, slice]) -> np.ndarray:
        return self._file[self._name][rows]


class _Encoded:
    """JPEG or PNG frames, each read when it is asked for."""

    def __init__(self, dataset: Any) -> None:
        self._rows = _Rows(dataset)

    def __len__(self) -> int:
        return self._rows.shape[0]

    def __getitem__(self, step: int) -> bytes:
        row = self._rows[step : step + 1]
        return (row[0] if row.dtype.hasobject else row).tobytes()


class _Images(StepList):
    """Encoded frames, with their channels as they are stored."""


class _Swapped:
    """Colour frames with their channels in the other order."""

    def __init__(self, frames: StepList) -> None:
        self._frames = frames
        self.shape, self.dtype = frames.shape, frames.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._frames[rows][..., ::-1]


def _column(dataset: Any, h5py: Any, from_opencv: bool) -> Any:
    if not dataset.shape or dataset.dtype.names:
        return dataset[()]
    is_bytes = h5py.check_vlen_dtype(dataset.dtype) == np.uint8
    may_be_padded = (dataset.dtype == np.uint8 and dataset.ndim == 2) or (
        dataset.dtype.kind == "S" and dataset.ndim == 1
    )
    if not (is_bytes or (may_be_padded and len(dataset) and dataset[:1].tobytes().startswith(_ENCODED))):
        return _Rows(dataset)
    frames = _Images(dataset.name, _Encoded(dataset))
    # ALOHA hands RGB to OpenCV's encoder, which takes it for BGR, and its loader undoes that by the same mistake.
    return _Swapped(frames) if from_opencv and len(frames.shape) == 4 else frames
