"""A real robot and its cameras, as a plain Gymnasium env."""

import dataclasses
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_rl import signals
from lerobot_rl.envs.real.observations import Observations
from lerobot_rl.envs.real.reset_phase import Operator, ResetPhase, announce
from lerobot_rl.envs.real.rig import Rig
from lerobot_rl.envs.real.start import AUTO, StartGate
from lerobot_rl.envs.steps import Observation, Step, checked_action
from lerobot_rl.errors import RenderingError, check_count, check_flag
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.cameras import CameraGroup
from lerobot_rl.robots.controller import Controller
from lerobot_rl.robots.limits import Speeds
from lerobot_rl.robots.make import make_robot
from lerobot_rl.robots.metronome import Metronome
from lerobot_rl.robots.options import ArmOptions, Calibration, Kind, Model, Timeout, Tool
from lerobot_rl.robots.protocol import LimitedRobot, Robot, by_name, in_order
from lerobot_rl.robots.serial_arm import SerialArm
from lerobot_rl.robots.servos.bus import BAUD_RATE, TIMEOUT
from lerobot_rl.spec.data_spec import DataSpec

log = logging.getLogger(__name__)

Side = Annotated[Mapping[str, Any] | None, "in place of port, each arm of a pair: env.left.port=PORT"]

_EPISODE_SECONDS, _LEAST_STEPS = 10, 100


