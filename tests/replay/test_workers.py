"""A buffer in DataLoaders, in other processes, and on several ranks."""

import copy
import gc
import os
import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from torchrl.data import SliceSampler, tensordict_collate

import lerobot_rl as lr
from lerobot_rl.testing.crashes import processes
from lerobot_rl.testing.episodes import IMAGE, assert_same, assert_untorn, make_episode


@pytest.fixture
def replay(tmp_path, no_syncs):
    replay = lr.ExperienceReplay(tmp_path / "replay", 50)
    for tag in range(7):  # round the ring
        replay.extend(make_episode(tag, 9, success=tag % 2 == 0, takeover=[2, 3, 4]), task=f"task {tag % 2}")
    return replay


def load(dataset, context="fork", **options):
    options = {"batch_size": None, "num_workers": 2, "collate_fn": tensordict_collate} | options
    return DataLoader(dataset, multiprocessing_context=processes if context == "pickled" else context, **options)


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def test_a_view_is_pickled_as_its_folder_and_options(replay):
    replay.derive("twice", lambda episode: 2 * episode["action"], producer="v1")
    options = {"n_step": 2, "batch_size": 5, "seed": 3, "transform": lambda batch: batch.set("one", batch["index"] * 0)}
    inner = replay.view(lambda episode: episode["intervention"], crop=[0, 0, 2, 2], sampler=lr.WindowSampler(2))
    view = inner.view("success", task="task 0", **options)
    copies = [pickle.loads(content := pickle.dumps(view)), copy.deepcopy(view)]
    expected = view.sample()
    assert len(content) < 10_000 and expected[IMAGE].shape == (5, 2, 3, 2, 2) and {"one", "twice"} <= {*expected.keys()}
    for each in copies:
        assert_same(each.sample(), expected)
        with pytest.raises(lr.LeRobotRLError, match="view"):
            each.extend(make_episode(0, 2))
    replay.edit(6, drop=True)
    assert len(copies[0]) == len(view) == 6
    assert len(pickle.loads(pickle.dumps(replay.view(sampler=SliceSampler(slice_len=3)))).sample(6)) == 6


def test_a_writer_is_not_pickled_and_a_copy_of_a_replaced_folder_is_refused(replay, tmp_path):
    with pytest.raises(lr.LeRobotRLError, match=r"replay.view\(\) to read, or replay.client\(\)"):
        pickle.dumps(replay)
    content = pickle.dumps(replay.view())
    replay.root.rename(tmp_path / "moved")
    lr.ExperienceReplay(replay.root, 50).close()
    with pytest.raises(lr.LeRobotRLError, match="deleted or replaced"):
        pickle.loads(content)


def test_indexing_honours_the_sampling_options(replay):
    view = replay.view("intervention", n_step=2, frame_stack=2, offsets={"action": [-1, 0]}, returns_to_go=True)
    batch = view.sample(30)
    assert_same(view[batch["index"]], batch)
    assert_same(view[0], view[:][0])
    assert view[0]["action"].shape == (2, 2) and view[:]["steps_to_next_obs"].unique().tolist() == [1, 2]


@pytest.mark.parametrize("context", ["fork", "pickled"])
def test_a_view_is_a_dataset_of_its_steps(replay, context):
    replay.edit(4, drop=True)
    view = replay.view("success")
    steps = torch.cat(list(load(view, context, batch_size=4, shuffle=True)))
    assert_untorn(steps)
    assert sorted(steps["index"].tolist()) == [*range(18, 27), *range(54, 63)]


@pytest.mark.parametrize("context", ["fork", "pickled"])
@pytest.mark.parametrize("seed", [None, 5])
def test_workers_draw_their_own_batches_in_each_epoch_and_repeat_them_from_the_seed(replay, context, seed):
    def two_epochs():
        torch.manual_seed(0 if seed is None else int.from_bytes(os.urandom(4)))  # a given seed is all that counts
        reader = lr.ExperienceReplay(replay.root, batch_size=16, seed=seed, transform=lr.RandomShift(2, seed=0))
        loader = load(reader.as_dataset(num_batches=3), context)
        return [*loader, *loader]

    first, second = two_epochs(), two_epochs()
    assert len(set(map(tuple, indices(first)))) == 6
    assert_same(torch.cat(first), torch.cat(second))


