"""CSV and TSV as loggers and spreadsheets save them. The first lines show the dialect, and pyarrow parses the rest.

Cells may be separated by commas, semicolons, tabs, bars or spaces. A file may have decimal commas, an unnamed index,
titles, a row of units and empty rows. A repeated header begins a new episode.
"""

import collections
import csv
import io
import itertools
import re
from typing import Any, NamedTuple

from lerobot_rl.data.limits import MAX_COLUMNS
from lerobot_rl.data.recording import NoStepsError
from lerobot_rl.errors import DatasetError, import_extra

_DELIMITERS = "\t;,|"
_SAMPLE_ROWS = 60
_SAMPLE_BYTES = 1 << 16
_VALUE = re.compile(
    r"[-+−]?[.,]?\d[\d.,:\s/e+-]*|[-+]?(nan|inf)|true|false|(?:array|tensor)?[\[(](?=.*\d).*[\])]", re.I | re.S
)
_DECIMAL_COMMA = re.compile(r"[-+−]?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_DECIMAL_POINT = re.compile(r"[-+]?0\.\d+")
_NOT_A_ROW = re.compile(r'\s*#.*|[\s,;|"\x1a]*', re.DOTALL)
_EMPTY = ["", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]


class Delimited(NamedTuple):
    names: list[str]  # which may be empty, or repeat; the positions, if there is no header
    table: Any  # pyarrow's, without the header
    decimal_point: str
    title_rows: int


class _Row(NamedTuple):
    cells: list[str]
    start: int  # in the text
    stop: int


def parse(content: bytes, least_width: int = 2) -> Delimited:
    """`content` is UTF-8."""
    sample = _sample(content)
    dialects = {delimiter: _rows(sample, delimiter) for delimiter in _DELIMITERS if delimiter in sample + ","}
    delimiter = max(dialects, key=lambda delimiter: _fit(dialects[delimiter]))
    has_values = any(map(_VALUE.fullmatch, sample.split()[-99:]))
    if _fit(dialects[delimiter]) == (False, 0) and has_values:  # lined up with spaces, as numpy.savetxt does
        content = b"\n".join(b",".join(line.lstrip(b"#").split()) for line in content.splitlines())
        sample = _sample(content)
        delimiter = ","
        dialects[delimiter] = _rows(sample, delimiter)
    rows = dialects[delimiter]
    width = _usual_width(rows)
    if width < least_width:
        raise NoStepsError("it is text, but not a table: its lines have no commas, semicolons or tabs between values.")
    if width > MAX_COLUMNS:
        raise DatasetError(f"it has {width:,} columns, over the limit of {MAX_COLUMNS:,}.")

    header = _header(rows, width)
    if header is None:
        title_rows = next(number for number, row in enumerate(rows) if len(row.cells) == width)
        names = list(map(str, range(width)))
        body = rows[title_rows:]
        start = body[0].start
    else:
        title_rows = header
        names = _fitted(rows[header].cells, rows[header + 1 :], width)
        body = rows[header + 1 :]
        start = rows[header].stop
        if len(body) > 1 and _is_units(body[0], body[1]):
            title_rows += 1
            start = body[0].stop
    if not body and len(sample) - start < csv.field_size_limit():
        raise NoStepsError("it has a header, but no rows.")
    point = _decimal_point([cell for row in body for cell in row.cells], delimiter)
    table = _read(content, len(sample[:start].encode()), len(names), delimiter, point)
    return Delimited(names, table, point, title_rows)


def _sample(content: bytes) -> str:
    """Whole lines, and several of them even if they are long."""
    stop = _SAMPLE_BYTES
    for _ in range(4):
        stop = content.find(b"\n", stop) + 1 or len(content)
    return content[:stop].decode()


def _rows(text: str, delimiter: str) -> list[_Row]:
    """The first that are not empty."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(iter(lines.readline, ""), delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    start = 0
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                rows.append(_Row(cells, start, lines.tell()))
            if len(rows) == _SAMPLE_ROWS:
                break
            start = lines.tell()
    except csv.Error:  # a cell too long for the csv module, though not for pyarrow
        pass
    return rows


def _usual_width(rows: list[_Row]) -> int:
    """Judged by the later rows, since notes may come first."""
    widths = collections.Counter(len(row.cells) for row in rows[len(rows) // 2 :])
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _fit(rows: list[_Row]) -> tuple[bool, int]:
    """How well a delimiter suits: whether a header is as wide as the rows, and how many cells are then values."""
    width = _usual_width(rows)
    if width < 2:
        return False, 0
    header = _header(rows, width)
    values = sum(bool(_VALUE.fullmatch(cell)) for cell in rows[-1].cells)
    return header is not None and len(rows[header].cells) == width, values


def _words(row: _Row) -> int:
    return sum(bool(cell) and cell not in _EMPTY and not _VALUE.fullmatch(cell) for cell in row.cells)


def _header(rows: list[_Row], width: int) -> int | None:
    """The row with the most words, of those that come before the table's second full row of values."""
    full = [number for number, row in enumerate(rows) if 2 * sum(map(bool, row.cells)) > width]
    if not full:
        return None
    named = [cell for cell in rows[full[0]].cells if cell]
    if named == list(map(str, range(len(named)))):  # pandas numbers the columns of an array
        return full[0]
    usual = _words(rows[full[-1]])
    before_values = list(itertools.takewhile(lambda number: _words(rows[number]) > usual, full[1:]))
    best = max([full[0], *before_values], key=lambda number: _words(rows[number]))
    return best if _words(rows[best]) > usual or _words(rows[best]) == width else None


def _fitted(header: list[str], body: list[_Row], width: int) -> list[str]:
    """The header's names, one for each cell of a row."""
    names = [header[0].lstrip("#% "), *header[1:]]
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) < width and not any(cell for row in body for cell in row.cells[len(names) :]):
        names += [""] * (width - len(names))  # each row ends in a delimiter
    if len(names) == width - 1 and [row.cells[0] for row in body[:3]] in (["0", "1", "2"], ["1", "2", "3"]):
        names.insert(0, "")  # R names no index
    if body and len(names) != width:
        raise DatasetError(
            f"its header has {len(names)} names, but its rows have {width} cells. Name each column, and put quotes "
            "around a list or a decimal comma."
        )
    return names


