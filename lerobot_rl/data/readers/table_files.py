"""The files that hold tables: CSV, TSV, JSON and JSON Lines, plain or gzipped; and Arrow and Parquet."""

import codecs
import gzip
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_size, size_limit
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers import arrow, delimited, folders, json_values
from lerobot_rl.data.readers.foreign import is_text
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.readers.tables import Tables
from lerobot_rl.data.recording import Recording, naming
from lerobot_rl.errors import DatasetError, import_extra

SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson"}
_NOTE = re.compile("args|calib|config|info|manifest|meta|param|setting|stats|statistics|summary", re.IGNORECASE)
_PICKLE = b"\x80"
_GZIP = b"\x1f\x8b"
_PEEK = 1 << 12
_DIMENSION = re.compile(r"_?\d+$|_[xyz]$")
_JSON = re.compile(rb"\s*(\{|\[\s*[\[{\]\d\"-])")


def is_named_as_text(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in SUFFIXES


def holds_text(path: Path, start: bytes) -> bool:
    """UTF-16 counts, so that it is refused as such."""
    if is_named_as_text(path):
        return not start.startswith(_PICKLE)
    return is_text(start) or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def text_files(folder: Path) -> list[Path]:
    """Those that may hold steps. JSON that is named as a note, or like a table beside it, does not."""
    files = [child for child in folders.listing(folder) if child.is_file() and is_named_as_text(child)]
    tables = {file.stem for file in files if file.suffix.lower() != ".json"}
    return [f for f in files if f.suffix.lower() != ".json" or not (f.stem in tables or _NOTE.search(f.stem))]


def read_text(path: Path, options: ImportOptions) -> list[Recording]:
    tables = Tables(options, path.parent)
    container, value = _load(path, tables)
    return tables.described(recordings_in(value, str(path), container, tables.options))


def read_folder(folder: Path, arrays: dict[Path, Any], options: ImportOptions) -> list[Recording]:
    """One recording's files: a table beside folders of frames, or a file for each key.

    Beside the contents of its files of `arrays`, a table counts only as a key that they lack, such as rewards.csv.
    """
    tables = Tables(options, folder)
    files = text_files(folder)
    if arrays:
        stems = {file.stem for file in arrays}
        is_by_key = any(_is_key(file, tables) for file in arrays)
        files = [file for file in files if is_by_key and _is_key(file, tables) and file.stem not in stems]
    if not files:
        return folders.read(folder, arrays, options)
    values = {file: _load(file, tables, is_one_key=_is_key(file, tables))[1] for file in files}
    return tables.described(folders.read(folder, arrays | values, tables.options, tables.picture_folders))


def seems_to_hold_steps(path: Path) -> bool:
    """Whether an observation and an action are named near its start."""
    with naming(str(path)), path.open("rb") as file:
        start = file.read(_PEEK).decode(errors="replace")
    roles = Roles(ImportOptions())
    found = {roles.of(_DIMENSION.sub("", name)) for name in set(re.findall(r"[A-Za-z][\w./]*", start))}
    return "action" in found and not found.isdisjoint({"now", "loose now"})


def read_arrow(path: Path, options: ImportOptions) -> list[Recording]:
    tables = Tables(options)
    with naming(str(path)):
        table = arrow.read_table(path)
        columns = tables.columns(table.column_names, table.columns)
    return tables.described(recordings_in(columns, str(path), "Arrow", tables.options))


def _is_key(file: Path, tables: Tables) -> bool:
    return not tables.roles.of(file.stem).startswith(("other", "episode"))


def _load(path: Path, tables: Tables, *, is_one_key: bool = False) -> tuple[str, Any]:
    """The kind of file, and its contents."""
    import_extra("pyarrow", "tables")
    with naming(str(path)):
        content = _content(path)
        if _JSON.match(content) or ".json" in path.name.lower():
            return json_values.parse(content, tables)
        parsed = delimited.parse(content, least_width=1 if is_one_key else 2)
        tables.decimal_point = parsed.decimal_point
        tables.decisions["rows of titles or units around the header, left out"] += parsed.title_rows
        table, restarts = _data_rows(parsed.names, parsed.table)
        if is_one_key:
            return "CSV", tables.one_key(path.stem, parsed.names, table.columns)
        return "CSV", tables.columns(parsed.names, table.columns, restarts)


def _content(path: Path) -> bytes:
    """As UTF-8, without a byte order mark."""
    content = path.read_bytes()
    if content.startswith(_GZIP):
        content = _unzipped(path, size_limit(len(content)))
    try:
        if not content.isascii():
            content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DatasetError(f"line {line:,} is not UTF-8 text. Save the file as UTF-8.") from error
    return content.removeprefix(codecs.BOM_UTF8)


def _unzipped(path: Path, limit: int) -> bytes:
    blocks = []
    size = 0
    try:
        with gzip.open(path) as file:
            while block := file.read(1 << 24):
                size += len(block)
                check_size("its contents", size, limit)
                blocks.append(block)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DatasetError(f"it is cut off or damaged ({error!s:.80}).") from error
    return b"".join(blocks)


def _data_rows(names: list[str], table: Any) -> tuple[Any, np.ndarray]:
    """Without rows that are empty or repeat the header; and which of the rest follow such a header."""
    compute = import_extra("pyarrow.compute", "tables")
    is_empty = np.zeros(len(table), bool)
    if all(column.null_count for column in table.columns):
        is_empty = np.all([column.is_null().to_numpy() for column in table.columns], axis=0)
    is_header = np.zeros(len(table), bool)
    named = [(name, column) for name, column in zip(names, table.columns, strict=True) if name][-2:]
    if named and all(column.type == "string" for _, column in named):
        matches = [compute.equal(compute.utf8_trim_whitespace(column), name) for name, column in named]
        is_header = np.all([match.fill_null(False).to_numpy() for match in matches], axis=0)
    kept = ~(is_empty | is_header)
    restarts = np.diff(np.cumsum(is_header)[kept], prepend=0) > 0
    return table if kept.all() else table.filter(kept), restarts
