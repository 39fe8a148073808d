"""The whole chain against the ideal emulated arm: cameras, a learned reward, takeovers, an actor and a learner.

    python benchmarks/chain.py [classifier] [arm] [--folder runs/benchmarks]

The classifier learns from episodes of the simulator, whose scene the emulator shares, because those need no real time.

The classifier gets 600 episodes, most of them failures of the scripted operator. `experiment=robot_hil` then learns
from two 64 px cameras and 20 demonstrations, and the emulator judges the final score.
"""

import argparse
import json
import subprocess
from pathlib import Path

import torch
from commands import COMMAND, command

import lerobot_rl as lr


def classifier(folder):
    """Mostly failures of an operator who misjudges the cube's place, and so misses, nudges or drops it."""
    recording = "record", "env.cameras=true", "noise=0.3", f"output_dir={folder / 'judged'}"
    command(*recording, "episodes=480", "misjudge=0.03")
    command(*recording, "episodes=120")
    command("classifier", folder / "judged", "stages=2", f"output_dir={folder / 'classifier'}")


def arm(folder):
    with subprocess.Popen([COMMAND, "emulate", "ideal=true"], stdout=subprocess.PIPE, text=True) as emulator:
        try:
            port, calibration = emulator.stdout.readline().split()[-1], folder / "arm.json"
            calibrating = [COMMAND, "calibrate", f"port={port}", f"calibration={calibration}"]
            subprocess.run(calibrating, input=b"\n\n", check=True)
            robot = [f"env.port={port}", f"env.calibration={calibration}"]
            cameras = ["env.cameras.front=emulator", "env.cameras.wrist=emulator"]
            command("record", "env=robot", *robot, *cameras, "noise=0.1", f"output_dir={folder / 'demonstrations'}")
            data = [f"dataset.path={folder / 'demonstrations'}", f"classifier={folder / 'classifier'}"]
            learning = ["teleop=scripted", "env.emulator_reward=false", f"output_dir={folder / 'run'}"]
            command("hil", "experiment=robot_hil", *robot, *cameras, *data, *learning)
            scoring = ["env.emulator_reward=true", "eval.episodes=25", f"output_dir={folder / 'eval'}"]
            command("eval", f"checkpoint={folder / 'run'}", *robot, *scoring)
        finally:
            emulator.terminate()
    episodes = list(lr.load_dataset(folder / "run/replay").episodes())
    periods = torch.cat([episode["timestamp"][:, 0].diff() for episode in episodes])
    print(f"{len(periods):,} periods: {1 / periods.mean():.2f} Hz, {(periods > 0.11).float().mean():.2%} over 110 ms")
    for name, part in {"first": episodes[:20], "last": episodes[-20:]}.items():
        steps = torch.cat(part)
        rate = steps["intervention"].float().mean()
        print(f"The {name} 20 episodes: {steps['next', 'success'].sum()} rewarded, {rate:.0%} of steps taken over")
    scores = json.loads((folder / "eval/eval.json").read_text())
    print(f"Unaided, by the emulator's own judgement: {scores['pc_success']:.0f}%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["classifier", "arm"])
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmarks"))
    arguments = parser.parse_args()
    for part in arguments.parts:
        {"classifier": classifier, "arm": arm}[part](arguments.folder.absolute() / "chain")
