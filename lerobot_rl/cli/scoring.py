"""What `train`, `eval` and `record` share: making the env, and scoring a policy in it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase
from tqdm.auto import tqdm

from lerobot_rl import durable
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.cli import consent
from lerobot_rl.collect.rollout import Policy
from lerobot_rl.envs.info import SUCCESS_NAMES
from lerobot_rl.envs.registry import make_env
from lerobot_rl.errors import ConfigError, check_count
from lerobot_rl.evaluation.scores import eval_policy
from lerobot_rl.training.checkpoints import Checkpoint


def open_env(recipe: dict[str, Any], **batching: Any) -> EnvBase:
    options = dict(recipe)
    if not (name := options.pop("id", None)):
        raise ConfigError("This needs an env: pass env=so101_lift, or env=gym env.id=NAME.")
    consent.check(recipe)
    return make_env(name, **options | batching)


def open_eval_env(config: dict[str, Any], **options: Any) -> EnvBase:
    settings = config["eval"]
    check_count("eval.episodes", settings["episodes"])
    if settings["max_steps"] is not None:
        check_count("eval.max_steps", settings["max_steps"])
    batch = check_count("eval.num_envs", settings["num_envs"])
    return open_env(config["env"], num_envs=batch if batch > 1 else None, parallel=settings["parallel"], **options)


def load_policy(checkpoint: Checkpoint, env: EnvBase, device: str) -> Policy:
    checkpoint.spaces.check_fits(Spaces.of_env(env), ("the checkpoint", "the env"), "Use the env it was trained for.")
    return checkpoint.load_agent(device).policy.eval()


def check_seed(config: dict[str, Any]) -> int:
    if not 0 <= config["seed"] < 2**32:
        raise ConfigError(f"seed must be from 0 to {2**32 - 1}, not {config['seed']}.")
    return config["seed"]


def score(
    env: EnvBase,
    policy: Policy | None,
    checkpoint: Checkpoint | None,
    config: dict[str, Any],
    folder: Path,
    *,
    last: bool = True,
    elsewhere: Callable[..., dict[str, Any]] | None = None,
) -> dict[str, float]:
    """Evaluate, write `eval.json` and the videos, print the outcome, and return the headline figures.

    An evaluation that is not the `last` of its run prints one line, and has a video folder of its own. `elsewhere`
    stands in for `eval_policy`, with an env and a policy of its own.
    """
    videos = folder / "videos" / (checkpoint.path.name if checkpoint and not last else "")
    settings = config["eval"]
    evaluate = elsewhere or functools.partial(eval_policy, env, policy, save_video=True)
    result = evaluate(
        settings["episodes"],
        settings["max_steps"],
        video_dir=videos,
        seed=config["seed"],
        max_videos=settings["videos"],
    )
    origin = {"checkpoint": checkpoint and checkpoint.identity(), "env": config["env"], "seed": config["seed"]}
    durable.write_json(folder / "eval.json", origin | result)
    figures = {name: result[name] for name in ("pc_success", "avg_sum_reward")}
    if checkpoint and not last:
        tqdm.write(
            f"Update {checkpoint.step:,}: {result['pc_success']:.0f}% success, return {result['avg_sum_reward']:.2f}"
        )
        return figures
    low, high = result["pc_success_ci"]
    print(f"Policy:  {checkpoint.path if checkpoint else 'random'}")
    if result["pc_success"] or any(key[-1] in SUCCESS_NAMES for key in env.observation_keys if key[0] == "info"):
        interval = f"95% interval {low:.0f}–{high:.0f}%"
        print(f"Success: {result['pc_success']:.0f}% of {settings['episodes']} episodes ({interval})")
    else:
        print("Success: not reported by this env")
    print(f"Return:  {result['avg_sum_reward']:.2f} on average")
    print(f"Scores:  {folder / 'eval.json'}")
    if result["episodes"][0]["video"]:
        print(f"Videos:  {videos}")
    return figures
