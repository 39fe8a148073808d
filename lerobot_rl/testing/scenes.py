"""Changing what an emulator's cameras see: a bump, or another light. Each holds within `with`."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from lerobot_rl.emulator.server import Emulator


@contextlib.contextmanager
def bumped(emulator: Emulator, camera: str, axis: Sequence[float] | np.ndarray, degrees: float) -> Iterator[None]:
    """The camera is turned about an axis of its own: x tilts it, y pans it and z rolls it."""
    import mujoco

    pose = emulator._scene.model.camera(camera).quat
    turn = np.zeros(4)
    mujoco.mju_axisAngle2Quat(turn, np.divide(axis, np.linalg.norm(axis)), np.radians(degrees))
    with _restoring(emulator, pose):
        mujoco.mju_mulQuat(pose, pose.copy(), turn)
        yield


@contextlib.contextmanager
def relit(emulator: Emulator, gains: np.ndarray, direction: np.ndarray) -> Iterator[None]:
    """Every light's red, green and blue are scaled, and the lamp shines another way."""
    model = emulator._scene.model
    lights = model.light_diffuse, model.vis.headlight.ambient, model.vis.headlight.diffuse
    with _restoring(emulator, model.light_dir, *lights):
        model.light_dir[:] = direction / np.linalg.norm(direction)
        for light in lights:
            light *= gains
        yield


@contextlib.contextmanager
def _restoring(emulator: Emulator, *arrays: np.ndarray) -> Iterator[None]:
    saved = [array.copy() for array in arrays]
    emulator._webcams._drawn.clear()  # a scene at rest is not drawn again
    try:
        yield
    finally:
        for array, values in zip(arrays, saved, strict=True):
            array[:] = values
        emulator._webcams._drawn.clear()
