"""`repair`: every episode that its checksums vouch for, out of a damaged folder and into a new one."""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import StorageError, check_flag, number_ranges
from lerobot_rl.spec.episode import REWARD, SUCCESS, TERMINATED
from lerobot_rl.store import recovery
from lerobot_rl.store.copying.backup import side_files
from lerobot_rl.store.copying.scan import scan
from lerobot_rl.store.copying.source import SourceFolder
from lerobot_rl.store.copying.target import TargetFolder, bytes_to_copy, progress_bar
from lerobot_rl.store.folder import MANIFEST, BufferFolder
from lerobot_rl.store.layout import STREAMED, UNLIMITED
from lerobot_rl.store.verify import Extent, is_intact, read_records


def repair(folder: durable.PathLike, destination: durable.PathLike, *, keep_terminals: bool = False) -> list[str]:
    """Copy a damaged buffer's intact episodes, in order, to a new folder.

    The copy keeps the capacity, metadata, labels, origins and encoded bytes. Unfinished episodes become truncated ones,
    and all are renumbered. A checkpoint of the damaged buffer loads with a warning, and its priorities start anew.

    | Cut, zeroed or missing | What is lost |
    |---|---|
    | Part of `rows.bin`, of a field's file or of `frames/` | The episodes that it touched |
    | Part of `finals.bin` or `episodes.bin` | Those episodes' last steps; with `episodes.bin`, their origins too |
    | `buffer.json` | `frames="jpeg"`, and the capacity unless the buffer was full |
    | Part of `labels.log` | The tasks and edits on the lines that it touched |
    | `head` | Nothing, though episodes that `empty()` removed may come back |
    | `labels.head`, `schema.json` | Nothing. Version 1 needs the `schema.json` of a buffer that was recorded alike. |

    Args:
        folder: The damaged buffer, which is not changed.
        destination: A path that does not exist yet.
        keep_terminals: Keep a terminal step whose final observation is lost, with its own observation as the next one.
            With a sparse reward, that step matters most.

    Returns:
        Phrases that say what was lost, which are also printed.

    Example:
        ```python
        lr.convert({"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]}, "demos")
        lost = lr.repair("demos", "repaired")
        ```
    """
    root, destination = (Path(path).expanduser().absolute() for path in (folder, destination))
    check_flag("keep_terminals", keep_terminals)
    if not any((root / name).is_file() for name in (MANIFEST, "rows.bin")):
        raise StorageError(f"{root} is not a buffer: it has neither {MANIFEST} nor rows.bin.")
    with durable.new_path(destination) as draft:
        losses = _Repair(SourceFolder(root), keep_terminals).into(draft)
    for loss in losses:
        print(f"  lost: {loss}", file=sys.stderr)
    return losses


