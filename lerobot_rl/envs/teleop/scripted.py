"""A scripted operator who watches a policy lift the cube or insert the peg, and helps when it gets nowhere."""

import math
from typing import Annotated, Any

import gymnasium
import numpy as np

from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.sim.panda import expert as panda_expert
from lerobot_rl.envs.sim.panda.pick import PandaPick
from lerobot_rl.envs.sim.so101 import expert as so101_expert
from lerobot_rl.envs.sim.so101 import insert_expert
from lerobot_rl.envs.sim.so101.lift import SimulatedSO101
from lerobot_rl.envs.sim.so101.peg import INSERTED_DEPTH
from lerobot_rl.errors import ConfigError, check_count, check_flag, check_number
from lerobot_rl.robot.inputs import Verdict

_PROGRESS = 0.003  # metres
_CUBE, _HOLE, _PEG = "cube_position", "hole_position", "peg_position"


class ScriptedTeleop:
    """An operator who judges the outcome and not the actions, so a policy that succeeds in its own way is left alone.

    What remains to be done is the tool's distance from the cube, less the cube's height; or the peg's distance from
    where it counts as inserted. The env's scripted expert takes over when that has grown or has stopped shrinking.
    With `drive`, it is in control from start to end.
    """

    def __init__(
        self,
        *,
        stray: Annotated[float, "metres that the policy may lose, from its best, before a takeover"] = 0.03,
        patience: Annotated[int, "steps that it may go without progress"] = 8,
        steps: Annotated[int, "the length of an episode's first takeover; the second is twice that, and so on"] = 5,
        drive: bool = False,
    ) -> None:
        self._stray = check_number("stray", stray, above=0)
        self._patience = check_count("patience", patience)
        self._steps = check_count("steps", steps)
        self.drive = check_flag("drive", drive)
        self.begin()

    def attach(self, env: gymnasium.Env) -> None:
        task = env.unwrapped
        emulated = isinstance(task, RobotEnv) and task.controller.by_tool and task.example_info.keys() & {_CUBE, _HOLE}
        if not (emulated or isinstance(task, SimulatedSO101 | PandaPick)):
            raise ConfigError(
                "The scripted operator has to see the cube or the hole, which it can in so101_lift, so101_insert, "
                "panda_pick, and the emulator under tool control. Elsewhere use teleop=keyboard, gamepad or leader."
            )
        self._expert = (panda_expert if isinstance(task, PandaPick) else so101_expert).expert_action

    def begin(self) -> None:
        self._best = math.inf
        self._stalled = self._helping = self._takeovers = 0

    def act(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        state = observation["state"]
        if _HOLE in info:
            remaining = float(np.linalg.norm(info[_HOLE] - (0, 0, INSERTED_DEPTH) - info[_PEG]))
        else:
            remaining = float(np.linalg.norm(state[-3:] - info[_CUBE]) - info[_CUBE][2])
        if remaining < self._best - _PROGRESS:
            self._best, self._stalled = remaining, 0
        else:
            self._stalled += 1
        if not self._helping and (self._stalled >= self._patience or remaining > self._best + self._stray):
            self._takeovers += 1
            self._helping = self._steps * self._takeovers
        if not (self._helping or self.drive):
            return None
        self._best, self._helping = math.inf, max(0, self._helping - 1)  # the policy starts afresh afterwards
        if _HOLE in info:
            return insert_expert.expert_action(state, info[_HOLE], info[_PEG])
        return self._expert(state, info[_CUBE])

    def verdict(self, ended: bool) -> Verdict | None:
        return None

    def close(self) -> None:
        pass
