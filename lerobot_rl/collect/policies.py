"""How the rollout loop calls a policy."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import NonTensorStack, TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.data import Bounded
from torchrl.envs import EnvBase, TransformedEnv

from lerobot_rl.agents.contract import (
    HANDED_BACK,
    HOLDING_ACTION,
    IS_INIT,
    REAL_TIME,
    TRAINED_ON,
    history_of,
    prepare,
    resets_of,
    stored_outputs,
    stores_proposals,
)
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.spaces import check_typical_action
from lerobot_rl.collect.steppers import Stepper
from lerobot_rl.envs.batch import Members, never
from lerobot_rl.envs.traits import check_hardware_is_alone, data_spec_of, is_hardware, layers
from lerobot_rl.envs.wrappers.intervention import operator_drives
from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.data_spec import OF_RANGE, DataSpec
from lerobot_rl.spec.episode import INTERVENTION, TASK, Columns, Key, as_key, is_observation, key_name
from lerobot_rl.spec.metadata import Task
from lerobot_rl.upstream import has_entry

Policy = Callable[[TensorDictBase], TensorDictBase]
"""From a step to that step with an `action`. `rollout` gives the rest of the contract."""

_CPU = torch.device("cpu")


def check_policy(policy: Policy | None) -> None:
    if policy is not None and not callable(policy):
        raise ConfigError(f"A policy must be callable, unlike {type(policy).__name__}. An agent's is agent.policy.")


def check_can_play(policy: Policy | None, env: EnvBase) -> None:
    """Before anything moves."""
    if not isinstance(env, EnvBase):
        raise ConfigError(f"Expected a TorchRL env, not {type(env).__name__}. make_env wraps a Gymnasium env.")
    check_policy(policy)
    if env.ndim > 1:
        raise ConfigError(f"An env may have one batch dimension, not {list(env.batch_size)}.")
    check_hardware_is_alone(env)
    if policy is None and is_hardware(env) and not operator_drives(env):
        raise ConfigError(
            "Without a policy, this hardware would move at random. Give it one; if you mean that, env.rand_action."
        )
    check_suits(policy, env)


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
        elif stores_proposals(module) and is_hardware(env) and set(data_spec.units.get("action", ())) == {OF_RANGE}:
            raise ConfigError(
                "This LeRobot policy does not say its units, and the arm takes ±1 for the ends of each joint's range. "
                "Give the env units='degrees' or units='percent', as the policy was trained."
            )


class PolicyCaller:
    """Calls a policy for a batch of envs, whose episodes may start at any step. Without one, actions are random."""

    def __init__(self, policy: Policy | None, env: EnvBase, keep: Sequence[Key]) -> None:
        self._policy = env.rand_action if policy is None else policy
        self._resets = resets_of(policy)
        self._outputs = [*map(as_key, env.action_keys), *keep, *stored_outputs(policy)]
        self._observed = [key for key in map(as_key, env.observation_keys) if is_observation(key)]
        self._history_length = history_of(policy) or 0
        self._history: dict[Key, torch.Tensor] = {}  # [envs, length, ...]
        self._flag_shape = (env.batch_size.numel(), 1)
        self._never = never(*self._flag_shape)
        self._counts_steps = "step_count" in env.observation_keys
        self._real_time = is_hardware(env)
        self._holding_action = _holding_action_of(env) if self._real_time else None
        self._device = _device_of(policy)
        self._reads = None if self._history_length or keep else _names_read_by(policy)
        self._starting: list[int] = []
        self._handed_back: np.ndarray | None = None
        self.has_reset = bool(self._resets)
        prepare(policy)

    def begin(self, members: Members) -> None:
        """The next call is the first of an episode in these envs."""
        self._starting += members
        if self._handed_back is not None:
            self._handed_back[list(members)] = False

    def hand_back(self, intervened: np.ndarray | None) -> None:
        """In which envs an operator drove the last step, if in any."""
        self._handed_back = None if intervened is None else intervened.copy()

    def __call__(
        self, stepper: Stepper, lengths: Callable[[], np.ndarray], tasks: Sequence[Task | None]
    ) -> tuple[TensorDictBase, Columns]:
        """The policy's step, and those of its outputs that are stored. `lengths` are of the episodes so far."""
        starting = self._starting
        self._starting = []
        if starting or self._handed_back is not None:
            for reset in self._resets:
                reset()
        step = stepper.for_policy(self._flags(starting, lengths), self._reads)
        set_tasks(step, tasks)
        if self._history_length:
            observation = step.select(*self._observed)
            step = self._act(step.copy().update(self._stacked(observation, starting))).update(observation)
        else:
            step = self._act(step)

        outputs: Columns = {}
        for key in self._outputs:
            value = step.get(key, None)
            if value is None:
                raise ConfigError(f"A policy must return its step's TensorDict, with {[key_name(key)]} set in it.")
            outputs |= stepper.arrays_of(value, key)
        if has_entry(step, *INTERVENTION):
            outputs |= stepper.arrays_of(step[INTERVENTION], INTERVENTION)
        return step, outputs

    def _flags(self, starting: list[int], lengths: Callable[[], np.ndarray]) -> Columns:
        flags = {IS_INIT: self._never, HANDED_BACK: self._never}
        if starting:
            flags[IS_INIT] = np.zeros(self._flag_shape, bool)
            flags[IS_INIT][starting] = True
        if self._handed_back is not None:
            flags[HANDED_BACK] = self._handed_back[:, None]
        if self._real_time:
            flags[REAL_TIME] = np.ones(self._flag_shape, bool)
        holding = self._holding_action() if self._holding_action else None
        if holding is not None:
            flags[HOLDING_ACTION] = np.array(holding, np.float32)[None]
        if not self._counts_steps:
            flags["step_count",] = lengths()[:, None]
        return flags

    def _stacked(self, observation: TensorDictBase, starting: list[int]) -> dict[Key, torch.Tensor]:
        """Each env's latest observations, oldest first. Before its episode's start, the first is repeated."""
        stacked = {}
        for key in self._observed:
            latest = observation[key][:, None] if observation.ndim else observation[key][None, None]
            past = self._history.get(key, latest.expand(-1, self._history_length, *latest.shape[2:]))
            history = torch.cat([past[:, 1:], latest], 1)
            history[starting] = latest[starting]
            self._history[key] = history
            stacked[key] = history.clone() if observation.ndim else history[0].clone()
        return stacked

    def _act(self, step: TensorDictBase) -> TensorDictBase:
        home = step.device or _CPU
        if self._device and self._device != home:
            return _checked(self._policy(step.to(self._device))).to(home)
        return _checked(self._policy(step))


