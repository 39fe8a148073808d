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
    """Write one or several datasets, merged in order, to a new path, which appears whole or not at all.

    One buffer is copied to a buffer exactly, with its capacity, numbering, edits and unfinished episodes. A merge or a
    selection of buffers keeps every key, encoded byte and edit. With any other option, or into another format, the
    import's rules apply and edits are built in.

    A view gives the steps that it selects, with its derived columns and its size of frames, but not its sampling
    options or transforms. Each stretch of consecutive steps becomes an episode. A `Mix` gives each member that has a
    share, once. Both are first copied to a temporary buffer beside the destination, which needs that much more disk.

    Args:
        source: Whatever `load_dataset` takes, a buffer, a view, a `Mix`, or a list of those.
        destination: A path that does not exist yet; or with `push`, an id such as "me/lift_cube".
        format: "buffer", "xarm", "lerobot" or a name from `register_exporter`. By default a ".pkl" name means "xarm",
            and a folder "buffer".
        fps: Resamples, or gives a rate to a source that has none. A LeRobotDataset needs a rate.
        task: Replaces every episode's task.
        video: Whether a LeRobotDataset's cameras are video or PNG images. By default, those of a LeRobotDataset stay as
            they were, and other frames become H.264.
        sha256: The checksum of a source that is a URL.
        like: A LeRobotDataset whose features the export must have, so that LeRobot can merge the two.
        push: Uploads a LeRobotDataset to the Hugging Face Hub.
        private: False allows a push to a public repository, and makes a new one public. A private one stays private.
        replace: Allows a push to delete the files of a repository that holds anything but an earlier push.
        **options: The import's options, as for `load_dataset`.

    Returns:
        Phrases that say what could not be kept, which are also printed.

    Example:
        ```python
        log = {"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]}
        lr.convert(log, "demos", success=True)
        lr.convert("demos", "buffer.pkl")
        ```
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
