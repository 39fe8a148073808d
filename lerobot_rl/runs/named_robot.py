"""`robot=NAME`: the options that an arm's saved set-up stands for in a run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from lerobot_rl.robots.setups import PER_CAMERA, Setup, without_cameras
from lerobot_rl.robots.workspace import check_workspace, read_workspace
from lerobot_rl.runs.choices import EnvChoice

_AS_LEROBOT = {"control": "joints", "fps": 30, "image_size": None}
_PERSONS_EPISODE = 30  # seconds


def with_setup(saved: Mapping[str, Any], setup: Setup, teleop: str | None, *, resuming: bool) -> dict[str, Any]:
    """Options as nested dicts, over those that were `saved`."""
    groups = {"env": _resumed_on(saved["env"], setup) if resuming else {"id": "robot"} | setup.env}
    if (teleop or saved.get("teleop", {}).get("name")) == "leader":
        before = saved["teleop"] if saved.get("teleop", {}).get("name") == "leader" else {}
        groups["teleop"] = {**before, "name": "leader", **setup.leader_options()}
    return {**saved, **groups}


def without_setup(env: Mapping[str, Any], setup: Setup) -> dict[str, Any]:
    """A run's saved options of the arm, less those that came from the set-up as it then was. Its cameras stay named."""
    own = {name: value for name, value in env.items() if setup.env.get(name, ...) != value}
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
            env[name] = min(saved[name], setup.env[name])
    if "workspace" in setup.env and (own := saved.get("workspace")):
        own_low, own_high = read_workspace(own) if isinstance(own, str) else own
        low, high = setup.env["workspace"]
        shared = [np.maximum(own_low, low), np.minimum(own_high, high)]
        where = "The part of the run's workspace that is in the set-up's (env.workspace= gives another)"
        env["workspace"] = check_workspace(np.array(shared).tolist(), where).tolist()
    return env


def of_setup(env: EnvChoice, setup: Setup, *, in_person: bool) -> EnvChoice:
    """An env's options, with a note of which came from the set-up. Naming that `in_person` is naming its port."""
    cameras, theirs = env.settings.get("cameras") or {}, setup.env.get("cameras", {})
    if not isinstance(cameras, Mapping):  # which the env refuses
        return env
    removed = [name for name in theirs if cameras.get(name) is None]
    return dataclasses.replace(
        env,
        settings=without_cameras(env.settings, removed),
        named=env.named | {"port"} if in_person else env.named,
        given=env.given | setup.env.keys(),
        spare_cameras=frozenset(name for name, source in theirs.items() if cameras.get(name) == source),
    )


def for_a_new_recording(env: EnvChoice, teleop: str) -> EnvChoice:
    """Where a leader or its scripted stand-in drives, the arm records as it does in LeRobot, unless told otherwise."""
    if teleop not in ("leader", "scripted") or ("control" in env.given and env.settings["control"] != "joints"):
        return env
    defaults = _AS_LEROBOT | {"units": "percent" if env.settings["arm"] == "koch" else "degrees"}
    if teleop == "leader":
        defaults["max_steps"] = round(_PERSONS_EPISODE * (env.settings["fps"] if "fps" in env.given else 30))
    settings = {**env.settings, **{name: value for name, value in defaults.items() if name not in env.given}}
    return dataclasses.replace(env, settings=settings)
