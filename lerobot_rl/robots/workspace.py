"""The box in which an arm's tool point must stay: x ahead, y left and z up from its base, in metres.

Its file is `{"format": "lerobot_rl.workspace", "version": 1, "low": [x, y, z], "high": [x, y, z]}`.
"""

from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.calibration import lower_keys

_FORMAT, _VERSION = "lerobot_rl.workspace", 1
_NARROWEST, _FARTHEST = 0.02, 2.0  # metres


def check_workspace(corners: Any, origin: str = "workspace") -> np.ndarray:
    """`[2, 3]`, the low and the high corner in metres."""
    try:
        box = np.array(corners, dtype=np.float64)
    except (TypeError, ValueError):
        box = np.zeros(0)
    if box.shape != (2, 3) or not np.isfinite(box).all():
        raise ConfigError(f"{origin} needs a low and a high corner, each [x, y, z] in metres, not {corners!r}.")
    if np.abs(box).max() > _FARTHEST:
        raise ConfigError(f"{origin} reaches {np.abs(box).max():g} m from the arm's base. Its unit must be the metre.")
    for axis, width in zip("xyz", box[1] - box[0], strict=True):
        if width < _NARROWEST:
            raise ConfigError(
                f"{origin} spans {1000 * width:.0f} mm along {axis}, and needs {1000 * _NARROWEST:.0f} or more. "
                "Record it with `lerobot-rl workspace`, moving the gripper over all the space that the task needs."
            )
    return box


def read_workspace(path: durable.PathLike) -> np.ndarray:
    path = Path(path).expanduser()
    entries = {"format": _FORMAT, "version": _VERSION} | lower_keys(durable.read_json(path))
    if type(entries["version"]) is not int:
        raise ConfigError(f"{path} needs a plain whole number for 'version', not {entries['version']!r}.")
    durable.check_version(entries, _FORMAT, _VERSION, path)
    return check_workspace([entries.get("low"), entries.get("high")], str(path))


def write_workspace(path: Path, box: np.ndarray) -> None:
    low, high = check_workspace(box, "The workspace").round(4).tolist()
    durable.write_json(path, {"format": _FORMAT, "version": _VERSION, "low": low, "high": high})
