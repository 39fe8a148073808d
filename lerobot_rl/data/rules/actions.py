"""A recording's action: whole, in parts, as a chunk for each step, or else taken from the next state."""

import math

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import Array, FileColumn, OneOfEach, Recording, SideBySide, filled
from lerobot_rl.data.rules.keys import UMI_POSE, mapped, role_of
from lerobot_rl.data.rules.observed import Names, Observed
from lerobot_rl.errors import DatasetError, suggestion
from lerobot_rl.spec.actions import PartPath, dimension_names, part_order, part_path
from lerobot_rl.spec.observations import spell

_LEAST_HORIZON = 4  # fewer vectors at a step may as well be one for each arm or agent
_SAMPLED_ROWS = 64


def action_parts(recording: Recording, names: Names, options: ImportOptions, report: Report) -> list[FileColumn]:
    """The action; or else its parts in the order of their names, which is the same in every kind of file."""
    paths = [()] if () in names else sorted(names, key=lambda path: part_order(part_path(path)))
    parts = [FileColumn.of(names[path], filled(recording.columns[names[path]])) for path in paths]
    if len(parts) == 1:
        parts = [_whole_action(parts[0], recording, options, report)]
    else:
        parts = _without_chunks(parts, options, report)
        report.count(f"actions joined from {_widths(parts)}, in that order (keys= gives another)", _length(parts))
    return parts


def names_of(parts: list[FileColumn], options: ImportOptions) -> list[str]:
    """Of the dimensions of an action in parts, as an env's are named. Empty if it is whole."""
    sizes = [(_path_of(part.name, options), math.prod(part.values.shape[1:])) for part in parts]
    return dimension_names(sizes) if all(path for path, _ in sizes) else []


def stand_in_names(recording: Recording, options: ImportOptions) -> list[str]:
    """The keys whose next values are the action: those of `action_from=`, or the grippers' poses in UMI's zarr."""
    if options.action_from:
        return list(options.action_from)
    poses = [(UMI_POSE.fullmatch(name), name) for name in recording.columns]
    order = ["eef_pos", "eef_rot_axis_angle", "gripper_width"]
    ranked = sorted((int(match[1]), order.index(match[2]), name) for match, name in poses if match)
    is_umi = len(ranked) >= len(order) and not any(role_of(name, options)[0] == "action" for name in recording.columns)
    return [name for *_, name in ranked] if is_umi else []


def next_states(recording: Recording, names: list[str], observed: Observed, report: Report) -> list[FileColumn]:
    """The columns that stand in for the action. Without next observations, they hold it a row late."""
    parts = [_state_named(name, recording, observed) for name in names]
    for part in parts:
        if len(part.values.shape) > 2:
            raise DatasetError(f"'{part.name}' has shape {list(part.values.shape)}, but action_from= needs vectors.")
    report.count(f"rows whose action is the next row's {_widths(parts)} (action_from= chooses)", _length(parts))
    return [FileColumn(part.name, _Floats(part.values)) for part in parts]


def without_spare(action: FileColumn, rows: int, report: Report, *, is_next_state: bool) -> FileColumn:
    """Less the one that is a filler, where there are as many actions as observations, but a reward fewer."""
    if action.values.shape[0] != rows or rows < 2:
        return action
    values = np.asarray(action.values[:])
    first, last = (np.isnan(row).all() or not row.any() for row in (values[0], values[-1]))
    if not is_next_state and (first == last or values.dtype.kind != "f"):
        return action
    report.count("spare actions, which are fillers or the first state, left out")
    return FileColumn(action.name, values[1:] if first or is_next_state else values[:-1])


def joined(parts: list[FileColumn]) -> FileColumn:
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        part.check_count(_length(parts), parts[0])
    return FileColumn(" + ".join(part.name for part in parts), SideBySide([part.values for part in parts]))


