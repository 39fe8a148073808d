"""Crash-safe, memmapped experience replay for robot learning. The names here are the whole public interface."""

import importlib
import sys
import warnings
from typing import TYPE_CHECKING, Any

from lerobot_rl.errors import LeRobotRLError

if TYPE_CHECKING:
    from lerobot_rl.agents.base import Agent
    from lerobot_rl.agents.loss_agent import LossAgent
    from lerobot_rl.agents.loss_inputs import make_encoder
    from lerobot_rl.agents.make import make_agent
    from lerobot_rl.agents.registry import register_agent
    from lerobot_rl.collect.ray.sampler import RemoteSampler
    from lerobot_rl.collect.rollout import rollout
    from lerobot_rl.data.cache_entries import list_cache, prune_cache
    from lerobot_rl.data.convert import convert
    from lerobot_rl.data.dataset import load_dataset
    from lerobot_rl.data.exporters.registry import register_exporter
    from lerobot_rl.data.readers.registry import register_reader
    from lerobot_rl.data.simxarm import SimxarmExperienceReplay
    from lerobot_rl.envs.make import make_env, make_expert
    from lerobot_rl.envs.registry import register_env
    from lerobot_rl.evaluation.scores import eval_policy
    from lerobot_rl.replay.buffer import ExperienceReplay
    from lerobot_rl.replay.mix import Mix
    from lerobot_rl.replay.sampling.hindsight import Hindsight
    from lerobot_rl.replay.sampling.prioritized import PrioritizedSampler
    from lerobot_rl.replay.sampling.samplers import EpochSampler, StepSampler, UniformSampler, WindowSampler
    from lerobot_rl.replay.sampling.transforms import RandomShift
    from lerobot_rl.runs.compare import compare
    from lerobot_rl.runs.export import export_policy
    from lerobot_rl.runs.result import Run
    from lerobot_rl.runs.train import train
    from lerobot_rl.runs.trial import eval_policies
    from lerobot_rl.store.copying.repair import repair
    from lerobot_rl.training.checkpoints import load_agent, save_agent
    from lerobot_rl.training.reward import load_classifier
    from lerobot_rl.training.reward_training import train_classifier

# Imported on first use, so that `import lerobot_rl` and the command's help do not wait for torch.
_MODULES = {
    "Agent": "agents.base",
    "EpochSampler": "replay.sampling.samplers",
    "ExperienceReplay": "replay.buffer",
    "Hindsight": "replay.sampling.hindsight",
    "LossAgent": "agents.loss_agent",
    "Mix": "replay.mix",
    "PrioritizedSampler": "replay.sampling.prioritized",
    "RandomShift": "replay.sampling.transforms",
    "RemoteSampler": "collect.ray.sampler",
    "Run": "runs.result",
    "SimxarmExperienceReplay": "data.simxarm",
    "StepSampler": "replay.sampling.samplers",
    "UniformSampler": "replay.sampling.samplers",
    "WindowSampler": "replay.sampling.samplers",
    "compare": "runs.compare",
    "convert": "data.convert",
    "eval_policies": "runs.trial",
    "eval_policy": "evaluation.scores",
    "list_cache": "data.cache_entries",
    "export_policy": "runs.export",
    "load_agent": "training.checkpoints",
    "load_classifier": "training.reward",
    "load_dataset": "data.dataset",
    "make_agent": "agents.make",
    "make_encoder": "agents.loss_inputs",
    "make_env": "envs.make",
    "make_expert": "envs.make",
    "prune_cache": "data.cache_entries",
    "register_agent": "agents.registry",
    "register_env": "envs.registry",
    "register_exporter": "data.exporters.registry",
    "register_reader": "data.readers.registry",
    "repair": "store.copying.repair",
    "rollout": "collect.rollout",
    "save_agent": "training.checkpoints",
    "train": "runs.train",
    "train_classifier": "training.reward_training",
}

__all__ = [
    "Agent",
    "EpochSampler",
    "ExperienceReplay",
    "Hindsight",
    "LeRobotRLError",
    "LossAgent",
    "Mix",
    "PrioritizedSampler",
    "RandomShift",
    "RemoteSampler",
    "Run",
    "SimxarmExperienceReplay",
    "StepSampler",
    "UniformSampler",
    "WindowSampler",
    "compare",
    "convert",
    "eval_policies",
    "eval_policy",
    "export_policy",
    "list_cache",
    "load_agent",
    "load_classifier",
    "load_dataset",
    "make_agent",
    "make_encoder",
    "make_env",
    "make_expert",
    "prune_cache",
    "register_agent",
    "register_env",
    "register_exporter",
    "register_reader",
    "repair",
    "rollout",
    "save_agent",
    "train",
    "train_classifier",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'lerobot_rl' has no attribute '{name}'")
    if "IPython" in sys.modules:
        warnings.filterwarnings("ignore", "IProgress not found")  # progress bars are then text, which will do
        importlib.import_module("lerobot_rl.inspection.notebook").show_episodes()
    return getattr(importlib.import_module(f"lerobot_rl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
