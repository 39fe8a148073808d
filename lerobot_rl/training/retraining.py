"""Training a base policy again, on the demonstrations, its own successes and the operator's interventions."""

import contextlib
import functools
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.crop_resize import resized_view
from lerobot_rl.agents.networks.blocks import Normaliser
from lerobot_rl.errors import TrainingError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset, Mix, for_each_member, members_of, shares_of
from lerobot_rl.replay.sampling.transforms import fresh_seed
from lerobot_rl.spec.episode import INTERVENTION, SUCCESS
from lerobot_rl.training.batches import TrainingBatches, shaping_options
from lerobot_rl.training.interventions import INTERVENTION_SHARE

_BATCH_SIZE = 128
_BATCH_SIZE_WITH_CAMERAS = 32
_STEPS_TO_WIDEN_BY = 512
_MOST_DEVIATIONS = 2


def retrain(
    base: Agent, dataset: Dataset, replay: ExperienceReplay, updates: int, may_go_on: Callable[[], bool]
) -> bool:
    """Returns False if it was called off. `may_go_on` is asked before each update."""
    batch_size = _BATCH_SIZE_WITH_CAMERAS if base.spaces.cameras else _BATCH_SIZE
    _widen_normalisation(base, replay)
    batches = TrainingBatches(base, dataset, None, batch_size, 0, takeover_share=INTERVENTION_SHARE)
    for _ in range(updates):
        if not may_go_on():
            return False
        base.update(batches.sample(online=False))
    if not all(weight.isfinite().all() for weight in base.policy.parameters()):
        raise TrainingError("The base's weights stopped being finite as it was trained again. Try retrain_steps=0.")
    return True


def _widen_normalisation(base: Agent, replay: ExperienceReplay) -> None:
    """Until what the policy has met, in its failures too, is typically within a few deviations of each input's mean.

    An input that hardly varies in the demonstrations, such as an object's tilt, is otherwise thousands of deviations
    away after a small mistake, and throws the policy far off.
    """

    def widen(normaliser: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        assert isinstance(normaliser, Normaliser)
        if inputs[0].shape[1:] == normaliser.std.shape:  # and not frames, which have a deviation for each channel
            distance = (inputs[0] - normaliser.mean).square().mean(0).sqrt()
            normaliser.std.copy_(normaliser.std.maximum(distance / _MOST_DEVIATIONS))

    steps = base.view(replay, seed=0).sample(_STEPS_TO_WIDEN_BY).to(base.device)
    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in base.policy.modules():
            if isinstance(module, Normaliser):
                stack.enter_context(module.register_forward_pre_hook(widen))
        base.policy(steps)


def to_imitate(base: Agent, prior: Dataset | None, replay: ExperienceReplay) -> Dataset:
    """Each step is equally likely, but for the shares that a `Mix` of demonstrations has among themselves.

    From now on `base` leaves out no judged failure: those of the demonstrations are gone, and in the run's own
    episodes it is to see the interventions, and how far its inputs vary.
    """
    # Left alone, a view's seed would depend on how many were made before it, which a resume does not repeat.
    own = replay.view(_is_exemplary, seed=fresh_seed())
    if prior is not None:
        prior = for_each_member(prior.view(seed=fresh_seed()), functools.partial(_as_learned, base))
    base.leaves_out = [name for name in base.leaves_out if name != "failures"]
    own = _as_learned(base, own)
    if prior is None:
        return own
    if not len(own):
        return prior
    own = own.view(**shaping_options(members_of(prior)[0]))
    shares = [len(prior) * share for share in shares_of(prior)]
    return Mix([*members_of(prior), own], [*shares, len(own)])


def _as_learned(base: Agent, replay: ExperienceReplay) -> ExperienceReplay:
    return resized_view(base.spaces, base.steps_to_learn(replay))


def _is_exemplary(episode: TensorDictBase) -> torch.Tensor:
    """For each step, whether it is an intervention or part of a success."""
    return episode[INTERVENTION].flatten() | episode[SUCCESS].any()
