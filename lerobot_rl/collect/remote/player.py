"""What runs on a worker: an env and a policy of its own, and the jobs that are done with them."""

import functools
import io
import math
import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Policy as AgentPolicy
from lerobot_rl.collect import wire
from lerobot_rl.collect.rollout import Policy, rollout
from lerobot_rl.envs.rendering import choose_backend
from lerobot_rl.errors import ConfigError, import_extra

OpenEnv = Callable[[], EnvBase]
Job = Callable[["Player"], Any]
"""It must depend on nothing but its own arguments and the weights, so that any worker can do it, or do it again."""


class Player:
    """The env and the policy are made by the first job that needs them, so that their errors are that job's."""

    def __init__(self, packed: bytes, cpus: float, gpus: float) -> None:
        self._packed, self._device = packed, "cuda" if gpus else "cpu"
        # Ray holds torch to a worker's CPUs, but software OpenGL would take every core. With 0 it adds no thread.
        os.environ.setdefault("LP_NUM_THREADS", str(math.floor(cpus) if cpus >= 2 else 0))

    @functools.cached_property
    def _unpacked(self) -> tuple[OpenEnv, Policy | None]:
        choose_backend()  # unpacking may import MuJoCo
        # Code comes as a pickle, as does every call that Ray carries, from the process that this worker serves.
        return torch.load(io.BytesIO(self._packed), map_location=self._device, weights_only=False)

    @functools.cached_property
    def env(self) -> EnvBase:
        return self._unpacked[0]()

    @property
    def policy(self) -> Policy | None:
        return self._unpacked[1]

    def ping(self) -> None:
        """Answers once the worker has its resources and has started."""

    def run(self, job: Job, weights: bytes | None) -> Any:
        try:
            if weights is not None:
                assert isinstance(self.policy, torch.nn.Module)
                wire.load_weights(self.policy, weights)
            return job(self)
        except Exception:
            self.close()  # an env that has raised is not trusted with another episode
            raise

    def close(self) -> None:
        if (env := vars(self).pop("env", None)) is not None:
            env.close()


def play(player: Player, *, seed: int, random: bool = False, features: bool = False) -> bytes:
    """The job of one episode. With `features`, it carries those that the policy's frozen backbone has computed."""
    (episode,) = rollout(player.env, None if random else player.policy, seed=seed)
    if features and isinstance(player.policy, AgentPolicy):
        episode = player.policy.add_features(episode)
    return wire.encode_episode(episode)


def check_unattended(env_id: object, teleop: object) -> None:
    """Workers run unwatched, side by side, and play a lost episode again, none of which suits an arm or a person."""
    name = teleop.get("name") if isinstance(teleop, Mapping) else teleop
    if env_id == "robot" or name not in (None, "none", "scripted"):
        what = "the arm" if env_id == "robot" else f"the teleoperator '{name}'"
        raise ConfigError(f"Ray workers run simulators only, not {what}. Use source=local, or `lerobot-rl actor`.")


def pack(open_env: OpenEnv, policy: Policy | None) -> bytes:
    """What a `Player` is made from, on any device, with no disk to share and nothing to download.

    The two go together so that a learned reward in the env and the policy still share their frozen backbone.
    """
    if policy is not None and not callable(policy):
        raise ConfigError(f"A policy must be callable, unlike {type(policy).__name__}. An agent's is agent.policy.")
    packed = io.BytesIO()
    try:
        torch.save((open_env, policy), packed, pickle_module=import_extra("ray.cloudpickle", "ray"))
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise ConfigError(f"The env's recipe or the policy cannot be sent to a worker: {error}.") from error
    return packed.getvalue()
