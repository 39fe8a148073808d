"""Tiny envs whose every value can be predicted from their seeds."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

import lerobot_rl as lr
from lerobot_rl.errors import RenderingError
from lerobot_rl.upstream import declare_native_autoreset


class Countdown(gymnasium.Env):
    """Terminates after 2 to 6 steps, in success if that number is even. Every reward is negative."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode: str = "rgb_array") -> None:
        self.render_mode = render_mode
        self.resets = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.resets += 1
        self.length, self.time = int(self.np_random.integers(2, 7)), 0
        return np.array([self.length, 0.0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        assert self.time < self.length, "stepped after the end"
        self.time += 1
        end = self.time == self.length
        info = {"is_success": end and self.length % 2 == 0, "effort": float(action[0]), "note": "text"}
        return np.array([self.length, self.time], float), -self.time - abs(float(action[0])), end, False, info

    def render(self) -> Any:
        return np.full((84, 84, 3), 40 * self.time, np.uint8)


class Blind(Countdown):
    def render(self) -> Any:
        raise RenderingError("Install a driver.")


class Endless(gymnasium.Env):
    """Observes how many steps it has taken, and never ends."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.time += 1
        return np.array([self.time], np.float32), 0.0, False, False, {}


class NativeCountdown(EnvBase):
    """Three of `Countdown` in one tensor, as a simulator on a GPU has them. It always steps them all.

    With `autoreset`, an env that ends shows its next start in the same step, as Isaac Lab's do.
    """

    def __init__(self, autoreset: bool = False) -> None:
        super().__init__(batch_size=[3])
        self.observation_spec = Composite({("observation", "state"): Unbounded((3, 2))}, shape=[3])
        self.action_spec = Bounded(-1, 1, (3, 1))
        self._autoreset = autoreset
        self._state = torch.zeros(3, 2)
        if autoreset:
            declare_native_autoreset(self)

    def _set_seed(self, seed: int | None) -> None:
        """It draws from torch's global generator."""

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDict:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        self._restart(torch.ones(3, 1, dtype=torch.bool) if mask is None else mask)
        return TensorDict({("observation", "state"): self._state}, [3])

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        assert (self._state[:, 1] < self._state[:, 0]).all(), "stepped after the end"
        self._state = self._state + torch.tensor([0, 1])
        done = self._state[:, 1:] == self._state[:, :1]
        if self._autoreset:
            self._restart(done)
        reward = -tensordict["action"].abs()
        return TensorDict({("observation", "state"): self._state, "reward": reward, "terminated": done}, [3])

    def _restart(self, mask: torch.Tensor) -> None:
        starts = torch.randint(2, 7, (3, 1)) * torch.tensor([1.0, 0.0])
        self._state = torch.where(mask, starts, self._state)


def countdown(**options: Any) -> EnvBase:
    return lr.make_env(Countdown, **options)


def scripted(step: TensorDictBase) -> TensorDictBase:
    return step.set("action", step["observation", "state"][..., :1] / 8)


class Reach(gymnasium.Env):
    """Three steps in which to move a point from ±1 to 0, with actions from 0 to 4, of which 2 stands still.

    With `camera`, the point is seen only as a bright bar. With `gripper`, a last action of 4 earns 1 while the point is
    on the right, and does nothing on the left.
    """

    step_limit = 3

    def __init__(self, camera: bool = False, gripper: bool = False) -> None:
        self.camera, self.gripper = camera, gripper
        self.observation_space = spaces.Box(0, 255, (32, 32, 3), np.uint8) if camera else spaces.Box(-9, 9, (1,))
        self.action_space = spaces.Box(0, 4, (1 + gripper,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.time = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 1), 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        bonus = float(self.gripper and action[-1] > 3 and self.place > 0)
        self.place, self.time = float(np.clip(self.place + (action[0] - 2) / 2, -1, 1)), self.time + 1
        return self.observe(), bonus - abs(self.place), False, self.time == self.step_limit, {}

    def observe(self) -> np.ndarray:
        if not self.camera:
            return np.array([self.place], np.float32)
        frame = np.zeros((32, 32, 3), np.uint8)
        frame[:, round(12 + 12 * self.place) :][:, :8] = 255
        frame[0, 0] = self.np_random.integers(256, size=3)  # so that no two are the same
        return frame


class Webcam(gymnasium.Env):
    """Frames that are large and not square: a smooth picture, whose top left corner has the time as its shade."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, steps: int = 6, width: int = 300) -> None:
        self.steps, self.observation_space = steps, spaces.Box(0, 255, (150, width, 3), np.uint8)
        self.picture = (np.indices((150, width, 3))[:2].sum(0) // 8 * 3).astype(np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.time = 0
        return self.picture, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.time += 1
        return self.picture + np.uint8(self.time), 0.0, False, self.time == self.steps, {}


def random_play(folder: Path, env: Any, episodes: int) -> lr.ExperienceReplay:
    replay = lr.ExperienceReplay(folder, capacity=10_000)
    replay.extend(torch.cat(list(lr.rollout(env, None, episodes, seed=0))))
    return replay


gymnasium.register("Reach-v0", f"{__name__}:Reach")
