"""Scoring a policy as a run's options say, and telling the outcome."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from torchrl.envs import EnvBase

from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.collect.policies import Policy, check_suits
from lerobot_rl.console.operator_state import Job
from lerobot_rl.envs.make import declares_hardware
from lerobot_rl.envs.traits import is_hardware
from lerobot_rl.envs.wrappers.intervention import unaided
from lerobot_rl.errors import ConfigError
from lerobot_rl.evaluation.on_workers import eval_on_workers
from lerobot_rl.evaluation.scores import eval_policy
from lerobot_rl.evaluation.trials import Scores
from lerobot_rl.runs.console import name_of_policy, open_console, open_env
from lerobot_rl.runs.envs import Envs, as_made, for_scoring, judged_by, load_reward, rewarded_by
from lerobot_rl.runs.folder import check_new, claim
from lerobot_rl.runs.options import EvalOptions, TrainOptions, as_dict
from lerobot_rl.runs.scorecard import Scorecard, print_scores
from lerobot_rl.runs.sources import check_workers, start_workers
from lerobot_rl.signals import StopRequest
from lerobot_rl.training.checkpoints import AgentOrKind, Checkpoint

Evaluate = Callable[..., Scores]
"""`eval_policy` with its env and its policy."""


def evaluate(options: EvalOptions) -> Scores:
    """Score a checkpoint, or a random policy, into a folder of its own. A signal or a fault loses no trial."""
    check_new(options.output_dir)
    checkpoint = Checkpoint.load(options.checkpoint) if options.checkpoint else None
    options = as_made(options, checkpoint)
    check_workers(options, envs := Envs(options.env))
    _check_has_policy(options, declares_hardware(envs.kind))
    reward = rewarded_by(load_reward(options))
    if not (judge := judged_by(options.teleop, envs)) and options.teleop.name != "none":
        raise ConfigError("In eval, teleop= is a person who judges an arm. A simulator or the emulator judges itself.")
    with contextlib.ExitStack() as stack:
        operator_state = stack.enter_context(open_console(options, "eval", options.teleop.name))
        env = stack.enter_context(open_env(envs, for_scoring(options.eval) | reward | judge, operator_state))
        _check_has_policy(options, is_hardware(env))  # which only the env itself may say
        if judge:
            stack.enter_context(unaided(env))
        policy = load_policy(checkpoint, env, options.device, options.agent) if checkpoint else None
        workers = start_workers(options, envs, reward, policy, stack)
        folder = stack.enter_context(claim(options, "eval"))
        if workers is not None:
            scoring: Evaluate = functools.partial(eval_on_workers, workers)
        else:
            scoring = in_process(env, env.rand_action if policy is None else policy)
        card = new_scorecard(checkpoint, options, folder, env)
        if operator_state:
            operator_state.job = Job(name_of_policy(checkpoint), options.task, 0, options.eval.episodes, card.correct)
            operator_state.cameras.crop_resize = checkpoint.spaces.crop_resize if checkpoint else None
        stack.enter_context(stop := StopRequest())
        try:
            with stop.at_once():
                score(scoring, card, options, folder / "videos")
        finally:
            if operator_state:
                operator_state.finish_corrections()
            if scores := card.save():
                print_scores(scores, checkpoint.path if checkpoint else "random", folder)
        assert scores
        return scores


def _check_has_policy(options: EvalOptions, on_hardware: bool) -> None:
    if on_hardware and not options.checkpoint and options.policy != "random":
        raise ConfigError(
            "Without checkpoint=, this would move an arm at random. Name one or, if you mean that, policy=random."
        )


def load_policy(checkpoint: Checkpoint, env: EnvBase, device: str, agent: AgentOrKind | None) -> Policy:
    if checkpoint.spaces.schema:
        advice = "Use the env it was trained for."
        checkpoint.spaces.check_fits(Spaces.of_env(env), ("the checkpoint", "the env"), advice)
    policy = checkpoint.load_agent(device, agent).policy.eval()
    check_suits(policy, env)
    return policy


def in_process(env: EnvBase, policy: Policy | None) -> Evaluate:
    return functools.partial(eval_policy, env, policy, save_video=True)


def new_scorecard(
    checkpoint: Checkpoint | None, options: EvalOptions | TrainOptions, folder: Path, env: EnvBase
) -> Scorecard:
    origin = {"checkpoint": checkpoint and checkpoint.identity(), "env": as_dict(options.env), "seed": options.seed}
    return Scorecard(folder, origin, options.eval.episodes, on_hardware=is_hardware(env))


def score(scoring: Evaluate, card: Scorecard, options: EvalOptions | TrainOptions, videos: Path) -> None:
    """Evaluate into the card, and write the videos. The caller saves the card, however this ends."""
    wanted = options.eval
    filming = {"video_dir": videos, "max_videos": wanted.videos}
    scores = scoring(
        wanted.episodes, wanted.max_steps, seed=options.seed, task=options.task, on_trial=card.add, **filming
    )
    card.replace(scores["episodes"])
