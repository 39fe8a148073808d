"""Scoring a policy as a run's options say, and telling the outcome."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase
from tqdm.auto import tqdm

from lerobot_rl.agents.base import Agent
from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.source import EpisodeSource
from lerobot_rl.config.options import as_dict
from lerobot_rl.console.operator_state import Job
from lerobot_rl.envs.make import declares_hardware
from lerobot_rl.envs.traits import is_hardware
from lerobot_rl.envs.wrappers.intervention import operator_has_left, unaided
from lerobot_rl.errors import ConfigError
from lerobot_rl.evaluation.on_workers import eval_on_workers
from lerobot_rl.evaluation.scores import NoTrials, eval_policy
from lerobot_rl.evaluation.trials import Scores
from lerobot_rl.runs.agents import for_playing
from lerobot_rl.runs.console import name_of_policy, open_console
from lerobot_rl.runs.envs import Envs, batched_for_scoring, judged_by, rewarded_by
from lerobot_rl.runs.folder import check_new, claim
from lerobot_rl.runs.options import EvalOptions, TrainOptions
from lerobot_rl.runs.plan import Role, make_plan
from lerobot_rl.runs.scorecard import Scorecard, print_scores
from lerobot_rl.runs.sources import check_workers, start_workers
from lerobot_rl.signals import StopRequest
from lerobot_rl.training.checkpoints import Checkpoint

Evaluate = Callable[..., Scores]
"""`eval_policy` with its env and its policy."""


def evaluate(options: EvalOptions) -> Scores:
    """Score a checkpoint, or a random policy, into a folder of its own. A signal or a fault loses no trial."""
    check_new(options.output_dir)
    envs = Envs(options.env)
    check_workers(options, envs)
    _check_has_policy(options, declares_hardware(envs.kind))
    has_judge = check_judge(options, envs)

    with contextlib.ExitStack() as stack:
        operator_state = stack.enter_context(open_console(options, Role.EVAL, options.teleop.name))
        plan = make_plan(Role.EVAL, options, stack, console=operator_state)
        options = plan.options
        checkpoint = plan.checkpoint
        env = plan.env
        assert env is not None
        _check_has_policy(options, is_hardware(env))  # which only the env itself may say
        if has_judge:
            stack.enter_context(unaided(env))
        policy = plan.agent.policy if plan.agent else None
        workers = start_workers(options, plan.envs, rewarded_by(plan.reward), policy, stack)
        folder = stack.enter_context(claim(options, Role.EVAL))

        if workers is not None:
            scoring: Evaluate = functools.partial(eval_on_workers, workers)
        else:
            env = batched_for_scoring(env, plan.envs, policy, options.eval, stack)
            scoring = in_process(env, env.rand_action if policy is None else policy)
        card = new_scorecard(checkpoint, options, folder, env)
        if operator_state:
            operator_state.job = Job(name_of_policy(checkpoint), options.task, 0, options.eval.episodes, card.correct)
            operator_state.cameras.crop_resize = checkpoint.spaces.crop_resize if checkpoint else None
        stop = stack.enter_context(StopRequest())
        try:
            with stop.at_once():
                score(scoring, card, options, folder / "videos")
        finally:
            if operator_state:
                operator_state.finish_corrections()
            if scores := card.save():
                print_scores(scores, checkpoint.path if checkpoint else "random", folder)
                if checkpoint and checkpoint.plays:
                    print(f"Plays:   {checkpoint.plays}")
        assert scores
        return scores


@dataclasses.dataclass
class PeriodicScoring:
    """Scores a training run's checkpoints. `source` collects between evaluations, in `source_env` if that is here."""

    env: EnvBase
    agent: Agent
    options: TrainOptions
    folder: Path
    stop: StopRequest
    source: EpisodeSource | None = None
    source_env: EnvBase | None = None
    latest: Scores | None = None

    def __call__(self, checkpoint: Checkpoint, last: bool) -> dict[str, float]:
        """Where the agent can be made again, the weights are read back, so that the score is that of the file."""
        policy: Any = self.agent.policy
        if self.agent.agent_spec and checkpoint.builder:
            policy = for_playing(checkpoint, self.env, str(self.agent.device), self.agent.agent_spec.build).policy
        if self.source and (self.env is self.source_env or policy is self.agent.policy):
            self.source.interrupt()
        videos = self.folder / "videos" / ("" if last else checkpoint.path.name)
        card = new_scorecard(checkpoint, self.options, self.folder, self.env)
        try:
            with unaided(self.env):
                score(in_process(self.env, policy), card, self.options, videos)
        except NoTrials:
            if last:
                raise
        finally:
            self.latest = scores = card.save()
            if scores and last:
                print_scores(scores, checkpoint.path, self.folder)
        if not last and operator_has_left(self.env):  # which ends the run, and leaves too few trials to compare
            self.stop.set()
            return {}
        assert scores
        if all(trial["stopped"] for trial in scores["episodes"]):
            return {}
        if not last:
            success = f"{scores['pc_success']:.0f}% success, " if scores.has_success else ""
            normalised = f", score {scores['normalized_score']:.1f}" if "normalized_score" in scores else ""
            tqdm.write(f"Update {checkpoint.step:,}: {success}return {scores['avg_sum_reward']:.2f}{normalised}")
        metrics = {name: scores[name] for name in ("avg_sum_reward", "normalized_score") if name in scores}
        return {"pc_success": scores["pc_success"], **metrics} if scores.has_success else metrics


def check_judge(options: EvalOptions, envs: Envs) -> bool:
    """Whether a person judges the episodes."""
    has_judge = bool(judged_by(options.teleop, envs))
    if options.teleop.name != "none" and not has_judge:
        raise ConfigError("In eval, teleop= is a person who judges an arm. A simulator or the emulator judges itself.")
    return has_judge


def _check_has_policy(options: EvalOptions, on_hardware: bool) -> None:
    if on_hardware and not options.checkpoint and options.policy != "random":
        raise ConfigError(
            "Without checkpoint=, this would move an arm at random. Name one or, if you mean that, policy=random."
        )


def in_process(env: EnvBase, policy: Policy | None) -> Evaluate:
    return functools.partial(eval_policy, env, policy, save_video=True)


def new_scorecard(
    checkpoint: Checkpoint | None, options: EvalOptions | TrainOptions, folder: Path, env: EnvBase
) -> Scorecard:
    origin = {"checkpoint": checkpoint and checkpoint.identity(), "env": as_dict(options.env), "seed": options.seed}
    # A run that learns in a simulator is scored by the simulator's own reward.
    classifier = options.classifier if isinstance(options, EvalOptions) or is_hardware(env) else None
    origin |= {"on_hardware": is_hardware(env), "max_steps": options.eval.max_steps, "classifier": classifier}
    protocol = options.eval.protocol
    if checkpoint and not classifier:
        protocol = protocol.or_references_of(checkpoint.spaces.data_spec, options.env.name, options.eval.max_steps)
    return Scorecard(folder, origin, options.eval.episodes, protocol, on_hardware=is_hardware(env))


def score(scoring: Evaluate, card: Scorecard, options: EvalOptions | TrainOptions, videos: Path) -> None:
    """Evaluate into the card, and write the videos. The caller saves the card, however this ends."""
    wanted = options.eval
    keywords = {"video_dir": videos, "max_videos": wanted.videos, **card.protocol.as_dict()}
    scores = scoring(
        wanted.episodes, wanted.max_steps, seed=options.seed, task=options.task, on_trial=card.add, **keywords
    )
    card.replace(scores["episodes"])
