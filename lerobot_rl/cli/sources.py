"""The source of a training run's episodes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from lerobot_rl.agents.base import Agent
from lerobot_rl.cli import runs, workers, wrappers
from lerobot_rl.collect.source import LocalSource, Source
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.signals import StopRequest

COLLECTION_SEEDS = 2**31  # added to the run's seed, so that evaluation's starts stay unseen

Start = Callable[[ExperienceReplay], Source]


def prepare_source(config: dict[str, Any], agent: Agent, stop: StopRequest, stack: contextlib.ExitStack) -> Start:
    """Whatever can be refused is refused here, before the run has a folder. `stack` closes the source."""
    if classifier := wrappers.load_reward(config):
        classifier.share_backbone(agent)
    open_env = functools.partial(wrappers.open_collecting_env, runs.without_secrets(config), classifier)
    seed = (config["seed"] + COLLECTION_SEEDS) % 2**32
    if workers.wanted(config):
        return workers.prepare_source(config, open_env, agent.policy, seed, stop, stack)
    env = stack.enter_context(contextlib.closing(open_env()))
    return lambda replay: LocalSource(env, seed, replay.episodes_written, stop)
