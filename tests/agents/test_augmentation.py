import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.agents.networks.augmentation import Augmentation
from lerobot_rl.errors import ConfigError
from lerobot_rl.testing.envs import Reach, random_play


def test_a_history_is_changed_as_one_and_each_sample_in_its_own_way():
    torch.manual_seed(0)
    vary = Augmentation(recolour=0.3, state_noise=0.5)
    frames = vary.frames(torch.randint(256, (1, 3, 4, 4), dtype=torch.uint8).expand(6, -1, -1, -1), history=2)
    states = vary.vectors(torch.zeros(6, 1000), history=2)
    for changed in (frames, states):
        assert torch.equal(changed[::2], changed[1::2]) and not torch.equal(changed[0], changed[2])
    assert frames.min() >= 0 and frames.max() <= 255
    assert float(states.std()) == pytest.approx(0.5, rel=0.05)


def test_recolouring_moves_nothing():
    frames = torch.full((8, 3, 4, 4), 100, dtype=torch.uint8)
    frames[:, :, 1, 2] = 150
    changed = Augmentation(recolour=0.3).frames(frames, history=1)
    assert (changed != changed[..., :1, :1]).any(0).any(0).nonzero().tolist() == [[1, 2]]


@pytest.mark.parametrize("setting", ["recolour", "state_noise"])
@pytest.mark.parametrize("name", ["bc", "flow"])
def test_it_changes_what_a_clone_learns_from_and_never_what_it_acts_on(tmp_path, name, setting):
    env = lr.make_env(Reach, camera=setting == "recolour")
    demos = random_play(tmp_path, env, 2)
    losses, actions = [], []
    for strength in (0.0, 0.3):
        torch.manual_seed(0)
        agent = lr.make_agent(name, env, demos, hidden=[16], history=2, shift=0, **{setting: strength})
        for weight in agent.policy.parameters():
            if not weight.any():  # as flow's last layers start
                torch.nn.init.normal_(weight, std=0.1)
        batch = agent.view(demos, seed=0).sample(8)
        actions.append(next(lr.rollout(env, agent.policy.eval(), seed=0))["action"])
        with pytest.MonkeyPatch.context() as patch:  # so that flow's own noise is the same both times
            patch.setattr(torch, "randn_like", torch.ones_like)
            patch.setattr(torch, "rand", lambda *shape, device: torch.ones(shape, device=device))
            losses.append(agent.loss_on(batch))
    assert torch.equal(*actions) and losses[0] != losses[1]


def test_frozen_features_cannot_be_recoloured():
    with pytest.raises(ConfigError, match="freeze=false"):
        lr.make_agent("bc", lr.make_env(Reach, camera=True), backbone=True, recolour=0.3)
