"""A blind trial of several policies, from `eval checkpoint=[a,b]` or from `eval_policies`."""

import contextlib
import dataclasses
import functools
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.collect.loop import LoopOptions
from lerobot_rl.collect.policies import Policy, check_can_play
from lerobot_rl.config.options import as_dict, leaves
from lerobot_rl.console.operator_state import Job
from lerobot_rl.data.readers.registry import is_buffer
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.real.start_overlay import overlaying
from lerobot_rl.envs.teleop.operator_ui import OperatorUI
from lerobot_rl.envs.traits import data_spec_of, is_hardware, recipe_of, step_limit
from lerobot_rl.envs.wrappers.intervention import unaided
from lerobot_rl.errors import ConfigError, check_count, check_flag
from lerobot_rl.evaluation.blind import BlindTrial
from lerobot_rl.evaluation.ledger import EPISODES, REPORT, Ledger
from lerobot_rl.evaluation.protocol import EvalProtocol
from lerobot_rl.evaluation.standings import Standings
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import first_steps
from lerobot_rl.runs.agents import for_playing
from lerobot_rl.runs.console import correct_in, open_console
from lerobot_rl.runs.envs import Envs, frames_for
from lerobot_rl.runs.evaluate import check_judge
from lerobot_rl.runs.folder import check_new, claim, new_folder
from lerobot_rl.runs.options import EvalOptions, RunOptions
from lerobot_rl.runs.plan import Plan, Role, make_plan
from lerobot_rl.runs.scene import SceneCheck, robot_env_of
from lerobot_rl.runs.shared_env import shared_env, with_most_cameras
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.episode import is_observation
from lerobot_rl.spec.metadata import Task, as_task
from lerobot_rl.store.episode_store import UNLIMITED
from lerobot_rl.training.checkpoints import Checkpoint

Entrant = Policy | Agent | durable.PathLike


def run_trial(options: EvalOptions) -> Standings:
    """Play the checkpoints and print the report, however that ends."""
    if not options.resume:
        check_new(options.output_dir, ", or continue that trial with resume=true")
    has_judge = check_judge(options, Envs(options.env))
    checkpoints = [Checkpoint.load(path) for path in options.checkpoints]
    names = _distinct(options.checkpoints)

    with contextlib.ExitStack() as stack:
        operator_state = stack.enter_context(open_console(options, Role.EVAL, options.teleop.name))
        in_one_env = shared_env(options.env, dict(zip(names, checkpoints, strict=True)))
        lead = with_most_cameras(checkpoints)
        alone = dataclasses.replace(
            options, env=in_one_env, checkpoint=str(lead.path), resume=False, until_winner=False
        )
        plan = make_plan(Role.EVAL, alone, stack, console=operator_state)
        options = dataclasses.replace(options, env=plan.options.env)
        env = plan.env
        assert env is not None
        agents = [_entered(checkpoint, plan, is_lead=checkpoint is lead) for checkpoint in checkpoints]
        if has_judge:
            stack.enter_context(unaided(env))

        folder = stack.enter_context(claim(options, Role.EVAL, resume=options.resume))
        conditions = _conditions(env, checkpoints, options.seed, options.eval.max_steps, options.task)
        conditions |= options.eval.protocol.departures()
        ledger = _open_ledger(folder, names, conditions, options.resume, _for_a_resume(options, checkpoints))
        replay = stack.enter_context(_open_episodes(folder, env, options))
        trial = BlindTrial(
            env=env,
            policies=[agent.policy for agent in agents],
            ledger=ledger,
            replay=replay,
            starts=options.eval.episodes,
            seed=options.seed,
            max_steps=options.eval.max_steps,
            task=options.task,
            filmed=options.eval.episodes if options.eval.videos is None else options.eval.videos,
            until_winner=options.until_winner,
            protocol=options.eval.protocol,
        )
        turns = len(names) * trial.starts
        if operator_state:
            correct = functools.partial(correct_in, replay.root)
            left = max(turns - ledger.turn, 0)
            operator_state.job = Job("The policy", options.task, replay.episodes_written, left, correct, is_blind=True)
            if robot := robot_env_of(env):
                trial.showing_start = functools.partial(_start_shown, robot, operator_state, replay)
        stop = stack.enter_context(StopRequest())
        try:
            with stop.at_once():
                trial.play()
        finally:
            if operator_state:
                operator_state.finish_corrections()
            standings = ledger.write_report()
            print(f"{standings}\n\nReport:   {folder / REPORT}\nEpisodes: {folder / EPISODES}")
            if standings["winner"] is None or (ledger.turn < turns and not options.until_winner):
                more = "" if ledger.turn < turns else f" eval.episodes={2 * ledger.whole_starts}"
                print(f"To continue, run it again with {shlex.quote(f'output_dir={folder}')} resume=true{more}")
        return standings


