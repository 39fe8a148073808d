"""Checks both promises against a checkout of an earlier release: what it stored opens whole, and its manual runs.

    python benchmarks/earlier_release.py CHECKOUT [stored] [manual]

That release writes buffers, edits, checkpoints and runs, and notes what it reads back. This one must read the same,
and then go on writing, editing and training. Of the manual, the Python blocks run and the commands' options are parsed;
the guides' commands are left to tests/test_guides.py.
"""

import contextlib
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.envs import ExplorationType, set_exploration_type

import lerobot_rl as lr
from lerobot_rl.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
BUFFERS = ("plain", "ring", "edited", "jpeg", "killed")
IMPORTS = ("demos.pkl", "hub")
BRIEF = "batch_size=8 eval.episodes=1 eval.videos=0 eval.max_steps=5"
SMALL = "agent.hidden=[16,16] dataset.path=edited env=so101_lift"
ONLINE = "online_steps=20 replay_ratio=0.1"
RUNS = {
    "bc": f"agent=bc {SMALL} offline_steps=4",
    "flow": f"agent=flow {SMALL} offline_steps=4",
    "iql": f"agent=iql {SMALL} offline_steps=4 {ONLINE}",
    "tdmpc2": f"agent=tdmpc2 {SMALL} agent.samples=32 agent.iterations=1 offline_steps=4 {ONLINE}",
    "sac": "agent=sac agent.hidden=[16,16] env=gym env.id=Pendulum-v1 online_steps=200 warmup_steps=190",
    "camera": "agent=bc agent.hidden=[16,16] dataset.path=jpeg env=none offline_steps=2",
    "residual": f"agent=residual init_from=runs/bc offline_steps=2 {ONLINE}",
}


def command(line: str) -> None:
    if main(shlex.split(line)):
        raise RuntimeError(f"lerobot-rl {line} failed.")


def step_cost(steps: Any) -> torch.Tensor:
    return steps["next", "reward"] - 1


def write() -> None:
    """With the earlier release."""
    if Path(lr.__file__).is_relative_to(ROOT):
        sys.exit("That is no checkout of another release.")
    episodes = list(lr.rollout(lr.make_env("so101_lift"), lr.make_expert(), 6, seed=0))
    longest = max(map(len, episodes))
    for name, capacity in [("plain", 1000), ("ring", 2 * longest + 3), ("edited", 1000)]:
        with lr.ExperienceReplay(name, capacity) as replay:
            for number, episode in enumerate(episodes):
                replay.extend(episode, task="Lift the cube", per_episode={"seed": number})
    with lr.ExperienceReplay("jpeg", 1000, frames="jpeg") as replay:
        for episode in episodes[:2]:
            frames = torch.randint(256, (len(episode) + 1, 3, 32, 32), dtype=torch.uint8)
            filmed = episode.clone()
            filmed["observation", "top"] = frames[:-1]
            filmed["next", "observation", "top"] = frames[1:]
            replay.extend(filmed)
    lr.convert("plain", "demos.pkl")
    lr.convert("plain", "hub", format="lerobot", fps=10)
    for path in ("edited", *IMPORTS):
        for edit in ("failure=[1]", "episodes=[2] keep=3:10 task=Reach", "drop=[3]", "undo=true", "drop=[4]"):
            command(f"edit {path} {edit}")
    command("edit ring failure=[5]")
    lr.ExperienceReplay("plain").derive("cost", step_cost, producer="cost")
    for name, options in RUNS.items():
        command(f"train {options} {BRIEF} output_dir=runs/{name}")
    lr.save_agent(lr.load_agent("runs/iql"), "policy")

    if not os.fork():  # a writer that is killed in its second episode
        replay = lr.ExperienceReplay("killed", 1000)
        replay.extend(episodes[0])
        replay.extend(episodes[1][:5])
        time.sleep(3)  # for its autosave
        os.kill(os.getpid(), signal.SIGKILL)
    os.wait()
    shutil.copytree("killed", "still_killed")
    Path("expected.pkl").write_bytes(pickle.dumps(dict(contents())))
    shutil.rmtree("killed")  # which reading has recovered
    Path("still_killed").rename("killed")


