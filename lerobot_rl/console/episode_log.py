"""The episodes that the live page counts, under the numbers that they are stored with."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from lerobot_rl.collect.progress import Progress
from lerobot_rl.robots.inputs import OutcomeKey
from lerobot_rl.spec.metadata import Task

RECENT = 20  # episodes that the rates cover


@dataclasses.dataclass(frozen=True)
class Job:
    """What a command says of its episodes. Any thread may call its functions.

    Attributes:
        policy: Who drives when the operator does not, to start a sentence with.
        first, count: The first episode's number, and how many there are to be.
        correct: Changes the success of an episode that has been handed over, by its number.
        link: An actor's `link_report`.
        number_of: Where another program numbers the episodes: the number of this one's n-th, if that is known.
        is_over: Whether a learner wants no more episodes.
        is_warming_up: Whether the episode that begins has random actions in place of the policy's.
        is_scoring: Whether the episodes are trials, of which an aided one does not count.
        is_blind: Whether the page must show nothing that could tell one policy from another.
    """

    policy: str = "The policy"
    task: Task | None = None
    first: int = 0
    count: int | None = None
    correct: Callable[[int, bool], None] | None = None
    link: Callable[[], dict[str, Any]] | None = None
    progress: Callable[[], Progress | None] = lambda: None
    number_of: Callable[[int], int | None] | None = None
    is_over: Callable[[], bool] = bool
    is_warming_up: Callable[[], bool] = bool
    is_scoring: bool = False
    is_blind: bool = False


@dataclasses.dataclass
class EpisodeStatus:
    position: int  # among the job's, from 0
    steps: int = 0
    taken_over: int = 0
    success: bool | None = None  # None while nobody has said


class EpisodeLog:
    """One job's. The control loop writes it, and the server's thread reads it.

    Attributes:
        current: The one that has begun, until it is handed over.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.current: EpisodeStatus | None = None
        self.recent: collections.deque[EpisodeStatus] = collections.deque(maxlen=RECENT)
        self._finished = 0

    def begin(self) -> None:
        self.current = EpisodeStatus(self._finished)

    def judged(self, outcome_key: OutcomeKey | None) -> EpisodeStatus | None:
        """The current episode with the operator's word on it, unless that or a lack of steps discards it."""
        episode = self.current
        if not (episode and episode.steps) or outcome_key is OutcomeKey.RERECORD:
            return None
        if outcome_key is None:
            return episode
        return dataclasses.replace(episode, success=outcome_key is OutcomeKey.SUCCESS)

    def file(self, outcome_key: OutcomeKey | None) -> None:
        episode = self.judged(outcome_key)
        self.current = None
        if episode:
            self.recent.append(episode)
            self._finished += 1

    def number(self, episode: EpisodeStatus) -> int | None:
        job = self.job
        return job.number_of(episode.position) if job.number_of else job.first + episode.position

    def state(self, ended: EpisodeStatus | None) -> dict[str, Any]:
        """For the page. `ended` is the current episode, if it has had its last step and is kept."""
        job = self.job
        finished = self._finished
        episodes = [each for each in self.recent.copy() if not ended or each.position < ended.position]
        episodes += [ended] if ended else []
        recent = [self._entry(each) for each in episodes[-RECENT:]]
        last = None
        if recent and recent[-1]["number"] is not None and (ended or job.correct):
            last = {name: recent[-1][name] for name in ("number", "success")}
        return {
            "task": None if job.task is None else str(job.task),
            "episode": self._entry(self.current or EpisodeStatus(finished)),
            "to_go": job.count and job.count - finished,
            "recent": recent,
            "last": last,
        }

    def _entry(self, episode: EpisodeStatus) -> dict[str, Any]:
        return dataclasses.asdict(episode) | {"number": self.number(episode)}
