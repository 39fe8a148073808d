"""Which steps a batch starts from. A transition is a window without a length, so all samplers share one path."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info

from lerobot_rl.errors import LONGEST_SPAN, ConfigError, EmptyBufferError, check_count
from lerobot_rl.replay.sampling.ranges import StepRanges
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import Columns, as_key
from lerobot_rl.statefile import load_state, save_state
from lerobot_rl.upstream import SamplerBase

Draw = tuple[np.ndarray, Columns]
"""The step numbers that were drawn, and values to add to the batch for each."""


class StepSampler(SamplerBase):
    """The base of samplers, which choose the steps that a batch starts from.

    A subclass defines `choose`. What it learns of a buffer it sets up in `reset`, and saves by extending `state_dict`
    and `load_state_dict`. With an `update_priority(index, priority)`, it is given priorities by step number.

    Args:
        length: Makes each chosen step start a window of this many steps.
        pad: Lets any step start a window, as in `WindowSampler`.
        burn_in: The steps to put before each window, as in `WindowSampler`.

    Attributes:
        starts: The steps that may be drawn now, in order of age: their `len`, `members()` for all their numbers,
            `draw(fractions)` for those at fractions of the way from the oldest, and `holds(steps)`.
        generator: NumPy's, seeded by the buffer.

    Example:
        ```python
        class MoreAndMoreRecent(lr.StepSampler):
            def reset(self):
                self.draws = 0

            def choose(self, count):
                self.draws += 1
                return self.starts.draw(self.generator.random(count) ** (1 / (1 + self.draws / 1000)))

            def state_dict(self):
                return super().state_dict() | {"draws": self.draws}

            def load_state_dict(self, state_dict):
                super().load_state_dict(state_dict)
                self.draws = state_dict["draws"]

        log = {"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]}
        batch = lr.load_dataset(log, sampler=MoreAndMoreRecent()).sample(4)
        ```
    """

    starts: StepRanges
    generator: np.random.Generator

    def __init__(self, length: int | None = None, pad: bool = False, burn_in: int = 0) -> None:
        self.length = None if length is None else check_count("length", length, most=LONGEST_SPAN)
        self.pad = bool(pad)
        self.burn_in = check_count("burn_in", burn_in, least=0, most=LONGEST_SPAN)
        if burn_in and length is None:
            raise ConfigError("burn_in comes before a window, so it needs a length.")
        self._of_buffer: set[str] = set()  # the attributes that binding added
        self._checked = True

    @property
    def needed_in_a_row(self) -> int:
        """How many steps must follow from a start, with itself."""
        return 1 if self.pad else self.length or 1

    def choose(self, count: int) -> np.ndarray | tuple[np.ndarray, Mapping[Any, np.ndarray]]:
        """Choose the steps of a batch.

        Args:
            count: How many.

        Returns:
            Step numbers from `starts`; or those and a dict of arrays, with a row for each, to add to the batch.
        """
        return self.starts.draw(self.generator.random(count)), {}

    def reset(self) -> None:
        """Forget whatever was learned about a buffer. It is called before the first draw from one."""

    def bind(self, ranges: StepRanges, seed: int) -> Self:
        """Attach to a buffer's steps. If this sampler already serves a buffer, a fresh copy is returned instead."""
        sampler = copy.copy(self) if self._of_buffer else self
        settings = set(vars(sampler))
        sampler.starts = ranges.window_starts(self.needed_in_a_row)
        sampler.generator = np.random.default_rng(seed)
        sampler.reset()
        sampler._of_buffer = vars(sampler).keys() - settings | {"_rng"}  # TorchRL's buffer sets that one
        ranges.followers.add(sampler)
        return sampler

    def reseed(self, seed: int) -> None:
        """For a copy of the buffer in another process."""
        self.generator = np.random.default_rng(seed)

    def __getstate__(self) -> dict[str, Any]:
        """Its settings, without what ties it to a buffer."""
        settings = {name: value for name, value in vars(self).items() if name not in self._of_buffer}
        return settings | {"_of_buffer": set()}

    def restart(self) -> None:
        """The valid starts may have changed: check what is remembered of them before the next draw."""
        self._checked = False

    def draw(self, count: int) -> Draw:
        """Call `choose` and check its steps. The buffer calls this, having locked and refreshed its folder.

        Args:
            count: How many steps. A draw that gives none only marks an epoch's end.
        """
        if not len(self.starts.update()):
            head = self.starts.folder.snapshot.head
            if head.stop == head.start or self.pad or not self.length:
                raise EmptyBufferError(f"{self.starts.folder.root} has no finished episode with steps to sample.")
            raise EmptyBufferError(f"No {self.length} steps in a row are stored. Use a shorter window, or pad=True.")
        chosen: Any = self.choose(count)
        return chosen if type(self).__module__.startswith("lerobot_rl.") else self._as_checked(chosen, count)

    def _as_checked(self, chosen: Any, count: int) -> Draw:
        """Any other step than a valid start would be read from a slot that holds something else."""
        steps, extras = chosen if isinstance(chosen, tuple) else (chosen, {})
        steps = np.asarray(steps)
        name = type(self).__name__
        if steps.ndim != 1 or len(steps) > count or steps.dtype.kind not in "iu":
            raise ConfigError(f"{name}.choose must give {count} step numbers, not {steps.dtype} {list(steps.shape)}.")
        is_valid = self.starts.holds(steps)
        if not is_valid.all():
            raise ConfigError(f"{name}.choose gave step {steps[~is_valid][0]}, which is not among its starts.")
        return steps.astype(np.int64), {as_key(key): np.asarray(values) for key, values in extras.items()}

    def sample(self, storage: EpisodeStorage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        """TorchRL's interface: the numbers of the first steps."""
        if not self._of_buffer:
            raise ConfigError(f"{type(self).__name__} works with lerobot_rl's buffers only.")
        with storage.folder.lock:
            storage.refresh()
            steps, info = self.draw(batch_size)
            if not len(steps):
                steps, info = self.draw(batch_size)
        extras: dict[Any, Any] = {
            key[0] if len(key) == 1 else key: torch.from_numpy(value) for key, value in info.items()
        }
        return torch.from_numpy(steps), extras

    def skip(self, count: int) -> np.ndarray:
        """Use up the random numbers of a uniform draw, and return them."""
        return self.generator.random(count)

    def rewind(self, count: int) -> None:
        """Take back a uniform draw."""
        cast(np.random.PCG64, self.generator.bit_generator).advance(-count)

    def can_sample(self, storage: EpisodeStorage, batch_size: int) -> bool:
        with storage.folder.lock:
            storage.refresh()
            under_way = storage.unfinished.count(self.needed_in_a_row) if storage.unfinished else 0
            return len(self.starts.update()) + under_way >= self._needed(batch_size)

    def state_dict(self) -> dict[str, Any]:
        """The random state, and whatever else is needed to continue the same draws."""
        return {"generator": self.generator.bit_generator.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a saved state.

        Args:
            state_dict: From the same kind of sampler.
        """
        self.generator.bit_generator.state = state_dict["generator"]
        self.restart()

    def dumps(self, path: str | Path) -> None:
        save_state(Path(path), self.state_dict())

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(load_state(Path(path)))

    def _needed(self, count: int) -> int:
        """How many valid starts a draw of `count` takes."""
        return 1


class UniformSampler(StepSampler):
    """Every stored step is equally likely, with replacement. This is the default.

    Example:
        ```python
        log = {"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]}
        batch = lr.load_dataset(log, sampler=lr.UniformSampler()).sample(4)
        ```
    """

    def __init__(self) -> None:
        super().__init__()


class WindowSampler(StepSampler):
    """Batches of `[B, length]` consecutive steps of one episode, uniform over the valid starts.

    Args:
        length: The steps in a window.
        pad: Makes every step a valid start. Positions past the episode's end repeat its last step, and are false in
            `("collector", "mask")`, which TorchRL's losses respect.
        burn_in: The steps to put before each window, to warm up a recurrent state. They are false in the mask too.
            Those that would precede the episode repeat its first step, whose `is_init` resets the state.

    Example:
        ```python
        log = {"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]}
        windows = lr.load_dataset(log, sampler=lr.WindowSampler(8, pad=True, burn_in=4)).sample(16)
        assert windows.shape == (16, 12)
        ```
    """

    def __init__(self, length: int, *, pad: bool = False, burn_in: int = 0) -> None:
        check_count("length", length)
        super().__init__(length, pad, burn_in)


class EpochSampler(StepSampler):
    """Every step (or window) once per epoch. Iterating over the buffer goes through one epoch.

    An epoch covers the steps stored when it began, less any that are evicted before their turn.

    Args:
        shuffle: False goes through the steps in order.
        drop_last: Leaves out an epoch's last batch if it is short.
        length: Draws windows of this many steps.
        pad: Lets any step start a window, as in `WindowSampler`.
        burn_in: The steps to put before each window, as in `WindowSampler`.
        rank: Which share of each epoch this process gets. The workers of a DataLoader divide their rank's share.
        world_size: The number of shares. All are equally long, so fewer than this many steps are left over.
        seed: Shares follow from this and the epoch alone, so processes agree on them whatever else they have drawn.

    Example:
        ```python
        log = {"observations": [[0.0], [0.1], [0.3], [0.6]], "actions": [[0.1], [0.2], [0.3]]}
        demos = lr.load_dataset(log, batch_size=2, sampler=lr.EpochSampler())
        for epoch in range(2):
            demos.sampler.set_epoch(epoch)
            assert [len(batch) for batch in demos] == [2, 1]
        ```
    """

    def __init__(
        self,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        length: int | None = None,
        pad: bool = False,
        burn_in: int = 0,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
    ) -> None:
        super().__init__(length, pad, burn_in)
        self.rank, self.world_size = check_count("rank", rank, least=0), check_count("world_size", world_size)
        if rank >= world_size:
            raise ConfigError(f"rank counts from 0, so it must be below world_size={world_size}, not {rank}.")
        self.epoch = 0  # the next to begin
        self._seed = check_count("seed", seed, least=0)
        self.shuffle = shuffle
        self._drop_last = drop_last

    @property
    def ran_out(self) -> bool:
        """Whether the last draw ended an epoch."""
        return self._ran_out

    @property
    def drops_short_batches(self) -> bool:
        return self._drop_last

    def set_epoch(self, epoch: int) -> None:
        """Begin that epoch next. A DataLoader's workers keep their shares until they are started after this.

        Args:
            epoch: Its number, from 0.
        """
        has_begun = len(self._remaining) and self.epoch == epoch + 1  # as it has where batches are prefetched
        if not has_begun:
            self.epoch = check_count("epoch", epoch, least=0)
            self.reset()

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self.reset()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"remaining": torch.tensor(self._remaining), "epoch": self.epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._remaining, self._oldest = state_dict["remaining"].numpy().copy(), 0
        self.epoch = state_dict["epoch"]

    def reset(self) -> None:
        self._remaining = np.empty(0, np.int64)
        self._oldest = 0  # no remaining step is below this
        self._ran_out = False

    def _needed(self, count: int) -> int:
        return self.world_size * (count if self._drop_last else 1)

    def _share(self) -> np.ndarray:
        """The starts that this process visits in the next epoch."""
        members, worker = self.starts.members(), get_worker_info()
        if self.world_size == 1 and not worker:
            return members
        if self.shuffle:
            np.random.default_rng([self._seed, self.epoch]).shuffle(members)
        divisible = len(members) - len(members) % self.world_size
        of_rank = members[self.rank : divisible : self.world_size]
        return of_rank[worker.id :: worker.num_workers] if worker else of_rank

    def choose(self, count: int) -> Draw:
        needed = count if self._drop_last else 1
        under_way = len(self._remaining) >= needed
        if not self._checked:
            self._remaining, self._checked = self._remaining[self.starts.holds(self._remaining)], True
        start = self.starts.folder.snapshot.head.start
        if start > self._oldest:
            self._remaining, self._oldest = self._remaining[self._remaining >= start], start
        if len(self._remaining) < needed:
            if under_way:  # the rest of the epoch has gone, and the next must not begin unannounced
                self._ran_out = True
                return self._remaining[:0], {}
            if len(share := self._share()) < needed:
                whose = "" if len(share) == len(self.starts) else f", this process's share of {len(self.starts)},"
                rule = "With drop_last, " if self._drop_last else ""
                raise EmptyBufferError(f"{rule}{len(share)} steps{whose} cannot fill a batch of {count}.")
            self._remaining = share
            if not get_worker_info():  # workers could fall out of step, as they may be stopped at different points
                self.epoch += 1
            if self.shuffle:
                self.generator.shuffle(self._remaining)
        steps, self._remaining = self._remaining[:count].copy(), self._remaining[count:]
        self._ran_out = len(self._remaining) < needed
        return steps, {}
