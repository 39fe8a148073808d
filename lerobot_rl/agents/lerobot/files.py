"""What the files of a LeRobot checkpoint say. Reading them needs no `lerobot`, and runs nothing."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from lerobot_rl import durable
from lerobot_rl.agents.spaces import ANY_SIZE, Spaces
from lerobot_rl.errors import ConfigError, StorageError, suggestion
from lerobot_rl.spec.episode import ACTION, Field, Key
from lerobot_rl.spec.observations import observation_name, spell, standard_field

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_PREPROCESSOR = "policy_preprocessor.json"
_PROCESSORS = _PREPROCESSOR, "policy_postprocessor.json"
_MODEL = "pretrained_model"
_PLACEHOLDER = "empty_camera_"
_RESIZING = ("resize_imgs_with_padding", "image_resolution")  # the settings of policies that take frames of any size

Features = dict[Key, tuple[str, Field]]
"""By our key, each input's and the action's name in LeRobot, and its field."""


def policy_folder(path: Path) -> Path | None:
    """Where the policy is, if `path` is a LeRobot policy, one of its files, a checkpoint, or a training run."""
    path = path.parent if path.name in (CONFIG, WEIGHTS) else path
    numbered = [each for each in path.glob(f"checkpoints/*/{_MODEL}") if each.parent.name.isdecimal()]
    newest_first = sorted(numbered, key=lambda each: -int(each.parent.name))
    return next((each.resolve() for each in (path, path / _MODEL, *newest_first) if (each / CONFIG).is_file()), None)


def features_of(folder: Path, cameras: Mapping[str, str] | None = None, *, renamed: bool = True) -> Features:
    """As the policy's dataset had them, and then with the user's `cameras`.

    A fine-tuned policy's config has its base model's cameras and their sizes. The preprocessor has the dataset's names,
    which are taken if `renamed`.
    """
    config = durable.read_json(folder / CONFIG)
    try:
        features = {ACTION: ("action", Field(tuple(config["output_features"]["action"]["shape"]), np.dtype("f4")))}
        shapes = {name: tuple(map(int, feature["shape"])) for name, feature in config["input_features"].items()}
        names_in_dataset = _names_in_dataset(folder) if renamed else {}
        absent = _absent_cameras(folder, config, shapes, names_in_dataset)
        resizes = any(config.get(setting) for setting in _RESIZING)
        for name, shape in shapes.items():
            if name in absent:
                continue
            given_as = names_in_dataset.get(name, name)
            key, field = key_and_field(given_as, shape)
            if field.is_image and (resizes or given_as != name):
                field = ANY_SIZE
            features[key] = given_as, field
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{folder / CONFIG} does not describe a LeRobot policy: {error!r}.") from error
    return with_cameras(features, cameras or {})


def key_and_field(name: str, shape: tuple[int, ...]) -> tuple[Key, Field]:
    ours = observation_name([part for part in spell(name) if part != "observation"], shape)
    return ("observation", ours), standard_field(ours, Field(shape, np.dtype("f4")), is_picture=True)


def with_cameras(features: Features, cameras: Mapping[str, str]) -> Features:
    """`cameras` has, for each of the user's cameras that the policy knows by another name, that name."""
    known = [key[-1] for key, (_, field) in features.items() if field.is_image]
    new_keys: dict[Key, Key] = {}
    for ours, theirs in cameras.items():
        key, _ = key_and_field(theirs, (3, 8, 8))
        if key[-1] not in known:
            raise ConfigError(f"The policy has no camera '{theirs}'. {suggestion(theirs, known)}")
        if key in new_keys:
            raise ConfigError(f"Two cameras are given as the policy's '{theirs}'.")
        new_keys[key], _ = key_and_field(ours, (3, 8, 8))
    renamed = {new_keys.get(key, key): feature for key, feature in features.items()}
    if len(renamed) < len(features):
        raise ConfigError(f"With the cameras {dict(cameras)}, two of the policy's inputs have one name. Name each.")
    return renamed


def spaces_of(features: Features) -> Spaces:
    return Spaces({key: field for key, (_, field) in features.items()})


def weights_digest(folder: Path) -> str:
    with durable.disk_errors(f"read {folder / WEIGHTS}"):
        return _sha256_of(folder / WEIGHTS, tuple(durable.file_state(folder / WEIGHTS)))


def check_only_data(folder: Path) -> None:
    """Refuse a checkpoint that is incomplete, or that could be loaded only by unpickling or importing what it names."""
    if not (folder / WEIGHTS).is_file():
        raise StorageError(
            f"{folder} has no {WEIGHTS}. Weights in a pickle are never loaded: save them as safetensors."
        )
    for path in (folder / name for name in _PROCESSORS):
        if named := [step.get("class") for step in _steps_in(path) if "registry_name" not in step]:
            raise StorageError(f"{path} names the class {named[0]!r:.100}, and a checkpoint never imports code.")


def _steps_in(path: Path) -> list[dict[str, Any]]:
    if not path.is_file():
        raise StorageError(
            f"{path.parent} has no {path.name}, which holds its normalisation. Convert an older checkpoint with "
            "python -m lerobot.processor.migrate_policy_normalization."
        )
    content = durable.read_json(path)
    steps = content.get("steps") if isinstance(content, dict) else None
    if not (isinstance(steps, list) and all(isinstance(step, dict) for step in steps)):
        raise StorageError(f"{path} is damaged: it has no list of steps.")
    return steps


def _names_in_dataset(folder: Path) -> dict[str, str]:
    """By the policy's name, for each input that its preprocessor renames."""
    maps = [step.get("config", {}).get("rename_map") or {} for step in _steps_in(folder / _PREPROCESSOR)]
    return {new: old for rename_map in maps for old, new in rename_map.items()}


def _absent_cameras(
    folder: Path, config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], renamed: Mapping[str, str]
) -> set[str]:
    """The placeholders and, of a policy that masks missing cameras, those that its dataset shows no sign of."""
    cameras = {name for name, shape in shapes.items() if len(shape) == 3}
    placeholders = {name for name in cameras if _PLACEHOLDER in name and name not in renamed}
    if "empty_cameras" not in config:
        return placeholders
    present = cameras & {*renamed, *_with_statistics(folder)}
    return cameras - present | placeholders if present else placeholders


def _with_statistics(folder: Path) -> set[str]:
    """The features of the dataset, by the policy's names. Their tensors are called "observation.state.mean"."""
    names = set()
    for path in folder.glob("policy_preprocessor*normalizer*.safetensors"):
        try:
            with safetensors.safe_open(path, framework="np") as file:
                names |= {name.rpartition(".")[0] for name in file.keys()}  # noqa: SIM118 (not a dict)
        except (OSError, safetensors.SafetensorError) as error:
            raise StorageError(f"{path} is damaged: {error}") from error
    return names


@functools.cache
def _sha256_of(path: Path, state: tuple[int, ...]) -> str:
    """A large model takes seconds, and a run asks several times. A file that has changed has another `state`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
