"""A buffer, a view or a `Mix` as the source of an export. What each serves is first copied into a buffer of its own."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchrl.data import ReplayBuffer

from lerobot_rl import durable
from lerobot_rl.data.exporters.lerobot_layout import LAYOUT
from lerobot_rl.data.exporters.registry import Export
from lerobot_rl.data.locate import Source, locate
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.errors import ConfigError, DatasetError, number_ranges
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import sampled_data_spec
from lerobot_rl.replay.mix import Mix
from lerobot_rl.replay.stretches import Stretches, served_fields
from lerobot_rl.spec.episode import REWARD, Columns, Key, as_key, is_observation, key_name
from lerobot_rl.store.episode_store import EpisodeStore


def are_among(source: Source) -> bool:
    return any(isinstance(one, ReplayBuffer | Mix) for one in _listed(source))


def with_parts(export: Export, source: Source, sha256: str | None, scratch: Path) -> tuple[Export, list[str]]:
    """The export with a part for each source, of which the copies are in `scratch`; and what those lack."""
    sources = [member for one in _listed(source) for member in _members(one)]
    replays = [one for one in sources if isinstance(one, ExperienceReplay)]
    if len(sources) == 1 and _is_its_folder(replays[0]):
        return dataclasses.replace(export, parts=[replays[0].root]), []
    keys, losses = _shared_keys(replays)
    if any(isinstance(one, Mix) for one in _listed(source)):
        losses.append("the shares of the Mix: each member's episodes are written once")
    if any(replay.has_transforms for replay in replays):
        losses.append("the transforms, which apply only to batches")

    selection = ImportOptions()
    if len(sources) == 1:  # its episodes go by their own numbers, and those of a merge by position
        selection = export.options
        _check_numbers(replays[0], selection)
        export = dataclasses.replace(export, options=dataclasses.replace(selection, episodes=None, drop=None))
    for replay in replays:
        replay.store.check_integrity()
    chosen = {id(replay): Stretches(replay, keys, selection.wants) for replay in replays if len(replay)}
    parts: list[Path] = []
    copies = []
    for place, one in enumerate(sources):
        if not isinstance(one, ExperienceReplay):
            parts += locate(one, sha256=sha256)
        elif chosen.get(id(one)):
            copy = scratch / str(place) / one.root.name
            durable.check_room(copy, chosen[id(one)].nbytes, "Copying the view")
            _write(one, chosen[id(one)].writes(), copy)
            parts.append(copy)
            copies.append(copy)
    if not parts:
        raise DatasetError(f"There are no steps to write to {export.name}: the view is empty, or all was left out.")
    return dataclasses.replace(export, parts=parts, copies=copies), losses


def _listed(source: Source) -> list[Any]:
    return list(source) if isinstance(source, list | tuple) else [source]


def _members(source: Source) -> list[Any]:
    members = [source]
    if isinstance(source, Mix):
        members = [member for member, share in zip(source.members, source.shares, strict=True) if share]
    for member in members:
        if isinstance(member, ReplayBuffer) and not isinstance(member, ExperienceReplay):
            raise ConfigError(f"convert takes our own buffers. Import a {type(member).__name__} with load_dataset.")
    return members


def _is_its_folder(replay: ExperienceReplay) -> bool:
    """A cache's folder is tied to the files that it was made from, and a copy must not be."""
    return replay.is_as_stored and "source" not in replay.metadata and not replay.sampling.get("exclude")


def _shared_keys(replays: list[ExperienceReplay]) -> tuple[set[Key], list[str]]:
    """As in a Mix's batches, further keys that some lack are left out. Rewards that follow from labels are for all."""
    served = [set(served_fields(replay)) - _excluded(replay) for replay in replays if len(replay)]
    keys = set().union(*served)
    further = {key for key in keys if not (is_observation(key) or key == REWARD or all(key in own for own in served))}
    if any(edit.success for replay in replays for edit in replay.store.edits.values()):
        keys.add(REWARD)
    losses = [f"'{key_name(key)}', which only some of the sources have" for key in sorted(further)]
    return keys - further, losses


def _excluded(replay: ExperienceReplay) -> set[Key]:
    """The observations that a view's batches lack."""
    return set(filter(is_observation, map(as_key, replay.sampling.get("exclude") or ())))


def _check_numbers(replay: ExperienceReplay, options: ImportOptions) -> None:
    numbers = replay.episode_numbers()
    absent = set(options.episodes or ()).difference(numbers) | set(options.drop or ()).difference(replay.store.numbers)
    if absent:
        raise DatasetError(f"There is no episode {number_ranges(absent)}; the source has {number_ranges(numbers)}.")


def _write(replay: ExperienceReplay, writes: Iterable[Columns], draft: Path) -> None:
    draft.parent.mkdir()
    store = EpisodeStore(draft)
    with store.draft() as writer:
        for steps in writes:
            writer.write(steps)
    layout = {name: value for name, value in replay.metadata.items() if name == LAYOUT}
    store.write_metadata(
        sampled_data_spec(replay.view(seed=0, transform=None) if replay.has_transforms else replay).to_json() | layout
    )
