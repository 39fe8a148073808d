"""Which of LeRobot's columns an export has, and how each is made of an episode's own."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from lerobot_rl.data.exporters.lerobot_cameras import Camera, camera_for, is_camera
from lerobot_rl.data.exporters.lerobot_layout import COUNTERS, NUMBERS, Layout
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.rules.described import lerobot_key
from lerobot_rl.data.rules.keys import camera_name, role_of
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import (
    ACTION,
    DONE,
    FLAGS,
    INTERVENTION,
    REWARD,
    SUCCESS,
    TERMINATED,
    TRUNCATED,
    Columns,
    Field,
    Key,
    is_observation,
    key_name,
)
from lerobot_rl.spec.names import natural_order
from lerobot_rl.spec.observations import spell

Rows = dict[str, np.ndarray]
"""Under LeRobot's names."""

_BY_ROLE = {
    "reward": REWARD,
    "done": DONE,
    "terminal": TERMINATED,
    "terminated": TERMINATED,
    "truncated": TRUNCATED,
    "success": SUCCESS,
    "intervention": INTERVENTION,
}
_NO_OPTIONS = ImportOptions()


class Features:
    """Chosen by the first episode, since the importer gives all the same fields.

    Episodes from a LeRobotDataset get its columns, with their names, dtypes and shapes. They get our flags beside
    those only if they have gained rewards, which its columns could not hold anyway.
    """

    def __init__(self, first: Columns, data_spec: DataSpec, layout: Layout | None, video: bool | None) -> None:
        self._source = layout.features if layout else {}
        self._has_its_rate = bool(layout and layout.fps == data_spec.fps)
        self._data_spec = data_spec
        self._video = video
        self._makers: dict[str, Callable[[Columns], np.ndarray]] = {}
        self.names: dict[Key, str] = {}
        self.cameras: dict[str, Camera] = {}
        self.left_out: list[Key] = []

        has_gained_rewards = REWARD in first and not self._in_source(REWARD)
        is_binding = bool(layout and layout.is_binding)
        for key, column in first.items():
            if key == ACTION and self._split_action(Field.of(column)):
                continue
            names = self._in_source(key, Field.of(column))
            if not names and layout and key in FLAGS and (is_binding or not has_gained_rewards):
                continue
            if not names and is_binding:
                self.left_out.append(key)
                continue
            for name in names or [self._usual_name(key, Field.of(column))]:
                self._add(name, key, column)

    def rows_of(self, steps: Columns, counters: Rows) -> Rows:
        rows = {name: make(steps) for name, make in self._makers.items()} | counters
        return {name: column if name in self.cameras else self._cast(name, column) for name, column in rows.items()}

    def described(self, fields: dict[str, Field], data_spec: DataSpec, codecs: dict[str, str]) -> dict[str, Any]:
        """The `features` of meta/info.json, for columns with these fields."""
        dimensions = {name: data_spec.names.get(key_name(key)) for key, name in self.names.items()}
        features = {}
        for name, field in fields.items():
            if name in self.cameras:
                features[name] = self.cameras[name].feature(plain_rate(data_spec), codecs.get(name, ""))
                continue
            features[name] = {"dtype": field.dtype.name, "shape": list(field.shape), "names": dimensions.get(name)}
            if self._fits(name, field.shape):
                features[name] = dict(self._source[name])
            if "fps" in features[name]:
                features[name]["fps"] = plain_rate(data_spec)
        return features

    def unread(self) -> list[str]:
        """The source's columns that nothing fills, but for the observations and rewards that options left out."""
        names = [name for name in self._source if name not in self._makers and name not in COUNTERS]
        return [name for name in names if role_of(name, _NO_OPTIONS)[0].startswith(("other", "action"))]

    def _add(self, name: str, key: Key, column: np.ndarray) -> None:
        self.names.setdefault(key, name)
        self._makers[name] = operator.itemgetter(key)
        source = self._source.get(name)
        if is_camera(key, Field.of(column), source):
            self.cameras[name] = camera_for(name, column, source, self._video, has_its_rate=self._has_its_rate)

    def _usual_name(self, key: Key, field: Field) -> str:
        if key == ("timestamp",):  # LeRobot finds frames by its own, which must be the nominal time
            return "recorded_timestamp"
        if key_name(key) in self._data_spec.features:
            return self._data_spec.features[key_name(key)]
        if is_observation(key) and is_camera(key, field, None):
            return f"observation.images.{key[-1]}"
        return lerobot_key(key, field)

    def _in_source(self, key: Key, field: Field | None = None) -> list[str]:
        """The source's names for one of our keys."""
        names = [name for name in self._source if name not in COUNTERS and name not in self._makers]
        if key in _BY_ROLE.values():
            roles = {name: role_of(name, _NO_OPTIONS)[0].rpartition(" ")[2] for name in names}
            return [name for name, role in roles.items() if _BY_ROLE.get(role) == key]
        if field and self._usual_name(key, field) in names:
            return [self._usual_name(key, field)]
        if key == ACTION:
            return [name for name in names if role_of(name, _NO_OPTIONS) == ("action", ())][:1]
        if is_observation(key):
            return [name for name in names if key[-1] in (camera_name(name), "_".join(spell(name)[1:]))][:1]
        return [name for name in names if spell(name) == key][:1]

    def _split_action(self, field: Field) -> bool:
        """Into the parts that the import joined, if it did."""
        roles = {name: role_of(name, _NO_OPTIONS) for name in self._source}
        paths = {name: path for name, (role, path) in roles.items() if role == "action"}
        widths = {name: math.prod(self._source[name].get("shape") or [0]) for name in paths}
        if len(paths) < 2 or () in paths.values() or (sum(widths.values()),) != field.shape:
            return False
        start = 0
        for name in sorted(paths, key=lambda name: list(map(natural_order, paths[name]))):
            self._makers[name] = functools.partial(_part_of_action, slice(start, start + widths[name]))
            start += widths[name]
        return True

    def _fits(self, name: str, shape: tuple[int, ...]) -> bool:
        feature = self._source.get(name, {})
        theirs = feature.get("shape")
        return feature.get("dtype") in NUMBERS and isinstance(theirs, list) and math.prod(theirs) == math.prod(shape)

    def _cast(self, name: str, column: np.ndarray) -> np.ndarray:
        if name in self._source and self._fits(name, column.shape[1:]):
            feature = self._source[name]
            return column.reshape(len(column), *feature["shape"] or [1]).astype(feature["dtype"], copy=False)
        return column[:, None] if column.ndim == 1 else column


def plain_rate(data_spec: DataSpec) -> float:
    assert data_spec.fps
    return int(data_spec.fps) if data_spec.fps == int(data_spec.fps) else data_spec.fps


def _part_of_action(part: slice, steps: Columns) -> np.ndarray:
    return steps[ACTION][:, part]
