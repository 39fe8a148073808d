"""A robot and a teleoperator with LeRobot's interfaces, and no code of ours behind them."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

JOINTS = ["shoulder.pos", "elbow.pos", "gripper.pos"]
LIMITS = {"shoulder.pos": (-90, 90), "elbow.pos": (-45, 60), "gripper.pos": (0, 100), "x.vel": (-0.3, 0.3)}


class FakeRobot:
    """Three joints that cover most of the way to their goals at each action, a wheel, and perhaps a camera.

    Attributes:
        sent: Each action that it obeyed, and `sent_at` when.
        lead: The most by which it lets a goal lead its joint, as LeRobot's `max_relative_target` does.
        faults: By a method's name, what to do when that is called.
    """

    name = "fake_robot"

    def __init__(self, *, wheel: bool = True, camera: bool = False, lead: float = np.inf) -> None:
        self.action_features = dict.fromkeys(JOINTS + ["x.vel"] * wheel, float)
        self.observation_features: dict[str, Any] = self.action_features | ({"top": (24, 32, 3)} if camera else {})
        self.state = dict.fromkeys(self.action_features, 0.0)
        self.lead = lead
        self.is_connected, self.is_calibrated = False, True
        self.sent: list[dict[str, float]] = []
        self.sent_at: list[float] = []
        self.faults: dict[str, Callable[[], Any]] = {}

    def connect(self, calibrate: bool = True) -> None:
        assert not self.is_connected and not calibrate
        self.is_connected = True

    def get_observation(self) -> dict[str, Any]:
        self._enter("get_observation")
        frame = np.full((24, 32, 3), 100 + round(self.state["elbow.pos"]), np.uint8)
        return self.state | ({"top": frame} if "top" in self.observation_features else {})

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        self._enter("send_action")
        sent = dict(action)
        for joint in JOINTS:
            sent[joint] = float(np.clip(action[joint], self.state[joint] - self.lead, self.state[joint] + self.lead))
        self.state = sent | {joint: 0.2 * self.state[joint] + 0.8 * sent[joint] for joint in JOINTS}
        self.sent.append(sent)
        self.sent_at.append(time.monotonic())
        return sent

    def disconnect(self) -> None:
        self._enter("disconnect")
        self.is_connected = False

    def _enter(self, method: str) -> None:
        assert self.is_connected, f"{method} before connect"
        self.faults.get(method, lambda: None)()


class FakeLeader:
    """Gives its `action`, and has the buttons that are in `events` pressed."""

    name = "fake_leader"

    def __init__(self, action: Mapping[str, float]) -> None:
        self.action = dict(action)
        self.events: dict[str, bool] = {}
        self.is_connected = False

    def connect(self) -> None:
        self.is_connected = True

    def get_action(self) -> dict[str, float]:
        assert self.is_connected
        return dict(self.action)

    def get_teleop_events(self) -> dict[str, bool]:
        return self.events

    def disconnect(self) -> None:
        self.is_connected = False
