"""`robot=NAME`: the settings that a robot's saved set-up stands for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_rl.config.options import Origin, groups_of, options_of
from lerobot_rl.config.resolve import Setting, chosen, last_of, value_of
from lerobot_rl.envs.registry import ARM, is_arm, is_leader
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.from_lerobot import lerobot_cameras
from lerobot_rl.robots.limits import tighter_ranges, tighter_speed
from lerobot_rl.robots.make import NAMING
from lerobot_rl.robots.setups import PER_CAMERA, Setup, without_cameras
from lerobot_rl.robots.workspace import check_workspace, read_workspace
from lerobot_rl.runs.choices import EnvChoice


def with_setup(kind: type, settings: Sequence[Setting], resumed_env: Mapping[str, Any] | None = None) -> list[Setting]:
    """The settings with those of the set-up that they name, if any. `resumed_env` is what a resumed run has saved."""
    robot = last_of(settings, "robot")
    name = value_of(kind, settings, "robot")
    if robot is None or not name:
        return list(settings)
    groups = groups_of(kind)
    if "env" not in groups:
        sets_up_leader = bool(value_of(kind, settings, "leader"))
        return [*_to_reach_the_arm(kind, Setup.load(name), leader=sets_up_leader), *settings]

    env = chosen(kind, "env", settings)
    if not is_arm(env.value) and env.origin == robot.origin:
        named = last_of(settings, "env") or env
        raise ConfigError(f"{robot.place}robot={name} is an arm, so it cannot go with env={named.value}.")
    if not is_arm(env.value) and env.origin > robot.origin:
        return [each for each in settings if each.name != "robot"]

    setup = Setup.load(name)
    entries = setup.env if resumed_env is None else _resumed_on(resumed_env, setup)
    own = [Setting(f"env.{key}", entries[key], Origin.SETUP) for key in setup.env]
    if "teleop" in groups and is_leader(chosen(kind, "teleop", settings).value):
        own.append(Setting("teleop", "leader", Origin.SETUP))
        for key, value in setup.leader_options().items():
            is_unasked = key == "lerobot" and robot.origin is not Origin.USER
            own.append(Setting(f"teleop.{key}", value, Origin.FILE if is_unasked else Origin.SETUP))
    if "cameras" in setup.env:  # one of LeRobot's that no person has asked for has only a file's word
        asked_for = lerobot_cameras(setup.env["cameras"]) if robot.origin is Origin.USER else {}
        for camera, source in lerobot_cameras(entries["cameras"]).items():
            if source != asked_for.get(camera):
                own.append(Setting(f"env.cameras.{camera}", source, Origin.FILE))
    if robot.origin is Origin.USER:
        # The robot that a person names is not redirected by a file, such as a config. Its devices count as named.
        covered = {each.key for each in own} - {"teleop"}
        settings = [each for each in settings if each.origin is not Origin.FILE or _option_of(each) not in covered]
        own += [Setting(f"env.{key}", entries[key], Origin.USER) for key in NAMING if key in setup.env]
    choice = [Setting("env", ARM, Origin.SETUP), Setting("env", ARM, robot.origin)]
    return [*own, *settings, *choice]


def without_absent_cameras(env: EnvChoice, setup: Setup) -> EnvChoice:
    """A camera of the set-up that the user has taken away goes with its capture and its crop."""
    cameras = env.settings.get("cameras") or {}
    if not isinstance(cameras, Mapping):  # which the env refuses
        return env
    absent = [name for name in setup.env.get("cameras", {}) if cameras.get(name) is None]
    return dataclasses.replace(env, settings=without_cameras(env.settings, absent))


def without_setup(env: Mapping[str, Any], setup: Setup) -> dict[str, Any]:
    """A run's saved options of the arm, less those that came from the set-up as it then was. Its cameras stay named."""
    own = {name: value for name, value in env.items() if setup.env.get(name, ...) != value}
    if limits := own.get("limits"):
        own["limits"] = {name: ends for name, ends in limits.items() if setup.env.get("limits", {}).get(name) != ends}
    for name in PER_CAMERA:
        theirs = setup.env.get(name, {})
        by_camera = (env.get(name) or {}).items()
        own[name] = {camera: value for camera, value in by_camera if theirs.get(camera) != value} or None
    own["cameras"] = dict.fromkeys(env.get("cameras") or ()) | (own["cameras"] or {}) or None
    return own


def _resumed_on(saved: Mapping[str, Any], setup: Setup) -> dict[str, Any]:
    """The set-up as it is now, for the cameras that the run uses. A limit of the run's own stays, if it is tighter."""
    used = saved.get("cameras") or {}
    env = {**saved, **without_cameras(setup.env, setup.env.get("cameras", {}).keys() - used.keys())}
    for name in PER_CAMERA:
        env[name] = (saved.get(name) or {}) | (env.get(name) or {}) or saved.get(name)
    for name in ("max_speed", "reset_speed"):
        if name in setup.env and saved.get(name):
            env[name] = tighter_speed(saved[name], setup.env[name])
    if "limits" in setup.env and saved.get("limits"):
        env["limits"] = tighter_ranges(saved["limits"], setup.env["limits"])
    if "workspace" in setup.env and (own := saved.get("workspace")):
        own_low, own_high = read_workspace(own) if isinstance(own, str) else own
        low, high = setup.env["workspace"]
        shared = [np.maximum(own_low, low), np.minimum(own_high, high)]
        where = "The part of the run's workspace that is in the set-up's (env.workspace= gives another)"
        env["workspace"] = check_workspace(np.array(shared).tolist(), where).tolist()
    return env


def _to_reach_the_arm(kind: type, setup: Setup, *, leader: bool) -> list[Setting]:
    """For a command that opens an arm without an env."""
    entries = setup.leader_options() if leader else setup.env
    if "port" not in setup.env:
        raise ConfigError(
            f"This command is for one of our own arms, which {setup.path} is not. Name that arm's set-up."
        )
    if "port" not in entries:
        raise ConfigError(f"{setup.path} has no leader. Give `lerobot-rl setup` its leader.port=.")
    return [Setting(key, value, Origin.SETUP) for key, value in entries.items() if key in options_of(kind)]


def _option_of(setting: Setting) -> str:
    return ".".join(setting.name.split(".")[:2])
