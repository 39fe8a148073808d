"""LeRobot's own robots, teleoperators and cameras, named in set-ups, on our emulator.

    PYTHON benchmarks/lerobot_robots.py

PYTHON is the interpreter of an environment that has this package and `lerobot[dataset,serial-motors]`. The exit
status is 1 if a check fails. No device is opened but pseudo-terminals and a video file.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import lerobot_rl as lr
from lerobot_rl.cli.main import main
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.robots.setups import Setup, setup_path
from lerobot_rl.testing import lerobot_arm, videos

STEPS, FPS = 90, 30
TICK = 360 / 4095  # degrees
SWING = torch.tensor([30.0, 12, 12, 20, 25, 30])
HOME = [0.0, 0, 0, 0, 0, 50]
QUICK = {"fps": FPS, "max_steps": STEPS, "reset_pause": 0}

PLUG_IN = """
from dataclasses import dataclass
from lerobot.robots import RobotConfig
from lerobot_rl.testing.robots import FakeRobot

@RobotConfig.register_subclass("wheeled")
@dataclass
class WheeledConfig(RobotConfig):
    lead: float = 1000.0

class Wheeled(FakeRobot):
    def __init__(self, config):
        super().__init__(lead=config.lead)
"""


def setup(*arguments):
    if main(["setup", *map(str, arguments)]):
        sys.exit(1)


def limits(prefixes):
    ranges = {joint: "[0,100]" if "gripper" in joint else "[-80,80]" for joint in lerobot_arm.JOINTS}
    return [f"limits.{prefix}{joint}={ends}" for prefix in prefixes for joint, ends in ranges.items()]


def emulated(stack, name, folder="robots"):
    """A calibrated arm without weight, whose time passes only as it is stepped, so that two runs can be equal."""
    emulator = stack.enter_context(Emulator(scene=False, lockstep=True))
    calibration = emulator.calibrate(Path(folder, f"{name}.json").absolute())
    return emulator, {"port": emulator.port, "calibration": calibration, "timeout": 1}


def waved(name, arms, **options):
    """An episode in which the right arm, if there is one, mirrors the left."""
    swing = torch.cat([SWING, -SWING][:arms])

    def wave(step):
        return step.set("action", torch.tensor(HOME * arms) + swing * torch.sin(step["step_count"] / 14))

    env = lr.make_env("robot", name=name, home=HOME * arms, **QUICK, **options)
    with contextlib.closing(env), lr.ExperienceReplay(f"{name}_demos", STEPS) as demos:
        (episode,) = lr.rollout(env, wave, replay=demos, task="Wave")
    return episode, env.data_spec


def record_alike(stack, sides):
    kind, prefixes = ("bi_so_follower", ["left_", "right_"]) if sides else ("so101_follower", [""])
    options = [f"lerobot.type={kind}", f"lerobot.id={kind}", "lerobot.calibration_dir=robots", "max_speed=120"]
    for side in sides or [None]:
        name = f"{kind}_{side}" if side else kind
        _, reach = emulated(stack, name)
        Setup(setup_path(f"our_{name}"), reach).save()
        options.append(f"lerobot.{side}_arm_config.port={reach['port']}" if side else f"lerobot.port={reach['port']}")
    if sides:
        setup(f"our_{kind}", *(f"{side}=our_{kind}_{side}" for side in sides))
    setup(kind, *options, *limits(prefixes))

    ours, our_spec = waved(f"our_{kind}", len(prefixes), control="joints", units="degrees", max_speed=3)
    theirs, their_spec = waved(kind, len(prefixes))
    actions, states = ((ours[key] - theirs[key]).abs().max() for key in ("action", ("next", "observation", "state")))
    is_described_alike = (our_spec.names, our_spec.units) == (their_spec.names, their_spec.units)
    print(f"{kind}: actions within {actions:.3f} of our driver's, and states within {states:.3f}; a tick is {TICK:.3f}")
    moved = ours["observation", "state"].std(0).min() > 5
    return is_described_alike and moved and actions < 1e-3 and states < 2 * TICK


def open_in_lerobot():
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    lr.convert("our_bi_so_follower_demos", "export", format="lerobot")
    theirs, ours = LeRobotDataset("local/export", root="export"), lr.load_dataset("our_bi_so_follower_demos")
    again = LeRobotDataset.create(
        "local/again",
        FPS,
        {key: theirs.features[key] for key in ("action", "observation.state")},
        root="again",
        robot_type="bi_so_follower",
    )
    for row in map(theirs.__getitem__, range(len(theirs))):
        again.add_frame({key: row[key] for key in ("action", "observation.state", "task")})
    again.save_episode()
    again.finalize()
    back = lr.load_dataset("again")
    actions = back.episodes()[0]["action"]
    print(f"A pair's export opens as {theirs.meta.robot_type}. Rewritten by LeRobot, its units are still", end=" ")
    print(*dict.fromkeys(back.metadata["units"]["action"]), sep=" and ")
    return back.metadata["units"] == ours.metadata["units"] and actions.equal(ours.episodes()[0]["action"][:-1])


def lead_and_see(stack):
    """LeRobot's leader drives LeRobot's follower and then ours, which has one of LeRobot's cameras."""
    leader, _ = emulated(stack, "blue", "leaders")
    leader.mechanism.angles[:] = pose = [0.6, -0.5, 0.4, 1.0, -0.3, 1.2]
    led = ["type=so101_leader", f"port={leader.port}", "id=blue", "calibration_dir=leaders"]
    video = videos.encode(Path("top.mp4").absolute(), videos.moving(30000))
    camera = ["cameras.top.type=opencv", f"cameras.top.index_or_path={video}"]
    follower, reach = emulated(stack, "red")
    Setup(setup_path("ours"), reach).save()
    setup("ours", *(f"leader.lerobot.{each}" for each in led), *camera)
    theirs = ["type=so101_follower", f"port={follower.port}", "id=red", "calibration_dir=robots"]
    options = [*(f"lerobot.{each}" for each in theirs), *(f"leader.lerobot.{each}" for each in led)]
    setup("theirs", *options, *limits([""]), "max_speed=120")

    gaps, teleop = [], {"name": "leader", "drive": True, "grace": 0}
    for name, more in {"theirs": {}, "ours": {"control": "joints", "units": "degrees"}}.items():
        follower.mechanism.angles[:] = 0
        with contextlib.closing(lr.make_env("robot", name=name, teleop=teleop, **QUICK | more)) as env:
            (episode,) = lr.rollout(env, max_steps=10)
            gaps.append(np.abs(follower.mechanism.angles - pose).max())
    print(f"so101_leader: both followers end within {max(gaps):.3f} rad of it")
    print(f"opencv: frames of {list(episode['observation', 'top'].shape[1:])}")
    return max(gaps) < 0.01 and episode["observation", "top"].any()


