"""Record episodes into a buffer, committing each as it ends. An existing buffer is continued, with new starts.

lerobot-rl record episodes=20 output_dir=DIR
lerobot-rl record checkpoint=RUN output_dir=DIR
lerobot-rl record robot=desk teleop=leader task="Lift the cube" output_dir=DIR
lerobot-rl record teleop=keyboard env=robot env.port=PORT env.cameras.front=/dev/video0 output_dir=DIR
"""

from collections.abc import Sequence

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.runs.options import RecordOptions as Options


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)

    from lerobot_rl.runs.record import record

    record(options)
