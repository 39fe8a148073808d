"""What a user can say about an import, and what the import says back."""

import bisect
import collections
import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from lerobot_rl.data.recording import flatten
from lerobot_rl.errors import ConfigError, check_known, spelled
from lerobot_rl.robots.units import check_units


@dataclasses.dataclass(frozen=True)
class ImportOptions:
    """`load_dataset` describes each. They are part of the cache's key."""

    keys: Annotated[Mapping[str, str | None] | None, "rename or drop the file's keys: keys.u=action"] = None
    cameras: Annotated[Sequence[str] | None, "keep only these: cameras=[front,wrist]"] = None
    episodes: Annotated[Sequence[int] | None, "keep only these: episodes=[0,1]"] = None
    drop: Annotated[Sequence[int] | None, "leave these out: drop=[3]"] = None
    partial: Annotated[bool, "load the episodes that a partial LeRobotDataset has"] = False
    crop: Annotated[Sequence[int] | Mapping[str, Sequence[int]] | None, "[top,left,height,width], or per camera"] = None
    resize: Annotated[Sequence[int] | None, "[height,width], after the crop"] = None
    image_max: Annotated[float | None, "1 or 255: numbers of a picture's shape are one, on this scale"] = None
    ends: Annotated[str | None, "terminated or truncated, for ends that the file does not explain"] = None
    final_reward: Annotated[float | None, "for the last step of each episode, if there are no rewards"] = None
    success: Annotated[bool, "every episode is a success: its last step is marked, rewarded and terminal"] = False
    autoreset: Annotated[bool | None, "whether the row after each end is only the env's reset"] = None
    episode_length: Annotated[int | None, "the rows in each episode, if they are joined with no end flag"] = None
    action_from: Annotated[Sequence[str] | None, "with no action, take these keys' next values: [state]"] = None
    chunks: Annotated[bool | None, "whether several vectors at a step are a chunk of actions, or one action"] = None
    bgr: Annotated[bool | None, "whether the frames are stored with red and blue swapped"] = None
    late: Annotated[Sequence[str] | None, "stored a row after their observation: [action,reward], or []"] = None
    early: Annotated[Sequence[str] | None, "stored a row before their observation: [action,reward]"] = None
    split: Annotated[str | None, "which split of an RLDS dataset: split=val"] = None
    units: Annotated[str | None, "degrees or percent, for an arm's joints where the data does not show which"] = None
    fps: Annotated[float | None, "resample to this lower rate; or the data's rate, if it has none"] = None
    relative: Annotated[Sequence[int] | None, "for fps=, the action's dimensions that add up: [0,1,2] or []"] = None

    @classmethod
    def of(cls, **options: Any) -> "ImportOptions":
        """Check the options and bring them to one spelling."""
        check_known(options, IMPORT_OPTIONS)
        given = {name: value for name, value in options.items() if value is not None}
        checked = cls(**{name: _CHECKS[name](name, value) for name, value in given.items()})
        if set(checked.late or ()) & set(checked.early or ()):
            raise ConfigError("A column cannot be both late and early.")
        return checked

    def wants(self, episode: int) -> bool:
        return (self.episodes is None or _holds(self.episodes, episode)) and not _holds(self.drop or (), episode)


IMPORT_OPTIONS = {field.name for field in dataclasses.fields(ImportOptions)}


class Report:
    """The layouts that an import found, and how often it took each decision."""

    def __init__(self) -> None:
        self.layouts: dict[str, None] = {}
        self.ignored: dict[str, None] = {}
        self.other_files: list[str] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self.unread: set[int] = set()  # episodes that a reader skipped by itself
        self.expected_steps: int | None = None  # about as many as will come, where a reader's metadata says
        self.facts: dict[str, Any] = {}  # stored in the buffer's metadata

    def count(self, decision: str, times: int = 1) -> None:
        if times:
            self.counts[decision] += int(times)

    def lines(self) -> list[str]:
        lines = [f"layout: {', '.join(self.layouts)}", *(f"{what}: {count:,}" for what, count in self.counts.items())]
        if self.ignored:
            lines.append(f"keys left out: {_first_of(_by_parent(self.ignored), 200)}")
        if self.other_files:
            lines.append(f"files left out, since they hold no steps: {_first_of(self.other_files, 200)}")
        return lines


