"""Recording two 640×480 cameras at 30 fps on the emulated arm: late steps, memory, encoding, and the episode's end.

python benchmarks/recording.py VIDEO [VIDEO] [--seconds 300]

Each VIDEO stands in for a camera, and is played in a loop at 30 fps.

Frames are stored as JPEG. Memory is the peak beyond that of the arm and the cameras.
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import imageio_ffmpeg
import torch
from workloads import machine

import lerobot_rl as lr
from lerobot_rl.collect.rollout import late_steps
from lerobot_rl.media import jpeg

FPS = 30


def as_camera(video, path):
    """MJPEG, as a webcam sends."""
    options = ["-vf", f"scale=640:480,fps={FPS}", "-c:v", "mjpeg", "-q:v", "3", "-loglevel", "error"]
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-i", video, *options, path], check=True)
    return str(path)


@contextlib.contextmanager
def emulated_arm(folder):
    """In a process of its own, as a real arm takes none of ours."""
    code = (
        "from lerobot_rl.emulator.server import Emulator; import sys\nwith Emulator(scene=False, ideal=True) as arm:\n"
    )
    code += " arm.calibrate(sys.argv[1]); print(arm.port, flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", code, calibration := str(folder / "arm.json")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield {"port": process.stdout.readline().strip(), "calibration": calibration}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def record(videos, seconds, folder):
    cameras = {f"camera_{n}": as_camera(video, folder / f"{n}.avi") for n, video in enumerate((videos * 2)[:2])}
    encode, encoding, moments = jpeg.encode, [0.0], {}

    def timed_encode(frame):
        start = time.thread_time()
        try:
            return encode(frame)
        finally:
            encoding[0] += time.thread_time() - start

    with emulated_arm(folder) as arm, mock.patch.object(jpeg, "encode", timed_encode):
        options = {"cameras": cameras, "image_size": None, "fps": FPS, "max_steps": FPS * seconds, "reset_pause": 0}
        env = lr.make_env("robot", **arm, **options)
        robot = env.gymnasium_env
        step, reset = robot.step, robot.reset
        robot.step = lambda action: (step(action), moments.update(stepped=time.perf_counter()))[0]
        robot.reset = lambda **k: (moments.update(gap=time.perf_counter() - moments.get("stepped", 0)), reset(**k))[1]
        still = lambda step: step.set("action", torch.zeros(4))  # noqa: E731
        next(lr.rollout(env, still, max_steps=FPS, frames=False))  # the cameras and the arm alone
        before, cpu = peak_megabytes(), time.process_time()
        with lr.ExperienceReplay(folder / "demos", 10**9, frames="jpeg") as replay:
            episode = next(lr.rollout(env, still, replay=replay, frames=False))
            env.reset()
        cpu = time.process_time() - cpu
        env.close()
    size = sum(file.stat().st_size for file in replay.root.rglob("*") if file.is_file())
    print(f"{len(replay):,} steps in {float(episode['timestamp'][-1]):.0f} s, {size / 1e6:,.0f} MB on disk")
    print(f"Late steps: {late_steps(episode)} ({late_steps(episode) / len(episode):.2%})")
    print(f"Encoding: {encoding[0] / seconds:.1%} of a core; the whole process: {cpu / seconds:.1%}")
    print(f"Extra memory: {peak_megabytes() - before:.0f} MB")
    print(f"From the episode's end to the reset: {moments['gap']:.3f} s")
    assert not replay.verify()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+")
    parser.add_argument("--seconds", type=int, default=300)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        record(arguments.videos, arguments.seconds, Path(scratch))
