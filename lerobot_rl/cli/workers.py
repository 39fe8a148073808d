"""`source=ray`: the episodes of `train`, `eval` and `record` are played by Ray workers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torchrl.envs import EnvBase

from lerobot_rl.collect import wire
from lerobot_rl.collect.demonstrations import record, store_all, unused_seeds
from lerobot_rl.collect.ray.options import WorkerOptions
from lerobot_rl.collect.ray.player import OpenEnv, check_unattended, play
from lerobot_rl.collect.ray.source import RaySource
from lerobot_rl.collect.ray.workers import Workers
from lerobot_rl.collect.rollout import Policy
from lerobot_rl.collect.source import Source
from lerobot_rl.evaluation.on_workers import eval_on_workers
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.signals import StopRequest

Evaluate = Callable[..., dict[str, Any]]
Record = Callable[[ExperienceReplay, int, int, StopRequest], list[bool]]


def wanted(config: dict[str, Any]) -> bool:
    return config["source"]["name"] == "ray"


def check(config: dict[str, Any]) -> None:
    """Before any device is opened."""
    if wanted(config):
        for teleop in (config.get("teleop"), config["env"].get("teleop")):
            check_unattended(config["env"]["id"], teleop)


def prepare_source(
    config: dict[str, Any],
    open_env: OpenEnv,
    policy: Policy,
    seed: int,
    stop: StopRequest,
    stack: contextlib.ExitStack,
) -> Callable[[ExperienceReplay], Source]:
    workers = stack.enter_context(_start(config, open_env, policy))

    def start(replay: ExperienceReplay) -> Source:
        source = RaySource(workers, seed, replay.episodes_written, stop)
        return stack.enter_context(contextlib.closing(source))  # before the buffer is, since it may still write

    return start


@contextlib.contextmanager
def evaluating(config: dict[str, Any], open_env: OpenEnv, policy: Policy | None) -> Iterator[Evaluate | None]:
    """What evaluates in place of this process, if anything."""
    if not wanted(config):
        yield None
        return
    with _start(config, open_env, policy) as workers:
        yield functools.partial(eval_on_workers, workers)


@contextlib.contextmanager
def recording(config: dict[str, Any], env: EnvBase, open_env: OpenEnv, policy: Policy | None) -> Iterator[Record]:
    """What records: `env` in this process, or workers that each call `open_env`."""
    if not wanted(config):
        yield functools.partial(record, env, policy)
        return
    with _start(config, open_env, policy) as workers:
        yield functools.partial(_record_on_workers, workers, env.metadata.get("render_fps"))


def _start(config: dict[str, Any], open_env: OpenEnv, policy: Policy | None) -> contextlib.closing[Workers]:
    check(config)
    options = WorkerOptions(**{name: value for name, value in config["source"].items() if name != "name"})
    return contextlib.closing(Workers(open_env, policy, options))


def _record_on_workers(
    workers: Workers, fps: float | None, replay: ExperienceReplay, count: int, seed: int, stop: StopRequest
) -> list[bool]:
    jobs = (functools.partial(play, seed=each) for each in itertools.islice(unused_seeds(replay, seed), count))
    return store_all(map(wire.decode_episode, workers.map(jobs, lambda: bool(stop))), count, replay, fps)
