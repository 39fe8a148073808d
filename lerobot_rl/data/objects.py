"""Data in memory as a dataset. It is saved once, under its checksum, and then read as any file is.

So an object gets exactly a file's rules, cache and labels, and no later change to it reaches the dataset.
"""

import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import xxhash

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, DatasetError, import_extra

FOLDER = "objects"
"""Within the cache."""


def saved(value: Any, cache: Path) -> Path:
    """The file that holds this object."""
    if isinstance(value, Iterator) or _is_instance(value, "lerobot_rl.replay.storage", "EpisodeSequence"):
        value = list(value)
    save, suffix = (_save_table, ".arrow") if is_table(value) else (_save_pickle, ".pkl")
    checksum = _Checksum()
    save(value, checksum)
    path = cache / FOLDER / checksum.hash.hexdigest() / f"in_memory{suffix}"
    if not path.exists():
        with durable.exclusive(path.parent.with_name(f".{path.parent.name}.lock")):
            if not path.exists():  # a second copy would look like a changed file to whoever reads the first
                with durable.atomic_path(path) as draft, draft.open("wb") as file:
                    save(value, file)
    return path


def is_table(value: Any) -> bool:
    return _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "pyarrow", "Table")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, there are no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class _Checksum:
    """A file that keeps only the hash of what is written to it."""

    closed = False

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def _save_table(table: Any, file: IO[bytes] | _Checksum) -> None:
    arrow = import_extra("pyarrow", "tables")
    table = table if isinstance(table, arrow.Table) else _frame_as_table(table)
    with arrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


def _frame_as_table(frame: Any) -> Any:
    """The levels of its index that have names are columns too, and columns with two levels get dotted names."""
    arrow = import_extra("pyarrow", "tables")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    names = []
    arrays = []
    for label, column in (frame.reset_index(levels) if levels else frame).items():
        names.append(".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label))
        try:
            arrays.append(_series_as_array(column))
        except (arrow.ArrowException, ValueError, TypeError, OverflowError):  # as text, it is judged only if it is used
            arrays.append(arrow.array(list(map(str, column)), mask=column.isna().to_numpy()))
    return arrow.Table.from_arrays(arrays, names)


def _series_as_array(column: Any) -> Any:
    arrow = import_extra("pyarrow", "tables")
    first = column.iloc[0] if len(column) else None
    if isinstance(first, torch.Tensor):
        column = column.map(lambda cell: cell.numpy(force=True) if cell.ndim else cell.item())
    if getattr(first, "ndim", 0) > 1 and len(set(map(np.shape, column))) > 1:  # an episode in each
        return arrow.array([np.asarray(cell).tolist() for cell in column])
    if getattr(first, "ndim", 0) > 1:  # such as a frame in each cell
        return arrow.FixedShapeTensorArray.from_numpy_ndarray(np.stack(list(column)))
    return arrow.array(column, from_pandas=True)


def _save_pickle(value: Any, file: IO[bytes] | _Checksum) -> None:
    try:
        _Pickler(file, protocol=5).dump(value)
    except ConfigError:
        raise
    except (pickle.PicklingError, AttributeError, RecursionError, TypeError, ValueError) as error:
        raise DatasetError(
            f"The {type(value).__name__} holds something that is not data ({error!s:.100}). "
            "Pass its steps as dicts, lists and arrays."
        ) from error


class _Pickler(pickle.Pickler):
    """Saves as plain data what would pickle badly, or not at all."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray or isinstance(value, np.generic | np.dtype | type):
            return NotImplemented
        if kind.__module__.startswith("lerobot_rl.replay"):
            raise ConfigError(f"This {kind.__name__} is a dataset already. Use it as it is, or save it with convert.")
        if isinstance(value, torch.Tensor):  # torch would save each slice with all of the tensor that it is from
            tensor = value.float() if value.dtype == torch.bfloat16 else value
            return tensor.numpy(force=True).__reduce_ex__(5)
        if _is_instance(value, "tensordict", "TensorDictBase"):
            return _as_dict(value.to_dict() | {"_batch_size": list(value.batch_size)})
        if _is_instance(value, "pandas", "DataFrame"):
            return _as_dict({name: column.to_numpy() for name, column in value.items()})
        if isinstance(value, Mapping):  # such as an open npz or HDF5 file
            attributes = getattr(value, "attrs", None)
            return _as_dict({**value, "attrs": dict(attributes)} if attributes else value)
        if isinstance(value, tuple) and hasattr(value, "_asdict"):  # its pickle lacks the names
            return _as_dict(value._asdict())
        if hasattr(kind, "__array__"):
            return np.asarray(value).__reduce_ex__(5)
        if isinstance(value, types.FunctionType) and "<" in value.__qualname__:  # a lambda among an object's fields
            return _as_dict({})
        if "<locals>" in kind.__qualname__ and hasattr(value, "__dict__"):
            return _as_dict(vars(value))
        return NotImplemented


def _as_dict(entries: Mapping[Any, Any]) -> tuple[Any, ...]:
    return dict, (), None, None, iter(entries.items())
