"""A recording's columns by role, checked to have a row for each step."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import ALIGNED, FileColumn, Recording, Timing, filled, shape_of
from lerobot_rl.data.rules import actions, markers
from lerobot_rl.data.rules.keys import END_FLAGS, FROM_INFO, SPELLINGS, UNCLAIMED, clash, mapped, preference, role_of
from lerobot_rl.data.rules.metadata import Constant, as_constant, find_constants, is_number_per_step
from lerobot_rl.data.rules.missing_keys import lacks
from lerobot_rl.data.rules.observed import Names, find_observations
from lerobot_rl.data.rules.pictures import Pictures
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.episode import PER_EPISODE, TASK, Field, Key
from lerobot_rl.spec.observations import is_rgb, spell

_INDEX_COLUMNS = {("frame_id",), ("frame_index",), ("index",), ("episode_ends",)}
_LENGTHS = ("episode_lengths", "traj_lengths", "trajectory_lengths")
MARKERS = {"frame_id", "frame_index", "episode_ends", "discount", "step_type", "valids", "indices", *_LENGTHS}
"""The keys that have a role only if their values fit."""


@dataclasses.dataclass
class Table:
    """A recording's columns by role, each with `length` rows unless `spare` says otherwise."""

    recording: Recording
    length: int
    stops: np.ndarray  # of the episodes that the file lists; the last is `length`
    roles: dict[str, FileColumn]
    observations: dict[str, FileColumn]
    next_observations: dict[str, FileColumn]
    extras: dict[Key, FileColumn]
    constants: dict[Key, Constant]
    human_actions: list[Any] | None  # for each step, the action during an intervention or None
    timing: Timing = ALIGNED
    action_is_next_state: bool = False
    action_names: list[str] = dataclasses.field(default_factory=list)  # of its dimensions, if it is in parts
    marks: dict[str, str] = dataclasses.field(default_factory=dict)  # its keys for `discount`, `step_type`, `valids`
    _read: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def spare(self) -> bool:
        """Whether the observations have one row more after each listed episode, in place of next observations."""
        rows = next(iter(self.observations.values())).values.shape[0]
        return not self.next_observations and rows == self.length + len(self.stops)

    @property
    def has_spare_rewards(self) -> bool:
        return "reward" in self.roles and self.roles["reward"].values.shape[0] > self.length

    @functools.cached_property
    def has_binary_rewards(self) -> bool:
        rewards = self.scalars("reward")
        return bool(((rewards == 0) | (rewards == 1) | np.isnan(rewards)).all())

    @property
    def row_bytes(self) -> int:
        groups = (self.roles, self.observations, self.next_observations, self.extras)
        fields = [Field(source.values.shape[1:], source.values.dtype) for group in groups for source in group.values()]
        return sum(field.nbytes for field in (*fields, *(Field.of(c.values) for c in self.constants.values())))

    def observation_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows + np.searchsorted(self.stops, rows, side="right") if self.spare else rows

    def boundaries(self) -> np.ndarray:
        """The rows after which the file says that another episode begins, or that there is no more."""
        boundary = np.zeros(self.length, bool)
        boundary[self.stops - 1] = self.recording.whole or len(self.stops) > 1
        if "episode" in self.roles:
            boundary[:-1] |= np.diff(self.scalars("episode")) != 0
        if "first" in self.roles:
            boundary[:-1] |= self.scalars("first")[1:]
        return boundary

    def flag(self, role: str) -> np.ndarray | None:
        """Bool `[length]`, if the file has it."""
        return self.scalars(role) if role in self.roles else None

    def sets(self, role: str, rows: np.ndarray | slice = slice(None)) -> bool:
        """Whether it has a flag, and raises it in any of these rows. Masks and countdowns do that with a zero."""
        return role in self.roles and bool((self.scalars(role)[rows] != (role in ("mask", "countdown"))).any())

    def scalars(self, role: str) -> np.ndarray:
        """A column with one value per step, which is read and checked only once."""
        if role not in self._read:
            name, values = self.roles[role].name, self.roles[role].values
            if math.prod(values.shape[1:]) != 1:
                raise DatasetError(f"'{name}' has shape {list(values.shape)}, not one value per step.")
            column = np.asarray(values[:]).reshape(-1)
            if len(column) > self.length:  # Minari's infos begin with the reset's; rlkit's rewards have one to spare
                lasts = self.stops + np.arange(len(self.stops))
                spare_is_last = role == "reward" and not self.timing.reward_filler_first
                column = np.delete(column, lasts if spare_is_last else np.append(0, lasts[:-1] + 1))
            if role != "reward":  # rewards are checked only in the episodes that are kept
                counts = role in ("episode", "mask", "countdown")
                if role != "episode" and "reward" in self.roles and np.isnan(column).any():  # a row of fillers
                    column = np.where(np.isnan(column) & np.isnan(self.scalars("reward")), counts, column)
                valid = np.isfinite(column) if counts else (column == 0) | (column == 1)
                if not valid.all():
                    expected = "a number" if counts else "true or false"
                    raise DatasetError(f"'{name}' is {column[~valid][0]} at step {valid.argmin()}, not {expected}.")
            self._read[role] = column if role in ("reward", "episode") else column != 0
        return self._read[role]


