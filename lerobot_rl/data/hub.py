"""A dataset by its id on the Hugging Face Hub, found where LeRobot would find it."""

import glob
import logging
import os
import re
from pathlib import Path
from typing import Any

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.folders import SUFFIXES
from lerobot_rl.data.readers.lerobot_listing import Listing
from lerobot_rl.errors import DatasetError, LeRobotRLError, import_extra

log = logging.getLogger(__name__)

_FORMAT_TAGS = ("v3.0", "v2.1", "v2.0")
_OLD_DOWNLOAD = ".cache/huggingface/download"  # marks a copy that may mix revisions, which LeRobot fetches again


def is_hub_id(source: str) -> bool:
    """ "owner/name", unless a local folder is called "owner" or the name is a data file's."""
    looks_right = re.fullmatch(r"[A-Za-z0-9][\w.-]*/[\w.-]+", source, re.ASCII)
    return bool(looks_right) and not Path(source).parent.exists() and Path(source).suffix.lower() not in SUFFIXES


def lerobot_home() -> Path:
    """Where LeRobot records datasets."""
    hub_home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME") or Path(hub_home, "lerobot")).expanduser()


def fetch(repository: str, options: ImportOptions) -> Path:
    """Its folder, with at least the files of the episodes and cameras that the options want."""
    local = lerobot_home() / repository
    is_here = (local / "meta/info.json").is_file()
    if is_here and not (local / _OLD_DOWNLOAD).exists():
        return local
    try:
        return _download(repository, options)
    except DatasetError as error:
        if not is_here:
            raise
        log.warning("Using the older download in %s. %s", local, error.__cause__ or error)
        return local


def _download(repository: str, options: ImportOptions) -> Path:
    hub = import_extra("huggingface_hub", "lerobot")
    try:
        revision, root = _metadata(hub, repository)
        patterns = _wanted_files(root, options) if (root / "meta/info.json").is_file() else None
        return _snapshot(hub, repository, revision=revision, allow_patterns=patterns)
    except LeRobotRLError:
        raise
    except Exception as error:  # its errors come from several HTTP libraries, depending on its version
        reason = str(error).strip().partition("\n")[0]
        raise DatasetError(
            f"'{repository}' is not a local path, nor in {lerobot_home()}, and the Hub did not provide it: {reason}"
        ) from error


def _snapshot(hub: Any, repository: str, **options: Any) -> Path:
    """In LeRobot's cache, so that neither downloads what the other has; unless only the Hub's own cache has it."""
    folder = "--".join(["datasets", *repository.split("/")])
    caches = [lerobot_home() / "hub", Path(import_extra("huggingface_hub.constants", "lerobot").HF_HUB_CACHE)]
    cache = next((cache for cache in caches if (cache / folder / "snapshots").is_dir()), caches[0])
    return Path(hub.snapshot_download(repository, repo_type="dataset", cache_dir=cache, **options))


def _metadata(hub: Any, repository: str) -> tuple[str, Path]:
    """The tag of the newest format that it has, or else its main branch; and a folder with its metadata."""
    errors = import_extra("huggingface_hub.errors", "lerobot")
    failure: Exception | None = None  # of the connection; after it, only what was downloaded before will do
    for revision in (*_FORMAT_TAGS, "main"):
        try:
            chosen = {"revision": revision, "allow_patterns": "meta/*", "local_files_only": failure is not None}
            return revision, _snapshot(hub, repository, **chosen)
        except errors.RevisionNotFoundError:
            continue
        except errors.LocalEntryNotFoundError as error:
            failure = failure or error
    raise failure or OSError("it has no main branch")


def _wanted_files(root: Path, options: ImportOptions) -> list[str]:
    listing = Listing(root, options)
    if options.episodes is None and not options.drop:
        with listing.reading():
            videos = [listing.pattern("video_path", video_key=glob.escape(key)) for key in listing.cameras]
            return ["meta/*", listing.pattern("data_path"), *videos]
    files = {path for episode in listing.episodes if options.wants(episode.number) for path in episode.files}
    return ["meta/*", *sorted(glob.escape(path.relative_to(root).as_posix()) for path in files)]
