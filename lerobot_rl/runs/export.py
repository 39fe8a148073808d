"""`export_policy`."""

import os
from pathlib import Path

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.export.write import write_policy
from lerobot_rl.errors import ConfigError
from lerobot_rl.runs.result import Run
from lerobot_rl.training.checkpoints import Checkpoint


def export_policy(agent: Agent | Run | durable.PathLike, path: durable.PathLike) -> Path:
    """Write a policy as a `torch.export` file, which runs on the CPU with only torch. An earlier export is replaced.

    `agent` may also be a `Run`, a run's folder or a checkpoint. The program takes one step's observations by name, as
    the env gives them, and returns the whole chunk of actions in the env's units: the crop, the resize and the
    normalisation are inside. Its extra file "policy.json" has the inputs, the output, the rate and the names.
    """
    path = Path(path).expanduser().absolute()
    if path.suffix != ".pt2" or path.is_dir():
        raise ConfigError(f"An exported policy is a file whose name ends in .pt2, unlike {path}.")
    if isinstance(agent, Run):
        agent = agent.agent
    if isinstance(agent, str | os.PathLike):
        agent = Checkpoint.load(agent).load_agent("cpu")
    if not isinstance(agent, Agent):
        raise ConfigError(f"export_policy takes an agent, a run or a checkpoint's path, not a {type(agent).__name__}.")
    write_policy(agent, path)
    return path
