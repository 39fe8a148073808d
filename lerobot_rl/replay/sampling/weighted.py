"""Sampling in proportion to fixed weights, as `view(weights=)` asks."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torchrl.data import replay_buffers as stock

from lerobot_rl.errors import ConfigError, EmptyBufferError
from lerobot_rl.replay.sampling.samplers import Draw, StepSampler, UniformSampler, WindowSampler


class StepWeights(NamedTuple):
    """Each of some ascending runs of steps has one weight. Any other step has none, and is never drawn."""

    starts: np.ndarray
    stops: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, starts: np.ndarray, stops: np.ndarray, weights: np.ndarray) -> Self:
        if not ((weights >= 0) & (weights < np.inf)).all():
            raise ConfigError(
                f"Weights must be finite and not negative, but these run from {weights.min()} to {weights.max()}."
            )
        if not weights.any():
            raise ConfigError("Every weight is zero, so no step could be drawn.")
        counts = weights > 0
        return cls(starts[counts], stops[counts], weights[counts] / weights.max())

    def __repr__(self) -> str:
        return f"<weights of {int((self.stops - self.starts).sum()):,} steps>"


class WeightedSampler(StepSampler):
    """Draws a step, or the window that starts at it, in proportion to its weight, with replacement."""

    def __init__(self, weights: StepWeights, unweighted: stock.Sampler) -> None:
        if isinstance(unweighted, StepSampler):
            super().__init__(unweighted.length, unweighted.pad, unweighted.burn_in)
        else:
            super().__init__()
        self.weights = weights

    def reset(self) -> None:
        self._counted_at: tuple[int, int] | None = None

    def choose(self, count: int) -> Draw:
        if not self._count_up():
            raise EmptyBufferError(f"No step of {self.starts.folder.root} that has a weight is left to sample.")
        fractions = self.generator.random((2, count))
        runs = self._totals.searchsorted(fractions[0] * self._totals[-1], "right").clip(max=len(self._totals) - 1)
        return self.starts.steps(self._ranks[runs] + (fractions[1] * self._sizes[runs]).astype(np.int64)), {}

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        with storage.folder.lock:
            return super().can_sample(storage, batch_size) and self._count_up()

    def _count_up(self) -> bool:
        """Find the valid starts within each run, if they have changed. Returns whether there is any."""
        valid = self.starts
        if not (self._checked and self._counted_at == (valid.first, valid.end)):
            starts, stops = valid.bounds()
            edges = np.stack([starts, stops], 1).ravel()
            ranks_at_edges = valid.first + np.repeat(np.cumsum([0, *(stops - starts)]), 2)[1:-1]
            firsts, ends = (
                np.interp(steps, edges, ranks_at_edges).round().astype(np.int64) for steps in self.weights[:2]
            )
            is_left = ends > firsts
            self._ranks = firsts[is_left]
            self._sizes = (ends - firsts)[is_left]
            self._totals = np.cumsum(self._sizes * self.weights.weights[is_left])
            self._counted_at = valid.first, valid.end
            self._checked = True
        return len(self._totals) > 0


def without_weights(sampler: stock.Sampler) -> stock.Sampler:
    if not isinstance(sampler, WeightedSampler):
        return sampler
    return (
        WindowSampler(sampler.length, pad=sampler.pad, burn_in=sampler.burn_in) if sampler.length else UniformSampler()
    )


def check_takes_weights(sampler: stock.Sampler | None) -> None:
    if sampler is not None and type(sampler) not in (
        stock.RandomSampler,
        UniformSampler,
        WindowSampler,
        WeightedSampler,
    ):
        raise ConfigError(
            f"weights= and {type(sampler).__name__} each decide how often a step is drawn, so they cannot go together. "
            "Weights work with the default sampler and with WindowSampler; weights=None takes them off."
        )


def as_weights(values: Any) -> np.ndarray:
    """`[N]`, from anything like an array of that shape or of `[N, 1]`."""
    try:
        weights = np.asarray(values.numpy(force=True) if isinstance(values, torch.Tensor) else values, np.float64)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"weights= takes a number for each step or for each episode: {error}.") from error
    if weights.ndim == 0 or weights.shape[1:] not in ((), (1,)):
        raise ConfigError(f"weights= takes a number for each step or for each episode, not {list(weights.shape)}.")
    return weights.reshape(-1)
