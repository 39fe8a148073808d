"""A buffer's folder in salvage mode, as the source of a copy: it opens whatever is cut, zeroed or missing."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import SchemaError, StorageError
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import FLAGS, INDEX_COLUMNS, SUCCESS, EpisodeOrigin
from lerobot_rl.store import layout as formats
from lerobot_rl.store.checks import infer_schema
from lerobot_rl.store.folder import MANIFEST, BufferFolder, Files, check_needs
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.state import NO_LABELS, LabelState, Ledger
from lerobot_rl.store.layout import EPISODE_RECORD, UNLIMITED, Head, Layout
from lerobot_rl.store.reader import EpisodeReader
from lerobot_rl.store.sources.kept import has_kept_log
from lerobot_rl.store.sources.link import LINK
from lerobot_rl.store.verify import Extent, neighbours, tolerating_loss

_SCHEMAS = ("schema.json", "schema_copy.json")


class SourceFolder:
    """The last commit as of opening. Parts that cannot be read are None, and nothing on disk is changed.

    `is_indexed` says that the head vouches for the capacity, the schema and `table`, so that `extents` can be used.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = _read_manifest(root)
        self.head = _read_head(root)  # before the table, to which a writer appends first
        content = _read_bytes(root / "episodes.bin")
        self.table = np.frombuffer(content, EPISODE_RECORD, len(content) // EPISODE_RECORD.itemsize)
        self.labels, self.has_intact_labels = _read_labels(root, self.manifest)
        self.layouts = _read_layouts(root)
        if not self.layouts:
            raise StorageError(
                f"{root} has no readable schema.json, without which its bytes mean nothing. Copy that file from a "
                "buffer that was recorded in the same way, and try again: the checksums will tell if it is right."
            )
        candidates = [
            self.files_for(layout, capacity) for layout in self.layouts for capacity in self._capacities(layout)
        ]
        vouched = [files for files in candidates if self._head_vouches_for(files)]
        self.is_indexed = bool(vouched)
        self.files = (vouched or candidates)[0]
        self.has_two_equal_schemas = self.layouts[1:] == self.layouts[:1]

    @classmethod
    def indexed(cls, root: Path) -> "SourceFolder | None":
        """A folder of which only steps may be damaged, or None if it never had an episode."""
        if (head := _read_head(root)) and not head.episodes:
            return None
        if not (source := cls(root)).is_indexed:
            raise StorageError(f"{root} is damaged: its head or its list of episodes is. {durable.repair_advice(root)}")
        if not source.has_intact_labels:
            raise log.damage_error(root)
        return source

    @property
    def layout(self) -> Layout:
        return self.files.layout

    @property
    def metadata(self) -> dict[str, Any] | None:
        path = self.root / "metadata.json"
        metadata = _read_json(path) if path.exists() else {}
        return metadata if isinstance(metadata, dict) else None

    @functools.cached_property
    def origins(self) -> dict[int, EpisodeOrigin]:
        """Of the listed episodes that have one, by number."""
        has_origin = (self.table["sequence"] >= 0) & (self.table["sender"] != np.void(bytes(formats.ID_BYTES)))
        origins = self.table[has_origin][["sender", "sequence"]].tolist()
        return dict(zip(np.flatnonzero(has_origin).tolist(), origins, strict=True))

    @property
    def reader(self) -> EpisodeReader:
        return EpisodeReader(self.files, self.labels, self.table, self.head.start if self.head else 0)

    def files_for(self, layout: Layout, capacity: int) -> Files:
        return Files(self.root, capacity, layout.schema, layout.encoded)

    def slots(self, layout: Layout) -> int:
        """How many whole rows there are."""
        path = self.root / "rows.bin"
        return path.stat().st_size // layout.row.itemsize if path.exists() else 0

    def extents(self) -> list[Extent]:
        """The stored episodes as they were recorded, oldest first."""
        assert self.is_indexed and self.head
        table, oldest = self.table[: self.head.episodes], self.head.start
        numbers = np.flatnonzero(table["stop"] > oldest).tolist()
        return [Extent.of(number, table[number], oldest, self.files.rows.limit) for number in numbers]

    def runs(self, may_join: Callable[[int], bool]) -> list[range]:
        """The stored episodes, with neighbours together where the reader's `read_run` can take them."""
        assert self.is_indexed and self.head
        table = self.table[: self.head.episodes]
        stored = range(int(np.count_nonzero(table["stop"] <= self.head.start)), len(table))
        with_values = self.labels.episodes_with_values()
        is_alone = np.array([number in with_values or not may_join(number) for number in stored], bool)
        return neighbours(self.layout, table, stored, is_alone | bool(self.layout.large))

    def groups(self, extents: Sequence[Extent]) -> list[list[Extent]]:
        """These episodes, in order, with those together that one write can store. An origin needs one of its own."""
        if not self.is_indexed:
            return [[extent] for extent in extents]
        by_number = {extent.number: extent for extent in extents}
        may_join = by_number.keys() - self.origins.keys()
        runs = self.runs(lambda number: number in may_join)
        return [[by_number[number] for number in run] for run in runs if run[0] in by_number]

    def has_success(self, extents: Sequence[Extent]) -> bool:
        """Whether any step of these episodes was recorded as one."""
        slots = self.slots(self.layout)
        if not (slots and extents):
            return False
        rows = self.files_for(self.layout, self.files.rows.limit).rows  # whose map, and descriptor, go on return
        flagged = np.flatnonzero(rows.cover(slots)[:slots][self.layout.names[SUCCESS]])
        flagged = np.append(flagged, flagged + min(rows.limit, slots))  # an episode may go round the ring
        starts, lengths = np.array([(extent.slot, extent.length) for extent in extents]).T
        return bool((flagged.searchsorted(starts) < flagged.searchsorted(starts + lengths)).any())

    def has_evicted(self, extent: Extent) -> bool:
        """Whether a writer has begun to overwrite an episode since this was opened. Ask after reading it."""
        head = _read_head(self.root) if self.head else None
        return head is not None and head.start > extent.start

    def _capacities(self, layout: Layout) -> list[int]:
        """What the manifest says, and what it may have said: a ring that has come round is as long as its rows."""
        stated = [self.manifest["capacity"]] if self.manifest else []
        return [*stated, max(self.slots(layout), 1), UNLIMITED]

    def _head_vouches_for(self, files: Files) -> bool:
        if self.head is None:
            return False
        digest = files.first_digest.copy()
        digest.update(self.table[: self.head.episodes].view(np.uint8).data)
        return digest.intdigest() == self.head.digest or not self.head.episodes


def stored_data_spec(part: Path) -> DataSpec:
    """Of a buffer that may be damaged."""
    source = SourceFolder.indexed(part)
    return DataSpec.from_json((source and source.metadata) or {}, part / "metadata.json")


def _read_manifest(root: Path) -> dict[str, Any] | None:
    """One of a format that is too new is refused, since its files may mean something else."""
    manifest = _read_json(root / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != formats.FORMAT:
        return None
    if not (isinstance(manifest.get("version"), int) and isinstance(manifest.get("capacity"), int)):
        return None
    durable.check_version(manifest, formats.FORMAT, formats.VERSION, root / MANIFEST)
    check_needs(manifest, root)
    return manifest if 0 < manifest["capacity"] <= UNLIMITED else None


def _read_labels(root: Path, manifest: dict[str, Any] | None) -> tuple[LabelState, bool]:
    """What the checksums vouch for, and whether that is all."""
    is_laid_over = (root / LINK).exists() or bool(manifest and has_kept_log(str(manifest.get("id"))))
    if is_laid_over:
        with contextlib.suppress(StorageError):
            return BufferFolder(root).latest().labels, True
    has_head = (root / log.HEAD).exists()
    if manifest and not (manifest.get("needs") or has_head):
        return NO_LABELS, not is_laid_over
    ledger = Ledger(root)
    ledger.read(salvage=True)
    is_whole = log.committed_length(root) is not None or not (manifest or has_head or ledger.position)
    return LabelState(ledger), is_whole and not (ledger.damaged_lines or is_laid_over)


def _read_head(root: Path) -> Head | None:
    for _ in range(5):  # a read can overlap the writer's update
        if head := Head.unpack(_read_bytes(root / "head")[: formats.HEAD_BYTES]):
            return head
        time.sleep(0.002)
    return None


def _read_layouts(root: Path) -> list[Layout]:
    """Those that the schema and its copy describe."""
    layouts: list[Layout] = []
    for name in _SCHEMAS:
        with contextlib.suppress(KeyError, TypeError, ValueError, IndexError, SyntaxError, SchemaError):
            layout = Layout.from_json(_read_json(root / name))
            is_possible = all(field.dtype.kind in "biufc" for field in layout.schema.values())
            if is_possible and {*INDEX_COLUMNS, *FLAGS} <= set(layout.small):
                infer_schema({key: np.empty((0, *field.shape), field.dtype) for key, field in layout.schema.items()})
                layouts.append(layout)
    return layouts


def _read_json(path: Path) -> Any:
    try:
        return json.loads(_read_bytes(path))
    except (ValueError, RecursionError):
        return None


def _read_bytes(path: Path) -> bytes:
    with tolerating_loss(f"read {path}"):
        return path.read_bytes()
    return b""
