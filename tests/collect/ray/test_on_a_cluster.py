"""A worker takes seconds to start, so each test gets as much as it can from its own."""

import contextlib
import csv
import dataclasses
import functools
import itertools
import json
import os
import re
import time
from pathlib import Path

import pytest
import ray
import torch
from tensordict.nn import TensorDictModule

import lerobot_rl as lr
from lerobot_rl.agents.sac import SAC
from lerobot_rl.collect.ray.options import WorkerOptions
from lerobot_rl.collect.ray.source import RaySource
from lerobot_rl.collect.ray.workers import Workers
from lerobot_rl.collect.source import WARM_UP
from lerobot_rl.signals import StopRequest
from lerobot_rl.testing.envs import Countdown, countdown
from lerobot_rl.testing.ray_cluster import workers_of
from tests.paths import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def on_ray(cluster):
    return "source=ray", f"source.address={cluster.address}"


def constant_policy():
    network = torch.nn.Linear(2, 1).requires_grad_(False)
    network.weight.zero_()
    network.bias.zero_()
    return TensorDictModule(network, [("observation", "state")], ["action"])


def lengths(episodes):
    return [len(episode) for episode in episodes]


def assert_same_steps(folder, other):
    ours, theirs = (lr.ExperienceReplay(name)[:] for name in (folder, other))
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    assert (ours == theirs).all()


@pytest.fixture(scope="class")
def workers(cluster):
    options = WorkerOptions(workers=2, address=cluster.address)
    with contextlib.closing(Workers(countdown, constant_policy(), options)) as workers:
        yield workers


class TestOnePool:
    def test_results_come_in_order_though_the_first_ends_last(self, workers, tmp_path):
        def first(player):
            while not (tmp_path / "last").exists():
                time.sleep(0.01)
            return "first", os.getpid()

        def last(player):
            (tmp_path / "last").touch()
            return "last", os.getpid()

        names, processes = zip(*workers.map([first, last]), strict=True)
        assert names == ("first", "last")
        assert len({*processes, os.getpid()}) == 3

    def test_a_result_too_large_for_a_reply_is_fetched_from_its_node(self, workers):
        assert list(workers.map([lambda player: b"frame" * 1_000_000])) == [b"frame" * 1_000_000]

    def test_collection_stays_within_its_window_and_each_episode_has_its_own_weights(self, workers, tmp_path):
        replay, policy = lr.ExperienceReplay(tmp_path, 1000), constant_policy()
        source = RaySource(workers, seed=5, episodes_so_far=2, stop=StopRequest())

        def write(payload, origin):
            assert payload.write_to(replay, origin)
            assert not payload.write_to(replay, origin)

        while replay.num_episodes < 6:
            version = replay.num_episodes
            policy.module.bias.fill_(version / 8)
            if source.wants_policy(idle=True):
                source.publish(policy, version)
            source.poll(write, idle=False)
            assert (replay.num_episodes, workers.pending, source.wants_policy(idle=False)) == (version, 4, False)
            source.poll(write, idle=True)
        assert source.metrics()["policy_lag"] == 3
        while not source.finish():
            source.poll(write, idle=True)
        assert [int(episode["policy_version"][0]) for episode in replay.episodes()] == [0, 0, 0, 0, 1, 2, 3, 4, 5]
        assert torch.equal(replay[:]["action"], replay[:]["policy_version"] / 8)
        assert lengths(replay.episodes()) == lengths(lr.rollout(countdown(), None, 11, seed=5))[2:]

    def test_a_stopped_run_keeps_the_episodes_that_had_ended(self, workers, monkeypatch):
        monkeypatch.setattr(workers, "close", lambda: None)  # other tests need them
        stop, written = StopRequest(), []
        source = RaySource(workers, seed=5, episodes_so_far=0, stop=stop)
        source.publish(None, WARM_UP)
        while not all(task.done for task in workers._tasks):
            source.poll(lambda payload, origin: written.append(payload.steps), idle=False)
        assert not written
        stop.set()
        source.close()
        assert torch.equal(
            torch.cat(written)["action"], torch.cat(list(lr.rollout(countdown(), None, 4, seed=5)))["action"]
        )

    def test_an_env_that_raises_once_is_made_again(self, workers, tmp_path):
        def job(player):
            if not (tmp_path / "raised").exists():
                (tmp_path / "raised").touch()
                player.env.spoiled = True
                raise OSError("a glitch")
            return vars(player.env).get("spoiled", False)

        assert list(workers.map([job])) == [False]
        assert (tmp_path / "raised").exists()

    def test_a_hung_worker_is_replaced_and_only_its_job_is_repeated(self, workers, tmp_path):
        def job(player, number):
            with (tmp_path / str(number)).open("a") as attempts:
                attempts.write("x")
            if number == 1 and (tmp_path / "1").read_text() == "x":
                time.sleep(10_000)
            return number

        for number in range(4):
            workers.submit(functools.partial(job, number=number))
        while not (tmp_path / "3").exists() or sum(task.done for task in workers._tasks) < 3:
            workers.tend(0.1)
        while not ((tmp_path / "1").exists() and (tmp_path / "1").read_text()):
            time.sleep(0.01)
        patient = workers.options  # only the hung job ever meets the short limit, however slow this machine is
        workers.options = dataclasses.replace(patient, episode_timeout=1e-6)
        workers.tend()
        workers.options = patient
        assert list(workers.map([])) == [0, 1, 2, 3]
        assert [(tmp_path / str(number)).read_text() for number in range(4)] == ["x", "xx", "x", "x"]
        assert workers.replaced == 1

    def test_an_env_that_always_fails_raises_its_own_error(self, workers):
        def job(player):
            raise FloatingPointError("the physics diverged")

        with pytest.raises(FloatingPointError, match="the physics diverged") as caught:
            list(workers.map([job]))
        assert "in job" in caught.value.__notes__[0]
        workers._tasks.clear()

    def test_a_job_that_keeps_killing_workers_is_given_up(self, workers, monkeypatch):
        monkeypatch.setattr("lerobot_rl.collect.ray.workers._ATTEMPTS", 1)
        with pytest.raises(lr.LeRobotRLError, match="failed to play the same episode. The last was lost"):
            list(workers.map([lambda player: os._exit(1)]))


