"""One pass over a dataset, and the text that describes it."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, SupportsFloat

import numpy as np
from tqdm.auto import tqdm

from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.registry import is_buffer
from lerobot_rl.data.rules.importer import DAMAGED, Group, Importer
from lerobot_rl.data.rules.non_finite import NON_FINITE
from lerobot_rl.errors import LeRobotRLError, number_ranges
from lerobot_rl.inspection import table_text
from lerobot_rl.inspection.checks import Checks
from lerobot_rl.replay.quality.frames import look_at
from lerobot_rl.replay.quality.passing import PassingEpisodes
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import DONE, Field, Key, Schema, is_next_observation, is_observation, key_name
from lerobot_rl.spec.metadata import is_metadata
from lerobot_rl.store.episode_store import EpisodeStore

if TYPE_CHECKING:
    import pandas as pd

    from lerobot_rl.replay.buffer import ExperienceReplay

log = logging.getLogger(__name__)

_MOST_LINES = 32  # of tasks, of flagged episodes, and of one key's dimensions


@dataclasses.dataclass
class Summary:
    """The `table` is `ExperienceReplay.table`'s, but by the source's own numbers."""

    name: str
    table: "pd.DataFrame"
    sections: dict[str, list[str]]

    def text(self) -> str:
        lines = [self.name]
        for title, entries in self.sections.items():
            lines += ["", title, *(f"  {entry}" for entry in entries)]
        # Keys come from the file, and must not be able to steer the terminal.
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def summarise(
    name: str,
    parts: Sequence[Path],
    options: ImportOptions,
    action_bound: float | None,
    open_dataset: Callable[[], "ExperienceReplay"] | None = None,
) -> Summary:
    """Reads the source itself rather than a cache, so that it can describe data that would be refused.

    Flags are relative to dropped episodes too, which are not read. So an edited dataset's table is `open_dataset`'s.
    """
    importer = read_episodes(parts, options, lenient=True)
    checks = Checks(action_bound)
    with contextlib.closing(PassingEpisodes()) as episodes:
        fields = _read(importer, checks, episodes)
        data_spec = DataSpec.from_json(importer.report.facts)
        non_finite = {int(number): entry["why"] for number, entry in importer.report.facts.get(NON_FINITE, {}).items()}
        table = episodes.table(data_spec, non_finite)

    decisions = importer.report.lines()
    warnings = [*_non_finite_warnings(non_finite), *checks.warnings(data_spec)]
    is_edited = bool(importer.edits)
    has_passed = not (importer.report.counts.get(DAMAGED) or options.drop) and options.episodes is None
    for store in (EpisodeStore(part) for part in parts if is_buffer(part)):
        is_edited |= bool(store.edits)
        decisions += [f"originally, {line}" for line in store.metadata.get("import", [])]
        damaged = [] if has_passed and not store.edits else store.verify()  # what was read has been verified
        if damaged:
            warnings.insert(0, f"episodes {number_ranges(damaged)} of {store.root} are damaged: their checksums fail")
    if is_edited and open_dataset:
        table = _stored_table(open_dataset, table)

    size = sum(file.stat().st_size for part in parts for file in [part, *part.rglob("*")] if file.is_file())
    contents = [
        *_counts(table, data_spec.fps),
        *_setting(data_spec),
        f"{'size on disk':<14}{tqdm.format_sizeof(size, 'B')}",
    ]
    sections = {
        "Contents": contents,
        "Tasks": _tasks(table),
        "Schema": _schema(fields, checks, data_spec),
        "Import": decisions,
        "Flags": _flags(table) or ["none"],
        "Warnings": warnings or ["none"],
    }
    return Summary(name, table, {title: lines for title, lines in sections.items() if lines})


def _read(importer: Importer, checks: Checks, episodes: PassingEpisodes) -> Schema:
    """Each frame is decoded once, for the warnings and the table alike."""
    fields: Schema = {}
    with tqdm(desc="Reading", unit=" episodes", leave=False, disable=None) as progress:
        for group in importer.groups():
            steps = {key: column for key, column in group.columns.items() if not is_metadata(key, column)}
            fields = {key: Field.of(column) for key, column in steps.items() if not is_next_observation(key)}
            checks.add_steps(steps, importer.report.facts)
            cameras = [key for key, field in fields.items() if field.is_image and is_observation(key)]
            footage = []
            for number, episode in Group(group.numbers, steps).episodes() if cameras else ():
                footage.append({key: look_at(episode[key], len(episode[DONE])) for key in cameras})
                checks.add_footage(number, footage[-1])
                del episode
            episodes.add(group.numbers, group.columns, footage)
            progress.update(len(group.numbers))
            del group, steps  # before the next is read
    return fields


def _stored_table(open_dataset: Callable[[], "ExperienceReplay"], as_read: "pd.DataFrame") -> "pd.DataFrame":
    try:
        table = open_dataset().table()
    except LeRobotRLError as error:
        log.warning("The flags leave the dropped episodes out of account, since the dataset does not load. %s", error)
        return as_read
    if "source_episode" in table:
        table = table.set_index("source_episode").rename_axis("episode")
    return table[table.index.isin(as_read.index)]  # without any that are damaged


def _non_finite_warnings(reasons: dict[int, str]) -> list[str]:
    if not reasons:
        return []
    return [
        f"episodes {number_ranges(reasons)} have a NaN or an infinity, and must be dropped before the data can be "
        f"loaded; in episode {min(reasons)}, {reasons[min(reasons)]}"
    ]


def _counts(table: "pd.DataFrame", fps: float | None) -> list[str]:
    if table.empty:
        return ["no episodes"]
    lengths = table["steps"]
    returns = table["return"]
    terminals = table["terminated"]
    takeovers = table["interventions"]
    rows = {
        "episodes": f"{len(table):,} ({terminals.sum():,} terminated, {(~terminals).sum():,} truncated)",
        "steps": f"{lengths.sum():,}" + (f" at {fps:g} fps" if fps else ""),
        "length": f"mean {lengths.mean():.1f}, from {lengths.min():,} to {lengths.max():,}",
        "return": "no rewards",
        "success": table_text.success_rate(table),
        "takeovers": f"{takeovers.sum() / lengths.sum():.1%} of steps, in {np.mean(takeovers > 0):.1%} of episodes",
    }
    if returns.notna().any():
        rows["return"] = f"mean {returns.mean():.3f}, from {returns.min():.3f} to {returns.max():.3f}"
    return [f"{name:<14}{value}" for name, value in rows.items()]


def _flags(table: "pd.DataFrame") -> list[str]:
    lines = [f"{flag:<14}{episodes}" for flag, episodes in table_text.episodes_by_flag(table).items()]
    reasons = table_text.flagged(table)["why"]
    lines += [f"{f'episode {number}':<14}{why}" for number, why in reasons.head(_MOST_LINES).items()]
    if len(reasons) > _MOST_LINES:
        lines.append(f"and {len(reasons) - _MOST_LINES:,} more")
    return lines


def _schema(fields: dict[Key, Field], checks: Checks, data_spec: DataSpec) -> list[str]:
    lines = []
    for key, field in sorted(fields.items()):
        low, high = checks.ranges.get(key, (None, None))
        span = "" if low is None or high is None or not len(low) else f"{rounded(low.min())} to {rounded(high.max())}"
        lines.append(f"{key_name(key):<32}{field!s:<22}{span}".rstrip())
        lines += _dimensions(data_spec, key_name(key), low, high)
    return lines


def _setting(data_spec: DataSpec) -> list[str]:
    control = f", with control={data_spec.env['control']}" if "control" in data_spec.env else ""
    lines = [f"{'robot':<14}{data_spec.robot}{control}"] if data_spec.robot else []
    if "options" in data_spec.env:
        lines.append(f"{'env':<14}{data_spec.env.get('id')}")
    if data_spec.reference_returns:
        lines.append(
            "{:<14}a return of {:g} is random, and {:g} expert".format("reference", *data_spec.reference_returns)
        )
    for name, camera in data_spec.cameras.items():
        if camera.get("crop"):
            lines.append(f"{'crop':<14}{name}: {camera['crop']} of {'×'.join(map(str, camera['captured']))}")
    return lines


def _tasks(table: "pd.DataFrame") -> list[str]:
    counts = collections.Counter(table["task"])
    if not counts.keys() - {None}:
        return []
    lines = [f"{count:>7,}  {'(none)' if task is None else task}" for task, count in counts.most_common(_MOST_LINES)]
    return [*lines, f"and {len(counts) - _MOST_LINES:,} more"] if len(counts) > _MOST_LINES else lines


def _dimensions(data_spec: DataSpec, key: str, low: np.ndarray | None, high: np.ndarray | None) -> list[str]:
    """A line for each, if they have names or units."""
    if low is None or high is None or not (key in data_spec.names or key in data_spec.units):
        return []
    names, units = data_spec.names.get(key, range(len(low))), data_spec.units.get(key, [""] * len(low))
    rows = list(zip(names, units, low, high, strict=True))[:_MOST_LINES]
    return [f"  {name:<30}{unit:<22}{rounded(least)} to {rounded(most)}" for name, unit, least, most in rows]


def rounded(number: SupportsFloat) -> str:
    """Four significant digits, or a large number's whole part: 0.1235 and 23,980. Only the extremes get an exponent."""
    value = float(number)
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 1e12 else f"{value:.4g}"
