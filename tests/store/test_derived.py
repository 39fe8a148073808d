import copy
import functools
import importlib
import os
import pickle
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.store.derived import inputs
from lerobot_rl.testing.episodes import make_episode, random_history
from tests.store.damage import damage
from tests.store.interrupts import interrupted

FEATURES = ("observation", "features")


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=20)
    replay.extend(torch.cat([make_episode(tag, 4) for tag in range(3)]))
    return replay


class Backbone:
    def __init__(self, scale=1.0):
        self.scale, self.frames = scale, 0

    def __call__(self, observations):
        self.frames += len(observations)
        return self.scale * observations["observation", "image"].float().mean((2, 3))


def test_features_are_computed_once_per_frame_across_writes_and_reopens(replay):
    backbone = Backbone()
    replay.derive(FEATURES, backbone, producer="a")
    replay.extend(make_episode(3, 4))
    replay.sample(10)
    dataset = lr.ExperienceReplay(replay.root, read_only=True, sampler=lr.WindowSampler(2))
    dataset.derive(FEATURES, backbone, producer="a")
    assert backbone.frames == 4 * 5
    batch = dataset.sample(100).reshape(-1)
    assert torch.equal(batch["next"][FEATURES], Backbone()(batch["next"]))


def test_another_producers_values_are_never_reused(replay):
    replay.derive(FEATURES, Backbone(), producer="a")
    replay.derive(FEATURES, Backbone(2), producer="b")
    assert torch.equal(replay[:][FEATURES], Backbone(2)(replay[:]))
    with pytest.raises(lr.LeRobotRLError, match="'c' is not stored"):
        replay.derive(FEATURES, producer="c")


def test_relabelled_rewards_shadow_the_recorded_ones_until_deleted(replay):
    recorded, schema = replay[:]["next", "reward"], replay.schema
    replay.derive(("next", "reward"), lambda episode: torch.ones(len(episode), 1), producer="ones")
    batch = replay.view(n_step=2, gamma=0.5).sample(100)
    assert torch.equal(batch["next", "reward"], torch.where(batch["steps_to_next_obs"] == 2, 1.5, 1.0))
    assert (replay.verify(), replay.schema) == ([], schema)
    replay.delete_derived(("next", "reward"), producer="ones")
    assert torch.equal(replay[:]["next", "reward"], recorded)
    replay.derive(("next", "reward"), lambda episode: torch.zeros(len(episode), 1), producer="ones")
    assert not replay[:]["next", "reward"].any()


def test_an_interrupted_computation_serves_nothing_and_can_be_repeated(replay):
    def fail_late(episode):
        return episode["action"] / (episode["episode"][0] != 2)

    with pytest.raises(lr.LeRobotRLError, match="'copy' is not finite at step 0 of episode 2"):
        replay.derive("copy", fail_late, producer="a")
    assert "copy" not in replay.sample(1)
    replay.derive("copy", lambda episode: episode["action"], producer="a")
    assert torch.equal(replay[:]["copy"], replay[:]["action"])


def constant(value):
    return lambda episode: torch.full((len(episode),), value)