def test_a_sampler_follows_its_policy_and_resumes_with_new_workers(cluster, tmp_path):
    gate = tmp_path / "closed"

    class Gated(Countdown):
        def reset(self, **options):
            while gate.exists():
                time.sleep(0.01)
            return super().reset(**options)

    replay, policy = lr.ExperienceReplay(tmp_path / "replay", 1000, batch_size=20), constant_policy()
    make = functools.partial(lr.RemoteSampler, Gated, policy, replay, workers=1, address=cluster.address)
    with make(seed=3) as sampler:
        assert sampler.sample() == replay.num_episodes
        assert len(replay) >= 20
        policy.module.bias.fill_(0.5)
        while not replay[:]["policy_version"].any():
            assert sampler.sample(timeout=None) > 0
        gate.touch()
        while sampler.sample(timeout=0.2):
            pass
        assert sampler.sample() == 0  # it would never return if it waited for an episode
        state = json.loads(json.dumps(sampler.state_dict()))
    assert not ray.is_initialized()

    gate.unlink()
    with make() as sampler:
        sampler.load_state_dict(state)
        assert not ray.is_initialized()
        assert sampler.sample(timeout=None) > 0
        returns = [episode["next", "reward"].sum().item() for episode in replay.episodes()]
        assert sampler.get_diagnostics() == {
            "best_return": max(returns),
            "last_return": returns[-1],
            "episodes": len(returns),
            "total_steps": len(replay),
            "buffer_size": len(replay),
        }
        ray.shutdown()
        with pytest.raises(lr.LeRobotRLError, match="shut down"):
            sampler.sample()
    assert not ray.is_initialized()
    assert torch.equal(replay[:]["action"], replay[:]["policy_version"] / 2)
    assert lengths(replay.episodes()) == lengths(lr.rollout(countdown(), None, len(returns), seed=3))


def test_more_than_the_cluster_has_is_reported_before_a_run_begins(cli, on_ray):
    error = cli("train", "experiment=so101_rlpd", *on_ray, "source.gpus=1", "output_dir=run", status=1)
    assert "1 CPU and 1 GPU each do not fit" in error
    assert not Path("run").exists()
    assert not ray.is_initialized()


