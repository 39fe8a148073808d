"""Copy every episode that its checksums vouch for out of a damaged buffer, and list what was lost.

lerobot-rl repair FOLDER DESTINATION

FOLDER is only read. To resume a run whose replay/ is damaged, put the copy in its place.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    keep_terminals: Annotated[bool, "keep a terminal step whose next observation is lost, repeating its own"] = False


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = compose(Options, rest)
    if len(paths) != 2:
        raise ConfigError("repair needs a buffer's folder and a new one: lerobot-rl repair FOLDER DESTINATION.")

    from lerobot_rl import repair

    losses = repair(paths[0], paths[1], keep_terminals=options.keep_terminals)
    print(f"Wrote {paths[1]}." if losses else f"Wrote {paths[1]}. Nothing was lost.")
