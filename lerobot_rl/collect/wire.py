"""Episodes and weights as safetensors bytes, for other processes. Decoding them never runs code."""

import collections
import json
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from tensordict import TensorDict, TensorDictBase

from lerobot_rl.errors import SchemaError, VideoError
from lerobot_rl.media import jpeg
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import ACTION, BOOKKEEPING, EpisodeOrigin, Field, Key, is_observation, rows_differ
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata, split_metadata
from lerobot_rl.upstream import to_columns

_MALFORMED = (safetensors.SafetensorError, AttributeError, KeyError, RuntimeError, TypeError, ValueError, VideoError)
_MAX_KEY_DEPTH = 8
_METADATA, _DATA_SPEC = json.dumps({"given": 1}), json.dumps({"meaning": 1})


class EpisodePayload(NamedTuple):
    """An episode on its way to a buffer. Frames that are encoded travel beside its tensors, and stay encoded."""

    steps: TensorDictBase
    frames: dict[Key, EncodedFrames] = {}  # noqa: RUF012 (never changed)
    metadata: EpisodeMetadata = NO_METADATA
    data_spec: DataSpec | None = None  # from a Ray worker, for a receiver that has no env of its own

    def columns(self) -> dict[Key, Any]:
        return to_columns(self.steps, BOOKKEEPING) | self.frames | self.metadata.columns(len(self.steps))

    def write_to(self, replay: ExperienceReplay, origin: EpisodeOrigin | None) -> bool:
        """Durably. Returns False if the buffer knew the origin."""
        if self.frames:
            return bool(len(replay.write_columns(self.columns(), origin)))
        return bool(
            len(replay.extend(self.steps, origin=origin, task=self.metadata.task, per_episode=self.metadata.values))
        )


def encode_episode(episode: TensorDictBase, frames: str | None = None, data_spec: DataSpec | None = None) -> bytes:
    """With `frames="jpeg"`, large images are encoded as a buffer with that setting would."""
    columns: dict[Key, Any] = to_columns(episode, BOOKKEEPING)
    large = [key for key, c in columns.items() if frames == "jpeg" and Field.of(c).is_image and jpeg.suits(c.shape[1:])]
    columns = _joined(columns)
    encoded = {key: EncodedFrames.of_pixels(columns[key]) for key in large if key in columns}
    return encode_columns(columns | encoded, data_spec)


def encode_columns(columns: dict[Key, Any], data_spec: DataSpec | None = None) -> bytes:
    """Each tensor is named by its key, in JSON. Encoded frames are several arrays, each named `{"frames", "array"}`.

    The task and per-episode values, if there are any, are JSON in an array of bytes. So is the data spec.
    """
    columns, metadata = split_metadata(columns)
    arrays = {
        name: np.frombuffer(json.dumps(record.to_json()).encode(), np.uint8)
        for name, record in ((_METADATA, metadata), (_DATA_SPEC, data_spec))
        if record
    }
    for key, column in _joined(columns).items():
        if isinstance(column, EncodedFrames):
            arrays |= {json.dumps({"frames": key, "array": name}): part for name, part in column.to_arrays().items()}
        else:
            arrays[json.dumps(key)] = column
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def decode_episode(payload: bytes) -> EpisodePayload:
    """Raises `SchemaError` for bytes that are no episode. Whether it suits a buffer is for the writer to say."""
    try:
        columns: dict[Key, Any] = {}
        encoded: dict[Key, dict[str, np.ndarray]] = collections.defaultdict(dict)
        arrays = safetensors.numpy.load(payload)
        metadata = (
            EpisodeMetadata.from_json(json.loads(arrays.pop(_METADATA).tobytes()))
            if _METADATA in arrays
            else NO_METADATA
        )
        data_spec = DataSpec.from_json(json.loads(arrays.pop(_DATA_SPEC).tobytes())) if _DATA_SPEC in arrays else None
        for text, array in arrays.items():
            if isinstance(name := json.loads(text), dict):
                encoded[tuple(name["frames"])][name["array"]] = array
            else:
                columns[tuple(name)] = torch.from_numpy(array)
        columns |= {key: EncodedFrames.from_arrays(parts) for key, parts in encoded.items()}
        length = len(columns[ACTION])
        if not length or not all(0 < len(key) <= _MAX_KEY_DEPTH for key in columns):
            raise ValueError(f"it has no steps, or keys more than {_MAX_KEY_DEPTH} deep")
        for key, column in list(columns.items()):
            if is_observation(key) and ("next", *key) not in columns:
                columns[key], columns["next", *key] = column[:-1], column[1:]
        frames = {key: columns.pop(key) for key in list(columns) if isinstance(columns[key], EncodedFrames)}
        if not all(len(each) == length and all(isinstance(part, str) for part in key) for key, each in frames.items()):
            raise ValueError("its frames are not one for each step")
        return EpisodePayload(TensorDict(columns, [length]), frames, metadata, data_spec)
    except _MALFORMED as error:
        raise SchemaError(f"These bytes are not an episode: {error!r:.200}") from error


def _joined(columns: dict[Key, Any]) -> dict[Key, Any]:
    """An observation that leads on from step to step gets T + 1 rows, in place of its counterpart under `next`."""
    columns = dict(columns)
    for key in [key for key in columns if is_observation(key) and ("next", *key) in columns]:
        if not rows_differ(columns[key][1:], columns["next", *key][:-1]).any():
            join = EncodedFrames.concatenate if isinstance(columns[key], EncodedFrames) else np.concatenate
            columns[key] = join([columns[key], columns.pop(("next", *key))[-1:]])
    return columns


def encode_weights(policy: torch.nn.Module) -> bytes:
    """A copy, which later updates do not change."""
    return safetensors.torch.save(
        {name: value.cpu().contiguous().clone() for name, value in weights_of(policy).items()}
    )


def load_weights(policy: torch.nn.Module, payload: bytes) -> None:
    """All of them or, with a `SchemaError`, none."""
    try:
        weights = safetensors.torch.load(payload)
    except _MALFORMED as error:
        raise SchemaError(f"These bytes are not a policy's weights: {error!r:.200}") from error
    own = weights_of(policy)
    for name in sorted(own.keys() | weights.keys()):
        if name not in own or name not in weights or own[name].shape != weights[name].shape:
            raise SchemaError(f"The weights that were sent do not fit the policy, first at '{name}'.")
        if not weights[name].isfinite().all():
            raise SchemaError(f"The weights that were sent are not finite in '{name}'.")
    policy.load_state_dict(policy.state_dict() | weights)


def weights_of(policy: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: value for name, value in policy.state_dict().items() if isinstance(value, torch.Tensor)}
