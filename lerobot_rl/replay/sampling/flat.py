"""Steps with TorchRL's bare "observation", for losses that cannot read nested keys."""

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase

from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.episode import Key, Schema, as_key, is_observation, key_name

OBSERVATION = "observation"


def flat_steps(steps: TensorDictBase, ranks: Mapping[Key, int]) -> TensorDictBase:
    """A copy whose vectors and numbers are joined as "observation", in the order of their names.

    Anything else that was under that key, such as a camera, is beside it under its own name; but a lone one is the
    "observation". `ranks` has the dimensions of each stored observation, which tells those from any of offsets.
    """
    nested = steps.get(OBSERVATION, None)
    if not isinstance(nested, TensorDictBase):
        return steps
    flat = steps.exclude(OBSERVATION)
    if "next" in flat.keys():  # noqa: SIM118 (a TensorDict iterates over its steps)
        flat.set("next", flat_steps(steps["next"], ranks))
    leaves = {(OBSERVATION, *as_key(key)): values for key, values in nested.items(True, True)}
    stored = sorted(key for key in leaves if key in ranks)
    joined = [key for key in stored if ranks[key] <= 1]
    if joined:
        flat.set(OBSERVATION, _join({key: leaves.pop(key) for key in joined}, ranks))
    elif len(stored) == 1:
        flat.set(OBSERVATION, leaves.pop(stored[0]))
    for key, values in leaves.items():
        name = _name_beside(key)
        if name in flat.keys():  # noqa: SIM118
            raise ConfigError(f"flat=True would put '{key_name(key)}' in the place of '{name}'. Leave it out.")
        flat.set(name, values)
    return flat


def is_flat_observation(key: Key, schema: Schema) -> bool:
    """Whether `flat_steps` may put an observation under this key."""
    names = {OBSERVATION, *(_name_beside(stored) for stored in schema if is_observation(stored))}
    return key[:-1] in ((), ("next",)) and key[-1] in names


def _name_beside(key: Key) -> str:
    return "_".join(key[1:])


def _join(parts: dict[Key, torch.Tensor], ranks: Mapping[Key, int]) -> torch.Tensor:
    vectors = [values if ranks[key] else values[..., None] for key, values in parts.items()]
    if len({vector.shape[:-1] for vector in vectors}) > 1:
        raise ConfigError(f"flat=True joins {list(map(key_name, parts))}, so they need the same number of offsets.")
    return torch.cat([vector.float() for vector in vectors], -1)
