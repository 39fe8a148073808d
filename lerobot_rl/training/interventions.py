"""Cloning again on episodes that an operator corrected, weighted as in Sirius (Liu et al., 2023)."""

import functools

import torch
from tensordict import TensorDictBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import recorded_data_spec
from lerobot_rl.replay.mix import Dataset, Mix, members_of, shares_of
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.spec.episode import INTERVENTION

INTERVENTION_SHARE = 0.5  # of the batches of a BC policy that is trained further

_REACTION_SECONDS = 0.75  # before an intervention, in which the policy was already going wrong
_UNKNOWN_FPS = 10


def weighted_up(agent: Agent, dataset: Dataset, share: float, options: SampleOptions) -> Mix | None:
    """Batches that are at least `share` interventions, without the steps that led to one. None if there are none."""
    members = members_of(dataset)
    parts = [_weighted_parts(member, share) for member in members]
    if not any(parts):
        return None
    views, shares = [], []
    for member, own_parts, own_share in zip(members, parts, shares_of(dataset), strict=True):
        for steps, part in own_parts or [(member, 1.0)]:
            views.append(agent.view(steps, **options))
            shares.append(own_share * part)
    return Mix(views, shares, batch_size=options["batch_size"])


def _weighted_parts(dataset: ExperienceReplay, share: float) -> list[tuple[ExperienceReplay, float]]:
    interventions = dataset.view("intervention")
    if not len(interventions):
        return []
    reaction = round(_REACTION_SECONDS * (recorded_data_spec(dataset).fps or _UNKNOWN_FPS))
    others = dataset.view(functools.partial(_is_unaided_and_intact, reaction=reaction))
    share = max(share, len(interventions) / (len(interventions) + len(others)))
    return [(interventions, share), (others, 1 - share)]


def _is_unaided_and_intact(episode: TensorDictBase, reaction: int) -> torch.Tensor:
    """For each step, whether neither it nor any of the `reaction` steps after it is an intervention."""
    flags = torch.nn.functional.pad(episode[INTERVENTION].flatten(), [0, reaction])
    return ~flags.unfold(0, reaction + 1, 1).any(1)
