"""Run a learner and an actor on this machine, as two processes. It takes the options of `train`.

lerobot-rl hil experiment=so101_hil output_dir=DIR
lerobot-rl hil output_dir=DIR resume=true
"""

from collections.abc import Sequence

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.cli.main import report
from lerobot_rl.errors import import_extra
from lerobot_rl.runs.options import TrainOptions as Options


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    import_extra("grpc", "grpc")

    from lerobot_rl.runs.actor_learner import learn_and_act

    learn_and_act(options, report)