def make_table(
    recording: Recording,
    options: ImportOptions,
    report: Report,
    pictures: Pictures,
    timing: Callable[[Table, ImportOptions], Timing],
) -> Table:
    if recording.keys is not None:
        options = dataclasses.replace(options, keys=recording.keys)
    found = _by_role(recording, options)

    def choose(*candidates: str) -> Names:
        return next((found[role] for role in candidates if role in found), {})

    stand_ins = actions.stand_in_names(recording, options)
    if "action" not in found and not stand_ins:
        raise lacks("action", recording)
    for name in stand_ins:  # a pose that is the action is observed too
        if name in recording.columns and role_of(name, options)[0] == "other now":
            found.setdefault("now", {})[spell(name)] = name
    observed = find_observations(recording, found, options, pictures)
    now, later, stacked = observed
    if not now:
        raise lacks("observation", recording)
    action_names: list[str] = []
    if stand_ins:
        action_parts = actions.next_states(recording, stand_ins, observed, report)
    else:
        action_parts = actions.action_parts(recording, found["action"], options, report)
        action_names = actions.names_of(action_parts, options)
    roles = {"action": actions.joined(action_parts)}
    found.pop("action", None)
    rewards = [recording.columns[name] for name in choose("next reward", "reward").values()]
    rows = next(iter(now.values())).values.shape[0]
    if rewards and not later and recording.stops is None and shape_of(rewards[0])[:1] == (rows - 1,):
        roles["action"] = actions.without_spare(roles["action"], rows, report, is_next_state=bool(stand_ins))
        stand_ins = stand_ins if roles["action"].values.shape[0] == rows else []
    length = roles["action"].values.shape[0]
    by_path = {mapped(name, options)[0]: name for name in recording.columns}
    marked = {path[0]: name for path, name in by_path.items() if len(path) == 1 and path[0] in MARKERS}
    stops, listing = _listed_stops(recording, marked, length, rows, options)

    # Under TorchRL's `next`, a flag describes the step's outcome; at the root, the step before.
    names = {role: choice[()] for role in SPELLINGS if (choice := choose(f"next {role}", role, f"info {role}"))}
    human_actions = recording.columns[names.pop("human_action")] if "human_action" in names else None
    for name in choose("about success").values():
        if _is_outcome_key(recording.columns[name], stops):
            names.setdefault("success", name)
    nested = _nested_success(recording, choose("nested success"), stops)
    if nested:
        names.setdefault("success", nested)
    roles |= {role: source for role, name in names.items() if (source := _step_source(recording, role, name, stops))}
    constants = find_constants(recording, stops, options) if length else {}
    extras = _extras(recording, choose("extra"), constants, stops)
    constants = {key: constant for key, constant in constants.items() if key not in extras}
    table = Table(recording, length, stops, roles, now, later, extras, constants, human_actions)
    _check_rows(table)
    _read_markers(table, marked)
    if options.episode_length and len(stops) == 1 and roles.keys().isdisjoint({"first", "episode", *END_FLAGS}):
        roles["first"] = FileColumn("episode_length=", np.arange(length) % options.episode_length == 0)
    if not (table.roles.keys() & {"first", "episode"}) and (starts := _filler_rows(table)) is not None:
        roles["first"] = FileColumn(roles["reward"].name, starts)

    table.action_is_next_state = bool(stand_ins)
    table.action_names = action_names
    table.timing = timing(table, options)
    _apply_timing(table, report)

    if stacked > 1:
        report.count(f"steps that keep only the newest of {stacked} stacked frames", length)
    _report_unused(table, {listing, *(part.name for part in action_parts)}, report)
    return table


def _report_unused(table: Table, used: set[str], report: Report) -> None:
    """What is left out, and what might have been a camera. `used` are further keys that had a role."""
    for source in table.observations.values():
        if is_rgb(source.values.shape[1:]) and not source.is_camera:
            decision = f"rows of '{source.name}' kept as numbers, not pixels (image_max= makes a picture)"
            report.count(decision, table.length)
    groups: list[Any] = [table.roles, table.observations, table.next_observations, table.extras, table.constants]
    names = {source.name for group in groups for source in group.values()}
    used = used | names | {part for name in names for part in name.split(" + ")}
    if TASK in table.constants:
        used.add("task_index")
    used |= {name for name, column in table.recording.columns.items() if column is table.human_actions is not None}
    unused = (name for name in table.recording.names() if name not in used and spell(name) not in _INDEX_COLUMNS)
    report.ignored |= dict.fromkeys(unused)


