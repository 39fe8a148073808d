"""The one rollout loop. Collection, recording and evaluation all get their episodes from it."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from lerobot_rl.collect.episodes import EpisodeBuilder, cameras_of
from lerobot_rl.collect.observer import SOLVED_AT_RESET, STOPPED, Observer, Running
from lerobot_rl.collect.policies import Policy, PolicyCaller, check_can_play, one_core_spared
from lerobot_rl.collect.steppers import seed_torch, stepper_of
from lerobot_rl.collect.stored_steps import is_set, raised
from lerobot_rl.envs.traits import data_spec_of, is_hardware, stop_velocities
from lerobot_rl.envs.wrappers.intervention import OperatorLeft, intervention_wrapper_of
from lerobot_rl.errors import ConfigError, check_count
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.episode import DONE, INTERVENTION, REWARD, SUCCESS, TERMINATED, TRUNCATED, Key
from lerobot_rl.spec.metadata import Task
from lerobot_rl.spec.tag import tag
from lerobot_rl.upstream import next_seed

log = logging.getLogger(__name__)

# What the env's wrappers report. A buffer stores nothing under "info".
_STOP: Key = ("info", "stop_requested")
_CUT_SHORT: Key = ("info", "cut_short")
LATE: Key = ("next", "info", "pace", "late")
_OUTCOME = frozenset({REWARD, SUCCESS, INTERVENTION, DONE, TERMINATED, TRUNCATED, LATE})


class Start(NamedTuple):
    number: int
    seed: int | None


class Played(NamedTuple):
    number: int
    seed: int | None
    steps: TensorDictBase
    is_stopped: bool  # before its end or `max_steps`


@dataclasses.dataclass(kw_only=True)
class LoopOptions:
    """`rollout` describes those that it shares.

    Attributes:
        outcomes_only: An episode has only its rewards and flags.
        collects: The steps matter, and not whole episodes in order. So a batch is written to `replay` step by step,
            and an env starts again at once even if it cannot be seeded alone.
        total_steps: Over all envs, after which the episodes under way are stopped. Discarded ones do not count.
    """

    num_episodes: int | None = None
    seed: int | None = None
    max_steps: int | None = None
    observer: Observer = dataclasses.field(default_factory=Observer)
    should_stop: Callable[[], bool] = bool
    keep: Sequence[Key] = ()
    replay: ReplayBuffer | None = None
    frames: bool = True
    task: Task | None = None
    outcomes_only: bool = False
    collects: bool = False
    total_steps: int | None = None

    def __post_init__(self) -> None:
        if self.num_episodes is not None:
            check_count("num_episodes", self.num_episodes, least=0)
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)
        if self.seed is not None and self.seed < 0:
            raise ConfigError(f"seed must not be negative, not {self.seed}.")


class Loop:
    """Plays episodes in a batch of envs, and gives each idle env the next one.

    It plays in rounds instead, each of which waits for its longest episode, where one env cannot start alone: if the
    policy has one `reset` for all, or if the env cannot give that episode its seed or cut the one before.

    Attributes:
        error: What cut the episodes short. It is for the caller to raise, once it has taken them.
        operator_left: Whether the env has reported their stop key, after which no episode begins.
    """

    def __init__(self, env: EnvBase, policy: Policy | None, options: LoopOptions) -> None:
        check_can_play(policy, env)
        self._env = env
        self._options = options
        self._observer = options.observer
        self._data_spec = data_spec_of(env)
        self._on_hardware = is_hardware(env)
        self._stepper = stepper_of(env)
        self._policy = PolicyCaller(policy, env, options.keep)

        replay = options.replay
        stream_to = None
        if isinstance(replay, ExperienceReplay):
            replay.admit([self._data_spec], "the env")
            if options.collects or not env.ndim:
                stream_to = replay
        self._writes_whole = replay is not None and stream_to is None
        self._frame_keys = [side + key for key in cameras_of(env) for side in ((), ("next",))]
        self._builder = EpisodeBuilder(env, self._holds, stream_to)

        self._next = Start(0, options.seed)
        self._again: list[Start] = []  # those that the operator discarded
        self._running: Running = {}
        self._seeds: dict[int, int | None] = {}  # by env
        self._at_end: set[int] = set()  # the envs whose episode is over, and not yet in `_played`
        self._played: dict[int, Played] = {}
        self._steps_left = math.inf if options.total_steps is None else options.total_steps
        self._noise_seed = 0  # of torch's draws when episodes under way go on
        self.operator_left = False
        self.error: BaseException | None = None

    @property
    def is_over(self) -> bool:
        return not (self._running or self._may_start())

    @property
    def is_mid_episode(self) -> bool:
        return bool(self._running)

    @property
    def episodes_begun(self) -> int:
        return self._next.number

    @property
    def oldest_under_way(self) -> int | None:
        """An episode's number."""
        return min(self._running.values(), default=None)

    def episodes(self) -> Generator[Played, None, None]:
        """In the order of their numbers. Nothing moves but while the next one is awaited."""
        waiting: dict[int, Played] = {}
        try:
            while not self.is_over:
                waiting |= self.play()
                open_numbers = [*self._running.values(), *(start.number for start in self._again)]
                first_open = min(open_numbers, default=math.inf)
                for number in sorted(number for number in waiting if number < first_open):
                    yield self._hand_over(waiting.pop(number))
            for number in sorted(waiting):
                yield self._hand_over(waiting.pop(number))
        except GeneratorExit:
            if self.error:  # nobody will ask again, so this is the only word of it
                log.warning("The last episode was cut short by %r.", self.error)
            raise
        if self.error:
            raise self.error

    def play(self, *, one_step: bool = False) -> dict[int, Played]:
        """Until some episode ends, or for one step of the batch. Returns those that ended, by number."""
        with self._playing():
            try:
                self._step()
                while not (one_step or self._played or self.is_over):
                    self._step()
            except BaseException as error:
                self.error = error
                try:
                    self.stop_episodes()
                except KeyboardInterrupt as interrupt:  # a second signal tends to come just after the first
                    self.error = interrupt
                    self.stop_episodes()
        played = self._played
        self._played = {}
        return played

    def stop_episodes(self) -> None:
        """End those under way, as truncated."""
        if self._running:
            self._builder.cut_stream()
        for member in list(self._running):
            self._finish(member)

    def change_policy(self, policy: Policy | None) -> None:
        """The episodes under way are stopped, since a policy with a memory must see its own from their start."""
        check_can_play(policy, self._env)
        self.stop_episodes()
        self._policy = PolicyCaller(policy, self._env, self._options.keep)

    @contextlib.contextmanager
    def _playing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(enabled=self._options.seed is not None))
            stack.enter_context(torch.no_grad())
            if self._on_hardware:
                stack.enter_context(one_core_spared())
            if self._options.seed is not None and self._running:
                self._noise_seed = next_seed(self._noise_seed + 2**32)  # apart from the chain of episodes' seeds
                seed_torch(self._noise_seed)
            yield

    def _step(self) -> None:
        stepper = self._stepper
        builder = self._builder
        options = self._options
        if len(self._running) < stepper.size:
            self._start_idle_envs()
        if not self._running:
            return

        now = stepper.now
        acted, outputs = self._policy(stepper, builder.lengths, builder.tasks)
        if self._on_hardware and options.should_stop():  # which may have come during the reset, or the policy's call
            self.stop_episodes()
            return
        members = sorted(self._running)
        if len(members) > self._steps_left:
            members = members[: int(self._steps_left)]
        later = stepper.step(acted, outputs, members)
        self._steps_left -= len(members)

        at_limit = self._at_limit()
        must_stop = options.should_stop() or not self._steps_left
        done = builder.add(now, outputs, later, members, np.ones(stepper.size, bool) if must_stop else at_limit)
        self._policy.hand_back(raised(later, "is_intervention"))
        self.operator_left |= is_set(later, _STOP)
        ended = []
        if np.count_nonzero(done):
            ended = [member for member in members if done[member]]
            is_whole = later["done",].reshape(-1)
            if at_limit is not None:
                is_whole = is_whole | at_limit
            if not is_set(later, _CUT_SHORT):
                self._at_end.update(member for member in ended if is_whole[member])

        self._observer.observe({member: self._running[member] for member in members})
        for member in ended:
            if member not in builder.discarded:
                self._observer.end(member, self._running[member])
            self._finish(member)
        if must_stop:
            self.stop_episodes()

    def _at_limit(self) -> np.ndarray | None:
        """The envs whose next step is the last that `max_steps` allows, if there are any."""
        limit = self._options.max_steps
        if limit is None or self._builder.longest() < limit - 1:
            return None
        return self._builder.lengths() == limit - 1

    def _start_idle_envs(self) -> None:
        stepper = self._stepper
        whole = not self._running
        if not (self._may_start() and (whole or self._starts_alone())):
            return
        busy = () if whole else {*self._running, *stepper.cannot_start}
        idle = [member for member in range(stepper.size) if member not in busy]
        starts = dict(zip(idle, self._take_starts(len(idle)), strict=False))
        if not starts:
            return
        seeds = [start.seed for start in starts.values()]
        if whole and seeds[0] is not None:  # so a single env's episode follows from its own seed alone
            self._noise_seed = seeds[0]
            seed_torch(seeds[0])
        interventions = intervention_wrapper_of(self._env)
        if interventions:
            interventions.max_steps = self._options.max_steps
        try:
            stepper.reset(list(starts), seeds, whole=whole)
        except OperatorLeft:
            self.operator_left = True
            return
        if is_set(stepper.now, _STOP):
            self.operator_left = True
            return

        task = self._options.task
        self._builder.begin(list(starts), stepper.now, stepper.tasks if task is None else [task] * stepper.size)
        self._policy.begin(range(stepper.size) if whole else list(starts))
        started = {member: start.number for member, start in starts.items()}
        self._seeds |= zip(starts, seeds, strict=True)
        self._running |= started
        success = stepper.now.get(("success",), stepper.now.get(("is_success",)))
        for member, number in started.items():
            if success is not None and success[member].all():
                self._observer.mark(number, SOLVED_AT_RESET)
        self._observer.observe(started)

    def _may_start(self) -> bool:
        options = self._options
        if self.error or self.operator_left or not self._steps_left or options.should_stop():
            return False
        return bool(self._again) or self._next.number != options.num_episodes

    def _starts_alone(self) -> bool:
        options = self._options
        if self._policy.has_reset:
            return False
        return self._stepper.resets_one or options.collects or (options.seed is None and options.max_steps is None)

    def _take_starts(self, count: int) -> list[Start]:
        """Discarded episodes come first, with the seeds that they had."""
        if self._again and not (self._running or self._stepper.resets_one):  # TorchRL seeds a batch in a chain
            count = 1
        starts = self._again[:count]
        del self._again[:count]
        while len(starts) < count and self._next.number != self._options.num_episodes:
            number, seed = self._next
            starts.append(self._next)
            self._next = Start(number + 1, None if seed is None else next_seed(seed))
        return starts

    def _finish(self, member: int) -> None:
        """An interrupt anywhere in here is made good by a second call."""
        if self._on_hardware:
            stop_velocities(self._env)
        number = self._running[member]
        seed = self._seeds[member]
        is_stopped = member not in self._at_end
        if member in self._builder.discarded:
            self._observer.discard(number)
            self._again.append(Start(number, seed))
            self._steps_left += self._builder.length(member)
        elif self._builder.length(member):
            if is_stopped:
                self._observer.mark(number, STOPPED)
            self._played[number] = Played(number, seed, self._builder.take(member), is_stopped)
        del self._running[member]
        self._at_end.discard(member)
        self._builder.forget(member)

    def _holds(self, key: Key) -> bool:
        if self._writes_whole:
            return True
        if self._options.outcomes_only:
            return key in _OUTCOME
        return self._options.frames or key not in self._frame_keys

    def _hand_over(self, played: Played) -> Played:
        options = self._options
        steps = played.steps
        if self._writes_whole and options.replay is not None:
            options.replay.extend(steps)
            if not options.frames:
                steps = steps.exclude(*self._frame_keys)
        if not options.outcomes_only:
            tag(steps, self._data_spec)
        return played._replace(steps=steps)
