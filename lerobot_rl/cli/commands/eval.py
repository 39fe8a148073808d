"""Score and film a checkpoint or, without one, a random policy.

lerobot-rl eval checkpoint=DIR eval.episodes=50 seed=1 output_dir=DIR2
lerobot-rl eval checkpoint=DIR source=ray source.workers=8
"""

from collections.abc import Sequence

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.runs.options import EvalOptions as Options


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)

    from lerobot_rl.runs.evaluate import evaluate

    evaluate(options)
