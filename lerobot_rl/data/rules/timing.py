"""Which row holds a step's action and its reward. Each format's habit is declared here, or by its reader.

A column that is stored a row late has no true value in an episode's first row. Most formats put a filler there, a
zero or a NaN, and that is the evidence. `steps` applies the result.

- DrQ, ExORL, V-D4RL and DreamerV2 have `discount` or `step_type`, and fillers as the first action and reward. Both are
  late. Other logs of dm_env have a filler as the first reward only, and only that is late.
- DreamerV3 has `is_first`, `is_last` and `is_terminal`, no `discount`, and a first reward of 0. The reward is late.
- TD-MPC2 has fillers as every first action and reward, and as no other action. Both are late.
- LIBERO is known by its attributes. Both are late with no filler, so the first action is left out.
- In OGBench's compact layout and TF-Agents neither is late, but the last row holds only the final observation.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import ALIGNED, FileColumn, Timing
from lerobot_rl.data.rules.keys import END_FLAGS, mapped
from lerobot_rl.data.rules.table import Table
from lerobot_rl.errors import DatasetError

_LIBERO_ATTRIBUTES = {"attrs.bddl_file_name", "attrs.macros_image_convention"}
_RLDS_FLAGS = {"is_first", "is_last", "is_terminal"}
_TD_MPC2_KEYS = {"obs", "action", "reward"}
_TD_MPC2_OTHERS = {"terminated", "episode", "task"}
_CHANCE = 0.02  # that rewards are zero in every first row by accident, below which they are fillers
_FEWEST_DENSE = 5  # other rewards, none of them zero, that do as well
_GROWTH = 1.8  # an action that rises from rest is at least this much larger in the third row than in the second


@dataclasses.dataclass
class Fillers:
    """Counts of rows. Those of several tables add up."""

    episodes: int = 0
    first_actions: int = 0  # that are zero or NaN
    first_nans: int = 0  # actions again
    first_rewards: int = 0  # that are zero or NaN
    first_nan_rewards: int = 0
    gentle_starts: int = 0  # in which the action rises smoothly from zero
    other_rows: int = 0
    other_actions: int = 0
    other_rewards: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)))

    @property
    def rewards_tell(self) -> bool:
        """Whether every first reward is a filler, among rewards that are seldom zero."""
        share_of_zeros = (self.other_rewards + 1) / (self.other_rows + 2)
        are_dense = not self.other_rewards and self.other_rows >= _FEWEST_DENSE
        return self.first_rewards == self.episodes > 0 and (are_dense or share_of_zeros**self.episodes < _CHANCE)


def find_timing(table: Table, options: ImportOptions, everywhere: Callable[[Table], Fillers]) -> Timing:
    """`everywhere` counts the fillers of all the tables that have this one's keys, which takes a pass."""
    if not table.length:
        return ALIGNED
    if table.action_is_next_state and not table.next_observations:
        return _of_states(table, options)
    if options.late is not None or options.early is not None:
        return _as_asked(table, options)
    if table.next_observations or table.spare or table.has_spare_rewards:
        return _of_whole_steps(table)
    timing = table.recording.timing or _of_known_format(table, options) or _of_fillers(table, options, everywhere)
    return dataclasses.replace(timing, final_row=True) if _ends_with_fillers(table) else timing


def count_fillers(table: Table) -> Fillers:
    firsts = _first_rows(table)
    actions = _rows(table.roles["action"])
    no_action = _is_filler(actions)
    rewards = table.scalars("reward") if "reward" in table.roles else np.zeros(table.length)
    no_reward = _is_filler(rewards)
    return Fillers(
        episodes=len(firsts),
        first_actions=int(no_action[firsts].sum()),
        first_nans=int(np.isnan(actions[firsts]).all(axis=1).sum()),
        first_rewards=int(no_reward[firsts].sum()),
        first_nan_rewards=int(np.isnan(rewards[firsts]).sum()),
        gentle_starts=int(_rises_gently(actions, firsts).sum()),
        other_rows=table.length - len(firsts),
        other_actions=int(no_action.sum() - no_action[firsts].sum()),
        other_rewards=int(no_reward.sum() - no_reward[firsts].sum()),
    )


