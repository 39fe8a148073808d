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

from lerobot_rl.collect.cores import one_core_spared
from lerobot_rl.collect.episodes import EpisodeBuilder
from lerobot_rl.collect.policies import Policy, PolicyCaller, check_policy, check_suits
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

Watcher = Callable[[dict[int, int]], None]
"""Called after each reset and step with the episodes that it concerned, as {position in the env's batch: number}.

If it has a method `discard`, that is called with the number of an episode that is about to be run again. A method
`mark` is called with an episode's number and `SOLVED_AT_RESET` or `STOPPED`, before that episode is yielded.
"""

SOLVED_AT_RESET = "solved_at_reset"  # the env reported success before the first step
STOPPED = "stopped"  # by a key, a signal or an error, before it had an outcome


def rollout(
    env: EnvBase,
    policy: Policy | None = None,
    num_episodes: int | None = 1,
    *,
    seed: int | None = None,
    max_steps: int | None = None,
    watch: Watcher | None = None,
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

    A policy is any function from a step's TensorDict to that with an `action`; `keep` names its other outputs to store.
    The step has `is_init` at an episode's start, and `handed_back` after each step that an operator drove. At both
    moments a policy's `reset()` is called, if it has one. With `observation_history = n`, a policy is given each
    observation as its last n, oldest first, as `view(frame_stack=n)` gives them.

    `task` is a sentence or an id. Each step that the policy is given has it as "task", and so has each episode. By
    default it is the env's own, if that gives one: as `info["task"]` in a reset, or as its `task_description`.

    Steps go to `replay` as they happen, and each episode is durable when it is yielded. With `frames=False` episodes
    are yielded without their images, so that no length of them fills the memory.

    Before anything moves, an agent's policy or a `replay` that means something else than the env is refused: another
    rate, unit, crop or order of joints. An arm's action is stored as it was sent, after its limits.

    Where an operator takes over, the stored action is theirs, and `intervention` is set. An episode that they discard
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

    outputs = [as_key(key) for key in ([keep] if isinstance(keep, str) else keep)]
    loop = _Loop(
        env, policy, max_steps, watch, stop or (lambda: False), outputs, replay, frames, as_task(task), data_spec
    )
    return loop.episodes(num_episodes, seed)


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


def _then_raise(episodes: list[TensorDictBase], error: BaseException | None) -> Iterator[TensorDictBase]:
    try:
        yield from episodes
    except GeneratorExit:
        if error:  # nobody will ask again, so this is the only word of it
            log.warning("The last episode was cut short by %r.", error)
        raise
    if error:
        raise error


@dataclasses.dataclass
class _Loop:
    env: EnvBase
    policy: Policy | None
    max_steps: int | None
    watch: Watcher | None
    stopped: Callable[[], bool]
    keep: list[Key]
    replay: ReplayBuffer | None
    frames: bool
    task: Task | None
    data_spec: DataSpec
    operator_left: bool = False

    def episodes(self, count: int | None, seed: int | None) -> Iterator[TensorDictBase]:
        """A wave is one episode in each member of the env's batch, as {member: the episode's number}."""
        numbers = itertools.count() if count is None else iter(range(count))
        share_cores = one_core_spared if is_hardware(self.env) else contextlib.nullcontext
        while not self.stopped() and (wave := dict(enumerate(itertools.islice(numbers, self.env.batch_size.numel())))):
            finished: dict[int, TensorDictBase] = {}
            first_seed, error = seed, None
            while wave:
                with torch.random.fork_rng(enabled=first_seed is not None), torch.no_grad(), share_cores():
                    if first_seed is not None:
                        seed = self.env.set_seed(first_seed)
                        torch.manual_seed(first_seed)
                    played, error = self._play(wave)
                wave = {member: wave[member] for member, episode in played.items() if episode is None}
                finished |= {member: episode for member, episode in played.items() if episode is not None}
                for number in wave.values():
                    getattr(self.watch, "discard", lambda number: None)(number)
                if error or self.operator_left or self.stopped():
                    break
            for episode in finished.values():
                tag(episode, self.data_spec)
            yield from _then_raise([finished[member] for member in sorted(finished)], error)
            if self.operator_left:
                return

    def _mark(self, numbers: Iterable[int], mark: str) -> None:
        for number in numbers:
            getattr(self.watch, "mark", lambda number, mark: None)(number, mark)

    def _play(self, running: dict[int, int]) -> tuple[dict[int, TensorDictBase | None], BaseException | None]:
        """An episode for each `running` member, or None if it is discarded; and any error that cut them short."""
        env, watch = self.env, self.watch
        if takeover := intervention_wrapper_of(env):
            takeover.max_steps = self.max_steps
        now = taken_over = error = None
        with contextlib.suppress(OperatorLeft):
            now = env.reset()
        if now is None or _reported(now, _STOP_AT_RESET):
            self.operator_left = True
            return {}, None
        tasks = tasks_of(env) if self.task is None else [self.task] * env.batch_size.numel()
        policy = PolicyCaller(self.policy, env, self.keep, tasks)
        builder = EpisodeBuilder(env, self.keep, self.replay, self.frames, tasks)
        moves_things = is_hardware(env)
        builder.begin(now)
        solved = now.get("success", now.get("is_success", None))
        if solved is not None:
            self._mark([n for member, n in running.items() if solved.reshape(-1)[member]], SOLVED_AT_RESET)
        try:
            if watch:
                watch(running)
            while running:
                now = policy(now, taken_over)
                if moves_things and self.stopped():  # which may have come during the reset, or the policy's call
                    break
                if len(running) < env.batch_size.numel():  # an env whose episode is over is left alone
                    now["_step"] = torch.tensor([member in running for member in range(len(now))])
                step = env.step(now)
                is_at_limit = len(builder) + 1 == self.max_steps
                is_cut = is_at_limit or self.stopped()
                taken_over = builder.add(step, list(running), is_cut)
                self.operator_left |= _reported(step, _STOP)
                if _reported(step, _CUT_SHORT):
                    self._mark(running.values(), STOPPED)
                done = step[DONE].reshape(-1).tolist()
                stepped = running
                running = {member: n for member, n in stepped.items() if not (done[member] or is_at_limit)}
                if watch:
                    watch(stepped)
                if is_cut:
                    break
                now = env.step_mdp(step)
        except BaseException as caught:
            if not len(builder):
                raise
            error = caught
        self._mark(running.values(), STOPPED)
        if not len(builder):
            return {}, None
        try:
            return builder.finish(), error
        except KeyboardInterrupt as interrupt:  # a second signal tends to come just after the first ended the episode
            return builder.finish(), interrupt
