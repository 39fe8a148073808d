"""A real arm and its cameras, as a plain Gymnasium env."""

import dataclasses
import functools
import logging
import math
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_rl import signals
from lerobot_rl.envs.real.controller import Controller
from lerobot_rl.envs.real.reset_phase import Operator, ResetPhase, announce
from lerobot_rl.envs.real.rig import Rig
from lerobot_rl.envs.real.start import AUTO, StartGate
from lerobot_rl.envs.steps import Observation, Step, checked_action
from lerobot_rl.errors import ConfigError, RenderingError, check_count, check_flag, check_number
from lerobot_rl.robots import motions
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.cameras import CameraGroup
from lerobot_rl.robots.data_spec import arm_data_spec
from lerobot_rl.robots.metronome import Metronome
from lerobot_rl.robots.options import ArmOptions, Calibration, Kind, Model, Timeout, Tool
from lerobot_rl.robots.servos.bus import BAUD_RATE, TIMEOUT
from lerobot_rl.robots.so101 import STEP_SIZE
from lerobot_rl.robots.units import JointUnits, calibrated_ends, check_units
from lerobot_rl.robots.workspace import read_workspace
from lerobot_rl.spec.data_spec import DataSpec

log = logging.getLogger(__name__)

POLICY_SPEED, LEADER_SPEED = 1.5, 4.0  # radians a second; the latter is about all that an STS3215 makes at 5 V
_EPISODE_SECONDS, _LEAST_STEPS = 10, 100


