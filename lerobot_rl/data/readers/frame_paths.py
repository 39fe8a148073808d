"""A table's column of paths to pictures, as a camera. Only files within the table's own folder are read."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.readers import folders, picture_columns
from lerobot_rl.data.recording import DeferredFrames
from lerobot_rl.errors import DatasetError

PICTURE_PATH = re.compile(r"\.(jpe?g|png)\s*$", re.IGNORECASE)


def located(name: str, cells: list[Any], folder: Path) -> list[Path] | None:
    """The files that the cells name. None unless the first is the path of a picture that is there."""
    if not (cells and isinstance(cells[0], str) and PICTURE_PATH.search(cells[0])):
        return None
    place = _place(_parts(cells[0]), folder)
    if place is None:
        return None
    base, kept = place
    paths = []
    for row, cell in enumerate(cells):
        parts = _parts(cell or "")[-kept:]
        if not _is_file(base, parts):
            raise DatasetError(
                f"'{name}' is {cell!r:.200} in row {row + 1:,} of the data, which is not a picture in {base}. "
                f"Restore it, or leave the column out with keys={{'{name}': None}}."
            )
        paths.append(base.joinpath(*parts))
    return paths


def frames(name: str, paths: list[Path]) -> Any:
    """JPEG stays encoded. A PNG of 16 bits is depth, in its stored unit."""
    first = paths[0].read_bytes()
    if first.startswith(picture_columns.JPEG):
        size = picture_columns.size_of(name, first)
        rows = np.arange(len(paths))
        return DeferredFrames(
            len(paths), size, lambda: picture_columns.still_encoded([path.read_bytes() for path in paths], size, rows)
        )

    def picture(row: int) -> np.ndarray:
        pixels = picture_columns.decoded(name, paths[row].read_bytes())
        return picture_columns.in_colour(pixels) if pixels.dtype == np.uint8 else pixels

    return picture_columns.DecodedRows(name, len(paths), picture)


def _parts(cell: str) -> list[str]:
    """Without a root, a drive, or anything that leads up."""
    parts = re.split(r"[/\\]", cell.rpartition(":\\")[2].strip())
    return [part for part in parts if part not in ("", ".", "..")]


def _place(parts: list[str], folder: Path) -> tuple[Path, int] | None:
    """The folder in which a path's end is found, and how many parts that end has.

    A logger writes paths as its own machine had them, or bare names for files that it keeps in one inner folder.
    """
    for kept in range(len(parts), 0, -1):
        if _is_file(folder, parts[-kept:]):
            return folder, kept
    holders = [inner for inner in folders.listing(folder) if _is_file(inner, parts)]
    return (holders[0], len(parts)) if len(holders) == 1 else None


def _is_file(folder: Path, parts: list[str]) -> bool:
    try:
        return bool(parts) and folder.joinpath(*parts).is_file()
    except OSError:  # a name that is too long
        return False
