"""Running a simulator in real time, so that a person can follow it."""

from typing import Any

import gymnasium

from lerobot_rl.robots.metronome import Metronome


class Paced(gymnasium.Wrapper):
    """Ends each step on a beat. `info["pace"]` has its measured `timestamp` within the episode, and `late`."""

    gives_reward = False

    def __init__(self, env: gymnasium.Env, fps: float) -> None:
        super().__init__(env)
        self.metronome = Metronome(fps)
        self.example_info = self.metronome.report()

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        self.metronome.start()
        return observation, info | self.metronome.report()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.metronome.wait()
        return observation, reward, terminated, truncated, info | self.metronome.report()