def _by_parent(keys: Iterable[str]) -> list[str]:
    """With the many keys under one parent, such as the fields of a space, as one entry."""
    families: dict[str, list[str]] = {}
    for key in keys:
        parts = key.split(".")
        families.setdefault(".".join(parts[: 2 if parts[0] == "attrs" else 1]), []).append(key)
    return [key for parent, family in families.items() for key in (family if len(family) < 8 else [f"{parent}.*"])]


def _first_of(items: list[str], most: int) -> str:
    return ", ".join(items if len(items) <= most else [*items[:most], "…"])


def _holds(ascending: Sequence[int], value: int) -> bool:
    return bisect.bisect_left(ascending, value) < bisect.bisect_right(ascending, value)


def _whole_numbers(name: str, value: Any, form: str = "", length: int | None = None, least: int = 0) -> list[int]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(v, numbers.Integral) and int(v) >= least for v in values) or length not in (
        None,
        len(values),
    ):
        raise ConfigError(f"{name} must be {form or 'a list of episode numbers'}, not {value!r}.")
    return [int(v) for v in values]


def _crop(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {camera: _crop(name, box) for camera, box in flatten(value).items()}
    return _whole_numbers(name, value, "[top, left, height, width]", 4)


def _resize(name: str, value: Any) -> list[int]:
    size = _whole_numbers(name, [value] * 2 if isinstance(value, int) else value, "[height, width]", 2, least=1)
    if max(size) > 8192:
        raise ConfigError(f"resize is limited to 8192 pixels a side, not {value!r}.")
    return size


def _keys(name: str, value: Any) -> dict[str, str | None]:
    def dotted(key: Any) -> str:
        return ".".join(key) if isinstance(key, tuple) else str(key)

    if not isinstance(value, Mapping):
        raise ConfigError(f"keys must map the file's names to ours, as in {{'u': 'action'}}, not {value!r}.")
    keys = {dotted(source): None if target is None else dotted(target) for source, target in value.items()}
    parts = [source for source, target in keys.items() if target and spelled(target) in ("action", "actions")]
    return keys | {source: f"action.{place}" for place, source in enumerate(parts) if len(parts) > 1}


def _one_of(*choices: Any) -> Any:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise ConfigError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
        return value

    return check


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be a name, not {value!r}.")
    return value


def _shifted(name: str, value: Any) -> list[str]:
    columns = {str(column).removesuffix("s") for column in _listed(value)}
    if not columns <= {"action", "reward"}:
        raise ConfigError(f"{name} must be [action], [reward], [action,reward] or [], not {value!r}.")
    return sorted(columns)


def _finite(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ConfigError(f"{name} must be a number, not {value!r}.")
    return float(value)


def _rate(name: str, value: Any) -> float:
    if not 0 < _finite(name, value) <= 1000:
        raise ConfigError(f"fps must be above 0 and at most 1000, not {value!r}.")
    return float(value)


_CHECKS: dict[str, Any] = {
    "keys": _keys,
    "cameras": lambda name, value: sorted(map(str, _listed(value))),
    "episodes": lambda name, value: sorted(set(_whole_numbers(name, value))),
    "drop": lambda name, value: sorted(set(_whole_numbers(name, value))),
    "partial": _one_of(True, False),
    "crop": _crop,
    "resize": _resize,
    "image_max": _one_of(1, 255),
    "ends": _one_of("terminated", "truncated"),
    "final_reward": _finite,
    "success": _one_of(True, False),
    "autoreset": _one_of(True, False),
    "episode_length": lambda name, value: _whole_numbers(name, [value], "a number of rows", least=1)[0],
    "action_from": lambda name, value: [_text(name, key) for key in _listed(value)],
    "chunks": _one_of(True, False),
    "bgr": _one_of(True, False),
    "late": _shifted,
    "early": _shifted,
    "split": _text,
    "units": lambda name, value: check_units(value),
    "fps": _rate,
    "relative": lambda name, value: sorted(set(_whole_numbers(name, value, "a list of the action's dimensions"))),
}
