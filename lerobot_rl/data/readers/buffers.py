"""Our own buffers, for converting, merging and inspecting."""

from collections.abc import Iterator
from pathlib import Path

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import Recording
from lerobot_rl.episode import EPISODE, key_name
from lerobot_rl.errors import DatasetError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.upstream import to_columns


def read(path: Path, options: ImportOptions, *, verify: bool = True) -> Iterator[Recording]:
    replay = ExperienceReplay(path, read_only=True, seed=0)
    # A copy would get fresh checksums, and the damage would be hidden for good.
    if verify and (damaged := [number for number in replay.verify() if options.wants(number)]):
        raise DatasetError(f"{path}: episodes {damaged} are damaged. Leave them out with drop={damaged}.")
    fps = replay.metadata.get("fps")
    for episode in replay.episodes():
        number = int(episode[EPISODE][0])
        columns = {key_name(key): column for key, column in to_columns(episode).items()}
        yield Recording(f"{path}, episode {number}", "lerobot_rl buffer", columns, True, number, fps, keep_all=True)
