"""A buffer's methods for writing steps. `writer` does the work."""

import weakref
from collections.abc import Hashable, Mapping
from typing import Any, Self

import torch
from tensordict import TensorDictBase

from lerobot_rl.errors import EmptyBufferError
from lerobot_rl.replay import stored_spec
from lerobot_rl.replay.contents import Contents
from lerobot_rl.replay.sampling.transforms import flatten
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import as_key, key_name
from lerobot_rl.spec.metadata import EpisodeMetadata, Task
from lerobot_rl.store import commit
from lerobot_rl.store.lock import after_write
from lerobot_rl.store.writer import EpisodeWriter, close_quietly


class Writable(Contents):
    """The part of `ExperienceReplay` that writes."""

    _episode_writer: EpisodeWriter

    def add(
        self,
        data: TensorDictBase,
        *,
        stream: Hashable = None,
        task: Task | None = None,
        per_episode: Mapping[str, Any] | None = None,
    ) -> torch.Tensor:
        """Write one step, or one step per env. Its episode becomes durable and visible with the step that is `done`.

        Until then a kill costs at most its last second: the next writer keeps the rest as truncated.
        """
        return self._episode_writer.add(self._untransformed(data), stream, EpisodeMetadata.of(task, per_episode))

    def extend(
        self,
        tensordicts: TensorDictBase,
        *,
        stream: Hashable = None,
        origin: commit.Origin | None = None,
        task: Task | None = None,
        per_episode: Mapping[str, Any] | None = None,
        update_priority: bool | None = None,  # part of TorchRL's signature; new steps always get the top priority
    ) -> torch.Tensor:
        """Write `[T]` or `[envs, T]` steps. Episodes that end are durable on return; the rest is staged per `stream`.

        Each episode among them gets the `task`, a sentence or an id, and the arrays or texts in `per_episode`.
        Returns the numbers of the committed steps: none if this `origin`, a `(sender, sequence)`, was stored before.
        An episode from `rollout`, or a slice of one, brings its env's meaning, which must fit the buffer's.
        """
        if data_spec := stored_spec.attached_to(tensordicts):
            stored_spec.admit(self._steps.folder, self._episode_writer, self._as_stored(data_spec), "the episode")
        return self._episode_writer.extend(
            self._untransformed(tensordicts), stream, origin, EpisodeMetadata.of(task, per_episode)
        )

    def discard(self, stream: Hashable = None) -> None:
        """Drop a stream's unfinished episode, or that of each env in it, so that nothing is left even after a kill."""
        self._episode_writer.discard(stream)

    def flush(self) -> None:
        """Commit every unfinished episode as truncated."""
        self._episode_writer.flush()

    def close(self) -> None:
        """Commit unfinished episodes as truncated and give up the write lock, which ends its clients' writing too.

        Reading still works.
        """
        self._episode_writer.close()

    def share(self, shared: bool = True) -> Self:
        """Let copies of this buffer in other processes write as its clients. Stock collectors call this themselves."""
        if not shared:
            return super().share(False)
        if not self._episode_writer.refusal:
            self._episode_writer.share()
        self.shared = True
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _as_stored(self, data_spec: DataSpec) -> DataSpec:
        """What still holds of a meaning once the transforms' inverses have been applied, as they are in a write."""
        inverted = [key for transform in flatten(self.transform) for key in transform.in_keys_inv or ()]
        return data_spec.without([key_name(as_key(key)) for key in inverted]) if inverted else data_spec

    def _untransformed(self, data: TensorDictBase) -> TensorDictBase:
        return self.transform.inv(data.copy()) if self.has_transforms and isinstance(data, TensorDictBase) else data

    def _with_advice(self, error: EmptyBufferError) -> EmptyBufferError:
        writer = self._episode_writer
        if staged := writer.steps_written() - self._steps.folder.head.stop:
            advice = (
                f"{staged:,} steps are waiting for their episodes to end. Call replay.flush() once when the warm-up "
                "ends, which stores them as truncated; or skip updates until replay.can_sample(batch_size)."
            )
        elif writer.is_shared:
            advice = (
                "Its clients' steps come when their episodes end. Skip updates until replay.can_sample(batch_size)."
            )
        else:
            return error
        return EmptyBufferError(f"{error} {advice}")

    def _close_when_dropped(self) -> None:
        weakref.finalize(self, after_write, close_quietly, self._episode_writer)
