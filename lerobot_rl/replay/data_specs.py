"""The data spec of what a buffer or a view of it serves."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.demonstrated import FASTEST, SPEED_MARGIN, demonstrated_limits, has_named_actions
from lerobot_rl.replay.sampling.gather import Pick
from lerobot_rl.replay.transformed import declared_keys
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import ACTION, STATE, Columns, Key, key_name
from lerobot_rl.spec.rates import TIMESTAMP, contradicts, measured_rate

log = logging.getLogger(__name__)

_EPISODES = 100  # that are enough to find a typical start and speed
_LEAST_SPEED = 0.5  # radians a second; the gripper may go six times as fast, and so still shuts in about half a second
_MOST_DROOP = 5  # degrees or percent; an action that is further from the state is a move


def recorded_data_spec(replay: ExperienceReplay) -> DataSpec:
    """Less what the buffer's transforms change, and before a view's `crop` and `resize`."""
    data_spec = replay.store.data_spec
    return data_spec.without(list(map(key_name, declared_keys(replay))))


def as_demonstrated(data_spec: DataSpec, replay: ExperienceReplay, episode: int | None = None) -> DataSpec:
    """At the rate that its timestamps show. Where a leader drove, with the `home` and the `policy_speed` too.

    Named actions also give a driver's limits. All are those of its episodes, or of the one at a position.
    """
    is_led = bool(data_spec.env.get("leader")) and STATE in replay.schema
    is_timed = bool(data_spec.fps) and TIMESTAMP in replay.store.schema
    is_named = has_named_actions(data_spec, replay.schema)
    numbers = replay.storage.episode_numbers() if is_led or is_timed or is_named else []
    if not numbers:
        return data_spec
    keys = [STATE] * is_led + [ACTION] * (is_led or is_named) + [TIMESTAMP] * is_timed
    chosen = numbers[:: max(len(numbers) // _EPISODES, 1)] if episode is None else [numbers[episode]]
    with replay.storage.folder.lock:
        records = replay.storage.folder.snapshot.episodes_numbered(np.array(chosen))
        runs = [np.arange(start, stop) for start, stop in zip(records["start"], records["stop"], strict=True)]
        episodes = [replay.storage.read(Pick(steps), keys=keys) for steps in runs]
    if is_timed:
        data_spec = _at_measured_rate(data_spec, episodes)
    if is_named:
        limits = demonstrated_limits([episode[ACTION] for episode in episodes], data_spec)
        data_spec = dataclasses.replace(data_spec, env=data_spec.env | {"driver": limits})
    if not is_led:
        return data_spec
    found: dict[str, Any] = {"policy_speed": _speed_of(episodes, data_spec)}
    if data_spec.env.get("control") == "joints":
        found["home"] = _home_of(episodes, data_spec)
    return dataclasses.replace(data_spec, env=data_spec.env | {name: value for name, value in found.items() if value})


def first_steps(replay: ExperienceReplay, keys: Sequence[Key], episodes: Sequence[int]) -> Columns:
    """The first step of each of these episodes, by number, as it was recorded."""
    if not (episodes and keys):
        return {}
    with replay.storage.folder.lock:
        starts = replay.storage.folder.snapshot.episodes_numbered(np.array(episodes))["start"]
        columns = replay.storage.read(Pick(np.array(starts)), keys=keys, next_keys=False)
    return {key: columns[key] for key in keys}


def _at_measured_rate(data_spec: DataSpec, episodes: list[Columns]) -> DataSpec:
    measured = measured_rate(np.concatenate([episode[TIMESTAMP] for episode in episodes]))
    if not contradicts(measured, data_spec.fps):
        return data_spec
    log.warning(
        "The data's timestamps show %g steps a second, not its %g fps, so that is its rate.", measured, data_spec.fps
    )
    return dataclasses.replace(data_spec, fps=measured, render_fps=None)


def _home_of(episodes: list[Columns], data_spec: DataSpec) -> list[float]:
    """Episodes began wherever the leader was, so this is the most typical of their starts.

    A loaded joint rests below its goal, and would sink as far again if it were sent to where it was measured. So in
    LeRobot's units, it leans toward the first action.
    """
    actions = np.stack([episode[ACTION][0] for episode in episodes])
    starts = np.stack([episode[STATE][0, : actions.shape[1]] for episode in episodes])
    typical = np.abs(starts - np.median(starts, axis=0)).sum(axis=1).argmin()  # an average may be no pose at all
    home = starts[typical]
    if data_spec.units.get("action") and data_spec.units["action"] == data_spec.units.get("observation.state"):
        home = actions[typical].clip(home - _MOST_DROOP, home + _MOST_DROOP)
    return home.tolist()


def _speed_of(episodes: list[Columns], data_spec: DataSpec) -> float | None:
    """The radians a second that the joints' goals need, with some to spare. None if the units do not tell."""
    key = ACTION if data_spec.env.get("control") == "joints" else STATE
    scales = data_spec.radians_per_unit(key_name(key))
    if scales is None or not data_spec.fps or len(scales) != episodes[0][key].shape[1]:
        return None
    names = data_spec.names.get(key_name(key), [""] * len(scales))
    joints = np.isfinite(scales) & np.array(["gripper" not in name for name in names])
    turns = np.concatenate([np.abs(np.diff(episode[key], axis=0)) for episode in episodes])[:, joints]
    if not turns.size:
        return None
    fastest = np.quantile((turns * scales[joints]).max(1), FASTEST) * data_spec.fps
    return round(max(SPEED_MARGIN * float(fastest), _LEAST_SPEED), 2)


def sampled_data_spec(replay: ExperienceReplay) -> DataSpec:
    data_spec = recorded_data_spec(replay)
    for crop_resize in replay.storage.derived.crop_resizes():
        boxes = crop_resize.boxes([key for key, field in replay.schema.items() if field.is_image])
        data_spec = data_spec.framed({key[-1]: box for key, box in boxes.items()}, crop_resize.resize)
    return data_spec