@pytest.mark.parametrize("where", ["this process", "another process"])
def test_a_column_that_is_rebuilt_elsewhere_is_followed_and_extended(replay, where):
    replay.derive("mark", constant(1), producer="a", trust_producer=True)
    script = (
        f"import lerobot_rl as lr; other = lr.ExperienceReplay({str(replay.root)!r});"
        "other.delete_derived('mark', producer='a');"
        "other.derive('mark', lambda episode: episode['episode'] * 0 + 2, producer='a')"
    )
    if where == "this process":
        exec(script)
        assert replay[:]["mark"].tolist() == [2] * 12
    else:
        subprocess.run([sys.executable, "-c", script], check=True)
    replay.extend(make_episode(3, 4))
    assert replay[:]["mark"].tolist() == [2] * 12 + [1] * 4
    reopened = lr.ExperienceReplay(replay.root)
    reopened.derive("mark", producer="a")
    assert torch.equal(reopened[:]["mark"], replay[:]["mark"])


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize(
    "sampler", [lr.UniformSampler(), lr.EpochSampler(), lr.WindowSampler(2), lr.PrioritizedSampler(length=2)]
)
def test_a_filter_follows_relabelled_rewards(replay, sampler, prefetch):
    view = replay.view(lambda steps: steps["next", "reward"] >= 1, sampler=sampler, batch_size=3, prefetch=prefetch)

    def episodes_seen():
        return set(torch.cat([view.sample() for _ in range(30)])["episode"].flatten().tolist())

    assert episodes_seen() == {1, 2}
    replay.derive(("next", "reward"), lambda episode: 1.5 - episode["next", "reward"], producer="flipped")
    assert (episodes_seen(), len(view)) == ({0}, 4)
    replay.delete_derived(("next", "reward"), producer="flipped")
    assert episodes_seen() == {1, 2}


def test_a_priority_update_filters_new_episodes_by_their_derived_values(replay):
    replay.derive("odd", lambda episode: episode["episode"] % 2 == 1, producer="a")
    view = replay.view(lambda episode: episode["odd"], sampler=lr.PrioritizedSampler())
    batch = view.sample(5)
    replay.extend(make_episode(3, 4))
    view.update_priority(batch["index"], torch.ones(5))
    assert set(view.sample(200)["episode"].tolist()) == {1, 3}


def test_prefetched_batches_follow_derived_columns_and_keep_their_order(replay):
    view = replay.view(sampler=lr.EpochSampler(shuffle=False), batch_size=2, prefetch=3)
    view.sample()
    view.state_dict()  # waits for the prefetched batches
    replay.derive("mark", constant(1), producer="a")
    assert view.sample()["mark"].tolist() == [1, 1]
    view.state_dict()
    replay.delete_derived("mark", producer="a")
    assert "mark" not in (batch := view.sample())
    assert batch["index"].tolist() == [4, 5]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda replay: replay.derive("mark", constant(1), producer="a"),
        lambda replay: lr.ExperienceReplay(replay.root).delete_derived("mark", producer="a"),
        lambda replay: replay.statistics(),
    ],
)
def test_a_compute_function_that_uses_its_buffer_is_refused(replay, misuse):
    with pytest.raises(lr.LeRobotRLError, match="compute function cannot"):
        replay.derive("mark", lambda _: misuse(replay), producer="a")
    assert "mark" not in replay.sample(1)
    replay.derive("mark", constant(1), producer="a")


def test_a_slow_compute_function_does_not_hold_up_the_writer(replay):
    def write(tag):
        replay.extend(make_episode(tag, 9))
        lengths.append(len(replay))

    def backbone(observations):
        if tags:
            (writer := threading.Thread(target=write, args=(tags.pop(0),), daemon=True)).start()
            writer.join(30)
            assert not writer.is_alive()
        return Backbone()(observations)

    tags, lengths = [3, 4, 5, 6], []
    replay.derive(FEATURES, backbone, producer="a")
    batch = replay.sample(200)
    assert lengths == [20] * 4
    for side in (batch, batch["next"]):
        assert torch.equal(side[FEATURES], Backbone()(side))


def test_a_compute_function_never_sees_overwritten_steps(tmp_path):
    def total(episode):
        assert len(episode["episode"].unique()) == 1
        return episode["action"]

    for nth in range(0, 150, 4):
        replay = lr.ExperienceReplay(tmp_path / str(nth), capacity=6)
        replay.extend(make_episode(0, 6))
        with interrupted(nth, lambda: replay.extend(make_episode(1, 2))):  # noqa: B023
            replay.derive("copy", total, producer="a")
        assert torch.equal(replay[:]["copy"], replay[:]["action"])


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda episode: torch.zeros(len(episode)), r"must be float32 \[1\]"),
        (lambda episode: torch.zeros(len(episode), 1).bfloat16(), "bfloat16"),
        (lambda episode: None, "NoneType"),
        (lambda episode: episode, "holds no value"),
        ("ones", "takes a function"),
    ],
)
def test_unusable_values_are_refused(tmp_path, compute, message):
    replay = lr.ExperienceReplay(tmp_path, capacity=9)
    replay.extend(make_episode(0, 3).exclude(("next", "reward")))
    with pytest.raises(lr.LeRobotRLError, match=message):
        replay.derive(("next", "reward"), compute, producer="a")


