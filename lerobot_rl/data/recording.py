"""What readers yield: rows in time order under the file's own keys, read only when they are needed."""

import contextlib
import dataclasses
import functools
import io
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import PIL.Image

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.errors import DatasetError, VideoError
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import Field
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata
from lerobot_rl.spec.observations import standard_field

LFS_POINTER = b"version https://git-lfs"


class Array(Protocol):
    """A NumPy array, or anything else that gives one (or `EncodedFrames`) for a slice of rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Timing:
    """How many rows after a step's observation a format stores its action, and its reward: 1, 0 or -1."""

    action: int = 0
    reward: int = 0  # and its success
    final_row: bool = False  # an episode's last row holds only the final observation, even if nothing is late
    reward_filler_first: bool = False  # of one more reward than actions, the spare one is the first, not the last
    origin: str = ""  # for the report

    @property
    def rows_before(self) -> int:
        """Of an episode's rows, how many come before its first step."""
        return int(min(self.action, self.reward) < 0)

    @property
    def rows_after(self) -> int:
        """And how many come after its last step."""
        return int(self.final_row or max(self.action, self.reward) > 0)


ALIGNED = Timing()
"""A row holds an observation, the action that was taken from it, and the reward for that."""


@dataclasses.dataclass
class Recording:
    source: str  # for messages, as in "demos.pkl, trajectory 3"
    layout: str
    columns: dict[str, Any]  # by dotted key: an `Array`, or a list with an entry (or None) for each step
    whole: bool = False  # it is one episode, rather than a stretch of a longer log
    number: int | None = None  # of that episode or the first of several, if the source numbers them
    fps: float | None = None
    per_step: bool = False  # it was a list of step dicts, in which SERL's habits apply
    keep_all: bool = False  # it is one of our own episodes, whose further tensors are kept
    numbered: bool = False  # the source lists it as an episode, so a flag inside it ends nothing
    unread: tuple[str, ...] = ()  # keys that it lists but has no column for, such as unwanted videos
    damaged_in: Path | None = None  # the buffer in which it fails its checksums; it then only holds its place
    is_dropped: bool = False  # by an edit of its buffer; it too only holds its place
    data_spec: DataSpec | None = None  # under the file's own keys; one object for all the recordings of a source
    stops: np.ndarray | None = None  # if it is several whole episodes that were joined, the row at which each stops
    own_env: bool = False  # it is one of several envs that ran side by side, so it continues no other recording
    keeps_last_row: bool = False  # a last row that cannot be a step is kept among the episode's values
    beside: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what the file holds around it, by dotted key
    decisions: Mapping[str, int] = dataclasses.field(default_factory=dict)  # the reader's, with counts for the report
    metadata: EpisodeMetadata = NO_METADATA  # of one of our own episodes
    tasks: np.ndarray | None = None  # of several of our own that were joined
    file_is_numbered: bool = False  # its file is named as one episode, such as "episode_3.npz"
    timing: Timing | None = None  # as its format declares; otherwise its keys and values must show it
    pictures: Collection[str] | None = None  # the keys that are, if its format declares each key's dtype
    keys: Mapping[str, str | None] | None = None  # what is left of `keys=`, if the reader has joined columns by it
    files: Collection[str] = ()  # that it reads outside its own path, for the cache to watch
    part: int = 0  # its place among the files of the import
    own_number: int | None = None  # the `number` that its reader gave it, which a merge replaces

    def names(self) -> list[str]:
        return [*self.unread, *self.columns, *self.beside]


