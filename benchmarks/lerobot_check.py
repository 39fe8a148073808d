"""Our exports in the real LeRobot: they open, show the right frames and depth, merge, load from a stand-in for the Hub,
and replay the same motion on our emulator.

    python benchmarks/lerobot_check.py PYTHON [CHECK …]

PYTHON is the interpreter of an environment that has `lerobot[dataset,feetech,dynamixel]`. The exit status is 1 if a
check fails. The checks are named in `CHECKS`, and by default all are run.

The replay is of 120 steps by joints, on an SO-101 and a Koch arm. It is compared over the last 90, since LeRobot starts
wherever it finds the arm.
"""

import contextlib
import http.server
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
from lerobot_rl.testing import hub, lerobot_arm, videos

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


# Four episodes whose depth, 0.5 m and up, tells each frame from every other.
RECORD = """
import sys, numpy as np
from lerobot.configs import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.feature_utils import hw_to_dataset_features
root, storage, unit = sys.argv[1:]
joints = {f"joint_{number}.pos": float for number in range(3)}
cameras = {"Front": (64, 96, 3), "front_depth": (64, 96, 1)}
video = storage != "image"
features = hw_to_dataset_features(joints | cameras, "observation", video) | hw_to_dataset_features(joints, "action")
features["complementary_info.penalty"] = {"dtype": "float32", "shape": (1,), "names": None}
encoder = RGBEncoderConfig(vcodec=storage) if video else None
data = LeRobotDataset.create("local/source", 30, features, root, "so_follower", video, rgb_encoder=encoder)
for frame in range(48):
    metres = (0.5 + frame / 20 + np.linspace(0, 0.3, 96) * np.ones((64, 1)))[..., None].astype("f4")
    data.add_frame({
        "observation.state": np.full(3, frame, "f4"), "action": np.full(3, frame + 0.5, "f4"), "task": "Reach",
        "observation.images.Front": np.full((64, 96, 3), 5 * frame, "u1"),
        "observation.images.front_depth": metres if unit == "m" else np.rint(1000 * metres).astype("u2"),
        "complementary_info.penalty": np.array([-frame], "f4"),
    })
    if frame % 12 == 11:
        data.save_episode(parallel_encoding=False)
data.finalize()
"""

MERGE = """
import json, sys, numpy as np
from lerobot.datasets.dataset_tools import merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
source, export, out = sys.argv[1:]
both = [LeRobotDataset(f"local/{n}", root=root, video_backend="pyav") for n, root in enumerate((source, export))]
merge_datasets(both, "local/merged", out)
data = LeRobotDataset("local/merged", root=out, video_backend="pyav", depth_output_unit="mm")
rows, depth = [data[index] for index in range(len(data))], "observation.images.front_depth"
frames = np.array([row["observation.state"][0] for row in rows])
millimetres = 500 + 50 * frames[:, None, None, None] + np.linspace(0, 300, 96)
print(json.dumps({
    "frames": frames.tolist(), "depth_keys": data.meta.depth_keys,
    "depth_error": float(np.abs(np.stack([row[depth] for row in rows]) - millimetres).max()),
    "level_error": float(np.abs([255 * row["observation.images.Front"].mean() for row in rows] - 5 * frames).max()),
    "penalties": [float(row["complementary_info.penalty"]) for row in rows] == (-frames).tolist(),
    "mean_error": float(abs(both[1].meta.stats[depth]["mean"].item() - millimetres[48:].mean())),
}))
"""

FETCH = """
from lerobot.datasets.lerobot_dataset import LeRobotDataset
data = LeRobotDataset("me/pushed", video_backend="pyav")
print(data.num_episodes, len(data), data[0]["action"].shape[0])
"""


def in_lerobot(python, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"HF_HUB_OFFLINE": "1"} | variables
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
    expected = [TASK], lerobot_arm.JOINTS, {"so101": "so_follower", "koch": "koch_follower"}[kind], STEPS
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


def merges(python, folder):
    """LeRobot records, we curate and export, and LeRobot merges the two and reads every frame back."""
    right = []
    for storage, unit in (("libsvtav1", "mm"), ("hevc", "m"), ("image", "mm"), ("image", "m")):
        source, export, merged = (folder / f"{name}_{storage}_{unit}" for name in ("source", "export", "merged"))
        in_lerobot(python, "-c", RECORD, source, storage, unit)
        dataset = lr.load_dataset(source)
        dataset.edit(1, drop=True), dataset.edit(2, keep=range(3, 9)), dataset.edit(3, success=False)
        if unit == "m":  # the rewards that follow from a success are a column that the source lacks
            dataset.edit(2, success=True)
        lr.convert(source, export, format="lerobot", like=source if unit == "m" else None)
        got = json.loads(in_lerobot(python, "-c", MERGE, source, export, merged).splitlines()[-1])
        print(
            f"{storage}, depth in {unit}: merged, with depth within {got['depth_error']:.1f} mm, its mean in the "
            f"statistics within {got['mean_error']:.1f} mm, and brightness within {got['level_error']:.1f} levels"
        )
        right += [got["frames"] == [*range(48), *range(12), *range(27, 33), *range(36, 48)], got["penalties"]]
        right += [len(got["depth_keys"]) == 1, got["depth_error"] < 3, got["mean_error"] < 3, got["level_error"] < 4]
    return all(right)


def pushed(python, folder):
    """LeRobot loads what we pushed to a stand-in on loopback, and we load its download with the Hub switched off."""
    source = lerobot_arm.write(
        folder / "to_push", lerobot_arm.demonstrations("degrees", 3), camera="observation.images.a"
    )
    ours = Path(sys.executable).with_name("lerobot-rl")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), hub.Hub().handler()) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": hub.TOKEN}
        variables |= {"HF_HOME": str(folder / "hf"), "HF_LEROBOT_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "0"}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        for drop in ("[]", "[0]"):
            command = [ours, "convert", source, "me/pushed", "push=true", f"drop={drop}"]
            subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
        loaded = in_lerobot(python, "-c", FETCH, **variables).split()[-3:]
        server.shutdown()
    offline = os.environ | variables | {"HF_HUB_OFFLINE": "1"}
    found = subprocess.run([ours, "inspect", "me/pushed"], env=offline, capture_output=True, text=True)
    print(f"After two pushes LeRobot has {loaded[0]} episodes; inspect of its download exits with {found.returncode}")
    return loaded == ["2", "40", "6"] and not found.returncode


CHECKS = {
    "so101": lambda python, folder: replay(python, "so101", folder),
    "koch": lambda python, folder: replay(python, "koch", folder),
    "video": copied_video,
    "merge": merges,
    "push": pushed,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(XDG_CACHE_HOME=f"{scratch}/cache", XDG_DATA_HOME=f"{scratch}/data")
        failed = [name for name in sys.argv[2:] or CHECKS if not CHECKS[name](sys.argv[1], Path(scratch))]
    print(f"Failed: {', '.join(failed)}" if failed else "All checks passed.")
    sys.exit(bool(failed))
