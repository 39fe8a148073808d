"""Score and film a checkpoint or, without one, a random policy.

lerobot-rl eval checkpoint=DIR eval.episodes=50 seed=1 output_dir=DIR2
lerobot-rl eval checkpoint=DIR source=ray source.workers=8
"""

import contextlib
import functools
from collections.abc import Sequence

from lerobot_rl.cli.config.recipes import compose_with_checkpoint


def run(arguments: Sequence[str]) -> None:
    config, checkpoint = compose_with_checkpoint("eval", arguments)

    from lerobot_rl.cli import runs, scoring, workers, wrappers

    scoring.check_seed(config)
    runs.check_new(config)
    workers.check(config)
    reward = wrappers.rewarded_by(wrappers.load_reward(config))
    with contextlib.closing(scoring.open_eval_env(config, **reward)) as env:
        policy = scoring.load_policy(checkpoint, env, config["device"]) if checkpoint else None
        open_env = functools.partial(scoring.open_env, config["env"], **reward)
        with workers.evaluating(config, open_env, policy) as elsewhere, runs.claim(config, "eval") as folder:
            scoring.score(env, policy, checkpoint, config, folder, elsewhere=elsewhere)
