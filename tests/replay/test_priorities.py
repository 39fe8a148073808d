"""Priorities follow the steps that are stored now, for our sampler and for a user's."""

import numpy as np
import pytest
import torch
from torchrl.data.replay_buffers import RandomSampler

import lerobot_rl as lr
from lerobot_rl.testing.episodes import make_episode


@pytest.mark.parametrize("seed", range(5))
def test_a_new_step_gets_the_highest_priority_that_is_still_stored(seed):
    random = np.random.default_rng(seed)
    replay = lr.ExperienceReplay(None, 20, sampler=lr.PrioritizedSampler(alpha=1, beta=1, eps=1e-12))
    naive = {}
    for tag in range(25):
        steps = replay.extend(make_episode(tag, int(random.integers(1, 9)), image=False)).tolist()
        naive = {step: priority for step, priority in naive.items() if step > steps[-1] - 20}
        naive |= dict.fromkeys(steps, max(naive.values(), default=1.0))
        batch = replay.sample(200)
        expected = [min(naive.values()) / naive[step] for step in batch["index"].tolist()]
        assert batch["priority_weight"].tolist() == pytest.approx(expected, rel=1e-5)
        updated = {step: random.exponential() + 0.01 for step in naive if random.random() < 0.6}
        replay.update_priority(list(updated), list(updated.values()))
        naive |= updated


@pytest.mark.parametrize("length", [None, 2])
@pytest.mark.parametrize("edit", [{"drop": True}, {"keep": range(3, 6)}])
def test_steps_whose_edit_was_undone_are_drawn_again(length, edit):
    replay = lr.ExperienceReplay(None, 100, sampler=lr.PrioritizedSampler(length=length))
    replay.extend(make_episode(0, 6, image=False))
    batch = replay.sample(4)
    replay.extend(make_episode(1, 6, image=False))
    replay.edit(-1, **edit)
    replay.update_priority(batch["index"], torch.ones(4))
    replay.undo()
    assert replay.sample(2000)["index"].unique().tolist() == list(range(12))


class Greedy(RandomSampler):
    """Keeps a priority for each position, as TorchRL's own does, and always draws the highest."""

    def __init__(self):
        super().__init__()
        self.priorities = {}

    def extend(self, index):
        self.priorities |= dict.fromkeys(index.tolist(), 0.0)

    def update_priority(self, index, priority, *, storage=None):
        self.priorities |= dict(zip(index.tolist(), priority.tolist(), strict=True))

    def sample(self, storage, batch_size):
        return torch.full([batch_size], max(self.priorities, key=self.priorities.get)), {}


def test_a_users_sampler_gets_priorities_by_the_positions_that_it_draws():
    replay = lr.ExperienceReplay(None, 10, sampler=Greedy())
    for tag in range(4):
        replay.extend(make_episode(tag, 4, image=False))
    replay.update_priority([2, 13], [9.0, 5.0])  # the first is evicted
    assert len(replay.sampler.priorities) == 10
    assert replay.sample(2)["index"].tolist() == [13, 13]
