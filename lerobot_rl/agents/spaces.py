"""What an agent observes and how it acts: all that it needs to know of an env."""

import dataclasses
import functools
from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical
from torchrl.envs import EnvBase, GymWrapper, TransformedEnv

from lerobot_rl.envs.traits import data_spec_of
from lerobot_rl.errors import ConfigError, DatasetError, SchemaError
from lerobot_rl.media.resize import CropResize, check_fits
from lerobot_rl.replay.data_specs import as_demonstrated, recorded_data_spec, sampled_data_spec
from lerobot_rl.replay.mix import Dataset, Mix, members_of
from lerobot_rl.replay.sampling.transforms import flatten, in_keys
from lerobot_rl.replay.transformed import sampled_statistics
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import (
    ACTION,
    INTERVENTION,
    REWARD,
    SUCCESS,
    Columns,
    Field,
    Key,
    Schema,
    as_key,
    first_difference,
    is_observation,
    key_name,
    schema_from_json,
    schema_to_json,
)

FEATURES: Key = ("observation", "cached_features")  # where a frozen backbone's features are in a batch

ANY_SIZE = Field((3, 0, 0), np.dtype(np.uint8))  # a camera whose frames the policy takes as they were captured

Bounds = tuple[list[float], list[float]]

_FAR = 3  # half-widths of the bounds. Demonstrations that merely overshoot them, as Hopper's do, are near 1.


@dataclasses.dataclass(frozen=True)
class Spaces:
    schema: Schema  # the observations and the action
    bounds: tuple[list[float], list[float]] | None = None  # of a continuous action
    choices: int | None = None  # of a discrete one
    crop_resize: CropResize = CropResize()  # noqa: RUF009 (it is frozen)
    full_size: Schema = dataclasses.field(
        default_factory=dict
    )  # the images before `crop_resize` made those of `schema`
    data_spec: DataSpec = dataclasses.field(default_factory=DataSpec, compare=False)  # before `crop_resize`

    @classmethod
    def of_env(cls, env: EnvBase) -> "Spaces":
        specs = {as_key(key): spec for key, spec in env.observation_spec_unbatched.items(True, True)}
        _check_none_is_lost(env)
        _check_action_is_whole(env)
        specs = {key: spec for key, spec in specs.items() if is_observation(key)}
        specs[ACTION] = action = env.action_spec_unbatched
        schema = {key: Field.of(torch.zeros(0, *spec.shape, dtype=spec.dtype).numpy()) for key, spec in specs.items()}
        if type(action) is Categorical and not action.shape:
            return cls(schema, choices=action.space.n, data_spec=data_spec_of(env))
        bounds = (action.low.tolist(), action.high.tolist()) if isinstance(action, Bounded) else None
        return cls(schema, bounds, data_spec=data_spec_of(env))

    @classmethod
    def of_dataset(cls, dataset: Dataset) -> "Spaces":
        """As its batches have them, after any transform but without offsets."""
        if isinstance(dataset, Mix):
            each = [cls.of_dataset(member) for member in members_of(dataset) if len(member)]
            data_spec = functools.reduce(DataSpec.shared_with, (spaces.data_spec for spaces in each))
            choices = max(spaces.choices or 0 for spaces in each) or each[0].choices
            return dataclasses.replace(each[0], choices=choices, data_spec=data_spec)
        single = dataset.view(seed=0, frame_stack=None, offsets=None, delta_timestamps=None, hindsight=None, flat=False)
        excluded = dataset.sampling.get("exclude") or ()
        example = {as_key(key): value for key, value in single[:1].cpu().exclude(*excluded).items(True, True)}
        schema = {key: Field.of(value.numpy()) for key, value in example.items() if _concerns_an_agent(key)}
        known: dict[str, Any] = {"data_spec": as_demonstrated(sampled_data_spec(dataset), dataset)}
        crop_resizes = dataset.crop_resizes
        if len(crop_resizes) == 1 and not dataset.has_transforms:
            recorded = dataset.store.schema
            full_size = {key: recorded[key] for key in schema if key in recorded and recorded[key].is_image}
            data_spec = dataclasses.replace(known["data_spec"], cameras=recorded_data_spec(dataset).cameras)
            known = {"crop_resize": crop_resizes[0], "full_size": full_size, "data_spec": data_spec}
        if schema.get(ACTION) != Field((), np.dtype(np.int64)):
            return cls(schema, **known)
        low, high = (int(sampled_statistics(dataset, [ACTION])["action", end]) for end in ("min", "max"))
        if low < 0:
            raise DatasetError(
                f"The actions are whole numbers from {low} to {high}, but choices are numbered from 0. "
                f"Add {-low} to them, or store them as floats if they are amounts."
            )
        return cls(schema, choices=high + 1, **known)

    @property
    def action(self) -> Field:
        return self.schema[ACTION]

    @property
    def observations(self) -> Schema:
        return {key: field for key, field in sorted(self.schema.items()) if key != ACTION}

    @property
    def cameras(self) -> Schema:
        return {key: field for key, field in self.observations.items() if field.is_image}

    @property
    def unframed(self) -> "Spaces":
        """With the images at the size at which they were captured."""
        return Spaces(self.schema | self.full_size, self.bounds, self.choices, data_spec=self.data_spec)

    def blank_steps(self, history: int | None = None) -> TensorDict:
        """One step of zeros, with `history` of each observation if that is given."""
        stack = [history] if history else []
        arrays = {key: np.zeros((1, *stack, *field.shape), field.dtype) for key, field in self.observations.items()}
        return TensorDict({key: torch.from_numpy(array) for key, array in arrays.items()}, [1])

    def framed(self, crop_resize: CropResize) -> "Spaces":
        """With the captured images cropped and resized."""
        spaces, small = self.unframed, {}
        if crop_resize and not spaces.cameras:
            raise ConfigError("resize and crop are for cameras, and there are none.")
        for key, box in crop_resize.boxes(spaces.cameras).items():
            captured = spaces.schema[key].shape[1:]
            if box:
                check_fits(box, captured, f"'{key_name(key)}'")
            size = crop_resize.resize or (box[2:] if box else captured)
            if size == captured and box and box[2:] != captured:  # nothing would tell a small frame from a full one
                raise ConfigError(f"With a crop, resize cannot be {list(size)}, the size of '{key_name(key)}' itself.")
            small[key] = Field((3, *size), np.dtype(np.uint8))
        if small == spaces.cameras:
            return spaces
        return Spaces(spaces.schema | small, self.bounds, self.choices, crop_resize, spaces.cameras, self.data_spec)

    def check_fits(self, other: "Spaces", names: tuple[str, str], advice: str) -> None:
        """Images fit if they are alike as they are seen, or as they were captured."""
        sizes = {key: field for key, field in other.cameras.items() if self.schema.get(key) == ANY_SIZE}
        difference = first_difference(self.unframed.schema | sizes, other.unframed.schema, names)
        ours, theirs = (each._data_spec_as_seen() if difference else each.data_spec for each in (self, other))
        ours.check_fits(theirs, names, advice)
        if self.crop_resize and other.crop_resize and self.crop_resize != other.crop_resize:
            difference = f"the frames are {self.crop_resize} in {names[0]} but {other.crop_resize} in {names[1]}"
        elif self.schema == other.schema:
            difference = None
        if not difference and self.choices and other.choices and self.choices > other.choices:
            difference = f"'action' has {self.choices} choices in {names[0]} but {other.choices} in {names[1]}"
        if difference:
            raise SchemaError(f"{names[0].capitalize()} does not fit {names[1]}: {difference}. {advice}")

    def check_episode(self, columns: Columns) -> None:
        """A buffer takes its schema from its first episode, so that one must be right too."""
        for key in [REWARD, SUCCESS, INTERVENTION, *(("next", *key) for key in self.observations)]:
            if key not in columns:
                raise SchemaError(f"'{key_name(key)}' is missing.")
        found = {key: Field.of(column) for key, column in columns.items() if _concerns_an_agent(key)}
        if difference := first_difference(found, self.unframed.schema, ("the episode", "the agent")):
            raise SchemaError(f"{difference}.")

    def to_json(self) -> dict[str, Any]:
        record = {"schema": schema_to_json(self.unframed.schema), "bounds": self.bounds, "choices": self.choices}
        return record | dataclasses.asdict(self.crop_resize) | {"meaning": self.data_spec.to_json()}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Spaces":
        spaces = cls(
            schema_from_json(record["schema"]), record["bounds"] and tuple(record["bounds"]), record["choices"]
        )
        spaces = dataclasses.replace(spaces, data_spec=DataSpec.from_json(record.get("meaning", {}), "The checkpoint"))
        return spaces.framed(CropResize.of(record.get("resize"), record.get("crop")))

    def _data_spec_as_seen(self) -> DataSpec:
        boxes = {key[-1]: box for key, box in self.crop_resize.boxes(self.full_size).items()}
        return self.data_spec.framed(boxes, self.crop_resize.resize)


