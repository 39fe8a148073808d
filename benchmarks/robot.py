"""The servo buses and the robot env against the emulator. Without arguments, every part runs.

python benchmarks/robot.py [faults] [takeovers] [cycle] [rate] [sequence]

faults     10,000 sync reads of six moving joints, with 5% of replies dropped, corrupted, echoed or late.
takeovers  The share of steps that the scripted operator takes from each of three policies, over 20 episodes.
cycle      Reading six positions and writing six goals, beside the makers' SDKs. It includes the emulator's time, and
           no wire's.
rate       30 Hz on the ideal arm, with two 640×480 H.264 videos as cameras, end-effector control and a small CNN.
sequence   60 scripted demonstrations from two 64 px cameras, `bc` on them, and its score, on the heavy arm in real
           time.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dynamixel_sdk
import imageio_ffmpeg
import numpy as np
import scservo_sdk
import torch
from commands import COMMAND

import lerobot_rl as lr
from lerobot_rl.emulator.bus import Faults, VirtualBus
from lerobot_rl.errors import RobotError
from lerobot_rl.robots.kinds import ARMS
from lerobot_rl.robots.metronome import Metronome
from lerobot_rl.robots.servos.bus import Bus
from lerobot_rl.testing.serial_line import IDS, count_wrong_readings

ABSENT = 9  # no motor has this id


@contextlib.contextmanager
def emulator(*options):
    """In a process of its own, so that it does not share the interpreter with what is timed."""
    with subprocess.Popen([COMMAND, "emulate", *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def faults(cycles=10_000):
    for arm in ("so101", "koch"):
        spoiled = Faults(drop=0.0125, corrupt=0.0125, echo=0.0125, late=0.0125)
        with VirtualBus(arm, ideal=True, faults=spoiled) as line, Bus(line.port, ARMS[arm].protocol) as bus:
            wrong = count_wrong_readings(line, bus, cycles)  # a read that gave up would raise
        print(f"{bus.protocol.name}: {wrong} wrong in {cycles:,} cycles, {bus.retries:,} retries, {dict(line.mishaps)}")


def takeovers(episodes=20):
    for task in ("so101_lift", "panda_pick"):
        env, expert = lr.make_env(task, teleop="scripted"), lr.make_expert(task)

        def noisy(step, expert=expert):
            return step.set("action", expert(step)["action"] + 0.6 * torch.randn(4))

        for name, policy in {"random": None, "noisy expert": noisy, "expert": expert}.items():
            steps = torch.cat(list(lr.rollout(env, policy, episodes, seed=0)))
            share, successes = steps["intervention"].float().mean(), steps["next", "success"].sum()
            print(f"{task}, {name}: {share:.0%} of steps taken over, {successes} of {episodes} succeed")


def our_cycle(arm, port, stack):
    bus = stack.enter_context(Bus(port, ARMS[arm].protocol))

    def silence():
        with contextlib.suppress(RobotError):
            bus.read(ABSENT, "position")

    return lambda: bus.sync_write("goal", dict(zip(IDS, bus.sync_read(IDS, "position"), strict=True))), silence


def their_cycle(arm, port, stack):
    sdk = scservo_sdk if arm == "so101" else dynamixel_sdk
    handler = sdk.PortHandler(port)
    handler.setBaudRate(1_000_000)
    stack.callback(handler.closePort)
    peer = (sdk.sms_sts(handler),) if arm == "so101" else (handler, sdk.PacketHandler(2.0))
    position, goal = (ARMS[arm].protocol.registers[name][:2] for name in ("position", "goal"))
    reader, writer = sdk.GroupSyncRead(*peer, *position), sdk.GroupSyncWrite(*peer, *goal)
    for motor in IDS:
        reader.addParam(motor)

    def once():
        reader.txRxPacket()
        writer.clearParam()
        for motor in IDS:
            writer.addParam(motor, list(reader.getData(motor, *position).to_bytes(goal[1], "little")))
        writer.txPacket()

    return once, lambda: peer[-1].ping(*peer[:-1], ABSENT)


def timed(action):
    wall, cpu = time.perf_counter(), time.thread_time()
    action()
    return time.perf_counter() - wall, time.thread_time() - cpu


def cycle(cycles=2000):
    """Read six positions and write six goals. A pseudo-terminal has no baud rate, so this is software's share."""
    for arm in ("so101", "koch"):
        with emulator(f"arm={arm}", "scene=false", "ideal=true") as port:
            for name, make in {"ours": our_cycle, "maker's SDK": their_cycle}.items():
                with contextlib.ExitStack() as stack:
                    once, silence = make(arm, port, stack)
                    wall, cpu = 1000 * np.array([timed(once) for _ in range(cycles)]).T
                    waited, spent = timed(silence)
                print(
                    f"{ARMS[arm].protocol.name}, {name}: median {np.median(wall):.2f} ms, 99th percentile "
                    f"{np.percentile(wall, 99):.2f} ms, CPU {cpu.mean():.2f} ms; {spent / waited:.1%} CPU in a timeout"
                )


