"""A LeRobotDataset v3.0 of any size, from a few real videos whose packets are repeated as they are."""

import concurrent.futures
import fractions
import itertools
import json
import multiprocessing
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import lerobot_rl as lr
from lerobot_rl.media.mp4 import Mp4
from lerobot_rl.media.resize import resize_frames

FPS = 30
JOINTS = 6
CAMERAS = ("observation.images.front", "observation.images.wrist")
EPISODES_PER_FILE = 25  # of 30 s, which is about LeRobot's own 200 MB


def write_dataset(root: Path, videos: Sequence[Path], episodes: int, length: int) -> Path:
    """`length` must be even, so that each episode begins on a key frame of videos that have one every 2 frames."""
    random, states = np.random.default_rng(0), root.with_suffix(".npz")
    np.savez(
        states,
        observations=random.random((episodes, length + 1, JOINTS), np.float32),
        actions=random.random((episodes, length, JOINTS), np.float32),
    )
    lr.convert(states, root, format="lerobot", fps=FPS, task="Pick it up")

    listing = root / "meta/episodes/chunk-000/file-000.parquet"
    columns, info = pq.read_table(listing).to_pydict(), json.loads((root / "meta/info.json").read_text())
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    files, places = np.divmod(np.arange(episodes), EPISODES_PER_FILE)
    for number, camera in enumerate(CAMERAS):
        for file, count in enumerate(np.bincount(files)):
            path = root / info["video_path"].format(video_key=camera, chunk_index=0, file_index=file)
            _repeat([*videos[number:], *videos[:number]], path, count * length)
        spans = {"from_timestamp": places * length / FPS, "to_timestamp": (places + 1) * length / FPS}
        spans |= {"chunk_index": np.zeros_like(files), "file_index": files}
        columns |= {f"videos/{camera}/{name}": values for name, values in spans.items()}
        info["features"][camera] = {
            "dtype": "video",
            "shape": [*Mp4(videos[0]).size, 3],
            "names": ["height", "width", "channels"],
            "info": {"video.codec": "av1", "video.fps": FPS, "video.is_depth_map": False},
        }
    pq.write_table(pa.table(columns), listing)
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def shrink(video: Path, path: Path, side: int) -> Path:
    """The same footage as LeRobot would have saved it at this size, with its default encoder and settings."""
    # In another process: as root, SVT-AV1 gives its caller real-time priority, which would favour us ever after.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_shrink, video, path, side).result()


def _shrink(video: Path, path: Path, side: int) -> Path:
    torch.set_num_threads(1)  # a forked process cannot use its parent's pool
    source = Mp4(video)
    with av.open(path, "w") as output:
        stream = output.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width, stream.pix_fmt = side, side, "yuv420p"
        for frame in source.cut(np.arange(len(source.times))).frames():
            pixels = np.ascontiguousarray(resize_frames(frame, (side, side)).transpose(1, 2, 0))
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())
    return path


def _repeat(videos: Sequence[Path], path: Path, frames: int) -> None:
    packets = []
    for video in videos:
        with av.open(video) as source:
            own = [(bytes(packet), packet.is_keyframe) for packet in source.demux(video=0) if packet.size]
        packets += own[: len(own) // 2 * 2]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(videos[0]) as template, av.open(path, "w") as output:
        stream = output.add_stream_from_template(template.streams.video[0], opaque=True)
        for time, (content, is_keyframe) in zip(range(frames), itertools.cycle(packets)):
            packet = av.Packet(content)
            packet.stream, packet.is_keyframe, packet.time_base = stream, is_keyframe, fractions.Fraction(1, FPS)
            packet.pts, packet.dts, packet.duration = time, time, 1
            output.mux(packet)
