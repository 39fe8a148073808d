"""A scripted operator who watches a policy lift the cube or insert the peg, and helps when it gets nowhere."""

import collections
import math
from typing import Annotated, Any

import gymnasium
import numpy as np

from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.sim.panda import expert as panda_expert
from lerobot_rl.envs.sim.panda.pick import PandaPick
from lerobot_rl.envs.sim.so101 import expert as so101_expert
from lerobot_rl.envs.sim.so101 import insert_expert
from lerobot_rl.envs.sim.so101.lift import FPS, SimulatedSO101
from lerobot_rl.envs.sim.so101.peg import INSERTED_DEPTH
from lerobot_rl.envs.teleop.scripted_habits import DECISION, Habits
from lerobot_rl.envs.teleop.scripted_leader import ScriptedLeader
from lerobot_rl.errors import ConfigError, check_count, check_flag, check_number
from lerobot_rl.robots.inputs import OutcomeKey
from lerobot_rl.robots.pair import arms_of
from lerobot_rl.robots.so101 import WORKSPACE

_PROGRESS = 0.003  # metres
_REACTION = 0.3  # seconds for which a success must last before the key is pressed
_CUBE, _HOLE, _PEG = "cube_position", "hole_position", "peg_position"


class ScriptedTeleop:
    """An operator who judges the outcome and not the actions, so a policy that succeeds in its own way is left alone.

    What remains to be done is the tool's distance from the cube, less the cube's height; or the peg's distance from
    where it counts as inserted. The env's scripted expert takes over when that has grown or has stopped shrinking.
    With `drive`, it is in control from start to end.

    On the emulator under `control=joints` it stands in for a person with a leader arm. It counts in tenths of a second
    in place of steps. Its success key is then the only reward, and it presses the failure key if the cube is lost
    or a policy's time is up. With a pair, each arm has its own cube, and both must be lifted.

    With `humanlike`, it has the `Habits` of a person, and takes longer to take over, to let go and to press a key.
    """

    def __init__(
        self,
        *,
        stray: Annotated[float, "metres that the policy may lose, from its best, before an intervention"] = 0.03,
        patience: Annotated[int, "steps that it may go without progress; by joints, tenths of a second"] = 8,
        steps: Annotated[int, "the length of an episode's first intervention; the second is twice that, and so on"] = 5,
        noise: Annotated[float, "by joints, how far its hand's speed wanders, as a share of 10 cm/s"] = 0.1,
        humanlike: Annotated[bool, "by joints, wait, pause, react late, grasp in two ways, and sometimes fail"] = False,
        drive: bool = False,
    ) -> None:
        self._stray = check_number("stray", stray, above=0)
        self._patience = check_count("patience", patience)
        self._steps = check_count("steps", steps)
        self._noise = check_number("noise", noise, least=0)
        self._is_humanlike = check_flag("humanlike", humanlike)
        self._reaction = DECISION if humanlike else _REACTION
        self.drive = check_flag("drive", drive)
        self._robot: RobotEnv | None = None
        self._leaders: dict[str, ScriptedLeader] = {}  # by the prefix of each arm's names
        self.begin()

    def attach(self, env: gymnasium.Env) -> None:
        task = env.unwrapped
        arms = dict(zip(task.robot.ports, arms_of(task.robot), strict=False)) if isinstance(task, RobotEnv) else {}
        seen = getattr(task, "example_info", {})
        emulated = arms and all(side + _CUBE in seen or side + _HOLE in seen for side in arms)
        if not (emulated or isinstance(task, SimulatedSO101 | PandaPick)):
            raise ConfigError(
                "The scripted operator has to see the cube or the hole, which it can in so101_lift, so101_insert, "
                "panda_pick and the emulator. Elsewhere use teleop=keyboard, gamepad or leader."
            )
        self._expert = (panda_expert if isinstance(task, PandaPick) else so101_expert).expert_action
        if isinstance(task, RobotEnv) and not task.robot.by_tool:
            self._robot = task
            self._leaders = {side: ScriptedLeader(task, arm, self._noise) for side, arm in arms.items()}
            task.emulator_reward = False
            steps_a_tenth = 1 / (FPS * task.metronome.period)
            self._patience, self._steps = (max(round(n * steps_a_tenth), 1) for n in (self._patience, self._steps))
        if self._is_humanlike and not (list(self._leaders) == [""] and _CUBE in seen):
            raise ConfigError("teleop.humanlike=true is for one emulated arm that lifts the cube, with control=joints.")

    @property
    def gives_reward(self) -> bool:
        return self._robot is not None

    def begin(self) -> None:
        self._best = math.inf
        self._stalled = self._helping = self._interventions = self._succeeding = 0
        self._in_control = False
        self._habits: Habits | None = None
        self._decisions: collections.deque[bool] = collections.deque()  # whether to help, in the steps to come
        if self._is_humanlike and self._robot:
            period = self._robot.metronome.period
            self._habits = Habits(self._robot.np_random, period, is_demonstration=self.drive)
            self._decisions.extend([self.drive] * round(DECISION / period))

    def act(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        states = {side: leader.state() for side, leader in self._leaders.items()} or {"": observation["state"]}
        scenes = {side: {name: info.get(side + name) for name in (_CUBE, _HOLE, _PEG)} for side in states}
        remaining = sum(_remaining(states[side], scenes[side]) for side in states)
        self._decisions.append(self._helps(remaining))
        was_in_control, self._in_control = self._in_control, self._decisions.popleft()
        if self._habits:
            self._habits.watch(states[""], info[_CUBE])
        if not self._in_control:
            return None
        if not was_in_control:
            self._take_hold()
        if self._habits:
            return self._leaders[""].action(*self._habits.motion())
        moves = {side: self._move(states[side], scenes[side]) for side in states}
        if not self._leaders:
            return moves[""]
        return np.concatenate([leader.action(moves[side]) for side, leader in self._leaders.items()])

    def outcome_key(self, ended: bool) -> OutcomeKey | None:
        if self._robot is None:
            return None
        scene = self._robot.scene
        self._succeeding = self._succeeding + 1 if scene.get("lifted") or scene.get("inserted") else 0
        if self._succeeding >= round(self._reaction / self._robot.metronome.period) + 1 or (ended and self._succeeding):
            return OutcomeKey.SUCCESS
        cubes = [position for name, position in scene.items() if name.endswith(_CUBE)]
        gives_up = self._habits is not None and self._habits.gives_up and not self._succeeding
        if (ended and not self.drive) or gives_up or any(map(_is_out_of_reach, cubes)):
            return OutcomeKey.FAILURE
        return None

    def close(self) -> None:
        pass

    def _take_hold(self) -> None:
        for leader in self._leaders.values():
            leader.take_hold()
            if self._habits:
                self._habits.take_hold(leader.turn())

    def _move(self, state: np.ndarray, scene: dict[str, Any]) -> np.ndarray:
        if scene[_HOLE] is not None:
            return insert_expert.expert_action(state, scene[_HOLE], scene[_PEG])
        return self._expert(state, scene[_CUBE])

    def _helps(self, remaining: float) -> bool:
        if remaining < self._best - _PROGRESS or self._succeeding:
            self._best, self._stalled = remaining, 0
        else:
            self._stalled += 1
        if not self._helping and (self._stalled >= self._patience or remaining > self._best + self._stray):
            self._interventions += 1
            self._helping = self._steps * self._interventions
        if not (self._helping or self.drive):
            return False
        self._best, self._helping = math.inf, max(0, self._helping - 1)  # the policy starts afresh afterwards
        return True


def _remaining(state: np.ndarray, scene: dict[str, Any]) -> float:
    if scene[_HOLE] is not None:
        return float(np.linalg.norm(scene[_HOLE] - (0, 0, INSERTED_DEPTH) - scene[_PEG]))
    return float(np.linalg.norm(state[-3:] - scene[_CUBE]) - scene[_CUBE][2])


def _is_out_of_reach(cube: np.ndarray) -> bool:
    """Whether it lies on the table further outside the workspace than the open jaws span."""
    low, high = WORKSPACE[:, :2]
    return bool(cube[2] < 0.02 and np.abs(cube[:2] - cube[:2].clip(low, high)).max() > 0.02)
