"""From a LeRobotDataset to an improved policy and back, through the command line, on the heavy emulator.

    python benchmarks/journey.py FOLDER --lerobot PYTHON

A scripted operator makes the dataset, and later takes over and presses the success key. The emulator judges the scores.
Everything is written under FOLDER. Run again, it goes on after the last stage that finished; `--redo STAGE` goes back.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
from commands import COMMAND

from lerobot_rl.testing import lerobot_arm

TASK, FPS = "Lift the red cube", 30

PREPARATION = {"setup": None, "record": "recording", "dataset": "demos"}  # each stage, and the folder that it makes
JOURNEY = {"review": None, "label": None, "clone": "clone", "run": "scores", "improve": "improved", "export": "export"}
STAGES = PREPARATION | JOURNEY | {"open": None}

OPEN = """
import json, sys
from lerobot.datasets.lerobot_dataset import LeRobotDataset
data = LeRobotDataset("local/export", root=sys.argv[1], video_backend="pyav")
rows = [data[index] for index in range(0, len(data), max(len(data) // 20, 1))]
print(json.dumps({"episodes": data.num_episodes, "frames": len(data), "fps": data.fps,
                  "tasks": sorted({row["task"] for row in rows}),
                  "cameras": [list(rows[-1][key].shape) for key in data.meta.camera_keys]}))
"""


class Journey:
    """Each stage is a method. `done` has what the finished ones measured."""

    def __init__(self, options):
        self.options, self.folder = options, options.folder.absolute()
        (self.folder / "home").mkdir(parents=True, exist_ok=True)
        self.notes = self.folder / "journey.json"
        self.done = json.loads(self.notes.read_text()) if self.notes.exists() else {}
        homes = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "HF_HOME", "HF_LEROBOT_CALIBRATION")
        self.environment = os.environ | {name: str(self.folder / "home" / name.lower()) for name in homes}
        self.environment |= {"HF_HUB_OFFLINE": "1"}
        self.environment.pop("PYTHONPATH", None)

    def setup(self):
        return self.command(f"setup desk port={self.port} cameras.front=emulator cameras.wrist=emulator")

    def record(self):
        demonstrate = f"teleop=scripted teleop.noise=0.2 episodes={self.options.demonstrations}"
        return self.command(f"record robot=desk {demonstrate} task='{TASK}' output_dir=recording")

    def dataset(self):
        measured, root = self.command("convert recording demos format=lerobot"), self.folder / "demos"
        info, rows, _ = lerobot_arm.read(root)
        succeeded = set(rows["episode_index"][rows["next.success"].ravel()].tolist())
        lerobot_arm.strip(root)
        failed = sorted(set(range(info["total_episodes"])) - succeeded)
        return measured | {"failed": failed, "result": f"{info['total_frames']:,} steps; {len(failed)} episodes failed"}

    def review(self):
        return self.command("inspect demos")

    def label(self):
        failed = self.done["dataset"]["failed"]
        return self.command("edit demos success=all" + (f" drop='{failed}'" if failed else ""))

    def clone(self):
        return self.command(f"train agent=flow dataset.path=demos output_dir=clone {self.options.clone}")

    def run(self):
        measured = self.command(f"eval checkpoint=clone robot=desk output_dir=scores {self.options.scoring}")
        return measured | {"result": self.score("scores")}

    def improve(self):
        practice = f"teleop=scripted online_steps={round(self.options.minutes * 60 * FPS)} output_dir=improved"
        more = f"{self.options.improve} {self.options.scoring}"
        measured = self.command(f"train agent=residual init_from=clone robot=desk {practice} {more}")
        return measured | {"result": self.score("improved")}

    def export(self):
        measured = self.command("convert improved/replay export format=lerobot")
        steps = pq.read_table(self.folder / "export/data")
        episodes, share = len(steps["episode_index"].unique()), sum(steps["intervention"].to_pylist()) / len(steps)
        result = f"{len(steps) / FPS / 60:.1f} minutes of practice in {episodes} episodes, {share:.0%} taken over"
        return measured | {"steps": len(steps), "episodes": episodes, "result": result}

    def open(self):
        measured = self.measure([self.options.lerobot, "-c", OPEN, "export"], "open")
        found, export = json.loads((self.folder / "open.log").read_text().splitlines()[-1]), self.done["export"]
        expected = {"episodes": export["episodes"], "frames": export["steps"], "fps": FPS, "tasks": [TASK]}
        if found != expected | {"cameras": [[3, 480, 640]] * 2}:
            sys.exit(f"LeRobot found {found} in the export, which should have {expected}.")
        return measured | {"result": f"LeRobot reads {found['frames']:,} frames"}

    def score(self, run):
        scores = json.loads((self.folder / run / "eval.json").read_text())
        rows, (low, high) = scores["episodes"], scores["pc_success_ci"]
        late, steps = (sum(row[name] for row in rows) for name in ("late_steps", "steps"))
        successes = f"{sum(row['success'] for row in rows)} of {len(rows)} unaided ({low:.0f}-{high:.0f}%)"
        return f"{successes}; {late:,} of {steps:,} steps late"

    def command(self, line):
        arguments = shlex.split(line)
        print(f"$ lerobot-rl {shlex.join(arguments)}", flush=True)
        measured = self.measure([COMMAND, *arguments], self.stage)
        return measured | {"command": shlex.join(arguments), "options": sum("=" in word for word in arguments)}

    def measure(self, arguments, name):
        """Memory is the most that the command, its helpers and the emulator held together, sampled twice a second."""
        start, cpu, peak, log = time.perf_counter(), self.cpu_seconds(), 0, self.folder / f"{name}.log"
        with log.open("w") as output:
            streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            process = subprocess.Popen(arguments, cwd=self.folder, env=self.environment, **streams)
            process.stdin.write(b"\n" * 4)  # for the prompts of the set-up
            process.stdin.close()
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(child.memory_info().rss for child in psutil.Process().children(True)))
                time.sleep(0.5)
        if process.returncode:
            sys.exit(f"It failed:\n{log.read_text()[-3000:]}")
        minutes = {"minutes": (time.perf_counter() - start) / 60, "cpu_minutes": (self.cpu_seconds() - cpu) / 60}
        return minutes | {"memory_gb": peak / 1e9, "load": os.getloadavg()[0]}

    def cpu_seconds(self):
        return sum(os.times()[2:4]) + sum(self.emulator.cpu_times()[:2])

    def disk_gb(self):
        files = (path.lstat() for path in self.folder.rglob("*"))
        return sum(512 * file.st_blocks for file in files) / 1e9

    def forget(self, first):
        for stage in list(STAGES)[list(STAGES).index(first) :]:
            self.done.pop(stage, None)

    def travel(self):
        names = list(STAGES)[: list(STAGES).index(self.options.until) + 1]
        names = [name for name in names if name not in self.done and (name != "open" or self.options.lerobot)]
        emulate = [COMMAND, "emulate", "image_size=[480,640]", f"lockstep={not self.options.paced}"]
        with psutil.Popen(emulate, stdout=subprocess.PIPE, text=True, env=self.environment) as self.emulator:
            try:
                self.port, self.stage = self.emulator.stdout.readline().split()[-1], "reconnect"
                if "setup" not in self.done:
                    for name in ("xdg_config_home", "hf_lerobot_calibration"):
                        shutil.rmtree(self.folder / "home" / name, ignore_errors=True)
                elif {"record", "run", "improve"} & set(names):  # this emulator has a new port, and new servos
                    self.command(f"calibrate robot=desk port={self.port} restore=true")
                    self.command(f"setup desk port={self.port}")
                for self.stage in names:
                    if made := STAGES[self.stage]:  # by an attempt that did not finish
                        shutil.rmtree(self.folder / made, ignore_errors=True)
                    before = self.disk_gb()
                    self.done[self.stage] = getattr(self, self.stage)() | {"disk_gb": self.disk_gb() - before}
                    self.notes.write_text(json.dumps(self.done, indent=2))
            finally:
                self.emulator.terminate()

    def report(self):
        columns = ("options", "minutes", "cpu_minutes", "memory_gb", "disk_gb", "load")
        print(f"\n{'':9}" + "".join(f"{column:>12}" for column in columns))
        for name, stage in self.done.items():
            numbers = "".join(f"{stage.get(column, 0):12.3g}" for column in columns)
            print(f"{name:9}{numbers}  {stage.get('result', '')}")
        if stages := [stage for name, stage in self.done.items() if name in JOURNEY]:
            total = {column: sum(stage[column] for stage in stages) for column in columns}
            print(
                f"\nAfter set-up: {len(stages)} commands with {total['options']} options; "
                f"{total['minutes']:.1f} minutes ({total['cpu_minutes']:.1f} of CPU); {total['disk_gb']:.2f} GB of "
                f"disk; at most {max(stage['memory_gb'] for stage in stages):.2f} GB of memory."
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lerobot", metavar="PYTHON", help="of an environment with lerobot; else nothing is opened")
    parser.add_argument("--demonstrations", type=int, default=30)
    parser.add_argument("--minutes", type=float, default=10, help="of practice, without the resets between episodes")
    parser.add_argument("--clone", default="", metavar="OPTIONS", help="more for that command: offline_steps=1000")
    parser.add_argument("--improve", default="", metavar="OPTIONS", help="likewise: agent.actor_after=500")
    parser.add_argument("--scoring", default="", metavar="OPTIONS", help="for both scores: eval.episodes=10")
    parser.add_argument("--paced", action="store_true", help="run the emulator in real time, and not in lockstep")
    parser.add_argument("--until", choices=STAGES, default="open", help="the last stage to run")
    parser.add_argument("--redo", choices=STAGES, help="run this stage and the later ones again")
    journey = Journey(parser.parse_args())
    if journey.options.redo:
        journey.forget(journey.options.redo)
    journey.travel()
    journey.report()
