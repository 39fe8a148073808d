"""Serve an emulated arm on a pseudo-terminal until Ctrl-C. The first line of output ends with its port.

lerobot-rl emulate
lerobot-rl emulate pair=true
lerobot-rl emulate volts=7.4 registers=factory image_size=[480,640]
lerobot-rl emulate arm=koch faults.drop=0.02 fail=overheat fail_after=30
"""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.emulator.bus import FAILURES, Faults
from lerobot_rl.emulator.server import CAMERA_LATENCY, CAMERA_NOISE, Emulator
from lerobot_rl.errors import ConfigError, check_number, suggestion
from lerobot_rl.robots.data_spec import SIDES
from lerobot_rl.signals import StopRequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    arm: Annotated[str, "or so100, with Feetech servos; or koch, with Dynamixels"] = "so101"
    pair: Annotated[bool, "serve a left and a right arm, each with a line, a port and a scene of its own"] = False
    scene: Annotated[str | bool, "the SO-101, two cameras and a cube behind the servos; insert for a peg; or false"] = (
        True
    )
    ideal: Annotated[bool, "a weightless, stiff arm with no lag, and flawless cameras"] = False
    volts: Annotated[float, "of the supply"] = 5.0
    registers: Annotated[str, "as lerobot leaves them, or the factory"] = "lerobot"
    ids: Annotated[bool, "false gives every servo the id 1, as in the box"] = True
    lockstep: Annotated[bool, "let time pass only as env=robot steps, however slow or fast the computer is"] = False
    image_size: Annotated[int | Sequence[int], "a side, or [height,width]"] = 64
    camera_latency: Annotated[float, "seconds"] = CAMERA_LATENCY
    camera_noise: Annotated[float, "its standard deviation, in levels of 255"] = CAMERA_NOISE
    faults: Faults = Faults()
    fail: Annotated[str | None, "overheat, overload or unplug, at the (left) elbow; or brownout"] = None
    fail_after: Annotated[float, "seconds"] = 10.0
    seed: int = 0


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    failure, delay = options.fail, check_number("fail_after", options.fail_after, least=0)
    if failure is not None and failure not in FAILURES:
        raise ConfigError(f"There is no failure '{failure}'. {suggestion(str(failure), FAILURES)}")
    settings = {name: value for name, value in vars(options).items() if not name.startswith("fail")}
    names = [f"{side} {options.arm}" for side in SIDES] if settings.pop("pair") else [options.arm]
    with StopRequest() as stop, contextlib.ExitStack() as stack:
        seeds = range(settings.pop("seed"), options.seed + len(names))
        emulators = [stack.enter_context(Emulator(**settings, seed=seed)) for seed in seeds]
        for name, emulator in zip(names, emulators, strict=True):
            print(f"Emulating the {name} arm on {emulator.port}", flush=True)
        due = time.monotonic() + delay
        while not stop:
            time.sleep(0.1)
            if failure and time.monotonic() >= due:
                emulators[0].fail(failure)
                print(f"Injected: {failure}", flush=True)
                failure = None
