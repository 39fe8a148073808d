"""The one rollout loop. Collection, recording and evaluation all get their episodes from it."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from lerobot_rl.collect.episodes import EpisodeBuilder
from lerobot_rl.collect.observer import SOLVED_AT_RESET, STOPPED, Observer, Running, Watcher
from lerobot_rl.collect.policies import Policy, PolicyCaller, check_policy, check_suits, one_core_spared
from lerobot_rl.envs.traits import data_spec_of, is_hardware, tasks_of
from lerobot_rl.envs.wrappers.intervention import OperatorLeft, intervention_wrapper_of, operator_drives
from lerobot_rl.errors import ConfigError, check_count
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import DONE, Key, as_key
from lerobot_rl.spec.metadata import Task, as_task
from lerobot_rl.spec.tag import tag
from lerobot_rl.upstream import next_seed

log = logging.getLogger(__name__)

# What the env's wrappers report after a step. A buffer stores nothing under "info".
_STOP = ("next", "info", "stop_requested")
_STOP_AT_RESET = _STOP[1:]
_CUT_SHORT = ("next", "info", "cut_short")
_LATE = ("next", "info", "pace", "late")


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

    The env is never reset or stepped ahead of what has been asked for. With a `seed`, episode i starts the same way
    at any batch size, and torch's global random state is left as it was. `max_steps` cuts episodes as truncated.
    Once `stop()` is true, so are the episodes under way, and no other begins. Hardware takes no further step.
    `watch` is called after each reset and step, with the numbers of its episodes by position in the env's batch.

    A policy is any function from a step's TensorDict to that with an `action`; `keep` names its other outputs to store.
    The step has `is_init` at an episode's start, and `handed_back` after each step that an operator drove. At both
    moments a policy's `reset()` is called, if it has one. With `observation_history = n`, a policy is given each
    observation as its last n, oldest first, as `view(frame_stack=n)` gives them.

    `task` is a sentence or an id. Each step that the policy is given has it as "task", and so has each episode. By
    default it is the env's own, if that gives one: as `info["task"]` in a reset, or as its `task_description`.

    Steps go to `replay` as they happen, and each episode is durable when it is yielded. With `frames=False` episodes
    are yielded without their images, so that no length of them fills the memory.

    Before anything moves, an agent's policy or a `replay` whose data spec conflicts with the env's is refused: another
    rate, unit, crop or order of joints. An arm's action is stored as it was sent, after its limits.

    Where an operator intervenes, the stored action is theirs, and `intervention` is set. An episode that they discard
    is run again, and never yielded; their stop key acts as `stop` does. If anything raises in mid-episode, the steps
    so far are yielded as truncated, and the error comes with the request for the next episode.
    """
    if not isinstance(env, EnvBase):
        raise ConfigError(f"Expected a TorchRL env, not {type(env).__name__}. make_env wraps a Gymnasium env.")
    check_policy(policy)
    if env.ndim > 1:
        raise ConfigError(f"An env may have one batch dimension, not {list(env.batch_size)}.")
    if num_episodes is not None:
        check_count("num_episodes", num_episodes, least=0)
    if max_steps is not None:
        check_count("max_steps", max_steps)
    if seed is not None and seed < 0:
        raise ConfigError(f"seed must not be negative, not {seed}.")

    if policy is None and is_hardware(env) and not operator_drives(env):
        raise ConfigError(
            "Without a policy, this hardware would move at random. Give it one; if you mean that, env.rand_action."
        )
    check_suits(policy, env)
    data_spec = data_spec_of(env)
    if isinstance(replay, ExperienceReplay):
        replay.admit([data_spec], "the env")

    if isinstance(keep, str):
        keep = [keep]
    if not isinstance(watch, Observer):
        watch = Watcher(watch) if watch else Observer()
    loop = _Loop(
        env=env,
        policy=policy,
        max_steps=max_steps,
        observer=watch,
        should_stop=stop or (lambda: False),
        keep=[as_key(key) for key in keep],
        replay=replay,
        frames=frames,
        task=as_task(task),
        data_spec=data_spec,
        seed=seed,
    )
    return loop.episodes(num_episodes)


def episode_seeds(seed: int) -> Iterator[int]:
    """The seed of each episode in turn. It is the chain by which TorchRL seeds the members of a batch."""
    while True:
        yield seed
        seed = next_seed(seed)


def late_steps(episode: TensorDictBase) -> int | None:
    """How many steps of an episode, fresh from `rollout`, missed their beat. None if the env is not paced."""
    late = episode.get(_LATE, None)
    return None if late is None else int(late.sum())


def _reported(episode: TensorDictBase, key: Key) -> bool:
    flags = episode.get(key, None)
    return flags is not None and bool(flags.any())


@dataclasses.dataclass
class _UnderWay:
    """The episodes between their reset and their ends."""

    running: Running
    current: TensorDictBase  # what the policy is given next
    policy: PolicyCaller
    builder: EpisodeBuilder