def _as_asked(table: Table, options: ImportOptions) -> Timing:
    shifts = dict.fromkeys(options.late or (), 1) | dict.fromkeys(options.early or (), -1)
    if shifts.keys() - table.roles.keys():
        raise DatasetError("it has no rewards, so they are neither late nor early.")
    if table.has_spare_rewards and shifts == {"reward": 1}:
        return Timing(reward_filler_first=True)
    if shifts and (table.next_observations or table.spare):
        raise DatasetError("it has the next observation of every action, so no row is late or early.")
    return Timing(**shifts, origin="as asked")  # type: ignore[arg-type]


def _of_states(table: Table, options: ImportOptions) -> Timing:
    """The action is the next row's state. A reward comes with that state, unless the first row has a true one."""
    is_late = "reward" not in table.roles or bool(_is_filler(table.scalars("reward")[_first_rows(table)]).all())
    if options.late is not None:
        is_late = "reward" in options.late
    return Timing(1, int(is_late), origin="the action is the next state")


def _of_whole_steps(table: Table) -> Timing:
    """Each action has its next observation. Only a spare reward is in doubt: it comes first if it is a filler."""
    if not table.has_spare_rewards:
        return ALIGNED
    rewards = _rows(table.roles["reward"])
    firsts = np.append(0, table.stops[:-1]) + np.arange(len(table.stops))
    is_filler = _is_filler(rewards)
    only_firsts = is_filler[firsts].all() and is_filler.sum() == len(firsts)
    is_abrupt = not _rises_gently(rewards, firsts).all()
    return Timing(reward_filler_first=bool((only_firsts and is_abrupt) or np.isnan(rewards[firsts]).all()))


def _of_known_format(table: Table, options: ImportOptions) -> Timing | None:
    if _LIBERO_ATTRIBUTES.issubset(table.recording.beside):  # its create_dataset.py keeps what `step` returns
        return Timing(1, 1, origin="LIBERO")
    keys = _top_keys(table, options)
    if "valids" in table.marks or "next_step_type" in keys:  # OGBench; TF-Agents
        return Timing(final_row=True)
    if keys >= _RLDS_FLAGS | {"discount", "observation"}:
        return ALIGNED
    if not (keys >= _RLDS_FLAGS or table.marks):
        return None

    # Rows are dm_env's time steps, whose reward comes with the observation. The action is stored beside either.
    fillers = count_fillers(table)
    rewards_may_be_late = fillers.first_rewards == fillers.episodes
    if "discount" in table.marks or "step_type" in table.marks:
        is_continuous = table.roles["action"].values.dtype.kind == "f"
        has_fillers = fillers.first_actions == fillers.episodes and (is_continuous or "step_type" in table.marks)
        if rewards_may_be_late and has_fillers:
            return Timing(1, 1, origin="DrQ, V-D4RL, DreamerV2")
        return Timing(0, 1, origin="dm_env") if rewards_may_be_late and "step_type" in table.marks else ALIGNED
    is_rlds = "observation" in keys and not (fillers.rewards_tell or _is_filler(_last_actions(table)).all())
    return Timing(0, 1, origin="DreamerV3") if rewards_may_be_late and not is_rlds else ALIGNED


