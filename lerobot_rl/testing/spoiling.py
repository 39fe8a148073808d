"""Faults to plant in recorded episodes, several ways for each flag. All but `long` and `short` keep the length."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.episode import ACTION, STATE, Columns, Key, is_observation
from lerobot_rl.upstream import to_columns

Rows = Columns
"""An episode's observations and actions, with a row for each step."""


class Setting(NamedTuple):
    """What a fault may draw on. `deviations` are those of the whole dataset."""

    random: np.random.Generator
    deviations: dict[Key, np.ndarray]
    is_velocity: bool  # whether a zero action holds still, but for its last entry, or else a steady one
    earlier: Rows


Fault = Callable[[Rows, Setting], Rows]


def rows_of(episode: TensorDictBase) -> Rows:
    columns = to_columns(episode.select("action", "observation"))
    return {key: np.array(column) for key, column in columns.items()}


def episode_of(rows: Rows) -> TensorDict:
    """With no reward. The last observation comes twice."""
    count = len(rows[ACTION])
    following = np.minimum(np.arange(1, count + 1), count - 1)
    columns = rows | {("next", *key): column[following] for key, column in rows.items() if is_observation(key)}
    columns["next", "truncated"] = (np.arange(count) == count - 1)[:, None]
    return TensorDict({key: torch.from_numpy(np.ascontiguousarray(each)) for key, each in columns.items()}, [count])


def buffer_of(episodes: Iterable[Rows], root: Path | None = None) -> ExperienceReplay:
    replay = ExperienceReplay(root, 10**7)
    for rows in episodes:
        replay.extend(episode_of(rows))
    return replay


def reaches(
    count: int, *, length: int = 60, is_velocity: bool = False, camera: bool = False, seed: int = 0
) -> list[Rows]:
    """Sound episodes of about that length: three joints lag behind a curved path, and a gripper closes on the way."""
    random = np.random.default_rng(seed)
    episodes = []
    for _ in range(count):
        time = np.linspace(0, 1, round(length * random.uniform(0.85, 1.15)))[:, None]
        start, bend = random.uniform(-0.3, 0.3, (2, 3))
        path = start + random.uniform(0.7, 1.3, 3) * time + bend * np.sin(np.pi * time)
        path += 0.0005 * random.standard_normal(path.shape)
        grips = time > random.uniform(0.4, 0.6)
        joints = np.concatenate([path[:1], path[:-1]])
        rows = {
            ACTION: np.hstack([path - joints if is_velocity else path, grips]).astype(np.float32),
            STATE: np.hstack([joints, np.concatenate([grips[:1], grips[:-1]])]).astype(np.float32),
        }
        if camera:
            waves = np.sin(np.arange(16) / 2 + 12 * joints[:, :, None, None] + np.arange(16)[:, None] / 3)
            rows["observation", "top"] = (128 + 100 * waves).astype(np.uint8)
        episodes.append(rows)
    return episodes


def spoiled(
    episodes: list[Rows], chosen: Iterable[int], fault: Fault, *, is_velocity: bool, seed: int = 0
) -> Iterator[Rows]:
    """All the episodes, with the fault in the `chosen`, which do not include the first."""
    random = np.random.default_rng(seed)
    chosen = set(chosen)
    deviations = {key: np.concatenate([each[key] for each in episodes]).std(0) for key in _vectors(episodes[0])}
    for number, rows in enumerate(episodes):
        if number in chosen:
            earlier = episodes[random.choice([each for each in range(number) if each not in chosen])]
            rows = fault(
                {key: each.copy() for key, each in rows.items()}, Setting(random, deviations, is_velocity, earlier)
            )
        yield rows


