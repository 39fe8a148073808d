"""A training run: its plan is checked, its folder is claimed, and the learner is set going."""

import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.make import check_dataset, name_of, normalise
from lerobot_rl.agents.tasks import index_of, known_tasks
from lerobot_rl.config.options import OBJECT, as_dict
from lerobot_rl.console.episode_log import Job
from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.data.readers.registry import is_buffer
from lerobot_rl.envs.make import declares_hardware
from lerobot_rl.envs.traits import is_hardware, reports_success, step_limit, tasks_of
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.runs import datasets
from lerobot_rl.runs.console import correct_in, open_console, open_env
from lerobot_rl.runs.envs import (
    batched_for_scoring,
    frames_for,
    judged_by,
)
from lerobot_rl.runs.evaluate import PeriodicScoring
from lerobot_rl.runs.folder import DEMONSTRATIONS, check_new, claim, save_options
from lerobot_rl.runs.hindsight import prepare_hindsight
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.runs.plan import Objects, Plan, Role, make_plan
from lerobot_rl.runs.progress import ProgressMeter
from lerobot_rl.runs.result import Run
from lerobot_rl.runs.sources import Collection, prepare_source
from lerobot_rl.signals import StopRequest
from lerobot_rl.store.episode_store import EpisodeStore
from lerobot_rl.training.checkpoints import Checkpoint
from lerobot_rl.training.learner import Learner
from lerobot_rl.training.loggers import check_logger, open_logger
from lerobot_rl.training.metrics import TABLE, MetricsLog
from lerobot_rl.training.reward_convention import with_reward
from lerobot_rl.training.validation import VALIDATION_LOSS, Validation, check_validates

Prepare = Callable[[TrainOptions, Agent, ProgressMeter, contextlib.ExitStack], Collection]

_CHANGED = "Its dataset or its arm has changed. Put that back, or start a new run."


def run_training(options: TrainOptions, objects: Objects = Objects(), *, for_actors: Prepare | None = None) -> Run:
    """Train, and print the outcome. With `for_actors`, the episodes are those that actors send.

    After a signal, the run is saved and `KeyboardInterrupt` is raised.
    """
    role = Role.LEARNER if for_actors else Role.TRAIN
    if options.unfinished and (for_actors or options.source.workers):
        raise ConfigError("Actors and Ray workers send whole episodes, so leave out unfinished=true.")
    check_startable(options)
    check_logger(options.logger)
    stop = StopRequest()
    meter = ProgressMeter()

    with contextlib.ExitStack() as stack:
        console = None if for_actors else stack.enter_context(open_console(options, role, options.teleop.name, stop))
        if console:
            console.job = Job(progress=meter.read)

        # Whatever can be refused is refused before anything is written.
        plan = make_plan(role, options, stack, objects, console if _only_scores_hardware(options, objects) else None)
        options = plan.options
        agent = plan.agent
        assert agent
        _check_can_finish(plan, agent)
        hindsight = prepare_hindsight(options.hindsight, objects.hindsight, plan.env, plan.envs, plan.spaces, stack)
        demonstrate = None
        if plan.dataset is None and options.dataset.is_scripted:
            demonstrate = datasets.prepare_demonstrations(options, plan.envs, stack)
        collection = None
        if options.online_steps and for_actors:
            collection = for_actors(options, agent, meter, stack)
        elif options.online_steps:
            collection = prepare_source(options, plan.envs, agent, stop, stack, plan.env, console)
        scoring_env = _env_for_scoring(plan, agent, collection, console, stack)

        # The folder, and the data in it.
        folder = stack.enter_context(claim(options, role, resume=options.resume, filled_in=plan.filled_in))
        resumed = Checkpoint.load(folder) if _has_begun(folder) else None
        if resumed:
            resumed.spaces.check_fits(plan.spaces, ("the saved run", "this one"), _CHANGED)
        if demonstrate:
            _take_demonstrations(plan, agent, demonstrate(folder / DEMONSTRATIONS))
        prior, held_out = _split_prior(plan, agent)
        replay = None
        if collection:
            replay = stack.enter_context(_open_replay(plan, folder / "replay", resumed, collection.unfinished))
        if resumed:  # already, since what an agent samples can depend on its weights
            resumed.resume(agent)

        # The learner.
        source_env = collection.env if collection else None
        source = collection.start(replay) if collection and replay is not None else None
        envs = [env for env in (scoring_env, source_env) if env is not None]
        scoring = None
        if scoring_env is not None:
            scoring = PeriodicScoring(scoring_env, agent, options, folder, stop, source, source_env)
        if console:
            _describe(console, plan, replay)
        logger = stack.enter_context(open_logger(options.logger, folder, as_dict(options)))
        metrics = MetricsLog(folder, logger)
        schedule = options if prior is not None else dataclasses.replace(options, offline_steps=0)
        learner = Learner(
            agent,
            schedule,
            metrics,
            folder,
            prior=prior,
            replay=replay,
            source=source,
            evaluate=scoring and functools.partial(_score_in_sight, scoring, meter, console),
            eval_every=options.eval.every,
            has_success=lambda: bool(options.classifier) or any(map(reports_success, envs)),
            callback=objects.callback,
            hindsight=hindsight,
            reward=options.reward,
            validate=dict if held_out is None else Validation(agent, held_out, options.samples_a_batch),
        )
        if resumed:
            learner.restore(resumed)
        save_options(_with_chosen_settings(options, agent), folder, plan.filled_in)  # a resume may have changed them
        _announce(name_of(agent), schedule, prior, learner)
        try:
            with (
                stop,
                meter.follow(learner, schedule, replay, None if collection and collection.unfinished else source),
            ):
                checkpoint = learner.run(stop)
        finally:
            if stop:
                print(f"To continue, run it again with {shlex.quote(f'output_dir={folder}')} resume=true")

    if stop:
        raise KeyboardInterrupt
    if checkpoint.plays:
        print(f"Plays:   {checkpoint.plays}")
    if held_out is not None and VALIDATION_LOSS in metrics.latest:
        print(f"Loss:    {metrics.latest[VALIDATION_LOSS]:.3g} on {held_out.num_episodes:,} held-out episodes")
    if scoring is None:
        print(f"Policy:  {checkpoint.path}")
    return Run(agent, scoring.latest if scoring else None, metrics.rows, folder, checkpoint.plays)


