"""`eval_policy`, an episode at a time on Ray workers."""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from lerobot_rl import durable
from lerobot_rl.collect.ray.player import Player
from lerobot_rl.collect.ray.workers import Workers
from lerobot_rl.collect.rollout import episode_seeds
from lerobot_rl.evaluation.protocol import EvalProtocol
from lerobot_rl.evaluation.scores import eval_policy
from lerobot_rl.evaluation.trials import Scores, Trial, failed_unless_judged, summarise
from lerobot_rl.evaluation.videos import video_path
from lerobot_rl.spec.episode import Outcome
from lerobot_rl.spec.metadata import Task


def eval_on_workers(
    workers: Workers,
    num_episodes: int,
    max_steps: int | None,
    *,
    video_dir: Path,
    seed: int,
    max_videos: int | None,
    task: Task | None = None,
    on_trial: Callable[[Trial], None] = lambda trial: None,
    **protocol: Any,
) -> Scores:
    """Videos are encoded where they are filmed, and come back as bytes, so no disk is shared."""
    start, videos = time.perf_counter(), num_episodes if max_videos is None else max_videos
    jobs = (
        functools.partial(_score, seed=episode_seed, max_steps=max_steps, film=number < videos, task=task, **protocol)
        for number, episode_seed in zip(range(num_episodes), episode_seeds(seed), strict=False)
    )
    rows: list[Trial] = []
    for number, (scores, video) in enumerate(tqdm(workers.map(jobs), "Evaluating", num_episodes, False, disable=None)):
        (row,) = scores["episodes"]
        path = video and video_path(video_dir, number)
        if path:
            with durable.atomic_path(path) as draft:
                draft.write_bytes(video)
        rows.append(row | {"episode": number, "video": path and str(path)})
        on_trial(rows[-1])
    if any(row["outcome"] != Outcome.UNJUDGED for row in rows):
        rows = list(map(failed_unless_judged, rows))
    return summarise(rows, time.perf_counter() - start, EvalProtocol(**protocol))


def _score(player: Player, *, max_steps: int | None, film: bool, **options: Any) -> tuple[Scores, bytes | None]:
    with tempfile.TemporaryDirectory() as folder:
        scores = eval_policy(player.env, player.policy, 1, max_steps, film, folder, **options)
        video = scores["episodes"][0]["video"]
        return scores, video and Path(video).read_bytes()
