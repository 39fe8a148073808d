"""Our exports in the real LeRobot: they open, show the right frames, and replay the same motion on our emulator.

    python benchmarks/lerobot_check.py PYTHON

PYTHON is the interpreter of an environment that has `lerobot[dataset,feetech,dynamixel]`. The exit status is 1 if a
check fails.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch

import lerobot_rl as lr
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.testing import lerobot_arm, videos

TASK = 'Wave, "gently"'
STEPS, FPS = 120, 30
SWING = torch.tensor([0.3, 0.12, 0.12, 0.2, 0.25, 0.4])  # of half of each joint's range

OPEN = """
import json, sys, numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
root, backend, out = sys.argv[1:]
data = LeRobotDataset("local/export", root=root, video_backend=backend)
order = np.random.default_rng(0).permutation(len(data))
rows = [row for _, row in sorted((int(index), data[int(index)]) for index in order)]
keys = ["action", "observation.state", *data.meta.camera_keys]
np.savez(out, **{key: np.stack([row[key].numpy() for row in rows]) for key in keys})
print(json.dumps({"robot": data.meta.robot_type, "names": data.meta.names["action"],
                  "tasks": list(dict.fromkeys(row["task"] for row in rows)), "stats": list(data.meta.stats["action"])}))
"""


def in_lerobot(python, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([python, *map(str, arguments)], env=environment, input="", capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"LeRobot failed:\n{done.stderr[-3000:]}")
    return done.stdout


def opened(python, root, backend="pyav"):
    said = json.loads(in_lerobot(python, "-c", OPEN, root, backend, out := root.with_suffix(".npz")).splitlines()[-1])
    return said, dict(np.load(out))


@contextlib.contextmanager
def traced(emulator):
    """Yields a list that fills with the goal and the position, in ticks, at the moment that each goal arrives."""
    trace, done = [], threading.Event()

    def watch():
        while not done.wait(0.002):
            with emulator.lock:
                now = [[servo[name] for servo in emulator.servos.values()] for name in ("goal", "position")]
            if not trace or now[0] != trace[-1][0]:
                trace.append(now)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield trace
    finally:
        done.set()
        thread.join()


def wave(step):
    return step.set("action", SWING * torch.sin(step["step_count"] / 14))


def replay(python, kind, folder):
    """Record by joints, export, and have LeRobot's own command play the export."""
    with contextlib.closing(Emulator(kind, image_size=64)) as emulator:
        calibration = emulator.calibrate(folder / f"{kind}.json")
        cameras = {"front": "emulator"} if kind == "so101" else None
        options = {"arm": kind, "calibration": calibration, "cameras": cameras, "timeout": 0.5, "max_frame_age": 5}
        options |= {"control": "joints", "fps": FPS, "max_steps": STEPS, "max_speed": 4, "hold": True}
        env = lr.make_env("robot", port=emulator.port, **options)
        with contextlib.closing(env), lr.ExperienceReplay(folder / kind, STEPS) as demos:
            with traced(emulator) as ours:
                list(lr.rollout(env, wave, replay=demos, task=TASK))
            list(lr.rollout(env, lambda step: step.set("action", torch.zeros(6)), max_steps=FPS))  # back to the start
        lr.convert(demos.root, export := folder / f"{kind}_export", format="lerobot")
        said, rows = opened(python, export)
        robot = {"type": f"{kind}_follower", "port": emulator.port, "id": kind, "calibration_dir": folder}
        dataset = {"repo_id": "local/export", "root": export, "episode": 0}
        flags = [
            f"--{group}.{k}={v}" for group, part in (("robot", robot), ("dataset", dataset)) for k, v in part.items()
        ]
        with traced(emulator) as theirs:
            in_lerobot(python, "-m", "lerobot.scripts.lerobot_replay", *flags, "--play_sounds=false")
            time.sleep(0.01)

    compared = STEPS * 3 // 4  # the last of the goals, by when the arm has left wherever LeRobot found it
    goal, position = np.abs(np.array(ours[-compared:]) - theirs[-compared:]).max(axis=(0, 2))
    described = said["tasks"], said["names"], said["robot"], len(rows["action"])
    expected = [TASK], lerobot_arm.JOINTS, f"{kind}_follower", STEPS
    print(f"{kind}: goals within {goal} ticks of ours, and positions within {position} ({position * 360 / 4095:.1f}°)")
    return described == expected and "q99" in said["stats"] and goal <= 1 and position <= 45


def copied_video(python, folder):
    """LeRobot's frames from a copy, with each of its decoders, against ffmpeg's from the source."""
    codecs = {
        "h264": f"{videos.H264} -g 7 -sc_threshold 0",
        "av1": "-c:v libaom-av1 -usage realtime -g 2 -pix_fmt yuv420p",
    }
    right = []
    for name, codec in codecs.items():
        episodes, camera = lerobot_arm.demonstrations("degrees", 4, 21), "observation.images.front"
        source = lerobot_arm.write(folder / name, episodes, camera=camera, codec=codec)
        lost = lr.convert(source, export := folder / f"{name}_export", format="lerobot", drop=[1])
        kept = np.r_[0:21, 42:84]
        frames = videos.decode(next(source.rglob("*.mp4")))[kept].astype(float)
        for backend in ("pyav", "torchcodec"):
            _, rows = opened(python, export, backend)
            distances = np.abs(255 * rows[camera][:, None] - frames).mean(axis=(2, 3, 4))
            matched = int((distances.argmin(axis=1) == np.arange(len(kept))).sum())
            print(f"{name} through {backend}: {matched} of {len(kept)} rows have their own frame")
            same_actions = np.array_equal(rows["action"], lerobot_arm.read(source)[1]["action"][kept])
            right.append(matched == len(kept) and same_actions and not lost)
    return all(right)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        passed = [replay(sys.argv[1], kind, Path(scratch)) for kind in ("so101", "koch")]
        passed.append(copied_video(sys.argv[1], Path(scratch)))
    print("All checks passed." if all(passed) else f"Failed: {passed}")
    sys.exit(not all(passed))