def returns(episode):
    return episode["next", "reward"].flip(0).cumsum(0).flip(0)


def assert_returns_follow(replay):
    for episode in replay.episodes():
        assert torch.equal(episode["returns"], returns(episode))


def reward_of(value):
    return lambda episode: torch.full((len(episode), 1), value)


def test_a_column_follows_the_one_that_it_is_computed_from(replay):
    replay.derive(("next", "reward"), reward_of(1.0), producer="ones")
    replay.derive("returns", returns, producer="a")
    assert replay.episodes()[0]["returns"].flatten().tolist() == [4, 3, 2, 1]
    for change in (
        lambda: replay.derive(("next", "reward"), reward_of(2.0), producer="twos"),
        lambda: replay.extend(make_episode(3, 4)),
        lambda: replay.delete_derived(("next", "reward"), producer="twos"),
        lambda: replay.derive(("next", "reward"), reward_of(3.0), producer="twos"),
    ):
        change()
        assert_returns_follow(replay)
    assert replay.episodes()[0]["returns"][0] == 12


def test_a_column_sees_a_later_one_once_it_is_derived_again(replay):
    replay.derive("returns", returns, producer="a")
    recorded = replay[:]["returns"]
    replay.derive(("next", "reward"), reward_of(1.0), producer="ones")
    assert torch.equal(replay[:]["returns"], recorded)
    replay.derive("returns", returns, producer="a")
    assert_returns_follow(replay)


def test_columns_of_different_inputs_are_kept_apart_and_reused(replay):
    def views(compute):
        reopened = lr.ExperienceReplay(replay.root)
        plain, relabelled = reopened.view(), reopened.view()
        relabelled.derive(("next", "reward"), reward_of(1.0), producer="ones")
        for view in (plain, relabelled):
            view.derive("returns", compute, producer="a")
        return plain, relabelled

    for view in (*views(returns), *views(None)):
        assert_returns_follow(view)


def test_a_column_does_not_depend_on_what_it_never_reads(replay):
    replay.derive(FEATURES, backbone := Backbone(), producer="a")
    replay.derive(("observation", "other"), lambda seen: seen["observation", "state"], producer="a")
    replay.derive(FEATURES, backbone, producer="a")
    assert backbone.frames == 3 * 5


def test_a_key_that_was_looked_for_in_vain_counts_as_an_input(replay):
    def with_bonus(episode):
        return episode.get("bonus", episode["frame_id"] * 0)

    replay.derive("total", with_bonus, producer="a")
    replay.derive("bonus", constant(5), producer="a")
    replay.derive("total", with_bonus, producer="a")
    assert replay[:]["total"].tolist() == [5] * 12


@pytest.mark.parametrize(
    "use",
    [
        lambda episode: episode.clone(),
        lambda episode: episode.copy(),
        copy.deepcopy,
        lambda episode: pickle.loads(pickle.dumps(episode)),
        lambda episode: torch.cat(episode.split(3)),
        lambda episode: torch.stack(list(episode)),
        lambda episode: episode.exclude("action").to("cpu"),
        lambda episode: episode.select("next").apply(torch.clone),
        lambda episode: episode.flatten_keys().unflatten_keys(),
        lambda episode: episode.set("more", episode["action"]).lock_(),
        lambda episode: type(episode)(episode.to_dict(), episode.shape),
    ],
)
def test_the_episode_that_a_function_gets_is_an_ordinary_tensordict(replay, use):
    replay.derive("later", lambda episode: use(episode)["next", "observation", "image"], producer="a")
    assert torch.equal(replay[:]["later"], replay[:]["next", "observation", "image"])


