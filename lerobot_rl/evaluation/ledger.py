"""A blind trial's folder: who plays when, and what has been played. No row, episode or file name has a policy's name.

The order follows from a secret in `trial.json`, and so is the same after a resume. It is not the run's seed, which the
operator knows, and which would give every trial the order that an earlier report has shown.
"""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from lerobot_rl import durable
from lerobot_rl.collect.observer import STOPPED
from lerobot_rl.data.readers.registry import is_buffer
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.evaluation.standings import Standings
from lerobot_rl.evaluation.trials import AIDED, MARKS, Trial, corrected, failed_unless_judged, protocol_notes
from lerobot_rl.store.episode_store import EpisodeStore

FORMAT = "lerobot_rl trial"
VERSION = 1
PLAN, ROWS, REPORT, EPISODES, VIDEOS = "trial.json", "trials.jsonl", "report.json", "episodes", "videos"

_IN_EVERY_ROW = {"turn", "episode", "outcome", "success", "sum_reward", "max_reward", "env_judges", *MARKS}


@dataclasses.dataclass
class Ledger:
    """Turn `t` is the policy at position `t % len(names)` of the order for start `t // len(names)`.

    Attributes:
        conditions: All that must be the same after a resume.
        options: What a resume by the command line takes over.
        rows: One for each episode that was played, with its `turn`.
    """

    folder: Path
    names: list[str]
    conditions: dict[str, Any]
    options: dict[str, Any]
    secret: str = dataclasses.field(repr=False)
    rows: list[Trial] = dataclasses.field(default_factory=list, repr=False)

    @classmethod
    def create(cls, folder: Path, names: list[str], conditions: Mapping[str, Any], options: Mapping[str, Any]) -> Self:
        plan = {"names": names, "conditions": conditions, "options": options, "secret": secrets.token_hex(16)}
        durable.write_json(folder / PLAN, {"format": FORMAT, "version": VERSION, **plan})
        return cls.open(folder)

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / PLAN).is_file():
            raise ConfigError(f"There is no trial of several policies in {folder}: it has no {PLAN}.")
        plan = durable.read_json(folder / PLAN)
        durable.check_version(plan, FORMAT, VERSION, folder / PLAN)
        kinds = {"names": list, "conditions": dict, "options": dict, "secret": str}
        if not all(isinstance(plan.get(name), kind) for name, kind in kinds.items()) or len(plan["names"]) < 2:
            raise StorageError(f"{folder / PLAN} is damaged.")
        return cls(folder, **{name: plan[name] for name in kinds}, rows=_read_rows(folder / ROWS))

    @property
    def turn(self) -> int:
        """The next to be played."""
        if not self.rows:
            return 0
        return self.rows[-1]["turn"] + _settles_turn(self.rows[-1])

    @property
    def whole_starts(self) -> int:
        """Those from which every policy has played."""
        return self.turn // len(self.names)

    def player_at(self, turn: int) -> int:
        """Its position in `names`. Each start has an order of its own."""
        start, position = divmod(turn, len(self.names))
        draws = [hashlib.sha256(f"{self.secret} {start} {each}".encode()).digest() for each in range(len(self.names))]
        return draws.index(sorted(draws)[position])

    def check_continues(self, conditions: Mapping[str, Any]) -> None:
        now = json.loads(json.dumps(conditions))
        for name in self.conditions | now:
            before, asked = self.conditions.get(name), now.get(name)
            if before != asked:
                raise ConfigError(
                    f"This trial has {name}={before}, and cannot resume with {name}={asked}. Put that back, or start "
                    "a new trial."
                )

    def add(self, row: Trial) -> None:
        """For the current turn. It is durable on return."""
        row = {"turn": self.turn} | row
        path = self.folder / ROWS
        with durable.disk_errors(f"write {path}"), path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")
            file.flush()
            durable.sync(file.fileno())
        self.rows.append(row)

    def cut_torn_row(self) -> None:
        """A kill may have left half of one, which `open` has passed over."""
        path = self.folder / ROWS
        with durable.disk_errors(f"write {path}"), path.open("ab") as file:
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        durable.sync_path(self.folder)

    def standings(self) -> Standings:
        """Of the whole starts only, so that it shows nothing of a start that a resume will finish.

        An outcome that was corrected in the episodes, from the console or with `view` or `edit`, counts as corrected.
        """
        end = self.whole_starts * len(self.names)
        rows = [row for row in self.rows if _settles_turn(row) and row["turn"] < end]
        if any(row["env_judges"] for row in rows):  # some envs say so only once they succeed
            rows = list(map(failed_unless_judged, rows))
        edits = EpisodeStore(self.folder / EPISODES).edits if is_buffer(self.folder / EPISODES) else {}
        by_policy: dict[str, list[Trial]] = {name: [] for name in self.names}
        for row in rows:
            edit = edits.get(row["episode"])
            if edit and edit.success is not None:
                row = corrected(row, edit.success)
            if edit and edit.dropped:
                row = row | {"dropped": True}
            by_policy[self.names[self.player_at(row["turn"])]].append(row)
        return Standings(by_policy, notes=protocol_notes(self.conditions, rows))

    def write_report(self) -> Standings:
        standings = self.standings()
        durable.write_json(self.folder / REPORT, standings)
        return standings


def _settles_turn(row: Trial) -> bool:
    """A trial that was stopped is played again, unless it had needed help already."""
    return row[AIDED] or not row[STOPPED]


def _read_rows(path: Path) -> list[Trial]:
    if not path.exists():
        return []
    with durable.disk_errors(f"read {path}"):
        *lines, _ = path.read_bytes().split(b"\n")
    rows: list[Trial] = []
    turn = 0
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not (isinstance(row, dict) and row.keys() >= _IN_EVERY_ROW and row["turn"] == turn):
            raise StorageError(f"{path} is damaged at line {number}. Without it and those below, the trial can resume.")
        rows.append(row)
        turn += _settles_turn(row)
    return rows
