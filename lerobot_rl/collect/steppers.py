"""An env as the rollout loop steps it: `[envs, ...]` arrays for the record, and one TensorDict for the policy."""

import abc
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from lerobot_rl.envs.adapter import GymnasiumEnv, as_step, as_tensor
from lerobot_rl.envs.batch import EnvList, Members, Seeds, mask_of
from lerobot_rl.envs.traits import tasks_of
from lerobot_rl.spec.episode import ACTION, DONE, TASK, Columns, Key
from lerobot_rl.spec.metadata import Task
from lerobot_rl.upstream import has_entry, of_tensors


class Stepper(abc.ABC):
    """One env is a batch of one. The methods and attributes mean what those of an `EnvBatch` do."""

    now: Columns
    tasks: list[Task | None]
    resets_one: bool
    cannot_start: Collection[int] = ()

    def __init__(self, env: EnvBase) -> None:
        self.size = env.batch_size.numel()
        self.shape = tuple(env.batch_size)

    @abc.abstractmethod
    def reset(self, members: Members, seeds: Seeds, *, whole: bool) -> None:
        """Unless `whole` or `resets_one`, the `members` must have ended by themselves, and the `seeds` go unused."""

    @abc.abstractmethod
    def for_policy(self, more: Columns, names: Collection[str] | None) -> TensorDictBase:
        """`now` and `more`, with whatever the policy left in the step before. It may have only these `names`."""

    @abc.abstractmethod
    def step(self, acted: TensorDictBase, outputs: Columns, members: Members) -> Columns:
        """From the policy's step, whose `outputs` are its arrays to be stored, to what is stored under "next"."""

    def arrays_of(self, value: Any, key: Key = ()) -> Columns:
        """Copies of a step's tensors, or of those in its entry `key`."""
        if isinstance(value, torch.Tensor):
            try:
                array = value.numpy().copy()
            except (TypeError, RuntimeError):  # on a device, in a graph, or in a dtype that NumPy lacks
                array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True).copy()
            return {key: array if self.shape else array[None]}
        columns: Columns = {}
        if not is_non_tensor(value):
            for name, entry in value.items():
                columns |= self.arrays_of(entry, (*key, name))
        return columns


def stepper_of(env: EnvBase) -> Stepper:
    return _ArrayStepper(env) if isinstance(env, GymnasiumEnv) else _TorchRLStepper(env)


class _ArrayStepper(Stepper):
    """Passes by TorchRL's `step` and `step_mdp`, which cost more than most envs and small policies do."""

    def __init__(self, env: GymnasiumEnv) -> None:
        super().__init__(env)
        self._take_seed = env.take_seed
        self._arrays = env.arrays
        self.resets_one = env.arrays.resets_one
        self._given = {"next", *TASK}  # the names in a step that are not the policy's own
        self._left: dict[str, Any] = {}
        self._shown: dict[Key, tuple[np.ndarray, torch.Tensor]] = {}  # most flags are the same array as a step ago

    def reset(self, members: Members, seeds: Seeds, *, whole: bool) -> None:
        waiting = [self._take_seed(member) for member in members]
        self._arrays.reset(members, waiting if seeds[0] is None else seeds, whole=whole)
        self._follow()
        self._left = {} if whole else {name: _zeroed(value, members) for name, value in self._left.items()}

    def for_policy(self, more: Columns, names: Collection[str] | None) -> TensorDictBase:
        columns = self.now | more
        if names is not None:
            columns = {key: column for key, column in columns.items() if key[0] in names}
        tensors = []
        for key, column in columns.items():
            shown = self._shown.get(key)
            if shown is None:
                self._given.add(key[0])
            if shown is None or shown[0] is not column:
                own = column.copy() if key[0] == "observation" else column  # a policy may change it in place
                shown = self._shown[key] = (column, as_tensor(own, self.shape))
            tensors.append(shown[1])
        step = of_tensors(tuple(columns), tensors, self.shape)
        for name, value in self._left.items():
            if names is None or name in names:
                step.set(name, value)
        return step

    def step(self, acted: TensorDictBase, outputs: Columns, members: Members) -> Columns:
        columns = self._arrays.step(outputs[ACTION], members)
        self._follow()
        self._left = {name: value for name, value in acted.items() if name not in self._given}
        if not has_entry(acted, "next"):
            return columns
        # A recurrent policy puts its state there, for TorchRL's `step_mdp` to hand back.
        self._left |= {name: value for name, value in acted["next"].items() if name not in self._given}
        return self.arrays_of(acted["next"]) | columns

    def _follow(self) -> None:
        self.now = self._arrays.now
        self.tasks = self._arrays.tasks
        self.cannot_start = self._arrays.cannot_start


class _TorchRLStepper(Stepper):
    """A natively batched env, as on a GPU, always steps all its envs, and restarts each one as soon as it ends."""

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        self._env = env
        self.resets_one = not env.ndim
        self._is_native = bool(env.ndim) and not _can_skip_envs(env)
        self._current: TensorDictBase
        self._steps_have_task = False  # from the env; else one there is what the policy was given, an episode ago

    def reset(self, members: Members, seeds: Seeds, *, whole: bool) -> None:
        if whole:
            if seeds[0] is not None:
                self._env.set_seed(seeds[0])
                seed_torch(seeds[0])  # again, since an env may have seeded torch in its own way
            self._show(self._env.reset())
            self._steps_have_task = is_non_tensor(self._current.get(TASK, None))
        elif not self._is_native:
            self._current.set("_reset", self._mask(members)[:, None])
            self._show(self._env.reset(self._current, select_reset_only=True))
        self.tasks = tasks_of(self._env)
        if self._steps_have_task:
            said = self._current.get(TASK)
            self.tasks = said.tolist() if self.shape else [said.data]

    def for_policy(self, more: Columns, names: Collection[str] | None) -> TensorDictBase:
        return self._current.update(as_step(more, self.shape))

    def step(self, acted: TensorDictBase, outputs: Columns, members: Members) -> Columns:
        if self._is_native:
            step, current = self._env.step_and_maybe_reset(acted)
            self.cannot_start = np.flatnonzero(~step[DONE].numpy(force=True)).tolist()
        else:
            if len(members) < self.size:
                acted.set("_step", self._mask(members))
            step = self._env.step(acted)
            current = self._env.step_mdp(step).exclude("_step")
        columns = self.arrays_of(step["next"].exclude("_step"))
        self._show(current)
        return columns

    def _show(self, current: TensorDictBase) -> None:
        self._current = current
        self.now = self.arrays_of(current)

    def _mask(self, members: Members) -> torch.Tensor:
        return torch.from_numpy(mask_of(members, self.size))


def seed_torch(seed: int) -> None:
    """As `torch.manual_seed`, which takes as long as ten steps to leave a note for each kind of absent device."""
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def _can_skip_envs(env: EnvBase) -> bool:
    if isinstance(env, TransformedEnv):
        return _can_skip_envs(env.base_env)
    if isinstance(env, GymnasiumEnv):
        return isinstance(env.arrays, EnvList)
    return isinstance(env, SerialEnv | ParallelEnv)


def _zeroed(value: Any, members: Members) -> Any:
    """What a policy left in its step, without what belongs to episodes that are over."""
    if is_non_tensor(value):
        return value
    value = value.clone()
    value[list(members)] = 0
    return value
