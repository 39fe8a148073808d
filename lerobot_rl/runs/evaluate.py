"""Scoring a policy as a run's options say, and telling the outcome."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from torchrl.envs import EnvBase

from lerobot_rl import durable
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.collect.policies import Policy, check_suits
from lerobot_rl.evaluation.on_workers import eval_on_workers
from lerobot_rl.evaluation.scores import Scores, eval_policy
from lerobot_rl.runs.envs import Envs, as_made, for_scoring, load_reward, rewarded_by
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
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(envs.open(**for_scoring(options.eval), **reward))
        policy = load_policy(checkpoint, env, options.device, options.agent) if checkpoint else None
        workers = start_workers(options, envs, reward, policy, stack)
        folder = stack.enter_context(claim(options, "eval"))
        scoring = in_process(env, policy) if workers is None else functools.partial(eval_on_workers, workers)
        scores = score(scoring, checkpoint, options, folder, folder / "videos")
        print_scores(scores, checkpoint, folder)
        return scores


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
