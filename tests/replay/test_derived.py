import subprocess
import sys
import threading

import pytest
import torch

import lerobot_rl as lr
from tests.fakes import make_episode
from tests.replay.interrupts import interrupted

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
    replay.derive("mark", constant(1), producer="a")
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
