"""Arrow and Parquet tables, with a row for each step or for each episode; and Minari's folders of them."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting, check_size, size_limit
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import Recording, StepList, check_is_data, flatten, naming
from lerobot_rl.data.rules.keys import ATTRIBUTES
from lerobot_rl.durable import read_json
from lerobot_rl.errors import DatasetError, import_extra
from lerobot_rl.spec.names import natural_order

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
MAGICS = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)
SUFFIXES = {".arrow", ".feather", ".parquet"}


def read_table(path: Path) -> Any:
    start, limit = check_is_data(path), size_limit(path.stat().st_size)
    if not start.startswith((_ARROW_FILE, _ARROW_STREAM)):
        return read_parquet(path, limit)
    with _arrow_errors() as arrow:
        return _read_batches(arrow, path, start, limit)


def read_parquet(source: Any, limit: int) -> Any:
    with (
        _arrow_errors(),
        import_extra("pyarrow.parquet", "lerobot").ParquetFile(source, page_checksum_verification=True) as file,
    ):
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        values = sum(group.column(n).num_values for group in groups for n in range(group.num_columns))
        check_size("its contents", max(sum(group.total_byte_size for group in groups), 4 * values), limit)
        return file.read()


@contextlib.contextmanager
def _arrow_errors() -> Iterator[Any]:
    arrow = import_extra("pyarrow", "lerobot")
    try:
        yield arrow
    except (arrow.ArrowException, OSError) as error:
        raise DatasetError(f"this Arrow or Parquet file is cut off or damaged ({error!s:.80}).") from error


def _read_batches(arrow: Any, path: Path, start: bytes, limit: int) -> Any:
    source = arrow.memory_map(str(path))
    if start.startswith(_ARROW_FILE):
        reader = arrow.ipc.open_file(source)
        unread = map(reader.get_batch, range(reader.num_record_batches))
    else:
        unread = reader = arrow.ipc.open_stream(source)
    batches, size = [], 0
    for batch in unread:
        batch.validate(full=True)  # offsets are followed as they are
        check_size("its contents", size := size + max(batch.nbytes, 8 * batch.num_rows), limit)
        batches.append(batch)
    return arrow.Table.from_batches(batches, reader.schema)


def columns_of(table: Any) -> dict[str, Any]:
    """By dotted key."""
    return flatten({name: column_of(name, table[name]) for name in table.column_names})


def arrays_in(table: Any) -> dict[str, np.ndarray]:
    """The columns of numbers that have the same shape in every row."""
    types = import_extra("pyarrow.types", "lerobot")
    arrays = {}
    for name, kind in zip(table.column_names, table.schema.types, strict=True):
        while types.is_list(kind) or types.is_fixed_size_list(kind):
            kind = kind.value_type
        column = column_of(name, table[name]) if types.is_primitive(kind) else None
        if isinstance(column, np.ndarray):
            arrays[name] = column
    return arrays


def column_of(name: str, column: Any, depth: int = 0) -> Any:
    """An array; a dict of columns for a struct; or a list, where rows differ in length or are not numbers."""
    check_nesting(depth)
    types, compute = import_extra("pyarrow.types", "lerobot"), import_extra("pyarrow.compute", "lerobot")
    values = column.combine_chunks() if hasattr(column, "combine_chunks") else column
    kind, values = values.type, getattr(values, "storage", values)
    if types.is_struct(values.type) and values.type.get_field_index("bytes") >= 0:
        return StepList(name, values.field("bytes").to_pylist())
    if types.is_struct(values.type):
        fields = zip(values.type, values.flatten(), strict=True)
        return {field.name: column_of(f"{name}.{field.name}", part, depth + 1) for field, part in fields}
    if values.null_count or types.is_dictionary(values.type):
        return values.to_pylist()  # slow, but the rules can then name the step that is missing
    if types.is_primitive(values.type):
        return values.to_numpy(zero_copy_only=False)
    if not hasattr(values.type, "value_type") or types.is_map(values.type):
        return values.to_pylist()
    items = column_of(name, values.flatten(), depth + 1)
    rows = _split(items, compute.list_value_length(values).to_numpy())
    return rows.reshape(len(rows), *kind.shape) if kind.__class__.__name__ == "FixedShapeTensorType" else rows


def _split(items: Any, lengths: np.ndarray) -> Any:
    """Into rows of these lengths."""
    if isinstance(items, dict):
        return {key: _split(part, lengths) for key, part in items.items()}
    if isinstance(items, np.ndarray) and len(lengths) and (lengths == lengths[0]).all():
        return items.reshape(len(lengths), lengths[0], *items.shape[1:])
    stops = np.cumsum(lengths).tolist()
    return [items[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def is_minari(folder: Path) -> bool:
    return (folder / "metadata.json").is_file() and any(any(folder.glob(f"[0-9]*/*{suffix}")) for suffix in SUFFIXES)


def read_minari(folder: Path, options: ImportOptions) -> Iterator[Recording]:
    """A folder for each episode. All its columns have a row for each observation, and values are flattened."""
    with naming(str(folder)):
        about = read_json(folder / "metadata.json")
        try:
            spaces = {f"{name}s": json.loads(about.get(f"{name}_space", "{}")) for name in ("observation", "action")}
            shapes = {key: shape for name, space in spaces.items() for key, shape in _shapes(name, space, 0)}
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise DatasetError(f"its metadata.json is damaged ({error!r:.80}).") from error
    for episode in sorted((child for child in folder.iterdir() if child.name.isdigit()), key=natural_order):
        with naming(str(episode)):
            files = sorted((file for file in episode.iterdir() if file.suffix in SUFFIXES), key=natural_order)
            if not files:
                raise DatasetError("it has no Arrow or Parquet file.")
            columns = columns_of(import_extra("pyarrow", "lerobot").concat_tables(map(read_table, files)))
            for name, column in columns.items():
                if isinstance(column, np.ndarray) and name in shapes and column[0].size == math.prod(shapes[name]):
                    column = column.reshape(len(column), *shapes[name])
                columns[name] = column if name.startswith(("observations", "infos")) else column[:-1]
                if isinstance(column, list) and column and isinstance(column[0], bytes):
                    columns[name] = StepList(name, columns[name])
            if (episode / "metadata.json").exists():
                columns |= flatten(read_json(episode / "metadata.json"), ATTRIBUTES)
        yield Recording(str(episode), "Minari (Arrow)", columns, whole=True, numbered=True)


def _shapes(name: str, space: dict[str, Any], depth: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    check_nesting(depth)
    parts = space.get("subspaces", {})
    for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        yield from _shapes(f"{name}.{key}", part, depth + 1)
    if "shape" in space:
        yield name, tuple(map(int, space["shape"]))
