"""One camera's video files in a LeRobotDataset. Imported video is copied, and all other frames are encoded.

Imported video is re-encoded only if it was resampled, is HEVC, or is cut between frames that depend on each other.
Video with an odd side is written as 4:4:4, which LeRobot reads but some players do not.
"""

from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.exporters.lerobot_cameras import Camera
from lerobot_rl.data.exporters.lerobot_stats import Stats
from lerobot_rl.data.rules.lazy import batches
from lerobot_rl.media.av_writer import KEYFRAMES, AvWriter
from lerobot_rl.media.clips import Stream
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.media.remux import Mp4Writer, excerpt_of
from lerobot_rl.media.video import VideoWriter

VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK = 1000
# LeRobot matches float32 timestamps to within 0.1 ms, which stops working in a file much longer than this.
SECONDS_PER_FILE = 300

_SAMPLED_FRAMES = 32  # of a copied episode, which are decoded for its statistics


def place_of(file: int) -> dict[str, int]:
    return dict(zip(("chunk_index", "file_index"), divmod(file, FILES_PER_CHUNK), strict=True))


class CameraFiles:
    def __init__(self, root: Path, camera: Camera, fps: float) -> None:
        self._root = root
        self._camera = camera
        self._fps = fps
        self._writer: Mp4Writer | VideoWriter | AvWriter | None = None
        self._copying: Stream | None = None
        self._file, self._frames = -1, 0
        self.codec = ""  # of the first file
        self.encoded = 0  # episodes

    def add(self, frames: np.ndarray | EncodedFrames, stats: Stats) -> dict[str, Any]:
        """Write an episode's frames. Returns where they are, as LeRobot lists that."""
        excerpt = excerpt_of(frames) if isinstance(frames, EncodedFrames) else None
        wanted = self._camera.encoding
        if excerpt and wanted and excerpt.clip.stream.codec != wanted.codec:
            excerpt = None
        stream = excerpt.clip.stream if excerpt else None
        delay = excerpt.delay if excerpt else 0
        fits = stream == self._copying and not (isinstance(self._writer, Mp4Writer) and delay > self._writer.delay)
        if self._writer is None or not fits or self._frames > SECONDS_PER_FILE * self._fps:
            self._begin_file(stream, delay)
        start = self._frames
        if isinstance(self._writer, VideoWriter | AvWriter):
            for batch in batches(frames):  # type: ignore[arg-type]
                stats.add(batch)
                for frame in batch:
                    self._writer.write(self._camera.for_video(frame))
            self._frames += len(frames)
            self.encoded += 1
        elif self._writer and excerpt:
            for batch in batches(frames[:: max(len(frames) // _SAMPLED_FRAMES, 1)]):
                stats.add(batch)
            self._writer.write(excerpt)
            start += excerpt.first
            self._frames += len(excerpt.order)
        times = {"from_timestamp": start / self._fps, "to_timestamp": (start + len(frames)) / self._fps}
        return {f"videos/{self._camera.name}/{name}": value for name, value in (place_of(self._file) | times).items()}

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def __enter__(self) -> "CameraFiles":
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        if kind and isinstance(self._writer, VideoWriter | AvWriter):
            self._writer.cancel()
        else:
            self.close()

    def _begin_file(self, stream: Stream | None, delay: int) -> None:
        self.close()
        self._file, self._frames, self._copying = self._file + 1, 0, stream
        path = self._root / VIDEO_PATH.format(video_key=self._camera.name, **place_of(self._file))
        encoding = self._camera.encoding
        if stream:
            self._writer = Mp4Writer(path, stream, self._fps, delay)
        elif encoding:
            self._writer = AvWriter(path, self._fps, encoding, self._camera.size)
        else:
            self._writer = VideoWriter(path, self._fps, crf=18, keyframes=KEYFRAMES)
        self.codec = self.codec or getattr(stream or encoding, "codec", "h264")
