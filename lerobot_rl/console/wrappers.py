"""Putting the operator state into an env: a wrapper that watches the steps, and a person for envs that have none."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.envs.info import succeeded, tells_success, with_plain_keys
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.teleop.devices import NoDevice
from lerobot_rl.envs.teleop.operator_ui import Driver
from lerobot_rl.envs.teleop.person import GRACE, Person
from lerobot_rl.envs.traits import layers, step_limit
from lerobot_rl.envs.wrappers.intervention import Teleoperator
from lerobot_rl.envs.wrappers.learned_reward import cameras_in
from lerobot_rl.envs.wrappers.pacing import Paced
from lerobot_rl.errors import RenderingError
from lerobot_rl.robots.inputs import OutcomeKey

_WHILE_LATE = 0.5  # seconds between a simulator's pictures, whose rendering may be why its steps are late


class Spectator(Person):
    """Judges, pauses and stops from the page, while a policy or a `scripted` operator drives."""

    def __init__(self, scripted: Teleoperator | None) -> None:
        super().__init__(NoDevice(), "", getattr(scripted, "drive", False), GRACE)
        self._scripted: Any = scripted

    def attach(self, env: gymnasium.Env) -> None:
        if self._scripted:
            self._scripted.attach(env)
        if isinstance(env.unwrapped, RobotEnv):
            self._robot = env.unwrapped
            self._robot.attend(self, leads_throughout=False)

    def begin(self) -> None:
        super().begin()
        if self._scripted:
            self._scripted.drive = self.drive
            self._scripted.begin()

    def act(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        action = self._scripted and self._scripted.act(observation, info)
        self.ui.hand_to(Driver.POLICY if action is None else Driver.SCRIPTED)
        return action

    def outcome_key(self, ended: bool) -> OutcomeKey | None:
        if self._scripted:
            self._intent.outcome_key = self._intent.outcome_key or self._scripted.outcome_key(ended)
        return super().outcome_key(ended)

    def is_ready(self) -> bool:
        return bool(self._scripted) or super().is_ready()  # a scripted operator presses Start itself

    def _first_driver(self) -> Driver:
        return Driver.SCRIPTED if self.drive else Driver.POLICY


class ConsoleWrapper(gymnasium.Wrapper):
    """Tells the operator state of each step, picture and fault. It goes just inside the intervention.

    Attributes:
        render_scene: Stands in for the cameras of an env that has none.
    """

    gives_reward = False

    def __init__(self, env: gymnasium.Env, operator_state: OperatorState) -> None:
        super().__init__(env)
        self._operator_state = operator_state
        self._robot = env.unwrapped if isinstance(env.unwrapped, RobotEnv) else None
        self._shown_at = 0.0
        self.render_scene: Callable[[], Any] | None = None
        operator_state.cameras.rig, operator_state.step_limit = (
            self._robot.rig if self._robot else None,
            step_limit(env),
        )
        if self._robot and operator_state.teleop != "leader":  # keys and sticks move an end effector
            operator_state.can_drive = self._robot.robot.by_tool
        operator_state.metronomes = [layer.metronome for layer in layers(env) if isinstance(layer, Paced)]

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._operator_state.settle(stopping=False)  # an episode that the rollout cut was never put to the person
        with self._reporting_faults():
            observation, info = self.env.reset(**kwargs)
        self._show(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        with self._reporting_faults():
            observation, *_, info = step = self.env.step(action)
        late = info.get("pace", {}).get("late", False)
        plain = with_plain_keys(info)
        self._operator_state.count(success=succeeded(plain) if tells_success(plain) else None, late=late)
        if self._operator_state.cameras.is_wanted and not (late and time.monotonic() - self._shown_at < _WHILE_LATE):
            self._show(observation)
        return step

    def close(self) -> None:
        self._operator_state.wind_down()
        self.env.close()

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._operator_state.fail(error)
            raise

    def _show(self, observation: Any) -> None:
        if self._robot:
            return
        self._operator_state.cameras.is_wanted, self._shown_at = False, time.monotonic()
        frames = {name: frame[0].transpose(1, 2, 0).copy() for name, frame in cameras_in(observation)}
        if not frames and self.render_scene:
            try:
                frames = {"scene": np.array(self.render_scene())}
            except RenderingError:
                self.render_scene = None
        self._operator_state.cameras.shown = {name: frame for name, frame in frames.items() if frame.dtype == np.uint8}
