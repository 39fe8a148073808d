"""The settings of the link between an actor and its learner."""

import dataclasses
import os
from typing import Annotated

from lerobot_rl.errors import ConfigError, LinkError, check_count, check_number, suggestion
from lerobot_rl.host import is_loopback

_WARM_UPS = ("random", "operator")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinkOptions:
    host: Annotated[str, "where the learner listens, and the actor connects; any but loopback needs a token"] = (
        "127.0.0.1"
    )
    port: int = 50051
    token: Annotated[str | None, "by default $LEROBOT_RL_TOKEN, which other users cannot see; it is never saved"] = (
        dataclasses.field(default=None, repr=False)
    )
    certificate: Annotated[str | None, "for TLS: the learner's PEM file; for an actor, that or its authority's"] = None
    key: Annotated[str | None, "the learner's private key"] = None
    publish_every: Annotated[float, "seconds between snapshots of the weights"] = 2.0
    max_mb: Annotated[float, "of one episode or snapshot"] = 1024.0
    spool_mb: Annotated[float, "of episodes that wait on an actor's disk; then it stops"] = 4096.0
    warmup: Annotated[str, "random or operator: what an actor does during warmup_steps"] = "random"

    def __post_init__(self) -> None:
        if check_count("link.port", self.port, least=0) > 65535:
            raise ConfigError(f"link.port must be at most 65535, not {self.port}.")
        for name in ("publish_every", "max_mb", "spool_mb"):
            check_number(f"link.{name}", getattr(self, name), above=0)
        if self.warmup not in _WARM_UPS:
            raise ConfigError(f"There is no warm-up '{self.warmup}'. {suggestion(str(self.warmup), _WARM_UPS)}")

    def check_guarded(self) -> None:
        if not self.secret and not self.is_loopback:
            raise ConfigError(f"Others can reach {self.host}, so both ends need the same secret in $LEROBOT_RL_TOKEN.")

    def check_private(self, *, insecure: bool) -> None:
        self.check_guarded()
        if not (self.is_loopback or self.certificate or insecure):
            raise ConfigError(
                f"Over {self.host} the token and the data would travel in the clear. Use TLS: link.certificate= at "
                f"both ends and link.key= at the learner; or stay on 127.0.0.1, and tunnel with `ssh -L {self.port}:"
                f"127.0.0.1:{self.port} LEARNER`. On a network that you trust, pass insecure=true."
            )

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def address(self) -> str:
        host = "127.0.0.1" if self.host == "localhost" else self.host  # no resolver has a say in it
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    @property
    def secret(self) -> bytes:
        return (self.token or os.environ.get("LEROBOT_RL_TOKEN", "")).strip().encode()

    def check_size(self, size: int, what: str) -> None:
        if size > self.max_mb * 1e6:
            raise LinkError(f"{what} of {size / 1e6:,.1f} MB is over link.max_mb, which is {self.max_mb:g}.")