def check_startable(options: TrainOptions) -> None:
    if not options.resume:
        check_new(options.output_dir, ", or continue that run with resume=true")


def _only_scores_hardware(options: TrainOptions, objects: Objects) -> bool:
    return not options.online_steps and declares_hardware(objects.env or options.env.name)


def _env_for_scoring(
    plan: Plan[TrainOptions],
    agent: Agent,
    collection: Collection | None,
    console: OperatorState | None,
    stack: contextlib.ExitStack,
) -> EnvBase | None:
    """Hardware is scored with its operator and their console, and a simulator by itself."""
    env = plan.env
    has_console = bool(console) and env is not None and is_hardware(env)
    if collection and (has_console or judged_by(plan.options.teleop, plan.envs)):
        return collection.env
    if has_console and not _only_scores_hardware(plan.options, plan.objects):  # as only the env itself could say
        return stack.enter_context(open_env(plan.envs, plan.wrappers, console))
    if env is None:
        return None
    return batched_for_scoring(env, plan.envs, agent.policy, plan.options.eval, stack)


def _describe(console: OperatorState, plan: Plan[TrainOptions], replay: ExperienceReplay | None) -> None:
    job = dataclasses.replace(console.job, task=plan.options.task)
    if replay is not None:
        job = dataclasses.replace(
            job,
            first=replay.episodes_written,
            correct=functools.partial(correct_in, replay.root),
            is_warming_up=lambda: replay.write_count < plan.options.warmup_steps,
        )
    console.job = job
    console.cameras.crop_resize = plan.spaces.crop_resize


def _score_in_sight(
    scoring: PeriodicScoring, meter: ProgressMeter, console: OperatorState | None, checkpoint: Checkpoint, last: bool
) -> dict[str, float]:
    """The trials that a console shows are not among the buffer's episodes."""
    with meter.scoring(), contextlib.ExitStack() as stack:
        if console and is_hardware(scoring.env):
            trials = Job(
                task=console.job.task, count=scoring.options.eval.episodes, progress=meter.read, is_scoring=True
            )
            stack.enter_context(console.apart(trials))
        return scoring(checkpoint, last)