def _of_fillers(table: Table, options: ImportOptions, everywhere: Callable[[Table], Fillers]) -> Timing:
    """A file of no known format. A demonstration may well begin at rest, so zeros alone prove nothing."""
    action = table.roles["action"].values
    first_reward = float(table.scalars("reward")[0]) if "reward" in table.roles else 0.0
    if abs(first_reward) > 0:
        return ALIGNED
    if action.dtype.kind != "f" or not _is_filler(np.asarray(action[:1]).reshape(1, -1))[0]:
        has_nans = math.isnan(first_reward) and everywhere(table).first_nan_rewards == everywhere(table).episodes > 1
        return Timing(0, 1, origin="each first reward is NaN") if has_nans else ALIGNED
    fillers = everywhere(table)
    if not fillers.first_actions == fillers.first_rewards == fillers.episodes or fillers.other_actions:
        return ALIGNED
    late = Timing(1, 1, origin="the first row holds fillers, as in TD-MPC2")
    has_rewards = "reward" in table.roles
    if fillers.first_nans == fillers.episodes and (has_rewards or fillers.episodes > 1):
        return late
    if _top_keys(table, options) - _TD_MPC2_OTHERS == _TD_MPC2_KEYS and fillers.episodes > 1:
        return late
    if fillers.gentle_starts == fillers.episodes:
        return ALIGNED
    if fillers.rewards_tell:
        return late
    if fillers.episodes > 2:
        columns = "action,reward" if has_rewards else "action"
        raise DatasetError(
            f"each of its {fillers.episodes:,} episodes begins with an action of zeros, and no other row has one. "
            f"If those are fillers, and a row holds the action that led to its observation, pass late=[{columns}]. "
            "If they are true actions, pass late=[]."
        )
    return ALIGNED


def _ends_with_fillers(table: Table) -> bool:
    """Whether each last row holds only the final observation. Zeros show that only under RLDS's `is_last`."""
    has_rlds_flag = "done" in table.roles and table.roles["done"].name.endswith("is_last")
    if table.roles["action"].values.dtype.kind != "f" or not (has_rlds_flag or _ends_with_nan(table)):
        return False
    lasts = _last_rows(table)
    unrewarded = "reward" not in table.roles or _is_filler(table.scalars("reward")[lasts]).all()
    return bool(len(lasts) and unrewarded and _is_filler(_last_actions(table)).all())


def _ends_with_nan(table: Table) -> bool:
    """With a reward of NaN too: one NaN alone is a fault."""
    return "reward" in table.roles and math.isnan(table.scalars("reward")[-1])


def _top_keys(table: Table, options: ImportOptions) -> set[str]:
    paths = (mapped(name, options)[0] for name in table.recording.columns)
    return {path[0] for path in paths if path}


def _first_rows(table: Table) -> np.ndarray:
    """A chunk of a log that has `is_first` may begin within an episode."""
    if "first" in table.roles:
        return np.flatnonzero(table.scalars("first"))
    return np.append(0, _last_rows(table)[:-1] + 1)


def _last_rows(table: Table) -> np.ndarray:
    is_last = table.boundaries()
    if not is_last[:-1].any() and not table.recording.whole:
        for role in table.roles.keys() & END_FLAGS:
            is_last |= table.scalars(role) != (role in ("mask", "countdown"))
    is_last[-1] = True
    return np.flatnonzero(is_last)


def _last_actions(table: Table) -> np.ndarray:
    lasts = np.flatnonzero(table.scalars("done")) if "done" in table.roles else _last_rows(table)
    return _rows(table.roles["action"])[lasts]


def _rows(source: FileColumn) -> np.ndarray:
    """`[T, size]`."""
    return np.asarray(source.values[:]).reshape(source.values.shape[0], -1)


def _rises_gently(values: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """For each episode, whether a zero in its first row fits the two after it, or it has too few rows to tell."""
    second, third = (np.abs(values.take(firsts + row, axis=0, mode="clip")).sum(axis=1) for row in (1, 2))
    return (third >= _GROWTH * second) | (firsts + 2 >= len(values))


def _is_filler(values: np.ndarray) -> np.ndarray:
    """For each row."""
    within_row = tuple(range(1, values.ndim))
    return (values == 0).all(axis=within_row) | np.isnan(values).all(axis=within_row)
