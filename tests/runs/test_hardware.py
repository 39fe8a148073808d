"""A user's env that declares `is_hardware` is guarded as our own arm is."""

import gymnasium
import pytest

import lerobot_rl as lr
from lerobot_rl.collect.ray.player import Player
from lerobot_rl.collect.source import EpisodeSource
from lerobot_rl.config.options import Origin
from lerobot_rl.config.resolve import resolve, settings_in
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.runs.plan import Objects
from lerobot_rl.runs.sources import Collection
from lerobot_rl.runs.training_run import run_training
from lerobot_rl.testing.envs import Reach, random_play

moves = []


class ConsoleWrapper(Reach):
    def reset(self, **options):
        moves.append("reset")
        return super().reset(**options)


class Arm(ConsoleWrapper):
    is_hardware = True
    action_space = gymnasium.spaces.Box(0, 4, (1,))


class Guard(gymnasium.Wrapper):
    is_hardware = True


gymnasium.register("Arm-v0", Arm)
gymnasium.register("WrappedArm-v0", lambda: Guard(ConsoleWrapper()))
either = pytest.mark.parametrize("name", ["Arm-v0", "WrappedArm-v0"])


@pytest.fixture(autouse=True)
def never_moved(cli):
    moves.clear()
    yield
    assert not moves


class Finished(EpisodeSource):
    wants_policy = publish = poll = close = lambda *arguments: None


@either
def test_it_is_neither_probed_nor_batched_nor_played_by_a_worker(name):
    lr.make_env(name)
    with pytest.raises(lr.LeRobotRLError, match="cannot be batched"):
        lr.make_env(name, num_envs=2).reset()
    with pytest.raises(lr.LeRobotRLError, match="not the arm"):
        _ = Player(lambda: (lambda: lr.make_env(name), None), 1, 0).env


def test_ray_is_not_started_for_it(cli):
    assert "not the arm" in cli("eval", "env=gym", "env.id=Arm-v0", "source=ray", status=1)


@either
def test_a_file_alone_never_moves_it(cli, name):
    lr.save_agent(lr.make_agent("sac", lr.make_env(name)), "agent")
    assert f"name its id yourself: env.id={name}" in cli("eval", "checkpoint=agent", status=1)
    cli("eval", "checkpoint=agent", f"env.id={name}", "eval.episodes=1", "eval.videos=0")
    assert moves.pop() == "reset"


@either
def test_a_learner_leaves_it_to_the_actor(cli, name):
    random_play("demos", lr.make_env(Reach), 2).close()
    stopping = {"offline_steps": 2, "online_steps": 1, "eval": {"every": 1}, "batch_size": 2, "output_dir": "run"}
    options = {"agent": "sac", "env": name, "dataset": {"path": "demos"}} | stopping
    options = resolve(TrainOptions, settings_in(TrainOptions, options, Origin.USER))
    given = Objects(callback=lambda metrics: metrics["step"] >= 1)
    run = run_training(options, given, for_actors=lambda *arguments: Collection(lambda replay: Finished()))
    assert (run.scores, run.agent.spaces.bounds) == (None, ([0.0], [4.0]))
