"""Zarr stores of format 2 or 3, as a folder or a zip: Diffusion Policy's and UMI's."""

import functools
import json
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lerobot_rl.data.limits import check_size, size_limit
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.recording import Recording, naming
from lerobot_rl.data.rules.keys import ATTRIBUTES
from lerobot_rl.errors import DatasetError, import_extra

if TYPE_CHECKING:
    from lerobot_rl.data.readers.zarr_arrays import Store, ZarrArray

MARKERS = (".zgroup", "zarr.json")
"""A store has one of these files at its root."""

_ARRAY = ".zarray"
_LONGEST_METADATA = 1 << 24
_DAMAGE = (AttributeError, KeyError, RecursionError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)


def is_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in MARKERS)


def is_zip(path: Path) -> bool:
    try:
        return _root_of_zip(path) is not None
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):  # which the reader of other zips words
        return False


def _root_of_zip(path: Path) -> str | None:
    """What the names of a store in this zip begin with, if there is one."""
    with zipfile.ZipFile(path) as archive:
        markers = [name for name in archive.namelist() if name.rpartition("/")[2] in MARKERS]
    return min((name[: name.rfind("/") + 1] for name in markers), key=len, default=None)


def read(path: Path, options: ImportOptions) -> list[Recording]:
    import_extra("zarr", "zarr")
    from lerobot_rl.data.readers.zarr_arrays import Store

    with naming(str(path)):
        try:
            store = Store.of_folder(path) if path.is_dir() else Store.of_zip(path, _root_of_zip(path) or "")
            tree, arrays = _tree(store)
        except _DAMAGE as error:
            raise DatasetError(f"its zarr metadata is damaged ({error!r:.80}).") from error
        check_size("its contents", sum(array.claimed_bytes for array in arrays), size_limit(store.size))
    recordings = recordings_in(tree, str(path), "zarr", options)
    # Zarr omits a chunk that holds only the fill value, so this cannot be told from a partial download.
    absent = {
        f"chunks of '{array.name}' that are not there, read as its fill value": array.absent() for array in arrays
    }
    for recording in recordings[:1]:
        recording.decisions = {**recording.decisions, **absent}
    return recordings


def _tree(store: "Store") -> tuple[dict[str, Any], list["ZarrArray"]]:
    """Its groups as dicts. The `zarr` package's own walk would build every codec that the store names."""
    tree: dict[str, Any] = {}
    arrays = []
    for name in sorted(store.sizes):
        *parents, last = name.split("/")
        if last not in (_ARRAY, ".zattrs", "zarr.json"):
            continue
        check_size(name, store.sizes[name], _LONGEST_METADATA)
        metadata = json.loads(store.read(name))
        prefix = name.removesuffix(last)
        is_array = prefix + _ARRAY in store.sizes or (last == "zarr.json" and metadata["node_type"] == "array")
        if is_array and last != ".zattrs":
            array = store.array(prefix, metadata)
            arrays.append(array)
            _group(tree, parents[:-1])[parents[-1] if parents else "array"] = array if array.shape else array.scalar()
        attributes = metadata if last == ".zattrs" else metadata.get("attributes", {})
        if attributes and parents and is_array:
            _group(tree, [*parents[:-1], ATTRIBUTES])[parents[-1]] = attributes
        elif attributes:
            _group(tree, [*parents, ATTRIBUTES]).update(attributes)
    return tree, arrays


def _group(tree: dict[str, Any], path: list[str]) -> dict[str, Any]:
    return functools.reduce(lambda group, name: group.setdefault(name, {}), path, tree)
