"""Where episodes end, and whether by a true terminal or a time limit.

An episode ends at an end flag, at a change of episode, and at a jump, where a next observation differs from the
following observation. A flag inside an episode is ignored if it is in a run of flags that reaches the last step; if the
source numbers its episodes or shows their changes; or if the next observation carries on, in one trajectory of a list
or in a file where most jumps are flagged. Any other flag ends the episode, because D4RL's `qlearning_dataset` and
others carry on across a true terminal.

A terminal is shown by the first of these that the file has: `terminated`, or `terminals` beside another end flag; a 0
in `masks` or `not_dones`; the lack of `timeouts` or `truncated`; a success. `survey` decides the other ends. An end at
a jump is always truncated. LeRobot 1.x sets `next.done` at every end, so there it counts as no flag.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import FileColumn
from lerobot_rl.data.rules.autoreset import filler_rows
from lerobot_rl.data.rules.keys import END_FLAGS
from lerobot_rl.data.rules.resets import unflagged_ends
from lerobot_rl.data.rules.spans import End, EpisodeBounds
from lerobot_rl.data.rules.table import Table
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.episode import Field, rows_differ
from lerobot_rl.spec.observations import as_bytes, standardise

CHUNK_BYTES = 1 << 24
_SHORT_LOG = 200  # rows

EverSet = Callable[[Table, Sequence[str]], bool]
"""Whether a table has one of these flags, and it is raised there or anywhere else in the dataset."""


def find_spans(table: Table, ever_set: EverSet, options: ImportOptions, report: Report) -> EpisodeBounds:
    """The table's rows, split at end flags, changes of episode and jumps in the observations."""
    flagged, terminal = _flags(table, ever_set)
    jump, boundary = _jumps(table), table.boundaries()
    filler = filler_rows(table, flagged, jump, options.autoreset, report)
    before_filler = np.append(filler[1:], False)
    boundary |= before_filler
    inside = _inside_episodes(table, flagged, boundary, jump)
    report.count("end flags before an episode's last step, ignored", inside.sum())
    flagged &= ~inside
    boundary |= _unflagged_ends(table, flagged | boundary | jump, options, report)
    lasts = np.append(np.flatnonzero((flagged | boundary | jump)[:-1]), table.length - 1)
    _note_one_step_episodes(table, lasts, boundary | jump, report)

    as_flagged = End.BARE if terminal is None else np.where(terminal[lasts], End.TERMINAL, End.TIME_LIMIT)
    otherwise = np.where(boundary[lasts], End.UNMARKED, np.where(jump[lasts], End.JUMP, End.UNFINISHED))
    has_final = before_filler[lasts] | bool(table.timing.rows_after)
    if table.spare:
        has_final |= np.isin(lasts + 1, table.stops)
    starts = np.append(0, lasts[:-1] + 1)
    starts += filler[starts] + table.timing.rows_before
    spans = EpisodeBounds(table, starts, lasts + 1, np.where(flagged[lasts], as_flagged, otherwise), has_final)
    return spans[starts <= lasts]


def continues(earlier: EpisodeBounds, later: EpisodeBounds) -> bool:
    """Whether a shard picks up the episode that the one before it left unfinished."""
    before, after, stop = earlier.table.next_observations, later.table.observations, int(earlier.stops[-1])
    return (
        not (later.table.recording.whole or later.table.recording.own_env)
        and before.keys() == after.keys() == later.table.next_observations.keys()
        and all(np.array_equal(source.values[stop - 1 : stop], after[key].values[:1]) for key, source in before.items())
    )


def _unflagged_ends(table: Table, is_end: np.ndarray, options: ImportOptions, report: Report) -> np.ndarray:
    """The rows at which `episode_length=` ends an episode, or a reset that no flag marks."""
    if options.episode_length:
        ends = _every(options.episode_length, is_end)
        if table.spare and ends[:-1].any():
            raise DatasetError("its final observations show longer episodes than episode_length=. Leave that out.")
        return ends
    ends = np.zeros(table.length, bool)
    if _shows_every_end(table, is_end):
        return ends
    # A log may flag its terminals and not its time limits. Those would be in its longest stretch.
    stops = np.append(np.flatnonzero(is_end[:-1]) + 1, table.length)
    lengths = np.diff(stops, prepend=0)
    stop = int(stops[lengths.argmax()])
    found = unflagged_ends(table, range(stop - int(lengths.max()), stop))
    if len(found) and len(stops) > 1:
        ends = _every(int(found[0]) + 1, is_end)
    elif len(found):
        ends[[*found, -1]] = True
    report.count("rollouts split at a reset that no flag marks (episode_length= overrides)", ends.sum())
    return ends


def _every(length: int, is_end: np.ndarray) -> np.ndarray:
    """The further ends that keep episodes to this many rows."""
    rows = np.arange(len(is_end))
    starts = np.maximum.accumulate(np.where(np.append(True, is_end[:-1]), rows, 0))
    return ((rows - starts + 1) % length == 0) & ~is_end


