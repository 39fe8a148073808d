"""What our simulators share: their options, cameras, videos and checks."""

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.rendering import Renderer
from lerobot_rl.envs.sim.meshes import coarsened
from lerobot_rl.envs.steps import Observation, checked_action
from lerobot_rl.errors import ConfigError, check_count, check_flag


class Simulator(gymnasium.Env):
    """A MuJoCo scene, observed as `state` with either images or `environment_state`.

    OpenGL is first needed when a frame is. A subclass sets `model` and `data`, and counts `steps` from each reset.
    """

    camera_names: dict[str, str]
    """The model's camera for each image in the observation."""
    video_camera: str
    view_width: float
    """About how many metres an image spans at the robot's distance."""
    video_size = 320
    shadows = False

    model: mujoco.MjModel
    data: mujoco.MjData
    action_space: spaces.Box

    def __init__(
        self, *, state_size: int, environment_size: int, cameras: bool, image_size: int, render_mode: str | None
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ConfigError(f"render_mode must be 'rgb_array' or None, not {render_mode!r}.")
        self.render_mode = render_mode
        self.steps: int | None = None
        self._cameras = check_flag("cameras", cameras)
        self._image_size = size = check_count("image_size", image_size)
        self._renderers: dict[bool, Renderer] = {}

        observed: dict[str, spaces.Space] = {"state": spaces.Box(-np.inf, np.inf, (state_size,), np.float32)}
        if cameras:
            observed |= {name: spaces.Box(0, 255, (size, size, 3), np.uint8) for name in self.camera_names}
        else:
            observed["environment_state"] = spaces.Box(-np.inf, np.inf, (environment_size,), np.float32)
        self.observation_space = spaces.Dict(list(observed.items()))  # a list keeps its order; a dict is sorted

    def render(self) -> np.ndarray | None:
        """A uint8 `[H, W, 3]` frame. Raises `RenderingError` where there is no OpenGL."""
        if self.render_mode is None:
            return None
        if self.steps is None:
            raise gymnasium.error.ResetNeeded("Call reset before render.")
        return self._renderer(video=True).render(self.data, self.video_camera)

    def close(self) -> None:
        """Free the renderers. They are made again if the env is used afterwards."""
        while self._renderers:
            self._renderers.popitem()[1].close()

    def _renderer(self, *, video: bool) -> Renderer:
        if video not in self._renderers:
            self._renderers[video] = self._open_renderer(video=video)
        return self._renderers[video]

    def _open_renderer(self, *, video: bool) -> Renderer:
        size = self.video_size if video else self._image_size
        model = coarsened(self.model, self.view_width / size / 3)  # detail under a third of a pixel
        return Renderer(model, width=size, height=size, shadows=self.shadows)

    def _observation(self, state: np.ndarray, environment_state: np.ndarray) -> Observation:
        observation = {"state": state.astype(np.float32)}
        if self._cameras:
            draw = self._renderer(video=False).render
            return observation | {name: draw(self.data, camera) for name, camera in self.camera_names.items()}
        return observation | {"environment_state": environment_state.astype(np.float32)}

    def _accept(self, action: np.ndarray) -> tuple[np.ndarray, int]:
        """Count a step, and return its clipped action and its number. A refused action changes nothing."""
        if self.steps is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        action = checked_action(action, self.action_space)
        self.steps += 1
        return action, self.steps


def ramp(value: float, zero: float, one: float) -> float:
    """0 at `zero`, 1 at `one`, linear between them and flat beyond."""
    return min(max((value - zero) / (one - zero), 0.0), 1.0)
