"""Puts a training run together: the agent, its data, its envs, its source and its folder."""

import contextlib
import dataclasses
import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchrl.envs import EnvBase
from tqdm.auto import tqdm

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.crop_resize import choose_crop_resize
from lerobot_rl.agents.make import adopt, check_dataset, make_agent, name_of, normalise, spaces_for
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.tasks import index_of, known_tasks
from lerobot_rl.envs.make import declares_hardware
from lerobot_rl.envs.traits import is_hardware, reports_success, step_limit, tasks_of
from lerobot_rl.envs.wrappers.intervention import operator_has_left, unaided
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.evaluation.scores import NoTrials
from lerobot_rl.evaluation.trials import Scores
from lerobot_rl.media.resize import CropResize
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import prepare_for
from lerobot_rl.replay.integrity import check_integrity
from lerobot_rl.replay.sampling.hindsight import Hindsight
from lerobot_rl.runs import datasets, evaluate, init_from
from lerobot_rl.runs.absent_hardware import spaces_of_absent_hardware
from lerobot_rl.runs.choices import OBJECT, AgentChoice
from lerobot_rl.runs.envs import (
    Envs,
    as_made,
    for_scoring,
    frames_for,
    judged_by,
    load_reward,
    rewarded_by,
)
from lerobot_rl.runs.folder import DEMONSTRATIONS, check_startable, claim, save_options
from lerobot_rl.runs.goals import prepare_hindsight
from lerobot_rl.runs.options import TrainOptions, as_dict
from lerobot_rl.runs.result import Run
from lerobot_rl.runs.scorecard import print_scores
from lerobot_rl.runs.sources import Collection, check_workers, prepare_source
from lerobot_rl.runs.suited import suited_to, without_unfit_default
from lerobot_rl.signals import StopRequest
from lerobot_rl.store.folder import MANIFEST
from lerobot_rl.training.batches import check_honoured
from lerobot_rl.training.checkpoints import Checkpoint
from lerobot_rl.training.learner import Callback, Learner
from lerobot_rl.training.loggers import check_logger, open_logger
from lerobot_rl.training.metrics import TABLE, MetricsLog
from lerobot_rl.training.reward_convention import with_reward
from lerobot_rl.training.validation import VALIDATION_LOSS, Validation, check_validates

log = logging.getLogger(__name__)

Prepare = Callable[[TrainOptions, Envs, Agent, StopRequest, contextlib.ExitStack], Collection]

_CHANGED = "Its dataset or its arm has changed. Put that back, or start a new run."


@dataclasses.dataclass(frozen=True)
class Objects:
    """What a caller in Python gives ready, in place of what the options would make."""

    agent: Agent | Callable[..., Agent] | None = None
    envs: Envs | None = None
    dataset: ExperienceReplay | None = None
    callback: Callback | None = None
    hindsight: Hindsight | None = None
    init_from: Agent | torch.nn.Module | None = None


