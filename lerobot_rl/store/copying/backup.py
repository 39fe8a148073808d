"""A whole buffer, copied file by file. The checksums travel with the bytes, so no damage is ever sealed anew."""

import contextlib
import os
import uuid
from pathlib import Path

from tqdm.auto import tqdm

from lerobot_rl import durable
from lerobot_rl.store import clients, journal
from lerobot_rl.store.folder import MANIFEST, BufferFolder
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.imports import IDENTITIES, LINK
from lerobot_rl.store.verify import stretches, tolerating_loss

_BLOCK_BYTES = 1 << 23
_REMADE = ("head", "lock", MANIFEST, log.HEAD, log.LOG)


def back_up(source: BufferFolder, draft: Path, label: str) -> list[str]:
    """Copy the last commit, and any unfinished episodes, while a writer may carry on. Returns what was not kept.

    The copy differs only in its id. The caller verifies it.
    """
    head, paths = source.head, [path for path in record_files(source.root) if path.name not in _REMADE]
    paths += sorted((source.root / journal.FOLDER).glob("[!.]*"), reverse=True)  # steps first, as they refer to frames
    size = sum(map(_size, paths))
    durable.check_room(draft.parent, size, f"A copy of {source.root.name}")
    draft.mkdir()
    with tqdm(desc=label, total=size, unit="B", unit_scale=True, leave=False) as progress:
        for path in paths:
            _copy(path, draft / path.relative_to(source.root), progress)
    # A writer commits an eviction before it overwrites anything, so what it has not evicted by now was copied whole.
    start = min(source.head.start, head.stop)
    (draft / "head").write_bytes(head._replace(start=start).pack())
    manifest = durable.read_json(source.root / MANIFEST)  # first, since it names labels only once they are there
    durable.write_json(draft / MANIFEST, manifest | {"id": uuid.uuid4().hex})
    if length := source.latest().labels.position:
        with log.appending(draft, sync=False) as labels:
            labels.start()
            labels.extend_to_match(source.root, length)
    losses = side_files(source.root)
    if start > head.start:
        losses.append(f"the {start - head.start:,} oldest steps, which the writer evicted during the copy")
    return losses


def record_files(root: Path) -> list[Path]:
    """The files that hold a buffer's commits and its labels."""
    patterns = ("head", log.HEAD, log.LOG, "[!.]*.json", "[!.]*.bin", "frames/*.bin")
    named = [path for pattern in patterns for path in root.glob(pattern)]
    return sorted(path for path in named if path.is_file())


def side_files(root: Path) -> list[str]:
    """In words, what a folder holds beside its record, which no copy takes."""
    losses = []
    if any(root.glob("derived/*/column.json")):
        losses.append(f"the derived columns of {root.name}, which `derive` and `view` compute again")
    known = {
        "derived",
        "frames",
        journal.FOLDER,
        clients.FOLDER,
        LINK,
        IDENTITIES,
        *_REMADE,
        *(path.name for path in record_files(root)),
    }
    if others := sorted(path.name for path in root.glob("[!.]*") if path.name not in known):
        losses.append(f"what is in {root.name} but is no part of a buffer: {', '.join(others)}")
    return losses


def _size(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _copy(path: Path, target: Path, progress: tqdm) -> None:
    """A file that is gone was evicted or committed meanwhile, or else verifying the copy will miss it."""
    target.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as original, target.open("wb") as copy:
        size = os.fstat(original.fileno()).st_size  # a writer's later steps are not waited for
        for offset, count in stretches(size, 1, _BLOCK_BYTES):
            block = bytearray(count)  # a bad sector stays zeros, which verifying the copy finds too
            with tolerating_loss(f"read {path}"):
                original.seek(offset)
                original.readinto(block)
            progress.update(copy.write(block))
