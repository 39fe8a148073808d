"""A buffer as the review page sees it. Dropped episodes and trimmed steps are shown too, so that they can come back."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.errors import ConsoleError
from lerobot_rl.inspection import pictures
from lerobot_rl.inspection.page import details_of, rounded
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import recorded_data_spec
from lerobot_rl.spec.episode import FRAME_ID, Columns, Key, is_observation

_FRAMES_AT_ONCE = 64
_VIDEO_HEIGHT = 360


class ReviewedEpisodes:
    """Follows whichever process writes or edits.

    Episodes go by their source's numbers, as in `inspect` and `edit`. A cache's differ where those have gaps.
    """

    def __init__(self, replay: ExperienceReplay) -> None:
        self._replay = replay
        self._store = replay.store

    @property
    def revision(self) -> str:
        return self._store.revision

    def rows(self) -> list[dict[str, Any]]:
        in_source = self._store.source_numbers()
        return [
            {
                "number": in_source.get(row.number, row.number),
                "steps": row.steps,
                "total_reward": rounded(row.total_reward),
                "success": row.success,
                "terminated": row.terminated,
                "takeover_steps": row.intervention_steps,
                "task": row.task,
                "marked_failure": row.edit.success is False,
                "dropped": row.edit.dropped,
                "edited": bool(row.edit),
            }
            for row in self._store.episode_table()
        ]

    def details(self, number: int) -> dict[str, Any]:
        """Steps are counted from the first that is stored, whose `frame_id` is `first`."""
        number = self._stored_as(number)
        record = self._read(number, [key for key, field in self._store.schema.items() if len(field.shape) <= 1])
        first = int(record[FRAME_ID][0])
        kept = self._store.labels(number).keep or range(first + len(record[FRAME_ID]))
        edit = self._store.edits.get(number)
        steps = edit.applied(record, first) if edit else record
        return details_of(steps, recorded_data_spec(self._replay)) | {
            "cameras": [key[-1] for key in self._cameras()],
            "first": first,
            "keep": [max(kept.start - first, 0), max(kept.stop - first, 0)],
        }

    def film(self, number: int, path: Path) -> None:
        """All that was recorded, so that no edit outdates it."""
        number = self._stored_as(number)
        if not self._cameras():
            raise ConsoleError("These episodes have no cameras.")
        fps = recorded_data_spec(self._replay).fps or pictures.DEFAULT_FPS
        pictures.write_film(path, self._moments(number), fps, _VIDEO_HEIGHT)

    def edit(self, number: Any, changes: dict[str, Any]) -> list[int]:
        self._replay.edit(self._stored_as(number), **changes)
        return [number]

    def undo(self) -> list[int]:
        in_source = self._store.source_numbers()
        return [in_source.get(number, number) for number in self._replay.undo()]

    def _stored_as(self, number: Any) -> int:
        stored_as = {in_source: stored for stored, in_source in self._store.source_numbers().items()}
        if type(number) is not int or number not in stored_as:
            raise ConsoleError(f"There is no episode {number!r:.40}.")
        return stored_as[number]

    def _cameras(self) -> list[Key]:
        return sorted(key for key, field in self._store.schema.items() if is_observation(key) and field.is_image)

    def _moments(self, number: int) -> Iterator[tuple[np.ndarray, ...]]:
        cameras = self._cameras()
        length = len(self._read(number, [FRAME_ID])[FRAME_ID])
        for start in range(0, length, _FRAMES_AT_ONCE):
            piece = self._read(number, cameras, slice(start, start + _FRAMES_AT_ONCE))
            yield from zip(*(piece[key] for key in cameras), strict=True)
        last = self._read(number, cameras, slice(-1, None))
        yield from zip(*(last[("next", *key)] for key in cameras), strict=True)

    def _read(self, number: int, keys: list[Key], steps: slice = slice(None)) -> Columns:
        record = self._store.read_episode(number, keys, steps=steps, edited=False)
        if record is None:
            raise ConsoleError(f"Episode {number} has just been evicted.")
        return record
