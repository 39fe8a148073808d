"""The scene's cameras, which show it a little late and a little noisy."""

import collections

import mujoco
import numpy as np

from lerobot_rl.emulator.scene import LiveScene
from lerobot_rl.envs.rendering import Renderer
from lerobot_rl.errors import ConfigError, suggestion

# Software multisampling takes three quarters of a large frame's time, for edges that shrinking it smooths anyway.
_LARGEST_MULTISAMPLED = 256  # pixels a side


class Webcams:
    """`note` and `moment` go with the physics, and `photograph`, which the physics does not wait for, in one thread.

    Args:
        size: Height and width.
        latency: Seconds by which a frame is behind the scene.
        noise: The standard deviation of each value, in levels of 255.
    """

    def __init__(self, scene: LiveScene, size: tuple[int, int], latency: float, noise: float, seed: int) -> None:
        self._scene, self._size, self._latency = scene, size, latency
        self._past: collections.deque[tuple[float, np.ndarray]] = collections.deque()
        self._still = mujoco.MjData(scene.model)
        self._renderer: Renderer | None = None
        self._drawn: dict[str, tuple[bytes, np.ndarray]] = {}
        self._random = np.random.default_rng(seed)
        # Each frame takes a random stretch of this, since drawing noise anew would cost more than drawing the scene.
        self._noise = self._random.normal(0, noise, 2 * 3 * size[0] * size[1]).round().astype(np.int16)

    def note(self, now: float) -> None:
        self._past.append((now, self._scene.data.qpos.copy()))
        while len(self._past) > 1 and self._past[1][0] <= now - self._latency:
            self._past.popleft()

    def moment(self) -> np.ndarray:
        """The state that a frame shows now. It is rounded, so that a scene at rest is not drawn again."""
        return self._past[0][1].round(4) + 0.0

    def photograph(self, camera: str, moment: np.ndarray) -> np.ndarray:
        """uint8 `[H, W, 3]`."""
        if camera not in (names := self._scene.camera_names):
            raise ConfigError(f"The emulator has no camera '{camera}'. {suggestion(camera, names)}")
        if self._renderer is None:
            if max(self._size) > _LARGEST_MULTISAMPLED:
                self._scene.model.vis.quality.offsamples = 0
            self._renderer = Renderer(self._scene.model, height=self._size[0], width=self._size[1], shadows=False)
        if camera not in self._drawn or self._drawn[camera][0] != moment.tobytes():
            self._still.qpos[:] = moment
            mujoco.mj_fwdPosition(self._scene.model, self._still)
            self._drawn[camera] = moment.tobytes(), self._renderer.render(self._still, camera)
        frame = self._drawn[camera][1]
        noise = self._noise[self._random.integers(frame.size) :][: frame.size]
        return (frame + noise.reshape(frame.shape)).clip(0, 255).astype(np.uint8)

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