class RobotEnv(gymnasium.Env):
    """An SO-100, SO-101 or Koch arm. docs/robot.md explains each option.

    Making it only checks that the arm and the cameras answer. `reset` waits to be told, turns the torque on, and glides
    home. An exception in `reset` or `step` takes the torque away before it goes on. So does `close`, unless `hold`,
    having first brought the arm to rest if nothing has gone wrong.

    Observation: `state`, the joints in radians and then, given a model, the tool point in metres; and a uint8
    image for each camera. Action: see `Controller`. With `units`, both are the joints as LeRobot has them. An
    episode is truncated after `max_steps`.

    The reward is 0: it is for an operator or a wrapper to say more. Only an emulator sees its own scene. It adds
    `cube_position` and `lifted` to `info` and, with `emulator_reward`, ends a lift with success and a reward of 1.
    With a peg, those are `hole_position`, `peg_position` and `inserted`.

    Attributes:
        sent_action: The last step's action as the arm was given it, after the workspace and the speed limit.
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
        capture: Annotated[
            Mapping[str, Any] | None, "a device's size, fps and format: env.capture.front.size=[720,1280]"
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
        rest: Annotated[
            list[float] | None, "as `home`, for after a run; by default folded, or where a Koch arm was found"
        ] = None,
        fps: float = 10,
        max_steps: Annotated[int | None, "by default ten seconds' worth, and at least 100"] = None,
        max_speed: Annotated[float | None, "radians a second; by default 1.5, and 4 while a leader drives"] = None,
        policy_speed: Annotated[float | None, "a limit for all but a leader; by default what the data needs"] = None,
        reset_speed: float = 0.8,
        reset_pause: Annotated[
            float | str | None,
            "seconds before each start; null waits for Enter, as auto does for an operator",
        ] = AUTO,
        p_gain: Annotated[int | None, "a Feetech's stiffness; by default LeRobot's 16. The factory's is 32"] = None,
        max_temperature: Annotated[float, "degrees Celsius"] = 65,
        max_frame_age: Annotated[float, "seconds"] = 0.5,
        hold: Annotated[bool, "keep the torque on after an orderly end"] = False,
        any_calibration: Annotated[bool, "accept a policy or data from an arm with other zeros"] = False,
        baud_rate: int = BAUD_RATE,
        timeout: Timeout = TIMEOUT,
        emulator_reward: Annotated[bool, "let the emulator reward and end a lift"] = True,
    ) -> None:
        if not port:
            raise ConfigError("A robot needs its `port`, which `lerobot-rl scan` lists, or its set-up's name.")
        open_arm = functools.partial(Arm, str(port), arm, calibration, baud_rate=baud_rate, timeout=timeout)
        open_arm = functools.partial(open_arm, max_temperature=max_temperature, p_gain=p_gain)
        self.units = None if units is None else JointUnits(check_units(units), calibrated_ends(arm, calibration))
        if self.units and control != "joints":
            raise ConfigError("`units` are those of the joints, so they need control=joints.")
        self.controller = Controller(control, arm, model, tool, workspace, self._in_radians("home", home))
        self._rest = None if rest is None else self.controller.checked_pose("rest", self._in_radians("rest", rest))
        self.metronome = Metronome(fps)
        self._rig = Rig(str(port), open_arm, CameraGroup(cameras, image_size, crop, max_frame_age, capture))
        usual_steps = max(round(_EPISODE_SECONDS * fps), _LEAST_STEPS)
        self.step_limit = check_count("max_steps", usual_steps if max_steps is None else max_steps)
        self._speed, self._leader_speed = _speeds(max_speed, policy_speed)
        self._reset_speed = check_number("reset_speed", reset_speed, above=0)
        self._start = StartGate(reset_pause)
        self._hold = check_flag("hold", hold)
        self.emulator_reward = check_flag("emulator_reward", emulator_reward)
        self.scene: dict[str, Any] = {}  # what an emulator last reported of it
        self._operator: Operator | None = None
        self._frames: dict[str, np.ndarray] = {}
        self._steps = 0
        self.needs_sight = True  # whether a black or frozen camera keeps an episode from starting
        self.sent_action = np.zeros(self.controller.size)
        self._failure: BaseException | None = None  # of a reset phase, for the next reset to raise

        self.render_mode = "rgb_array"
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        bounds = self.units.bounds.astype(np.float32) if self.units else self.action_bounds
        self.action_space = spaces.Box(bounds[0], bounds[1], (self.controller.size,), np.float32)
        try:
            connected = self._rig.connect(hold=False)
            self.limits = connected.limits
            example, self.example_info = self._observe()
            options: dict[str, Any] = {"arm": arm, "workspace": workspace, "home": home}
            options |= {"max_steps": self.step_limit, "max_speed": self._speed}
            if policy_speed is not None:
                options |= {"max_speed": self._leader_speed, "policy_speed": self._speed}
            self.data_spec = dataclasses.replace(
                self._describe(options, fps),
                joint_limits=calibrated_ends(arm, calibration).tolist(),
                joint_zeros=connected.encoder_zeros.tolist(),
                any_calibration=check_flag("any_calibration", any_calibration),
            )
        finally:
            self._rig.disconnect()  # training may come first, and takes long
        state = spaces.Box(-np.inf, np.inf, example.pop("state").shape, np.float32)
        images = [(name, spaces.Box(0, 255, frame.shape, np.uint8)) for name, frame in example.items()]
        self.observation_space = spaces.Dict([("state", state), *images])

    @property
    def arm(self) -> Arm:
        if self._rig.arm is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        return self._rig.arm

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
            led = {"max_speed": self._leader_speed, "leader": True}
            self.data_spec = dataclasses.replace(self.data_spec, env=self.data_spec.env | led)

    def action_for(self, goal: np.ndarray) -> np.ndarray:
        """Under `control=joints`, the action that asks for `[N]` angles in radians."""
        low, high = self.limits.T
        action = 2 * (goal - low) / (high - low) - 1
        return self.units.from_action(action) if self.units else action

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._raise_any_failure()
        signals.carry_on()
        with self._rig.guarded():
            arm = self._rig.arm or self._rig.connect(hold=True)
            self._check_cameras()
            reset_phase, emulated = self._reset_phase(), bool(self._rig.emulator)
            if not self._start.wait(reset_phase, self._operator, powered=arm.powered, emulated=emulated):
                return self._observe()
            self._check_cameras()
            if not arm.powered:
                announce("The torque comes on, and the arm moves.")
                if self._rig.emulator:
                    self._rig.emulator.ask("pick_up")
                arm.power_on()
                self._found = arm.goal
            reset_phase.go_to_start()
            if self._rig.emulator:
                self._rig.emulator.ask("place_cube", seed=int(self.np_random.integers(2**32)))
            if self._rig.emulator or self._operator:
                reset_phase.refresh()
            self._steps = 0
            self._start.note_motion()
            self.metronome.clock = arm.clock
            self.metronome.start()
            arm.read()
            return self._observe()

    def step(self, action: np.ndarray) -> Step:
        """Send a goal, wait for the next beat, and observe."""
        self._raise_any_failure()
        arm = self.arm
        signals.carry_on()
        with self._rig.guarded():
            self._advance(action, self.metronome)
            self.sent_action = self._as_sent(action)
            self._steps += 1
            self._start.note_motion()
            observation, info = self._observe()
            if signals.stop_requested():
                arm.halt()
        success = info.get("success", False)
        return observation, float(success), success, not success and self._steps >= self.step_limit, info

    def review(self, grace: float) -> None:
        """Go to the start before the last step is handed over, so that the operator can still judge it.

        An error waits for the next reset, so as not to lose the step.
        """
        operator = self._operator
        assert operator
        self._before_handing_over(lambda: self._start.review(self._reset_phase(), operator, grace))

    def wait_while_held(self) -> None:
        """Keep still between two steps, for as long as the operator holds. An error waits for the next step."""
        self._before_handing_over(lambda: self._reset_phase().hold())
        self.metronome.resume()

    def render(self) -> np.ndarray:
        """What the policy last saw, side by side."""
        if not (frames := self._frames.values()):
            raise RenderingError("This arm has no cameras.")
        height = max(map(len, frames))
        return np.hstack([np.pad(frame, ((0, height - len(frame)), (0, 0), (0, 0))) for frame in frames])

    def close(self) -> None:
        if self._failure:
            log.warning("The pause after the last episode ended with %r.", self._failure)
            self._failure = None
        if self._hold or not (self._rig.arm and self._rig.arm.powered):
            self._rig.disconnect(hold=self._hold)
        elif signals.received() or _is_failing():
            self._rig.abandon()
        else:
            self._rig.finish(self._go_to_rest)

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

    def _advance(self, action: np.ndarray | None, beat: Metronome) -> None:
        """None holds the arm where it was last sent."""
        arm, led = self.arm, self._operator and self._operator.leading
        max_step = motions.max_step(arm, self._leader_speed if led else self._speed, 1 / beat.period)
        goal = arm.goal
        if action is not None:
            action = checked_action(action, self.action_space)
            goal = self.controller.goal(self.units.to_action(action) if self.units else action, arm, max_step)
        arm.move(goal, max_step)
        if beat.steps % math.ceil(1 / beat.period) == 0:
            arm.check_health()
        beat.wait()
        arm.read()

    def _reset_phase(self) -> ResetPhase:
        fps, speeds = self.metadata["render_fps"], (self._reset_speed, self._leader_speed)
        return ResetPhase(self.arm, self.controller, self._operator, self._advance, fps, speeds)

    def _check_cameras(self) -> None:
        """Nothing moves unless they work."""
        if self.needs_sight:
            self._rig.cameras.check_see()
        else:
            self._rig.cameras.read()

    def _as_sent(self, action: np.ndarray) -> np.ndarray:
        asked = checked_action(action, self.action_space)
        if self.controller.by_tool:
            return asked - np.append(self.controller.held_back / STEP_SIZE, 0)
        sent = self.action_for(self.arm.goal)
        return np.where(np.isclose(sent, asked, atol=1e-6), asked, sent)

    def _go_to_rest(self, arm: Arm) -> None:
        """The gripper stays as it is, and keeps what it holds until the torque goes."""
        rest = self._found if self._rest is None else self._rest
        if self._rest is None and arm.kind.rest:
            rest = np.array(
                [arm.kind.rest.get(joint, now) for joint, now in zip(arm.kind.joints, arm.goal, strict=True)]
            )
        by_way_of = [self.controller.home] if self.controller.by_tool else []  # so as not to drag the hand over things
        for pose in [*by_way_of, rest]:
            motions.glide(arm, np.append(pose[:-1], arm.goal[-1]).copy, self._reset_speed, "its rest pose")
        motions.settle(arm)

    def _in_radians(self, name: str, pose: Any) -> Any:
        if not self.units or pose is None:
            return pose
        try:
            return self.units.to_radians(np.array(pose, float).clip(*self.units.bounds)).clip(-np.pi, np.pi).tolist()
        except (TypeError, ValueError):
            raise ConfigError(f"{name} must be a value in {self.units.units} for each joint, not {pose!r}.") from None

    def _describe(self, options: dict[str, Any], fps: float) -> DataSpec:
        """`options` are those that a run like this one takes over. A file's name is none of them."""
        units, has_model = self.units.units if self.units else None, bool(self.controller.kinematics)
        data_spec = arm_data_spec(
            options["arm"], fps, by_tool=self.controller.by_tool, has_model=has_model, units=units
        )
        if isinstance(options["workspace"], str):
            options["workspace"] = read_workspace(options["workspace"])
        env = {name: np.asarray(value).tolist() for name, value in options.items() if value is not None}
        env = {"id": "robot"} | env | data_spec.env | ({"units": units} if units else {})
        cameras = {
            name: {
                "size": list(camera.read().shape[:2]),
                "captured": list(camera.read_whole().size[::-1]),
                "crop": list(map(int, self._rig.cameras.crops.get(name, ()))) or None,
            }
            for name, camera in self._rig.cameras.running.items()
        }
        return dataclasses.replace(data_spec, cameras=cameras, env=env)

    def _scene_info(self, scene: dict[str, Any]) -> dict[str, Any]:
        """The positions and the outcome in an emulator's report."""
        info = {name: np.array(value, np.float32) for name, value in scene.items() if name.endswith("_position")}
        for outcome in scene.keys() & {"lifted", "inserted"}:
            info[outcome] = scene[outcome]
            if self.emulator_reward:
                info["success"] = scene[outcome]
        return info

    def _observe(self) -> tuple[Observation, dict[str, Any]]:
        """With the joints as they were last read."""
        joints, emulator = self.arm.position, self._rig.emulator
        parts = [self.units.from_radians(joints)] if self.units else [joints, self.controller.tool(joints)]
        info = self.metronome.report()
        if emulator:
            self.scene = self._scene_info(emulator.ask("report"))
            info |= self.scene
        self._frames = self._rig.cameras.read()
        return {"state": np.concatenate(parts, dtype=np.float32)} | self._frames, info


def _speeds(max_speed: float | None, policy_speed: float | None) -> tuple[float, float]:
    """The limits of a policy and of a leader."""
    most = None if max_speed is None else check_number("max_speed", max_speed, above=0)
    if policy_speed is None:
        return most or POLICY_SPEED, most or LEADER_SPEED
    return min(check_number("policy_speed", policy_speed, above=0), most or math.inf), most or LEADER_SPEED


def _is_failing() -> bool:
    """Whether an exception is on its way up, or has ended the program whose exit is now closing the env."""
    return sys.exception() is not None or (hasattr(sys, "last_value") and not threading.main_thread().is_alive())
