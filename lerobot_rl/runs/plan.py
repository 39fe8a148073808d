"""The one plan: from a run's options to its data, its env and its agent. It writes nothing and moves nothing."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.config.options import Origin
from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.data.dataset import load_dataset
from lerobot_rl.data.readers.registry import is_buffer
from lerobot_rl.envs.make import declares_hardware
from lerobot_rl.envs.registry import ARM
from lerobot_rl.envs.traits import is_hardware
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import recorded_data_spec
from lerobot_rl.replay.mix import Dataset, members_of
from lerobot_rl.replay.sampling.hindsight import Hindsight
from lerobot_rl.runs import agents, datasets
from lerobot_rl.runs.choices import EnvChoice
from lerobot_rl.runs.console import open_env
from lerobot_rl.runs.envs import (
    Envs,
    as_recorded,
    for_a_new_recording,
    for_collecting,
    for_scoring,
    judged_by,
    load_reward,
    named_by_data,
    rewarded_by,
)
from lerobot_rl.runs.options import RunOptions, TrainOptions
from lerobot_rl.runs.scene import SceneCheck, robot_env_of
from lerobot_rl.runs.sources import check_workers
from lerobot_rl.runs.spaces import agents_spaces, spaces_of_absent_hardware
from lerobot_rl.training.checkpoints import Checkpoint, LeRobotCheckpoint
from lerobot_rl.training.learner import Callback
from lerobot_rl.training.reward import RewardClassifier

Options = TypeVar("Options", bound=RunOptions)


class Role(enum.StrEnum):
    """The kinds of run, by the names of their commands."""

    TRAIN = "train"
    LEARNER = "learner"  # trains on what actors send, and so never opens hardware
    ACTOR = "actor"  # gets its weights from a learner
    RECORD = "record"
    EVAL = "eval"

    @property
    def learns(self) -> bool:
        return self in (Role.TRAIN, Role.LEARNER)


@dataclasses.dataclass(frozen=True)
class Objects:
    """What a caller in Python gives ready, in place of what the options would make."""

    agent: Agent | Callable[..., Agent] | None = None
    env: EnvBase | Callable[[], Any] | None = None
    dataset: Dataset | None = None
    init_from: Agent | torch.nn.Module | None = None
    hindsight: Hindsight | None = None
    callback: Callback | None = None


@dataclasses.dataclass
class Plan(Generic[Options]):
    """What a run works with. `make_plan` fills it in, from top to bottom.

    Attributes:
        options: With all that was left to the data and to the agent.
        scene_check: Keeps each of the run's robots waiting while its cameras differ from the demonstrations'.
        checkpoint: The policy that is scored or recorded.
        init_from: The agent that training starts from.
        dataset: The prior data; or, in a recording, the episodes that the new ones must be like.
        reward: A classifier that judges the episodes.
        wrappers: The options of `make_env` that go around `env`.
        env: A run that learns is scored in it, and any other plays in it. A learner has none for hardware.
        agent: None for a random policy, a scripted expert or a person.
        filled_in: The agent's settings that only follow the run's length.
    """

    role: Role
    options: Options
    objects: Objects
    scene_check: SceneCheck
    checkpoint: Checkpoint | None = None
    init_from: Agent | None = None
    dataset: Dataset | None = None
    reward: RewardClassifier | None = None
    wrappers: dict[str, Any] = dataclasses.field(default_factory=dict)
    env: EnvBase | None = None
    spaces: Spaces = dataclasses.field(default_factory=lambda: Spaces({}))
    agent: Agent | None = None
    filled_in: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def envs(self) -> Envs:
        """Makes more envs of the run's kind."""
        env = self.objects.env
        if isinstance(env, EnvBase):
            return Envs(self.options.env, ready=env, guard=self.scene_check.guarding)
        return Envs(self.options.env, factory=env, guard=self.scene_check.guarding)

    def change(self, **options: Any) -> None:
        self.options = dataclasses.replace(self.options, **options)


