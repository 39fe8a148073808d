"""Scoring a policy as a run's options say, and telling the outcome."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from lerobot_rl import durable
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.collect.policies import Policy, check_suits
from lerobot_rl.console.board import Board, Job
from lerobot_rl.envs.wrappers.takeover import unaided
from lerobot_rl.errors import ConfigError
from lerobot_rl.evaluation.on_workers import eval_on_workers
from lerobot_rl.evaluation.scores import Scores, eval_policy, summarise
from lerobot_rl.runs.console import name_of_policy, open_console, open_env
from lerobot_rl.runs.envs import Envs, as_made, for_scoring, judged_by, load_reward, rewarded_by
from lerobot_rl.runs.folder import check_new, claim
from lerobot_rl.runs.options import EvalOptions, TrainOptions, as_dict
from lerobot_rl.runs.sources import check_workers, start_workers
from lerobot_rl.training.checkpoints import AgentOrKind, Checkpoint

Evaluate = Callable[..., Scores]
"""`eval_policy` with its env and its policy."""


def evaluate(options: EvalOptions) -> Scores:
    """Score a checkpoint, or a random policy, into a folder of its own."""
    check_new(options.output_dir)
    checkpoint = Checkpoint.load(options.checkpoint) if options.checkpoint else None
    options = as_made(options, checkpoint)
    check_workers(options, envs := Envs(options.env))
    reward = rewarded_by(load_reward(options))
    if not (judge := judged_by(options.teleop, envs)) and options.teleop.name != "none":
        raise ConfigError("In eval, teleop= is a person who judges an arm. A simulator or the emulator judges itself.")
    with contextlib.ExitStack() as stack:
        board = stack.enter_context(open_console(options, "eval", options.teleop.name))
        env = stack.enter_context(open_env(envs, for_scoring(options.eval) | reward | judge, board))
        if judge:
            stack.enter_context(unaided(env))
        policy = load_policy(checkpoint, env, options.device, options.agent) if checkpoint else None
        workers = start_workers(options, envs, reward, policy, stack)
        folder = stack.enter_context(claim(options, "eval"))
        scoring = in_process(env, policy) if workers is None else functools.partial(eval_on_workers, workers)
        if board:
            corrections: dict[int, bool] = {}
            board.job = Job(name_of_policy(checkpoint), options.task, 0, options.eval.episodes, corrections.__setitem__)
            board.cameras.framing = checkpoint.spaces.framing if checkpoint else None
            scoring = functools.partial(_corrected, scoring, board, corrections)
        scores = score(scoring, checkpoint, options, folder, folder / "videos")
        print_scores(scores, checkpoint, folder)
        return scores


def _corrected(
    scoring: Evaluate, board: Board, corrections: dict[int, bool], *arguments: Any, **options: Any
) -> Scores:
    """With the successes that the operator has corrected. A return follows if it was only the verdict's 0 or 1."""
    scores = scoring(*arguments, **options)
    board.finish_corrections()
    for row in scores["episodes"]:
        if (success := corrections.get(row["episode"], row["success"])) != row["success"]:
            if row["sum_reward"] == row["max_reward"] == float(row["success"]):
                row["sum_reward"] = row["max_reward"] = float(success)
            row["success"] = success
    return summarise(scores["episodes"], scores["eval_s"], has_success=True)


def load_policy(checkpoint: Checkpoint, env: EnvBase, device: str, agent: AgentOrKind | None) -> Policy:
    if checkpoint.spaces.schema:
        advice = "Use the env it was trained for."
        checkpoint.spaces.check_fits(Spaces.of_env(env), ("the checkpoint", "the env"), advice)
    policy = checkpoint.load_agent(device, agent).policy.eval()
    check_suits(policy, env)
    return policy


def in_process(env: EnvBase, policy: Policy | None) -> Evaluate:
    return functools.partial(eval_policy, env, policy, save_video=True)


def score(
    scoring: Evaluate, checkpoint: Checkpoint | None, options: EvalOptions | TrainOptions, folder: Path, videos: Path
) -> Scores:
    """Evaluate, and write `eval.json` and the videos."""
    wanted = options.eval
    filming = {"video_dir": videos, "max_videos": wanted.videos}
    scores = scoring(wanted.episodes, wanted.max_steps, seed=options.seed, task=options.task, **filming)
    origin = {"checkpoint": checkpoint and checkpoint.identity(), "env": as_dict(options.env), "seed": options.seed}
    durable.write_json(folder / "eval.json", origin | {"has_success": scores.has_success} | scores)
    return scores


def print_scores(scores: Scores, checkpoint: Checkpoint | None, folder: Path) -> None:
    episodes, (low, high) = scores["episodes"], scores["pc_success_ci"]
    print(f"Policy:  {checkpoint.path if checkpoint else 'random'}")
    if scores.has_success:
        print(f"Success: {scores['pc_success']:.0f}% of {len(episodes)} episodes (95% interval {low:.0f}-{high:.0f}%)")
    else:
        print("Success: not reported by this env")
    print(f"Return:  {scores['avg_sum_reward']:.2f} on average")
    print(f"Scores:  {folder / 'eval.json'}")
    if episodes[0]["video"]:
        print(f"Videos:  {folder / 'videos'}")
