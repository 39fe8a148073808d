"""Checkpoints: a folder of JSON and safetensors that appears whole or not at all."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.contract import prepare
from lerobot_rl.agents.lerobot.find import find_policy
from lerobot_rl.agents.make import adopt, build_agent, check_agent, name_of, place_of
from lerobot_rl.agents.registry import is_at_hand
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.config.options import OBJECT
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.migrations.states import upgrade_checkpoint
from lerobot_rl.statefile import load_state, save_state

FORMAT = "lerobot_rl checkpoint"
VERSION = 3
BEST = "best"
_RECORD, _POLICY, _TRAINING = "checkpoint.json", "policy.safetensors", "training.safetensors"
_ATTEMPTS = 5  # at reading the latest checkpoint of a run that keeps replacing it

State = dict[str, Any]
AgentOrKind = Agent | str | Callable[..., Agent]


class Played(NamedTuple):
    """Which of a fine-tuning run's policies a checkpoint has as its agent. Only `resume` gives the latest one."""

    description: str
    state: State | None  # of the agent, unless that is its present one


class _Contents(NamedTuple):
    policy: dict[str, Any]
    training: dict[str, Any]
    sha256: str  # of the policy's file


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int  # updates
    env_steps: int
    agent: dict[str, Any]  # its `name` and its settings
    builder: str | None  # what `make_agent` would take; None if only the user's own code can make the agent again
    env: dict[str, Any] | None  # its `id` and its options
    spaces: Spaces
    plays: str | None = None  # see `Played`

    @classmethod
    def save(
        cls, run: Path, step: int, env_steps: int, agent: Agent, loop: dict[str, Any], played: Played | None = None
    ) -> "Checkpoint":
        """Replace the run's earlier checkpoints. `loop` is the learner's own state, kept beside the optimisers."""
        path = run / "checkpoints" / f"step_{step:08d}"
        _write(path, step, env_steps, agent, loop, played)
        for old in [*_steps_in(path.parent)[:-1], *path.parent.glob(".*.draft")]:
            shutil.rmtree(old, ignore_errors=True)
        return cls.find(path)

    @classmethod
    def find(cls, path: durable.PathLike) -> "Checkpoint":
        """The record of one checkpoint, or of a run's latest. The weights are read when they are first needed."""
        path = _locate(path)
        record = durable.read_json(path / _RECORD)
        durable.check_version(record, FORMAT, VERSION, path / _RECORD)
        try:
            record = upgrade_checkpoint(record)
            spaces = Spaces.from_json(record["spaces"])
            fields = {name: record[name] for name in ("step", "env_steps", "agent", "builder", "env")}
            return cls(path, spaces=spaces, plays=record.get("plays"), **fields)
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(f"{path / _RECORD} is damaged: {error!r}.") from error

    @classmethod
    def load(cls, path: durable.PathLike, *, weights: bool = True) -> "Checkpoint":
        """Like `find`, with the weights in memory, so that a run that is still training can move on.

        It also takes a checkpoint of LeRobot's, or a policy file that names one or its server.
        """
        found = find_policy(Path(path).expanduser())
        if found:
            agent = {"name": "lerobot", **found.settings}
            return LeRobotCheckpoint(found.path, 0, 0, agent, "lerobot", None, found.spaces)
        for _ in range(_ATTEMPTS):
            folder = _locate(path)
            try:
                checkpoint = cls.find(folder)
                if not weights or (checkpoint._contents and cls.find(folder) == checkpoint):
                    return checkpoint
            except StorageError as error:
                if _locate(path) == folder:  # so it was not replaced meanwhile
                    raise StorageError(f"{error}{_way_around(folder)}") from error
        raise StorageError(f"The run in {path} replaces its checkpoint faster than that can be read. Try again.")

    def load_agent(self, device: str | torch.device, agent: AgentOrKind | None = None) -> Agent:
        """`agent` says what to load into, where the name in the checkpoint cannot."""
        if not isinstance(agent, Agent):
            settings = dict(self.agent)
            name = settings.pop("name")
            if OBJECT in settings.values() or (agent is None and not (self.builder and is_at_hand(name))):
                raise ConfigError(self._how_to_name_the_agent())
            agent = build_agent(agent or name, self.spaces, device, settings)
        self.restore(check_agent(agent))
        if not agent.spaces.schema:
            adopt(agent, self.spaces)
        agent.env_recipe = self.env
        return agent

    def restore(self, agent: Agent) -> dict[str, Any]:
        """Load every part of the agent, or raise. Returns the learner's own state."""
        return self._restore(agent, self.agent_state)

    def resume(self, agent: Agent) -> dict[str, Any]:
        """Like `restore`, but with the agent as it was learning, where the checkpoint plays an earlier policy."""
        return self._restore(agent, self._contents.training.get("learning") or self.agent_state)

    @property
    def agent_state(self) -> State:
        policy, training, _ = self._contents
        return training.get("agent", {}) | {"policy": policy}

    def _restore(self, agent: Agent, state: State) -> dict[str, Any]:
        training = self._contents.training
        try:
            agent.load_state_dict(copy.deepcopy(state))  # an optimiser keeps the tensors that it is given
            if "first_frames" in training:
                agent.first_frames = {name: frames.numpy() for name, frames in training["first_frames"].items()}
            return training["loop"]
        except (KeyError, RuntimeError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise StorageError(f"The weights in {self.path} do not fit '{name_of(agent)}': {reason:.300}") from error

    def keep_if_best(self, scores: list[float]) -> None:
        """Copy this to `best` beside it, unless what is there scored higher."""
        best = self.path.with_name(BEST)
        with contextlib.suppress(StorageError, KeyError, TypeError):  # one that is missing or damaged is beaten
            if scores < durable.read_json(best / _RECORD)["scores"]:
                return
        with durable.atomic_path(best, replace=True) as draft:
            shutil.copytree(self.path, draft)
            durable.write_json(draft / _RECORD, durable.read_json(draft / _RECORD) | {"scores": scores})

    def identity(self) -> dict[str, Any]:
        """Names the weights, for the record of an evaluation."""
        return {"path": str(self.path), "step": self.step, "sha256": self._contents.sha256}

    @functools.cached_property
    def _contents(self) -> _Contents:
        policy, training = load_state(self.path / _POLICY), load_state(self.path / _TRAINING)
        return _Contents(policy, training, _sha256_of(self.path / _POLICY))

    def _how_to_name_the_agent(self) -> str:
        if self.builder is None:
            return (
                f"{self.path} holds a {self.agent['name']} that was put together in Python. Make it again, and call "
                "load_agent(path, agent=that), or name a function that does, as agent=package:function."
            )
        return (
            f"{self.path} holds the agent '{self.agent['name']}', and a checkpoint never imports code by itself. "
            f"If you trust it, pass agent={self.builder}."
        )


class LeRobotCheckpoint(Checkpoint):
    """Its weights stay in their folder, or on their server."""

    def restore(self, agent: Agent) -> dict[str, Any]:
        if name_of(agent) != self.builder:
            raise ConfigError(f"{self.path} is a LeRobot checkpoint, which brings its own agent. Leave agent= out.")
        return {}

    def identity(self) -> dict[str, Any]:
        return {"path": str(self.path), "step": None, "sha256": self.agent["identity"].removeprefix("sha256:")}


def save_agent(agent: Agent, path: durable.PathLike) -> Path:
    """Save an agent, with its optimisers, as a checkpoint's folder. An agent that was saved there is replaced.

    Args:
        agent: Any agent, including one of your own.
        path: The folder.

    Example:
        ```python
        agent = lr.make_agent("bc", dataset=lr.load_dataset("so101_lift"))
        lr.save_agent(agent, "policy")
        ```
    """
    check_agent(agent)
    path = Path(path).expanduser().absolute()
    with durable.disk_errors(f"write {path}"):
        present = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if present and (present != {_RECORD, _POLICY, _TRAINING} or path.parent.name == "checkpoints"):
        raise ConfigError(f"{path} already holds something other than a saved agent. Choose a new folder.")
    _write(path, None, 0, agent, {})
    return path


def load_agent(
    path: durable.PathLike, *, device: str | torch.device = "auto", agent: AgentOrKind | None = None
) -> Agent:
    """The trained agent in a checkpoint. Nothing is imported because a checkpoint names it.

    Args:
        path: A checkpoint, or a run's folder for its latest, even while the run trains. Either may be LeRobot's.
        device: "auto" is CUDA if there is one.
        agent: For an agent of your own that is not registered or imported already: its class or "package:Class". For
            a `LossAgent`, or an agent with a Python object among its settings, a new one to load the weights into.

    Example:
        ```python
        lr.save_agent(lr.make_agent("bc", dataset=lr.load_dataset("so101_lift")), "policy")
        agent = lr.load_agent("policy", device="cpu")
        ```
    """
    checkpoint = Checkpoint.load(path)
    loaded = checkpoint.load_agent(device, agent)
    if isinstance(checkpoint, LeRobotCheckpoint):
        prepare(loaded.policy)
    return loaded


def _write(
    path: Path, step: int | None, env_steps: int, agent: Agent, loop: dict[str, Any], played: Played | None = None
) -> None:
    earlier = played.state if played else None
    state = dict(earlier or agent.state_dict())
    record: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "step": state.get("updates", 0) if step is None else step,
        "env_steps": env_steps,
        "agent": {"name": name_of(agent)},
        "builder": None,
        "env": agent.env_recipe,
        "spaces": agent.spaces.to_json(),
    }
    if agent.agent_spec:
        record["agent"] |= {name: _as_json(value) for name, value in agent.agent_spec.settings.items()}
        if OBJECT not in record["agent"].values():
            own = agent.agent_spec.build.__module__.startswith("lerobot_rl.")
            record["builder"] = agent.agent_spec.name if own else place_of(agent.agent_spec.build)
    training = {"agent": state, "loop": loop}
    if played:
        record["plays"] = played.description
    if earlier:
        training["learning"] = agent.state_dict()
    if agent.first_frames:
        training["first_frames"] = {name: torch.tensor(frames) for name, frames in agent.first_frames.items()}
    with durable.atomic_path(path, replace=True) as draft:
        save_state(draft / _POLICY, state.pop("policy"))
        save_state(draft / _TRAINING, training)
        durable.write_json(draft / _RECORD, record)


