"""Episodes and weights as safetensors bytes, for other processes. Decoding them never runs code."""

import json

import numpy as np
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from tensordict import TensorDict, TensorDictBase

from lerobot_rl.episode import ACTION, is_observation, rows_differ
from lerobot_rl.errors import SchemaError
from lerobot_rl.replay.checks import BOOKKEEPING
from lerobot_rl.upstream import to_columns

_MALFORMED = (safetensors.SafetensorError, AttributeError, KeyError, RuntimeError, TypeError, ValueError)
_MAX_KEY_DEPTH = 8


def encode_episode(episode: TensorDictBase) -> bytes:
    """Each tensor is named by its key, in JSON. An observation that leads on from step to step has T + 1 rows."""
    columns = to_columns(episode, BOOKKEEPING)
    for key in [key for key in columns if is_observation(key) and ("next", *key) in columns]:
        if not rows_differ(columns[key][1:], columns["next", *key][:-1]).any():
            columns[key] = np.concatenate([columns[key], columns.pop(("next", *key))[-1:]])
    return safetensors.numpy.save({json.dumps(key): np.ascontiguousarray(column) for key, column in columns.items()})


def decode_episode(payload: bytes) -> TensorDict:
    """Raises `SchemaError` for bytes that are no episode. Whether it suits a buffer is for the writer to say."""
    try:
        columns = {tuple(json.loads(name)): torch.from_numpy(c) for name, c in safetensors.numpy.load(payload).items()}
        length = len(columns[ACTION])
        if not length or not all(0 < len(key) <= _MAX_KEY_DEPTH for key in columns):
            raise ValueError(f"it has no steps, or keys more than {_MAX_KEY_DEPTH} deep")
        for key, column in list(columns.items()):
            if is_observation(key) and ("next", *key) not in columns:
                columns[key], columns["next", *key] = column[:-1], column[1:]
        return TensorDict(columns, [length])
    except _MALFORMED as error:
        raise SchemaError(f"These bytes are not an episode: {error!r:.200}") from error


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
