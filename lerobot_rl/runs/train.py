"""`train`: from names or ready objects to the typed options of a run."""

import os
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv
from tensordict import is_tensor_collection
from torchrl.envs import EnvBase

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.make import check_agent, place_of
from lerobot_rl.agents.registry import is_at_hand
from lerobot_rl.config.options import OBJECT, Origin
from lerobot_rl.config.plain import plain
from lerobot_rl.config.resolve import settings_in
from lerobot_rl.data.cache_entries import is_of_an_object
from lerobot_rl.envs.make import make_env
from lerobot_rl.envs.traits import recipe_of
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.replay.sampling.hindsight import Hindsight
from lerobot_rl.runs.choices import DatasetChoice
from lerobot_rl.runs.layers import resolve_run
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.runs.plan import Objects
from lerobot_rl.runs.result import Run
from lerobot_rl.runs.training_run import run_training
from lerobot_rl.training.batches import shaping_options
from lerobot_rl.training.learner import Callback

Named = str | Mapping[str, Any]


def train(
    agent: Named | Agent | Callable[..., Agent] | EllipsisType = ...,
    env: Named | EnvBase | gymnasium.Env | VectorEnv | Callable[[], Any] | EllipsisType | None = ...,
    dataset: Named | os.PathLike[str] | Dataset | EllipsisType | None = ...,
    *,
    callback: Callback | None = None,
    **options: Any,
) -> Run:
    """Do what `lerobot-rl train` does: learn offline, online or both, with checkpoints, scores and videos.

    What is left out has the command's default or, with `resume=True`, the value that the run in `output_dir` saved.
    An interrupt saves the run before `KeyboardInterrupt` is raised.

    An env object is used as it is. Its teleoperator does not drive in evaluations, but can still stop hardware and
    judge success. An evaluation in that same object cuts the episodes under way. `teleop`, `fps`, `classifier`,
    `eval.num_envs` and Ray make envs of their own, so they need an id, a function, or an env that `make_env` made from
    an id without `wrap`, `transform`, `teleop` or `fps`.

    A view keeps its sampler, priorities, `batch_size`, `seed` and options such as `n_step`, and collected episodes are
    sampled in the same way, but for its transforms. The shares of a `Mix` divide the prior data's part of each batch,
    and weight the statistics that normalise the agent's inputs.

    A Python object that options cannot describe, such as a view, a `Mix` or a dataset from memory, is saved as
    `<object>`. Pass it again to resume.

    Args:
        agent: A name, such as "sac" or "package:Class"; `{"name": "sac", "lr": 1e-3}`; a class; or an agent.
        env: An id; `{"id": "so101_lift", "cameras": True}`; an env; a function that makes one; or None for no env.
            A batch collects with `"num_envs": 64` in that dict, or as a vector env or a batched TorchRL env.
        dataset: A path; "scripted"; `{"path": "demos.pkl", "resize": 64}`; a buffer, a view or a `Mix`; or None.
        callback: Is given each row of metrics, with its `step`. Only an evaluation's row has scores. If it returns
            True, the run is saved, scored and ended. If it raises, the run is saved first.
        **options: Those of `lerobot-rl train --help`, such as `output_dir`, `online_steps`, `seed`,
            `eval={"episodes": 20}` or `source="ray"`. `init_from` also takes a `Run`, an agent or a policy module, and
            `hindsight` a `Hindsight`.

    Returns:
        The trained `agent`, its last `scores`, the `metrics` and the run's `folder`.

    Example:
        ```python
        demos = lr.load_dataset("so101_lift")
        run = lr.train("bc", "so101_lift", demos, offline_steps=20, eval={"episodes": 1, "videos": 0})
        print(run.scores["pc_success"], run.folder)
        ```
    """
    if options.get("experiment") or options.get("config_dir"):
        raise ConfigError("Experiment files are for the command line. Give train their options as keywords.")
    if not (callback is None or callable(callback)):
        raise ConfigError(f"callback must be a function of the metrics, not {callback!r:.200}.")
    agent, env, dataset, options = plain([agent, env, dataset, options])
    if isinstance(env, gymnasium.Env | VectorEnv):
        env = make_env(env)
    start = options.get("init_from")
    if not isinstance(start, str | os.PathLike | Agent | torch.nn.Module | None):
        raise ConfigError(f"init_from must be a run, a checkpoint's path, an agent or a policy; not {start!r:.200}.")
    hindsight = options.get("hindsight")
    objects = Objects(
        agent=agent if isinstance(agent, Agent) or callable(agent) else None,
        env=env if callable(env) else None,
        dataset=dataset if isinstance(dataset, Dataset) else None,
        init_from=start if isinstance(start, Agent | torch.nn.Module) else None,
        hindsight=hindsight if isinstance(hindsight, Hindsight) else None,
        callback=callback,
    )

    # Each object is described as the command line would name it, so that the run can be saved and resumed.
    described = {"agent": _describe_agent(agent), "env": _describe_env(env), "dataset": _describe_dataset(dataset)}
    options |= {name: value for name, value in described.items() if value is not ...}
    if objects.init_from is not None:
        options["init_from"] = OBJECT
    if objects.hindsight:
        options["hindsight"] = {"share": hindsight.share, "strategy": hindsight.strategy, "reward": OBJECT}
    inherits = isinstance(start, Agent) and start.agent_spec and not isinstance(agent, Agent)

    settings = settings_in(TrainOptions, options, Origin.USER)
    resolved = resolve_run(TrainOptions, settings, start=_describe_agent(start) if inherits else None)
    return run_training(resolved, objects)