def _sha256_of(path: Path) -> str:
    with durable.disk_errors(f"read {path}"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _as_json(setting: Any) -> Any:
    try:
        return json.loads(json.dumps(setting, default=os.fspath))
    except (TypeError, ValueError):
        return OBJECT


def _locate(path: durable.PathLike) -> Path:
    path = Path(path).expanduser().absolute()
    if path.name in (_RECORD, _POLICY):
        path = path.parent
    if (path / _RECORD).exists():
        return path
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    if found := _steps_in(folder) or list(folder.glob(BEST)):
        return found[-1]
    raise StorageError(f"{path} {'is neither a checkpoint nor a run with one' if path.exists() else 'does not exist'}.")


def _way_around(damaged: Path) -> str:
    """Going back loses updates, so that is left for the user to decide."""
    with contextlib.suppress(StorageError):
        if damaged.name != BEST and (best := Checkpoint.load(damaged.with_name(BEST))):
            return (
                f" {best.path}, from update {best.step:,}, is sound: name it as the checkpoint, or move {damaged.name} "
                "out of the run to resume from there. No episode is lost by that."
            )
    return ""


def _steps_in(folder: Path) -> list[Path]:
    """Oldest first."""
    steps = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(steps, key=lambda path: int(path.name.removeprefix("step_")))
