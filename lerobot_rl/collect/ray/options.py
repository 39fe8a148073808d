"""How many workers there are, where, and what each needs."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Annotated

from lerobot_rl.errors import ConfigError, check_count, check_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    workers: int = 2
    address: Annotated[str | None, "HOST:PORT or auto joins a cluster; by default one starts, on this machine"] = None
    cpus: Annotated[float, "for each worker; a fraction suits an env that mostly waits"] = 1.0
    gpus: Annotated[float, "with any, a worker's policy runs on CUDA"] = 0.0
    ahead: Annotated[int | None, "episodes under way, which bounds their staleness; by default 2 a worker"] = None
    episode_timeout: Annotated[float, "seconds after which a worker counts as hung, and is replaced"] = 300.0

    def __post_init__(self) -> None:
        check_count("workers", self.workers)
        check_number("cpus", self.cpus, least=0.001)
        check_number("gpus", self.gpus, least=0)
        check_number("episode_timeout", self.episode_timeout, above=0)
        for name, amount in self.needs.items():
            if amount > 1 and amount % 1:
                raise ConfigError(f"Ray gives a worker part of one {name}, or a whole number of them, not {amount}.")
        if self.ahead is not None:
            check_count("ahead", self.ahead, least=self.workers)
        if not isinstance(self.address, str | None):
            raise ConfigError(f"address must be HOST:PORT or auto, not {self.address!r}.")

    @property
    def window(self) -> int:
        """How many episodes may have been asked for and not yet taken. The spare ones even out their lengths."""
        return self.ahead or 2 * self.workers

    @property
    def needs(self) -> dict[str, float]:
        return {name: amount for name, amount in (("CPU", self.cpus), ("GPU", self.gpus)) if amount}

    def check_fit(self, nodes: Iterable[Mapping[str, float]]) -> None:
        """Ray would wait for ever for what the nodes do not have. A worker cannot straddle two of them."""
        nodes = list(nodes)
        room = sum(min(math.floor(node.get(name, 0) / n + 1e-6) for name, n in self.needs.items()) for node in nodes)
        if room < self.workers:
            has = {name: sum(node.get(name, 0) for node in nodes) for name in self.needs}
            raise ConfigError(
                f"workers={self.workers} with {describe(self.needs)} each do not fit: Ray has {describe(has)} on "
                f"{len(nodes)} {'node' if len(nodes) == 1 else 'nodes'}, which is room for {room}. "
                "Lower workers, cpus or gpus, or give the address of a larger cluster."
            )


def describe(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
