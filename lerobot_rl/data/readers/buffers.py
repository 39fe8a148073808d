"""Our own buffers, for exports, inspection, and imports with options."""

from collections.abc import Iterator
from pathlib import Path

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import ALIGNED, Recording
from lerobot_rl.spec.episode import key_name
from lerobot_rl.spec.metadata import split_metadata
from lerobot_rl.store.episode_store import EpisodeStore


class BufferRecordings:
    """The episodes that were stored when this was made. They can be gone through again."""

    def __init__(self, path: Path, options: ImportOptions, *, edited: bool = True) -> None:
        self._store = EpisodeStore(path)
        self._episodes = self._store.verified_episodes(options.wants, edited=edited)

    def __iter__(self) -> Iterator[Recording]:
        data_spec = self._store.salvaged_data_spec()
        for stored in self._episodes:
            first = stored.numbers[0]
            which = f"episode {first}" if len(stored.numbers) == 1 else f"episodes {first} to {stored.numbers[-1]}"
            columns, metadata = split_metadata(stored.columns)
            yield Recording(
                f"{self._store.root}, {which}",
                "lerobot_rl buffer",
                {key_name(key): column for key, column in columns.items()},
                whole=True,
                number=first,
                fps=data_spec.fps,
                keep_all=True,
                damaged_in=self._store.root if stored.is_damaged else None,
                is_dropped=stored.is_dropped,
                data_spec=data_spec,
                stops=stored.stops,
                metadata=metadata,
                tasks=stored.tasks,
                timing=ALIGNED,
                pictures=(),
            )
