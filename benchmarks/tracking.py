"""How the controller holds and tracks on the emulator's heavy arm, in lockstep, so that no figure depends on the CPU.

python benchmarks/tracking.py [tool] [leader]

It runs at 10 and 30 fps. Drift is the most in 10 s of zero actions. A move is five steps of 7 mm, each way along each
axis. Lag is the most by which any of five joints trails a scripted leader that sweeps it at 1.8 rad/s, at 30 fps.
"""

import contextlib
import itertools
import os
import sys
import tempfile

import numpy as np

import lerobot_rl as lr
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.testing.arm_trials import drift, leader_lag, lifts, moves

SERVOS = list(itertools.product((16, 32), (5, 7.4)))
SLOW = {"max_speed": 0.3, "reset_speed": 0.2}  # the checklist's


@contextlib.contextmanager
def emulated(**options):
    with tempfile.TemporaryDirectory() as scratch, Emulator(lockstep=True, **options) as emulator:
        yield emulator, {"port": emulator.port, "calibration": emulator.calibrate(f"{scratch}/arm.json"), "timeout": 1}


def tool():
    for (p_gain, volts), fps in itertools.product(SERVOS, (10, 30)):
        line = f"P {p_gain}, {volts} V, {fps} fps:"
        with emulated(volts=volts) as (_, reach):
            for name, speeds in {"normal": {}, "slow": SLOW}.items():
                with contextlib.closing(RobotEnv(**reach, p_gain=p_gain, fps=fps, hold=True, **speeds)) as env:
                    drifted, covered = 1000 * drift(env, seconds=10), 1000 * np.array(moves(env, axes=range(3)))
                    line += f" {name}: drift {drifted:.2f} mm, moves {covered.min():.1f}-{covered.max():.1f} mm"
                    line += "" if speeds else f", droop {1000 * env.controller.droop:.0f} mm, {lifts(env, 10)} of 10;"
        print(line, flush=True)


def leader():
    os.dup2(os.openpty()[1], 0)  # the leader's keys are read from a terminal
    for p_gain, volts in SERVOS:
        with emulated(scene=False) as (hand, held), emulated(volts=volts) as (_, reach):
            options = {"control": "joints", "fps": 30, "p_gain": p_gain, "reset_pause": 0}
            with contextlib.closing(
                lr.make_env("robot", **reach, **options, teleop={"name": "leader", "drive": True, **held})
            ) as env:
                lags = []
                for joint, sweep in enumerate((1.2, 0.7, 0.7, 1.2, 1.2)):
                    hand.mechanism.angles[:] = 0, -0.5, -0.5, 0, 0, 0  # from which no sweep meets the table
                    lags.append(leader_lag(hand, env.gymnasium_env, 1.8, joint, sweep))
        print(
            f"P {p_gain}, {volts} V: the worst lag of each joint, in frames: {np.round(lags, 1).tolist()}", flush=True
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tool, leader)}
    for name in sys.argv[1:] or parts:
        parts[name]()
