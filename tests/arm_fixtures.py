"""Emulated arms, envs on them, and a terminal to type into."""

import contextlib
import os
import select
import sys
from pathlib import Path

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.envs.real.env import RobotEnv
from tests.keyboard_operator import Answers


@pytest.fixture
def closing():
    """Closes what it is given when the test ends, last first."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def rig(closing, tmp_path):
    """Makes a calibrated emulator, in lockstep unless told otherwise, and returns it with the options that reach it."""

    def make(arm="so101", scene=False, **options):
        emulator = closing(Emulator(arm, scene=scene, **{"image_size": 32, "lockstep": True} | options))
        calibration = emulator.calibrate(tmp_path / f"{Path(emulator.port).name}.json")
        return emulator, {"port": emulator.port, "arm": arm, "calibration": calibration, "timeout": 0.2}

    return make


@pytest.fixture
def robot(rig, closing):
    """Makes an emulator, and a quick env on it."""

    def make(arm="so101", scene=False, emulated=None, **options):
        emulator, reach = rig(arm, scene, **emulated or {})
        quick = {"fps": 50, "max_speed": 7.5, "reset_speed": 20, "reset_pause": 0, "max_frame_age": 60}
        return emulator, closing(lr.make_env("robot", **reach | quick | options))

    return make


@pytest.fixture
def arm_env(rig, closing):
    """Makes an emulator, and the plain Gymnasium env on it, with its defaults."""

    def make(arm="so101", scene=False, emulated=None, **options):
        emulator, reach = rig(arm, scene, **emulated or {})
        env = closing(RobotEnv(**reach | options))
        env.np_random = np.random.default_rng(0)  # which places the cube, on which a sinking arm may land
        return emulator, env

    return make


@pytest.fixture
def type_keys(monkeypatch):
    """Makes a pseudo-terminal the input, and returns a function that types into it and waits for the keys to land."""
    ours, theirs = os.openpty()
    with os.fdopen(theirs) as terminal, os.fdopen(ours, "wb", buffering=0) as keys:
        monkeypatch.setattr(sys, "stdin", terminal)
        yield lambda text: text and keys.write(text.encode()) and select.select([terminal], [], [], 30)


@pytest.fixture
def answers(monkeypatch, type_keys):
    return Answers(monkeypatch, type_keys)
