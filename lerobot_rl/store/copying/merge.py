"""Buffers into a buffer, with no import rule between them: every key, dtype, origin and encoded byte stays."""

import functools
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from lerobot_rl import durable
from lerobot_rl.errors import DatasetError, StorageError, number_ranges
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import REWARD, Outcome, first_difference, key_name
from lerobot_rl.store import recovery
from lerobot_rl.store.copying.backup import back_up, side_files
from lerobot_rl.store.copying.source import SourceFolder, stored_data_spec
from lerobot_rl.store.copying.target import TargetFolder, bytes_to_copy, progress_bar
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.layout import UNLIMITED
from lerobot_rl.store.verify import Extent, damage_error, damaged_episodes, is_intact

Chosen = dict[int, tuple[SourceFolder, Extent]]
"""By the numbers that `episodes=` and `drop=` use: a buffer's own, or positions in a merge."""


class Selection(Protocol):
    """Which episodes are asked for."""

    @property
    def episodes(self) -> Sequence[int] | None: ...
    @property
    def drop(self) -> Sequence[int] | None: ...
    def wants(self, episode: int) -> bool: ...


def are_copyable(parts: Sequence[Path], fps: float | None) -> bool:
    """Whether buffers agree with each other and with `fps` as they are. If not, the import converts or refuses them."""
    data_specs = [DataSpec(fps)]
    for data_spec in map(stored_data_spec, parts):
        if data_spec not in data_specs:  # each pair is compared
            data_specs.append(data_spec)
    return not any(first.conflict(second, ("", "")) for first, second in itertools.combinations(data_specs, 2))


def copy_buffers(parts: Sequence[Path], draft: Path, label: str, options: Selection, fps: float | None) -> list[str]:
    """Returns what was not kept. One whole buffer keeps its capacity and numbers too, so a run can resume from it."""
    sources = [source for part in parts if (source := SourceFolder.indexed(part))]
    chosen = _choose(sources, options, by_position=len(parts) > 1)
    if not chosen:
        raise DatasetError(f"{label} has no steps to import (it is empty, or every episode was left out).")
    metadata, losses = _merged_metadata(sources, fps)
    if len(parts) == 1 and len(chosen) == len(sources[0].extents()) and (whole := _open_unless_cut(parts[0])):
        losses += back_up(whole, draft, f"Copying {label}")
        if damaged := damaged_episodes(BufferFolder(draft)):
            raise damage_error(dict.fromkeys(damaged, parts[0]), options.drop)
    else:
        losses += _copy_episodes(sources, chosen, draft, label, options)
    if metadata or (draft / "metadata.json").exists():
        durable.write_json(draft / "metadata.json", metadata)
    snapshot = BufferFolder(draft).latest()
    numbers, _, _ = snapshot.kept_from(snapshot.head.start)
    print(f"{label}: {snapshot.length:,} steps in {len(numbers):,} episodes", file=sys.stderr)
    return losses


def changed_by_import(part: Path, draft: Path) -> list[str]:
    """In words, what a buffer has and the one that the import's rules have made of it lacks."""
    if not (source := SourceFolder.indexed(part)):
        return []
    result, losses = BufferFolder(draft), []
    for key, field in source.layout.schema.items():
        if (kept := result.schema.get(key)) is None:
            losses.append(f"'{key_name(key)}' of {part.name}, which is left out or renamed")
        elif kept != field and not field.is_image:
            losses.append(f"'{key_name(key)}' as {field}: it is {kept} now")
    if source.origins:
        losses.append(f"the origins of {part.name}")
    if names := sorted((source.metadata or {}).keys() - result.metadata.keys() - {"source"}):
        losses.append(f"metadata of {part.name}: {', '.join(names)}")
    return losses + _left_behind(part)


def _left_behind(part: Path) -> list[str]:
    """In words, what a buffer's folder holds beside its finished episodes."""
    losses = side_files(part)
    count = recovery.count_unfinished(part)
    if count:
        losses.append(f"{count:,} unfinished episodes of {part.name}, which its next writer will commit")
    return losses