def _check_none_is_lost(env: EnvBase) -> None:
    """A stock env has each entry of a Dict observation at the top of its steps, where no agent looks."""
    used = set()
    inner = env
    while isinstance(inner, TransformedEnv):
        used |= {key for transform in flatten([inner.transform]) for key in in_keys(transform)}
        inner = inner.base_env
    declared = inner.observation_space if isinstance(inner, GymWrapper) else None
    for name in declared if isinstance(declared, gymnasium.spaces.Dict) else ():
        if not is_observation((name,)) and (name,) not in used and name in env.observation_spec:
            raise ConfigError(
                f"The env's '{name}' is outside its 'observation', so no agent would see it. Give the Gymnasium env "
                "to make_env, which keeps every entry; or join them with CatTensors, or drop it with ExcludeTransform."
            )


def _check_action_is_whole(env: EnvBase) -> None:
    """A stock env has each entry of a Dict action at the top of its steps."""
    keys = list(map(as_key, env.action_keys))
    if ACTION not in keys:
        raise ConfigError(
            f"The env takes its action as {', '.join(map(key_name, keys))}, but an agent gives one 'action'. "
            "Give the Gymnasium env to make_env, which joins the parts into one vector."
        )


def _concerns_an_agent(key: Key) -> bool:
    return key == ACTION or (is_observation(key) and key[:2] != FEATURES)


def check_typical_action(mean: npt.ArrayLike, std: npt.ArrayLike, bounds: Bounds, whose: str) -> None:
    """Refuse actions far larger than an env takes. This stands in for units where those are not known."""
    low, high = np.array(bounds).reshape(2, -1)
    mean, std, varies = np.ravel(mean), np.ravel(std), high > low
    if mean.shape != low.shape or not varies.any():
        return
    distance = np.hypot(mean - (low + high) / 2, std)
    if np.median(distance[varies] / (high - low)[varies] * 2) > _FAR:
        raise SchemaError(
            f"The actions of {whose} are typically {np.median(np.hypot(mean, std)):.3g} in size, far outside the env's "
            f"bounds of {low.min():.3g} to {high.max():.3g}, so they are in other units. For an arm's joints as "
            "LeRobot has them, give the env control=joints and units=degrees or units=percent."
        )
