"""Give an arm's new servos their ids and baud rate, one at a time. Nothing moves.

lerobot-rl ids port=/dev/ttyACM0
lerobot-rl ids port=/dev/ttyACM0 joint=elbow_flex
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import check_count, check_known, spelled
from lerobot_rl.robots.emulator_client import EmulatorClient
from lerobot_rl.robots.ids import assign_id
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.options import ArmOptions, Kind, Robot, Timeout
from lerobot_rl.robots.prompts import until_enter
from lerobot_rl.robots.servos.bus import TIMEOUT


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    robot: Robot = None
    port: Annotated[str, "`lerobot-rl scan` lists them"]
    arm: Kind = ArmOptions.arm
    joint: Annotated[str | None, "only this one; by default each, from the gripper down"] = None
    max_id: Annotated[int, "the highest id that a servo may have now"] = 10
    timeout: Timeout = TIMEOUT


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    kind, max_id = arm_kind(options.arm), min(check_count("max_id", options.max_id), 252)
    joints = kind.joints[::-1] if options.joint is None else [spelled(options.joint)]
    check_known(joints, kind.joints, f"The {options.arm} arm has no joint")
    with contextlib.ExitStack() as stack:
        if hand := EmulatorClient.at(options.port):
            stack.callback(hand.close)
            stack.callback(hand.ask, "connect", joint=None)
        for joint in joints:
            request = f"Connect the board to the {joint} servo alone, with no cable going on from it."
            for _ in until_enter(request, _plug(hand, joint) if hand else None):
                pass
            before = assign_id(options.port, kind, joint, max_id=max_id, timeout=options.timeout)
            print(f"  {joint} had the id {before}, and has {kind.motors[joint].id}.")
    print("Chain the servos from the base to the gripper, and check them with `lerobot-rl scan`.")


def _plug(hand: EmulatorClient, joint: str) -> Iterator[None]:
    hand.ask("connect", joint=joint)
    yield
