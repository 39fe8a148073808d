"""Kill writing processes at random instants, and check the whole buffer after each.

    python benchmarks/kills.py [--kills 1000]

Writers are forked from a warm process. Those that keep a camera's pace mostly sleep, so several run at once.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lerobot_rl.testing.crashes import kill_batches, kill_repeatedly, kill_streams

FPS = 30
AT_ONCE = 8


def kill_paced_streams(top: Path, kills: int) -> list[float]:
    shares = [len(range(worker, kills, AT_ONCE)) for worker in range(AT_ONCE)]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        jobs = [pool.submit(kill_streams, top / str(seed), share, seed, FPS) for seed, share in enumerate(shares)]
        return [loss for job in jobs for loss in job.result()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="for each kind of writer")
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as name:  # each call raises at the first lost, torn or repeated step
        for frames in (None, "jpeg"):
            overwriting = kill_repeatedly(Path(name, f"whole-{frames}"), kills, frames=frames)
            print(f"extend, frames={frames}: {kills:,} kills, {overwriting} of them while the ring was overwritten.")
        kill_streams(Path(name, "hurried"), kills)
        print(f"add without a pause, saving every step: {kills:,} kills, each of which cost at most one step.")
        kill_batches(Path(name, "batches"), kills)
        print(f"add of 8 envs, sampled as they go: {kills:,} kills, each of which cost at most one step of each.")
        losses = kill_paced_streams(Path(name, "paced"), kills)
    mean, worst = sum(losses) / kills, max(losses)
    print(f"add at {FPS} fps: {kills:,} kills cost {mean:.2f} s of the episode under way, and at most {worst:.2f} s.")
    print("No finished episode was lost, torn or stored twice.")
    raise SystemExit(worst > 1)
