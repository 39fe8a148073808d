"""Score and film a checkpoint or, without one, a random policy.

lerobot-rl eval checkpoint=DIR eval.episodes=50 seed=1 output_dir=DIR2
"""

import contextlib
from collections.abc import Sequence

from lerobot_rl.cli.policies import compose_with_checkpoint


def run(arguments: Sequence[str]) -> None:
    config, checkpoint = compose_with_checkpoint("eval", arguments)

    from lerobot_rl.cli import runs, scoring

    scoring.check_seed(config)
    runs.check_new(config)
    with contextlib.closing(scoring.open_eval_env(config)) as env:
        policy = scoring.load_policy(checkpoint, env, config["device"]) if checkpoint else None
        with runs.claim(config, "eval") as folder:
            scoring.score(env, policy, checkpoint, config, folder)
