"""List the USB serial ports or, given one, the servos on it. Nothing moves.

lerobot-rl scan
lerobot-rl scan port=/dev/ttyACM0
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import RobotError, check_count
from lerobot_rl.robots.options import Robot
from lerobot_rl.robots.servos.bus import BAUD_RATE, TIMEOUT, Bus
from lerobot_rl.robots.servos.dynamixel import DYNAMIXEL
from lerobot_rl.robots.servos.feetech import FEETECH
from lerobot_rl.robots.servos.ports import usb_ports


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    robot: Robot = None
    port: str | None = None
    max_id: int = 10
    baud_rates: Sequence[int] = (BAUD_RATE, 57600, 115200, 500000)
    timeout: Annotated[float, "seconds to wait for a reply"] = TIMEOUT


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    if options.port is None:
        return _list_ports()
    port, ids = options.port, range(min(check_count("max_id", options.max_id), 252) + 1)
    for baud_rate, protocol in itertools.product(options.baud_rates, (FEETECH, DYNAMIXEL)):
        with Bus(port, protocol, baud_rate=baud_rate, timeout=options.timeout) as bus:
            if found := bus.scan(ids):
                print(f"{port}: {protocol.name} servos at {baud_rate} baud")
                for motor, model in found.items():
                    print(f"  id {motor}: {protocol.models.get(model, f'model {model}')}")
                return None
    raise RobotError(
        f"No servo with an id up to {ids[-1]} answers on {port}. Check the arm's power supply (USB does not power the "
        "servos) and its cables, or widen max_id and baud_rates."
    )


def _list_ports() -> None:
    if not (ports := usb_ports()):
        raise RobotError("There is no USB serial port. Plug in the arm's board, or try `lerobot-rl emulate`.")
    for path, description in ports.items():
        print(f"{path}  {description}")
    if len(ports) > 1:
        print("To tell which is which, unplug one arm and run this again.")
