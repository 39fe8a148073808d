import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import TdMpc2QEnsemble

import lerobot_rl as lr
from lerobot_rl.agents.network_agent import adam, descend
from lerobot_rl.agents.networks.adam import Adam
from lerobot_rl.agents.networks.blocks import mlp
from lerobot_rl.agents.networks.ensemble import Ensemble
from lerobot_rl.agents.networks.q_ensemble import QEnsemble
from lerobot_rl.testing.episodes import make_episode
from tests.paths import FIXTURES


def separate(size, outputs=1, layer_norm=True):
    torch.manual_seed(0)
    members = nn.ModuleList(mlp(4, [8, 8], outputs, layer_norm=layer_norm) for _ in range(size))
    for weight in members.parameters():
        nn.init.normal_(weight)
    return members


@pytest.mark.parametrize(("outputs", "layer_norm", "is_cpu"), [(1, True, True), (1, True, False), (3, False, True)])
def test_it_computes_what_separate_networks_do(monkeypatch, outputs, layer_norm, is_cpu):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)  # a GPU's layer norm is batched too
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


@pytest.mark.parametrize("weight_decay", [0.0, 0.05])
def test_our_optimiser_steps_exactly_as_torchs(weight_decay):
    network = separate(1)[0]
    twin = copy.deepcopy(network)
    network, ours = copy.deepcopy((network, Adam([network], 0.01, (0.8, 0.9), weight_decay)))
    ours.load_state_dict(ours.state_dict())
    kind = torch.optim.AdamW if weight_decay else torch.optim.Adam
    stock = kind(twin.parameters(), 0.01, (0.8, 0.9), weight_decay=weight_decay, fused=True)
    for inputs in torch.randn(4, 5, 4):
        descend(ours, network(inputs).square().sum())
        descend(stock, twin(inputs).square().sum())
    torch.testing.assert_close(network.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", ["online", "detached", "target"])
def test_the_critics_of_tdmpc2_give_what_torchrls_give(source):
    ours, stock = (kind(separate(4, 11), num_bins=11, vmin=-2, vmax=2) for kind in (QEnsemble, TdMpc2QEnsemble))
    results = []
    for critics in (ours, stock):
        for weight in critics.parameters():
            weight.data *= 0.5  # so that the targets differ
        torch.manual_seed(0)
        steps = TensorDict(latent=torch.randn(5, 2, 3), action=torch.randn(5, 2, 1), batch_size=[5, 2])
        values = [critics.reduce(steps, reduction=each, source=source)["q_value"] for each in ("min", "avg")]
        results.append([*values, critics(steps, source=source)["q_logits"]])
        assert all(each.requires_grad == (source == "online") for each in results[-1])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["iql", "sac", "tdmpc2"])
def test_a_checkpoint_of_version_1_goes_on_with_its_moments(tmp_path, name):
    agent = lr.load_agent(FIXTURES / "checkpoint_v1" / name)
    optimisers = [part for part in agent._parts.values() if isinstance(part, Adam)]
    replay = lr.ExperienceReplay(tmp_path, 100)
    replay.extend(make_episode(3, 9))
    agent.update(agent.view(replay).sample(8))
    assert optimisers
    for optimiser in optimisers:
        for weight in optimiser.param_groups[0]["params"]:
            assert optimiser.state[weight]["step"] > 5
            assert optimiser.state[weight]["exp_avg_sq"].shape == weight.shape
