"""Puts each end of the link together: a learner, an actor, or both on this machine."""

import contextlib
import dataclasses
import multiprocessing
import os
import secrets
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.policy import frozen_backbone
from lerobot_rl.collect.grpc.actor import Actor
from lerobot_rl.collect.grpc.protocol import describe
from lerobot_rl.collect.grpc.server import LinkSource
from lerobot_rl.collect.grpc.upload_queue import UploadQueue
from lerobot_rl.collect.policies import one_core_spared
from lerobot_rl.console.episode_log import Job
from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.registry import is_leader
from lerobot_rl.envs.traits import is_hardware
from lerobot_rl.errors import ConfigError, LinkError
from lerobot_rl.host import environment
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.runs.console import open_console
from lerobot_rl.runs.envs import frames_for, pace_of
from lerobot_rl.runs.folder import SPOOL, new_folder
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.runs.plan import Role, make_plan
from lerobot_rl.runs.progress import ProgressMeter
from lerobot_rl.runs.sources import Collection, check_has_reward, check_random_warmup
from lerobot_rl.runs.training_run import check_startable, run_training
from lerobot_rl.signals import StopRequest


def learn(options: TrainOptions) -> None:
    """Train on the episodes that actors send, and serve them the weights."""
    if not options.online_steps:
        raise ConfigError("A learner needs online_steps and an agent that learns from them. Try experiment=so101_hil.")
    options.link.check_private(insecure=options.insecure)
    # On loopback the actor is on this machine, and needs a core.
    with one_core_spared() if options.link.is_loopback else contextlib.nullcontext():
        run_training(options, for_actors=_listen)


def act(options: TrainOptions, stop: StopRequest) -> None:
    """Run a learner's policy, and send the episodes back, until it has enough or `stop`."""
    with open_console(options, "actor", options.teleop.name, stop) as operator_state:
        _act(options, stop, operator_state, learner_is_starting=False)


def _act(
    options: TrainOptions, stop: StopRequest, operator_state: OperatorState | None, *, learner_is_starting: bool
) -> Actor:
    link = options.link
    link.check_private(insecure=options.insecure)
    if link.warmup == "operator" and options.teleop.name == "none":
        raise ConfigError("link.warmup=operator needs an operator: pass teleop=keyboard, gamepad, leader or scripted.")
    torch.set_num_threads(1)  # one step at a time gains nothing from more, and a learner may be next door
    folder = Path(options.output_dir or "runs/actor").expanduser() / SPOOL
    with contextlib.ExitStack() as stack:
        plan = make_plan(Role.ACTOR, options, stack, console=operator_state)
        options = plan.options
        spaces = plan.spaces
        agent = plan.agent
        env: Any = plan.env
        assert agent
        check_has_reward(env)
        if link.warmup == "operator":
            _check_can_drive(options, env)
        frames = frames_for(options, spaces, is_hardware(env))
        is_stored_as_seen = not (frames or spaces.crop_resize)
        features = is_stored_as_seen and bool(frozen_backbone(agent.policy))
        if plan.reward:
            plan.reward.share_backbone(agent)

        def warming_up(now: bool) -> None:
            if link.warmup == "operator":
                env.gymnasium_env.teleoperator.drive = now
            elif now:
                check_random_warmup(options, env)

        with durable.disk_errors(f"create {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        with durable.occupy(folder), stop:
            upload_queue = UploadQueue(folder)
            actor = Actor(
                env,
                agent.policy,
                upload_queue,
                link,
                fps=pace_of(options),
                frames=frames,
                task=options.task,
                send_features=features,
                warming_up=warming_up,
            )
            if operator_state:
                operator_state.job = Job(
                    task=options.task,
                    correct=actor.correct,
                    link=actor.link_report,
                    progress=actor.progress,
                    number_of=actor.number_of,
                    is_over=actor.is_finished,
                    is_warming_up=actor.is_warming_up,
                )
                operator_state.cameras.crop_resize = spaces.crop_resize
            try:
                actor.run(describe(agent), stop, learner_is_starting=learner_is_starting)
            finally:
                print(f"Played {actor.episodes:,} episodes. {len(upload_queue):,} wait in {folder}.", flush=True)
    return actor


def _check_can_drive(options: TrainOptions, env: Any) -> None:
    """Where the operator gives no action, the warm-up's random one would be played."""
    hardware = env.gymnasium_env.unwrapped
    by_keys = options.teleop.is_person and not is_leader(options.teleop.name)
    if by_keys and isinstance(hardware, RobotEnv) and not hardware.robot.by_tool:
        raise ConfigError(
            f"This {hardware.robot.noun} goes by its joints, so link.warmup=operator needs teleop=leader."
        )


def learn_and_act(options: TrainOptions, report: Callable[..., int]) -> None:
    """The actor is this process, because the operator's keys come from its terminal.

    `report(function, *arguments)` runs the learner in its process, and turns its errors into an exit status.
    """
    check_startable(options)
    with open_console(options, "hil", options.teleop.name, stop := StopRequest()) as operator_state:
        _learn_and_act(options, report, stop, operator_state)


def _learn_and_act(
    options: TrainOptions, report: Callable[..., int], stop: StopRequest, operator_state: OperatorState | None
) -> None:
    options = dataclasses.replace(options, output_dir=str(new_folder(options.output_dir, "hil")))
    # So that, should the port be another run's, this actor sends it nothing.
    os.environ.setdefault("LEROBOT_RL_TOKEN", secrets.token_hex())
    learner = multiprocessing.get_context("spawn").Process(target=_learn_apart, args=[options, report])
    with environment(TQDM_DISABLE="1"):  # the terminal's last line is the actor's
        learner.start()
    try:
        _once_ended(learner, stop.set)
        actor = _act(options, stop, operator_state, learner_is_starting=True)
        with stop:
            if operator_state:
                actor.follow_learner(stop.__bool__)
            while not stop:
                learner.join(0.1)
    finally:
        interrupted = learner.is_alive() and not wait([learner.sentinel], 0.2)
        if interrupted:
            learner.terminate()
        learner.join()
    if interrupted:
        raise KeyboardInterrupt
    if learner.exitcode:
        raise LinkError("The learner has failed, so the actor has stopped too.")


def _listen(options: TrainOptions, agent: Agent, meter: ProgressMeter, stack: contextlib.ExitStack) -> Collection:
    source = stack.enter_context(contextlib.closing(LinkSource(options.link, describe(agent), meter.read)))
    print(f"Listening on {dataclasses.replace(options.link, port=source.port).address}", flush=True)

    def start(replay: ExperienceReplay) -> LinkSource:
        source.replay = replay
        return source

    return Collection(start)


def _learn_apart(options: TrainOptions, report: Callable[..., int]) -> None:
    # Out of the terminal's reach, so that it is stopped once, and only after the actor has sent its last episode.
    os.setsid()
    if parent := multiprocessing.parent_process():
        _once_ended(parent, lambda: os.kill(os.getpid(), signal.SIGTERM))
    sys.exit(report(_learn_beside_an_actor, options))


def _learn_beside_an_actor(options: TrainOptions) -> None:
    try:
        learn(options)
    except KeyboardInterrupt:  # of which the actor tells
        sys.exit(130)


def _once_ended(process: BaseProcess, action: Callable[[], None]) -> None:
    def watch() -> None:
        wait([process.sentinel])
        action()

    threading.Thread(target=watch, daemon=True).start()
