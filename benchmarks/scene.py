"""How often the scene check catches a bump or a swap on the emulator, and how often it stops a sound start.

python benchmarks/scene.py

For each set-up, 20 demonstrations begin with the cube in 20 places. Then the arm starts 20 times more, with the cube
in new places, and the cameras are read under each change. A cell has the starts at which the front camera, and the
wrist camera, made the run wait.
"""

import collections
import contextlib
import tempfile
import time
from collections.abc import Iterator

import numpy as np

from lerobot_rl.emulator.server import Emulator
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.robots.scene import Scene, shrunk
from lerobot_rl.testing.scenes import bumped, relit

STARTS = 20
CAMERAS = ("front", "wrist")
SETUPS = {
    "64 px": ("lift", [64, 64], False),
    "240 x 320": ("lift", [240, 320], False),
    "64 px, demonstrations from varied poses": ("lift", [64, 64], True),
    "64 px, the peg's scene, whose cameras slip at each start": ("insert", [64, 64], False),
}

Frames = dict[str, np.ndarray]


def photograph(env: RobotEnv) -> Frames:
    return {name: frame.transpose(2, 0, 1) for name, frame in env.rig.cameras.read().items()}


def changes(emulator: Emulator, env: RobotEnv, random: np.random.Generator) -> Iterator[tuple[str, Frames]]:
    def knocked(axis: np.ndarray) -> Frames:
        degrees = random.choice([-5, 5])
        with bumped(emulator, "front", axis, degrees), bumped(emulator, "wrist", axis, degrees):
            return photograph(env)

    def noisy(frames: Frames) -> Frames:
        return {name: random.normal(frame, 15).clip(0, 255).astype(np.uint8) for name, frame in frames.items()}

    plain = photograph(env)
    yield "new place", plain
    yield "noise of 15 levels", noisy(plain)
    gains = random.uniform(0.4, 1.4) * random.uniform(0.8, 1.2, 3)
    with relit(emulator, gains, np.array([*random.uniform(-1, 1, 2), -1])):
        yield "other light", photograph(env)
        yield "any axis, other light and noise", noisy(knocked(random.normal(size=3)))
    for name, axis in zip(("tilt", "pan", "roll", "any axis"), [*np.eye(3), random.normal(size=3)], strict=True):
        yield name, knocked(axis)
    yield "swap", {"front": plain["wrist"], "wrist": plain["front"]}


def first_frames(env: RobotEnv, random: np.random.Generator, *, varied: bool) -> Frames:
    """As from a leader arm, varied poses are some centimetres from home, and with any opening of the gripper."""
    taken = []
    for _ in range(STARTS):
        env.reset(seed=int(random.integers(2**32)))
        move = random.normal(0, 0.4, 4).clip(-1, 1)
        for action in [move] * 4 + [move * [0, 0, 0, 1]] * 2 if varied else []:
            env.step(action)
        taken.append(photograph(env))
    return {name: shrunk(np.stack([frames[name] for frames in taken])) for name in CAMERAS}


def measure(task: str, size: list[int], varied: bool) -> None:
    random = np.random.default_rng(2027)
    with contextlib.ExitStack() as stack:
        emulator = stack.enter_context(contextlib.closing(Emulator(scene=task, lockstep=True, image_size=size)))
        calibration = emulator.calibrate(f"{stack.enter_context(tempfile.TemporaryDirectory())}/arm.json")
        options = {"cameras": dict.fromkeys(CAMERAS, "emulator"), "image_size": None, "max_frame_age": 60}
        env = RobotEnv(port=emulator.port, calibration=calibration, timeout=2, reset_pause=0, reset_speed=4, **options)
        stack.callback(env.close)
        scene = Scene(first_frames(env, random, varied=varied))
        waits: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        seconds = []
        for _ in range(STARTS):
            for _ in range(3):
                env.step(random.uniform(-1, 1, 4))
            env.reset(seed=int(random.integers(2**32)))
            for change, frames in changes(emulator, env, random):
                began = time.process_time()
                waits[change].update(mismatch.camera for mismatch in scene.mismatches(frames))
                seconds.append(time.process_time() - began)
    for change, counts in waits.items():
        print(f"  {change:<34}{counts['front']:>3} /{counts['wrist']:>3}")
    print(
        f"  CPU time: {1000 * seconds[0]:.0f} ms at the first start, and {1000 * np.median(seconds):.0f} ms at others"
    )


if __name__ == "__main__":
    for title, setup in SETUPS.items():
        print(title, flush=True)
        measure(*setup)
