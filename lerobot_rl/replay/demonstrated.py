"""The limits that a robot's episodes show: where each action went, how fast, and where it started."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_rl.spec.data_spec import OF_RANGE, DataSpec
from lerobot_rl.spec.episode import ACTION, Schema

FASTEST = 0.999  # the quantile of the steps' speeds that counts as the top one, since a leader's reading can jump
SPEED_MARGIN = 1.25


def has_named_actions(data_spec: DataSpec, schema: Schema) -> bool:
    """Whether they are a robot's, in units that a driver could take."""
    names = data_spec.names.get("action", ())
    is_vector = ACTION in schema and schema[ACTION].shape == (len(names),)
    return bool(data_spec.robot and data_spec.fps and is_vector and OF_RANGE not in data_spec.units.get("action", ()))


def demonstrated_limits(episodes: Sequence[np.ndarray], data_spec: DataSpec) -> dict[str, Any]:
    """A driver's `limits`, `policy_speed` and `home`, by name, from the `[steps, actions]` of each episode.

    The range has no margin. The speed is never above that to which the recording itself was held, and an action that
    never changed gets the lowest speed of the others of its kind, such as `.pos`, so that it can reach its place.
    """
    names, recorded = data_spec.names["action"], data_spec.env.get("driver")
    recorded = recorded if isinstance(recorded, Mapping) else {}
    actions = np.concatenate(episodes).astype(np.float64)
    low, high = actions.min(0), actions.max(0)
    found = {**recorded, "limits": dict(zip(names, np.transpose([low, high]).tolist(), strict=True))}

    starts = np.stack([episode[0] for episode in episodes])
    distances = np.abs(starts - np.median(starts, axis=0)) / np.where(high > low, high - low, 1)
    found["home"] = dict(zip(names, starts[distances.sum(1).argmin()].tolist(), strict=True))  # a mean may be no pose

    changes = np.concatenate([np.abs(np.diff(episode, axis=0)) for episode in episodes])
    if changes.any():
        tops = np.quantile(changes, FASTEST, axis=0)
        tops = np.where(tops > 0, tops, changes.max(0))  # for one that changes only now and then
        kinds = np.array([name.rpartition(".")[2] for name in names])
        for still in np.flatnonzero(tops == 0):
            alike = (tops > 0) & (kinds == kinds[still])
            tops[still] = tops[alike if alike.any() else tops > 0].min()
        speeds = SPEED_MARGIN * (data_spec.fps or 0) * tops
        allowed = recorded.get("policy_speed") or {}
        pairs = zip(names, speeds.tolist(), strict=True)
        found["policy_speed"] = {name: min(speed, allowed.get(name, speed)) for name, speed in pairs}
    return found
