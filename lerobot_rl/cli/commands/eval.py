"""Score and film a checkpoint or, without one, a random policy.

lerobot-rl eval checkpoint=DIR eval.episodes=50 seed=1 output_dir=DIR2
lerobot-rl eval checkpoint=DIR eval.success_at=last eval.stochastic=true eval.reference_returns=[-1200,-150]
lerobot-rl eval checkpoint=DIR robot=desk teleop=keyboard
lerobot-rl eval checkpoint=DIR source=ray source.workers=8
lerobot-rl eval checkpoint=[runs/a,runs/b] robot=desk teleop=keyboard

Several checkpoints have a blind trial: each plays from every start, in a hidden order, and the report says how they
differ. It can be stopped at any time, and goes on with output_dir=DIR resume=true.

On an arm, the person at `teleop` judges each episode with the success and failure keys, and does not drive. An arm
moves at random only with policy=random.
"""

from collections.abc import Sequence

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.runs.options import EvalOptions as Options


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)

    from lerobot_rl.runs.evaluate import evaluate
    from lerobot_rl.runs.trial import run_trial

    if len(options.checkpoints) > 1:
        run_trial(options)
    else:
        evaluate(options)
