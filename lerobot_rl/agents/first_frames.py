"""The frames at which a robot's demonstrations began, which an agent keeps for the scene check."""

import numpy as np

from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.envs.registry import ARM
from lerobot_rl.media.resize import resize_frames
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import first_steps, recorded_data_spec
from lerobot_rl.replay.mix import Dataset, members_of
from lerobot_rl.robots.scene import FirstFrames, shrunk

_EPISODES = 24


def first_frames_of(dataset: Dataset | None, spaces: Spaces, *, any_source: bool = False) -> FirstFrames:
    """Of the cameras in `spaces`, from episodes spread over the dataset. Empty unless they are a robot's."""
    if dataset is None or not spaces.cameras:
        return {}
    members = [each for each in members_of(dataset) if any_source or _is_a_robots(each, spaces)]
    found: dict[str, list[np.ndarray]] = {}
    for member in members:
        keys = [key for key in spaces.cameras if key in member.store.schema and member.store.schema[key].is_image]
        numbers = member.episode_numbers()
        count = min(len(numbers), max(_EPISODES // len(members), 1))
        chosen = [numbers[place * len(numbers) // count] for place in range(count)]
        for key, frames in first_steps(member, keys, chosen).items():
            found.setdefault(key[-1], []).append(shrunk(as_seen(frames, key[-1], spaces)))
    return {
        name: np.concatenate([resize_frames(each, parts[0].shape[2:]) for each in parts])
        for name, parts in found.items()
    }


def as_seen(frames: np.ndarray, camera: str, spaces: Spaces) -> np.ndarray:
    """`[..., 3, H, W]` within the agent's crop, unless they are cut to it already."""
    for key, box in spaces.crop_resize.boxes(spaces.full_size).items():
        if key[-1] == camera and frames.shape[-3:] == spaces.full_size[key].shape:
            return resize_frames(frames, None, box)
    return frames


def _is_a_robots(replay: ExperienceReplay, spaces: Spaces) -> bool:
    """Data that names no env is, if it names a robot or the agent is for one."""
    data_spec = recorded_data_spec(replay)
    if "id" in data_spec.env:
        return data_spec.env["id"] == ARM
    return bool(data_spec.robot) or spaces.data_spec.env.get("id") == ARM
