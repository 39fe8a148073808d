"""How an action in parts, such as a Dict or a Tuple, is one vector. Envs and imports both follow this.

Parts are joined in the order of their names, never in that of a dict or a file. Each is flattened row by row, and
keeps its values: a choice is one number, as the env takes it. Stored data and policies rely on all of this.
"""

import re
from collections.abc import Iterable, Sequence

from lerobot_rl.spec.names import natural_order
from lerobot_rl.spec.observations import spell

PartPath = tuple[str, ...]

_POSITION = re.compile(r"_index_(\d+)")  # in a Tuple, as Minari's HDF5 writes it


def part_path(keys: Iterable[object]) -> PartPath:
    """The keys and positions that lead to a part, in one spelling."""
    words = [word for key in keys for word in spell(key)]
    return tuple(match[1] if (match := _POSITION.fullmatch(word)) else word for word in words)


def part_order(path: PartPath) -> list[list[tuple[int, str]]]:
    """The sort key of a part's place in the vector."""
    return list(map(natural_order, path))


def dimension_names(parts: Sequence[tuple[PartPath, int]]) -> list[str]:
    """From each part's path and size, such as "arm.0", "arm.1" and "gripper"."""
    names = []
    for path, size in parts:
        name = ".".join(path)
        names += [name] if size == 1 else [f"{name}.{index}" for index in range(size)]
    return names