def _by_role(recording: Recording, options: ImportOptions) -> dict[str, Names]:
    found: dict[str, Names] = {}
    for name, column in recording.columns.items():
        role, path = ("dropped", ()) if column is None else role_of(name, options)
        if recording.keep_all and (role.startswith(UNCLAIMED) or _is_renamed_field(name, options)):
            role, path = "extra", tuple(name.split("."))
        first = found.setdefault(role, {}).setdefault(path, name)
        if first != name and not role.startswith(("dropped", "other", "about", "goal", "nested")):
            is_tie = preference(first, options) == preference(name, options)
            if is_tie and not (role == "episode" and _change_together(recording.columns[first], column)):
                raise clash(first, name)
            found[role][path] = min(first, name, key=lambda name: preference(name, options))
    return found


def _change_together(first: Any, second: Any) -> bool:
    """Whether two columns of episode numbers, such as ours and TorchRL's, mark the same episodes."""
    if not (shape_of(first) and shape_of(second)):
        return False
    changes = [np.diff(np.asarray(FileColumn.of("episode", ids).values[:]).ravel()) != 0 for ids in (first, second)]
    return np.array_equal(*changes)


def _is_renamed_field(name: str, options: ImportOptions) -> bool:
    """Whether one of our own further tensors, such as `reward_buffer`, only looks like another library's key."""
    path, renamed = mapped(name, options)
    return not renamed and bool(path) and (preference(name, options) != 0 or path[0] == "collector")


def _listed_stops(
    recording: Recording, marked: dict[str, str], length: int, observations: int, options: ImportOptions
) -> tuple[np.ndarray, str]:
    """Where the episodes that a recording lists stop, and the key that says so if one does."""
    if recording.stops is not None:
        return recording.stops, ""
    for marker, name in marked.items():
        column, stops = recording.columns[name], None
        if marker == "episode_ends" and markers.end_flags(column, length) is None:
            stops = markers.episode_ends(name, column, length)
        elif marker == "indices":
            stops = markers.stops_from_splits(column, length, observations)
        elif marker in _LENGTHS:
            stops = markers.stops_from_lengths(column, length)
        if stops is not None and len(stops):
            return stops, name
    each = options.episode_length
    if (
        each and length and length % each == 0 and observations == length + length // each
    ):  # each has its final observation
        return np.arange(each, length + 1, each), ""
    return np.array([length]), ""


def _nested_success(recording: Recording, names: Names, stops: np.ndarray) -> str | None:
    """The least deep flag of success within the infos. Several as deep are those of subtasks, and none is taken."""
    depth = min(map(len, names), default=0)
    nearest = [name for path, name in names.items() if len(path) == depth]
    if len(nearest) != 1:
        return None
    column = recording.columns[nearest[0]]
    column = [False if step is None else step for step in column] if isinstance(column, list) else column
    is_flag = any(markers.end_flags(column, rows) is not None for rows in (stops[-1], stops[-1] + len(stops)))
    return nearest[0] if is_flag or _is_outcome_key(column, stops) else None


def _is_outcome_key(value: Any, stops: np.ndarray) -> bool:
    """Whether something that is said about episodes is true or false for each. It may be a rate of success instead."""
    return markers.end_flags(value if shape_of(value) else [value], len(stops)) is not None


def _step_source(recording: Recording, role: str, name: str, stops: np.ndarray) -> FileColumn | None:
    """A reward or flag for each step. A single flag for a whole episode describes its end."""
    values, length = recording.columns[name], stops[-1]
    if isinstance(values, list) and role in FROM_INFO:
        values = [False if step is None else step for step in values]
    elif role == "reward":
        values = filled(values)
    if not (shape := shape_of(values)):
        values, stops = [values], stops[-1:]
    if shape and (shape != stops.shape or shape == (length,)):
        return FileColumn.of(name, values)
    if role == "episode":
        return None
    if role not in (*END_FLAGS, "success", "intervention") or not length:
        return FileColumn.of(name, recording.columns[name])
    each = np.repeat(FileColumn.of(name, values).values[:].reshape(-1), np.diff(stops, prepend=0))
    is_last = np.zeros(length, bool)
    is_last[stops - 1] = True
    return FileColumn(name, np.where(is_last | (role == "intervention"), each, role in ("mask", "countdown")))


