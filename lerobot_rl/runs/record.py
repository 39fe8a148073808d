"""Recording episodes into a buffer, and playing a recorded one again."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from tensordict import TensorDictBase

from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.collect import demonstrations, wire
from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.ray.player import play
from lerobot_rl.collect.ray.workers import Workers
from lerobot_rl.collect.rollout import rollout
from lerobot_rl.data.dataset import load_dataset
from lerobot_rl.data.formats import is_buffer
from lerobot_rl.envs.traits import is_hardware, reports_success
from lerobot_rl.episode import ACTION, DONE, EPISODE, STATE
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.disk.layout import UNLIMITED
from lerobot_rl.replay.sampling.gather import read_episode
from lerobot_rl.runs.choices import EnvChoice
from lerobot_rl.runs.envs import Envs, for_collecting, frames_for, load_reward
from lerobot_rl.runs.evaluate import load_policy
from lerobot_rl.runs.folder import check_new, new_folder
from lerobot_rl.runs.options import RecordOptions
from lerobot_rl.runs.sources import check_workers, start_workers
from lerobot_rl.signals import StopRequest
from lerobot_rl.training.checkpoints import Checkpoint
from lerobot_rl.upstream import to_tensordict


def record(options: RecordOptions) -> None:
    """Into a new buffer, or on at the end of an existing one."""
    envs, count = Envs(options.env), options.episodes
    continuing = options.output_dir and is_buffer(Path(options.output_dir).expanduser())
    if not continuing:
        check_new(options.output_dir)
    check_workers(options, envs)
    demonstrating = options.policy == "expert" and not options.checkpoint
    around = for_collecting(options, load_reward(options), drive=demonstrating)
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(envs.open(**around))
        policy: Policy | None = None
        if options.checkpoint:
            policy = load_policy(Checkpoint.load(options.checkpoint), env, options.device, options.agent)
        elif demonstrating and options.teleop.name == "none":
            policy = demonstrations.ScriptedOperator(envs.kind, env, noise=options.noise, misjudge=options.misjudge)
        workers = start_workers(options, envs, around, policy, stack)
        folder = new_folder(options.output_dir, "record")
        # A capacity takes the write lock before anything moves.
        capacity = ExperienceReplay(folder).capacity if continuing else UNLIMITED
        frames = None if continuing else frames_for(options, Spaces.of_env(env), is_hardware(env))
        with ExperienceReplay(folder, capacity, frames=frames) as replay, StopRequest() as stop:
            if workers is not None:
                episodes = _record_on(workers, replay, count, options.seed, stop)
                successes = demonstrations.follow_recording(episodes, count, replay, env)
            else:
                successes = demonstrations.record(env, policy, replay, count, options.seed, stop)
        judged = any(successes) or reports_success(env) or options.classifier or options.teleop.name != "none"
    print(f"Recorded {len(successes)} episodes{f', {sum(successes)} of them successful' if judged else ''}.")
    print(f"{folder} holds {len(replay):,} steps.")
    if stop:
        raise KeyboardInterrupt


def _record_on(
    workers: Workers, replay: ExperienceReplay, count: int, seed: int, stop: StopRequest
) -> Iterator[TensorDictBase]:
    seeds = itertools.islice(demonstrations.unused_seeds(replay, seed), count)
    jobs = (functools.partial(play, seed=each, frames=replay.frames) for each in seeds)
    for delivery in map(wire.decode_episode, workers.map(jobs, lambda: bool(stop))):
        delivery.write_to(replay, None)
        yield delivery.steps


def play_back(path: str, number: int, choice: EnvChoice) -> None:
    """An episode's actions, within the same limits as a policy's."""
    dataset = load_dataset(path)
    if number >= dataset.num_episodes:
        raise ConfigError(f"{path} has {dataset.num_episodes} episodes, numbered from 0, so none is {number}.")
    keys = [key for key in (ACTION, STATE, DONE, EPISODE) if key in dataset.schema]  # and no frames
    columns = read_episode(dataset.storage.folder, dataset.storage.episode_numbers()[number], keys) or {}
    recorded = to_tensordict(columns, (len(columns[ACTION]),))
    actions = recorded[ACTION]
    with Envs(choice).open() as env, StopRequest() as stop:
        # Actions in other units, such as LeRobot's degrees, would be clipped to the ends of the joints' ranges.
        if actions.shape[1:] != env.action_spec.shape or (env.action_spec.project(actions) - actions).abs().max() > 0.5:
            raise SchemaError(
                f"{path}: its actions are {list(actions.shape[1:])} and reach {actions.abs().max():.3g}, "
                f"which does not fit this env's {list(env.action_spec.shape)}. Use the env that recorded it."
            )
        if (fps := dataset.metadata.get("fps")) and fps != env.metadata.get("render_fps", fps):
            raise ConfigError(f"{path} was recorded at {fps:g} steps a second. Pass env.fps={fps:g}.")
        queue = iter(actions)
        episodes = rollout(
            env, lambda step: step.set(ACTION, next(queue)), max_steps=len(actions), stop=stop.__bool__, frames=False
        )
        for played in episodes:
            print(f"Played {len(played)} of {len(actions)} steps.")
            ours, theirs = played[("next", *STATE)], recorded.get(("next", *STATE), None)
            if theirs is not None and theirs.shape[1:] == ours.shape[1:]:
                gap, entry = (ours - theirs[: len(ours)]).abs().amax(0).max(0)
                print(f"The state was within {gap:.3f} of the recorded one; entry {entry} differed most.")
    if stop:
        raise KeyboardInterrupt
