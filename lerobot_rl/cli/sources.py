"""The env that collects, and the source of a training run's episodes."""

import contextlib
from collections.abc import Callable
from typing import Any

from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.cli import scoring
from lerobot_rl.collect.source import LocalSource, Source
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.signals import StopRequest

COLLECTION_SEEDS = 2**31  # added to the run's seed, so that evaluation's starts stay unseen
_WATCHABLE_FPS = 10

Start = Callable[[ExperienceReplay], Source]


def prepare_source(config: dict[str, Any], agent: Agent, stop: StopRequest, stack: contextlib.ExitStack) -> Start:
    """Whatever can be refused is refused here, before the run has a folder. `stack` closes the source."""
    env = stack.enter_context(contextlib.closing(open_collecting_env(config, agent)))
    seed = (config["seed"] + COLLECTION_SEEDS) % 2**32
    return lambda replay: LocalSource(env, seed, replay.storage.store.head.episodes, stop)


def open_collecting_env(config: dict[str, Any], agent: Agent | None = None) -> EnvBase:
    """With the pace and the teleoperator, which an evaluation goes without."""
    teleop, fps = config["teleop"], config["fps"]
    wrappers = {} if teleop["name"] == "none" else {"teleop": teleop}
    if fps is None and teleop["name"] not in ("none", "scripted"):
        fps = config["env"].get("fps") or _WATCHABLE_FPS
    return scoring.open_env(config["env"], **wrappers, **({} if fps is None else {"fps": fps}))
