"""Append to a buffer's labels, having made sure that no reader overlooks them."""

import contextlib
from collections.abc import Iterator

from lerobot_rl import durable
from lerobot_rl.migrations.buffers import upgrade_buffer
from lerobot_rl.store.folder import LABELS, MANIFEST, BufferFolder
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.state import edits_entry


@contextlib.contextmanager
def labelling(folder: BufferFolder, *, sync: bool = True) -> Iterator[log.BufferAppender]:
    """Hold the lock of a buffer's labels, which need not exist yet. The buffer's write lock is not needed."""
    with log.appending(folder.root, sync=sync) as appender:
        if not folder.needs_labels:
            upgrade_buffer(folder.root)
            manifest = durable.read_json(folder.root / MANIFEST)
            if not manifest.get("needs"):
                appender.start()
                durable.write_json(folder.root / MANIFEST, manifest | {"needs": [LABELS]})
            folder.needs_labels = True
        yield appender


def copy_labels(source: BufferFolder, target: BufferFolder) -> None:
    if source.latest().labels.position:
        with labelling(target) as appender:
            append_copy(source, appender)


def append_copy(source: BufferFolder, appender: log.BufferAppender) -> None:
    """Give a new copy of a buffer that buffer's labels, with their history. Edits from other logs become its own."""
    labels = source.latest().labels
    appender.extend_to_match(source.root, labels.own_length)
    laid_over = sorted(source.labels.laid_over)
    if laid_over:
        appender.append([edits_entry({number: labels.edits[number] for number in laid_over}, copied=True)])
