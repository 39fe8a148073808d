"""The live page's state: an operator UI that the control loop writes, and the server's thread reads."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lerobot_rl.console.cameras import CameraFeeds
from lerobot_rl.console.controls import GONE, SILENT, Controls
from lerobot_rl.envs.teleop.operator_ui import Driver, OperatorUI
from lerobot_rl.errors import LeRobotRLError
from lerobot_rl.robots.inputs import Intent, OutcomeKey
from lerobot_rl.robots.metronome import Metronome
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.metadata import Task

RECENT = 20  # episodes that the rates cover

_READY, _PAUSED = "Nothing moves until you press Start.", "Paused. Press Start to go on."
_LEFT = "The page that was driving lost the focus or went silent. Press Start to go on."


@dataclasses.dataclass(frozen=True)
class Job:
    """What a command says of its episodes.

    Attributes:
        policy: Who drives when the operator does not, to start a sentence with.
        first, count: The first episode's number, and how many there are to be.
        correct: Changes the success of an episode that has been handed over, by its number.
        link: An actor's `link_report`.
    """

    policy: str = "The policy"
    task: Task | None = None
    first: int = 0
    count: int | None = None
    correct: Callable[[int, bool], None] = lambda number, success: None
    link: Callable[[], dict[str, Any]] | None = None


@dataclasses.dataclass
class EpisodeStatus:
    number: int
    steps: int = 0
    taken_over: int = 0
    success: bool | None = None  # None while nobody has said


class OperatorState(OperatorUI):
    """Starts paused. `stop` is a run's that may have to end while no env is there to ask.

    Attributes:
        teleop: The teleoperator's name.
        fps, step_limit, metronomes: The env's.
        pages: How many are open.
    """

    has_controls = True

    def __init__(self, command: str, countdown: float, stop: StopRequest | None = None) -> None:
        super().__init__()
        self.job, self.controls, self.cameras = Job(), Controls(), CameraFeeds()
        self.teleop, self.pages = "none", 0
        self.fps: float | None = None
        self.metronomes: list[Metronome] = []
        self.step_limit: int | None = None
        self.drives_throughout: Callable[[], bool] = lambda: False
        self._command, self._countdown, self._stop = command, countdown, stop
        self._is_attended = self._has_started = False  # by the control loop; by the operator
        self._is_asking = False  # for an outcome
        self._pause: str | None = _READY
        self._moves_at = self._pause_ends_at = -math.inf
        self._ending: tuple[str, str] | None = None  # its kind, and what to say
        self._episode: EpisodeStatus | None = None
        self._recent: collections.deque[EpisodeStatus] = collections.deque(maxlen=RECENT)
        self._finished = self._steps = self._late_steps = 0
        self._corrections: collections.deque[tuple[int, bool]] = collections.deque(maxlen=8)
        self._corrector = ThreadPoolExecutor(1, "lerobot_rl-correction")  # a correction waits for the disk
        self._notice = 0, "", ""  # its serial number, kind and text

    # From the control loop.

    def update(self, intent: Intent) -> None:
        self._is_attended = True
        controls, by_page = self.controls, self.teleop == "browser"
        while controls.presses:
            self._obey(controls.presses.popleft(), intent)
        while self._corrections:
            self._correct(*self._corrections.popleft(), intent)
        if self._stop:
            intent.stop = True
        if intent.stop:
            self._ending = self._ending or ("stopping", "Stopping.")
        if self._is_driven_by_page() and controls.silence() > GONE:
            self._halt(_LEFT)
        if by_page and (move := controls.take_move()) is not None:
            intent.move = move
        if by_page and (self.holds() or controls.silence() > SILENT):
            intent.move = 0 * intent.move

    def holds(self) -> bool:
        is_silent = self._is_driven_by_page() and self.controls.silence() > SILENT
        return bool(self._pause) or time.monotonic() < self._moves_at or is_silent

    def resume(self) -> None:
        for metronome in self.metronomes:
            metronome.resume()

    def begin(self, driver: Driver) -> None:
        self._episode, self._pause_ends_at = EpisodeStatus(self.job.first + self._finished), -math.inf
        super().begin(driver)

    def count(self, *, success: bool | None, late: bool) -> None:
        """A step, with the env's own word on it if it has one."""
        if episode := self._episode:
            episode.steps += 1
            episode.taken_over += self.driver is not Driver.POLICY
            if success is not None:
                episode.success = episode.success or success
            self._steps += 1
            self._late_steps += late

    def judge(self, outcome_key: OutcomeKey) -> None:
        if self._episode and outcome_key is not self.outcome_key:
            self._notify(outcome_key, "Discarded" if outcome_key is OutcomeKey.RERECORD else outcome_key.capitalize())
        super().judge(outcome_key)

    def ask(self, keys: str, skip: str) -> None:
        self._is_asking = True
        super().ask(keys, skip)

    def invite(self, seconds: float | None, key: str, *, judging: bool, powering: bool) -> None:
        self._pause_ends_at = time.monotonic() + (math.inf if seconds is None else seconds)
        self._is_asking &= judging
        super().invite(seconds, key, judging=judging, powering=powering)

    def settle(self, *, stopping: bool) -> None:
        super().settle(stopping=stopping)
        self._file()
        if stopping and self._stop is not None:
            self._stop.set()

    def fail(self, error: BaseException) -> None:
        self.driver = None
        if isinstance(error, KeyboardInterrupt):
            self._ending = "stopping", "Interrupted."
        elif not (self._ending and self._ending[0] == "fault"):
            message = str(error) if isinstance(error, LeRobotRLError) else repr(error)
            self._ending = "fault", " ".join([message, *getattr(error, "__notes__", ())])

    def wind_down(self) -> None:
        """No more episodes come, and no further correction is taken."""
        self._file()
        self._ending = self._ending or ("stopping", "Stopping.")
        while self._corrections:
            self._correct(*self._corrections.popleft(), Intent())

    def finish_corrections(self) -> None:
        self.wind_down()
        self._corrector.submit(lambda: None).result()

    def close(self) -> None:
        self.finish_corrections()
        self._corrector.shutdown()
        if not (self._ending and self._ending[0] == "fault"):
            self._ending = "ended", "The run has ended. You can close this page."

    # From the server's thread.

    def press(self, page: object, button: Any) -> None:
        if self._is_attended:
            self.controls.press(page, button)
        elif button == "stop":  # any other would take effect at a moment that nobody expects
            self.controls.press(page, button)
            if self._stop is not None:
                self._stop.set()

    def ask_to_correct(self, number: int, success: bool) -> None:
        if not self._ending:
            self._corrections.append((number, success))

    def state(self) -> dict[str, Any]:
        job, episode, last = self.job, self._episode, self._last()
        recent = [*self._recent.copy(), *([last] if last and episode and last.number == episode.number else [])]
        phase, note, seconds = self._phase()
        robot = self.cameras.rig.robot if self.cameras.rig else None
        return {
            "command": self._command,
            "teleop": self.teleop,
            "drives_throughout": self.drives_throughout(),
            "may_drive": self.may_drive,
            "phase": phase,
            "note": note,
            "countdown": seconds,
            "can_judge": bool(episode),
            "notice": self._notice,
            "task": None if job.task is None else str(job.task),
            "episode": dataclasses.asdict(episode or EpisodeStatus(job.first + self._finished)),
            "to_go": job.count and job.count - self._finished,
            "fps": self.fps,
            "step_limit": self.step_limit,
            "steps": self._steps,
            "late_steps": self._late_steps,
            "recent": [dataclasses.asdict(each) for each in recent[-RECENT:]],
            "last": last and {"number": last.number, "success": last.success},
            "temperatures": robot.temperatures if robot else {},
            "max_temperature": robot.max_temperature if robot else None,
            "link": job.link and job.link(),
        }

    def _phase(self) -> tuple[str, str, int | None]:
        """Its name, a sentence on it, and the whole seconds until something moves if that is known."""
        now, driver = time.monotonic(), self.driver
        if self._ending:
            is_lowered = self._ending[0] == "stopping" and self.cameras.rig and self.cameras.rig.robot.powered
            return self._ending[0], self._ending[1] + (" The arm may still move to rest." if is_lowered else ""), None
        if not self._is_attended:
            return "connecting", "Connecting to the learner…" if self.job.link else "Connecting…", None
        if self._pause:
            return "paused" if self._has_started else "ready", self._pause, None
        if now < self._moves_at:
            return "countdown", "Stand clear: it is about to move.", math.ceil(self._moves_at - now)
        if driver is Driver.YOU:
            return "you", "You are in control.", None
        if driver:
            name = "The scripted operator" if driver is Driver.SCRIPTED else self.job.policy
            return "policy", f"{name} is in control.", None
        if self._is_asking and not self.outcome_key:
            return "reset", "Was that a success or a failure? Start leaves it unjudged.", None
        if self._pause_ends_at == math.inf:
            return "reset", "Put the scene back, then press Start.", None
        if now < self._pause_ends_at:
            return "reset", "Put the scene back.", math.ceil(self._pause_ends_at - now)
        return "reset", "Going to the start.", None

    def _last(self) -> EpisodeStatus | None:
        """The latest episode that has ended and is kept, with its outcome so far."""
        episode, outcome_key = self._episode, self.outcome_key
        if episode and not self.driver and episode.steps and outcome_key is not OutcomeKey.RERECORD:
            return dataclasses.replace(
                episode, success=outcome_key is OutcomeKey.SUCCESS if outcome_key else episode.success
            )
        return self._recent[-1] if self._recent else None

    def _file(self) -> None:
        self.driver, self._is_asking = None, False
        last, episode, self._episode = self._last(), self._episode, None
        if last and episode and last.number == episode.number:
            self._recent.append(last)
            self._finished += 1

    def _is_driven_by_page(self) -> bool:
        return self.teleop == "browser" and (self.driver is Driver.YOU or self.drives_throughout())

    def _obey(self, button: str, intent: Intent) -> None:
        match button:
            case "start" if self._pause or not self.driver:
                self._start(intent)
            case "pause":
                self._halt(_PAUSED)
            case "leave" if self._is_driven_by_page() or (intent.engaged and self.teleop == "browser"):
                self._halt(_LEFT)
            case "stop" | "success" | "failure" | "rerecord":
                intent.judge(OutcomeKey(button))
            case "take" | "give" if self.may_drive:
                intent.engaged = button == "take"
            case "grip" | "open" if self.teleop == "browser" and not self.holds():
                intent.grip = button == "grip"

    def _start(self, intent: Intent) -> None:
        now = time.monotonic()
        is_counting = not self._pause and now < self._pause_ends_at
        intent.ready = True
        if not (self._pause or is_counting):  # nothing is waiting to move
            return
        seconds = min(self._countdown, self._pause_ends_at - now) if is_counting else self._countdown
        self._moves_at, self._pause_ends_at = now + seconds, -math.inf
        self._pause, self._has_started = None, True
        self.say(f"Starting in {math.ceil(seconds)} s.")

    def _halt(self, reason: str) -> None:
        if not self._pause:
            self._pause = reason
            self.say(reason)

    def _correct(self, number: int, success: bool, intent: Intent) -> None:
        if self._episode and self._episode.number == number:  # which has not been handed over
            if not self.driver:
                intent.judge(OutcomeKey.SUCCESS if success else OutcomeKey.FAILURE)
        elif self._recent and self._recent[-1].number == number:
            self._corrector.submit(self._store_correction, self._recent[-1], success)

    def _store_correction(self, episode: EpisodeStatus, success: bool) -> None:
        outcome_key = OutcomeKey.SUCCESS if success else OutcomeKey.FAILURE
        try:
            self.job.correct(episode.number, success)
        except LeRobotRLError as error:
            self._notify("error", str(error))
        else:
            episode.success = success
            self._notify(outcome_key, f"Episode {episode.number} is now a {outcome_key}")
            self.say(f"Corrected: episode {episode.number} is a {outcome_key}.")

    def _notify(self, kind: str, text: str) -> None:
        self._notice = self._notice[0] + 1, str(kind), text