def plug_in():
    ranges = ["limits.shoulder.pos=[-9,9]", "limits.elbow.pos=[-9,9]", "limits.gripper.pos=[0,9]"]
    setup("plugged", "lerobot.type=wheeled", "lerobot.lead=0.5", *ranges, "limits.x.vel=[-1,1]", "max_speed=60")
    with contextlib.closing(lr.make_env("robot", name="plugged", **QUICK)) as env:
        (episode,) = lr.rollout(env, lambda step: step.set("action", torch.full((4,), 99.0)), max_steps=2)
    print(f"A plug-in's robot was first sent {episode['action'][0].tolist()}")
    return episode["action"][0].tolist() == [0.5, 0.5, 0.5, 1]


def install_plug_in():
    Path("lerobot_robot_wheeled-1.dist-info").mkdir()
    Path("lerobot_robot_wheeled-1.dist-info/METADATA").write_text("Name: lerobot_robot_wheeled\nVersion: 1\n")
    Path("lerobot_robot_wheeled").mkdir()
    Path("lerobot_robot_wheeled/__init__.py").write_text("from .wheeled import Wheeled, WheeledConfig")
    Path("lerobot_robot_wheeled/wheeled.py").write_text(PLUG_IN)
    sys.path.append(str(Path.cwd()))


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.chdir(scratch))
        os.environ |= dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "HF_HOME"), scratch) | {"HF_HUB_OFFLINE": "1"}
        _, terminal = os.openpty()  # for a leader's keys
        sys.stdin = stack.enter_context(os.fdopen(terminal))
        install_plug_in()
        checks = {
            "so_follower": record_alike(stack, ()),
            "bi_so_follower": record_alike(stack, ("left", "right")),
            "a pair's dataset": open_in_lerobot(),
            "a leader and a camera": lead_and_see(stack),
            "a plug-in": plug_in(),
        }
    failed = [name for name, passed in checks.items() if not passed]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