def test_only_the_frames_that_are_used_are_read_and_per_step_bounds_them(tmp_path):
    episode = make_episode(0, 200)
    for side in (episode, episode["next"]):
        shades = side["observation", "state"][:, 1].to(torch.uint8)
        side["observation", "image"] = shades[:, None, None, None].expand(-1, 3, 300, 400)
    replay = lr.ExperienceReplay(tmp_path, 200)
    replay.extend(episode)
    frame_bytes = episode["observation", "image"].numel()

    def peak(*arguments, **options):
        tracemalloc.start()
        replay.derive(*arguments, producer="a", **options)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak("returns", returns) < frame_bytes / 100
    assert peak(("observation", "speed"), lambda seen: seen["observation", "state"]) < frame_bytes / 100
    assert peak(FEATURES, lambda seen: seen["observation", "image"][:, 0, 0, :1], per_step=True) < frame_bytes / 2
    assert replay.storage[:][("next", *FEATURES)].flatten().tolist() == list(range(1, 201))


def record(folder, tags, capacity=20):
    """Episodes whose lengths and observations do not depend on `tags`, so that only their rewards tell them apart."""
    replay = lr.ExperienceReplay(folder, capacity)
    for tag in tags:
        episode = make_episode(replay.episodes_written, 4)
        replay.extend(episode.set(("next", "reward"), episode["next", "reward"] + tag))
    return replay


def derive_both(replay):
    replay.derive("returns", returns, producer="a")
    replay.derive(FEATURES, Backbone(), producer="a")
    return replay


def assert_both_right(replay):
    for episode in list(replay.episodes())[1:]:
        assert torch.equal(episode["returns"], returns(episode))
        for side in (episode, episode["next"]):
            assert torch.equal(side[FEATURES], Backbone()(side))


@pytest.mark.parametrize("seed", range(15))
def test_no_damage_to_a_columns_files_serves_a_wrong_value(tmp_path, seed):
    random = np.random.default_rng(seed)
    replay = derive_both(record(tmp_path, range(random.integers(2, 8))))
    for _ in range(3):
        damage(random.choice(sorted(tmp_path.glob("derived/*/*"))), random)
        replay = record(tmp_path, range(random.integers(0, 2)))
        assert_both_right(derive_both(replay))


@pytest.mark.parametrize("seed", range(12))
def test_a_folder_pieced_together_from_two_histories_serves_its_own_values(tmp_path, seed):
    random = np.random.default_rng(seed)
    derive_both(record(tmp_path / "ours", range(3)))
    shutil.copytree(tmp_path / "ours", tmp_path / "theirs")
    derive_both(record(tmp_path / "theirs", range(10, 10 + random.integers(1, 6))))
    ours = record(tmp_path / "ours", range(20, 20 + random.integers(0, 6)))
    if seed % 2:
        derive_both(ours)
    for path in sorted(tmp_path.glob("theirs/derived/*/*")):
        if seed % 3 == 0 or random.random() < 0.5:
            shutil.copy2(path, tmp_path / "ours" / path.relative_to(tmp_path / "theirs"))
    assert_both_right(derive_both(record(tmp_path / "ours", range(30, 30 + random.integers(0, 2)))))


def test_a_folder_recorded_anew_shares_no_value_with_one_that_is_still_open(tmp_path):
    old = derive_both(record(tmp_path, range(4)))
    for path in filter(Path.is_file, tmp_path.iterdir()):
        path.unlink()
    new = derive_both(record(tmp_path, range(10, 14)))
    for replay in (new, old, new):
        assert_both_right(replay)


def test_a_copied_column_is_checked_and_not_computed_again(replay, tmp_path_factory):
    derive_both(replay)
    copied = lr.ExperienceReplay(shutil.copytree(replay.root, tmp_path_factory.mktemp("copy") / "buffer"))
    copied.derive("returns", producer="a")
    copied.derive(FEATURES, producer="a")
    assert_both_right(copied)


