"""Train on the episodes that actors send, and serve them the weights. It takes the options of `train`.

lerobot-rl learner experiment=so101_hil output_dir=DIR
LEROBOT_RL_TOKEN=SECRET lerobot-rl learner experiment=so101_hil link.host=0.0.0.0 link.port=50051 output_dir=DIR
lerobot-rl learner output_dir=DIR resume=true
"""

from collections.abc import Sequence

from lerobot_rl.cli.runs import compose_resumable
from lerobot_rl.errors import ConfigError, import_extra


def run(arguments: Sequence[str]) -> None:
    config = compose_resumable("learner", arguments)
    if not config["online_steps"]:
        raise ConfigError("A learner needs online_steps and an agent that learns from them. Try experiment=so101_hil.")
    import_extra("grpc", "grpc")

    from lerobot_rl.cli.linking import serve

    serve(config)
