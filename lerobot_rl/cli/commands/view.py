"""Review a dataset or a run in a browser until Ctrl-C, and correct its episodes. It follows one that is being written.

lerobot-rl view demos
lerobot-rl view runs/hil port=8000
"""

import dataclasses
import time
from collections.abc import Sequence

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.console.options import LOOPBACK, Host, Insecure, Port
from lerobot_rl.errors import ConfigError, import_extra
from lerobot_rl.runs.choices import LoadOptions
from lerobot_rl.signals import StopRequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(LoadOptions):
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

    with (
        viewing(paths[0], options.host, options.port, insecure=options.insecure, **options.for_loading()),
        StopRequest() as stop,
    ):
        while not stop:
            time.sleep(0.1)
