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
    """Write a policy as a `torch.export` file, which runs on the CPU with only torch.

    The program takes one step's observations by name, as the env gives them, and returns the whole chunk of actions in
    the env's units. The crop, the resize and the normalisation are inside; a robot's limits are not. Its extra file
    "policy.json" has the `inputs`, the `output`, the `fps`, the `robot` and the `tasks`.

    Args:
        agent: An agent, a `Run`, a run's folder or a checkpoint.
        path: A name that ends in .pt2. An earlier export is replaced.

    Example:
        ```python
        import torch

        demos = lr.load_dataset("so101_lift")
        lr.export_policy(lr.make_agent("bc", dataset=demos), "policy.pt2")
        chunk = torch.export.load("policy.pt2").module()(**demos[0]["observation"])
        ```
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
