"""A user's function that yields dicts of arrays, as a reader."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import Recording, flatten, shape_of
from lerobot_rl.errors import DatasetError, check_known
from lerobot_rl.spec.data_spec import DataSpec

Metadata = Mapping[str, Any] | Callable[[Path], Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class CustomReader:
    name: str
    episodes: Callable[[Path], Iterable[Mapping[str, Any]]]
    metadata: Metadata | None

    def __call__(self, path: Path, options: ImportOptions, report: Report) -> Iterator[Recording]:
        data_spec = None
        for number, episode in enumerate(self.episodes(path)):
            columns = flatten(episode)
            if number == 0 and self.metadata:
                data_spec = self._data_spec(path, columns)
            fps = data_spec.fps if data_spec else None
            yield Recording(f"{path}, episode {number}", self.name, columns, whole=True, fps=fps, data_spec=data_spec)

    def cache_key(self, path: Path) -> Any:
        """What an import with this reader depends on, beside the file."""
        return [self.name, self._declared(path)] if self.metadata else self.name

    def _declared(self, path: Path) -> dict[str, Any]:
        """As plain JSON."""
        metadata = (self.metadata(path) if callable(self.metadata) else self.metadata) or {}
        check_known(metadata, ("fps", "robot", "names", "units"), f"The reader '{self.name}' cannot declare")
        return _plain(metadata)

    def _data_spec(self, path: Path, columns: Mapping[str, Any]) -> DataSpec:
        source = f"The reader '{self.name}'"
        declared = self._declared(path)
        for part in ("names", "units"):
            by_key = declared.get(part) or {}
            if not isinstance(by_key, dict):
                raise DatasetError(f"{source} must give its {part} as a dict by key, one of {', '.join(columns)}.")
            check_known(by_key, columns, f"{source} gives {part}, but {path.name} has no key")
            for key, entries in by_key.items():
                width = int(np.prod(shape_of(columns[key])[1:]))
                if isinstance(entries, str) and (part == "units" or width == 1):
                    by_key[key] = [entries] * width
                elif not isinstance(entries, list) or len(entries) != width:
                    raise DatasetError(f"{source} gives the {part} {entries!r:.100}, but '{key}' has {width} values.")
        return DataSpec.from_json(declared, source)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return np.asarray(value).tolist()
