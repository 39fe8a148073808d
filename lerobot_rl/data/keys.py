"""Which of a recording's keys means what."""

import dataclasses
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import Array, Recording, StepList
from lerobot_rl.episode import Key
from lerobot_rl.errors import DatasetError, suggestion
from lerobot_rl.observations import is_rgb, observation_name, spell

_OBSERVATION = {"observation", "observations", "obs", "ob"}
# These count as the observation only if nothing above does: beside `obs`, robomimic's `states` is the simulator's.
_LOOSE_OBSERVATION = {"state", "states", "image", "images", "pixels", "rgb", "agent_pos", "environment_state"}
_INFO = {"info", "infos", "env_info", "env_infos", "complementary_info"}
_SPELLINGS = {
    "action": "action actions act acts ac acs",
    "reward": "reward rewards rew rews",
    "done": "done dones is_last",
    "terminal": "terminal terminals",  # a true terminal in some files, any end in others
    "terminated": "terminated terminateds termination terminations is_terminal",
    "truncated": "truncated truncateds truncation truncations timeout timeouts time_limit_truncated",
    "mask": "mask masks",
    "success": "success successes is_success succeed",
    "intervention": "intervention interventions is_intervention",
    "human_action": "intervene_action",
    "episode": "episode episode_index episode_id episode_ids traj_id traj_ids",
    "first": "is_first episode_start episode_starts",
    "countdown": "episode_index_backwards",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_FROM_INFO = {"truncated", "success", "intervention", "human_action"}
DROPPED = "dropped", ()


@dataclasses.dataclass
class Source:
    """One of the file's columns."""

    name: str
    values: Array


@dataclasses.dataclass
class Table:
    """A recording's columns by meaning. Observations have `length` rows, or one more if there are no next ones."""

    recording: Recording
    length: int
    roles: dict[str, Source]
    observations: dict[str, Source]
    next_observations: dict[str, Source]
    extras: dict[Key, Source]
    human_actions: list[Any] | None  # for each step, the action during a takeover or None
    _read: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def flag(self, role: str) -> np.ndarray | None:
        """Bool `[length]`, if the file has it."""
        return self.scalars(role) if role in self.roles else None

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


def role_of(name: str, options: ImportOptions) -> tuple[str, tuple[str, ...]] | None:
    """A key's role and, within an observation, its path. "extra" keeps a key under the name that the user gave it."""
    path, renamed = spell(name), False
    for source, target in sorted((options.keys or {}).items(), key=lambda item: -len(item[0])):
        if path[: len(prefix := spell(source))] == prefix:
            if target is None:
                return DROPPED
            path, renamed = spell(target) + path[len(prefix) :], True
            break
    if not path:
        return None
    first, rest = path[0], path[1:]
    if first in _INFO and _ROLES.get("_".join(rest)) in _FROM_INFO:
        return "info " + _ROLES["_".join(rest)], ()
    later = first.removeprefix("next_").removeprefix("new_").removesuffix("_next") != first
    first = first.removeprefix("next_").removeprefix("new_").removesuffix("_next")
    if first == "next" and rest:
        later, first, rest = True, rest[0], rest[1:]
    if later and first in _OBSERVATION and rest in (("reward",), ("done",), ("success",)):  # early LeRobot memmaps
        first, rest = rest[0], ()
    if first in _OBSERVATION:
        return "next" if later else "now", rest
    if first in _LOOSE_OBSERVATION:
        return "loose next" if later else "loose now", (first, *rest)
    if first in _ROLES and not rest and not (later and _ROLES[first] == "action"):
        return ("next " if later else "") + _ROLES[first], ()
    return ("extra", path) if renamed else None


def make_table(recording: Recording, options: ImportOptions, report: Report) -> Table:
    found: dict[str, dict[tuple[str, ...], str]] = {}
    for name in recording.columns:
        role, path = role_of(name, options) or ("extra" if recording.keep_all else "dropped", tuple(name.split(".")))
        if role != "dropped" and (other := found.setdefault(role, {}).setdefault(path, name)) != name:
            raise _clash(other, name)

    def choose(*candidates: str) -> dict[tuple[str, ...], str]:
        return next((found[role] for role in candidates if role in found), {})

    # Under TorchRL's `next`, a flag describes the step's outcome; at the root, the step before.
    names = {role: choice[()] for role in _SPELLINGS if (choice := choose(f"next {role}", role, f"info {role}"))}
    sides = [choose(side) if "now" in found else choose(f"loose {side}") for side in ("now", "next")]
    for what, present in (("action", "action" in names), ("observation", sides[0])):
        if not present:
            raise DatasetError(
                f"none of its keys ({', '.join(list(recording.columns)[:15])}) is the {what}. "
                f"Say which is, as in keys={{'name': '{what}'}}."
            )

    human_actions = recording.columns[names.pop("human_action")] if "human_action" in names else None
    roles = {role: _source(recording, name, optional=role in _FROM_INFO) for role, name in names.items()}
    now, later = (_observations(recording, side, options) for side in sides)
    extras = {path: _source(recording, name) for path, name in choose("extra").items() if not _is_stamp(path)}
    table = Table(recording, roles["action"].values.shape[0], roles, now, later, extras, human_actions)
    _check_rows(table)
    used = {source.name for group in (roles, now, later, extras) for source in group.values()}
    unused = [name for name, column in recording.columns.items() if name not in used and column is not human_actions]
    report.ignored |= dict.fromkeys(name for name in unused if not _is_stamp(spell(name)))
    return table


def _is_stamp(path: tuple[str, ...]) -> bool:
    return path in (("frame_id",), ("frame_index",), ("index",))


def _observations(recording: Recording, names: dict[Any, str], options: ImportOptions) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    cameras = []
    for path, name in names.items():
        column = recording.columns[name]
        if path and _is_text(column):  # such as a language instruction
            continue
        source = _source(recording, name)
        key = observation_name(path, source.values.shape[1:])
        if is_rgb(source.values.shape[1:]):
            cameras.append(key)
            if not wants_camera(path, options):
                continue
        if key in sources:
            raise _clash(sources[key].name, name)
        sources[key] = source
    named = [*(options.cameras or ()), *(options.crop if isinstance(options.crop, dict) else ())]
    for camera in named if names else ():
        if _camera(camera) not in cameras:
            hint = suggestion(camera, cameras) if cameras else "It has none."
            raise DatasetError(f"it has no camera '{camera}'. {hint}")
    if names and not sources:
        raise DatasetError("nothing is left of its observation.")
    return sources


def wants_camera(path: tuple[str, ...], options: ImportOptions) -> bool:
    return options.cameras is None or _camera(".".join(path)) in map(_camera, options.cameras)


def _camera(name: str) -> str:
    """A camera may be chosen by our name for it, or by the file's whole key."""
    path = spell(name)
    return observation_name(path[1:] if len(path) > 1 and path[0] in _OBSERVATION else path, (3, 8, 8))


def _is_text(column: Any) -> bool:
    first = column[0] if isinstance(column, list) and column else column
    return isinstance(first, str) or getattr(getattr(first, "dtype", None), "kind", "") in ("S", "U", "O")


def _source(recording: Recording, name: str, *, optional: bool = False) -> Source:
    values = recording.columns[name]
    if isinstance(values, list):
        values = StepList(name, [False if step is None else step for step in values] if optional else values)
    if optional and (isinstance(values, bool | int | float) or getattr(values, "shape", None) == ()):
        return Source(name, np.array([values]))  # one verdict for the whole episode
    if not getattr(values, "shape", ()) or values.dtype.kind not in "biuf":
        raise DatasetError(f"'{name}' is not an array of numbers with a row for each step.")
    if 0 in values.shape[1:]:
        raise DatasetError(f"'{name}' has shape {list(values.shape)}, which holds no value.")
    return Source(name, values)


def _check_rows(table: Table) -> None:
    action, length = table.roles["action"], table.length
    if table.next_observations and (odd := table.observations.keys() ^ table.next_observations.keys()):
        raise DatasetError(f"'{min(odd)}' is in only one of the observation and the next observation.")
    if (success := table.roles.get("success")) and table.recording.whole and success.values.shape == (1,):
        success.values = (np.arange(length) == length - 1) * success.values[:]
    first = next(iter(table.observations.values()))
    spare = not table.next_observations and first.values.shape[0] == length + 1
    for role, source in table.roles.items():  # Minari's infos have a row for the reset too
        _check_count(source, length + (spare and role in _FROM_INFO and source.values.shape[0] > length), action)
    for source in (*table.next_observations.values(), *table.extras.values()):
        _check_count(source, length, action)
    for source in table.observations.values():
        _check_count(source, length + spare, first if spare else action)
    if table.human_actions is not None and (
        not isinstance(table.human_actions, list) or len(table.human_actions) != length
    ):
        table.human_actions = None  # a dense column cannot say when a takeover was on


def _check_count(source: Source, expected: int, reference: Source) -> None:
    if (rows := source.values.shape[0]) != expected:
        raise DatasetError(f"'{source.name}' has {rows} rows but '{reference.name}' has {reference.values.shape[0]}.")


def _clash(first: str, second: str) -> DatasetError:
    return DatasetError(f"'{first}' and '{second}' mean the same. Leave one out, as in keys={{'{second}': None}}.")
