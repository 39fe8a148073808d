"""The options that say how a buffer samples."""

import logging
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from tensordict import TensorDictBase
from torchrl.data import replay_buffers as stock
from torchrl.envs import Transform

from lerobot_rl.errors import ConfigError, check_count, suggestion
from lerobot_rl.replay.gather import Reach

log = logging.getLogger(__name__)


class SampleOptions(TypedDict, total=False):
    """How a buffer samples. None of it is stored in the folder. docs/replay.md describes each option."""

    batch_size: int | None
    sampler: stock.Sampler | None
    seed: int | None
    n_step: int
    gamma: float
    frame_stack: int | None
    action_chunk: int | None
    transform: Transform | Callable[[TensorDictBase], TensorDictBase] | None
    collate_fn: Callable[[TensorDictBase], Any] | None
    prefetch: int | None
    pin_memory: bool
    device: torch.device | str | None


def check_options(options: SampleOptions) -> None:
    """Refuse impossible options before anything is created or converted."""
    for name in options.keys() - SampleOptions.__annotations__.keys():
        raise ConfigError(f"There is no option '{name}'. {suggestion(name, SampleOptions.__annotations__)}")
    reach_of(options)
    if options.get("batch_size") is not None or options.get("prefetch"):
        check_count("batch_size", options.get("batch_size"))
    if options.get("prefetch"):
        check_count("prefetch", options["prefetch"])
    if not isinstance(options.get("sampler"), stock.Sampler | None):
        raise ConfigError(f"sampler must be a Sampler object, not {options['sampler']!r}.")
    if isinstance(options.get("sampler"), stock.PrioritizedSampler):
        raise ConfigError("Use lerobot_rl.PrioritizedSampler: TorchRL's cannot follow evictions or staged steps.")
    if options.get("pin_memory") and not torch.cuda.is_available():
        log.warning("pin_memory has no effect without a CUDA device.")


def reach_of(options: SampleOptions) -> Reach:
    given: dict[str, Any] = {name: value for name, value in options.items() if name in Reach.__annotations__}
    return Reach(**given)
