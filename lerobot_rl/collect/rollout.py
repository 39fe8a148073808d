"""`rollout`: whole episodes, in order, from the loop."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from lerobot_rl.collect.loop import LATE, Loop, LoopOptions
from lerobot_rl.collect.observer import Observer, Running, Watcher
from lerobot_rl.collect.policies import Policy
from lerobot_rl.spec.episode import Key, as_key
from lerobot_rl.spec.metadata import Task, as_task
from lerobot_rl.upstream import next_seed


def rollout(
    env: EnvBase,
    policy: Policy | None = None,
    num_episodes: int | None = 1,
    *,
    seed: int | None = None,
    max_steps: int | None = None,
    watch: Callable[[Running], None] | Observer | None = None,
    stop: Callable[[], bool] | None = None,
    keep: Sequence[str | Key] = (),
    replay: ReplayBuffer | None = None,
    frames: bool = True,
    task: Task | None = None,
) -> Iterator[TensorDictBase]:
    """Yield whole episodes, in order; for ever if `num_episodes` is None. Without a policy, actions are random.

    Hardware refuses that, unless its operator drives throughout; `env.rand_action` is the policy that asks for it.

    The env moves only while an episode is awaited; in a batch, an env that ends takes the next episode at once. With a
    `seed`, episode i starts the same way at any batch size, and torch's global random state is left as it was.
    `max_steps` cuts episodes as truncated.
    Once `stop()` is true, so are the episodes under way, and no other begins. Hardware takes no further step.
    `watch` is called after each reset and step, with the numbers of its episodes by position in the env's batch.

    A policy is any function from a step's TensorDict to that with an `action`; `keep` names its other outputs to store.
    The step has `is_init` at an episode's start, and `handed_back` after each step that an operator drove. At both
    moments a policy's `reset()` is called, if it has one. With `observation_history = n`, a policy is given each
    observation as its last n, oldest first, as `view(frame_stack=n)` gives them.

    `task` is a sentence or an id. Each step that the policy is given has it as "task", and so has each episode. By
    default it is the env's own, if that gives one: as `info["task"]` in a reset, or as its `task_description`.

    A single env's steps go to `replay` as they happen, and each episode is durable when it is yielded. An episode holds
    each frame once: its images and those under "next" share their memory. With `frames=False` episodes are yielded
    without their images, so that no length of them fills the memory.

    Before anything moves, an agent's policy or a `replay` whose data spec conflicts with the env's is refused: another
    rate, unit, crop or order of joints. An arm's action is stored as it was sent, after its limits.

    Where an operator intervenes, the stored action is theirs, and `intervention` is set. An episode that they discard
    is run again, and never yielded; their stop key acts as `stop` does. If anything raises in mid-episode, the steps
    so far are yielded as truncated, and the error comes with the request for the next episode.
    """
    if isinstance(keep, str):
        keep = [keep]
    if not isinstance(watch, Observer):
        watch = Watcher(watch) if watch else Observer()
    options = LoopOptions(
        num_episodes=num_episodes,
        seed=seed,
        max_steps=max_steps,
        observer=watch,
        should_stop=stop or bool,
        keep=[as_key(key) for key in keep],
        replay=replay,
        frames=frames,
        task=as_task(task),
    )
    return _steps_of(Loop(env, policy, options))


def _steps_of(loop: Loop) -> Iterator[TensorDictBase]:
    with contextlib.closing(loop.episodes()) as episodes:
        yield from map(operator.attrgetter("steps"), episodes)  # which, unlike a loop, holds none while the next plays


def episode_seeds(seed: int, *, first: int = 0) -> Iterator[int]:
    """The seed of each episode from number `first` on. It is the chain by which TorchRL seeds a batch's members."""
    for number in itertools.count():
        if number >= first:
            yield seed
        seed = next_seed(seed)


def late_steps(episode: TensorDictBase) -> int | None:
    """How many steps of an episode, fresh from `rollout`, missed their beat. None if the env is not paced."""
    late = episode.get(LATE, None)
    return None if late is None else int(late.sum())
