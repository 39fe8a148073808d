"""Make and undo edits. Each call is one line of the log, so it takes effect whole or not at all."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.spec.judgements import own_values
from lerobot_rl.spec.metadata import Task, Value
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.history import History, Step
from lerobot_rl.store.labels.requests import Changed, Request, requested_edits
from lerobot_rl.store.labels.state import edits_entry
from lerobot_rl.store.labels.writing import labelling
from lerobot_rl.store.lock import undisturbed
from lerobot_rl.store.sources.kept import KeptFollower, kept_entry
from lerobot_rl.store.sources.overlay import SourceFollower
from lerobot_rl.store.sources.places import appending_to
from lerobot_rl.store.sources.writing import SourceWriter, writing


class Labels(NamedTuple):
    """What is said of an episode. `success`, `reward` and `keep` are None where the record stands."""

    task: Task | None
    success: bool | None
    reward: float | None
    dropped: bool
    keep: range | None
    per_episode: Mapping[str, Value]


def labels_of(folder: BufferFolder, number: int) -> Labels:
    snapshot = folder.latest()
    metadata, edit, record = snapshot.labels.metadata(number), snapshot.labels.edits[number], snapshot.table[number]
    every_step = range(int(record["stop"] - record["start"]))
    kept = every_step[edit.start : edit.stop]
    keep = None if kept == every_step else kept
    return Labels(metadata.task, edit.success, edit.reward, edit.dropped, keep, own_values(metadata.values))


def change(folder: BufferFolder, requests: Mapping[int, Request]) -> Changed:
    return undisturbed(folder, _change, folder, requests)


def undo(folder: BufferFolder) -> list[int]:
    """Take back the latest change that is still in force, whichever process made it. Returns its episodes."""
    return undisturbed(folder, _revisit, folder, History.undo_step, "undo")


def redo(folder: BufferFolder) -> list[int]:
    """Make again the change that was undone last, unless there has been a new one since. Returns its episodes."""
    return undisturbed(folder, _revisit, folder, History.redo_step, "redo")


def _change(folder: BufferFolder, requests: Mapping[int, Request]) -> Changed:
    changed = Changed()

    def plan() -> Step | None:
        nonlocal changed
        edits, changed = requested_edits(folder, requests)
        return folder.labels.planned(lambda history: Step(history.next_id(), edits)) if edits else None

    _append(folder, plan)
    return changed


def _revisit(folder: BufferFolder, step_of: Callable[[History], Step | None], verb: str) -> list[int]:
    step = _append(folder, lambda: folder.labels.planned(step_of))
    if step is None:
        raise ConfigError(f"{'This dataset' if folder.link else folder.root} has no edit to {verb}.")
    return sorted(step.edits)


def _append(folder: BufferFolder, plan: Callable[[], Step | None]) -> Step | None:
    """It is planned before a lock is taken, or a refused edit would leave a log. If another comes first, again."""
    if not folder.is_in_place():
        raise StorageError(f"Cannot edit {folder.root}: it was deleted, moved or replaced. Open it anew.")
    if folder.link and folder.link.refusal:
        raise ConfigError(f"This import cannot be edited: {folder.link.refusal}.")
    take_in_kept_edits(folder)
    known = _basis(folder)
    step = plan()
    while step:
        with _writer(folder, step) as writer:
            if (now := _basis(folder, writer.logs)) != known:
                known = now
                step = plan()
            if step and writer.covers(step.edits):
                writer.write([step])
                break
    return step


def take_in_kept_edits(folder: BufferFolder) -> None:
    """Write into a buffer's own log the edits that were made while it, or its original, could not be written."""
    follower = folder.labels
    if isinstance(follower, KeptFollower) and follower.pending and not follower.is_home:
        with labelling(folder) as appender:
            written = BufferFolder(folder.root, follows_source=False).labels.ledger.history.ids
            appender.append(_own_entry(step) for step in follower.pending if step.id not in written)
        follower.pending.clear()


def _own_entry(step: Step) -> log.Entry:
    return edits_entry(step.edits, **step.remarks())


def _basis(folder: BufferFolder, logs: Iterable[str] = ()) -> tuple[object, ...]:
    """What a plan rests on, as it is now."""
    if isinstance(folder.labels, SourceFollower):
        folder.labels.refresh(folder.snapshot, [*folder.labels.source.logs, *logs])
    snapshot = folder.latest()
    return snapshot.labels.edits, folder.labels.ledger.history.latest_id, snapshot.head.start


class _OwnWriter(NamedTuple):
    """A buffer's one log, as a `SourceWriter` has an import's several."""

    appender: log.Appender
    entry_of: Callable[[Step], log.Entry]
    logs: tuple[str, ...] = ()

    def covers(self, episodes: Iterable[int]) -> bool:
        return True

    def write(self, steps: Iterable[Step]) -> None:
        self.appender.append(map(self.entry_of, steps))


@contextlib.contextmanager
def _writer(folder: BufferFolder, step: Step) -> Iterator[SourceWriter | _OwnWriter]:
    if isinstance(folder.labels, SourceFollower):
        with writing(folder.labels.source, step.edits) as writer:
            yield writer
    elif isinstance(folder.labels, KeptFollower) and folder.labels.is_home:
        with appending_to(folder.labels.log.path) as appender:
            yield _OwnWriter(appender, lambda step: kept_entry(step, folder.latest()))
    else:
        with labelling(folder) as appender:
            yield _OwnWriter(appender, _own_entry)
