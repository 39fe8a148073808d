"""Gymnasium's vector envs, in each of their autoreset modes."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from lerobot_rl.envs.batch import EnvBatch, EnvList, Info, Members, Seeds, mask_of, task_among, without_reward
from lerobot_rl.envs.conversion import as_array
from lerobot_rl.envs.info import info_fields, with_plain_keys
from lerobot_rl.envs.traits import is_hardware
from lerobot_rl.errors import ConfigError, RenderingError, SchemaError
from lerobot_rl.spec.episode import Columns

_FINAL_OBSERVATION = "final_obs"
_FINAL_INFO = "final_info"


def batch_of(env: VectorEnv, *, info: bool) -> EnvBatch:
    """A bare `SyncVectorEnv` only holds envs, so they are stepped directly: none is then stepped or drawn in vain."""
    if type(env) is SyncVectorEnv:
        return EnvList(env.envs, info=info)
    return VectorBatch(env, info=info)


def has_hardware(env: VectorEnv) -> bool:
    inner = env.unwrapped
    if getattr(env, "is_hardware", False) or getattr(inner, "is_hardware", False):
        return True
    if isinstance(inner, SyncVectorEnv):
        return any(map(is_hardware, inner.envs))
    if isinstance(inner, AsyncVectorEnv):  # whose workers die if asked for what they lack
        says = inner.call("has_wrapper_attr", "is_hardware")
        return any(inner.get_attr("is_hardware") if all(says) else says)
    return False


class VectorBatch(EnvBatch):
    """It always steps all its envs.

    An env that has ended is reset by a `reset_mask` where that is known to work. Many native vector envs ignore one,
    and some wrappers refuse it, so theirs restart as the autoreset mode says.

    In `NEXT_STEP`, a step that only resets an env is not stored. In `SAME_STEP`, Gymnasium resets an env without
    copying its last observation, so an env that reuses its arrays needs another mode or a bare `SyncVectorEnv`.
    """

    def __init__(self, env: VectorEnv, *, info: bool = True) -> None:
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._env = env
        self.metadata = env.metadata
        self.step_limit = getattr(env.spec, "max_episode_steps", None)
        # Envs of one class share their `metadata`, in which the last vector env to be made has left its mode.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._mode = AutoresetMode(mode)
        inner = env.unwrapped
        if self._mode is AutoresetMode.NEXT_STEP and isinstance(inner, AsyncVectorEnv) and not inner.shared_memory:
            raise ConfigError(
                "Without shared memory, an AsyncVectorEnv resets an env again in the step after its reset. "
                "Make it with shared_memory=True, or with autoreset_mode=AutoresetMode.DISABLED."
            )
        self._seeds_each = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self._takes_mask = isinstance(env, AsyncVectorEnv) or self._mode is AutoresetMode.DISABLED
        self.resets_one = self._seeds_each and self._takes_mask
        self._ended = np.zeros(self.size, bool)  # and not yet reset
        if info:
            first = self._by_env(env.reset()[1])[0]
            neutral = self.actions.for_batch(self.actions.for_envs(self._neutral))
            second = self._by_env(env.step(neutral)[4])[0]
            self._carry_info(info_fields(first, _without_finals(second)))

    def reset(self, members: Members, seeds: Seeds, *, whole: bool, **options: Any) -> None:
        if not (whole or self._takes_mask):
            if self._ended[list(members)].any():
                raise ConfigError(
                    "This vector env restarts an env only in its next step, which TorchRL's loops and transforms "
                    "cannot follow. Give it to rollout or train without a transform, or use AutoresetMode.SAME_STEP."
                )
            return
        seed: Any = seeds[0] if whole else None
        if self._seeds_each:
            seed_of = dict(zip(members, seeds, strict=True))
            seed = [seed_of.get(member) for member in range(self.size)]
        mask = np.ones(self.size, bool)
        if not whole:
            mask = mask_of(members, self.size)
            options = {"options": {"reset_mask": mask.copy()}}
        observation, info = self._env.reset(seed=seed, **options)
        self._begin(mask, self.observations.of_batch(observation), self._by_env(info))

    def step(self, actions: np.ndarray, members: Members) -> Columns:
        if self._mode is AutoresetMode.DISABLED and self._ended.any():  # such an env must not be stepped as it is
            idle = np.flatnonzero(self._ended).tolist()
            self.reset(idle, [None] * len(idle), whole=False)
        actions = self.actions.for_envs(actions)
        observation, rewards, terminated, truncated, info = self._env.step(self.actions.for_batch(actions))
        observed = self.observations.of_batch(observation)
        infos = self._by_env(info)
        outcome = [as_array(part) for part in (rewards, terminated, truncated)]
        done = np.logical_or(outcome[1], outcome[2]).reshape(self.size)

        restarted = self._ended
        last_observed = observed
        last_infos = infos
        if self._mode is AutoresetMode.SAME_STEP:
            restarted = done
            last_observed = self._with_final_observations(observed, info, done)
            last_infos = [each.get(_FINAL_INFO, {}) if end else each for each, end in zip(infos, done, strict=True)]
        columns = last_observed | self._after_step(last_infos, actions, *outcome)
        columns["step_count",] = self.now["step_count",] + 1
        self.now = without_reward(columns)
        self._ended = done.copy()
        self._begin(restarted, observed, infos)
        return columns

    def render(self, members: Members) -> list[np.ndarray]:
        frames: Any = self._env.render() if self._env.render_mode == "rgb_array" else None
        if frames is None:
            raise RenderingError("This vector env does not render frames. Make it with render_mode='rgb_array'.")
        return [as_array(frames[member]) for member in members]

    def close(self) -> None:
        self._env.close()

    def _begin(self, mask: np.ndarray, observed: Columns, infos: list[Info]) -> None:
        """The envs in `mask` show the start of an episode."""
        members = np.flatnonzero(mask).tolist()
        if members:
            rows = {key: column[members] for key, column in observed.items()}
            self.now = self._with_rows(members, self._after_reset(rows, [infos[member] for member in members]))
            self._ended[members] = False
        for member in members:
            self.tasks[member] = task_among([infos[member].get("task")])
        if not self._takes_mask:
            self.cannot_start = np.flatnonzero(self.now["step_count",]).tolist()

    def _with_final_observations(self, observed: Columns, info: Info, done: np.ndarray) -> Columns:
        if not done.any():
            return observed
        final = info.get(_FINAL_OBSERVATION, info.get("final_observation"))
        if final is None:
            raise SchemaError(f"This vector env resets in the same step, but its info has no '{_FINAL_OBSERVATION}'.")
        if isinstance(final, np.ndarray) and final.dtype == object:
            rows = self.observations.of_each(list(final[done]))
        else:
            rows = {key: column[done] for key, column in self.observations.of_batch(final).items()}
        columns = {key: column.copy() for key, column in observed.items()}
        for key, column in columns.items():
            column[done] = rows[key]
        return columns

    def _by_env(self, info: Info) -> list[Info]:
        """Each env's own `info`. In a vector env's, an entry `_name` says which envs have `name`."""
        if not info:
            return [{}] * self.size
        info = with_plain_keys(info)
        masks = {f"_{name}" for name in info}
        infos: list[Any] = [{} for _ in range(self.size)]
        for name, values in info.items():
            if name in masks:
                continue
            if isinstance(values, dict):
                values = self._by_env(values)
            elif getattr(values, "shape", ())[:1] == (self.size,):
                values = as_array(values)
            else:  # one value for all
                values = [values] * self.size
            mask = info.get(f"_{name}")
            for member in range(self.size) if mask is None else np.flatnonzero(as_array(mask)):
                infos[member][name] = values[member]
        return infos


def _without_finals(info: Info) -> Info:
    return {name: value for name, value in info.items() if name not in (_FINAL_OBSERVATION, _FINAL_INFO)}
