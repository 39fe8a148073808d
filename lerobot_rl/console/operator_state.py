"""The live page's state: an operator UI that the control loop writes, and the server's thread reads."""

import collections
import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from lerobot_rl.collect.progress import Activity, Progress
from lerobot_rl.console.cameras import CameraFeeds
from lerobot_rl.console.controls import GONE, SILENT, Controls
from lerobot_rl.console.episode_log import EpisodeLog, EpisodeStatus, Job
from lerobot_rl.envs.teleop.operator_ui import Driver, OperatorUI
from lerobot_rl.errors import LeRobotRLError
from lerobot_rl.robots.inputs import Intent, OutcomeKey
from lerobot_rl.robots.metronome import Metronome
from lerobot_rl.robots.protocol import LimitedRobot
from lerobot_rl.signals import StopRequest

Phase = tuple[str, str, int | None]
"""Its name, a sentence on it, and the whole seconds until something moves if that is known."""

_READY, _PAUSED = "Nothing moves until you press Start.", "Paused. Press Start to go on."
_LEFT = "The page that was driving lost the focus or went silent. Press Start to go on."
_STOPPING = "stopping", "Stopping."


class OperatorState(OperatorUI):
    """Starts paused. `stop` is a run's that may have to end while no env is there to ask.

    Attributes:
        teleop: The teleoperator's name.
        can_drive: Whether that device can move this env at all.
        fps, step_limit, metronomes: The env's.
        pages: How many are open.
    """

    has_controls = True

    def __init__(self, command: str, countdown: float, stop: StopRequest | None = None) -> None:
        super().__init__()
        self.controls, self.cameras = Controls(), CameraFeeds()
        self.teleop, self.pages = "none", 0
        self.can_drive = True
        self.fps: float | None = None
        self.metronomes: list[Metronome] = []
        self.step_limit: int | None = None
        self.drives_throughout: Callable[[], bool] = lambda: False
        self._command, self._countdown, self._stop = command, countdown, stop
        self._log = EpisodeLog(Job())
        self._is_attended = self._has_started = False  # by the control loop; by the operator
        self._is_asking = False  # for an outcome
        self._has_just_begun = False
        self._policy = self.job.policy  # of this episode
        self._pause: str | None = _READY
        self._scene: str | None = None  # what is said of the overlays
        self._scene_holds = False
        self._moves_at = self._pause_ends_at = -math.inf
        self._ending: tuple[str, str] | None = None  # its kind, and what to say
        self._steps = self._late_steps = 0
        self._new_outcomes: collections.deque[tuple[EpisodeStatus, bool]] = collections.deque(maxlen=8)
        self._corrector = ThreadPoolExecutor(1, "lerobot_rl-correction")  # a correction waits for the disk
        self._correcting = threading.Lock()  # so that none is taken once they have been waited for
        self._notice = 0, "", ""  # its serial number, kind and text

    @property
    def job(self) -> Job:
        return self._log.job

    @job.setter
    def job(self, job: Job) -> None:
        self._log.job = job
        self.cameras.shows_agents_crop = not job.is_blind

    # From the control loop.

    @contextlib.contextmanager
    def apart(self, job: Job) -> Iterator[None]:
        """The episodes within are another job's, such as a training run's trials, and are counted by themselves."""
        self._file()
        log, self._log = self._log, EpisodeLog(job)
        try:
            yield
        finally:
            self._file()
            self._log = log

    def update(self, intent: Intent) -> None:
        self._is_attended = True
        controls, by_page = self.controls, self.teleop == "browser"
        if self._has_just_begun and by_page and self._lets_drive() and controls.is_engaged:
            intent.engaged = True  # the press itself came before the episode, and was void
        self._has_just_begun = False
        while controls.presses:
            self._obey(controls.presses.popleft(), intent)
        while self._new_outcomes:
            self._judge_again(*self._new_outcomes.popleft(), intent)
        is_waiting = self._pause or not self._log.current
        if self._stop or (is_waiting and self.job.is_over()):
            intent.stop = True
        if intent.stop:
            self._ending = self._ending or _STOPPING
        if self._is_driven_by_page() and controls.silence() > GONE:
            self._halt(_LEFT)
        if by_page and (move := controls.take_move()) is not None:
            intent.move = move
        if by_page and controls.silence() > SILENT:
            intent.move = 0 * intent.move
        if self._is_paused():  # a key of any device would otherwise take effect at the next Start
            intent.move = 0 * intent.move
            intent.grip = None

    def holds(self) -> bool:
        is_silent = self._is_driven_by_page() and self.controls.silence() > SILENT
        return self._is_paused() or is_silent

    def resume(self) -> None:
        for metronome in self.metronomes:
            metronome.resume()

    def begin(self, driver: Driver) -> None:
        self._log.begin()
        self._policy = "The warm-up's random policy" if self.job.is_warming_up() else self.job.policy
        self._pause_ends_at = -math.inf
        self._has_just_begun = True
        super().begin(driver)

    def count(self, *, success: bool | None, late: bool) -> None:
        """A step, with the env's own word on it if it has one."""
        if episode := self._log.current:
            episode.steps += 1
            episode.taken_over += self.driver is not Driver.POLICY
            if success is not None:
                episode.success = episode.success or success
            self._steps += 1
            self._late_steps += late

    def judge(self, outcome_key: OutcomeKey) -> None:
        if self._log.current and outcome_key is not self.outcome_key:
            self._notify(outcome_key, "Discarded" if outcome_key is OutcomeKey.RERECORD else outcome_key.capitalize())
        super().judge(outcome_key)

    def ask(self, keys: str, skip: str) -> None:
        self._is_asking = True
        super().ask(keys, skip)

    def invite(self, seconds: float | None, key: str, *, judging: bool, powering: bool) -> None:
        self._pause_ends_at = time.monotonic() + (math.inf if seconds is None else seconds)
        self._is_asking &= judging
        super().invite(seconds, key, judging=judging, powering=powering)

    def show_scene(self, note: str | None, overlays: Mapping[str, np.ndarray], *, pause: bool = True) -> None:
        """A pause outlasts the note, since whoever has just put a camera back may still be within the robot's reach."""
        holds = bool(note and pause)
        if holds and not self._scene_holds:
            self._pause = self._pause or _PAUSED
        self._scene_holds = holds
        self._scene = note
        self.cameras.overlays = dict(overlays) if note else {}

    def settle(self, *, stopping: bool) -> None:
        super().settle(stopping=stopping)
        self._file()
        if stopping and self._stop is not None and not self.job.is_over():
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
        while self._new_outcomes:
            self._judge_again(*self._new_outcomes.popleft(), Intent())
        with self._correcting:
            self._ending = self._ending or _STOPPING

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
        """While no episode is near, any button but Stop or Pause would take effect at a moment that nobody expects."""
        is_heard = self._is_attended and not self._is_learners_turn(self.job.progress())
        if is_heard or button in ("stop", "pause"):
            self.controls.press(page, button)
        if button == "stop" and not is_heard and self._stop is not None:
            self._stop.set()

    def ask_to_correct(self, number: int, success: bool) -> None:
        log = self._log
        episode = self._ended() or next(reversed(log.recent.copy()), None)
        with self._correcting:
            if self._ending or not episode or log.number(episode) != number:
                return
            if log.current and log.current.position == episode.position:
                self._new_outcomes.append((episode, success))
            else:
                self._corrector.submit(self._store_correction, log, episode, success)

    def state(self) -> dict[str, Any]:
        job = self.job
        progress = job.progress()
        phase, note, seconds = self._phase(progress)
        robot = self._robot()
        return self._log.state(self._ended()) | {
            "command": self._command,
            "teleop": self.teleop,
            "drives_throughout": self.drives_throughout(),
            "may_drive": self._lets_drive(),
            "is_scoring": job.is_scoring or self._command == "eval",
            "phase": phase,
            "note": note,
            "countdown": seconds,
            "can_judge": bool(self._log.current),
            "is_winding_down": bool(self._ending),
            "notice": self._notice,
            "unanswered": None if self.driver or self._ending else self.controls.unanswered(),
            "fps": self.fps,
            "step_limit": self.step_limit,
            "steps": self._steps,
            "late_steps": None if job.is_blind else self._late_steps,
            "temperatures": robot.temperatures if robot else {},
            "max_temperature": robot.max_temperature if robot else None,
            "link": job.link and job.link(),
            "learner": progress and dataclasses.asdict(progress) | {"text": str(progress)},
        }

    def _phase(self, progress: Progress | None) -> Phase:
        robot = self._robot()
        is_learning = self._is_learners_turn(progress)
        kind, note = self._ending or (_STOPPING if self._stop else ("", ""))
        if kind == "stopping" and robot and robot.powered:
            return kind, f"{note} The {robot.noun} may still move to rest.", None
        if kind and not (is_learning and (kind, note) == _STOPPING and not self._stop):
            return kind, note, None
        if is_learning:
            return "learning", f"The learner is {progress}.", None
        if not self._is_attended:
            link = self.job.link and self.job.link()
            return "connecting", "Connecting to the learner…" if link and not progress else "Connecting…", None
        return self._phase_of_play()

    def _phase_of_play(self) -> Phase:
        now, driver = time.monotonic(), self.driver
        if self._scene and not driver and (self._pause or self._pause_ends_at == math.inf):
            return "scene", self._scene, None
        if self._pause:
            return "paused" if self._has_started else "ready", self._pause, None
        if now < self._moves_at:
            return "countdown", "Stand clear: it is about to move.", math.ceil(self._moves_at - now)
        if driver is Driver.YOU:
            return "you", "You are in control.", None
        if driver:
            name = "The scripted operator" if driver is Driver.SCRIPTED else self._policy
            return "policy", f"{name} is in control.", None
        if self._is_asking and not self.outcome_key:
            return "reset", "Was that a success or a failure? Start leaves it unjudged.", None
        if self._pause_ends_at == math.inf:
            return "reset", "Put the scene back, then press Start.", None
        if now < self._pause_ends_at:
            return "reset", "Put the scene back.", math.ceil(self._pause_ends_at - now)
        if self._log.current and not self._robot():
            return "reset", "You can still judge or re-record that episode. Start goes on sooner.", None
        return "reset", "Going to the start.", None

    def _is_learners_turn(self, progress: Progress | None) -> bool:
        """Whether no episode can be played until it has done more, or none will be again."""
        if progress is None or progress.activity == Activity.WAITING or self._log.current or self.job.is_scoring:
            return False
        if self.job.link:  # an actor plays on while its learner works
            return not self._is_attended or bool(self._ending and self.job.is_over())
        return True

    def _robot(self) -> LimitedRobot | None:
        return self.cameras.rig.robot if self.cameras.rig else None

    def _ended(self) -> EpisodeStatus | None:
        """The episode that has had its last step and can still be judged, with its outcome so far."""
        return None if self.driver else self._log.judged(self.outcome_key)

    def _file(self) -> None:
        self.driver, self._is_asking = None, False
        self._log.file(self.outcome_key)

    def _is_paused(self) -> bool:
        """The countdown after a Start is part of the pause."""
        return bool(self._pause) or time.monotonic() < self._moves_at

    def _lets_drive(self) -> bool:
        return self.may_drive and self.can_drive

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
            case "take" | "give" if self._lets_drive():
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

    def _judge_again(self, episode: EpisodeStatus, success: bool, intent: Intent) -> None:
        """A correction that came while the episode could still be judged. It may have been handed over since."""
        log = self._log
        if log.current and log.current.position == episode.position:
            if not self.driver:
                intent.judge(OutcomeKey.SUCCESS if success else OutcomeKey.FAILURE)
        elif log.recent and log.recent[-1].position == episode.position:
            self._corrector.submit(self._store_correction, log, log.recent[-1], success)

    def _store_correction(self, log: EpisodeLog, episode: EpisodeStatus, success: bool) -> None:
        outcome_key = OutcomeKey.SUCCESS if success else OutcomeKey.FAILURE
        number = log.number(episode)
        if log.job.correct is None or number is None:
            return
        try:
            log.job.correct(number, success)
        except LeRobotRLError as error:
            self._notify("error", str(error))
        else:
            episode.success = success
            self._notify(outcome_key, f"Episode {number} is now a {outcome_key}")
            self.say(f"Corrected: episode {number} is a {outcome_key}.")

    def _notify(self, kind: str, text: str) -> None:
        self._notice = self._notice[0] + 1, str(kind), text