def run_training(options: TrainOptions, given: Objects = Objects(), *, for_actors: Prepare | None = None) -> Run:
    """Train, and print the outcome. With `for_actors`, the episodes are those that actors send.

    After a signal, the run is saved and `KeyboardInterrupt` is raised.
    """
    options = dataclasses.replace(options, dataset=datasets.with_absolute_path(options.dataset))
    options, source = init_from.prepare(options, given.init_from)
    envs, stop = given.envs or Envs(options.env), StopRequest()
    if options.console and for_actors is None:
        raise ConfigError("train has no console. Use hil for one, or watch the run with `lerobot-rl view`.")
    check_startable(options)
    check_logger(options.logger)
    check_workers(options, envs)
    prior = datasets.load_prior(options, given.dataset)
    options = without_unfit_default(options, prior)
    if prior is not None and options.batch_size is None:
        options = dataclasses.replace(options, batch_size=prior.batch_size)
    made = as_made(options, prior if prior is not None else given.agent if isinstance(given.agent, Agent) else source)
    options = made if envs.ready is None else dataclasses.replace(options, task=made.task)
    envs = dataclasses.replace(envs, choice=options.env)
    scripted = prior is None and options.dataset.name == "scripted"
    with contextlib.ExitStack() as stack:
        env, spaces = _open_for_scoring(options, envs, prior, stack, leave_hardware=for_actors is not None)
        if env is not None and options.online_steps and (limit := step_limit(env) or 0) > options.capacity:
            raise ConfigError(f"capacity is {options.capacity:,} steps, but one episode can take {limit:,}. Raise it.")
        options, spaces = _with_frame_size(
            options, given.agent if source is None or not source.spaces.schema else source, spaces, prior
        )
        options = suited_to(options, spaces, is_new=not (source or options.resume or isinstance(given.agent, Agent)))
        schedule = options if prior is not None or scripted else dataclasses.replace(options, offline_steps=0)
        # Only now, and with a view of the data, so that a run depends on nothing that was drawn before it.
        torch.manual_seed(options.seed)
        prior = None if prior is None else datasets.for_the_run(prior, options)
        agent = _make_agent(options, given.agent, spaces, prior, source)
        if options.validation:
            check_validates(agent)
        if env is not None:
            _check_task(options, agent, env)
        hindsight = prepare_hindsight(options.hindsight, given.hindsight, env, envs, spaces, stack)
        demonstrate = datasets.prepare_demonstrations(options, envs, stack) if scripted else None
        collection = (for_actors or prepare_source)(options, envs, agent, stop, stack) if options.online_steps else None

        # Only now that everything has been checked is anything written.
        folder = stack.enter_context(claim(options, "learner" if for_actors else "train", resume=options.resume))
        resumed = Checkpoint.load(folder) if _has_begun(folder) else None
        if resumed:
            resumed.spaces.check_fits(spaces, ("the saved run", "this one"), _CHANGED)
        if demonstrate:
            prior = with_reward(demonstrate(folder / DEMONSTRATIONS), options.reward, "the dataset")
            check_dataset(agent, prior)
            if agent is not given.agent:
                normalise(agent, prior, source)
        if prior is not None:
            prior = datasets.steps_to_learn(agent, prior)
        if env is not None and prior is not None:
            datasets.warn_of_short_episodes(env, prior)
        prior, held_out = datasets.split(options, prior, has_env=env is not None)
        replay = None
        if collection:
            hardware = declares_hardware(envs.kind) if env is None else is_hardware(env)
            frames = None if resumed and resumed.env_steps else frames_for(options, spaces, hardware)
            replay = stack.enter_context(_open_replay(folder / "replay", options.capacity, frames, resumed))
            prepare_for(replay, spaces.data_spec, "the env")
        if resumed:  # already, since what an agent samples can depend on its weights
            resumed.restore(agent)
        watched = [each for each in (env, collection and collection.env) if each is not None]
        scored = collection.env if collection and judged_by(options.teleop, envs) else env  # which has the operator
        scoring = None if scored is None else _Scoring(scored, agent, options, folder, stop)
        metrics = MetricsLog(folder, stack.enter_context(open_logger(options.logger, folder, as_dict(options))))
        learner = Learner(
            agent,
            schedule,
            metrics,
            folder,
            prior=prior,
            replay=replay,
            source=collection.start(replay) if collection and replay is not None else None,
            evaluate=scoring,
            eval_every=options.eval.every,
            has_success=lambda: bool(options.classifier) or any(map(reports_success, watched)),
            callback=given.callback,
            hindsight=hindsight,
            reward=options.reward,
            validate=dict if held_out is None else Validation(agent, held_out, options.samples_a_batch),
        )
        if resumed:
            learner.restore(resumed)
        save_options(_with_chosen_settings(options, agent), folder)  # as a resume may have changed them
        _announce(name_of(agent), schedule, prior, learner)
        try:
            with stop:
                checkpoint = learner.run(stop)
        finally:
            if stop:
                print(f"To continue, run it again with {shlex.quote(f'output_dir={folder}')} resume=true")
    if stop:
        raise KeyboardInterrupt
    if held_out is not None and VALIDATION_LOSS in (last := metrics.latest):
        print(f"Loss:    {last[VALIDATION_LOSS]:.3g} on {held_out.num_episodes:,} held-out episodes")
    if scoring is None:
        print(f"Policy:  {checkpoint.path}")
    return Run(agent, scoring.latest if scoring else None, metrics.rows, folder)