def _shows_every_end(table: Table, is_end: np.ndarray) -> bool:
    """A long log may have its only flag where the logging stopped. A short one is an episode's own file."""
    if table.next_observations or table.spare or table.recording.whole or len(table.stops) > 1:
        return True
    is_short_episode = (is_end[-1] or table.recording.file_is_numbered) and table.length < _SHORT_LOG
    return bool(is_short_episode or table.roles.keys() & {"episode", "first"} or table.sets("truncated", slice(-1)))


def _inside_episodes(table: Table, flagged: np.ndarray, boundary: np.ndarray, jump: np.ndarray) -> np.ndarray:
    """The flags that end nothing, such as a `done` that is set for as long as the task is solved."""
    stop = boundary | jump
    stop[-1] |= bool(table.next_observations or {"episode", "first"} & table.roles.keys())
    inside = flagged & ~stop
    if table.recording.numbered or boundary[:-1].any() or not inside.any():
        return inside
    # Some files give the next episode's first observation as the one after a terminal, so that a flag without a jump
    # is a true end. Jumps are trusted to show every reset only where flags and jumps mostly go together.
    limit = table.flag("truncated")
    other = np.ones(table.length, bool) if limit is None else ~limit
    if resets := np.count_nonzero(jump & other):
        trusted = bool(2 * np.count_nonzero(jump & other & flagged) > resets)
    else:
        trusted = table.recording.whole and bool(table.next_observations)
    # A run of flags that reaches a stop is one end in any case.
    rows = np.flatnonzero(inside)
    rows_outside = np.append(np.flatnonzero(~inside), table.length)
    row_after_run = rows_outside[np.searchsorted(rows_outside, rows)]
    run_reaches_a_stop = np.append(flagged, False)[row_after_run]
    inside[rows] = run_reaches_a_stop | (trusted & other[rows])
    return inside


def _note_one_step_episodes(table: Table, stops: np.ndarray, certain: np.ndarray, report: Report) -> None:
    """D4RL's antmaze flags every step at the goal, and has nothing else to show that the episode goes on."""
    rows = stops[(np.diff(stops, prepend=-1) == 1) & ~certain[stops]]
    if len(rows) >= max(len(stops) / 4, 5):
        roles = [role for role in END_FLAGS if table.sets(role, rows) and role != "truncated"] or ["truncated"]
        keys = dict.fromkeys(table.roles[role].name for role in roles)
        report.count(f"one-step episodes (if the flag means success, keys={keys} leaves it out)", len(rows))


def _flags(table: Table, ever_set: EverSet) -> tuple[np.ndarray, np.ndarray | None]:
    """Which rows are flagged as ends, and which of them are terminals if the file has evidence of that."""
    done, loose, terminated, truncated = map(table.flag, ("done", "terminal", "terminated", "truncated"))
    if (counting := table.flag("countdown")) is not None:
        done = ~counting if done is None else done | ~counting
    if terminated is None and (done is not None or truncated is not None):
        terminated = loose  # beside another end flag, `terminals` means what it says
    mask = table.flag("mask")
    flagged = np.zeros(table.length, bool)
    for flag in (done, loose, terminated, truncated):
        flagged |= False if flag is None else flag
    # SERL writes 1 - done as the mask, which says nothing.
    serl = table.recording.per_step and mask is not None and np.array_equal(mask, ~flagged)
    if mask is not None and not serl:
        flagged |= ~mask
        terminated = ~mask if terminated is None else terminated

    if terminated is not None:
        return flagged, terminated
    if truncated is not None:
        return flagged, ~truncated
    if flagged.any() and ever_set(table, ("success",)):
        return flagged, table.scalars("success")
    if serl and "reward" in table.roles and table.has_binary_rewards:
        return flagged, table.scalars("reward") == 1
    return flagged, None


def _jumps(table: Table) -> np.ndarray:
    """The rows whose next observation is not the following row's observation."""
    jump = np.zeros(table.length, bool)
    if table.recording.keep_all:  # our writer has cut at every jump, so no frame need be read for this
        return jump
    for key, later in table.next_observations.items():
        now = table.observations[key]
        fields = [source.standard_field(key) for source in (now, later)]
        if fields[0] != fields[1]:
            raise DatasetError(f"'{now.name}' is {fields[0]} but '{later.name}' is {fields[1]}.")
        for start, stop in chunks(later, 0, table.length - 1):
            sides = np.asarray(later.values[start:stop]), np.asarray(now.values[start + 1 : stop + 1])
            if not now.is_camera:
                sides = standardise(key, sides[0]), standardise(key, sides[1])
            elif Field.of(sides[0]) != Field.of(sides[1]):
                sides = _pixels(key, sides[0]), _pixels(key, sides[1])
            jump[start:stop] |= rows_differ(*sides)
    return jump


def _pixels(key: str, values: np.ndarray) -> np.ndarray:
    return standardise(key, as_bytes(values, 1 if values.dtype.kind == "f" and values.max() <= 1 else 255))


def chunks(source: FileColumn, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Bounds of pieces that are small enough to read at once."""
    rows = max(CHUNK_BYTES // Field(source.values.shape[1:], source.values.dtype).nbytes, 1)
    return ((first, min(first + rows, stop)) for first in range(start, stop, rows))
