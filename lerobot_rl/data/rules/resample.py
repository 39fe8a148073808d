"""Episodes at a lower rate: each new step stands for several in a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.data_spec import OF_STEP, DataSpec
from lerobot_rl.spec.episode import ACTION, FLAGS, REWARD, STATE, Columns

_NEAR = 0.25  # of its own size, within which a target is to the state that follows it


class ActionKinds(NamedTuple):
    """For each dimension of the action. One that is neither is a target, of which the last counts."""

    summed: np.ndarray
    averaged: np.ndarray
    bounded: np.ndarray  # its sum must stay within ±1


def action_kinds(data_spec: DataSpec, episode: Columns, relative: Sequence[int] | None) -> ActionKinds:
    """By what the user says, by the units, by the names or, for targets, by the states that follow them."""
    actions = episode[ACTION]
    if actions.dtype.kind != "f":
        raise DatasetError("its actions are choices, and several cannot be made into one. Leave fps= out.")
    width = actions.shape[1]
    names = [name.lower() for name in data_spec.names.get("action", [""] * width)]
    units = data_spec.units.get("action")
    bounded = np.array(units or [""] * width) == OF_STEP
    averaged = np.array([name.endswith(".vel") for name in names])
    summed = bounded | np.array(["delta" in name for name in names])
    if relative is not None:
        if max(relative, default=0) >= width:
            raise DatasetError(f"its action has {width} dimensions, from 0, so none is relative={list(relative)}.")
        summed = bounded | np.isin(np.arange(width), relative)
    elif not units:
        untold = ~(summed | averaged | np.array([name.endswith(".pos") for name in names]))
        if untold.any() and not _are_targets(actions, episode.get(("next", *STATE)), untold):
            raise DatasetError(
                f"nothing says whether the action's dimensions {np.flatnonzero(untold).tolist()} are targets, or moves "
                "that must be added up. List the moves, as in relative=[0,1,2], or pass relative=[] if there are none."
            )
    return ActionKinds(summed, averaged & ~summed, bounded)


def resample(episode: Columns, ratio: float, kinds: ActionKinds) -> Columns:
    """With a step for every `ratio` steps, or the nearest whole number each time. The last may stand for fewer.

    A step's outcome is that of the last step that it stands for, with their rewards summed and any of their flags.
    """
    length = len(episode[ACTION])
    firsts = np.floor(np.arange(0, length - 0.5, ratio) + 0.5).astype(np.int64)
    lasts = np.append(firsts[1:], length) - 1
    result = {key: column[lasts if key[0] == "next" else firsts] for key, column in episode.items()}
    result |= {key: np.logical_or.reduceat(episode[key], firsts) for key in FLAGS if key in episode}
    if REWARD in episode:
        result[REWARD] = np.add.reduceat(episode[REWARD], firsts)

    sums = np.add.reduceat(episode[ACTION], firsts)
    means = sums / (lasts - firsts + 1)[:, None].astype(sums.dtype)
    result[ACTION] = np.where(kinds.summed, sums, np.where(kinds.averaged, means, episode[ACTION][lasts]))
    if (farthest := np.abs(sums[:, kinds.bounded]).max(initial=0)) > 1 + 1e-6:
        raise DatasetError(
            f"its relative actions add up to {farthest:.2f} at that rate, and the arm takes at most 1 in a step. "
            "Keep its rate, or record with control=joints."
        )
    return result


def _are_targets(actions: np.ndarray, reached: np.ndarray | None, dimensions: np.ndarray) -> bool:
    if reached is None or reached.shape != actions.shape:
        return False
    actions, reached = actions[:, dimensions], reached[:, dimensions]
    return bool(np.linalg.norm(actions - reached) < _NEAR * np.linalg.norm(actions))