def contents() -> Iterator[tuple[str, Any]]:
    """What a release reads from all that `write` stored."""
    lr.ExperienceReplay("killed", 1000).close()  # a writer recovers it
    for path in (*BUFFERS, *IMPORTS, *sorted(map(str, Path("runs").glob("*/replay")))):
        data = lr.load_dataset(path)
        yield f"{path}: size", (len(data), data.num_episodes, data.tasks)
        for place, episode in enumerate(data.episodes()):
            yield f"{path}: task of episode {place}", episode.get_non_tensor("task", None)
            for key, column in episode.items(True, True):
                yield f"{path}: {key} of episode {place}", np.asarray(column)
    plain = lr.ExperienceReplay("plain")
    plain.derive("cost", step_cost, producer="cost")
    yield "plain: derived column", plain["cost"].numpy()
    for path in ("policy", *(f"runs/{name}" for name in RUNS)):
        source = {"runs/sac": "runs/sac/replay", "runs/camera": "jpeg"}.get(path, "plain")
        policy = lr.load_agent(path).policy.eval()
        torch.manual_seed(0)
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            acted = policy(lr.load_dataset(source).episodes()[0][0].select("observation"))
        yield f"{path}: action", acted["action"].numpy()


def are_alike(found: Any, expected: Any, tolerance: float) -> bool:
    if not isinstance(expected, np.ndarray):
        return found == expected
    return (found.shape, found.dtype) == (expected.shape, expected.dtype) and np.allclose(found, expected, 0, tolerance)


def last_checkpoint(run: str) -> Path:
    return max(Path("runs", run, "checkpoints").glob("step_*"))


def check_stored(earlier: Path) -> Iterator[str]:
    subprocess.run([sys.executable, __file__, "--write"], env=os.environ | {"PYTHONPATH": str(earlier)}, check=True)
    expected = pickle.loads(Path("expected.pkl").read_bytes())
    found = dict(contents())
    for name, value in expected.items():
        tolerance = 1e-5 if name.endswith(": action") else 0
        if name not in found:
            yield f"{name} is missing"
        elif not are_alike(found[name], value, tolerance):
            yield f"{name} was {value}, and is {found[name]}"
    print(f"Compared {len(expected)} values.")

    for path in BUFFERS:
        with lr.ExperienceReplay(path) as replay:
            written = replay.episodes_written
            replay.extend(replay.episodes()[0])
            replay.verify()
            if replay.episodes_written != written + 1:
                yield f"{path} takes no further episode"
    for name, options in RUNS.items():
        before = last_checkpoint(name)
        longer = "online_steps=220" if "online_steps" in options else "offline_steps=8"
        command(f"train output_dir=runs/{name} resume=true {longer}")
        if last_checkpoint(name) <= before:
            yield f"runs/{name} did not go on"
    command("compare runs")
    for path in ("edited", *IMPORTS):
        before = lr.load_dataset(path).num_episodes
        command(f"edit {path} undo=true")
        if lr.load_dataset(path).num_episodes != before + 1:
            yield f"{path}: undo did not bring back the dropped episode"


def blocks(page: Path, language: str) -> str:
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


def check_manual(earlier: Path) -> Iterator[str]:
    sys.path.insert(0, str(ROOT))
    from tests.commands import compose
    from tests.layouts import flat, save

    shutil.copytree(ROOT / "tests/fixtures/robot_v1", Path("config/lerobot_rl/robots"))
    for page in [earlier / "README.md", *sorted(earlier.glob("docs/*.md")), earlier / "docs/guides/torchrl.md"]:
        Path(page.stem, "recipes").mkdir(parents=True)
        with contextlib.chdir(page.stem):
            save(Path("buffer.pkl"), flat())
            save(Path("data/xarm_lift_medium/buffer.pkl"), flat())
            Path("recipes/small.yaml").write_text(blocks(earlier / "docs/training.md", "yaml"))
            try:
                exec(compile(blocks(page, "python"), page.name, "exec"), {})
            except Exception as error:
                yield f"{page.name}: {error!r}"
            for line in re.findall(r"^lerobot-rl (.*)", blocks(page, "sh").replace("\\\n", ""), re.M):
                name, *arguments = shlex.split(line, comments=True)
                if "--multirun" in arguments:
                    arguments = [each.partition(",")[0] for each in arguments if each != "--multirun"]
                on_disk = ("checkpoint=", "init_from=", "resume=")
                try:
                    compose(name, [each for each in arguments if not each.startswith(on_disk)])
                except lr.LeRobotRLError as error:
                    yield f"{page.name}: {line}: {error}"


def check(earlier: Path, parts: list[str]) -> list[str]:
    checks = {"stored": check_stored, "manual": check_manual}
    faults = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.update({f"XDG_{kind}_HOME": f"{scratch}/{kind.lower()}" for kind in ("CACHE", "DATA", "CONFIG")})
        for part in parts or checks:
            for fault in checks[part](earlier):
                print(f"FAULT {fault}")
                faults.append(fault)
    return faults


if __name__ == "__main__":
    if sys.argv[1:] == ["--write"]:
        write()
    elif len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    else:
        sys.exit("\n".join(check(Path(sys.argv[1]).resolve(), sys.argv[2:])) or None)