def _holding_action_of(env: EnvBase) -> Callable[[], np.ndarray | None] | None:
    """A robot's `holding_action`, unless something on the way to the robot changes what an action means."""
    while isinstance(env, TransformedEnv):
        if env.transform.in_keys_inv:
            return None
        env = env.base_env
    outermost = getattr(env, "gymnasium_env", None)
    if outermost is None or outermost.action_space != outermost.unwrapped.action_space:
        return None
    if any(isinstance(layer, gymnasium.ActionWrapper) for layer in layers(outermost)):
        return None
    return getattr(outermost.unwrapped, "holding_action", None)


def _names_read_by(policy: object) -> set[str] | None:
    """The entries of a step that a module can read, or None if it has code of its own that may read any."""
    forward = getattr(type(policy), "forward", None)
    module: Any = policy
    if forward is NetworkPolicy.forward:
        return {*(as_key(key)[0] for key in module.in_keys), *IS_INIT, *HANDED_BACK, *REAL_TIME, "step_count"}
    if forward is TensorDictModule.forward:
        return {as_key(key)[0] for key in module.in_keys}
    return None


def set_tasks(step: TensorDictBase, tasks: Sequence[Task | None]) -> None:
    """One for each env."""
    if tasks.count(tasks[0]) < len(tasks):
        step.set(TASK, NonTensorStack(*tasks))
    elif tasks[0] is not None:
        step.set_non_tensor(TASK, tasks[0])


def _checked(step: TensorDictBase) -> TensorDictBase:
    if not isinstance(step, TensorDictBase):
        raise ConfigError(f"A policy must return its step's TensorDict, not {type(step).__name__}.")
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