def _entered(checkpoint: Checkpoint, plan: Plan[EvalOptions], *, is_lead: bool) -> Agent:
    """The plan has loaded the lead's."""
    assert plan.agent
    assert plan.env is not None
    if is_lead:
        return plan.agent
    agent = for_playing(checkpoint, plan.env, plan.options.device, plan.options.agent, spare_cameras=True)
    if robot_env_of(plan.env):
        plan.scene_check.expect(agent, None, checkpoint.path)
    return agent


def _start_shown(
    robot: RobotEnv, ui: OperatorUI, replay: ExperienceReplay, episode: int
) -> contextlib.AbstractContextManager:
    cameras = [key for key, field in replay.store.schema.items() if field.is_image and is_observation(key)]
    first = first_steps(replay, cameras, [episode] if episode in replay.episode_numbers() else [])
    return overlaying(robot, ui, {key[-1]: frames[0] for key, frames in first.items()})


def eval_policies(
    env: EnvBase,
    policies: Mapping[str, Entrant] | Sequence[durable.PathLike],
    num_episodes: int = 50,
    max_steps: int | None = None,
    *,
    output_dir: durable.PathLike | None = None,
    resume: bool = False,
    until_winner: bool = False,
    seed: int = 0,
    max_videos: int = 0,
    task: Task | None = None,
    scene: durable.PathLike | None = None,
    success_at: str = "any",
    stochastic: bool = False,
) -> Standings:
    """Play every policy from the same starts, in a hidden order, and say how they compare.

    An operator's stop key ends it early. An interrupt or an error loses no trial: `compare(output_dir)` reports them.

    Args:
        env: One env from `make_env`.
        policies: A policy, an agent, a `Run` or a checkpoint's path under each name; or a list of paths.
        num_episodes: The number of starts.
        max_steps: Cut episodes at this length.
        output_dir: For the episodes and the report; by default a new folder under runs/.
        resume: Go on with the trial in `output_dir`, until it has `num_episodes` starts.
        until_winner: End as soon as there is a winner. The intervals hold whenever one stops.
        seed: Gives the starts, and not the order.
        max_videos: The number of starts whose trials are filmed.
        task: Is given to the policies, as by `rollout`.
        scene: A dataset to check a robot's cameras against, or "off". By default, each agent's demonstrations.
        success_at: "any" step or the "last", as in `eval_policy`.
        stochastic: Play the policies as they explore, as in `eval_policy`.

    Returns:
        The report, which prints as text: a dict with the `policies`, their `differences`, and any `winner`.

    Example:
        ```python
        env = lr.make_env("so101_lift")
        policies = {"expert": lr.make_expert("so101_lift"), "random": env.rand_action}
        print(lr.eval_policies(env, policies, num_episodes=2, max_steps=40))
        ```
    """
    if not isinstance(env, EnvBase) or env.ndim:
        raise ConfigError("A trial plays one env from make_env, and not a batch.")
    check_count("num_episodes", num_episodes)
    check_count("max_videos", max_videos, least=0)
    options = LoopOptions(seed=check_count("seed", seed, least=0), max_steps=max_steps, task=as_task(task))
    protocol = EvalProtocol(success_at, stochastic)
    entrants = _by_name(policies)
    checkpoints = [Checkpoint.load(each) if _is_path(each) else None for each in entrants.values()]
    place = os.fspath(output_dir) if output_dir else None
    scene_check = SceneCheck(
        RunOptions(output_dir=place, scene=os.fspath(scene) if scene else None), in_output_dir=True
    )
    players = [
        _player(entrant, checkpoint, env, scene_check)
        for entrant, checkpoint in zip(entrants.values(), checkpoints, strict=True)
    ]
    if check_flag("resume", resume) and not place:
        raise ConfigError("resume=True needs the trial's folder, as output_dir.")
    if not resume:
        check_new(place, ", or continue that trial with resume=True")
    folder = Path(str(place)).expanduser() if resume else new_folder(place, Role.EVAL)

    with durable.occupy(folder), scene_check.guarding(env):
        conditions = _conditions(env, checkpoints, seed, max_steps, options.task) | {"policies": list(entrants)}
        conditions |= protocol.departures()
        ledger = _open_ledger(folder, list(entrants), conditions, resume, {})
        with _open_episodes(folder, env, None) as replay:
            trial = BlindTrial(
                env=env,
                policies=players,
                ledger=ledger,
                replay=replay,
                starts=num_episodes,
                seed=seed,
                max_steps=max_steps,
                task=options.task,
                filmed=max_videos,
                until_winner=check_flag("until_winner", until_winner),
                protocol=protocol,
            )
            try:
                trial.play()
            except BaseException as error:
                error.add_note(f"The trials so far are in {folder}, for compare, or to go on with resume=True.")
                raise
            finally:
                standings = ledger.write_report()
    return standings


