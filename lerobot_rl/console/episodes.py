"""One opened dataset, as the review page lists and edits it. It follows whichever process writes or edits."""

import logging
import re
import secrets
import threading
from pathlib import Path
from typing import Any

import pandas as pd

from lerobot_rl.agents.base import Agent
from lerobot_rl.errors import ConsoleError, LeRobotRLError
from lerobot_rl.inspection.details import details_of, write_film
from lerobot_rl.inspection.listing import episodes_in_words, history_json, shown_table, table_json
from lerobot_rl.inspection.values import EpisodeValues
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.robots.metronome import give_way
from lerobot_rl.spec.metadata import Task

log = logging.getLogger(__name__)

_VIDEO_HEIGHT = 360
_KEPT_TABLES = 3  # a page that has one of these is sent only the rows that have changed
_WAIT_FOR_FRAMES = 1.0  # seconds; a small dataset is first listed with its cameras' flags
_TASK_ID = re.compile(r"0|-?[1-9][0-9]{0,17}")


class ReviewedEpisodes:
    """Takes and gives the source's episode numbers.

    Attributes:
        id: New for each, so that a page cannot edit a dataset that has replaced the one that it shows.
    """

    def __init__(self, replay: ExperienceReplay, agent: Agent | None = None) -> None:
        self._values = EpisodeValues(agent, replay) if agent else None
        self.id = secrets.token_hex(4)
        self.replay = replay
        self._store = replay.store
        self._lock = threading.RLock()
        self._tables: dict[str, pd.DataFrame] = {}  # by revision
        self._notices = self._store.notices()
        self._frames = _FrameCheck(replay)

    def listing(self, known: str) -> dict[str, Any]:
        """Without the table and the history if their revision is the `known` one."""
        with self._lock:
            is_checking = self._frames.catch_up()
            revision = f"{self.id}.{self._frames.rounds}.{self._store.revision}"
            listing = {"dataset": self.id, "revision": revision, "is_checking_frames": is_checking}
            listing |= {"refusal": self._store.edit_refusal, "notices": self._notices}
            if revision == known:
                return listing
            before = self._tables.get(known)
            if revision not in self._tables:
                self._tables[revision] = shown_table(self.replay, frames=False)
            self._tables = dict(list(self._tables.items())[-_KEPT_TABLES:])
            table = table_json(self._tables[revision], before)
            return listing | {"table": table, "history": history_json(self.replay)}

    def details(self, number: int) -> dict[str, Any]:
        (stored,) = self._stored_as([number])
        details = details_of(self.replay, stored)
        return self._values.added_to(details, stored) if self._values else details

    def film(self, number: int, path: Path) -> None:
        (stored,) = self._stored_as([number])
        write_film(self.replay, stored, path, _VIDEO_HEIGHT)

    def edit(self, numbers: list[Any], changes: dict[str, Any]) -> dict[str, Any]:
        """As one edit. Says which episodes changed, and what of that may not have been meant."""
        stored = self._stored_as(numbers)
        with self._lock:
            if "keep" in changes:
                changes["keep"] = self._kept_steps(stored, *changes["keep"])
            if isinstance(changes.get("task"), str):
                changes["task"] = self._task(changes["task"])
            changed = self.replay.edit(stored, **changes)
        in_source = self._store.source_numbers()
        named = episodes_in_words(changed, in_source) if changed else None
        return {"changed": named, "warnings": changed.notices(in_source)}

    def retrace(self, verb: str, stamp: Any) -> None:
        """Undo or redo, if the history is still the one that the page shows."""
        with self._lock:
            if stamp != history_json(self.replay)["stamp"]:
                raise ConsoleError(f"The dataset has just been edited elsewhere. Look at the history, then {verb}.")
            if verb == "undo":
                self.replay.undo()
            else:
                self.replay.redo()

    def _stored_as(self, numbers: list[Any]) -> list[int]:
        stored_as = {in_source: stored for stored, in_source in self._store.source_numbers().items()}
        for number in numbers:
            if type(number) is not int or number not in stored_as:
                raise ConsoleError(f"There is no episode {number!r:.40}.")
        return [stored_as[number] for number in numbers]

    def _kept_steps(self, stored: list[int], start: int | None, stop: int | None) -> range | slice:
        """An end that is not given stays where it is now, which the page may not know yet."""
        if len(stored) != 1:
            raise ConsoleError("Steps are kept of one episode at a time.")
        kept = self._store.labels(stored[0]).keep
        if start is None:
            start = kept.start if kept else 0
        if stop is None and not kept:
            return slice(start, None)
        return range(start, kept.stop if kept and stop is None else stop or 0)

    def _task(self, text: str) -> Task:
        """A number is an id only where other tasks are, and only if nothing of the text is lost."""
        has_ids = any(isinstance(task, int) for task in self._store.tasks)
        return int(text) if has_ids and _TASK_ID.fullmatch(text) else text


class _FrameCheck:
    """Decodes the cameras' frames for the table on a thread of its own, since much video takes minutes.

    Attributes:
        rounds: How often it has finished, and so may have changed the flags.
    """

    def __init__(self, replay: ExperienceReplay) -> None:
        self.rounds = 0
        self._replay = replay
        self._episodes = 0
        self._thread: threading.Thread | None = None

    def catch_up(self) -> bool:
        """Begin with any new episodes. Returns whether it is at work."""
        store = self._replay.store
        if self._thread and self._thread.is_alive():
            return True
        if store.numbers.stop == self._episodes or not any(field.is_image for field in store.schema.values()):
            return False
        self._episodes = store.numbers.stop
        self._thread = threading.Thread(target=self._look, name="lerobot_rl-frames", daemon=True)
        self._thread.start()
        self._thread.join(_WAIT_FOR_FRAMES)
        return self._thread.is_alive()

    def _look(self) -> None:
        give_way()
        try:
            self._replay.table()
        except LeRobotRLError as error:
            log.warning("The cameras' frames could not be checked. %s", error)
        self.rounds += 1
