"""A dataset's parts as its labels know them: by their bytes, and by the places where their logs are kept."""

import collections
import dataclasses
import functools
import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path

import xxhash

from lerobot_rl.data.locate import BUNDLED
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.folders import is_episode_name
from lerobot_rl.data.readers.registry import is_dataset, is_read_as_buffer
from lerobot_rl.data.recording import naming
from lerobot_rl.data.rules.importer import Importer
from lerobot_rl.store.episode_store import LABELS_NAME, EpisodeStore, Link, Part, is_labels_file

_MOST_LOGS = 16  # in one folder, for files that are named one by one
_WHOLE_BYTES = 1 << 22  # a larger file is hashed by samples
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14
_FILES_SAMPLED = 16  # of a folder

_CUTTING = ("autoreset", "episode_length", "split")
_LAYOUT = ("keys", "action_from", "chunks", "late", "early")


def describe(paths: Sequence[Path], named: Collection[Path] | None = None) -> list[Part]:
    """Parts that were found together in a folder share its log. Those that were `named` (by default all) do not."""
    resolve_folder = functools.cache(Path.resolve)
    spelled = [resolve_folder(path.parent) / path.name for path in paths]  # only their own names may be links
    resolved = [path.resolve() if path.is_symlink() or path.name == ".." else path for path in spelled]
    holders = list(map(_holders, spelled, resolved))
    counts = collections.Counter(folder for each in holders for folder in {folder for folder, _ in each})
    parts = []
    for path, link, real, folders in zip(paths, spelled, resolved, holders, strict=True):
        with naming(str(path)):
            if is_read_as_buffer(path):
                parts.append(EpisodeStore(real).as_part())
                continue
            most = _MOST_LOGS if named is None or path in named else 1
            shared = [(str(folder / LABELS_NAME), name) for folder, name in folders if counts[folder] > most]
            places = [*shared[:1], (_own_log(real), ""), (_own_log(link), "")]
            if real.is_dir():
                places.pop()  # both names lead into the one folder
            places += [(str(folder / LABELS_NAME), name) for folder, name in folders]
            parts.append(Part(str(real), _digest(real), list(dict(places).items()), _is_bundled(real)))
    return parts


def link_of(parts: list[Part], options: ImportOptions, importer: Importer) -> Link:
    """Once the importer has filled its `contents`."""
    contents = importer.contents
    assert contents
    given = {name: value for name, value in dataclasses.asdict(options).items() if value is not None}
    cutting = {name: given[name] for name in _CUTTING if name in given}
    layout = {name: given[name] for name in _LAYOUT if name in given} | {"states": sorted(contents.state_keys)}
    is_partial = options.episodes is not None or bool(options.drop)
    return Link(parts, contents.array(), json.dumps(cutting), json.dumps(layout, sort_keys=True), is_partial)


def recuts(options: ImportOptions) -> bool:
    """Whether a buffer's episodes may have other steps once they are imported."""
    return any(getattr(options, name) for name in (*_CUTTING, "late", "early", "action_from"))


def _holders(path: Path, real: Path) -> list[tuple[Path, str]]:
    """The folders whose logs may have a part's labels, with its name in each. A link's come before its target's."""
    is_folder = path.is_dir()
    if is_folder and is_dataset(path):
        return []
    holders = []
    for each in dict.fromkeys([path, real]):
        holders.append((each.parent, each.name))
        if is_episode_name(each.parent.name) and not is_folder:  # as the only file of an episode's folder may be
            holders.append((each.parent.parent, each.parent.name))
    return list(dict.fromkeys(holders))


def _own_log(path: Path) -> str:
    """A LeRobotDataset's is in `meta`, which comes with every download of it."""
    if not path.is_dir():
        return f"{path}.{LABELS_NAME}"
    return str((path / "meta" if (path / "meta/info.json").is_file() else path) / LABELS_NAME)


def _is_bundled(path: Path) -> bool:
    return any(path.name == each.name and path == each.resolve() for each in BUNDLED.values())


def _digest(path: Path) -> str:
    """Samples will do: it only helps to find a log or an episode, whose own hashes have the last word."""
    digest = xxhash.xxh3_64()
    files = [path]
    if path.is_dir():
        names = [file.relative_to(path) for file in sorted(path.rglob("[!.]*")) if file.is_file()]
        names = [name for name in names if not (is_labels_file(name) or "/." in f"/{name}")]
        digest.update(os.fsencode(repr([(str(name), (path / name).stat().st_size) for name in names])))
        files = [path / name for name in names[:: len(names) // _FILES_SAMPLED + 1]]
    for file in files:
        with file.open("rb", buffering=0) as opened:
            size = os.fstat(opened.fileno()).st_size
            digest.update(str(size).encode())
            if size <= _WHOLE_BYTES:
                digest.update(opened.read())
                continue
            for sample in range(_SAMPLES):
                digest.update(
                    os.pread(opened.fileno(), _SAMPLE_BYTES, sample * (size - _SAMPLE_BYTES) // (_SAMPLES - 1))
                )
    return digest.hexdigest()
