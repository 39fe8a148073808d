"""`convert`: any datasets into one buffer, xArm pickle, LeRobotDataset or registered format."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.data.exporters.registry import EXPORTERS, Export
from lerobot_rl.data.locate import locate
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.folders import SUFFIXES
from lerobot_rl.errors import ConfigError, import_extra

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

    `format` is "buffer", "xarm" (the default for a ".pkl" name), "lerobot" or one from `register_exporter`.
    `options` are those of the import. `fps` resamples, or gives a rate to a source that has none. `task` replaces
    every episode's.
    A LeRobotDataset needs a rate. Video is copied into it and frames become H.264, or all PNG without `video`.
    Buffers become a buffer exactly as they are, unless an option other than `episodes` or `drop` is given.
    """
    destination = Path(destination).expanduser().absolute()
    exporter = EXPORTERS.find(format or _format_of(destination))
    if exporter.requires:
        import_extra(*exporter.requires)
    importing = ImportOptions.of(fps=fps, **options)
    durable.check_new(destination)  # before a download
    parts = locate(source, sha256=sha256, options=importing)
    with durable.new_path(destination) as draft:
        losses = exporter.write(Export(parts, importing, destination.name, task, video), draft)
    for loss in losses:
        print(f"  not kept: {loss}", file=sys.stderr)
    return losses


def _format_of(destination: Path) -> str:
    for name in reversed(list(EXPORTERS)):
        if destination.name.lower().endswith(EXPORTERS[name].suffixes):
            return name
    suffix = destination.suffix.lower()
    if suffix in _FILE_SUFFIXES:
        raise ConfigError(
            f"{destination.name} is named as a {suffix} file, which is not written. Name a folder for a buffer, "
            f"or a .pkl for the xArm layout, or choose with format= ({', '.join(EXPORTERS)})."
        )
    return "buffer"
