"""Frames from a Gymnasium env, with the pitfalls of its MuJoCo renderer removed."""

import atexit
import weakref
from typing import Any

import gymnasium
import numpy as np

from lerobot_rl.envs.rendering import context_kept, require_opengl
from lerobot_rl.errors import RenderingError

_GYMNASIUM_SIZE = 480  # pixels; the default of its MuJoCo envs
_VIDEO_SIZE = 256


class Display:
    """Renders an env, and closes it at the latest when Python exits."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env
        self._renderer: Any = getattr(env.unwrapped, "mujoco_renderer", None)
        self._has_rendered = False
        self.close = weakref.finalize(self, _close, env, self._renderer)

    def reset(self, **options: Any) -> Any:
        """The env's own, which may draw its observation."""
        if self._renderer is None:
            return self._env.reset(**options)
        with context_kept():
            _activate(self._renderer)
            return self._env.reset(**options)

    def step(self, action: Any) -> Any:
        """The env's own. One that draws its observations has had a viewer since its reset."""
        if getattr(self._renderer, "viewer", None) is None:
            return self._env.step(action)
        with context_kept():
            _activate(self._renderer)
            return self._env.step(action)

    @context_kept()
    def render(self) -> np.ndarray:
        if self._renderer:
            require_opengl()
            if self._renderer.viewer is None:  # so these frames are for videos only, not observations
                self._make_cheap()
        _activate(self._renderer)
        try:
            frame: Any = self._env.render() if self._env.render_mode == "rgb_array" else None
        except gymnasium.error.DependencyNotInstalled as error:
            raise RenderingError(str(error)) from error
        if frame is None:
            raise RenderingError("This env does not render frames.")
        if not self._has_rendered:
            # Exit handlers run last first, so this one now precedes the one with which MuJoCo ends EGL.
            atexit.register(self.close)
            self._has_rendered = True
        return np.hstack(frame) if isinstance(frame, list) else np.asarray(frame)

    def _make_cheap(self) -> None:
        """In software OpenGL, a frame's time goes to its pixels, and to antialiasing, shadows and reflections."""
        renderer = self._renderer
        renderer.model.vis.quality.offsamples = 0
        renderer.model.vis.quality.shadowsize = 0  # or each context would clear a large map for them
        renderer.model.light_castshadow[:] = 0
        renderer.model.mat_reflectance[:] = 0
        asked = getattr(self._env.unwrapped.spec, "kwargs", {})
        if renderer.width == renderer.height == _GYMNASIUM_SIZE and not asked.keys() & {"width", "height"}:
            renderer.width = _VIDEO_SIZE
            renderer.height = _VIDEO_SIZE


def _activate(renderer: Any) -> bool:
    """Gymnasium draws in whichever OpenGL context is current, which with two envs may be the other's."""
    if offscreen := hasattr(getattr(renderer, "viewer", None), "opengl_context"):
        renderer.viewer.make_context_current()
    return offscreen


def _close(env: gymnasium.Env, renderer: Any) -> None:
    # Left to the garbage collector, its buffers would be freed in another env's context, and blank that one's frames.
    with context_kept():
        if _activate(renderer):
            renderer.viewer.con.free()
    env.close()
