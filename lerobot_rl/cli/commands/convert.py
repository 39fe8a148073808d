"""Turn one or several datasets, merged in order, into a buffer, an xArm pickle or a LeRobotDataset v3.

lerobot-rl convert SOURCE [SOURCE …] DESTINATION
lerobot-rl convert runs/demos demos_lerobot format=lerobot drop=[3,7]
"""

from collections.abc import Sequence

from lerobot_rl.cli.config.options import compose, split_paths
from lerobot_rl.errors import ConfigError


def run(arguments: Sequence[str]) -> None:
    paths, options = split_paths(arguments)
    config = compose("convert", options)
    if len(paths) < 2:
        raise ConfigError("convert needs a source and a destination: lerobot-rl convert SOURCE DESTINATION.")

    from lerobot_rl.data.convert import convert

    convert(paths[:-1], paths[-1], **config)
    print(f"Wrote {paths[-1]}.")
