"""Headless MuJoCo rendering with nothing to configure.

Importing this module imports neither MuJoCo nor OpenGL, since MuJoCo fixes its backend when it is first imported.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import subprocess
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from lerobot_rl.errors import RenderingError

if TYPE_CHECKING:
    import mujoco

NO_OPENGL = (
    "Rendering needs OpenGL, and none works here. On Debian or Ubuntu: "
    "apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri. If you have set MUJOCO_GL, try without it."
)

_HEADLESS = ("egl", "osmesa")
_DISABLED = ("disable", "disabled", "off", "false", "0")  # MuJoCo's own spellings
_PROBE = """
import mujoco
context = mujoco.GLContext(16, 16)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string(
    "<mujoco><visual><quality shadowsize='0' offsamples='0'/></visual></mujoco>"), 50).free()
context.free()
"""


def choose_backend() -> None:
    """Set `MUJOCO_GL` to a backend that works, so that MuJoCo imports on any machine and renders wherever it can.

    The user's own setting stays. So does MuJoCo's default on macOS, on Windows and with a working display. Otherwise
    it is EGL, else OSMesa, else `disable`. Child processes inherit the choice. Calling again costs nothing.

    Call it before `mujoco` is first imported. `Renderer` and Gymnasium's envs still render after a late call, but
    `mujoco.Renderer` keeps the backend that it was imported with.
    """
    if sys.platform != "linux":
        return
    backend = _backend()
    if not backend:
        has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if not (has_display and _works("glfw")):
            os.environ["MUJOCO_GL"] = next(filter(_works, _HEADLESS), "disable")
    elif backend in _HEADLESS and "mujoco" not in sys.modules and not _works(backend):
        # Importing MuJoCo crashes if the backend's library is missing, which would take the physics down with it.
        setting, os.environ["MUJOCO_GL"] = os.environ["MUJOCO_GL"], "disable"
        try:
            importlib.import_module("mujoco")
        finally:
            os.environ["MUJOCO_GL"] = setting


def require_opengl() -> None:
    """Raise `RenderingError` unless MuJoCo can render here. Without this check, a missing display can abort Python."""
    choose_backend()
    backend = _backend()
    if backend in _DISABLED or (sys.platform == "linux" and not _works(backend or "glfw")):
        raise RenderingError(NO_OPENGL)


@contextlib.contextmanager
def context_kept() -> Iterator[None]:
    """Pause the garbage collector. If it freed a forgotten env, the OpenGL context in use would cease to be current."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Renderer:
    """Draws a model's cameras at one size, in an OpenGL context of its own. Use it from one thread.

    Unlike `mujoco.Renderer`, it works whenever `mujoco` was imported, and exits quietly if it was never closed.

    Raises:
        RenderingError: There is no OpenGL.
    """

    @context_kept()
    def __init__(self, model: "mujoco.MjModel", *, width: int, height: int, shadows: bool) -> None:
        require_opengl()
        import mujoco

        # A context sizes its buffers from the model when it is made, and does not look again.
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        try:
            gl = _context_class()(width, height)
            gl.make_current()
            self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except Exception as error:  # every backend has its own error types
            raise RenderingError(f"OpenGL could not set up a {width}x{height} image: {error}") from error
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        # Only the finalizer owns `gl`: an OSMesa context that lives until Python shuts down prints a traceback.
        self._gl = weakref.proxy(gl)
        self._free = weakref.finalize(self, _free, gl, self._context)
        del gl  # PyOpenGL's first import can keep this frame alive
        # Exit handlers run last first, so this one precedes the one with which MuJoCo has just arranged to end EGL.
        atexit.register(self._free)

        self._model = model
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._options = mujoco.MjvOption()
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._scene = mujoco.MjvScene(model, maxgeom=model.ngeom + 100)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = shadows

    @context_kept()
    def render(self, data: "mujoco.MjData", camera: str) -> np.ndarray:
        """A new uint8 `[H, W, 3]` image of `data` through the named camera."""
        import mujoco

        if not self._free.alive:
            raise RenderingError("This renderer is closed.")
        self._camera.fixedcamid = self._model.camera(camera).id
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, data, self._options, None, self._camera, everything, self._scene)
        image = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        self._gl.make_current()
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        mujoco.mjr_readPixels(image, None, self._viewport, self._context)
        return image[::-1].copy()  # OpenGL's first row is the bottom one

    def close(self) -> None:
        """Free the context. Other renderers are not affected, and closing twice is harmless."""
        self._free()
        atexit.unregister(self._free)


def _backend() -> str:
    return os.environ.get("MUJOCO_GL", "").strip().lower()


@functools.cache
def _works(backend: str) -> bool:
    """Try a backend in another process: a broken driver can crash or hang, and PyOpenGL loads only one per process."""
    environment = {**os.environ, "MUJOCO_GL": backend, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-c", _PROBE]
    try:
        probe = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except subprocess.TimeoutExpired:
        return False
    return probe.returncode == 0


def _context_class() -> Any:
    backend = _backend()
    return importlib.import_module(f"mujoco.{backend}" if backend in _HEADLESS else "mujoco").GLContext


@context_kept()
def _free(gl: Any, context: "mujoco.MjrContext") -> None:
    # MuJoCo deletes buffers by number in whichever context is current, so that must be their own.
    gl.make_current()
    context.free()
    gl.free()
