"""Imported episodes on their way to a writer: under a progress bar, long ones in pieces, and short ones together."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from lerobot_rl import durable
from lerobot_rl.data.options import Report
from lerobot_rl.data.rules.importer import GROUP_BYTES, Importer
from lerobot_rl.data.rules.lazy import in_pieces
from lerobot_rl.errors import DatasetError
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.spec.episode import ACTION, DONE, Columns, Field, Schema, is_next_observation
from lerobot_rl.store.episode_store import EpisodeStore

_SHORT_BYTES = GROUP_BYTES // 16
_LARGE_STEP = 2048  # bytes; data with smaller steps is not worth the pass that counts them


def write_buffer(groups: Iterable[Columns], report: Report, draft: Path, metadata: dict[str, Any]) -> None:
    """Send the episodes through the one writer, without syncs: the caller makes the finished draft durable."""
    store = EpisodeStore(draft)
    with store.draft() as writer:
        for steps in as_writes(groups):
            writer.write(steps)
    store.write_metadata(metadata | report.facts | {"import": report.lines()})


class Room(NamedTuple):
    """Where a job writes, and how many bytes it makes of an episode."""

    place: Path
    bytes_of: Callable[[Columns], int]


def decoded_bytes(episode: Columns) -> int:
    """With each observation twice, as a layout that has next observations holds them."""
    return sum(len(column) * Field.of(column).nbytes for column in episode.values())


def stored_bytes(episode: Columns) -> int:
    columns = {key: column for key, column in episode.items() if not is_next_observation(key)}
    encoded = {key: column for key, column in columns.items() if isinstance(column, EncodedFrames)}
    chunks = [frames.chunks[number] for frames in encoded.values() for number in set(frames.numbers.tolist())]
    plain = {key: column for key, column in columns.items() if key not in encoded}
    return sum(len(chunk.data) for chunk in chunks) + decoded_bytes(plain)


def with_progress(
    importer: Importer, label: str, room: Room | None = None, *, together: bool = False
) -> Iterator[Columns]:
    """The episodes, under a progress bar that gives way to the import's report. Short ones may come `together`.

    Before the first is given out, a job that will not fit in `room` is refused, judging by that episode.
    """
    episodes = steps = 0
    with tqdm(desc=f"Converting {label}", unit=" steps", leave=False) as progress:
        for _, columns in importer.groups() if together else importer:
            if room and not steps and (step_bytes := room.bytes_of(columns) / len(columns[ACTION])) >= _LARGE_STEP:
                progress.total = importer.count_steps()
                advice = "Free some space, or keep less with episodes=, cameras= or resize=."
                durable.check_room(room.place, int(progress.total * step_bytes), f"Converting {label}", advice)
            episodes, steps = episodes + int(columns[DONE].sum()), steps + len(columns[ACTION])
            progress.update(len(columns[ACTION]))
            yield columns
            del columns  # before the next episode is read
    if not steps:
        raise DatasetError(
            f"{label} has no steps to import ({'; '.join(importer.report.lines()[1:]) or 'it is empty'})."
        )
    print(f"{label}: {steps:,} steps in {episodes:,} episodes", *importer.report.lines(), sep="\n  ", file=sys.stderr)


def as_writes(groups: Iterable[Columns]) -> Iterator[Columns]:
    """Many readers give episodes one by one, and a commit takes longer than a short episode's bytes do."""
    held: list[Columns] = []
    held_bytes = 0
    held_fields: Schema = {}
    for columns in groups:
        is_in_memory = all(isinstance(column, np.ndarray) for column in columns.values())
        size = sum(column.nbytes for column in columns.values()) if is_in_memory else GROUP_BYTES
        fields = {key: Field.of(column) for key, column in columns.items()}
        if held and (size > _SHORT_BYTES or held_bytes + size > GROUP_BYTES or fields != held_fields):
            yield _joined(held)
            held = []
            held_bytes = 0
        if size > _SHORT_BYTES:
            yield from in_pieces(columns)
        else:
            held.append({key: column.copy() for key, column in columns.items()})  # a reader may reuse its arrays
            held_bytes += size
            held_fields = fields
    if held:
        yield _joined(held)


def _joined(episodes: list[Columns]) -> Columns:
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
