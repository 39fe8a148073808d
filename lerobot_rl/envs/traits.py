"""What an env says of itself: whether it is hardware, how long its episodes can be, and whether it knows success."""

from typing import Any

import gymnasium
from torchrl.envs import EnvBase


def layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """The env's wrappers from the outside in, and then the env."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def is_hardware(env: gymnasium.Env | EnvBase) -> bool:
    """Whether stepping the env moves something real. An env, or any wrapper of it, says so with `is_hardware`."""
    if isinstance(env, gymnasium.Env):
        return any(getattr(layer, "is_hardware", False) for layer in layers(env))
    return not env.ndim and bool(getattr(env, "is_hardware", False))  # `make_env` never batches hardware


def step_limit(env: gymnasium.Env | EnvBase) -> int | None:
    """The length at which the env cuts its episodes, if it says."""
    if isinstance(env, gymnasium.Env):
        names = ("step_limit", "_max_episode_steps")  # ours, and that of Gymnasium's TimeLimit
        limits = [getattr(layer, name, None) for layer in layers(env) for name in names]
    else:
        limits = of_members(env, "step_limit")
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def reports_success(env: EnvBase) -> bool:
    """Whether the env has said that a step was, or was not, a success. Some say so only as an episode ends."""
    said = of_members(env, "reports_success")
    return any(said) if said else any(name in env.observation_keys for name in ("success", "is_success"))


def of_members(env: EnvBase, name: str) -> list[Any]:
    """An attribute of an env, or of each env in a batch. Empty if they have none."""
    if env.ndim and env.is_closed and hasattr(env, "start"):  # a batch makes its envs only when it is first used
        env.start()
    try:
        value = getattr(env, name)
    except AttributeError:
        return []
    return list(value) if env.ndim and hasattr(value, "__iter__") else [value]


def recipe_of(env: object) -> dict[str, Any] | None:
    """The id and options from which `make_env` made this very env. A transformed env or a batch has none."""
    return getattr(env, "__dict__", {}).get("recipe")  # `getattr` would be passed on to the env inside