def _extras(
    recording: Recording, names: Names, constants: dict[Key, Constant], stops: np.ndarray
) -> dict[Key, FileColumn]:
    """The further columns that are to be kept. Those that are given once for an episode join its `constants`."""
    extras, taken = {}, {constant.name for constant in constants.values()}
    for path, name in names.items():
        column = recording.columns[name]
        if path in _INDEX_COLUMNS or name in taken or (len(path) == 1 and path[0] in _LENGTHS and len(stops) > 1):
            continue
        is_listed = recording.whole or len(stops) > 1
        if is_number_per_step(column, stops[-1]) or not (is_listed or not shape_of(column)):
            extras[path] = FileColumn.of(name, column)
        else:
            constants[PER_EPISODE, ".".join(path)] = as_constant(name, column, stops)
    return extras


def _read_markers(table: Table, marked: dict[str, str]) -> None:
    """Give a role to the columns that have one only if their values fit."""
    roles, length = table.roles, table.length
    for marker, name in marked.items():
        column = table.recording.columns[name]
        if marker in ("frame_id", "frame_index"):
            if "first" not in roles and (starts := markers.counter_starts(column, length)) is not None:
                roles["first"] = FileColumn(name, starts)
        elif marker == "episode_ends" and (flags := markers.end_flags(column, length)) is not None:
            roles.setdefault("done", FileColumn(name, flags))
        elif marker == "step_type" and (types := markers.step_types(column, length)) is not None:
            table.marks[marker] = name
            roles.setdefault("first", FileColumn(name, types == markers.FIRST))
            roles.setdefault("done", FileColumn(name, types == markers.LAST))
        elif table.next_observations or table.spare:  # each row is a whole step, unlike in the formats below
            continue
        elif marker == "discount" and markers.numbers(filled(column), length, allow_nan=True) is not None:
            table.marks[marker] = name
        elif marker == "valids" and (valid := markers.end_flags(column, length)) is not None and not valid.all():
            table.marks[marker] = name
            roles["first"] = FileColumn(name, np.append(True, valid[:-1] == 0))
            if "terminal" in roles and table.scalars("terminal")[valid == 0].all():  # OGBench's mark every end
                roles["truncated"] = FileColumn(roles.pop("terminal").name, valid == 0)


def _apply_timing(table: Table, report: Report) -> None:
    if table.has_spare_rewards:
        which = "first" if table.timing.reward_filler_first else "last"
        report.count(f"spare {which} rewards, which follow no action, left out", len(table.stops))
    if "discount" in table.marks and table.timing.reward == 1:  # it comes with the reward, and is 0 at a terminal
        name = table.marks["discount"]
        discounts = np.asarray(filled(table.recording.columns[name])[:], np.float64)
        table.roles.setdefault("mask", FileColumn(name, np.nan_to_num(discounts, nan=1)))


def _filler_rows(table: Table) -> np.ndarray | None:
    """TD-MPC2 begins each episode with a row whose action and reward are fillers, and may have no other mark.

    NaNs show such a row. Zeros do so only at equal intervals, in a log that marks no episode.
    """
    if table.next_observations or table.spare or table.has_spare_rewards or "reward" not in table.roles:
        return None
    action, rewards = table.roles["action"].values, table.scalars("reward")
    is_unmarked = not table.recording.whole and len(table.stops) == 1 and table.roles.keys().isdisjoint(END_FLAGS)
    if not table.length or action.dtype.kind != "f" or not (np.isnan(rewards[0]) or (is_unmarked and not rewards[0])):
        return None
    values = np.asarray(action[:]).reshape(table.length, -1)
    if np.isnan(rewards[0]):
        is_nan = np.isnan(rewards) & np.isnan(values).all(axis=1)
        return is_nan if is_nan[0] else None
    is_zero = (rewards == 0) & ~values.any(axis=1)
    lengths = np.unique(np.diff(np.flatnonzero(is_zero), append=table.length))
    is_regular = is_zero[0] and len(lengths) == 1 and 2 < lengths[0] < table.length
    return is_zero if is_regular and 2 * np.count_nonzero(rewards) > table.length else None


def _check_rows(table: Table) -> None:
    action, length = table.roles["action"], table.length
    if table.next_observations and (odd := table.observations.keys() ^ table.next_observations.keys()):
        raise DatasetError(f"'{min(odd)}' is in only one of the observation and the next observation.")
    first = next(iter(table.observations.values()))
    longer = length + len(table.stops)
    for role, source in table.roles.items():
        may_be_longer = role == "reward" or (table.spare and role in FROM_INFO)
        if not may_be_longer or source.values.shape[0] != longer:
            source.check_count(length, action)
    for source in (*table.next_observations.values(), *table.extras.values()):
        source.check_count(length, action)
    for source in table.observations.values():
        source.check_count(longer if table.spare else length, first if table.spare else action)
    if table.human_actions is not None and (
        not isinstance(table.human_actions, list) or len(table.human_actions) != length
    ):
        table.human_actions = None  # a dense column cannot say when an intervention was on
