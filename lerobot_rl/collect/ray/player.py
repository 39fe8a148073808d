"""What runs on a worker: an env and a policy of its own, and the jobs that are done with them."""

import copy
import functools
import math
import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from lerobot_rl.agents.policy import add_features, frozen_backbone
from lerobot_rl.collect import wire
from lerobot_rl.collect.policies import Policy, check_policy
from lerobot_rl.collect.rollout import rollout
from lerobot_rl.envs.make import declares_hardware
from lerobot_rl.envs.registry import is_person
from lerobot_rl.envs.rendering import choose_backend
from lerobot_rl.envs.traits import data_spec_of, is_hardware
from lerobot_rl.errors import ConfigError, import_extra
from lerobot_rl.spec.metadata import Task

OpenEnv = Callable[[], EnvBase]
Job = Callable[["Player"], Any]
"""A job depends on nothing but its own arguments and the weights, so that any worker can do it, or do it again."""

_SIMULATORS_ONLY = "Ray workers run simulators only, not {}. Use source=local, or `lerobot-rl actor`."


class Player:
    """The env and the policy are made by the first job that needs them, so that their errors are that job's."""

    def __init__(self, fetch: Callable[[], tuple[OpenEnv, Policy | None]], cpus: float, gpus: float) -> None:
        """`fetch` returns what `portable` gave."""
        self._fetch, self._device = fetch, "cuda" if gpus else "cpu"
        # Ray holds torch to a worker's CPUs, but software OpenGL would take every core. With 0 it adds no thread.
        os.environ.setdefault("LP_NUM_THREADS", str(math.floor(cpus) if cpus >= 2 else 0))

    @functools.cached_property
    def _fetched(self) -> tuple[OpenEnv, Policy | None]:
        choose_backend()  # fetching may import MuJoCo
        open_env, policy = self._fetch()
        if isinstance(policy, torch.nn.Module):
            policy.to(self._device)
        if frozen := frozen_backbone(policy):
            frozen.network.to(self._device)
        return open_env, policy

    @functools.cached_property
    def env(self) -> EnvBase:
        env = self._fetched[0]()
        if is_hardware(env):  # which its recipe did not show
            env.close()
            raise ConfigError(_SIMULATORS_ONLY.format("the arm"))
        return env

    @property
    def policy(self) -> Policy | None:
        return self._fetched[1]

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


def play(player: Player, *, seed: int, **options: Any) -> bytes:
    """The job of one episode."""
    (episode,) = play_several(player, 1, seed=seed, **options)
    return episode


def play_several(
    player: Player,
    count: int,
    *,
    seed: int,
    random: bool = False,
    features: bool = False,
    explore: bool = False,
    frames: str | None = None,
    task: Task | None = None,
    max_steps: int | None = None,
) -> list[bytes]:
    """The job of an episode for each env in a batch. With `features`, they carry those of the policy's backbone."""
    policy = None if random else player.policy
    payloads = []
    with set_exploration_type(ExplorationType.RANDOM if explore else None):
        for episode in rollout(player.env, policy, count, seed=seed, max_steps=max_steps, task=task):
            if features and not frames:  # those of JPEG frames are computed from what is stored
                episode = add_features(player.policy, episode)
            payloads.append(wire.encode_episode(episode, frames, data_spec_of(player.env)))
    return payloads


def check_unattended(env: object, teleop: object) -> None:
    """Workers run unwatched, side by side, and play a lost episode again, none of which suits an arm or a person."""
    name = teleop.get("name") if isinstance(teleop, Mapping) else teleop
    if declares_hardware(env):
        raise ConfigError(_SIMULATORS_ONLY.format("the arm"))
    if is_person(name) or not isinstance(name, str | None):
        raise ConfigError(_SIMULATORS_ONLY.format(f"the teleoperator '{name}'"))


def portable(open_env: OpenEnv, policy: Policy | None) -> tuple[OpenEnv, Policy | None]:
    """What a `Player` is made from: copies on the CPU, which need no disk to share and nothing to download.

    The two go together so that a learned reward in the env and the policy still share their frozen backbone.
    """
    check_policy(policy)
    try:
        open_env, policy = copy.deepcopy((open_env, policy))
        parts = open_env, policy.cpu() if isinstance(policy, torch.nn.Module) else policy
        import_extra("ray.cloudpickle", "ray").dumps(parts)  # as Ray will, once it has been started
    except (RuntimeError, TypeError, ValueError, pickle.PicklingError) as error:
        raise ConfigError(f"The env's recipe or the policy cannot be sent to a worker: {error}.") from error
    return parts
