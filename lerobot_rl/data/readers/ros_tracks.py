"""A topic's messages as a column with a row for each step. Only the messages that some step takes are kept."""

import array
import dataclasses
import fractions
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.data import scratch
from lerobot_rl.data.readers import picture_columns, ros_messages
from lerobot_rl.errors import DatasetError

Deserialize = Callable[[bytes], Any]


class Clock:
    """Step `k` is `k / fps` after `start`, in whole nanoseconds, so that a message on a step's time is never missed."""

    def __init__(self, fps: float) -> None:
        self.fps = fps
        period = 10**9 / fractions.Fraction(fps).limit_denominator(10**6)
        self._nanoseconds = period.numerator
        self._steps = period.denominator
        self.start: int | None = None

    def step_after(self, time: int) -> int:
        """The first step at or after a time. Until the clock starts, that is step 0."""
        if self.start is None or time <= self.start:
            return 0
        return (time - self.start - 1) * self._steps // self._nanoseconds + 1

    def steps_until(self, time: int) -> int:
        """How many are at or before a time."""
        return 0 if self.start is None else -(-(time - self.start + 1) * self._steps // self._nanoseconds)


@dataclasses.dataclass
class Samples:
    """The messages that were kept of a topic, or of some of its joints."""

    steps: array.array = dataclasses.field(default_factory=lambda: array.array("q"))  # the first that may take each
    times: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    values: array.array = dataclasses.field(default_factory=lambda: array.array("d"))  # one row after another
    latest: Any = None  # the last message, which a later one for the same step replaces

    def taken(self, steps: np.ndarray) -> np.ndarray:
        """Which message each step takes, or -1."""
        return np.searchsorted(self.steps, steps, "right") - 1


class Column(NamedTuple):
    values: Any
    times: np.ndarray  # of the message that each step took; of the oldest, if it took several
    names: list[str] | None = None


class Track:
    """Takes a topic's messages in order of time. Subclasses say what is kept of one, and what column that makes."""

    def __init__(self, name: str, path: tuple[str, ...], deserialize: Deserialize) -> None:
        self.name = name
        self._path = path
        self._deserialize = deserialize
        self._samples = Samples()

    @property
    def first_step(self) -> int:
        """The first that has all its values."""
        return self._samples.steps[0]

    def take(self, step: int, time: int, data: bytes) -> None:
        self._offer(self._samples, step, time, data)

    def finish(self) -> None:
        self._keep(self._samples)

    def column(self, steps: np.ndarray) -> Column:
        raise NotImplementedError

    def _offer(self, samples: Samples, step: int, time: int, message: Any) -> None:
        if samples.steps and samples.steps[-1] == step:
            samples.times[-1] = time
        else:
            if samples.steps:
                self._keep(samples)
            samples.steps.append(step)
            samples.times.append(time)
        samples.latest = message

    def _keep(self, samples: Samples) -> None:
        raise NotImplementedError

    def _value(self, data: bytes) -> Any:
        return ros_messages.field_at(self._deserialize(data), self._path)

    def _times(self, taken: np.ndarray) -> np.ndarray:
        return np.asarray(self._samples.times)[taken.clip(0)]


class Numbers(Track):
    """Poses, twists, arrays and single numbers. Before its first message, an intervention is 0."""

    _names: list[str] | None = None

    def _keep(self, samples: Samples) -> None:
        value = self._value(samples.latest)
        numbers = ros_messages.numbers(value)
        if self._names is None:
            self._names = ros_messages.labels(value, ".".join(self._path))
            self._is_whole = len(numbers) == 1 and isinstance(numbers[0], int)
        if len(numbers) != len(self._names) or not numbers:
            raise DatasetError(f"a message has {len(numbers):,} numbers, and the first had {len(self._names):,}.")
        samples.values.extend(numbers)

    def column(self, steps: np.ndarray) -> Column:
        taken = self._samples.taken(steps)
        values = np.asarray(self._samples.values).reshape(len(self._samples.steps), -1)[taken]
        values[taken < 0] = 0
        return Column(values.astype(np.int64) if self._is_whole else values, self._times(taken), self._names)


class Events(Track):
    """A success. Each message counts once: in the first step at or after it, or else in the last."""

    def take(self, step: int, time: int, data: bytes) -> None:
        numbers = ros_messages.numbers(self._value(data))
        if len(numbers) != 1:
            raise DatasetError(f"a message has {len(numbers):,} numbers, but a reward or a flag has one.")
        self._samples.steps.append(step)
        self._samples.values.append(numbers[0])

    def finish(self) -> None:
        pass

    def column(self, steps: np.ndarray) -> Column:
        return Column(self._combined(np.asarray(self._samples.values), steps), np.zeros(0, np.int64))

    def _combined(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self._sums(values != 0, steps) > 0

    def _sums(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """For each step. Of the messages up to the first, only the latest counts."""
        rows = np.clip(np.asarray(self._samples.steps) - steps[0], 0, len(steps) - 1)
        first = max(np.count_nonzero(rows == 0) - 1, 0)
        return np.bincount(rows[first:], values[first:], len(steps))


class Rewards(Events):
    """The messages within a step add up, so the return is the same at any rate."""

    def _combined(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self._sums(values, steps)


class Ends(Events):
    """A topic that also sends false tells a state, so a run of true messages is one end."""

    def _combined(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        is_true = values != 0
        if is_true.all():
            return self._sums(is_true, steps) > 0
        repeats = is_true & np.append(False, is_true[:-1])
        flags = self._sums(is_true & ~repeats, steps) > 0
        if repeats[-1] and flags.any():  # it stays true, so what follows is no further episode
            flags[np.flatnonzero(flags)[-1] :] = True
        return flags


class Texts(Track):
    """Such as the task, whose first message also holds for the steps before it."""

    def __init__(self, name: str, path: tuple[str, ...], deserialize: Deserialize) -> None:
        super().__init__(name, path, deserialize)
        self._texts: list[str] = []

    def _keep(self, samples: Samples) -> None:
        value = self._value(samples.latest)
        self._texts.append(getattr(value, "data", value))

    def column(self, steps: np.ndarray) -> Column:
        taken = self._samples.taken(steps).clip(0)
        return Column([self._texts[number] for number in taken.tolist()], np.zeros(0, np.int64))


class Joints(Track):
    """Each joint, or frame of a transform, takes the latest message that names it, in whatever order that has them."""

    def __init__(self, name: str, path: tuple[str, ...], deserialize: Deserialize) -> None:
        super().__init__(name, path, deserialize)
        self._by_names: dict[tuple[str, ...], Samples] = {}

    @property
    def first_step(self) -> int:
        firsts: dict[str, int] = {}
        for names, samples in self._by_names.items():
            firsts = dict.fromkeys(names, samples.steps[0]) | firsts
        return max(firsts.values())

    def take(self, step: int, time: int, data: bytes) -> None:
        names, values = ros_messages.named_parts(self._deserialize(data), self._path)
        if names:
            if names not in self._by_names:
                self._by_names[names] = Samples()
            self._offer(self._by_names[names], step, time, values)

    def finish(self) -> None:
        if not self._by_names:
            raise DatasetError(f"no message has values for {'.'.join(self._path) or 'its joints'}.")
        for samples in self._by_names.values():
            self._keep(samples)

    def _keep(self, samples: Samples) -> None:
        samples.values.frombytes(np.asarray(samples.latest, np.float64).tobytes())

    def column(self, steps: np.ndarray) -> Column:
        listed: dict[str, list[tuple[Samples, int]]] = {}
        for names, samples in self._by_names.items():
            for place, name in enumerate(names):
                listed.setdefault(name, []).append((samples, place))
        columns = []
        oldest = np.full(len(steps), np.iinfo(np.int64).max)
        for sources in listed.values():
            times = np.concatenate([samples.times for samples, _ in sources])
            order = np.argsort(times, kind="stable")
            firsts = np.concatenate([samples.steps for samples, _ in sources])[order]
            taken = order[np.searchsorted(firsts, steps, "right") - 1]
            values = [np.asarray(each.values).reshape(len(each.times), -1)[:, place] for each, place in sources]
            columns.append(np.concatenate(values)[taken])
            oldest = np.minimum(oldest, times[taken])
        return Column(np.stack(columns, axis=1), oldest, list(listed))


class Frames(Track):
    """Its messages wait in a temporary file, so that a long bag needs no more memory than a short one."""

    def __init__(self, name: str, path: tuple[str, ...], deserialize: Deserialize, first: Any) -> None:
        super().__init__(name, path, deserialize)
        self._is_jpeg = not hasattr(first, "encoding") and first.data[:2].tobytes() == picture_columns.JPEG
        self._file = scratch.scratch_file()
        weakref.finalize(self, self._file.close)
        self._offsets = [0]

    def _keep(self, samples: Samples) -> None:
        data = self._value(samples.latest).data if self._is_jpeg else samples.latest
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(data))
            self._file.flush()
        except OSError as error:
            raise DatasetError(f"its frames cannot be set aside ({error.strerror}). {scratch.ADVICE}") from error

    def column(self, steps: np.ndarray) -> Column:
        taken = self._samples.taken(steps)
        if not self._is_jpeg:
            rows = picture_columns.DecodedRows(self.name, len(steps), lambda row: self._pixels(taken[row]))
            return Column(rows, self._times(taken))
        content = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        files = [content[start:stop] for start, stop in zip(self._offsets, self._offsets[1:], strict=False)]
        size = picture_columns.size_of(self.name, files[0])
        return Column(picture_columns.still_encoded(files, size, taken), self._times(taken))

    def _pixels(self, number: int) -> np.ndarray:
        start, stop = self._offsets[number : number + 2]
        pixels = ros_messages.pixels(self.name, self._value(os.pread(self._file.fileno(), stop - start, start)))
        return pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels  # as it is stored, which saves a copy


def track_for(name: str, path: tuple[str, ...], deserialize: Deserialize, data: bytes, numbers: type[Track]) -> Track:
    """By the topic's first message. `numbers` is the kind that its role calls for, if it holds plain numbers."""
    message = deserialize(data)
    if ros_messages.is_partial(message):
        return Joints(name, path, deserialize)
    value = ros_messages.field_at(message, path)
    if ros_messages.is_picture(value):
        return Frames(name, path, deserialize, value)
    if isinstance(getattr(value, "data", value), str) and not isinstance(value, np.ndarray):
        return Texts(name, path, deserialize)
    return numbers(name, path, deserialize)
