"""`eval_policy`: scores, and videos, over a fixed set of episodes."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from tqdm.auto import tqdm

from lerobot_rl.agents.contract import TRAINED_ON
from lerobot_rl.collect.loop import Loop, LoopOptions
from lerobot_rl.collect.observer import Observer, Running
from lerobot_rl.collect.policies import Policy, check_can_play
from lerobot_rl.durable import PathLike
from lerobot_rl.envs.traits import is_hardware, recipe_of, reports_success, step_limit
from lerobot_rl.errors import RobotError, check_count, check_number
from lerobot_rl.evaluation.protocol import EvalProtocol
from lerobot_rl.evaluation.trials import Scores, Trial, failed_unless_judged, reason_left_out, summarise, trial_of
from lerobot_rl.evaluation.videos import Filming
from lerobot_rl.spec.metadata import Task, as_task

log = logging.getLogger(__name__)


class NoTrials(RobotError):
    """The operator stopped an evaluation before its first episode."""


class _Trials(Observer):
    """Films the episodes, and keeps what the rollout says of each."""

    def __init__(self, filming: Filming) -> None:
        self._filming = filming
        self.marks: dict[int, set[str]] = collections.defaultdict(set)

    def observe(self, running: Running) -> None:
        self._filming.observe(running)

    def end(self, member: int, number: int) -> None:
        self._filming.end(member, number)

    def mark(self, number: int, mark: str) -> None:
        self.marks[number].add(mark)

    def discard(self, number: int) -> None:
        self._filming.discard(number)
        self.marks.pop(number, None)


def eval_policy(
    env: EnvBase,
    policy: Policy | None,
    num_episodes: int = 10,
    max_steps: int | None = None,
    save_video: bool = False,
    video_dir: PathLike | None = None,
    fps: float | None = None,
    return_first_video: bool = False,
    *,
    seed: int = 0,
    max_videos: int | None = None,
    replay: ReplayBuffer | None = None,
    task: Task | None = None,
    on_trial: Callable[[Trial], None] | None = None,
    success_at: str = "any",
    stochastic: bool = False,
    reference_returns: Sequence[float] | None = None,
) -> Any:
    """Score a policy over exactly `num_episodes` episodes. Episode i has the same start with any number of envs.

    An episode that `max_steps` cuts short counts as a whole one. An operator's stop key ends the evaluation early, with
    the scores so far. An interrupt or an error has them as its `scores`.

    Args:
        env: One env or a batch. A batch rounds the policy's arithmetic differently, which a chaotic env can amplify.
        policy: As for `rollout`. With None, actions are random.
        num_episodes: How many to play.
        max_steps: Cut episodes short of the env's own limit.
        save_video: Film episodes, as `eval_episode_N.mp4`.
        video_dir: Where the videos go. By default `videos`.
        fps: Of the videos. By default they play in real time, and skip steps if the env runs at over 50 Hz.
        return_first_video: Also return the first episode, as a uint8 `[T + 1, 3, H, W]` tensor.
        seed: Of the first episode. Those of the others follow from it.
        max_videos: Film only this many of the first episodes.
        replay: A buffer that stores the episodes.
        task: A sentence or an id that is given to the policy, as by `rollout`.
        on_trial: Is given each episode's row as it ends.
        success_at: With "any", an episode is a success if the env reports one at any step. With "last", it must do so
            at the last step. The two cannot differ where the env ends an episode at its first success, so "last" also
            counts such episodes, as `ended_at_success`. A person's judgement is the outcome under both.
        stochastic: Play the policy as it explores in training, with its samples or its exploration noise. By default
            it takes its deterministic actions. With one env, an episode's noise follows from its own seed. In a
            batch it also depends on the number of envs.
        reference_returns: A random policy's return and an expert's, which `normalized_score` has at 0 and at 100, as
            in D4RL. By default those of the policy's dataset, if `env` is one env of the id that the dataset names.

    Returns:
        A dict of `avg_sum_reward`, `avg_max_reward`, any `normalized_score`, `pc_success` (in percent), its 95% Wilson
        interval `pc_success_ci`, the seconds `eval_s` and `eval_ep_s`, the protocol, and a row for each of the
        `episodes`. The rate is of the `counted` ones. Those `left_out` were stopped, aided by an operator, solved at
        their reset, or unjudged. If none counts, `pc_success` is 0 and the dict's `has_success` is false. With
        `return_first_video`, that dict and the video.

    Example:
        ```python
        env = lr.make_env("Pendulum-v1")
        scores = lr.eval_policy(env, None, num_episodes=2, reference_returns=[-1200, -150])
        print(scores["avg_sum_reward"], scores["normalized_score"])
        ```
    """
    check_count("num_episodes", num_episodes)
    if fps is not None:
        check_number("fps", fps, above=0)
    start = time.perf_counter()
    videos = (num_episodes if max_videos is None else max_videos) if save_video else 0
    filming = Filming(env, Path(video_dir or "videos").expanduser(), videos, fps, keep_first=return_first_video)
    options = LoopOptions(
        num_episodes=num_episodes, seed=seed, max_steps=max_steps, replay=replay, task=as_task(task), outcomes_only=True
    )
    check_can_play(policy, env)
    protocol = EvalProtocol(success_at, stochastic, reference_returns)
    protocol = protocol.or_references_of(getattr(policy, TRAINED_ON, None), (recipe_of(env) or {}).get("id"), max_steps)
    if max_steps and (limit := step_limit(env)) and limit < max_steps:
        log.warning("max_steps is %d, but the env itself ends its episodes after %d steps.", max_steps, limit)
    rows: list[Trial] = []

    def keep(row: Trial) -> None:
        rows.append(row)
        if on_trial:
            on_trial(row)
        progress.update()

    def so_far() -> Scores:
        return summarise(rows, time.perf_counter() - start, protocol)

    with _keeping(rows, so_far), tqdm(None, "Evaluating", num_episodes, leave=False, disable=None) as progress:
        play_trials(env, policy, options, protocol, filming, keep)
    if not rows:
        raise NoTrials("The operator stopped before any episode had ended, so there are no scores.")
    if reports_success(env) and not is_hardware(env):  # some envs say so only once they succeed
        rows = list(map(failed_unless_judged, rows))
    result = so_far()
    if filming.first is None:
        return result
    return result, torch.from_numpy(np.stack(filming.first)).permute(0, 3, 1, 2).contiguous()


def play_trials(
    env: EnvBase,
    policy: Policy | None,
    options: LoopOptions,
    protocol: EvalProtocol,
    filming: Filming,
    keep: Callable[[Trial], None],
) -> None:
    """Run the loop. `keep` is given a row for each episode, as it ends."""
    observer = _Trials(filming)
    episodes = Loop(env, policy, dataclasses.replace(options, observer=observer)).episodes()
    with contextlib.ExitStack() as stack:
        stack.callback(filming.cancel)
        stack.enter_context(_in_eval_mode(policy, protocol.stochastic))
        for number, episode_seed, episode, _ in episodes:
            row: Trial = {"episode": number, "seed": episode_seed, "video": None}
            marks = observer.marks.pop(number, set())
            row |= trial_of(episode, marks, protocol.success_at, env_tells_success=reports_success(env))
            try:
                video = filming.finish(number)
                row["video"] = video and str(video)
            finally:
                keep(row)


@contextlib.contextmanager
def _keeping(rows: list[Trial], so_far: Callable[[], Scores]) -> Iterator[None]:
    """An exception carries the trials so far, and shows their outcomes in its traceback."""
    try:
        yield
    except BaseException as error:
        if rows:
            vars(error)["scores"] = so_far()
            outcomes = ", ".join(reason_left_out(row) or row["outcome"] for row in rows)
            error.add_note(f"This exception's `scores` has the trials so far: {outcomes:.2000}.")
        raise


@contextlib.contextmanager
def _in_eval_mode(policy: Policy | None, stochastic: bool) -> Iterator[None]:
    """Dropout and batch statistics are off even if actions are sampled."""
    modules = list(policy.modules()) if isinstance(policy, torch.nn.Module) else []
    modes = [module.training for module in modules]
    try:
        for module in modules:
            module.training = False
        with set_exploration_type(ExplorationType.RANDOM if stochastic else ExplorationType.DETERMINISTIC):
            yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
