"""From a LeRobotDataset to a better policy, a blind trial and an export: the whole product, on the heavy emulator.

    python benchmarks/journey.py FOLDER --seed 0 [--lerobot PYTHON]

A scripted operator with a person's habits (envs/teleop/scripted_habits.py) lifts the cube: it waits before it starts,
pauses, reacts late, grasps in two ways and sometimes fails. Its recording is stripped to what LeRobot records. The
journey then curates that dataset, clones it, fine-tunes the clone while the operator intervenes and presses the outcome
keys, and plays the two policies from unseen starts, which the emulator judges.

The emulator runs in lockstep unless `--paced`, so no step is late however slow the computer is. The arm's time is the
emulator's own, with the resets between episodes. CPU time and memory include the emulator, which draws the frames.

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

from lerobot_rl.robots.emulator_client import EmulatorClient
from lerobot_rl.testing import lerobot_arm

TASK = "Lift the red cube"
FPS = 30
OPERATOR = "teleop=scripted teleop.humanlike=true teleop.noise=0.2"
FIRST_HELP = 15  # tenths of a second
LONGEST_DEMONSTRATION = 20  # seconds
PRACTICE_SEEDS, TRIAL_SEEDS = 1_000, 2_000  # added to the seed, so that no two stages share a start
CLONE_UNDER, IMPROVED_AT_LEAST, MOST_ARM_MINUTES = 70, 90, 20

# Each stage, and the folder that it makes.
PREPARATION = {"setup": None, "record": "recording", "dataset": "demos"}
JOURNEY = {
    "label": None,
    "review": None,
    "curate": None,
    "clone": "clone",
    "score": "scores",
    "improve": "improved",
    "trial": "trial",
    "convert": "export",
    "export": None,
}
CHECKS = {"load": None, "open": None}
STAGES = PREPARATION | JOURNEY | CHECKS
ON_THE_ARM = {"record", "score", "improve", "trial"}
SHAPING = {  # the arguments that shape the data and the policies, and the first stage that each one affects
    "seed": "setup",
    "image_size": "record",
    "demonstrations": "record",
    "paced": "record",
    "clone": "clone",
    "minutes": "improve",
    "improve": "improve",
    "starts": "trial",
}

COUNT = """
import lerobot_rl as lr
demos = lr.load_dataset("demos")
print(f"{demos.num_episodes} episodes and {len(demos):,} steps are left")
"""
EXPORT = 'import lerobot_rl as lr; lr.export_policy("improved", "policy.pt2")'
LOAD = """
import json, sys, torch
files = {"policy.json": ""}
policy = torch.export.load("policy.pt2", extra_files=files).module()
wanted = json.loads(files["policy.json"])["inputs"]
inputs = {name: torch.zeros(each["shape"], dtype=getattr(torch, each["dtype"])) for name, each in wanted.items()}
actions = policy(**inputs)
assert actions.shape[-1] == 6 and actions.isfinite().all() and "lerobot_rl" not in sys.modules
print(f"torch alone gives actions of {list(actions.shape)}")
"""
OPEN = """
import json
from lerobot.datasets.lerobot_dataset import LeRobotDataset
data = LeRobotDataset("local/export", root="export", video_backend="pyav")
rows = [data[index] for index in range(0, len(data), max(len(data) // 20, 1))]
print(json.dumps({"episodes": data.num_episodes, "frames": len(data), "fps": data.fps,
                  "tasks": sorted({row["task"] for row in rows}),
                  "cameras": [list(rows[-1][key].shape) for key in data.meta.camera_keys]}))
"""


class Journey:
    """Each stage is a method, which returns what it measured. `done` has that for the finished ones."""

    def __init__(self, options, runner):
        self.options = options
        self.folder = runner.folder
        self.run = runner
        self.notes = self.folder / "journey.json"
        self.done = json.loads(self.notes.read_text()) if self.notes.exists() else {}

    def setup(self):
        return self.run.command(f"setup desk port={self.run.port} cameras.front=emulator cameras.wrist=emulator")

    def record(self):
        episodes = f"episodes={self.options.demonstrations} env.max_steps={LONGEST_DEMONSTRATION * FPS}"
        return self.run.command(
            f"record robot=desk {OPERATOR} {episodes} task='{TASK}' seed={self.options.seed} output_dir=recording"
        )

    def dataset(self):
        measured = self.run.command("convert recording demos format=lerobot")
        info, rows, _ = lerobot_arm.read(self.folder / "demos")
        succeeded = set(rows["episode_index"][rows["next.success"].ravel()].tolist())
        failed = sorted(set(range(info["total_episodes"])) - succeeded)
        lerobot_arm.strip(self.folder / "demos")
        result = f"{info['total_frames']:,} steps in {info['total_episodes']} episodes, of which {len(failed)} failed"
        return measured | {"failed": failed, "result": result}

    def label(self):
        """The operator's own outcome keys stand in for a person who watches the videos."""
        failed = ",".join(map(str, self.done["dataset"]["failed"]))
        return self.run.command("edit demos success=all trim_idle=all" + (f" drop=[{failed}]" if failed else ""))

    def review(self):
        return self.run.command("inspect demos")

    def curate(self):
        measured = self.run.command("edit demos drop=flagged")
        self.run.python(COUNT)
        return measured | {"result": self.run.last_line()}

    def clone(self):
        return self.run.command(
            f"train agent=flow dataset.path=demos seed={self.options.seed} output_dir=clone {self.options.clone}"
        )

    def score(self):
        starts = f"eval.episodes={self.options.score} seed={TRIAL_SEEDS + self.options.seed}"
        measured = self.run.command(f"eval checkpoint=clone robot=desk {starts} output_dir=scores")
        scores = json.loads((self.folder / "scores/eval.json").read_text())
        return measured | {"result": f"the clone has {scores['pc_success']:.0f}% of {scores['counted']}"}

    def improve(self):
        """The trial scores the result, so the run's own evaluation is as short as it can be."""
        operator = f"{OPERATOR} teleop.steps={FIRST_HELP}"
        practice = f"online_steps={round(self.options.minutes * 60 * FPS)} eval.episodes=1"
        run = f"seed={PRACTICE_SEEDS + self.options.seed} output_dir=improved {self.options.improve}"
        return self.run.command(f"train agent=residual init_from=clone robot=desk {operator} {practice} {run}")

    def trial(self):
        starts = f"eval.episodes={self.options.starts} seed={TRIAL_SEEDS + self.options.seed}"
        measured = self.run.command(f"eval checkpoint=[clone,improved] robot=desk {starts} output_dir=trial")
        report = json.loads((self.folder / "trial/report.json").read_text())
        policies = report["policies"]
        rows = [row for policy in policies.values() for row in policy["episodes"]]
        low, high = report["differences"][0]["interval"]
        parts = [f"{name} {policy['successes']} of {policy['counted']}" for name, policy in policies.items()]
        parts.append(f"gain from {-high:+.0f} to {-low:+.0f} points")
        parts.append(f"{sum(row['late_steps'] for row in rows):,} of {sum(row['steps'] for row in rows):,} steps late")
        rates = {name: policy["pc_success"] for name, policy in policies.items()}
        return measured | rates | {"winner": report["winner"], "result": "; ".join(parts)}

    def convert(self):
        measured = self.run.command("convert improved/replay export format=lerobot")
        steps = pq.read_table(self.folder / "export/data")
        episodes = len(steps["episode_index"].unique())
        share = sum(steps["intervention"].to_pylist()) / len(steps)
        result = f"{len(steps):,} steps of practice in {episodes} episodes, {share:.0%} of them the operator's"
        return measured | {"steps": len(steps), "episodes": episodes, "result": result}

    def export(self):
        measured = self.run.python(EXPORT) | {"command": f"python -c {shlex.quote(EXPORT)}"}
        return measured | {"result": f"{(self.folder / 'policy.pt2').stat().st_size / 1e6:.1f} MB"}

    def load(self):
        return self.run.python(LOAD) | {"result": self.run.last_line()}

    def open(self):
        measured = self.run.python(OPEN, self.options.lerobot)
        found = json.loads(self.run.last_line())
        converted = self.done["convert"]
        expected = {"episodes": converted["episodes"], "frames": converted["steps"], "fps": FPS, "tasks": [TASK]}
        expected["cameras"] = [[3, *self.options.image_size]] * 2
        if found != expected:
            sys.exit(f"LeRobot found {found} in the export, which should have {expected}.")
        return measured | {"result": f"LeRobot reads {found['frames']:,} frames"}

    def forget(self, first):
        """The edits are kept with the dataset, so to make them again it is converted again."""
        if first in ("label", "review", "curate"):
            first = "dataset"
        for stage in list(STAGES)[list(STAGES).index(first) :]:
            self.done.pop(stage, None)

    def arguments_of(self, stage):
        return {name: getattr(self.options, name) for name, first in SHAPING.items() if first == stage}

    def stages_left(self):
        for stage, measured in self.done.items():
            if measured["arguments"] != self.arguments_of(stage):
                sys.exit(f"'{stage}' ran with {measured['arguments']}. Pass those again, or --redo {stage}.")
        skipped = {"score": not self.options.score, "open": not self.options.lerobot}
        wanted = list(STAGES)[: list(STAGES).index(self.options.until) + 1]
        return [stage for stage in wanted if stage not in self.done and not skipped.get(stage)]

    def travel(self):
        stages = self.stages_left()
        if "setup" in stages:
            for name in ("xdg_config_home", "hf_lerobot_calibration"):
                shutil.rmtree(self.folder / "home" / name, ignore_errors=True)
        with self.run.emulating(self.options):
            if "setup" not in stages and ON_THE_ARM.intersection(stages):  # this emulator has new servos on a new port
                self.run.command(f"calibrate robot=desk port={self.run.port} restore=true")
                self.run.command(f"setup desk port={self.run.port}")
            for stage in stages:
                if made := STAGES[stage]:  # by an attempt that did not finish
                    shutil.rmtree(self.folder / made, ignore_errors=True)
                self.run.log = self.folder / f"{stage}.log"
                self.run.log.unlink(missing_ok=True)
                self.done[stage] = getattr(self, stage)() | {"arguments": self.arguments_of(stage)}
                if stage not in ON_THE_ARM:  # a paced emulator's time passes all the same
                    self.done[stage]["arm_minutes"] = 0
                draft = self.notes.with_suffix(".draft")
                draft.write_text(json.dumps(self.done, indent=2))
                draft.replace(self.notes)

    def report(self):
        done = {name: self.done[name] for name in STAGES if name in self.done}
        print()
        for name, stage in done.items():
            if "command" in stage:
                print(f"{name:9}{stage['command']}")
        columns = ("options", "minutes", "cpu_minutes", "arm_minutes", "memory_gb", "disk_gb", "load")
        print(f"\n{'':9}" + "".join(f"{column:>12}" for column in columns))
        for name, stage in done.items():
            numbers = "".join(f"{round(stage[column], 2):12g}" for column in columns)
            print(f"{name:9}{numbers}  {stage.get('result', '')}")
        if stages := [stage for name, stage in done.items() if name in JOURNEY]:
            total = {column: sum(stage[column] for stage in stages) for column in columns}
            print(
                f"\nFrom the dataset on: {len(stages)} commands with {total['options']} options; "
                f"{total['minutes']:.1f} minutes ({total['cpu_minutes']:.1f} of CPU); {total['disk_gb']:.2f} GB of "
                f"disk; at most {max(stage['memory_gb'] for stage in stages):.2f} GB of memory."
            )
        if trial := done.get("trial"):
            goals = {
                f"The clone is under {CLONE_UNDER}%": trial["clone"] < CLONE_UNDER,
                f"The fine-tuned policy has {IMPROVED_AT_LEAST}% or more": trial["improved"] >= IMPROVED_AT_LEAST,
                f"It took at most {MOST_ARM_MINUTES} minutes of the arm": done["improve"]["arm_minutes"]
                <= MOST_ARM_MINUTES,
                "It wins the blind trial": trial["winner"] == "improved",
            }
            for goal, is_met in goals.items():
                print(f"{goal}: {'yes' if is_met else 'NO'}")


class Runner:
    """Runs programs in the journey's folder, beside an emulator and with a home of their own, and measures them."""

    def __init__(self, folder):
        self.folder = folder.absolute()
        self.log = self.folder / "reconnect.log"
        (self.folder / "home").mkdir(parents=True, exist_ok=True)
        homes = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "HF_HOME", "HF_LEROBOT_CALIBRATION")
        self.environment = os.environ | {name: str(self.folder / "home" / name.lower()) for name in homes}
        self.environment["HF_HUB_OFFLINE"] = "1"

    @contextlib.contextmanager
    def emulating(self, options):
        settings = [f"image_size={options.image_size}", f"lockstep={not options.paced}", f"seed={options.seed}"]
        emulate = [COMMAND, "emulate", *settings]
        with psutil.Popen(emulate, stdout=subprocess.PIPE, text=True, env=self.environment) as self.emulator:
            try:
                self.port = self.emulator.stdout.readline().split()[-1]
                yield
            finally:
                self.emulator.terminate()

    def command(self, line):
        arguments = shlex.split(line)
        shown = f"lerobot-rl {shlex.join(arguments)}"
        print(f"$ {shown}", flush=True)
        measured = self.measure([COMMAND, *arguments], self.environment)
        return measured | {"command": shown, "options": sum("=" in word for word in arguments)}

    def python(self, program, interpreter=None):
        """Another interpreter has its own packages."""
        environment = self.environment | ({"PYTHONPATH": ""} if interpreter else {})
        return self.measure([interpreter or sys.executable, "-c", program], environment) | {"options": 0}

    def last_line(self):
        return self.log.read_text().splitlines()[-1]

    def measure(self, arguments, environment):
        """Memory is the most that the program, its helpers and the emulator held together, sampled twice a second."""
        before = self.counters()
        peak = 0
        with self.log.open("a") as output:
            streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            process = subprocess.Popen(arguments, cwd=self.folder, env=environment, **streams)
            process.stdin.write(b"\n" * 4)  # for the prompts of the set-up
            process.stdin.close()
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(child.memory_info().rss for child in psutil.Process().children(True)))
                time.sleep(0.5)
        if process.returncode:
            sys.exit(f"It failed:\n{self.log.read_text()[-3000:]}")
        used = {name: count - before[name] for name, count in self.counters().items()}
        return used | {"memory_gb": peak / 1e9, "load": os.getloadavg()[0]}

    def counters(self):
        with contextlib.closing(EmulatorClient.at(self.port)) as emulator:
            arm_seconds = emulator.ask("clock")["seconds"]
        return {
            "minutes": time.perf_counter() / 60,
            "cpu_minutes": (sum(os.times()[2:4]) + sum(self.emulator.cpu_times()[:2])) / 60,
            "arm_minutes": arm_seconds / 60,
            "disk_gb": sum(512 * path.lstat().st_blocks for path in self.folder.rglob("*")) / 1e9,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the emulator, the demonstrations, training and starts")
    parser.add_argument("--lerobot", metavar="PYTHON", help="of an environment with lerobot, to open the export with")
    parser.add_argument("--demonstrations", type=int, default=10)
    parser.add_argument("--image-size", type=int, nargs=2, default=[240, 320], metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--minutes", type=float, default=12, help="of practice; the resets add about half as much")
    parser.add_argument("--starts", type=int, default=50, help="of the blind trial")
    parser.add_argument("--score", type=int, default=0, metavar="STARTS", help="also score the clone before practice")
    parser.add_argument("--clone", default="", metavar="OPTIONS", help="more for that command: offline_steps=1000")
    parser.add_argument("--improve", default="", metavar="OPTIONS", help="likewise: agent.actor_after=500")
    parser.add_argument("--paced", action="store_true", help="run the emulator in real time, and not in lockstep")
    parser.add_argument("--until", choices=STAGES, default="open", help="the last stage to run")
    parser.add_argument("--redo", choices=STAGES, help="run this stage and the later ones again")
    options = parser.parse_args()
    journey = Journey(options, Runner(options.folder))
    if options.redo:
        journey.forget(options.redo)
    journey.travel()
    journey.report()


if __name__ == "__main__":
    main()
