"""N-step returns in TorchRL's losses: the rewards and the next value get one discount, each to its own power."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from tensordict import TensorDictBase
from torch import nn
from torchrl.objectives import DistributionalDQNLoss, LossModule
from torchrl.objectives.value import TD0Estimator

from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.sampling.gather import STEPS_TO_NEXT
from lerobot_rl.replay.sampling.options import SampleOptions


def one_discount(loss: nn.Module, sampling: SampleOptions) -> SampleOptions:
    """The `gamma` with which n-step rewards must be summed for this loss. None is known of a module of the user's."""
    if isinstance(loss, DistributionalDQNLoss):  # which reads the batch's steps itself
        gamma = float(loss.gamma)
    elif (estimator := _estimator_of(loss)) is not None:
        gamma = float(estimator.gamma)
    else:
        return SampleOptions()
    if not math.isclose(sampling.get("gamma", gamma), gamma, rel_tol=1e-6):
        raise ConfigError(
            f"n_step sums the rewards with gamma={sampling['gamma']:g}, but {type(loss).__name__} discounts by "
            f"{gamma:g}. Leave gamma out, or give it to the loss with make_value_estimator(gamma=…)."
        )
    return SampleOptions(gamma=sampling.get("gamma", gamma))


@contextlib.contextmanager
def discounting_by_steps(loss: nn.Module, batch: TensorDictBase) -> Iterator[None]:
    """Within this, a loss's estimator is told how far ahead `next` is. Many losses pass it a selection without that."""
    steps = batch.get(STEPS_TO_NEXT, None)
    estimator = None if steps is None or isinstance(loss, DistributionalDQNLoss) else _estimator_of(loss)
    if estimator is None:
        yield
        return
    estimate = estimator.value_estimate

    def told(selection: TensorDictBase, *arguments: Any, **keywords: Any) -> Any:
        reward = selection.get(("next", estimator.tensor_keys.reward))
        if reward.shape[-steps.ndim :] != steps.shape:
            raise _refusal(loss, "reshapes its batch")
        selection = selection.copy().set(estimator.tensor_keys.steps_to_next_obs, steps.expand_as(reward))
        return estimate(selection, *arguments, **keywords)

    estimator.value_estimate = told
    try:
        yield
    finally:
        del estimator.value_estimate


def _estimator_of(loss: nn.Module) -> TD0Estimator | None:
    """None for a loss that has none, and so either bootstraps in its own way or not at all."""
    if not isinstance(loss, LossModule) or loss.default_value_estimator is None:
        return None
    if not isinstance(loss.value_estimator, TD0Estimator):
        raise _refusal(loss, f"has a {type(loss.value_estimator).__name__}, which sums rewards over time itself")
    return loss.value_estimator


def _refusal(loss: nn.Module, reason: str) -> ConfigError:
    return ConfigError(f"{type(loss).__name__} {reason}, so it cannot learn from n-step returns. Leave n_step out.")
