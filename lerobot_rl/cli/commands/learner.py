"""Train on the episodes that actors send, and serve them the weights. It takes the options of `train`.

lerobot-rl learner experiment=so101_hil output_dir=DIR
LEROBOT_RL_TOKEN=SECRET lerobot-rl learner experiment=so101_hil link.host=0.0.0.0 link.port=50051 output_dir=DIR
lerobot-rl learner output_dir=DIR resume=true
"""

from collections.abc import Sequence

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import import_extra
from lerobot_rl.runs.options import TrainOptions as Options


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    import_extra("grpc", "grpc")

    from lerobot_rl.runs.actor_learner import learn

    learn(options)
