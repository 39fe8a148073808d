"""`convert`: any datasets into one buffer, xArm pickle or LeRobotDataset."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.data.cache import Room, decoded_bytes, with_progress, write_buffer
from lerobot_rl.data.exporters.lerobot import lerobot_units, write_lerobot
from lerobot_rl.data.exporters.xarm import write_xarm
from lerobot_rl.data.formats import is_buffer, read_episodes, registered_reader
from lerobot_rl.data.locate import locate
from lerobot_rl.data.merge import are_copyable, changed_by_import, copy_buffers
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.parts import SUFFIXES
from lerobot_rl.errors import ConfigError, import_extra, suggestion
from lerobot_rl.replay.buffer import ExperienceReplay

FORMATS = ("buffer", "xarm", "lerobot")
_FILE_SUFFIXES = SUFFIXES | {".arrow", ".csv", ".json", ".mp4", ".parquet", ".safetensors", ".tar", ".zarr", ".zip"}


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
    `fps` resamples, or gives a rate to a source that has none. `task` replaces every episode's.
    A LeRobotDataset needs a rate. Video is copied into it and frames become H.264, or all PNG without `video`.
    Buffers become a buffer exactly as they are, unless an option other than `episodes` or `drop` is given.
    """
    destination = Path(destination).expanduser().absolute()
    format = format or _format_of(destination)
    if format not in FORMATS:
        raise ConfigError(f"There is no format '{format}'. {suggestion(format, FORMATS)}")
    if format == "lerobot":
        import_extra("pyarrow", "lerobot")
    importing = ImportOptions.of(fps=fps, **options)
    durable.check_new(destination)  # before a download
    parts, label = locate(source, sha256=sha256, options=importing), destination.name
    buffers = [part for part in parts if is_buffer(part) and not registered_reader(part)]
    only_chooses = dataclasses.replace(importing, episodes=None, drop=None, fps=None) == ImportOptions()
    if format == "lerobot" and not importing.units and (units := lerobot_units(buffers)):
        importing = dataclasses.replace(importing, units=units)
    importer = read_episodes(parts, importing)
    with durable.new_path(destination) as draft:
        if format == "buffer" and buffers == parts and only_chooses and are_copyable(parts, fps):
            losses = copy_buffers(parts, draft, label, importing, fps)
        elif format == "buffer":
            write_buffer(importer, draft, label, {})
            losses = [loss for part in dict.fromkeys(buffers) for loss in changed_by_import(part, draft)]
        elif format == "xarm":
            room = Room(draft.parent, lambda episode: 2 * decoded_bytes(episode))  # frames wait in files beside it
            losses = write_xarm(with_progress(importer, label, room), draft, importer.report.facts)
        else:  # the size of video is not known until it is encoded
            losses = write_lerobot(with_progress(importer, label), draft, importer.report.facts, task=task, video=video)
        if format == "buffer" and task:
            written = ExperienceReplay(draft, read_only=True)
            written.edit(written.storage.episode_numbers(), task=task)
    for loss in losses:
        print(f"  not kept: {loss}", file=sys.stderr)
    return losses


def _format_of(destination: Path) -> str:
    suffix = destination.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        return "xarm"
    if suffix in _FILE_SUFFIXES:
        raise ConfigError(
            f"{destination.name} is named as a {suffix} file, which is not written. Name a folder for a buffer, "
            f"or a .pkl for the xArm layout, or choose with format= ({', '.join(FORMATS)})."
        )
    return "buffer"
