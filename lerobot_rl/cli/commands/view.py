"""Review a dataset or a run in a browser until Ctrl-C, and correct its episodes. It follows one that is being written.

lerobot-rl view demos
lerobot-rl view runs/hil port=8000
lerobot-rl view demos checkpoint=runs/iql
"""

import dataclasses
import time
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.console.options import LOOPBACK, Host, Insecure, Port
from lerobot_rl.errors import ConfigError, import_extra
from lerobot_rl.runs.choices import LoadOptions
from lerobot_rl.signals import StopRequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(LoadOptions):
    checkpoint: Annotated[str | None, "a run or a checkpoint, whose values are plotted along each episode"] = None
    agent: Annotated[str | None, "the checkpoint's class, as package:Class, if it is your own"] = None
    host: Host = LOOPBACK
    port: Port = 0
    insecure: Insecure = False


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = compose(Options, rest)
    if len(paths) != 1:
        raise ConfigError("view needs one path (quote a glob): lerobot-rl view PATH.")
    import_extra("tornado", "console")

    from lerobot_rl.console.review import viewing
    from lerobot_rl.training.checkpoints import load_agent

    agent = None
    if options.checkpoint:
        agent = load_agent(options.checkpoint, device="cpu", agent=options.agent)
    elif options.agent:
        raise ConfigError("agent= names the class of a checkpoint, so give checkpoint= too.")
    with (
        viewing(paths[0], options.host, options.port, insecure=options.insecure, agent=agent, **options.for_loading()),
        StopRequest() as stop,
    ):
        while not stop:
            time.sleep(0.1)
