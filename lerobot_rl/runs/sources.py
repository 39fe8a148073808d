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
from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.envs.traits import check_hardware_is_alone, is_attended, is_hardware, lacks_reward, step_limit
from lerobot_rl.envs.wrappers.intervention import intervention_wrapper_of
from lerobot_rl.errors import ConfigError, check_count
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.runs.console import open_env
from lerobot_rl.runs.envs import NEEDS_ENV, Envs, for_collecting, load_reward, pace_of
from lerobot_rl.runs.options import CollectionOptions, RunOptions, TrainOptions
from lerobot_rl.signals import StopRequest

COLLECTION_SEEDS = 2**31  # added to the run's seed, so that evaluation's starts stay unseen


class Collection(NamedTuple):
    start: Callable[[ExperienceReplay], EpisodeSource]
    env: EnvBase | None = None  # if it is in this process
    unfinished: bool = False  # whether the learner updates between steps, on episodes under way too


def prepare_source(
    options: TrainOptions,
    envs: Envs,
    agent: Agent,
    stop: StopRequest,
    stack: contextlib.ExitStack,
    scored_in: EnvBase | None,
    console: OperatorState | None = None,
) -> Collection:
    """Whatever can be refused is refused here, before the run has a folder. `stack` closes the source."""
    if scored_in is None:
        raise ConfigError(NEEDS_ENV)
    reward = load_reward(options)
    if reward:
        reward.share_backbone(agent)
    around = for_collecting(options, reward) | options.env.batch
    seed = (options.seed + COLLECTION_SEEDS) % 2**32
    workers = start_workers(options, envs, around, agent.policy, stack)
    if workers is None:
        return _in_this_process(options, stack.enter_context(open_env(envs, around, console)), seed, stop)

    own_size = 1 if options.eval.num_envs else scored_in.batch_size.numel()  # a function may make a vector env
    size = check_count("num_envs", around.get("num_envs", own_size))
    # A worker sends only episodes that have ended.
    longest = max(min(options.online_steps, options.capacity) // size, 1)
    max_steps = None if step_limit(scored_in) else longest

    def start(replay: ExperienceReplay) -> EpisodeSource:
        playing: dict[str, Any] = {"task": options.task, "num_envs": size, "max_steps": max_steps}
        source = RaySource(workers, seed, replay.episodes_written, stop, frames=replay.frames, **playing)
        return stack.enter_context(contextlib.closing(source))  # before the buffer is, since it may still write

    return Collection(start)


def _in_this_process(options: TrainOptions, env: EnvBase, seed: int, stop: StopRequest) -> Collection:
    check_hardware_is_alone(env)
    check_has_reward(env)
    if options.warmup_steps and not options.resume:
        check_random_warmup(options, env)
    has_operator = intervention_wrapper_of(env) is not None
    is_live = is_hardware(env) or has_operator or is_attended(env) or bool(pace_of(options))
    if options.unfinished and is_hardware(env):
        raise ConfigError(
            "With unfinished=true, this hardware would wait for updates between its steps. Leave that out, or use "
            "`lerobot-rl hil`, whose learner has a process of its own."
        )
    unfinished = options.unfinished
    if unfinished is None:
        unfinished = bool(env.ndim) or not (is_live or step_limit(env))
    # An arm is not halted in mid-motion if its episode has an end, nor is an operator cut off.
    plays_on = has_operator or (is_hardware(env) and step_limit(env))
    until = None if plays_on else options.online_steps

    def start(replay: ExperienceReplay) -> EpisodeSource:
        if replay.write_count < options.warmup_steps:  # which only now is known of a resumed run
            check_random_warmup(options, env)
        return LocalSource(env, seed, replay, stop, options.task, step_by_step=unfinished, until=until)

    return Collection(start, env, unfinished)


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
