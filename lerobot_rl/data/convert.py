"""`convert`: any datasets into one buffer, xArm pickle, LeRobotDataset or registered format."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.config.plain import plain
from lerobot_rl.data import views
from lerobot_rl.data.cache_entries import UPLOADS
from lerobot_rl.data.exporters.lerobot_layout import layout_like
from lerobot_rl.data.exporters.registry import EXPORTERS, Export
from lerobot_rl.data.locate import Source, cache_root, locate
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.push import Repository
from lerobot_rl.data.readers.folders import SUFFIXES
from lerobot_rl.errors import ConfigError, check_flag, import_extra

_FILE_SUFFIXES = SUFFIXES | {".arrow", ".csv", ".json", ".mp4", ".parquet", ".safetensors", ".tar", ".zarr", ".zip"}
_LEROBOT = "lerobot"


def convert(
    source: Source,
    destination: durable.PathLike,
    *,
    format: str | None = None,
    fps: float | None = None,
    task: str = "",
    video: bool | None = None,
    sha256: str | None = None,
    like: durable.PathLike | None = None,
    push: bool = False,
    private: bool = True,
    replace: bool = False,
    **options: Any,
) -> list[str]:
    """Write one or several datasets, merged in order, to a new path. Returns, and prints, what could not be kept.

    A source is whatever `load_dataset` takes, a buffer, a view or a `Mix`.
    `format` is "buffer", "xarm" (the default for a ".pkl" name), "lerobot" or one from `register_exporter`.
    `options` are those of the import. `fps` resamples, or gives a rate to a source that has none. `task` replaces
    every episode's.
    A LeRobotDataset needs a rate. Video is copied into it and frames become H.264, or all PNG with `video=False`.
    It has the features of its source, or of the LeRobotDataset in `like`, so that LeRobot can merge the two.
    Buffers become a buffer exactly as they are, unless an option other than `episodes` or `drop` is given.
    With `push`, the destination is an id on the Hugging Face Hub, such as "me/lift_cube". A public repository
    needs `private=False`, and one that holds anything but an earlier push needs `replace=True`.
    """
    for name, flag in {"push": push, "private": private, "replace": replace}.items():
        check_flag(name, flag)
    if not push and (replace or not private):
        raise ConfigError("private= and replace= are for an upload. Add push=true, or leave them out.")
    if (push or like) and format not in (None, _LEROBOT):
        raise ConfigError(f"push= and like= are for a LeRobotDataset, not for format={format}.")
    path = Path(destination).expanduser().absolute()
    exporter = EXPORTERS.find(_LEROBOT if push or like else format or _format_of(path))
    if exporter.requires:
        import_extra(*exporter.requires)
    importing = ImportOptions.of(fps=fps, **plain(options))

    with contextlib.ExitStack() as stack:
        repository = Repository(str(destination), private=private, replace=replace) if push else None
        if repository:
            path = stack.enter_context(repository.staging(cache_root(None) / UPLOADS)) / path.name
        durable.check_new(path)  # before a download
        export = Export([], importing, path.name, task, video, layout_like(like) if like else None)
        has_objects = views.are_among(source)
        if not has_objects:
            export = dataclasses.replace(export, parts=locate(source, sha256=sha256, options=importing))
        losses: list[str] = []
        with durable.new_path(path) as draft, contextlib.ExitStack() as copies:
            if has_objects:
                export, losses = views.with_parts(
                    export, source, sha256, copies.enter_context(durable.scratch_for(path))
                )
            losses += exporter.write(export, draft)
        for loss in losses:
            print(f"  not kept: {loss}", file=sys.stderr)
        if repository:
            repository.push(path)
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
