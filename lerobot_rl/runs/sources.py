"""Who plays a run's episodes: this process, or Ray workers."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.collect.local import LocalSource
from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.ray.player import check_unattended
from lerobot_rl.collect.ray.source import RaySource
from lerobot_rl.collect.ray.workers import Workers
from lerobot_rl.collect.source import EpisodeSource
from lerobot_rl.envs.traits import is_hardware, lacks_reward
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.runs.envs import Envs, for_collecting, load_reward
from lerobot_rl.runs.options import CollectionOptions, RunOptions, TrainOptions
from lerobot_rl.signals import StopRequest

COLLECTION_SEEDS = 2**31  # added to the run's seed, so that evaluation's starts stay unseen


class Collection(NamedTuple):
    start: Callable[[ExperienceReplay], EpisodeSource]
    env: EnvBase | None = None  # if it is in this process


def prepare_source(
    options: TrainOptions, envs: Envs, agent: Agent, stop: StopRequest, stack: contextlib.ExitStack
) -> Collection:
    """Whatever can be refused is refused here, before the run has a folder. `stack` closes the source."""
    if reward := load_reward(options):
        reward.share_backbone(agent)
    around, seed = for_collecting(options, reward), (options.seed + COLLECTION_SEEDS) % 2**32
    if (workers := start_workers(options, envs, around, agent.policy, stack)) is not None:

        def start(replay: ExperienceReplay) -> EpisodeSource:
            source = RaySource(workers, seed, replay.episodes_written, stop, frames=replay.frames, task=options.task)
            return stack.enter_context(contextlib.closing(source))  # before the buffer is, since it may still write

        return Collection(start)
    env = stack.enter_context(envs.open(**around))
    if env.ndim:
        raise ConfigError("A run collects from one env, not from a batch. For several at once, use source=ray.")
    check_has_reward(env)
    if options.warmup_steps and not options.resume:
        check_random_warmup(options, env)

    def start_here(replay: ExperienceReplay) -> EpisodeSource:
        if replay.write_count < options.warmup_steps:  # which only now is known of a resumed run
            check_random_warmup(options, env)
        return LocalSource(env, seed, replay, stop, options.task)

    return Collection(start_here, env)


def check_has_reward(env: EnvBase) -> None:
    if lacks_reward(env):
        raise ConfigError(
            "Nothing would ever reward this arm, so it could learn nothing. Judge its episodes yourself, with "
            "teleop=keyboard, gamepad or leader; or give it a reward classifier, with classifier=FOLDER."
        )


def check_random_warmup(options: TrainOptions, env: EnvBase) -> None:
    if is_hardware(env) and not options.random_warmup:
        raise ConfigError(
            "During warmup_steps this hardware would move at random. Start a run without them, let an actor's operator "
            "drive with link.warmup=operator or, if you mean it, pass random_warmup=true."
        )


def check_workers(options: RunOptions, envs: Envs) -> None:
    """Call this before any device is opened."""
    if options.source.workers:
        check_unattended(envs.kind, options.env.settings.get("teleop"))
        if isinstance(options, CollectionOptions):
            check_unattended(None, options.teleop.name)


def start_workers(
    options: RunOptions, envs: Envs, around: dict[str, Any], policy: Policy | None, stack: contextlib.ExitStack
) -> Workers | None:
    """None unless the options ask for Ray."""
    if (workers := options.source.workers) is None:
        return None
    return stack.enter_context(contextlib.closing(Workers(envs.for_workers(**around), policy, workers)))