def _is_units(row: _Row, following: _Row) -> bool:
    """Whether the row under the header has no value in it, unlike the next."""
    return _words(row) == sum(map(bool, row.cells)) and _words(row) > _words(following)


def _decimal_point(cells: list[str], delimiter: str) -> str:
    """A comma only where the cells show it. Otherwise a number with one is refused, if its column is used."""
    with_comma = [cell for cell in cells if "," in cell and _DECIMAL_COMMA.fullmatch(cell)]
    if not with_comma or any(map(_DECIMAL_POINT.fullmatch, cells)):
        return "."
    return "," if delimiter == ";" or not all(map(_THOUSANDS.fullmatch, with_comma)) else "."


def _read(content: bytes, start: int, width: int, delimiter: str, decimal_point: str) -> Any:
    arrow = import_extra("pyarrow", "tables")
    parser = import_extra("pyarrow.csv", "tables")
    positions = list(map(str, range(width)))
    ragged = []

    def judge(row: Any) -> str:
        if _NOT_A_ROW.fullmatch(row.text):
            return "skip"
        ragged.append(row)
        return "error"

    longest_row = 4 * (content.find(b"\n", start + 2) - start)
    block = max(longest_row, 1 << 22)
    try:
        return parser.read_csv(
            arrow.BufferReader(arrow.py_buffer(content)[start:]),
            parser.ReadOptions(column_names=positions, block_size=block, use_threads=len(content) > block),
            parser.ParseOptions(delimiter=delimiter, newlines_in_values=b'"' in content, invalid_row_handler=judge),
            parser.ConvertOptions(decimal_point=decimal_point, null_values=_EMPTY, strings_can_be_null=True),
        )
    except arrow.ArrowException as error:
        if not ragged:
            raise DatasetError(f"it cannot be read as a table ({error!s:.100}).") from error
    place, row = min(((_place(content, row.text, start), row) for row in ragged), key=lambda found: found[0])
    line = content.count(b"\n", 0, place) + 1
    raise DatasetError(
        f"line {line:,} has {row.actual_columns} cells, not {width}: {row.text[:80]!r}. Complete or delete that line."
    )


def _place(content: bytes, line: str, start: int) -> int:
    found = re.compile(rb"(?<![^\r\n])" + re.escape(line.encode()) + rb"(?![^\r\n])").search(content, start)
    return found.start() if found else start
