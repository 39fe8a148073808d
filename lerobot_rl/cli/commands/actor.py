"""Run a learner's policy on a robot or a simulator, let an operator take over, and send the episodes back.

lerobot-rl actor experiment=so101_hil link.host=HOST link.port=50051

Give it the learner's experiment. Episodes wait in output_dir/spool, by default under runs/actor, until the learner has
them; start it with the same folder again to send what is left.
"""

from collections.abc import Sequence

from lerobot_rl.cli.config.options import compose
from lerobot_rl.errors import import_extra


def run(arguments: Sequence[str]) -> None:
    config = compose("actor", arguments)
    import_extra("grpc", "grpc")

    from lerobot_rl.cli.linking import act
    from lerobot_rl.signals import StopRequest

    act(config, stop := StopRequest())
    if stop:
        raise KeyboardInterrupt
