"""One env for several checkpoints, which favours none and does not depend on their order."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from lerobot_rl.errors import ConfigError
from lerobot_rl.runs.choices import EnvChoice
from lerobot_rl.runs.envs import as_recorded
from lerobot_rl.training.checkpoints import Checkpoint

_ROOM_FOR_EACH = ("max_steps", "max_speed", "policy_speed")


def shared_env(env: EnvChoice, checkpoints: Mapping[str, Checkpoint]) -> EnvChoice:
    """`env` is what the user asked for, over the first checkpoint's own env if they named none.

    A robot has the time and the speed that any of them needs, and starts between their homes. Any other difference
    is refused until the user settles it.
    """
    asked = {name: _asked_by(checkpoint, env) for name, checkpoint in checkpoints.items()}
    shared = {}
    for option in dict.fromkeys(option for each in asked.values() for option in each):
        values = {name: each.get(option) for name, each in asked.items()}
        if env.was_given(option) or len({json.dumps(value, sort_keys=True) for value in values.values()}) == 1:
            continue
        shared[option] = _merged(option, list(values.values())) if env.is_arm else None
        if shared[option] is None:
            listing = " but ".join(f"{value!s:.100} for {name}" for name, value in values.items())
            raise ConfigError(f"The checkpoints must play in one env, and env.{option} is {listing}. Give it yourself.")
    return env.with_settings(shared)


def _asked_by(checkpoint: Checkpoint, env: EnvChoice) -> dict[str, Any]:
    if env.is_arm:
        return dict(as_recorded(env, checkpoint).settings)
    if env.was_given("id") or not checkpoint.env:
        return {"id": env.name, **env.settings}
    defaults = {name: option.default for name, option in env.options_of(checkpoint.env.get("id")).items()}
    return defaults | checkpoint.env


def _merged(option: str, values: list[Any]) -> Any:
    if option == "home":
        homes = [value for value in values if value is not None]
        return np.mean(homes, 0).tolist() if len(set(map(len, homes))) == 1 else None
    if None in values:
        return None
    if option in _ROOM_FOR_EACH and all(isinstance(value, int | float) for value in values):
        return max(values)
    return None
