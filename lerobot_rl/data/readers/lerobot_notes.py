"""How an export's episodes ended, where its columns do not say. LeRobot merges only datasets with equal columns."""

import dataclasses
from pathlib import Path

import numpy as np

from lerobot_rl import durable
from lerobot_rl.data.recording import Recording, shape_of
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.episode import JUDGEMENT, SUCCESS, TERMINATED, TRUNCATED, key_name
from lerobot_rl.spec.metadata import EpisodeMetadata

ENDS = "meta/lerobot_rl_episodes.json"
"""Lists with an entry for each episode: its `length` in rows, and any of `terminated`, `success` and `judgement`."""
ENDS_FORMAT = "lerobot_rl episode ends"
ENDS_VERSION = 1

_KINDS = {"length": int, "terminated": bool, "success": bool, JUDGEMENT: str | None}


class NotedEnds:
    def __init__(self, root: Path) -> None:
        self._lists: dict[str, list] = {"length": []}
        path = root / ENDS
        if not path.exists():
            return
        notes = durable.read_json(path)
        durable.check_version(notes, ENDS_FORMAT, ENDS_VERSION, path)
        self._lists = {name: notes.get(name) for name in _KINDS if name in notes or name == "length"}
        for name, values in self._lists.items():
            is_whole = isinstance(values, list) and len(values) == len(self._lists["length"])
            if not (is_whole and all(isinstance(value, _KINDS[name]) for value in values)):
                raise DatasetError(f"{path} is damaged: '{name}' must have an entry for each episode.")

    def added_to(self, recording: Recording) -> Recording:
        """An episode that LeRobot has since added, or put in another's place, stays as it is."""
        number = recording.number
        length = shape_of(recording.columns["episode_index"])[0]
        if number is None or self._lists["length"][number : number + 1] != [length]:
            return recording
        noted = {name: values[number] for name, values in self._lists.items()}
        is_last = np.arange(length) == length - 1
        flags = {}
        if "terminated" in noted:
            flags[key_name(TERMINATED)] = is_last & noted["terminated"]
            flags[key_name(TRUNCATED)] = is_last & (not noted["terminated"])
        if "success" in noted:
            flags[key_name(SUCCESS)] = is_last & noted["success"]
        metadata = recording.metadata
        if noted.get(JUDGEMENT):
            metadata = metadata.updated(EpisodeMetadata(values={JUDGEMENT: noted[JUDGEMENT]}))
        return dataclasses.replace(recording, columns=flags | recording.columns, metadata=metadata)