@dataclasses.dataclass
class _Scoring:
    env: EnvBase
    agent: Agent
    options: TrainOptions
    folder: Path
    stop: StopRequest
    latest: Scores | None = None

    def __call__(self, checkpoint: Checkpoint, last: bool) -> dict[str, float]:
        """Where the agent can be made again, the weights are read back, so that the score is that of the file."""
        policy: Any = self.agent.policy
        if self.agent.agent_spec and checkpoint.builder:
            policy = evaluate.load_policy(checkpoint, self.env, str(self.agent.device), self.agent.agent_spec.build)
        videos = self.folder / "videos" / ("" if last else checkpoint.path.name)
        card = evaluate.new_scorecard(checkpoint, self.options, self.folder, self.env)
        try:
            with unaided(self.env):
                evaluate.score(evaluate.in_process(self.env, policy), card, self.options, videos)
        except NoTrials:
            if last:
                raise
        finally:
            self.latest = scores = card.save()
            if scores and last:
                print_scores(scores, checkpoint.path, self.folder)
        if not last and operator_has_left(self.env):  # which ends the run, and leaves too few trials to compare
            self.stop.set()
            return {}
        assert scores
        if all(trial["stopped"] for trial in scores["episodes"]):
            return {}
        if not last:
            success = f"{scores['pc_success']:.0f}% success, " if scores.has_success else ""
            tqdm.write(f"Update {checkpoint.step:,}: {success}return {scores['avg_sum_reward']:.2f}")
        names = ("pc_success", "avg_sum_reward") if scores.has_success else ("avg_sum_reward",)
        return {name: scores[name] for name in names}


def _open_for_scoring(
    options: TrainOptions,
    envs: Envs,
    prior: ExperienceReplay | None,
    stack: contextlib.ExitStack,
    *,
    leave_hardware: bool,
) -> tuple[EnvBase | None, Spaces | None]:
    """The env in which the run is scored, if any, and its spaces. A simulator is scored by its own reward."""
    if not envs.kind:
        return None, None
    if leave_hardware and declares_hardware(envs.kind):
        return None, spaces_of_absent_hardware(envs, prior)
    reward = rewarded_by(load_reward(options), only_hardware=True)
    judge = {} if options.online_steps else judged_by(options.teleop, envs)
    env = stack.enter_context(envs.open(**for_scoring(options.eval), **reward, **judge))
    spaces = Spaces.of_env(env)
    if leave_hardware and is_hardware(env):  # which only a wrapper or the env itself could say
        env.close()
        return None, spaces
    return env, spaces


def _with_frame_size(
    options: TrainOptions, agent: object, spaces: Spaces | None, prior: ExperienceReplay | None
) -> tuple[TrainOptions, Spaces]:
    """The agent's spaces, and the options with the size that was chosen. An agent that exists already has its own."""
    spaces = spaces_for(spaces, prior, CropResize.of(options.resize, options.crop))
    made = isinstance(agent, Agent) and agent.spaces.schema and agent.spaces
    if made and (options.resize or options.crop) and spaces.crop_resize != made.crop_resize:
        raise ConfigError("This agent's frame size is set already. Give resize and crop to make_agent.")
    if isinstance(agent, Agent) and not spaces.crop_resize:
        spaces = spaces.framed(agent.spaces.crop_resize)
    elif not (isinstance(agent, Agent) or options.resume):
        spaces = spaces.framed(choose_crop_resize(spaces, spaces.crop_resize))
    return dataclasses.replace(
        options, resize=options.resize or spaces.crop_resize.resize, crop=spaces.crop_resize.crop
    ), spaces


