"""`RemoteSampler`: Ray workers that fill a buffer, for a training loop of your own."""

import copy
import functools
import math
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import xxhash
from torchrl.envs import EnvBase

from lerobot_rl import durable
from lerobot_rl.agents.policy import take_features
from lerobot_rl.collect import wire
from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.ray.options import WorkerOptions
from lerobot_rl.collect.ray.player import check_unattended
from lerobot_rl.collect.ray.source import RaySource
from lerobot_rl.collect.ray.workers import MOMENT, Workers
from lerobot_rl.collect.source import WARM_UP
from lerobot_rl.envs.make import make_env
from lerobot_rl.envs.registry import for_another_process
from lerobot_rl.errors import ConfigError, StorageError, check_count, check_number
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.episode import REWARD, EpisodeOrigin

FORMAT = "lerobot_rl remote sampler"
VERSION = 1

EnvRecipe = str | Mapping[str, Any] | Callable[[], Any]


class RemoteSampler:
    """Plays a policy on Ray workers, and writes the episodes to a buffer.

    Ray and the workers start with the first `sample`, and again with the first after `close` or `load_state_dict`. If
    you have called `ray.init` yourself, that connection is used and left open.

    Args:
        env: An id, a mapping of `id` and the options of `make_env`, or a function that makes an env.
        policy: Any picklable callable, or None for random actions. Each episode has a module's `state_dict` as it was
            when the episode was asked for. Anything else, such as `eval` mode, stays as it was when workers started.
        replay: The buffer.
        min_steps: Enough steps to train on; by default, the buffer's batch size.
        seed: Of the first episode, from which the others follow.
        workers: Each has its own env and its own copy of the policy.
        address: "HOST:PORT" or "auto" joins a cluster. Without it, a Ray is started on loopback.
        cpus: Reserved for each worker. A fraction suits an env that mostly waits.
        gpus: Reserved for each worker. With any, its policy runs on CUDA.
        ahead: How many episodes may be asked for and not yet written; by default two for each worker.
        episode_timeout: The seconds after which a worker counts as hung. Its first episode includes making the env.

    Example:
        ```python
        replay = lr.ExperienceReplay("remote", capacity=10_000, batch_size=256)
        with lr.RemoteSampler("so101_lift", None, replay, workers=2) as sampler:
            print(sampler.get_diagnostics())  # sampler.sample() would start the workers, and wait for 256 steps
        ```
    """

    def __init__(
        self,
        env: EnvRecipe,
        policy: Policy | None,
        replay: ExperienceReplay,
        *,
        min_steps: int | None = None,
        seed: int = 0,
        workers: int = WorkerOptions.workers,
        address: str | None = None,
        cpus: float = WorkerOptions.cpus,
        gpus: float = WorkerOptions.gpus,
        ahead: int | None = None,
        episode_timeout: float = WorkerOptions.episode_timeout,
    ) -> None:
        if not isinstance(replay, ExperienceReplay):
            raise ConfigError(f"RemoteSampler writes to an ExperienceReplay, not to {type(replay).__name__}.")
        self._env, self._policy, self._replay = _checked(env), policy, replay
        self._min_steps = check_count("min_steps", (replay.batch_size or 1) if min_steps is None else min_steps, 0)
        if self._min_steps > replay.capacity:
            raise ConfigError(f"min_steps is {self._min_steps:,}, but the buffer holds at most {replay.capacity:,}.")
        self._options = WorkerOptions(
            workers=workers, address=address, cpus=cpus, gpus=gpus, ahead=ahead, episode_timeout=episode_timeout
        )
        self._state: dict[str, Any] = {
            "seed": check_count("seed", seed, least=0),
            "next_episode": 0,
            "policy_version": WARM_UP,
            "weights_digest": None,
            "best_return": None,
            "last_return": None,
            "episodes": 0,
            "total_steps": 0,
        }
        self._running: tuple[Workers, RaySource, weakref.finalize] | None = None

    def sample(self, timeout: float | None = 0) -> int:
        """Write the episodes that have ended, in the order of their seeds, and ask for as many more.

        Args:
            timeout: If none has ended, the seconds to wait for one, or None for as long as it takes. Whatever the
                timeout, it waits while the buffer has fewer than `min_steps`.

        Returns:
            The number of episodes written.

        Example:
            ```python
            def learn(agent, replay, updates):
                sampler = lr.RemoteSampler("so101_lift", agent.policy, replay)
                for _ in range(updates):
                    sampler.sample()
                    agent.update(replay.sample())
                sampler.close()
            ```
        """
        deadline = time.monotonic() + (math.inf if timeout is None else check_number("timeout", timeout, least=0))
        workers, source, _ = self._running or self._start()
        before, wait = self._state["episodes"], 0.0
        while True:
            workers.tend(wait)
            while source.write_next(self._write):
                pass
            if workers.has_room:
                source.publish(self._policy, self._policy_version())
                workers.tend()
            written, left = self._state["episodes"] - before, deadline - time.monotonic()
            enough = len(self._replay) >= self._min_steps
            if enough and (written or left <= 0):
                return written
            wait = min(left, MOMENT) if enough else MOMENT

    def get_diagnostics(self) -> dict[str, float | None]:
        """`best_return` and `last_return` (None at first), `episodes`, `total_steps`, and `buffer_size` in steps."""
        names = ("best_return", "last_return", "episodes", "total_steps")
        return {name: self._state[name] for name in names} | {"buffer_size": len(self._replay)}

    def state_dict(self) -> dict[str, Any]:
        """The counters and the place in the chain of seeds, as JSON. The policy and the buffer save their own."""
        return {"format": FORMAT, "version": VERSION} | self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the counters and the next seed. Any workers end, and the next `sample` starts new ones.

        Args:
            state: From `state_dict`.

        Example:
            ```python
            replay = lr.ExperienceReplay("remote", capacity=10_000)
            state = lr.RemoteSampler("so101_lift", None, replay).state_dict()
            lr.RemoteSampler("so101_lift", None, replay).load_state_dict(state)
            ```
        """
        durable.check_version(state, FORMAT, VERSION, "The sampler's state")
        if missing := self._state.keys() - state.keys():
            raise StorageError(f"The sampler's state is damaged: it has no {', '.join(sorted(missing))}.")
        self.close()
        self._state = {name: state[name] for name in self._state}

    def close(self) -> None:
        """End the workers, and a Ray that was started for them. Episodes not yet written are played again later."""
        if running := self._running:
            self._running = None
            running[2]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> Any:
        raise ConfigError("A RemoteSampler is not copied or pickled. Save its state_dict().")

    def _start(self) -> tuple[Workers, RaySource, weakref.finalize]:
        state = self._state
        # The buffer may have outlived the last saved state, and its episodes' seeds must not be used again.
        state["next_episode"] = max(state["next_episode"], self._replay.episodes_written)
        recipe = self._env
        if isinstance(recipe, dict):
            recipe = recipe | {"id": for_another_process(recipe["id"])}
        workers = Workers(functools.partial(_open, recipe), self._policy, self._options)
        frames = None if self._replay.has_transforms else self._replay.frames  # an inverse transform needs pixels
        source = RaySource(workers, state["seed"], state["next_episode"], StopRequest(), explore=False, frames=frames)
        self._running = workers, source, weakref.finalize(self, source.close)
        return self._running

    def _policy_version(self) -> int:
        """Counts the changes of the weights, since nothing here sees the updates."""
        if self._policy is not None:
            weights = wire.encode_weights(self._policy) if isinstance(self._policy, torch.nn.Module) else b""
            if (digest := xxhash.xxh3_64_hexdigest(weights)) != self._state["weights_digest"]:
                self._state["weights_digest"] = digest
                self._state["policy_version"] += 1
        return WARM_UP if self._policy is None else self._state["policy_version"]

    def _write(self, payload: wire.EpisodePayload, origin: EpisodeOrigin | None) -> None:
        assert origin
        if payload.data_spec and not self._replay.has_transforms:  # as for `extend`
            self._replay.admit([payload.data_spec], "the env")
        episode = take_features(self._policy, payload.steps)
        payload._replace(steps=episode).write_to(self._replay, origin)
        state, episode_return = self._state, episode[REWARD].sum().item()
        state["best_return"] = (
            episode_return if state["best_return"] is None else max(episode_return, state["best_return"])
        )
        state["last_return"], state["next_episode"] = episode_return, origin[1] + 1
        state["episodes"] += 1
        state["total_steps"] += len(episode)


def _checked(env: EnvRecipe) -> dict[str, Any] | Callable[[], Any]:
    recipe = {"id": env} if isinstance(env, str) else env
    if isinstance(recipe, Mapping) and recipe.get("id"):
        check_unattended(recipe["id"], recipe.get("teleop"))
        return copy.deepcopy(dict(recipe))
    if isinstance(recipe, EnvBase) or not callable(recipe):
        raise ConfigError(
            "Each worker makes its own env, so pass an id, a mapping of 'id' and options, or a function that makes "
            f"one, not {type(env).__name__}."
        )
    check_unattended(recipe, None)
    return recipe


def _open(recipe: dict[str, Any] | Callable[[], Any]) -> EnvBase:
    if isinstance(recipe, dict):
        return make_env(recipe["id"], **{name: value for name, value in recipe.items() if name != "id"})
    env = recipe()
    return env if isinstance(env, EnvBase) else make_env(env)
