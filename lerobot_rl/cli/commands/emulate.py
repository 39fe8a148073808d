"""Serve an emulated arm on a pseudo-terminal until Ctrl-C. The first line of output ends with its port.

lerobot-rl emulate
lerobot-rl emulate arm=koch faults.drop=0.02 fail=overheat fail_after=30
"""

import time
from collections.abc import Sequence

from lerobot_rl.cli.config.options import compose
from lerobot_rl.emulator.bus import FAILURES, Faults
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.errors import ConfigError, check_number, suggestion
from lerobot_rl.signals import StopRequest


def run(arguments: Sequence[str]) -> None:
    config = compose("emulate", arguments)
    failure, delay = config.pop("fail"), check_number("fail_after", config.pop("fail_after"), least=0)
    if failure is not None and failure not in FAILURES:
        raise ConfigError(f"There is no failure '{failure}'. {suggestion(str(failure), FAILURES)}")
    faults = Faults(**config.pop("faults"))
    with StopRequest() as stop, Emulator(**config, faults=faults) as emulator:
        print(f"Emulating the {config['arm']} arm on {emulator.port}", flush=True)
        due = time.monotonic() + delay
        while not stop:
            time.sleep(0.1)
            if failure and time.monotonic() >= due:
                emulator.fail(failure)
                print(f"Injected: {failure}", flush=True)
                failure = None