def rate(episodes=6, steps=300):
    """The whole loop at 30 Hz: two videos, six motors, kinematics, a policy with a CNN, and a buffer on disk."""
    with tempfile.TemporaryDirectory() as scratch, emulator("ideal=true") as port:
        video, calibration = Path(scratch, "clip.mp4"), f"{scratch}/arm.json"
        pattern = ["-f", "lavfi", "-i", "testsrc2=size=640x480:rate=30:duration=10", "-pix_fmt", "yuv420p"]
        subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", *pattern, video], check=True)
        calibrate = [COMMAND, "calibrate", f"port={port}", f"calibration={calibration}"]
        subprocess.run(calibrate, input=b"\n\n", stdout=subprocess.DEVNULL, check=True)
        cameras = dict.fromkeys(("front", "wrist"), str(video))
        env = lr.make_env("robot", port=port, calibration=calibration, cameras=cameras, fps=30, max_steps=steps)
        with contextlib.closing(env), lr.ExperienceReplay(f"{scratch}/buffer", episodes * steps) as replay:
            for episode in lr.rollout(env, lr.make_agent("bc", env).policy, episodes, seed=0):
                replay.extend(episode)
            periods = 1000 * torch.cat([episode["timestamp"].diff(dim=0) for episode in replay.episodes()])
        clock, idle = env.gymnasium_env.metronome, Metronome(30)
    for _ in range(2 * steps):
        idle.wait()
    print(f"A loop that only sleeps, for comparison: {idle.late_steps / idle.steps:.2%} late")
    print(
        f"30 Hz: {clock.late_steps} of {clock.steps:,} steps late ({clock.late_steps / clock.steps:.2%}); period "
        f"{periods.mean():.2f} ms on average, 99th percentile {periods.quantile(0.99):.1f}, longest {periods.max():.1f}"
    )


def sequence():
    """From a new arm to a scored policy under end-effector control, in real time."""
    with tempfile.TemporaryDirectory() as scratch, emulator() as port:
        arm = f"env=robot env.port={port} env.workspace=workspace.json"
        arm += " env.cameras.front=emulator env.cameras.wrist=emulator"
        for line in (
            f"calibrate port={port}",
            f"workspace port={port}",
            f"record {arm} episodes=60 noise=0.15 output_dir=demos",
            "train dataset.path=demos env=none batch_size=64 output_dir=run",
            f"eval {arm} checkpoint=run output_dir=scores",
        ):
            start, environment = time.perf_counter(), os.environ | {"HF_LEROBOT_CALIBRATION": scratch}
            subprocess.run([COMMAND, *line.split()], input=b"\n\n", cwd=scratch, env=environment, check=True)
            print(f"{line.split()[0]} took {(time.perf_counter() - start) / 60:.1f} minutes", flush=True)
        rows = json.loads(Path(scratch, "scores/eval.json").read_text())["episodes"]
    print(f"{sum(row['late_steps'] for row in rows)} of {sum(row['steps'] for row in rows):,} steps were late")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (faults, takeovers, cycle, rate, sequence)}
    for name in sys.argv[1:] or parts:
        print(f"{name} (load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)", flush=True)
        parts[name]()
