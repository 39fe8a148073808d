"""Gymnasium envs as a TorchRL env whose steps are already in the episode layout."""

from collections.abc import Collection
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from lerobot_rl.envs.batch import FLAG, EnvBatch, EnvList
from lerobot_rl.envs.conversion import spec_of_field
from lerobot_rl.errors import RenderingError
from lerobot_rl.spec.episode import Columns
from lerobot_rl.upstream import next_seed, of_tensors


class GymnasiumEnv(EnvBase):
    """Beside `observation`, steps carry `step_count`, `success` and the numeric entries of `info`.

    TorchRL must know every key in advance, so with `info` an env is reset and given one neutral action when its batch
    is made. That is never done to one that `is_hardware`. An env or wrapper can also declare its keys, as an
    `example_info`. What an operator did is always in `operator_report`, since an env may say so only when it happens.

    TorchRL's loops and transforms use this class. `rollout` steps its `arrays` directly.

    Attributes:
        recipe: The `id` and options from which `make_env` can make it again.
        exceeds_recipe: By a pace or a teleoperator.
    """

    recipe: dict[str, Any] | None = None
    exceeds_recipe = False

    def __init__(self, arrays: EnvBatch, *, batched: bool, worker: int | None = None) -> None:
        """`worker` is the env's position in a batch of processes."""
        shape = (arrays.size,) if batched else ()
        super().__init__(device="cpu", batch_size=shape)
        self.arrays = arrays
        self.metadata = arrays.metadata
        self.is_hardware = arrays.is_hardware
        self.step_limit = arrays.step_limit
        self.data_spec = arrays.data_spec
        self.clips_actions = arrays.clips_actions
        self.reports_sent_action = arrays.reports_sent_action
        if isinstance(arrays, EnvList) and not batched:
            self.gymnasium_env: gymnasium.Env = arrays.envs[0]
        self._worker = worker
        self._seeds: list[int | None] = [None] * arrays.size  # of each env's next reset

        observed = Composite({key: spec_of_field(field) for key, field in arrays.fields().items()})
        flags = Composite({name: spec_of_field(FLAG) for name in ("done", "terminated", "truncated")})
        specs = [observed, flags, arrays.actions.spec, Unbounded((1,))]
        if batched:
            specs = [spec.expand(*shape, *spec.shape) for spec in specs]
        self.observation_spec, self.done_spec, self.action_spec, self.reward_spec = specs

    @property
    def reports_success(self) -> bool:
        return self.arrays.reports_success

    @property
    def task_description(self) -> Any:
        return list(self.arrays.tasks) if self.ndim else self.arrays.tasks[0]

    def render(self, only: Collection[int] | None = None) -> Any:
        """The current uint8 `[H, W, 3]` frame; or a list of each env's, with None for those that are not in `only`."""
        if self.ndim:
            members = sorted(range(self.arrays.size) if only is None else only)
            frames = dict(zip(members, self.arrays.render(members), strict=True))
            return [frames.get(member) for member in range(self.arrays.size)]
        if self._worker is None:
            return self.arrays.render([0])[0]
        try:
            return self.arrays.render([0])[0] if only is None or self._worker in only else None
        except RenderingError as error:  # raising would end the process
            return error

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.arrays.close()
        self.is_closed = True

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """As in TorchRL's batches, each env gets the seed that follows from the one before."""
        for member in range(self.arrays.size):
            self._seeds[member] = seed
            if seed is not None and not static_seed:
                seed = next_seed(seed)
        return seed

    def _set_seed(self, seed: int | None) -> None:
        self.set_seed(seed)

    def take_seed(self, member: int) -> int | None:
        """What `set_seed` has left for an env's next reset."""
        seed = self._seeds[member]
        self._seeds[member] = None
        return seed

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDict:
        members = self._members(tensordict, "_reset")
        if members:
            seeds = [self.take_seed(member) for member in members]
            self.arrays.reset(members, seeds, whole=len(members) == self.arrays.size, **kwargs)
        return as_step({key: column.copy() for key, column in self.arrays.now.items()}, self.batch_size)

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        actions = tensordict["action"].numpy(force=True)
        columns = self.arrays.step(actions if self.ndim else actions[None], self._members(tensordict, "_step"))
        return as_step(columns, self.batch_size)

    def _members(self, tensordict: TensorDictBase | None, mask_name: str) -> list[int]:
        mask = tensordict.get(mask_name, None) if self.ndim and tensordict is not None else None
        if mask is None:
            return list(range(self.arrays.size))
        return np.flatnonzero(mask.numpy(force=True)).tolist()


def as_step(columns: Columns, batch_size: tuple[int, ...]) -> TensorDict:
    """`[envs, ...]` arrays in a TensorDict. That of a single env has no batch dimension."""
    return of_tensors(tuple(columns), [as_tensor(column, batch_size) for column in columns.values()], batch_size)


def as_tensor(column: np.ndarray, batch_size: tuple[int, ...]) -> torch.Tensor:
    """Only a read-only array is copied."""
    if not column.flags.writeable:
        column = column.copy()
    return torch.from_numpy(column if batch_size else column[0, ...])
