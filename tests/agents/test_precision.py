import copy
import threading

import pytest
import torch
from torch import nn

import lerobot_rl as lr
from lerobot_rl.agents import network_agent
from lerobot_rl.agents.networks.blocks import mlp
from lerobot_rl.agents.networks.convolution import HiddenConv2d, MapReLU
from lerobot_rl.agents.networks.ensemble import Ensemble
from lerobot_rl.agents.networks.precision import has_fast_bfloat16, is_reduced, reduced_precision
from lerobot_rl.testing.envs import Reach, random_play


@pytest.fixture
def any_processor(monkeypatch):
    """Those without bfloat16 emulate it."""
    monkeypatch.setattr(network_agent, "has_fast_bfloat16", lambda device: True)


@pytest.mark.parametrize("make", [lambda: mlp(4, [256, 256], 1), lambda: Ensemble(2, 4, [256, 256], 1)])
def test_a_large_value_keeps_more_than_the_eight_bits_of_bfloat16(make):
    torch.manual_seed(0)
    network = make()
    *_, weight, _ = network.parameters()
    nn.init.uniform_(weight, 0, 10)
    inputs = torch.randn(256, 4)
    exact = network(inputs)
    with reduced_precision():
        values = network(inputs)
    assert values.dtype == torch.float32
    assert exact.mean() > 50
    assert 0 < (values - exact).std() < (exact.bfloat16() - exact).std() / 2


def test_a_convolution_and_its_gradients_are_torchs():
    """With small whole numbers, bfloat16 is exact."""
    torch.manual_seed(0)
    ours = nn.Sequential(HiddenConv2d(3, 4, 3, 2, 1), MapReLU())
    for weight in ours.parameters():
        weight.data = torch.randint_like(weight, -1, 2)
    stock = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU())
    stock.load_state_dict(ours.state_dict())
    frames = torch.randint(-2, 3, (2, 3, 7, 10)).float().requires_grad_()
    expected = stock(frames)
    with reduced_precision():
        maps = ours(frames)
    assert maps.dtype == torch.bfloat16
    assert torch.equal(maps.float(), expected)
    slope = torch.randint_like(expected, -2, 3)
    gradients = torch.autograd.grad(maps.float(), [frames, *ours.parameters()], slope)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, [frames, *stock.parameters()], slope))


def test_another_thread_and_another_device_stay_in_float32():
    seen = []
    with reduced_precision():
        thread = threading.Thread(target=lambda: seen.append(is_reduced()))
        thread.start()
        thread.join()
        assert is_reduced()
    assert seen == [False]
    assert not is_reduced()
    assert not has_fast_bfloat16(torch.device("cuda"))


@pytest.mark.parametrize("name", ["bc", "flow", "sac", "iql", "rebrac", "calql", "fql", "tdmpc2"])
def test_an_update_is_near_that_in_float32_and_resumes_exactly(tmp_path, any_processor, name):
    env = lr.make_env(Reach, camera=name in ("bc", "flow", "sac"))
    demos = random_play(tmp_path, env, 2)

    def make(bfloat16):
        torch.manual_seed(0)
        return lr.make_agent(name, env, demos, device="cpu", hidden=[128, 128], bfloat16=bfloat16)

    def update(agent):
        torch.manual_seed(1)
        return agent.update(batch.clone())

    reduced, exact, resumed = make(True), make(False), make(True)
    batch = reduced.view(demos).sample(128)
    acted = [next(lr.rollout(env, agent.policy.eval(), seed=0, max_steps=1))["action"] for agent in (reduced, exact)]
    assert name == "tdmpc2" or torch.equal(*acted)  # its planner is random
    torch.testing.assert_close(update(reduced), update(exact), rtol=0.02, atol=0.01)
    resumed.load_state_dict(copy.deepcopy(reduced.state_dict()))
    torch.testing.assert_close(update(resumed), update(reduced), rtol=0, atol=0)
    update(exact)
    weights = [torch.cat([*map(torch.flatten, each.policy.parameters())]) for each in (reduced, resumed, exact)]
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
