"""A real arm and its cameras, as a plain Gymnasium env."""

import contextlib
import dataclasses
import functools
import math
import os
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.real.controller import Controller
from lerobot_rl.envs.steps import Observation, Step, checked_action
from lerobot_rl.errors import (
    ConfigError,
    RenderingError,
    RobotError,
    check_count,
    check_flag,
    check_number,
)
from lerobot_rl.meaning import Meaning
from lerobot_rl.robot.arm import Arm
from lerobot_rl.robot.cameras import Cameras
from lerobot_rl.robot.description import arm_meaning
from lerobot_rl.robot.emulator_client import EmulatorClient
from lerobot_rl.robot.kinds import JOINTS
from lerobot_rl.robot.metronome import Metronome
from lerobot_rl.robot.options import ArmOptions, Calibration, Kind, Model, Timeout, Tool
from lerobot_rl.robot.servos.bus import BAUD_RATE, TIMEOUT
from lerobot_rl.robot.units import JointUnits, calibrated_ends, check_units
from lerobot_rl.robot.workspace import read_workspace

_PACE = np.array([1, 1, 1, 1, 1, 6])  # of each joint, relative to a speed limit; a grasp must not take seconds
_GLIDE_FPS = 30
_ARRIVED = 0.1  # radians from home
_SETTLING = 3.0  # seconds that the arm may take to get there after its goal has

_holders: "weakref.WeakValueDictionary[str, RobotEnv]" = weakref.WeakValueDictionary()
"""The env that has each port. A run may make two for one arm, to collect and to evaluate, and they take turns."""


