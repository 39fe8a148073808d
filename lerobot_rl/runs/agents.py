"""A run's agent: the one that it starts from, its defaults, and making it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.bases import PolicyOnly
from lerobot_rl.agents.contract import prepare, stored_outputs
from lerobot_rl.agents.make import adopt, base_for, build_agent, check_dataset, make_agent, name_of, settings_for
from lerobot_rl.agents.registry import BASE, builder_of, takes_base
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.collect.policies import check_suits
from lerobot_rl.config.options import OBJECT, Origin, as_dict
from lerobot_rl.errors import ConfigError, check_known
from lerobot_rl.replay.mix import Dataset, members_of
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.training.batches import check_honoured
from lerobot_rl.training.checkpoints import AgentOrKind, Checkpoint
from lerobot_rl.training.interventions import INTERVENTION_SHARE
from lerobot_rl.training.options import BATCH_SIZE


def load_init_from(options: TrainOptions, ready: Agent | torch.nn.Module | None) -> Agent | None:
    """A resumed run needs none, since its own checkpoint has the weights, unless its base is a Python object."""
    if ready is not None:
        return ready if isinstance(ready, Agent) else PolicyOnly(ready, Spaces({}))
    has_checkpoint = options.resume and any(Path(options.output_dir or "").expanduser().glob("checkpoints/step_*"))
    if options.init_from is None or has_checkpoint:
        return None
    if options.init_from == OBJECT:
        raise ConfigError("This run's init_from is a Python object. Give it to lerobot_rl.train again.")
    name = str(options.agent.name)
    is_users_own = ":" in name and not takes_base(name)  # which they have named to train it further
    return Checkpoint.load(options.init_from).load_agent("cpu", name if is_users_own else None)


def starting_from(start: Agent, options: TrainOptions) -> TrainOptions:
    """The options with what follows from `init_from`: the frames' size, and a `base` or the interventions' share."""
    crop_resize = start.spaces.crop_resize
    changes: dict[str, Any] = {"resize": options.resize or crop_resize.resize, "crop": options.crop or crop_resize.crop}
    if options.init_from != OBJECT:
        changes["init_from"] = str(Path(str(options.init_from)).expanduser().absolute())
    name = str(options.agent.name)
    if name != OBJECT and takes_base(name):
        base = base_for(name, start)
        changes["agent"] = options.agent.with_settings({BASE: base if isinstance(base, dict) else OBJECT})
    elif options.takeover_share is None and not start.needs_rewards:
        changes["takeover_share"] = INTERVENTION_SHARE
    return dataclasses.replace(options, **changes)


def takes_tasks_from_data(options: TrainOptions) -> bool:
    return options.agent.settings.get("tasks", False) in (True, None)


def with_defaults(
    options: TrainOptions, ready: Agent | Callable[..., Agent] | None, spaces: Spaces, start: Agent | None
) -> tuple[TrainOptions, dict[str, Any]]:
    """The options with the agent's `defaults` for what the user left alone, and which of those follow the schedule.

    An agent that is made already keeps all its settings, and one that has weights keeps those that they depend on.
    """
    builder = ready or builder_of(str(options.agent.name))
    defaults = dict(getattr(builder, "defaults", Agent.defaults)(spaces, options))
    batch_size = defaults.pop("batch_size", BATCH_SIZE)
    check_known([key.partition(".")[0] for key in defaults], ["agent"], "An agent's defaults cannot set")
    defaults = {} if isinstance(ready, Agent) else {key.partition(".")[2]: value for key, value in defaults.items()}

    choice = options.agent
    is_new = start is None and not options.resume
    last_to_ignore = Origin.DEFAULT if options.resume else Origin.EARLIER_RUN  # whose schedule was another
    following = {}
    others = {}
    for name, value in defaults.items():
        origin = choice.origin_of(name)
        if name in getattr(builder, "follows_schedule", ()):
            if origin in (Origin.DEFAULT, last_to_ignore):
                following[name] = value
        elif is_new and (origin is Origin.DEFAULT or choice.settings.get(name) is None):
            others[name] = value
    agent = choice.with_settings(following | others)
    return dataclasses.replace(options, agent=agent, batch_size=options.batch_size or batch_size), following


def for_learning(
    options: TrainOptions,
    ready: Agent | Callable[..., Agent] | None,
    spaces: Spaces,
    prior: Dataset | None,
    start: Agent | None,
) -> Agent:
    if isinstance(ready, Agent):
        if start is not None:
            raise ConfigError(
                "This agent is made already. Give init_from to make_agent, or give train the agent's name."
            )
        agent = _fitted(ready, options, spaces, prior)
    else:
        agent = make_agent(
            ready or str(options.agent.name),
            spaces,
            prior,
            device=options.device,
            compile=options.compile,
            init_from=start,
            leaves_out=options.leaves_out,
            **options.agent.settings,
        )
    if options.online_steps and not agent.needs_rewards:
        raise ConfigError(f"'{name_of(agent)}' only imitates, so it cannot learn online. Try agent=sac.")
    if options.warmup_steps and stored_outputs(agent.policy):
        raise ConfigError(
            "This agent learns from what its base proposed at each step, which warm-up steps lack. It starts as that "
            "base, so it needs none: set warmup_steps=0."
        )
    for member in [] if prior is None else members_of(prior):
        check_honoured(agent, member)
    recipe = {name: value for name, value in as_dict(options.env).items() if name not in options.env.batch}
    agent.env_recipe = recipe if options.env.name and OBJECT not in recipe.values() else None
    return agent


def for_acting(options: TrainOptions, spaces: Spaces, dataset: Dataset | None, start: Agent | None) -> Agent:
    """The learner's agent, untrained: its weights and its normalisation come over the link."""
    name = str(options.agent.name)
    return build_agent(name, spaces, options.device, settings_for(name, options.agent.settings, dataset, start))


def for_playing(
    checkpoint: Checkpoint, env: EnvBase, device: str, kind: AgentOrKind | None, *, spare_cameras: bool = False
) -> Agent:
    """With `spare_cameras`, the env may have some that the checkpoint does not use."""
    if checkpoint.spaces.schema:
        advice = "Use the env it was trained for."
        offered = Spaces.of_env(env)
        if spare_cameras:
            unused = offered.cameras.keys() - checkpoint.spaces.cameras.keys()
            used = {key: field for key, field in offered.schema.items() if key not in unused}
            offered = dataclasses.replace(offered, schema=used)
        checkpoint.spaces.check_fits(offered, ("the checkpoint", "the env"), advice)
    agent = checkpoint.load_agent(device, kind)
    check_suits(agent.policy.eval(), env)
    prepare(agent.policy)
    return agent


def _fitted(agent: Agent, options: TrainOptions, spaces: Spaces, prior: Dataset | None) -> Agent:
    if agent.spaces.schema:
        agent.spaces.check_fits(spaces, ("the agent", "this run"), "Make it for this env and dataset.")
    else:
        adopt(agent, spaces)
    agent.leaves_out = options.leaves_out.intersection(agent.leaves_out)
    check_dataset(agent, prior)
    if options.compile:
        agent.compile()
    return agent
