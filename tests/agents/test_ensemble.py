import copy

import pytest
import torch
from torch import nn

from lerobot_rl.agents.network_agent import adam, descend
from lerobot_rl.agents.networks.blocks import mlp
from lerobot_rl.agents.networks.ensemble import Ensemble


def separate(size, outputs=1, layer_norm=True):
    torch.manual_seed(0)
    members = nn.ModuleList(mlp(4, [8, 8], outputs, layer_norm=layer_norm) for _ in range(size))
    for weight in members.parameters():
        nn.init.normal_(weight)
    return members


@pytest.mark.parametrize(("outputs", "layer_norm"), [(1, True), (3, False)])
def test_it_computes_what_separate_networks_do(outputs, layer_norm):
    members = separate(3, outputs, layer_norm)
    ensemble = Ensemble(3, 4, [8, 8], outputs, layer_norm=layer_norm)
    ensemble.load_state_dict(members.state_dict())
    inputs = torch.randn(2, 5, 4)
    expected = torch.stack([member(inputs) for member in members])
    torch.testing.assert_close(ensemble(inputs), expected)
    torch.testing.assert_close(ensemble(inputs, [2, 0]), expected[[2, 0]])


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("was_stacked", [False, True])
def test_it_goes_on_learning_from_their_optimiser_as_they_would(size, was_stacked):
    members = separate(size)
    before, after = nn.Linear(4, 4), nn.Linear(1, 1)
    optimiser = adam(0.01, before, members, after)
    inputs = torch.randn(5, 4)

    def train_separately():
        descend(optimiser, after(torch.stack([member(before(inputs)) for member in members])).square().sum())

    train_separately()
    parts = nn.Sequential(copy.deepcopy(before), Ensemble(size, 4, [8, 8], 1, layer_norm=True), copy.deepcopy(after))
    parts[1].load_state_dict(members.state_dict())
    resumed = adam(0.01, parts)
    resumed.load_state_dict(copy.deepcopy(optimiser.state_dict()))
    if was_stacked:
        resumed.load_state_dict(copy.deepcopy(resumed.state_dict()))
    for _ in range(3):
        train_separately()
        descend(resumed, parts(inputs).square().sum())
    expected = after(torch.stack([member(before(inputs)) for member in members]))
    torch.testing.assert_close(parts(inputs), expected, atol=1e-4, rtol=1e-4)
