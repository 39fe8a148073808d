"""One pass over a dataset, and the text that describes it."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
from tqdm.auto import tqdm

from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.registry import is_buffer
from lerobot_rl.data.rules.importer import Group
from lerobot_rl.errors import number_ranges
from lerobot_rl.inspection.checks import Checks
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import (
    DONE,
    INTERVENTION,
    REWARD,
    SUCCESS,
    TASK,
    TERMINATED,
    Field,
    Key,
    is_next_observation,
    key_name,
)
from lerobot_rl.spec.metadata import Task, as_task, is_metadata
from lerobot_rl.store.episode_store import EpisodeStore

_MOST_LINES = 32  # of tasks, and of one key's dimensions


class EpisodeSummary(NamedTuple):
    number: int
    steps: int
    total_reward: float | None
    success: bool
    terminated: bool
    intervention_steps: int
    task: Task | None


@dataclasses.dataclass
class Summary:
    name: str
    episodes: list[EpisodeSummary]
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
    action_bound: float,
) -> Summary:
    """Reads the source itself rather than a cache, so that it can describe data that would be refused."""
    importer, checks = read_episodes(parts, options, lenient=True), Checks(action_bound)
    episodes: list[EpisodeSummary] = []
    fields: dict[Key, Field] = {}
    with tqdm(desc="Reading", unit=" episodes", leave=False, disable=None) as progress:
        for group in importer.groups():
            steps = {key: column for key, column in group.columns.items() if not is_metadata(key, column)}
            fields = {key: Field.of(column) for key, column in steps.items() if not is_next_observation(key)}
            episodes += _summaries(group)
            checks.add_group(Group(group.numbers, steps), importer.report.facts.get("units", {}).get("action", ()))
            progress.update(len(group.numbers))
            del group, steps  # before the next is read

    data_spec, schema = DataSpec.from_json(importer.report.facts), []
    for key, field in sorted(fields.items()):
        low, high = checks.ranges.get(key, (None, None))
        span = "" if low is None else f"{rounded(np.fmin.reduce(low))} to {rounded(np.fmax.reduce(high))}"  # type: ignore[arg-type]
        schema.append(f"{key_name(key):<32}{field!s:<22}{span}".rstrip())
        schema += _dimensions(data_spec, key_name(key), low, high)
    decisions, warnings = importer.report.lines(), list(checks.warnings(data_spec))
    for store in (EpisodeStore(part) for part in parts if is_buffer(part)):
        decisions += [f"originally, {line}" for line in store.metadata.get("import", [])]
        if damaged := store.verify():
            warnings.insert(0, f"episodes {number_ranges(damaged)} of {store.root} are damaged: their checksums fail")
    files = [file for part in parts for file in (part.rglob("*") if part.is_dir() else [part]) if file.is_file()]
    counts = _counts(episodes, data_spec.fps) + _setting(data_spec)
    counts.append(f"{'size on disk':<14}{tqdm.format_sizeof(sum(file.stat().st_size for file in files), 'B')}")
    sections = {"Contents": counts} | ({"Tasks": tasks} if (tasks := _tasks(episodes)) else {})
    sections |= {"Schema": schema, "Import": decisions, "Warnings": warnings or ["none"]}
    return Summary(name, episodes, sections)


def _summaries(group: Group) -> list[EpisodeSummary]:
    columns, count = group.columns, len(group.numbers)
    stops = np.flatnonzero(columns[DONE]) + 1
    starts = np.append(0, stops[:-1])

    def totals(key: Key, dtype: type) -> list[Any]:
        return np.add.reduceat(columns[key][:, 0], starts, dtype=dtype).tolist()

    rewards = totals(REWARD, np.float64) if REWARD in columns else [None] * count
    outcomes = totals(SUCCESS, bool), columns[TERMINATED][stops - 1, 0].tolist(), totals(INTERVENTION, int)
    has_tasks = TASK in columns and is_metadata(TASK, columns[TASK])
    tasks = map(as_task, columns[TASK][starts]) if has_tasks else [None] * count
    return list(map(EpisodeSummary, group.numbers.tolist(), (stops - starts).tolist(), rewards, *outcomes, tasks))


def _counts(episodes: list[EpisodeSummary], fps: float | None) -> list[str]:
    if not episodes:
        return ["no episodes"]
    lengths, returns, successes, terminals, takeovers = map(np.array, list(zip(*episodes, strict=True))[1:-1])
    rows = {
        "episodes": f"{len(episodes):,} ({terminals.sum():,} terminated, {(~terminals).sum():,} truncated)",
        "steps": f"{lengths.sum():,}" + (f" at {fps:g} fps" if fps else ""),
        "length": f"mean {lengths.mean():.1f}, from {lengths.min():,} to {lengths.max():,}",
        "return": "no rewards"
        if returns[0] is None
        else f"mean {returns.mean():.3f}, from {returns.min():.3f} to {returns.max():.3f}",
        "success": f"{successes.mean():.1%} of episodes" if successes.any() else "no episode is marked as a success",
        "takeovers": f"{takeovers.sum() / lengths.sum():.1%} of steps, in {np.mean(takeovers > 0):.1%} of episodes",
    }
    return [f"{name:<14}{value}" for name, value in rows.items()]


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


def _tasks(episodes: list[EpisodeSummary]) -> list[str]:
    counts = collections.Counter(episode.task for episode in episodes)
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
