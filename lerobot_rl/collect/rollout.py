"""The one rollout loop. Collection, recording and evaluation all get their episodes from it."""

import itertools
import logging
from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from lerobot_rl.episode import ACTION, DONE, INTERVENTION, SUCCESS, TERMINATED, TRUNCATED, Key
from lerobot_rl.errors import ConfigError, check_count
from lerobot_rl.upstream import next_seed

log = logging.getLogger(__name__)

# What the env's wrappers report after a step. A buffer stores nothing under "info".
_TAKEN_OVER = ("next", "info", "is_intervention")
_EXECUTED = ("next", "info", "teleop_action")
_RERECORD = ("next", "info", "rerecord_episode")
_STOP = ("next", "info", "stop_requested")
_TIMESTAMP = ("info", "pace", "timestamp")
_LATE = ("next", "info", "pace", "late")

Policy = Callable[[TensorDictBase], TensorDictBase]
Watcher = Callable[[dict[int, int]], None]
"""Called after each reset and step with the episodes that it concerned, as {position in the env's batch: number}.

If it has a method `discard`, that is called with the number of an episode that is about to be run again.
"""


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

    Where an operator takes over, the stored action is theirs, and `intervention` is set. An episode that they discard
    is run again, and never yielded; their stop key acts as `stop` does. If anything raises in mid-episode, the steps
    so far are yielded as truncated, and the error comes with the request for the next episode.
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
            first = seed
            while True:
                with torch.random.fork_rng(enabled=first is not None), torch.no_grad():
                    if first is not None:
                        seed = env.set_seed(first)
                        torch.manual_seed(first)
                    finished, error = _run_together(env, policy or env.rand_action, wave, max_steps, watch, stopped)
                # Only a single env has an operator.
                if env.ndim or not (finished and _reported(finished[0], _RERECORD)):
                    break
                finished = []
                getattr(watch, "discard", lambda number: None)(wave[0])
                if error or stopped():
                    break
            yield from _then_raise(finished, error)
            if any(map(operator_stopped, finished)):
                return

    return episodes(seed)


def episode_seeds(seed: int) -> Iterator[int]:
    """The seed of each episode in turn. It is the chain by which TorchRL seeds the members of a batch."""
    while True:
        yield seed
        seed = next_seed(seed)


def operator_stopped(episode: TensorDictBase) -> bool:
    """Whether this episode, fresh from `rollout`, ended with the operator's stop key."""
    return _reported(episode, _STOP)


def late_steps(episode: TensorDictBase) -> int | None:
    """How many steps of an episode, fresh from `rollout`, missed their beat. None if the env is not paced."""
    late = episode.get(_LATE, None)
    return None if late is None else int(late.sum())


def _reported(episode: TensorDictBase, key: Key) -> bool:
    flags = episode.get(key, None)
    return flags is not None and bool(flags.any())


def _then_raise(episodes: list[TensorDictBase], error: BaseException | None) -> Iterator[TensorDictBase]:
    try:
        yield from episodes
    except GeneratorExit:
        if error:  # nobody will ask again, so this is the only word of it
            log.warning("The last episode was cut short by %r.", error)
        raise
    if error:
        raise error


def _run_together(
    env: EnvBase,
    policy: Policy,
    running: dict[int, int],
    max_steps: int | None,
    watch: Watcher | None,
    stopped: Callable[[], bool],
) -> tuple[list[TensorDictBase], BaseException | None]:
    """One episode in each of the `running` members of the env's batch, and the error that cut them short, if any."""
    kept = [*env.observation_keys, *env.action_keys, INTERVENTION, "next"]
    counts_steps = "step_count" in env.observation_keys
    steps: list[tuple[TensorDictBase, dict[int, int]]] = []  # each with the members that took it
    now, error = env.reset(), None
    try:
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
            steps.append((step.select(*kept, strict=False), running))
            if watch:
                watch(running)
            done = step[DONE].reshape(-1).tolist()
            cut = len(steps) == max_steps or stopped()
            running = {member: n for member, n in running.items() if not (done[member] or cut)}
            now = env.step_mdp(step)
    except BaseException as caught:
        if not steps:
            raise
        error = caught
    try:
        return _episodes_of(steps), error
    except KeyboardInterrupt as interrupt:  # a second signal tends to come just after the first has ended the episode
        return _episodes_of(steps), interrupt


def _episodes_of(steps: list[tuple[TensorDictBase, dict[int, int]]]) -> list[TensorDictBase]:
    record = torch.stack([step for step, _ in steps], -1).cpu()
    lengths = {member: sum(member in took for _, took in steps) for member in steps[0][1]}
    return [_finish((record[member] if record.ndim > 1 else record)[:length]) for member, length in lengths.items()]


def _finish(episode: TensorDictBase) -> TensorDictBase:
    episode = episode.exclude("success", ("next", "_step")).apply(torch.clone)
    never = torch.zeros(len(episode), 1, dtype=torch.bool)
    episode.setdefault(TRUNCATED, never.clone())
    episode.setdefault(INTERVENTION, never.clone())
    if _reported(episode, _TAKEN_OVER):
        taken, action = episode[_TAKEN_OVER].reshape(-1).bool(), episode[ACTION]
        action[taken] = episode.get(_EXECUTED, action).reshape(action.shape).to(action.dtype)[taken]
        episode[INTERVENTION] |= taken[:, None]
    if (timestamps := episode.get(_TIMESTAMP, None)) is not None:
        episode["timestamp"] = timestamps.reshape(-1, 1)
    success = episode.get(SUCCESS, episode.get(("next", "is_success"), never))
    episode[SUCCESS] = success.reshape(-1, 1).bool()
    episode[DONE][-1] = True
    episode[TRUNCATED][-1] |= ~episode[TERMINATED][-1]
    return episode
