"""LeRobotDatasets v3.0, written as LeRobot writes them: a row group for each episode, and videos that are joined."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lerobot_rl.testing import videos

PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
TASKS = ["Lift the cube", "Pose « zéro »"]


def episode_table(number, length):
    """Its state is its number and the step's."""
    steps = np.arange(length)
    state = np.stack([np.full(length, number), steps], 1).astype("f4")
    vectors = {"action": -state, "observation.state": state}
    columns = {name: pa.FixedSizeListArray.from_arrays(values.reshape(-1), 2) for name, values in vectors.items()}
    columns |= {"next.done": steps == length - 1, "timestamp": np.float32(steps / 10), "frame_index": steps}
    return pa.table(columns | {"episode_index": np.full(length, number), "task_index": np.full(length, number % 2)})


def write_v3(root, lengths, files=None, cameras=()):
    """`files` has the number of each episode's file. Returns each camera's frames, of all episodes in a row."""
    files = np.array(files or [0] * len(lengths))
    tables = [episode_table(number, length) for number, length in enumerate(lengths)]
    features = {name: {"dtype": "float32", "shape": [2]} for name in ("action", "observation.state")}
    scalars = {"next.done": "bool", "timestamp": "float32"} | dict.fromkeys(tables[0].column_names[4:], "int64")
    features |= {name: {"dtype": dtype, "shape": [1]} for name, dtype in scalars.items()}
    keys = [f"observation.images.{camera}" for camera in cameras]
    frames = {camera: [] for camera in cameras}
    for file in np.unique(files).tolist():
        name, numbers = PLACE.format(chunk_index=0, file_index=file), np.flatnonzero(files == file)
        own = np.array(lengths)[numbers]
        listing = {"episode_index": numbers, "length": own, "tasks": [[TASKS[number % 2]] for number in numbers]}
        for part in ("data", *(f"videos/{key}" for key in keys)):
            listing |= {f"{part}/chunk_index": 0 * numbers, f"{part}/file_index": 0 * numbers + file}
        for shift, (camera, key) in enumerate(zip(cameras, keys, strict=True)):
            listing[f"videos/{key}/from_timestamp"] = (own.cumsum() - own) / 10
            listing[f"videos/{key}/to_timestamp"] = own.cumsum() / 10
            pixels = videos.moving(own.sum() + 9)[file + shift :][: own.sum()]
            frames[camera] += list(videos.decode(videos.encode(root / f"videos/{key}/{name}.mp4", pixels)))
        for folder in ("data", "meta/episodes"):
            (root / folder / "chunk-000").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(listing), root / f"meta/episodes/{name}.parquet")
        with pq.ParquetWriter(root / f"data/{name}.parquet", tables[0].schema) as writer:
            for number in numbers:
                writer.write_table(tables[number])
    pq.write_table(pa.table({"task_index": [0, 1], "__index_level_0__": TASKS}), root / "meta/tasks.parquet")
    info = {"codebase_version": "v3.0", "fps": 10, "total_episodes": len(lengths)}
    info |= {"data_path": f"data/{PLACE}.parquet", "video_path": f"videos/{{video_key}}/{PLACE}.mp4"}
    info["features"] = features | {key: {"dtype": "video"} for key in keys}
    (root / "meta/info.json").write_text(json.dumps(info))
    return frames
