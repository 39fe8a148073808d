"""One env for several checkpoints, which favours none and does not depend on their order."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lerobot_rl.config.options import as_dict
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.make import is_driver
from lerobot_rl.robots.serial_arm import POLICY_SPEED
from lerobot_rl.runs.choices import EnvChoice
from lerobot_rl.runs.envs import as_recorded
from lerobot_rl.training.checkpoints import Checkpoint

_SPEEDS = ("max_speed", "policy_speed")
_ROOM_FOR_EACH = ("max_steps", *_SPEEDS)
_OF_CAMERAS = ("cameras", "capture", "crop", "image_size")


def with_most_cameras(checkpoints: Iterable[Checkpoint]) -> Checkpoint:
    """A robot has that one's. The others may use only some of them."""
    return max(checkpoints, key=lambda checkpoint: len(checkpoint.spaces.cameras))


def shared_env(env: EnvChoice, checkpoints: Mapping[str, Checkpoint]) -> EnvChoice:
    """`env` is what the user asked for, over the first checkpoint's own env if they named none.

    A robot has the time, the speed and the range that any of them needs, and starts between their homes. Any other
    difference is refused until the user settles it.
    """
    asked = {name: _asked_by(checkpoint, env) for name, checkpoint in checkpoints.items()}
    shared = {}
    for option in dict.fromkeys(option for each in asked.values() for option in each):
        values = {name: each.get(option) for name, each in asked.items()}
        is_settled = option in _OF_CAMERAS if env.is_arm else env.was_given(option)
        if is_settled or _are_equal(values.values()):
            continue
        if env.is_arm and option in _SPEEDS and not is_driver(env.settings):
            values = {name: values[name] or _speed_needed(each) for name, each in asked.items()}
        try:
            shared[option] = _merged(option if env.is_arm else "", list(values.values()))
        except ValueError:
            listing = " but ".join(f"{value!s:.100} for {name}" for name, value in values.items())
            raise ConfigError(
                f"The checkpoints must play in one env, and env.{option} is {listing}. Give it yourself."
            ) from None
    return env.with_settings(shared)


def _asked_by(checkpoint: Checkpoint, env: EnvChoice) -> dict[str, Any]:
    if env.is_arm:
        return dict(as_recorded(env, checkpoint).settings)
    if env.was_given("id") or not checkpoint.env:
        return {"id": env.name, **env.settings}
    defaults = {name: option.default for name, option in env.options_of(checkpoint.env.get("id")).items()}
    return defaults | checkpoint.env


def _speed_needed(asked: Mapping[str, Any]) -> Any:
    """By a policy on one of our arms, which may have only one of the two limits, or neither."""
    return asked.get("policy_speed") or asked.get("max_speed") or POLICY_SPEED


def _are_equal(values: Iterable[Any]) -> bool:
    return len({json.dumps(as_dict(value), sort_keys=True) for value in values}) == 1


def _merged(option: str, values: list[Any]) -> Any:
    """Of a robot's option, or of each action's entry in it. Raises `ValueError` if none suits all."""
    if _are_equal(values):
        return values[0]
    if all(isinstance(value, Mapping) for value in values):
        names = dict.fromkeys(name for value in values for name in value)
        return {name: _merged(option, [value.get(name) for value in values]) for name in names}
    if option == "home":
        return np.mean([value for value in values if value is not None], 0).tolist()
    if option == "limits" and None not in values:
        return [min(low for low, _ in values), max(high for _, high in values)]
    if option in _ROOM_FOR_EACH and all(isinstance(value, int | float) for value in values):
        return max(values)
    raise ValueError(option)
