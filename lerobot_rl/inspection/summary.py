"""One pass over a dataset, and the text that describes it."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from lerobot_rl.data.formats import is_buffer, read_episodes
from lerobot_rl.data.options import ImportOptions, number_ranges
from lerobot_rl.episode import (
    INTERVENTION,
    REWARD,
    SUCCESS,
    TERMINATED,
    Columns,
    Field,
    is_twin,
    key_name,
)
from lerobot_rl.inspection.checks import Checks
from lerobot_rl.replay.disk.folder import BufferFolder
from lerobot_rl.replay.disk.verify import damaged_episodes


class EpisodeSummary(NamedTuple):
    number: int
    steps: int
    total_reward: float | None
    success: bool
    terminated: bool
    takeover_steps: int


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
    show: Callable[[int, Columns, float | None], None] | None = None,
) -> Summary:
    """Reads the source itself rather than a cache, so that it can describe data that would be refused."""
    importer, checks = read_episodes(parts, options, lenient=True), Checks(action_bound)
    episodes, fields = [], {}
    for number, episode in tqdm(importer, "Reading", unit=" episodes", leave=False, disable=None):
        fields = {key: Field.of(c) for key, c in episode.items() if not is_twin(key)}
        total = float(episode[REWARD].sum(dtype=np.float64)) if REWARD in episode else None
        outcome = bool(episode[SUCCESS].any()), bool(episode[TERMINATED][-1, 0]), int(episode[INTERVENTION].sum())
        episodes.append(EpisodeSummary(number, len(episode[SUCCESS]), total, *outcome))
        checks.add(number, episode)
        if show:
            show(number, episode, importer.report.facts.get("fps"))
        del episode  # before the next is read

    schema = []
    for key, field in sorted(fields.items()):
        low, high = checks.ranges.get(key, (None, None))
        span = "" if low is None else f"{np.fmin.reduce(low):.4g} to {np.fmax.reduce(high):.4g}"  # type: ignore[arg-type]
        schema.append(f"{key_name(key):<32}{field!s:<22}{span}".rstrip())
    decisions, warnings = importer.report.lines(), list(checks.warnings())
    for store in (BufferFolder(part) for part in parts if is_buffer(part)):
        decisions += [f"originally, {line}" for line in store.metadata.get("import", [])]
        if damaged := damaged_episodes(store):
            warnings.insert(0, f"episodes {number_ranges(damaged)} of {store.root} are damaged: their checksums fail")
    files = [file for part in parts for file in (part.rglob("*") if part.is_dir() else [part]) if file.is_file()]
    counts = _counts(episodes, importer.report.facts.get("fps"))
    counts.append(f"{'size on disk':<14}{tqdm.format_sizeof(sum(file.stat().st_size for file in files), 'B')}")
    sections = {"Contents": counts, "Schema": schema, "Import": decisions, "Warnings": warnings or ["none"]}
    return Summary(name, episodes, sections)


def _counts(episodes: list[EpisodeSummary], fps: float | None) -> list[str]:
    if not episodes:
        return ["no episodes"]
    _, lengths, returns, successes, terminals, takeovers = map(np.array, zip(*episodes, strict=True))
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
