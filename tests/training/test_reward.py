import json
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import lerobot_rl as lr
from lerobot_rl.cli.main import main
from lerobot_rl.robots.inputs import OutcomeKey
from lerobot_rl.training.reward_training import _threshold
from tests.paths import FIXTURES


class Lamp(gymnasium.Env):
    """Eight steps. The lamp is lit, and the env reports success, while the action is above 0. It never terminates."""

    observation_space = spaces.Dict({"pixels": spaces.Dict({"front": spaces.Box(0, 255, (16, 16, 3), np.uint8)})})
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(False), {}

    def step(self, action):
        self.time += 1
        return self.observe(lit := bool(action[0] > 0)), -5.0, False, self.time == 8, {"success": lit}

    def observe(self, lit):
        return {"pixels": {"front": (self.np_random.integers(60, size=(16, 16, 3)) + 180 * lit).astype(np.uint8)}}


def lighting(*steps):
    return lambda step: step.set("action", torch.tensor([1.0 if step["step_count"].item() in steps else -1.0]))


def play(env, policy):
    return next(lr.rollout(env, policy, seed=0))


def record(folder, successes, failures):
    replay = lr.ExperienceReplay(folder, capacity=1000)
    for policy, count in ((lighting(4, 5, 6, 7), successes), (lighting(), failures)):
        for episode in lr.rollout(lr.make_env(Lamp), policy, count, seed=count):
            replay.extend(episode)
    return replay


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    record(folder / "data", 8, 12).close()
    assert not main(["classifier", f"{folder}/data", "backbone=null", "steps=60", "doubt=1", f"output_dir={folder}/é"])
    return folder / "é"


def test_it_is_judged_on_episodes_that_it_has_not_seen(trained):
    report = json.loads((trained / "classifier.json").read_text())
    assert (report["failed_episodes"], report["successful_episodes"]) == (3, 2)
    assert report["false_successes"] == report["missed_successes"] == report["early_successes"] == []
    assert (trained / "mistakes.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_are_reported(tmp_path):
    """A success on an episode's first step can never be three frames in a row."""
    replay = record(tmp_path / "data", 24, 0)
    replay.derive(("next", "success"), lambda e: (e["episode"] % 2 + e["frame_id"] == 0)[:, None], producer="test")
    report = lr.train_classifier(replay, tmp_path / "out", backbone=None, steps=20, frames=3, doubt=0)
    assert len(report["missed_successes"]) == report["successful_episodes"] == 3


def test_success_takes_several_frames_in_a_row_and_replaces_the_envs_reward(trained):
    env = lr.make_env(Lamp, wrap=lr.load_classifier(trained).wrap)
    flickering, steady = play(env, lighting(0, 1, 3, 4, 6, 7)), play(env, lighting(0, 2, 3, 4, 5))
    assert not flickering["next", "reward"].any() and not flickering["next", "success"].any()
    assert flickering["next", "truncated"][-1]
    assert steady["next", "reward"][:, 0].tolist() == [0, 0, 0, 0, 1]
    assert steady["next", "terminated"][-1] and steady["next", "success"][-1]


@pytest.mark.parametrize(
    ("outcome_key", "lit", "reward"), [(OutcomeKey.FAILURE, (0, 1, 2), 0), (OutcomeKey.SUCCESS, (), 1)]
)
def test_the_operators_key_overrides_it(trained, outcome_key, lit, reward):
    class Operator:
        attach = begin = act = close = lambda *arguments: None

        def outcome_key(self, ended):
            return outcome_key if ended else None

    episode = play(lr.make_env(Lamp, wrap=lr.load_classifier(trained).wrap, teleop=Operator()), lighting(*lit))
    assert (episode["next", "reward"].sum(), episode["next", "success"].any()) == (reward, bool(reward))


def test_relabelling_shadows_what_was_recorded(trained, tmp_path):
    replay = record(tmp_path, 1, 1)
    lr.load_classifier(trained).relabel(replay)
    assert replay[:]["next", "reward"][:, 0].tolist() == [0] * 6 + [1, 1] + [0] * 8
    assert torch.equal(replay[:]["next", "success"], replay[:]["next", "reward"].bool())
    assert (lr.ExperienceReplay(tmp_path)[:]["next", "reward"] == -5).all()


def test_the_threshold_lets_through_the_share_of_failed_episodes_that_was_asked_for():
    draws = np.random.default_rng(0).uniform(1, 2, (4000, 100))
    assert np.mean([new > _threshold(seen, 0.05) for new, *seen in draws.tolist()]) == pytest.approx(0.05, abs=0.01)


def test_unsuitable_data_and_cameras_are_refused(trained, tmp_path):
    with pytest.raises(lr.LeRobotRLError, match="has 5 and 0"):
        lr.train_classifier(record(tmp_path / "data", 5, 0), tmp_path / "out")
    with pytest.raises(lr.LeRobotRLError, match="needs 'observation.front'"):
        lr.make_env("so101_lift", wrap=lr.load_classifier(trained).wrap)
    with pytest.raises(lr.LeRobotRLError, match="no classifier.json"):
        lr.load_classifier(tmp_path)


def test_format_version_1_opens_whole():
    classifier = lr.load_classifier(FIXTURES / "classifier_v1")
    assert len(play(lr.make_env(Lamp, wrap=classifier.wrap), lighting(2, 3, 4))) == 5


def test_what_a_killed_training_left_is_trained_anew_and_nothing_else_is(trained, tmp_path):
    data, quick = lr.load_dataset(trained.parent / "data"), {"backbone": None, "steps": 2}
    with pytest.raises(lr.LeRobotRLError, match="already holds something"):
        lr.train_classifier(data, trained, **quick)
    shutil.copytree(trained, killed := tmp_path / "killed", ignore=shutil.ignore_patterns("classifier.json"))
    with pytest.raises(lr.LeRobotRLError, match="Train it again"):
        lr.load_classifier(killed)
    assert not main(["classifier", str(data.root), "backbone=null", "steps=2", f"output_dir={killed}"])
    assert [path.name for path in killed.glob("checkpoints/*")] == ["step_00000002"] and lr.load_classifier(killed)
