"""Letting an operator drive an env for as long as they like, with nothing recorded."""

import math
import sys
from typing import Any

import numpy as np

from lerobot_rl.console.options import ConsoleOptions
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.registry import is_leader
from lerobot_rl.errors import ConfigError, check_number
from lerobot_rl.runs.choices import EnvChoice, TeleopChoice
from lerobot_rl.runs.console import open_console, open_env
from lerobot_rl.runs.envs import WATCHABLE_FPS, Envs, lerobots_units
from lerobot_rl.signals import StopRequest

_ENDLESS = {"max_steps": sys.maxsize, "emulator_reward": False}
_WITH_A_LEADER = {"control": "joints", "fps": 30}


def teleoperate(
    choice: EnvChoice, teleop: TeleopChoice, seconds: float | None = None, page: ConsoleOptions = ConsoleOptions()
) -> None:
    """No episode is built, so no length of time fills the memory. An outcome resets the env."""
    if not teleop.is_person:
        raise ConfigError("teleoperate needs a person: pass teleop=leader, keyboard, gamepad or browser.")
    remaining = math.inf if seconds is None else check_number("seconds", seconds, above=0)
    around: dict[str, Any] = {"fps": WATCHABLE_FPS}
    if choice.is_arm:
        defaults: dict[str, Any] = _ENDLESS | (_WITH_A_LEADER if is_leader(teleop.name) else {})
        if teleop.settings.get("lerobot") or choice.settings["limits"]:
            defaults |= lerobots_units(choice)
        around = {name: value for name, value in defaults.items() if not choice.was_named(name)}
    around["teleop"] = teleop.for_env() | {"drive": True}
    with (
        open_console(page, "teleoperate", teleop.name) as operator_state,
        open_env(Envs(choice), around, operator_state) as made,
        StopRequest() as stop,
    ):
        env, ended = made.gymnasium_env, True
        if isinstance(env.unwrapped, RobotEnv):  # this is how one looks into a camera's trouble
            env.unwrapped.needs_sight = False
        period = 1 / {**choice.settings, **around}["fps"]
        while not stop:
            if ended:
                if env.reset()[1]["stop_requested"]:
                    return
                ended = False
                continue
            *_, terminated, truncated, info = env.step(np.zeros(env.action_space.shape))
            remaining -= period
            if info["stop_requested"] or remaining <= 0:
                return
            ended = terminated or truncated
    raise KeyboardInterrupt
