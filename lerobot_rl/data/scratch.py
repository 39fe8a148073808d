"""Room on disk for what an import holds of one long episode, so that the episode need not fit in memory."""

import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from lerobot_rl import durable

_LARGE_FILES = "/var/tmp"  # unlike /tmp, it is seldom held in memory
_LARGEST_IN_MEMORY = 1 << 26
ADVICE = "Point TMPDIR at a disk with room, or keep less with cameras= or resize=."


def scratch_file() -> IO[bytes]:
    """It has no name, so nothing is left of it once it is closed or the process is killed."""
    return tempfile.TemporaryFile(dir=_folder())


def joined_rows(pieces: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array of this shape from pieces in order. A large one is mapped from a scratch file."""
    size = math.prod(shape) * dtype.itemsize
    if size <= _LARGEST_IN_MEMORY:
        rows = np.empty(shape, dtype)
        start = 0
        for piece in pieces:
            rows[start : start + len(piece)] = piece
            start += len(piece)
        return rows
    durable.check_room(_folder(), size, "Reading a long episode", ADVICE)
    with scratch_file() as file:
        for piece in pieces:  # filling a map instead would fault on every page
            file.write(np.ascontiguousarray(piece, dtype).data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


def _folder() -> Path:
    is_default = "TMPDIR" not in os.environ and os.access(_LARGE_FILES, os.W_OK)
    return Path(_LARGE_FILES if is_default else tempfile.gettempdir())
