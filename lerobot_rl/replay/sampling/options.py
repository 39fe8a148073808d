"""The options that say how a buffer samples."""

import logging
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from tensordict import TensorDictBase
from torchrl.data import replay_buffers as stock
from torchrl.envs import Transform

from lerobot_rl.errors import ConfigError, check_count, check_known
from lerobot_rl.replay.sampling.gather import GatherOptions
from lerobot_rl.replay.sampling.transforms import check_seed, check_transform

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
    check_known(options, SampleOptions.__annotations__)
    gathering = gather_options(options)
    if options.get("seed") is not None:
        check_seed(options["seed"])
    if options.get("transform") is not None:
        check_transform(options["transform"], gathering.n_step)
    if options.get("collate_fn") is not None and not callable(options["collate_fn"]):
        raise ConfigError(f"collate_fn must be a function, not {options['collate_fn']!r}.")
    if options.get("device") is not None:
        check_device(options["device"])
    drops_last = getattr(options.get("sampler"), "drop_last", False)
    if options.get("batch_size") is not None or options.get("prefetch") or drops_last:
        check_count("batch_size", options.get("batch_size"))
    if options.get("prefetch"):
        check_count("prefetch", options["prefetch"])
    if not isinstance(options.get("sampler"), stock.Sampler | None):
        raise ConfigError(f"sampler must be a Sampler object, not {options['sampler']!r}.")
    if isinstance(options.get("sampler"), stock.PrioritizedSampler):
        raise ConfigError("Use lerobot_rl.PrioritizedSampler: TorchRL's cannot follow evictions or staged steps.")
    if options.get("pin_memory") and not torch.cuda.is_available():
        log.warning("pin_memory has no effect without a CUDA device.")


def gather_options(options: SampleOptions) -> GatherOptions:
    given: dict[str, Any] = {name: value for name, value in options.items() if name in GatherOptions.__annotations__}
    return GatherOptions(**given)


def check_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # each backend fails in its own way
        reason = str(error).partition("\n")[0][:120]
        raise ConfigError(f"The device {device!r} cannot be used ({reason}). Try device=cpu.") from error