class RobotEnv(gymnasium.Env):
    """An SO-100, SO-101 or Koch arm. docs/robot.md explains each option.

    Making it only checks that the arm and the cameras answer. `reset` turns the torque on, and glides home. An
    exception in `reset` or `step` turns the torque off before it goes on, and so does `close`, unless `hold`.

    Observation: `state`, the six joints in radians and then, given a model, the tool point in metres; and a uint8
    image for each camera. Action: see `Controller`. With `units`, both are the joints as LeRobot has them. An
    episode is truncated after `max_steps`.

    The reward is 0: it is for an operator or a wrapper to say more. Only an emulator sees its own scene. It adds
    `cube_position` and `lifted` to `info` and, with `emulator_reward`, ends a lift with success and a reward of 1.
    """

    is_hardware = True
    clips_actions = True
    action_bounds = -1.0, 1.0  # for a learner, which never opens the arm
    action_space: spaces.Box

    def __init__(
        self,
        *,
        port: Annotated[str | None, "`lerobot-rl scan` lists them"] = None,
        arm: Kind = ArmOptions.arm,
        calibration: Calibration = None,
        cameras: Annotated[
            Mapping[str, str | int | None] | None,
            "each a device, a video file or emulator: env.cameras.front=/dev/video0",
        ] = None,
        crop: Annotated[
            Mapping[str, list[int]] | None, "[top,left,height,width]: env.crop.front=[0,80,480,480]"
        ] = None,
        image_size: Annotated[int | Sequence[int] | None, "a side, [height,width], or null for as captured"] = 64,
        control: Annotated[str, "tool moves the end effector as in so101_lift; or joints"] = "tool",
        units: Annotated[str | None, "degrees or percent: the joints as LeRobot has them, with control=joints"] = None,
        model: Model = None,
        tool: Tool = "tool",
        workspace: Annotated[
            str | list[list[float]] | None, "a file from `lerobot-rl workspace`, or [[x,y,z],[x,y,z]]"
        ] = None,
        home: Annotated[
            list[float] | None, "radians, or in `units`; by default high in the middle of the workspace"
        ] = None,
        fps: float = 10,
        max_steps: int = 100,
        max_speed: Annotated[float, "radians a second"] = 1.5,
        reset_speed: float = 0.8,
        reset_pause: Annotated[float, "seconds at home in which to put the scene back"] = 3.0,
        max_temperature: Annotated[float, "degrees Celsius"] = 65,
        max_frame_age: Annotated[float, "seconds"] = 0.5,
        hold: Annotated[bool, "keep the torque on after an orderly end"] = False,
        baud_rate: int = BAUD_RATE,
        timeout: Timeout = TIMEOUT,
        emulator_reward: Annotated[bool, "let the emulator reward and end a lift"] = True,
    ) -> None:
        if not port:
            raise ConfigError("A robot needs its `port`. `lerobot-rl scan` lists them.")
        self._port = str(port)
        self._open_arm = functools.partial(
            Arm, self._port, arm, calibration, baud_rate=baud_rate, timeout=timeout, max_temperature=max_temperature
        )
        self.units = None if units is None else JointUnits(check_units(units), calibrated_ends(arm, calibration))
        if self.units and control != "joints":
            raise ConfigError("`units` are those of the joints, so they need control=joints.")
        self.controller = Controller(control, arm, model, tool, workspace, self._in_radians(home))
        self.metronome = Metronome(fps)
        self._cameras = Cameras(cameras, image_size, crop, max_frame_age)
        self.step_limit = check_count("max_steps", max_steps)
        self._max_step = _PACE * check_number("max_speed", max_speed, above=0) / fps
        self._reset_speed = _PACE * check_number("reset_speed", reset_speed, above=0)
        self._reset_pause = check_number("reset_pause", reset_pause, least=0)
        self._hold = check_flag("hold", hold)
        self._emulator_reward = check_flag("emulator_reward", emulator_reward)
        self._arm: Arm | None = None
        self._emulator: EmulatorClient | None = None
        self._steps = 0

        self.render_mode = "rgb_array"
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        bounds = self.units.bounds.astype(np.float32) if self.units else self.action_bounds
        self.action_space = spaces.Box(bounds[0], bounds[1], (self.controller.size,), np.float32)
        try:
            self.limits = self._connect(hold=False).limits
            example, self.example_info = self._observe()
            options = {"arm": arm, "workspace": workspace, "home": home, "max_steps": max_steps, "max_speed": max_speed}
            self.meaning = self._describe(options, fps, calibrated_ends(arm, calibration))
        finally:
            self._disconnect()  # training may come first, and takes long
        state = spaces.Box(-np.inf, np.inf, example.pop("state").shape, np.float32)
        images = [(name, spaces.Box(0, 255, frame.shape, np.uint8)) for name, frame in example.items()]
        self.observation_space = spaces.Dict([("state", state), *images])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        with self._released_on_error():
            arm = self._arm or self._connect(hold=True)
            self._cameras.read()  # nothing moves unless they work
            arm.power_on()
            self._glide_home(arm)
            if self._emulator:
                self._emulator.ask("place_cube", seed=int(self.np_random.integers(2**32)))
            time.sleep(0.2 if self._emulator else self._reset_pause)  # the emulator only needs fresh frames
            self._steps = 0
            self.metronome.start()
            return self._observe()

    def step(self, action: np.ndarray) -> Step:
        """Send a goal, wait for the next beat, and observe."""
        if (arm := self._arm) is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        with self._released_on_error():
            action = checked_action(action, self.action_space)
            goal = self.controller.goal(self.units.to_action(action) if self.units else action, arm, self._max_step)
            arm.move(goal, self._max_step)
            if self._steps % math.ceil(1 / self.metronome.period) == 0:
                arm.check_temperature()
            self.metronome.wait()
            self._steps += 1
            observation, info = self._observe()
        success = info.get("success", False)
        return observation, float(success), success, not success and self._steps >= self.step_limit, info

    def render(self) -> np.ndarray:
        """What the policy sees, side by side."""
        if not self._cameras.running:
            raise RenderingError("This arm has no cameras.")
        frames = self._cameras.read().values()
        height = max(map(len, frames))
        return np.hstack([np.pad(frame, ((0, height - len(frame)), (0, 0), (0, 0))) for frame in frames])

    def close(self) -> None:
        self._disconnect(hold=self._hold)

    def _in_radians(self, pose: Any) -> Any:
        if not self.units or pose is None:
            return pose
        try:
            return self.units.to_radians(np.array(pose, float).clip(*self.units.bounds)).clip(-np.pi, np.pi).tolist()
        except (TypeError, ValueError):
            raise ConfigError(f"home must be a value in {self.units.units} for each joint, not {pose!r}.") from None

    def _describe(self, options: dict[str, Any], fps: float, ends: np.ndarray) -> Meaning:
        """`options` are those that a run like this one takes over. A file's name is none of them."""
        units, has_model = self.units.units if self.units else None, bool(self.controller.kinematics)
        meaning = arm_meaning(options["arm"], fps, by_tool=self.controller.by_tool, has_model=has_model, units=units)
        if isinstance(options["workspace"], str):
            options["workspace"] = read_workspace(options["workspace"])
        env = {name: np.asarray(value).tolist() for name, value in options.items() if value is not None}
        env = {"id": "robot"} | env | meaning.env | ({"units": units} if units else {})
        cameras = {
            name: {
                "size": list(camera.read().shape[:2]),
                "captured": list(camera.read_whole().size[::-1]),
                "crop": list(map(int, self._cameras.crops.get(name, ()))) or None,
            }
            for name, camera in self._cameras.running.items()
        }
        return dataclasses.replace(meaning, cameras=cameras, env=env, joint_limits=ends.tolist())

    def _connect(self, *, hold: bool) -> Arm:
        """With `hold`, an arm that is taken from another env does not drop in between."""
        device = os.path.realpath(self._port)
        if other := _holders.get(device):
            other._disconnect(hold=hold)
        self._arm = self._open_arm()
        _holders[device] = self
        self._emulator = EmulatorClient.at(self._port)
        self._cameras.start(self._port)
        return self._arm

    def _disconnect(self, *, hold: Annotated[bool, "keep the torque on after an orderly end"] = False) -> None:
        arm, emulator, self._arm, self._emulator = self._arm, self._emulator, None, None
        with contextlib.ExitStack() as stack:  # each is closed whatever the others do, and the arm first
            stack.callback(self._cameras.stop)
            if emulator:
                stack.callback(emulator.close)
            if arm:
                arm.close(hold=hold)

    @contextlib.contextmanager
    def _released_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._arm:
                self._arm.release()
            self._disconnect()
            raise

    def _glide_home(self, arm: Arm) -> None:
        home, step = self.controller.home.clip(*arm.limits.T), self._reset_speed / _GLIDE_FPS
        arm.read()
        start = arm.goal.clip(arm.position - self._max_step, arm.position + self._max_step)
        clock = Metronome(_GLIDE_FPS)
        path = np.linspace(start, home, math.ceil(np.abs((home - start) / step).max()) + 1)
        for number, goal in enumerate([*path, *[home] * int(_SETTLING * _GLIDE_FPS)]):
            # A joint that something holds back is not driven harder than in an episode, and does not leap when freed.
            arm.move(goal.clip(arm.goal - step, arm.goal + step), np.maximum(self._max_step, _ARRIVED))
            clock.wait()
            error = np.abs(arm.read() - home)
            if number >= len(path) and error.max() < _ARRIVED and np.allclose(arm.goal, home):
                return
        raise RobotError(
            f"{self._port}: {JOINTS[error.argmax()]} stopped {np.degrees(error.max()):.0f}° short of its home pose. "
            "Clear what is in its way."
        )

    def _observe(self) -> tuple[Observation, dict[str, Any]]:
        assert self._arm
        joints = self._arm.read()
        parts = [self.units.from_radians(joints)] if self.units else [joints, self.controller.tool(joints)]
        state = np.concatenate(parts, dtype=np.float32)
        info = self.metronome.report()
        if self._emulator and "lifted" in (scene := self._emulator.ask("report")):
            info |= {"cube_position": np.array(scene["cube_position"], np.float32), "lifted": scene["lifted"]}
            if self._emulator_reward:
                info["success"] = scene["lifted"]
        return {"state": state} | self._cameras.read(), info
