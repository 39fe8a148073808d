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
    """Yield whole episodes, in order. The env moves only while an episode is awaited.

    A policy is any function from a step's TensorDict to that with an `action`. The step has `is_init` at an episode's
    start, and `handed_back` after each step that an operator drove. At both moments a policy's `reset()` is called, if
    it has one. The step has `real_time` only on hardware. A policy with `observation_history = n` is given each
    observation as its last n, oldest first, as `view(frame_stack=n)` gives them. One with `is_same_in_batches = True`
    takes a batch and draws nothing at random when it is scored, so a run may score it in a batch.

    An episode holds each frame once: its images and those under "next" share their memory, so `clone` it before you
    change them in place. With TorchRL's `native_autoreset=True`, its last observation is NaN, as the env shows none.

    Before anything moves, an agent's policy or a `replay` whose data spec conflicts with the env's is refused: another
    rate, unit, crop or order of joints. An arm's action is stored as it was sent, after its limits.

    Where an operator intervenes, the stored action is theirs, and `intervention` is set. An episode that they discard
    is run again, and never yielded; their stop key acts as `stop` does. If anything raises in mid-episode, the steps
    so far are yielded as truncated, and the error comes with the request for the next episode.

    Args:
        env: One env or a batch. In a batch, an env that ends takes the next episode at once.
        policy: None acts at random. Hardware refuses that, unless its operator drives throughout; `env.rand_action` is
            the policy that asks for it.
        num_episodes: None goes on for ever.
        seed: With one, episode i starts the same way at any batch size, and torch's global random state is left as
            it was.
        max_steps: Cut episodes at this length, as truncated.
        watch: Is called after each reset and step, with the numbers of its episodes by position in the env's batch.
        stop: Once it returns true, the episodes under way are cut and no other begins. Hardware takes no further step.
        keep: The policy's other outputs to store.
        replay: A buffer to write to. A single env's steps go there as they happen. Each episode is durable when it is
            yielded.
        frames: False yields episodes without their images, so that no length of them fills the memory.
        task: A sentence or an id, which each episode and each step that the policy is given has as "task". By default
            it is the env's own: `info["task"]` in a reset, or its `task_description`.

    Example:
        ```python
        env = lr.make_env("so101_lift")
        for episode in lr.rollout(env, lr.make_expert("so101_lift"), num_episodes=2, seed=0):
            print(len(episode), episode["next", "reward"].sum())
        ```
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