@dataclasses.dataclass
class FileColumn:
    """One of the file's columns."""

    name: str
    values: Array
    is_camera: bool = False  # it is an observation that is shown to be a colour picture
    must_be_exact: bool = False  # only its values show that, so none may be rounded

    @classmethod
    def of(cls, name: str, values: Any) -> "FileColumn":
        values = StepList(name, values) if isinstance(values, list) else values
        if not getattr(values, "shape", ()) or values.dtype.kind not in "biuf":
            raise DatasetError(
                f"'{name}' is not an array of numbers with a row for each step. keys={{'{name}': None}} leaves it out."
            )
        if 0 in values.shape[1:]:
            raise DatasetError(f"'{name}' has shape {list(values.shape)}, which holds no value.")
        return cls(name, values)

    @property
    def is_encoded(self) -> bool:
        return isinstance(self.values, EncodedFrames | DeferredFrames)

    def encoded(self, rows: np.ndarray) -> EncodedFrames:
        """Rows of a column that `is_encoded`, still so."""
        return self.values[:][rows]

    def standard_field(self, key: str) -> Field:
        """As the observation `key`, before any crop or resize."""
        return standard_field(key, Field(self.values.shape[1:], self.values.dtype), is_picture=self.is_camera)

    def check_count(self, expected: int, reference: "FileColumn") -> None:
        if (rows := self.values.shape[0]) != expected:
            raise DatasetError(f"'{self.name}' has {rows} rows but '{reference.name}' has {reference.values.shape[0]}.")


class SideBySide:
    """Columns with equally many rows, joined into a vector for each."""

    def __init__(self, parts: list[Array]) -> None:
        self._parts = [(part, math.prod(part.shape[1:])) for part in parts]
        self.shape: tuple[int, ...] = (parts[0].shape[0], sum(width for _, width in self._parts))
        self.dtype = np.result_type(*(part.dtype for part in parts))

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.hstack([np.asarray(values[rows]).reshape(-1, width) for values, width in self._parts])


class OneOfEach:
    """Of the several values that each row holds, such as a stack of frames, the one at this place."""

    def __init__(self, stacks: Array, place: int) -> None:
        self._stacks = stacks
        self._place = place
        self.shape: tuple[int, ...] = (stacks.shape[0], *stacks.shape[2:])
        self.dtype = stacks.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.asarray(self._stacks[rows])[:, self._place]


class DeferredFrames:
    """Encoded frames that are fetched when a row is first asked for, and so never for an episode that is left out."""

    dtype = np.dtype(np.uint8)

    def __init__(self, length: int, size: tuple[int, int], fetch: Callable[[], EncodedFrames]) -> None:
        self.shape: tuple[int, ...] = (length, 3, *size)
        self._fetch = functools.cache(fetch)

    def __getitem__(self, rows: slice) -> Any:
        return self._fetch()[rows]


@contextlib.contextmanager
def naming(source: str) -> Iterator[None]:
    """Put a file's name before whatever is found wrong with it."""
    try:
        yield
    except (DatasetError, VideoError) as error:
        raise type(error)(f"{source}: {error}") from error.__cause__
    except MemoryError as error:
        raise DatasetError(f"{source}: it does not fit in memory. Images can be shrunk with resize=.") from error
    except OSError as error:
        raise DatasetError(f"{source}: it cannot be read ({error.strerror or error}).") from error


class NoStepsError(DatasetError):
    """A sound file holds something else, such as statistics or weights."""


