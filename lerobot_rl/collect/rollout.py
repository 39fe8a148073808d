"""The one rollout loop. Collection, recording and evaluation all get their episodes from it."""

import itertools
from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from lerobot_rl.episode import DONE, INTERVENTION, SUCCESS, TERMINATED, TRUNCATED
from lerobot_rl.errors import ConfigError, check_count
from lerobot_rl.upstream import next_seed

Policy = Callable[[TensorDictBase], TensorDictBase]
Watcher = Callable[[dict[int, int]], None]
"""Called after each reset and step with the episodes that it concerned, as {position in the env's batch: number}."""


def rollout(
    env: EnvBase,
    policy: Policy | None = None,
    num_episodes: int | None = 1,
    *,
    seed: int | None = None,
    max_steps: int | None = None,
    watch: Watcher | None = None,
    stop: Callable[[], bool] | None = None,
) -> Iterator[TensorDictBase]:
    """Yield whole episodes, in order; for ever if `num_episodes` is None. Without a policy, actions are random.

    The env is never reset or stepped ahead of what has been asked for. With a `seed`, episode i starts the same way
    at any batch size, and torch's global random state is left as it was. `max_steps` cuts episodes as truncated.
    Once `stop()` is true, so are the episodes under way, and no other begins.
    """
    if not isinstance(env, EnvBase):
        raise ConfigError(f"Expected a TorchRL env, not {type(env).__name__}. make_env wraps a Gymnasium env.")
    if policy is not None and not callable(policy):
        raise ConfigError(f"A policy must be callable, unlike {type(policy).__name__}. An agent's is agent.policy.")
    if env.ndim > 1:
        raise ConfigError(f"An env may have one batch dimension, not {list(env.batch_size)}.")
    for name, value in (("num_episodes", num_episodes), ("max_steps", max_steps)):
        if value is not None and (name, value) != ("num_episodes", 0):
            check_count(name, value)
    if seed is not None and seed < 0:
        raise ConfigError(f"seed must not be negative, not {seed}.")

    stopped = stop or (lambda: False)

    def episodes(seed: int | None) -> Iterator[TensorDictBase]:
        numbers = itertools.count() if num_episodes is None else iter(range(num_episodes))
        while not stopped() and (wave := dict(enumerate(itertools.islice(numbers, env.batch_size.numel())))):
            with torch.random.fork_rng(enabled=seed is not None), torch.no_grad():
                if seed is not None:
                    first, seed = seed, env.set_seed(seed)
                    torch.manual_seed(first)
                finished = _run_together(env, policy or env.rand_action, wave, max_steps, watch, stopped)
            yield from finished

    return episodes(seed)


def episode_seeds(seed: int) -> Iterator[int]:
    """The seed of each episode in turn. It is the chain by which TorchRL seeds the members of a batch."""
    while True:
        yield seed
        seed = next_seed(seed)


def _run_together(
    env: EnvBase,
    policy: Policy,
    running: dict[int, int],
    max_steps: int | None,
    watch: Watcher | None,
    stopped: Callable[[], bool],
) -> list[TensorDictBase]:
    """One episode in each of the `running` members of the env's batch."""
    lengths = dict.fromkeys(running, 0)
    kept = [*env.observation_keys, *env.action_keys, INTERVENTION, "next"]
    counts_steps = "step_count" in env.observation_keys
    steps: list[TensorDictBase] = []
    now = env.reset()
    if watch:
        watch(running)
    while running:
        if not counts_steps:
            now["step_count"] = torch.full((*env.batch_size, 1), len(steps))
        now = policy(now)
        if not isinstance(now, TensorDictBase) or any(now.get(key, None) is None for key in env.action_keys):
            raise ConfigError(f"A policy must return its step's TensorDict, with {env.action_keys} set in it.")
        if len(running) < env.batch_size.numel():  # an env whose episode is over is left alone
            now["_step"] = torch.tensor([member in running for member in range(len(now))])
        step = env.step(now)
        steps.append(step.select(*kept, strict=False))
        if watch:
            watch(running)
        lengths |= dict.fromkeys(running, len(steps))
        done = step[DONE].reshape(-1).tolist()
        cut = len(steps) == max_steps or stopped()
        running = {member: n for member, n in running.items() if not (done[member] or cut)}
        now = env.step_mdp(step)
    record = torch.stack(steps, -1).cpu()
    return [_finish((record[member] if env.ndim else record)[:length]) for member, length in lengths.items()]


def _finish(episode: TensorDictBase) -> TensorDictBase:
    episode = episode.exclude("success", ("next", "_step")).apply(torch.clone)
    never = torch.zeros(len(episode), 1, dtype=torch.bool)
    episode.setdefault(TRUNCATED, never.clone())
    episode.setdefault(INTERVENTION, never.clone())
    success = episode.get(SUCCESS, episode.get(("next", "is_success"), never))
    episode[SUCCESS] = success.reshape(-1, 1).bool()
    episode[DONE][-1] = True
    episode[TRUNCATED][-1] |= ~episode[TERMINATED][-1]
    return episode
