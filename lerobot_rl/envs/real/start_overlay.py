"""Helping a person to set a scene as it was: an earlier episode's first frames, laid over the cameras."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

import numpy as np

from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.real.reset_phase import Operator, ResetPhase
from lerobot_rl.envs.teleop.operator_ui import OperatorUI
from lerobot_rl.robots.scene import overlay

_REFRESH = 0.2  # seconds
_NOTE = "Put the scene as it was at this start, until nothing shows twice. Then press Start."


@contextlib.contextmanager
def overlaying(robot: RobotEnv, ui: OperatorUI, then: Mapping[str, np.ndarray]) -> Iterator[None]:
    """Until the policy is about to move. `then` is uint8 `[3, H, W]` by camera, as the env observed it.

    It has a thread of its own, since the control loop is waiting inside a reset.
    """
    is_over = threading.Event()
    before = robot.before_policy

    def show() -> None:
        while not is_over.wait(_REFRESH):
            overlays = {}
            for name, camera in robot.rig.cameras.running.copy().items():
                whole = camera.peek()
                if whole is not None and name in then:
                    overlays[name] = overlay(then[name], np.array(whole.crop(camera.box(whole))).transpose(2, 0, 1))
            if overlays:
                ui.show_scene(_NOTE, overlays, pause=False)

    def stop() -> None:
        is_over.set()
        thread.join()
        ui.show_scene(None, {})

    def before_policy(reset_phase: ResetPhase, operator: Operator | None) -> None:
        stop()
        if before:
            before(reset_phase, operator)

    thread = threading.Thread(target=show, name="lerobot_rl-overlay", daemon=True)
    thread.start()
    robot.before_policy = before_policy
    try:
        yield
    finally:
        robot.before_policy = before
        stop()