def _make_agent(
    options: TrainOptions,
    given: Agent | Callable[..., Agent] | None,
    spaces: Spaces,
    prior: ExperienceReplay | None,
    source: Agent | None,
) -> Agent:
    if isinstance(agent := given, Agent):
        if source is not None:
            raise ConfigError(
                "This agent is made already. Give init_from to make_agent, or give train the agent's name."
            )
        if agent.spaces.schema:
            agent.spaces.check_fits(spaces, ("the agent", "this run"), "Make it for this env and dataset.")
        else:
            adopt(agent, spaces)
        agent.leaves_out = options.leaves_out.intersection(agent.leaves_out)
        check_dataset(agent, prior)
        if options.compile:
            agent.compile()
    elif (kind := agent or str(options.agent.name)) == OBJECT:
        raise ConfigError("This run's agent is a Python object. Make it again, and give it to lerobot_rl.train.")
    else:
        agent = make_agent(
            kind,
            spaces,
            prior,
            device=options.device,
            compile=options.compile,
            init_from=source,
            leaves_out=options.leaves_out,
            **options.agent.settings,
        )
    if options.online_steps and not agent.needs_rewards:
        raise ConfigError(f"'{name_of(agent)}' only imitates, so it cannot learn online. Try agent=sac.")
    if prior is not None:
        check_honoured(agent, prior)
    recipe = as_dict(options.env)
    agent.env_recipe = recipe if options.env.name and OBJECT not in recipe.values() else None
    return agent


def _with_chosen_settings(options: TrainOptions, agent: Agent) -> TrainOptions:
    """What an agent took from its data is told, and kept."""
    chosen = agent.chosen_settings()
    unset = {name: value for name, value in chosen.items() if options.agent.settings.get(name) is None}
    for name, value in chosen.items():
        shown = ",".join(f"{number:.3g}" for number in value).join("[]") if isinstance(value, list) else value
        print(f"The agent has agent.{name}={shown}.", flush=True)
    if not unset or options.agent.name == OBJECT:
        return options
    return dataclasses.replace(options, agent=AgentChoice(options.agent.name, {**options.agent.settings, **unset}))


def _check_task(options: TrainOptions, agent: Agent, env: EnvBase) -> None:
    """So that a run does not learn for hours, only to find that it cannot act."""
    if known := known_tasks(agent.policy):
        if options.task is None and not is_hardware(env):
            env.reset()
        index_of(tasks_of(env)[0] if options.task is None else options.task, known)


def _has_begun(folder: Path) -> bool:
    """A run's first checkpoint precedes its first metric and its first collected step."""
    return (folder / TABLE).exists() or any(folder.glob("checkpoints/step_*"))


def _open_replay(folder: Path, capacity: int, frames: str | None, resumed: Checkpoint | None) -> ExperienceReplay:
    if resumed and resumed.env_steps and not folder.exists():
        raise StorageError(f"{folder} is missing, so the run cannot resume with what it had collected.")
    if (folder / MANIFEST).exists():
        check_integrity(ExperienceReplay(folder, read_only=True))
    return ExperienceReplay(folder, capacity, frames=frames)


def _announce(agent: str, schedule: TrainOptions, prior: ExperienceReplay | None, learner: Learner) -> None:
    parts = [] if prior is None else [f"{len(prior):,} steps in {prior.num_episodes:,} episodes"]
    if schedule.online_steps:
        parts.append(f"{schedule.online_steps:,} online steps, at a replay ratio of {schedule.replay_ratio:g}")
    print(f"Training {agent.rpartition(':')[2]} on {' and '.join(parts)}.", flush=True)
    if learner.step or learner.env_steps:
        print(f"Resuming after {learner.step:,} updates and {learner.env_steps:,} online steps.", flush=True)
