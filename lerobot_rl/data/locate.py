"""From a dataset (a path, a URL, an id, the name of a bundled one, or data in memory) to local files."""

import dataclasses
import hashlib
import http.client
import importlib.resources
import os
import re
import urllib.parse
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

from tqdm.auto import tqdm

from lerobot_rl import durable
from lerobot_rl.data import hub, objects
from lerobot_rl.data.limits import MAX_DOWNLOAD_BYTES
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.parts import find_parts
from lerobot_rl.data.readers import minari
from lerobot_rl.errors import ConfigError, DatasetError
from lerobot_rl.store.episode_store import is_labels_file

# `datasets` has no `__init__.py`, but is the sibling of `configs` both in a checkout and in an installed wheel.
BUNDLED = {"so101_lift": Path(str(importlib.resources.files("lerobot_rl.configs"))).parent / "datasets/so101_lift.pkl"}

Source = durable.PathLike | Sequence[durable.PathLike] | Any
"""A dataset's name, a list of several, or whatever a file could hold."""


def cache_root(root: durable.PathLike | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lerobot_rl")
    return Path(default if root is None else root).expanduser().absolute()


def locate(
    source: Source,
    root: durable.PathLike | None = None,
    sha256: str | None = None,
    options: ImportOptions | None = None,
) -> list[Path]:
    """The local parts of one or several datasets, downloading first what `options` want of them if need be."""
    sources = _sources(source)
    # A shell's * gives a dataset's log along with its files.
    sources = [one for one in sources if not (_is_name(one) and is_labels_file(Path(one)))] or sources
    options = options or ImportOptions()
    if len(sources) > 1:  # episodes then go by their position in the whole
        options = dataclasses.replace(options, episodes=None, drop=None)
    return [part for one in sources for part in _locate(one, root, sha256, options)]


def name_of(source: Source) -> str:
    """For messages."""
    return ", ".join(str(one) if _is_name(one) else f"The {type(one).__name__}" for one in _sources(source))


def _is_name(source: Source) -> TypeGuard[durable.PathLike]:
    return isinstance(source, str | os.PathLike)


def _sources(source: Any) -> list[Source]:
    """A list is several datasets if it has a name or a table in it. Otherwise it is one dataset's steps or episodes."""
    is_list = isinstance(source, Sequence) and not isinstance(source, str | bytes)
    if source is None or isinstance(source, bytes | int | float) or (is_list and not source):
        raise ConfigError(
            f"A dataset is a path, a list of paths, or data such as a dict of arrays, not {source!r:.40}."
        )
    if is_list and any(_is_name(one) or objects.is_table(one) for one in source):
        return list(source)
    return [source]


def _locate(source: Any, root: durable.PathLike | None, sha256: str | None, options: ImportOptions) -> list[Path]:
    if isinstance(source, str) and re.match("https?://", source, re.IGNORECASE):
        return [download(source, sha256, cache_root(root) / "downloads")]
    if sha256:
        raise ConfigError(f"sha256 is the checksum of a download, but {name_of(source)} is not a URL.")
    if not _is_name(source):
        return [objects.saved(source, cache_root(root))]
    if isinstance(source, str) and source in BUNDLED and not Path(source).exists():
        return [BUNDLED[source]]
    if isinstance(source, str) and minari.is_id(source) and not Path(source).exists():
        if folder := minari.folder_of(source):
            return find_parts(folder)
        if not hub.is_hub_id(source):
            raise DatasetError(
                f"{source} does not exist, here or in Minari's {minari.home()}. If it is Minari's id, "
                f"`minari download {source}` puts it there."
            )
    return find_parts(hub.fetch(source, options) if isinstance(source, str) and hub.is_hub_id(source) else source)


def download(url: str, sha256: str | None, folder: Path) -> Path:
    if not re.fullmatch("[0-9a-f]{64}", sha256 := (sha256 or "").strip().lower()):
        raise ConfigError(f"To load {url}, pass the file's checksum as sha256= (64 hex digits).")
    path = folder / sha256 / (Path(urllib.parse.unquote(urllib.parse.urlsplit(url).path)).name.lstrip(".") or "data")
    if path.exists():
        return path
    # Spaces and accents, as a browser's address bar shows them, are not valid in a request.
    address = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    with durable.atomic_path(path) as draft, draft.open("wb") as file:
        digest = hashlib.sha256()
        try:
            with (
                urllib.request.urlopen(address, timeout=60) as reply,
                tqdm(total=reply.length, desc=f"Downloading {path.name}", unit="B", unit_scale=True) as progress,
            ):
                while block := reply.read(1 << 20):
                    if file.tell() + (reply.length or 0) > MAX_DOWNLOAD_BYTES:
                        raise DatasetError(f"{url} is over the limit of {MAX_DOWNLOAD_BYTES:,} bytes.")
                    digest.update(block)
                    progress.update(file.write(block))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise DatasetError(f"Cannot download {url}: {error}") from error
        if digest.hexdigest() != sha256:
            raise DatasetError(f"{url} has the checksum {digest.hexdigest()}, not {sha256}. It was not kept.")
    return path
