"""`lerobot-rl train` as `make demo` runs it, and a random policy; and, given its pickle, cloning a Hopper-v4 expert.

python benchmarks/main_job.py [expert_data_Hopper-v4.pkl]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from commands import COMMAND

import lerobot_rl as lr


def run(title, folder, *arguments):
    start = time.perf_counter()
    subprocess.run([COMMAND, *arguments, f"output_dir={folder}"], check=True, capture_output=True)
    scores, seconds = json.loads((folder / "eval.json").read_text()), time.perf_counter() - start
    print(f"{title}: {scores['pc_success']:.0f}% success, return {scores['avg_sum_reward']:,.2f}, {seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run("The main job", Path(scratch, "demo"), "train", f"dataset.root={scratch}")
        run("A random policy", Path(scratch, "random"), "eval")
        for path in sys.argv[1:]:
            data, hopper = lr.load_dataset(path), Path(scratch, "hopper")
            print(f"Hopper's data: return {data[:]['next', 'reward'].sum() / data.num_episodes:,.2f}")
            run("Cloned", hopper, "train", f"dataset.path={path}", "env=gym", "env.id=Hopper-v4", "agent=bc")
            run("Its checkpoint, in a new process", Path(scratch, "again"), "eval", f"checkpoint={hopper}")