def test_a_folder_that_cannot_be_written_gets_its_columns_in_the_users_cache(replay, monkeypatch):
    replay.derive("returns", returns, producer="a")
    before = {path: path.stat().st_mtime_ns for path in replay.root.rglob("*")}
    monkeypatch.setattr(os, "access", lambda path, mode: not Path(path).is_relative_to(replay.root))
    for backbone in (Backbone(), None):
        dataset = lr.ExperienceReplay(replay.root, read_only=True)
        dataset.derive("returns", producer="a")
        dataset.derive(FEATURES, backbone, producer="a")
        assert_both_right(dataset)
    assert before == {path: path.stat().st_mtime_ns for path in replay.root.rglob("*")}


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("stored", ["jpeg", "clip"])
def test_a_function_gets_the_pixels_of_encoded_frames(tmp_path, monkeypatch, clip, stored, per_step):
    def both_sides(episode):
        return torch.cat([side["observation", "image"].view(len(side), -1) for side in (episode, episode["next"])], 1)

    monkeypatch.setattr(inputs, "_PIECE_BYTES", 4500)
    *_, (replay, _) = random_history(tmp_path, 0, **({"frames": "jpeg"} if stored == "jpeg" else {"clip": clip}))
    replay.derive("both", both_sides, producer="a", per_step=per_step)
    replay.derive(FEATURES, Backbone(), producer="a", per_step=per_step)
    steps = replay[:]
    assert torch.equal(steps["both"], both_sides(steps))
    assert torch.allclose(steps["next"][FEATURES], Backbone()(steps["next"]))


SCALE = 1.0


def by_a_global(episode):
    return episode["action"] * SCALE


def scaled(kind, scale, monkeypatch):
    """Two functions of one kind differ only in `scale`, which each kind holds in another place."""
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = scale * torch.eye(2)
    settings = {"scale": scale}
    monkeypatch.setitem(globals(), "SCALE", scale)
    return {
        "code": (lambda episode: episode["action"] * 1.0) if scale == 1 else lambda episode: episode["action"] * 2.0,
        "closure": lambda episode: episode["action"] * scale,
        "dict": lambda episode: episode["action"] * settings["scale"],
        "weights": lambda episode: layer(episode["action"]),
        "global": lambda episode: by_a_global(episode),
        "partial": functools.partial(lambda episode, by: episode["action"] * by, by=scale),
    }[kind]


@pytest.mark.parametrize("kind", ["code", "closure", "dict", "weights", "global", "partial"])
def test_a_changed_function_is_not_served_the_old_values_and_the_same_one_is(replay, monkeypatch, kind):
    builds = []
    for scale in (1.0, 1.0, 2.0):
        reopened = lr.ExperienceReplay(replay.root)
        reopened.derive("scaled", scaled(kind, scale, monkeypatch), producer="a")
        assert torch.equal(reopened["scaled"], scale * reopened["action"])
        builds += replay.root.glob("derived/*/column.json")
    assert builds[0] == builds[1] != builds[2]


@pytest.mark.parametrize("use", ["helper.scale()", "helper.SCALE", "helper.Rule.scale()"])
def test_a_change_in_the_users_helper_file_is_a_changed_function(replay, tmp_path_factory, monkeypatch, use):
    for scale in (1, 22):
        source = f"SCALE = {scale}\ndef scale(): return {scale}\nclass Rule:\n  scale = staticmethod(lambda: {scale})"
        (path := tmp_path_factory.mktemp("code") / "helper.py").write_text(source)
        monkeypatch.syspath_prepend(path.parent)
        monkeypatch.delitem(sys.modules, "helper", raising=False)
        compute = eval(f"lambda episode: episode['action'] * {use}", {"helper": importlib.import_module("helper")})
        replay.derive("scaled", compute, producer="a")
        assert torch.equal(replay["scaled"], scale * replay["action"])
