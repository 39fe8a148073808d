"""From what a user asks for to each episode's new edit."""

import logging
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.errors import ConfigError, check_flag, check_number
from lerobot_rl.spec.episode import DONE, EPISODE, REWARD, SUCCESS, Columns
from lerobot_rl.spec.metadata import Task, as_task
from lerobot_rl.store.folder import BufferFolder, Snapshot
from lerobot_rl.store.labels.edit import UNEDITED, Edit, sparse_rewards

log = logging.getLogger(__name__)

_EPISODES_SEARCHED = 1000  # for what a success pays


class Request(NamedTuple):
    """None leaves a label as it is. `reset` first takes back all of the episode's edits."""

    task: Task | None = None
    success: bool | None = None
    reward: float | None = None
    drop: bool | None = None
    keep: range | slice | None = None
    reset: bool = False

    def checked(self) -> "Request":
        for name in ("success", "drop", "reset"):
            if not isinstance(value := getattr(self, name), np.bool_ | None):
                check_flag(name, value)
        if self == Request():
            raise ConfigError("Say what to change: success=, reward=, drop=, keep=, task= or reset=True.")
        if not (self.keep is None or (isinstance(self.keep, range | slice) and self.keep.step in (None, 1))):
            raise ConfigError(f"keep takes steps in a row, as in range(30, 400) or slice(30, -5), not {self.keep!r}.")
        most = float(np.finfo(np.float32).max)
        return self._replace(
            task=None if self.task is None else "" if (task := as_task(self.task)) is None else task,
            reward=None if self.reward is None else check_number("reward", self.reward, least=-most, most=most),
        )


def episode_numbers(episodes: Any, folder: BufferFolder) -> list[int]:
    """One number or several, each of a stored episode. -1 is the latest."""
    snapshot = folder.latest()
    stored = range(snapshot.first_episode, snapshot.head.episodes)
    episodes = episodes.tolist() if hasattr(episodes, "tolist") else episodes
    found = []
    for given in episodes if isinstance(episodes, Iterable) and not isinstance(episodes, str) else [episodes]:
        number = given.item() if getattr(given, "ndim", None) == 0 else given
        if isinstance(number, bool) or not isinstance(number, numbers.Integral):
            raise ConfigError(f"An episode is named by its number, as in episode['episode'], not by {given!r:.80}.")
        found.append(int(number) + stored.stop if int(number) < 0 else int(number))
        if found[-1] not in stored:
            has = f"episodes {stored.start} to {stored.stop - 1}" if stored else "no episodes"
            raise ConfigError(f"There is no episode {number} in {folder.root}, which has {has}.")
    return found


def recorded_outcomes(folder: BufferFolder, snapshot: Snapshot, number: int) -> tuple[Columns, int]:
    """The rewards and flags of an episode's stored steps, and the `frame_id` of the first of those."""
    start, stop = int(snapshot.table["start"][number]), int(snapshot.table["stop"][number])
    first = max(start, snapshot.head.start)
    rows = snapshot.columns[EPISODE].records.take(np.arange(first, stop) - snapshot.ring_wrap, mode="wrap")
    oldest = max(first, folder.head.start)  # the writer may have overwritten those before it
    if oldest >= stop:
        raise ConfigError(f"Episode {number} of {folder.root} has just been evicted.")
    keys = [key for key in (REWARD, SUCCESS, DONE) if key in snapshot.columns]
    return {key: rows[snapshot.columns[key].name][oldest - first :] for key in keys}, oldest - start


def requested_edits(folder: BufferFolder, requests: Mapping[int, Request], *, quietly: bool = False) -> dict[int, Edit]:
    """The edits that would differ from those in force."""
    snapshot, edits = folder.latest(), {}
    success_reward = _success_reward(folder, snapshot) if any(r.success for r in requests.values()) else None
    dense, cut_off = [], []
    for number, request in requests.items():
        recorded, first = recorded_outcomes(folder, snapshot, number)
        before = snapshot.labels.edits[number]
        edit = _amended(UNEDITED if request.reset else before, request, number, first, first + len(recorded[DONE]))
        if request.reward is not None and REWARD not in recorded:
            raise ConfigError(f"{folder.root} has no rewards, so reward= does not apply.")
        if request.success is not None and request.reward is None and REWARD in recorded:
            if not (sparse := sparse_rewards(recorded)):
                dense.append(number)
            elif request.success:
                known = [
                    paid for paid in (sparse.success, success_reward) if paid is not None and paid > sparse.ordinary
                ]
                edit = edit._replace(reward=known[0] if known else sparse.ordinary + 1)
        if request.keep is not None and edit.success is None and recorded[SUCCESS].any():
            stop = None if edit.stop is None else edit.stop - first
            if not recorded[SUCCESS][max(edit.start - first, 0) : stop].any():
                cut_off.append(number)
        if (edit := edit.resolved(recorded, first)) != before:
            edits[number] = edit
    if dense and not quietly:
        log.warning("The rewards of episodes %.200s are not sparse, so they stay. reward= sets the last one.", dense)
    if cut_off and not quietly:
        log.warning("Episodes %.200s no longer have their successful steps. success=True marks the new end.", cut_off)
    return edits


def _amended(edit: Edit, request: Request, number: int, first: int, length: int) -> Edit:
    if request.task is not None:
        edit = edit._replace(task=request.task)
    if request.success is not None:
        edit = edit._replace(success=bool(request.success), reward=None)
    if request.reward is not None:
        edit = edit._replace(reward=request.reward)
    if request.drop is not None:
        edit = edit._replace(dropped=bool(request.drop))
    if (keep := request.keep) is not None:
        kept = range(length)[keep] if isinstance(keep, slice) else keep
        if kept.start < 0 or kept.stop > length or kept.stop <= max(kept.start, first):
            raise ConfigError(
                f"Episode {number} has the steps {first} to {length - 1}, so it cannot keep those from {keep.start} "
                f"up to {keep.stop}. To keep none, drop it."
            )
        edit = edit._replace(start=kept.start, stop=kept.stop)
    return edit


def _success_reward(folder: BufferFolder, snapshot: Snapshot) -> float | None:
    """What the latest episodes that were recorded as successes most often got at their last step."""
    if REWARD not in snapshot.columns:
        return None
    lasts = snapshot.table["stop"][snapshot.first_episode :][-_EPISODES_SEARCHED:] - 1
    rewards, succeeded = (snapshot.columns[key].take(lasts - snapshot.ring_wrap)[:, 0] for key in (REWARD, SUCCESS))
    values, counts = np.unique(rewards[succeeded & (lasts >= folder.head.start)], return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None
