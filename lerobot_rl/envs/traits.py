"""What an env says of itself, such as whether it is hardware and how long its episodes can be."""

import dataclasses
import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import ClipAction, RescaleAction, StickyAction
from torchrl.envs import EnvBase, FrameSkipTransform, GymWrapper, ParallelEnv, TransformedEnv

from lerobot_rl.config.plain import plain
from lerobot_rl.envs.operator_reports import REPORT
from lerobot_rl.envs.wrappers.pacing import Paced
from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.data_spec import DataSpec, is_rate
from lerobot_rl.spec.episode import as_key, key_name
from lerobot_rl.spec.metadata import Task

_REPEATS = ("_skip", "frame_skip", "num_repeats", "action_repeat")  # as wrappers name how often they repeat an action


def layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """The env's wrappers from the outside in, and then the env."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def is_hardware(env: gymnasium.Env | EnvBase) -> bool:
    """Whether stepping the env moves something real. An env, or any wrapper of it, says so with `is_hardware`."""
    if isinstance(env, gymnasium.Env):
        return any(getattr(layer, "is_hardware", False) for layer in layers(env))
    return not env.ndim and bool(getattr(env, "is_hardware", False))  # see `check_hardware_is_alone`


def check_hardware_is_alone(env: EnvBase) -> None:
    """Refuse a batch with hardware in it, which would have none of its guards. `make_env` never makes one."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    can_be_asked = is_ours(env) or not isinstance(env, ParallelEnv)  # see `_of_our_members`
    if env.ndim and can_be_asked and any(of_members(env, "is_hardware")):
        raise ConfigError("Hardware cannot be batched. Pass one env.")


def stop_velocities(env: EnvBase) -> None:
    """Tell hardware that its episode is over. An env that could go on moving has a method of this name."""
    outermost = None if env.ndim else getattr(env, "gymnasium_env", None)
    if outermost is not None and hasattr(outermost.unwrapped, "stop_velocities"):
        outermost.unwrapped.stop_velocities()


def is_attended(env: EnvBase) -> bool:
    """Whether a person may be following a single env as it plays: it has a pace, a window or gym-hil's controls."""
    outermost = None if env.ndim else getattr(env, "gymnasium_env", None)
    if outermost is None:
        return False
    is_paced = any(isinstance(layer, Paced) for layer in layers(outermost))
    return is_paced or outermost.render_mode == "human" or has_gym_hil_controls(outermost)


def has_gym_hil_controls(env: gymnasium.Env) -> bool:
    return any(type(layer).__name__ == "InputsControlWrapper" for layer in layers(env))


def step_limit(env: gymnasium.Env | EnvBase) -> int | None:
    """The length at which the env cuts its episodes, if it says."""
    if isinstance(env, gymnasium.Env):
        names = ("step_limit", "_max_episode_steps")  # ours, and that of Gymnasium's TimeLimit
        limits = [getattr(layer, name, None) for layer in layers(env) for name in names]
    else:
        limits = of_members(env, "step_limit")
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def data_spec_of(env: gymnasium.Env | EnvBase) -> DataSpec:
    """What our own envs say of their numbers, less what a wrapper or a transform has changed.

    Another's env says only its rate, by its `dt` or else its `render_fps`. A pace is the rate of hardware. In a
    simulator it only sets how fast the same steps go by.
    """
    if isinstance(env, TransformedEnv):
        written = [*(env.transform.out_keys or ()), *(env.transform.in_keys_inv or ())]
        data_spec = data_spec_of(env.base_env).without([key_name(as_key(key)) for key in written])
        repeats = math.prod(each.frame_skip for each in env.transform.modules() if isinstance(each, FrameSkipTransform))
        return _repeated(data_spec, repeats)
    if isinstance(env, GymWrapper) and not env.ndim and isinstance(env.unwrapped, gymnasium.Env):
        return _repeated(_own_rate(env.unwrapped), env.wrapper_frame_skip)
    if isinstance(env, EnvBase):
        return next((each for each in _of_our_members(env, "data_spec") if isinstance(each, DataSpec)), DataSpec())
    inner = env.unwrapped
    data_spec = said if isinstance(said := getattr(inner, "data_spec", None), DataSpec) else _own_rate(env)
    if env.action_space != inner.action_space:
        data_spec = data_spec.without(["action"])
    if env.observation_space != inner.observation_space:
        data_spec = data_spec.without(["observation.state"])
    paces = [1 / layer.metronome.period for layer in layers(env) if isinstance(layer, Paced)]
    return dataclasses.replace(data_spec, fps=min(paces), render_fps=None) if paces and is_hardware(env) else data_spec


