"""A Parquet file whose writer was killed: its rows are all there, but not the footer that says where they are.

The footer is made again from the pages' own headers, given the columns that the file is known to have. Headers and
footers are in Thrift's compact encoding, with the field numbers of Apache's parquet.thrift.
"""

import io
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.errors import DatasetError, import_extra

_MAGIC = b"PAR1"
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
_DICTIONARY_PAGE = 2
_DATA_HEADERS = {0: 5, 3: 8}  # for each version of data page, the field that has its count of values
_SNAPPY = 1

Struct = dict[int, tuple[int, Any]]
"""Each field's type and value, by its number. A list's value is its items' type and the items."""


def is_unfinished(path: Path) -> bool:
    with path.open("rb") as file:
        start, size = file.read(4), file.seek(0, os.SEEK_END)
        file.seek(max(size - 4, 0))
        return _MAGIC.startswith(start) and (size < 12 or file.read(4) != _MAGIC)


class _Page(NamedTuple):
    start: int
    stop: int
    values: int  # none for a dictionary
    unpacked_bytes: int


def with_footer(path: Path, schema: Any, widths: list[int]) -> bytes:
    """The file's whole row groups, as a file that can be read. `widths` are each leaf column's values in a row.

    It must have been written with Snappy, as LeRobot's are. Raises `DatasetError` if its pages do not fit the columns.
    """
    arrow, parquet = import_extra("pyarrow", "lerobot"), import_extra("pyarrow.parquet", "lerobot")
    parquet.write_table(schema.empty_table(), sink := arrow.BufferOutputStream())
    empty = sink.getvalue().to_pybytes()
    footer = _read_struct(io.BytesIO(empty[-8 - struct.unpack("<I", empty[-8:-4])[0] :]))
    templates = [chunk[3][1] for chunk in footer[4][1][1][0][1][1][1]]  # of the columns of its one, empty, row group

    content = path.read_bytes()
    pages, stop = list(_pages(io.BytesIO(content))), len(_MAGIC)
    groups: list[Struct] = []
    pages.reverse()
    while group := _next_group(pages, widths):
        rows, stop = sum(page.values for page in group[0]) // widths[0], group[-1][-1].stop
        chunks = [_chunk(template, own) for template, own in zip(templates, group, strict=True)]
        unpacked = sum(page.unpacked_bytes for own in group for page in own)
        groups.append({1: (_LIST, (_STRUCT, chunks)), 2: (_I64, unpacked), 3: (_I64, rows)})
    footer |= {3: (_I64, sum(group[3][1] for group in groups)), 4: (_LIST, (_STRUCT, groups))}
    packed = _packed(_STRUCT, footer)
    return b"".join([_MAGIC, content[len(_MAGIC) : stop], packed, struct.pack("<I", len(packed)), _MAGIC])


def _pages(file: io.BytesIO) -> Iterator[_Page]:
    """Up to the first that is cut off, or is no page."""
    size, start = len(file.getbuffer()), len(_MAGIC)
    while start < size:
        file.seek(start)
        try:
            header = _read_struct(file)
            kind, unpacked, stop = header[1][1], header[2][1], file.tell() + header[3][1]
            values = 0 if kind == _DICTIONARY_PAGE else header[_DATA_HEADERS[kind]][1][1][1]
            if not file.tell() <= stop <= size or min(values, unpacked) < 0:
                return
        except (DatasetError, IndexError, KeyError, OverflowError, TypeError, ValueError):
            return
        yield _Page(start, stop, values, unpacked)
        start = stop


def _next_group(pages: list[_Page], widths: list[int]) -> list[list[_Page]]:
    """Takes each column's pages from the end of `pages`. Empty if the file ends before the group does.

    The first column shows how many rows there are, since the dictionary of the second marks where it stops.
    """
    first = [pages.pop()] if pages else []
    while pages and pages[-1].values:
        first.append(pages.pop())
    rows, group = sum(page.values for page in first) / widths[0], [first]
    for width in widths[1:]:
        own, count = [], 0
        while pages and count < rows * width:
            own.append(pages.pop())
            count += own[-1].values
            if len(own) > 1 and not own[-1].values:
                count = -1
                break
        if not own or (0 <= count < rows * width):
            return []
        if count != rows * width or rows % 1:
            raise DatasetError("its pages do not fit the features in meta/info.json.")
        group.append(own)
    return group


def _chunk(template: Struct, pages: list[_Page]) -> Struct:
    """A ColumnChunk with the type, encodings and name of `template`."""
    has_dictionary = not pages[0].values
    about = {number: template[number] for number in (1, 2, 3)} | {
        4: (_I32, _SNAPPY),
        5: (_I64, sum(page.values for page in pages)),
        6: (_I64, sum(page.unpacked_bytes for page in pages)),
        7: (_I64, pages[-1].stop - pages[0].start),
        9: (_I64, pages[0].stop if has_dictionary else pages[0].start),
    }
    if has_dictionary:
        about[11] = _I64, pages[0].start
    return {2: (_I64, 0), 3: (_STRUCT, about)}


def _read_struct(file: IO[bytes], depth: int = 0) -> Struct:
    check_nesting(depth)
    fields, number = {}, 0
    while head := file.read(1)[0]:
        step, kind = divmod(head, 16)
        number = number + step if step else _read_value(file, _I16, depth)
        fields[number] = kind, None if kind in (_TRUE, _FALSE) else _read_value(file, kind, depth)
    return fields


def _read_value(file: IO[bytes], kind: int, depth: int) -> Any:
    if kind in (_I16, _I32, _I64):
        half, is_negative = divmod(_read_varint(file), 2)
        return ~half if is_negative else half
    if kind == _STRUCT:
        return _read_struct(file, depth + 1)
    if kind == _LIST:
        check_nesting(depth)
        count, of = divmod(file.read(1)[0], 16)
        return of, [_read_value(file, of, depth + 1) for _ in range(_read_varint(file) if count == 15 else count)]
    size = _read_varint(file) if kind == _BINARY else {_BYTE: 1, _DOUBLE: 8}[kind]
    if len(data := file.read(size)) < size:
        raise ValueError
    return data


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError


def _packed(kind: int, value: Any) -> bytes:
    if kind in (_I16, _I32, _I64):
        return _varint(2 * value if value >= 0 else 2 * ~value + 1)
    if kind == _STRUCT:  # each field in the long form: its type, its number, and its value unless the type is that
        fields = (
            bytes([of]) + _packed(_I16, number) + _packed(of, item) for number, (of, item) in sorted(value.items())
        )
        return b"".join(fields) + b"\0"
    if kind == _LIST:
        of, items = value
        return bytes([0xF0 | of]) + _varint(len(items)) + b"".join(_packed(of, item) for item in items)
    return _varint(len(value)) + value if kind == _BINARY else value or b""


def _varint(value: int) -> bytes:
    rest, low = divmod(value, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