class RobotEnv(gymnasium.Env):
    """An SO-100, SO-101 or Koch arm, a pair of them, or any `Robot`. `make_env("robot", ...)` makes one.

    Making it moves nothing. `reset` waits to be told, turns the torque on, and glides home. An exception in `reset` or
    `step` takes the torque away before it goes on. So does `close`, unless `hold`, having first brought the robot to
    rest if nothing has gone wrong.

    Observation: `state`, the robot's numbers in the order of its features; and a uint8 image for each camera. Action:
    its action features in their order. An episode is truncated after `max_steps`.

    The reward is 0: it is for an operator or a wrapper to say more. Only an emulator sees its own scene. It adds
    `cube_position` and `lifted` to `info` and, with `emulator_reward`, ends a lift with success and a reward of 1.
    With a peg, those are `hole_position`, `peg_position` and `inserted`. A pair's positions begin with their side.

    Args:
        port: One arm's serial port. Give this, or `left` and `right`, or `lerobot`, or `driver`.
        left: The options of a pair's left arm, such as its `port`. Of its limit and the pair's, the tighter holds.
        right: Those of its right arm. Both are SO arms, or both are Koch arms.
        lerobot: The `type` and the options of one of LeRobot's robots.
        driver: Any object with LeRobot's `Robot` interface.
        arm: "so101", "so100" or "koch".
        calibration: An id in LeRobot's folders, or a JSON file. It must be the one that the servos hold.
        cameras: By name, a device, a video file, "emulator" or LeRobot's options. None leaves out a driver's own.
        capture: By camera, the `size`, `fps` and `format` to ask of its device.
        crop: By camera, `[top, left, height, width]`.
        image_size: Of the observed frames: a side, `[height, width]`, or None for as captured.
        control: "tool", one arm's default, moves the end effector as in `so101_lift`. "joints" sets each joint's goal.
        units: "degrees" or "percent", for the joints as LeRobot has them. Otherwise an arm's actions are within ±1,
            and its state is the joints in radians and then, if there is a model, the end effector in metres.
        model: An MJCF or URDF file whose joints have the arm's order, zeros and directions. SO arms have one.
        tool: The model's site or link that is the end effector. It keeps the orientation that it has at `home`.
        workspace: The end effector's box, as a low and a high corner in metres or as a file. It must contain `home`.
        limits: By action, `[lowest, highest]`. A driver must have them, and an arm takes them with `units`.
        velocities: A driver's actions that go to zero at a stop, where their names do not say so.
        home: The pose in which episodes start. A driver needs it for each position that it does not observe.
        rest: The pose after a run. By default an SO arm folds, and any other robot goes where it was found.
        fps: Steps a second.
        max_steps: By default ten seconds' worth, and at least 100.
        max_speed: An arm's is in radians a second, by default 1.5, and 4 for a leader. A driver's is in its units, as
            one number or by action, and also caps its velocities.
        policy_speed: A lower limit for all but a leader.
        reset_speed: Of the glides. By default 0.8 radians a second or a lower `max_speed`; or half of a driver's speed.
        reset_pause: Seconds of countdown before each start, or None to wait for Enter. "auto" waits for an operator if
            there is one, and otherwise counts down from 3.
        p_gain: A Feetech servo's stiffness, by default LeRobot's 16.
        max_temperature: Degrees Celsius above which the torque is cut. It is checked each second of a step or a wait.
        max_frame_age: Seconds after which a camera's frame is stale, which is a fault.
        noiseless: Whether a driver's frames may repeat to the bit, as a simulator's do.
        hold: Keep the torque on, or the driver connected, after an orderly end.
        any_calibration: Accept a policy or data from an arm with other zeros.
        baud_rate: The servos'.
        timeout: Seconds to wait for a servo's reply. It doubles in each of six attempts.
        emulator_reward: Let the emulator reward and end a lift.

    Attributes:
        sent_action: The last step's action as it was really sent, after every limit.
        before_policy: Is called at the start of each episode that no person drives, with the robot in place.

    Example:
        ```python
        import torch


        class Turret:
            observation_features = action_features = {"pan.pos": float}

            def connect(self):
                self.angles = {"pan.pos": 0.0}

            def get_observation(self):
                return self.angles

            def send_action(self, action):
                self.angles = action
                return action

            def disconnect(self):
                pass


        limits = {"pan.pos": (-90, 90)}
        env = lr.make_env("robot", driver=Turret(), fps=30, limits=limits, max_speed=60, max_steps=3, reset_pause=0)
        (episode,) = lr.rollout(env, lambda step: step.set("action", torch.tensor([45.0])))
        env.close()
        assert episode["action"].flatten().tolist() == [2, 4, 6]  # 60 degrees a second
        ```
    """

    is_hardware = True
    clips_actions = True
    action_bounds = -1.0, 1.0  # for a learner, which never opens the arm
    action_space: spaces.Box

    def __init__(
        self,
        *,
        port: Annotated[str | None, "`lerobot-rl scan` lists them"] = None,
        left: Side = None,
        right: Side = None,
        lerobot: Annotated[
            Mapping[str, Any] | None, "in place of port, one of LeRobot's: env.lerobot.type=NAME"
        ] = None,
        driver: Annotated[Robot | None, "in Python, any object with LeRobot's Robot interface"] = None,
        arm: Kind = ArmOptions.arm,
        calibration: Calibration = None,
        cameras: Annotated[
            Mapping[str, Any] | None,
            "each a device, a video file or emulator: env.cameras.front=/dev/video0",
        ] = None,
        capture: Annotated[
            Mapping[str, Any] | None, "a device's size, fps and format: env.capture.front.size=[720,1280]"
        ] = None,
        crop: Annotated[
            Mapping[str, list[int]] | None, "[top,left,height,width]: env.crop.front=[0,80,480,480]"
        ] = None,
        image_size: Annotated[int | Sequence[int] | None, "a side, [height,width], or null for as captured"] = 64,
        control: Annotated[
            str | None, "tool, one arm's default, moves the end effector as in so101_lift; or joints"
        ] = None,
        units: Annotated[str | None, "degrees or percent: the joints as LeRobot has them, with control=joints"] = None,
        model: Model = None,
        tool: Tool = "tool",
        workspace: Annotated[
            str | list[list[float]] | None, "a file from `lerobot-rl workspace`, or [[x,y,z],[x,y,z]]"
        ] = None,
        limits: Annotated[
            Mapping[str, Any] | None, "each action's range, which a driver must have: env.limits.elbow.pos=[-90,90]"
        ] = None,
        velocities: Annotated[list[str] | None, "a driver's actions that go to zero at a stop, if not so named"] = None,
        home: Annotated[
            list[float] | None, "radians, or in `units`; by default high in the middle of the workspace"
        ] = None,
        rest: Annotated[
            list[float] | None, "as `home`, for after a run; by default folded, or where a Koch arm was found"
        ] = None,
        fps: float = 10,
        max_steps: Annotated[int | None, "by default ten seconds' worth, and at least 100"] = None,
        max_speed: Annotated[
            Speeds, "radians a second, by default 1.5, and 4 for a leader; a driver's is in its units"
        ] = None,
        policy_speed: Annotated[Speeds, "a limit for all but a leader; by default what the data needs"] = None,
        reset_speed: Annotated[
            Speeds, "by default 0.8 radians a second, or max_speed if lower; or half of a driver's speed"
        ] = None,
        reset_pause: Annotated[
            float | str | None,
            "seconds before each start; null waits for Enter, as auto does for an operator",
        ] = AUTO,
        p_gain: Annotated[int | None, "a Feetech's stiffness; by default LeRobot's 16. The factory's is 32"] = None,
        max_temperature: Annotated[float, "degrees Celsius"] = 65,
        max_frame_age: Annotated[float, "seconds"] = 0.5,
        noiseless: Annotated[bool, "a driver's pictures may repeat to the bit, as a simulator's do"] = False,
        hold: Annotated[bool, "keep the torque on after an orderly end"] = False,
        any_calibration: Annotated[bool, "accept a policy or data from an arm with other zeros"] = False,
        baud_rate: int = BAUD_RATE,
        timeout: Timeout = TIMEOUT,
        emulator_reward: Annotated[bool, "let the emulator reward and end a lift"] = True,
    ) -> None:
        options = dict(locals())  # of which each kind of robot takes its own
        del options["self"], options["fps"]
        self.metronome = Metronome(fps)
        robot = make_robot(fps, options)
        self._observations = Observations(robot.observation_features)
        own_cameras = self._observations.cameras
        check_flag("noiseless", noiseless)
        group = CameraGroup(cameras, image_size, crop, max_frame_age, capture, own_cameras, noiseless=noiseless)
        self._rig = Rig(robot, group)
        usual_steps = max(round(_EPISODE_SECONDS * fps), _LEAST_STEPS)
        self.step_limit = check_count("max_steps", usual_steps if max_steps is None else max_steps)
        self._start = StartGate(reset_pause)
        self._hold = check_flag("hold", hold)
        self._any_calibration = check_flag("any_calibration", any_calibration)
        self.emulator_reward = check_flag("emulator_reward", emulator_reward)
        self.scene: dict[str, Any] = {}  # what an emulator last reported of it
        self._operator: Operator | None = None
        self._frames: dict[str, np.ndarray] = {}
        self._steps = 0
        self.before_policy: Callable[[ResetPhase, Operator | None], None] | None = None
        self.needs_sight = True  # whether a black or frozen camera keeps an episode from starting
        self.sent_action = np.zeros(len(robot.action_features))
        self._failure: BaseException | None = None  # of a reset phase, for the next reset to raise

        self.render_mode = "rgb_array"
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        low, high = robot.bounds.astype(np.float32)
        self.action_space = spaces.Box(low, high, dtype=np.float32)
        try:
            self._rig.connect(hold=False)
            self._sense()
            example, self.example_info = self._observe()
            self._camera_specs = self._rig.cameras.describe()
            self.data_spec = self._describe(led=False)
        finally:
            self._rig.disconnect()  # training may come first, and takes long
        self.observation_space = self._observations.space_of(example)

    @property
    def robot(self) -> LimitedRobot:
        return self._rig.robot

    @property
    def arm(self) -> Arm:
        """The servos, where the robot is one of our arms."""
        self._check_connected()
        return self._serial_arm().arm

    @property
    def controller(self) -> Controller:
        return self._serial_arm().controller

    @property
    def rig(self) -> Rig:
        """For watching from another thread, which must not use the bus."""
        return self._rig

    @property
    def gives_reward(self) -> bool:
        return self.emulator_reward and "success" in self.example_info

    def attend(self, operator: Operator, *, leads_throughout: bool) -> None:
        """Have a person's device take part in what happens between episodes."""
        self._operator = operator
        if leads_throughout:  # a policy that imitates them needs their speed, and starts where they did
            self.data_spec = self._describe(led=True)

    def action_for(self, goal: np.ndarray) -> np.ndarray:
        """Unless the actions move a tool, the one that asks for a pose: for an arm, `[N]` angles in radians."""
        return self.robot.action_for(goal)

    def holding_action(self) -> np.ndarray | None:
        """The action that keeps the robot still. None with an emulator in lockstep, whose time waits for a policy."""
        return self.robot.holding_action() if self.robot.clock is time else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._raise_any_failure()
        signals.carry_on()
        with self._rig.guarded():
            robot = self.robot
            if not self._rig.is_connected:
                self._rig.connect(hold=True)
            robot.stop_velocities()
            self._check_cameras()
            reset_phase, emulators = self._reset_phase(), self._rig.emulators
            if not self._start.wait(reset_phase, self._operator, powered=robot.powered, emulated=bool(emulators)):
                self._sense()
                return self._observe()
            self._check_cameras()
            if not robot.powered:
                announce(f"The torque comes on, and the {robot.noun} moves.")
                for emulator in emulators:
                    emulator.ask("pick_up")
                robot.power_on()
                self._check_cameras()  # a driver's own have only now come on
            reset_phase.go_to_start()
            for emulator in emulators:
                emulator.ask("place_cube", seed=int(self.np_random.integers(2**32)))
            if emulators or self._operator:
                reset_phase.refresh()
            if self.before_policy and not (self._operator and self._operator.drive):
                self.before_policy(reset_phase, self._operator)
            self._steps = 0
            self._start.note_motion()
            self.metronome.clock = robot.clock
            self.metronome.start()
            self._sense()
            return self._observe()

    def step(self, action: np.ndarray) -> Step:
        """Send an action, wait for the next beat, and observe."""
        self._raise_any_failure()
        self._check_connected()
        signals.carry_on()
        with self._rig.guarded():
            self._advance(action, self.metronome)
            self._steps += 1
            self._start.note_motion()
            observation, info = self._observe()
            if signals.stop_requested():
                self.robot.halt()
        success = info.get("success", False)
        truncated = not success and self._steps >= self.step_limit
        if success or truncated:
            self.stop_velocities()
        return observation, float(success), success, truncated, info

    def stop_velocities(self) -> None:
        """For whoever ends an episode from outside. An error waits for the next reset, so as not to lose the step."""
        if self.robot.powered:
            self._before_handing_over(self.robot.stop_velocities)

    def review(self, grace: float) -> None:
        """Go to the start before the last step is handed over, so that the operator can still judge it.

        An error waits for the next reset, so as not to lose the step.
        """
        operator = self._operator
        assert operator
        self.stop_velocities()
        self._before_handing_over(lambda: self._start.review(self._reset_phase(), operator, grace))

    def wait_while_held(self) -> None:
        """Keep still between two steps, for as long as the operator holds. An error waits for the next step."""
        self.stop_velocities()
        self._before_handing_over(lambda: self._reset_phase().hold())
        self.metronome.resume()

    def render(self) -> np.ndarray:
        """What the policy last saw, side by side."""
        if not (frames := self._frames.values()):
            raise RenderingError("This robot has no cameras.")
        height = max(map(len, frames))
        return np.hstack([np.pad(frame, ((0, height - len(frame)), (0, 0), (0, 0))) for frame in frames])

    def close(self) -> None:
        if self._failure:
            log.warning("The pause after the last episode ended with %r.", self._failure)
            self._failure = None
        if self._hold or not self.robot.powered:
            self._rig.disconnect(hold=self._hold)
        elif signals.received() or _is_failing():
            self._rig.abandon()
        else:
            self._rig.finish()

    def _before_handing_over(self, wait: Callable[[], None]) -> None:
        if self._failure:
            return
        try:
            with self._rig.guarded():
                wait()
        except BaseException as error:
            self._failure = error

    def _raise_any_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _check_connected(self) -> None:
        if not self._rig.is_connected:
            raise gymnasium.error.ResetNeeded("Call reset before step.")

    def _serial_arm(self) -> SerialArm:
        if not isinstance(self.robot, SerialArm):
            raise AttributeError(f"This {self.robot.noun} is not one of our arms.")
        return self.robot

    def _advance(self, action: np.ndarray | None, beat: Metronome) -> None:
        """None holds the robot where it was last sent."""
        robot, names = self.robot, self.robot.action_features
        if action is None:
            robot.hold()
        else:
            robot.leading = bool(self._operator and self._operator.leading)
            sent = robot.send_action(by_name(checked_action(action, self.action_space), names))
            if beat is self.metronome:  # and not that of a wait between episodes
                self.sent_action = in_order(sent, names)
        if beat.steps % math.ceil(1 / beat.period) == 0:
            robot.check_health()
        beat.wait()
        self._sense()

    def _sense(self) -> None:
        self._sensed = self.robot.get_observation()
        if self.robot.powered:
            self._rig.cameras.show(self._sensed)

    def _reset_phase(self) -> ResetPhase:
        return ResetPhase(self.robot, self._operator, self._advance, self.metadata["render_fps"])

    def _check_cameras(self) -> None:
        """Nothing moves unless they work."""
        cameras = self._rig.cameras
        if not self.needs_sight:
            cameras.read()
            return
        cameras.check_see()
        if self.robot.powered:
            cameras.check_own_see(self._sense)

    def _describe(self, *, led: bool) -> DataSpec:
        """Its `env` has the options that a run like this one takes over. A file's name is none of them."""
        data_spec = self.robot.describe(led=led)
        env = {"id": "robot", "max_steps": self.step_limit} | data_spec.env | ({"leader": True} if led else {})
        return dataclasses.replace(
            data_spec, cameras=self._camera_specs, env=env, any_calibration=self._any_calibration
        )

    def _scene_info(self) -> dict[str, Any]:
        """The positions in the emulators' reports, and the outcome, which takes both arms of a pair."""
        scenes = [emulator.ask("report") for emulator in self._rig.emulators]
        info: dict[str, Any] = {}
        for prefix, scene in zip(self.robot.ports, scenes, strict=True):
            info |= {
                prefix + name: np.array(at, np.float32) for name, at in scene.items() if name.endswith("_position")
            }
        for outcome in {"lifted", "inserted"}.intersection(*scenes):
            info[outcome] = all(scene[outcome] for scene in scenes)
            if self.emulator_reward:
                info["success"] = info[outcome]
        return info

    def _observe(self) -> tuple[Observation, dict[str, Any]]:
        """With the robot as it was last sensed."""
        info = self.metronome.report()
        if len(self._rig.emulators) == len(self.robot.ports) > 0:
            self.scene = self._scene_info()
            info |= self.scene
        self._frames = self._rig.cameras.read()
        return self._observations.of(self._sensed, self._frames), info


def _is_failing() -> bool:
    """Whether an exception is on its way up, or has ended the program whose exit is now closing the env."""
    return sys.exception() is not None or (hasattr(sys, "last_value") and not threading.main_thread().is_alive())
