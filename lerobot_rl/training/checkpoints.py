"""Checkpoints: a folder of JSON and safetensors that appears whole or not at all."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

import torch

from lerobot_rl import durable
from lerobot_rl.agents.registry import Agent, build_agent
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import StorageError
from lerobot_rl.statefile import load_state, save_state

FORMAT = "lerobot_rl checkpoint"
VERSION = 1
_RECORD, _POLICY, _TRAINING = "checkpoint.json", "policy.safetensors", "training.safetensors"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make a run's agent and env again: `name` with the agent's settings, and `id` with the env's options."""

    agent: dict[str, Any]
    env: dict[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    recipe: Recipe
    spaces: Spaces

    @classmethod
    def save(cls, run: Path, step: int, recipe: Recipe, agent: Agent, loop: dict[str, Any]) -> "Checkpoint":
        """`loop` is the learner's own state, kept beside the optimisers."""
        path, state = run / "checkpoints" / f"step_{step:08d}", agent.state_dict()
        with durable.atomic_path(path) as draft:
            save_state(draft / _POLICY, state.pop("policy"))
            save_state(draft / _TRAINING, {"agent": state, "loop": loop})
            record = {"step": step, **dataclasses.asdict(recipe), "spaces": agent.spaces.to_json()}
            durable.write_json(draft / _RECORD, {"format": FORMAT, "version": VERSION} | record)
        return cls(path, step, recipe, agent.spaces)

    @classmethod
    def find(cls, path: durable.PathLike) -> "Checkpoint":
        """One checkpoint's folder, or the latest checkpoint of a run."""
        path = Path(path).expanduser().absolute()
        if path.name in (_RECORD, _POLICY):
            path = path.parent
        if not (path / _RECORD).exists():
            folders = [*path.glob("step_*"), *path.glob("checkpoints/step_*")]
            if not (steps := [folder for folder in folders if re.fullmatch(r"step_\d+", folder.name)]):
                raise StorageError(
                    f"{path} is neither a checkpoint nor a run with one."
                    if path.exists()
                    else f"{path} does not exist."
                )
            path = max(steps, key=lambda folder: int(folder.name.removeprefix("step_")))
        record = durable.read_json(path / _RECORD)
        durable.check_version(record, FORMAT, VERSION, path / _RECORD)
        try:
            recipe = Recipe({"name": record["agent"]["name"]} | record["agent"], record["env"])
            return cls(path, record["step"], recipe, Spaces.from_json(record["spaces"]))
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(f"{path / _RECORD} is damaged: {error!r}.") from error

    def load_agent(self, device: str | torch.device) -> Agent:
        settings = dict(self.recipe.agent)
        agent = build_agent(settings.pop("name"), self.spaces, device, settings)
        state = load_state(self.path / _TRAINING)["agent"] | {"policy": load_state(self.path / _POLICY)}
        try:
            agent.load_state_dict(state)
        except (KeyError, RuntimeError, ValueError) as error:
            raise StorageError(f"The weights in {self.path} do not fit the agent that {_RECORD} describes.") from error
        return agent

    def identity(self) -> dict[str, Any]:
        """Names the weights, for the record of an evaluation."""
        with (self.path / _POLICY).open("rb") as file:
            return {
                "path": str(self.path),
                "step": self.step,
                "sha256": hashlib.file_digest(file, "sha256").hexdigest(),
            }


def load_agent(path: durable.PathLike, *, device: str | torch.device = "auto") -> Agent:
    """The trained agent in a checkpoint, or in the latest checkpoint of a run's folder."""
    return Checkpoint.find(path).load_agent(device)
