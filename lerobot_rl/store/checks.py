"""What the writer demands of steps before it changes anything."""

from typing import Any

import numpy as np

from lerobot_rl.errors import SchemaError
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.spec.episode import (
    ACTION,
    DONE,
    ENVIRONMENT_STATE,
    FLAGS,
    INDEX_COLUMNS,
    INTERVENTION,
    REWARD,
    STATE,
    SUCCESS,
    TASK_INDEX,
    TERMINATED,
    TRUNCATED,
    Columns,
    Field,
    Schema,
    first_difference,
    first_non_finite,
    is_next_observation,
    is_observation,
    key_name,
)
from lerobot_rl.spec.observations import Named, named_as

_FEW_BYTES = 1 << 16
_FLAG = Field((1,), np.dtype(bool))
_INDEX = Field((), np.dtype(np.int64))
FIXED = {REWARD: Field((1,), np.dtype(np.float32)), **dict.fromkeys(FLAGS, _FLAG)}


def complete_flags(columns: Columns) -> None:
    """Add the flags that are missing. As in TorchRL, a `done` that is not marked as truncated is terminal."""
    for key in FIXED:
        if key in columns and columns[key].ndim == 1:
            columns[key] = columns[key][:, None]
    if not (DONE in columns or TERMINATED in columns or TRUNCATED in columns):
        raise SchemaError(f"'{key_name(DONE)}' is missing, so nothing says where an episode ends.")
    never = np.zeros((len(next(iter(columns.values()))), 1), bool)
    columns.setdefault(SUCCESS, never)
    columns.setdefault(INTERVENTION, never)
    if DONE in columns and TERMINATED in columns and TRUNCATED in columns:
        return
    _check_fixed({key: Field.of(columns[key]) for key in FLAGS if key in columns})
    done = columns.setdefault(DONE, columns.get(TERMINATED, never) | columns.get(TRUNCATED, never))
    terminated = columns.setdefault(TERMINATED, done & ~columns.get(TRUNCATED, never))
    columns.setdefault(TRUNCATED, done & ~terminated)


def infer_schema(columns: Columns) -> Schema:
    """The schema that a buffer's first steps give it."""
    schema = {key: Field.of(column) for key, column in columns.items() if not is_next_observation(key)}
    observations = {key: field for key, field in schema.items() if is_observation(key)}
    if not observations or ACTION not in schema:
        raise SchemaError(f"'{'action' if observations else 'observation'}' is missing.")
    _check_fixed(schema)
    for key, field in schema.items():
        if not field.nbytes:
            raise SchemaError(f"'{key_name(key)}' is {field}, which holds no value.")
        if key in (STATE, ENVIRONMENT_STATE) and (field.dtype != np.float32 or len(field.shape) != 1):
            raise SchemaError(f"'{key_name(key)}' is {field} but must be float32 [D].")
        looks_like_image = len(field.shape) == 3 and 3 in (field.shape[0], field.shape[2])
        is_camera = looks_like_image and (field.dtype == np.uint8 or named_as(key[1:]) is Named.PICTURE)
        if key[0] == "observation" and len(key) > 1 and is_camera and not field.is_image:
            raise SchemaError(f"'{key_name(key)}' is {field} but images must be uint8 [3, H, W].")
    return schema | dict.fromkeys(INDEX_COLUMNS, _INDEX)


class StepCheck:
    """Completes the flags of columns, and refuses those that do not fit a schema, naming the key."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.observations = {key: ("next", *key) for key in schema if is_observation(key)}
        self._expected = {key: field for key, field in schema.items() if key not in INDEX_COLUMNS}
        self._expected |= {next_key: schema[key] for key, next_key in self.observations.items()}
        self._floats = [key for key, field in self._expected.items() if field.dtype.kind == "f"]
        self._few_steps = _FEW_BYTES // max(sum(self._expected[key].nbytes for key in self._floats), 1)
        self._has_task_index = self._expected.get(TASK_INDEX) == _INDEX
        self._last_found: object = None  # in steps that fitted; comparing with that is quicker than with the schema

    def __call__(self, columns: Columns) -> np.ndarray | None:
        """Returns which steps cannot be stored for want of a next observation, if there are any."""
        complete_flags(columns)
        if self._has_task_index:  # as in a buffer that was first filled with another's batch
            columns.setdefault(TASK_INDEX, np.full(len(columns[DONE]), -1))
        found = [(key, column.shape[1:], column.dtype) for key, column in columns.items()]
        if found != self._last_found:
            fields = {key: Field.of(column) for key, column in columns.items()}
            if fields != self._expected:
                raise SchemaError(f"{first_difference(fields, self._expected, ('these steps', 'the buffer'))}.")
            self._last_found = found
        ended = columns[TERMINATED] | columns[TRUNCATED]
        if ended.tobytes() != columns[DONE].tobytes():
            step = int(np.argmax(ended != columns[DONE]))
            raise SchemaError(f"'{key_name(DONE)}' must equal terminated or truncated, but differs at step {step}.")
        if self._all_finite(columns):
            return None

        is_lost = self._replace_lost_observations(columns)
        for key in self._floats:
            row = first_non_finite(columns[key])
            if row is not None:
                raise SchemaError(f"'{key_name(key)}' is not finite at step {row}.")
        return is_lost & ~columns[TERMINATED][:, 0]

    def _all_finite(self, columns: Columns) -> bool:
        floats = [columns[key] for key in self._floats]
        if floats and len(floats[0]) <= self._few_steps:  # then one pass over them all is quicker than a pass over each
            return b"\0" not in np.isfinite(np.concatenate(floats, axis=None)).tobytes()
        return all(first_non_finite(values) is None for values in floats)

    def _replace_lost_observations(self, columns: Columns) -> np.ndarray:
        """An env that resets itself gives NaN after an end. Those steps get their own observations, and are returned.

        Nothing bootstraps from what follows a terminal step. After a truncation it would, so that step must be dropped.
        """
        count = len(columns[DONE])
        is_lost = np.zeros(count, bool)
        for next_key in self.observations.values():
            if next_key in self._floats:
                is_lost |= np.isnan(columns[next_key]).reshape(count, -1).any(axis=1)
        is_lost &= columns[DONE][:, 0]
        for key, next_key in self.observations.items():
            sides: list[Any] = [columns[next_key], columns[key]]
            if all(isinstance(side, EncodedFrames) for side in sides):
                columns[next_key] = EncodedFrames.concatenate(sides)[np.arange(count) + count * is_lost]
            else:
                columns[next_key] = np.array(sides[0])
                columns[next_key][is_lost] = sides[1][is_lost]
        return is_lost


def _check_fixed(schema: Schema) -> None:
    for key, field in FIXED.items():
        if schema.get(key, field) != field:
            raise SchemaError(f"'{key_name(key)}' is {schema[key]} but must be {field}.")