def test_resources_that_others_hold_are_not_waited_on_for_ever(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("lerobot_rl.collect.ray.workers._START_SECONDS", 0.5)
    with ray.init(cluster.address):
        everything = ray.util.placement_group([{"CPU": 1}] * len(cluster.worker_nodes))
        assert everything.wait(600)
        sampler = lr.RemoteSampler(Countdown, None, lr.ExperienceReplay(tmp_path, 100))
        with sampler, pytest.raises(lr.LeRobotRLError, match="No worker has started"):
            sampler.sample()
        assert ray.is_initialized()  # the connection was not the sampler's to end


def test_the_example_in_the_manual_runs(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.S)
    names = {}
    with ray.init(cluster.address):
        exec(example, names)
    assert len(names["replay"]) == names["state"]["total_steps"] > 0


def test_recording_on_workers_gives_the_same_episodes(cli, on_ray, monkeypatch):
    cli("record", "episodes=5", "noise=0.1", "output_dir=here")
    cli("record", "episodes=2", "noise=0.1", "output_dir=there")
    monkeypatch.delattr("lerobot_rl.collect.demonstrations.record")  # so that only a worker can play them
    cli("record", "episodes=3", "noise=0.1", "output_dir=there", *on_ray, "source.workers=1")
    assert_same_steps("here", "there")


def test_training_and_evaluation_match_local_ones_though_a_worker_and_a_node_are_killed(
    cli, cluster, on_ray, monkeypatch
):
    scoring = ["eval.episodes=3", "eval.max_steps=10", "eval.num_envs=1"]  # a batch rounds otherwise than a worker
    run = ["train", "experiment=so101_rlpd", "online_steps=400", "replay_ratio=0.1", "batch_size=16", *scoring]
    cli(*run, "output_dir=here")
    seen, steps = [], itertools.count()

    def sabotage(*arguments, update=SAC.update):
        """Once for each worker, while the learner is busy with the first episode that it played."""
        if next(steps) % 2 == 0 and len(seen) < 2:
            for process, node in workers_of(cluster):
                if process not in seen:
                    seen.append(process)
                    process.kill() if len(seen) == 1 else cluster.remove_node(node, allow_graceful=False)
        return update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SAC, "update", sabotage)
        cli(*run, "output_dir=there", *on_ray, "source.workers=1", "source.ahead=1")
    assert list(csv.DictReader(Path("there/metrics.csv").read_text().splitlines()))[-1]["workers_replaced"] == "2"
    assert len(cluster.worker_nodes) == 2
    assert_same_steps("here/replay", "there/replay")

    monkeypatch.delattr("lerobot_rl.runs.evaluate.in_process")
    cli("eval", "checkpoint=there", "output_dir=spread", *scoring, "eval.videos=2", *on_ray)
    here, spread = (json.loads(Path(name, "eval.json").read_text()) for name in ("here", "spread"))
    assert here["checkpoint"]["sha256"] == spread["checkpoint"]["sha256"]
    assert here.keys() == spread.keys()
    assert [row | {"video": None} for row in here["episodes"]] == [row | {"video": None} for row in spread["episodes"]]
    videos = [row["video"] for row in spread["episodes"]]
    assert videos == ["spread/videos/eval_episode_0.mp4", "spread/videos/eval_episode_1.mp4", None]
    assert Path(videos[0]).read_bytes() == Path(here["episodes"][0]["video"]).read_bytes()

    protocol = ["eval.stochastic=true", "eval.success_at=last", "eval.reference_returns=[0,2]", "eval.videos=0"]
    pendulum = lr.make_agent("sac", lr.make_env("Pendulum-v1"), hidden=[8])
    cli("eval", f"checkpoint={lr.save_agent(pendulum, 'sac')}", "output_dir=sampled", *scoring, *protocol, *on_ray)
    sampled = json.loads(Path("sampled/eval.json").read_text())
    keywords = {"stochastic": True, "success_at": "last", "reference_returns": [0, 2]}
    expected = lr.eval_policy(lr.make_env("Pendulum-v1"), pendulum.policy, 3, 10, **keywords)
    assert (sampled["episodes"], sampled["normalized_score"]) == (expected["episodes"], expected["normalized_score"])


def test_each_worker_plays_a_batch_from_the_seeds_that_one_env_would_have(cli, on_ray):
    env = ("env=gym", "env.id=Pendulum-v1", "+env.max_episode_steps=4")
    run = ("agent=sac", "agent.hidden=[8]", "online_steps=24", "warmup_steps=20", "eval.episodes=1", "eval.videos=0")
    cli("train", *env, *run, "+env.num_envs=3", *on_ray, "source.workers=1", "output_dir=there")
    cli("train", *env, *run, "output_dir=here")
    there, here = (lr.ExperienceReplay(f"{name}/replay")["observation", "state"][::4] for name in ("there", "here"))
    assert len(there) % 3 == 0 and torch.equal(there[:6], here)
