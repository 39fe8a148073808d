"""Tables, RLDS and bags at two sizes, ten times apart, beside the bare read of the library under each.

python benchmarks/formats.py [NAME ...]

"Reader" finds the steps' columns and reads them all; "import" is all of `load_dataset`, which also applies the rules,
and writes and syncs the cache; "bare write" only writes and syncs as many bytes.
Times are CPU seconds, the least of three rounds in which they take turns.

The bare read is pyarrow's `read_csv`, `read_json` or `Table.from_pandas`, `json.loads`, the `tfrecord` package's
loader, or `rosbags` deserialising every message.
"""

import contextlib
import ctypes
import io
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.json
import simplejpeg
import tfrecord
from rosbags.highlevel import AnyReader
from workloads import PeakMemory, machine

from lerobot_rl import load_dataset
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers import registry
from lerobot_rl.testing.bags import BagWriter
from lerobot_rl.testing.rlds import features, image, tensor, write_rlds

RANDOM = np.random.default_rng(0)
JOINTS = [f"joint_{number}" for number in range(7)]
VECTORS = {"/joint_states": "state", "/command": "action"}


class Case(NamedTuple):
    write: Callable[[Path, int], Path]
    bare: Callable[[Path], object]
    steps: int  # of the smaller
    options: dict[str, Any] | None = None


def table(steps: int) -> pd.DataFrame:
    names = [*(f"state_{n}" for n in range(17)), *(f"action_{n}" for n in range(6)), "reward"]
    frame = pd.DataFrame(RANDOM.normal(size=(steps, len(names))), columns=names)
    return frame.assign(episode=np.arange(steps) // 500, done=np.arange(steps) % 500 == 499)


def write_csv(path: Path, steps: int) -> Path:
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(table(steps)), path)
    return path


def write_json(path: Path, steps: int, lines: bool = False) -> Path:
    frame = table(steps)
    lists = {key: frame.filter(like=f"{key}_").to_numpy().tolist() for key in ("state", "action")}
    frame[["reward", "episode", "done"]].assign(**lists).to_json(path, orient="records", lines=lines)
    return path


def jpeg(height: int, width: int) -> bytes:
    shades = RANDOM.integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8)
    return simplejpeg.encode_jpeg(shades.repeat(8, axis=0).repeat(8, axis=1), 90, colorsubsampling="420")