def _path_of(name: str, options: ImportOptions) -> PartPath:
    """A key that `keys=` only gives a place in the action keeps its own name."""
    path = role_of(name, options)[1]
    if not (mapped(name, options)[1] and path and path[0].isdigit()):
        return part_path(path)
    role, within = role_of(name, ImportOptions())
    return part_path(within if role == "action" and within else [name])


def _state_named(name: str, recording: Recording, observed: Observed) -> FileColumn:
    """By the file's name, or by ours."""
    for key, source in observed.now.items():
        if spell(name) in (spell(source.name), (key,), ("observation", key)):
            return observed.later.get(key, source)
    own = next((key for key in recording.columns if spell(key) == spell(name)), None)
    if own is None or observed.later:
        hint = suggestion(name, [*observed.now, *(() if observed.later else recording.columns)])
        raise DatasetError(f"it has no state '{name}', which action_from= names. {hint}")
    return FileColumn.of(own, recording.columns[own])


def _whole_action(part: FileColumn, recording: Recording, options: ImportOptions, report: Report) -> FileColumn:
    """Samples for a chunked policy hold `[horizon, size]` at each step. Only the first of those was taken there."""
    shape = part.values.shape[1:]
    if options.chunks is False and len(shape) > 1:
        return FileColumn(part.name, SideBySide([part.values]))
    if len(shape) != 2 or shape[0] == 1 or (recording.keep_all and not options.chunks):
        return part
    if not (options.chunks or _overlap(part.values)):
        if shape[1] == 1:
            return part
        if shape[0] < _LEAST_HORIZON or _path_of(part.name, options):  # a Dict's only part may be a matrix
            raise DatasetError(
                f"'{part.name}' has shape {list(shape)} at each step, but an action is a vector. Pass chunks=True if "
                "those are the next few actions, of which the first is kept, or chunks=False to join them into one."
            )
    _report_chunks(part, report)
    return FileColumn(part.name, OneOfEach(part.values, 0))


def _without_chunks(parts: list[FileColumn], options: ImportOptions, report: Report) -> list[FileColumn]:
    """A part may well be a matrix, so only `chunks=True` or an overlap shows that it is a chunk."""
    matrices = [part for part in parts if len(part.values.shape) == 3 and part.values.shape[1] > 1]
    chunked = [part for part in matrices if options.chunks or (options.chunks is None and _overlap(part.values))]
    if not chunked:
        return parts
    _report_chunks(chunked[0], report)
    horizon = chunked[0].values.shape[1:2]
    firsts = {part.name: OneOfEach(part.values, 0) for part in parts if part.values.shape[1:2] == horizon}
    return [FileColumn(part.name, firsts.get(part.name, part.values)) for part in parts]


def _report_chunks(part: FileColumn, report: Report) -> None:
    rows, horizon = part.values.shape[:2]
    report.count(f"chunks of {horizon} actions, of which the first is kept (chunks=False joins them into one)", rows)


def _overlap(chunks: Array) -> bool:
    """Whether a chunk's second action is mostly the first of the next chunk, and actions change at all."""
    sample = np.asarray(chunks[:_SAMPLED_ROWS])
    carries_on = (sample[:-1, 1] == sample[1:, 0]).all(axis=1)
    changes = (sample[:-1, 0] != sample[1:, 0]).any(axis=1)
    return 2 * int(np.sum(carries_on & changes)) > max(int(np.sum(changes)), 2)


def _widths(parts: list[FileColumn]) -> str:
    return ", ".join(f"{part.name} [{math.prod(part.values.shape[1:])}]" for part in parts)


def _length(parts: list[FileColumn]) -> int:
    return parts[0].values.shape[0]


class _Floats:
    """A position that is stored as a whole number is still no choice among actions."""

    dtype = np.dtype(np.float32)

    def __init__(self, values: Array) -> None:
        self._values = values
        self.shape: tuple[int, ...] = values.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.asarray(self._values[rows], self.dtype)
