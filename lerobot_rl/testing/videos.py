"""Small videos, written and read by the ffmpeg program, which shares no code of ours with clips."""

import subprocess
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np

H264 = "-c:v libx264 -pix_fmt yuv420p"


def moving(count: int, height: int = 32, width: int = 48) -> np.ndarray:
    """uint8 `[count, 3, H, W]`: a texture that slides, so that every frame differs and depends on its neighbours."""
    texture = np.random.default_rng(0).integers(256, size=(3, height // 4 + 1, width // 4 + count), dtype="u1")
    texture = texture.repeat(4, 1).repeat(4, 2)
    return np.stack([texture[:, :height, step : step + width] for step in range(count)])


def ffmpeg(*arguments: Any, content: bytes | None = None) -> bytes:
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-v", "error", *map(str, arguments)]
    return subprocess.run(command, input=content, check=True, capture_output=True).stdout


def encode(path: Path, frames: np.ndarray, options: str = H264, fps: float = 10) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f"-f rawvideo -pix_fmt rgb24 -s {frames.shape[3]}x{frames.shape[2]} -r {fps} -i -"
    ffmpeg(*source.split(), *options.split(), path, content=frames.transpose(0, 2, 3, 1).tobytes())
    return path


def decode(path: Path, height: int = 32, width: int = 48) -> np.ndarray:
    raw = ffmpeg("-i", path, "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    return np.frombuffer(raw, "u1").reshape(-1, height, width, 3).transpose(0, 3, 1, 2)
