"""Films episodes as a rollout runs them."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from lerobot_rl.collect.observer import Observer, Running
from lerobot_rl.errors import RenderingError
from lerobot_rl.media.video import VideoWriter

log = logging.getLogger(__name__)

_DEFAULT_FPS = 30


def video_path(folder: Path, number: int) -> Path:
    return folder / f"eval_episode_{number}.mp4"


class Filming(Observer):
    """Writes the first `count` episodes to `folder`, and keeps episode 0's frames if asked.

    Where nothing can be rendered, it says so once and writes no videos, so that the scores still come.
    """

    def __init__(self, env: EnvBase, folder: Path, count: int, fps: float | None, *, keep_first: bool) -> None:
        self._env = env
        self._folder = folder
        self._count = count
        self._fps = fps or 0.0
        self._writers: dict[int, VideoWriter] = {}
        self.first: list[np.ndarray] | None = [] if keep_first else None

    def observe(self, running: Running) -> None:
        wanted = {m: n for m, n in running.items() if n < self._count or (n == 0 and self.first is not None)}
        if not wanted:
            return
        try:
            frames = self._render()
        except RenderingError as error:
            if self.first is not None or self._writers:
                raise
            log.warning("No videos are saved. %s", error)
            self._count = 0
            return
        for member, number in wanted.items():
            if number == 0 and self.first is not None:
                self.first.append(frames[member].copy())
            if number < self._count:
                if number not in self._writers:
                    self._writers[number] = VideoWriter(video_path(self._folder, number), self._fps)
                self._writers[number].write(frames[member])

    def finish(self, number: int) -> Path | None:
        """Wait for an episode's video, if it has one."""
        if writer := self._writers.pop(number, None):
            writer.close()
            return writer.path
        return None

    def discard(self, number: int) -> None:
        if writer := self._writers.pop(number, None):
            writer.cancel()
        if number == 0 and self.first:
            self.first.clear()

    def cancel(self) -> None:
        for writer in self._writers.values():
            writer.cancel()

    def _render(self) -> list[np.ndarray]:
        frames = self._for_each_member(self._env.render() if hasattr(self._env, "render") else None)
        for frame in frames:
            if frame is None or isinstance(frame, RenderingError):
                raise frame or RenderingError("This env does not render frames.")
        if not self._fps:
            metadata = self._for_each_member(getattr(self._env, "metadata", None))[0]
            self._fps = (metadata or {}).get("render_fps") or _DEFAULT_FPS
        return [np.asarray(frame) for frame in frames]

    def _for_each_member(self, answer: Any) -> list[Any]:
        return list(answer) if self._env.ndim and answer is not None else [answer]
