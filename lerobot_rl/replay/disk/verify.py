"""Find damaged episodes by their checksums."""

import numpy as np

from lerobot_rl.episode import is_observation
from lerobot_rl.replay.disk.folder import BufferFolder
from lerobot_rl.replay.disk.layout import final_checksum


def damaged_episodes(folder: BufferFolder) -> list[int]:
    """Reads every stored byte, one episode at a time."""
    snapshot = folder.latest()
    return [number for number in range(snapshot.first_episode, snapshot.head.episodes) if not _is_sound(folder, number)]


def _is_sound(folder: BufferFolder, number: int) -> bool:
    while len(steps := (snapshot := folder.latest()).steps_of(number)):
        files, record, slots = snapshot.files, snapshot.table[number], steps % folder.capacity
        assert files
        rows = files.rows.read(slots)
        large = {key: file.read(slots) for key, file in files.large.items()}
        final = files.finals.read(np.array([record["final_slot"]]))
        references = [large[key] for key in files.layout.encoded]
        references += [final[files.layout.names[key]] for key in files.layout.encoded if is_observation(key)]
        sound = (
            final_checksum(final, number) == record["final_checksum"]
            and np.array_equal(files.layout.step_checksums(rows, large, int(steps[0])), rows["checksum"])
            and (not references or files.frames.are_sound(np.concatenate(references)))
        )
        if folder.head.start <= steps[0]:  # else the writer was overwriting them
            return sound
    return True
