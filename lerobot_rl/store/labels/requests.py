"""From what a user asks for to each episode's new edit."""

import functools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.errors import ConfigError, check_count, check_flag, check_number, number_ranges
from lerobot_rl.spec.episode import DONE, REWARD, SUCCESS, Columns
from lerobot_rl.spec.metadata import Task, as_task
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.labels.edit import UNEDITED, Edit, Sparse, sparse_rewards
from lerobot_rl.store.labels.recorded import recorded_outcomes, reward_scale


class Request(NamedTuple):
    """None leaves a label as it is. `reset` first takes back all of the episode's edits.

    `success_at` is the recorded `frame_id` of the step at which the episode succeeds, and ends.
    """

    task: Task | None = None
    success: bool | None = None
    reward: float | None = None
    drop: bool | None = None
    keep: range | slice | None = None
    reset: bool = False
    success_at: int | None = None

    @property
    def changes_steps(self) -> bool:
        """Whether it is about more than the task and whether the episode is dropped."""
        return any(value is not None for value in (self.success, self.reward, self.keep, self.success_at))

    def checked(self) -> "Request":
        for name in ("success", "drop", "reset"):
            if not isinstance(value := getattr(self, name), np.bool_ | None):
                check_flag(name, value)
        if self == Request():
            raise ConfigError("Say what to change: success=, success_at=, reward=, drop=, keep=, task= or reset=True.")
        if not (self.keep is None or (isinstance(self.keep, range | slice) and self.keep.step in (None, 1))):
            raise ConfigError(f"keep takes steps in a row, as in range(30, 400) or slice(30, -5), not {self.keep!r}.")
        if self.success_at is not None:
            check_count("success_at", self.success_at, least=0)
            if self.success is not None and not self.success:
                raise ConfigError("success_at= marks a success, so it cannot go with success=False.")
        most = float(np.finfo(np.float32).max)
        return self._replace(
            task=None if self.task is None else "" if (task := as_task(self.task)) is None else task,
            reward=None if self.reward is None else check_number("reward", self.reward, least=-most, most=most),
        )


class Changed(list[int]):
    """The episodes whose labels an edit changed, with what it did that may not have been meant."""

    def __init__(
        self, numbers: Iterable[int] = (), dense: Iterable[int] = (), lost_success: Iterable[int] = ()
    ) -> None:
        super().__init__(numbers)
        self.dense = list(dense)  # judged, but their rewards stay
        self.lost_success = list(lost_success)  # trimmed so that they no longer succeed

    def notices(self, shown_as: Mapping[int, int] | None = None) -> list[str]:
        """In words. `shown_as` gives the episodes other numbers, such as their source's."""

        def named(numbers: list[int]) -> str:
            return number_ranges([shown_as.get(number, number) for number in numbers] if shown_as else numbers)

        notices = []
        if self.dense:
            notices.append(
                f"The rewards of episodes {named(self.dense)} are not sparse, so they stay. reward= sets the last one."
            )
        if self.lost_success:
            notices.append(
                f"Episodes {named(self.lost_success)} no longer have their successful steps. "
                "Mark them as successes if they succeed at their new end."
            )
        return notices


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


def requested_edits(folder: BufferFolder, requests: Mapping[int, Request]) -> tuple[dict[int, Edit], Changed]:
    """The edits that would differ from those in force."""
    snapshot = folder.latest()
    scale = functools.cache(lambda: reward_scale(snapshot, folder.first_step))
    edits = {}
    changed = Changed()
    for number, request in requests.items():
        before = snapshot.labels.edits[number]
        edit = _relabelled(UNEDITED if request.reset else before, request)
        if request.changes_steps:
            edit = _with_steps_changed(
                edit, request, number, *recorded_outcomes(snapshot, number, folder.first_step), scale, changed
            )
        if edit != before:
            edits[number] = edit
    changed.extend(edits)
    return edits, changed


def _relabelled(edit: Edit, request: Request) -> Edit:
    """With the changes that need no look at the record."""
    if request.task is not None:
        edit = edit._replace(task=request.task)
    if request.drop is not None:
        edit = edit._replace(dropped=bool(request.drop))
    return edit


def _with_steps_changed(
    edit: Edit,
    request: Request,
    number: int,
    recorded: Columns,
    first: int,
    scale: Callable[[], Sparse],
    changed: Changed,
) -> Edit:
    if request.reward is not None and REWARD not in recorded:
        raise ConfigError("This dataset has no rewards, so reward= does not apply.")
    if request.success_at is not None:
        request = request._replace(success=True)
    edit = _amended(edit, request, number, first, first + len(recorded[DONE]))
    if request.success is not None and request.reward is None and REWARD in recorded:
        sparse = sparse_rewards(recorded, lambda: scale().ordinary)
        if sparse is None:
            changed.dense.append(number)
        elif request.success:
            known = [paid for paid in (sparse.success, scale().success) if paid is not None and paid > sparse.ordinary]
            edit = edit._replace(reward=known[0] if known else sparse.ordinary + 1)
    if request.keep is not None and edit.success is None and recorded[SUCCESS].any():
        stop = None if edit.stop is None else edit.stop - first
        if not recorded[SUCCESS][max(edit.start - first, 0) : stop].any():
            changed.lost_success.append(number)
    return edit.resolved(recorded, first, lambda: scale().ordinary)


def _amended(edit: Edit, request: Request, number: int, first: int, length: int) -> Edit:
    if request.success is not None:
        edit = edit._replace(success=bool(request.success), reward=None)
    if request.reward is not None:
        edit = edit._replace(reward=request.reward)
    if (keep := request.keep) is not None:
        kept = range(length)[keep] if isinstance(keep, slice) else keep
        if kept.start < 0 or kept.stop > length or kept.stop <= max(kept.start, first):
            raise ConfigError(
                f"Episode {number} has the steps {first} to {length - 1}, so it cannot keep those from {keep.start} "
                f"up to {keep.stop}. To keep none, drop it."
            )
        edit = edit._replace(start=kept.start, stop=kept.stop)
    if request.success_at is not None:
        possible = range(max(edit.start, first), length)
        if request.success_at not in possible:
            raise ConfigError(
                f"Episode {number} has the steps {possible.start} to {length - 1}, "
                f"so it cannot succeed at step {request.success_at}."
            )
        edit = edit._replace(stop=int(request.success_at) + 1)
    return edit
