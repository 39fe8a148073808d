"""What the files of a LeRobot checkpoint say. Reading them needs no `lerobot`, and runs nothing."""

from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import StorageError
from lerobot_rl.spec.episode import ACTION, Field, Key
from lerobot_rl.spec.observations import observation_name, spell, standard_field

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_PROCESSORS = "policy_preprocessor.json", "policy_postprocessor.json"
_MODEL = "pretrained_model"


def policy_folder(path: Path) -> Path | None:
    """Where the policy is, if `path` is a LeRobot policy, one of its files, a checkpoint, or a training run."""
    path = path.parent if path.name in (CONFIG, WEIGHTS) else path
    numbered = [each for each in path.glob(f"checkpoints/*/{_MODEL}") if each.parent.name.isdecimal()]
    newest_first = sorted(numbered, key=lambda each: -int(each.parent.name))
    return next((each.resolve() for each in (path, path / _MODEL, *newest_first) if (each / CONFIG).is_file()), None)


def features_of(folder: Path) -> dict[Key, tuple[str, Field]]:
    """By our key, each input's and the action's name in LeRobot, and its field."""
    config = durable.read_json(folder / CONFIG)
    try:
        features = {ACTION: ("action", Field(tuple(config["output_features"]["action"]["shape"]), np.dtype("f4")))}
        for name, feature in config["input_features"].items():
            shape = tuple(map(int, feature["shape"]))
            ours = observation_name([part for part in spell(name) if part != "observation"], shape)
            features["observation", ours] = name, standard_field(ours, Field(shape, np.dtype("f4")), is_picture=True)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{folder / CONFIG} does not describe a LeRobot policy: {error!r}.") from error
    return features


def spaces_of(folder: Path) -> Spaces:
    return Spaces({key: field for key, (_, field) in features_of(folder).items()})


def check_only_data(folder: Path) -> None:
    """Refuse a checkpoint that is incomplete, or that could be loaded only by unpickling or importing what it names."""
    if not (folder / WEIGHTS).is_file():
        raise StorageError(
            f"{folder} has no {WEIGHTS}. Weights in a pickle are never loaded: save them as safetensors."
        )
    for path in (folder / name for name in _PROCESSORS):
        if not path.is_file():
            raise StorageError(
                f"{folder} has no {path.name}, which holds its normalisation. Convert an older checkpoint with "
                "python -m lerobot.processor.migrate_policy_normalization."
            )
        steps: Any = durable.read_json(path).get("steps")
        if not (isinstance(steps, list) and all(isinstance(step, dict) for step in steps)):
            raise StorageError(f"{path} is damaged: it has no list of steps.")
        if named := [step.get("class") for step in steps if "registry_name" not in step]:
            raise StorageError(f"{path} names the class {named[0]!r:.100}, and a checkpoint never imports code.")