def write_shard(path: Path, steps: int, length: int = 100) -> Path:
    frames = [jpeg(256, 256) for _ in range(length)]
    row = np.arange(length)
    observed = {"state": tensor("float32", 8), "image": image("uint8", 256, 256, 3)}
    declared = {"observation": features(observed), "action": tensor("float32", 7), "reward": tensor("float32")}
    declared |= dict.fromkeys(("is_first", "is_last", "is_terminal"), tensor("bool"))
    declared["language_instruction"] = {"text": {}}
    episode = {"observation/state": RANDOM.normal(size=(length, 8)), "observation/image": frames}
    episode |= {"action": RANDOM.normal(size=(length, 7)), "reward": (row == length - 1) * 1.0}
    episode |= {"is_first": row == 0, "is_last": row == length - 1, "is_terminal": row == length - 1}
    episode["language_instruction"] = [b"put the cup on the plate"] * length
    episodes = [{f"steps/{key}": values for key, values in episode.items()}] * (steps // length)
    return write_rlds(path, declared, {"train": [episodes]})


def read_shard(folder: Path) -> None:
    for _ in tfrecord.tfrecord_loader(str(next(folder.glob("*.tfrecord*"))), None):
        pass


def bag_case(container: str, camera: str | None, steps: int) -> Case:
    """Joints at 100 Hz, commands at 50 and a camera at 30, read at 30 fps."""
    ros = BagWriter(container)

    def messages(steps: int) -> Iterator[tuple[float, str, Any]]:
        picture = jpeg(480, 640)
        frames = {
            # What follows a JPEG's end makes each distinct, since the cache would store equal ones once.
            "jpeg": [ros.compressed(picture + step.to_bytes(4), "jpeg") for step in range(steps * (camera == "jpeg"))],
            "raw": [ros.image(RANDOM.integers(256, size=(240, 320, 3), dtype=np.uint8), "bgr8")],
            "depth": [ros.image(RANDOM.integers(4000, size=(240, 320), dtype=np.uint16), "16UC1")],
        }.get(camera or "")
        for tick in range(10 * steps):
            if tick % 3 == 0:
                yield tick / 300, "/joint_states", ros.joints(JOINTS, RANDOM.random(7), RANDOM.random(7))
            if tick % 6 == 0:
                yield tick / 300, "/command", ros.array(RANDOM.random(7))
            if tick % 10 == 0 and frames:
                yield tick / 300, "/camera", frames[tick // 10 % len(frames)]

    keys = VECTORS | ({"/camera": "front"} if camera else {})
    return Case(lambda path, steps: ros.write(path, messages(steps)), read_bag, steps, {"keys": keys, "fps": 30})


def read_bag(path: Path) -> None:
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            reader.deserialize(data, connection.msgtype)


CASES = {
    "CSV": Case(write_csv, pyarrow.csv.read_csv, 30_000),
    "JSON Lines": Case(lambda path, steps: write_json(path, steps, lines=True), pyarrow.json.read_json, 10_000),
    "JSON": Case(write_json, lambda path: json.loads(path.read_bytes()), 5_000),
    "RLDS": Case(write_shard, read_shard, 1_000),
    "ROS 1, joints": bag_case("ros1", None, 1_000),
    "SQLite, joints": bag_case("sqlite3", None, 1_000),
    "MCAP, JPEG": bag_case("mcap", "jpeg", 300),
    "MCAP, raw frames": bag_case("mcap", "raw", 150),
    "MCAP, depth": bag_case("mcap", "depth", 150),
}


def read(path: Path, options: dict[str, Any]) -> None:
    for recording in registry.read(path, ImportOptions.of(**options), Report()):
        for column in filter(lambda column: getattr(column, "shape", ()), recording.columns.values()):
            rows = 16 if len(column.shape) > 2 and not isinstance(column, np.ndarray) else column.shape[0]
            for start in range(0, column.shape[0], rows):
                column[start : start + rows]


def load(path: Path, options: dict[str, Any]) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        load_dataset(path, path.with_name("cache"), **options)


def write_bytes(path: Path, size: int) -> None:
    block = RANDOM.bytes(1 << 20)
    path.with_name("cache").mkdir()
    with (path.with_name("cache") / "bytes").open("wb", buffering=0) as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        os.fsync(file.fileno())


def cpu_seconds(action: Callable[..., object], path: Path, *arguments: Any) -> float:
    shutil.rmtree(path.with_name("cache"), ignore_errors=True)
    start = time.process_time()
    action(path, *arguments)
    return time.process_time() - start


def release_memory() -> None:
    """So that an import cannot hide its memory in what was freed before it (glibc)."""
    pyarrow.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)


def measure_data_frame(steps: int) -> None:
    """Its bare read is pyarrow's conversion. It has no reader of its own, since it is saved as a file first."""
    frame = table(steps)

    def load_frame(path: Path) -> None:
        with contextlib.redirect_stderr(io.StringIO()):
            load_dataset(frame, path.with_name("cache"))

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "data")
        release_memory()
        with PeakMemory() as memory:
            load_frame(path)
        stored = sum(file.stat().st_blocks * 512 for file in Path(scratch, "cache").rglob("*"))
        actions = [
            (lambda path: pyarrow.Table.from_pandas(frame), path),
            (load_frame, path),
            (write_bytes, path, stored),
        ]
        bare, whole, writing = np.min([[cpu_seconds(*action) for action in actions] for _ in range(3)], axis=0)
    times = f"{bare:.3f} s | | {whole / bare:.1f}× | {writing / bare:.1f}×"
    size = frame.memory_usage().sum()
    print(f"| DataFrame | {steps:,} | {size / 1e6:.0f} MB | {times} | {memory.megabytes:.0f} MB |", flush=True)


def measure(name: str, case: Case, steps: int) -> None:
    options = case.options or {}
    with tempfile.TemporaryDirectory() as scratch:
        path = case.write(Path(scratch, "data"), steps)
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file())
        release_memory()
        with PeakMemory() as memory:
            load(path, options)
        stored = sum(file.stat().st_blocks * 512 for file in Path(scratch, "cache").rglob("*"))
        actions = [(case.bare, path), (read, path, options), (load, path, options), (write_bytes, path, stored)]
        bare, reader, whole, writing = np.min([[cpu_seconds(*action) for action in actions] for _ in range(3)], axis=0)
    times = f"{bare:.3f} s | {reader / bare:.1f}× | {whole / bare:.1f}× | {writing / bare:.1f}×"
    print(f"| {name} | {steps:,} | {size / 1e6:.0f} MB | {times} | {memory.megabytes:.0f} MB |", flush=True)


def is_chosen(name: str) -> bool:
    return not sys.argv[1:] or any(word.lower() in name.lower() for word in sys.argv[1:])


if __name__ == "__main__":
    logging.disable()
    print(machine())
    print("| Format | Steps | Size | Bare read | Reader | Import | Bare write | Import's memory |")
    for name, case in CASES.items():
        if is_chosen(name):
            for steps in (case.steps, 10 * case.steps):
                measure(name, case, steps)
    if is_chosen("DataFrame"):
        for steps in (30_000, 300_000):
            measure_data_frame(steps)