def make_plan(
    role: Role,
    options: Options,
    stack: contextlib.ExitStack,
    objects: Objects = Objects(),
    console: OperatorState | None = None,
) -> Plan[Options]:
    """`stack` closes the env. With a `console`, the env is shown and controlled there."""
    plan = Plan(role, options, objects, SceneCheck(options, in_output_dir=role is not Role.RECORD))
    check_workers(options, plan.envs)
    _load_trained_policy(plan)
    _load_dataset(plan)
    _fit_env_to_data(plan)
    _choose_wrappers(plan)
    env_spaces = _open_env(plan, stack, console)
    if isinstance(options, TrainOptions):
        _choose_spaces_and_defaults(plan, env_spaces)
        _make_agent(plan)
    else:
        _load_agent(plan, env_spaces)
    _expect_scene(plan)
    return plan


def is_continued(output_dir: str | None) -> bool:
    """Whether a recording goes on at the end of a buffer."""
    return bool(output_dir) and is_buffer(Path(str(output_dir)).expanduser())


def _load_trained_policy(plan: Plan) -> None:
    options = plan.options
    if not isinstance(options, TrainOptions):
        plan.checkpoint = Checkpoint.load(options.checkpoint) if options.checkpoint else None
        return
    plan.init_from = agents.load_init_from(options, plan.objects.init_from)
    if plan.init_from is not None:
        plan.options = agents.starting_from(plan.init_from, options)


def _load_dataset(plan: Plan) -> None:
    options = plan.options
    if plan.role.learns:
        plan.change(dataset=datasets.with_absolute_path(options.dataset))
        plan.dataset = datasets.load_prior(plan.options, plan.objects.dataset)
    elif plan.role is Role.ACTOR and (options.env.is_arm or agents.takes_tasks_from_data(options)):
        plan.dataset = datasets.local_dataset(options)
    elif plan.role is Role.RECORD:
        plan.dataset = next(iter(models_of_recording(options).values()), None)


def models_of_recording(options: Any) -> dict[str, ExperienceReplay]:
    """By path, the episodes that the new ones must be like."""
    models = {}
    if is_continued(options.output_dir):
        models[options.output_dir] = ExperienceReplay(options.output_dir, read_only=True)
    if options.like:
        models[options.like] = load_dataset(options.like)
    return {path: dataset for path, dataset in models.items() if len(dataset)}


def _fit_env_to_data(plan: Plan) -> None:
    """An arm runs as its data was made, and episodes have the data's task, unless the user says otherwise."""
    options = plan.options
    data = None if plan.dataset is None else members_of(plan.dataset)[0]  # the members of a Mix agree
    if plan.role.learns and _is_default_env_unfit(options, data):
        print(
            "The data is an arm's, so nothing is scored here. `lerobot-rl eval` with robot=NAME does that.", flush=True
        )
        plan.change(env=EnvChoice(None))
    elif plan.role.learns and data is not None and _is_default_env(options):
        plan.change(env=named_by_data(options.env, recorded_data_spec(data)))

    candidates = [plan.checkpoint, data, plan.objects.agent, plan.init_from]
    if isinstance(plan.checkpoint, LeRobotCheckpoint):  # it knows no rate, and no units
        candidates.insert(0, data)
    model = next((each for each in candidates if isinstance(each, Checkpoint | ExperienceReplay | Agent)), None)

    if plan.role is Role.RECORD and options.robot and options.env.is_arm and model is None:
        plan.change(env=for_a_new_recording(options.env, options.teleop))
    if plan.envs.ready is None:
        plan.change(env=as_recorded(plan.options.env, model, getattr(options, "fps", None)))
    if options.task is None and plan.dataset is not None and model is data and len(plan.dataset.tasks) == 1:
        plan.change(task=plan.dataset.tasks[0])


def _is_default_env_unfit(options: TrainOptions, dataset: ExperienceReplay | None) -> bool:
    """Unless an env was asked for, a robot's data is learned without one: a simulator's score says nothing of it."""
    if dataset is None or options.online_steps or not _is_default_env(options):
        return False
    recorded = recorded_data_spec(dataset).env
    if recorded.get("control") in ("joints", "velocities"):  # which no simulator takes
        return True
    return recorded.get("id") == ARM and options.env.origin_of("id") is not Origin.EARLIER_RUN