def _own_rate(env: gymnasium.Env) -> DataSpec:
    """A wrapper that gives a `dt` or `metadata` of its own has the last word. Others may repeat each action."""
    says = vars(env) | vars(type(env)) if isinstance(env, gymnasium.Wrapper) else {}
    if isinstance(env, gymnasium.Wrapper) and not (says.get("dt") or _has_own_fps(env)):
        counts = [says[name] for name in _REPEATS if isinstance(says.get(name), int)]
        skips_frames = counts and not isinstance(env, StickyAction)  # whose `num_repeats` counts single steps
        return _repeated(_own_rate(env.env), counts[0] if skips_frames else 1)
    dt, shown = plain([getattr(env, "dt", None), env.metadata.get("render_fps")])
    shown = float(shown) if is_rate(shown) else None
    own = round(1 / dt, 6) if is_rate(dt) else shown
    return DataSpec(own, render_fps=None if shown == own else shown)


def _has_own_fps(wrapper: gymnasium.Wrapper) -> bool:
    return wrapper.metadata.get("render_fps") != wrapper.env.metadata.get("render_fps")


def _repeated(data_spec: DataSpec, repeats: int) -> DataSpec:
    if repeats > 1 and data_spec.fps:
        return dataclasses.replace(data_spec, fps=data_spec.fps / repeats, render_fps=None)
    return data_spec


def lacks_reward(env: EnvBase) -> bool:
    """Whether no layer of an env, nor its teleoperator, has any to give. Each may say so with `gives_reward`."""
    if isinstance(env, TransformedEnv):
        rewritten = any(as_key(key)[-1] == "reward" for key in env.transform.out_keys or ())
        return not rewritten and lacks_reward(env.base_env)
    outermost = None if env.ndim else getattr(env, "gymnasium_env", None)
    parts = [] if outermost is None else [getattr(layer, "teleoperator", layer) for layer in layers(outermost)]
    return bool(parts) and not any(getattr(part, "gives_reward", not _only_passes_reward_on(part)) for part in parts)


def _only_passes_reward_on(part: object) -> bool:
    if not isinstance(part, gymnasium.Wrapper) or isinstance(part, gymnasium.RewardWrapper):
        return False
    return type(part).step.__module__.startswith("gymnasium.")


def action_as_sent(env: gymnasium.Env) -> np.ndarray | None:
    """The `sent_action` of an env that has one, as its outermost wrapper takes it. None if that cannot be told."""
    if not isinstance(env, gymnasium.Wrapper):
        return getattr(env, "sent_action", None)
    sent, outer, inner = action_as_sent(env.env), env.action_space, env.env.action_space
    if sent is None or isinstance(env, ClipAction):
        return sent
    if isinstance(env, RescaleAction) and isinstance(outer, Box) and isinstance(inner, Box):
        return outer.low + (sent - inner.low) * (outer.high - outer.low) / (inner.high - inner.low)
    return None if isinstance(env, gymnasium.ActionWrapper) or outer != inner else sent


def reports_sent_action(env: EnvBase) -> bool:
    """Whether every step's report has the action that was carried out, in the terms in which the policy gave it."""
    if isinstance(env, TransformedEnv):
        return not env.transform.in_keys_inv and reports_sent_action(env.base_env)
    return not env.ndim and bool(getattr(env, "reports_sent_action", False))


def clips_actions(env: EnvBase) -> bool:
    """Whether the env executes, in place of an action beyond its bounds, the nearest one within them."""
    return not env.ndim and bool(getattr(env, "clips_actions", False))


def reports_success(env: EnvBase) -> bool:
    """Whether the env has said that a step was, or was not, a success. Some say so only as an episode ends."""
    said = of_members(env, "reports_success")
    return any(said) if said else any(name in env.observation_keys for name in ("success", "is_success"))


def tasks_of(env: EnvBase) -> list[Task | None]:
    """The task of the episode that an env has begun, or of each env's in a batch, if it says."""
    return _of_our_members(env, "task_description") or [None] * env.batch_size.numel()


def is_ours(env: EnvBase) -> bool:
    """Whether `make_env` made it, or the envs in it."""
    return REPORT in env.observation_spec


def _of_our_members(env: EnvBase, name: str) -> list[Any]:
    """Only envs from `make_env` are asked, since a stock ParallelEnv's workers die if asked for what they lack."""
    return of_members(env, name) if is_ours(env) else []


def of_members(env: EnvBase, name: str) -> list[Any]:
    """An attribute of an env, or of each env in a batch. Empty if they have none."""
    if env.ndim and env.is_closed and hasattr(env, "start"):  # a batch makes its envs only when it is first used
        env.start()
    try:
        value = getattr(env, name)
    except AttributeError:
        return []
    return list(value) if env.ndim and hasattr(value, "__iter__") and not isinstance(value, dict) else [value]


def recipe_of(env: object) -> dict[str, Any] | None:
    """The id and options from which `make_env` made this very env. A transformed env or a batch has none."""
    return getattr(env, "__dict__", {}).get("recipe")  # `getattr` would be passed on to the env inside
