"""The private TorchRL and TensorDict names that we use."""

import inspect

import numpy as np
import pytest
import torch
import torchrl
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import GymEnv

import lerobot_rl as lr
from lerobot_rl import upstream


@pytest.mark.parametrize(
    ("part", "name"),
    [
        *[("storage", name) for name in ("_is_full", "_last_cursor_index", "_mutation_revision", "_empty")],
        *[("writer", name) for name in ("_write_count", "_empty")],
        ("sampler", "_empty"),
        *[(None, name) for name in ("_collate_fn", "_batch_size", "_sample_call_count_value")],
        (None, "_sampled_item_count_value"),
    ],
)
def test_stock_parts_still_have_the_names_that_we_override(part, name):
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
    assert hasattr(getattr(stock, part) if part else stock, name)
    assert name in inspect.getsource(upstream)


def test_the_unchecked_constructor_builds_what_the_public_one_does():
    columns = {("a",): np.zeros((2, 3)), ("b", "c", "d"): np.ones(2), ("b", "e"): np.arange(2)}
    ours = upstream.to_tensordict(columns, (2,))
    public = TensorDict({key: torch.from_numpy(value) for key, value in columns.items()}, [2])
    assert repr(ours) == repr(public)
    assert vars(ours).keys() == vars(TensorDict._new_unsafe(batch_size=ours.shape)).keys()
    assert (torch.stack([ours, ours])[1] == public).all()
    assert upstream.to_columns(public).keys() == columns.keys()


def test_transforms_are_seen_as_soon_as_they_are_added():
    buffer = upstream.BufferBase()
    assert not buffer.has_transforms
    assert buffer.append_transform(lambda batch: batch).has_transforms


def test_the_seed_chain_is_the_one_that_envs_use():
    assert upstream.next_seed(7) == GymEnv("Pendulum-v1").set_seed(7)


def test_an_unused_copy_of_a_sampler_starts_a_new_epoch():
    sampler, storage = SamplerWithoutReplacement(shuffle=False), LazyTensorStorage(4)
    storage.set(torch.arange(4), torch.arange(4))
    sampler.sample(storage, 2)
    assert upstream.unused_copy(sampler).sample(storage, 2)[0].tolist() == [0, 1]
    assert sampler.sample(storage, 2)[0].tolist() == [2, 3]


def test_no_service_backend_makes_a_buffer_start_ray(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *arguments, **options: pytest.fail("Ray was started"))
    with pytest.raises(lr.LeRobotRLError, match="takes no service_backend"):
        lr.ExperienceReplay(tmp_path, 10, service_backend="ray")
    with torchrl.service_backend("ray"):
        assert type(lr.ExperienceReplay(tmp_path, 10)) is lr.ExperienceReplay
