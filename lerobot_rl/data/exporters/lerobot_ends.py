"""How episodes end in a LeRobotDataset: which row is the last, and what is noted beside the columns."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from lerobot_rl.data.exporters import last_row
from lerobot_rl.data.readers.lerobot_notes import ENDS, ENDS_FORMAT, ENDS_VERSION
from lerobot_rl.durable import write_json
from lerobot_rl.spec.episode import ACTION, DONE, JUDGEMENT, REWARD, SUCCESS, TERMINATED, TRUNCATED, Columns, Key


class Ends:
    """`written` are the keys that have a column."""

    def __init__(self, written: Collection[Key]) -> None:
        self._written = written
        self._noted: dict[str, list[Any]] = {"length": [], "terminated": [], "success": [], JUDGEMENT: []}
        self._without_final = 0
        self._truncated = 0  # of those
        self._left_out: dict[str, None] = {}
        self._own_values = {JUDGEMENT, last_row.STEP, *map(last_row.name_of, (*written, ACTION, REWARD, SUCCESS))}

    def as_rows(self, steps: Columns, values: Mapping[str, Any]) -> Columns:
        """The next episode's rows, given its per-episode `values`."""
        self._left_out |= dict.fromkeys(name for name in values if name not in self._own_values)
        rows = last_row.with_last_row(steps, values)
        if rows is None and last_row.needs_its_last_step(steps):
            rows = last_row.with_final_observation(steps, {})
        if rows is None:
            rows = steps
            self._without_final += 1
            self._truncated += int(steps[TRUNCATED][-1, 0])
        judgement = values.get(JUDGEMENT)
        self._noted["length"].append(len(rows[ACTION]))
        self._noted["terminated"].append(bool(steps[TERMINATED][-1, 0]))
        self._noted["success"].append(bool(steps[SUCCESS][-1, 0]))
        self._noted[JUDGEMENT].append(judgement if isinstance(judgement, str) and judgement else None)
        return rows

    def write(self, root: Path) -> None:
        """Nothing, if the columns say it all."""
        noted = {name: values for name, values in self._noted.items() if any(values)}
        if DONE in self._written:  # which a reader would otherwise have to explain
            noted["terminated"] = self._noted["terminated"]
        if TERMINATED in self._written or TRUNCATED in self._written:
            noted.pop("terminated", None)
        if SUCCESS in self._written:
            noted.pop("success", None)
        if len(noted) > 1:
            write_json(root / ENDS, {"format": ENDS_FORMAT, "version": ENDS_VERSION} | noted)

    def losses(self) -> Iterator[str]:
        if self._without_final:
            dropped = f"; reading it back drops the last step of the {self._truncated:,} truncated ones"
            final = f"the observation after each of the {self._without_final:,} episodes' last steps"
            yield final + dropped if self._truncated else final
        if self._left_out:
            yield f"the values that are given once per episode: {', '.join(self._left_out)}"