def _check_can_finish(plan: Plan[TrainOptions], agent: Agent) -> None:
    """So that a run does not learn for hours, only to find that it cannot store an episode, or cannot act."""
    options = plan.options
    if plan.dataset is None and not options.dataset.is_scripted:
        dataclasses.replace(options, offline_steps=0)  # which refuses a run that then has nothing to do
    if options.validation:
        check_validates(agent)
    if plan.env is None:
        return
    limit = step_limit(plan.env) or 0
    if options.online_steps and limit > options.capacity:
        raise ConfigError(f"capacity is {options.capacity:,} steps, but one episode can take {limit:,}. Raise it.")
    known = known_tasks(agent.policy)
    if known and options.task is not None:
        index_of(options.task, known)
    elif known:
        if not is_hardware(plan.env):
            plan.env.reset()
        index_of(tasks_of(plan.env)[0], known)


def _take_demonstrations(plan: Plan[TrainOptions], agent: Agent, scripted: ExperienceReplay) -> None:
    plan.dataset = with_reward(scripted, plan.options.reward, "the dataset")
    check_dataset(agent, plan.dataset)
    if agent is not plan.objects.agent:
        normalise(agent, plan.dataset, plan.init_from)


def _split_prior(plan: Plan[TrainOptions], agent: Agent) -> tuple[Dataset | None, Dataset | None]:
    """The steps to learn from, and any episodes that are held out."""
    if plan.dataset is None:
        return None, None
    prior = datasets.steps_to_learn(agent, plan.dataset)
    if plan.env is not None:
        datasets.warn_of_short_episodes(plan.env, prior)
    return datasets.split(plan.options, agent, prior, has_env=plan.env is not None)


@contextlib.contextmanager
def _open_replay(
    plan: Plan[TrainOptions], folder: Path, resumed: Checkpoint | None, unfinished: bool
) -> Iterator[ExperienceReplay]:
    has_collected = bool(resumed and resumed.env_steps)
    if has_collected and not folder.exists():
        raise StorageError(f"{folder} is missing, so the run cannot resume with what it had collected.")
    if is_buffer(folder):
        EpisodeStore(folder).check_integrity()
    on_hardware = declares_hardware(plan.envs.kind) if plan.env is None else is_hardware(plan.env)
    frames = None if has_collected else frames_for(plan.options, plan.spaces, on_hardware)
    with ExperienceReplay(folder, plan.options.capacity, frames=frames, unfinished=unfinished) as replay:
        replay.admit([plan.spaces.data_spec], "the env")
        yield replay


def _with_chosen_settings(options: TrainOptions, agent: Agent) -> TrainOptions:
    """What an agent took from its data is told, and kept."""
    chosen = agent.chosen_settings()
    unset = {name: value for name, value in chosen.items() if options.agent.settings.get(name) is None}
    for name, value in chosen.items():
        shown = ",".join(f"{number:.3g}" for number in value).join("[]") if isinstance(value, list) else value
        print(f"The agent has agent.{name}={shown}.", flush=True)
    if not unset or options.agent.name == OBJECT:
        return options
    return dataclasses.replace(options, agent=options.agent.with_settings(unset))


def _has_begun(folder: Path) -> bool:
    """A run's first checkpoint precedes its first metric and its first collected step."""
    return (folder / TABLE).exists() or any(folder.glob("checkpoints/step_*"))


def _announce(agent: str, schedule: TrainOptions, prior: Dataset | None, learner: Learner) -> None:
    parts = [] if prior is None else [f"{len(prior):,} steps in {prior.num_episodes:,} episodes"]
    if schedule.online_steps:
        parts.append(f"{schedule.online_steps:,} online steps, at a replay ratio of {schedule.replay_ratio:g}")
    print(f"Training {agent.rpartition(':')[2]} on {' and '.join(parts)}.", flush=True)
    if learner.step or learner.env_steps:
        print(f"Resuming after {learner.step:,} updates and {learner.env_steps:,} online steps.", flush=True)
