"""LeRobotDatasets of an arm, made from encoder ticks as LeRobot makes them, with no code of ours."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lerobot_rl.testing import videos

JOINTS = [
    f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
]
RANGES = np.array([[758, 3292], [612, 2947], [871, 3087], [921, 3246], [0, 4095], [2031, 3476]])
TASKS = ['Pick up the "red" cube', "=SUM(A1) </script><b>café</b>"]


def in_units(ticks: np.ndarray, units: str, ranges: np.ndarray = RANGES) -> np.ndarray:
    low, high = np.transpose(ranges)
    share = (np.asarray(ticks) - low) / (high - low)
    values = (ticks - (low + high) / 2) * 360 / 4095 if units == "degrees" else 200 * share - 100
    values[..., -1] = 100 * share[..., -1]
    return values.astype("f4")


def reach(start: np.ndarray, target: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The ticks of a follower, and of the leader that it trails."""
    states = [np.asarray(start, float)]
    for _ in range(length):
        states.append(states[-1] + 0.15 * (target - states[-1]))
    follower = np.array(states[:-1])
    return np.rint(follower), np.rint(follower + 0.8 * (target - follower))


def demonstrations(
    units: str, count: int = 2, length: int = 20, ranges: np.ndarray = RANGES, target: Any = None, seed: int = 0
) -> list[tuple[np.ndarray, ...]]:
    """A (states, actions) for each episode."""
    random, middle = np.random.default_rng(seed), np.mean(ranges, axis=1)
    target = middle + np.array([500, -400, 450, 350, -600, 300]) if target is None else target
    starts = middle + random.uniform(-150, 150, (count, 6))
    return [tuple(in_units(ticks, units, ranges) for ticks in reach(start, target, length)) for start in starts]


def write(
    root: Path,
    episodes: list[Any],
    *,
    robot: str = "so101_follower",
    fps: float = 30,
    names: Any = JOINTS,
    camera: str | None = None,
    codec: str = videos.H264,
    more: dict[str, Any] | None = None,
) -> Path:
    """As v3.0. `more` gives further columns, each for all the rows."""
    lengths = [len(states) for states, _ in episodes]
    numbers = np.repeat(np.arange(len(lengths)), lengths)
    frames = np.concatenate(list(map(np.arange, lengths)))
    data = {"timestamp": (frames / fps).astype("f4"), "frame_index": frames, "episode_index": numbers}
    data |= {"index": np.arange(len(frames)), "task_index": numbers % 2} | (more or {})
    features = {}
    for key, parts in zip(("observation.state", "action"), zip(*episodes, strict=True), strict=True):
        values = np.concatenate(parts)
        data[key] = pa.array(values.tolist(), pa.list_(pa.float32(), values.shape[1]))
        features[key] = {"dtype": "float32", "shape": [values.shape[1]], "names": names}
    listed = [
        {"episode_index": n, "tasks": [TASKS[n % 2]], "length": length, "data/chunk_index": 0, "data/file_index": 0}
        for n, length in enumerate(lengths)
    ]
    if camera:
        videos.encode(root / f"videos/{camera}/chunk-000/file-000.mp4", videos.moving(len(frames)), codec, fps)
        features[camera] = {"dtype": "video", "shape": [32, 48, 3], "names": ["height", "width", "channels"]}
        for row, stop in zip(listed, np.cumsum(lengths), strict=True):
            times = {"from_timestamp": (stop - row["length"]) / fps, "to_timestamp": stop / fps}
            row |= {f"videos/{camera}/{name}": v for name, v in (times | {"chunk_index": 0, "file_index": 0}).items()}
    tables = {
        "data/chunk-000/file-000.parquet": pa.table(data),
        "meta/episodes/chunk-000/file-000.parquet": pa.Table.from_pylist(listed),
        "meta/tasks.parquet": pa.table({"task_index": [0, 1], "__index_level_0__": TASKS}),
    }
    for name, table in tables.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / name)
    info = {"codebase_version": "v3.0", "robot_type": robot, "fps": fps, "total_episodes": len(lengths)}
    info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    return root


def read(root: Path) -> tuple[dict[str, Any], dict[str, np.ndarray], list[str]]:
    """A v3.0 dataset's info, its rows as arrays, and each row's task."""
    table = pa.concat_tables(map(pq.read_table, sorted(root.glob("data/*/*.parquet"))))
    rows = {name: np.array(table[name].to_pylist()) for name in table.column_names}
    indices, sentences = pq.read_table(root / "meta/tasks.parquet").to_pydict().values()
    tasks = dict(zip(indices, sentences, strict=True))
    return json.loads((root / "meta/info.json").read_text()), rows, [tasks[index] for index in rows["task_index"]]


def strip(root: Path) -> None:
    """Leave of an export only what `lerobot-record` writes: no rewards, no ends, and none of our notes."""
    info, stats = (json.loads((root / f"meta/{name}.json").read_text()) for name in ("info", "stats"))
    kept = {"action", "observation.state", "timestamp", "frame_index", "episode_index", "index", "task_index"}
    kept |= {name for name in info["features"] if name.startswith("observation.images.")}
    for path in root.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        pq.write_table(table.select([name for name in table.column_names if name in kept]), path)
    for entries in (info["features"], stats):
        for name in entries.keys() - kept:
            del entries[name]
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/stats.json").write_text(json.dumps(stats))
    (root / "meta/lerobot_rl.json").unlink()