@dataclasses.dataclass
class _Loop:
    """It runs one episode in each env of the batch, yields those, and goes on to the next."""

    env: EnvBase
    policy: Policy | None
    max_steps: int | None
    observer: Observer
    should_stop: Callable[[], bool]
    keep: list[Key]
    replay: ReplayBuffer | None
    frames: bool
    task: Task | None
    data_spec: DataSpec
    seed: int | None  # of the next episode
    operator_left: bool = False
    error: BaseException | None = None  # which cut episodes short, and is raised after they are yielded

    def episodes(self, count: int | None) -> Iterator[TensorDictBase]:
        numbers = itertools.count() if count is None else iter(range(count))
        while not (self.operator_left or self.should_stop()):
            running = dict(enumerate(itertools.islice(numbers, self.env.batch_size.numel())))
            if not running:
                return
            episodes = self._run_until_kept(running)
            try:
                yield from episodes
            except GeneratorExit:
                if self.error:  # nobody will ask again, so this is the only word of it
                    log.warning("The last episode was cut short by %r.", self.error)
                raise
            if self.error:
                raise self.error
            del episodes  # before the next ones are run

    def _run_until_kept(self, running: Running) -> list[TensorDictBase]:
        """An episode that the operator discards is run again, from the same seed."""
        seed = self.seed
        kept: dict[int, TensorDictBase] = {}
        while running:
            with self._running_from(seed):
                episodes = self._run_episodes(running)
            discarded = {}
            for member, episode in episodes.items():
                if episode is None:
                    discarded[member] = running[member]
                    self.observer.discard(running[member])
                else:
                    tag(episode, self.data_spec)
                    kept[member] = episode
            if self.error or self.operator_left or self.should_stop():
                break
            running = discarded
        return [kept[member] for member in sorted(kept)]

    @contextlib.contextmanager
    def _running_from(self, seed: int | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(enabled=seed is not None))
            stack.enter_context(torch.no_grad())
            if is_hardware(self.env):
                stack.enter_context(one_core_spared())
            if seed is not None:
                self.seed = self.env.set_seed(seed)
                torch.manual_seed(seed)
            yield

    def _run_episodes(self, running: Running) -> dict[int, TensorDictBase | None]:
        """An episode for each of the `running`, or None if it is discarded. Empty if no step was taken."""
        under_way = self._begin(running)
        if under_way is None:
            self.operator_left = True
            return {}
        builder = under_way.builder
        try:
            self._step_to_the_end(under_way)
        except BaseException as error:
            if not len(builder):
                raise
            self.error = error
        self._mark(under_way.running.values(), STOPPED)

        if not len(builder):
            return {}
        try:
            return builder.finish()
        except KeyboardInterrupt as interrupt:  # a second signal tends to come just after the first ended the episode
            self.error = interrupt
            return builder.finish()

    def _begin(self, running: Running) -> _UnderWay | None:
        """None if the operator leaves instead of starting the episode."""
        interventions = intervention_wrapper_of(self.env)
        if interventions:
            interventions.max_steps = self.max_steps
        try:
            first = self.env.reset()
        except OperatorLeft:
            return None
        if _reported(first, _STOP_AT_RESET):
            return None
        tasks = tasks_of(self.env) if self.task is None else [self.task] * self.env.batch_size.numel()
        policy = PolicyCaller(self.policy, self.env, self.keep, tasks)
        builder = EpisodeBuilder(self.env, self.keep, self.replay, self.frames, tasks)
        builder.begin(first)
        self._mark(_solved(first, running), SOLVED_AT_RESET)
        return _UnderWay(dict(running), first, policy, builder)

    def _step_to_the_end(self, under_way: _UnderWay) -> None:
        """Each episode that reaches an end or `max_steps` is taken out of `running`."""
        env = self.env
        running = under_way.running
        builder = under_way.builder
        on_hardware = is_hardware(env)
        intervened = None
        self.observer.observe(dict(running))
        while running:
            current = under_way.policy(under_way.current, intervened)
            if on_hardware and self.should_stop():  # which may have come during the reset, or the policy's call
                return
            if len(running) < env.batch_size.numel():  # an env whose episode is over is left alone
                current["_step"] = torch.tensor([member in running for member in range(len(current))])
            step = env.step(current)

            is_at_limit = len(builder) + 1 == self.max_steps
            is_cut = is_at_limit or self.should_stop()
            intervened = builder.add(step, list(running), is_cut)
            if _reported(step, _STOP):
                self.operator_left = True
            if _reported(step, _CUT_SHORT):
                self._mark(running.values(), STOPPED)

            stepped = dict(running)
            done = step[DONE].reshape(-1).tolist()
            for member in stepped:
                if done[member] or is_at_limit:
                    del running[member]
            self.observer.observe(stepped)
            if is_cut:
                return
            under_way.current = env.step_mdp(step)

    def _mark(self, numbers: Iterable[int], mark: str) -> None:
        for number in numbers:
            self.observer.mark(number, mark)


def _solved(first: TensorDictBase, running: Running) -> list[int]:
    """The episodes whose env reports success at its reset."""
    success = first.get("success", first.get("is_success", None))
    if success is None:
        return []
    return [number for member, number in running.items() if success.reshape(-1)[member]]
