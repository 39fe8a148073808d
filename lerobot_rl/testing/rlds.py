"""RLDS datasets in TensorFlow Datasets' layout, with records written by the `tfrecord` package."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tfrecord.writer import TFRecordWriter


def tensor(dtype: str, *shape: int, encoding: str = "none") -> dict[str, Any]:
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def image(dtype: str, *shape: int) -> dict[str, Any]:
    return {"image": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype}}


def features(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {"featuresDict": {"features": dict(entries)}}


def write_rlds(
    folder: Path,
    steps: Mapping[str, Any],
    splits: Mapping[str, list[Iterable[Mapping[str, Any]]]],
    beside: Mapping[str, Any] | None = None,
) -> Path:
    """Each split is a list of shards of episodes, and each has an array or a list of bytes under each flat key."""
    folder.mkdir(parents=True)
    declared = features({"steps": {"sequence": {"feature": features(steps), "length": "-1"}}, **(beside or {})})
    (folder / "features.json").write_text(json.dumps(declared))
    listed = []
    for split, shards in splits.items():
        paths = [folder / f"my_robot-{split}.tfrecord-{n:05}-of-{len(shards):05}" for n in range(len(shards))]
        listed.append({"name": split, "shardLengths": list(map(str, map(_write_shard, paths, shards)))})
    (folder / "dataset_info.json").write_text(json.dumps({"name": "my_robot", "splits": listed}))
    return folder


def _write_shard(path: Path, episodes: Iterable[Mapping[str, Any]]) -> int:
    writer = TFRecordWriter(str(path))
    count = 0
    for episode in episodes:
        writer.write({key: _typed(values) for key, values in episode.items()})
        count += 1
    writer.close()
    return count


def _typed(values: Any) -> tuple[list[Any], str]:
    if not isinstance(values, np.ndarray):
        return values, "byte"
    if values.dtype.kind == "f":
        return values.reshape(-1).tolist(), "float"
    return values.reshape(-1).astype(np.int64).tolist(), "int"