def idle(where: float, share: float, noise: float = 0.0) -> Fault:
    """A wait of a `share` of the steps, so far through the episode, of which the end is cut off to make room."""

    def plant(rows: Rows, setting: Setting) -> Rows:
        count = len(rows[ACTION])
        wait = round(share * count)
        start = round(where * (count - wait))
        rows = _at(rows, np.concatenate([np.arange(start), np.full(wait, start), np.arange(start, count - wait)]))
        waiting = slice(start, start + wait)
        if setting.is_velocity:
            rows[ACTION][waiting, :-1] = 0
        for key in _vectors(rows):
            rows[key][waiting] += _noise(rows[key][waiting], noise, key, setting)
        return _with_sensor_noise(rows, waiting, setting) if noise else rows

    return plant


def noisy(strength: float, keys: Iterable[Key] = (ACTION,), share: float = 1, entries: slice = slice(None)) -> Fault:
    def plant(rows: Rows, setting: Setting) -> Rows:
        stretch = _stretch(rows, share, setting)
        for key in keys:
            rows[key][stretch, entries] += _noise(rows[key][stretch], strength, key, setting)[:, entries]
        return rows

    return plant


def tremor(strength: float, period: float) -> Fault:
    def plant(rows: Rows, setting: Setting) -> Rows:
        wave = np.cos(2 * np.pi * np.arange(len(rows[ACTION])) / period)
        rows[ACTION] += strength * wave[:, None] * setting.deviations[ACTION]
        return rows

    return plant


def spikes(strength: float, share: float) -> Fault:
    def plant(rows: Rows, setting: Setting) -> Rows:
        count = len(rows[ACTION])
        steps = setting.random.choice(count, max(round(share * count), 2), replace=False)
        rows[ACTION][steps] += strength * setting.deviations[ACTION] * setting.random.choice([-1, 1], (len(steps), 1))
        return rows

    return plant


def held(key: Key | None, share: float, entries: slice = slice(None), noise: bool = False) -> Fault:
    """The key, or with None the first camera, keeps one value. `noise` is a codec's."""

    def plant(rows: Rows, setting: Setting) -> Rows:
        column = rows[key or _cameras(rows)[0]]
        stretch = _stretch(rows, share, setting)
        column[stretch, entries] = column[stretch.start, entries]
        if noise:
            column[stretch] = (column[stretch] + setting.random.integers(-1, 2, column[stretch].shape)).clip(0, 255)
        return rows

    return plant


def darkened(share: float, gain: float = 0.0, noise: int = 0) -> Fault:
    def plant(rows: Rows, setting: Setting) -> Rows:
        frames = rows[_cameras(rows)[-1]][_stretch(rows, share, setting)]
        frames[:] = gain * frames + setting.random.integers(noise + 1, size=frames.shape)
        return rows

    return plant


def slowed(factor: float) -> Fault:
    def plant(rows: Rows, setting: Setting) -> Rows:
        count = len(rows[ACTION])
        moments = np.linspace(0, count - 1, round(factor * count))
        slow = _at(rows, moments.round().astype(int))
        for key in _vectors(rows):
            slow[key][:] = np.stack([np.interp(moments, np.arange(count), entry) for entry in rows[key].T], 1)
        if setting.is_velocity:
            slow[ACTION][:, :-1] /= factor
        return _with_sensor_noise(slow, slice(None), setting)

    return plant


def retraced(times: int) -> Fault:
    """There and back again."""

    def plant(rows: Rows, setting: Setting) -> Rows:
        steps = np.arange(len(rows[ACTION]))
        return _at(rows, np.concatenate([steps[:: (-1) ** turn] for turn in range(times)]))

    return plant


def cut(share: float) -> Fault:
    return lambda rows, setting: _at(rows, np.arange(max(round(share * len(rows[ACTION])), 2)))


def copied(noise: float = 0.0, without: int = 0) -> Fault:
    """An earlier episode takes its place, `without` some of its last steps."""

    def plant(rows: Rows, setting: Setting) -> Rows:
        rows = _at(setting.earlier, np.arange(len(setting.earlier[ACTION]) - without))
        return noisy(noise, _vectors(rows))(rows, setting)

    return plant


