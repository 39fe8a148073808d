"""RLDS datasets, as TensorFlow Datasets saves them: shards of records, each an episode, read one at a time."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lerobot_rl.data.limits import size_limit
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers import rlds_features, tfrecords
from lerobot_rl.data.readers.foreign import is_pointer
from lerobot_rl.data.readers.rlds_features import STEPS, Feature
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import ALIGNED, Recording, naming
from lerobot_rl.data.rules.keys import ATTRIBUTES
from lerobot_rl.durable import read_json
from lerobot_rl.errors import DatasetError, number_ranges, suggestion

_SHARD = re.compile(r".*-(?P<split>[^-]+)\.tfrecord-(?P<number>\d{1,9})(-of-(?P<count>\d{1,9}))?")
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_FEATURES = "features.json"
_INFO = "dataset_info.json"


class _Shard(NamedTuple):
    path: Path
    first: int | None  # its first episode's number, where dataset_info.json gives the shards' lengths
    length: int | None


def is_rlds(path: Path) -> bool:
    """A shard, the folder of a version, or the folder that holds the versions."""
    if path.is_file():
        return ".tfrecord" in path.name
    return _has_shards(path) or bool(_versions(path))


def files_read(path: Path) -> list[Path]:
    """Beside a single shard."""
    return [path.with_name(_FEATURES), path.with_name(_INFO)] if path.is_file() and is_rlds(path) else []


def read(path: Path, options: ImportOptions, report: Report) -> Iterator[Recording]:
    with naming(str(path)):
        folder = _folder(path)
        features = _features(folder)
        if path.is_file() and options.split:
            raise DatasetError("it is one shard, so split= does not apply. Name its folder.")
        shards = [_Shard(path, None, None)] if path.is_file() else _shards(folder, options, report)
    roles = Roles(options)
    number = 0
    for shard in shards:
        first = number = number if shard.first is None else shard.first
        for record in _records(shard, first, options):
            if record is None:
                report.unread.add(number)
                report.count("episodes left out as asked")
            else:
                source = f"{shard.path}, episode {number}"
                with naming(source):
                    example = tfrecords.Example(record)
                    length = rlds_features.count_steps(features, example)
                    columns = _columns(features, example, length, roles, size_limit(len(record))) if length else {}
                if report.expected_steps is None and length and options.episodes is None:
                    report.expected_steps = length * sum(each.path.stat().st_size for each in shards) // len(record)
                del record, example
                report.count("episodes with no step left", not length)
                if length:
                    yield Recording(source, "RLDS", columns, whole=True, number=number, numbered=True, timing=ALIGNED)
            number += 1


def _records(shard: _Shard, first: int, options: ImportOptions) -> Iterator[memoryview | None]:
    count = 0
    with naming(str(shard.path)):
        if is_pointer(shard.path):
            raise DatasetError("it is a Git LFS pointer, not the data. Run `git lfs pull`.")
        for record in tfrecords.records(shard.path, lambda position: options.wants(first + position)):
            count += 1
            yield record
        if shard.length is not None and count != shard.length and not (options.partial and count < shard.length):
            hint = " Download it again, or pass partial=True." if count < shard.length else ""
            raise DatasetError(f"it has {count:,} episodes, but {_INFO} lists {shard.length:,}.{hint}")


def _has_shards(folder: Path) -> bool:
    return (folder / _FEATURES).is_file() and ((folder / _INFO).is_file() or any(folder.glob("*.tfrecord*")))


def _versions(folder: Path) -> list[Path]:
    return sorted(child for child in folder.glob("[0-9]*.*.*") if _VERSION.fullmatch(child.name) and _has_shards(child))


def _folder(path: Path) -> Path:
    if path.is_file():
        return path.parent
    versions = [path] if _has_shards(path) else _versions(path)
    if len(versions) > 1:
        raise DatasetError(f"it has several versions. Name one of its folders: {', '.join(v.name for v in versions)}.")
    return versions[0]


def _features(folder: Path) -> list[Feature]:
    if not (folder / _FEATURES).is_file():
        raise DatasetError(f"TFRecords are read as RLDS, which needs the dataset's {_FEATURES} beside them.")
    try:
        features = list(rlds_features.declared(read_json(folder / _FEATURES)))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise DatasetError(f"its {_FEATURES} is malformed ({error!r:.80}).") from error
    if not any(feature.key.startswith(STEPS) for feature in features):
        raise DatasetError(f"its {_FEATURES} has no sequence of 'steps', as that of an RLDS dataset has.")
    return features


def _shards(folder: Path, options: ImportOptions, report: Report) -> list[_Shard]:
    found: dict[str, dict[int, Path]] = {}
    counts: dict[str, int] = {}
    for file in folder.iterdir():
        if match := _SHARD.fullmatch(file.name):
            found.setdefault(match["split"], {})[int(match["number"])] = file
            counts[match["split"]] = int(match["count"] or 0)
    lengths = _shard_lengths(folder)
    split = _chosen_split({*found, *lengths}, options.split)
    files = found.get(split, {})
    if not files:
        others = f" Those of {', '.join(sorted(found))} are, and split= chooses one." if found else ""
        raise DatasetError(f"no TFRecord file of its split '{split}' is here.{others}")
    own = lengths.get(split, [])
    count = max(len(own), counts[split], max(files) + 1)
    if len(files) < count and not options.partial:
        raise DatasetError(
            f"of the {count:,} shards of its split '{split}', it has only {number_ranges(files)}. "
            "Download the rest, or pass partial=True."
        )
    report.count("missing shards, left out", count - len(files))
    report.count(f"other splits than '{split}', left out (split= chooses)", len({*found, *lengths}) - 1)
    if len(own) != count:
        return [_Shard(files[number], None, None) for number in sorted(files)]
    return [_Shard(files[number], sum(own[:number]), own[number]) for number in sorted(files)]


def _shard_lengths(folder: Path) -> dict[str, list[int]]:
    """The episodes in each shard of each split."""
    splits = read_json(folder / _INFO) if (folder / _INFO).is_file() else {}
    try:
        return {str(split["name"]): list(map(int, split.get("shardLengths", ()))) for split in splits.get("splits", ())}
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise DatasetError(f"its {_INFO} is malformed ({error!r:.80}).") from error


def _chosen_split(splits: set[str], asked: str | None) -> str:
    if asked is not None and asked not in splits:
        raise DatasetError(f"it has no split '{asked}'. {suggestion(asked, splits)}")
    if asked is None and len(splits) > 1 and "train" not in splits:
        raise DatasetError(f"it has the splits {', '.join(sorted(splits))}. Choose one with split=.")
    return asked or (min(splits) if len(splits) == 1 else "train")


def _columns(
    features: list[Feature], example: tfrecords.Example, length: int, roles: Roles, limit: int
) -> dict[str, Any]:
    """What belongs to the whole episode is an attribute, unless it is under `episode_metadata`."""
    columns: dict[str, Any] = {}
    for feature in features:
        name = feature.name
        is_per_step = feature.key.startswith(STEPS)
        if not is_per_step and not name.startswith("episode_metadata."):
            name = f"{ATTRIBUTES}.{name}"
        role = roles.of(name)
        if feature.kind == "other" and role in ("action", "now"):
            raise DatasetError(
                f"'{name}' is a kind of feature that is not read. keys={{'{name}': None}} leaves it out."
            )
        if feature.kind == "other" or role == "dropped" or (feature.kind == "image" and not is_per_step):
            columns[name] = None
        elif is_per_step:
            columns[name] = rlds_features.column(feature, example, length, limit)
        else:
            values = rlds_features.column(feature, example, 1, limit)[:1] if feature.key in example else []
            columns[name] = values[0] if len(values) else None
    return columns