def _is_default_env(options: TrainOptions) -> bool:
    was_asked_for = any(origin >= Origin.SETUP for origin in options.env.origins.values())
    return not was_asked_for and options.env.name == TrainOptions.env.name


def _choose_wrappers(plan: Plan) -> None:
    options = plan.options
    if plan.role.learns and not plan.envs.kind:
        return
    plan.reward = load_reward(options)
    if plan.role is Role.ACTOR:
        plan.wrappers = for_collecting(options, plan.reward)
    elif plan.role is Role.RECORD:
        plan.wrappers = for_collecting(options, plan.reward, drive=options.is_demonstration)
    elif plan.role is Role.EVAL:
        plan.wrappers = for_scoring(options.eval) | rewarded_by(plan.reward) | judged_by(options.teleop, plan.envs)
    else:  # a simulator is scored by its own reward, and an operator stays with the env that collects
        plan.wrappers = for_scoring(options.eval) | rewarded_by(plan.reward, only_hardware=True)
        if not options.online_steps:
            plan.wrappers |= judged_by(options.teleop, plan.envs)


def _open_env(plan: Plan, stack: contextlib.ExitStack, console: OperatorState | None) -> Spaces | None:
    """Returns the env's spaces, which a learner knows without keeping any hardware open."""
    if plan.role.learns and not plan.envs.kind:
        return None
    if plan.role is Role.LEARNER and declares_hardware(plan.envs.kind):
        return spaces_of_absent_hardware(plan.envs, plan.dataset)
    env = stack.enter_context(open_env(plan.envs, plan.wrappers, console))
    spaces = Spaces.of_env(env)
    if plan.role is Role.LEARNER and is_hardware(env):  # which only a wrapper or the env itself could say
        env.close()
    else:
        plan.env = env
    return spaces


def _choose_spaces_and_defaults(plan: Plan, env_spaces: Spaces | None) -> None:
    """The run saves what is chosen here, so it never changes afterwards."""
    ready = plan.objects.agent if isinstance(plan.objects.agent, Agent) else None
    existing = plan.init_from if plan.init_from and plan.init_from.spaces.schema else ready
    dataset = plan.dataset if plan.role.learns else None
    plan.spaces = agents_spaces(plan.options, env_spaces, dataset, existing)
    plan.change(resize=plan.options.resize or plan.spaces.crop_resize.resize, crop=plan.spaces.crop_resize.crop)
    if dataset is not None and plan.options.batch_size is None:
        plan.change(batch_size=dataset.batch_size)
    plan.options, plan.filled_in = agents.with_defaults(plan.options, plan.objects.agent, plan.spaces, plan.init_from)


def _make_agent(plan: Plan) -> None:
    if plan.role is Role.ACTOR:
        plan.agent = agents.for_acting(plan.options, plan.spaces, plan.dataset, plan.init_from)
        return
    # Only now, and with a view of the data, so that a run depends on nothing that was drawn before it.
    torch.manual_seed(plan.options.seed)
    if plan.dataset is not None:
        plan.dataset = datasets.for_the_run(plan.dataset, plan.options)
    plan.agent = agents.for_learning(plan.options, plan.objects.agent, plan.spaces, plan.dataset, plan.init_from)


def _load_agent(plan: Plan, env_spaces: Spaces | None) -> None:
    assert env_spaces
    plan.spaces = env_spaces
    if plan.checkpoint:
        plan.agent = agents.for_playing(plan.checkpoint, plan.env, plan.options.device, plan.options.agent)


def _expect_scene(plan: Plan) -> None:
    if not (plan.agent and plan.env is not None and robot_env_of(plan.env)):
        return
    earlier = plan.checkpoint.path if plan.checkpoint else getattr(plan.options, "init_from", None)
    plan.scene_check.expect(plan.agent, plan.dataset, earlier, plan.init_from)