class _Repair:
    def __init__(self, source: SourceFolder, keep_terminals: bool) -> None:
        self._source = source
        self._keep_terminals = keep_terminals
        self._kept: list[Extent] = []
        self._shortened: list[int] = []  # episodes that lost their last step
        self._outcomes_lost = 0  # terminal steps among those that had a reward or a success
        self._repeating: list[int] = []  # episodes whose terminal step repeats its observation
        if source.is_indexed:
            self._extents = source.extents()
            self._oldest = self._extents[0].number if self._extents else len(source.table)
        else:
            layouts = source.layouts[:1] if source.has_two_equal_schemas else source.layouts
            scans = (scan(source, layout) for layout in layouts)
            best = max(scans, key=lambda found: len(found.extents))
            source.files, self._extents, self._oldest, self._has_come_round = best
        # If the head is sound and disowns the list, a wrong origin in it could make a later episode count as stored.
        self._trusts_origins = source.is_indexed or not (source.head and source.manifest)

    def into(self, draft: Path) -> list[str]:
        source = self._source
        durable.check_room(draft.parent, bytes_to_copy(source, self._extents), f"Repairing {source.root.name}")
        with (
            TargetFolder(draft, self._capacity(), [source]) as target,
            progress_bar(f"Repairing {source.root.name}", self._extents) as progress,
        ):
            for group in source.groups(self._extents):
                if target.copy_together(source, group):
                    self._kept += group
                else:
                    for extent in group:
                        self._copy_intact_part(extent, target)
                progress.update(sum(extent.length for extent in group))
        unfinished = self._recover_unfinished(draft)
        head = BufferFolder(draft).head
        if not head.episodes:
            raise StorageError(f"Nothing in {source.root} can be saved: no episode matches its checksums.")
        stamp = {"repaired_from": {"root": str(source.root), "id": source.manifest and source.manifest.get("id")}}
        durable.write_json(draft / "metadata.json", (source.metadata or {}) | stamp)
        print(
            f"{source.root.name}: kept {head.stop - head.start:,} steps in {head.episodes:,} episodes", file=sys.stderr
        )
        return [*self._lost_steps(), *unfinished, *self._lost_facts(target), *side_files(source.root)]

    def _copy_intact_part(self, extent: Extent, target: TargetFolder) -> None:
        origin = self._source.origins.get(extent.number) if self._trusts_origins else None
        sound = self._intact_part(extent)
        if sound and target.copy(self._source, sound, origin):
            self._kept.append(sound)

    def _capacity(self) -> int:
        source = self._source
        if source.is_indexed:
            return source.files.rows.limit
        rows = source.files.rows.limit
        if source.manifest:
            return max(source.manifest["capacity"], rows)
        return rows if self._has_come_round else UNLIMITED

    def _intact_part(self, extent: Extent) -> Extent | None:
        """All of an episode, or all that does not need its final observation, or nothing."""
        files, names = self._source.files, self._source.layout.names
        has_record = extent.record is not None and extent.record["stop"] == extent.start + extent.length
        if has_record and is_intact(files, extent):
            return extent
        if not is_intact(files, extent, with_final=False):
            return None
        last = read_records(files.rows, extent.slot + extent.length - 1, 1)
        if self._keep_terminals and last[names[TERMINATED]].any():
            self._repeating.append(extent.number)
            return extent._replace(record=None)
        if last[names[TERMINATED]].any() and any(last[names[key]].any() for key in (REWARD, SUCCESS) if key in names):
            self._outcomes_lost += 1
        if extent.length == 1:
            return None
        self._shortened.append(extent.number)
        return extent._replace(length=extent.length - 1, record=None)

    def _recover_unfinished(self, draft: Path) -> list[str]:
        """Add to the copy what the checksums vouch for in the source's journals."""
        source = self._source
        table = source.table[: source.head.episodes] if source.head else source.table  # the rest was never committed
        stored = set(table["sender"][table["sequence"] == STREAMED].tolist())
        count, kept = recovery.copy_unfinished(source.root, stored, BufferFolder(draft))
        return [f"{count - kept:,} of {count:,} episodes that were unfinished"] if kept < count else []

    def _lost_steps(self) -> list[str]:
        source, kept, losses = self._source, self._kept, []
        if missing := set(self._expected_episodes()) - {extent.number for extent in kept}:
            losses.append(f"episodes {_ranges(missing)}, which are damaged; those after them have new numbers")
        if self._shortened:
            losses.append(f"the last step of episodes {_ranges(self._shortened)}, as its next observation is lost")
        if self._outcomes_lost:
            losses.append(
                f"{self._outcomes_lost:,} terminal steps with a reward or success; keep_terminals=true keeps them"
            )
        if self._repeating:
            losses.append(f"the final observation of episodes {_ranges(self._repeating)}: the one before is repeated")
        count = sum(extent.length for extent in kept)
        if source.head and (total := source.head.stop - source.head.start) > count:
            losses.append(f"in all, {total - count:,} of {total:,} steps")
        elif not source.head:
            rows = source.slots(source.layout)
            losses.append(f"the head, so what was stored is not known for sure; {count:,} of {rows:,} rows are kept")
        return losses

    def _expected_episodes(self) -> range:
        """Where the list is damaged, those that lie between the ones that were found."""
        source, found = self._source, [extent.number for extent in self._extents]
        if source.head:
            return range(self._oldest, source.head.episodes)
        listed = int(np.count_nonzero(source.table["stop"]))
        return range(self._oldest, max(listed, max(found, default=-1) + 1))

    def _lost_facts(self, target: TargetFolder) -> list[str]:
        source, losses = self._source, []
        if not (source.is_indexed or source.has_two_equal_schemas):
            losses.append("the checksum of schema.json: see that the copy's keys are spelled right")
        origins = set(source.origins.values())
        if not self._trusts_origins or len(source.table) < len(self._expected_episodes()):
            losses.append("any origins, so an episode that is sent again is stored again")
        elif lost := origins - target.origins:
            losses.append(f"the origins of {len(lost):,} episodes that are lost or evicted, which can be sent again")
        if not source.manifest:
            capacity = "no limit" if self._capacity() == UNLIMITED else f"a capacity of {self._capacity():,}"
            losses.append(f"{MANIFEST}, so the copy has {capacity}, and keeps new frames exact")
        if not source.has_intact_labels:
            losses.append("perhaps some tasks and edits, as the files of the labels are damaged")
        if source.metadata is None:
            losses.append("metadata.json, with the frame rate")
        return losses


def _ranges(numbers: Iterable[int]) -> str:
    return number_ranges(numbers, most=None)
