"""A recording's true rate, where its timestamps contradict the rate that it states."""

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import Recording, shape_of
from lerobot_rl.data.rules import markers
from lerobot_rl.data.rules.keys import mapped
from lerobot_rl.data.rules.spans import EpisodeBounds
from lerobot_rl.errors import DatasetError, number_ranges
from lerobot_rl.spec.rates import contradicts, measured_rate, strays

_CLOCKS: tuple[tuple[str], ...] = (("recorded_timestamp",), ("timestamp",), ("timestamps",))  # our exports' first
_CLOCKS += (("time",), ("time_s",), ("time_(s)",), ("time_[s]",), ("t",))
_SLOWEST, _FASTEST = 1, 1000  # beyond which, intervals are a counter's or are not in seconds


class TrueRates:
    """Our own recordings measure their timestamps, so those win. In another file either may be wrong."""

    def __init__(self, options: ImportOptions, report: Report, *, lenient: bool) -> None:
        self._options = options
        self._report = report
        self._lenient = lenient
        self._times: np.ndarray | None = None
        self._rate: float | None = None  # by those
        self._first: float | None = None
        self._measured: float | None = None

    @property
    def advice(self) -> str:
        """For episodes that then conflict."""
        if not self._measured:
            return ""
        return "Their timestamps show that. drop= leaves episodes out, and fps= brings all to the lower rate."

    def of(self, recording: Recording) -> float | None:
        stated, wanted = recording.fps, self._options.fps
        name, self._times = self._clock(recording) if stated or wanted else ("", None)
        measured = None if self._times is None else measured_rate(self._times)
        if measured and not (recording.keep_all or _SLOWEST < measured <= _FASTEST):
            measured = None
        self._rate = measured
        if measured is None and self._measured:  # too short to tell
            return self._measured
        if not contradicts(measured, stated or wanted):
            return self._settled(stated)
        finding = f"timestamps show {measured:g} steps a second, not the stated {stated or wanted:g}"
        if not (recording.keep_all or wanted or self._lenient):
            raise DatasetError(
                f"its {finding}. If they are right, pass fps={measured:g}. If the stated rate is, "
                f"pass keys={{'{name}': None}}."
            )
        self._report.count(f"recordings whose {finding} (keys={{'{name}': None}} keeps that)")
        if wanted and not contradicts(measured, wanted):
            return wanted
        if not self._measured or contradicts(measured, self._measured):
            self._measured = measured
        return self._settled(self._measured)

    def check_episodes(self, spans: EpisodeBounds, numbers: np.ndarray) -> None:
        """Episodes that share the recording that was rated last must each have its rate."""
        if len(spans.table.stops) == 1 and spans.table.recording.whole:
            return
        if self._times is None or self._rate is None or len(self._times) != spans.table.length:
            return
        odd = numbers[strays(self._times, spans.starts, spans.stops, self._rate)]
        finding = f"ran at another rate than the {self._rate:g} fps of the others, as their timestamps show"
        if len(odd) and not self._lenient:
            raise DatasetError(f"episodes {number_ranges(odd.tolist())} {finding}. drop= leaves them out.")
        self._report.count(f"episodes that {finding}", len(odd))

    def _settled(self, rate: float | None) -> float | None:
        """Episodes at two rates are refused later. One who only looks at them is shown the first."""
        self._first = self._first or rate
        return self._first if self._lenient and self._measured else rate

    def _clock(self, recording: Recording) -> tuple[str, np.ndarray | None]:
        by_path = {mapped(name, self._options)[0]: name for name in recording.columns}
        name = next((by_path[path] for path in _CLOCKS if path in by_path), "")
        column = recording.columns.get(name)
        return name, markers.numbers(column, shape_of(column)[0]) if shape_of(column) else None
