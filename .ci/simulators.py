"""A quick run of each simulator that is named: ours with their experts, and Gymnasium ids with random actions."""

import contextlib
import importlib.metadata
import sys
import tempfile
from pathlib import Path

import lerobot_rl as lr
from lerobot_rl.collect.demonstrations import ScriptedOperator
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.envs.registry import ENVS

EPISODES, STEPS = 3, 5


@contextlib.contextmanager
def emulated_arm():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Emulator(scene=True, lockstep=True)) as emulator:
        calibration = emulator.calibrate(Path(folder, "calibration.json"))
        with contextlib.closing(lr.make_env("robot", port=emulator.port, calibration=calibration, timeout=5)) as env:
            yield env


def check(name):
    with emulated_arm() if name == "emulator" else contextlib.closing(lr.make_env(name)) as env:
        if name in ENVS:
            episodes = lr.rollout(env, ScriptedOperator(name, env), EPISODES, seed=0)
            successes = sum(bool(episode["next", "success"].any()) for episode in episodes)
            assert successes > EPISODES / 2, f"the expert of {name} succeeded in {successes} of {EPISODES} episodes"
        replay = lr.ExperienceReplay(None, capacity=STEPS)
        list(lr.rollout(env, env.rand_action, max_steps=STEPS, replay=replay, seed=0))
        assert replay["observation", "state"].std(0).any(), f"nothing moved in {name}"
        assert name == "emulator" or env.render().std(), f"{name} drew a blank frame"
    print(f"{name}: ok", flush=True)


print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numpy", "mujoco", "gymnasium")))
for name in sys.argv[1:]:
    check(name)