def test_workers_shift_their_images_differently(replay):
    view = replay.view(lambda episode: episode["index"] == 60, batch_size=16, transform=lr.RandomShift(2, seed=0))
    first, second = load(view.as_dataset(num_batches=2))
    assert not torch.equal(first[IMAGE], second[IMAGE])


def test_ranks_get_disjoint_shares_of_equal_length_that_change_with_the_epoch(replay):
    views = [replay.view(sampler=lr.EpochSampler(rank=r, world_size=3), batch_size=4, seed=r) for r in range(3)]
    epochs = [[torch.cat(list(view))["index"].tolist() for view in views] for _ in range(3)]
    for shares in epochs:
        assert list(map(len, shares)) == [16] * 3 and len({step for share in shares for step in share}) == 48
    assert set(epochs[0][0]) != set(epochs[1][0])
    assert {step for shares in epochs for share in shares for step in share} == set(range(13, 63))

    resumed = replay.view(sampler=lr.EpochSampler(rank=1, world_size=3), batch_size=4)
    resumed.load_state_dict(views[1].state_dict())
    assert indices(resumed) == indices(views[1])
    with pytest.raises(lr.LeRobotRLError, match="below world_size=2"):
        lr.EpochSampler(rank=2, world_size=2)


def test_set_epoch_repeats_no_prefetched_batch(replay):
    view = replay.view(sampler=lr.EpochSampler(), batch_size=4, prefetch=2)
    for epoch in range(3):
        view.sampler.set_epoch(epoch)
        assert sorted(torch.cat(list(view))["index"].tolist()) == list(range(13, 63))


def train_on_rank(rank, folder, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder.parent}/rendezvous", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    demos = lr.load_dataset(folder, batch_size=4, sampler=lr.EpochSampler(rank=rank, world_size=2))
    loader, epochs, losses = load(demos.as_dataset()), [], []
    for epoch in range(4):
        demos.sampler.set_epoch(epoch)
        epochs.append([])
        for batch in loader:
            loss = (model(batch["observation", "state"]) - batch["action"]).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            epochs[-1] += batch["index"].tolist()
            losses.append(loss.item())
    results.put((epochs, losses, model.module.weight.tolist()))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_gloo_processes_train_one_model_and_see_each_step_once_an_epoch(replay):
    results = processes.Queue()
    ranks = [processes.Process(target=train_on_rank, args=(rank, replay.root, results)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    (ours, losses, weight), (theirs, _, other_weight) = (results.get(timeout=200) for _ in ranks)
    for rank in ranks:
        rank.join()
    assert weight == other_weight and sum(losses[-7:]) < sum(losses[:7]) / 10
    assert [sorted(one + other) for one, other in zip(ours, theirs, strict=True)] == [list(range(13, 63))] * 4
    assert set(ours[0]) != set(ours[1])


def test_a_temporary_buffer_never_syncs_and_goes_with_its_last_view(monkeypatch, saving_every_step):
    monkeypatch.setattr("lerobot_rl.durable.sync", lambda _: pytest.fail("synced"))
    replay = lr.ExperienceReplay(None, 20, frames="jpeg")
    for tag in range(4):
        for step in make_episode(tag, 6, width=130):
            replay.add(step, task="lift")
    replay.client().extend(make_episode(4, 6, width=130))
    replay.edit(-1, keep=range(1, 6))
    replay.derive("twice", lambda episode: 2 * episode["action"], producer="v1")
    root, view = replay.root, replay.view()
    assert len(list(load(view, batch_size=10))) == 2  # and the workers' exit deletes nothing
    del replay
    gc.collect()
    assert_untorn(view.sample(30))
    assert root.exists() and view.verify() == []
    del view
    gc.collect()
    assert not root.parent.exists()
    with pytest.raises(lr.LeRobotRLError, match="needs a capacity"):
        lr.ExperienceReplay(None)


def test_dumps_keeps_the_steps_of_a_temporary_buffer(tmp_path):
    replay = lr.ExperienceReplay(None, 20, seed=0)
    replay.extend(make_episode(0, 6))
    for _ in range(2):
        replay.dumps(tmp_path / "saved")
    expected = replay.sample(8)["index"]
    replay.loads(tmp_path / "saved")
    root = replay.root
    del replay
    gc.collect()
    restored = lr.ExperienceReplay(None, 20)
    restored.loads((tmp_path / "saved").rename(tmp_path / "moved"))
    assert not root.exists() and torch.equal(restored.sample(8)["index"], expected)
