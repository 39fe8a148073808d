"""`eval_policy`: scores, and videos, over a fixed set of episodes."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from tqdm.auto import tqdm

from lerobot_rl.collect.loop import Loop, LoopOptions
from lerobot_rl.collect.observer import Observer, Running
from lerobot_rl.collect.policies import Policy, check_can_play
from lerobot_rl.durable import PathLike
from lerobot_rl.envs.traits import is_hardware, reports_success, step_limit
from lerobot_rl.errors import RobotError, check_count, check_number
from lerobot_rl.evaluation.trials import Trial, failed_unless_judged, reason_left_out, summarise, trial_of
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
) -> Any:
    """Score a policy's deterministic actions, or random ones if it is None, over exactly `num_episodes` episodes.

    Returns a dict of `avg_sum_reward`, `avg_max_reward`, `pc_success` (in percent), its 95% Wilson interval
    `pc_success_ci`, the seconds `eval_s` and `eval_ep_s`, and a row for each of the `episodes`.
    The rate is of the `counted` ones; those `left_out` were stopped, aided, solved at their reset, or unjudged.
    `on_trial` is given each row as its episode ends, and an interrupt or an error has the `scores` so far.
    With `return_first_video`, it returns that and the first episode as a uint8 `[T + 1, 3, H, W]` tensor.
    Videos go to `video_dir/eval_episode_N.mp4`, for the first `max_videos` episodes. Steps go to `replay`.
    `task` is given to the policy, as by `rollout`.
    An operator's stop key ends it early, with the scores so far.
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
    if max_steps and (limit := step_limit(env)) and limit < max_steps:
        log.warning("max_steps is %d, but the env itself ends its episodes after %d steps.", max_steps, limit)
    rows: list[Trial] = []

    def keep(row: Trial) -> None:
        rows.append(row)
        if on_trial:
            on_trial(row)
        progress.update()

    with _keeping(rows, start), tqdm(None, "Evaluating", num_episodes, leave=False, disable=None) as progress:
        play_trials(env, policy, options, filming, keep)
    if not rows:
        raise NoTrials("The operator stopped before any episode had ended, so there are no scores.")
    if reports_success(env) and not is_hardware(env):  # some envs say so only once they succeed
        rows = list(map(failed_unless_judged, rows))
    result = summarise(rows, time.perf_counter() - start)
    if filming.first is None:
        return result
    return result, torch.from_numpy(np.stack(filming.first)).permute(0, 3, 1, 2).contiguous()


def play_trials(
    env: EnvBase, policy: Policy | None, options: LoopOptions, filming: Filming, keep: Callable[[Trial], None]
) -> None:
    """Run the loop with the policy's deterministic actions. `keep` is given a row for each episode, as it ends."""
    observer = _Trials(filming)
    episodes = Loop(env, policy, dataclasses.replace(options, observer=observer)).episodes()
    with contextlib.ExitStack() as stack:
        stack.callback(filming.cancel)
        stack.enter_context(_deterministic(policy))
        for number, episode_seed, episode, _ in episodes:
            row: Trial = {"episode": number, "seed": episode_seed, "video": None}
            row |= trial_of(episode, observer.marks.pop(number, set()), env_tells_success=reports_success(env))
            try:
                video = filming.finish(number)
                row["video"] = video and str(video)
            finally:
                keep(row)


@contextlib.contextmanager
def _keeping(rows: list[Trial], start: float) -> Iterator[None]:
    """An exception carries the trials so far, and shows their outcomes in its traceback."""
    try:
        yield
    except BaseException as error:
        if rows:
            vars(error)["scores"] = summarise(rows, time.perf_counter() - start)
            outcomes = ", ".join(reason_left_out(row) or row["outcome"] for row in rows)
            error.add_note(f"This exception's `scores` has the trials so far: {outcomes:.2000}.")
        raise


@contextlib.contextmanager
def _deterministic(policy: Policy | None) -> Iterator[None]:
    modules = list(policy.modules()) if isinstance(policy, torch.nn.Module) else []
    modes = [module.training for module in modules]
    try:
        for module in modules:
            module.training = False
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
