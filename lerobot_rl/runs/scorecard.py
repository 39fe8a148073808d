"""An evaluation's `eval.json`, which is kept up to date as trials end, and what is printed of it."""

import itertools
import math
import threading
import time
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.evaluation.protocol import EvalProtocol
from lerobot_rl.evaluation.trials import Scores, Trial, corrected, summarise

SCORES = "eval.json"
_SAVING_SHARE = 0.02  # of the time between a simulator's trials, which can be played again, that goes on saving them


class Scorecard:
    """Another thread may `correct` a trial, even before that has been added.

    Args:
        origin: What is scored, for the head of the file.
        planned: The number of trials.
        on_hardware: Then each trial is saved at once, and an earlier evaluation's file is kept as `eval.N.json`.
    """

    def __init__(
        self, folder: Path, origin: dict[str, Any], planned: int, protocol: EvalProtocol, *, on_hardware: bool
    ) -> None:
        self.protocol = protocol
        self.path = folder / SCORES
        self._origin: dict[str, Any] = origin | {"planned": planned}
        self._on_hardware = on_hardware
        self._trials: list[Trial] = []
        self._corrections: dict[int, bool] = {}
        self._lock = threading.RLock()
        self._began = self._ended = time.perf_counter()
        self._due = -math.inf  # when the file may be written again
        self._is_ours = False

    def add(self, trial: Trial) -> None:
        with self._lock:
            self._trials.append(trial)
            self._ended = time.perf_counter()
            if self._on_hardware or self._ended >= self._due:
                self.save()

    def replace(self, trials: list[Trial]) -> None:
        with self._lock:
            self._trials = trials

    def correct(self, number: int, success: bool) -> None:
        with self._lock:
            self._corrections[number] = success
            self.save()

    def save(self) -> Scores | None:
        """Returns the scores so far, or None if no trial has ended."""
        with self._lock:
            if not self._trials:
                return None
            began = time.perf_counter()
            trials = list(map(self._as_corrected, self._trials))
            scores = summarise(trials, self._ended - self._began, self.protocol)
            self._keep_earlier_file()
            durable.write_json(self.path, self._origin | {"has_success": scores.has_success} | scores)
            self._due = began + (time.perf_counter() - began) / _SAVING_SHARE
            return scores

    def _as_corrected(self, trial: Trial) -> Trial:
        success = self._corrections.get(trial["episode"])
        return trial if success is None else corrected(trial, success)

    def _keep_earlier_file(self) -> None:
        if self._on_hardware and not self._is_ours and self.path.exists():
            names = (self.path.with_suffix(f".{number}.json") for number in itertools.count(1))
            with durable.disk_errors(f"rename {self.path}"):
                self.path.rename(next(name for name in names if not name.exists()))
        self._is_ours = True


def print_scores(scores: Scores, policy: object, folder: Path) -> None:
    episodes, (low, high) = scores["episodes"], scores["pc_success_ci"]
    left_out = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in scores["left_out"].items())
    print(f"Policy:  {policy}")
    if scores.has_success:
        rate = f"{scores['pc_success']:.0f}% of {scores['counted']} episodes (95% interval {low:.0f}-{high:.0f}%)"
        print(f"Success: {rate}" + (f"; not counted: {left_out}" if left_out else ""))
    elif scores["left_out"].keys() == {"unjudged"}:
        print("Success: not reported by this env, and nobody judged")
    else:
        print(f"Success: no episode counts ({left_out})")
    if not all(episode["stopped"] or episode["aided"] for episode in episodes):
        print(f"Return:  {scores['avg_sum_reward']:.2f} on average")
    if "normalized_score" in scores:
        random, expert = scores["reference_returns"]
        print(f"Score:   {scores['normalized_score']:.1f}, where a return of {random:g} is 0 and {expert:g} is 100")
    for note in scores.notes:
        print(f"Note:    {note}")
    print(f"Scores:  {folder / SCORES}")
    if episodes[0]["video"]:
        print(f"Videos:  {folder / 'videos'}")