def _describe_agent(agent: Any) -> Any:
    if isinstance(agent, Agent):
        spec = check_agent(agent).agent_spec
        return {"name": spec.name, **spec.settings} if spec and is_at_hand(spec.name) else {"name": OBJECT}
    if callable(agent) and not isinstance(agent, torch.nn.Module):
        return {"name": place_of(agent) if is_at_hand(place_of(agent)) else OBJECT}
    if not isinstance(agent, str | Mapping | EllipsisType):
        raise ConfigError(
            f"agent must be a name, a dict, a class or an Agent, such as a LossAgent; not {agent!r:.200}."
        )
    return {"name": agent} if isinstance(agent, str) else agent


def _describe_env(env: Any) -> Any:
    if isinstance(env, EnvBase):
        recipe = recipe_of(env)
        return recipe if recipe and not env.exceeds_recipe else {"id": OBJECT}
    if callable(env):
        return {"id": OBJECT}
    return env if isinstance(env, Mapping | EllipsisType) else {"id": env}


def _is_its_path(dataset: ExperienceReplay) -> bool:
    """Whether a later process would get the same batches from its folder alone."""
    is_shaped = shaping_options(dataset) or dataset.sampling.get("weights") is not None
    is_temporary = not durable.needs_syncs(dataset.root) or is_of_an_object(dataset.root)
    return dataset.is_as_stored and not (is_shaped or is_temporary)


def _describe_dataset(dataset: Any) -> Any:
    if isinstance(dataset, ExperienceReplay) and _is_its_path(dataset):
        return {"path": str(dataset.root)}
    if isinstance(dataset, Dataset):
        return {"name": OBJECT}
    is_named = isinstance(dataset, str | os.PathLike | Mapping | list | tuple | EllipsisType | None)
    if not is_named or is_tensor_collection(dataset):
        raise ConfigError(f"To train on a {type(dataset).__name__}, give train what load_dataset makes of it.")
    if dataset is None or (isinstance(dataset, str) and dataset in DatasetChoice.names()):
        return {"name": dataset or "none"}
    return dataset if isinstance(dataset, Mapping | EllipsisType) else {"path": dataset}
