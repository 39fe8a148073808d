"""What both ends of the link share: its settings, the handshake, and messages in chunks."""

import dataclasses
import ipaddress
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import xxhash

from lerobot_rl.agents.base import Agent
from lerobot_rl.collect.link import link_pb2 as messages
from lerobot_rl.collect.wire import weights_of
from lerobot_rl.durable import disk_errors
from lerobot_rl.episode import key_name
from lerobot_rl.errors import ConfigError, LinkError, check_count, check_number, suggestion

VERSION = "1"
VERSION_KEY, TOKEN_KEY = "lerobot-rl-protocol", "lerobot-rl-token-bin"

# A peer that has vanished without closing its connection is noticed within 25 seconds.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
]
KEEPALIVE += [("grpc.keepalive_permit_without_calls", 1), ("grpc.http2.max_pings_without_data", 0)]

_CHUNK = 1 << 20  # gRPC refuses messages over 4 MB
_WARM_UPS = ("random", "operator")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Link:
    """configs/link.yaml describes each setting."""

    host: str = "127.0.0.1"
    port: int = 50051
    token: str | None = dataclasses.field(default=None, repr=False)
    certificate: str | None = None
    key: str | None = None
    publish_every: float = 2.0
    max_mb: float = 1024.0
    spool_mb: float = 4096.0
    warmup: str = "random"

    def __post_init__(self) -> None:
        if check_count("link.port", self.port, least=0) > 65535:
            raise ConfigError(f"link.port must be at most 65535, not {self.port}.")
        for name in ("publish_every", "max_mb", "spool_mb"):
            check_number(f"link.{name}", getattr(self, name), above=0)
        if self.warmup not in _WARM_UPS:
            raise ConfigError(f"There is no warm-up '{self.warmup}'. {suggestion(str(self.warmup), _WARM_UPS)}")
        if not self.token and not self.is_loopback:
            raise ConfigError(f"Others can reach {self.host}, so both ends need the same secret in $LEROBOT_RL_TOKEN.")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def address(self) -> str:
        host = "127.0.0.1" if self.host == "localhost" else self.host  # no resolver has a say in it
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    @property
    def secret(self) -> bytes:
        return (self.token or "").strip().encode()

    def check_size(self, size: int, what: str) -> None:
        if size > self.max_mb * 1e6:
            raise LinkError(f"{what} of {size / 1e6:,.1f} MB is over link.max_mb, which is {self.max_mb:g}.")


def read_pem(path: str) -> bytes:
    with disk_errors(f"read {path}"):
        content = Path(path).expanduser().read_bytes()
    if b"-----BEGIN" not in content:
        raise ConfigError(f"{path} is not a PEM file.")
    return content


def describe(name: str, agent: Agent) -> dict[str, str]:
    """What an actor and its learner must agree on, the most telling first."""
    description = {key_name(key): str(field) for key, field in sorted(agent.spaces.schema.items())}
    frozen = agent.policy.module.perception.frozen
    description |= {"the agent": name, "the frozen backbone": frozen.digest if frozen else "none"}
    return description | {f"the policy's {name}": str(list(w.shape)) for name, w in weights_of(agent.policy).items()}


def first_disagreement(learner: Mapping[str, str], actor: Mapping[str, str]) -> str | None:
    for name in [*learner, *sorted(actor)]:
        here, there = learner.get(name, "missing"), actor.get(name, "missing")
        if here != there:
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
