"""Episodes as the flat dict of arrays that the xArm datasets use.

The layout stores each frame twice and raw, and needs as much disk again while it is written.
"""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from lerobot_rl.spec.episode import (
    ACTION,
    DONE,
    FLAGS,
    INTERVENTION,
    JUDGEMENT,
    PER_EPISODE,
    REWARD,
    SUCCESS,
    TERMINATED,
    Columns,
    Field,
    Key,
    is_observation,
    key_name,
)
from lerobot_rl.spec.metadata import split_metadata


def write_xarm(episodes: Iterable[Columns], path: Path, facts: Mapping[str, Any]) -> list[str]:
    """Returns what the layout cannot keep. Frames wait in files beside `path`; a reader needs them all in memory."""
    per_episode: dict[str, None] = {}
    said: list[str] = []
    columns = _joined(_steps_of(episodes, per_episode, said), path.parent)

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
    if any(said):
        lengths = np.diff(np.flatnonzero(columns[DONE]), prepend=-1)
        data[PER_EPISODE] = {JUDGEMENT: np.repeat(said, lengths)}
    with path.open("wb") as file:
        pickle.dump(data, file, protocol=5)
    losses = [f"'{key_name(key)}', for which the xArm layout has no place" for key in columns if key not in FLAGS]
    if "fps" in facts:
        losses.append(f"the frame rate ({facts['fps']:g} fps)")
    if described := [name for name in ("robot", "names", "units", "cameras") if name in facts]:
        losses.append(f"what the numbers mean: the {', '.join(described)}")
    if per_episode:
        losses.append(f"what is given once per episode: {', '.join(per_episode)}")
    return losses


def _steps_of(episodes: Iterable[Columns], left_out: dict[str, None], said: list[str]) -> Iterator[Columns]:
    """Adds each episode's judgement to `said`, and the names of its other values to `left_out`."""
    for episode in episodes:
        steps, metadata = split_metadata(episode)
        values = dict(metadata.values)
        said.append(str(values.pop(JUDGEMENT, "")))
        left_out |= dict.fromkeys([*([] if metadata.task is None else ["task"]), *values])
        yield steps


_NAMES = {"image": "rgb"}


def _joined(episodes: Iterable[Columns], folder: Path) -> Columns:
    """The episodes end to end. Frames are maps of nameless files, which pickle's protocol 5 writes without a copy."""
    pieces: dict[Key, list[np.ndarray]] = {}
    files: dict[Key, IO[bytes]] = {}
    shapes: dict[Key, tuple[int, ...]] = {}
    with contextlib.ExitStack() as stack:
        for episode in episodes:
            for key in [key for key, column in episode.items() if is_observation(key) and Field.of(column).is_image]:
                next_key = "next", *key
                if key not in files:
                    for side in (key, next_key):
                        files[side] = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                        shapes[side] = episode[key].shape[1:]
                # A next observation is the observation a step later, so each frame is read once for both.
                frames = map(np.ndarray.tobytes, itertools.chain(episode[key], episode[next_key][-1:]))
                for now, later in itertools.pairwise(frames):
                    files[key].write(now)
                    files[next_key].write(later)
            for key, column in episode.items():
                pieces.setdefault(key, []).extend([] if key in files else [column])
        return {
            key: np.asarray(np.memmap(files[key], np.uint8, "c")).reshape(-1, *shapes[key])
            if key in files
            else np.concatenate(parts)
            for key, parts in pieces.items()
        }
