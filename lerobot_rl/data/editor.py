"""Edits as a person types them, of any dataset, with its episodes numbered as its source has them."""

import json
import re
from collections.abc import Iterable
from typing import Any

from lerobot_rl.data.dataset import open_dataset
from lerobot_rl.durable import PathLike
from lerobot_rl.errors import ConfigError, number_ranges, suggestion
from lerobot_rl.replay.quality.selection import SELECTIONS, select_episodes
from lerobot_rl.replay.quality.trimming import with_idle_trimmed
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store.episode_store import Request

_WHOLE = re.compile(r"-?[0-9]{1,18}")
_SPAN = re.compile(r"\s*(-?\d{1,18})?\s*:\s*(-?\d{1,18})?\s*")
_MARKS = {
    "success": {"success": True},
    "failure": {"success": False},
    "drop": {"drop": True},
    "restore": {"drop": False},
    "reset": {"reset": True},
}
_OPPOSITES = (("success", "failure", "a success and a failure"), ("drop", "restore", "dropped and restored"))


class Editor:
    """Takes and returns the source's numbers. They differ from a cache's where the source's own have gaps."""

    def __init__(self, path: PathLike, **loading: Any) -> None:
        self._dataset = open_dataset(path, **loading)
        self._store = self._dataset.store
        self._shown_as = self._store.source_numbers()
        self._stored_as = {number: stored for stored, number in self._shown_as.items()}

    def edited(self) -> list[int]:
        return self._in_source(list(self._store.edits))

    def notices(self) -> list[str]:
        return self._store.notices()

    def undo(self) -> list[int]:
        return self._in_source(self._store.undo())

    def redo(self) -> list[int]:
        return self._in_source(self._store.redo())

    def history(self) -> list[str]:
        """A line for each edit, oldest first."""
        lines = []
        for entry in self._store.history():
            when = f"{entry.time:%Y-%m-%d %H:%M:%S}" if entry.time else "earlier"
            noun = "episode" if len(entry.episodes) == 1 else "episodes"
            line = f"{when}  {noun} {number_ranges(self._in_source(entry.episodes))}: {entry.description}"
            lines.append(line if entry.in_force else f"{line} (undone)")
        return lines

    def apply(
        self,
        episodes: str | None = None,
        keep: str | None = None,
        task: str | None = None,
        reward: float | None = None,
        success_at: int | None = None,
        **marks: str,
    ) -> list[int]:
        """As one edit. `marks` has the episodes for `trim_idle`, and for each of `_MARKS`."""
        values: dict[str, Any] = {
            "keep": None if keep is None else _steps(keep),
            "task": self._task(task),
            "reward": reward,
        }
        values["success_at"] = success_at
        values = {name: value for name, value in values.items() if value is not None}
        if values and episodes is None:
            raise ConfigError(f"Say which episodes {next(iter(values))}= is for, as in episodes=[3] or episodes=all.")
        if episodes is not None and not values and marks.get("trim_idle", "").lower() == "true":
            marks["trim_idle"] = episodes
        elif episodes is not None and not values:
            raise ConfigError(
                "episodes= goes with keep=, success_at=, task= or reward=. To mark episodes, write failure=[3]."
            )
        chosen = {name: set(self._numbers(name, value)) for name, value in marks.items()}
        for one, other, words in _OPPOSITES:
            if both := chosen.get(one, set()) & chosen.get(other, set()):
                raise ConfigError(f"Episode {number_ranges(both)} cannot be both {words}.")
        trimmed = chosen.pop("trim_idle", set())
        fields = {number: dict(values) for number in self._numbers("episodes", episodes or "") if values}
        for name, numbers in chosen.items():
            for number in sorted(numbers):
                fields.setdefault(number, {}).update(_MARKS[name])
        requests = {self._stored_as[number]: Request(**each).checked() for number, each in fields.items()}
        alike: dict[Request, list[int]] = {}
        for number in sorted(map(self._stored_as.__getitem__, trimmed)):
            request = requests.get(number, Request())
            if request.keep is not None:
                raise ConfigError("trim_idle= chooses the steps to keep, so it cannot go with keep=.")
            alike.setdefault(request, []).append(number)
        for request, stored in alike.items():
            requests |= with_idle_trimmed(self._dataset, stored, request)
        return self._in_source(self._store.edit(requests, shown_as=self._shown_as))

    def describe(self, numbers: Iterable[int]) -> list[str]:
        return list(map(self._described, numbers))

    def _described(self, number: int) -> str:
        labels, parts = self._store.labels(self._stored_as[number]), []
        if labels.dropped:
            parts.append("dropped")
        if labels.success is not None:
            parts.append("success" if labels.success else "failure")
        if labels.reward is not None:
            parts.append(f"last reward {labels.reward:g}")
        if labels.keep:
            parts.append(f"keeps steps {labels.keep.start}:{labels.keep.stop}")
        edit = self._store.edits.get(self._stored_as[number])
        if edit and edit.task is not None:
            parts.append("no task" if labels.task is None else f"task {json.dumps(labels.task, ensure_ascii=False)}")
        return f"episode {number}: {', '.join(parts) or 'as recorded'}"

    def _in_source(self, stored: Iterable[int]) -> list[int]:
        return [self._shown_as[number] for number in sorted(stored) if number in self._shown_as]

    def _numbers(self, name: str, text: str) -> list[int]:
        """From "all", "5:20", a number, a flag or a list of those. -1 is the latest."""
        known, numbers = list(self._stored_as), []
        for each in _items(text):
            if each.lower() == "all" or (name == "trim_idle" and each.lower() == "true"):
                numbers += known
            elif each.lower() in SELECTIONS:
                selected = select_episodes(self._dataset, each.lower(), dropped=name in ("restore", "reset"))
                numbers += self._in_source(selected)
            elif span := _span(each):
                within = range(max(known, default=-1) + 1)[span]
                numbers += [number for number in known if number in within]
            elif _WHOLE.fullmatch(each):
                numbers.append(known[int(each)] if -len(known) <= int(each) < 0 else int(each))
            else:
                hint = suggestion(each, SELECTIONS)
                raise ConfigError(f"{name}= takes episodes, as in [3,7], 5:20, all or a flag, not {each!r:.80}. {hint}")
        if absent := set(numbers) - self._stored_as.keys():
            has = number_ranges(known) if known else "none"
            raise ConfigError(f"There is no episode {number_ranges(absent)}; the dataset has {has}.")
        return numbers

    def _task(self, text: str | None) -> Task | None:
        """Digits are an id where the other tasks are."""
        has_ids = any(isinstance(task, int) for task in self._store.tasks)
        return int(text) if text and has_ids and _WHOLE.fullmatch(text) else text


def _items(text: str) -> list[str]:
    """Of a list, with or without its brackets. YAML would read [1:3] as 63."""
    return [item.strip() for item in text.strip().removeprefix("[").removesuffix("]").split(",") if item.strip()]


def _steps(keep: str) -> range | slice:
    if not (span := _span(":".join(_items(keep)))):
        raise ConfigError(f"keep= takes the first step and the one to stop before, as in 30:400, not {keep!r:.80}.")
    is_exact = span.stop is not None and min(span.start or 0, span.stop) >= 0
    return range(span.start or 0, span.stop) if is_exact else span


def _span(text: str) -> slice | None:
    match = _SPAN.fullmatch(text)
    return slice(*(None if edge is None else int(edge) for edge in match.groups())) if match else None
