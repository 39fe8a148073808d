"""What a buffer says of its episodes, and what can be said of them afterwards: labels and derived columns."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from lerobot_rl.replay.statistics import statistics
from lerobot_rl.replay.storage import EpisodeSequence, EpisodeStorage
from lerobot_rl.spec.episode import REWARD, Key, Schema, as_key
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store.derived.column import Compute, DerivedColumn
from lerobot_rl.store.derived.fingerprint import fingerprint
from lerobot_rl.store.labels import editing
from lerobot_rl.store.labels.requests import Request, episode_numbers
from lerobot_rl.store.verify import damaged_episodes
from lerobot_rl.upstream import BufferBase


class Contents(BufferBase):
    """The part of `ExperienceReplay` that needs neither a sampler nor the write lock."""

    _steps: EpisodeStorage

    @property
    def root(self) -> Path:
        return self._steps.folder.root

    @property
    def capacity(self) -> int:
        return self._steps.folder.capacity

    @property
    def frames(self) -> str | None:
        """How large images that are written as pixels are stored: "jpeg", or None for exactly."""
        return self._steps.folder.frames

    @property
    def schema(self) -> Schema:
        """The shape and dtype of each recorded key, after a view's `resize`. Empty until the first episode ends."""
        return self._steps.derived.schema()

    @property
    def metadata(self) -> dict[str, Any]:
        """What is known about the data as a whole, such as its `fps` and the report of its import."""
        return self._steps.folder.metadata

    @property
    def has_rewards(self) -> bool:
        return REWARD in self.schema or REWARD in self._steps.derived

    def __len__(self) -> int:
        if self._steps.filters:
            return len(self._steps)
        return self._steps.folder.settled().length  # a writing thread that asks must not wait for a derived column

    @property
    def tasks(self) -> list[Task]:
        """Every task that an episode was ever given, in order of first use. A batch's `task_index` points into it."""
        return self._steps.folder.latest().labels.tasks

    @property
    def num_episodes(self) -> int:
        return len(self._steps.episode_numbers())

    @property
    def episodes_written(self) -> int:
        """Ever, the evicted ones too. So it is the number that the next episode gets."""
        return self._steps.folder.head.episodes

    def episodes(self) -> Sequence[TensorDict]:
        """The episodes, oldest first, untransformed, each read when asked for. The oldest may have lost its start."""
        return EpisodeSequence(self._steps, self._steps.episode_numbers())

    def statistics(self, keys: Sequence[str | Key] | None = None) -> TensorDict:
        """The exact `mean`, `std`, `min` and `max` over the steps, under each key; for images, per channel."""
        return statistics(self._steps, None if keys is None else [as_key(key) for key in keys])

    def labels(self, episode: int) -> editing.Labels:
        """The task, the per-episode values and the edits of the episode with this number, even if it is dropped."""
        return editing.labels_of(self._steps.folder, *episode_numbers([episode], self._steps.folder))

    def edit(
        self,
        episodes: int | Iterable[int],
        *,
        success: bool | None = None,
        reward: float | None = None,
        drop: bool | None = None,
        keep: range | slice | None = None,
        task: Task | None = None,
        reset: bool = False,
    ) -> None:
        """Correct episodes by their numbers, of which -1 is the latest. This is durable on return, and every process
        sees it in its next batch. No step is rewritten, so it needs no write lock and works on a read-only buffer.

        `success` sets the flags, the end's kind and a sparse reward; `reward` sets the last step's. `keep` is a range
        of recorded `frame_id`s. `task=""` removes the task, and `reset` takes back all earlier edits.
        """
        request, folder = Request(task, success, reward, drop, keep, reset).checked(), self._steps.folder
        editing.change(folder, dict.fromkeys(episode_numbers(episodes, folder), request))

    def undo(self) -> list[int]:
        """Take back the latest `edit` that is still in force, whoever made it. Returns the episodes that it changed."""
        return editing.undo(self._steps.folder)

    def verify(self) -> list[int]:
        """The numbers of the episodes whose bytes do not match their checksums."""
        return damaged_episodes(self._steps.folder)

    def derive(
        self,
        key: str | Key,
        compute: Compute | None = None,
        *,
        producer: str,
        per_step: bool = False,
        trust_producer: bool = False,
    ) -> None:
        """Serve a column that is computed once, kept on disk under `producer`, and extended as episodes arrive.

        For a key under "observation", `compute` gets an episode's `[T + 1]` observations, and batches get the result
        on both sides. For any other key it gets the `[T]` episode. A recorded key is shadowed, never changed.
        `compute` sees the columns that were derived before this one, and only the keys that it uses are read.
        `per_step` promises that each row of the result depends on its own row alone, so that a long episode can be
        given in pieces.

        The column is computed again if the function's code, or a constant or weight that it refers to, has changed.
        `trust_producer` promises that `producer` changes with all of those, so they are not looked at.
        """
        function = None if compute is None or trust_producer else fingerprint(compute)
        column = DerivedColumn(self._steps.folder, as_key(key), producer, compute, per_step, function)
        with self._steps.folder.lock:
            self._steps.folder.refresh()
            self._steps.derived.add(column)

    def delete_derived(self, key: str | Key, *, producer: str) -> None:
        with self._steps.folder.lock:
            self._steps.derived.delete(as_key(key), producer)
