"""A whole buffer, copied file by file. The checksums travel with the bytes, so no damage is ever vouched for anew."""

import uuid
from pathlib import Path

from lerobot_rl import durable
from lerobot_rl.store import clients, journal
from lerobot_rl.store.copying.files import REMADE, copy_files, files_to_copy, record_files
from lerobot_rl.store.folder import LABELS, MANIFEST, BufferFolder
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.writing import append_copy
from lerobot_rl.store.sources.link import CONTENTS, LINK


def back_up(source: BufferFolder, draft: Path, label: str) -> list[str]:
    """Copy the last commit, and any unfinished episodes, while a writer may carry on. Returns what was not kept.

    The copy differs only in its id. The caller verifies it.
    """
    head = source.head
    paths = files_to_copy(source.root)
    paths += sorted((source.root / journal.FOLDER).glob("[!.]*"), reverse=True)  # steps first, as they refer to frames
    copy_files(paths, source.root, draft, label)
    # A writer commits an eviction before it overwrites anything, so what it has not evicted by now was copied whole.
    start = min(source.head.start, head.stop)
    (draft / "head").write_bytes(head._replace(start=start).pack())
    labels = source.latest().labels
    manifest = durable.read_json(source.root / MANIFEST) | {"id": uuid.uuid4().hex}
    durable.write_json(draft / MANIFEST, manifest | ({"needs": [LABELS]} if labels.position else {}))
    if labels.position or manifest.get("needs"):  # which it names only once they are there
        with log.appending(draft, sync=False) as appender:
            appender.start()
            append_copy(source, appender)
    losses = side_files(source.root)
    if start > head.start:
        losses.append(f"the {start - head.start:,} oldest steps, which the writer evicted during the copy")
    return losses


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
        CONTENTS,
        *REMADE,
        *(path.name for path in record_files(root)),
    }
    if others := sorted(path.name for path in root.glob("[!.]*") if path.name not in known):
        losses.append(f"what is in {root.name} but is no part of a buffer: {', '.join(others)}")
    return losses
