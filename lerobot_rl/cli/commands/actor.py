"""Run a learner's policy on a robot or a simulator, let an operator take over, and send the episodes back.

lerobot-rl actor experiment=so101_hil link.host=HOST link.port=50051

Give it the learner's experiment. Episodes wait in output_dir/spool, by default under runs/actor, until the learner has
them; start it with the same folder again to send what is left.
"""

from collections.abc import Sequence

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import import_extra
from lerobot_rl.runs.options import TrainOptions as Options
from lerobot_rl.signals import StopRequest


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments, may_resume=False)
    import_extra("grpc", "grpc")

    from lerobot_rl.runs.actor_learner import act

    act(options, stop := StopRequest())
    if stop:
        raise KeyboardInterrupt
