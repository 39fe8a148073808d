"""The derived columns that a buffer or a view serves, in the order in which they see each other."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lerobot_rl.media.resize import CropResize
from lerobot_rl.spec.episode import Key, Schema
from lerobot_rl.store.column import Column
from lerobot_rl.store.derived.build import RECORDED
from lerobot_rl.store.derived.column import Derivation, DerivedColumn, delete, refuse_nesting
from lerobot_rl.store.derived.inputs import InputColumn, Sources
from lerobot_rl.store.derived.resized_frames import ResizedFrames
from lerobot_rl.store.folder import BufferFolder, Snapshot

_last_change: dict[str, object] = {}
"""By a buffer's id. Replaced whenever this process derives or deletes a column, so that all its views look again."""


class Layer(NamedTuple):
    """What one buffer or view adds, in a form that can be pickled."""

    crop_resize: CropResize | None
    columns: list[Derivation]


class _Resolved(NamedTuple):
    snapshot: Snapshot
    change: object
    plain: Sources  # the record, with small copies in place of their cameras
    served: Sources
    columns: dict[Key, Column]
    builds: dict[Key, str]


class ServedColumns(Mapping[Key, DerivedColumn]):
    """Those of the `parent`, then the resized frame cache that `crop_resize` asks for, then its own.

    A column is computed from what comes before it, but never from another column of its own key. Callers hold the
    folder's lock.
    """

    def __init__(
        self, folder: BufferFolder, parent: "ServedColumns | None" = None, crop_resize: CropResize | None = None
    ) -> None:
        self._folder = folder
        self._parent = parent
        self._crop_resize = crop_resize
        self._small = ResizedFrames(folder, crop_resize) if crop_resize else None
        self._own: dict[Key, DerivedColumn] = {}
        self._resolved: _Resolved | None = None

    @classmethod
    def of_layers(cls, folder: BufferFolder, layers: list[Layer]) -> "ServedColumns | None":
        served = None
        for crop_resize, columns in layers:
            served = cls(folder, served, crop_resize)
            served._own = {arguments[0]: DerivedColumn(folder, *arguments) for arguments in columns}
        return served

    def layers(self) -> list[Layer]:
        inherited = [] if self._parent is None else self._parent.layers()
        return [*inherited, Layer(self._crop_resize, [column.arguments for column in self._own.values()])]

    def __bool__(self) -> bool:
        return bool(self._own or self._small or self._parent)

    def __getitem__(self, key: Key) -> DerivedColumn:
        return self._by_key()[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._by_key())

    def __len__(self) -> int:
        return len(self._by_key())

    def columns(self) -> dict[Key, Column]:
        """The labelled columns, with derived ones added or in their place, as of the folder's snapshot."""
        return self._resolve().columns if self else self._folder.snapshot.labelled

    def builds(self) -> dict[Key, str]:
        """Differs whenever values that were served before may have changed."""
        return self._resolve().builds if self else {}

    def schema(self) -> Schema:
        """The recorded fields, with the cameras at the size at which they are served. This takes the lock itself."""
        schema = dict(self._folder.schema) if self._parent is None else self._parent.schema()
        if self._small and schema:
            with self._folder.lock:
                self._folder.refresh()
                plain = self._resolve().plain
            schema |= {key: plain[key].column.field for key in self._small.columns if key in schema}
        return schema

    def crop_resizes(self) -> list[CropResize]:
        """How the served frames were made from the recorded ones, in order."""
        inherited = [] if self._parent is None else self._parent.crop_resizes()
        return [*inherited, self._crop_resize] if self._crop_resize else inherited

    def add(self, column: DerivedColumn) -> None:
        """Catch up and serve a column, after all those that are not computed from its key; or change nothing."""
        refuse_nesting(self._folder)
        before, later = self._own, self._dependants(column.key)
        earlier = {key: other for key, other in before.items() if key != column.key and key not in later}
        try:
            self._replace(earlier | {column.key: column} | later)
            self._resolve()
        except BaseException:
            self._replace(before)
            raise

    def delete(self, key: Key, producer: str) -> None:
        """From the disk, and from this buffer or view and those that it is a view of."""
        delete(self._folder, key, producer)
        served: ServedColumns | None = self
        while served is not None:
            kept = {name: c for name, c in served._own.items() if (name, c.producer) != (key, producer)}
            served._replace(kept)
            served = served._parent

    def _replace(self, own: dict[Key, DerivedColumn]) -> None:
        self._own, _last_change[self._folder.id] = own, object()

    def _dependants(self, key: Key) -> dict[Key, DerivedColumn]:
        """The columns that are computed from a derived `key`, directly or not, or may turn out to be."""
        found: dict[Key, DerivedColumn] = {}
        is_after = False
        for name, column in self._own.items():
            if name == key:
                is_after = True
            elif column.followed & {key, *found} or (is_after and not column.build):
                found[name] = column
        return found

    def _by_key(self) -> dict[Key, DerivedColumn]:
        inherited = {} if self._parent is None else self._parent._by_key()
        return {**inherited, **(self._small.columns if self._small else {}), **self._own}

    def _resolve(self, snapshot: Snapshot | None = None) -> _Resolved:
        snapshot, change, known = snapshot or self._folder.snapshot, _last_change.get(self._folder.id), self._resolved
        if known and known.snapshot is snapshot and known.change is change:
            return known
        if self._parent is None:
            plain = served = {key: InputColumn(column) for key, column in snapshot.labelled.items()}
        else:
            inherited = self._parent._resolve(snapshot)
            plain, served = inherited.plain, inherited.served
        if self._small and snapshot.files:
            small = self._small.catch_up(snapshot, served)
            plain, served = plain | small, served | small
        for key, column in self._own.items() if snapshot.files else ():
            seen = {name: source for name, source in served.items() if name != key}
            if source := column.catch_up(snapshot, seen | {key: plain[key]} if key in plain else seen):
                served = served | {key: source}
        columns = {key: source.column for key, source in served.items()}
        builds = {key: source.build for key, source in served.items() if source.build != RECORDED}
        self._resolved = _Resolved(snapshot, change, plain, served, columns, builds)
        return self._resolved
