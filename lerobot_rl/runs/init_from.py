"""`init_from`: a run that starts from a trained policy, to train it further or to learn on top of it."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.bases import PolicyOnly
from lerobot_rl.agents.make import base_for
from lerobot_rl.agents.registry import BASE, OBJECT, agent_names, takes_base
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError
from lerobot_rl.runs import decay
from lerobot_rl.runs.choices import AgentChoice, DatasetChoice
from lerobot_rl.runs.folder import CONFIG, DEMONSTRATIONS, read_options
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.training.checkpoints import Checkpoint

_INTERVENTION_SHARE = 0.5


def inherited(path: str | os.PathLike[str], chosen: Collection[str], agent: str | None) -> dict[str, Any]:
    """The agent, the env and the dataset of the run at `path`, as options, but for the groups that were `chosen`.

    `agent` is the name that the user gave, if any. An arm is never inherited.
    """
    checkpoint = Checkpoint.load(path, weights=False)
    on_an_arm = checkpoint.env and checkpoint.env.get("id") == "robot"
    groups = {"env": checkpoint.env if checkpoint.env and not on_an_arm else {"id": None}}
    if agent is None and "agent" not in chosen and checkpoint.agent["name"] not in agent_names():
        raise ConfigError(
            f"{checkpoint.path} holds a '{checkpoint.agent['name']}' agent. To improve it, pass agent=residual; "
            "to train an agent of your own further, name it with agent=package:Class."
        )
    if agent in (None, checkpoint.agent["name"], checkpoint.builder):
        groups["agent"] = decay.taken_out(checkpoint.agent) | {"name": agent or checkpoint.agent["name"]}
    run = checkpoint.path.parent.parent
    if checkpoint.path.parent.name == "checkpoints" and (run / CONFIG).is_file():
        dataset = read_options(run)["dataset"]
        if (run / DEMONSTRATIONS).is_dir():
            dataset["path"] = str(run / DEMONSTRATIONS)
        if (name := dataset.get("name")) in DatasetChoice.names():
            groups["dataset"] = {key: value for key, value in dataset.items() if key not in DatasetChoice.unused(name)}
    return {name: group for name, group in groups.items() if name not in chosen}


def prepare(options: TrainOptions, given: Agent | torch.nn.Module | None) -> tuple[TrainOptions, Agent | None]:
    """The agent to start from, and the options with what follows from it: the frames' size, and any `base`.

    A resumed run needs no such agent, since its own checkpoint has the weights, unless that was a Python object.
    """
    if options.init_from is None or (given is None and _has_checkpoint(options)):
        return options, None
    if given is None:
        if options.init_from == OBJECT:
            raise ConfigError("This run's init_from is a Python object. Give it to lerobot_rl.train again.")
        options = dataclasses.replace(options, init_from=str(Path(options.init_from).expanduser().absolute()))
        given = Checkpoint.load(str(options.init_from)).load_agent("cpu", _own_agent(options))
    source = given if isinstance(given, Agent) else PolicyOnly(given, Spaces({}))
    crop_resize = source.spaces.crop_resize
    options = dataclasses.replace(
        options, resize=options.resize or crop_resize.resize, crop=options.crop or crop_resize.crop
    )
    name, settings = str(options.agent.name), options.agent.settings
    if name != OBJECT and takes_base(name):
        recipe = base if isinstance(base := base_for(name, source), dict) else OBJECT
        options = dataclasses.replace(options, agent=AgentChoice(name, {**settings, BASE: recipe}))
    elif options.takeover_share is None and not source.needs_rewards:
        options = dataclasses.replace(options, takeover_share=_INTERVENTION_SHARE)
    return options, source


def _own_agent(options: TrainOptions) -> str | None:
    """The user's class, where they have named it to train it further."""
    name = str(options.agent.name)
    return name if ":" in name and not takes_base(name) else None


def _has_checkpoint(options: TrainOptions) -> bool:
    return options.resume and any(Path(options.output_dir or "").expanduser().glob("checkpoints/step_*"))
