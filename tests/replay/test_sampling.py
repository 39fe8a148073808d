import itertools
import threading
import types

import numpy as np
import pytest
import torch
from torchrl.data import RandomSampler, SamplerWithoutReplacement, SliceSampler

import lerobot_rl as lr
from lerobot_rl.replay.sampling.options import to_device
from lerobot_rl.replay.sampling.sum_tree import SumTree
from lerobot_rl.store import threaded_copy
from lerobot_rl.testing.episodes import assert_same, assert_untorn, make_episode
from tests.store.interrupts import interrupted

LENGTHS = [1, 3, 12, 6]


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "replay", capacity=22, seed=0)
    replay.extend(torch.cat([make_episode(tag, length) for tag, length in enumerate(LENGTHS)]))
    return replay


def assert_frequencies(draws, probabilities):
    """Each count is within five standard deviations, which a right sampler misses once in a million."""
    expected = len(draws) * np.asarray(probabilities) / np.asarray(probabilities).sum()
    counts = np.bincount(np.asarray(draws), minlength=len(expected))
    assert np.all(np.abs(counts - expected) <= 5 * np.sqrt(expected))


def test_steps_are_uniform(replay):
    assert_frequencies(replay.sample(50_000)["index"], np.ones(22))


def test_windows_are_uniform_over_starts_rather_than_episodes(replay):
    fits = [frame + 3 <= length for length in LENGTHS for frame in range(length)]
    assert_frequencies(replay.view(sampler=lr.WindowSampler(3)).sample(50_000)["index"][:, 0], fits)


def test_padding_gives_short_episodes_and_last_steps_their_share(replay):
    batch = replay.view(sampler=lr.WindowSampler(5, pad=True)).sample(50_000)
    assert_frequencies(batch["index"][:, 0], np.ones(22))
    real = batch[batch["collector", "mask"]]
    assert torch.equal(real["next", "done"][:, 0], real["frame_id"] + 1 == torch.tensor(LENGTHS)[real["episode"]])


def test_priorities_set_frequencies_and_importance_weights(replay):
    view = replay.view(sampler=lr.PrioritizedSampler(alpha=0.5, beta=0.7))
    priorities = torch.arange(1.0, 23) ** 2
    view.update_priority(torch.arange(22), priorities)
    batch = view.sample(50_000)
    assert_frequencies(batch["index"], priorities.sqrt())
    torch.testing.assert_close(batch["priority_weight"], priorities.sqrt()[batch["index"]] ** -0.7)


def test_a_window_takes_the_highest_priority_of_its_real_steps(replay):
    view = replay.view(sampler=lr.PrioritizedSampler(alpha=1, length=3, pad=True))
    batch = view.sample(2000)
    batch["td_error"] = torch.where(batch["collector", "mask"], batch["frame_id"] + 1.0, 1e6)
    view.update_tensordict_priority(batch)
    expected = [min(frame + 3, length) for length in LENGTHS for frame in range(length)]
    assert_frequencies(view.sample(50_000)["index"][:, 0], expected)


def test_a_late_update_does_not_reach_the_step_that_took_its_slot(replay):
    view = replay.view(sampler=lr.PrioritizedSampler(alpha=1))
    view.update_priority(torch.arange(22), torch.full((22,), 2.0))
    replay.extend(make_episode(9, 4))
    view.update_priority(torch.arange(4), torch.full((4,), 1e6))
    assert_frequencies(view.sample(50_000)["index"] - 4, np.ones(22))


@pytest.mark.parametrize("priority", [torch.nan, torch.inf, -1.0])
def test_impossible_priorities_are_refused(replay, priority):
    with pytest.raises(lr.LeRobotRLError, match="finite and not negative"):
        replay.view(sampler=lr.PrioritizedSampler()).update_priority([0, 1], [1.0, priority])