def shifted(key: Key, strength: float, entries: slice = slice(None), share: float = 1) -> Fault:
    def plant(rows: Rows, setting: Setting) -> Rows:
        rows[key][_stretch(rows, share, setting), entries] += strength * setting.deviations[key][entries]
        return rows

    return plant


def scaled(key: Key, factor: float) -> Fault:
    return lambda rows, setting: rows | {key: factor * rows[key]}


def with_actions_of_another(rows: Rows, setting: Setting) -> Rows:
    theirs = setting.earlier[ACTION]
    return rows | {ACTION: theirs[np.arange(len(rows[ACTION])) * len(theirs) // len(rows[ACTION])]}


def _at(rows: Rows, steps: np.ndarray) -> Rows:
    return {key: column[steps] for key, column in rows.items()}


def _vectors(rows: Rows) -> list[Key]:
    return [key for key, column in rows.items() if column.ndim == 2]


def _cameras(rows: Rows) -> list[Key]:
    return sorted(key for key, column in rows.items() if column.ndim == 4)


def _stretch(rows: Rows, share: float, setting: Setting) -> slice:
    count = len(rows[ACTION])
    length = max(round(share * count), 1)
    start = setting.random.integers(count - length + 1)
    return slice(start, start + length)


def _noise(values: np.ndarray, strength: float, key: Key, setting: Setting) -> np.ndarray:
    return strength * setting.deviations[key] * setting.random.standard_normal(values.shape)


def _with_sensor_noise(rows: Rows, steps: slice, setting: Setting) -> Rows:
    for key in _cameras(rows):
        frames = rows[key][steps]
        frames[:] = (frames + setting.random.integers(-2, 3, frames.shape, np.int16)).clip(0, 255)
    return rows


FAULTS: dict[str, dict[str, Fault]] = {
    "idle": {
        "the first 30%": idle(0, 0.3),
        "the first 30%, with noise": idle(0, 0.3, 0.005),
        "20% in the middle": idle(0.5, 0.2),
        "the last 40%, with noise": idle(1, 0.4, 0.01),
    },
    "jerky": {
        "action noise of 0.1 deviations": noisy(0.1),
        "action noise of 0.5": noisy(0.5),
        "0.2 in the action and the state": noisy(0.2, (ACTION, STATE)),
        "0.5 for a quarter": noisy(0.5, share=0.25),
        "0.5 in one entry": noisy(0.5, entries=slice(1, 2)),
        "a tremor of 0.3": tremor(0.3, 3.5),
        "spikes of 2 at 5% of the steps": spikes(2, 0.05),
    },
    "frozen": {
        "the state throughout": held(STATE, 1),
        "the state for 30%": held(STATE, 0.3),
        "one entry for 70%": held(STATE, 0.7, slice(1, 2)),
        "a camera throughout": held(None, 1),
        "a camera for 30%": held(None, 0.3),
        "a camera for 50%, with a codec's noise": held(None, 0.5, noise=True),
    },
    "black": {
        "a camera throughout": darkened(1),
        "a camera for 10%": darkened(0.1),
        "a camera at 5% gain for 50%, with noise": darkened(0.5, 0.05, 8),
    },
    "long": {"3 times as slow": slowed(3), "4 times over": retraced(4)},
    "short": {"the first 15%": cut(0.15), "the first 30%": cut(0.3), "the first 50%": cut(0.5)},
    "duplicate": {"exact": copied(), "with noise of 0.02": copied(0.02), "a step shorter": copied(without=1)},
    "outlier": {
        "the state off by 3 deviations": shifted(STATE, 3),
        "one entry off by 6": shifted(STATE, 6, slice(1, 2)),
        "one reading off by 15": shifted(STATE, 15, slice(0, 1), share=0),
        "the state in other units": scaled(STATE, 57.3),
        "actions off by 1.5": shifted(ACTION, 1.5),
        "actions doubled": scaled(ACTION, 2),
        "actions negated": scaled(ACTION, -1),
        "another episode's actions": with_actions_of_another,
    },
}
"""By flag, and then by the way that it is planted. A deviation is the dataset's, of each entry."""
