"""Make and undo edits. Each call is one line of the log, so it takes effect whole or not at all."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.spec.metadata import Task, Value
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.labels.history import History, Step
from lerobot_rl.store.labels.imports import ImportLink
from lerobot_rl.store.labels.requests import Changed, Request, requested_edits
from lerobot_rl.store.labels.state import edits_entry
from lerobot_rl.store.labels.writing import labelling
from lerobot_rl.store.lock import undisturbed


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
    return Labels(metadata.task, edit.success, edit.reward, edit.dropped, keep, dict(metadata.values))


def change(folder: BufferFolder, requests: Mapping[int, Request]) -> Changed:
    return undisturbed(folder, _change, folder, requests)


def undo(folder: BufferFolder) -> list[int]:
    """Take back the latest change that is still in force, whichever process made it. Returns its episodes."""
    return undisturbed(folder, _revisit, folder, History.undo_step, "undo")


def redo(folder: BufferFolder) -> list[int]:
    """Make again the change that was undone last, unless there has been a new one since. Returns its episodes."""
    return undisturbed(folder, _revisit, folder, History.redo_step, "redo")


def _change(folder: BufferFolder, requests: Mapping[int, Request]) -> Changed:
    _check_in_place(folder)
    if link := ImportLink.of(folder):
        return link.change(requests)
    before = folder.latest()
    edits, changed = requested_edits(
        folder, requests
    )  # first, or a refused edit would leave a buffer that needs labels
    if not edits:
        return changed
    with labelling(folder) as labels:
        now = folder.latest()
        if now.labels.edits is not before.labels.edits or now.head.start != before.head.start:
            edits, changed = requested_edits(folder, requests)
        if edits:
            labels.append([edits_entry(edits, time=folder.labels.ledger.history.next_id())])
    return changed


def _revisit(folder: BufferFolder, step_of: Callable[[History], Step | None], verb: str) -> list[int]:
    _check_in_place(folder)
    if link := ImportLink.of(folder):
        return link.revisit(step_of, verb)
    if folder.latest().labels.position:
        with labelling(folder) as labels:
            folder.latest()
            if step := step_of(folder.labels.ledger.history):
                labels.append([edits_entry(step.edits, **step.remarks())])
                return list(step.edits)
    raise ConfigError(f"{folder.root} has no edit to {verb}.")


def _check_in_place(folder: BufferFolder) -> None:
    if not folder.is_in_place():
        raise StorageError(f"Cannot edit {folder.root}: it was deleted, moved or replaced. Open it anew.")
