"""What an agent observes and how it acts: all that it needs to know of an env."""

import dataclasses
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded, Categorical
from torchrl.envs import EnvBase

from lerobot_rl.episode import (
    ACTION,
    INTERVENTION,
    REWARD,
    SUCCESS,
    Field,
    Key,
    Schema,
    as_key,
    first_difference,
    is_observation,
    key_name,
)
from lerobot_rl.errors import DatasetError, SchemaError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.checks import BOOKKEEPING
from lerobot_rl.replay.disk.layout import schema_from_json, schema_to_json
from lerobot_rl.upstream import to_columns

FEATURES: Key = ("observation", "cached_features")  # where a frozen backbone's features are in a batch


@dataclasses.dataclass(frozen=True)
class Spaces:
    schema: Schema  # the observations and the action
    bounds: tuple[list[float], list[float]] | None = None  # of a continuous action
    choices: int | None = None  # of a discrete one

    @classmethod
    def of_env(cls, env: EnvBase) -> "Spaces":
        specs = {as_key(key): spec for key, spec in env.observation_spec_unbatched.items(True, True)}
        specs = {key: spec for key, spec in specs.items() if is_observation(key)}
        specs[ACTION] = action = env.action_spec_unbatched
        schema = {key: Field.of(torch.zeros(0, *spec.shape, dtype=spec.dtype).numpy()) for key, spec in specs.items()}
        if type(action) is Categorical and not action.shape:
            return cls(schema, choices=action.space.n)
        return cls(schema, (action.low.tolist(), action.high.tolist()) if isinstance(action, Bounded) else None)

    @classmethod
    def of_dataset(cls, dataset: ExperienceReplay) -> "Spaces":
        """As its batches have them, after any transform."""
        example = {as_key(key): value for key, value in dataset.view(seed=0)[:1].cpu().items(True, True)}
        schema = {key: Field.of(value.numpy()) for key, value in example.items() if _concerns_an_agent(key)}
        if schema.get(ACTION) != Field((), np.dtype(np.int64)):
            return cls(schema)
        low, high = (int(dataset.statistics([ACTION])["action", end]) for end in ("min", "max"))
        if low < 0:
            raise DatasetError(
                f"The actions are whole numbers from {low} to {high}, but choices are numbered from 0. "
                f"Add {-low} to them, or store them as floats if they are amounts."
            )
        return cls(schema, choices=high + 1)

    @property
    def action(self) -> Field:
        return self.schema[ACTION]

    @property
    def observations(self) -> Schema:
        return {key: field for key, field in sorted(self.schema.items()) if key != ACTION}

    def check_fits(self, other: "Spaces", names: tuple[str, str], advice: str) -> None:
        difference = first_difference(self.schema, other.schema, names)
        if not difference and self.choices and other.choices and self.choices > other.choices:
            difference = f"'action' has {self.choices} choices in {names[0]} but {other.choices} in {names[1]}"
        if difference:
            raise SchemaError(f"{names[0].capitalize()} does not fit {names[1]}: {difference}. {advice}")

    def check_episode(self, episode: TensorDictBase) -> None:
        """A buffer takes its schema from its first episode, so that one must be right too."""
        columns = to_columns(episode, BOOKKEEPING)
        for key in [REWARD, SUCCESS, INTERVENTION, *(("next", *key) for key in self.observations)]:
            if key not in columns:
                raise SchemaError(f"'{key_name(key)}' is missing.")
        found = {key: Field.of(column) for key, column in columns.items() if _concerns_an_agent(key)}
        if difference := first_difference(found, self.schema, ("the episode", "the agent")):
            raise SchemaError(f"{difference}.")

    def to_json(self) -> dict[str, Any]:
        return {"schema": schema_to_json(self.schema), "bounds": self.bounds, "choices": self.choices}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Spaces":
        return cls(schema_from_json(record["schema"]), record["bounds"] and tuple(record["bounds"]), record["choices"])


def _concerns_an_agent(key: Key) -> bool:
    return key == ACTION or (is_observation(key) and key[:2] != FEATURES)


def transformed_keys(replay: ExperienceReplay) -> set[Key]:
    """The keys that a buffer's transforms write. Statistics and features of what is stored do not apply to them."""
    return {as_key(key) for transform in replay.transform for key in transform.out_keys or ()}
