"""The options that say how a buffer samples."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch
from tensordict import TensorDictBase
from torchrl.data import replay_buffers as stock
from torchrl.envs import Transform

from lerobot_rl.errors import ConfigError, check_count, check_flag, check_known
from lerobot_rl.replay.sampling.batch_reader import GatherOptions
from lerobot_rl.replay.sampling.hindsight import Hindsight
from lerobot_rl.replay.sampling.transforms import check_seed, check_transform
from lerobot_rl.replay.sampling.weighted import check_takes_weights
from lerobot_rl.spec.metadata import Task

log = logging.getLogger(__name__)


class SampleOptions(TypedDict, total=False):
    """How a buffer samples. None of it is stored in the folder. `ExperienceReplay` describes each option."""

    batch_size: int | None
    sampler: stock.Sampler | None
    seed: int | None
    n_step: int
    gamma: float
    frame_stack: int | None
    action_chunk: int | None
    offsets: Mapping[Any, Collection[int]] | None
    delta_timestamps: Mapping[Any, Collection[float]] | None
    returns_to_go: bool | Literal["continued"]
    unfinished: bool
    weights: Any
    hindsight: Hindsight | None
    task_order: Sequence[Task] | None
    exclude: Collection[Any] | None
    flat: bool
    sample_unit: stock.SampleUnit | None
    transform: Transform | Callable[[TensorDictBase], TensorDictBase] | None
    collate_fn: Callable[[TensorDictBase], Any] | None
    prefetch: int | None
    pin_memory: bool
    device: torch.device | str | None


def check_options(options: SampleOptions) -> None:
    """Refuse impossible options before anything is created or converted."""
    check_known(options, SampleOptions.__annotations__)
    gathering = gather_options(options)
    check_flag("unfinished", options.get("unfinished", False))
    if check_flag("flat", options.get("flat", False)) and options.get("collate_fn") is not None:
        raise ConfigError("A collate_fn lays out the batch itself, so it cannot be had with flat=True.")
    _check_sample_unit(options.get("sample_unit"))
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
    if options.get("weights") is not None:
        if options.get("unfinished"):
            raise ConfigError("Episodes under way have no weights, so weights= needs unfinished=False.")
        check_takes_weights(options.get("sampler"))
    if options.get("pin_memory") and not torch.cuda.is_available():
        log.warning("pin_memory has no effect without a CUDA device.")


def gather_options(options: SampleOptions) -> GatherOptions:
    given: dict[str, Any] = {name: value for name, value in options.items() if name in GatherOptions.__annotations__}
    return GatherOptions(**given)


def _check_sample_unit(unit: object) -> None:
    """TorchRL's units find episodes by reading every step's flag. Each has an equivalent here that need not."""
    if isinstance(unit, stock.Transition | None):
        return
    advice = "Use a sampler, offsets or hindsight."
    if isinstance(unit, stock.SubgoalTriplet):
        advice = "For goals from later in an episode, use hindsight=lerobot_rl.Hindsight(reward)."
    elif isinstance(unit, stock.Sequence) and unit.dilation > 1:
        steps = range(-unit.burn_in * unit.dilation, (unit.length + unit.bootstrap) * unit.dilation, unit.dilation)
        advice = f"Use offsets={{key: {steps}}}, for each key that you need."
    elif isinstance(unit, stock.Sequence):
        arguments = [str(unit.length + unit.bootstrap)]
        if unit.episode_boundary != "stop":
            arguments.append("pad=True")
        if unit.burn_in:
            arguments.append(f"burn_in={unit.burn_in}")
        advice = (
            f"Use sampler=lerobot_rl.WindowSampler({', '.join(arguments)}). Its batches are [B, steps], each within "
            "one episode, and ('collector', 'mask') is false on any padding and burn-in."
        )
    raise ConfigError(f"This buffer takes no {type(unit).__name__} as its sample_unit. {advice}")


def check_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # each backend fails in its own way
        reason = str(error).partition("\n")[0][:120]
        raise ConfigError(f"The device {device!r} cannot be used ({reason}). Try device=cpu.") from error


def to_device(batch: Any, device: torch.device | str, *, pinned: bool) -> Any:
    """Only CUDA holds on to pinned memory until a copy ends. Under any other's, the pool could hand it out again."""
    return batch.to(device, non_blocking=pinned and torch.device(device).type == "cuda")
