"""How the rollout loop calls a policy."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

import torch
from tensordict import NonTensorStack, TensorDictBase
from torchrl.data import Bounded
from torchrl.envs import EnvBase

from lerobot_rl.agents.contract import HANDED_BACK, IS_INIT, REAL_TIME, TRAINED_ON, history_of, resets_of
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.spaces import check_typical_action
from lerobot_rl.envs.traits import data_spec_of, is_hardware
from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import TASK, Key, as_key, is_observation, key_name
from lerobot_rl.spec.metadata import Task

Policy = Callable[[TensorDictBase], TensorDictBase]
"""From a step to that step with an `action`. `rollout` gives the rest of the contract."""


def check_policy(policy: Policy | None) -> None:
    if policy is not None and not callable(policy):
        raise ConfigError(f"A policy must be callable, unlike {type(policy).__name__}. An agent's is agent.policy.")


def check_suits(policy: Policy | None, env: EnvBase) -> None:
    """Refuse an agent's policy that was trained on something else than this env: another rate, unit or crop."""
    if not isinstance(trained_on := getattr(policy, TRAINED_ON, None), DataSpec):
        return
    data_spec = data_spec_of(env)
    trained_on.check_fits(
        data_spec, ("the policy", "the env"), "Make the env with like=agent, or as the data was made."
    )
    module, spec = getattr(policy, "__wrapped__", policy), env.full_action_spec_unbatched.get("action", None)
    if isinstance(spec, Bounded) and not trained_on.shares_units_with(data_spec):
        typical = getattr(module, "typical_action", lambda: None)()
        if typical:
            mean, std = (part.numpy(force=True) for part in typical)
            check_typical_action(mean, std, (spec.low.tolist(), spec.high.tolist()), "the policy")


class PolicyCaller:
    """Calls a policy through one episode of each env in a batch. Without a policy, actions are random."""

    def __init__(
        self, policy: Policy | None, env: EnvBase, keep: Sequence[Key], tasks: Sequence[Task | None] = (None,)
    ) -> None:
        self._tasks = tasks
        self._policy = env.rand_action if policy is None else policy
        self._resets = resets_of(policy)
        self._outputs = [*map(as_key, env.action_keys), *keep]
        self._observed = [key for key in map(as_key, env.observation_keys) if is_observation(key)]
        self._history: collections.deque[TensorDictBase] = collections.deque(maxlen=history_of(policy) or 0)
        self._flag_shape = (*env.batch_size, 1)
        self._counts_steps = "step_count" in env.observation_keys
        self._real_time = is_hardware(env)
        self._steps = 0
        self._device = _device_of(policy)

    def __call__(self, step: TensorDictBase, taken_over: torch.Tensor | None) -> TensorDictBase:
        """`taken_over` says in which envs an operator drove the step before this one, if in any."""
        if not self._steps or taken_over is not None:
            for reset in self._resets:
                reset()
        step[IS_INIT] = torch.full(self._flag_shape, not self._steps)
        never = torch.zeros(self._flag_shape, dtype=torch.bool)
        step[HANDED_BACK] = never if taken_over is None else taken_over.reshape(self._flag_shape).bool()
        if self._real_time:
            step[REAL_TIME] = torch.ones(self._flag_shape, dtype=torch.bool)
        if len(set(self._tasks)) > 1:
            step.set(TASK, NonTensorStack(*self._tasks))
        elif self._tasks[0] is not None:
            step.set_non_tensor(TASK, self._tasks[0])
        if not self._counts_steps:
            step["step_count"] = torch.full(self._flag_shape, self._steps)
        self._steps += 1
        if not self._history.maxlen:
            return self._act(step)
        observation = step.select(*self._observed)
        self._history.extend([observation] * (1 if self._history else self._history.maxlen))
        stacked = {key: torch.stack([past[key] for past in self._history], step.ndim) for key in self._observed}
        return self._act(step.copy().update(stacked)).update(observation)

    def _act(self, step: TensorDictBase) -> TensorDictBase:
        if self._device and self._device != (home := step.device or torch.device("cpu")):
            return self._checked(self._policy(step.to(self._device))).to(home)
        return self._checked(self._policy(step))

    def _checked(self, step: TensorDictBase) -> TensorDictBase:
        if not isinstance(step, TensorDictBase):
            raise ConfigError(f"A policy must return its step's TensorDict, not {type(step).__name__}.")
        if missing := [key_name(key) for key in self._outputs if step.get(key, None) is None]:
            raise ConfigError(f"A policy must return its step's TensorDict, with {missing} set in it.")
        return step


def _device_of(policy: Policy | None) -> torch.device | None:
    """Where a policy needs its steps. Ours take them from anywhere, and move only what they read."""
    module = getattr(policy, "__wrapped__", policy)
    if isinstance(module, NetworkPolicy) or not isinstance(module, torch.nn.Module):
        return None
    return next((weight.device for weight in module.parameters()), None)


@contextlib.contextmanager
def one_core_spared() -> Iterator[None]:
    """Keep torch off one of the cores, if it has several.

    An operation waits for the slowest of its threads. So with one on every core, each frame that a camera decodes holds
    up the policy, and with it the arm.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, min(threads, (os.cpu_count() or 1) - 1)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
