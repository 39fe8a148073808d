"""`convert`: any datasets into one buffer, xArm pickle or LeRobotDataset."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.data.cache import with_progress, write_buffer
from lerobot_rl.data.export_lerobot import write_lerobot
from lerobot_rl.data.export_xarm import write_xarm
from lerobot_rl.data.formats import read_episodes
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.remote import locate
from lerobot_rl.errors import ConfigError, suggestion

FORMATS = ("buffer", "xarm", "lerobot")


def convert(
    source: durable.PathLike | Sequence[durable.PathLike],
    destination: durable.PathLike,
    *,
    format: str | None = None,
    fps: float | None = None,
    task: str = "",
    video: bool = True,
    sha256: str | None = None,
    **options: Any,
) -> list[str]:
    """Write one or several datasets, merged in order, to a new path. Returns, and prints, what could not be kept.

    `format` is "buffer", "xarm" (the default for a ".pkl" name) or "lerobot"; `options` are those of the import.
    A LeRobotDataset needs `fps` if the source has none, and holds frames as H.264 or, with `video=False`, as PNG.
    """
    destination = Path(destination).expanduser().absolute()
    format = format or ("xarm" if destination.suffix.lower() in (".pkl", ".pickle") else "buffer")
    if format not in FORMATS:
        raise ConfigError(f"There is no format '{format}'. {suggestion(format, FORMATS)}")
    if fps is not None and not 0 < fps <= 1000:
        raise ConfigError(f"fps must be above 0 and at most 1000, not {fps!r}.")
    if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
        raise ConfigError(f"{destination} already exists, and nothing is ever overwritten. Choose a new path.")
    sources = [source] if isinstance(source, str | os.PathLike) else source
    importer = read_episodes([part for s in sources for part in locate(s, sha256=sha256)], ImportOptions.of(**options))
    if fps:
        importer.report.facts["fps"] = fps
    with durable.atomic_path(destination) as draft:
        if format == "buffer":
            write_buffer(importer, draft, destination.name, {})
            losses = []
        elif format == "xarm":
            losses = write_xarm(with_progress(importer, destination.name), draft, importer.report.facts)
        else:
            episodes = with_progress(importer, destination.name)
            losses = write_lerobot(episodes, draft, importer.report.facts, task=task, video=video)
    for loss in losses:
        print(f"  not kept: {loss}", file=sys.stderr)
    return losses
