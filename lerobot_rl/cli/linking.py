"""Puts each end of the link together from its options."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.registry import build_agent
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.cli import learning, runs, sources, wrappers
from lerobot_rl.collect.link.actor import Actor
from lerobot_rl.collect.link.protocol import Link, describe
from lerobot_rl.collect.link.server import LinkSource
from lerobot_rl.collect.link.spool import Spool
from lerobot_rl.errors import ConfigError
from lerobot_rl.signals import StopRequest


def serve(config: dict[str, Any]) -> None:
    link = _link(config)
    if link.is_loopback:  # so the actor is on this machine, and needs a core
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) - 1)))

    def prepare(config: dict[str, Any], agent: Agent, stop: StopRequest, stack: contextlib.ExitStack) -> sources.Start:
        source = stack.enter_context(contextlib.closing(LinkSource(link, describe(config["agent"]["name"], agent))))
        print(f"Listening on {dataclasses.replace(link, port=source.port).address}", flush=True)
        return lambda replay: source

    learning.train(config, "learner", prepare)


def act(config: dict[str, Any], stop: StopRequest, *, learner_is_starting: bool = False) -> None:
    link, settings = _link(config), dict(config["agent"])
    if link.warmup == "operator" and config["teleop"]["name"] == "none":
        raise ConfigError("link.warmup=operator needs an operator: pass teleop=keyboard, gamepad, leader or scripted.")
    torch.set_num_threads(1)  # one step at a time gains nothing from more, and a learner may be next door
    folder = Path(config["output_dir"] or "runs/actor").expanduser() / runs.SPOOL
    classifier = wrappers.load_reward(config)
    with contextlib.closing(wrappers.open_collecting_env(config, classifier)) as env:
        name = settings.pop("name")
        agent = build_agent(name, Spaces.of_env(env), config["device"], settings)
        if classifier:
            classifier.share_backbone(agent)

        def warming_up(now: bool) -> None:
            if link.warmup == "operator":
                env.gymnasium_env.teleoperator.drive = now

        with durable.disk_errors(f"create {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        with durable.occupy(folder), stop:
            spool, fps = Spool(folder), wrappers.pace_of(config)
            actor = Actor(env, agent.policy, spool, link, fps=fps, warming_up=warming_up)
            try:
                actor.run(describe(name, agent), stop, learner_is_starting=learner_is_starting)
            finally:
                print(f"Played {actor.episodes:,} episodes. {len(spool):,} wait in {folder}.", flush=True)


def _link(config: dict[str, Any]) -> Link:
    return Link(**config["link"] | {"token": config["link"]["token"] or os.environ.get("LEROBOT_RL_TOKEN")})
