"""Minari's local datasets: where an id is, and what its metadata says of its env and its reference returns."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lerobot_rl.data.recording import Recording, SideBySide
from lerobot_rl.durable import read_json
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.data_spec import DataSpec

_ID = re.compile(r"(\w[\w-]*/)*\w[\w-]*-v\d+", re.ASCII)
_ENV_ID = re.compile(r"([\w-]+/)?[\w.-]+-v\d+", re.ASCII)  # with no "module:", which Gymnasium would import
_WORD = re.compile(r"\w{0,40}", re.ASCII)
_HDF5, _METADATA = "main_data.hdf5", "metadata.json"
_NOT_KEPT = "render_mode"


def home() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def is_id(source: str) -> bool:
    """As "D4RL/pen/human-v2" and "door-human-v1" are."""
    return bool(_ID.fullmatch(source))


def folder_of(dataset_id: str) -> Path | None:
    folder = home() / dataset_id / "data"
    return folder if folder.is_dir() else None


def may_be_dataset(part: Path) -> bool:
    return part.name == _HDF5 or (part / _METADATA).is_file()


def metadata_file(part: Path) -> Path | None:
    """Beside the HDF5 file, or in the folder of Arrow episodes."""
    path = part.with_name(_METADATA) if part.name == _HDF5 else part / _METADATA
    return path if path.is_file() else None


def data_spec_of(part: Path, first: Recording) -> DataSpec | None:
    """Before 0.5, Minari kept its metadata in the HDF5 file's attributes."""
    if part.name != _HDF5 and not first.layout.startswith("Minari"):
        return None
    path = metadata_file(part)
    about = read_json(path) if path else {name.removeprefix("attrs."): value for name, value in first.beside.items()}
    try:
        return DataSpec(env=_env(about), reference_returns=_reference_returns(about))
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise DatasetError(f"{path or part}: its env or reference returns are damaged ({error!r:.80}).") from error


def completed(recording: Recording, data_spec: DataSpec) -> Recording:
    """With a Tuple observation's parts named as in HDF5, whichever way it was stored. A matrix is one action."""
    columns = {re.sub(r"^(observations\b.*\.)(\d+)$", r"\1_index_\2", name): c for name, c in recording.columns.items()}
    for name, column in columns.items():
        if name.partition(".")[0] == "actions" and len(getattr(column, "shape", ())) > 2:
            columns[name] = SideBySide([column])
    return dataclasses.replace(recording, columns=columns, data_spec=data_spec)


def _env(about: Mapping[str, Any]) -> dict[str, Any]:
    """The env in which it is scored. Empty if that takes more than plain options, such as a file or a wrapper."""
    spec = json.loads(about.get("eval_env_spec") or about.get("env_spec") or "{}")
    options = {name: value for name, value in (spec.get("kwargs") or {}).items() if name != _NOT_KEPT}
    if not _ENV_ID.fullmatch(spec.get("id", "")) or spec.get("additional_wrappers") or not are_plain(options):
        return {}
    limit = spec.get("max_episode_steps")
    package = str(spec.get("entry_point")).replace(":", ".").partition(".")[0]
    return {"id": spec["id"], "package": package, "options": options} | ({"max_steps": int(limit)} if limit else {})


def are_plain(options: Any) -> bool:
    """Whether they are numbers, flags and single words, and so can name no file, device or host."""
    if isinstance(options, dict | list):
        return all(map(are_plain, options.values() if isinstance(options, dict) else options))
    return not isinstance(options, str) or bool(_WORD.fullmatch(options))


def _reference_returns(about: Mapping[str, Any]) -> list[float] | None:
    scores = [about.get("ref_min_score"), about.get("ref_max_score")]
    if None in scores:
        return None
    low, high = map(float, scores)  # type: ignore[arg-type]
    return [low, high] if math.isfinite(high - low) and low < high else None
