"""Episodes as the flat dict of arrays that the xArm datasets use."""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.episode import ACTION, DONE, FLAGS, INTERVENTION, REWARD, SUCCESS, TERMINATED, Columns, key_name


def write_xarm(episodes: Iterable[Columns], path: Path, facts: Mapping[str, Any]) -> list[str]:
    """Returns what the layout cannot keep. The whole dataset is in memory at once, as it is for any reader of it."""
    pieces: dict[Any, list[np.ndarray]] = {}
    for episode in episodes:
        for key, column in episode.items():
            pieces.setdefault(key, []).append(column)
    columns = {key: np.concatenate(pieces.pop(key)) for key in list(pieces)}

    def side(*prefix: str) -> Any:
        entries = {key[-1]: columns.pop(key) for key in list(columns) if key[:-1] == prefix}
        return entries["state"] if list(entries) == ["state"] else {_NAMES.get(k, k): v for k, v in entries.items()}

    data = {"observations": side("observation"), "next_observations": side("next", "observation")}
    data["actions"] = columns.pop(ACTION)
    if REWARD in columns:
        data["rewards"] = columns.pop(REWARD)[:, 0]
    data |= {"dones": columns[DONE][:, 0], "masks": (~columns[TERMINATED][:, 0]).astype(np.float32)}
    # The original has no place for these, but its readers ignore keys that they do not know.
    for name, key in (("successes", SUCCESS), ("interventions", INTERVENTION)):
        if columns[key].any():
            data[name] = columns[key][:, 0]
    with path.open("wb") as file:
        pickle.dump(data, file, protocol=5)
    losses = [f"'{key_name(key)}', for which the xArm layout has no place" for key in columns if key not in FLAGS]
    return [*losses, f"the frame rate ({facts['fps']:g} fps)"] if "fps" in facts else losses


_NAMES = {"image": "rgb"}
