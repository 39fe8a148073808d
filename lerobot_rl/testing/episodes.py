"""Episodes whose every value says which step it belongs to, and a naive model of a buffer."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

import lerobot_rl as lr
from lerobot_rl.media.clips import Clip
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.spec.episode import Columns
from lerobot_rl.upstream import to_columns, to_tensordict

IMAGE = ("observation", "image")
WIDE = 130  # enough for JPEG


def make_episode(
    tag: int,
    length: int,
    *,
    terminal: bool = False,
    image: bool = True,
    success: bool = False,
    takeover: Iterable[int] = (),
    width: int = 7,
) -> TensorDictBase:
    """Observation t of episode `tag` has the state [tag, t], and an image computed from the same two numbers."""
    time = torch.arange(length + 1)
    observations = TensorDict({"state": torch.stack([torch.full_like(time, tag), time], 1).float()}, [length + 1])
    if image:
        observations["image"] = images(width)[image_numbers(tag, time)]
    last = (time[:-1] == length - 1)[:, None]
    return TensorDict(
        {
            "observation": observations[:-1].clone(),
            "action": -observations["state"][:-1],
            "intervention": torch.isin(time[:-1], torch.tensor(list(takeover), dtype=torch.int64))[:, None],
            "next": {
                "observation": observations[1:].clone(),
                "reward": (tag + time[:-1, None] / 8).float(),
                "terminated": last & terminal,
                "truncated": last & (not terminal),
                "done": last.clone(),
                "success": last & success,
            },
        },
        [length],
    )


def image_numbers(tag: int, time: Any) -> Any:
    return (31 * tag + 7 * time) % 256


@functools.cache
def images(width: int) -> torch.Tensor:
    """The 256 images that episodes are made of."""
    pixels = torch.arange(3 * 5 * width).reshape(3, 5, width)
    return ((pixels + torch.arange(256)[:, None, None, None]) % 256).to(torch.uint8)


@functools.cache
def stored_images(width: int) -> torch.Tensor:
    """As a buffer with `frames="jpeg"` gives them back."""
    return torch.from_numpy(EncodedFrames.of_pixels(images(width).numpy()).decode()) if width > 128 else images(width)


def with_images(episode: TensorDictBase, table: torch.Tensor) -> TensorDictBase:
    """An episode of `make_episode` that takes its images from another table of 256."""
    episode = episode.clone()
    for side in (episode, episode["next"]):
        side[IMAGE] = table[image_numbers(*side["observation", "state"].long().unbind(1))]
    return episode


def with_clip(episode: TensorDictBase, clip: Clip) -> Columns:
    """The columns of an episode of `make_episode`, with its images still encoded in a clip of 256 frames."""
    tag, time = episode["observation", "state"][0].long().tolist()
    frames = EncodedFrames.of_clip(clip.select(image_numbers(tag, time + np.arange(len(episode) + 1))))
    return to_columns(episode) | {IMAGE: frames[:-1], ("next", *IMAGE): frames[1:]}


def stamped(episode: TensorDictBase, number: int) -> TensorDictBase:
    return episode.clone().update(
        {"episode": torch.full(episode.shape, number), "frame_id": torch.arange(len(episode))}
    )


def assert_same(actual: TensorDictBase, expected: TensorDictBase) -> None:
    """Bit for bit, on the keys of `expected`."""
    assert actual.shape == expected.shape
    for key, value in expected.items(True, True):
        assert actual[key].dtype == value.dtype, key
        assert torch.equal(actual[key], value), key


def assert_untorn(batch: TensorDictBase) -> None:
    """Every key of every step comes from the same step of an episode of `make_episode`."""
    batch = batch.reshape(-1)
    state = batch["observation", "state"]
    tag, time = state.long().unbind(1)
    assert torch.equal(batch["action"], -state)
    assert torch.equal(batch["frame_id"], time)
    assert torch.equal(batch["next", "observation", "state"], state + torch.tensor([0.0, 1.0]))
    assert torch.equal(batch["next", "reward"][:, 0], tag + time / 8)
    for side, offset in ((batch, 0), (batch["next"], 1)):
        assert torch.equal(side[IMAGE], stored_images(side[IMAGE].shape[-1])[image_numbers(tag, time + offset)])


class NaiveBuffer:
    """A list of all steps ever written, of which the last `capacity` count."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.episodes: list[TensorDictBase] = []

    def extend(self, episode: TensorDictBase) -> None:
        self.episodes.append(stamped(episode, len(self.episodes)))
        self.steps: TensorDictBase = torch.cat(self.episodes)
        self.stored = range(max(len(self.steps) - self.capacity, 0), len(self.steps))

    def rest_of_episode(self, step: int) -> list[int]:
        """The numbers of `step` and of the steps that follow it in its episode."""
        frame, episode = int(self.steps["frame_id"][step]), self.episodes[self.steps["episode"][step]]
        return list(range(step, step + len(episode) - frame))


