"""Play a recorded episode's actions again, within the same limits as a policy's.

lerobot-rl replay DATASET episode=0 robot=desk
"""

import dataclasses
from collections.abc import Sequence

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError, check_count
from lerobot_rl.robots.options import Robot
from lerobot_rl.runs.choices import EnvChoice


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    robot: Robot = None
    env: EnvChoice = EnvChoice("robot")
    episode: int = 0


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = compose(Options, rest)
    if len(paths) != 1:
        raise ConfigError("Name one dataset: lerobot-rl replay DATASET episode=0 robot=NAME")

    from lerobot_rl.runs.record import play_back

    play_back(paths[0], check_count("episode", options.episode, least=0), options.env)
