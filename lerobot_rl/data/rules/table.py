"""A recording's columns by meaning, checked to have a row for each step."""

import dataclasses
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import FileColumn, Recording, shape_of
from lerobot_rl.data.rules import markers
from lerobot_rl.data.rules.keys import END_FLAGS, FROM_INFO, SPELLINGS, clash, mapped, role_of
from lerobot_rl.data.rules.observed import Names, find_observations
from lerobot_rl.episode import Key
from lerobot_rl.errors import DatasetError
from lerobot_rl.observations import spell

_STAMPS = {("frame_id",), ("frame_index",), ("index",), ("episode_ends",)}


@dataclasses.dataclass
class Table:
    """A recording's columns by meaning. Observations have `length` rows, or one more if there are no next ones."""

    recording: Recording
    length: int
    roles: dict[str, FileColumn]
    observations: dict[str, FileColumn]
    next_observations: dict[str, FileColumn]
    extras: dict[Key, FileColumn]
    human_actions: list[Any] | None  # for each step, the action during a takeover or None
    lag: int = 0  # 1 if a row holds the action and reward that led to its observation
    _read: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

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
            if np.prod(values.shape[1:]) != 1:
                raise DatasetError(f"'{name}' has shape {list(values.shape)}, not one value per step.")
            column = np.asarray(values[:]).reshape(-1)[-self.length :]
            if role != "reward":  # rewards are checked only in the episodes that are kept
                counts = role in ("episode", "mask", "countdown")
                valid = np.isfinite(column) if counts else (column == 0) | (column == 1)
                if not valid.all():
                    expected = "a number" if counts else "true or false"
                    raise DatasetError(f"'{name}' is {column[~valid][0]} at step {valid.argmin()}, not {expected}.")
            self._read[role] = column if role in ("reward", "episode") else column != 0
        return self._read[role]


def make_table(recording: Recording, options: ImportOptions, report: Report) -> Table:
    found = _by_role(recording, options)

    def choose(*candidates: str) -> Names:
        return next((found[role] for role in candidates if role in found), {})

    # Under TorchRL's `next`, a flag describes the step's outcome; at the root, the step before.
    names = {role: choice[()] for role in SPELLINGS if (choice := choose(f"next {role}", role, f"info {role}"))}
    if "action" not in names:
        raise _lacks("action", recording)
    now, later, stacked = find_observations(recording, found, options)
    if not now:
        raise _lacks("observation", recording)

    human_actions = recording.columns[names.pop("human_action")] if "human_action" in names else None
    roles = {"action": FileColumn.of(names["action"], recording.columns[names.pop("action")])}
    length = roles["action"].values.shape[0]
    roles |= {role: source for role, name in names.items() if (source := _step_source(recording, role, name, length))}
    extras = {
        p: FileColumn.of(name, recording.columns[name]) for p, name in choose("extra").items() if p not in _STAMPS
    }
    table = Table(recording, length, roles, now, later, extras, human_actions)
    _check_rows(table)
    _read_markers(table, options)

    if stacked > 1:
        report.count(f"steps that keep only the newest of {stacked} stacked frames", length)
    used = {source.name for group in (roles, now, later, extras) for source in group.values()}
    unused = [name for name, column in recording.columns.items() if name not in used and column is not human_actions]
    report.ignored |= dict.fromkeys(name for name in (*recording.unread, *unused) if spell(name) not in _STAMPS)
    return table


def _by_role(recording: Recording, options: ImportOptions) -> dict[str, Names]:
    found: dict[str, Names] = {}
    for name in recording.columns:
        role, path = role_of(name, options)
        if recording.keep_all and role.startswith("other"):
            role, path = "extra", tuple(name.split("."))
        first = found.setdefault(role, {}).setdefault(path, name)
        if first != name and not role.startswith(("dropped", "other")):
            raise clash(first, name)
    return found


def _lacks(what: str, recording: Recording) -> DatasetError:
    return DatasetError(
        f"none of its keys ({', '.join(list(recording.columns)[:15])}) is the {what}. "
        f"Say which is, as in keys={{'name': '{what}'}}."
    )


def _step_source(recording: Recording, role: str, name: str, length: int) -> FileColumn | None:
    """A reward or flag for each step. A single flag for a whole episode describes its end."""
    values = recording.columns[name]
    if isinstance(values, list) and role in FROM_INFO:
        values = [False if step is None else step for step in values]
    single = not shape_of(values) or (recording.whole and shape_of(values) == (1,))
    if single and role == "episode":
        return None
    if single and role in (*END_FLAGS, "success", "intervention"):
        value = FileColumn.of(name, values if shape_of(values) else [values]).values[:][0]
        last = np.arange(length) == length - 1
        values = np.where(last | (role == "intervention"), value, role in ("mask", "countdown"))
    return FileColumn.of(name, values)


def _read_markers(table: Table, options: ImportOptions) -> None:
    """Give a role to the columns that have one only if their values fit."""
    columns = {mapped(name, options)[0]: (name, column) for name, column in table.recording.columns.items()}
    roles, length = table.roles, table.length
    for counter in filter(None, (columns.get(("frame_id",)), columns.get(("frame_index",)))):
        if "first" not in roles and (starts := markers.counter_starts(counter[1], length)) is not None:
            roles["first"] = FileColumn(counter[0], starts)
    if ends := columns.get(("episode_ends",)):
        role, values = markers.episode_ends(*ends, length)
        roles.setdefault(role, FileColumn(ends[0], values))
    discount = columns.get(("discount",))
    if discount and _starts_with_a_dummy(table) and (mask := markers.numbers(discount[1], length)) is not None:
        table.lag = 1
        roles.setdefault("mask", FileColumn(discount[0], mask))


def _starts_with_a_dummy(table: Table) -> bool:
    """DrQ, ExORL and Dreamer store the reset as a row of its own, with zeros for the action and the reward."""
    action = table.roles["action"].values
    spare = next(iter(table.observations.values())).values.shape[0] > table.length
    # A frame rate marks a LeRobotDataset, whose actions always follow their observations.
    if table.next_observations or spare or table.recording.fps or table.length < 2:
        return False
    rewarded = "reward" in table.roles and table.scalars("reward")[0]
    return action.dtype.kind == "f" and not action[:1].any() and not rewarded


def _check_rows(table: Table) -> None:
    action, length = table.roles["action"], table.length
    if table.next_observations and (odd := table.observations.keys() ^ table.next_observations.keys()):
        raise DatasetError(f"'{min(odd)}' is in only one of the observation and the next observation.")
    first = next(iter(table.observations.values()))
    spare = not table.next_observations and first.values.shape[0] == length + 1
    for role, source in table.roles.items():  # Minari's infos have a row for the reset too
        _check_count(source, length + (spare and role in FROM_INFO and source.values.shape[0] > length), action)
    for source in (*table.next_observations.values(), *table.extras.values()):
        _check_count(source, length, action)
    for source in table.observations.values():
        _check_count(source, length + spare, first if spare else action)
    if table.human_actions is not None and (
        not isinstance(table.human_actions, list) or len(table.human_actions) != length
    ):
        table.human_actions = None  # a dense column cannot say when a takeover was on


def _check_count(source: FileColumn, expected: int, reference: FileColumn) -> None:
    if (rows := source.values.shape[0]) != expected:
        raise DatasetError(f"'{source.name}' has {rows} rows but '{reference.name}' has {reference.values.shape[0]}.")