def random_history(
    folder: Path, seed: int, frames: str | None = None, clip: Clip | None = None, **options: Any
) -> Iterator[tuple[Any, NaiveBuffer]]:
    """Write random episodes to a real and a naive buffer, with reopens, and yield both after each.

    Their images are stored as `frames` says, or are those of a `clip`.
    """
    random = np.random.default_rng(seed)
    capacity = int(random.integers(1, 30))
    replay, model = lr.ExperienceReplay(folder, capacity, frames=frames, seed=seed, **options), NaiveBuffer(capacity)
    width = WIDE if frames else 7
    table = stored_images(width) if clip is None else torch.from_numpy(clip.decode(slice(None)))
    for tag in range(14):
        length = int(random.choice([1, capacity, capacity + 1, *random.integers(1, 9, size=6)]))
        takeover = np.flatnonzero(random.random(length) < 0.5)
        ending = {"terminal": tag % 2 == 0, "success": tag % 3 == 0}
        episode = make_episode(tag, length, takeover=takeover, width=width, **ending)
        if length > capacity:
            try:
                replay.extend(episode)
            except lr.LeRobotRLError:
                continue
            raise AssertionError("an episode longer than the capacity was accepted")
        step_by_step = random.random() < 0.3
        if clip is not None:
            columns = with_clip(episode, clip)
            for rows in np.split(np.arange(length), length if step_by_step else 1):
                replay.writer.write({key: column[rows] for key, column in columns.items()})
        elif step_by_step:
            for step in episode:
                replay.add(step)
        else:
            replay.extend(episode)
        model.extend(with_images(episode, table))
        if random.random() < 0.25:
            replay.close()
            replay = lr.ExperienceReplay(folder, seed=seed + tag, **options)
        yield replay, model


class FakeEnvs:
    """A batch of envs that play the episodes of `make_episode`, each of which has a tag of its own."""

    def __init__(self, count: int, lengths: Callable[[int], int], first_tag: int = 0, width: int = 7) -> None:
        self._lengths = lengths
        self._width = width
        self._tags = itertools.count(first_tag)
        self._playing = [self._begin() for _ in range(count)]
        self.times = [0] * count  # how many steps each has taken of its episode

    @property
    def tags(self) -> list[int]:
        return [tag for tag, _ in self._playing]

    def step(self, active: Iterable[bool] | None = None) -> TensorDictBase:
        """`[envs]` steps. Those of envs that are not `active` are false in the mask, and are not taken."""
        mask = [True] * len(self.times) if active is None else list(map(bool, active))
        rows = [steps[time] for (_, steps), time in zip(self._playing, self.times, strict=True)]
        batch = to_tensordict({key: np.stack([row[key] for row in rows]) for key in rows[0]}, (len(rows),))
        for env in itertools.compress(range(len(rows)), mask):
            self.times[env] += 1
            if self.times[env] == len(self._playing[env][1]):
                self.reset(env)
        return batch if active is None else batch.set(("collector", "mask"), torch.tensor(mask))

    def reset(self, env: int) -> None:
        self._playing[env] = self._begin()
        self.times[env] = 0

    def _begin(self) -> tuple[int, list[Columns]]:
        tag = next(self._tags)
        length = self._lengths(tag)
        takeover = [time for time in range(length) if is_taken_over(tag, time)]
        columns = to_columns(make_episode(tag, length, terminal=tag % 2 == 0, takeover=takeover, width=self._width))
        return tag, [{key: column[time] for key, column in columns.items()} for time in range(length)]


def is_taken_over(tag: int, time: int) -> bool:
    """In the episodes of `FakeEnvs`."""
    return (tag + time) % 5 < 3


def steps_in(batch: TensorDictBase) -> list[tuple[int, int]]:
    """The tag and the time of each step."""
    return list(map(tuple, (-batch["action"]).long().reshape(-1, 2).tolist()))
