"""Recording episodes into a buffer, and playing a recorded one again."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.collect import demonstrations, wire
from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.ray.player import play
from lerobot_rl.collect.ray.workers import Workers
from lerobot_rl.collect.rollout import episode_seeds, rollout
from lerobot_rl.console.episode_log import Job
from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.data.dataset import load_dataset
from lerobot_rl.envs.like import Like
from lerobot_rl.envs.traits import data_spec_of, is_hardware, reports_success
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import recorded_data_spec
from lerobot_rl.runs.choices import EnvChoice
from lerobot_rl.runs.console import correct_in, name_of_policy, open_console
from lerobot_rl.runs.envs import Envs, as_recorded, frames_for
from lerobot_rl.runs.folder import check_new, new_folder
from lerobot_rl.runs.options import RecordOptions
from lerobot_rl.runs.plan import Role, is_continued, make_plan, models_of_recording
from lerobot_rl.runs.sources import start_workers
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.episode import ACTION, DONE, EPISODE, STATE
from lerobot_rl.spec.metadata import split_metadata
from lerobot_rl.store.episode_store import UNLIMITED
from lerobot_rl.training.checkpoints import Checkpoint
from lerobot_rl.upstream import to_tensordict


def record(options: RecordOptions) -> None:
    """Into a new buffer, or on at the end of an existing one."""
    continuing = is_continued(options.output_dir)
    if not continuing:
        check_new(options.output_dir)

    corrections: dict[int, bool] = {}  # by position among the new episodes
    with contextlib.ExitStack() as stack:
        operator_state = stack.enter_context(open_console(options, Role.RECORD, options.teleop.name))
        plan = make_plan(Role.RECORD, options, stack, console=operator_state)
        options = plan.options
        env = plan.env
        assert env is not None
        for path, dataset in models_of_recording(options).items():
            _check_alike(plan.spaces, dataset, path)

        policy: Policy | None = plan.agent.policy if plan.agent else None
        if options.is_demonstration and options.teleop.name == "none":
            policy = demonstrations.ScriptedOperator(
                plan.envs.kind, env, noise=options.noise, misjudge=options.misjudge
            )
        workers = start_workers(options, plan.envs, plan.wrappers, policy, stack)
        if options.policy == "random" and policy is None:
            policy = env.rand_action

        folder = new_folder(options.output_dir, Role.RECORD)
        # A capacity takes the write lock before anything moves.
        capacity = ExperienceReplay(folder).capacity if continuing else UNLIMITED
        frames = None if continuing else frames_for(options, plan.spaces, is_hardware(env))
        with ExperienceReplay(folder, capacity, frames=frames) as replay, StopRequest() as stop:
            replay.admit([data_spec_of(env)], "the env")
            if operator_state:
                _describe(operator_state, options, replay, policy, plan.checkpoint, corrections)
            if workers is not None:
                episodes = _record_on(workers, replay, options, stop)
                successes = demonstrations.follow_recording(episodes, options.episodes)
            else:
                successes = demonstrations.record(
                    env, policy, replay, options.episodes, options.seed, stop, options.task
                )
        judged = any(successes) or reports_success(env) or options.classifier or options.teleop.name != "none"
    successes = [corrections.get(position, success) for position, success in enumerate(successes)]
    outcomes = f", {successes.count(True)} of them successful" if judged or corrections else ""
    if judged and None in successes:
        outcomes += f" and {successes.count(None)} unjudged"
    print(f"Recorded {len(successes)} episodes{outcomes}.")
    print(f"{folder} holds {len(replay):,} steps.")
    if stop:
        raise KeyboardInterrupt


def _describe(
    operator_state: OperatorState,
    options: RecordOptions,
    replay: ExperienceReplay,
    policy: Policy | None,
    checkpoint: Checkpoint | None,
    corrections: dict[int, bool],
) -> None:
    first = replay.episodes_written

    def correct(number: int, success: bool) -> None:
        correct_in(replay.root, number, success)
        corrections[number - first] = success

    name = "The scripted expert" if isinstance(policy, demonstrations.ScriptedOperator) else name_of_policy(checkpoint)
    operator_state.job = Job(name, options.task, first, options.episodes, correct)
    operator_state.cameras.crop_resize = checkpoint.spaces.crop_resize if checkpoint else None


def _check_alike(env: Spaces, dataset: ExperienceReplay, path: str) -> None:
    recorded = Spaces(Spaces.of_dataset(dataset).schema, data_spec=recorded_data_spec(dataset))
    env.check_fits(recorded, ("the env", path), "Record as that was recorded, or into a new folder.")


def _record_on(
    workers: Workers, replay: ExperienceReplay, options: RecordOptions, stop: StopRequest
) -> Iterator[TensorDictBase]:
    seeds = itertools.islice(episode_seeds(options.seed, first=replay.episodes_written), options.episodes)
    jobs = (functools.partial(play, seed=each, frames=replay.frames, task=options.task) for each in seeds)
    for payload in map(wire.decode_episode, workers.map(jobs, lambda: bool(stop))):
        payload.write_to(replay, None)
        yield payload.steps


def play_back(path: str, number: int, choice: EnvChoice) -> None:
    """An episode's actions, within the same limits as a policy's."""
    dataset = load_dataset(path)
    if number >= dataset.num_episodes:
        raise ConfigError(f"{path} has {dataset.num_episodes} episodes, numbered from 0, so none is {number}.")
    keys = [key for key in (ACTION, STATE, DONE, EPISODE) if key in dataset.schema]  # and no frames
    columns = dataset.store.read_episode(dataset.episode_numbers()[number], keys) or {}
    recorded = to_tensordict(split_metadata(columns)[0], (len(columns[ACTION]),))
    actions = recorded[ACTION]
    with Envs(as_recorded(choice, Like.of(dataset, number))).open() as env, StopRequest() as stop:
        ours, theirs = data_spec_of(env), recorded_data_spec(dataset)
        theirs.check_fits(ours, (path, "the env"), "Leave that option of the env out.")
        # Actions in other units, such as LeRobot's degrees, would be clipped to the ends of the joints' ranges.
        if actions.shape[1:] != env.action_spec.shape or not (ours.shares_units_with(theirs) or _within(env, actions)):
            raise SchemaError(
                f"{path}: its actions are {list(actions.shape[1:])} and reach {actions.abs().max():.3g}, "
                f"which does not fit this env's {list(env.action_spec.shape)}. Use the env that recorded it."
            )
        queue = iter(actions)
        episodes = rollout(
            env, lambda step: step.set(ACTION, next(queue)), max_steps=len(actions), stop=stop.__bool__, frames=False
        )
        for played in episodes:
            print(f"Played {len(played)} of {len(actions)} steps.")
            now, then = played[("next", *STATE)], recorded.get(("next", *STATE), None)
            if then is not None and then.shape[1:] == now.shape[1:]:
                gap, entry = (now - then[: len(now)]).abs().amax(0).max(0)
                print(f"The state was within {gap:.3f} of the recorded one; entry {entry} differed most.")
    if stop:
        raise KeyboardInterrupt


def _within(env: EnvBase, actions: torch.Tensor) -> bool:
    return bool((env.action_spec.project(actions.clone()) - actions).abs().max() <= 0.5)