@pytest.mark.parametrize("size", [1, 5000, 70_000])
def test_the_sum_tree_matches_its_weights_at_any_depth(size):
    random = np.random.default_rng(size)
    tree, weights = SumTree(np.zeros(size)), np.zeros(size)
    for _ in range(30):
        slots = np.unique(random.choice([*random.integers(size, size=8), *np.flatnonzero(weights)], 6))
        weights[slots] = random.choice([0, 1, 2, 30], len(slots)) * random.random()
        tree.set(slots, weights[slots])
        if weights.any():
            assert tree.lightest == weights[weights > 0].min()
    weights[0] = 40
    tree.set(np.array([0]), 40)
    draws = tree.draw(random, 100_000)
    assert weights[draws].all()
    assert_frequencies(draws * 7 // size, np.bincount(np.arange(size) * 7 // size, weights))


def test_epochs_can_go_in_order_and_drop_their_last_batch(replay):
    view = replay.view(sampler=lr.EpochSampler(shuffle=False, drop_last=True), batch_size=5, prefetch=2)
    for _ in range(2):
        assert torch.cat(list(view))["index"].tolist() == list(range(20))


@pytest.mark.parametrize("kind", [lr.UniformSampler, lr.WindowSampler])
def test_reading_ahead_changes_no_batch(tmp_path, no_syncs, kind):
    class OneByOne(kind):
        """A subclass may draw in any way, so it is never read ahead of."""

    arguments = [3] if kind is lr.WindowSampler else []
    replay = lr.ExperienceReplay(tmp_path, capacity=40)
    replay.extend(make_episode(0, 9, image=False))
    views = [replay.view(sampler=each(*arguments), seed=0, offsets={"action": [-1, 1]}) for each in (kind, OneByOne)]
    states = [view.sampler.state_dict() for view in views]
    happenings = [
        lambda tag: replay.extend(make_episode(tag, 9 - tag % 4 // 2, image=False)),
        lambda tag: replay.edit(replay.episodes_written - 1, keep=range(1, 6)),
        lambda tag: replay.derive(("next", "reward"), lambda steps: steps["next", "reward"] + tag, producer=str(tag)),
        lambda tag: [view.sampler.load_state_dict(state) for view, state in zip(views, states, strict=True)],
        lambda tag: [view.sample(2) for view in views],
    ]
    for tag in range(1, 31):
        for ahead, plain in [[view.sample(5) for view in views] for _ in range(4 + tag % 7)]:
            assert_same(ahead, plain)
        happenings[tag % 5](tag)


def test_frames_that_are_copied_on_threads_are_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(threaded_copy, "_LEAST_BYTES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    replay = lr.ExperienceReplay(tmp_path, capacity=20, seed=0)
    for tag in range(3):
        replay.extend(make_episode(tag, 8, width=300))
    episodes = torch.cat([make_episode(tag, 8, width=300) for tag in range(3)])
    for batch in (replay.sample(2), replay.sample(31), replay.view(sampler=lr.WindowSampler(3)).sample(7)):
        assert_same(batch, episodes[batch["index"]])
    assert any(thread.name.startswith("lerobot_rl-copy") for thread in threading.enumerate())


def test_an_epoch_skips_steps_that_are_evicted_before_their_turn(replay):
    view = replay.view(sampler=lr.EpochSampler(shuffle=False), batch_size=2)
    assert view.sample()["index"].tolist() == [0, 1]
    replay.extend(make_episode(9, 6))
    assert torch.cat(list(view))["index"].tolist() == list(range(6, 22))


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_ends_when_the_rest_of_it_is_evicted(replay, prefetch, drop_last):
    view = replay.view(sampler=lr.EpochSampler(drop_last=drop_last), batch_size=4, prefetch=prefetch)
    for tag, _ in enumerate(view, 10):
        replay.extend(make_episode(tag, 22))
        assert tag < 20
    assert len(torch.cat(list(view))["index"].unique()) >= 20


@pytest.mark.parametrize("sampler", [lr.EpochSampler, SamplerWithoutReplacement])
def test_an_epoch_ends_though_its_last_batch_is_overwritten_as_it_is_read(replay, sampler):
    view = replay.view(sampler=sampler(), batch_size=22)
    for nth in range(0, 200, 5):
        with interrupted(nth, lambda: replay.extend(make_episode(9, 3))):
            batches = list(itertools.islice(view, 2))
        assert len(batches) == 1
        assert len(batches[0]["index"].unique()) == len(batches[0])


def test_can_sample_knows_of_drop_last(replay):
    view = replay.view(sampler=lr.EpochSampler(drop_last=True))
    assert (view.can_sample(22), view.can_sample(23)) == (True, False)


@pytest.mark.parametrize("sampler", [lr.UniformSampler(), lr.EpochSampler()])
def test_prefetched_batches_do_not_outlive_empty(replay, sampler):
    view = replay.view(sampler=sampler, batch_size=8, prefetch=3)
    view.sample()
    view.state_dict()  # waits for the prefetched batches
    replay.empty()
    replay.extend(make_episode(9, 3))
    assert set(next(iter(view))["episode"].tolist()) == {4}


@pytest.mark.parametrize("options", [{}, {"n_step": 2}, {"frame_stack": 2}], ids=str)
def test_padding_takes_images_and_state_from_the_same_moment(replay, options):
    batch = replay.view(sampler=lr.WindowSampler(5, pad=True), **options).sample(100)
    for side in (batch["observation"], batch["next", "observation"]):
        tag, time = side["state"].long().unbind(-1)
        assert torch.equal(side["image"][..., 0, 0, 0].long(), (31 * tag + 7 * time) % 256)


SAMPLERS = {
    "uniform": lr.UniformSampler,
    "epochs": lr.EpochSampler,
    "windows": lambda: lr.WindowSampler(3, pad=True),
    "prioritized": lr.PrioritizedSampler,
    "stock random": RandomSampler,
    "stock epochs": SamplerWithoutReplacement,
    "stock slices": lambda: SliceSampler(slice_len=3),
}


def train_a_little(replay):
    batches = []
    for _ in range(5):
        batches.append(replay.sample())
        replay.update_tensordict_priority(batches[-1].copy().set("td_error", batches[-1]["frame_id"] + 1.0))
    return torch.cat(batches)


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_a_seed_fixes_the_batches(replay, sampler):
    runs = [
        train_a_little(lr.ExperienceReplay(replay.root, batch_size=6, sampler=sampler(), seed=s)) for s in (1, 1, 2)
    ]
    assert_same(runs[0], runs[1])
    assert not torch.equal(runs[0]["index"], runs[2]["index"])


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("route", ["state_dict", "dumps", "prefetch", "new folder"])
def test_restored_state_continues_with_the_same_batches(replay, tmp_path, sampler, route):
    replay.extend(make_episode(9, 7))

    def open_buffer(root):
        options = {"prefetch": 2} if route == "prefetch" else {"transform": lr.RandomShift(1)}
        return lr.ExperienceReplay(root, capacity=22, batch_size=6, sampler=sampler(), **options)

    first, second = open_buffer(replay.root), open_buffer(tmp_path / "new" if route == "new folder" else replay.root)
    train_a_little(first)
    state = first.state_dict()
    first.dumps(tmp_path / "state")
    expected = train_a_little(first)
    second.load_state_dict(state) if route == "state_dict" else second.loads(tmp_path / "state")
    assert_same(train_a_little(second), expected)


def test_a_checkpoint_copies_no_steps_and_restoring_it_loses_none(replay, tmp_path):
    replay.dumps(tmp_path / "small")
    big = lr.ExperienceReplay(tmp_path / "big", capacity=5000)
    big.extend(make_episode(0, 4000))
    big.dumps(tmp_path / "state")
    sizes = [(tmp_path / name / "replay.safetensors").stat().st_size for name in ("small", "state")]
    assert sizes[1] < sizes[0] + 100
    big.extend(make_episode(1, 10))
    big.loads(tmp_path / "state")
    assert len(big) == 4010


def test_a_state_that_cannot_be_restored_whole_is_refused(replay, tmp_path):
    state = replay.state_dict()
    with pytest.raises(lr.LeRobotRLError, match="UniformSampler, but the buffer has a WindowSampler"):
        replay.view(sampler=lr.WindowSampler(2)).load_state_dict(state)
    other = lr.ExperienceReplay(tmp_path / "other", capacity=22)
    other.extend(make_episode(0, 2))
    with pytest.raises(lr.LeRobotRLError, match="is neither"):
        other.load_state_dict(state)
    replay.extend(make_episode(9, 2))
    with pytest.raises(lr.LeRobotRLError, match="has since evicted"):
        lr.ExperienceReplay(tmp_path / "new", capacity=22).load_state_dict(state)


def test_prefetching_gives_the_same_batches(replay):
    plain, ahead = (replay.view(seed=3, batch_size=4, prefetch=prefetch) for prefetch in (None, 3))
    for _ in range(6):
        assert_same(ahead.sample(), plain.sample())


def test_batches_are_delivered_to_a_device(replay):
    batch = replay.view(device="meta", pin_memory=True).sample(3)
    assert {value.device.type for value in batch.values(True, True)} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_batches_are_pinned(replay):
    assert replay.view(pin_memory=True).sample(3)["observation", "image"].is_pinned()


@pytest.mark.parametrize("sampler", [lr.UniformSampler(), lr.WindowSampler(2)])
def test_a_batch_belongs_to_the_caller(replay, sampler):
    view = replay.view(sampler=sampler)
    count = 3000  # large enough for its frames to come from the pool
    holders = [lambda x: x, lambda x: x[5:], lambda x: x.numpy()[::2], lambda x: x.detach().view(torch.int8)]
    kept = [hold(view.sample(count)["next", "observation", "image"]) for hold in holders]
    copies = [torch.as_tensor(frames).clone() for frames in kept]
    for tag in range(5, 25):
        view.sample(count).zero_()
        replay.extend(make_episode(tag, 5))
    for frames, copy in zip(kept, copies, strict=True):
        assert torch.equal(torch.as_tensor(frames), copy)
    replay[:].zero_()
    replay.episodes()[0].zero_()
    assert_untorn(replay.sample(200))


def test_released_memory_is_reused(replay):
    addresses = {replay.sample(3000)["observation", "image"].data_ptr() for _ in range(40)}
    assert len(addresses) <= 2


def test_a_split_shares_no_episode_and_holds_as_the_buffer_grows(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=1000)
    train, validation = replay.split(0.2, seed=4)
    for first, expected in ((0, 2), (10, 4)):
        replay.extend(torch.cat([make_episode(tag, 3) for tag in range(first, first + 10)]))
        sides = [set(side.sample(2000)["episode"].tolist()) for side in (train, validation)]
        assert sorted([*sides[0], *sides[1]]) == list(range(first + 10))
        assert len(sides[1]) == validation.num_episodes == expected
    assert set(lr.ExperienceReplay(tmp_path).split(0.2, seed=4)[1][:]["episode"].tolist()) == sides[1]


def test_a_bad_filter_is_explained(replay):
    with pytest.raises(lr.LeRobotRLError, match="Did you mean 'success'"):
        replay.view("sucess")
    with pytest.raises(lr.LeRobotRLError, match="must return one bool"):
        len(replay.view(lambda episode: episode["action"]))


def test_one_sampler_object_can_serve_two_buffers(replay, tmp_path):
    sampler = lr.PrioritizedSampler()
    first = replay.view(sampler=sampler)
    second = lr.ExperienceReplay(tmp_path / "second", capacity=5, sampler=sampler)
    second.extend(make_episode(0, 2))
    assert (len(second.sample(500)["index"].unique()), len(first.sample(500)["index"].unique())) == (2, 22)


def test_an_empty_buffer_says_so(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=5)
    assert (len(replay), replay.num_episodes, list(replay.episodes()), len(replay[:])) == (0, 0, [], 0)
    with pytest.raises(lr.LeRobotRLError, match="no finished episode"):
        replay.sample(1)
    with pytest.raises(TimeoutError):
        replay.sample(1, wait=True, timeout=0)


def test_random_shifts_are_edge_padded_crops_shared_by_a_stack(replay):
    options = {"seed": 0, "frame_stack": 2}
    plain, shifted = (replay.view(transform=t, **options).sample(300) for t in (None, lr.RandomShift(1, seed=0)))
    for key in (("observation", "image"), ("next", "observation", "image")):
        padded = np.pad(plain[key].numpy(), [(0, 0)] * 3 + [(1, 1)] * 2, mode="edge")
        crops = np.stack([padded[..., y : y + 5, x : x + 7] for y in range(3) for x in range(3)], 1)
        matches = (crops == shifted[key].numpy()[:, None]).reshape(300, 9, -1).all(-1)
        assert (matches.sum(1) == 1).all()
        assert_frequencies(matches.argmax(1), np.ones(9))
    assert shifted["observation", "image"].dtype == torch.uint8
    assert torch.equal(shifted["observation", "state"], plain["observation", "state"])


def test_statistics_are_exact_over_the_stored_steps(replay, monkeypatch):
    monkeypatch.setattr("lerobot_rl.replay.statistics._CHUNK_BYTES", 40)
    replay.extend(make_episode(1_000_000, 5))
    steps, statistics = replay[:], replay.statistics()
    for key, axes in ((("observation", "state"), (0,)), (("observation", "image"), (0, 2, 3)), ("action", (0,))):
        values = steps[key].double()
        expected = {"mean": values.mean(axes), "std": values.std(axes, correction=0)}
        for name, value in (expected | {"min": values.amin(axes), "max": values.amax(axes)}).items():
            torch.testing.assert_close(statistics[key][name].flatten(), value.float(), rtol=1e-6, atol=0)
    assert statistics["observation", "image", "mean"].shape == (3, 1, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 10**12},
        {"n_step": 10**10},
        {"frame_stack": 10**10},
        {"action_chunk": 10**10},
        {"batch_size": 10**6, "frame_stack": 10**5},
        {"batch_size": 10**7, "n_step": 10**5},
    ],
    ids=str,
)
def test_a_batch_that_no_machine_could_hold_is_refused(options):
    replay = lr.ExperienceReplay(None, 10)
    replay.extend(make_episode(0, 4))
    with pytest.raises(lr.LeRobotRLError, match="can be at most 100,000|Lower batch_size"):
        replay.view(**{"batch_size": 2} | options).sample()


@pytest.mark.parametrize(("device", "without_blocking"), [("cuda:1", True), ("mps", False), ("cpu", False)])
def test_only_a_copy_to_cuda_goes_on_behind_the_callers_back(device, without_blocking):
    batch = types.SimpleNamespace(to=lambda device, non_blocking: non_blocking)
    assert to_device(batch, device, pinned=True) is without_blocking
