"""A camera's frames at the size that training reads. They are kept raw: JPEG at this size would move features."""

from pathlib import Path

import numpy as np
from tensordict import TensorDict
from tqdm.auto import tqdm

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError
from lerobot_rl.media.resize import Box, CropResize, Size, check_fits, resize_frames
from lerobot_rl.spec.episode import Field, Key, key_name
from lerobot_rl.store.column import EncodedColumn
from lerobot_rl.store.derived.build import Build, size_on_disk
from lerobot_rl.store.derived.column import DerivedColumn, homes_of
from lerobot_rl.store.derived.inputs import Sources
from lerobot_rl.store.folder import BufferFolder, Snapshot


class ResizedColumn(DerivedColumn):
    """Shadows a camera with its frames cut to `box` and resized to `size`."""

    _takes_any_layout = True

    def __init__(self, folder: BufferFolder, key: Key, size: Size, box: Box | None) -> None:
        super().__init__(folder, key, f"resize {list(size)}, crop {box and list(box)}, v1", self._resize, per_step=True)
        self.field = Field((3, *size), np.dtype(np.uint8))
        self._size, self._box = size, box
        self._progress: tqdm | None = None

    def field_for(self, sources: Sources) -> Field:
        return self.field

    def bytes_to_add(self, snapshot: Snapshot, sources: Sources) -> int:
        with self._opened(sources):
            if self.build:
                return self.build.bytes_to_add(snapshot.head)
            return size_on_disk(self._folder, snapshot.head, self.key, self.field)

    def _fill(self, home: Path, snapshot: Snapshot, sources: Sources) -> None:
        # Even with no step to show, so that the large frames are never served in its place.
        self.build = self.build or Build.create(self._folder, home, self.key, self.field)
        missing = snapshot.table[max(self.build.episodes, snapshot.first_episode) :]
        frames = int((missing["stop"] - np.maximum(missing["start"], snapshot.head.start)).sum()) + len(missing)
        # Episodes that arrive later get a bar only if they take long, and never in a log, which they would fill.
        delay, hidden = (1, None) if self.build.episodes or not frames else (0, False)
        label = f"Resizing {self.key[-1]}"
        with tqdm(desc=label, total=frames, unit=" frames", delay=delay, leave=False, disable=hidden) as self._progress:
            super()._fill(home, snapshot, sources)

    def _resize(self, piece: TensorDict) -> np.ndarray:
        if self._progress is not None:
            self._progress.update(len(piece))
        return resize_frames(piece[self.key].numpy(), self._size, self._box)


class ResizedFrames:
    """The resized columns of a view, one for each camera that `crop_resize` changes or that is stored encoded."""

    def __init__(self, folder: BufferFolder, crop_resize: CropResize) -> None:
        self.columns: dict[Key, ResizedColumn] = {}
        self._folder = folder
        self._crop_resize = crop_resize

    def catch_up(self, snapshot: Snapshot, sources: Sources) -> Sources:
        """The cameras are looked up each time, since a buffer has none before its first episode."""
        planned = {column.key: column for column in self._plan(sources)}
        new = [key for key in planned if key not in self.columns or self.columns[key].producer != planned[key].producer]
        columns = {key: column if key in new else self.columns[key] for key, column in planned.items()}
        if new:
            needed = sum(column.bytes_to_add(snapshot, sources) for column in columns.values())
            place = homes_of(self._folder, new[0], columns[new[0]].producer)[-1]
            job = f"The resized frame cache of {self._folder.root.name}"
            durable.check_room(place, needed, job, "Free some space, or choose a smaller resize=.")
        self.columns = columns
        resized = {key: column.catch_up(snapshot, sources) for key, column in columns.items()}
        return {key: source for key, source in resized.items() if source}

    def _plan(self, sources: Sources) -> list[ResizedColumn]:
        cameras = {key: source.column.field for key, source in sources.items() if source.column.field.is_image}
        if not cameras:
            raise ConfigError(f"{self._folder.root} has no camera, so resize and crop do not apply. Leave them out.")
        columns = []
        for key, box in self._crop_resize.boxes(cameras).items():
            height, width = cameras[key].shape[1:]
            if box:
                check_fits(box, (height, width), f"'{key_name(key)}'")
            size = self._crop_resize.resize or (box[2:] if box else (height, width))
            if box or size != (height, width) or isinstance(sources[key].column, EncodedColumn):
                columns.append(ResizedColumn(self._folder, key, size, box))
        return columns
