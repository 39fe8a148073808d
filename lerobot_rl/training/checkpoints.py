"""Checkpoints: a folder of JSON and safetensors that appears whole or not at all."""

import dataclasses
import hashlib
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.registry import build_agent
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import StorageError
from lerobot_rl.statefile import load_state, save_state

FORMAT = "lerobot_rl checkpoint"
VERSION = 1
_RECORD, _POLICY, _TRAINING = "checkpoint.json", "policy.safetensors", "training.safetensors"
_BEST = "best"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make a run's agent and env again: `name` with the agent's settings, and `id` with the env's options."""

    agent: dict[str, Any]
    env: dict[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int  # updates
    env_steps: int
    recipe: Recipe
    spaces: Spaces

    @classmethod
    def save(
        cls, run: Path, step: int, env_steps: int, recipe: Recipe, agent: Agent, loop: dict[str, Any]
    ) -> "Checkpoint":
        """It replaces the run's earlier ones. `loop` is the learner's own state, kept beside the optimisers."""
        path, state = run / "checkpoints" / f"step_{step:08d}", agent.state_dict()
        with durable.atomic_path(path) as draft:
            save_state(draft / _POLICY, state.pop("policy"))
            save_state(draft / _TRAINING, {"agent": state, "loop": loop})
            record = {
                "step": step,
                "env_steps": env_steps,
                **dataclasses.asdict(recipe),
                "spaces": agent.spaces.to_json(),
            }
            durable.write_json(draft / _RECORD, {"format": FORMAT, "version": VERSION} | record)
        for old in [*_steps_in(path.parent)[:-1], *path.parent.glob(".*.draft")]:
            shutil.rmtree(old, ignore_errors=True)
        return cls(path, step, env_steps, recipe, agent.spaces)

    @classmethod
    def find(cls, path: durable.PathLike) -> "Checkpoint":
        """One checkpoint's folder, or the latest checkpoint of a run."""
        path = Path(path).expanduser().absolute()
        if path.name in (_RECORD, _POLICY):
            path = path.parent
        if not (path / _RECORD).exists():
            if not (steps := _steps_in(path) or _steps_in(path / "checkpoints")):
                problem = "is neither a checkpoint nor a run with one" if path.exists() else "does not exist"
                raise StorageError(f"{path} {problem}.")
            path = steps[-1]
        record = durable.read_json(path / _RECORD)
        durable.check_version(record, FORMAT, VERSION, path / _RECORD)
        try:
            recipe = Recipe({"name": record["agent"]["name"]} | record["agent"], record["env"])
            return cls(path, record["step"], record["env_steps"], recipe, Spaces.from_json(record["spaces"]))
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(f"{path / _RECORD} is damaged: {error!r}.") from error

    def load_agent(self, device: str | torch.device) -> Agent:
        settings = dict(self.recipe.agent)
        agent = build_agent(settings.pop("name"), self.spaces, device, settings)
        self.restore(agent)
        return agent

    def restore(self, agent: Agent) -> dict[str, Any]:
        """Load every part of the agent, or raise. Returns the learner's own state."""
        training, policy = load_state(self.path / _TRAINING), load_state(self.path / _POLICY)
        try:
            agent.load_state_dict(training["agent"] | {"policy": policy})
            return training["loop"]
        except (KeyError, RuntimeError, ValueError) as error:
            raise StorageError(f"The weights in {self.path} do not fit the agent that {_RECORD} describes.") from error

    def keep_if_best(self, scores: list[float]) -> None:
        """Copy this to `best` beside it, unless what is there scored higher."""
        best = self.path.with_name(_BEST)
        if not best.exists() or scores >= durable.read_json(best / _RECORD)["scores"]:
            with durable.atomic_path(best, replace=True) as draft:
                shutil.copytree(self.path, draft)
                durable.write_json(draft / _RECORD, durable.read_json(draft / _RECORD) | {"scores": scores})

    def identity(self) -> dict[str, Any]:
        """Names the weights, for the record of an evaluation."""
        with (self.path / _POLICY).open("rb") as file:
            return {
                "path": str(self.path),
                "step": self.step,
                "sha256": hashlib.file_digest(file, "sha256").hexdigest(),
            }


def _steps_in(folder: Path) -> list[Path]:
    """Oldest first."""
    steps = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(steps, key=lambda path: int(path.name.removeprefix("step_")))


def load_agent(path: durable.PathLike, *, device: str | torch.device = "auto") -> Agent:
    """The trained agent in a checkpoint, or in the latest checkpoint of a run's folder."""
    return Checkpoint.find(path).load_agent(device)
