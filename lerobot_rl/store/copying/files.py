"""The one way to copy a buffer's files. The checksums travel with the bytes, so no damage is ever vouched for anew."""

import contextlib
import os
from collections.abc import Sequence
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from tqdm.auto import tqdm

from lerobot_rl import durable
from lerobot_rl.store.folder import MANIFEST
from lerobot_rl.store.labels import log
from lerobot_rl.store.verify import stretches, tolerating_loss

REMADE = ("head", "lock", MANIFEST, log.HEAD, log.LOG)
"""A copy writes its own."""

_BLOCK_BYTES = 1 << 23


def record_files(root: Path) -> list[Path]:
    """The files that hold a buffer's commits and its labels."""
    patterns = ("head", log.HEAD, log.LOG, "[!.]*.json", "[!.]*.bin", "frames/*.bin")
    named = [path for pattern in patterns for path in root.glob(pattern)]
    return sorted(path for path in named if path.is_file())


def files_to_copy(root: Path) -> list[Path]:
    return [path for path in record_files(root) if path.name not in REMADE]


def copy_files(paths: Sequence[Path], source: Path, target: Path, label: str, *, is_draft: bool = True) -> None:
    """From one folder to the same places in another. A draft is synced later, as a whole; else each file is now."""
    size = sum(map(_size, paths))
    durable.check_room(target.parent, size, f"A copy of {source.name}")
    target.mkdir(exist_ok=True)
    with tqdm(desc=label, total=size, unit="B", unit_scale=True, leave=False) as progress:
        for path in paths:
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            # A file that is gone was evicted or committed meanwhile, or else verifying the copy will miss it.
            with contextlib.ExitStack() as stack:
                try:
                    original = stack.enter_context(path.open("rb"))
                except FileNotFoundError:
                    continue
                place = copy if is_draft else stack.enter_context(durable.atomic_path(copy))
                _copy(original, stack.enter_context(place.open("wb")), progress)


def _size(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _copy(original: BufferedReader, copy: BinaryIO, progress: tqdm) -> None:
    size = os.fstat(original.fileno()).st_size  # a writer's later steps are not waited for
    for offset, count in stretches(size, 1, _BLOCK_BYTES):
        block = bytearray(count)  # a bad sector stays zeros, which verifying the copy finds too
        with tolerating_loss(f"read {original.name}"):
            original.seek(offset)
            original.readinto(block)
        progress.update(copy.write(block))
