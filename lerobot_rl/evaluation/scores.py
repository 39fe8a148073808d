"""`eval_policy`: scores, and videos, over a fixed set of episodes."""

import contextlib
import logging
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from tqdm.auto import tqdm

from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.rollout import episode_seeds, late_steps, rollout
from lerobot_rl.durable import PathLike
from lerobot_rl.envs.traits import reports_success, step_limit
from lerobot_rl.episode import REWARD, SUCCESS
from lerobot_rl.errors import RobotError, check_count, check_number
from lerobot_rl.evaluation.intervals import wilson_interval
from lerobot_rl.evaluation.videos import Filming
from lerobot_rl.given import Task
from lerobot_rl.inspection import notebook

log = logging.getLogger(__name__)


class Scores(dict[str, Any]):
    """A dict that Jupyter shows with its videos."""

    has_success = True
    """Whether the env reports success at all. If not, `pc_success` is 0 and means nothing."""

    def _repr_html_(self) -> str:
        return notebook.scores_html(self, self.has_success)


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
) -> Any:
    """Score a policy's deterministic actions, or random ones if it is None, over exactly `num_episodes` episodes.

    Returns a dict of `avg_sum_reward`, `avg_max_reward`, `pc_success` (in percent), its 95% Wilson interval
    `pc_success_ci`, the seconds `eval_s` and `eval_ep_s`, and a row for each of the `episodes`.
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
    episodes = rollout(
        env, policy, num_episodes, seed=seed, max_steps=max_steps, watch=filming, replay=replay, frames=False, task=task
    )
    if max_steps and (limit := step_limit(env)) and limit < max_steps:
        log.warning("max_steps is %d, but the env itself ends its episodes after %d steps.", max_steps, limit)
    rows: list[dict[str, Any]] = []
    with contextlib.ExitStack() as stack:
        stack.callback(filming.cancel)
        stack.enter_context(_deterministic(policy))
        progress = stack.enter_context(tqdm(episodes, "Evaluating", num_episodes, leave=False, disable=None))
        for number, (episode, episode_seed) in enumerate(zip(progress, episode_seeds(seed), strict=False)):
            rewards, video = episode[REWARD].double(), filming.finish(number)
            rows.append(
                {
                    "episode": number,
                    "seed": episode_seed,
                    "steps": len(episode),
                    "sum_reward": rewards.sum().item(),
                    "max_reward": rewards.max().item(),
                    "success": bool(episode[SUCCESS].any()),
                    "video": video and str(video),
                }
            )
            if (late := late_steps(episode)) is not None:
                rows[-1]["late_steps"] = late
    if not rows:
        raise RobotError("The operator stopped before any episode had ended, so there are no scores.")
    result = summarise(rows, time.perf_counter() - start, reports_success(env))
    if filming.first is None:
        return result
    return result, torch.from_numpy(np.stack(filming.first)).permute(0, 3, 1, 2).contiguous()


def summarise(rows: list[dict[str, Any]], seconds: float, has_success: bool) -> Scores:
    """What `eval_policy` returns, from the rows of its episodes."""
    successes = sum(row["success"] for row in rows)
    scores = Scores(
        {
            "avg_sum_reward": statistics.fmean(row["sum_reward"] for row in rows),
            "avg_max_reward": statistics.fmean(row["max_reward"] for row in rows),
            "pc_success": 100 * successes / len(rows),
            "pc_success_ci": wilson_interval(successes, len(rows)),
            "eval_s": seconds,
            "eval_ep_s": seconds / len(rows),
            "episodes": rows,
        }
    )
    scores.has_success = has_success or successes > 0
    return scores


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
