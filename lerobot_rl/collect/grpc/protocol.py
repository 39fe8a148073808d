"""What both ends of the link share: the handshake, and messages in chunks."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import xxhash

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.make import place_of
from lerobot_rl.agents.policy import frozen_backbone
from lerobot_rl.agents.registry import AGENTS
from lerobot_rl.agents.tasks import known_tasks
from lerobot_rl.collect.grpc import link_pb2 as messages
from lerobot_rl.collect.wire import weights_of
from lerobot_rl.durable import disk_errors
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import key_name

VERSION = "2"
VERSION_KEY, TOKEN_KEY = "lerobot-rl-protocol", "lerobot-rl-token-bin"

# A peer that has vanished without closing its connection is noticed within 25 seconds.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
]
KEEPALIVE += [("grpc.keepalive_permit_without_calls", 1), ("grpc.http2.max_pings_without_data", 0)]

_DATA_SPEC = "meaning"
_CHUNK = 1 << 20  # gRPC refuses messages over 4 MB


def read_pem(path: str) -> bytes:
    with disk_errors(f"read {path}"):
        content = Path(path).expanduser().read_bytes()
    if b"-----BEGIN" not in content:
        raise ConfigError(f"{path} is not a PEM file.")
    return content


def describe(agent: Agent) -> dict[str, str]:
    """What an actor and its learner must agree on, the most telling first."""
    data_spec = agent.spaces.data_spec
    description = {
        _DATA_SPEC: json.dumps((data_spec.uncalibrated() if data_spec.any_calibration else data_spec).to_json())
    }
    description |= {key_name(key): str(field) for key, field in sorted(agent.spaces.unframed.schema.items())}
    if crop_resize := agent.spaces.crop_resize:
        description["the frames' size and crop"] = json.dumps(dataclasses.asdict(crop_resize), sort_keys=True)
    if tasks := known_tasks(agent.policy):
        description["the list of tasks"] = json.dumps(tasks)
    frozen = frozen_backbone(agent.policy)
    name = _kind_of(agent)
    description |= {"the agent": name, "the frozen backbone": frozen.digest if frozen else "none"}
    return description | {f"the policy's {name}": str(list(w.shape)) for name, w in weights_of(agent.policy).items()}


def first_disagreement(learner: Mapping[str, str], actor: Mapping[str, str]) -> str | None:
    """Data specs need only not conflict: a learner knows its data, and an actor its arm."""
    try:
        theirs, ours = (DataSpec.from_json(json.loads(end[_DATA_SPEC])) for end in (actor, learner))
    except (AttributeError, KeyError, RecursionError, SchemaError, ValueError):
        return "the actor's description of its env cannot be read"
    if conflict := theirs.conflict(ours, ("the actor", "the learner")) or ours.recalibration(theirs):
        return f"{conflict:.1000}"
    for name in [*learner, *sorted(actor)]:
        here, there = learner.get(name, "missing"), actor.get(name, "missing")
        if here != there and name != _DATA_SPEC:
            return f"{name:.200} is {there:.200} on the actor but {here} on the learner"
    return None


def envelope_of(payload: bytes) -> messages.Envelope:
    return messages.Envelope(size=len(payload), checksum=xxhash.xxh3_64_intdigest(payload))


def chunks_of(payload: bytes) -> Iterator[bytes]:
    return (payload[start : start + _CHUNK] for start in range(0, len(payload), _CHUNK))


def join_chunks(envelope: messages.Envelope, chunks: Iterable[bytes]) -> bytes | None:
    """None unless they are what the envelope says. Memory is taken as chunks arrive, not as it claims."""
    parts, size = [], 0
    for chunk in chunks:
        if not chunk or (size := size + len(chunk)) > envelope.size:
            return None
        parts.append(chunk)
    return payload if envelope_of(payload := b"".join(parts)) == envelope else None


def _kind_of(agent: Agent) -> str:
    """The same however each end named it. One of ours goes by its registered name."""
    place = place_of(type(agent))
    return next((name for name, entry in AGENTS.items() if entry.build == place), type(agent).__name__)