def _is_path(entrant: object) -> bool:
    return isinstance(entrant, str | os.PathLike)


def _by_name(policies: Any) -> dict[str, Any]:
    if isinstance(policies, list | tuple) and all(map(_is_path, policies)):
        policies = dict(zip(_distinct(list(map(os.fspath, policies))), policies, strict=True))
    if not isinstance(policies, Mapping) or len(set(map(str, policies))) < max(len(policies), 2):
        raise ConfigError("A trial needs two policies or more, by name: {'old': agent, 'new': 'runs/new'}.")
    return {str(name): each for name, each in policies.items()}


def _player(entrant: Any, checkpoint: Checkpoint | None, env: EnvBase, scene_check: SceneCheck) -> Policy | None:
    """Checked now, since a refusal at its first turn would come after the robot has moved."""
    if checkpoint:
        entrant = for_playing(checkpoint, env, "auto", None, spare_cameras=True)
    policy = entrant.policy if isinstance(entrant, Agent) else entrant
    check_can_play(policy, env)
    if isinstance(entrant, Agent) and robot_env_of(env):
        scene_check.expect(entrant, None, checkpoint.path if checkpoint else None)
    return policy


def _distinct(paths: Sequence[str]) -> list[str]:
    """A checkpoint may play against itself, which shows what chance alone does."""
    repeats = [paths[: position + 1].count(path) for position, path in enumerate(paths)]
    return [path if repeat == 1 else f"{path} ({repeat})" for path, repeat in zip(paths, repeats, strict=True)]


def _conditions(
    env: EnvBase, checkpoints: Sequence[Checkpoint | None], seed: int, max_steps: int | None, task: Task | None
) -> dict[str, Any]:
    """Hardware may come back on another port, and with tighter limits."""
    weights = [checkpoint and checkpoint.identity()["sha256"][:16] for checkpoint in checkpoints]
    conditions = {"weights": weights, "seed": seed, "max_steps": max_steps, "task": task}
    conditions |= {"the env's step limit": step_limit(env), "the env's rate": data_spec_of(env).fps}
    if not is_hardware(env):
        recipe = dict(leaves(as_dict(recipe_of(env) or {})))
        conditions |= {f"env.{name}": value for name, value in recipe.items() if not name.startswith(("teleop", "fps"))}
    return conditions


def _for_a_resume(options: EvalOptions, checkpoints: Sequence[Checkpoint]) -> dict[str, Any]:
    """Never a robot or its devices, which a person names at each start."""
    saved = as_dict(options)
    taken = {name: saved[name] for name in options.TAKEN_OVER}
    taken["checkpoint"] = EvalOptions.listing([str(checkpoint.path) for checkpoint in checkpoints])
    if options.env.is_arm:
        del taken["env"]
    return taken


def _open_ledger(
    folder: Path, names: list[str], conditions: dict[str, Any], resume: bool, options: dict[str, Any]
) -> Ledger:
    ledger = Ledger.open(folder) if resume else Ledger.create(folder, names, conditions, options)
    ledger.check_continues(conditions)
    ledger.cut_torn_row()
    if ledger.rows and not is_buffer(folder / EPISODES):
        raise ConfigError(f"{folder / EPISODES} is missing, so the trial cannot resume. `compare` still reports it.")
    with durable.disk_errors(f"remove {folder / REPORT}"):
        (folder / REPORT).unlink(missing_ok=True)  # a kill would leave it out of date
    return ledger


@contextlib.contextmanager
def _open_episodes(folder: Path, env: EnvBase, options: EvalOptions | None) -> Iterator[ExperienceReplay]:
    path = folder / EPISODES
    stored_as = None if is_buffer(path) else frames_for(options, Spaces.of_env(env), is_hardware(env))
    with ExperienceReplay(path, UNLIMITED, frames=stored_as) as replay:
        replay.admit([data_spec_of(env)], "the env")
        yield replay