def check_is_data(path: Path) -> bytes:
    """Refuse what failed downloads leave behind, and return the file's first bytes."""
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise DatasetError("the file is empty.")
    if start.startswith(LFS_POINTER):
        raise DatasetError("it is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise DatasetError("it is a web page, not the data. Download it again.")
    return start


def flatten(value: Any, prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Nested dicts as dotted keys. A list of dicts becomes a list per key, with None where a step lacks the key."""
    check_nesting(depth)
    value = plain(value)
    if prefix in ("info", "infos") and isinstance(value, list) and value and all(map(_is_of_one_env, value)):
        value = [step[0] for step in value]
    if isinstance(value, list) and any(is_mapping(item) for item in value[:1] + value[-1:]):
        steps: list[Any] = [step if is_mapping(step) else {} for step in value]
        names = dict.fromkeys(name for step in steps for name in step.keys())  # noqa: SIM118 (TensorDicts too)
        if len(names) > 1000:
            raise DatasetError(f"its steps have {len(names):,} different keys, over the limit of 1,000.")
        value = {name: [step.get(name, None) for step in steps] for name in names}
    if not is_mapping(value):
        return {prefix: value}
    columns: dict[str, Any] = {}
    for name, item in value.items():
        name = decoded(name, "a key") if isinstance(name, bytes) else name
        columns |= flatten(item, f"{prefix}.{name}" if prefix else str(name), depth + 1)
    return columns


def _is_of_one_env(info: Any) -> bool:
    """A vector env gives a list of dicts, even if it has only one env."""
    return isinstance(info, list | tuple) and len(info) == 1 and is_mapping(info[0])


def plain(value: Any) -> Any:
    """Tuples and object arrays as lists, tensors as arrays, and an array of records as a dict of arrays."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    elif hasattr(value, "detach") and not is_mapping(value):
        value = value.numpy(force=True)
    return list(value) if isinstance(value, tuple) else value


def filled(column: Any) -> Any:
    """A list that begins or ends with None, as dm_env's rewards do, has NaN for each None: a filler or a fault."""
    if not isinstance(column, list) or not column or (column[0] is not None and column[-1] is not None):
        return column
    sample = next((step for step in column if step is not None), None)
    if not isinstance(sample, float | np.floating | np.ndarray) or np.asarray(sample).dtype.kind != "f":
        return column
    filler = np.full_like(sample, np.nan)
    return [filler if step is None else step for step in column]


def decoded(text: bytes, what: str) -> str:
    """Strictly, since two sentences with their odd bytes replaced may become one."""
    try:
        return text.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DatasetError(f"{what} is not UTF-8 text ({text[:40]!r}). Save it as UTF-8, or leave it out.") from error


def text_or_bytes(text: bytes) -> str | bytes:
    """For what may never be used. If it is, bytes that are not UTF-8 are refused then."""
    try:
        return text.decode("utf-8-sig")
    except UnicodeDecodeError:
        return bytes(text)


def is_mapping(value: Any) -> bool:
    return type(value) is dict or isinstance(value, Mapping)


def is_text(column: Any) -> bool:
    first = column[0] if isinstance(column, list) and column else column
    if isinstance(first, bytes):  # which may be an encoded image
        return not first.startswith((b"\xff\xd8", b"\x89PNG", b"II*\0", b"MM\0*"))
    return isinstance(first, str) or getattr(getattr(first, "dtype", None), "kind", "") in ("S", "U", "O")


def shape_of(value: Any) -> tuple[int, ...]:
    """Judged by first elements, so that ragged lists have one too."""
    if isinstance(value, list | tuple):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


class StepList:
    """A sequence with one value (or encoded image) per step, as an `Array`. Its first step sets the shape."""

    def __init__(self, name: str, steps: Any) -> None:
        self._name = name
        self._steps = steps
        first = self._step(0) if len(steps) else np.empty(())
        self.shape: tuple[int, ...] = (len(steps), *first.shape)
        self.dtype = first.dtype
        if first.ndim < 2 and first.dtype.kind != "f":  # a list of numbers may well begin with 0 and go on with 0.5
            self.dtype = np.result_type(*{self._step(step).dtype for step in range(len(steps))})

    def __getitem__(self, rows: slice) -> np.ndarray:
        steps = range(len(self._steps))[rows]
        values = [self._step(step) for step in steps]
        for step, value in zip(steps, values, strict=True):
            if value.shape != self.shape[1:] and value.squeeze().shape != tuple(n for n in self.shape[1:] if n != 1):
                raise DatasetError(
                    f"'{self._name}' has shape {list(value.shape)} at step {step} but {list(self.shape[1:])} at step 0."
                )
        return np.array([value.reshape(self.shape[1:]) for value in values]).reshape(len(steps), *self.shape[1:])

    def _step(self, step: int) -> np.ndarray:
        value = self._steps[step]
        if value is None:
            raise DatasetError(f"'{self._name}' is missing at step {step}.")
        try:
            array = _decode_image(value) if isinstance(value, bytes) else np.asarray(plain(value))
        except (ValueError, OSError, OverflowError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise DatasetError(f"'{self._name}' is ragged or unreadable at step {step}.") from error
        if array.dtype.kind not in "biuf":
            raise DatasetError(f"'{self._name}' is not numeric at step {step}.")
        return array


def _decode_image(data: bytes) -> np.ndarray:
    if data.startswith(b"\x89PNG"):  # decoding skips the checksums of the pixels
        PIL.Image.open(io.BytesIO(data), formats=["PNG"]).verify()
    with PIL.Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "TIFF"]) as image:
        return np.asarray(image.convert("RGB") if image.mode in ("RGBA", "P") else image)
