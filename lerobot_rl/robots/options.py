"""How to reach an arm. The commands that set one up and the env that drives it share these."""

import dataclasses
from typing import Annotated

from lerobot_rl.robots.servos.bus import BAUD_RATE, TIMEOUT

Kind = Annotated[str, "or so100, koch"]
Calibration = Annotated[str | None, "an id in LeRobot's folders, or a JSON file; by default the only one there is"]
Timeout = Annotated[float, "seconds to wait for a reply; it doubles in each of six attempts"]
Model = Annotated[str | None, "an MJCF or URDF file; by default the SO-101"]
Tool = Annotated[str, "the site or link in the model that is the end effector"]
Robot = Annotated[str | None, "an arm's name from `lerobot-rl setup`, in place of its port, cameras and the rest"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArmOptions:
    robot: Robot = None
    port: Annotated[str, "`lerobot-rl scan` lists them"]
    arm: Kind = "so101"
    calibration: Calibration = None
    baud_rate: int = BAUD_RATE
    timeout: Timeout = TIMEOUT
