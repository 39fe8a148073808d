"""Films episodes as a rollout runs them."""

import collections
import logging
from pathlib import Path

import numpy as np
from torchrl.envs import EnvBase

from lerobot_rl.collect.observer import Observer, Running
from lerobot_rl.envs.conversion import as_array
from lerobot_rl.envs.traits import is_ours, of_members
from lerobot_rl.errors import RenderingError
from lerobot_rl.media.video import VideoWriter

log = logging.getLogger(__name__)

_DEFAULT_FPS = 30
_FASTEST_FPS = 50  # an env with a higher rate is filmed at every few steps, at about the default


def video_path(folder: Path, number: int) -> Path:
    return folder / f"eval_episode_{number}.mp4"


class Filming(Observer):
    """Writes the first `count` episodes to `folder`, and keeps episode 0's frames if asked.

    Only those envs are drawn. Unless `fps` is given, a video plays in real time, and skips steps if the env is fast.
    Where nothing can be rendered, it says so once and writes no videos, so that the scores still come.
    """

    def __init__(
        self, env: EnvBase, folder: Path, count: int, fps: float | None, *, keep_first: bool, first_name: int = 0
    ) -> None:
        self._first_name = first_name  # the number in episode 0's file name
        self._env = env
        self._folder = folder
        self._count = count
        self._fps = fps or 0.0
        self._stride = 1  # steps from one frame to the next
        self._observed: collections.Counter[int] = collections.Counter()  # resets and steps, by episode
        self._writers: dict[int, VideoWriter] = {}
        self.first: list[np.ndarray] | None = [] if keep_first else None

    def observe(self, running: Running) -> None:
        if not self._count and self.first is None:
            return
        filmed = {member: number for member, number in running.items() if number < self._count}
        due = {member: number for member, number in filmed.items() if not self._observed[number] % self._stride}
        self._observed.update(filmed.values())
        kept = [member for member, number in running.items() if number == 0 and self.first is not None]
        try:
            frames = self._render([*due, *kept])
        except RenderingError as error:
            if self.first is not None or self._writers:
                raise
            log.warning("No videos are saved. %s", error)
            self._count = 0
            return
        if kept and self.first is not None:
            self.first.append(frames[kept[0]].copy())
        for member, number in due.items():
            if number not in self._writers:
                self._writers[number] = VideoWriter(video_path(self._folder, self._first_name + number), self._fps)
            self._writers[number].write(frames[member])

    def end(self, member: int, number: int) -> None:
        """A video always shows how its episode ended."""
        writer = self._writers.get(number)
        if writer is None:
            return
        if (self._observed[number] - 1) % self._stride:
            writer.write(self._render([member])[member])
        writer.end()

    def finish(self, number: int) -> Path | None:
        """Wait for an episode's video, if it has one."""
        if writer := self._writers.pop(number, None):
            writer.close()
            return writer.path
        return None

    def discard(self, number: int) -> None:
        del self._observed[number]
        if writer := self._writers.pop(number, None):
            writer.cancel()
        if number == 0 and self.first:
            self.first.clear()

    def cancel(self) -> None:
        for writer in self._writers.values():
            writer.cancel()

    def _render(self, members: list[int]) -> dict[int, np.ndarray]:
        if not members:
            return {}
        env = self._env
        if not hasattr(env, "render"):
            raise RenderingError("This env does not render frames.")
        drawn = env.render(only=set(members)) if env.ndim and is_ours(env) else env.render()
        frames = list(drawn) if env.ndim and drawn is not None else [drawn] * env.batch_size.numel()
        for member in members:
            if frames[member] is None or isinstance(frames[member], RenderingError):
                raise frames[member] or RenderingError("This env does not render frames.")
        if not self._fps:
            self._choose_rate()
        return {member: as_array(frames[member]) for member in members}

    def _choose_rate(self) -> None:
        metadata = next(iter(of_members(self._env, "metadata")), None) or {}
        rate = metadata.get("render_fps") or _DEFAULT_FPS
        if rate > _FASTEST_FPS:
            self._stride = round(rate / _DEFAULT_FPS)
        self._fps = rate / self._stride