def _choose(sources: Sequence[SourceFolder], options: Selection, *, by_position: bool) -> Chosen:
    stored = [(source, extent) for source in sources for extent in source.extents()]
    numbered = (
        dict(enumerate(stored)) if by_position else {extent.number: (source, extent) for source, extent in stored}
    )
    absent = {*(options.episodes or ()), *(options.drop or ())} - numbered.keys()
    if absent and numbered:
        raise DatasetError(f"There is no episode {number_ranges(absent)}; the source has {number_ranges(numbered)}.")
    return {number: episode for number, episode in numbered.items() if options.wants(number)}


def _open_unless_cut(root: Path) -> BufferFolder | None:
    try:
        return BufferFolder(root)
    except StorageError:
        return None


def _copy_episodes(
    sources: Sequence[SourceFolder], chosen: Chosen, draft: Path, label: str, options: Selection
) -> list[str]:
    used = {
        source: [extent for _, extent in group] for source, group in itertools.groupby(chosen.values(), lambda e: e[0])
    }
    schema = next(iter(used)).layout.schema
    for source, extents in used.items():
        if difference := first_difference(source.layout.schema, schema, ("it", "the episodes before")):
            raise DatasetError(f"{source.root}, episode {extents[0].number}: {difference}.")
    durable.check_room(draft.parent, sum(itertools.starmap(bytes_to_copy, used.items())), f"Converting to {label}")

    damaged: dict[int, Path] = {}
    evicted = 0
    with (
        TargetFolder(draft, UNLIMITED, list(used)) as target,
        progress_bar(f"Copying {label}", [extent for _, extent in chosen.values()]) as progress,
    ):
        target.outcomes = _outcomes_at_stake(used) if REWARD in schema else {}
        numbers = iter(chosen)
        groups = ((source, group) for source, extents in used.items() for group in source.groups(extents))
        for source, group in groups:
            numbered = {next(numbers): extent for extent in group}
            if damaged or not target.copy_together(source, group):
                for number, extent in numbered.items():
                    if not is_intact(source.files, extent) and not source.has_evicted(extent):
                        damaged[number] = source.root
                    elif not damaged and not target.copy(source, extent, source.origins.get(extent.number)):
                        evicted += 1
            progress.update(sum(extent.length for extent in group))
    if damaged:
        raise damage_error(damaged, options.drop)

    losses = ["the capacity and the episodes' numbers, so a run cannot resume from this copy"]
    if evicted:
        losses.append(f"{evicted:,} episodes that the writer evicted during the copy")
    origins = {origin for source in sources for origin in source.origins.values()}
    if lost := origins - target.origins:
        losses.append(f"the origins of {len(lost):,} episodes that are left out or evicted")
    return losses + [loss for root in dict.fromkeys(source.root for source in sources) for loss in _left_behind(root)]


def _outcomes_at_stake(used: dict[SourceFolder, list[Extent]]) -> dict[SourceFolder, Outcome]:
    """An episode without a success is a failure if its dataset has any, in which a source and the copy may differ."""
    if any(source.has_success(extents) for source, extents in used.items()):
        return {source: Outcome.UNJUDGED for source in used if not source.has_success(source.extents())}
    return {source: Outcome.FAILURE for source in used if source.has_success(source.extents())}


def _merged_metadata(sources: Sequence[SourceFolder], fps: float | None) -> tuple[dict[str, Any], list[str]]:
    """The entries on which the sources do not disagree, and in words the others."""
    data_specs = [DataSpec.from_json(source.metadata or {}) for source in sources]
    shared = functools.reduce(DataSpec.shared_with, data_specs).completed_by(DataSpec(fps)).to_json()
    described = {name for data_spec in data_specs for name in data_spec.to_json()}
    merged: dict[str, Any] = {}
    differing, losses = described - shared.keys(), []
    for source in sources:
        if (metadata := source.metadata) is None:
            losses.append(f"the metadata of {source.root.name}, which is damaged")
        for name, value in (metadata or {}).items():
            if name in described or merged.setdefault(name, value) == value:
                continue
            if name == "import":
                merged[name] = [*merged[name], *value]
            else:
                differing.add(name)
    if differing:
        losses.append(f"metadata in which the sources differ: {', '.join(sorted(differing))}")
    return {name: value for name, value in merged.items() if name not in differing} | shared, losses
